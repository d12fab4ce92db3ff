"""Hands a scorecard to branch and cut, in a linear form that takes any raw number."""

from functools import cached_property

import numpy as np

from optworkers._util.arrays import Ints
from optworkers.counterfactual.models.sloped import SlopedEnsemble
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.acceptance import obeys_rules, solves
from optworkers.counterfactual.solvers.backend import Attempts, Backend, Reach
from optworkers.counterfactual.solvers.black_box.backend import PredictSearch
from optworkers.counterfactual.solvers.branch_cut.backend import BranchAndCut
from optworkers.counterfactual.solvers.nearest import PRECISION
from optworkers.counterfactual.solvers.networks import REACH_SHARE
from optworkers.counterfactual.solvers.scorecards.linear_form import LinearForm, Variant

USUAL_SECONDS = 1e-4
# Couplings relax badly. A row that needs more rounds with them is proved sooner by HiGHS.
COUPLED_ROUNDS = 5_000


class ScorecardSearch(Backend):
    time_share, chunk_seconds = 0.5, 0.3  # a pipeline takes milliseconds to judge each chunk

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._searches: dict[Variant, tuple[LinearForm, BranchAndCut]] = {}

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return all(type(each) is SlopedEnsemble and each.is_additive for each in problem.predictors)

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        return "branch and cut, with the scorecard's bins as levels"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        return USUAL_SECONDS

    def warm_up(self) -> None:
        self._search(Variant.RELAXED)[1].warm_up()

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        """Each variant takes the rows at which the one before gave up without a valid answer."""
        attempts = self._attempt(Variant.RELAXED, instances, deadline)
        for variant in (Variant.EXACT, Variant.CLEAR) if self.problem.space.constraints else ():
            rows = np.flatnonzero(~attempts.found & (attempts.stop == Stop.WORK_LIMIT))
            if len(rows) == 0:
                break
            left = (instances.seconds[rows] - attempts.seconds[rows]).clip(min=0)
            own = instances.take(rows)._replace(
                seconds=left, known_bound=attempts.lower_bound[rows]
            )
            again = self._attempt(variant, own, np.inf)
            attempts.found[rows], attempts.answers[rows] = again.found, again.answers
            attempts.lower_bound[rows], attempts.stop[rows] = again.lower_bound, again.stop
            attempts.seconds[rows] += again.seconds
        if len(rows := np.flatnonzero(attempts.stop == Stop.WORK_LIMIT)):
            self._guess(instances, attempts, rows)
        return attempts

    def reach(self, instances: Instances) -> Reach:
        form, search = self._search(Variant.EXACT)
        restated, constants = form.instances(instances)
        reach = search.reach(restated)
        assert reach.answers is not None
        answers = form.answers(instances.limits.rows, reach.answers)
        is_attained = ~np.isnan(reach.attained) & obeys_rules(
            self.problem.space, instances, answers
        )
        attained = np.where(is_attained, self.problem.score(answers)[:, 0], np.nan)
        bound, seconds = reach.bound + constants[:, 0], reach.seconds
        sense = np.where(instances.lower[:, 0] > -np.inf, 1, -1)
        is_settled = abs(bound - attained) <= PRECISION * abs(attained - instances.scores[:, 0])
        is_settled |= sense * bound == -np.inf
        if len(rows := np.flatnonzero(~is_settled)):  # as where a coupling had to be loosened
            own = instances.take(rows)
            guess = self._guesser.reach(own._replace(seconds=REACH_SHARE * own.seconds))
            assert guess.answers is not None
            gain = sense[rows] * (guess.attained - attained[rows])
            is_better = np.isnan(attained[rows]) | (gain > 0)
            attained[rows[is_better]] = guess.attained[is_better]
            answers[rows[is_better]] = guess.answers[is_better]
            seconds[rows] += guess.seconds
        return Reach(attained, bound, seconds, answers)

    def _attempt(self, variant: Variant, instances: Instances, deadline: float) -> Attempts:
        """It gives up, with `WORK_LIMIT`, where an answer is invalid or dearer as real numbers."""
        problem, (form, search) = self.problem, self._search(variant)
        tried = search.solve(form.instances(instances)[0], deadline)
        instances = instances.take(slice(len(tried.found)))
        answers = form.answers(instances.limits.rows, tried.answers)
        found = tried.found & solves(problem, instances, answers)
        bound = instances.known_bound
        if variant is not Variant.CLEAR:
            bound = np.fmax(bound, tried.lower_bound)
        costs = np.where(found, problem.space.cost(instances.limits, answers), np.inf)
        is_open = bound < (1 - problem.proof_gap) * np.minimum(costs, instances.ceiling)
        tried.stop[is_open & (tried.stop == Stop.FINISHED)] = Stop.WORK_LIMIT
        return Attempts(found, answers, bound, tried.stop, tried.seconds)

    def _guess(self, instances: Instances, attempts: Attempts, rows: Ints) -> None:
        """Improve the answers of rows that go on to the MILP, which a low ceiling makes small."""
        own = instances.take(rows)
        costs = self.problem.space.cost(own.limits, attempts.answers[rows])
        ceiling = np.where(attempts.found[rows], np.minimum(costs, own.ceiling), own.ceiling)
        left = (own.seconds - attempts.seconds[rows]).clip(min=0)
        guess = self._guesser.solve(own._replace(ceiling=ceiling, seconds=left), np.inf)
        attempts.seconds[rows] += guess.seconds
        answers = self._search(Variant.RELAXED)[0].clear_of_cuts(own.limits.rows, guess.answers)
        is_better = guess.found & solves(self.problem, own, answers)
        is_better &= self.problem.space.cost(own.limits, answers) < ceiling
        attempts.found[rows[is_better]], attempts.answers[rows[is_better]] = (
            True,
            answers[is_better],
        )

    @cached_property
    def _guesser(self) -> PredictSearch:
        """Few jobs need it, so it is compiled only then."""
        search = PredictSearch(self.problem)
        search.warm_up()
        return search

    def _search(self, variant: Variant) -> tuple[LinearForm, BranchAndCut]:
        if variant not in self._searches:
            form = LinearForm(self.problem, variant)
            limit = {"most_rounds": COUPLED_ROUNDS} if form.is_coupled.any() else {}
            self._searches[variant] = form, BranchAndCut(form.problem, **limit)
        return self._searches[variant]
