"""What realistic rules, and several networks at once, add to the time of a row.

    python -m benchmarks.counterfactual_rules [rules | networks] [--rows N] [--tables WORD ...]

Times are CPU time of `explain`, on the everyday tables and at the default limit.
"""

import argparse
import tomllib
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.measure import SHARED_DATA, duration, net_cpu_seconds, print_table, ratio
from optworkers.counterfactual import explain, load_model

EVERYDAY = SHARED_DATA / "everyday"
TRAINING_ROWS = 4000


def job_keys(table: str, model: str) -> dict[str, Any]:
    keys = tomllib.loads((EVERYDAY / table / f"{model}.toml").read_text())
    keys["features"]["ranges_from"] = pd.read_parquet(EVERYDAY / table / "train.parquet")
    del keys["target"]["output"]  # the models are loaded with it
    return {name: keys.get(name, {}) for name in ("target", "features", "feature")}


def with_rules(keys: dict[str, Any]) -> dict[str, Any]:
    """Every other number gets a limit of 20%, all get a round step, and two must rise together."""
    train, feature = keys["features"]["ranges_from"], dict(keys["feature"])
    numbers = [
        name
        for name in keys["features"]["order"]
        if not {"levels", "immutable"} & feature.get(name, {}).keys()
    ]
    for position, name in enumerate(numbers):
        own = dict(feature.get(name, {}))
        step = float(10 ** np.floor(np.log10(np.ptp(train[name]) / 50)))
        if step > 1 or not own.get("integer"):
            own["step"] = step
        if position % 2 == 0:
            sides = {"up": ["max_up"], "down": ["max_down"]}
            own |= dict.fromkeys(sides.get(own.get("direction"), ["max_up", "max_down"]), "20%")
        feature[name] = own
    terms = {numbers[1]: 1 / train[numbers[1]].std(), numbers[3]: -1 / train[numbers[3]].std()}
    constraint = {"on": "change", "terms": terms, "at_least": 0}
    return keys | {"feature": feature, "constraint": [constraint]}


def timed(model: Any, rows: pd.DataFrame, keys: dict[str, Any]) -> tuple[float, str]:
    """The time of a row, less that of setting up, and how many rows were proved."""
    seconds, found = net_cpu_seconds(partial(explain, model, **keys), rows)
    status = found.to_pandas()["status"]
    proved = status.isin(["optimal", "infeasible", "satisfied"]).sum()
    return seconds / len(rows), f"{proved} of {len(rows)}"


def rules(tables: list[str], n_rows: int) -> Iterator[list[str]]:
    for table in tables:
        for name in ("mlp100", "mlp64x32", "mlp128x64"):
            model, keys = load_model(EVERYDAY / table / f"{name}.onnx", 1), job_keys(table, name)
            rows = pd.read_parquet(EVERYDAY / table / f"{name}.rows.parquet").iloc[:n_rows]
            yield compared(
                f"{table}/{name}", timed(model, rows, keys), timed(model, rows, with_rules(keys))
            )


def trained(train: pd.DataFrame, names: list[str], seed: int) -> bytes:
    from skl2onnx import to_onnx
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    (label,) = set(train) - set(names)
    train = train.iloc[:TRAINING_ROWS]
    inputs = train[names].to_numpy(np.float32)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(random_state=seed))
    with warnings.catch_warnings(action="ignore"):
        pipeline.fit(inputs, train[label])
    return to_onnx(pipeline, inputs[:1], options={"zipmap": False}).SerializeToString()


def networks(tables: list[str], n_rows: int) -> Iterator[list[str]]:
    for table in tables:
        keys = job_keys(table, "mlp100")
        if any("levels" in own for own in keys["feature"].values()):
            continue
        train, names = keys["features"]["ranges_from"], keys["features"]["order"]
        models = [load_model(trained(train, names, seed), 1) for seed in range(5)]
        rows = pd.read_parquet(EVERYDAY / table / "mlp100.rows.parquet").iloc[:n_rows]
        alone = [timed(model, rows, keys) for model in models]
        mean = float(np.mean([seconds for seconds, _ in alone]))
        yield compared(table, (mean, alone[0][1]), timed(models, rows, keys))


def compared(name: str, plain: tuple[float, str], harder: tuple[float, str]) -> list[str]:
    cells = [cell for seconds, proved in (plain, harder) for cell in (duration(seconds), proved)]
    return [name, *cells, ratio(harder[0] / plain[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", nargs="?", choices=["rules", "networks"])
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--tables", nargs="+", default=["credit", "german", "magic", "spambase"])
    arguments = parser.parse_args()
    parts = [(rules, "Plain", "With rules"), (networks, "One MLP", "Five MLPs")]
    for part, plain, harder in parts:
        if arguments.part in (None, part.__name__):
            header = ["Job", plain, "Proved", harder, "Proved", "Ratio"]
            print_table(f"Time per row: {harder}", header, part(arguments.tables, arguments.rows))


if __name__ == "__main__":
    main()
