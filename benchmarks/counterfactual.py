"""The counterfactual job through the command line, beside the textbook MILP and DiCE.

    python -m benchmarks.counterfactual [SECTION ...] [--scale 0.1]

Times are CPU time. Ours is a whole run's over its rows, with start-up, reading and writing; larger
tables repeat the sample rows. A peer's is for its solves alone, on the first 20 rows. Each section
takes under three minutes.
"""

import argparse
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.counterfactual_dice import run_dice
from benchmarks.counterfactual_jobs import Job, Run, statuses
from benchmarks.counterfactual_matrix import in_python
from benchmarks.counterfactual_textbook import SOLVERS, excess_cost, is_installed, time_peer
from benchmarks.measure import SHARED_DATA, duration, print_table, ratio
from optworkers.counterfactual.solvers.simplicial.backend import SimplicialSearch

IN_PROCESS = ("--workers", 0)
PEER_ROWS = 20
SPEED_HEADER = ["Job", "Rows", "Statuses", "Invalid", "Per row", "Peer", "Peer per row"]
SPEED_HEADER += ["Ratio", "Most cost over the peer's"]


def scaled(count: int, scale: float) -> int:
    return max(round(count * scale), 1)


def speed_rows(
    name: str,
    job: Job,
    scale: float,
    solvers: Iterable[str] = ("HiGHS",),
    limit: float = 5.0,
    easier: Job | None = None,
) -> Iterator[list[str]]:
    """The fastest peer comes first. Each gets `limit` seconds a row, or solves an `easier` job."""
    run, n_rows = job.run(*IN_PROCESS), scaled(PEER_ROWS, scale)
    own, costs = own_cells(name, job, run), run.best["cost"].to_numpy()
    peers = {s: time_peer(easier or job, n_rows, s, limit) for s in filter(is_installed, solvers)}
    for solver, peer in sorted(peers.items(), key=lambda pair: pair[1].seconds_per_row):
        lead = "at least " * (peer.proved < n_rows) + ratio(
            peer.seconds_per_row / run.seconds_per_row
        )
        theirs = expected_costs(name)[: len(costs)] if easier else peer.costs
        time = f"{duration(peer.seconds_per_row)}, {peer.proved} of {n_rows} proved"
        yield [*own, solver, time, lead, excess_cost(costs[: len(theirs)], theirs)]


def own_cells(name: str, job: Job, run: Run) -> list[str]:
    checks = statuses(run.records), str(job.count_invalid(run.records))
    return [name, f"{len(job.rows):,}", *checks, duration(run.seconds_per_row)]


def expected_costs(name: str) -> np.ndarray:
    return pd.read_csv(SHARED_DATA / "counterfactual" / f"{name}.expected.csv")["cost"].to_numpy()


def lowering(scale: float) -> None:
    def rows() -> Iterator[list[str]]:
        for name in ("grid118/lower", "grid118_deep/lower"):
            job = Job.sample(name).with_rows(scaled(100_000, scale))
            yield from speed_rows(name, job, scale, SOLVERS)

    print_table("Lowering", SPEED_HEADER, rows())


def raising(scale: float) -> None:
    def rows() -> Iterator[list[str]]:
        for model in ("grid118", "grid118_deep"):
            job = Job.sample(f"{model}/higher").with_rows(scaled(30_000, scale))
            lower = Job.sample(f"{model}/lower")
            yield from speed_rows(f"{model}/higher", job, scale, SOLVERS, easier=lower)

    header = [*SPEED_HEADER[:-1], "Most cost over the expected"]
    print_table("Raising, beside peers that lower", header, rows())


def secants(scale: float) -> None:
    """The simplicial search can raise a convex score too, so secant cuts must earn their code."""

    def cells(job: Job) -> list[str]:
        in_python(job.with_rows(1))
        records, _ = in_python(job)
        return [statuses(records), duration(records["seconds"].mean())]

    def rows() -> Iterator[list[str]]:
        for name in ("grid118/higher", "grid118_deep/higher"):
            job = Job.sample(name).with_rows(scaled(100, scale))
            with patch.object(SimplicialSearch, "supports", lambda problem: True):
                simplicial = cells(job)
            yield [name, *cells(job), *simplicial]

    header = ["Job", "Secant cuts", "Per row", "Simplicial search", "Per row"]
    print_table("Raising by either search, in the solver's own time", header, rows())


def band(scale: float) -> None:
    job = Job.sample("grid118/band").with_rows(scaled(50, scale))
    run = job.run(*IN_PROCESS)
    expected = expected_costs("grid118/band")[: len(job.rows)]
    excess = excess_cost(run.best["cost"].to_numpy(), expected)
    cells = [duration(run.best["seconds"].max()), excess]
    header = [*SPEED_HEADER[:5], "Slowest row", "Most cost over the expected"]
    print_table("The reference band", header, [own_cells("grid118/band", job, run) + cells])


def tables(scale: float) -> None:
    def rows() -> Iterator[list[str]]:
        for name in ("adult/recourse", "adult/reverse"):
            job = Job.sample(name).with_rows(scaled(50_000, scale))
            yield from speed_rows(name, job, scale, SOLVERS, limit=3.0)

    print_table("Integers and categories", SPEED_HEADER, rows())


def options(scale: float) -> None:
    job = Job.sample("grid118/lower").with_rows(scaled(10_000, scale))
    # A floor on the sum of the features that matter most, which the plain answers often break.
    nudged = job.rows.iloc[0].to_numpy() + 0.01 * np.eye(job.rows.shape[1])
    strongest = job.rows.columns[
        np.argsort(-job.predict(pd.DataFrame(nudged, None, job.rows.columns)))[:10]
    ]
    least = float(job.rows[strongest].sum(axis=1).quantile(0.01)) - 1
    variants = {
        "max_changes = 3": {"cost": job.settings["cost"] | {"max_changes": 3}},
        "one constraint": {
            "constraint": [{"terms": dict.fromkeys(strongest, 1), "at_least": least}]
        },
        "alternatives = 3": {"solver": {"alternatives": 3}},
    }
    rows = (
        row
        for name, changes in variants.items()
        for row in speed_rows(name, job.with_settings(**changes), scale)
    )
    print_table("Options on grid118/lower", SPEED_HEADER, rows)


def wide_bounds(scale: float) -> None:
    """The unit of distance stays 1, so that the bounds alone change."""

    def rows() -> Iterator[list[str]]:
        for name in ("grid118/lower", "grid118/higher"):
            job = Job.sample(name).with_rows(scaled(4_000, scale))
            job = job.with_settings(cost=job.settings["cost"] | {"scale": "none"})
            for end in (10, 1e3, 1e6, 1e12):
                run = job.with_settings(features={"min": -end, "max": end}).run(*IN_PROCESS)
                time, cost = duration(run.seconds_per_row), f"{run.best['cost'].mean():.5f}"
                yield [name, f"±{end:g}", statuses(run.records), time, cost]

    print_table("Wide bounds", ["Job", "Bounds", "Statuses", "Per row", "Mean cost"], rows())


def not_convex(scale: float) -> None:
    """Ordinary networks, trained here to mimic the adult model."""
    job = Job.sample("adult/recourse")
    inputs, scores = job.encode(job.rows).astype(np.float32), job.predict(job.rows)

    def rows(folder: Path) -> Iterator[list[str]]:
        for widths in ((100,), (64, 32), (32, 32, 32)):
            network = MLPRegressor(hidden_layer_sizes=widths, max_iter=100, random_state=0)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                pipeline = make_pipeline(StandardScaler(), network).fit(inputs, scores)
            path = folder / f"{len(widths)}.onnx"
            path.write_bytes(to_onnx(pipeline, inputs[:1]).SerializeToString())
            trained = replace(job, model=path).with_rows(scaled(500, scale))
            yield from speed_rows(f"adult, layers of {widths}", trained, scale, limit=2.0)

    with TemporaryDirectory() as folder:
        print_table("Networks that are not convex", SPEED_HEADER, rows(Path(folder)))


def dice(scale: float) -> None:
    if not find_spec("dice_ml"):
        print("\nDiCE (dice-ml) is not installed: skipped.")
        return
    job = Job.sample("adult/recourse")
    refused = job.rows[job.predict(job.rows) > 0]
    few = replace(job, rows=refused).with_rows(scaled(30, scale))
    run = replace(job, rows=refused.reset_index(drop=True)).run(*IN_PROCESS)
    ours = run.best["cost"].to_numpy()[: len(few.rows)]
    valid = np.isfinite(ours).sum() - few.count_invalid(run.records.iloc[: len(few.rows)])
    seconds, flips, costs = run_dice(few, "random")
    both = np.isfinite(costs)
    dearer = (~(ours[both] <= costs[both] * (1 + 1e-4))).sum()
    header = ["Method", "Flips the model", "And obeys every rule", "Proved impossible"]
    header += ["Mean cost where both are valid", "Per row", "Rows where ours is dearer"]
    impossible = (run.best["status"][: len(few.rows)] == "infeasible").sum()
    means = [f"{values[both].mean():.3f}" if both.any() else "" for values in (ours, costs)]
    rows = [
        ["optworkers", valid, valid, impossible, means[0], duration(run.seconds_per_row), ""],
        ["DiCE, random search", flips.sum(), both.sum(), "", means[1], duration(seconds), dearer],
    ]
    print_table(f"DiCE on {len(few.rows)} rows of adult/recourse that need a change", header, rows)


EVERY = lowering, raising, secants, band, tables, options, wide_bounds, not_convex, dice
SECTIONS = {section.__name__: section for section in EVERY}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    if not SHARED_DATA.is_dir():
        print("Skipped: set OPTWORKERS_DATA to the folder of sample data.")
        return
    for name in ("grid118/lower", "grid118/higher"):  # compiles the kernels
        Job.sample(name).with_rows(1).run(*IN_PROCESS)
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments.scale)


if __name__ == "__main__":
    main()
