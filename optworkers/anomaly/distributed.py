"""Shares restarts out among the engine's workers, with checkpoints in the run folder.

Whole restarts need the fewest calls, so each worker takes one while there are enough to go round.
Where workers would idle and a generation is costly, its candidates are sliced among them.
Either way each candidate gets the same outcome, so the number of workers changes nothing.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from optworkers._util.arrays import Floats
from optworkers.anomaly.objectives.fitness import Fitness
from optworkers.anomaly.objectives.precision import AveragePrecision
from optworkers.anomaly.optimizers.restart import Restart
from optworkers.anomaly.optimizers.space import Objective
from optworkers.anomaly.results import TRIALS
from optworkers.engine.protocol import Preparation, Workers

CHECKPOINT_SECONDS = 2.0
LEAST_SLICE_SECONDS = 0.003  # several times the cost of a call


class Evaluator:
    """Lives on a worker, and holds the objectives' matrices."""

    def __init__(self, *objectives: Objective) -> None:
        self._objectives = objectives

    def advance(self, restart: Restart, seconds: float) -> Restart:
        restart.advance(self._objectives[restart.plan.objective], seconds)
        return restart

    def outcomes(self, objective: int, candidates: Floats) -> Floats:
        return self._objectives[objective].outcomes(candidates)


def run_on_workers(
    preparation: Preparation, objectives: Sequence[Objective], restarts: list[Restart]
) -> list[Restart]:
    """Take the restarts from their checkpoints to their ends."""
    by_plan = {restart.plan: restart for restart in restarts}
    for restart in restarts:
        if checkpoint := preparation.read(_checkpoint_name(restart)):
            restart.resume(checkpoint)
    total = sum(restart.optimizer.most_generations for restart in restarts)
    most_slices = {
        restart.plan: _most_slices(restart, objectives[restart.plan.objective])
        for restart in _unfinished(restarts)
    }
    if not most_slices:
        return restarts
    with preparation.workers(Evaluator, *objectives, most=sum(most_slices.values())) as workers:
        while live := _unfinished(list(by_plan.values())):
            slices = min(workers.size // len(live), *(most_slices[each.plan] for each in live))
            legs = _in_slices(workers, live, slices) if slices > 1 else _whole(workers, live)
            for restart in legs:
                by_plan[restart.plan] = restart
                preparation.write(_checkpoint_name(restart), restart.checkpoint())
                done = sum(each.generations_done for each in by_plan.values())
                preparation.progress("Searching for weights", done, total)
    return list(by_plan.values())


def _whole(workers: Workers, restarts: list[Restart]) -> Iterator[Restart]:
    calls = [(restart, CHECKPOINT_SECONDS) for restart in restarts]
    return (restart for _, restart in workers.map("advance", calls))


def _in_slices(workers: Workers, restarts: list[Restart], slices: int) -> Iterator[Restart]:
    """Step all restarts together until a checkpoint is due or one of them ends."""
    deadline = time.monotonic() + CHECKPOINT_SECONDS
    while True:
        asked = [restart.optimizer.ask() for restart in restarts]
        calls = [
            (restart.plan.objective, piece)
            for restart, candidates in zip(restarts, asked, strict=True)
            for piece in np.array_split(candidates, slices)
        ]
        answers = dict(workers.map("outcomes", calls))
        for position, (restart, candidates) in enumerate(zip(restarts, asked, strict=True)):
            pieces = [answers[position * slices + piece] for piece in range(slices)]
            restart.tell(candidates, np.concatenate(pieces))
        if time.monotonic() >= deadline or any(each.optimizer.finished for each in restarts):
            return iter(restarts)


def _most_slices(restart: Restart, objective: Objective) -> int:
    candidates = len(restart.optimizer.ask())
    worthwhile = int(candidates * objective.seconds_per_candidate / LEAST_SLICE_SECONDS)
    return max(1, min(candidates, worthwhile))


def _unfinished(restarts: list[Restart]) -> list[Restart]:
    return [restart for restart in restarts if not restart.optimizer.finished]


def _checkpoint_name(restart: Restart) -> str:
    return ".work/search-{}-{}-{}.npz".format(*restart.plan)


def write_trials(preparation: Preparation, restarts: list[Restart]) -> None:
    for number, restart in enumerate(restarts):
        content = parquet_bytes(_trials(restart), use_dictionary=["optimizer"])
        preparation.write(f"{TRIALS}/part-{number:05}.parquet", content)


def parquet_bytes(table: pa.Table, **options: Any) -> bytes:
    content = pa.BufferOutputStream()
    pq.write_table(table, content, **options)
    return content.getvalue().to_pybytes()


def _trials(restart: Restart) -> pa.Table:
    is_labelled = not restart.space.has_tau
    generations, candidates, outcomes = restart.history()
    count, plan = len(candidates), restart.plan
    weights = restart.space.weights(candidates)
    offsets = np.arange(count + 1, dtype=np.int32) * weights.shape[1]
    names = (AveragePrecision if is_labelled else Fitness).outcome_names
    columns = {
        "optimizer": pa.repeat(plan.optimizer, count),
        "restart": np.full(count, plan.restart),
        "fold": np.full(count, plan.objective),
        "generation": generations,
        "weights": pa.ListArray.from_arrays(offsets, weights.ravel()),
        "objective": outcomes[:, 0],
        **dict(zip(names, outcomes.T, strict=True)),
    }
    if not is_labelled:
        columns |= {"flagged": columns["flagged"].astype(np.int64), "tau": candidates[:, -1]}
    return pa.table(columns)
