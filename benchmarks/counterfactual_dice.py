"""DiCE on the rows of a job."""

import contextlib
import io
import warnings
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.counterfactual_jobs import Job
from benchmarks.measure import cpu_timed

CANDIDATES = 4  # DiCE is asked for several answers, and credited with its best


class Classifier:
    """For a job whose target is a score of at most zero, which is class 1."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def predict_proba(self, rows: pd.DataFrame) -> np.ndarray:
        on_target = np.exp(-np.logaddexp(0, self.job.predict(rows)))
        return np.column_stack([1 - on_target, on_target])

    def predict(self, rows: pd.DataFrame) -> np.ndarray:
        return self.predict_proba(rows).argmax(axis=1)


def run_dice(job: Job, method: str) -> tuple[float, np.ndarray, np.ndarray]:
    """Seconds per row, whether each row's answer flips the model, and its cost if fully valid."""
    seconds, found = ask_dice(job, Classifier(job), method, CANDIDATES)
    flips, costs = np.zeros(len(found), bool), np.full(len(found), np.nan)
    for position, answers in enumerate(found):
        if answers is not None:
            rows = job.rows.iloc[[position] * len(answers)]
            reaches = job.reaches_target(rows, answers)
            valid = reaches & job.obeys_rules(rows, answers)
            flips[position] = reaches.any()
            costs[position] = job.cost(rows, answers)[valid].min() if valid.any() else np.nan
    return seconds, flips, costs


def ask_dice(
    job: Job, classifier: Any, method: str, count: int
) -> tuple[float, list[pd.DataFrame | None]]:
    """Seconds per row, and for each row up to `count` answers of class 1."""
    import dice_ml

    numeric = [name for name, keys in job.features.items() if "levels" not in keys]
    types = dict.fromkeys(job.features, object) | {
        name: float if (job.reference[name] % 1).any() else int for name in numeric
    }
    reference, rows = job.reference.astype(types), job.rows.astype(types)
    data = dice_ml.Data(
        dataframe=reference.assign(outcome=classifier.predict(reference)),
        continuous_features=numeric,
        outcome_name="outcome",
    )
    dice = dice_ml.Dice(data, dice_ml.Model(model=classifier, backend="sklearn"), method=method)
    seconds, found = cpu_timed(
        lambda: [_answers(dice, job, rows.iloc[[at]], count) for at in range(len(rows))]
    )
    seconds /= len(rows)
    return seconds, [None if each is None else each[list(types)].astype(types) for each in found]


def _answers(dice, job: Job, row: pd.DataFrame, count: int) -> pd.DataFrame | None:
    """DiCE is given the bounds, directions and immutables. It has no cap on changes."""
    from raiutils.exceptions import UserConfigValidationException

    mutable = {name: keys for name, keys in job.features.items() if not keys.get("immutable")}
    ranges = {
        name: [row[name].iloc[0] if keys.get("direction") == "up" else keys["min"], keys["max"]]
        for name, keys in mutable.items()
        if "levels" not in keys
    }
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            found = dice.generate_counterfactuals(
                row, count, 1, features_to_vary=list(mutable), permitted_range=ranges
            ).cf_examples_list[0]
        except UserConfigValidationException:  # its way of saying that it found none
            return None
    return found.final_cfs_df if found.final_cfs_df_sparse is None else found.final_cfs_df_sparse
