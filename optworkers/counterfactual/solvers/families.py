"""Answers and bounds for a list that mixes networks with trees, from each family's own search.

The least cost for one family alone bounds the cost for all, and its answer often suits the others.
Where none does, the search through `predict` finds one, whose cost narrows the MILP that follows.
"""

import time
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.black_box import BlackBox
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.backend import Attempts, Backend, RowByRow
from optworkers.counterfactual.solvers.black_box.backend import PredictSearch
from optworkers.counterfactual.solvers.milp.backend import holds_both_ways
from optworkers.counterfactual.solvers.portfolio import backends_for

TIME_SHARE = 0.4  # of what is left, so that one hard search leaves some for the others
BY_REQUIREMENT = "scores", "lower", "upper", "tolerance"


class EachFamily(RowByRow):
    time_share = 0.5
    _is_warm = False

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        families = set(map(type, problem.predictors))
        return len(families) > 1 and BlackBox not in families

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        return "the searches of the networks and of the trees apart"

    def warm_up(self) -> None:
        for search, _ in self._searches:
            search.warm_up()
        self._is_warm = True

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        if not self._is_warm:  # or the first row's time would go on compiling
            self.warm_up()
        return super().solve(instances, deadline)

    def solve_row(self, instance: Instances, deadline: float) -> tuple[Floats | None, float, Stop]:
        problem, best, bound = self.problem, None, float(instance.known_bound[0])
        for search, requirements in self._searches:
            own = {key: getattr(instance, key).take(requirements, axis=1) for key in BY_REQUIREMENT}
            seconds = np.array([TIME_SHARE * max(deadline - time.monotonic(), 0)])
            tried = search.solve(instance._replace(seconds=seconds, **own), np.inf)
            bound, cost = max(bound, tried.lower_bound[0]), np.inf
            if tried.found[0] and holds_both_ways(problem, instance, tried.answers):
                cost = problem.space.cost(instance.limits, tried.answers)[0]
            if cost < instance.ceiling[0]:
                best, instance = tried.answers[0], instance._replace(ceiling=np.array([cost]))
            if bound >= (1 - problem.search_gap) * instance.ceiling[0]:
                return best, bound, Stop.FINISHED
        return best, bound, Stop.WORK_LIMIT

    @cached_property
    def _searches(self) -> list[tuple[Backend, Ints]]:
        """Each with the requirements that it takes."""
        problem, searches = self.problem, []
        counts = [predictor.n_scores for predictor in problem.predictors]
        for family in dict.fromkeys(map(type, problem.predictors)):
            is_own = [type(each) is family for each in problem.predictors]
            own = replace(problem, predictors=tuple(compress(problem.predictors, is_own)))
            searches.append((backends_for(own)[0], np.flatnonzero(np.repeat(is_own, counts))))
        return [*searches, (PredictSearch(problem), np.arange(problem.n_requirements))]
