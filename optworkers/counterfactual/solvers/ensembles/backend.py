"""The search over tree ensembles, as the portfolio calls it."""

import time
from functools import cached_property

import numpy as np

from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.acceptance import budgets
from optworkers.counterfactual.solvers.backend import Attempts, Backend, Reach, no_instances, pauses
from optworkers.counterfactual.solvers.ensembles.state import (
    LEAST_IMPROVEMENT,
    BinBox,
    BinSearch,
    Factual,
)

# A reach is no answer, so it gets little work: about a millisecond.
REACH_WORK = 500_000
ANY_SCORE = 1e300
ABOVE_ZERO = 1e-200  # so that a `max_cost` of 0 still buys what is free
ALMOST_ALL = 0.9  # of a budget; as the known bound, it makes the first pass the only one


class EnsembleSearch(Backend):
    chunk_seconds = 0.3  # a pipeline takes milliseconds to judge each chunk

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return all(isinstance(predictor, Ensemble) for predictor in problem.predictors)

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        return "branch and bound over the trees' bins"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        n_nodes = sum(len(ensemble.forest.child) for ensemble in self._ensembles)
        return min(2e-9 * n_nodes * len(self.problem.space.features), self.problem.time_limit)

    def warm_up(self) -> None:
        self.solve(no_instances(self.problem), 0.0)

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        return self._run(instances, deadline, most_work=np.inf)

    def reach(self, instances: Instances) -> Reach:
        """One pass under a fixed ceiling, in which each answer moves the target past itself."""
        limits, rises = instances.limits, instances.lower > -np.inf
        budget, sense = budgets(limits), np.where(rises[:, 0], 1, -1)
        has_budget = bool((budget < np.inf).all())
        climb = instances._replace(
            limits=limits if has_budget else limits.free(),
            lower=np.where(rises, -ANY_SCORE, -np.inf),
            upper=np.where(rises, np.inf, ANY_SCORE),
            tolerance=np.zeros_like(instances.tolerance),
            ceiling=budget / (1 - self.problem.search_gap) + ABOVE_ZERO,
            known_bound=np.where(has_budget, ALMOST_ALL * budget, 0),
            seconds=np.full(len(sense), np.inf),
        )
        found, answers, _, stop, seconds = self._run(climb, np.inf, REACH_WORK, seeks_extreme=True)
        scores = self.problem.score(answers)[:, 0]
        furthest = sense * scores + 2 * LEAST_IMPROVEMENT * (1 + abs(scores))
        # Under a budget, the only answer may have been lost as it moved clear of a threshold.
        furthest[~found] = np.inf if has_budget else -np.inf
        furthest[stop != Stop.FINISHED] = np.inf
        return Reach(np.where(found, scores, np.nan), sense * furthest, seconds, answers)

    @property
    def _ensembles(self) -> list[Ensemble]:
        return [each for each in self.problem.predictors if isinstance(each, Ensemble)]

    @cached_property
    def _search(self) -> BinSearch:
        # Every job asks what this backend supports, so only those that use it load its kernels.
        from optworkers.counterfactual.solvers.ensembles.workspace import new_search

        return new_search(self.problem.space, self._ensembles, self.problem.search_gap)

    def _run(
        self, instances: Instances, deadline: float, most_work: float, seeks_extreme: bool = False
    ) -> Attempts:
        from optworkers.counterfactual.solvers.ensembles.passes import RowQueue, search_rows

        count, n_sets, n_features = instances.excluded.shape
        n_sides, n_scores = 2 * n_features, self.problem.n_requirements
        row = Factual(
            own=np.zeros(n_sides),
            own_literal=np.zeros(n_sides, np.int64),
            is_empty=np.zeros(n_features, bool),
            rates=np.zeros(n_sides),
            fees=np.zeros(n_features),
            switch_costs=np.zeros(len(self._search.grid.start)),
            lower=np.zeros(n_scores),
            upper=np.zeros(n_scores),
            excluded=np.zeros((n_sets, n_features), bool),
        )
        root = BinBox(np.zeros(n_sides), np.zeros(n_sides, np.int64))
        batch = RowQueue(instances, Attempts.blank(instances), row, root, np.zeros(2, np.int64))
        status = self._search.status
        status["position"], status["is_within_row"], status["most_work"] = 0, False, most_work
        status["seeks_extreme"] = seeks_extreme
        for pause in pauses():
            search_rows(self._search, batch, pause, deadline)
            is_late = time.monotonic() >= deadline and not status["is_within_row"]
            if status["position"] == count or is_late:
                break
        return Attempts._make(values[: status["position"]] for values in batch.attempts)
