"""A node of the search, the simplex around it, and the bounds at that simplex's vertices."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import copy_into, dot
from optworkers._jit.clock import now
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Ints, Record, new_record
from optworkers.counterfactual.models.packed_network import PackedNetworks, by_place, count_networks
from optworkers.counterfactual.solvers.simplicial.master import (
    Master,
    entry_charge,
    net_gain,
    new_master,
    solve_master,
    surcharge,
    takes_slot,
)
from optworkers.counterfactual.solvers.simplicial.moves import (
    RowMoves,
    affordable,
    feed,
    may_begin,
    round_down,
    tally,
)
from optworkers.counterfactual.solvers.simplicial.relaxed_network import (
    TRACE_LINES,
    ReluRelaxation,
    Sweeps,
    new_sweeps,
    relaxed_score,
    trace_optimum,
)

LARGEST_WORKING_SET = 64
APEX = -1  # stands for a vertex, and indexes the last trace
FEWEST_NEW, MOST_NEW, LEAST_COST = range(3)
VERTICES_PER_LOOK = 32  # at the clock


class Node(NamedTuple):
    """Its points have amounts in [low, high]. A move is new in it if its `low` is 0."""

    low: Floats
    high: Floats
    known: Floats  # of its answers: the `FEWEST_NEW` and `MOST_NEW` slots, and their `LEAST_COST`
    relaxation: ReluRelaxation


def root_line(moves: RowMoves, least_cost: float) -> Floats:
    """A node is stored as one line of numbers, which `node_in` reads."""
    relaxation = np.repeat([0.5, 0.0, -1.0], len(moves.origin))
    known = [0, moves.max_changes, least_cost]
    return np.concatenate([relaxation, np.zeros_like(moves.room), moves.room, known])


@inline_ir
def node_in(line: Floats, moves: RowMoves) -> Node:
    width, count = len(moves.origin), len(moves.price)
    relaxation = ReluRelaxation(line[:width], line[width : 2 * width], line[2 * width : 3 * width])
    amounts = line[3 * width :]
    return Node(amounts[:count], amounts[count : 2 * count], amounts[2 * count :], relaxation)


class Simplex(NamedTuple):
    """It holds a node. Its apex is the node's `low`, and each move leads from there to a vertex."""

    apex: Floats  # direct pre-activations
    length: Floats  # by move: the amount from the apex to the vertex
    master: Master  # its gains are the slopes of the relaxed scores along the edges
    sweeps: Sweeps
    working_set: Ints  # the moves whose vertices steer the slopes and the branching
    weights: Floats  # of those vertices
    traces: Floats  # (working set and apex, lines, places)
    clock: Ints
    state: Record


def new_simplex(networks: PackedNetworks, n_moves: int, n_requirements: int) -> Simplex:
    return Simplex(
        apex=by_place(networks)[: len(networks.to_output)],
        length=np.zeros(n_moves),
        master=new_master(n_moves, n_requirements, len(networks.first_layers) - 1),
        sweeps=new_sweeps(networks),
        working_set=np.zeros(LARGEST_WORKING_SET, np.int64),
        weights=np.zeros(LARGEST_WORKING_SET),
        traces=by_place(networks, LARGEST_WORKING_SET + 1, TRACE_LINES),
        clock=np.zeros(2, np.int64),
        state=new_record(size=int, evaluations=int, deadline=float),
    )


@inline_ir
def enclose(moves: RowMoves, node: Node, budget: float, simplex: Simplex) -> bool:
    """Fit the simplex around the node's points that cost no more. Returns whether there are any."""
    master, terms = simplex.master, simplex.master.terms
    cost, slots = tally(moves, node.low)
    terms.budget, terms.fewest = budget - cost, int(node.known[FEWEST_NEW])
    node.known[LEAST_COST] = max(node.known[LEAST_COST], cost + moves.slot_fee * terms.fewest)
    spare, most = terms.budget - moves.slot_fee * terms.fewest, min(slots, node.known[MOST_NEW])
    if node.known[LEAST_COST] >= budget or most < terms.fewest:
        return False
    terms.most = int(
        min(most, terms.fewest + spare / moves.slot_fee + 1e-9) if moves.slot_fee > 0 else most
    )

    weights, spread, terms.n_open = master.gains[0], 0.0, 0
    for move in range(len(node.low)):
        low, is_new = node.low[move], node.low[move] == 0
        master.room[move], master.is_new[move], weights[move] = 0.0, is_new, 0.0
        if node.high[move] <= low or (is_new and not may_begin(moves, move, terms.most)):
            continue
        residual = spare - surcharge(moves, master, move)
        residual -= moves.slot_fee * (takes_slot(moves, master, move) and terms.fewest == 0)
        high = round_down(
            moves, move, min(node.high[move], low + affordable(moves, move, residual))
        )
        if high - low > (0.0 if is_new else 0.5 * moves.step[move]):
            master.room[move] = high - low
            weights[move] = moves.price[move] / residual if residual > 0 else 0.0
            master.open_moves[terms.n_open], terms.n_open = move, terms.n_open + 1
            spread += np.sqrt(moves.norm[move] * (high - low))
    _place_vertices(moves, simplex, spread)
    feed(moves, node.low, simplex.apex, master.slacks)
    return True


@inline_ir
def _place_vertices(moves: RowMoves, simplex: Simplex, spread: float) -> None:
    """Any positive weights will do, once they are scaled so that no point's weighted sum exceeds 1.

    Prices are best where the budget binds. In a box, square roots make the least total slack.
    """
    master, weights = simplex.master, simplex.master.gains[0]
    for position in range(master.terms.n_open):
        move = master.open_moves[position]
        if moves.norm[move] > 0:
            in_a_box = np.sqrt(moves.norm[move] / master.room[move]) / spread
            weights[move] = max(weights[move], in_a_box)
    master.slacks[0] = 0.0
    one = min(len(master.slacks), 1)  # a literal would compile the function a second time
    heaviest = solve_master(moves, master, one, one) / master.multipliers[0]
    for position in range(master.terms.n_open):
        move = master.open_moves[position]
        length = heaviest / weights[move] if weights[move] > 0 else 0.0
        simplex.length[move] = master.room[move] if length < master.room[move] else length


@subroutine
def score_vertices(
    networks: PackedNetworks, moves: RowMoves, node: Node, simplex: Simplex, with_traces: np.bool_
) -> bool:
    """Set the master problem's slacks and gains; or else the traces of the working set.

    Returns False if the deadline cut that short.
    """
    state, master, relaxation = simplex.state, simplex.master, node.relaxation
    listed = simplex.working_set[: state.size] if with_traces else master.open_moves
    count = state.size if with_traces else master.terms.n_open
    for at in range(0 if with_traces else len(master.slacks)):
        master.slacks[at] += moves.requirements[at].error + dot(moves.errors[at], node.low)
        copy_into(master.gains[at], moves.terms[at])
        for move in range(len(node.low)):
            master.gains[at, move] += moves.errors[at, move]
    for network in range(count_networks(networks)):
        at_apex, state.evaluations = 0.0, state.evaluations + (count + 1) * (1 + with_traces)
        for turn in range(APEX, count):
            if (turn + 2) % VERTICES_PER_LOOK == 0 and now(simplex.clock) > state.deadline:
                return False
            move = 0 if turn == APEX else listed[turn]
            edge = simplex.apex if turn == APEX else moves.edges[move]
            length, sweeps = 0.0 if turn == APEX else simplex.length[move], simplex.sweeps
            score = relaxed_score(networks, network, relaxation, sweeps, simplex.apex, edge, length)
            if with_traces:
                trace = simplex.traces[turn]
                trace_optimum(
                    networks, network, relaxation, sweeps, simplex.apex, edge, length, trace
                )
            elif turn == APEX:
                at_apex = score
                master.slacks[network] += score
            else:
                master.gains[network, move] += (score - at_apex) / length
    return True


@inline
def fix_by_reduced_cost(moves: RowMoves, node: Node, master: Master, bound: float) -> None:
    """Cut off the amounts with which the bound would be negative."""
    for position in range(master.terms.n_open):
        move = master.open_moves[position]
        reduced_gain, net = master.reduced_gain[move], net_gain(moves, master, move)
        without = bound - max(reduced_gain, master.rival[move])
        if without + reduced_gain < 0:
            left = without - entry_charge(moves, master, move)
            kept = min(left / -net, master.room[move]) if left > 0 and net < 0 else 0.0
            node.high[move] = max(round_down(moves, move, node.low[move] + kept), node.low[move])
            room = node.high[move] - node.low[move]
            room = room if master.is_new[move] or room > 0.5 * moves.step[move] else 0.0
            master.reduced_gain[move] = reduced_gain * room / master.room[move]
            master.room[move] = room
