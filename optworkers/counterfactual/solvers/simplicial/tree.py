"""Best-first branch and bound on one row."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import copy_into
from optworkers._jit.clock import now
from optworkers._jit.decorators import inline_ir, noalloc_kernel
from optworkers._util.arrays import Record, new_record
from optworkers.counterfactual.models.packed_network import PackedNetworks, count_networks
from optworkers.counterfactual.solvers.simplicial.branching import LEAST_AMOUNT, split
from optworkers.counterfactual.solvers.simplicial.frontier import (
    RESERVE,
    Frontier,
    count_free,
    new_frontier,
    pop,
    push,
)
from optworkers.counterfactual.solvers.simplicial.master import solve_master
from optworkers.counterfactual.solvers.simplicial.moves import RowMoves, add_move, rank_largest
from optworkers.counterfactual.solvers.simplicial.node import (
    LEAST_COST,
    Node,
    Simplex,
    enclose,
    fix_by_reduced_cost,
    new_simplex,
    node_in,
    root_line,
    score_vertices,
)
from optworkers.counterfactual.solvers.simplicial.points import Point, evaluate, is_missed
from optworkers.counterfactual.solvers.simplicial.relaxed_network import EFFECT, fix_relaxation
from optworkers.counterfactual.solvers.simplicial.slopes import (
    Step,
    choose_working_set,
    combine_vertices,
    improve_parameters,
    new_step,
    settle_stable_neurons,
    weigh_requirements,
)

# The constants below were set on benchmarks/counterfactual_networks.py.
# A node gets another pass while its next one is expected to close it. The root gets all of its own,
# since every node inherits its slopes.
MOST_PASSES, ROOT_PASSES = 5, 10
# How far a slope may move in a node's first pass, and by what that shrinks with each further one.
STRIDE, DECAY = 0.8, 0.7
CANCELLATION = 1e-12  # the error of a cost that is found by subtracting from the budget, as a share


class SearchTree(NamedTuple):
    """It serves one row after another."""

    frontier: Frontier
    simplex: Simplex
    step: Step
    state: Record


def new_tree(networks: PackedNetworks, n_moves: int, n_requirements: int) -> SearchTree:
    return SearchTree(
        new_frontier(3 * len(networks.to_output) + 2 * n_moves + LEAST_COST + 1),
        new_simplex(networks, n_moves, n_requirements),
        new_step(networks, n_moves),
        # `set_aside` is the least cost of the nodes that could be neither closed nor split.
        new_record(passes=int, nodes=int, set_aside=float),
    )


def start_tree(tree: SearchTree, moves: RowMoves, known_bound: float, deadline: float) -> None:
    """Begin a row. A pass that is under way at the deadline is abandoned."""
    frontier, state = tree.frontier, tree.state
    line = frontier.heap[0]
    frontier.lines[line], frontier.priority[line] = root_line(moves, known_bound), 0
    frontier.state["size"], state["set_aside"] = 1, np.inf
    state["passes"] = state["nodes"] = 0
    tree.simplex.state["deadline"] = deadline


def lower_bound(tree: SearchTree, budget: float) -> float:
    """No answer costs less, given the last and lowest budget of the search."""
    frontier = tree.frontier
    of_open_nodes = frontier.lines[frontier.heap[: frontier.state["size"]], -1]
    return float(of_open_nodes.min(initial=min(budget, tree.state["set_aside"])))


@noalloc_kernel
def search_tree(
    networks: PackedNetworks,
    moves: RowMoves,
    tree: SearchTree,
    point: Point,
    budget: float,
    until: float,
    pause: float,
) -> bool:
    """Rule out the answers that cost less than the budget, until this much work or time.

    Stops early, and returns True, if it has made the point a candidate for a better answer.
    """
    state, frontier, simplex = tree.state, tree.frontier, tree.simplex
    while frontier.state.size > 0 and simplex.state.evaluations < until:
        node = node_in(frontier.lines[frontier.heap[0]], moves)
        excess = _bound(networks, moves, tree, node, budget)
        time, is_candidate = now(simplex.clock), False
        if time > simplex.state.deadline and excess == np.inf:
            break
        state.passes += 1
        is_promising = excess < 0 and state.passes < MOST_PASSES
        if excess == -np.inf:
            pop(frontier)
            state.passes, state.nodes = 0, state.nodes + 1
        elif not (state.passes < ROOT_PASSES if state.nodes == 0 else is_promising):
            is_exact = excess < np.inf and _round_solution(
                networks, moves, tree, node, point, budget
            )
            is_candidate = is_exact or (excess < np.inf and evaluate(networks, moves, point))
            _branch(moves, tree, node, excess, is_exact)
            state.passes, state.nodes = 0, state.nodes + 1
        if is_candidate or time > pause:
            return is_candidate
    return False


@inline_ir
def _branch(moves: RowMoves, tree: SearchTree, node: Node, excess: float, is_exact: bool) -> None:
    """Replace the top node by its two parts."""
    frontier, least_cost = tree.frontier, node.known[LEAST_COST]
    priority = frontier.priority[frontier.heap[0]]
    pop(frontier)
    if excess < np.inf and tree.simplex.state.size == 0:
        return  # it is a single point, which has just been tried
    if excess < np.inf and count_free(frontier) > 1:
        own_line = frontier.lines[frontier.heap[frontier.state.size]]
        twin_line = frontier.lines[frontier.heap[frontier.state.size + 1]]
        copy_into(twin_line, own_line)
        twin = node_in(twin_line, moves)
        if split(moves, tree.simplex.master, tree.step, excess, is_exact, node, twin):
            dives = priority < 0 or count_free(frontier) < RESERVE
            for _ in range(2):
                push(frontier, min(priority, 0.0) - 1 if dives else least_cost)
            return
    tree.state.set_aside = min(tree.state.set_aside, least_cost)


@inline_ir
def _bound(
    networks: PackedNetworks, moves: RowMoves, tree: SearchTree, node: Node, budget: float
) -> float:
    """-inf if the node holds no answer. Else improve its relaxation, and guess its next bound.

    It is inf if the numbers overflow, or time runs out.
    """
    simplex, master, relaxation = tree.simplex, tree.simplex.master, node.relaxation
    simplex.state.evaluations += 1
    if not enclose(moves, node, budget, simplex):
        return -np.inf
    fix_relaxation(networks, relaxation, simplex.sweeps)
    if not score_vertices(networks, moves, node, simplex, np.bool_(False)):
        return np.inf
    bound = solve_master(moves, master, count_networks(networks), len(master.slacks))
    if not np.isfinite(bound):
        return np.inf
    if bound < 0:
        return -np.inf
    if master.terms.budget_price > 0:  # with a budget this much lower, the bound would be 0
        least_cost = (1 - CANCELLATION) * budget - bound / master.terms.budget_price
        node.known[LEAST_COST] = max(node.known[LEAST_COST], least_cost)
    fix_by_reduced_cost(moves, node, master, bound)

    choose_working_set(simplex, tree.step)
    if not score_vertices(networks, moves, node, simplex, np.bool_(True)):
        return np.inf
    weigh_requirements(networks, moves, simplex, relaxation.parameters)
    stride = STRIDE * DECAY**tree.state.passes
    fall = improve_parameters(moves, simplex, tree.step, relaxation.parameters, stride)
    settle_stable_neurons(simplex, tree.step, relaxation)
    combine_vertices(simplex, tree.step)
    for at in range(len(relaxation.inwards)):
        relaxation.inwards[at] = -1.0 if tree.step.trace[EFFECT, at] > 0 else 1.0
    return bound - fall if np.isfinite(fall) else bound


@inline_ir
def _round_solution(
    networks: PackedNetworks,
    moves: RowMoves,
    tree: SearchTree,
    node: Node,
    point: Point,
    budget: float,
) -> bool:
    """Whether the networks meet their goals at the master's solution. Rounds it to a point."""
    master, is_exact = tree.simplex.master, True
    for move in range(len(node.low)):
        point.amounts[move] = node.low[move] + master.amounts[move]
    evaluate(networks, moves, point)
    for network in range(count_networks(networks)):
        is_exact &= not is_missed(point, network)

    # Where the relaxation is loose, the step's combination is the better guess. The heaviest
    # vertices come first, since there may be no slot or budget for all.
    amounts = master.amounts if is_exact else tree.step.amounts
    weights, ranked = point.slopes, master.open_moves
    for move in range(len(node.low)):
        point.amounts[move] = node.low[move] if node.low[move] > LEAST_AMOUNT else 0.0
        weights[move] = amounts[move] / tree.simplex.length[move] if amounts[move] > 0 else 0.0
    for rank in range(rank_largest(weights, 0.0, len(weights), ranked)):
        move = ranked[rank]
        wanted = node.low[move] + amounts[move] + 0.5 * moves.step[move]
        add_move(moves, point.amounts, move, wanted, np.inf if is_exact else budget)
    return is_exact
