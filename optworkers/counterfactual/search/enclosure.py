"""The range of each neuron over those answers in a node that could beat the incumbent.

Each level is held as an affine form in the open moves and in the gap of each undecided ReLU
before it. The moves cannot all be used at once: their cost, their number and their reduced costs
are each limited, and each limit is a knapsack that narrows the range.
"""

import numpy as np

from optworkers.arrays import Floats
from optworkers.counterfactual.search.budgets import list_budgets
from optworkers.counterfactual.search.points import set_levels, shift_levels
from optworkers.counterfactual.search.state import (
    Enclosure,
    Moves,
    Node,
    Row,
    find_support,
)
from optworkers.counterfactual.steps import stage, step, vector_step
from optworkers.counterfactual.wiring import Pass, Wiring, add_scaled, add_sources, clear, copy_into

# The first rows of `Enclosure.forms`. The plain ones are interval arithmetic, at times the tighter.
PLAIN_LOW, PLAIN_HIGH, CORNER, FIRST_FORM = range(4)


@stage
def enclose(
    wiring: Wiring, work: Pass, moves: Moves, row: Row, node: Node, enclosure: Enclosure
) -> None:
    lower, upper, forms = enclosure.lower, enclosure.upper, enclosure.forms
    list_budgets(moves, row, node, enclosure.budgets)
    _start_forms(wiring, work, moves, row, node, enclosure)
    n_forms = FIRST_FORM + enclosure.budgets.at.n_open
    for layer in range(len(wiring.spans)):
        start, end = wiring.layer_starts[layer], wiring.layer_starts[layer + 1]
        copy_into(lower[start:end], forms[CORNER][start:end])
        copy_into(upper[start:end], forms[CORNER][start:end])
        for form in range(FIRST_FORM, n_forms):
            _widen(lower[start:end], upper[start:end], forms[form][start:end], 0.0, 1.0)
        for neuron in range(start, end):
            if lower[neuron] < 0 < upper[neuron]:
                upper[neuron] -= _out_of_reach(moves, enclosure, neuron, 1.0)
            if lower[neuron] < 0 < upper[neuron]:
                lower[neuron] += _out_of_reach(moves, enclosure, neuron, -1.0)
            lower[neuron] = max(lower[neuron], forms[PLAIN_LOW, neuron])
            upper[neuron] = min(upper[neuron], forms[PLAIN_HIGH, neuron])
        if wiring.spans[layer] > 0:
            n_forms = _pass_on(wiring, work, enclosure, layer, n_forms)


@step
def _start_forms(
    wiring: Wiring, work: Pass, moves: Moves, row: Row, node: Node, enclosure: Enclosure
) -> None:
    """What the moves add directly to each level."""
    forms = enclosure.forms
    find_support(node, node.low)
    set_levels(wiring, work, moves, row, node, node.low, forms[CORNER])
    copy_into(forms[PLAIN_LOW], forms[CORNER])
    copy_into(forms[PLAIN_HIGH], forms[CORNER])
    for position in range(enclosure.budgets.at.n_open):
        move, form = enclosure.budgets.open_moves[position], forms[FIRST_FORM + position]
        clear(form)
        shift_levels(wiring, moves, move, node.high[move] - node.low[move], form)
        _widen(forms[PLAIN_LOW], forms[PLAIN_HIGH], form, 0.0, 1.0)


@vector_step
def _widen(lower: Floats, upper: Floats, weights: Floats, least: float, most: float) -> None:
    """Add `weights` times a number in [least, most] to intervals."""
    for place in range(len(lower)):
        weight = weights[place]
        lower[place] += weight * (least if weight > 0 else most)
        upper[place] += weight * (most if weight > 0 else least)


@step
def _pass_on(wiring: Wiring, work: Pass, enclosure: Enclosure, layer: int, n_forms: int) -> int:
    """Feed a layer's ReLUs to later layers, and return the new number of forms.

    An undecided ReLU lies between its chord and the parallel through its kink: it passes on the
    chord's slope, and adds a form for the gap.
    """
    forms, slopes, earlier_forms = enclosure.forms, enclosure.looseness, n_forms
    start, end = wiring.layer_starts[layer], wiring.layer_starts[layer + 1]
    fed = slice(end, end + wiring.spans[layer])
    for neuron in range(start, end):
        low, high, onward = enclosure.lower[neuron], enclosure.upper[neuron], wiring.onward[neuron]
        slopes[neuron] = 1.0 if high > 0 else 0.0
        if high > 0:
            _widen(forms[PLAIN_LOW][fed], forms[PLAIN_HIGH][fed], onward, max(low, 0.0), high)
        if low < 0 < high:
            slopes[neuron] = high / (high - low)
            clear(forms[n_forms])
            add_scaled(forms[n_forms][fed], onward, slopes[neuron] * -low)
            n_forms += 1
    for form in range(CORNER, earlier_forms):
        count = 0
        for neuron in range(start, end):
            work.sources[count], work.amounts[count] = neuron, slopes[neuron] * forms[form, neuron]
            count += work.amounts[count] != 0
        add_sources(forms[form][fed], wiring.onward, work, count)
    return n_forms


@stage
def _out_of_reach(moves: Moves, enclosure: Enclosure, neuron: int, way: float) -> float:
    """How much of the moves' joint push on a level, up or down, the strictest limit rules out."""
    budgets, gains, rates, most = enclosure.budgets, enclosure.gains, enclosure.rates, 0.0
    for limit in range(len(budgets.allowed)):
        count, feature, push, demand = 0, -1, 0.0, 0.0
        for position in range(budgets.at.n_open):
            gain = way * enclosure.forms[FIRST_FORM + position, neuron]
            charge, move = budgets.charges[limit, position], budgets.open_moves[position]
            if gain * charge <= 0:
                continue
            push, demand, rate = push + abs(gain), demand + abs(charge), charge / gain
            if gain > 0 and moves.feature[move] == feature:  # a feature makes one move at most
                count -= 1
                gain, rate = max(gain, gains[count]), min(rate, rates[count])
            gains[count], rates[count] = abs(gain), rate
            count, feature = count + 1, moves.feature[move] if gain > 0 else -1
        allowed = max(budgets.allowed[limit], 0.0) if demand > budgets.allowed[limit] else np.inf
        if push > most:
            most = max(most, push - _knapsack(gains[:count], rates, allowed))
    return most


@step
def _knapsack(gains: Floats, rates: Floats, capacity: float) -> float:
    """The most gain, in fractions, when a unit of each takes its rate of the capacity."""
    total = 0.0
    for item in range(len(gains)):
        best = item
        if capacity < np.inf:
            for other in range(item + 1, len(gains)):
                best = other if rates[other] < rates[best] else best
        if gains[best] * rates[best] > capacity:
            return total + capacity / rates[best]
        total += gains[best]
        capacity -= gains[best] * rates[best]
        gains[best], rates[best] = gains[item], rates[item]
    return total
