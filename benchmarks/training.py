"""What convexity costs on the everyday tables: python -m benchmarks.training [SEED]

`fit` sees only train.parquet. Its network is then scored on test.parquet, beside the best of the
three scikit-learn MLPs that come with each table. It also explains the first test rows that it
puts below 0.5, with every feature free to change within the training table's range.
"""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.measure import SHARED_DATA, cpu_timed, duration, print_table
from optworkers.counterfactual import explain
from optworkers.counterfactual.torch import FittedICNN, fit

TABLES = ("credit", "german", "magic", "spambase")
MLPS = ("mlp100", "mlp64x32", "mlp128x64")
EXPLAINED_ROWS = 30


def mlp_auc(job_file: Path, test: pd.DataFrame) -> float:
    job, columns = tomllib.loads(job_file.read_text()), []
    for name in job["features"]["order"]:
        levels = job.get("feature", {}).get(name, {}).get("levels")
        columns += [test[name] == level for level in levels] if levels else [test[name]]
    session = onnxruntime.InferenceSession(job_file.with_suffix(".onnx"))
    feed = {session.get_inputs()[0].name: np.column_stack(columns).astype(np.float32)}
    return roc_auc_score(test["label"], [row[1] for row in session.run(None, feed)[1]])


def explained(fitted: FittedICNN, folder: Path, test: pd.DataFrame) -> tuple[str, str]:
    declined = test[fitted.predict(test) < 0.5].head(EXPLAINED_ROWS)
    features = {"ranges_from": folder / "train.parquet"}
    records = list(explain(fitted, declined, target={"at_least": 0.5}, features=features))
    proved = sum(record["status"] in ("optimal", "infeasible") for record in records)
    median = np.median([record["seconds"] for record in records])
    return f"{proved} of {len(records)}", duration(median)


def rows(seed: int) -> Iterator[tuple[str, ...]]:
    for name in TABLES:
        folder = SHARED_DATA / "everyday" / name
        seconds, fitted = cpu_timed(fit, folder / "train.parquet", "label", seed=seed)
        test = pd.read_parquet(folder / "test.parquet")
        own = roc_auc_score(test["label"], fitted.predict(test))
        best = max(mlp_auc(folder / f"{mlp}.toml", test) for mlp in MLPS)
        figures = fitted.quality[fitted.shape], fitted.quality["mlp"], own, best
        aucs = (f"{auc:.3f}" for auc in figures)
        yield name, fitted.shape, duration(seconds), *aucs, *explained(fitted, folder, test)


if __name__ == "__main__":
    header = "Table|Shape|CPU time|Held out: ICNN|Held out: its MLP|Test: ICNN|Test: best given MLP"
    header += "|Rows proved|Median time a row"
    print_table("`fit`: ROC AUC", header.split("|"), rows(int(sys.argv[1]) if sys.argv[1:] else 0))
