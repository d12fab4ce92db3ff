"""Gives the rows of a chunk to the backends.

A row is solved in a box that grows by stages; in each box by one backend after another; and by
each backend again while its answers fail in a way that a new aim can mend. Every array here has a
line for each row of the chunk, and `rows` are the positions of those that are being worked on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem import Instances, Limits, Problem, Targets
from optworkers.counterfactual.problem.solution import Solutions, Status, Stop
from optworkers.counterfactual.solvers.acceptance import (
    Confirm,
    Verdicts,
    budgets,
    check,
    check_as_written,
)
from optworkers.counterfactual.solvers.aim import Aim
from optworkers.counterfactual.solvers.backend import Backend
from optworkers.counterfactual.solvers.both_ways import answer_both_ways
from optworkers.counterfactual.solvers.clock import Clock
from optworkers.counterfactual.solvers.staging import Staging

MOST_RETRIES = 8


@dataclass(frozen=True, eq=False)
class Chunk:
    """Rows that are solved together, and all that solves them."""

    problem: Problem
    backends: Sequence[Backend]
    limits: Limits
    targets: Targets
    clock: Clock
    confirm: Confirm | None = None

    @cached_property
    def staging(self) -> Staging:
        return Staging(self.problem, self.limits, self.targets.margin)


class Schedule:
    """One search of a chunk. With `as_written`, it has no margin and ends at any answer."""

    def __init__(
        self, chunk: Chunk, excluded: Flags | None = None, as_written: bool = False
    ) -> None:
        self._chunk, self._as_written = chunk, as_written
        self._records = Solutions.blank(chunk.limits.rows, chunk.targets.scores)
        self._aim = Aim(chunk.targets, as_written)
        n_rows, n_features = chunk.limits.rows.shape
        self._excluded = np.zeros((n_rows, 0, n_features), bool) if excluded is None else excluded
        self._was_rejected, self._budgets = np.zeros(n_rows, bool), budgets(chunk.limits)
        # The bound when the judge first rejected an answer. Later ones are for a wider margin.
        self._undisputed = np.full(n_rows, np.inf)

    def solve(self, rows: Ints, known_bound: Floats | float = 0.0) -> Solutions:
        """Records that are blank except at `rows`. A bound is infinite if there is no answer."""
        records, clock = self._records, self._chunk.clock
        records.lower_bound[:], before = known_bound, clock.spent.copy()
        for stage in self._chunk.staging:
            staged = self._open(rows[stage.applies[rows]], records.lower_bound)
            bound = np.minimum(self._solve_in_box(stage.box, staged), stage.exit_costs)
            bound[bound > self._budgets] = np.inf
            np.maximum(records.lower_bound, bound, out=records.lower_bound)
            np.minimum(
                self._undisputed, stage.exit_costs, out=self._undisputed, where=self._was_rejected
            )
        self._conclude(rows)
        records.seconds[:] = clock.spent - before
        return records

    def whole(self, box: Limits) -> Instances:
        """Every row, with nothing known and all of its time."""
        count = len(box.rows)
        seconds = np.full(count, self._chunk.problem.time_limit)
        return self._instances(box, np.arange(count), np.zeros(count), seconds)

    def _instances(self, box: Limits, rows: Ints, bound: Floats, seconds: Floats) -> Instances:
        # A search stops a gap short of its ceiling, and must still get past `max_cost`.
        over_budget = self._budgets[rows] / (1 - 2 * self._chunk.problem.search_gap) + 1e-12
        ceiling = np.minimum(self._records.cost[rows], over_budget)
        scores = self._chunk.targets.scores[rows]
        intervals, excluded = self._aim.intervals(rows), self._excluded[rows]
        return Instances(
            box.take(rows), scores, *intervals, excluded, ceiling, bound[rows], seconds
        )

    def _solve_in_box(self, box: Limits, rows: Ints) -> Floats:
        """Improve the records, and return bounds that hold within the box."""
        backends, clock, stop = self._chunk.backends, self._chunk.clock, self._records.stop
        bound, was_late = self._records.lower_bound.copy(), np.zeros(len(stop), bool)
        for backend in backends:
            share, pending = 1.0 if backend is backends[-1] else backend.time_share, rows
            for retry in range(MOST_RETRIES + 1):
                pending = self._open(pending[pending < clock.n_kept], bound)
                if len(pending) == 0:
                    break
                seconds = clock.allowance(pending, share, is_retry=retry > 0)
                was_late[pending[seconds <= 0]] = True
                tried, seconds = pending[seconds > 0], seconds[seconds > 0]
                instances = self._instances(box, tried, bound, seconds)
                pending = self._attempt(backend, tried, instances, bound)
                was_late[tried] |= stop[tried] == Stop.TIME_LIMIT
                # No other backend could close that gap.
                rows = np.setdiff1d(rows, tried[stop[tried] == Stop.ON_THRESHOLD], True)
        stop[was_late] = Stop.TIME_LIMIT
        return bound

    def _attempt(self, backend: Backend, rows: Ints, instances: Instances, bound: Floats) -> Ints:
        """Run a backend once, keep what it found, and raise `bound`. Returns the rows to retry."""
        if (is_void := _is_void(instances)).any():
            bound[rows[is_void]] = np.inf
            rows, instances = rows[~is_void], instances.take(~is_void)
        if len(rows) == 0:
            return rows
        attempts = backend.solve(instances, self._chunk.clock.deadline)
        if not self._as_written:
            answer_both_ways(backend, instances, attempts)
        rows = self._chunk.clock.charge(rows, attempts.seconds)
        bound[rows] = np.fmax(bound[rows], attempts.lower_bound)
        bound[bound > self._budgets] = np.inf
        self._records.stop[rows] = attempts.stop
        if len(found := np.flatnonzero(attempts.found)) == 0:
            return found
        rows, instances = rows[found], instances.take(found)
        verdicts = self._judge(rows, instances, attempts.answers[found])
        self._keep(rows, verdicts, bound)
        return rows[self._aim.adjust(rows, instances, verdicts)]

    def _judge(self, rows: Ints, instances: Instances, answers: Floats) -> Verdicts:
        chunk, targets = self._chunk, self._chunk.targets.take(rows)
        if self._as_written:
            return check_as_written(chunk.problem, instances, targets, answers)
        verdicts = check(chunk.problem, instances, targets, answers)
        if chunk.confirm and (holds := verdicts.holds).any():
            verdicts.is_rejected[holds] = ~chunk.confirm(rows[holds], verdicts.answers[holds])
        return verdicts

    def _keep(self, rows: Ints, verdicts: Verdicts, bound: Floats) -> None:
        records, costs = self._records, verdicts.costs
        wins = verdicts.holds & ~verdicts.is_rejected & (costs < records.cost[rows])
        # Where the least cost is within the gap of `max_cost`, there is only a doubt.
        is_on_edge = ~verdicts.is_affordable & (bound[rows] < np.inf)
        is_on_edge &= bound[rows] >= (1 - 2 * self._chunk.problem.search_gap) * costs
        if not self._as_written:
            bound[rows[wins & is_on_edge]] = np.inf
        wins &= verdicts.is_affordable | (is_on_edge & self._as_written)
        records.answer[rows[wins]] = verdicts.answers[wins]
        records.achieved[rows[wins]], records.cost[rows[wins]] = verdicts.scores[wins], costs[wins]
        records.stop[rows[~verdicts.holds]] = Stop.NUMERICAL
        records.stop[rows[verdicts.is_rejected]] = Stop.RUNTIME_DISAGREES
        rejected = rows[verdicts.is_rejected]
        self._was_rejected[rejected] = True
        self._undisputed[rejected] = np.minimum(self._undisputed[rejected], bound[rejected])

    def _open(self, rows: Ints, bound: Floats) -> Ints:
        """Those of the rows that these bounds do not settle."""
        cost, gap = self._records.cost[rows], self._chunk.problem.proof_gap
        is_settled = (bound[rows] >= (1 - gap) * cost) | (self._as_written & (cost < np.inf))
        return rows[~is_settled]

    def _conclude(self, rows: Ints) -> None:
        records = self._records
        has_answer, is_open = records.cost < np.inf, np.zeros(len(records.cost), bool)
        np.minimum(records.lower_bound, self._undisputed, out=records.lower_bound, where=has_answer)
        records.stop[has_answer & self._was_rejected] = Stop.RUNTIME_DISAGREES
        is_open[self._open(rows, records.lower_bound)] = True
        records.status[has_answer] = np.where(is_open, Status.FEASIBLE, Status.OPTIMAL)[has_answer]
        records.stop[is_open & (records.stop == Stop.FINISHED)] = Stop.NUMERICAL
        records.stop[~is_open] = Stop.FINISHED
        records.stop[~is_open & ~has_answer & self._was_rejected] = Stop.RUNTIME_DISAGREES
        np.minimum(records.lower_bound, records.cost, out=records.lower_bound)


def _is_void(instances: Instances) -> Flags:
    """Whether an interval or a constraint is empty, which no backend need be told."""
    lower, upper, limits = instances.lower, instances.upper, instances.limits
    is_empty = (lower > upper) | (lower == np.inf) | (upper == -np.inf)
    return is_empty.any(axis=1) | (limits.least > limits.most).any(axis=1)
