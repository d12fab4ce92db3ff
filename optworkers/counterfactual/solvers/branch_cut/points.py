"""The scores, slopes and cost of a point, which gives an amount for each move.

The moves that the point uses must be listed by `find_support`. Its *deficit* is the sum of the
distances by which its scores miss their edges; where none does, it is minus the least clearance.
"""

import numpy as np

from optworkers._jit.arrays import add_scaled, clear, copy_into, dot
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Record, Records
from optworkers.counterfactual.models.packed_network import add_sources, backward, forward
from optworkers.counterfactual.solvers.branch_cut.state import (
    ROUNDING,
    LpNode,
    Requirement,
    RowState,
    live_moves,
    requirement_at,
    round_down,
    used_moves,
)

# A constraint may be missed by these shares of all its terms, and of those of continuous moves.
# The second absorbs the simplex's drift, and is a tenth of what the action space allows.
SLACK, CONTINUOUS_SLACK = 1e-14, 1e-10


@inline_ir
def feed_moves(
    requirement: Requirement, moves: Records, node: LpNode, point: Floats, preactivations: Floats
) -> None:
    """Set what the row and the point's moves contribute to each pre-activation."""
    work, count = requirement.work, 0
    for move in used_moves(node):
        amount = moves[move].unit * point[move]
        work.sources[count], work.amounts[count] = moves[move].column, amount
        work.sources[count + 1], work.amounts[count + 1] = moves[move].vacated, -amount
        count += 2 if moves[move].heading == 0 else 1
    copy_into(preactivations, requirement.origin)
    add_sources(preactivations, requirement.network.from_inputs, work, count)


@inline
def add_move(from_inputs: Floats, move: Record, amount: float, preactivations: Floats) -> None:
    add_scaled(preactivations, from_inputs[move.column], move.unit * amount)
    if move.heading == 0:
        add_scaled(preactivations, from_inputs[move.vacated], -move.unit * amount)


@subroutine
def evaluate(requirements: Requirement, moves: Records, node: LpNode, point: Floats) -> float:
    """Score the point on every network, and return its deficit."""
    for at in range(len(requirements.target)):
        requirement = requirement_at(requirements, at)
        feed_moves(requirement, moves, node, point, requirement.work.preactivations)
        requirement.target.score = forward(requirement.network, requirement.work)
    return find_deficit(requirements.target)


@inline
def miss_of(target: Record) -> float:
    return target.lower - target.score if target.sense > 0 else target.score - target.upper


@inline
def find_deficit(targets: Records) -> float:
    total, worst = 0.0, 0
    for at in range(len(targets)):
        miss = miss_of(targets[at])
        targets[at].is_binding = miss > targets[at].tolerance
        total += miss if targets[at].is_binding else 0.0
        worst = at if miss > miss_of(targets[worst]) else worst
    targets[worst].is_binding = True
    return total or miss_of(targets[worst])


@subroutine
def add_gains(
    requirements: Requirement, at: int, moves: Records, node: LpNode, gains: Floats
) -> None:
    """Add how fast each live move brings one score to its edge, at the last point evaluated."""
    network, work, _, target = requirement_at(requirements, at)
    backward(network, work)
    from_inputs, sensitivity = network.from_inputs, work.sensitivity
    # A feature's two directions share their input, and its switches the one that they vacate.
    column, slope, vacated, vacated_slope = -1, 0.0, -1, 0.0
    for index in live_moves(node):
        move = moves[index]
        if node.high[index] == node.value[index] == 0:  # ruled out in this very round
            continue
        if move.column != column:
            column, slope = move.column, dot(sensitivity, from_inputs[move.column])
        if move.heading == 0 and move.vacated != vacated:
            vacated, vacated_slope = move.vacated, dot(sensitivity, from_inputs[move.vacated])
        gains[index] += target.sense * move.unit * (slope - vacated_slope * (move.heading == 0))


@inline_ir
def find_gains(requirements: Requirement, moves: Records, node: LpNode, gains: Floats) -> None:
    """How fast each live move cuts the deficit of the point that was last evaluated."""
    clear(gains)
    for at in range(len(requirements.target)):
        if requirements.target[at].is_binding:
            add_gains(requirements, at, moves, node, gains)


@inline_ir
def gain_of(requirements: Requirement, move: Record) -> float:
    """As `find_gains`, for one move that is no switch."""
    gain = 0.0
    for at in range(len(requirements.target)):
        network, work, _, target = requirement_at(requirements, at)
        if target.is_binding:
            backward(network, work)
            gain += target.sense * dot(work.sensitivity, network.from_inputs[move.column])
    return gain * move.unit


@inline
def score_error(moves: Records, node: LpNode, point: Floats, goal: Record, target: Record) -> float:
    """How far beyond its tolerance rounding may have taken a score that was computed at the point.

    This is zero unless the row or the point is vast.
    """
    magnitude = goal.magnitude
    for move in used_moves(node):
        magnitude += moves[move].magnitude * point[move]
    return max(ROUNDING * magnitude - target.tolerance, 0.0)


@inline
def find_surplus(moves: Records, row: RowState, node: LpNode, point: Floats, side: int) -> float:
    """By how much the point clears one side of a constraint, with its slack for rounding."""
    total = SLACK * row.sides[side].magnitude - row.sides[side].least
    for move in used_moves(node):
        term = row.terms[side, moves[move].feature] * moves[move].change * point[move]
        total += term + abs(term) * (SLACK if moves[move].is_discrete else CONTINUOUS_SLACK)
    return total


@inline
def cost_of(moves: Records, node: LpNode, point: Floats, goal: Record) -> float:
    cost = 0.0
    for move in used_moves(node):
        cost += moves[move].cost * point[move] + goal.sparsity
    return cost


@inline
def is_barred(barred: Floats, move: int, amount: float) -> bool:
    found = False
    for code in range(barred.shape[1]):
        found |= barred[move, code] == amount
    return found


@inline
def allowance_of(excluded: np.ndarray) -> int:
    """How many features of an excluded set an answer may change."""
    count = -1
    for is_member in excluded:
        count += is_member
    return count


@inline_ir
def _obeys_rules(moves: Records, row: RowState, node: LpNode, point: Floats) -> bool:
    feature = -1
    for move in used_moves(node):
        if moves[move].feature == feature or is_barred(row.barred, move, point[move]):
            return False
        if round_down(moves[move], point[move]) != point[move]:
            return False
        feature = moves[move].feature
    for which in range(len(row.excluded)):
        changes = 0
        for move in used_moves(node):
            changes += row.excluded[which, moves[move].feature]
        if changes > allowance_of(row.excluded[which]):
            return False
    for side in range(len(row.sides)):
        if find_surplus(moves, row, node, point, side) < 0:
            return False
    return node.at.n_support <= row.goal.max_changes


@subroutine
def offer(targets: Records, moves: Records, row: RowState, node: LpNode, point: Floats) -> bool:
    """Make the point just evaluated the incumbent, if it is valid and the cheapest so far."""
    goal = row.goal
    cost = cost_of(moves, node, point, goal)
    for target in targets:
        miss = max(target.lower - target.score, target.score - target.upper)
        if not miss <= target.tolerance:
            cost += miss / goal.shortfall_unit
    if not (cost < goal.best_cost and _obeys_rules(moves, row, node, point)):
        return False
    clear(row.best)
    for move in used_moves(node):
        row.best[move] = point[move]
    # A reach is wanted to a share of the ground gained, however far off the target is.
    scale = min(cost, abs(1 - cost) + 1e-5) if goal.shortfall_unit else cost
    goal.best_cost = cost
    goal.cutoff = min(goal.cutoff, cost - goal.gap * scale - 1e-12 * cost)
    return True
