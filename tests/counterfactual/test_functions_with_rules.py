"""A function under a derived column, found relations, a price list and alternatives at once."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from optworkers.counterfactual import explain

AMOUNTS, PRICE, MOST_LTV = np.arange(10.0, 101, 10), 120.0, 0.7
SWITCHES = {"monthly": {"yearly": 4, "biennial": 22}, "yearly": {"biennial": 12}}
SERVICES = [("none", "none"), ("dsl", "no"), ("dsl", "yes"), ("fibre", "no"), ("fibre", "yes")]
RAW = ["amount", "paid", "accounts", "contract", "internet", "support"]


def whole(table):
    return table.assign(ltv=table.amount / table.price)


def every_customer():
    """All that obey the relations: `paid <= accounts`, and the services that go together."""
    counts = [(paid, accounts) for accounts in range(4) for paid in range(accounts + 1)]
    choices = product(AMOUNTS, counts, ["monthly", "yearly", "biennial"], SERVICES)
    lines = [(amount, *count, contract, *service) for amount, count, contract, service in choices]
    return whole(pd.DataFrame(lines, columns=RAW).assign(price=PRICE))


def random_function(rng):
    levels = ["monthly", "yearly", "biennial", "none", "dsl", "fibre", "no", "yes"]
    points, weights = dict(zip(levels, rng.normal(size=8), strict=True)), rng.normal(size=3)

    def score(x):
        own = sum(x[name].map(points).to_numpy(float) for name in RAW[3:])
        gains = x.paid - x.accounts * abs(weights[0]) - 4 * x.ltv
        return own + gains + weights[1] * np.sin(own * weights[2] + 5 * x.ltv)

    return score


def prices_from(row, points):
    changes = points[RAW] != row[RAW]
    falls = row.amount - points.amount
    costs = np.where(falls > 0, 0.3 * falls, -0.1 * falls) + 2.5 * changes.amount
    costs += 3.1 * abs(points.paid - row.paid) + 1.7 * abs(points.accounts - row.accounts)
    switches = SWITCHES.get(row.contract, {}) | {row.contract: 0}
    costs += points.contract.map(switches).astype(float).fillna(np.inf) + 5.3 * changes.internet
    costs += changes.support * (1.9 + 6 * (points.support == "yes"))
    costs += 0.5 * changes.drop(columns="amount").sum(axis=1)
    return np.where(points.ltv > MOST_LTV, np.inf, costs), changes.to_numpy()


def ask(score, rows, goal, step, seed):
    train = every_customer().sample(1500, random_state=seed)
    train = train.assign(price=np.random.default_rng(seed).uniform(100, 200, 1500))
    amount = {"weight_up": 0.1, "weight_down": 0.3, "fixed_cost": 2.5} | step
    return explain(
        score,
        rows.drop(columns="ltv"),
        target={"at_least": goal},
        cost={"scale": "none", "sparsity": 0.5, "max_cost": 30},
        features={"ranges_from": train.drop(columns="ltv"), "only": RAW},
        derived={"ltv": "amount / price"},
        constraint=[{"terms": {"ltv": 1}, "at_most": MOST_LTV}],
        feature={
            "amount": amount,
            "paid": {"weight": 3.1},
            "accounts": {"weight": 1.7},
            "contract": {"switch_cost": SWITCHES},
            "internet": {"weight": 5.3},
            "support": {"switch_cost": {"yes": 7.9, "no": 1.9, "none": 1.9}},
        },
        solver={"alternatives": 3, "time_limit": 600},
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_steps", [True, False])
def test_each_alternative_is_as_cheap_as_by_brute_force(has_steps, seed):
    points, score = every_customer(), random_function(np.random.default_rng(seed))
    goal = np.quantile(score(points), 0.93) + 1e-3
    meets = score(points) >= goal
    rows = points[~meets].sample(8, random_state=seed)
    results = ask(score, rows, goal, {"step": 10} if has_steps else {}, seed)
    records, answers = results.table().to_pandas(), results.counterfactuals().to_pandas()
    assert (score(whole(answers)) >= goal).all()
    assert (answers.paid <= answers.accounts).all() and (answers.ltv <= MOST_LTV + 1e-9).all()
    assert set(zip(answers.internet, answers.support, strict=True)) <= set(SERVICES)
    for at, (_, row) in enumerate(rows.iterrows()):
        (costs, changes), own = prices_from(row, points), records[records.row == at]
        costs = np.where(meets & (costs <= 30), costs, np.inf)
        paid, made = prices_from(row, answers[answers.row == at])
        assert own.cost.dropna().to_numpy() == approx(paid)
        assert own.lower_bound.fillna(0).iloc[0] <= costs.min() + 1e-9
        for cost, changed in zip(paid, made, strict=True):
            assert cost == approx(costs.min()) if has_steps else cost <= costs.min() * 1.01
            costs[changes[:, changed].all(axis=1)] = np.inf
        assert len(paid) == 3 or costs.min() == np.inf
        if has_steps:
            assert set(own.status) == {"optimal" if len(paid) else "infeasible"}
