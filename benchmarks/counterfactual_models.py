"""Fitted pipelines through `explain` and the command line, and the price of onnxruntime's check.

    python -m benchmarks.counterfactual_models [SECTION ...] [--rows 10000]

Times are CPU time. Every answer of a pipeline is checked with the pipeline's own `predict`.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import tomli_w
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier

from benchmarks.counterfactual_jobs import Job, statuses
from benchmarks.measure import SHARED_DATA, cpu_timed, duration, print_table, run_command
from optworkers.counterfactual import explain, load_model, save_model
from optworkers.counterfactual.models import Model
from optworkers.counterfactual.models.fitted import judges

ESTIMATORS = (
    LogisticRegression(),
    MLPClassifier((16,), max_iter=50, random_state=0),
    RandomForestClassifier(max_depth=7, random_state=0),
    HistGradientBoostingClassifier(random_state=0),
    XGBClassifier(n_jobs=1),
    LGBMClassifier(n_jobs=1, verbose=-1),
)


def pipelines(count: int) -> None:
    header = ["Table", "Last step", "Statuses", "Invalid"]
    header += ["`explain`, per row", "`run --workers 0`, per row"]
    lines = (_pipeline(name, last, count) for name in ("german", "credit") for last in ESTIMATORS)
    print_table(f"Pipelines, {count:,} declined rows", header, lines)


def _fitted(name: str, last: Any, count: int) -> tuple[Any, Any, Any]:
    """A pipeline, its table, and rows that it declines."""
    train = pd.read_parquet(SHARED_DATA / "everyday" / name / "train.parquet")
    labels, text = train.pop("label"), list(train.select_dtypes(exclude="number"))
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    steps = make_column_transformer((OneHotEncoder(), text), remainder=numbers)
    pipeline = make_pipeline(steps, last).fit(train, labels)
    rows = train[pipeline.predict(train) == 0].sample(count, replace=True, random_state=0)
    return pipeline, train, rows


def _pipeline(name: str, last: Any, count: int) -> list[str]:
    pipeline, train, rows = _fitted(name, last, count)
    keys: dict[str, Any] = {"target": {"class": 1}, "features": {"ranges_from": train}}
    explain(pipeline, rows[:50], **keys)  # imports and compiles
    explained, results = cpu_timed(explain, pipeline, rows, **keys)
    invalid = (pipeline.predict(results.counterfactuals().to_pandas()[list(train)]) != 1).sum()
    with TemporaryDirectory() as folder:
        save_model(pipeline, Path(folder, "model.onnx"), example=train)
        rows.to_parquet(Path(folder, "rows.parquet"), index=False)
        train.to_parquet(Path(folder, "train.parquet"))
        keys |= {"kind": "counterfactual", "model": "model.onnx", "input": "rows.parquet"}
        job = Path(folder, "job.toml")
        job.write_text(tomli_w.dumps(keys | {"features": {"ranges_from": "train.parquet"}}))
        usage = run_command("run", job, "--out", Path(folder, "out"), "--workers", 0)
        stored = pd.read_parquet(Path(folder, "out", "results")).sort_values("row")
    # The file's margin is not quite the object's, which matters to an answer on the very edge.
    assert np.isclose(stored["cost"], results.to_pandas()["cost"], 1e-3).mean() > 0.99
    times = explained / count, usage.cpu_seconds / count
    return [name, type(last).__name__, statuses(stored), str(invalid), *map(duration, times)]


def confirmation(count: int) -> None:
    def lines() -> Iterator[list[str]]:
        for name in ("grid118/lower", "grid118_deep/lower"):
            job = Job.sample(name).with_rows(2 * count)
            keys = job.settings | {"features": job.feature_table(job.reference)}
            explain(job.model, job.rows[:50], **keys)
            spent: list[float] = []
            with patch.object(Model, "run", _timed(Model.run, spent)):
                _timed(explain, spent)(job.model, job.rows, **keys)
            *inside, whole = np.array(spent) / len(job.rows)
            yield [name, duration(whole), duration(sum(inside)), f"{sum(inside) / whole:.1%}"]

    header = ["Job", "`explain`, per row", "Of that in onnxruntime", "Share"]
    print_table(f"Confirming answers, {2 * count:,} rows", header, lines())


def judge(count: int) -> None:
    """What the pipeline's own `predict` adds to many rows, and what one row costs beyond it."""

    def line(name: str, last: Any) -> list[str]:
        pipeline, train, rows = _fitted(name, last, count)
        keys: dict[str, Any] = {"target": {"class": 1}, "features": {"ranges_from": train}}

        def times(model: Any, some: Any) -> tuple[float, float]:
            spent: list[float] = []
            with patch.object(judges, "call", _timed(judges.call, spent)):
                _timed(explain, spent)(model, some, **keys)
            return spent[-1] - sum(spent[:-1]), sum(spent[:-1])

        first = times(pipeline, rows[:1])[0]
        loaded = load_model(pipeline, wanted_class=1, example=train)
        fitted, kept = (min(times(x, rows[:1])[0] for _ in range(5)) for x in (pipeline, loaded))
        ours, theirs = times(pipeline, rows)
        cells = map(duration, (ours / count, theirs / count))
        return [
            name,
            type(last).__name__,
            *cells,
            f"{theirs / ours:.0%}",
            *map(duration, (first, fitted, kept)),
        ]

    header = ["Table", "Last step", "A row", "Its judge", "Added"]
    header += ["One row: first call", "Second call", "Loaded"]
    line("german", XGBClassifier(n_estimators=20, n_jobs=1))  # imports and compiles
    lines = (line(name, last) for name in ("german", "credit") for last in ESTIMATORS[3:])
    print_table(f"The judge of a boosted pipeline, {count:,} declined rows", header, lines)


def _timed(function: Any, spent: list[float]) -> Any:
    def call(*arguments: Any, **keys: Any) -> Any:
        seconds, result = cpu_timed(function, *arguments, **keys)
        spent.append(seconds)
        return result

    return call


if __name__ == "__main__":
    sections = {"confirmation": confirmation, "judge": judge, "pipelines": pipelines}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=[[], *sections])
    parser.add_argument("--rows", type=int, default=10_000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with threadpool_limits(1):  # threads that wait for each other would count as CPU time
        for section in options.sections or sections:
            sections[section](options.rows)
