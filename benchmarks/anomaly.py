"""The anomaly search's speed, beside NumPy, DEAP and cma. Each run draws fresh data.

Takes about four minutes: the peers' searches are slow, and Ray starts four times.
"""

import random
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from threadpoolctl import threadpool_limits

from benchmarks.measure import (
    cpu_timed,
    duration,
    least_cpu_seconds,
    print_table,
    ratio,
    run_command,
)
from optworkers import open_results
from optworkers.anomaly import Fitness, Settings, tune
from optworkers.anomaly.demo import pump_readings
from tests.anomaly.oracle import plain_fitness

SEED = random.randrange(10**6)
RANDOM = np.random.default_rng(SEED)


def matrix_of(rows, groups, form=""):
    """By default squared t variates, which keep the separation from saturating."""
    if form == "heavy ties":
        return -RANDOM.integers(3, size=(rows, groups)).astype(float)
    if form == "normal":  # no row stands out, so the kernel can skip the fewest
        return RANDOM.normal(size=(rows, groups))
    return -(RANDOM.standard_t(3, (rows, groups)) ** 2)


def numpy_fitness(matrix, candidate):
    """With a BLAS product, which is faster than the oracle's sum."""
    weights, tau = np.asarray(candidate[:-1]), candidate[-1]
    return plain_fitness(matrix, weights, tau, score=lambda matrix, weights: -(matrix @ weights))


def candidate_row(rows, groups, form):
    matrix = matrix_of(rows, groups, form)
    weights, taus = RANDOM.uniform(0.01, 1, (100, groups)), RANDOM.uniform(1, 10, 100)
    fitness = Fitness(matrix)
    for value, *candidate in zip(fitness(weights, taus)[:2], weights, taus, strict=False):
        assert abs(value - plain_fitness(matrix, *candidate)) < 1e-6
    ours = least_cpu_seconds(lambda: fitness(weights, taus)) / 100
    peer = least_cpu_seconds(lambda: numpy_fitness(matrix, [*weights[0], 4.0]))
    name = f"{rows:,} x {groups}, {form}".removesuffix(", ")
    return name, duration(ours), duration(peer), ratio(peer / ours)


def deap_search(matrix, evaluations):
    from deap import algorithms, base, creator, tools

    creator.create("Best", base.Fitness, weights=(1.0,))
    creator.create("Candidate", list, fitness=creator.Best)
    lower, upper = np.array([[0.01, 1]] * matrix.shape[1] + [[1, 10]]).T
    values = []

    def evaluate(candidate):
        candidate[:] = np.clip(candidate, lower, upper)
        values.append(numpy_fitness(matrix, candidate))
        return (values[-1],)

    toolbox = base.Toolbox()
    toolbox.register("mate", tools.cxBlend, alpha=0.3)
    sds = [0.1] * matrix.shape[1] + [0.5]
    toolbox.register("mutate", tools.mutGaussian, mu=0, sigma=sds, indpb=0.2)
    population = [creator.Candidate(RANDOM.uniform(lower, upper)) for _ in range(100)]
    while True:
        for candidate in population:
            if len(values) == evaluations:
                return max(values)
            if not candidate.fitness.valid:
                candidate.fitness.values = evaluate(candidate)
        population = algorithms.varAnd(tools.selTournament(population, 100, 3), toolbox, 0.8, 0.15)


def cma_search(matrix, evaluations):
    import cma

    groups = matrix.shape[1]
    lower, span = np.array([[0.01, 0.99]] * groups + [[1, 9]]).T
    start = ([1 / groups] * groups + [5] - lower) / span
    strategy = cma.CMAEvolutionStrategy(start, 0.3, {"bounds": [0, 1], "verbose": -9})
    while strategy.countevals < evaluations:
        asked = strategy.ask()
        strategy.tell(asked, [-numpy_fitness(matrix, lower + span * each) for each in asked])
    return -strategy.result.fbest


def search_rows():
    matrix = matrix_of(100_000, 14)
    for optimizer, package, peer_search in (
        ("ga", "deap", deap_search),
        ("cma", "cma", cma_search),
    ):
        if not find_spec(package):
            yield f"{package} is not installed", *[""] * 5
            continue
        settings = Settings(optimizer=optimizer, restarts=1, seed=SEED)
        tune(matrix[:100], settings)
        ours, (detector, [restart]) = cpu_timed(tune, matrix, settings)
        count = len(restart.history().candidates)
        peer, best = cpu_timed(peer_search, matrix, count)
        assert abs(detector.fitness - plain_fitness(matrix, detector.weights, detector.tau)) < 1e-6
        reached = f"{detector.fitness:.2f} / {best:.2f}"
        yield (
            package,
            f"{count:,}",
            reached,
            duration(ours),
            duration(peer),
            ratio(peer / ours),
        )


def write_job(folder, table, keys):
    folder = Path(tempfile.mkdtemp(dir=folder))
    pq.write_table(table, folder / "rows.parquet", row_group_size=100_000)
    (folder / "job.toml").write_text(f'kind = "anomaly"\ninput = "rows.parquet"\n{keys}')
    return folder / "job.toml"


def as_table(matrix):
    return pa.table({f"x{number}": column for number, column in enumerate(matrix.T)})


def run_job(job, workers):
    out = job.parent / f"run-{workers}"
    usage = run_command("run", job, "--out", out, "--workers", workers)
    results = open_results(out)
    summary = results.summary()
    assert set(summary["statuses"]) == {"scored"}
    assert summary["flagged"] > 0
    return usage, results


def related_columns(rows, groups, size):
    factors = RANDOM.normal(size=(rows, groups)).repeat(size, axis=1)
    return factors + RANDOM.normal(0, 0.3, factors.shape)


def job_rows(folder):
    matrix, raw = 'values = "log_likelihood"', 'values = "raw"'
    labelled = f'{raw}\nlabel = "confirmed"\nignore = ["fault"]'
    cells = [
        ("matrix, K = 14", 100_000, lambda rows: as_table(matrix_of(rows, 14)), matrix),
        ("matrix, K = 1", 100_000, lambda rows: as_table(matrix_of(rows, 1)), matrix),
        ("raw, 14 columns", 100_000, lambda rows: as_table(related_columns(rows, 7, 2)), raw),
        ("raw, 200 columns", 2_000, lambda rows: as_table(related_columns(rows, 20, 10)), raw),
        ("raw, a quarter labelled", 100_000, lambda rows: pump_readings(rows, SEED), labelled),
    ]
    run_job(write_job(folder, pump_readings(500, SEED), labelled), 0)  # compiles
    for name, rows, make, keys in cells:
        jobs = [write_job(folder, make(count), keys) for count in (rows, 10 * rows)]
        (small, _), (large, results) = (run_job(job, 0) for job in jobs)
        yield job_row(name, rows, small, large)
    reuse = f'detector = "{results.location}/detector.json"'
    jobs = [write_job(folder, pump_readings(rows, SEED + 1), reuse) for rows in (100_000, 10**6)]
    yield job_row("stored detector", 100_000, *(run_job(job, 0)[0] for job in jobs))


def job_row(name, rows, small, large):
    seconds = small.cpu_seconds, large.cpu_seconds
    times = *map(duration, seconds), ratio(seconds[1] / seconds[0])
    return name, f"{rows:,}", *times, f"{large.peak_megabytes:,.0f} MB"


def worker_rows(folder):
    """The search's time is the command's, less that of the same job with one generation."""
    table, keys = as_table(matrix_of(1_000_000, 14)), 'values = "log_likelihood"\n'
    whole = write_job(folder, table, keys + 'optimizer = "both"')
    stub = write_job(folder, table, keys + "cma.iterations = 1")
    (one, alone), (two, shared) = (run_job(whole, workers) for workers in (1, 2))
    assert alone.table().equals(shared.table())
    commands = np.array([one.seconds, two.seconds])
    searches = commands - [run_job(stub, workers)[0].seconds for workers in (1, 2)]
    for name, times in (("search", searches), ("whole command", commands)):
        yield name, *map(duration, times), ratio(times[0] / times[1])


def main():
    print(f"Seed {SEED}")
    sizes = (2400, 100_000, 1_000_000)
    cells = [(rows, 14, form) for form in ("", "normal") for rows in sizes]
    cells += [(30, 14, ""), (100_000, 1, ""), (20_000, 200, ""), (100_000, 3, "heavy ties")]
    with threadpool_limits(1):
        print_table(
            "Anomaly fitness: CPU time per candidate in a population of 100, one thread",
            ["Matrix", "optworkers", "NumPy", "Ratio"],
            (candidate_row(*cell) for cell in cells),
        )
        print_table(
            "Anomaly search: CPU time of one restart on 100,000 x 14; peers use the NumPy fitness",
            ["Peer", "Evaluations", "Best F, ours / peer's", "optworkers", "Peer", "Ratio"],
            search_rows(),
        )
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            "Anomaly jobs: CPU time of `optworkers run --workers 0`, start-up included",
            ["Job", "Rows", "Time", "Ten times the rows", "Ratio", "Peak memory"],
            job_rows(folder),
        )
        print_table(
            "Anomaly search on Ray: both optimizers on 1,000,000 x 14",
            ["Time of", "One worker", "Two workers", "Ratio"],
            worker_rows(folder),
        )


if __name__ == "__main__":
    main()
