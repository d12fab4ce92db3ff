"""The search through `predict`: beside proved optima, and beside DiCE on the same pipelines.

    python -m benchmarks.counterfactual_black_box [optima] [dice] [--rows 50] [--only PATTERN]

Each model is hidden behind a function, and times are CPU time. The script fails if an answer does
not hold, if a lower bound is false, or if a target below is missed.
"""

import argparse
import contextlib
import io
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.counterfactual_jobs import Job
from benchmarks.deployed_models import Data
from benchmarks.measure import duration, print_table, ratio
from benchmarks.tree_jobs import EVERYDAY, MODELS, TABLES, TreeJob
from optworkers.counterfactual import explain, load_model

LEAST_ANSWERED, LEAST_NEAR, NEAR = 0.99, 0.92, 1.01
MOST_COST_SHARE, LEAST_SPEEDUP, LEAST_MODEL_SHARE = 0.5, 20, 0.5
DICE_ROWS, OUR_ROWS, TRAINING_ROWS = 10, 1_000, 5_000


@dataclass
class Hidden:
    """A function of a data frame, which counts its rows and its time."""

    function: Callable[[pd.DataFrame], np.ndarray]
    rows: int = 0
    seconds: float = 0.0

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        started = time.process_time()
        numbers = self.function(frame)
        self.rows, self.seconds = (
            self.rows + len(frame),
            self.seconds + time.process_time() - started,
        )
        return numbers


def solve(model: Any, job: Job, level: float) -> tuple[pd.DataFrame, float]:
    """The records, each with its answer's cells, and the time that they took."""
    keys = job.settings | {"target": {"at_least": level}, "solver": {"time_limit": 20}}
    started = time.process_time()
    results = explain(model, job.rows, **keys, features=job.feature_table(job.reference))
    seconds = time.process_time() - started
    answers = results.counterfactuals().to_pandas().set_index("row")[list(job.rows)]
    return results.table().to_pandas().set_index("row").join(answers), seconds


def count_false(job: Job, hidden: Hidden, found: pd.DataFrame, level: float) -> int:
    found = found[found["cost"].notna()]
    rows, answers = job.rows.iloc[found.index], found[list(job.rows)]
    holds = (hidden.function(answers) >= level) & job.obeys_rules(rows, answers)
    return int((~holds | ~np.isclose(job.cost(rows, answers), found["cost"])).sum())


def beside_optima(count: int, pattern: str) -> list[str]:
    """Returns what fell short. Where a proof takes over 20 s, its best answer stands in."""
    totals: Counter[str] = Counter()

    def lines() -> Iterator[list[Any]]:
        for table, kind, level in product(TABLES, (*MODELS, "mlp100", "mlp128x64"), (0.5, 0.8)):
            if not re.search(pattern, f"{table}/{kind}/{level}"):
                continue
            job = TreeJob.sample(f"{table}/{kind}")
            job, model = replace(job, rows=job.rows[:count]), load_model(job.model, output=1)
            hidden = Hidden(lambda frame, job=job, model=model: model.predict(job.encode(frame)))
            best, (found, seconds) = solve(model, job, level)[0], solve(hidden, job, level)
            shares = (found["cost"] / best["cost"])[best["cost"] > 0]
            own = {"rows": len(shares), "answered": shares.count(), "near": (shares <= NEAR).sum()}
            is_false_bound = found["lower_bound"] > best["cost"] * (1 + 1e-3)
            totals.update(own, false=count_false(job, hidden, found, level) + is_false_bound.sum())
            spent = f"{hidden.rows // len(found):,}", duration(seconds / len(found))
            yield [table, kind, level, *own.values(), f"{shares.max() - 1:.1%}", *spent]

    header = ["Table", "Model", "Target", "Rows with an answer", "Answered", "Within 1%"]
    print_table("Beside proved optima", [*header, "Worst", "Predictions a row", "Per row"], lines())
    answered, near = totals["answered"] / totals["rows"], totals["near"] / totals["rows"]
    print(f"\nOf {totals['rows']:,} rows, {answered:.1%} are answered, and {near:.1%} within 1%.")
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


def dice_costs(pipeline: Any, job: Job, method: str) -> tuple[np.ndarray, float]:
    """The cost of DiCE's one answer to each row, NaN if it has none, and its time for a row."""
    import dice_ml
    from raiutils.exceptions import UserConfigValidationException

    types = {name: object for name, keys in job.features.items() if "levels" in keys}
    numeric = [name for name in job.rows if name not in types]
    table = job.reference.astype(types).assign(outcome=pipeline.predict(job.reference))
    data = dice_ml.Data(dataframe=table, continuous_features=numeric, outcome_name="outcome")
    dice = dice_ml.Dice(data, dice_ml.Model(model=pipeline, backend="sklearn"), method=method)
    costs, started = np.full(DICE_ROWS, np.nan), time.process_time()
    for at in range(DICE_ROWS):
        row = job.rows.iloc[[at]].astype(types)
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.suppress(UserConfigValidationException),  # it found none
        ):
            found = dice.generate_counterfactuals(row, 1, 1).cf_examples_list[0]
            sparse = found.final_cfs_df_sparse
            answer = (found.final_cfs_df if sparse is None else sparse)[list(row)]
            costs[at] = job.cost(row, answer.astype(dict.fromkeys(numeric, float)))[0]
    return costs, (time.process_time() - started) / DICE_ROWS


def beside_dice(pattern: str) -> list[str]:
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
                    costs, theirs = dice_costs(pipeline, job, method)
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
