"""The stack of cuts, and the cuts that describe a convex set: tangents, and the rules.

A rule is written out only when the relaxed answer breaks it. A move's *share* stands in for the
binary that says whether it is used: 1 once it is on, and its value over its upper bound before.
Branching only makes these cuts stronger, so the tableau stays valid all the way down the tree.
"""

from optworkers._jit.arrays import clear, copy_into
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Record, Records
from optworkers.counterfactual.solvers.branch_cut.points import (
    SLACK,
    add_gains,
    allowance_of,
    find_surplus,
    miss_of,
    score_error,
)
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    ON,
    ROUNDING,
    SHORTFALL,
    Cuts,
    DualTableau,
    LpNode,
    Requirement,
    RowState,
    live_moves,
    live_variables,
    used_moves,
)

NO_CUT = -1
# Slack cuts are kept for reuse, though each costs little to derive again. The newest are checked at
# every pivot, and the others only once no rule is broken. Set on the adult benchmark.
REMEMBERED_CUTS, NEWEST_CUTS = 48, 6
SHARE_TOLERANCE = 1e-7
# The vertex rule only speeds the search up, so a slight breach of it is not worth a pivot.
VERTEX_TOLERANCE = 1e-3


@inline_ir
def blank_cut(cuts: Cuts, node: LpNode) -> Floats:
    """The coefficients of the next cut, for the caller to fill and then `push_cut`."""
    coefficients = cuts.coefficients[cuts.size.count]
    for variable in live_variables(node):
        coefficients[variable] = 0.0
    return coefficients


@subroutine
def push_cut(cuts: Cuts, node: LpNode, least: float, tolerance: float, error: float) -> int:
    """Scale the next cut to a largest coefficient of 1, and keep it."""
    cut, largest = cuts.size.count, 0.0
    coefficients, side = cuts.coefficients[cut], cuts.sides[cut]
    for variable in live_variables(node):
        largest = max(largest, abs(coefficients[variable]))
    scale = 1 / (largest or abs(least) or 1.0)
    for variable in live_variables(node):
        coefficients[variable] *= scale
    side.least, side.tolerance = least * scale, tolerance * scale
    side.error, side.is_count = (error + ROUNDING * abs(least)) * scale, coefficients[COUNT] != 0
    cuts.size.count += 1
    return cut


@inline
def violation_of(cuts: Cuts, node: LpNode, cut: int) -> float:
    coefficients, value = cuts.coefficients[cut], node.value
    total = coefficients[COUNT] * value[COUNT] + coefficients[SHORTFALL] * value[SHORTFALL]
    for move in used_moves(node):
        total += coefficients[move] * value[move]
    return cuts.sides[cut].least - total


@inline
def make_room(cuts: Cuts, tableau: DualTableau) -> bool:
    """Forget old slack cuts that no open node refers to. False if the stack is still full."""
    size, count = cuts.size, cuts.size.count
    if count - size.shared > 2 * (tableau.size.rows + REMEMBERED_CUTS) or count > size.most:
        kept = size.shared
        for cut in range(size.shared, count):
            is_needed = cut >= count - REMEMBERED_CUTS // 2
            for slot in range(tableau.size.columns):
                if tableau.nonbasic[slot] == ~cut:
                    tableau.nonbasic[slot], is_needed = ~kept, True
            if is_needed:
                copy_into(cuts.coefficients[kept], cuts.coefficients[cut])
                cuts.sides[kept] = cuts.sides[cut]
                kept += 1
        size.count = kept
    return size.count <= size.most


@inline_ir
def tangent_cut(
    requirements: Requirement,
    at: int,
    moves: Records,
    node: LpNode,
    cuts: Cuts,
    goal: Record,
    gains: Floats,
) -> None:
    """A convex score lies above its tangent at the relaxed answer, so that tangent must fall too.

    Leaves in `gains` how fast each move lowers the score.
    """
    target = requirements.target[at]
    clear(gains)
    add_gains(requirements, at, moves, node, gains)
    coefficients, least = blank_cut(cuts, node), miss_of(target)
    coefficients[SHORTFALL] = goal.shortfall_unit
    for move in live_moves(node):
        coefficients[move] = gains[move]
        least += gains[move] * node.value[move]
    error = score_error(moves, node, node.value, goal, target)
    push_cut(cuts, node, least, target.tolerance / 2, error)


@inline_ir
def find_violated_cut(moves: Records, row: RowState, node: LpNode, cuts: Cuts) -> int:
    """A known cut or a rule that the relaxed answer breaks, or else `NO_CUT`."""
    count, cut = cuts.size.count, _count_cut(moves, node, cuts)
    if cut == NO_CUT:
        cut = _most_violated_cut(cuts, node, count - NEWEST_CUTS, count)
    if cut == NO_CUT:
        cut = _constraint_cut(moves, row, node, cuts)
    if cut == NO_CUT:
        cut = _exclusion_cut(moves, row, node, cuts)
    if cut == NO_CUT:
        cut = _one_move_cut(moves, node, cuts)
    if cut == NO_CUT:
        cut = _most_violated_cut(cuts, node, count - REMEMBERED_CUTS, count - NEWEST_CUTS)
    if cut == NO_CUT:
        cut = _vertex_cut(moves, node, cuts)
    return cut


@inline
def _most_violated_cut(cuts: Cuts, node: LpNode, first: int, end: int) -> int:
    worst_cut, worst = NO_CUT, 1e-15
    for cut in range(max(0, first), end):
        if not cuts.sides[cut].is_count:
            violation = violation_of(cuts, node, cut)
            if violation > max(worst, cuts.sides[cut].tolerance):
                worst_cut, worst = cut, violation
    return worst_cut


@inline
def _count_cut(moves: Records, node: LpNode, cuts: Cuts) -> int:
    """`COUNT` is at least the sum of the shares."""
    shares = float(node.at.n_counted_on)
    for move in used_moves(node):
        if moves[move].is_counted and node.state[move] != ON:
            shares += node.value[move] / node.high[move]
    # The first one is added at once: without it the first pivots would treat changes as free.
    is_first = cuts.size.count == 0 and moves[COUNT].cost * node.high[COUNT] > 0
    if shares <= node.value[COUNT] + SHARE_TOLERANCE and not is_first:
        return NO_CUT
    coefficients = blank_cut(cuts, node)
    coefficients[COUNT] = 1.0
    for move in live_moves(node):
        if moves[move].is_counted and node.state[move] != ON and node.high[move] > 0:
            coefficients[move] = -1 / node.high[move]
    return push_cut(cuts, node, float(node.at.n_counted_on), SHARE_TOLERANCE, 0.0)


@inline
def _one_move_cut(moves: Records, node: LpNode, cuts: Cuts) -> int:
    """The shares of one feature's moves add up to at most 1."""
    feature, shares = -1, 0.0
    for move in used_moves(node):
        shares = node.value[move] / node.high[move] + shares * (moves[move].feature == feature)
        feature = moves[move].feature
        if shares > 1 + SHARE_TOLERANCE:
            coefficients = blank_cut(cuts, node)
            for other in live_moves(node):
                if moves[other].feature == feature and node.high[other] > 0:
                    coefficients[other] = -1 / node.high[other]
            return push_cut(cuts, node, -1.0, SHARE_TOLERANCE, 0.0)
    return NO_CUT


@inline
def _exclusion_cut(moves: Records, row: RowState, node: LpNode, cuts: Cuts) -> int:
    """An alternative leaves out at least one change of each earlier answer."""
    for which in range(len(row.excluded)):
        excluded = row.excluded[which]
        coefficients, allowance, shares = blank_cut(cuts, node), allowance_of(excluded), 0.0
        for move in live_moves(node):
            if excluded[moves[move].feature]:
                if node.state[move] == ON:
                    allowance -= 1
                elif node.high[move] > 0:
                    coefficients[move] = -1 / node.high[move]
                    shares += node.value[move] / node.high[move]
        if shares > allowance + SHARE_TOLERANCE:
            return push_cut(cuts, node, -float(allowance), SHARE_TOLERANCE, 0.0)
    return NO_CUT


@inline
def _constraint_cut(moves: Records, row: RowState, node: LpNode, cuts: Cuts) -> int:
    for side in range(len(row.sides)):
        if find_surplus(moves, row, node, node.value, side) < 0:
            coefficients, magnitude = blank_cut(cuts, node), row.sides[side].magnitude
            for move in live_moves(node):
                coefficients[move] = row.terms[side, moves[move].feature] * moves[move].change
            least = row.sides[side].least
            return push_cut(cuts, node, least, SLACK * magnitude + 1e-13, ROUNDING * magnitude)
    return NO_CUT


@inline
def may_be_partial(moves: Records, node: LpNode, move: int) -> bool:
    """Whether a move leaves its natural bound only by becoming one of the few partial moves.

    That bound is the end of the room for a move that is on, and zero for one that cannot get there.
    """
    if node.at.partials_left < 0 or moves[move].is_discrete or node.low[move] == node.high[move]:
        return False
    return (node.state[move] == ON) == (node.high[move] == 1)


@inline
def _vertex_cut(moves: Records, node: LpNode, cuts: Cuts) -> int:
    """When raising, all but a few continuous moves are unused or run to the end of their room."""
    if node.at.partials_left <= 0:
        return NO_CUT
    coefficients, least, total = blank_cut(cuts, node), -float(node.at.partials_left), 0.0
    for move in live_moves(node):
        if may_be_partial(moves, node, move):
            width = node.high[move] - node.low[move]
            coefficients[move] = 1 / width if node.state[move] == ON else -1 / width
            least += 1 / width if node.state[move] == ON else 0.0
            total += coefficients[move] * node.value[move]
    if total >= least - VERTEX_TOLERANCE:
        return NO_CUT
    return push_cut(cuts, node, least, VERTEX_TOLERANCE, 0.0)
