"""A churn team's price list through `explain`, against every offer and the model's own predict."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import optworkers
from optworkers.counterfactual import explain
from optworkers.counterfactual.solvers import portfolio
from tests.counterfactual import loans

VALUES = {
    "price": np.arange(20.0, 61, 5),
    "contract": ["monthly", "yearly", "biennial"],
    "support": ["no", "yes"],
    "internet": ["none", "dsl", "fiber"],
    "tenure": [1.0, 5.0, 20.0],
}
CONTRACTS = {"monthly": {"yearly": 40, "biennial": 220}, "yearly": {"biennial": 120}}
KEYS = {
    "target": {"output": 1, "at_most": 0.3},
    "cost": {"scale": "none", "sparsity": 2, "max_cost": "worth"},
    "feature": {
        "price": {
            "step": 5,
            "weight_up": 1,
            "weight_down": "months",
            "fixed_cost": 25,
            "immutable": "is_locked",
        },
        "contract": {"switch_cost": CONTRACTS},
        "support": {"switch_cost": {"yes": 60}, "fixed_cost": "months"},
        "internet": {"weight": 30},
    },
    "constraint": [{"terms": {"support=yes": 1, "internet=none": 1}, "at_most": 1}],
}
ESTIMATORS = {
    "trees": GradientBoostingClassifier(n_estimators=30, random_state=0),
    "linear": LogisticRegression(),
    "network": MLPClassifier((6, 4), max_iter=150, learning_rate_init=0.03, random_state=0),
}


@cache
def customers():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice(values, 400) for name, values in VALUES.items()})
    risk = table["price"] / 12 - table["tenure"] / 15 - 1.2 * (table["support"] == "yes") - 1.5
    risk += table["contract"].map({"monthly": 1, "yearly": 0, "biennial": -2})
    risk += table["internet"].map({"none": -1, "dsl": 0, "fiber": 0.5})
    rows = table[:25].assign(
        months=rng.integers(13, size=25),
        is_locked=rng.random(25) < 0.3,
        worth=rng.choice([95, 305, 1000], 25),
    )
    return table, rng.logistic(size=400) < risk, rows


def with_ratio(table):
    return table.assign(ratio=table["price"] / table["tenure"])


@cache
def fitted(kind, prepared=pd.DataFrame):
    (train, left, _), categories = customers(), ["contract", "support", "internet"]
    encoder = OneHotEncoder(sparse_output=False), categories
    columns = make_column_transformer(encoder, remainder=StandardScaler())
    return make_pipeline(columns, clone(ESTIMATORS[kind])).fit(prepared(train), left)


def price_of(row, offer):
    if offer.tenure != row.tenure or (offer.support, offer.internet) == ("yes", "none"):
        return np.inf
    cost = 32 * (offer.internet != row.internet)
    if rise := offer.price - row.price:
        cost += np.inf if row.is_locked else 25 + max(rise, -row.months * rise)
    if offer.contract != row.contract:
        cost += 2 + CONTRACTS.get(row.contract, {}).get(offer.contract, np.inf)
    if offer.support != row.support:
        cost += row.months + 60 if offer.support == "yes" else np.inf
    return cost if cost <= row.worth else np.inf


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("search", ["its own", "HiGHS", "through predict", "formula", "mixed list"])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_each_customer_gets_the_cheapest_of_all_offers(kind, search, monkeypatch):
    (train, _, rows), prepared = customers(), with_ratio if search == "formula" else pd.DataFrame
    pipelines = [fitted(kind, prepared)]
    if search == "mixed list":
        pipelines.append(fitted("linear" if kind == "trees" else "trees", prepared))
    if search == "HiGHS":
        monkeypatch.setattr(portfolio, "BACKENDS", ("milp.backend:Milp",))
    model = (lambda x: pipelines[0].predict_proba(x)) if search == "through predict" else pipelines
    only = ["price", "contract", "support", "internet"]
    features = {"ranges_from": prepared(train), "only": only, "keep_relations": False}
    derived = {"ratio": "price / tenure"} if search == "formula" else {}
    found = explain(model, prepared(rows), features=features, derived=derived, **KEYS)

    offers = prepared(pd.DataFrame(product(*VALUES.values()), columns=list(VALUES)))
    risks = np.max([each.predict_proba(offers)[:, 1] for each in pipelines], axis=0)
    offers = list(offers[risks <= 0.3].itertuples())
    cheapest = [min(price_of(row, offer) for offer in offers) for row in rows.itertuples()]
    assert {record["status"] for record in found} == {"optimal", "satisfied", "infeasible"}
    assert found.to_pandas()["cost"].fillna(np.inf).tolist() == approx(cheapest)


def test_a_bad_cell_spoils_only_its_row_and_flags_are_read_as_people_write_them(tmp_path):
    cells = [
        ("1,0,TRUE,9", "infeasible"),
        ("1,0, Yes,9", "infeasible"),
        ("1,0,1,9", "infeasible"),
        ("1,0,false,9", "optimal"),
        ("1,0,N,9", "optimal"),
        ("1,0,0.0,1", "infeasible"),
        ("1,0,maybe,9", "locked is 'maybe', neither true nor false"),
        ("1,0,,9", "locked is empty"),
        ("-1,0,no,9", "rate is -1, but a `weight_down` cannot be negative"),
        ("1,1e300,no,9", "fee is 1e+300, which is too large"),
        ("1,,no,9", "fee is empty"),
        ("1,0,no,-1", "worth is -1, but a `max_cost` cannot be negative"),
    ]
    job = loans.write_job(
        tmp_path,
        features={"order": loans.ORDER, "only": ["debt"]},
        cost={"scale": "none", "max_cost": "worth"},
        debt={"weight_down": "rate", "fixed_cost": "fee", "immutable": "locked"},
    )
    job.write_text(job.read_text().replace("rows.parquet", "rows.csv"))
    lines = ["name,debt,income,job,rate,fee,locked,worth"]
    lines += [f"n{at},6,20,clerk,{text}" for at, (text, _) in enumerate(cells)]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    records = optworkers.run(job, tmp_path / "run", workers=0).table().to_pylist()
    told = [r["message"] if r["status"] == "invalid_input" else r["status"] for r in records]
    assert told == [expected for _, expected in cells]
    assert records[3]["cost"] == approx(2, rel=1e-3)


def test_only_names_a_category_of_dummies_and_leaves_derived_columns_free():
    rng = np.random.default_rng(0)
    train = pd.DataFrame({"plan": rng.choice(["a", "b", "c"], 300), "plan_age": rng.random(300)})
    train = pd.get_dummies(train, dtype=float).assign(x=rng.random(300))
    train["twice"] = 2 * train["x"]
    model = LogisticRegression().fit(train, train["plan_c"] + train["plan_age"] + train["x"] > 1.5)
    row = train[train["plan_a"] == 1].nsmallest(1, "x").assign(plan_age=0.5)
    features = {"ranges_from": train, "only": ["plan", "x"]}
    keys = {
        "features": features,
        "derived": {"twice": "2 * x"},
        "target": {"output": 1, "at_least": 0.95},
    }
    (record,) = explain(model, row, **keys)
    assert (record["status"], set(loans.moves(record))) == ("optimal", {"plan", "x"})
