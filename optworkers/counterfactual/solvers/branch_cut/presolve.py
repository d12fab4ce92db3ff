"""Builds a problem's search once, for every row that it can have."""

import numpy as np

from optworkers._jit.arrays import LANES, padded_zeros
from optworkers._util.arrays import Floats, Records
from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.models.packed_network import POINTS_AT_ONCE, by_place, pack_networks
from optworkers.counterfactual.problem import ActionSpace
from optworkers.counterfactual.problem.moves import SWITCH, Moves, list_moves
from optworkers.counterfactual.solvers.branch_cut import state
from optworkers.counterfactual.solvers.branch_cut.branching import new_stack
from optworkers.counterfactual.solvers.branch_cut.cuts import new_cuts
from optworkers.counterfactual.solvers.branch_cut.heuristics import new_trial
from optworkers.counterfactual.solvers.branch_cut.root import Template
from optworkers.counterfactual.solvers.branch_cut.tree import SearchState
from optworkers.counterfactual.solvers.networks import written_sides


def new_search(space: ActionSpace, networks: list[Network], signs: Floats) -> SearchState:
    """Each network is convex, and is a score times its sign."""
    is_binary = np.repeat(space.is_category, np.diff(space.first_inputs))
    is_binary = np.append(is_binary, np.ones(len(space.may_be_empty), bool))
    low, high = np.where(is_binary, 0, -np.inf), np.where(is_binary, 1, np.inf)
    packed, weights = pack_networks([presolve(network, low, high).layers for network in networks])
    by_neurons, direct = weights.influence[:, :, :-1]
    norms = by_neurons + direct
    shares = (norms / (norms.sum(axis=0) + 1e-300)).sum(axis=1) + 1e-100
    scales = 2.0 ** np.rint(np.log2(shares.max() / shares).clip(max=100))  # so nothing is rounded
    ends = packed.layers["end"][packed.first_layers[1:] - 1]
    packed.to_output[:] *= np.repeat(scales, np.diff(ends, prepend=0))
    targets = np.zeros(len(networks), state.TARGET)
    targets["factor"] = scales * signs
    scores = state.Scores(packed, weights.from_inputs, targets, *by_place(packed, 3))

    table, magnitudes = list_moves(space), (scales[:, None] * norms).max(axis=0)
    moves = _new_moves(space, table, scales @ (by_neurons + 1e-3 * direct), magnitudes)
    counts = np.append(space.counts, False)[moves["feature"]] * 1.0
    varying = np.array([(at, space.first_inputs[feature]) for at, feature in space.varying], int)
    scratch = padded_zeros(POINTS_AT_ONCE, space.n_inputs), by_place(packed, POINTS_AT_ONCE)
    template = Template(table, moves, counts, varying.reshape(-1, 2), weights, magnitudes, *scratch)
    cuts, trial = new_cuts(len(moves), len(networks)), new_trial(len(moves), len(space.features))
    row, (node, lp) = _new_row(space, len(moves)), state.new_node(len(moves))
    return SearchState(template, scores, row, node, lp, cuts, trial, new_stack())


def _new_moves(space: ActionSpace, table: Moves, sizes: Floats, magnitudes: Floats) -> Records:
    """By variable. One that is no move belongs to no feature, and feeds nothing."""
    count = state.FIRST_MOVE + len(table.feature)
    variables = np.zeros(count + -count % LANES, state.MOVE)
    variables[["number", "feature"]] = len(table.feature), -1
    variables["column"] = variables["vacated"] = space.n_inputs
    moves, is_switch = variables[state.FIRST_MOVE : count], table.sense == SWITCH
    moves["number"] = range(len(moves))
    moves["feature"], moves["column"] = table.feature, table.column
    # Inputs that no neuron reads still need a size to be stretched by.
    sizes = np.where(sizes > 0, sizes, 1e-6 * sizes[sizes > 0].min(initial=1.0))
    for name, values in (("size", sizes), ("magnitude", magnitudes)):
        largest = np.maximum.reduceat(np.append(values, 0), space.first_inputs)
        moves[name] = values[table.column] + is_switch * largest[table.feature]
    return variables


def _new_row(space: ActionSpace, n_variables: int) -> state.RowState:
    constraints, signs = written_sides(space)
    sides, goal = np.zeros(len(signs), state.SIDE), np.zeros(1, state.GOAL)[0]
    sides["constraint"], sides["sign"] = constraints, signs
    cap = np.inf if space.max_changes is None else space.max_changes
    goal["max_changes"], goal["is_capped"] = min(cap, len(space.features)), cap < space.counts.sum()
    goal["has_steps"] = space.steps.any()
    terms, (magnitudes, surplus) = (
        np.zeros((space.n_inputs + 1, len(signs))),
        np.zeros((2, len(signs))),
    )
    terms[:-1] = space.input_terms[constraints].T * signs
    excluded, best, clock = np.zeros((0, 0, 0), bool), padded_zeros(n_variables), np.zeros(2, int)
    return state.RowState(sides, terms, magnitudes, surplus, excluded, best, goal, clock)


def presolve(network: Network, low: Floats, high: Floats) -> Network:
    """The same score with fewer neurons: dead ones dropped, and those always on folded away.

    Numbers come with infinite bounds, since a row may lie anywhere. Signs alone still settle a
    layer that has no skips, no negative weights and no negative biases.
    """
    layers = [Layer(w.copy(), b.copy()) for w, b in network.layers]
    kept = np.ones(len(low), bool)
    for position, (weights, bias) in enumerate(layers[:-1]):
        least, most = bias - _largest(-weights, low, high), bias + _largest(weights, low, high)
        first, always_on = weights.shape[1], least >= 0
        is_read = np.zeros(len(bias), bool)
        for later in layers[position + 1 :]:
            outgoing = later.weights[:, first : first + len(bias)]
            later.weights[:, :first] += outgoing[:, always_on] @ weights[always_on]
            later.bias[:] += outgoing[:, always_on] @ bias[always_on]
            outgoing[:, always_on] = 0
            is_read |= outgoing.any(axis=0)
        kept = np.append(kept, is_read & (most > 0))
        low, high = np.append(low, np.zeros(len(bias))), np.append(high, np.maximum(most, 0))
    kept = np.append(kept, True)
    smaller = []
    for weights, bias in layers:
        first = weights.shape[1]
        own = kept[first : first + len(bias)]
        if own.any():
            smaller.append(Layer(weights[own][:, kept[:first]], bias[own]))
    return Network(tuple(smaller[:-1]), smaller[-1])


def _largest(weights: Floats, low: Floats, high: Floats) -> Floats:
    return (weights * np.where(weights > 0, high, np.where(weights < 0, low, 0))).sum(axis=1)
