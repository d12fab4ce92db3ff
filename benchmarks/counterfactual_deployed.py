"""Explains 32 models as people deploy them, and the speed of the scorecards among them.

    python -m benchmarks.counterfactual_deployed [TABLE ...] [--rows 50] [--only WORD]

Times are CPU time. Every answer is checked with the model's own `predict`. A model counts as proved
if every row is `optimal` or `infeasible`. The script fails if any answer does not hold, if a model
gets no answers, or if fewer than 19 are proved.
"""

import argparse
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.deployed_models import MODELS, PROVABLE, Data, Deployed, feature_engine_scorecard
from benchmarks.measure import SHARED_DATA, cpu_timed, duration, print_table
from optworkers.counterfactual import explain

TABLES = ("german", "credit", "magic", "spambase", "churn")
MOST_TRAINING_ROWS = 5_000
SCORECARDS = [name for name in PROVABLE if "card" in name or "Bin" in name]
SCORECARD_ROWS = 10_000


class Outcome(NamedTuple):
    statuses: dict[str, int]
    answered: int
    invalid: int
    seconds_per_row: float

    @property
    def is_proved(self) -> bool:
        return self.statuses.keys() <= {"optimal", "infeasible"}


def outcome_of(deployed: Deployed, count: int) -> Outcome:
    """Explain `count` rows that miss the target. The time includes reading the model."""
    model, table, keys, holds = deployed
    missing = table[~np.ravel(holds(table))]
    rows = missing.sample(count, replace=count > len(missing), random_state=0)
    keys = keys | {"features": keys.get("features", {}) | {"ranges_from": table}}
    seconds, results = cpu_timed(explain, model, rows, **keys)
    answers = results.counterfactuals().to_pandas()[list(table)]
    invalid = len(answers) and int(np.sum(~holds(answers)))
    return Outcome(results.summary()["statuses"], len(answers), invalid, seconds / count)


def shared_table(name: str) -> Data:
    table = pd.read_parquet(SHARED_DATA / "everyday" / name / "train.parquet")[:MOST_TRAINING_ROWS]
    labels, numbers = table.pop("label").to_numpy(), list(table.select_dtypes("number"))
    table[numbers] -= table[numbers].min().clip(upper=0).astype(table[numbers].dtypes.iloc[0])
    if len(numbers) == table.shape[1]:  # every model needs some text
        for column in numbers[2:4]:
            bands = pd.qcut(table[column].rank(method="min"), 8, labels=False, duplicates="drop")
            table[column] = "band " + bands.astype(str)
    return Data(table, labels)


def churn_table(count: int = 3_000) -> Data:
    """Generated, with what the shared tables lack: truth values, a rare level and many zeros."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "charges": random.gamma(4, 18, count).round(2),
            "tenure": random.integers(0, 72, count),
            "roaming": random.exponential(40, count).round(1) * (random.random(count) < 0.4),
            "calls": random.poisson(1.5, count),
            "is_senior": (random.random(count) < 0.2) * 1,
            "is_paperless": random.random(count) < 0.5,
            "contract": random.choice(["Month-to-month", "One year", "Two years"], count),
            "payment": random.choice(["Bank (auto)", "Card", "Chèque"], count, p=[0.6, 0.38, 0.02]),
        }
    )
    stays = table.tenure / 25 - table.charges / 40 - table.calls / 2 - table.roaming / 80
    stays += 1.5 * (table.contract == "Two years") - table.is_senior / 2 + table.is_paperless / 3
    return Data(table, np.where(stays + random.logistic(1, 0.7, count) > 0, 1, 0))


def measure(table: str, count: int, word: str) -> list[str]:
    """Returns what fell short."""
    data, outcomes, scorecards = churn_table() if table == "churn" else shared_table(table), {}, {}

    def lines() -> Iterator[list[Any]]:
        for name in filter(lambda name: word in name, MODELS):
            deployed = MODELS[name](data)
            outcome_of(deployed, 1)  # imports and compiles
            outcomes[name] = found = outcome_of(deployed, count)
            if name in SCORECARDS and found.is_proved:
                scorecards[name] = outcome_of(deployed, SCORECARD_ROWS)
            statuses = ", ".join(f"{n} {status}" for status, n in found.statuses.items())
            yield [name, statuses, found.invalid, duration(found.seconds_per_row)]

    print_table(f"{table}, {count} rows", ["Model", "Statuses", "Invalid", "Per row"], lines())
    if scorecards:
        deployed = feature_engine_scorecard(data, n_raw=2)
        outcome_of(deployed, 100)
        scorecards["feature-engine, two amounts raw"] = outcome_of(deployed, SCORECARD_ROWS)
    proved = sum(found.is_proved for found in outcomes.values())
    print(f"\n{proved} of {len(outcomes)} are proved.")
    speeds = (
        [n, x.is_proved, x.invalid, duration(x.seconds_per_row)] for n, x in scorecards.items()
    )
    print_table(
        f"{table}, {SCORECARD_ROWS:,} rows", ["Scorecard", "Proved", "Invalid", "Per row"], speeds
    )
    both = [*outcomes.items(), *scorecards.items()]
    faults = [f"{name} on {table}" for name, x in both if x.invalid or not x.answered]
    return faults + [f"too few proofs on {table}"] * (not word and proved < len(PROVABLE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=[[], *TABLES])
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--only", default="", help="a part of the names of the models to build")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    faults = [
        x for name in options.tables or TABLES for x in measure(name, options.rows, options.only)
    ]
    sys.exit(f"Fell short: {'; '.join(faults)}." if faults else 0)
