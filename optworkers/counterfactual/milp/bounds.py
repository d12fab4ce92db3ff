"""Linear and interval bounds on a network, over the part of a region that a budget can reach."""

from typing import NamedTuple

import numpy as np

from optworkers.arrays import Floats, Ints
from optworkers.counterfactual.milp.region import Region, affordable_changes
from optworkers.counterfactual.milp.task import Task
from optworkers.counterfactual.wiring import (
    OUTPUT,
    Pass,
    Wiring,
    add_scaled,
    add_sources,
    aligned_zeros,
    copy_into,
    dot,
    feed_inputs,
    new_pass,
    step,
    vector_step,
)

# The first rows of `Ranges.forms`; a row for each open move and each undecided ReLU follows.
PLAIN_LOW, PLAIN_HIGH, CORNER, FIRST_MOVE = range(4)
GAIN, COST_RATE, PLACE_RATE = range(3)


class Ranges(NamedTuple):
    """Each neuron's level is `forms[CORNER]` plus a share in [0, 1] of each later row.

    The rows PLAIN_LOW and PLAIN_HIGH hold interval arithmetic, which is at times the tighter.
    """

    lower: Floats
    upper: Floats
    forms: Floats
    open_moves: Ints
    costs: Floats  # of using all of each open move
    items: Floats  # of a knapsack: gains, and the cost and the places that a unit of each takes
    work: Pass


def new_ranges(wiring: Wiring) -> Ranges:
    n_moves, width = wiring.from_inputs.shape
    return Ranges(
        np.zeros(width),
        np.zeros(width),
        aligned_zeros(FIRST_MOVE + n_moves + width, width),
        np.empty(n_moves, np.int64),
        np.empty(n_moves),
        np.empty((3, n_moves)),
        new_pass(wiring),
    )


@step
def linear_bound(
    wiring: Wiring, sign: float, lower: Floats, upper: Floats, work: Pass, looseness: Floats
) -> float:
    """A bound on `sign` times the score: the result plus `work.sensitivity` . direct levels.

    An undecided ReLU is replaced from above by its chord, and from below by the piece that
    `work.levels` is on; `looseness` receives what each may add to the bound. Where both ends are
    those levels, this is the tangent.
    """
    effects, constant = work.sensitivity, 0.0
    effects[OUTPUT] = sign
    for layer in range(len(wiring.spans) - 1, -1, -1):
        end = wiring.layer_starts[layer + 1]
        fed = effects[end : end + wiring.spans[layer]]
        for neuron in range(wiring.layer_starts[layer], end):
            low, high = lower[neuron], upper[neuron]
            effect = looseness[neuron] = 0.0
            if high > 0:
                effect = sign * wiring.to_output[neuron] + dot(fed, wiring.onward[neuron])
            if low < 0 < high:
                slope = high / (high - low)
                looseness[neuron] = abs(effect) * slope * -low
                if effect > 0:
                    constant += looseness[neuron]
                    effect *= slope
                elif work.levels[neuron] <= 0:
                    effect = 0.0
            effects[neuron] = effect
    return constant + dot(effects, wiring.bias)


@step
def bound_neurons(task: Task, region: Region, budget: float, ranges: Ranges) -> int:
    """Fill `ranges` for the points within `budget` of the region's least cost.

    Returns about how many multiplications that took.
    """
    starts, spans = task.wiring.layer_starts, task.wiring.spans
    n_open = _start_forms(task, region, ranges)
    n_forms = FIRST_MOVE + n_open
    places = affordable_changes(task, region, budget)
    multiplications = 0
    for layer in range(len(spans)):
        start, end = starts[layer], starts[layer + 1]
        _add_up_forms(ranges, start, end, n_forms)
        for neuron in range(start, end):
            if ranges.lower[neuron] < 0 < ranges.upper[neuron]:
                ranges.upper[neuron] -= _beyond(
                    task, region, ranges, neuron, 1.0, n_open, budget, places
                )
                ranges.lower[neuron] += _beyond(
                    task, region, ranges, neuron, -1.0, n_open, budget, places
                )
                multiplications += 100 * n_open
            ranges.lower[neuron] = max(ranges.lower[neuron], ranges.forms[PLAIN_LOW, neuron])
            ranges.upper[neuron] = min(ranges.upper[neuron], ranges.forms[PLAIN_HIGH, neuron])
        multiplications += n_forms * (end - start) * (spans[layer] // 2 + 8)
        if spans[layer] > 0:
            n_forms = _pass_on(task.wiring, ranges, layer, n_forms)
    return multiplications


@step
def _start_forms(task: Task, region: Region, ranges: Ranges) -> int:
    """What the moves add directly to each level. Returns how many are open."""
    forms, n_open = ranges.forms, 0
    plain_low, plain_high = forms[PLAIN_LOW], forms[PLAIN_HIGH]
    feed_inputs(task.wiring, ranges.work, region.low, forms[CORNER])
    copy_into(plain_low, forms[CORNER])
    copy_into(plain_high, forms[CORNER])
    for move in range(len(region.low)):
        width = region.high[move] - region.low[move]
        if width > 0:
            form, direct = forms[FIRST_MOVE + n_open], task.wiring.from_inputs[move]
            for place in range(len(form)):
                form[place] = width * direct[place]
            _widen(plain_low, plain_high, form, 0.0, 1.0)
            fee = 0.0 if region.paid[move] else task.fee
            ranges.open_moves[n_open] = move
            ranges.costs[n_open] = fee + width * task.moves.price[move]
            n_open += 1
    return n_open


@vector_step
def _widen(lower: Floats, upper: Floats, weights: Floats, least: float, most: float) -> None:
    """Add `weights` times a number in [least, most] to intervals."""
    for place in range(len(lower)):
        weight = weights[place]
        lower[place] += weight * (least if weight > 0 else most)
        upper[place] += weight * (most if weight > 0 else least)


@step
def _add_up_forms(ranges: Ranges, start: int, end: int, n_forms: int) -> None:
    lower, upper = ranges.lower[start:end], ranges.upper[start:end]
    copy_into(lower, ranges.forms[CORNER][start:end])
    copy_into(upper, lower)
    for row in range(FIRST_MOVE, n_forms):
        _widen(lower, upper, ranges.forms[row][start:end], 0.0, 1.0)


@step
def _pass_on(wiring: Wiring, ranges: Ranges, layer: int, n_forms: int) -> int:
    """Feed a layer's ReLUs to later layers, and return the new number of forms.

    An undecided ReLU lies between its chord and the parallel through its kink: it passes on the
    chord's slope, and adds a form for the gap.
    """
    forms, work, slopes = ranges.forms, ranges.work, ranges.work.levels
    start, end = wiring.layer_starts[layer], wiring.layer_starts[layer + 1]
    fed, earlier_forms = slice(end, end + wiring.spans[layer]), n_forms
    for neuron in range(start, end):
        low, high, onward = ranges.lower[neuron], ranges.upper[neuron], wiring.onward[neuron]
        slopes[neuron] = 1.0 if high > 0 else 0.0
        if high > 0:
            _widen(forms[PLAIN_LOW][fed], forms[PLAIN_HIGH][fed], onward, max(low, 0.0), high)
        if low < 0 < high:
            slopes[neuron] = high / (high - low)
            form = forms[n_forms]
            for place in range(len(form)):
                form[place] = 0.0
            add_scaled(form[fed], onward, slopes[neuron] * -low)
            n_forms += 1
    for row in range(CORNER, earlier_forms):
        count = 0
        for neuron in range(start, end):
            work.sources[count], work.amounts[count] = neuron, slopes[neuron] * forms[row, neuron]
            count += work.amounts[count] != 0
        add_sources(forms[row][fed], wiring.onward, work, count)
    return n_forms


@step
def _beyond(
    task: Task,
    region: Region,
    ranges: Ranges,
    neuron: int,
    sign: float,
    n_open: int,
    budget: float,
    places: int,
) -> float:
    """How much of the moves' joint push on a level, up or down, the budget and places rule out.

    Each feature is one knapsack item, with the gain of its best move and the best rate of any.
    """
    items, feature = ranges.items, task.moves.feature
    n_items, n_unpaid, last_feature = 0, 0, -1
    push = cost = 0.0
    for column in range(n_open):
        gain, move = sign * ranges.forms[FIRST_MOVE + column, neuron], ranges.open_moves[column]
        if gain <= 0:
            continue
        push, cost, rate = push + gain, cost + ranges.costs[column], ranges.costs[column] / gain
        if feature[move] == last_feature:
            n_items -= 1
            gain, rate = max(gain, items[GAIN, n_items]), min(rate, items[COST_RATE, n_items])
        else:
            n_unpaid += not region.paid[move]
        items[GAIN, n_items], items[COST_RATE, n_items] = gain, rate
        items[PLACE_RATE, n_items] = 0.0 if region.paid[move] else 1 / gain
        n_items, last_feature = n_items + 1, feature[move]
    gains, reached = items[GAIN][:n_items], 0.0
    for gain in gains:
        reached += gain
    if cost > budget:
        reached = _knapsack(gains, items[COST_RATE], budget)
    if n_unpaid > places:
        reached = min(reached, _knapsack(gains, items[PLACE_RATE], float(places)))
    return push - reached


@step
def _knapsack(gains: Floats, rates: Floats, capacity: float) -> float:
    """The most gain, in fractions, when a unit of each takes its rate of the capacity."""
    total = 0.0
    for _ in range(len(gains)):
        best, best_rate = 0, np.inf
        for item in range(len(gains)):
            if rates[item] < best_rate:
                best, best_rate = item, rates[item]
        if gains[best] * best_rate > capacity:
            return total + capacity / best_rate
        total += gains[best]
        capacity -= gains[best] * best_rate
        rates[best] = np.inf
    return total
