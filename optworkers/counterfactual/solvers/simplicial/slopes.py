"""Tunes a node's slopes and multipliers, by a prox-linear step on its working set.

Each vertex's score is taken as linear in the parameters. The step then minimizes the score of the
best convex combination plus a quadratic penalty. That is a small quadratic program, and coordinate
ascent on its dual finds the combination and the step together.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import add_scaled, clear, copy_into, dot
from optworkers._jit.decorators import inline, inline_fastmath
from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.packed_network import (
    PackedNetworks,
    by_place,
    count_networks,
    places_of,
)
from optworkers.counterfactual.solvers.simplicial.master import value_of_limits
from optworkers.counterfactual.solvers.simplicial.moves import RowMoves, rank_largest
from optworkers.counterfactual.solvers.simplicial.node import APEX, LARGEST_WORKING_SET, Simplex
from optworkers.counterfactual.solvers.simplicial.relaxed_network import (
    GRADIENT,
    PREACTIVATION,
    SENSITIVITY,
    TRACE_LINES,
    ReluRelaxation,
)

SPARE_PLACES = 16  # after the last neuron, for the multipliers of requirements
# The constants below were set on benchmarks/counterfactual_networks.py.
# How many vertices steer the slopes. More cost time, and fewer let the slopes neglect the rest.
WORKING_SET = 10
SWEEPS = 8
# A network may seem to meet its goal only because its slopes are poor, so all are tuned.
LEAST_MULTIPLIER = 1e-6
# Clipping at 0 and 1 leaves about this share of the curvature, so a sweep may step further.
UNCLIPPED_SHARE = 0.6
# All vertices together count this much in the scale of a step, even those of no weight.
EVEN_WEIGHT = 0.2


class Step(NamedTuple):
    rates: Floats  # by place: how far a unit of gradient moves each parameter
    unclipped: Floats
    change: Floats
    curvature: Floats  # by vertex of the working set
    usage: Floats  # by vertex: what share of the limits' value it takes
    gain: Floats  # by vertex: how far it scores above the apex
    amounts: Floats  # by move: the combination that the step expects ...
    trace: Floats  # ... and that of its traces


def new_step(networks: PackedNetworks, n_moves: int) -> Step:
    rates, unclipped, change = by_place(networks, 3)
    curvature, usage, gain = np.zeros((3, LARGEST_WORKING_SET))
    amounts, trace = np.zeros(n_moves), by_place(networks, TRACE_LINES)
    return Step(rates, unclipped, change, curvature, usage, gain, amounts, trace)


@inline
def choose_working_set(simplex: Simplex, step: Step) -> None:
    """The vertices with the highest reduced gains, which start at their weights in the master."""
    master, merit, n_used = simplex.master, step.amounts, 0
    for move in range(len(merit)):
        room, merit[move] = master.room[move], -np.inf
        if room > 0:
            merit[move] = (
                (master.reduced_gain[move] - master.rival[move]) / room * simplex.length[move]
            )
            n_used += master.amounts[move] > 0
    size = min(max(WORKING_SET, n_used + 2), LARGEST_WORKING_SET)
    simplex.state.size = rank_largest(merit, -np.inf, size, simplex.working_set)
    for vertex in range(simplex.state.size):
        move = simplex.working_set[vertex]
        simplex.weights[vertex] = master.amounts[move] / simplex.length[move]


@inline
def weigh_requirements(
    networks: PackedNetworks, moves: RowMoves, simplex: Simplex, parameters: Floats
) -> None:
    """Scale each network's traces by its multiplier, and let the step move the multipliers too.

    Otherwise its combination could trade one requirement for another for free. They take the spare
    places, as halves of themselves. Only the slopes are kept: the next master sets these anew.
    """
    master, n_networks = simplex.master, count_networks(networks)
    multipliers, first_spare = master.multipliers, len(parameters) - SPARE_PLACES
    parameters[first_spare:] = 0.5
    for vertex in range(APEX, simplex.state.size):
        trace, weighted_slack, weight = simplex.traces[vertex], 0.0, 1e-300
        for network in range(n_networks):
            weighted_slack += multipliers[network] * _slack_at(simplex, vertex, network)
            weight += multipliers[network] * moves.requirements[network].unit
            start, end = places_of(networks, network)
            scale = max(multipliers[network], LEAST_MULTIPLIER)
            for at in range(start, end):
                trace[GRADIENT, at] *= scale
                trace[SENSITIVITY, at] *= scale
        clear(trace[GRADIENT, first_spare:])
        spare = first_spare
        for at in range(len(multipliers)):
            # A network alone has the multiplier 1.
            is_free = multipliers[at] > 0 and (at >= n_networks or multipliers[at] < 1 - 1e-9)
            if is_free and spare < len(parameters):
                mean = moves.requirements[at].unit * weighted_slack / weight
                excess = _slack_at(simplex, vertex, at) - (mean if at < n_networks else 0.0)
                trace[GRADIENT, spare], spare = 2 * multipliers[at] * excess, spare + 1


@inline
def _slack_at(simplex: Simplex, vertex: int, at: int) -> float:
    if vertex == APEX:
        return simplex.master.slacks[at]
    move = simplex.working_set[vertex]
    return simplex.master.slacks[at] + simplex.master.gains[at, move] * simplex.length[move]


@inline_fastmath
def _move_against(step: Step, parameters: Floats, gradient: Floats, weight: float) -> None:
    for at in range(len(parameters)):
        step.unclipped[at] -= weight * step.rates[at] * gradient[at]
        step.change[at] = min(max(step.unclipped[at], -parameters[at]), 1 - parameters[at])


@inline_fastmath
def _scale_rates(simplex: Simplex, step: Step, stride: float) -> None:
    """Let each parameter move by `stride` if the vertices agree on it. Centres their gradients."""
    size, rates, at_apex = simplex.state.size, step.rates, simplex.traces[APEX, GRADIENT]
    even, apex_weight = EVEN_WEIGHT / (size + 1), 1.0
    for vertex in range(size):
        apex_weight -= simplex.weights[vertex]
    for at in range(len(rates)):
        rates[at], step.unclipped[at] = (max(apex_weight, 0.0) + even) * at_apex[at] ** 2, 0.0
    for vertex in range(size):
        gradient, weight = simplex.traces[vertex, GRADIENT], simplex.weights[vertex] + even
        for at in range(len(rates)):
            rates[at] += weight * gradient[at] ** 2
            gradient[at] -= at_apex[at]
    for at in range(len(rates)):
        rates[at] = stride / np.sqrt(rates[at] + 1e-200)
    for vertex in range(size):
        gradient, curvature = simplex.traces[vertex, GRADIENT], 1e-200
        for at in range(len(rates)):
            curvature += rates[at] * gradient[at] ** 2
        step.curvature[vertex] = curvature


@inline
def improve_parameters(
    moves: RowMoves, simplex: Simplex, step: Step, parameters: Floats, stride: float
) -> float:
    """Take a step, leave its weights in the simplex, and guess how far the bound falls."""
    master, weights, size = simplex.master, simplex.weights, simplex.state.size
    _scale_rates(simplex, step, stride)
    _move_against(step, parameters, simplex.traces[APEX, GRADIENT], 1.0)
    # The budget and the slots are merged into one limit, which gets an augmented Lagrangian.
    price, overuse, stiffness, fall = value_of_limits(moves, master), 0.0, 0.0, 0.0
    for vertex in range(size):
        move = simplex.working_set[vertex]
        reduced_gain, rooms = master.reduced_gain[move], simplex.length[move] / master.room[move]
        gain = master.gain[move] * simplex.length[move]
        step.usage[vertex] = (gain - reduced_gain * rooms) / price if price > 0 else 0.0
        step.gain[vertex] = gain - min(master.rival[move], max(reduced_gain, 0.0)) * rooms
        fall += weights[vertex] * step.gain[vertex]
        stiffness += 0.5 * step.curvature[vertex] / size
        _move_against(step, parameters, simplex.traces[vertex, GRADIENT], weights[vertex])

    for _ in range(SWEEPS):
        for vertex in range(size):
            move, usage = simplex.working_set[vertex], step.usage[vertex]
            gradient = simplex.traces[vertex, GRADIENT]
            most = master.room[move] / simplex.length[move]
            slope = step.gain[vertex] + dot(gradient, step.change)
            slope -= usage * max(price + stiffness * overuse, 0.0)
            curvature = UNCLIPPED_SHARE * step.curvature[vertex] + stiffness * usage**2
            weight = min(max(weights[vertex] + slope / curvature, 0.0), most)
            if weight != weights[vertex]:
                _move_against(step, parameters, gradient, weight - weights[vertex])
                overuse += (weight - weights[vertex]) * usage
                weights[vertex] = weight
        price = max(price + 0.5 * stiffness * overuse, 0.0)

    fall += price * overuse - dot(simplex.traces[APEX, GRADIENT], step.change)
    for vertex in range(size):
        gradient = simplex.traces[vertex, GRADIENT]
        fall -= weights[vertex] * (step.gain[vertex] + dot(gradient, step.change))
    for at in range(len(parameters)):
        changed = parameters[at] + step.change[at]
        parameters[at] = min(changed, 1.0) if changed > 0 else 0.0
    return fall


@inline
def settle_stable_neurons(simplex: Simplex, step: Step, relaxation: ReluRelaxation) -> None:
    """Make the relaxation exact for the neurons that have one sign at all traced vertices.

    Steps alone can stall short of that, and then no node is small enough to be closed.
    """
    lowest, highest = step.rates, step.change
    copy_into(lowest, simplex.traces[APEX, PREACTIVATION])
    copy_into(highest, lowest)
    for vertex in range(simplex.state.size):
        values = simplex.traces[vertex, PREACTIVATION]
        for at in range(len(lowest)):
            lowest[at], highest[at] = min(lowest[at], values[at]), max(highest[at], values[at])
    for at in range(len(relaxation.parameters)):
        if lowest[at] > 0 or highest[at] < 0:
            split = relaxation.splits[at]
            relaxation.parameters[at] = lowest[at] > 0 if split == 0 else split * lowest[at] < 0


@inline
def combine_vertices(simplex: Simplex, step: Step) -> None:
    """Set the step's amounts and trace from the weights of the working set."""
    clear(step.amounts)
    for line in range(PREACTIVATION, TRACE_LINES):
        clear(step.trace[line])
    apex_weight = 1.0
    for vertex in range(simplex.state.size - 1, APEX - 1, -1):
        weight = apex_weight if vertex == APEX else simplex.weights[vertex]
        if weight > 0:
            apex_weight -= weight
            for line in range(PREACTIVATION, TRACE_LINES):
                add_scaled(step.trace[line], simplex.traces[vertex, line], weight)
            if vertex != APEX:
                move = simplex.working_set[vertex]
                step.amounts[move] = weight * simplex.length[move]
