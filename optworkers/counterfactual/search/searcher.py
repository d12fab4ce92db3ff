"""The search, as Python calls it."""

import time

import numpy as np

from optworkers.counterfactual.problem import Problem
from optworkers.counterfactual.search.rows import search_rows
from optworkers.counterfactual.search.state import Batch, new_progress
from optworkers.counterfactual.search.tree import PROVED
from optworkers.counterfactual.search.workspace import new_search
from optworkers.counterfactual.solution import Attempts, Reach, Tasks

# The kernel hands back this often, so that Ctrl-C is heard.
PAUSE_SECONDS = 0.05
# A reach only words a message, so it gets a small effort that is the same on every machine: this
# many products of a move and a neuron, within these numbers of rounds.
REACH_WORK = 2_000_000
REACH_ROUNDS = (12, 2000)


class Searcher:
    """Searches rows of one problem. Not for two threads at once."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._search = new_search(problem)
        round_work = len(self._search.moves.feature) * len(self._search.wiring.bias)
        self._reach_rounds = int(np.clip(REACH_WORK // round_work, *REACH_ROUNDS))

    def cheapest(self, tasks: Tasks, deadline: float = np.inf, ceiling: float = np.inf) -> Attempts:
        """Unchecked attempts for the first tasks: at least one, and none begun after `deadline`.

        Proofs and bounds cover only the answers that cost less than `ceiling`.
        """
        batch = self._run(tasks, deadline, seeks_reach=False, ceiling=ceiling)
        done = slice(batch.progress["row"])
        return Attempts(
            answer=batch.answer[done],
            achieved=np.full(done.stop, np.nan),
            cost=np.full(done.stop, np.nan),
            lower_bound=batch.lower_bound[done],
            proved=batch.outcome[done] == PROVED,
            seconds=batch.seconds[done],
        )

    def reach(self, tasks: Tasks) -> Reach:
        """How near each task gets to its one finite edge."""
        rises = tasks.floor > -np.inf
        edge, way = np.where(rises, tasks.floor, tasks.top), np.where(rises, 1, -1)
        batch = self._run(tasks._replace(seconds=np.full(len(edge), np.inf)), np.inf, True)
        is_short = batch.lower_bound > tasks.tolerance
        attained = self._problem.score(np.where(np.isnan(batch.answer), tasks.rows, batch.answer))
        with np.errstate(invalid="ignore"):
            bound = np.where(is_short, edge - way * batch.lower_bound, way * np.inf)
        bound = np.where(np.isinf(batch.lower_bound), -way * np.inf, bound)
        return Reach(np.where(np.isinf(batch.cost), np.nan, attained), bound, batch.seconds)

    def _run(
        self, tasks: Tasks, deadline: float, seeks_reach: bool, ceiling: float = np.inf
    ) -> Batch:
        count = len(tasks.rows)
        progress = new_progress(seeks_reach, ceiling, self._reach_rounds if seeks_reach else 2**62)
        batch = Batch(
            tasks.rows,
            *self._problem.box(tasks.rows),
            tasks.floor,
            tasks.top,
            tasks.tolerance,
            tasks.seconds,
            tasks.excluded,
            answer=np.empty_like(tasks.rows),
            cost=np.empty(count),
            lower_bound=np.empty(count),
            outcome=np.empty(count, np.int64),
            seconds=np.empty(count),
            rounds=np.empty(count, np.int64),
            clock=np.zeros(2, np.int64),
            progress=progress,
        )
        while True:
            search_rows(self._search, batch, PAUSE_SECONDS, deadline - time.monotonic())
            is_late = time.monotonic() >= deadline and not progress["is_within_row"]
            if progress["row"] == count or is_late:
                return batch
