"""Projection beside its peers.

python -m benchmarks.projection [jaxopt] [layers] [relu] [options] [weights] [trees] [job]

Run the first six under `taskset -c 0` to give each side one core.
See `projection_peers` for how to install the peers. The slowest of them make this take about three
minutes. The job needs 3 GB of temporary disk space.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.random import Generator

from benchmarks import projection_peers as peers
from benchmarks.measure import (
    best_seconds,
    cpu_timed,
    duration,
    least_cpu_seconds,
    print_table,
    ratio,
    run_command,
)
from benchmarks.projection_cases import bikes, demand, stations, write_job
from optworkers import open_results
from optworkers._jit.first_call import always_compiled
from optworkers._util.arrays import Floats
from optworkers.projection import Tree, project

Rows = Iterator[tuple[object, ...]]
METHODS = ("greedy", "joint")
SLOW_PEER_ROWS = 128  # a batch of 4,096 takes qpth and cvxpylayers minutes and gigabytes


def both_passes(tree: Tree, y: Floats, upstream: Floats, method: str = "greedy") -> peers.Step:
    def step() -> tuple[Floats, Floats]:
        projected = project(y, tree, method=method)
        return projected.allocation, projected.vjp(upstream)[0]

    return step


def torch_passes(tree: Tree, y: Floats, upstream: Floats) -> peers.Step:
    from optworkers.projection.torch import Projection

    return peers.torch_step(Projection(tree), y, upstream)


def jax_passes(tree: Tree, y: Floats, upstream: Floats) -> peers.Step:
    from optworkers.projection import jax

    return peers.jax_step(partial(jax.project, tree=tree), y, upstream)


def relu_passes(tree: Tree, y: Floats, upstream: Floats) -> peers.Step:
    import torch

    return peers.torch_step(torch.nn.ReLU(), y, upstream)


def operator_passes(tree: Tree, y: Floats, upstream: Floats) -> peers.Step:
    """What the layer does when it is traced or transformed."""
    import torch

    from optworkers.projection.torch import Projection

    text, totals = Projection(tree).text, torch.tensor(np.full((len(y), 1), tree.total))
    return peers.torch_step(
        lambda y: torch.ops.optworkers.project(y, totals, text, False)[0], y, upstream
    )


def against_relu(random: Generator) -> Rows:
    """No layer is much quicker than PyTorch's own simplest one."""
    for leaves, rows in ((25, 128), (95, 128), (95, 4096)):
        tree = stations(random, leaves)
        y = demand(random, tree, rows)
        steps = torch_passes, operator_passes, relu_passes
        yield leaves, f"{rows:,}", *(duration(best_seconds(s(tree, y, y)) / rows) for s in steps)


def against_jaxopt(random: Generator) -> Rows:
    yield from against_peers(random, "jaxopt, against NumPy calls", both_passes, peers.jaxopt_step)
    yield from against_peers(random, "jaxopt, against the JAX layer", jax_passes, peers.jaxopt_step)


def against_layers(random: Generator) -> Rows:
    yield from against_peers(random, "cvxpylayers", torch_passes, peers.cvxpylayers_step)
    yield from against_peers(random, "qpth", torch_passes, peers.qpth_step)


def against_peers(random: Generator, name: str, ours: Any, theirs: Any) -> Rows:
    try:
        for leaves, rows in ((25, 128), (25, 4096), (95, 128), (95, 4096)):
            tree = stations(random, leaves)
            y, upstream = demand(random, tree, rows), random.normal(size=(rows, leaves))
            step = ours(tree, y, upstream)
            seconds = best_seconds(step) / rows
            peer_rows = rows if "jaxopt" in name else SLOW_PEER_ROWS
            peer = theirs(tree, y[:peer_rows], upstream[:peer_rows])
            # A call of many milliseconds seldom has its core to itself.
            timed = best_seconds if "jaxopt" in name else least_cpu_seconds
            peer_seconds, answers = timed(peer), peer()
            gaps = [
                abs(np.asarray(own)[:peer_rows] - np.asarray(other))
                for own, other in zip(step(), answers, strict=True)
            ]
            assert np.median(gaps[0]) < 1e-2, f"{name} disagrees"
            yield (
                name if peer_rows == rows else f"{name}, on {peer_rows} rows",
                *(leaves, f"{rows:,}", duration(seconds), duration(peer_seconds / peer_rows)),
                ratio(peer_seconds / peer_rows / seconds),
                *(f"{gap.max():.0e}" for gap in gaps),
            )
    except ImportError as error:
        yield (f"{name}: skipped, as {error.name} is not installed", *[""] * 7)


def options(random: Generator) -> Rows:
    """What each kind of constraint adds, on the bikes tree."""
    tree = bikes(random)
    y = demand(random, tree, 512)
    loose = Tree.from_dict(tree.to_dict() | {"equals": None, "max": tree.total})
    held = tree.shares(project(demand(random, tree, 512), tree).allocation)
    masked = np.where(held[:, : y.shape[1]] <= tree.layout().lower[: y.shape[1]], -np.inf, y)
    cases: dict[str, dict[str, Any]] = {
        "None": {},
        "A total that is a range": {"tree": loose},
        "Masks": {"y": masked},
        "Bounds on every node": {"low": held - 2, "high": held + 2},
    }
    for label, given in cases.items():
        calls = [partial(project, **{"y": y, "tree": tree} | given, method=m) for m in METHODS]
        yield (
            label,
            *(duration(best_seconds(lambda c=call: c().vjp(y)) / len(y)) for call in calls),
        )


def weights(random: Generator) -> Rows:
    """Each kind of weights, as a multiple of the time without."""
    flat = stations(random, 95)
    cases = [("25 leaves", stations(random, 25), rows, "greedy") for rows in (128, 4096)]
    cases += [("95 leaves", flat, rows, "greedy") for rows in (128, 4096)]
    cases += [(f"Bikes, {method}", bikes(random), 512, method) for method in METHODS]
    for label, tree, rows, method in cases:
        y = demand(random, tree, rows)
        by_row, upstream = random.uniform(0.5, 2, (2, *y.shape))
        kinds = None, "proportional", by_row[0], by_row
        calls = [partial(project, y, tree, method=method, weights=kind) for kind in kinds]
        steps = [lambda call=call, upstream=upstream: call().vjp(upstream) for call in calls]
        plain, *others = np.min([[best_seconds(step, 0.05) for step in steps] for _ in range(5)], 0)
        yield label, f"{rows:,}", duration(plain / rows), *(ratio(each / plain) for each in others)


def trees(random: Generator) -> Rows:
    def per_row(tree: Tree, rows: int, method: str) -> float:
        y = demand(random, tree, rows)
        step = both_passes(tree, y, y, method)
        np.testing.assert_allclose(step()[0].sum(axis=1), tree.total)
        return best_seconds(step) / rows

    def compared(label: str, seconds: float, baseline: float) -> tuple[str, ...]:
        return label, duration(seconds), duration(baseline), ratio(seconds / baseline)

    for method in ("greedy", "joint"):
        nested, flat = (per_row(bikes(random, flat), 4096, method) for flat in (False, True))
        yield compared(f"Bikes against its flat tree, {method}", nested, flat)
        single = duration(per_row(bikes(random), 1, method))
        yield f"One row of bikes, {method}", single, "", ""
    for label, method, shapes in (
        ("flat", "greedy", (10_000, 1_000)),
        ("three levels, greedy", "greedy", ([[25] * 20] * 20, [[10] * 10] * 10)),
        ("three levels, joint", "joint", ([[25] * 20] * 20, [[10] * 10] * 10)),
    ):
        for rows in (16, 128):  # at 128, the larger batch no longer fits in the cache
            large, small = (per_row(stations(random, shape), rows, method) for shape in shapes)
            case = f"10,000 leaves against 1,000, {label}, {rows} rows"
            yield compared(case, large, small)


def pyarrow_seconds(job: Path, out: Path) -> float:
    """Read the input and write the results again, in a process that is already running.

    Without dictionaries, which are on by default and would only slow pyarrow down here.
    """
    results = pq.read_table(out / "results")
    reading, _ = cpu_timed(pq.read_table, job.with_name("rows.parquet"))
    copy = job.with_name("copy.parquet")
    return reading + cpu_timed(pq.write_table, results, copy, use_dictionary=False)[0]


def check_job(job: Path, out: Path, rows: int) -> None:
    results = open_results(out)
    assert results.progress()["statuses"] == {"optimal": rows}
    first = next(pq.ParquetFile(job.with_name("rows.parquet")).iter_batches(100))
    stock = {leaf: first[column] for leaf, column in results.bound_columns[1].items()}
    expected = project(first, results.tree, high=stock or None)
    np.testing.assert_array_equal(results.allocations(range(100)), expected.allocation)
    np.testing.assert_array_equal(results.jacobians(range(100)), expected.jacobian())


def jobs(random: Generator) -> Rows:
    cases: list[tuple[str, dict[str, Any], tuple[int, ...]]] = [
        ("Compact Jacobians", {}, (100_000, 1_000_000)),
        ("A bound on each leaf, from a column", {"high": "stock_{name}"}, (100_000, 1_000_000)),
        ("Dense Jacobians", {"jacobian": "dense"}, (1_000, 10_000)),
    ]
    for label, keys, rows in ((*case, rows) for *case, sizes in cases for rows in sizes):
        with tempfile.TemporaryDirectory() as scratch:
            job = write_job(random, Path(scratch, "job"), bikes(random), rows, **keys)
            out = Path(scratch, "out")
            run = partial(run_command, "run", job, "--out", out, "--workers", 0)
            first = run()
            shutil.rmtree(out)
            usage = min(first, run(), key=lambda usage: usage.cpu_seconds)
            check_job(job, out, rows)
            baseline = pyarrow_seconds(job, out)
        seconds, memory = usage.cpu_seconds, f"{usage.peak_megabytes:.0f} MB"
        times = duration(seconds), duration(baseline), ratio(seconds / baseline)
        yield f"{rows:,}", label, *times, memory


PEERS = "Peer|k|Batch|optworkers|Peer's time|Speed-up|Allocations differ|Gradients differ"
TABLES = {
    "jaxopt": ("Projection at one node: forward and backward, per row", PEERS, against_jaxopt),
    "layers": (
        "The PyTorch layer at one node: forward and backward, per row",
        PEERS,
        against_layers,
    ),
    "options": ("Forward and backward, per row", "Constraints|greedy|joint", options),
    "weights": (
        "Weights: forward and backward, per row",
        "Tree|Rows|No weights|Proportional|One for each leaf|One for each leaf and row",
        weights,
    ),
    "relu": (
        "The layer beside `torch.nn.ReLU`: forward and backward, per row",
        "k|Batch|The layer|Its operators alone|ReLU",
        against_relu,
    ),
    "trees": (
        "Projection on trees: forward and backward, per row",
        "Case|Time|Compared with|Ratio",
        trees,
    ),
    "job": (
        "A bikes job with `--workers 0`, in CPU time, start-up included",
        "Rows|Job|optworkers|pyarrow reads and writes|Ratio|Peak memory",
        jobs,
    ),
}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        title, header, measure = TABLES[table]
        with always_compiled():
            print_table(title, header.split("|"), measure(np.random.default_rng()))
