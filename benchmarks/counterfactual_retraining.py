"""How many answers survive retraining, and at what cost: several models against a firmer target.

    python -m benchmarks.counterfactual_retraining [TABLE ...]

Ten models are trained. Answers are sought on the first, or on the first five, and tried on the
other five in their own library, where an answer holds if the probability is at least 0.5.
"""

import sys
import tomllib
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.measure import SHARED_DATA, cpu_timed, duration, print_table
from optworkers.counterfactual import explain, load_model

ROWS, TRAINING_ROWS = 100, 8_000
TARGETS = {1: (0.5, 0.6, 0.7, 0.8, 0.9, 0.95), 5: (0.5, 0.55, 0.6, 0.7, 0.8)}  # by model count
HEADER = ["Models", "Target", "Proved", "Answered", "Per row", "Mean cost", "Holds when retrained"]


def mlp(inputs: pd.DataFrame, labels: pd.Series, seed: int) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return make_pipeline(StandardScaler(), MLPClassifier(random_state=seed)).fit(inputs, labels)


def lightgbm(inputs: pd.DataFrame, labels: pd.Series, seed: int) -> Any:
    sample = np.random.default_rng(seed).integers(len(inputs), size=len(inputs))
    return LGBMClassifier(verbose=-1, n_jobs=1).fit(inputs.iloc[sample], labels.iloc[sample])


def measure(table: str, train_model: Any) -> Iterator[list[object]]:
    folder = SHARED_DATA / "everyday" / table
    job = tomllib.loads((folder / "lightgbm.toml").read_text())
    names = job["features"]["order"]
    train, test = (pd.read_parquet(folder / f"{part}.parquet") for part in ("train", "test"))
    inputs, labels = train[names][:TRAINING_ROWS].astype(float), train["label"][:TRAINING_ROWS]
    fitted = [train_model(inputs, labels, seed) for seed in range(10)]
    models, test = [load_model(each, 1) for each in fitted[:5]], test[names].astype(float)
    is_approved = fitted[0].predict_proba(test)[:, 1] >= 0.5

    def survival(rows: pd.DataFrame) -> str:
        return f"{np.mean([each.predict_proba(rows)[:, 1] >= 0.5 for each in fitted[5:]]):.0%}"

    keys = {"features": {"ranges_from": train[names]}, "feature": job.get("feature", {})}
    rows = test[~is_approved][:ROWS]
    for count, targets in TARGETS.items():
        explain(models[:count], rows[:1], target={"at_least": 0.5}, **keys)  # loads the kernels
        for target in targets:
            call = partial(explain, models[:count], rows, target={"at_least": target}, **keys)
            seconds, found = cpu_timed(call)
            summary = found.summary()
            proved = sum(summary["statuses"].get(own, 0) for own in ("optimal", "infeasible"))
            answers = found.counterfactuals().select(names).to_pandas().astype(float)
            shares = (f"{each / len(rows):.0%}" for each in (proved, len(answers)))
            cost = f"{summary['mean_cost']:.3f}"
            yield [count, target, *shares, duration(seconds / len(rows)), cost, survival(answers)]
    yield ["Rows that the first model approves", *[""] * 5, survival(test[is_approved])]


if __name__ == "__main__":
    for table in sys.argv[1:] or ("credit", "magic"):
        print_table(f"{table}: MLPs from different seeds", HEADER, measure(table, mlp))
        print_table(f"{table}: LightGBM on bootstrap samples", HEADER, measure(table, lightgbm))
