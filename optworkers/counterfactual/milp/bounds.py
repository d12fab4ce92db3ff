"""Linear and interval bounds on a network, over the part of a region that a budget can reach."""

from typing import NamedTuple

import numpy as np
from numba import uint64

from optworkers.arrays import Floats, Ints
from optworkers.compiled import REORDER_SUMS, kernel
from optworkers.counterfactual.milp.region import Region, affordable_changes
from optworkers.counterfactual.milp.task import MoveNetwork, Task

# The first rows of `Ranges.forms`; a row for each open move and each undecided ReLU follows.
CORNER, PLAIN_LOW, PLAIN_HIGH, FIRST_MOVE = 0, 1, 2, 3


class Ranges(NamedTuple):
    """Each node before its ReLU: `forms[CORNER]` plus a share in [0, 1] of each later row.

    Rows PLAIN_LOW and PLAIN_HIGH hold interval arithmetic, which is at times the tighter.
    """

    lower: Floats
    upper: Floats
    forms: Floats
    open_moves: Ints
    weights: Floats  # what it costs to use all of each open move
    items: Floats  # scratch for knapsacks: gains, and the cost and the places of a unit of each


def new_ranges(task: Task) -> Ranges:
    n_moves, n_nodes = task.network.direct.shape
    return Ranges(
        np.empty(n_nodes),
        np.empty(n_nodes),
        np.empty((FIRST_MOVE + n_moves + n_nodes, n_nodes)),
        np.empty(n_moves, np.int64),
        np.empty(n_moves),
        np.empty((3, n_moves)),
    )


@kernel(fastmath=REORDER_SUMS, inline="always")
def _add_row(target: Floats, source: Floats, row: int, factor: float, start: int, end: int) -> None:
    for node in range(uint64(start), uint64(end)):  # unsigned, so that the loop vectorizes
        target[node] += factor * source[row, node]


@kernel(fastmath=REORDER_SUMS, inline="always")
def _dot_row(values: Floats, source: Floats, row: int, start: int, end: int) -> float:
    total = 0.0
    for node in range(uint64(start), uint64(end)):
        total += values[node] * source[row, node]
    return total


@kernel(fastmath=REORDER_SUMS)
def forward(network: MoveNetwork, amounts: Floats, values: Floats) -> float:
    """The score; `values` receives each node before its ReLU."""
    direct, links, bias, starts, feeds_until = network
    for node in range(len(values)):
        values[node] = bias[node]
    for move in range(len(amounts)):
        if amounts[move] != 0:
            _add_row(values, direct, move, amounts[move], 0, len(values))
    for layer in range(len(feeds_until) - 1):
        for neuron in range(starts[layer], starts[layer + 1]):
            if values[neuron] > 0:
                _add_row(
                    values, links, neuron, values[neuron], starts[layer + 1], feeds_until[layer]
                )
    return values[-1]


@kernel(fastmath=REORDER_SUMS)
def linear_bound(
    network: MoveNetwork,
    sign: float,
    lower: Floats,
    upper: Floats,
    guide: Floats,
    effects: Floats,
    looseness: Floats,
) -> float:
    """A bound on `sign` times the score: the result plus `effects . (direct' amounts)`.

    An undecided ReLU is replaced from above by its chord, and from below by the piece that `guide`
    is on; `looseness` receives what each may add to the bound. With all three at one point's
    values, this is the tangent there.
    """
    _, links, bias, starts, feeds_until = network
    effects[-1] = sign
    constant = sign * bias[-1]
    for layer in range(len(feeds_until) - 2, -1, -1):
        for neuron in range(starts[layer], starts[layer + 1]):
            low, high = lower[neuron], upper[neuron]
            effect = looseness[neuron] = 0.0
            if high > 0:
                effect = _dot_row(effects, links, neuron, starts[layer + 1], feeds_until[layer])
            if low < 0 < high:
                slope = high / (high - low)
                looseness[neuron] = abs(effect) * slope * -low
                if effect > 0:
                    constant += looseness[neuron]
                    effect *= slope
                elif guide[neuron] <= 0:
                    effect = 0.0
            effects[neuron] = effect
            constant += effect * bias[neuron]
    return constant


@kernel(fastmath=REORDER_SUMS)
def slope_of(direct: Floats, move: int, effects: Floats) -> float:
    return _dot_row(effects, direct, move, 0, len(effects))


@kernel(fastmath=REORDER_SUMS)
def bound_nodes(task: Task, region: Region, budget: float, ranges: Ranges) -> int:
    """Fill `ranges` for the points within `budget` of the region's least cost.

    Returns the number of multiplications, roughly.
    """
    _, links, _, starts, feeds_until = task.network
    lower, upper, forms = ranges.lower, ranges.upper, ranges.forms
    n_open = _start_forms(task, region, ranges)
    n_forms = FIRST_MOVE + n_open
    places = affordable_changes(task, region, budget)
    work = n_forms * len(lower)
    for layer in range(len(feeds_until)):
        start, end, until = starts[layer], starts[layer + 1], feeds_until[layer]
        _bound_layer(task, region, ranges, start, end, n_open, n_forms, budget, places)
        earlier_forms = n_forms
        for neuron in range(start, end):
            low, high = lower[neuron], upper[neuron]
            if high <= 0 or until == 0:
                continue
            for node in range(uint64(end), uint64(until)):
                at_low, at_high = links[neuron, node] * max(low, 0.0), links[neuron, node] * high
                forms[PLAIN_LOW, node] += min(at_low, at_high)
                forms[PLAIN_HIGH, node] += max(at_low, at_high)
            slope = high / (high - low) if low < 0 else 1.0
            for row in range(earlier_forms):
                if row != PLAIN_LOW and row != PLAIN_HIGH and forms[row, neuron] != 0:
                    _add_row(forms[row], links, neuron, slope * forms[row, neuron], end, until)
            work += earlier_forms * (until - end)
            if low < 0:  # between two parallel lines, the chord and the one through the kink
                forms[n_forms] = 0.0
                _add_row(forms[n_forms], links, neuron, slope * -low, end, until)
                n_forms += 1
    return work


@kernel(fastmath=REORDER_SUMS)
def _start_forms(task: Task, region: Region, ranges: Ranges) -> int:
    direct, bias, forms = task.network.direct, task.network.bias, ranges.forms
    n_nodes, n_open = len(bias), 0
    for node in range(n_nodes):
        forms[CORNER, node] = bias[node]
    for move in range(len(region.low)):
        if region.low[move] > 0:
            _add_row(forms[CORNER], direct, move, region.low[move], 0, n_nodes)
    for node in range(n_nodes):
        forms[PLAIN_LOW, node] = forms[PLAIN_HIGH, node] = forms[CORNER, node]
    for move in range(len(region.low)):
        width = region.high[move] - region.low[move]
        if width > 0:
            for node in range(n_nodes):
                change = forms[FIRST_MOVE + n_open, node] = width * direct[move, node]
                forms[PLAIN_LOW, node] += min(change, 0.0)
                forms[PLAIN_HIGH, node] += max(change, 0.0)
            fee = 0.0 if region.paid[move] else task.fee
            ranges.open_moves[n_open] = move
            ranges.weights[n_open] = fee + width * task.moves.price[move]
            n_open += 1
    return n_open


@kernel(fastmath=REORDER_SUMS)
def _bound_layer(
    task: Task,
    region: Region,
    ranges: Ranges,
    start: int,
    end: int,
    n_open: int,
    n_forms: int,
    budget: float,
    places: int,
) -> None:
    lower, upper, forms, open_moves, weights, items = ranges
    feature, paid = task.moves.feature, region.paid
    for node in range(start, end):
        lower[node] = upper[node] = forms[CORNER, node]
    for row in range(FIRST_MOVE, n_forms):
        for node in range(uint64(start), uint64(end)):
            lower[node] += min(forms[row, node], 0.0)
            upper[node] += max(forms[row, node], 0.0)
    for node in range(start, end):
        for sign in (1.0, -1.0):
            if not lower[node] < 0 < upper[node]:
                break
            # One item for each feature, with the gain of its best move and the best rate of any.
            n_items, last_feature, counted, unpaid, spent = 0, -1, 0.0, 0, 0.0
            for place in range(n_open):
                gain, move = sign * forms[FIRST_MOVE + place, node], open_moves[place]
                if gain <= 0:
                    continue
                counted += gain
                cost_per_gain = weights[place] / gain
                spent += weights[place]
                if feature[move] == last_feature:
                    n_items -= 1
                    gain = max(gain, items[0, n_items])
                    cost_per_gain = min(cost_per_gain, items[1, n_items])
                else:
                    unpaid += not paid[move]
                items[0, n_items], items[1, n_items] = gain, cost_per_gain
                items[2, n_items] = 0.0 if paid[move] else 1 / gain
                n_items, last_feature = n_items + 1, feature[move]
            reached = _knapsack(items, 1, n_items, budget, spent > budget)
            if unpaid > places:
                reached = min(reached, _knapsack(items, 2, n_items, float(places), True))
            if sign > 0:
                upper[node] -= counted - reached
            else:
                lower[node] += counted - reached
        lower[node] = max(lower[node], forms[PLAIN_LOW, node])
        upper[node] = min(upper[node], forms[PLAIN_HIGH, node])


@kernel(inline="always")
def _knapsack(items: Floats, rates: int, count: int, capacity: float, is_tight: bool) -> float:
    """The most gain, in fractions, when `items[rates]` is the capacity that a unit of gain uses."""
    total = 0.0
    if not is_tight:
        for item in range(count):
            total += items[0, item]
        return total
    for _ in range(count):
        best, best_rate = 0, np.inf
        for item in range(count):
            if items[rates, item] < best_rate:
                best, best_rate = item, items[rates, item]
        if items[0, best] * best_rate > capacity:
            return total + capacity / best_rate
        total += items[0, best]
        capacity -= items[0, best] * best_rate
        items[rates, best] = np.inf
    return total
