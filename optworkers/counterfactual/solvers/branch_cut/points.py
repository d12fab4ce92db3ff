"""The scores, slopes and cost of a point, which gives an amount for each move.

The moves that the point uses must be listed by `find_support`. Its *deficit* is the sum of the
distances by which its scores miss their edges; where none does, it is minus the least clearance.
"""

import numpy as np

from optworkers._jit.arrays import LANES, clear, vector_at
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._jit.simd import multiply_add, store, total, zeros
from optworkers._util.arrays import Floats, Ints, Record, Records
from optworkers.counterfactual.models.packed_network import backward, forward, places_of
from optworkers.counterfactual.solvers.branch_cut.state import (
    ROUNDING,
    Node,
    RowState,
    Scores,
    fee_of,
    round_down,
    used_moves,
)

# A constraint may be missed by these shares of all its terms, and of those of continuous moves.
# The second absorbs the simplex's drift, and is a tenth of what the action space allows.
SLACK, CONTINUOUS_SLACK = 1e-14, 1e-10


@inline
def copy_places(scores: Scores, source: Floats, to: Floats) -> None:
    for at in range(0, len(scores.networks.to_output), LANES):
        store(to, at, vector_at(source, at))


@inline
def add_move(scores: Scores, move: Record, amount: float, to: Floats) -> None:
    joined, vacated = scores.from_inputs[move.column], scores.from_inputs[move.vacated]
    for at in range(0, min(len(joined), len(scores.networks.to_output)), LANES):
        edge = vector_at(joined, at) - vector_at(vacated, at)
        store(to, at, multiply_add(move.unit * amount, edge, vector_at(to, at)))


@inline
def feed_moves(scores: Scores, moves: Records, used: Ints, point: Floats, to: Floats) -> None:
    """Set what the row and the point's moves feed to each place."""
    copy_places(scores, scores.origin, to)
    for move in used:
        add_move(scores, moves[move], point[move], to)


@subroutine
def evaluate(scores: Scores, moves: Records, used: Ints, point: Floats) -> float:
    """Score the point on every network, and return its deficit."""
    feed_moves(scores, moves, used, point, scores.outputs)
    for at, target in enumerate(scores.targets):
        target.score = forward(scores.networks, at, scores.outputs)
    return find_deficit(scores.targets)


@inline
def miss_of(target: Record) -> float:
    return target.lower - target.score if target.sense > 0 else target.score - target.upper


@inline
def find_deficit(targets: Records) -> float:
    deficit, worst = 0.0, 0
    for at in range(len(targets)):
        miss = miss_of(targets[at])
        targets[at].is_binding = miss > targets[at].tolerance
        deficit += miss if targets[at].is_binding else 0.0
        worst = at if miss > miss_of(targets[worst]) else worst
    targets[worst].is_binding = True
    return deficit or miss_of(targets[worst])


@inline
def _slope(scores: Scores, column: int, start: int, end: int) -> float:
    """Of a score by one input, through some places."""
    weights, sums = scores.from_inputs[column], zeros(LANES)
    for at in range(start, end, LANES):
        sums = multiply_add(vector_at(weights, at), vector_at(scores.sensitivity, at), sums)
    return total(sums)


@subroutine
def add_gains(scores: Scores, at: int, moves: Records, wanted: Floats, gains: Floats) -> None:
    """Add how fast each move brings one score to its edge, at the last point evaluated.

    It passes over the moves that have 0 in `wanted`.
    """
    backward(scores.networks, at, scores.outputs, scores.sensitivity)
    start, end = places_of(scores.networks, at)
    end = min(end, scores.from_inputs.shape[1])
    # A feature's two directions share their input, and its switches the one that they vacate.
    column, slope, vacated, vacated_slope, sense = -1, 0.0, -1, 0.0, scores.targets[at].sense
    for index in range(np.uint64(len(moves))):
        move = moves[index]
        if wanted[index] > 0:
            if move.column != column:
                column, slope = move.column, _slope(scores, move.column, start, end)
            if move.vacated != vacated:
                vacated, vacated_slope = move.vacated, _slope(scores, move.vacated, start, end)
            gains[index] += sense * move.unit * (slope - vacated_slope)


@inline
def clear_variables(node: Node, values: Floats) -> None:
    for at in range(0, node.size.columns, LANES):
        store(values, at, zeros(LANES))


@inline_ir
def find_gains(scores: Scores, node: Node, first: int, end: int, gains: Floats) -> None:
    """How fast some moves cut the deficit of the point that was last evaluated."""
    clear(gains[first:end])
    for at, target in enumerate(scores.targets):
        if target.is_binding:
            add_gains(scores, at, node.moves[first:end], node.high[first:], gains[first:])


@inline
def score_error(node: Node, point: Floats, goal: Record, target: Record) -> float:
    """How far beyond its tolerance rounding may have taken a score that was computed at the point.

    This is zero unless the row or the point is vast.
    """
    magnitude = goal.magnitude
    for move in used_moves(node):
        magnitude += node.moves[move].magnitude * abs(node.moves[move].unit) * point[move]
    return max(ROUNDING * magnitude - target.tolerance, 0.0)


@inline
def term_of(row: RowState, side: int, move: Record) -> float:
    """What a unit of a move adds to one side of a constraint."""
    return move.unit * (row.terms[move.column, side] - row.terms[move.vacated, side])


@inline
def find_surplus(row: RowState, node: Node, point: Floats) -> None:
    """By how much the point clears each side of the constraints, with its slack for rounding."""
    surplus = row.surplus
    for side in range(len(surplus)):
        surplus[side] = SLACK * row.magnitudes[side] - row.sides[side].least
    for move in node.support[: node.at.n_support if len(surplus) else 0]:
        own, slack = node.moves[move], SLACK if node.first[move] else CONTINUOUS_SLACK
        joined, vacated, amount = (
            row.terms[own.column],
            row.terms[own.vacated],
            own.unit * point[move],
        )
        for side in range(len(surplus)):
            term = amount * (joined[side] - vacated[side])
            surplus[side] += term + abs(term) * slack


@inline
def cost_of(node: Node, point: Floats) -> tuple[float, float]:
    """And how many changes count."""
    cost = count = 0.0
    for move in used_moves(node):
        cost += node.cost[move] * point[move] + fee_of(node, move)
        count += node.counts[move]
    return cost, count


@inline
def allowance_of(excluded: np.ndarray) -> int:
    """How many features of an excluded set an answer may change."""
    count = -1
    for is_member in excluded:
        count += is_member
    return count


@inline
def _obeys_rules(row: RowState, node: Node, point: Floats) -> bool:
    feature, obeys = -1, True
    for move in used_moves(node):
        obeys &= node.moves[move].feature != feature
        obeys &= round_down(node.first[move], point[move]) == point[move]
        feature = node.moves[move].feature
    for which in range(row.excluded.shape[1]):
        excluded, changes = row.excluded[row.goal.row, which], 0
        for move in used_moves(node):
            changes += excluded[node.moves[move].feature]
        obeys &= changes <= allowance_of(excluded)
    find_surplus(row, node, point)
    for surplus in row.surplus:
        obeys &= surplus >= 0
    return obeys


@inline
def update_incumbent(targets: Records, row: RowState, node: Node, point: Floats) -> bool:
    """Make the point just evaluated the incumbent, if it is valid and the cheapest so far."""
    goal, (cost, count) = row.goal, cost_of(node, point)
    for target in targets:
        miss = max(target.lower - target.score, target.score - target.upper)
        if not miss <= target.tolerance:
            cost += miss / goal.shortfall_unit
    if not (cost < goal.best_cost and count <= goal.max_changes and _obeys_rules(row, node, point)):
        return False
    clear(row.best)
    for move in used_moves(node):
        row.best[node.moves[move].number] = abs(node.moves[move].unit) * point[move]
    # A reach is wanted to a share of the miss, and of the ground gained; and not past the edge.
    scale = min(cost - 1, abs(2 - cost) + 1e-5) if goal.shortfall_unit else cost
    cutoff = cost - goal.gap * scale - 1e-12 * cost if scale > 0 else 0.0
    goal.best_cost, goal.cutoff = cost, min(goal.cutoff, cutoff)
    return True
