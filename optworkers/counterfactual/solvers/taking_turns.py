"""Answers and bounds for a mixture of kinds of model, from each kind's own fast search.

The least cost for one kind alone bounds the cost for all. From that kind's answer, the kinds take
turns to move further, never undoing a move, until all agree. Where that proves nothing, its cost
still makes the MILP that follows much smaller.
"""

import time
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.black_box import BlackBox
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.action_space import changed
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.acceptance import solves
from optworkers.counterfactual.solvers.backend import Attempts, Backend, RowByRow
from optworkers.counterfactual.solvers.portfolio import backends_for

MOST_TURNS = 12
TURN_SHARE = 0.25  # of the time that is left, so that one hard turn leaves some for the others


class Family(NamedTuple):
    """The predictors of one kind."""

    search: Backend
    requirements: Ints


class TakingTurns(RowByRow):
    time_share = 0.5

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        kinds = set(map(type, problem.predictors))
        return len(kinds) > 1 and BlackBox not in kinds

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        return "the searches of the networks and of the trees in turn"

    def warm_up(self) -> None:
        for family in self._families:
            family.search.warm_up()

    def solve_row(self, instance: Instances, deadline: float) -> tuple[Floats | None, float, Stop]:
        best, ceiling, bound = None, float(instance.ceiling[0]), float(instance.known_bound[0])
        for first, family in enumerate(self._families):
            alone = self._turn(family, instance, deadline)
            bound = max(bound, alone.lower_bound[0])
            if (answer := self._agreed(instance, alone, first, deadline)) is not None:
                cost = self.problem.space.cost(instance.limits, answer)[0]
                best, ceiling = (answer[0], cost) if cost < ceiling else (best, ceiling)
            if bound >= (1 - self.problem.search_gap) * ceiling:
                return best, bound, Stop.FINISHED
        return best, bound, Stop.WORK_LIMIT

    @cached_property
    def _families(self) -> list[Family]:
        problem, families = self.problem, []
        kinds = [type(predictor) for predictor in problem.predictors]
        counts = [predictor.n_scores for predictor in problem.predictors]
        for kind in dict.fromkeys(kinds):
            own = tuple(each for each in problem.predictors if type(each) is kind)
            requirements = np.flatnonzero(np.repeat([each is kind for each in kinds], counts))
            families.append(Family(backends_for(replace(problem, predictors=own))[0], requirements))
        return families

    def _agreed(
        self, instance: Instances, attempt: Attempts, first: int, deadline: float
    ) -> Floats | None:
        """Where the turns lead from the attempt of the family at `first`."""
        for family in islice(cycle(self._families), first + 1, first + MOST_TURNS):
            if not attempt.found[0]:
                break
            if solves(self.problem, instance, attempt.answers)[0]:
                return attempt.answers
            attempt = self._turn(family, self._onward(instance, attempt.answers), deadline)
        return None

    def _turn(self, family: Family, instance: Instances, deadline: float) -> Attempts:
        fields = "scores", "lower", "upper", "tolerance"
        own = {name: getattr(instance, name).take(family.requirements, axis=1) for name in fields}
        seconds = np.array([TURN_SHARE * max(deadline - time.monotonic(), 0)])
        return family.search.solve(instance._replace(seconds=seconds, **own), np.inf)

    def _onward(self, instance: Instances, answer: Floats) -> Instances:
        """The instance that starts from an answer, and may only lengthen its moves."""
        space, limits = self.problem.space, instance.limits
        is_changed, totals = changed(limits.rows, answer), space.totals(limits, answer)
        is_settled = is_changed & space.is_nominal
        onward = limits._replace(
            rows=answer,
            low=np.where(is_settled | (answer > limits.rows), answer, limits.low),
            high=np.where(is_settled | (answer < limits.rows), answer, limits.high),
            least=limits.least - totals,
            most=limits.most - totals,
        )
        return instance._replace(
            limits=onward,
            scores=self.problem.score(answer),
            excluded=instance.excluded & ~is_changed[:, None],
            ceiling=np.full(1, np.inf),
            known_bound=np.zeros(1),
        )
