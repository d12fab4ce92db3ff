"""A churn job with a price list, beside the same job with plain weights.

    python -m benchmarks.counterfactual_prices [--rows COUNT]

Times are CPU times of `explain`, less that of setting up, on customers who are likely to leave.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from benchmarks.counterfactual_jobs import statuses
from benchmarks.measure import duration, net_cpu_seconds, print_table, ratio
from optworkers.counterfactual import explain

LEVELS = {
    "contract": {"monthly": 1, "yearly": 0, "biennial": -1},
    "support": {"no": 0, "yes": -0.8},
    "internet": {"none": -0.5, "dsl": 0, "fiber": 0.6},
    "payment": {"check": 0.5, "transfer": 0, "card": -0.2, "debit": -0.3},
}
ONLY = ["price", "data", "contract", "support", "payment"]
# As near to the price list as weights come.
WEIGHTS = {
    "cost": {"scale": "none", "sparsity": 10},
    "feature": {
        "price": {"weight": 15},
        "data": {"weight": 2},
        "contract": {"weight": 100, "allowed": ["yearly", "biennial"]},
        "support": {"weight": 50, "allowed": ["yes"]},
        "payment": {"weight": 2, "allowed": ["card", "debit"]},
    },
}
PRICE_LIST = {
    "cost": {"scale": "none", "sparsity": 0},
    "feature": {
        "price": {"weight_up": 1, "weight_down": "months", "fixed_cost": 25, "immutable": "locked"},
        "data": {"weight_up": 2, "weight_down": 0.5, "fixed_cost": 5},
        "contract": {
            "switch_cost": {"monthly": {"yearly": 40, "biennial": 220}, "yearly": {"biennial": 120}}
        },
        "support": {"switch_cost": {"yes": 60}},
        "payment": {"switch_cost": {"card": 15, "debit": 10}},
    },
}


def customers(count: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({name: rng.choice(list(own), count) for name, own in LEVELS.items()})
    table = table.assign(
        price=rng.uniform(20, 110, count).round(2), data=rng.integers(50, size=count)
    )
    table = table.assign(tenure=rng.integers(1, 72, count), calls=rng.poisson(2, count))
    risk = table.price / 25 - table.tenure / 30 - table.data / 60 + table.calls / 4 - 2
    risk += sum(table[name].map(effects) for name, effects in LEVELS.items())
    return table, rng.logistic(size=count) < risk


def compare(count: int) -> Iterator[list[str]]:
    (train, left), rng = customers(7_000, 0), np.random.default_rng(0)
    shared = {
        "target": {"output": 1, "at_most": 0.3},
        "features": {"ranges_from": train, "only": ONLY},
    }
    for estimator in XGBClassifier(n_jobs=1), LogisticRegression():
        encoder = OneHotEncoder(sparse_output=False), list(LEVELS)
        columns = make_column_transformer(encoder, remainder=StandardScaler())
        model, rows = make_pipeline(columns, estimator).fit(train, left), customers(4 * count, 1)[0]
        rows = rows[model.predict_proba(rows)[:, 1] > 0.3][:count]
        rows = rows.assign(months=rng.integers(6, 25, count), locked=rng.random(count) < 0.1)
        for max_cost in None, 200:
            jobs = (
                keys | {"cost": keys["cost"] | {"max_cost": max_cost}}
                for keys in (PRICE_LIST, WEIGHTS)
            )
            (priced, found), (plain, _) = (
                net_cpu_seconds(partial(explain, model, **shared, **keys), rows) for keys in jobs
            )
            cells = [type(estimator).__name__, str(max_cost or "none"), statuses(found.to_pandas())]
            yield [*cells, duration(priced), duration(plain), ratio(priced / plain)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=100_000)
    count = parser.parse_args().rows
    header = ["Model", "`max_cost`", "Statuses", "Price list", "Plain weights", "Ratio"]
    print_table(f"Price lists, {count:,} customers", header, compare(count))


if __name__ == "__main__":
    main()
