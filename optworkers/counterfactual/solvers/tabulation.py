"""Hands a scorecard with raw numbers to the search over trees, which is far quicker than HiGHS.

A raw number with few whole values is one more table. One that a row cannot change adds a constant.
Any other stays as it is, so the row gets a first answer here, and its proof from the MILP.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.models.sloped import SlopedEnsemble
from optworkers.counterfactual.problem import Instances, Limits, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.acceptance import solves
from optworkers.counterfactual.solvers.backend import SLOW_ROW_SECONDS, Attempts, Backend, Reach
from optworkers.counterfactual.solvers.black_box.backend import PredictSearch
from optworkers.counterfactual.solvers.ensembles.backend import EnsembleSearch

MOST_VALUES = 1_000


class TabulatedSearch(Backend):
    time_share, chunk_seconds = 0.5, EnsembleSearch.chunk_seconds

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        space, sloped = problem.space, [x for x in problem.predictors if type(x) is SlopedEnsemble]
        has_weight = np.count_nonzero(np.vstack([each.weights for each in sloped]), axis=0) > 0
        self._raw = np.flatnonzero(has_weight[space.first_inputs[:-1]] & ~space.is_category)
        self._values: dict[int, Floats] = {}
        for at in self._raw.tolist():
            low, high, step = space.features[at].low, space.features[at].high, space.steps[at]
            if isinstance(low, str) or isinstance(high, str) or not step or step % 1:
                continue
            if 0 <= high - low <= MOST_VALUES:
                self._values[at] = np.arange(np.floor(low), np.ceil(high) + 1)
        self._suffices = all(at in self._values or space.features[at].immutable for at in self._raw)

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return set(map(type, problem.predictors)) - {Ensemble} == {SlopedEnsemble}

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        return "branch and bound over the scorecard's bins"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        quick = self._search.seconds_per_row(has_lower, has_upper)
        return quick if self._suffices else SLOW_ROW_SECONDS

    def warm_up(self) -> None:
        self._search.warm_up()

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        attempts = self._search.solve(self._restated(instances)[0], deadline)
        instances = instances.take(slice(len(attempts.found)))
        if len(rest := np.flatnonzero(~self._covers(instances.limits))):
            attempts.lower_bound[rest], attempts.stop[rest] = 0, Stop.WORK_LIMIT
            rest = rest[attempts.found[rest]]
            attempts.found[rest] = solves(
                self.problem, instances.take(rest), attempts.answers[rest]
            )
        return attempts

    def reach(self, instances: Instances) -> Reach | None:
        if not self._suffices:
            return PredictSearch(self.problem).reach(instances)
        restated, constants = self._restated(instances)
        reach, covers = self._search.reach(restated), self._covers(instances.limits)
        unknown = np.where(instances.lower[:, 0] > -np.inf, np.inf, -np.inf)
        return reach._replace(
            attained=np.where(covers, reach.attained + constants[:, 0], np.nan),
            bound=np.where(covers, reach.bound + constants[:, 0], unknown),
        )

    @cached_property
    def _search(self) -> EnsembleSearch:
        predictors = tuple(
            each.tabulated(self._values) if isinstance(each, SlopedEnsemble) else each
            for each in self.problem.predictors
        )
        return EnsembleSearch(replace(self.problem, predictors=predictors))

    def _restated(self, instances: Instances) -> tuple[Instances, Floats]:
        """In the scores of the tables; and what those lack at each row."""
        scores = self._search.problem.score(instances.limits.rows)
        constants = instances.scores - scores
        lower, upper = instances.lower - constants, instances.upper - constants
        return instances._replace(scores=scores, lower=lower, upper=upper), constants

    def _covers(self, limits: Limits) -> Flags:
        """For each row, whether the tables lack the same at every change that it may make."""
        covers = np.ones(len(limits.rows), bool)
        for at in self._raw.tolist():
            own, low, high = limits.rows[:, at], limits.low[:, at], limits.high[:, at]
            is_in_table = np.isin([own, low, high], self._values.get(at, ())).all(axis=0)
            covers &= is_in_table | (low == high) | np.isnan(own)
        return covers
