"""Made-up tables whose columns depend on each other, with labels and the rules that they obey."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from optworkers.counterfactual.definition.observed import Reference, read_cells
from optworkers.counterfactual.definition.relations.survey import survey
from optworkers.counterfactual.definition.settings import validated_settings
from optworkers.counterfactual.problem import Feature

ADD_ONS = ["security", "backup", "protection", "support", "tv", "movies"]


class Dependent(NamedTuple):
    table: pd.DataFrame
    labels: np.ndarray
    recomputed: Callable[[pd.DataFrame], pd.DataFrame]  # with the derived columns made afresh
    could_exist: Callable[[pd.DataFrame], pd.Series]


def _labels(rng, logits):
    return (logits + rng.logistic(size=len(logits)) > 0).astype(int)


def credit(n_rows=4_000, seed=0):
    """Three ratios, of an integer and three continuous columns."""
    rng = np.random.default_rng(seed)
    income, price = rng.lognormal(10.8, 0.45, n_rows), rng.lognormal(12.2, 0.4, n_rows)
    table = pd.DataFrame(
        {
            "age": rng.integers(21, 70, n_rows),
            "seniority": rng.poisson(6, n_rows),
            "late": rng.poisson(0.7, n_rows),
            "income": income.round(2),
            "debt": (income * rng.beta(2, 5, n_rows)).round(2),
            "assets": rng.lognormal(9.5, 1, n_rows).round(2),
            "price": price.round(2),
            "amount": (price * rng.beta(6, 2, n_rows)).astype(int),
        }
    )

    def recomputed(t):
        return t.assign(ltv=t.amount / t.price, dti=t.debt / t.income, lti=t.amount / t.income)

    t = recomputed(table)
    logits = 8 - 6 * t.ltv - 5 * t.dti - 0.6 * t.lti + 0.12 * t.seniority - 0.6 * t.late
    logits += 0.4 * np.log(t.assets / 1e4)
    return Dependent(t, _labels(rng, logits), recomputed, lambda t: t.amount <= t.price)


def loans(n_rows=4_000, seed=0):
    """A share of income that is rounded to two decimals."""
    rng = np.random.default_rng(seed)
    income = rng.lognormal(10.9, 0.5, n_rows).round(-2).astype(int)
    table = pd.DataFrame(
        {
            "income": income,
            "years": rng.poisson(5, n_rows),
            "amount": (income * rng.beta(2, 8, n_rows) // 25 * 25 + 500).astype(int),
            "rate": rng.uniform(5, 22, n_rows).round(2),
        }
    )

    def recomputed(t):
        return t.assign(percent_income=(t.amount / t.income).round(2))

    t = recomputed(table)
    logits = 6.5 - 16 * t.percent_income - 0.2 * t.rate + 0.08 * t.years
    return Dependent(t, _labels(rng, logits), recomputed, lambda t: t.income > 0)


def dummies(n_rows=4_000, seed=0):
    """Two categories from `get_dummies`, one without its first level."""
    rng = np.random.default_rng(seed)
    job = rng.choice(["clerk", "cook", "manager", "none"], n_rows, p=[0.4, 0.3, 0.2, 0.1])
    home = rng.choice(["family", "own", "rent"], n_rows)
    t = pd.concat(
        [
            pd.DataFrame(
                {"savings": rng.lognormal(8, 1, n_rows), "age": rng.integers(18, 70, n_rows)}
            ),
            pd.get_dummies(job, prefix="job"),
            pd.get_dummies(home, prefix="home", drop_first=True),
        ],
        axis=1,
    )
    logits = 2.5 * t.job_manager - 3 * t.job_none + 2 * t.home_own - 1.5 * t.home_rent - 0.5
    logits += 0.3 * np.log(t.savings / 3000)

    def could_exist(t):
        jobs, homes = t.filter(like="job_").astype(float), t.filter(like="home_").astype(float)
        are_flags = pd.concat([jobs, homes], axis=1).isin([0, 1]).all(axis=1)
        return are_flags & (jobs.sum(axis=1) == 1) & (homes.sum(axis=1) <= 1)

    return Dependent(t, _labels(rng, logits), lambda t: t, could_exist)


def churn(n_rows=4_000, seed=0):
    """A customer with no internet has "no internet" for each add-on, and nobody else does."""
    rng = np.random.default_rng(seed)
    t = pd.DataFrame(
        {
            "tenure": rng.integers(1, 72, n_rows),
            "charge": rng.uniform(20, 110, n_rows).round(2),
            "contract": rng.choice(["monthly", "yearly", "biennial"], n_rows, p=[0.55, 0.25, 0.2]),
            "internet": rng.choice(["dsl", "fibre", "none"], n_rows, p=[0.35, 0.43, 0.22]),
        }
    )
    for name in ADD_ONS:
        t[name] = np.where(t.internet == "none", "no internet", rng.choice(["yes", "no"], n_rows))
    logits = -1.6 + 0.01 * t.tenure + 1.0 * (t.contract != "monthly") + 4 * (t.internet == "none")
    logits += (
        0.9 * (t.support == "yes") + 0.7 * (t.security == "yes") - 0.8 * (t.internet == "fibre")
    )

    def could_exist(t):
        return (t[ADD_ONS] == "no internet").eq(t.internet == "none", axis=0).all(axis=1)

    t = t.astype(dict.fromkeys(["contract", "internet", *ADD_ONS], "category"))
    return Dependent(t, _labels(rng, logits), lambda t: t, could_exist)


TABLES = {"credit": credit, "loans": loans, "dummies": dummies, "churn": churn}


def independent(n_rows, n_columns, seed=0):
    """Of many shapes and sizes, some with ranges that barely meet, and some nearly constant."""
    rng = np.random.default_rng(seed)
    draws = (
        lambda: rng.normal(rng.uniform(-9, 9), 10 ** rng.uniform(-2, 1), n_rows),
        lambda: rng.lognormal(rng.uniform(-2, 8), rng.uniform(0.1, 2), n_rows).round(2),
        lambda: rng.poisson(10 ** rng.uniform(-2, 2), n_rows),
        lambda: rng.random(n_rows) < 10 ** rng.uniform(-3, 0),
        lambda: pd.Categorical(rng.choice(list("abcd"), n_rows, p=rng.dirichlet(np.ones(4)))),
    )
    return pd.DataFrame({f"x{at}": draws[at % 5]() for at in range(n_columns)})


def planted(n_rows, n_others, seed=0, empty_share=0.0):
    """A table with relations of every kind among independent columns, and those relations."""
    rng = np.random.default_rng(seed + 1)
    lending = credit(n_rows, seed).table.assign(
        own=lambda t: t.price - t.amount,
        dti=lambda t: t.dti.round(2),
        log_assets=lambda t: np.log1p(t.assets),
        billed=rng.lognormal(6, 1, n_rows) - 300,
        paid=lambda t: t.billed - rng.lognormal(4, 1, n_rows),
    )
    lending = lending.mask(rng.random(lending.shape) < empty_share)
    parts = [
        independent(n_rows, n_others, seed + 2),
        lending,
        dummies(n_rows, seed + 3).table.filter(like="_"),
        churn(n_rows, seed + 4).table[["contract", "internet", "support"]],
    ]
    return pd.concat(parts, axis=1), {
        *("ltv = amount / price", "dti = round(debt / income, 2)", "lti = amount / income"),
        *("own = price - amount", "log_assets = log1p(assets)"),
        *("amount <= price", "debt <= income", "paid <= billed"),
        "job is one of job_clerk, job_cook, job_manager, job_none",
        "home is at most one of home_own, home_rent",
        "internet=dsl|fibre never with support=no internet",
        "internet=none never with support=no|yes",
    }


def relations_in(table):
    """What a job finds in a frame, whose categories are features with levels."""
    features = [
        Feature(name, levels=tuple(cells.cat.categories) if cells.dtype == "category" else ())
        for name, cells in table.items()
    ]
    batch = pa.RecordBatch.from_pandas(table)
    reference = Reference(list, lambda wanted: [read_cells(batch, wanted)], lambda names: ())
    found = survey(validated_settings(target={"at_most": 0}), features, (), reference)
    return list(map(str, found.relations))
