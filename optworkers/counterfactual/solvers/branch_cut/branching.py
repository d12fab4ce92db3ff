"""Splits a node in two: one half is searched next, and the other waits on the stack."""

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import inline, inline_ir
from optworkers._util.arrays import Floats, Records
from optworkers.counterfactual.solvers.branch_cut.cuts import may_be_partial
from optworkers.counterfactual.solvers.branch_cut.points import is_barred
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    NO_VARIABLE,
    ON,
    UNDECIDED,
    Cuts,
    DualTableau,
    LpNode,
    round_down,
    round_up,
    used_moves,
)

DISCRETE_TOLERANCE = 1e-9
NEARLY_FULL = 1 - 2.0**-53  # the last double under 1
# How many doubles a packed node takes.
PER_VARIABLE, PER_COLUMN, FOOTER = 5, 3, 8


@inline
def fractional_variable(moves: Records, node: LpNode, tableau: DualTableau) -> int:
    """A variable whose relaxed value no answer can have: the count, then shares, then steps.

    A value that only rounding keeps off a step is put on it.
    """
    chosen, highest = NO_VARIABLE, 0.0
    for variable in tableau.basic[: tableau.size.rows]:
        move, value = moves[variable], node.value[variable]
        below, above = round_down(move, value), round_up(move, value)
        priority = min(value - below, above - value)
        if priority < DISCRETE_TOLERANCE:
            value = node.value[variable] = below if value - below == priority else above
            priority = 0.0
        if variable == COUNT:  # worth a split only where it makes most of the cost
            priority = 3.0 if priority > 1e-3 and 2 * node.at.charge * value > node.at.bound else 0
        elif node.state[variable] == UNDECIDED and move.is_counted:
            priority = 1 + value / node.high[variable] if 0 < value < node.high[variable] else 0
        if priority > highest:
            chosen, highest = variable, priority
    return chosen


@inline
def barred_move(barred: Floats, node: LpNode) -> int:
    """A move that the relaxed answer lands on a code."""
    for move in used_moves(node):
        if is_barred(barred, move, node.value[move]):
            return int(move)
    return NO_VARIABLE


@inline
def can_split(node: LpNode, variable: int) -> bool:
    """False if tightening has just fixed the variable, or left its relaxed value outside."""
    low, high = node.low[variable], node.high[variable]
    return low < high and low <= node.value[variable] <= high


@inline_ir
def branch(
    moves: Records, node: LpNode, cuts: Cuts, tableau: DualTableau, stack: Floats, variable: int
) -> bool:
    """False if the stack is full."""
    low, high, state = node.low[variable], node.high[variable], node.state[variable]
    below, above, upper_half_first = _split(moves, node, variable)
    for is_next in (False, True):
        if is_next == upper_half_first:
            node.low[variable], node.high[variable], node.state[variable] = above, high, ON
        else:
            node.low[variable], node.high[variable], node.state[variable] = low, below, state
        if not is_next and not _push_node(node, cuts, tableau, stack):
            return False
    node.at.rounds = 0
    return True


@inline
def _split(moves: Records, node: LpNode, variable: int) -> tuple[float, float, bool]:
    """Where the lower half ends and the upper begins, and whether the upper looks the better."""
    move, value = moves[variable], node.value[variable]
    low, high = node.low[variable], node.high[variable]
    if node.state[variable] == UNDECIDED:  # off, or on
        return 0.0, 0.0, value > 0
    if move.is_discrete:
        below = round_down(move, value if value > round_down(move, value) else (low + high) / 2)
        above = round_up(move, below + 0.5) if below else move.first
        return below, above, 2 * value > below + above or variable == COUNT
    if may_be_partial(moves, node, variable):  # short of the end of its room, or there
        return NEARLY_FULL, 1.0, value == 1
    middle = min(max(value, 0.75 * low + 0.25 * high), 0.25 * low + 0.75 * high)
    return middle, middle, value >= middle


@inline
def _packed_size(n_live: int, rows: int, columns: int) -> int:
    return PER_VARIABLE * n_live + PER_COLUMN * columns + rows * (columns + 1) + FOOTER


@inline
def _push_node(node: LpNode, cuts: Cuts, tableau: DualTableau, stack: Floats) -> bool:
    """False if the stack is full."""
    at, rows, columns = node.at, tableau.size.rows, tableau.size.columns
    end = at.stack_top + _packed_size(at.n_live, rows, columns)
    if end > len(stack):
        return False
    packed = stack[at.stack_top : end]
    for variable in node.live[: at.n_live]:
        packed[0], packed[1], packed[2] = variable, node.low[variable], node.high[variable]
        packed[3], packed[4] = node.value[variable], node.state[variable]
        packed = packed[PER_VARIABLE:]
    for slot in range(columns):
        packed[0], packed[1] = tableau.nonbasic[slot], tableau.heading[slot]
        packed[2] = tableau.reduced[slot]
        packed = packed[PER_COLUMN:]
    for row in range(rows):
        packed[0] = tableau.basic[row]
        copy_into(packed[1 : columns + 1], tableau.entries[row])
        packed = packed[columns + 1 :]
    packed[0], packed[1], packed[2] = at.n_live, rows, columns
    packed[3], packed[4] = at.bound, at.open_bound
    packed[5], packed[6], packed[7] = cuts.size.count, cuts.size.shared, at.objective
    at.stack_top, at.open_bound = end, min(at.open_bound, at.bound)
    cuts.size.shared = cuts.size.count
    return True


@inline
def pop_node(node: LpNode, cuts: Cuts, tableau: DualTableau, stack: Floats, cutoff: float) -> bool:
    """Take up the newest open node that may still beat the cutoff. False if there is none."""
    at = node.at
    at.bound = cutoff
    while at.bound >= cutoff:
        if at.stack_top == 0:
            return False
        footer = stack[at.stack_top - FOOTER :]
        at.n_live, rows, columns = int(footer[0]), int(footer[1]), int(footer[2])
        at.bound, at.open_bound, at.objective = footer[3], footer[4], footer[7]
        cuts.size.count, cuts.size.shared = int(footer[5]), int(footer[6])
        at.stack_top -= _packed_size(at.n_live, rows, columns)
    packed = stack[at.stack_top :]
    for position in range(at.n_live):
        variable = node.live[position] = int(packed[0])
        node.low[variable], node.high[variable] = packed[1], packed[2]
        node.value[variable], node.state[variable] = packed[3], int(packed[4])
        packed = packed[PER_VARIABLE:]
    for slot in range(columns):
        tableau.nonbasic[slot], tableau.heading[slot] = int(packed[0]), packed[1]
        tableau.reduced[slot] = packed[2]
        packed = packed[PER_COLUMN:]
    for row in range(rows):
        tableau.basic[row] = int(packed[0])
        copy_into(tableau.entries[row, :columns], packed[1:])
        packed = packed[columns + 1 :]
    tableau.size.rows, tableau.size.columns, at.rounds = rows, columns, 0
    return True
