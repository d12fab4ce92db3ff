"""The stack of cuts, and the cuts that describe a convex set: tangents, and the rules.

A rule is written out only when the relaxed answer breaks it. A move's *share* stands in for the
binary that says whether it is used: 1 once it is on, and its value over its upper bound before.
Branching only makes these cuts stronger, so the tableau stays valid all the way down the tree.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import LANES, copy_into, vector_at
from optworkers._jit.decorators import inline, inline_ir
from optworkers._jit.simd import aligned_zeros, lowest, minimum, store, total, zeros
from optworkers._util.arrays import Floats, Record, Records, new_record, record_type
from optworkers.counterfactual.solvers.branch_cut.points import (
    SLACK,
    add_gains,
    allowance_of,
    clear_variables,
    find_surplus,
    miss_of,
    score_error,
    term_of,
)
from optworkers.counterfactual.solvers.branch_cut.simplex import Tableau
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    FIRST_MOVE,
    MOST_TIGHT_CUTS,
    ROUNDING,
    SHORTFALL,
    SURCHARGES,
    Node,
    RowState,
    Scores,
    all_moves,
    find_support,
    used_moves,
)

NO_CUT = -1
MOST_CUTS, MOST_DOUBLES = 16_384, 16_000_000  # memory is taken only as it is used
# Only the newest cuts are checked again, since an older one costs little to derive anew. The others
# are forgotten once there are this many.
MOST_SLACK_CUTS = 96
SHARE_TOLERANCE = 1e-7

CUT = record_type(
    least=float,
    tolerance=float,  # a smaller violation is not worth a pivot
    error=float,  # by how much rounding may have overstated `least`
    is_of_fees=bool,
)


class Cuts(NamedTuple):
    """A stack of inequalities `coefficients . value >= least`, valid within the node."""

    coefficients: Floats
    sides: Records
    size: Record  # open nodes refer to the first `shared`


def new_cuts(n_variables: int, n_requirements: int) -> Cuts:
    """The variables come in whole `LANES`."""
    size = new_record(count=int, shared=int, most=int, newest=int)
    size["newest"] = 4 + 2 * n_requirements
    size["most"] = min(MOST_CUTS, max(MOST_DOUBLES // n_variables, 2 * MOST_TIGHT_CUTS))
    n_cuts = size["most"] + 2 * n_requirements + 2  # with room for one more round
    return Cuts(aligned_zeros(n_cuts, n_variables), np.zeros(n_cuts, CUT), size)


@inline_ir
def blank_cut(cuts: Cuts, node: Node) -> Floats:
    """The coefficients of the next cut, for the caller to fill and then `push_cut`."""
    clear_variables(node, cuts.coefficients[cuts.size.count])
    return cuts.coefficients[cuts.size.count]


@inline
def push_cut(cuts: Cuts, node: Node, least: float, tolerance: float, error: float) -> int:
    """Scale the next cut to a largest coefficient of 1, and keep it."""
    cut, negated = cuts.size.count, zeros(LANES)
    coefficients, side = cuts.coefficients[cut], cuts.sides[cut]
    side.is_of_fees = coefficients[COUNT] != 0 or coefficients[SURCHARGES] != 0
    for at in range(0, node.size.columns, LANES):
        negated = minimum(0.0 - abs(vector_at(coefficients, at)), negated)
    scale = 1 / (-lowest(negated) or abs(least) or 1.0)
    for at in range(0, node.size.columns, LANES):
        store(coefficients, at, scale * vector_at(coefficients, at))
    side.least, side.tolerance = least * scale, tolerance * scale
    side.error, cuts.size.count = (error + ROUNDING * abs(least)) * scale, cut + 1
    return cut


@inline
def _at_relaxed_answer(node: Node, coefficients: Floats) -> float:
    sums = zeros(LANES)
    for at in range(0, node.size.columns, LANES):
        sums += vector_at(coefficients, at) * vector_at(node.value, at)
    return total(sums)


@inline
def violation_of(cuts: Cuts, node: Node, cut: int) -> float:
    return cuts.sides[cut].least - _at_relaxed_answer(node, cuts.coefficients[cut])


@inline
def make_room(cuts: Cuts, lp: Tableau) -> bool:
    """Forget old slack cuts that no open node refers to. False if the stack is still full."""
    size, count = cuts.size, cuts.size.count
    if count - size.shared > 2 * lp.state.rows + size.newest + MOST_SLACK_CUTS or count > size.most:
        kept = size.shared
        for cut in range(size.shared, count):
            is_needed = cut >= count - size.newest
            for row in range(lp.state.rows):
                if lp.cuts[row] == cut:
                    lp.cuts[row], is_needed = kept, True
            if is_needed:
                copy_into(cuts.coefficients[kept, : lp.state.columns], cuts.coefficients[cut])
                cuts.sides[kept] = cuts.sides[cut]
                kept += 1
        size.count = kept
    return size.count <= size.most


@inline_ir
def tangent_cut(
    scores: Scores, at: int, node: Node, cuts: Cuts, goal: Record, gains: Floats
) -> None:
    """A convex score lies above its tangent at the relaxed answer, so that tangent must fall too.

    Leaves in `gains` how fast each move lowers the score.
    """
    target, coefficients = scores.targets[at], cuts.coefficients[cuts.size.count]
    for first in range(0, node.size.columns, LANES):  # a move that was just ruled out still counts
        store(coefficients, first, vector_at(node.high, first) + vector_at(node.value, first))
    clear_variables(node, gains)
    moves = node.moves[FIRST_MOVE : node.size.columns]
    add_gains(scores, at, moves, coefficients[FIRST_MOVE:], gains[FIRST_MOVE:])
    for first in range(0, node.size.columns, LANES):
        store(coefficients, first, vector_at(gains, first))
    least = miss_of(target) + _at_relaxed_answer(node, gains)
    coefficients[SHORTFALL] = goal.shortfall_unit
    push_cut(cuts, node, least, target.tolerance / 2, score_error(node, node.value, goal, target))


@inline_ir
def find_violated_cut(row: RowState, node: Node, cuts: Cuts) -> int:
    """A known cut or a rule that the relaxed answer breaks, or else `NO_CUT`."""
    cut = _fee_cut(node, cuts, COUNT, node.counts, node.at.count_on, 1.0)
    if cut == NO_CUT and node.high[SURCHARGES] > 0:
        unit = node.cost[SURCHARGES]
        cut = _fee_cut(node, cuts, SURCHARGES, node.surcharge, node.at.surcharge_on, unit)
    if cut == NO_CUT:
        cut = _most_violated_cut(cuts, node)
    if cut == NO_CUT:
        find_support(node, node.value)
        least, tolerance, error = _broken_rule(row, node, cuts)
        if tolerance > 0:
            cut = push_cut(cuts, node, least, tolerance, error)
    return cut


@inline
def _most_violated_cut(cuts: Cuts, node: Node) -> int:
    worst_cut, worst = NO_CUT, 1e-15
    for cut in range(max(0, cuts.size.count - cuts.size.newest), cuts.size.count):
        if not cuts.sides[cut].is_of_fees:
            violation = violation_of(cuts, node, cut)
            if violation > max(worst, cuts.sides[cut].tolerance):
                worst_cut, worst = cut, violation
    return worst_cut


@inline
def _fee_cut(
    node: Node, cuts: Cuts, variable: int, weights: Floats, decided: float, unit: float
) -> int:
    """The variable, in its unit, is at least the weighted sum of the shares."""
    coefficients, cut = cuts.coefficients[cuts.size.count], NO_CUT
    for at in range(0, node.size.columns, LANES):
        store(coefficients, at, (-1 / unit) * vector_at(weights, at) * vector_at(node.share, at))
    shares = decided / unit - _at_relaxed_answer(node, coefficients)
    # The first are added at once: without them the first pivots would treat changes as free.
    is_first = cuts.size.count <= variable and node.cost[variable] * node.high[variable] > 0
    if shares > node.value[variable] + SHARE_TOLERANCE or is_first:
        coefficients[variable] = 1.0
        cut = push_cut(cuts, node, decided / unit, SHARE_TOLERANCE, 0.0)
    return cut


@inline
def _broken_rule(row: RowState, node: Node, cuts: Cuts) -> tuple[float, float, float]:
    """Write the next cut, and return the arguments of `push_cut`; zeros if no rule is broken."""
    find_surplus(row, node, node.value)
    for side in range(len(row.sides)):
        if row.surplus[side] < 0:
            coefficients, magnitude = blank_cut(cuts, node), row.magnitudes[side]
            for move in all_moves(node):
                if node.high[move] > 0:
                    coefficients[move] = term_of(row, side, node.moves[move])
            return row.sides[side].least, SLACK * magnitude + 1e-13, ROUNDING * magnitude

    # An alternative leaves out at least one change of each earlier answer.
    for which in range(row.excluded.shape[1]):
        excluded, coefficients = row.excluded[row.goal.row, which], blank_cut(cuts, node)
        least = -float(allowance_of(excluded))
        for move in all_moves(node):
            if node.high[move] > 0 and excluded[node.moves[move].feature]:
                coefficients[move], least = -node.share[move], least + node.on[move]
        if _at_relaxed_answer(node, coefficients) < least - SHARE_TOLERANCE:
            return least, SHARE_TOLERANCE, 0.0

    # The shares of one feature's moves add up to at most 1.
    feature, shares = -1, 0.0
    for move in used_moves(node):
        shares *= node.moves[move].feature == feature
        feature, shares = node.moves[move].feature, shares + node.value[move] * node.share[move]
        if shares > 1 + SHARE_TOLERANCE:
            coefficients = blank_cut(cuts, node)
            for other in all_moves(node):
                coefficients[other] = -node.share[other] * (node.moves[other].feature == feature)
            return -1.0, SHARE_TOLERANCE, 0.0
    return 0.0, 0.0, 0.0
