"""Runs the searches of many rows side by side, so that one call of the model serves them all."""

import time
from collections.abc import Callable, Iterator
from contextvars import Context
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.black_box import BlackBox
from optworkers.counterfactual.problem import ActionSpace, Constraint, Feature, Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.acceptance import is_allowed
from optworkers.counterfactual.solvers.backend import Attempts, Backend, Reach
from optworkers.counterfactual.solvers.black_box.ties import Ties

if TYPE_CHECKING:
    from optworkers.counterfactual.problem.moves import Moves
    from optworkers.counterfactual.solvers.black_box.search import RowSearch, Steps

# A call of the model takes as many points as fit in this time, since each costs milliseconds.
CALL_SECONDS, FEWEST_POINTS, MOST_POINTS, MOST_CELLS = 0.5, 2_000, 32_000, 1_000_000
ROW_AS_POINTS = 32  # a row that asks for fewer points fills as much of a call
SECONDS_PER_FEATURE = 2e-3
# The aim is two tolerances inside the margin. Giving those back lets a label of 1 be "at least 1".
TOLERANCES = 2.001
LEAST_ODDS = 1e-4


@dataclass
class Task:
    """The search of one instance, and the points for whose heights it waits."""

    at: int
    search: "RowSearch"
    steps: "Steps"
    points: Floats = field(init=False)  # none once it has ended
    seconds: float = 0.0

    def advance(self, heights: Floats | None) -> None:
        started = time.monotonic()
        try:
            self.points = next(self.steps) if heights is None else self.steps.send(heights)
        except StopIteration:
            self.points = np.empty(0)
        self.seconds += time.monotonic() - started


class PredictSearch(Backend):
    """It solves any problem, but is chosen only where some model has no structure."""

    first_chunk, chunk_seconds = 512, 1.5
    takes_formulas = True
    _room = FEWEST_POINTS  # in the next call

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return any(isinstance(predictor, BlackBox) for predictor in problem.predictors)

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        return "a search through the model's own predictions"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        return min(SECONDS_PER_FEATURE * len(self.problem.space.features), self.problem.time_limit)

    def warm_up(self) -> None:
        # A fresh context compiles at once: to interpret a few rows would take as long as that.
        Context().run(_load_kernels, bool(self.problem.space.constraints))

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        self.warm_up()
        attempts, count = Attempts.blank(instances), 0
        for task in self._run(instances, deadline, lambda search: search.cheapest()):
            at, search, count = task.at, task.search, count + 1
            if search.has_answer:
                attempts.found[at], attempts.answers[at] = True, search.best
            attempts.lower_bound[at], attempts.seconds[at] = search.lower_bound, task.seconds
            unproved = Stop.TIME_LIMIT if len(task.points) else Stop.NO_PROOFS
            attempts.stop[at] = Stop.FINISHED if search.is_proved else unproved
        attempts.answers[:] = self.problem.space.completed(instances.limits.rows, attempts.answers)
        return Attempts._make(values[:count] for values in attempts)

    def reach(self, instances: Instances) -> Reach:
        answers, seconds = instances.limits.rows.copy(), np.zeros(len(instances.scores))
        is_found, has_tried_all = np.zeros((2, len(answers)), bool)
        instances = instances._replace(
            ceiling=np.minimum(instances.ceiling, instances.limits.max_cost)
        )
        for task in self._run(instances, np.inf, lambda search: search.nearest()):
            at, search = task.at, task.search
            if search.best is not None:
                is_found[at], answers[at] = True, search.best
            has_tried_all[at], seconds[at] = search.has_tried_all, task.seconds
        answers = self.problem.space.completed(instances.limits.rows, answers)
        attained = np.where(is_found, self.problem.score(answers)[:, 0], np.nan)
        beyond = np.where(instances.lower[:, 0] > -np.inf, np.inf, -np.inf)
        is_known = has_tried_all & (instances.ceiling == np.inf)
        bound = np.where(is_known, np.where(is_found, attained, -beyond), beyond)
        return Reach(attained, bound, seconds, answers)

    @cached_property
    def _moves(self) -> "Moves":
        from optworkers.counterfactual.problem.moves import list_moves

        return list_moves(self.problem.space, cuts_continuous=True)

    @cached_property
    def _ties(self) -> Ties:
        return Ties(self.problem.space)

    def _run(
        self, instances: Instances, deadline: float, goal: Callable[["RowSearch"], "Steps"]
    ) -> Iterator[Task]:
        """Each task as it ends. The first call is filled with rows, whatever the deadline."""
        # Every job asks what this backend supports, so only those that use it load its kernels.
        from optworkers.counterfactual.solvers.black_box.row_space import row_spaces
        from optworkers.counterfactual.solvers.black_box.search import RowSearch

        problem, limits, scale = self.problem, instances.limits, Heights(instances)
        heights = scale.of(np.arange(len(limits.rows)), instances.scores)
        if problem.space.is_derived.any():  # a row that breaks a rule is no answer, however high
            heights[(heights >= 0) & ~problem.space.allows(limits, limits.rows)] = -1e-300
        spaces = row_spaces(problem.space, self._moves, self._on_raw_features(instances))
        searches = map(RowSearch, spaces, heights, instances.ceiling, repeat(problem.search_gap))
        tie_costs = np.full(len(heights), np.inf)  # of the cheapest tie that may be an answer
        unbegun = (Task(at, search, goal(search)) for at, search in enumerate(searches))
        tasks = self._topped_up([], unbegun)
        while tasks:
            waiting = []
            for task in tasks:
                if len(task.points) and task.seconds < instances.seconds[task.at]:
                    waiting.append(task)
                else:
                    task.search.leave_open(tie_costs[task.at])
                    yield task
            if waiting:
                self._serve(waiting, instances, scale, tie_costs)
            tasks = self._topped_up(waiting, unbegun) if time.monotonic() < deadline else waiting

    def _topped_up(self, tasks: list[Task], unbegun: Iterator[Task]) -> list[Task]:
        """Begin more rows while the next call has room."""
        size = sum(len(task.points) for task in tasks)
        while size < self._room and (task := next(unbegun, None)):
            task.advance(None)
            tasks.append(task)
            size += max(ROW_AS_POINTS, len(task.points))
        return tasks

    def _serve(
        self, waiting: list[Task], instances: Instances, scale: "Heights", tie_costs: Floats
    ) -> None:
        """Score the points of the leading tasks in one call, and share its time among them."""
        started, ends = time.monotonic(), np.cumsum([len(task.points) for task in waiting])
        served = waiting[: np.searchsorted(ends, self._room) + 1]
        owners = np.repeat([task.at for task in served], [len(task.points) for task in served])
        # A data frame holds them by column, and small pieces are far quicker to transpose.
        takes_frames = all(isinstance(each, BlackBox) for each in self.problem.predictors)
        shape = len(owners), instances.limits.rows.shape[1]
        points = np.empty(shape, order="F" if takes_frames else "C")
        np.concatenate([task.points for task in served], out=points)
        heights = self._heights(instances, scale, owners, points, tie_costs)
        seconds = time.monotonic() - started
        for task, end in zip(served, ends.tolist(), strict=False):
            task.seconds += seconds * len(task.points) / len(points)
            task.advance(heights[end - len(task.points) : end])
        if len(points) >= self._room:
            most = min(MOST_POINTS, max(MOST_CELLS // points.shape[1], FEWEST_POINTS))
            self._room = int(np.clip(CALL_SECONDS * len(points) / seconds, FEWEST_POINTS, most))

    def _on_raw_features(self, instances: Instances) -> Instances:
        """The kernels neither move a derived column nor know its value. `_heights` does."""
        limits, is_derived = instances.limits, self.problem.space.is_derived
        if not is_derived.any():
            return instances
        is_hidden = self.problem.space.terms[:, is_derived].any(axis=1)
        limits = limits._replace(
            low=np.where(is_derived, limits.rows, limits.low),
            high=np.where(is_derived, limits.rows, limits.high),
            least=np.where(is_hidden, -np.inf, limits.least),
            most=np.where(is_hidden, np.inf, limits.most),
        )
        return instances._replace(limits=limits)

    def _heights(
        self,
        instances: Instances,
        scale: "Heights",
        owners: Ints,
        points: Floats,
        tie_costs: Floats,
    ) -> Floats:
        space = self.problem.space
        if space.is_derived.any():
            limits = instances.limits.take(owners)
            points = space.completed(limits.rows, points)
            for at, cells, may_pass in self._ties.outcomes(limits, points):
                may_pass |= scale.of(owners[at], self.problem.score(cells)) >= 0
                costs = space.cost(limits.take(at), cells)
                np.minimum.at(tie_costs, owners[at[may_pass]], costs[may_pass])
            heights = np.full(len(points), -np.inf)
            if len(at := np.flatnonzero(is_allowed(space, limits, points))):
                heights[at] = scale.of(owners[at], self.problem.score(points[at]))
            return heights
        return scale.of(owners, self.problem.score(points))


@cache
def _load_kernels(has_constraints: bool) -> None:
    """On a problem that takes every kernel, so that no row's time and no call of a model pays."""
    features = Feature("a", 0, 2), Feature("b", 0, 2, integer=True, weight=0.01, fixed_cost=0)
    space = ActionSpace(features, (Constraint(np.ones(2), 0, 9),) * has_constraints)
    problem = Problem(space, (BlackBox(lambda rows: rows.sum(axis=1, keepdims=True), 2),))
    ends = np.reshape([0, 3, np.inf, 0], (4, 1, 1))  # the score, its interval and tolerance
    figures = np.reshape([9, 0, np.inf], (3, 1))  # the ceiling, bound and time
    limits, excluded = space.limits(np.zeros((1, 2))), np.zeros((1, 0, 2), bool)
    instances = Instances._make([limits, *ends, excluded, *figures])
    list(PredictSearch(problem)._run(instances, np.inf, lambda search: search.cheapest()))


class Heights:
    """Turns scores into heights: the least depth inside the target, or else minus all shortfalls.

    What looks like a probability counts in log-odds, in which the gains of changes add up better.
    """

    def __init__(self, instances: Instances) -> None:
        slack = TOLERANCES * instances.tolerance
        edges = np.array([instances.lower - slack, instances.upper + slack])
        is_inside = np.isinf(edges) | ((edges > 0) & (edges < 1))
        self._in_odds = is_inside.all(axis=0) & (instances.scores >= 0) & (instances.scores <= 1)
        self._lower, self._upper = np.where(self._in_odds, _log_odds(edges), edges)

    def of(self, owners: Ints, scores: Floats) -> Floats:
        """Minus infinity where the model gives no number."""
        if self._in_odds.any():
            scores = np.where(self._in_odds[owners], _log_odds(scores), scores)
        with np.errstate(invalid="ignore"):
            depths = np.minimum(scores - self._lower[owners], self._upper[owners] - scores)
        heights = depths[:, 0]
        if depths.shape[1] > 1:
            shortfalls = np.minimum(depths, 0).sum(axis=1)
            heights = np.where(shortfalls < 0, shortfalls, depths.min(axis=1))
        return np.fmax(heights, -np.inf)


def _log_odds(scores: Floats) -> Floats:
    """It rises over all numbers, since a score may turn out to be no probability."""
    share = scores.clip(0, 1)
    return np.log((share + LEAST_ODDS) / (1 - share + LEAST_ODDS)) + 4 * (scores - share)
