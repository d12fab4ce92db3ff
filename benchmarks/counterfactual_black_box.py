"""The search through `predict`: beside proved optima, and beside DiCE on the same pipelines.

    python -m benchmarks.counterfactual_black_box [optima] [dice] [--rows 50] [--only PATTERN]

Each model is hidden behind a function, and times are CPU time. The script fails if an answer does
not hold, if a lower bound is false, or if a target below is missed.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.counterfactual_dice import ask_dice
from benchmarks.counterfactual_jobs import Job
from benchmarks.deployed_models import Data
from benchmarks.measure import cpu_timed, duration, print_table, ratio
from benchmarks.tree_jobs import EVERYDAY, MODELS, TABLES, TreeJob
from optworkers.counterfactual import explain, load_model

LEAST_ANSWERED, LEAST_NEAR, NEAR = 0.99, 0.92, 1.01
MOST_COST_SHARE, LEAST_SPEEDUP, LEAST_MODEL_SHARE = 0.5, 20, 0.5
DICE_ROWS, OUR_ROWS, TRAINING_ROWS = 10, 500, 5_000
PROOF_SECONDS = 2


@dataclass
class Hidden:
    """A function of a data frame, which counts its rows and its time."""

    function: Callable[[pd.DataFrame], np.ndarray]
    rows: int = 0
    seconds: float = 0.0

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        seconds, numbers = cpu_timed(self.function, frame)
        self.rows, self.seconds = self.rows + len(frame), self.seconds + seconds
        return numbers


def solve(model: Any, job: Job, level: float, limit: float = 60) -> tuple[pd.DataFrame, float]:
    """The records, each with its answer's cells, and the time that they took."""
    keys = job.settings | {"target": {"at_least": level}, "solver": {"time_limit": limit}}
    keys["features"] = job.feature_table(job.reference)
    seconds, results = cpu_timed(explain, model, job.rows, **keys)
    answers = results.counterfactuals().to_pandas().set_index("row")[list(job.rows)]
    return results.table().to_pandas().set_index("row").join(answers), seconds


def count_false(job: Job, hidden: Hidden, found: pd.DataFrame, level: float) -> int:
    found = found[found["cost"].notna()]
    rows, answers = job.rows.iloc[found.index], found[list(job.rows)]
    holds = (hidden.function(answers) >= level) & job.obeys_rules(rows, answers)
    return int((~holds | ~np.isclose(job.cost(rows, answers), found["cost"])).sum())


def beside_optima(count: int, pattern: str) -> list[str]:
    """Returns what fell short. Where a proof takes too long, its best answer stands in."""
    totals: Counter[str] = Counter()

    def lines() -> Iterator[list[Any]]:
        for table, kind, level in product(TABLES, (*MODELS, "mlp100", "mlp128x64"), (0.5, 0.8)):
            if not re.search(pattern, f"{table}/{kind}/{level}"):
                continue
            job = TreeJob.sample(f"{table}/{kind}")
            job, model = replace(job, rows=job.rows[:count]), load_model(job.model, output=1)
            hidden = Hidden(lambda frame, job=job, model=model: model.predict(job.encode(frame)))
            best = solve(model, job, level, PROOF_SECONDS)[0]
            found, seconds = solve(hidden, job, level)
            shares = (found["cost"] / best["cost"])[best["cost"] > 0]
            own = {"rows": len(shares), "answered": shares.count(), "near": (shares <= NEAR).sum()}
            is_false_bound = found["lower_bound"] > best["cost"] * (1 + 1e-3)
            totals["proved"] += (best["status"][shares.index] == "optimal").sum()
            totals.update(own, false=count_false(job, hidden, found, level) + is_false_bound.sum())
            spent = f"{hidden.rows // len(found):,}", duration(seconds / len(found))
            yield [table, kind, level, *own.values(), f"{shares.max() - 1:.1%}", *spent]

    header = ["Table", "Model", "Target", "Rows with an answer", "Answered", "Within 1%"]
    print_table("Beside proved optima", [*header, "Worst", "Predictions a row", "Per row"], lines())
    answered, near = totals["answered"] / totals["rows"], totals["near"] / totals["rows"]
    print(f"\nOf {totals['rows']:,} rows, {answered:.1%} are answered, and {near:.1%} within 1%.")
    print(f"The optimum is proved for {totals['proved']:,} of them.")
    faults = {
        "false": totals["false"],
        "answered": answered < LEAST_ANSWERED,
        "near": near < LEAST_NEAR,
    }
    return [name for name, is_short in faults.items() if is_short]


def pipelines(table: str) -> Iterator[tuple[str, Any, Job]]:
    """Fitted pipelines that get no proofs, each with the rows that it declines."""
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.ensemble import VotingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    train = pd.read_parquet(EVERYDAY / table / "train.parquet")[:TRAINING_ROWS]
    labels = train.pop("label").to_numpy()
    train = train.astype(dict.fromkeys(train.select_dtypes("float32"), float))  # for DiCE
    data = Data(train, labels)
    vote = [("linear", LogisticRegression(max_iter=1000)), ("trees", data.xgboost())]
    feature = {name: {"levels": sorted(set(train[name]))} for name in data.text}
    for name, last in {
        "Soft vote": VotingClassifier(vote, voting="soft"),
        "Calibrated XGBoost": CalibratedClassifierCV(data.xgboost(), cv=3),
    }.items():
        pipeline = make_pipeline(data.scaled(), last).fit(train, labels)
        declined = train[pipeline.predict(train) == 0]
        settings = {"cost": {"sparsity": 0.1}, "feature": feature}
        yield name, pipeline, Job(EVERYDAY, declined, train, settings).with_rows(OUR_ROWS)


def beside_dice(pattern: str) -> list[str]:
    if not find_spec("dice_ml"):
        print("\nDiCE (dice-ml) is not installed: skipped.")
        return []
    faults = []

    def lines() -> Iterator[list[Any]]:
        for table in filter(lambda table: re.search(pattern, table), TABLES):
            for name, pipeline, job in pipelines(table):
                hidden = Hidden(
                    lambda frame, pipeline=pipeline: pipeline.predict_proba(frame)[:, 1]
                )
                solve(replace(hidden), replace(job, rows=job.rows[:1]), 0.5)  # loads the kernels
                found, seconds = solve(hidden, job, 0.5)
                per_row, in_model = seconds / len(found), hidden.seconds / seconds
                is_short = count_false(job, hidden, found, 0.5) or in_model < LEAST_MODEL_SHARE
                for method in ("random", "genetic"):
                    few = job.with_rows(DICE_ROWS)
                    theirs, answers = ask_dice(few, pipeline, method, 1)
                    costs = np.array(
                        [
                            np.nan if own is None else job.cost(few.rows.iloc[[at]], own)[0]
                            for at, own in enumerate(answers)
                        ]
                    )
                    ours = found["cost"].to_numpy()[:DICE_ROWS][~np.isnan(costs)]
                    share = ours.sum() / np.nansum(costs)
                    is_short |= not share <= MOST_COST_SHARE or theirs < LEAST_SPEEDUP * per_row
                    times = duration(theirs), duration(per_row), ratio(theirs / per_row)
                    yield [table, name, method, f"{share:.0%}", *times, f"{in_model:.0%}"]
                faults.extend([f"{name} on {table}"] * bool(is_short))

    header = ["Table", "Pipeline", "DiCE's method", "Our cost, of DiCE's", "DiCE a row"]
    print_table("Beside DiCE", [*header, "Ours a row", "Speed-up", "Time in `predict`"], lines())
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], "optima", "dice"])
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--only", default="", help="a pattern for TABLE/MODEL/TARGET")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    parts = options.parts or ["optima", "dice"]
    faults = beside_optima(options.rows, options.only) if "optima" in parts else []
    faults += beside_dice(options.only) if "dice" in parts else []
    sys.exit(f"Fell short: {'; '.join(faults)}." if faults else 0)
