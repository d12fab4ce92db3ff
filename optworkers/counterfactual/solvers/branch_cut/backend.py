"""The search, as the portfolio calls it."""

import time
from functools import cached_property

import numpy as np

from optworkers._util.arrays import Floats, new_record
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.backend import Attempts, Backend, Reach, no_instances, pauses
from optworkers.counterfactual.solvers.branch_cut.presolve import new_search
from optworkers.counterfactual.solvers.branch_cut.root import RowBatch
from optworkers.counterfactual.solvers.branch_cut.secants import Raising, new_raising
from optworkers.counterfactual.solvers.branch_cut.tree import SearchState, search_rows
from optworkers.counterfactual.solvers.ceilings import RisingCeilings
from optworkers.counterfactual.solvers.networks import (
    REACH_GAP,
    REACH_SHARE,
    are_convex_or_concave,
    has_only_networks,
    score_networks,
)

# A reach only words a message, so it gets little work: rounds, times moves, times neurons.
REACH_WORK = 2_000_000
FEWEST_ROUNDS = 12
FIRST_SHARE = 0.85  # of a row's time goes to the proof, and the rest to a mere bound
# Rough times of a row. Downhill is to lower a convex network, or to raise a concave one.
DOWNHILL_SECONDS, UPHILL_SECONDS = 1e-4, 2e-3


class BranchAndCut(Backend):
    def __init__(self, problem: Problem, most_rounds: int = 2**62) -> None:
        super().__init__(problem)
        self._most_rounds = most_rounds  # in one search of a row
        self._networks = score_networks(problem)
        self._signs = np.array([1.0 if each.is_convex else -1.0 for each in self._networks])

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return has_only_networks(problem) and are_convex_or_concave(problem)

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        subject = "the network" if len(self._signs) == 1 else "each score"
        lowers, raises = self._goes(has_upper, has_lower), self._goes(has_lower, has_upper)
        needed = {"lowering search (tangent cuts)": lowers, "raising search (secant cuts)": raises}
        searches = [search for search, is_needed in needed.items() if is_needed]
        shapes = {1: "convex", -1: "concave, so the target is mirrored"}
        shape = " or ".join(shapes[s] for s in shapes if s in self._signs)
        if not any(network.hidden for network in self._networks):
            subject, shape = "the model", "linear"
        return f"{' and '.join(searches)}: {subject} is {shape}"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        raises = self._goes(has_lower, has_upper)
        return len(self._signs) * (UPHILL_SECONDS if raises else DOWNHILL_SECONDS)

    def warm_up(self) -> None:
        self._run(no_instances(self.problem), np.inf)

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        hurried = instances._replace(seconds=FIRST_SHARE * instances.seconds)
        attempts, costs = self._run(hurried, deadline)
        for at in np.flatnonzero(attempts.stop != Stop.FINISHED).tolist():
            if at and time.monotonic() > deadline:
                return attempts.take(slice(at))
            own, cost = slice(at, at + 1), min(instances.ceiling[at], costs[at])
            # Numerical trouble may go away in the smaller box that an answer's cost leaves.
            if attempts.stop[at] != Stop.NUMERICAL or attempts.found[at]:
                self._search_again(instances.take(own), attempts.take(own), cost)
        return attempts

    def reach(self, instances: Instances) -> Reach:
        rises = instances.lower[:, 0] > -np.inf
        edge = np.where(rises, instances.lower[:, 0], instances.upper[:, 0])
        sense = np.where(rises, 1, -1)
        unpriced = instances._replace(
            limits=instances.limits.free(),
            ceiling=np.full(len(edge), np.inf),
            known_bound=np.zeros(len(edge)),
            seconds=REACH_SHARE * instances.seconds,
        )
        (found, answers, shortfall, _, seconds), _ = self._run(unpriced, np.inf, seeks_reach=True)
        with np.errstate(invalid="ignore"):
            is_short = shortfall > instances.tolerance[:, 0]
            bound = np.where(is_short, edge - sense * shortfall, sense * np.inf)
        bound = np.where(np.isinf(shortfall), -sense * np.inf, bound)
        attained = np.where(found, self.problem.score(answers)[:, 0], np.nan)
        return Reach(attained, bound, seconds, answers)

    def _goes(self, if_convex: bool, if_concave: bool) -> bool:
        """Given which ends the target has, whether any mirrored score has the first of them."""
        return any(if_convex if sign > 0 else if_concave for sign in self._signs)

    @cached_property
    def _search(self) -> SearchState:
        convex = [each if each.is_convex else each.negated() for each in self._networks]
        return new_search(self.problem.space, convex, self._signs)

    @cached_property
    def _raising(self) -> Raising | None:
        if not self._goes(*self.problem.ends):
            return None
        return new_raising(self._search.scores, len(self._search.template.moves))

    def _search_again(self, instance: Instances, attempt: Attempts, cost: float) -> None:
        """Go on with one open row, under rising ceilings if it ran out of time."""
        ceilings, rises = RisingCeilings(cost), attempt.stop[0] != Stop.NUMERICAL and cost < np.inf
        while (left := instance.seconds[0] - attempt.seconds[0]) > 0:
            # The work is counted in microseconds.
            ceiling, work = ceilings.next(cost, 1e6 * left) if rises else (cost, 1e6 * left)
            ceiling, seconds = min(ceiling, cost), np.array([work / 1e6])
            asked = instance._replace(ceiling=np.array([ceiling]), seconds=seconds)
            again, (own_cost,) = self._run(asked, np.inf)
            if own_cost < cost:
                cost, attempt.found[0], attempt.answers[0] = own_cost, True, again.answers[0]
            attempt.seconds[0] += again.seconds[0]
            attempt.lower_bound[0] = max(attempt.lower_bound[0], again.lower_bound[0])
            attempt.stop[0] = stop = again.stop[0]
            if stop != Stop.TIME_LIMIT and (stop != Stop.FINISHED or ceiling >= cost):
                return
            ceilings.note(ceiling, 1e6 * again.seconds[0], stop == Stop.FINISHED)
        attempt.stop[0] = Stop.TIME_LIMIT

    def _run(
        self, instances: Instances, deadline: float, seeks_reach: bool = False
    ) -> tuple[Attempts, Floats]:
        """The attempts of the rows that were searched, and their costs."""
        space, search = self.problem.space, self._search
        goal, row = search.row.goal, search.row._replace(excluded=instances.excluded)
        goal["row"], goal["gap"] = 0, REACH_GAP if seeks_reach else self.problem.search_gap
        orders = new_record(
            seeks_reach=bool, most_rounds=int, deadline=float, partials=int, began=float, stop=int
        )
        work = len(search.template.moves) * len(search.scores.networks.to_output)  # of a round
        brief = max(REACH_WORK // work, FEWEST_ROUNDS)
        orders["most_rounds"] = brief if seeks_reach else self._most_rounds
        orders["seeks_reach"], orders["deadline"] = seeks_reach, deadline
        # A vertex has an interior coordinate for each score, and for each constraint that it meets.
        orders["partials"] = len(self._signs) - seeks_reach + self._n_continuous_constraints
        attempts, costs = Attempts.blank(instances), np.empty(len(instances.scores))
        batch = RowBatch(instances, space.encode(instances.limits.rows), attempts, costs, orders)
        for pause in pauses():
            if search_rows(*search._replace(row=row), self._raising, batch, pause):
                break
        return attempts.take(slice(goal["row"])), costs

    @cached_property
    def _n_continuous_constraints(self) -> int:
        space = self.problem.space
        varying = {constraint for constraint, _ in space.varying}
        return len(varying.union(np.flatnonzero(space.terms[:, space.steps == 0].any(axis=1))))
