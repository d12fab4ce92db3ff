"""The search, as the portfolio calls it."""

import time
from collections import defaultdict
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.network import Network
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.backend import Attempts, Reach, RowByRow
from optworkers.counterfactual.solvers.networks import (
    REACH_SHARE,
    are_convex_or_concave,
    has_only_networks,
    score_networks,
)

if TYPE_CHECKING:
    from optworkers.counterfactual.solvers.simplicial.turns import Turns

# A reach only words a message, so it gets few evaluations of a network.
REACH_WORK = 30_000
# Rows differ in which ends of their targets are finite, and each pattern has its own arrays.
MOST_PATTERNS = 4
SECONDS_PER_NEURON = 1e-4  # a rough time of a row

Ends = tuple[tuple[int, int], ...]


class SimplicialSearch(RowByRow):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._gap = problem.search_gap
        self._turns: dict[Ends, Turns] = {}
        self._is_warm = False

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        """It could take convex and concave scores too, but branch and cut is far faster there."""
        return has_only_networks(problem) and not are_convex_or_concave(problem)

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        subject = "the network" if self.problem.n_requirements == 1 else "a score"
        return f"simplicial search ({subject} is neither convex nor concave)"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        return SECONDS_PER_NEURON * sum(score.n_neurons for score in self._scores)

    def warm_up(self) -> None:
        """Also lays out the networks for each side of the target, on a blank row."""
        space, edges = self.problem.space, np.zeros((1, self.problem.n_requirements))
        limits = space.limits(np.zeros((1, len(space.features))), defaultdict(lambda: np.zeros(1)))
        excluded, zero = np.zeros((1, 0, len(space.features)), bool), np.zeros(1)
        sides = (edges, edges + np.inf), (edges - np.inf, edges)
        for lower, upper in compress(sides, self.problem.ends):
            instance = Instances(limits, edges, lower, upper, edges, excluded, zero, zero, zero)
            turns = self._turns_for(_finite_ends(instance))
            turns.warm_up(turns.catalogue.moves(instance))
        self._is_warm = True

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        if not self._is_warm:
            self.warm_up()
        return super().solve(instances, deadline)

    def solve_row(self, instance: Instances, deadline: float) -> tuple[Floats | None, float, Stop]:
        turns = self._turns_for(_finite_ends(instance))
        turns.incumbent.state["seeks_reach"] = False
        costs = instance.known_bound[0], instance.ceiling[0]
        bound = turns.run(turns.catalogue.moves(instance), *costs, deadline, np.inf)
        why_open = Stop.TIME_LIMIT if turns.has_open_nodes else Stop.NUMERICAL
        return _answer(turns, instance), bound, Stop.FINISHED if bound >= turns.budget else why_open

    def reach(self, instances: Instances) -> Reach:
        """Seek any answer at all, for free, and raise the goal past each one that is found."""
        senses = np.where(instances.lower[:, 0] > -np.inf, 1, -1)
        (bounds, seconds), answers = np.zeros((2, len(senses))), instances.limits.rows.copy()
        found = np.zeros(len(senses), bool)
        anywhere = np.full_like(instances.lower, np.inf)
        unbounded = instances._replace(
            limits=instances.limits.free(), lower=-anywhere, upper=anywhere
        )
        for row, sense in enumerate(senses.tolist()):
            turns, instance = self._turns_for(((0, sense),)), unbounded.take(slice(row, row + 1))
            started, best = time.monotonic(), turns.incumbent.state
            moves = turns.catalogue.moves(instance)
            best["seeks_reach"] = True
            stop = started + REACH_SHARE * instances.seconds[row]
            is_settled = turns.run(moves, 0.0, np.inf, stop, REACH_WORK) == np.inf
            highest = moves.requirements[0]["goal"] if best["n_found"] else -np.inf
            bounds[row] = sense * (highest if is_settled else np.inf)
            if (answer := _answer(turns, instance)) is not None:
                found[row], answers[row] = True, answer
            seconds[row] = time.monotonic() - started
        attained = np.where(found, self.problem.score(answers)[:, 0], np.nan)
        return Reach(attained, bounds, seconds, answers, is_thorough=True)

    @cached_property
    def _scores(self) -> list[Network]:
        return score_networks(self.problem)

    def _turns_for(self, ends: Ends) -> "Turns":
        # Every job asks what this backend supports, so only those that use it load its kernels.
        from optworkers.counterfactual.solvers.simplicial.catalogue import Catalogue
        from optworkers.counterfactual.solvers.simplicial.turns import Turns

        if ends not in self._turns:
            if len(self._turns) == MOST_PATTERNS:
                del self._turns[next(iter(self._turns))]
            self._turns[ends] = Turns(Catalogue(self.problem.space, self._scores, ends), self._gap)
        return self._turns[ends]


def _answer(turns: "Turns", instance: Instances) -> Floats | None:
    if not turns.incumbent.state["n_found"]:
        return None
    return turns.catalogue.changed_row(instance.limits, turns.incumbent.best)


def _finite_ends(instance: Instances) -> Ends:
    """A row with none gets one all the same, since the search needs a network."""
    sides = (1, instance.lower[0].tolist()), (-1, instance.upper[0].tolist())
    ends = [(at, sign) for sign, side in sides for at, end in enumerate(side) if abs(end) < np.inf]
    return tuple(ends) or ((0, 1),)
