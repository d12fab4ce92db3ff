"""How an open node is split in two."""

import numpy as np

from optworkers._jit.decorators import inline
from optworkers._util.arrays import Floats
from optworkers.counterfactual.solvers.simplicial.master import Master
from optworkers.counterfactual.solvers.simplicial.moves import (
    RowMoves,
    is_between_steps,
    next_above,
    round_down,
)
from optworkers.counterfactual.solvers.simplicial.node import FEWEST_NEW, MOST_NEW, Node
from optworkers.counterfactual.solvers.simplicial.points import NO_MOVE
from optworkers.counterfactual.solvers.simplicial.relaxed_network import (
    OUTPUT_VALUE,
    PREACTIVATION,
    SENSITIVITY,
)
from optworkers.counterfactual.solvers.simplicial.slopes import Step

LEAST_AMOUNT = 1e-100  # the least amount of a continuous move that has been made
# The constants below were set on benchmarks/counterfactual_networks.py.
# The count of new moves is split first, once a fee is this share of the budget. Sooner, that gains
# little; later, the fees that the master problem avoids are most of its excess.
COUNT_SHARE = 0.15
# A neuron is split if what its relaxation adds, times its worth, is more than the node's excess.
# That mends one neuron for good. Splitting a move helps all neurons a little, and it helps less
# when the solution is spread over many moves, so the worth of a neuron grows with their number.
LEAST_NEURON_WORTH, WORTH_PER_MOVE = 2.0, 0.4
# A move is cut at this share of its amount in the solution, kept within these shares of its room.
CUT_SHARE, SMALLEST_CUT, LARGEST_CUT = 0.6, 0.2, 0.5
UNUSED_SHARE = 1e-3  # of its room counts for every move, so that all shrink in the end


@inline
def split(
    moves: RowMoves,
    master: Master,
    step: Step,
    excess: float,
    is_exact: bool,
    node: Node,
    twin: Node,
) -> bool:
    """Narrow a node and its copy to a part each. Returns False if doubles are too coarse for that.

    `excess` is how far the bound is expected to stay above 0. `is_exact` says that the networks do
    meet their goals at the master's solution, which must then break some other rule.
    """
    terms = master.terms
    spare = terms.budget - moves.slot_fee * terms.fewest
    if terms.fewest < terms.most and moves.slot_fee > COUNT_SHARE * spare:
        twin.known[MOST_NEW], node.known[FEWEST_NEW] = terms.fewest, terms.fewest + 1
        return True

    move, cut = _broken_rule(moves, node, master) if is_exact else (NO_MOVE, 0.0)
    if move == NO_MOVE:
        neuron, slack = _loosest_neuron(step.trace, len(moves.origin))
        worth = max(LEAST_NEURON_WORTH, WORTH_PER_MOVE * _spread(moves, step.amounts))
        if not is_exact and 0 < excess < worth * slack:
            twin.relaxation.splits[neuron], node.relaxation.splits[neuron] = 1.0, -1.0
            twin.relaxation.parameters[neuron] = node.relaxation.parameters[neuron] = 0.0
            return True
        move = _widest_move(moves, master, step.amounts)
        share = CUT_SHARE * step.amounts[move] / master.room[move]
        share = min(share, LARGEST_CUT) if share > SMALLEST_CUT else SMALLEST_CUT
        cut = share * master.room[move]

    low, room = node.low[move], master.room[move]
    high = round_down(moves, move, low + cut)
    if moves.step[move] > 0 and high >= low + room:  # rounding has snapped the cut to the end
        high = low
    node.high[move], twin.low[move] = high, max(next_above(moves, move, high), LEAST_AMOUNT)
    if low == 0 and moves.counts[move]:
        twin.known[FEWEST_NEW], twin.known[MOST_NEW] = max(terms.fewest - 1, 0), terms.most - 1
    return twin.low[move] > low and high < low + room


@inline
def _broken_rule(moves: RowMoves, node: Node, master: Master) -> tuple[int, float]:
    """A new move that the master makes without its fee or slot, or else one between two steps."""
    is_capped = moves.max_changes < len(moves.state) or len(moves.excluded) > 0
    chosen, cut, highest = NO_MOVE, 0.0, 0.0
    for move in range(len(master.amounts)):
        amount, room = master.amounts[move], master.room[move]
        if amount <= 0 or room == 0:
            continue
        if master.is_new[move] and (moves.fee[move] > 0 or is_capped):
            priority, own_cut = 2 + amount / room if amount < room else 1.5, 0.0
        elif is_between_steps(moves, move, node.low[move] + amount):
            priority, own_cut = min(moves.step[move] / room, 1.0), amount
        else:
            continue
        if priority > highest:
            chosen, cut, highest = move, own_cut, priority
    return chosen, cut


@inline
def _loosest_neuron(trace: Floats, n_places: int) -> tuple[int, float]:
    """The neuron whose relaxation adds most to the bound, and how much."""
    loosest, most = 0, 0.0
    for at in range(n_places):
        excess = trace[OUTPUT_VALUE, at] - max(trace[PREACTIVATION, at], 0.0)
        if excess > 0 and trace[SENSITIVITY, at] * excess > most:
            loosest, most = at, trace[SENSITIVITY, at] * excess
    return loosest, most


@inline
def _spread(moves: RowMoves, amounts: Floats) -> float:
    """How many equal moves the solution amounts to."""
    total, squares = 0.0, 1e-200
    for move in range(len(amounts)):
        distance = moves.norm[move] * amounts[move]
        total, squares = total + distance, squares + distance**2
    return total**2 / squares


@inline
def _widest_move(moves: RowMoves, master: Master, amounts: Floats) -> int:
    """The move that takes the solution furthest through the neurons that it feeds."""
    widest, most = NO_MOVE, -np.inf
    for move in range(len(amounts)):
        room = master.room[move]
        if room > 0:
            distance = (moves.norm[move] + 1e-100) * (amounts[move] + UNUSED_SHARE * room)
            if distance > most or widest == NO_MOVE:
                widest, most = move, distance
    return widest
