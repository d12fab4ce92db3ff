"""Projection on inputs that it was not tuned for, from a fresh seed, through every interface.

python -m benchmarks.projection_grid [calls] [jobs]
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.random import Generator

from benchmarks.measure import (
    duration,
    least_cpu_seconds,
    print_table,
    ratio,
    run_command,
    run_python,
)
from benchmarks.projection_baselines import highs_distance, numpy_greedy
from benchmarks.projection_cases import Shape, demand, stations, write_job
from optworkers import open_results
from optworkers._jit.first_call import always_compiled
from optworkers._util.arrays import Floats
from optworkers.projection import Tree, project

Rows = Iterator[tuple[object, ...]]
Proposals = Callable[[Generator, Tree, int], Floats]

BUDGET = 0.1


def chain(levels: int) -> Shape:
    return [0, 0, chain(levels - 1)] if levels > 1 else 2


def binary(levels: int) -> Shape:
    return [binary(levels - 1)] * 2 if levels > 1 else 2


def tied(random: Generator, tree: Tree, rows: int) -> Floats:
    return random.choice([0.0, 8.0, 30.0], (rows, len(tree.leaf_names)))


def wild(random: Generator, tree: Tree, rows: int) -> Floats:
    shape = (rows, len(tree.leaf_names))
    return random.choice([-1, 1], shape) * 10 ** random.uniform(-3, 6, shape)


def singles(random: Generator, tree: Tree, rows: int) -> Floats:
    return demand(random, tree, rows).astype(np.float32)


CITY = [[8] * 4] * 3
CELLS: list[tuple[str, Shape, Proposals, int, bool]] = [
    ("2 leaves", 2, demand, 10_000, False),
    ("100,000 leaves", 100_000, demand, 4, False),
    ("100,000 leaves, one row", 100_000, demand, 1, False),
    ("200 levels in a chain", chain(200), demand, 100, False),
    ("10 levels of pairs", binary(10), demand, 100, False),
    ("lopsided: 2,000 leaves beside 3", [2000, [0, [0, 1]]], demand, 100, False),
    ("heavy ties", CITY, tied, 1_000, False),
    ("heavy ties, rounded", CITY, tied, 1_000, True),
    ("1e-3 to 1e6", CITY, wild, 1_000, False),
    ("1e-3 to 1e6, 5,000 leaves", 5000, wild, 40, False),
    ("float32", CITY, singles, 1_000, False),
    ("rounded, 5,000 leaves", 5000, demand, 40, True),
]


def check(tree: Tree, allocation: Floats, expected: Floats | None, rounded: bool) -> None:
    error = tree.total * (1e-6 if allocation.dtype == np.float32 else 1e-10)
    shares, layout = tree.shares(allocation), tree.layout()
    assert (shares >= layout.lower - error).all() and (shares <= layout.upper + error).all()
    assert abs(shares[:, -1] - tree.total).max() <= error
    assert not rounded or not (allocation % 1).any()
    assert expected is None or abs(allocation - expected).max() < (1 if rounded else 1e-5)


def call_cell(tree: Tree, y: Floats, method: str, rounded: bool) -> tuple[str, ...]:
    """`y` has ten times the rows of the cell."""
    rows = len(y) // 10

    def both_passes(y: Floats) -> Floats:
        projected = project(y, tree, method=method, round=rounded)
        projected.vjp(y)
        return projected.allocation

    def in_tenths() -> None:  # one batch over and over would be learnt by the branch predictor
        for start in range(0, len(y), rows):
            both_passes(y[start : start + rows])

    seconds = least_cpu_seconds(in_tenths, BUDGET) / 10
    tenfold = least_cpu_seconds(lambda: both_passes(y), BUDGET)
    if method == "greedy":
        baseline = least_cpu_seconds(lambda: numpy_greedy(tree, y[:rows]), BUDGET) / rows
        check(tree, both_passes(y[:rows]), numpy_greedy(tree, y[:rows]), rounded)
    else:
        least = highs_distance(tree, y[0].astype(float))
        baseline = least_cpu_seconds(lambda: highs_distance(tree, y[0].astype(float)), BUDGET)
        np.testing.assert_allclose(project(y[0], tree, method=method).distance, least, 1e-8, 1e-6)
        check(tree, both_passes(y[:rows]), None, rounded)
    speed_up = baseline * rows / seconds
    return duration(seconds / rows), duration(baseline), ratio(speed_up), ratio(tenfold / seconds)


def calls(random: Generator) -> Rows:
    for label, shape, proposals, rows, rounded in CELLS:
        tree = stations(random, shape)
        y = proposals(random, tree, 10 * rows)
        for method in ("greedy", "joint") if tree.group_names else ("greedy",):
            yield label, method, f"{rows:,}", *call_cell(tree, y, method, rounded)


def numpy_job(tree: Tree, job: Path) -> tuple[float, Floats]:
    """Read, project by `numpy_greedy` and write. The time includes starting such a script."""
    start_up = run_python("-c", "import numpy, pyarrow.parquet").seconds
    started, parts = time.perf_counter(), []
    schema = pa.schema([(name, pa.float64()) for name in tree.leaf_names])
    with pq.ParquetWriter(job.with_name("baseline.parquet"), schema) as writer:
        for batch in pq.ParquetFile(job.with_name("rows.parquet")).iter_batches(10_000):
            parts.append(numpy_greedy(tree, batch.to_tensor().to_numpy()))
            writer.write_table(pa.table(list(parts[-1].T), schema=schema))
    return start_up + time.perf_counter() - started, np.vstack(parts)


def jobs(random: Generator) -> Rows:
    for label, shape, sizes, keys in (
        ("96 leaves", CITY, (50_000, 500_000), {}),
        ("96 leaves, joint, rounded", CITY, (50_000, 500_000), {"method": "joint", "round": True}),
        ("3 leaves", 3, (1_000_000, 10_000_000), {}),
        ("2,000 leaves", [[20] * 10] * 10, (2_000, 20_000), {}),
    ):
        tree, smaller = stations(random, shape), {}
        for rows in sizes:
            with tempfile.TemporaryDirectory() as scratch:
                job = write_job(random, Path(scratch, "job"), tree, rows, **keys)
                baseline, expected = numpy_job(tree, job)
                for workers in (0, 2):
                    out = Path(scratch, f"out-{workers}")
                    seconds = run_command("run", job, "--out", out, "--workers", workers).seconds
                    allocations = open_results(out).allocations()
                    check(tree, allocations, None if keys else expected, rounded=bool(keys))
                    growth = ratio(seconds / smaller[workers]) if workers in smaller else ""
                    smaller[workers] = seconds
                    where = "Ray, 2 workers" if workers else "`--workers 0`"
                    figures = duration(seconds), duration(baseline), ratio(baseline / seconds)
                    yield label, f"{rows:,}", where, *figures, growth


TABLES = {
    "calls": (
        "`project` and `vjp` per row, against NumPy (greedy) or HiGHS (joint) without gradients",
        "Input|Method|Rows|optworkers|Baseline|Speed-up|Ten times the rows",
        calls,
    ),
    "jobs": (
        "Projection jobs, start-up included, against a NumPy and pyarrow script without Jacobians",
        "Input|Rows|Where|optworkers|Script|Speed-up|Ten times the rows",
        jobs,
    ),
}

if __name__ == "__main__":
    seed = np.random.SeedSequence().entropy
    print(f"Seed {seed}")
    for table in sys.argv[1:] or TABLES:
        title, header, measure = TABLES[table]
        with always_compiled():
            print_table(title, header.split("|"), measure(np.random.default_rng(seed)))
