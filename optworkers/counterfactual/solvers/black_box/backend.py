"""Runs the searches of many rows side by side, so that one call of the model serves them all."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.black_box import BlackBox
from optworkers.counterfactual.problem import ActionSpace, Feature, Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.backend import Attempts, Backend, Reach

if TYPE_CHECKING:
    from optworkers.counterfactual.problem.moves import Moves
    from optworkers.counterfactual.solvers.black_box.search import RowSearch, Steps

# A call of the model is full at this many points, or cells. A pipeline's call costs milliseconds.
POINTS_AT_ONCE, CELLS_AT_ONCE = 24_000, 600_000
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
    points: Floats | None = None
    seconds: float = 0.0

    def advance(self, heights: Floats | None) -> None:
        started = time.monotonic()
        try:
            self.points = next(self.steps) if heights is None else self.steps.send(heights)
        except StopIteration:
            self.points = None
        self.seconds += time.monotonic() - started


class PredictSearch(Backend):
    """It solves any problem, but is chosen only where some model has no structure."""

    chunk_seconds = 1.5
    takes_formulas = True

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return any(isinstance(predictor, BlackBox) for predictor in problem.predictors)

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        return "a search through the model's own predictions"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        return min(SECONDS_PER_FEATURE * len(self.problem.space.features), self.problem.time_limit)

    def warm_up(self) -> None:
        """On a problem of its own, which takes every kernel and never calls the user's model."""
        space = ActionSpace((Feature("a", 0, 2), Feature("b", 0, 2, integer=True, weight=0.01)))
        problem = Problem(space, (BlackBox(lambda rows: rows.sum(axis=1, keepdims=True), 2),))
        ends, figures = (
            np.array([[[0]], [[3]], [[np.inf]], [[0]]]),
            np.array([[9.0], [0], [np.inf]]),
        )
        limits, excluded = space.limits(np.zeros((1, 2))), np.zeros((1, 0, 2), bool)
        PredictSearch(problem).solve(Instances(limits, *ends, excluded, *figures), np.inf)

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        attempts, count = Attempts.blank(instances), 0
        for task in self._run(instances, deadline, lambda search: search.cheapest()):
            at, search, count = task.at, task.search, count + 1
            if search.answer:
                attempts.found[at], attempts.answers[at] = True, search.answer.cells
            attempts.lower_bound[at], attempts.seconds[at] = search.lower_bound, task.seconds
            unproved = Stop.NO_PROOFS if task.points is None else Stop.TIME_LIMIT
            attempts.stop[at] = Stop.FINISHED if search.is_proved else unproved
        return Attempts._make(values[:count] for values in attempts)

    def reach(self, instances: Instances) -> Reach:
        answers, seconds = instances.limits.rows.copy(), np.zeros(len(instances.scores))
        is_found, has_tried_all = np.zeros((2, len(answers)), bool)
        for task in self._run(instances, np.inf, lambda search: search.nearest()):
            at, search = task.at, task.search
            if nearest := search.answer or search.highest:
                is_found[at], answers[at] = True, nearest.cells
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

    def _run(
        self, instances: Instances, deadline: float, goal: Callable[["RowSearch"], "Steps"]
    ) -> Iterator[Task]:
        """Each task as it ends. The first call is filled with rows, whatever the deadline."""
        # Every job asks what this backend supports, so only those that use it load its kernels.
        from optworkers.counterfactual.solvers.black_box.row_space import row_spaces
        from optworkers.counterfactual.solvers.black_box.search import RowSearch

        problem, scale = self.problem, Heights(instances)
        own_heights = scale.of(np.arange(len(instances.scores)), instances.scores)
        unbegun = enumerate(
            row_spaces(problem.space, self._moves, self._on_raw_features(instances))
        )
        room = min(POINTS_AT_ONCE, CELLS_AT_ONCE // len(problem.space.features))
        waiting: list[Task] = []
        is_first_call = True
        while True:
            size = sum(len(task.points) for task in waiting if task.points is not None)
            for at, space in (
                unbegun if size < room and (is_first_call or time.monotonic() < deadline) else ()
            ):
                search = RowSearch(
                    space, own_heights[at], instances.ceiling[at], problem.search_gap
                )
                waiting.append(task := Task(at, search, goal(search)))
                task.advance(None)
                size += max(ROW_AS_POINTS, 0 if task.points is None else len(task.points))
                if size >= room:
                    break
            is_first_call, tasks, waiting = False, waiting, []
            if not tasks:
                return
            for task in tasks:
                if task.points is None or task.seconds >= instances.seconds[task.at]:
                    yield task
                else:
                    waiting.append(task)
            self._serve(waiting, room, instances, scale)

    def _serve(
        self, waiting: list[Task], room: int, instances: Instances, scale: "Heights"
    ) -> None:
        """Score the points of the leading tasks in one call, and share its time among them."""
        started, blocks = (
            time.monotonic(),
            [task.points for task in waiting if task.points is not None],
        )
        if not blocks:
            return
        counts = np.array([len(block) for block in blocks])
        counts = counts[: np.searchsorted(np.cumsum(counts), room) + 1]
        served = waiting[: len(counts)]
        owners = np.repeat([task.at for task in served], counts)
        heights = self._heights(instances, scale, owners, np.concatenate(blocks[: len(counts)]))
        per_point = (time.monotonic() - started) / len(heights)
        for task, own in zip(served, np.split(heights, np.cumsum(counts)[:-1]), strict=True):
            task.seconds += per_point * len(own)
            task.advance(own)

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
        self, instances: Instances, scale: "Heights", owners: Ints, points: Floats
    ) -> Floats:
        space = self.problem.space
        if space.is_derived.any():
            limits = instances.limits.take(owners)
            points = space.completed(limits.rows, points)
            heights, at = np.full(len(points), -np.inf), space.allows(limits, points)
            heights[at] = scale.of(owners[at], self.problem.score(points[at])) if at.any() else 0
            return heights
        heights = scale.of(owners, self.problem.score(points))
        if space.constraints and len(hits := np.flatnonzero(heights >= 0)):
            heights[
                hits[~space.allows(instances.limits.take(owners[hits]), points[hits])]
            ] = -np.inf
        return heights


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
