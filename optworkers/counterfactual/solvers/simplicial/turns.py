"""Gives one row to the local search and to the tree by turns."""

import time

import numpy as np

from optworkers.counterfactual.solvers.backend import pauses
from optworkers.counterfactual.solvers.ceilings import RisingCeilings
from optworkers.counterfactual.solvers.simplicial.catalogue import Catalogue
from optworkers.counterfactual.solvers.simplicial.incumbent import new_incumbent
from optworkers.counterfactual.solvers.simplicial.local_search import new_climber, search_locally
from optworkers.counterfactual.solvers.simplicial.moves import RowMoves
from optworkers.counterfactual.solvers.simplicial.tree import (
    SearchTree,
    lower_bound,
    new_tree,
    search_tree,
    start_tree,
)

# Work is counted in evaluations of a network, and the figures below in those times the number of
# moves. A good answer makes the tree smaller, and is all that a row has if time runs out, but an
# easy row should not wait for one. So the local search has a head start, then matches the tree for
# a while, and from there on gets a small share (benchmarks/counterfactual_networks.py).
HEAD_START, EVEN_UNTIL, LATE_SHARE = 3, 100, 0.05
FIRST_TURN, GROWTH = 30, 1.3  # of the tree's work
FIRST_SHARE = 0.2  # of a row's time goes to the proof, before anything is spent on a mere bound


class Turns:
    """Work decides whose turn it is, and time only when a proof is given up."""

    def __init__(self, catalogue: Catalogue, gap: float) -> None:
        networks, sizes = catalogue.networks, (catalogue.n_moves, catalogue.n_requirements)
        self.catalogue, self._gap = catalogue, gap
        self.incumbent, self._climber = new_incumbent(networks, *sizes), new_climber(sizes[0])
        self.tree, self._lower_tree = new_tree(networks, *sizes), new_tree(networks, *sizes)
        self._unit = (catalogue.n_moves + 10) * (len(networks.first_layers) - 1)
        self._work, self._to_climb, self._to_bound = 0, 0.0, 0.0

    @property
    def budget(self) -> float:
        """An answer that costs this much or more would be within the gap of the best one."""
        return (1 - self._gap) * float(self.incumbent.state["cost"])

    @property
    def has_open_nodes(self) -> bool:
        return bool(self.tree.frontier.state["size"] > 0)

    def warm_up(self, moves: RowMoves) -> None:
        networks = self.catalogue.networks
        search_locally(networks, moves, self._climber, self.incumbent, 0.0, 0.0)
        search_tree(networks, moves, self.tree, self.incumbent.point, 0.0, 0.0, 0.0)

    def run(
        self, moves: RowMoves, known_bound: float, ceiling: float, deadline: float, most_work: float
    ) -> float:
        """Seek answers that cost less than the ceiling. Returns a lower bound on all."""
        best, climbed, started = self.incumbent.state, self._climber.state, time.monotonic()
        best["cost"], best["n_found"], best["has_candidate"] = ceiling, 0, False
        climbed["share"] = climbed["n_starts"] = climbed["random"] = climbed["work"] = 0
        self._work, self._to_climb = 0, HEAD_START * self._unit
        self._to_bound = FIRST_TURN * self._unit
        start_tree(self.tree, moves, known_bound, deadline)
        first_stop = started + FIRST_SHARE * (deadline - started)
        bound = self._search(moves, self.tree, np.inf, first_stop, most_work)
        if self.has_open_nodes and self._work < most_work:
            if bound < self.budget < np.inf and self._work:
                bound = self._search_under_ceilings(moves, bound, started, deadline)
            bound = max(bound, self._search(moves, self.tree, np.inf, deadline, most_work))
        return min(bound, self.budget)

    def _search_under_ceilings(
        self, moves: RowMoves, bound: float, started: float, deadline: float
    ) -> float:
        """Raise the bound for as long as a whole proof looks out of reach in the time left."""
        tree, ceilings = self._lower_tree, RisingCeilings(self.budget)
        while (now := time.monotonic()) < deadline and bound < self.budget:
            work_left = self._work * (deadline - now) / (now - started)
            budget, most_work = ceilings.next(self.budget, work_left)
            if budget >= self.budget:
                break
            before = self._work
            start_tree(tree, moves, 0.0, deadline)
            bound = max(bound, self._search(moves, tree, budget, deadline, before + most_work))
            ceilings.note(budget, self._work - before, tree.frontier.state["size"] == 0)
        return bound

    def _search(
        self, moves: RowMoves, tree: SearchTree, most_cost: float, stop: float, most_work: float
    ) -> float:
        networks, incumbent = self.catalogue.networks, self.incumbent
        best, climbed, bounded = incumbent.state, self._climber.state, tree.simplex.state
        for pause in pauses(stop):
            if tree.frontier.state["size"] == 0 or self._work >= most_work:
                break
            budget, to_climb = min(self.budget, most_cost), float(self._to_climb)
            if climbed["work"] >= to_climb:
                bounded["evaluations"], until = self._work, float(min(self._to_bound, most_work))
                best["has_candidate"] = search_tree(
                    networks, moves, tree, incumbent.point, budget, until, pause
                )
                self._work = int(bounded["evaluations"])
            if best["has_candidate"] or climbed["work"] < to_climb:
                search_locally(networks, moves, self._climber, incumbent, to_climb, pause)
            if self._work >= self._to_bound:
                self._to_climb = min(self._work, EVEN_UNTIL * self._unit) + LATE_SHARE * self._work
                self._to_bound = GROWTH * self._work
        return lower_bound(tree, min(self.budget, most_cost))
