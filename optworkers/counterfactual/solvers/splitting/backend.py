"""Box splitting, as the portfolio calls it."""

import time
from functools import cached_property

import numpy as np

from optworkers.counterfactual.models.black_box import BlackBox
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.solvers.backend import Attempts, Backend, Reach, no_instances
from optworkers.counterfactual.solvers.black_box.backend import PredictSearch
from optworkers.counterfactual.solvers.splitting.branching import Branching
from optworkers.counterfactual.solvers.splitting.relaxation import Relaxation
from optworkers.counterfactual.solvers.splitting.tree import Trees

ROWS_AT_ONCE = 256
USUAL_BOXES = 50


class BoxSplitting(Backend):
    takes_formulas = True
    chunk_seconds = 0.5
    _is_warm = False

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        has_structure = not any(isinstance(each, BlackBox) for each in problem.predictors)
        return has_structure and bool(problem.space.is_derived.any())

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        methods = (each.describe(has_lower, has_upper) for each in self._relaxation.backends)
        return f"{next(methods)}, in boxes that are split until the formulas hold"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        each = self._relaxation.backends[0].seconds_per_row(has_lower, has_upper)
        return min(
            each * (1 if self._relaxation.is_exact else USUAL_BOXES), self.problem.time_limit
        )

    def warm_up(self) -> None:
        self._is_warm = True
        for backend in self._relaxation.backends:
            backend.warm_up()
        trees = self._trees(no_instances(self.problem))
        trees.relaxed(trees.roots())

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        if not self._is_warm:  # the rows share the time between the searches, so none may be lost
            self.warm_up()
        pieces = []
        for first in range(0, len(instances.scores), ROWS_AT_ONCE):
            if first and time.monotonic() > deadline:
                break
            trees = self._trees(instances.take(slice(first, first + ROWS_AT_ONCE)))
            pieces.append(trees.solve(deadline, lambda: self._guesser))
        return Attempts._make(map(np.concatenate, zip(*pieces, strict=True)))

    def reach(self, instances: Instances) -> Reach | None:
        """That of the first box. It is attained only if its answer obeys the rules."""
        count, space, rows = len(instances.scores), self.problem.space, instances.limits.rows
        trees = self._trees(instances)
        roots = trees.roots()
        inner, is_open, is_vast = trees.relaxed(roots.take(np.arange(count)))
        at = np.flatnonzero(is_open & ~is_vast.any(axis=1) & (np.bincount(roots.row) == 1))
        reaches = (each.reach(inner.take(at)) for each in self._relaxation.backends)
        if len(at) == 0 or not (reach := next(filter(None, reaches), None)):
            return None
        sense = np.where(instances.lower[:, 0] > -np.inf, 1, -1)
        bound, answers, seconds = sense * np.inf, rows.copy(), np.zeros(count)
        bound[at], seconds[at] = reach.bound, reach.seconds
        if reach.answers is not None:
            answers[at] = space.snap(rows[at], reach.answers)
        scores, is_allowed = self.problem.score(answers), space.allows(instances.limits, answers)
        is_allowed &= sense * (scores - instances.scores)[:, 0] > 0
        answers[~is_allowed] = rows[~is_allowed]
        return Reach(np.where(is_allowed, scores[:, 0], np.nan), bound, seconds, answers)

    @cached_property
    def _relaxation(self) -> Relaxation:
        return Relaxation(self.problem)

    @cached_property
    def _branching(self) -> Branching:
        return Branching(self.problem, self._relaxation)

    @cached_property
    def _guesser(self) -> Backend:
        """Few jobs need it, so it is compiled only then."""
        search = PredictSearch(self.problem)
        search.warm_up()
        return search

    def _trees(self, instances: Instances) -> Trees:
        return Trees(self.problem, self._relaxation, self._branching, instances)
