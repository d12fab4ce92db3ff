"""Counterfactuals on fresh random models of every shape, through each interface, beside HiGHS.

    python -m benchmarks.counterfactual_matrix [WORD ...] [--seed N] [--seconds S] [--no-ray]

Words choose the cells whose names contain them. Both sides get the same time limit for a row, and
the peer's ratio is a least value where it ran out of time. Runs through the command line include
start-up. Times are CPU time, but for Ray's wall time. The whole takes about a quarter of an hour.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

from benchmarks.counterfactual_jobs import Job, statuses
from benchmarks.counterfactual_textbook import excess_cost, time_peer
from benchmarks.measure import cpu_timed, duration, print_table, ratio
from optworkers.counterfactual import explain, load_model

TIME_LIMIT = 2.0
PEER_ROWS = 3
DISTINCT_ROWS = 500
FEWEST_ROWS, MOST_ROWS = 20, 20_000


@dataclass(frozen=True)
class Cell:
    n_features: int = 100
    widths: tuple[int, ...] = (64, 64)
    sparsity: float = 0.1
    changes: int = 4  # about how many an answer needs
    unscaled: bool = False
    mostly_infeasible: bool = False
    convex: bool = True
    rises: bool = False


SHAPES = {
    "base": Cell(),
    "10 features": Cell(n_features=10, changes=2),
    "2,000 features": Cell(n_features=2000),
    "one layer": Cell(widths=(64,)),
    "four layers": Cell(widths=(64,) * 4),
    "six layers": Cell(widths=(64,) * 6),
    "1,000 neurons": Cell(widths=(500, 500)),
    "sparsity 0": Cell(sparsity=0.0),
    "sparsity 0.001": Cell(sparsity=0.001),
    "sparsity 10": Cell(sparsity=10.0),
    "30 changes": Cell(n_features=300, changes=30),
    "scales 1e-3 to 1e6": Cell(unscaled=True),
    "mostly infeasible": Cell(n_features=30, mostly_infeasible=True),
}
NOT_CONVEX = Cell(n_features=20, widths=(32, 32), changes=2, convex=False)
CELLS = {
    **{f"lower: {name}": cell for name, cell in SHAPES.items()},
    **{f"raise: {name}": replace(cell, rises=True) for name, cell in SHAPES.items()},
    "not convex: base": NOT_CONVEX,
    "not convex: one layer of 100": replace(NOT_CONVEX, widths=(100,)),
    "not convex: four layers": replace(NOT_CONVEX, widths=(32,) * 4),
    "not convex: 100 features": replace(NOT_CONVEX, n_features=100),
    "not convex: sparsity 0": replace(NOT_CONVEX, sparsity=0.0),
    "not convex: mostly infeasible": replace(NOT_CONVEX, mostly_infeasible=True),
}


def write_model(path: Path, cell: Cell, units: np.ndarray, rng: np.random.Generator) -> None:
    """As in trained models, the features differ in how much they matter."""
    importance = rng.lognormal(0, 0.7, cell.n_features)
    importance /= np.linalg.norm(importance)
    arrays = {"mean": units / 2, "deviation": units / np.sqrt(12)}
    nodes = [("Sub", ["x", "mean"], "centred"), ("Div", ["centred", "deviation"], "scaled")]
    for layer, width in enumerate((*cell.widths, 1)):
        arrays[f"b{layer}"] = 0.3 * rng.normal(size=width) - 0.4 * (cell.convex and layer > 0)
        total = f"b{layer}"
        if layer == 0 or cell.convex:
            skip = importance[:, None] * rng.normal(size=(cell.n_features, width))
            arrays[f"u{layer}"] = skip * (1 if layer == 0 else 0.3)
            nodes.append(("Gemm", ["scaled", f"u{layer}", total], total := f"skip{layer}"))
        if layer > 0:
            fan_in = cell.widths[layer - 1]
            weights = rng.normal(size=(fan_in, width))
            arrays[f"w{layer}"] = (
                1.5 * np.abs(weights) / fan_in if cell.convex else weights * np.sqrt(2 / fan_in)
            )
            nodes.append(("Gemm", [f"z{layer - 1}", f"w{layer}", total], total := f"sum{layer}"))
        nodes.append(("Relu", [total], f"z{layer}"))
    nodes[-1] = ("Identity", [total], "y")
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, [output]) for operator, inputs, output in nodes],
        "random",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", cell.n_features])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 1])],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


def greedy_shift(job: Job, position: int, changes: int, sign: int) -> float:
    """How far a row's score moves when its most useful features, one by one, go to a bound."""
    row = job.rows.iloc[position].to_numpy()
    ends = job.reference.min().to_numpy(), job.reference.max().to_numpy()
    start = job.predict(job.rows.iloc[[position]])[0]
    for _ in range(changes):
        trials = np.vstack([np.where(np.eye(len(row), dtype=bool), end, row) for end in ends])
        scores = job.predict(pd.DataFrame(trials, columns=job.rows.columns))
        row, score = trials[np.argmax(sign * scores)], scores[np.argmax(sign * scores)]
    return score - start


def make_job(cell: Cell, path: Path, rng: np.random.Generator) -> Job:
    units = np.logspace(-3, 6, cell.n_features) if cell.unscaled else np.ones(cell.n_features)
    write_model(path, cell, units, rng)
    names = [f"x{position}" for position in range(cell.n_features)]
    rows = pd.DataFrame(rng.random((DISTINCT_ROWS, cell.n_features)) * units, columns=names)
    cost = {"sparsity": cell.sparsity} | ({"max_changes": 3} if cell.mostly_infeasible else {})
    job = Job(path, rows, rows, {"cost": cost, "solver": {"time_limit": TIME_LIMIT}})
    changes, sign = 3 if cell.mostly_infeasible else cell.changes, 1 if cell.rises else -1
    shifts = [sign * greedy_shift(job, position, changes, sign) for position in range(5)]
    shift = sign * float(1.01 * max(shifts) if cell.mostly_infeasible else 0.9 * np.median(shifts))
    return job.with_settings(
        target={"at_least" if cell.rises else "at_most": shift, "relative": True}
    )


def in_python(job: Job) -> tuple[pd.DataFrame, float]:
    model, features = load_model(job.model), job.feature_table(job.reference)
    keys = job.settings | {"features": features}
    seconds, explanations = cpu_timed(explain, model, job.rows, **keys)
    return explanations.to_pandas(), seconds


def measure(name: str, job: Job, seconds: float, with_ray: bool) -> list[str]:
    probe, _ = in_python(job.with_rows(PEER_ROWS))
    affordable = int(seconds / max(probe["seconds"].mean(), 1e-6))
    small = job.with_rows(int(np.clip(affordable // 10, FEWEST_ROWS, MOST_ROWS // 10)))
    records, small_seconds = in_python(small)
    large, large_seconds, growth = small, small_seconds, "not run"
    if small_seconds < seconds:
        large = small.with_rows(10 * len(small.rows))
        records, large_seconds = in_python(large)
        growth = ratio(large_seconds / small_seconds)
    runs = [large.run("--workers", count) for count in ((0, 2) if with_ray else (0,))]
    peer = time_peer(job, PEER_ROWS, limit=TIME_LIMIT)
    invalid = sum(map(large.count_invalid, [records, *(run.records for run in runs)]))
    totals = [large_seconds, runs[0].usage.cpu_seconds, *(run.usage.seconds for run in runs[1:])]
    per_row = [total / len(large.rows) for total in totals]
    times = [f"{duration(each)} ({ratio(peer.seconds_per_row / each)})" for each in per_row]
    return [
        name,
        f"{len(large.rows):,}",
        statuses(records),
        f"{records['n_changes'].astype(float).mean():.1f}",
        str(invalid),
        f"{duration(peer.seconds_per_row)}, {peer.proved} of {PEER_ROWS} proved",
        *times,
        growth,
        excess_cost(probe["cost"].to_numpy(float), peer.costs),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", help="run the cells whose names contain any of these")
    parser.add_argument("--seed", type=int, default=time.time_ns() % 10**6)
    parser.add_argument("--seconds", type=float, default=3.0, help="solving time to aim at per run")
    parser.add_argument("--no-ray", action="store_true")
    arguments = parser.parse_args()

    def rows() -> Iterator[list[str]]:
        for index, (name, cell) in enumerate(CELLS.items()):
            if any(word in name for word in arguments.words or [""]):
                with TemporaryDirectory() as folder:
                    rng = np.random.default_rng([arguments.seed, index])
                    job = make_job(cell, Path(folder, "model.onnx"), rng)
                    yield measure(name, job, arguments.seconds, not arguments.no_ray)

    header = ["Cell", "Rows", "Statuses", "Mean changes", "Invalid", "HiGHS per row", "Python call"]
    header += ["`--workers 0`", *["Ray, 2 workers"] * (not arguments.no_ray)]
    header += ["Ten times the rows", "Most cost over the peer's"]
    print_table(f"Time per row, and ratio to HiGHS (seed {arguments.seed})", header, rows())


if __name__ == "__main__":
    main()
