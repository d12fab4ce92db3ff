"""A row's way in and out: the root of its tree, and its answer."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import LANES, WORD, copy_into, nonzero_bits, vector_at
from optworkers._jit.decorators import inline, inline_fastmath, subroutine
from optworkers._jit.simd import lowest, lowest_bit, minimum, store, total, where, zeros
from optworkers._util.arrays import Floats, Ints, Record, Records
from optworkers.counterfactual.models.packed_network import (
    POINTS_AT_ONCE,
    InputWeights,
    feed_rows,
)
from optworkers.counterfactual.problem import Instances, Limits
from optworkers.counterfactual.problem.moves import SWITCH, Moves, nearest_multiple, offer
from optworkers.counterfactual.solvers.backend import Attempts
from optworkers.counterfactual.solvers.branch_cut.points import copy_places
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    FIRST_MOVE,
    SHORTFALL,
    SURCHARGES,
    Node,
    RowState,
    Scores,
)

LARGEST_SHORTFALL = 1e9


class Template(NamedTuple):
    """What the roots of all rows share."""

    table: Moves
    moves: Records  # by variable
    counts: Floats  # by variable
    varying: Ints  # the constraint and the input of each of `Limits.factors`
    weights: InputWeights
    magnitudes: Floats  # the most that one unit of each input adds to the terms of a score
    inputs: Floats  # these two are room for `feed_rows`
    origins: Floats


class RowBatch(NamedTuple):
    instances: Instances
    inputs: Floats  # the rows, encoded
    attempts: Attempts  # when seeking the reach, a bound is a distance in score
    costs: Floats
    orders: Record


@subroutine
def start_row(
    template: Template, scores: Scores, row: RowState, node: Node, batch: RowBatch
) -> bool:
    """Set the goal and the root. False if a target is impossible on its face.

    To seek the reach, moves are free, and the target moves twice as far from the row. A point on
    the real edge then costs 1, and the row 2. Otherwise every relaxed answer that reaches the edge
    would cost 0, and nothing would steer the search.
    """
    goal, orders, limits = row.goal, batch.orders, batch.instances.limits
    inputs, at = batch.inputs[goal.row], node.at
    goal.best_cost = goal.lost_bound = np.inf
    goal.cutoff = (1 - goal.gap) * batch.instances.ceiling[goal.row]
    goal.rounds = goal.lost_nodes = goal.failed_repairs = goal.next_repair = 0
    goal.partials, goal.shortfall_unit = orders.partials, orders.seeks_reach
    goal.magnitude = _magnitude(inputs, template.magnitudes)
    _set_sides(template, row, limits, inputs)
    at.bound, at.open_bound, at.rounds, at.depth = 0.0, np.inf, 0, 0
    at.has_exclusions = row.excluded.shape[1] > 0

    if goal.row % POINTS_AT_ONCE == 0:
        feed_rows(template.weights, batch.inputs[goal.row :], template.inputs, template.origins)
    copy_places(scores, template.origins[goal.row % POINTS_AT_ONCE], scores.origin)
    _list_moves(template, node, limits, goal)
    node.cost[SHORTFALL], node.high[SHORTFALL] = 1.0, LARGEST_SHORTFALL * orders.seeks_reach
    goal.cutoff = min(1.001 * _split_fees(template, node, goal) + 1e-9, goal.cutoff)
    return _set_targets(scores, goal, batch.instances)


@inline_fastmath
def _magnitude(values: Floats, weights: Floats) -> float:
    magnitude = 0.0
    for i in range(len(values)):
        magnitude += abs(values[i] * weights[i])
    return magnitude


@inline
def _set_sides(template: Template, row: RowState, limits: Limits, inputs: Floats) -> None:
    for at, side in enumerate(row.sides):
        ends = limits.least if side.sign > 0 else limits.most
        side.least, row.magnitudes[at] = side.sign * ends[row.goal.row, side.constraint], 0.0
        for which, (constraint, column) in enumerate(template.varying):
            if constraint == side.constraint:
                row.terms[column, at] = side.sign * limits.factors[row.goal.row, which]
    for column in range(len(inputs) if len(row.sides) else 0):
        value, terms = inputs[column], row.terms[column]
        for at in range(len(terms)):
            row.magnitudes[at] += abs(value * terms[at])


@inline
def _set_targets(scores: Scores, goal: Record, instances: Instances) -> bool:
    goal.tolerance, is_possible = np.inf, True
    for at, target in enumerate(scores.targets):
        lower = target.factor * instances.lower[goal.row, at]
        upper = target.factor * instances.upper[goal.row, at]
        lower, upper = (lower, upper) if target.factor > 0 else (upper, lower)
        target.lower, target.upper, target.sense = lower, upper, 1.0
        target.tolerance = abs(target.factor) * instances.tolerance[goal.row, at]
        goal.tolerance = min(goal.tolerance, target.tolerance)
        is_possible &= lower <= upper and lower < np.inf and upper > -np.inf
        if upper < np.inf:
            goal.partials = -1
        if goal.shortfall_unit:
            score = target.factor * instances.scores[goal.row, at]
            goal.shortfall_unit = max(lower - score, score - upper, 1e3 * target.tolerance)
            target.lower, target.upper = lower + goal.shortfall_unit, upper - goal.shortfall_unit
    return is_possible


@inline
def _list_moves(template: Template, node: Node, limits: Limits, goal: Record) -> None:
    """Give each move its room, as far as the cutoff can pay for. Its whole fee is a surcharge."""
    table, row, cutoff = template.table, np.uint64(goal.row), (1 + 1e-9) * goal.cutoff
    copy_into(node.moves[: len(template.moves)], template.moves)
    for number in range(np.uint64(len(table.feature))):
        at, step = number + np.uint64(FIRST_MOVE), table.step[number]
        shift, nearest, furthest, price, fee = offer(table, limits, row, number)  # type: ignore[arg-type]
        if fee + price * furthest > cutoff:
            furthest = (cutoff - fee) / price if fee + price * nearest < cutoff else 0.0
        unit, first, high = furthest, 0.0, 1.0
        if step > 0 and furthest > 0:
            further_steps = np.rint((furthest - nearest) / step)
            unit = step if further_steps > 0 else nearest  # a lone step can be tiny
            first = nearest / unit
            high = first + further_steps
        if table.sense[number] == SWITCH:
            node.moves[at].vacated, shift = table.column[number] - int(shift), 1.0
        node.moves[at].unit, node.cost[at], node.surcharge[at] = shift * unit, price * unit, fee
        node.first[at], node.high[at] = first, high * (furthest > 0)


@inline
def _split_fees(template: Template, node: Node, goal: Record) -> float:
    """Let `COUNT` carry what all fees have in common. Returns the cost of everything at once."""
    lowest_fees, negated_highest, dearest = zeros(LANES) + np.inf, zeros(LANES), zeros(LANES)
    for variable in (COUNT, SURCHARGES):
        node.cost[variable] = node.high[variable] = 0.0
    for at in range(0, len(template.moves), LANES):
        fee, high = vector_at(node.surcharge, at), vector_at(node.high, at)
        counts = (high > 0.0) & (vector_at(template.counts, at) > 0.0)
        lowest_fees = minimum(where(counts, fee, np.inf), lowest_fees)
        dearest += fee + vector_at(node.cost, at) * high
    least_fee = lowest(lowest_fees) if lowest(lowest_fees) < np.inf else 0.0
    count_matters = 1.0 * (least_fee > 0 or goal.is_capped)
    for at in range(0, len(template.moves), LANES):
        counts, has_room = vector_at(template.counts, at), vector_at(node.high, at) > 0.0
        surcharge = where(has_room, vector_at(node.surcharge, at) - least_fee * counts, 0.0)
        negated_highest = minimum(0.0 - surcharge, negated_highest)
        store(node.surcharge, at, surcharge)
        store(node.counts, at, count_matters * counts)
        store(node.on, at, zeros(LANES))
    node.on[:FIRST_MOVE], node.first[COUNT] = 1.0, 1.0
    node.cost[COUNT], node.high[COUNT] = least_fee, goal.max_changes
    node.cost[SURCHARGES] = -lowest(negated_highest)
    node.high[SURCHARGES] = len(template.moves) * (node.cost[SURCHARGES] > 0)
    return total(dearest)


@subroutine
def write_answer(table: Moves, best: Floats, low: Floats, high: Floats, answer: Floats) -> None:
    """The answer holds the row."""
    for first in range(0, len(table.feature), WORD):
        bits = nonzero_bits(best, first, len(table.feature))
        while bits:
            move, bits = first + lowest_bit(bits), bits & (bits - 1)
            feature, sense = table.feature[move], table.sense[move]
            least = max(low[feature], table.lowest[move])
            most = min(high[feature], table.highest[move])
            end, value = most if sense > 0 else least, answer[feature] + sense * best[move]
            if table.step[move] > 0:
                value = nearest_multiple(value, table.numerator[move], table.denominator[move])
            elif best[move] == abs(end - answer[feature]):
                value = end
            answer[feature] = min(max(value, least), most)
