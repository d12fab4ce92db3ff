"""Solves a node's linear relaxation, proves its bound, and narrows the node by what it shows."""

import numpy as np

from optworkers._jit.arrays import LANES, vector_at
from optworkers._jit.decorators import inline, inline_ir
from optworkers._jit.simd import (
    Vector,
    count_bits,
    maximum,
    minimum,
    pack,
    store,
    total,
    where,
    zeros,
)
from optworkers._util.arrays import Floats, Ints, Record
from optworkers.counterfactual.solvers.branch_cut.cuts import (
    NO_CUT,
    Cuts,
    find_violated_cut,
    make_room,
    violation_of,
)
from optworkers.counterfactual.solvers.branch_cut.simplex import (
    BOUND_TOLERANCE,
    N_VECTORS,
    NONE,
    Tableau,
    add_cut,
    find_multipliers,
    follow_bounds,
    most_violated_bound,
    perturb,
    pivot_out,
    snap_to_bounds,
)
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    FIRST_MOVE,
    ROUNDING,
    SHORTFALL,
    SURCHARGES,
    Node,
    RowState,
    is_overdue,
    list_nonzero,
)

FEASIBLE, INFEASIBLE, STUCK = range(3)
# Narrowing a continuous interval costs pivots, so it must take off a real share. A sliver would
# make the shares in the fees' cuts too steep to pivot on.
WORTHWHILE_SHARE = 0.9
SLIVER = 1e-7
# The root drops its fixed variables once no more than this share is left.
DROPPING_SHARE = 0.3
# After this many pivots that gain nothing, costs are perturbed by a share of the relaxed one. The
# share grows while the stall lasts, since too small a change is lost in the ratio test's ties.
STALLED_TURNS, LEAST_PERTURBATION, MOST_PERTURBATION = 12, 1e-9, 1e-3


@inline_ir
def relax(row: RowState, node: Node, cuts: Cuts, lp: Tableau) -> int:
    """Pivot until the relaxed answer meets every known cut and rule, and bound the node.

    Each pivot raises the cost, so a node that cannot beat the cutoff is given up half way.
    """
    if not _propagate(row.goal, node):
        return INFEASIBLE
    follow_bounds(lp)
    if node.at.depth == 0:
        _drop_fixed_moves(node, cuts, lp)
    at, ceiling, earlier_cost = node.at, row.goal.cutoff, lp.state.objective
    # Drift can seem to break a tight cut, or the other side of an equality. No pivot mends that, so
    # no more cuts are taken once a violation so slight is stuck or has stalled.
    perturbation, violation, takes_cuts = LEAST_PERTURBATION, 0.0, True
    for turn in range(2000 + 50 * lp.state.columns):
        if lp.state.rows == len(lp.basic) or not make_room(cuts, lp) or is_overdue(row, turn):
            break
        if turn % STALLED_TURNS == STALLED_TURNS - 1:
            if lp.state.objective <= (1 + 1e-12) * earlier_cost:
                perturb(lp, perturbation * max(earlier_cost, 1e-3 * row.goal.cutoff))
                perturbation = min(10 * perturbation, MOST_PERTURBATION)
                takes_cuts &= violation > BOUND_TOLERANCE
            earlier_cost = lp.state.objective
        is_beaten, leaving, violation = lp.state.objective > ceiling, NONE, 0.0
        if not is_beaten:
            leaving, violation = most_violated_bound(lp)
        if not is_beaten and leaving == NONE:
            snap_to_bounds(lp)
            cut = find_violated_cut(row, node, cuts) if takes_cuts else NO_CUT
            if cut != NO_CUT:
                violation = violation_of(cuts, node, cut)
                leaving = add_cut(lp, cuts.coefficients[cut], cut)
        if leaving == NONE:
            find_multipliers(lp, lp.reduced, 1.0)
        elif pivot_out(lp, leaving, violation):
            continue
        bound = _lagrangian_bound(node, cuts, lp, 1.0 if leaving == NONE else 0.0)
        if leaving != NONE:
            if bound > 0 or lp.basic[leaving] != NONE or violation > BOUND_TOLERANCE:
                return INFEASIBLE if bound > 0 else STUCK
            lp.state.rows, takes_cuts = leaving, False
            continue
        at.dual_bound, at.bound = bound, max(at.bound, bound)
        if not is_beaten or bound >= ceiling:
            return FEASIBLE
        ceiling = np.inf  # the tableau has drifted
    return STUCK


@inline
def _lagrangian_bound(node: Node, cuts: Cuts, lp: Tableau, cost_weight: float) -> float:
    """The bound of the tight cuts, which holds whatever their multipliers are.

    Fills `node.reduced` and `node.at.charge`. With no weight on costs, a positive bound proves
    that the node is empty. Every term is rounded down, as no variable is negative: so vast bounds
    can weaken the result, but not falsify it.
    """
    reduced, bound, charge, cost_weight = node.reduced, 0.0, 0.0, (1 - ROUNDING) * cost_weight
    for at in range(0, node.size.columns, LANES):
        store(reduced, at, cost_weight * vector_at(node.cost, at))
    for row in range(lp.state.rows):
        cut, multiplier = lp.cuts[row], lp.multipliers[row]
        coefficients, side = cuts.coefficients[cut], cuts.sides[cut]
        if side.is_of_fees:
            charge += multiplier * coefficients[COUNT]
        elif multiplier > 0:
            bound += multiplier * (side.least - side.error)
            for at in range(0, node.size.columns, LANES):
                term = multiplier * vector_at(coefficients, at)
                store(reduced, at, vector_at(reduced, at) - (term + ROUNDING * abs(term)))
    # Each move pays its own fee here, in place of the variables that sum them.
    reduced[COUNT], reduced[SURCHARGES] = reduced[COUNT] - (1 + ROUNDING) * charge, 0.0
    node.at.charge, sums = charge, zeros(LANES)
    for at in range(0, node.size.columns, LANES):
        at_low = vector_at(reduced, at) * vector_at(node.low, at)
        at_high = vector_at(reduced, at) * vector_at(node.high, at)
        fee = charge * vector_at(node.counts, at) + cost_weight * vector_at(node.surcharge, at)
        sums += minimum(at_low + fee * vector_at(node.on, at), at_high + fee)
    bound += total(sums)
    return bound if np.isfinite(bound) else -np.inf


@inline
def _round_down(first: Vector, amount: Vector) -> Vector:
    steps = np.floor(amount - first + 0.5)
    steps = where(first + steps > amount, steps - 1.0, steps)
    return where(first > 0.0, where(steps < 0.0, 0.0, first + steps), amount)


@inline
def fix_by_reduced_cost(node: Node, goal: Record) -> None:
    """Rule out the values at which the dual bound would pass the cutoff."""
    slack, all_are_full = goal.cutoff - node.at.dual_bound, 1.0 * (node.at.partials_left == 0)
    for at in range(0, node.size.columns, LANES):
        reduced, first = vector_at(node.reduced, at), vector_at(node.first, at)
        low, high, on = vector_at(node.low, at), vector_at(node.high, at), vector_at(node.on, at)
        # An undecided move adds `in_bound` to the bound, and has `spare` left if it is made.
        fee = node.at.charge * vector_at(node.counts, at) + vector_at(node.surcharge, at)
        in_bound, is_undecided = minimum(fee + reduced * high, 0.0), on < 1.0
        spare = slack + where(is_undecided, in_bound - fee - minimum(reduced * high, 0.0), 0.0)
        least_use = where(first > 0.0, first, all_are_full * high)
        is_off = is_undecided & (spare <= maximum(reduced, 0.0) * least_use)
        on = where(~is_off & (in_bound <= -slack), 1.0, on)

        width = spare / abs(reduced) + SLIVER
        narrows = width < where(first > 0.0, 1.0, WORTHWHILE_SHARE) * (high - low)
        lowered = minimum(_round_down(first, low + width), high)
        raised = where(first > 0.0, _round_down(first, high - np.floor(width) + 0.5), high - width)
        store(node.high, at, where(is_off, 0.0, where(narrows & (reduced > 0.0), lowered, high)))
        is_raised = narrows & (reduced < 0.0) & (on > 0.0)
        store(node.low, at, where(is_raised, maximum(raised, low), low))
        store(node.on, at, on)


@inline
def _propagate(goal: Record, node: Node) -> bool:
    """Draw the consequences of the moves that are on. False if they contradict the rules."""
    moves, at, partials, is_possible = node.moves, node.at, 0, True
    node.high[SHORTFALL] = min(node.high[SHORTFALL], 2 * goal.best_cost)
    at.count_on = at.surcharge_on = spent = 0.0
    for move in node.support[: list_nonzero(node, node.on)]:
        node.low[move] = max(node.low[move], node.first[move])
        is_possible &= 0 < node.high[move] >= node.low[move]
        at.count_on += node.counts[move]
        at.surcharge_on += node.surcharge[move]
        spent += node.cost[move] * node.low[move] + node.surcharge[move]
        partials += not node.first[move] and node.high[move] < 1
        for direction in (-1, 1):
            other = np.int64(move) + direction
            while moves[other].feature == moves[move].feature:
                node.high[other], other = 0.0, other + direction
    if goal.has_steps:
        _keep_affordable_steps(node, (1 + 1e-9) * goal.cutoff - spent)
    at.partials_left = goal.partials - partials if goal.partials >= 0 else -1
    # With no change left no other move may count, and with no partial one each runs to its end.
    most_count = 0.0 if at.count_on == node.high[COUNT] else 1.0
    least_end = 1.0 if at.partials_left == 0 else 0.0
    for first in range(0, node.size.columns, LANES):
        high, is_on = vector_at(node.high, first), vector_at(node.on, first) > 0.0
        is_short = (vector_at(node.first, first) <= 0.0) & (high < least_end)
        high = where(~is_on & (is_short | (vector_at(node.counts, first) > most_count)), 0.0, high)
        store(node.high, first, high)
        store(node.share, first, where(~is_on & (high > 0.0), 1.0 / high, 0.0))
    for move in node.support[: list_nonzero(node, node.on) if at.partials_left == 0 else 0]:
        if not node.first[move] and node.high[move] == 1:
            node.low[move] = 1.0
    return is_possible and at.count_on <= node.high[COUNT] and not 0 <= goal.partials < partials


@inline
def _keep_affordable_steps(node: Node, budget: float) -> None:
    """Cut each discrete variable to what the budget pays for. No fee in `COUNT` is paid yet.

    Reduced costs miss this, as the relaxation can make up for a dear step with a part of another.
    """
    node.low[COUNT] = max(node.low[COUNT], node.at.count_on)
    budget -= node.cost[COUNT] * node.low[COUNT]
    next_fee = node.cost[COUNT] * (node.low[COUNT] == node.at.count_on)
    for at in range(0, node.size.columns, LANES):
        first, low = vector_at(node.first, at), vector_at(node.low, at)
        fee = next_fee * vector_at(node.counts, at) + vector_at(node.surcharge, at)
        spare = budget - where(vector_at(node.on, at) > 0.0, 0.0, fee)
        most = maximum(_round_down(first, low + spare / vector_at(node.cost, at)), low)
        high = vector_at(node.high, at)
        store(node.high, at, where((first > 0.0) & (most < high), most, high))


@inline
def _drop_fixed_moves(node: Node, cuts: Cuts, lp: Tableau) -> None:
    """Close up the variables that are left. No node may be open."""
    count = 0
    for at in range(0, lp.state.columns, LANES):
        count += count_bits(pack(vector_at(lp.high, at) > 0.0))
    if count + LANES > DROPPING_SHARE * lp.state.columns:
        return
    for at in range(0, lp.state.columns, LANES):
        store(lp.ratios, at, vector_at(lp.high, at) + vector_at(lp.width, at))
    kept = node.support[: list_nonzero(node, lp.ratios)]
    lp.state.columns = FIRST_MOVE + len(kept) + -(FIRST_MOVE + len(kept)) % LANES
    for lines in (
        node.lines,
        lp.lines[: N_VECTORS + lp.state.rows],
        cuts.coefficients[: cuts.size.count],
    ):
        _close_up(lines, kept, lp.state.columns)
    for position, move in enumerate(kept):
        node.moves[FIRST_MOVE + position] = node.moves[move]
        for row in range(lp.state.rows):
            if lp.basic[row] == move:
                lp.basic[row] = FIRST_MOVE + position
    for position in range(FIRST_MOVE + len(kept), lp.state.columns + 1):
        node.moves[position] = node.moves[COUNT]


@inline
def _close_up(lines: Floats, kept: Ints, end: int) -> None:
    for number in range(len(lines)):
        moves = lines[number][FIRST_MOVE:end]
        for position in range(len(moves)):
            moves[position] = lines[number, kept[position]] if position < len(kept) else 0.0
