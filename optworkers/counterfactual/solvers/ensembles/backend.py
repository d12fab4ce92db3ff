"""The search over tree ensembles, as the portfolio calls it."""

import time
from functools import cached_property

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.solvers.backend import Attempts, Backend, Reach, no_instances, pauses
from optworkers.counterfactual.solvers.ensembles.state import (
    LEAST_IMPROVEMENT,
    BinBox,
    BinSearch,
    Factual,
)

# A reach only words a message, so it gets little work: about a third of a millisecond.
REACH_WORK = 150_000
ANY_SCORE = -1e300  # as the lower end of a target


class EnsembleSearch(Backend):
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
        """Seeks the extreme score. Where that is cut short, tries to rule out half of the rest."""
        sense = np.where(instances.lower[:, 0] > -np.inf, 1.0, -1.0)
        # These are scores times the sense.
        wanted = np.where(sense > 0, instances.lower[:, 0], -instances.upper[:, 0])
        first = self._climb(instances, sense, np.full(len(sense), ANY_SCORE))
        attained = np.where(first.found, sense * self.problem.score(first.answers)[:, 0], -np.inf)
        bound = np.where(first.lower_bound == np.inf, attained, np.inf)
        bound[first.found] += 2 * LEAST_IMPROVEMENT * (1 + np.abs(attained[first.found]))
        at = np.flatnonzero(first.found & (bound == np.inf) & (attained < wanted))
        halfway = (attained[at] + wanted[at]) / 2
        second = self._climb(instances.take(at), sense[at], halfway)
        bound[at] = np.where(~second.found & (second.lower_bound == np.inf), halfway, np.inf)
        first.seconds[at] += second.seconds
        attained = sense * np.where(first.found, attained, np.nan)
        return Reach(attained, sense * bound, first.seconds, first.answers)

    def _climb(self, instances: Instances, sense: Floats, start: Floats) -> Attempts:
        """With every move free, take each score times its sense as far past `start` as it goes."""
        ends = np.column_stack([start, np.full(len(start), np.inf)]) * sense[:, None]
        free = instances._replace(
            limits=instances.limits.free(),
            lower=ends.min(axis=1, keepdims=True),
            upper=ends.max(axis=1, keepdims=True),
            tolerance=np.zeros_like(instances.tolerance),
            ceiling=np.full(len(start), np.inf),
            known_bound=np.zeros(len(start)),
            seconds=np.full(len(start), np.inf),
        )
        return self._run(free, np.inf, REACH_WORK, seeks_extreme=True)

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
