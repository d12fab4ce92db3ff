"""The compiled search first, HiGHS for what it cannot do, and a recheck of every answer."""

import time

import numpy as np

from optworkers.arrays import Ints
from optworkers.counterfactual.problem import Problem
from optworkers.counterfactual.search.searcher import Searcher
from optworkers.counterfactual.solution import Attempts, Reach, Tasks

# What is in reach only words a message, so HiGHS gets this share of the time limit for it.
REACH_SHARE = 0.2


class Methods:
    """Solves tasks of one problem, whose network is convex or else goes to HiGHS."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._searcher = Searcher(problem) if problem.network.is_convex else None

    def cheapest(self, tasks: Tasks, deadline: float = np.inf) -> Attempts:
        """Attempts for the first tasks: at least one, and none begun after `deadline`."""
        if self._searcher is None:
            return self._by_highs_alone(tasks, deadline)
        attempts = self._search(self._searcher, tasks, deadline)
        self._recheck(tasks, attempts, np.arange(len(attempts.proved)))
        has_time = attempts.seconds < tasks.seconds[: len(attempts.proved)]
        for task in np.flatnonzero(~attempts.proved & has_time):
            self._ask_highs(tasks, attempts, task)
        return attempts

    def reach(self, tasks: Tasks) -> Reach:
        if self._searcher is not None:
            return self._searcher.reach(tasks)
        from optworkers.counterfactual import milp

        count, seconds = len(tasks.rows), REACH_SHARE * self.problem.time_limit
        reach = Reach(np.full(count, np.nan), np.empty(count), np.empty(count))
        for task, row in enumerate(tasks.rows):
            started, highest = time.monotonic(), bool(tasks.floor[task] > -np.inf)
            reach.bound[task] = milp.reach(self.problem, row, highest=highest, seconds=seconds)
            reach.seconds[task] = time.monotonic() - started
        return reach

    def _search(self, searcher: Searcher, tasks: Tasks, deadline: float) -> Attempts:
        """Try a band's nearer edge alone first: only a discrete step or a rule can overshoot it."""
        is_band = np.isfinite(tasks.floor) & np.isfinite(tasks.top) & (tasks.floor <= tasks.top)
        if not is_band.any():
            return searcher.cheapest(tasks, deadline)
        falls = tasks.score > tasks.top
        nearer_edge = tasks._replace(
            floor=np.where(is_band & falls, -np.inf, tasks.floor),
            top=np.where(is_band & ~falls, np.inf, tasks.top),
        )
        attempts = searcher.cheapest(nearer_edge, deadline)
        overshot = self._recheck(tasks, attempts, np.flatnonzero(is_band[: len(attempts.proved)]))
        if len(overshot):
            seconds = tasks.seconds[overshot] - attempts.seconds[overshot]
            again = searcher.cheapest(tasks.select(overshot)._replace(seconds=seconds))
            attempts.answer[overshot], attempts.proved[overshot] = again.answer, again.proved
            attempts.lower_bound[overshot] = np.maximum(
                attempts.lower_bound[overshot], again.lower_bound
            )
            attempts.seconds[overshot] += again.seconds
        return attempts

    def _by_highs_alone(self, tasks: Tasks, deadline: float) -> Attempts:
        count = len(tasks.rows)
        nothing = np.full(count, np.nan)
        answer = np.full(tasks.rows.shape, np.nan)
        attempts = Attempts(
            answer, nothing, nothing.copy(), np.zeros(count), np.zeros(count, bool), np.zeros(count)
        )
        for task in range(count):
            if task and time.monotonic() > deadline:
                return Attempts(*(values[:task] for values in attempts))
            self._ask_highs(tasks, attempts, task)
        return attempts

    def _ask_highs(self, tasks: Tasks, attempts: Attempts, task: int) -> None:
        from optworkers.counterfactual import milp

        started, known = time.monotonic(), attempts.answer[task].copy()
        outcome = milp.solve_row(
            self.problem,
            tasks.rows[task],
            tasks.floor[task],
            tasks.top[task],
            seconds=max(tasks.seconds[task] - attempts.seconds[task], 0),
            excluded=[set(np.flatnonzero(mask).tolist()) for mask in tasks.excluded[task]],
            start=None if np.isnan(known[0]) else known,
        )
        attempts.answer[task] = known if outcome.answer is None else outcome.answer
        attempts.proved[task] = outcome.proved
        if len(self._recheck(tasks, attempts, np.array([task]))):
            attempts.answer[task] = known
            self._recheck(tasks, attempts, np.array([task]))
        attempts.lower_bound[task] = max(attempts.lower_bound[task], outcome.lower_bound)
        attempts.seconds[task] += time.monotonic() - started

    def _recheck(self, tasks: Tasks, attempts: Attempts, which: Ints) -> Ints:
        """Score and price answers from scratch. Withdraws and returns those that are not valid."""
        which = which[~np.isnan(attempts.answer[which, 0])]
        rows, answers = tasks.rows[which], attempts.answer[which]
        achieved = self.problem.score(answers)
        miss = np.maximum(tasks.floor[which] - achieved, achieved - tasks.top[which])
        valid = (miss <= 2 * tasks.tolerance[which]) & self.problem.obeys_rules(rows, answers)
        attempts.achieved[which], attempts.cost[which] = achieved, self.problem.cost(rows, answers)
        invalid = which[~valid]
        attempts.answer[invalid] = attempts.achieved[invalid] = attempts.cost[invalid] = np.nan
        attempts.proved[invalid] = False
        return invalid
