"""Networks that are not convex: cuts from linear bounds that hold within the node alone.

Only moves are split, never neurons. Cheap answers change few features, so a node soon has only a
few dimensions, in which most ReLUs are decided and the bounds are nearly exact.
"""

from optworkers.counterfactual.search.branching import NARROWEST
from optworkers.counterfactual.search.cuts import blank_cut, push_cut, violation_of
from optworkers.counterfactual.search.enclosure import FIRST_FORM, enclose
from optworkers.counterfactual.search.points import find_slopes
from optworkers.counterfactual.search.state import (
    CUT_AGAIN,
    NO_VARIABLE,
    SHORTFALL,
    Enclosure,
    Node,
    Search,
    find_support,
    live_moves,
)
from optworkers.counterfactual.steps import step
from optworkers.counterfactual.wiring import OUTPUT, Pass, Wiring, dot

# The progress after which another cut, and new ranges for the neurons, are worth their time.
WORTH_A_CUT = 0.1
WORTH_NEW_RANGES = 0.3


@step
def refine_enclosure(search: Search, way: float, progress: float, fractional: int) -> int:
    """Cut while that closes enough of the gap; else the variable to split, if one is left.

    `progress` is what the last round gained, relative to the gap that it left.
    """
    node = search.node
    cuts_off = _add_cut(search, way, progress > WORTH_NEW_RANGES)
    if cuts_off and (node.at.rounds == 0 or progress > WORTH_A_CUT):
        return CUT_AGAIN
    loosest = _loosest_move(node, search.enclosure)
    if loosest != NO_VARIABLE:
        return loosest
    return CUT_AGAIN if cuts_off else fractional


@step
def _add_cut(search: Search, way: float, is_narrower: bool) -> bool:
    """A bound on the score from above must reach the floor (way 1), or from below the top (-1).

    Returns whether that cuts off the relaxed answer, whose levels are in `enclosure.levels`.
    """
    wiring, work = search.wiring, search.work
    moves, row, node = search.moves, search.row, search.node
    cuts, scratch, enclosure = search.cuts, search.scratch, search.enclosure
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
def _loosest_move(node: Node, enclosure: Enclosure) -> int:
    """The move whose freedom loosens the last cut most."""
    chosen, highest = NO_VARIABLE, 0.0
    for position in range(enclosure.budgets.at.n_open):
        move, form = enclosure.budgets.open_moves[position], enclosure.forms[FIRST_FORM + position]
        blame = 0.0
        for neuron in range(len(form)):
            blame += enclosure.looseness[neuron] * abs(form[neuron])
        if blame > highest and node.high[move] - node.low[move] > NARROWEST:
            chosen, highest = move, blame
    return chosen
