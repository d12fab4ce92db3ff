"""A row's way in and out: the root of its tree, and its answer."""

import numpy as np

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Record, Records
from optworkers.counterfactual.models.packed_network import feed_inputs, forward
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    FIRST_MOVE,
    ON,
    ROUNDING,
    SHORTFALL,
    UNDECIDED,
    LpNode,
    MoveSpace,
    Requirement,
    RowBatch,
    RowState,
    live_variables,
    requirement_at,
)

LARGEST_SHORTFALL = 1e9


@subroutine
def set_targets(requirements: Requirement, goal: Record, inputs: Floats, targets: Floats) -> bool:
    """Feed the row to each network. False if a target is impossible on its face."""
    goal.tolerance, is_possible = np.inf, True
    for at in range(len(targets)):
        network, work, origin, target = requirement_at(requirements, at)
        lower, upper, target.tolerance = targets[at, 0], targets[at, 1], targets[at, 2]
        target.lower, target.upper, target.sense = lower, upper, 1.0
        goal.tolerance = min(goal.tolerance, target.tolerance)
        is_possible &= lower <= upper and lower < np.inf and upper > -np.inf
        feed_inputs(network, work, inputs, origin)
        if upper < np.inf:
            goal.partials = -1
        if goal.shortfall_unit:
            copy_into(work.preactivations, origin)
            score = forward(network, work)
            goal.shortfall_unit = max(lower - score, score - upper, 1e3 * target.tolerance)
    return is_possible


@subroutine
def start_row(
    space: MoveSpace, moves: Records, row: RowState, node: LpNode, batch: RowBatch, task: int
) -> None:
    """Set the goal and the root. To seek the reach, moves are free and the row's miss costs 1."""
    goal, orders, values, inputs = row.goal, batch.orders, batch.rows[task], batch.inputs[task]
    goal.best_cost, goal.lost_bound, goal.cutoff = np.inf, np.inf, batch.tasks[task].cutoff
    goal.rounds = goal.lost_nodes = goal.failed_repairs = goal.next_repair = 0
    goal.partials, goal.shortfall_unit, goal.magnitude = orders.partials, orders.seeks_reach, 0.0
    for column in range(len(inputs)):
        goal.magnitude += abs(inputs[column]) * space.inputs[column].magnitude
    for which in range(len(row.excluded)):
        copy_into(row.excluded[which], batch.excluded[task, which])
    for side in range(len(row.sides)):
        magnitude = 0.0
        for feature in range(len(values)):
            term = abs(row.terms[side, feature] * values[feature])
            magnitude += term if term > 0 else 0.0  # an empty cell has none
        row.sides[side].least, row.sides[side].magnitude = batch.least[task, side], magnitude

    _list_moves(space, moves, row, node, values, batch, task)
    for variable in (COUNT, SHORTFALL):
        node.low[variable] = node.value[variable] = 0.0
        node.live[variable], node.state[variable] = variable, ON
    moves[COUNT].cost, node.high[COUNT] = goal.sparsity, goal.max_changes
    moves[SHORTFALL].cost, node.high[SHORTFALL] = 1.0, LARGEST_SHORTFALL * orders.seeks_reach
    dearest = 0.0
    for variable in live_variables(node):
        dearest += moves[variable].cost * node.high[variable]
    goal.cutoff = min(1.001 * dearest + 1e-9, goal.cutoff)
    node.at.bound, node.at.open_bound, node.at.rounds, node.at.stack_top = 0.0, np.inf, 0, 0


@inline_ir
def _list_moves(
    space: MoveSpace,
    moves: Records,
    row: RowState,
    node: LpNode,
    values: Floats,
    batch: RowBatch,
    task: int,
) -> None:
    """Make live each move that has room, as far as the cutoff can pay for."""
    goal, lows, highs, prices = row.goal, batch.low[task], batch.high[task], batch.prices[task]
    is_counted = goal.sparsity > 0 or len(row.excluded) > 0 or goal.max_changes < len(values)
    count, budget = FIRST_MOVE, (1 + 1e-9) * goal.cutoff - goal.sparsity
    for at in range(FIRST_MOVE, len(moves)):
        move, high = moves[at], 1.0
        feature, column = space.features[move.feature], space.inputs[move.column]
        start, price = values[move.feature], prices[move.feature]
        if move.heading == 0:
            level = move.column - feature.first_input
            if level == start or not lows[move.feature] <= level <= highs[move.feature]:
                continue
            move.vacated = feature.first_input + int(start)
            move.unit, move.change = 1.0, level - start
        else:
            end = highs[move.feature] if move.heading > 0 else lows[move.feature]
            if move.heading * (end - start) * price > budget:
                end = start + move.heading * budget / price
            move.change = end - start
            if not move.heading * move.change > 0:
                continue
            if move.is_discrete:
                high = _count_steps(move, feature, start, end, space.codes, row.barred[at])
            move.unit = move.change
        vacated = space.inputs[move.vacated]
        move.cost = price if feature.is_nominal else price * abs(move.change)
        move.size = (column.size + vacated.size) * abs(move.unit)
        move.magnitude = (column.magnitude + vacated.magnitude) * abs(move.unit)
        move.is_counted = is_counted
        node.low[at], node.high[at], node.value[at], node.state[at] = 0.0, high, 0.0, UNDECIDED
        node.live[count] = at
        count += high > 0
    node.at.n_live = count


@inline
def _multiple_past(feature: Record, value: float, heading: float) -> float:
    """The first multiple of the feature's step that lies beyond a value, in steps from zero."""
    multiple = np.rint(value * feature.denominator / feature.numerator)
    is_beyond = heading * (multiple * feature.numerator / feature.denominator - value) > 0
    return multiple if is_beyond else multiple + heading


@inline
def _count_steps(
    move: Record, feature: Record, start: float, end: float, codes: Floats, barred: Floats
) -> float:
    """Lay a discrete move out in steps, and return its upper bound."""
    heading, step = float(move.heading), feature.numerator / feature.denominator
    # A multiple that only rounding sets apart from the row's value is no change.
    first = _multiple_past(feature, start + heading * min(ROUNDING * abs(start), step / 4), heading)
    further_steps = heading * (_multiple_past(feature, end, heading) - first) - 1
    distance = heading * (first * feature.numerator / feature.denominator - start)
    move.first, move.change = distance / step, heading * step
    if further_steps == 0:  # a lone step can be tiny, so it is its own unit
        move.first, move.change = 1.0, heading * distance
    for code in range(len(barred)):
        barred[code] = move.first + heading * (codes[move.feature, code] - first)
    return move.first + further_steps if further_steps >= 0 else 0.0


@subroutine
def write_answer(
    space: MoveSpace, moves: Records, best: Floats, batch: RowBatch, task: int
) -> None:
    answer = batch.answers[task]
    for at in range(FIRST_MOVE, len(best)):
        if best[at] == 0:
            continue
        move = moves[at]
        feature, start = space.features[move.feature], answer[move.feature]
        low, high = batch.low[task, move.feature], batch.high[task, move.feature]
        value = start + move.change * best[at]
        if move.is_discrete:
            multiple = np.rint(value * feature.denominator / feature.numerator)
            value = multiple * feature.numerator / feature.denominator + 0.0
        elif move.change * best[at] in (low - start, high - start):
            value = high if move.heading > 0 else low
        answer[move.feature] = min(max(value, low), high)
