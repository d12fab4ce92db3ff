"""Networks that are not convex: cuts from linear bounds that hold within the node alone.

Only moves are split, never neurons. Cheap answers change few features, so a node soon has only a
few dimensions, in which most ReLUs are decided and the bounds are nearly exact.
"""

from optworkers.arrays import Floats
from optworkers.counterfactual.search.branching import NARROWEST
from optworkers.counterfactual.search.cuts import blank_cut, push_cut, violation_of
from optworkers.counterfactual.search.enclosure import FIRST_FORM, enclose
from optworkers.counterfactual.search.points import find_slopes
from optworkers.counterfactual.search.state import (
    SHORTFALL,
    Enclosure,
    Node,
    Search,
    find_support,
    live_moves,
)
from optworkers.counterfactual.wiring import OUTPUT, Pass, Wiring, dot, step


@step
def enclosure_cut(search: Search, way: float, is_narrower: bool) -> bool:
    """A bound on the score from above must reach the floor (way 1), or from below the top (-1).

    Returns whether that cuts off the relaxed answer, whose levels are in `enclosure.levels`.
    """
    wiring, work, _, moves, row, node, cuts, _, scratch, _, enclosure = search
    first_round = row.goal.rounds - node.at.rounds
    if is_narrower or row.goal.enclosed_node != first_round:
        enclose(wiring, work, moves, row, node, enclosure)
        row.goal.enclosed_node = first_round
    at_start = _linear_bound(wiring, work, enclosure, way) + dot(work.sensitivity, row.levels)
    find_slopes(wiring, work, moves, node, scratch.slopes)
    coefficients = blank_cut(cuts, node)
    coefficients[SHORTFALL] = row.goal.shortfall_unit
    for move in live_moves(node):
        coefficients[move] = scratch.slopes[move]
    edge = row.goal.floor if way > 0 else -row.goal.top
    cut = push_cut(cuts, node, edge - at_start, row.goal.tolerance / 2, False)
    find_support(node, node.value)
    return violation_of(cuts, node, cut) > cuts.tolerance[cut]


@step
def _linear_bound(wiring: Wiring, work: Pass, enclosure: Enclosure, way: float) -> float:
    """`way` times the score is at most the result plus `work.sensitivity` times the direct levels.

    An undecided ReLU is replaced from above by its chord, and from below by the piece that the
    relaxed answer is on.
    """
    effects, looseness, constant = work.sensitivity, enclosure.looseness, 0.0
    effects[OUTPUT] = way
    for layer in range(len(wiring.spans) - 1, -1, -1):
        end = wiring.layer_starts[layer + 1]
        fed = effects[end : end + wiring.spans[layer]]
        for neuron in range(wiring.layer_starts[layer], end):
            low, high = enclosure.lower[neuron], enclosure.upper[neuron]
            effect = looseness[neuron] = 0.0
            if high > 0:
                effect = way * wiring.to_output[neuron] + dot(fed, wiring.onward[neuron])
            if low < 0 < high:
                slope = high / (high - low)
                looseness[neuron] = abs(effect) * slope * -low / (high - low)
                if effect > 0:
                    constant += effect * slope * -low
                    effect *= slope
                elif enclosure.levels[neuron] <= 0:
                    effect = 0.0
            effects[neuron] = effect
    return constant


@step
def loosest_move(node: Node, enclosure: Enclosure, tuning: Floats) -> int:
    """The move whose freedom loosens the last cut most, or -1."""
    chosen, highest = -1, 0.0
    for position in range(enclosure.at.n_open):
        move, form = enclosure.open_moves[position], enclosure.forms[FIRST_FORM + position]
        blame = 0.0
        for neuron in range(len(form)):
            blame += enclosure.looseness[neuron] * abs(form[neuron])
        if node.state[move] == 1:
            blame *= tuning[13]
        elif node.value[move] == 0:
            blame *= tuning[14]
        if blame > highest and node.high[move] - node.low[move] > NARROWEST:
            chosen, highest = move, blame
    return chosen
