"""Hands a scorecard to the search over trees, which is the quickest where bins meet constraints.

That takes each raw number to have few whole values, and so to be one more table, or to be fixed,
and so to add a constant. A row that is an exception gets a first answer here, but no proof.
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
from optworkers.counterfactual.solvers.backend import Attempts, Backend, Reach
from optworkers.counterfactual.solvers.ensembles.backend import EnsembleSearch
from optworkers.counterfactual.solvers.scorecards.scores import in_scores_of

MOST_VALUES = 1_000


class TabulatedSearch(Backend):
    time_share, chunk_seconds = 0.5, EnsembleSearch.chunk_seconds

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._raw = _raw_numbers(problem)

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        if set(map(type, problem.predictors)) - {Ensemble} != {SlopedEnsemble}:
            return False
        features = problem.space.features
        return all(len(own) or features[at].immutable for at, own in _raw_numbers(problem).items())

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        return "branch and bound over the scorecard's bins"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        return self._search.seconds_per_row(has_lower, has_upper)

    def warm_up(self) -> None:
        self._search.warm_up()

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        attempts = self._search.solve(in_scores_of(self._search.problem, instances)[0], deadline)
        instances = instances.take(slice(len(attempts.found)))
        if len(rest := np.flatnonzero(~self._covers(instances.limits))):
            attempts.lower_bound[rest], attempts.stop[rest] = 0, Stop.WORK_LIMIT
            rest = rest[attempts.found[rest]]
            attempts.found[rest] = solves(
                self.problem, instances.take(rest), attempts.answers[rest]
            )
        return attempts

    def reach(self, instances: Instances) -> Reach:
        restated, constants = in_scores_of(self._search.problem, instances)
        reach, covers = self._search.reach(restated), self._covers(instances.limits)
        unknown = np.where(instances.lower[:, 0] > -np.inf, np.inf, -np.inf)
        return reach._replace(
            attained=np.where(covers, reach.attained + constants[:, 0], np.nan),
            bound=np.where(covers, reach.bound + constants[:, 0], unknown),
        )

    @cached_property
    def _search(self) -> EnsembleSearch:
        values = {at: own for at, own in self._raw.items() if len(own)}
        predictors = tuple(
            each.tabulated(values) if isinstance(each, SlopedEnsemble) else each
            for each in self.problem.predictors
        )
        return EnsembleSearch(replace(self.problem, predictors=predictors))

    def _covers(self, limits: Limits) -> Flags:
        """For each row, whether the tables lack the same at every change that it may make."""
        covers = np.ones(len(limits.rows), bool)
        for at, values in self._raw.items():
            own, low, high = limits.rows[:, at], limits.low[:, at], limits.high[:, at]
            is_in_table = np.isin([own, low, high], values).all(axis=0)
            covers &= is_in_table | (low == high) | np.isnan(own)
        return covers


def _raw_numbers(problem: Problem) -> dict[int, Floats]:
    """The numbers that have a slope, each with its whole values, or with none if they are many."""
    space, sloped = problem.space, [x for x in problem.predictors if type(x) is SlopedEnsemble]
    values = {}
    for at in np.flatnonzero(np.any([each.is_raw for each in sloped], axis=0)).tolist():
        low, high, step = space.features[at].low, space.features[at].high, space.steps[at]
        values[at] = np.empty(0)
        if isinstance(low, str) or isinstance(high, str) or not step or step % 1:
            continue
        if 0 <= high - low <= MOST_VALUES:
            values[at] = np.arange(np.floor(low), np.ceil(high) + 1)
    return values
