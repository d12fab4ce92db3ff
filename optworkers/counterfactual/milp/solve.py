"""Solves a row: first by the search over intervals, and what that leaves open by HiGHS."""

import time
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from optworkers.arrays import Floats
from optworkers.counterfactual.milp.bounds import new_ranges
from optworkers.counterfactual.milp.dive import COST, CUTOFF, Incumbent
from optworkers.counterfactual.milp.region import Region, whole_region
from optworkers.counterfactual.milp.task import (
    Task,
    amounts_of,
    answer_of,
    make_task,
    with_shortfall,
)
from optworkers.counterfactual.milp.tree import MAX_DEPTH, bound_region, explore, new_tree, plant
from optworkers.counterfactual.network import Layer, Network
from optworkers.counterfactual.problem import Numeric, Problem
from optworkers.counterfactual.wiring import OUTPUT

# The search's turn is counted in work, not time, so that proved answers are the same everywhere.
WORK_PER_SECOND = 2e9
SEARCH_SHARE = 0.5  # of the time limit
WORK_BETWEEN_CLOCKS = 10_000_000
SMALLEST_GAP = 1e-6
REACH_GAP = 1e-6
# Costs below these shares of the first answer's are ruled out first. Small budgets give tight
# bounds, so these rounds are short, and each leaves a lower bound or a better answer.
ROUNDS = (0.5, 0.7, 0.85, 1.0)


class RowOutcome(NamedTuple):
    """Proved with no answer means infeasible."""

    answer: Floats | None
    lower_bound: float
    proved: bool


def solve_row(
    problem: Problem,
    row: Floats,
    floor: float,
    top: float,
    *,
    seconds: float,
    excluded: Sequence[Collection[int]] = (),
    start: Floats | None = None,
) -> RowOutcome:
    """The cheapest answer with a score in [floor, top] that changes no `excluded` set in full.

    `start` is an answer known to be valid.
    """
    task = make_task(problem, row, floor, top, excluded)
    if task is None or floor > top or floor == np.inf or top == -np.inf:
        return RowOutcome(None, np.inf, True)
    solver = _RowSolver(task, max(problem.gap, SMALLEST_GAP), 0.0, seconds)
    if start is not None:
        solver.best.amounts[:] = amounts_of(problem, task, start)
        solver.best.figures[COST] = problem.cost(row[None], start[None])[0]
    known_cost = solver.cost
    solver.solve(_search_allowance(problem, floor > -np.inf, top < np.inf))
    answer = start
    if solver.cost < known_cost:
        answer = answer_of(problem, task, row, solver.best.amounts)
    return RowOutcome(answer, float(min(solver.lower_bound, solver.cost)), solver.is_proved)


def reach(problem: Problem, row: Floats, *, highest: bool, seconds: float) -> float:
    """A score that no allowed answer passes: the best one, to a millionth, if time allows."""
    sign = 1.0 if highest else -1.0
    task = make_task(problem, row, -np.inf, np.inf, ())
    if task is None:
        return -sign * np.inf
    least, most = _score_interval(task)
    span, goal = most - least, most if highest else least
    score = problem.score(task.base[None])[0]
    gap = REACH_GAP * (abs(score) + min(span, 1e9 * task.tolerance)) + task.tolerance
    task = with_shortfall(task, sign, goal, 2 * span + gap)
    solver = _RowSolver(task._replace(tolerance=task.tolerance + 1e-14 * span), 0.0, gap, seconds)
    solver.solve(_search_allowance(problem, highest, not highest), rounds=(1.0,))
    return float(goal - sign * min(solver.lower_bound, solver.cost))


def _score_interval(task: Task) -> tuple[float, float]:
    wiring, ranges = task.wiring, new_ranges(task.wiring)
    bound_region(task, whole_region(task.moves), np.inf, ranges)
    from_neurons = np.maximum([ranges.lower, ranges.upper], 0) * wiring.to_output
    from_moves = np.outer([0, 1], task.moves.room * wiring.from_inputs[:-1, OUTPUT])
    ends = np.sort(np.hstack([from_neurons, from_moves]), axis=0).sum(axis=1) + wiring.bias[OUTPUT]
    return float(ends[0]), float(ends[1])


@cache
def compile_kernels() -> None:
    """Compile or load the kernels, so that no row's time limit pays for it."""
    network = Network((), Layer(np.ones((1, 1)), np.zeros(1)))
    task = make_task(Problem(network, (Numeric("x", 0, 1),)), np.zeros(1), 0.5, np.inf, ())
    assert task is not None
    tree, region = new_tree(task), whole_region(task.moves)
    plant(tree, region)
    explore(task, tree, Incumbent(region.low.copy(), np.zeros(4)), 0)
    bound_region(task, region, np.inf, tree.ranges)


def _search_allowance(problem: Problem, must_rise: bool, must_fall: bool) -> float:
    return SEARCH_SHARE * WORK_PER_SECOND * problem.time_limit


class _RowSolver:
    """The best answer and the best lower bound for one task, as both methods improve them."""

    def __init__(self, task: Task, relative_gap: float, absolute_gap: float, seconds: float):
        compile_kernels()
        self.task, self.deadline = task, time.perf_counter() + seconds
        self.relative_gap, self.absolute_gap = relative_gap, absolute_gap
        figures = np.array([np.inf, np.inf, 0.99 * relative_gap, 0.99 * absolute_gap])
        self.best = Incumbent(np.zeros(len(task.moves.room)), figures)
        self.tree = new_tree(task)
        self.lower_bound = 0.0

    @property
    def cost(self) -> float:
        return float(self.best.figures[COST])

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.perf_counter()

    def cutoff(self, share_of_gap: float = 0.99) -> float:
        if self.cost == np.inf:
            return np.inf
        return self.cost - share_of_gap * max(self.relative_gap * self.cost, self.absolute_gap)

    @property
    def is_proved(self) -> bool:
        return bool(self.lower_bound >= self.cutoff(1.0))

    def solve(self, allowance: float, rounds: Sequence[float] = ROUNDS) -> None:
        region = whole_region(self.task.moves)
        plant(self.tree, region)
        explore(self.task, self.tree, self.best, 0)
        self._search_in_rounds(region, allowance, rounds)
        if not self.is_proved and self.seconds_left > 0:
            self._ask_highs()
        if not self.is_proved:  # time is left only if HiGHS's tolerances misled it
            self._search_in_rounds(region, np.inf, rounds)

    def _search_in_rounds(self, region: Region, allowance: float, rounds: Sequence[float]) -> None:
        for share in rounds:
            if share * self.cutoff() > self.lower_bound and not self.is_proved:
                bound, work = self._search(region, share * self.cutoff(), allowance)
                self.lower_bound = max(self.lower_bound, bound)
                allowance -= work

    def _search(self, region: Region, cutoff: float, allowance: float) -> tuple[float, int]:
        """A lower bound on the cost in a region, and the work that it took."""
        tree, figures, work = self.tree, self.best.figures, 0
        figures[CUTOFF] = cutoff
        plant(tree, region)
        while 0 < tree.depth[0] < MAX_DEPTH and work < allowance and self.seconds_left > 0:
            turn = int(min(WORK_BETWEEN_CLOCKS, allowance - work + 1))
            work += explore(self.task, tree, self.best, turn)
        return float(tree.bounds[: tree.depth[0]].min(initial=figures[CUTOFF])), work

    def _ask_highs(self) -> None:
        from optworkers.counterfactual.milp.formulation import solve_on_highs

        task, cutoff, ranges = self.task, self.cutoff(0.9), self.tree.ranges
        region = whole_region(task.moves)
        # The best answer stays well inside the region: on its edge, HiGHS's tolerances clash.
        if not bound_region(task, region, 1.001 * self.cost, ranges):
            self.lower_bound = self.cost
            return
        seconds = max(0.98 * self.seconds_left, 0)
        outcome = solve_on_highs(task, region, ranges, cutoff, self.relative_gap / 2, seconds)
        self.lower_bound = max(self.lower_bound, min(outcome.lower_bound, cutoff))
        if outcome.amounts is not None:
            self._polish(outcome.amounts)

    def _polish(self, amounts: Floats) -> None:
        """Find an exact answer next to one that holds only within HiGHS's tolerances."""
        moves = self.task.moves
        amounts = np.clip(np.where(moves.whole, np.rint(amounts), amounts), 0, moves.room)
        in_use = amounts > 1e-9 * np.minimum(moves.room, amounts.max(initial=0))
        for radius in (1e-5, 1e-3):
            around = np.where(moves.whole, 0, radius * (amounts + np.minimum(moves.room, amounts)))
            low, high = np.maximum(amounts - around, 0), np.minimum(amounts + around, moves.room)
            region = Region(low * in_use, high * in_use, in_use | moves.forced)
            self.best.figures[CUTOFF] = self.cost
            plant(self.tree, region)
            explore(self.task, self.tree, self.best, WORK_BETWEEN_CLOCKS)
