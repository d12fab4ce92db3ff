"""A churn job with a price list, beside the same job with plain weights.

    python -m benchmarks.counterfactual_prices [--rows COUNT]

Times are CPU times of `explain`, less that of setting up, on customers who are likely to leave.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from benchmarks.counterfactual_jobs import statuses
from benchmarks.measure import duration, print_table, ratio
from optworkers.counterfactual import explain

LEVELS = {
    "contract": {"monthly": 1, "yearly": 0, "biennial": -1},
    "support": {"no": 0, "yes": -0.8},
    "internet": {"none": -0.5, "dsl": 0, "fiber": 0.6},
    "payment": {"check": 0.5, "transfer": 0, "card": -0.2, "debit": -0.3},
}
ONLY = ["price", "data", "contract", "support", "payment"]
# Plain weights allow the same switches as far as they can. The first set is what a user would write
# with no prices in mind, and the second comes as near to the price list as weights do.
ALLOWED = {"contract": ["yearly", "biennial"], "support": ["yes"], "payment": ["card", "debit"]}
USUAL = {"price": 3, "payment": 0.2}, {}
NEAREST = (
    {"price": 15, "data": 2, "contract": 100, "support": 50, "payment": 2},
    {"scale": "none", "sparsity": 10},
)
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


def plain(weights: dict[str, float], cost: dict[str, Any]) -> dict[str, Any]:
    own = {name: {"weight": weights.get(name, 1), "allowed": ALLOWED.get(name)} for name in ONLY}
    return {"cost": cost, "feature": own}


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


def timed(model: Any, rows: pd.DataFrame, **keys: Any) -> tuple[float, pd.DataFrame]:
    times = []
    for some in (rows[:300], rows[:0], rows):
        started = time.process_time()
        found = explain(model, some, target={"output": 1, "at_most": 0.3}, **keys)
        times.append(time.process_time() - started)
    return times[2] - times[1], found.to_pandas()


def compare(count: int) -> Iterator[list[str]]:
    (train, left), rng = customers(7_000, 0), np.random.default_rng(0)
    features = {"ranges_from": train, "only": ONLY}
    for estimator in XGBClassifier(n_jobs=1), LogisticRegression():
        encoder = OneHotEncoder(sparse_output=False), list(LEVELS)
        columns = make_column_transformer(encoder, remainder=StandardScaler())
        model, rows = make_pipeline(columns, estimator).fit(train, left), customers(4 * count, 1)[0]
        rows = rows[model.predict_proba(rows)[:, 1] > 0.3][:count]
        rows = rows.assign(months=rng.integers(6, 25, count), locked=rng.random(count) < 0.1)
        priced, records = timed(model, rows, features=features, **PRICE_LIST)
        cells = [type(estimator).__name__, statuses(records), duration(priced)]
        for keys in plain(*NEAREST), plain(*USUAL):
            seconds = timed(model, rows, features=features, **keys)[0]
            cells += [duration(seconds), ratio(priced / seconds)]
        yield cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=100_000)
    count = parser.parse_args().rows
    header = [
        "Model",
        "Statuses",
        "Price list",
        "Nearest weights",
        "Ratio",
        "Usual weights",
        "Ratio",
    ]
    print_table(f"Price lists, {count:,} customers", header, compare(count))


if __name__ == "__main__":
    main()
