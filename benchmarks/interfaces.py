"""Each feature through each interface, on inputs from a fresh seed.

    python -m benchmarks.interfaces [SEED [WORDS OF A FEATURE]]

Times are wall time. A command's includes its start-up, and Ray's includes starting Ray.
"""

import json
import runpy
import secrets
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tomli_w
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, StandardScaler

import optworkers
from benchmarks import dependent_tables
from benchmarks.measure import duration, print_table, ratio, run_command, wall_timed
from optworkers.anomaly import AnomalyDetector
from optworkers.counterfactual import explain, save_model
from optworkers.projection import Tree, project

HEADER = [
    *("Feature", "Rows", "Not settled", "Python", "Ten times the rows"),
    *("`--workers 0`", "Ten times the rows", "Ray, 2 workers"),
]
NUMBERS = [f"x{at}" for at in range(12)]
RULES = {name: {"step": 0.05, "max_up": 1.5, "max_down": 1.5} for name in NUMBERS} | {
    "grade": {"levels": [*"abcd"], "ordered": True, "direction": "up"}
}
PRICES = {name: {"weight_up": 10, "weight_down": 25, "fixed_cost": 5} for name in NUMBERS} | {
    "grade": {"switch_cost": {"c": 30, "d": 60}}
}
SCORING = """
import numpy as np

def model(rows):
    merit = rows.x0 - rows.x2 + rows.x3 * rows.x4 + np.sin(rows.x5) + (rows.grade == "d") - 0.6
    return 1 / (1 + np.exp(-merit))
"""


class Case(NamedTuple):
    name: str
    rows: pd.DataFrame
    job: dict[str, Any]  # less its input
    in_python: Callable[[pd.DataFrame], object]


def people(rng: np.random.Generator, mixing: np.ndarray, count: int) -> tuple[pd.DataFrame, Any]:
    """Correlated numbers and a category, and a merit that is not linear in them."""
    table = pd.DataFrame(rng.normal(size=(count, len(mixing))) @ mixing, columns=NUMBERS)
    table["x1"] = table.x0 + rng.exponential(size=count)  # a relation for `keep_relations`
    grade = rng.integers(4, size=count)
    merit = table.x0 - table.x2 + table.x3 * table.x4 + np.sin(table.x5) + 0.4 * grade - 0.6
    return table.assign(grade=np.array([*"abcd"])[grade]), merit + rng.logistic(size=count) / 2


def counterfactual_cases(rng: np.random.Generator, folder: Path) -> Iterator[Case]:
    mixing = np.eye(len(NUMBERS)) + rng.normal(0, 0.2, (len(NUMBERS),) * 2)
    (train, merit), (rows, _) = people(rng, mixing, 4_000), people(rng, mixing, 20_000)
    train.to_parquet(folder / "train.parquet")

    def saved(name: str, estimator: Any, edges: tuple[float, ...] = (0,), step: Any = None) -> str:
        step = step or StandardScaler()
        columns = make_column_transformer((OneHotEncoder(), ["grade"]), remainder=step)
        with warnings.catch_warnings(action="ignore"):
            fitted = make_pipeline(columns, estimator).fit(train, np.digitize(merit, edges))
        save_model(fitted, folder / f"{name}.onnx", example=train)
        return str(folder / f"{name}.onnx")

    def case(name: str, model: Any, count: int, features: Any = (), **keys: Any) -> Case:
        features = {"ranges_from": str(folder / "train.parquet"), **dict(features)}
        keys = {"target": {"class": 1}, "features": features} | keys
        job = {"kind": "counterfactual", "model": model} | keys
        is_script = str(model).endswith(":model")
        in_memory = runpy.run_path(model.removesuffix(":model"))["model"] if is_script else model
        return Case(name, rows[:count], job, partial(explain, in_memory, **keys))

    boosted = partial(LGBMClassifier, verbose=-1, n_jobs=1, subsample=0.6, subsample_freq=1)
    trees = [saved(f"trees{seed}", boosted(random_state=seed)) for seed in range(5)]
    network = saved("network", MLPClassifier((64, 32), max_iter=60, random_state=0))
    yield case("Logistic pipeline", saved("linear", LogisticRegression()), 20_000)
    yield case("LightGBM pipeline", trees[0], 20_000)
    yield case("The same, three classes", saved("three", boosted(), (-1, 1)), 2_000)
    yield case("The same, steps and limits", trees[0], 20_000, feature=RULES)
    yield case("The same, the opposite class", trees[0], 20_000, target={"class": "opposite"})
    priced = {"feature": PRICES, "cost": {"scale": "none", "sparsity": 0, "max_cost": 30}}
    yield case("The same, a price list and `max_cost`", trees[0], 20_000, **priced)
    yield case("The same, `only` two features", trees[0], 20_000, {"only": ["x5", "grade"]})
    isotonic = CalibratedClassifierCV(boosted(), method="isotonic", ensemble=False)
    yield case("The same, calibrated", saved("calibrated", isotonic), 20_000)
    scorecard = saved("scorecard", LogisticRegression(), step=KBinsDiscretizer(8))
    yield case("A scorecard", scorecard, 20_000)
    yield case("Five such models", trees, 2_000)
    yield case("MLP of (64, 32)", network, 2_000)
    yield case("The same, steps and limits", network, 2_000, feature=RULES)
    (folder / "scoring.py").write_text(SCORING)
    script = f"{folder / 'scoring.py'}:model"
    yield case("A function, through `predict`", script, 2_000, target={"at_least": 0.5})


def dependent_cases(rng: np.random.Generator, folder: Path) -> Iterator[Case]:
    kinds = {"Three ratios": dependent_tables.credit, "Tied levels": dependent_tables.churn}
    for name, made in kinds.items():
        table, labels, *_ = made(6_000, rng.integers(2**32))
        table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
        train, path = table[:4_000], str(folder / "dependent.parquet")
        train.to_parquet(path)
        fitted = LGBMClassifier(verbose=-1, n_jobs=1).fit(train, labels[:4_000])
        save_model(fitted, model := str(folder / "dependent.onnx"), example=train)
        keys = {"target": {"class": 1}, "features": {"ranges_from": path}}
        job = {"kind": "counterfactual", "model": model} | keys
        yield Case(f"{name}, LightGBM", table[4_000:], job, partial(explain, model, **keys))


def other_cases(rng: np.random.Generator, folder: Path) -> Iterator[Case]:
    leaves = [f"leaf{at}" for at in range(24)]
    groups = [
        {"name": f"group{at}", "max": 30, "children": [{"name": own} for own in leaves[at::4]]}
        for at in range(4)
    ]
    (folder / "tree.json").write_text(json.dumps({"name": "all", "equals": 80, "children": groups}))
    tree, stocks = Tree.from_json(folder / "tree.json"), [f"stock_{leaf}" for leaf in leaves]
    rows = pd.DataFrame(rng.uniform(0, 8, (1_000_000, 48)), columns=leaves + stocks)
    rows[stocks] += 4
    job = {"kind": "projection", "tree": str(folder / "tree.json"), "high": "stock_{name}"}

    def projected(rows: pd.DataFrame, **keys: Any) -> object:
        return project(rows[leaves], tree, high=rows[stocks].to_numpy(), **keys)

    yield Case("Projection with bounds for each row", rows, job, projected)
    shared = {"weights": "proportional"}
    yield Case("The same, proportional", rows, job | shared, partial(projected, **shared))
    rows, _ = people(rng, np.eye(len(NUMBERS)), 200_000)
    job = {"kind": "anomaly", "values": "raw"}
    yield Case("Anomaly tuning", rows, job, lambda rows: AnomalyDetector().fit_predict(rows))
    hours, meters = np.divmod(np.arange(200_000), 20)
    load = (1 + meters) * np.exp(np.sin(hours * np.pi / 12) / 3 + rng.normal(0, 0.03, len(hours)))
    at = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    rows = pd.DataFrame({"at": at, "meter": [f"m{meter}" for meter in meters], "load": load})
    keys = {"time": "at", "series": "meter"}
    in_python = AnomalyDetector(**keys).fit_predict
    yield Case("The same, 20 meters in time", rows, job | keys, in_python)


def measure(case: Case, folder: Path) -> list[object]:
    sizes = case.rows[: len(case.rows) // 10], case.rows
    case.in_python(sizes[0])  # compiles or loads the kernels
    in_python, commands = [wall_timed(case.in_python, rows)[0] for rows in sizes], []
    for at, (rows, workers) in enumerate(zip([*sizes, case.rows], (0, 0, 2), strict=True)):
        rows.to_parquet(folder / "rows.parquet")
        (folder / "job.toml").write_text(tomli_w.dumps(case.job | {"input": "rows.parquet"}))
        out = folder / f"run{at}"
        commands.append(run_command("run", folder / "job.toml", "--out", out, "--workers", workers))
    statuses = optworkers.open_results(out).summary()["statuses"]
    unsettled = sum(
        statuses.get(own, 0) for own in ("feasible", "unknown", "invalid_input", "error")
    )
    small, large, on_ray = (usage.seconds for usage in commands)
    return [
        *(case.name, f"{len(case.rows):,}", unsettled),
        *(duration(in_python[1]), ratio(in_python[1] / in_python[0])),
        *(duration(large), ratio(large / small), duration(on_ray)),
    ]


def lines(seed: int, words: str) -> Iterator[list[object]]:
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        for cases in (counterfactual_cases, dependent_cases, other_cases):
            for case in cases(rng, Path(scratch)):
                if words in case.name:
                    yield measure(case, Path(tempfile.mkdtemp(dir=scratch)))


if __name__ == "__main__":
    seed = int(sys.argv[1]) if sys.argv[1:] else secrets.randbelow(1_000_000)
    print_table(f"Seed {seed}", HEADER, lines(seed, " ".join(sys.argv[2:])))
