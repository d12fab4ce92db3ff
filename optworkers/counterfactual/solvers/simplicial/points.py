"""Scores a point exactly, and finds its slopes."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import add_scaled, clear, copy_into, dot
from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Floats, Record, new_record
from optworkers.counterfactual.models.packed_network import (
    PackedNetworks,
    backward,
    by_place,
    count_networks,
    forward,
    places_of,
)
from optworkers.counterfactual.solvers.simplicial.moves import RowMoves, feed

NO_MOVE = -1  # stands for a move
Change = tuple[int, float]  # a move, and what is added to its amount
NO_CHANGE = (NO_MOVE, 0.0)


class Point(NamedTuple):
    """Its score is not negative if it meets every requirement, and rises as it gets nearer."""

    amounts: Floats
    # As `load_amounts` leaves them, by place and by requirement:
    direct: Floats
    direct_slacks: Floats
    leeway: Floats  # by how much a requirement may be missed
    # As the last evaluation leaves them:
    outputs: Floats
    slacks: Floats
    # As `linearize` leaves them:
    sensitivity: Floats
    gradients: Floats  # (requirements, moves)
    slopes: Floats  # of the score, by move
    state: Record


def new_point(networks: PackedNetworks, n_moves: int, n_requirements: int) -> Point:
    direct, outputs, sensitivity = (x[: len(networks.to_output)] for x in by_place(networks, 3))
    direct_slacks, leeway, slacks = np.zeros((3, n_requirements))
    loaded, evaluated = (direct, direct_slacks, leeway), (outputs, slacks)
    linearized = sensitivity, np.zeros((n_requirements, n_moves)), np.zeros(n_moves)
    state = new_record(score=float, evaluations=int)
    return Point(np.zeros(n_moves), *loaded, *evaluated, *linearized, state)


@subroutine
def load_amounts(networks: PackedNetworks, moves: RowMoves, point: Point) -> None:
    """Find what the point's amounts feed to the networks and to the constraints."""
    feed(moves, point.amounts, point.direct, point.direct_slacks)
    for at in range(len(point.leeway)):
        point.leeway[at] = moves.requirements[at].tolerance
    for move in range(len(point.amounts)):
        if point.amounts[move] > 0:
            for at in range(count_networks(networks), len(point.leeway)):
                term = point.amounts[move] * moves.terms[at, move]
                point.leeway[at] += moves.leeway[move] * abs(term)


@subroutine
def score_after(
    networks: PackedNetworks, moves: RowMoves, point: Point, one: Change, other: Change
) -> float:
    """After two changes to the loaded point: the networks' least slack, or all that is missed."""
    slacks, n_networks = point.slacks, count_networks(networks)
    copy_into(point.outputs, point.direct)
    copy_into(slacks, point.direct_slacks)
    for move, change in (one, other):
        if change != 0:
            add_scaled(point.outputs, moves.edges[move], change)
            for at in range(len(slacks)):
                slacks[at] += change * moves.terms[at, move]
    for network in range(n_networks):
        slacks[network] += forward(networks, network, point.outputs)
    point.state.evaluations += n_networks
    least, missed = np.inf, 0.0
    for at in range(len(slacks)):
        slack = (slacks[at] + point.leeway[at]) / moves.requirements[at].unit
        least = min(least, slack) if at < n_networks else least
        missed += 0.0 if slack >= 0 else slack
    return least if missed == 0 else missed


@subroutine
def evaluate(networks: PackedNetworks, moves: RowMoves, point: Point) -> bool:
    """Load and score the point. Returns whether it meets every requirement."""
    load_amounts(networks, moves, point)
    point.state.score = score_after(networks, moves, point, NO_CHANGE, NO_CHANGE)
    return point.state.score >= 0


@inline
def is_missed(point: Point, at: int) -> bool:
    return not point.slacks[at] + point.leeway[at] >= 0


@subroutine
def linearize(networks: PackedNetworks, moves: RowMoves, point: Point) -> None:
    """Evaluate the point, and find its gradients and slopes."""
    evaluate(networks, moves, point)
    sensitivity, n_networks = point.sensitivity, count_networks(networks)
    clear(point.slopes)
    for at in range(len(point.slacks)):
        gradient, unit = point.gradients[at], moves.requirements[at].unit
        copy_into(gradient, moves.terms[at])
        if at < n_networks:
            backward(networks, at, point.outputs, sensitivity)
            start, end = places_of(networks, at)
            for move in range(len(gradient)):
                gradient[move] += dot(sensitivity[start:end], moves.edges[move, start:end])
        if is_missed(point, at) or (at < n_networks and point.state.score >= 0):
            add_scaled(point.slopes, gradient, 1 / unit)
    point.state.evaluations += 4 * n_networks
