"""The compiled search first, HiGHS for what it cannot do, and a recheck of every answer."""

import time

import numpy as np

from optworkers.arrays import Ints
from optworkers.counterfactual.problem import Problem
from optworkers.counterfactual.solution import Attempts, Reach, Tasks

# What is in reach only words a message, so HiGHS gets this share of the time limit for it.
REACH_SHARE = 0.2


class Methods:
    """Solves tasks of one problem, whose network is convex or else goes to HiGHS."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def warm_up(self) -> None:
        self.problem.score(np.empty((0, len(self.problem.features))))

    def cheapest(self, tasks: Tasks, deadline: float = np.inf) -> Attempts:
        """Attempts for the first tasks: at least one, and none begun after `deadline`."""
        attempts = no_attempts(tasks)
        for task in range(len(tasks.rows)):
            if task and time.monotonic() > deadline:
                return Attempts(*(values[:task] for values in attempts))
            self._solve_exactly(tasks, attempts, task)
        return attempts

    def reach(self, tasks: Tasks) -> Reach:
        from optworkers.counterfactual import milp

        count = len(tasks.rows)
        reach = Reach(np.full(count, np.nan), np.empty(count), np.empty(count))
        for task, row in enumerate(tasks.rows):
            started = time.monotonic()
            highest, seconds = (
                bool(tasks.floor[task] > -np.inf),
                REACH_SHARE * self.problem.time_limit,
            )
            reach.bound[task] = milp.reach(self.problem, row, highest=highest, seconds=seconds)
            reach.seconds[task] = time.monotonic() - started
        return reach

    def _solve_exactly(self, tasks: Tasks, attempts: Attempts, task: int) -> None:
        from optworkers.counterfactual import milp

        started = time.monotonic()
        outcome = milp.solve_row(
            self.problem,
            tasks.rows[task],
            tasks.floor[task],
            tasks.top[task],
            seconds=max(tasks.seconds[task] - attempts.seconds[task], 0),
            excluded=[set(np.flatnonzero(mask).tolist()) for mask in tasks.excluded[task]],
        )
        attempts.answer[task] = np.nan if outcome.answer is None else outcome.answer
        attempts.lower_bound[task], attempts.proved[task] = outcome.lower_bound, outcome.proved
        self._recheck(tasks, attempts, np.array([task]))
        attempts.seconds[task] += time.monotonic() - started

    def _recheck(self, tasks: Tasks, attempts: Attempts, which: Ints) -> Ints:
        """Score and price answers from scratch. Withdraws and returns those that are not valid."""
        which = which[~np.isnan(attempts.answer[which, 0])]
        rows, answers = tasks.rows[which], attempts.answer[which]
        achieved, allowance = self.problem.score(answers), 2 * tasks.tolerance[which]
        valid = (tasks.floor[which] - allowance <= achieved) & (
            achieved <= tasks.top[which] + allowance
        )
        valid &= self.problem.obeys_rules(rows, answers)
        attempts.achieved[which], attempts.cost[which] = achieved, self.problem.cost(rows, answers)
        invalid = which[~valid]
        attempts.answer[invalid] = attempts.achieved[invalid] = attempts.cost[invalid] = np.nan
        attempts.proved[invalid] = False
        return invalid


def no_attempts(tasks: Tasks) -> Attempts:
    count = len(tasks.rows)
    nothing = np.full(count, np.nan)
    answer = np.full(tasks.rows.shape, np.nan)
    return Attempts(
        answer, nothing, nothing.copy(), np.zeros(count), np.zeros(count, bool), np.zeros(count)
    )
