"""Solves rows one by one, each as a program of its own."""

from types import ModuleType

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.models.network_model import NetworkPredictor
from optworkers.counterfactual.models.sloped import SlopedEnsemble
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.action_space import changed
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.acceptance import depth_in, solves
from optworkers.counterfactual.solvers.backend import RowByRow
from optworkers.counterfactual.solvers.milp import ensembles, networks, process, sloped
from optworkers.counterfactual.solvers.milp.actions import Actions
from optworkers.counterfactual.solvers.milp.program import Program

# For each kind of predictor, a module with `supports` and `encode`.
ENCODERS: dict[type, ModuleType] = {
    NetworkPredictor: networks,
    Ensemble: ensembles,
    SlopedEnsemble: sloped,
}

# Past this `Program.conditioning`, HiGHS's tolerance of 1e-7 is over 1% of what matters.
WORST_TRUSTED_CONDITIONING = 1e5
# The budget for bounds, over the known answer's cost. On their very edge, HiGHS's tolerances clash.
BUDGET_HEADROOM = 1.001


def holds_both_ways(problem: Problem, instance: Instances, answer: Floats) -> bool:
    """Whether it solves the one instance, and the trees accept it as a float32 too."""
    single = np.where(changed(instance.limits.rows, answer), answer.astype(np.float32), answer)
    is_met = (depth_in(instance, problem.score(single)) >= -2 * instance.tolerance)[0]
    pairs = zip(problem.predictors, problem.requirements, strict=True)
    by_trees = (is_met[own].all() for each, own in pairs if not isinstance(each, NetworkPredictor))
    return all(by_trees) and solves(problem, instance, answer)[0]


class Milp(RowByRow):
    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return all(
            type(each) in ENCODERS and ENCODERS[type(each)].supports(each)
            for each in problem.predictors
        )

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        return "the exact MILP on HiGHS"

    def solve_row(self, instance: Instances, deadline: float) -> tuple[Floats | None, float, Stop]:
        """An answer is sought clear of the trees' thresholds, but a bound must cover them too."""
        self._has_passed_over = False
        best, bound, stop = self._solve(instance, deadline, keeps_clear=True)
        if not self._has_passed_over:
            return best, bound, stop
        if best is not None:
            instance = instance._replace(
                ceiling=self.problem.space.cost(instance.limits, best[None])
            )
        cheaper, bound, stop = self._solve(instance, deadline, keeps_clear=False)
        if cheaper is None:
            return best, bound, stop
        if holds_both_ways(self.problem, instance, cheaper[None]):
            return cheaper, bound, stop
        return best, bound, stop or Stop.ON_THRESHOLD

    def _solve(
        self, instance: Instances, deadline: float, keeps_clear: bool
    ) -> tuple[Floats | None, float, Stop]:
        """Each answer's cost tightens the program. What HiGHS cannot settle is solved exactly."""
        space, gap = self.problem.space, self.problem.search_gap
        best, ceiling, bound = None, float(instance.ceiling[0]), float(instance.known_bound[0])
        distrusts_highs = False
        while bound < (1 - gap) * ceiling:
            try:
                program, actions = self._formulate(
                    instance, BUDGET_HEADROOM * ceiling, deadline, keeps_clear
                )
            except TimeoutError:
                return best, bound, Stop.TIME_LIMIT
            is_exact = distrusts_highs or program.conditioning > WORST_TRUSTED_CONDITIONING
            cutoff = (1 - 0.9 * gap) * ceiling
            outcome = process.solve(program, is_exact, cutoff, gap / 2, deadline)
            bound, has_improved = max(bound, min(outcome.lower_bound, cutoff)), False
            if outcome.values is not None:
                answer = actions.answer(outcome.values)[None]
                cost = space.cost(instance.limits, answer)[0]
                if cost < ceiling and (is_exact or solves(self.problem, instance, answer)[0]):
                    best, ceiling, has_improved = answer[0], cost, True
            is_last = outcome.stop in (Stop.TIME_LIMIT, Stop.CRASHED) or (
                is_exact and not has_improved
            )
            if is_last and bound < (1 - gap) * ceiling:
                return best, bound, outcome.stop or Stop.NUMERICAL
            distrusts_highs |= not has_improved
        return best, min(bound, ceiling), Stop.FINISHED

    def _formulate(
        self, instance: Instances, budget: float, deadline: float, keeps_clear: bool
    ) -> tuple[Program, Actions]:
        problem, program = self.problem, Program()
        actions = Actions(program, problem.space, instance.limits, instance.excluded[0], budget)
        actions.keeps_clear = keeps_clear
        if sum(not isinstance(each, NetworkPredictor) for each in problem.predictors) > 1:
            # Two models may leave only the value on a threshold that they share.
            actions.can_be_pinned = np.ones_like(actions.can_be_pinned)
        for predictor, own in zip(problem.predictors, problem.requirements, strict=True):
            lower, upper = instance.lower[0, own], instance.upper[0, own]
            has_ends = np.isfinite(lower), np.isfinite(upper)
            encode = ENCODERS[type(predictor)].encode
            program.require(encode(program, actions, predictor, has_ends, deadline), lower, upper)
        program.add_columns(np.ones(1), 0, True)  # so that HiGHS treats even an LP as a MIP
        program.is_for_proof = not (keeps_clear and actions.has_passed_over)
        self._has_passed_over |= actions.has_passed_over
        return program, actions
