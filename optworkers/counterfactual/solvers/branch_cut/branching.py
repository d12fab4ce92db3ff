"""Splits a node in two: one half is searched next, and the other waits on the stack."""

from typing import Any, NamedTuple

import numpy as np

from optworkers._jit.arrays import LANES, vector_at
from optworkers._jit.decorators import inline, inline_ir
from optworkers._jit.simd import aligned_zeros, store
from optworkers._util.arrays import Floats, Ints, Records, record_type
from optworkers.counterfactual.solvers.branch_cut.cuts import Cuts
from optworkers.counterfactual.solvers.branch_cut.simplex import N_VECTORS, Tableau
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    NO_VARIABLE,
    Node,
    may_be_partial,
    round_down,
    round_up,
    used_moves,
)

DISCRETE_TOLERANCE = 1e-9
NEARLY_FULL = 1 - 2.0**-53  # the last double under 1
# A row that outgrows these goes to the next backend. Memory is taken only as it is used.
MOST_DEPTH, MOST_DOUBLES = 100_000, 16_000_000

FRAME = record_type(
    end=int, rows=int, objective=float, bound=float, open_bound=float, n_cuts=int, n_shared=int
)


class Stack(NamedTuple):
    """The open nodes. A frame's lines and basis follow those of the frame before it."""

    frames: Records  # after a blank one
    lines: Floats
    bases: Ints


def new_stack() -> Stack:
    bases: Any = np.zeros((MOST_DOUBLES // LANES, 2), np.int32)
    return Stack(np.zeros(MOST_DEPTH, FRAME), aligned_zeros(MOST_DOUBLES), bases)


@inline
def fractional_variable(node: Node, lp: Tableau) -> int:
    """A variable whose relaxed value no answer can have: the count, then shares, then steps.

    A value that only rounding keeps off a step is put on it.
    """
    chosen, highest = NO_VARIABLE, (0, 0.0)
    for variable in lp.basic[: lp.state.rows]:
        first, value, high = node.first[variable], node.value[variable], node.high[variable]
        below, above = round_down(first, value), round_up(first, value)
        rank, weight = 0, min(value - below, above - value)
        if weight < DISCRETE_TOLERANCE:
            value = node.value[variable] = below if value - below == weight else above
            weight = 0.0
        if variable == COUNT:  # worth a split only where it makes most of the cost
            rank, weight = 3 * (weight > 1e-3 and 2 * node.at.charge * value > node.at.bound), 0.0
        elif not is_free(node, variable) and 0 < value < high:
            # A move with a range of amounts avoids most of its fee. The one that goes furthest
            # through the neurons, on the least share, loosens the bound most.
            distance = node.moves[variable].size * abs(node.moves[variable].unit) * value
            rank, weight = 1 + (first < high), distance * (1 - value / high)
        if (rank, weight) > highest:
            chosen, highest = variable, (rank, weight)
    return chosen


@inline
def is_free(node: Node, move: int) -> bool:
    """Whether a little of a move takes no fee, and no allowance, beyond what the node has paid."""
    matters = node.counts[move] > 0 or node.surcharge[move] > 0 or node.at.has_exclusions
    return node.on[move] > 0 or not matters


@inline
def clashing_move(node: Node) -> int:
    """One of two that the relaxed answer makes on the same feature."""
    chosen, feature = NO_VARIABLE, -1
    for move in used_moves(node):
        if node.moves[move].feature == feature:
            chosen = np.int64(move)  # type: ignore[assignment]
        feature = node.moves[move].feature
    return chosen


@inline
def can_split(node: Node, variable: int) -> bool:
    """False if tightening has just fixed the variable, or left its relaxed value outside."""
    low, high = node.low[variable], node.high[variable]
    return low < high and low <= node.value[variable] <= high


@inline_ir
def branch(node: Node, cuts: Cuts, lp: Tableau, stack: Stack, variable: int) -> bool:
    """False if the stack is full."""
    low, high, on = node.low[variable], node.high[variable], node.on[variable]
    below, above, upper_half_first = _split(node, variable)
    for is_next in (False, True):
        if is_next == upper_half_first:
            node.low[variable], node.high[variable], node.on[variable] = above, high, 1.0
        else:
            node.low[variable], node.high[variable], node.on[variable] = low, below, on
        if not is_next and not _push_node(node, cuts, lp, stack):
            return False
    node.at.rounds = 0
    return True


@inline
def _split(node: Node, variable: int) -> tuple[float, float, bool]:
    """Where the lower half ends and the upper begins, and whether the upper looks the better."""
    first, value = node.first[variable], node.value[variable]
    low, high = node.low[variable], node.high[variable]
    if not node.on[variable]:  # off, or on
        return 0.0, 0.0, value > 0
    if first:
        below = round_down(first, value if value > round_down(first, value) else (low + high) / 2)
        above = round_up(first, below + 0.5) if below else first
        return below, above, 2 * value > below + above or variable == COUNT
    if may_be_partial(node, variable):  # short of the end of its room, or there
        return NEARLY_FULL, 1.0, value == 1
    middle = min(max(value, 0.75 * low + 0.25 * high), 0.25 * low + 0.75 * high)
    return middle, middle, value >= middle


@inline
def _push_node(node: Node, cuts: Cuts, lp: Tableau, stack: Stack) -> bool:
    """False if the stack is full."""
    at, rows, columns = node.at, lp.state.rows, lp.state.columns
    start = stack.frames[at.depth].end
    end = start + (N_VECTORS + rows + 1) * columns
    if end > len(stack.lines) or at.depth + 1 == len(stack.frames):
        return False
    for line in range(N_VECTORS + rows + 1):
        source = lp.lines[line - 1] if line else node.on
        for first in range(0, columns, LANES):
            store(stack.lines, start + line * columns + first, vector_at(source, first))
    for row in range(rows):
        saved = stack.bases[start // LANES + row]
        saved[0], saved[1] = lp.basic[row], lp.cuts[row]
    frame = stack.frames[at.depth + 1]
    frame.end, frame.rows, frame.objective = end, rows, lp.state.objective
    frame.bound, frame.open_bound = at.bound, at.open_bound
    frame.n_cuts, frame.n_shared = cuts.size.count, cuts.size.shared
    at.depth, at.open_bound = at.depth + 1, min(at.open_bound, at.bound)
    cuts.size.shared = cuts.size.count
    return True


@inline
def pop_node(node: Node, cuts: Cuts, lp: Tableau, stack: Stack, cutoff: float) -> bool:
    """Take up the newest open node that may still beat the cutoff. False if there is none."""
    at, columns = node.at, lp.state.columns
    while at.depth > 0 and stack.frames[at.depth].bound >= cutoff:
        at.depth -= 1
    if at.depth == 0:
        at.bound, at.open_bound = cutoff, np.inf
        return False
    frame, start = stack.frames[at.depth], stack.frames[at.depth - 1].end
    at.depth, at.bound, at.open_bound, at.rounds = at.depth - 1, frame.bound, frame.open_bound, 0
    lp.state.rows, lp.state.objective = frame.rows, frame.objective
    cuts.size.count, cuts.size.shared = frame.n_cuts, frame.n_shared
    for line in range(N_VECTORS + frame.rows + 1):
        target = lp.lines[line - 1] if line else node.on
        for first in range(0, columns, LANES):
            store(target, first, vector_at(stack.lines, start + line * columns + first))
    for row in range(frame.rows):
        saved = stack.bases[start // LANES + row]
        lp.basic[row], lp.cuts[row] = saved[0], saved[1]
    return True
