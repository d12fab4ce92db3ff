"""Splits a node in two: one half is searched next, and the other waits on the stack."""

import numpy as np

from optworkers.arrays import Floats
from optworkers.counterfactual.search.rule_cuts import may_be_partial
from optworkers.counterfactual.search.stack import push_node
from optworkers.counterfactual.search.state import (
    COUNT,
    ON,
    UNDECIDED,
    Cuts,
    Moves,
    Node,
    Row,
    Scratch,
    Tableau,
    live_moves,
)
from optworkers.counterfactual.wiring import step

WHOLE_TOLERANCE = 1e-9
NARROWEST = 1e-9


@step
def round_nearly_whole(moves: Moves, node: Node, tableau: Tableau) -> None:
    for variable in tableau.basic[: tableau.size.rows]:
        nearest = np.rint(node.value[variable])
        if moves.whole[variable] and abs(node.value[variable] - nearest) < WHOLE_TOLERANCE:
            node.value[variable] = nearest


@step
def fractional_variable(
    moves: Moves, row: Row, node: Node, tableau: Tableau, tuning: Floats
) -> int:
    """The variable whose relaxed value is furthest from one that an answer can have, or -1."""
    chosen, highest = -1, 0.0
    for variable in tableau.basic[: tableau.size.rows]:
        value, priority = node.value[variable], 0.0
        if variable == COUNT:
            if node.at.charge > 0 and abs(value - np.rint(value)) > 1e-3:
                priority = tuning[0]
        elif node.state[variable] == UNDECIDED and moves.counted[variable]:
            share = value / node.high[variable] if value > 0 else 0.0
            priority = 1 + min(share, 1 - share) + tuning[1] * share if 0 < share < 1 else 0.0
        elif moves.whole[variable]:
            priority = abs(value - np.rint(value))
        if priority > highest:
            chosen, highest = variable, priority
    return chosen


@step
def widest_move(moves: Moves, node: Node, scratch: Scratch) -> int:
    """When raising: the move whose freedom loosens the secant cut most, or -1."""
    chosen, highest = -1, 0.0
    for move in live_moves(node):
        width = node.high[move] - node.low[move]
        if width > NARROWEST:
            priority = moves.size[move] * width
            if node.state[move] == ON:
                priority *= (
                    scratch.tuning[2] if may_be_partial(moves, node, move) else scratch.tuning[3]
                )
            elif node.value[move] == 0:
                priority *= scratch.tuning[4]
            else:
                priority *= (node.value[move] / width) ** scratch.tuning[5]
                priority += scratch.tuning[6] * node.at.rate * scratch.weight[move]
                priority = max(priority, 1e-300)
            if priority > highest:
                chosen, highest = move, priority
    return chosen


@step
def branch(
    moves: Moves, node: Node, cuts: Cuts, tableau: Tableau, stack: Floats, variable: int
) -> bool:
    """False if the stack is full."""
    low, high, value = node.low[variable], node.high[variable], node.value[variable]
    state = node.state[variable]
    if state == UNDECIDED:  # off, or on
        below, above, above_first = 0.0, 0.0, value > 0
    elif moves.whole[variable]:
        below = min(np.floor(value), high - 1)
        if value == np.floor(value):
            below = np.floor((low + high) / 2)
        above, above_first = below + 1, value > below + 0.5 or (variable == COUNT and value > below)
    elif may_be_partial(moves, node, variable):  # short of the end of its room, or there
        below, above, above_first = 1 - NARROWEST, 1.0, value == 1
    else:
        below = above = min(max(value, 0.75 * low + 0.25 * high), 0.25 * low + 0.75 * high)
        above_first = value >= above
    for is_first in (False, True):
        if is_first == above_first:
            node.low[variable], node.high[variable], node.state[variable] = above, high, ON
        else:
            node.low[variable], node.high[variable], node.state[variable] = low, below, state
        if not is_first and not push_node(node, cuts, tableau, stack):
            return False
    node.at.rounds = 0
    return True
