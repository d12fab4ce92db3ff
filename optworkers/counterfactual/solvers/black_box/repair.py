"""Brings points back within the constraints, by moving other features along."""

import numpy as np

from optworkers._jit.decorators import kernel, subroutine
from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.solvers.black_box.row_space import (
    NO_MOVE,
    RowSpace,
    amount_of,
    broken_constraint,
    cost_of,
    move_to,
    price,
    uniform,
    value_at,
    violation,
)

MOST_REPAIRS = 12  # of one point
RELUCTANCE = 1e6  # to move a feature that was just set
NOISE = 4.0  # a repair may be this many times dearer than the best, so that all get their turn


@kernel
def repair_and_price(space: RowSpace, points: Floats, pinned: Ints) -> Floats:
    """The cost of each point, once repaired in place. The first have a feature to spare."""
    costs = np.empty(len(points))
    is_set, is_held = np.zeros(len(space.row), np.bool_), np.zeros(len(space.totals), np.bool_)
    for at in range(len(points)):
        point = points[at]
        costs[at] = price(space, point)
        if costs[at] < np.inf or len(is_held) == 0:
            continue
        is_set[:], is_held[:] = False, False
        for n_repairs in range(MOST_REPAIRS):
            constraint = broken_constraint(space, point)
            if constraint < 0:
                break
            feature = _mend(
                space, point, constraint, pinned[at] if at < len(pinned) else -1, is_set
            )
            if feature < 0:
                break
            is_set[feature] = is_held[constraint] = True
            if n_repairs:
                _project(space, point, is_set, is_held)
        costs[at] = price(space, point)
    return costs


@subroutine
def _mend(space: RowSpace, point: Floats, constraint: int, pinned: int, is_set: Flags) -> int:
    """Change the one feature that mends most of a constraint for its cost, and return it."""
    total = space.totals[constraint]
    miss = violation(space, constraint, total)
    least_effort, chosen, chosen_value = np.inf, -1, 0.0
    for feature in range(len(point)):
        share, paid = 0.0, 0.0
        current = move_to(space, feature, point[feature])
        if current != NO_MOVE:
            move = space.moves[current]
            share = space.effects[current, constraint] * amount_of(move, point[feature])
            paid = cost_of(move, point[feature])
        for at in range(space.first_move[feature] - 1, space.first_move[feature + 1]):
            value, new_share, cost = space.row[feature], 0.0, 0.0  # first, to undo its change
            if at >= space.first_move[feature]:
                move, effect = space.moves[at], space.effects[at, constraint]
                amount = (share + miss) / effect if effect else 0.0
                value = value_at(move, amount, 1 if effect * miss > 0 else -1)
                new_share, cost = effect * amount_of(move, value), cost_of(move, value)
            mended = 1 - abs(violation(space, constraint, total - share + new_share) / miss)
            if mended > 1e-9:
                effort = (abs(cost - paid) + 1e-12) * NOISE ** uniform(space) / mended**2
                effort *= RELUCTANCE ** (2 * (feature == pinned) + is_set[feature])
                if effort < least_effort:
                    least_effort, chosen, chosen_value = effort, feature, value
    if chosen >= 0:
        point[chosen] = chosen_value
    return chosen


@kernel
def _project(space: RowSpace, point: Floats, is_set: Flags, is_held: Flags) -> None:
    """Meet the held constraints together, by the least shift of the continuous features set.

    Mending them in turn would never end where equalities share their features.
    """
    broken_constraint(space, point)
    n_features = len(point)
    normals, shift = np.zeros((len(is_held), n_features)), np.zeros(n_features)
    for constraint in range(len(is_held)):
        if not is_held[constraint]:
            continue
        normal, terms = normals[constraint], space.terms[constraint]
        for feature in range(n_features):
            if is_set[feature] and space.moves[space.first_move[feature]].step == 0:
                normal[feature] = terms[feature]
        whole = _dot(normal, normal)
        for earlier in range(constraint):  # Gram-Schmidt
            _add(normal, -_dot(normal, normals[earlier]), normals[earlier])
        length = _dot(normal, normal)
        _add(normal, length**-0.5 - 1 if length > 1e-18 * whole else -1.0, normal)
        slope = _dot(terms, normal)
        if slope:
            miss = violation(space, constraint, space.totals[constraint]) - _dot(terms, shift)
            _add(shift, miss / slope, normal)
    _add(point, 1.0, shift)


@subroutine
def _dot(one: Floats, other: Floats) -> float:
    total = 0.0
    for at in range(len(one)):
        total += one[at] * other[at]
    return total


@subroutine
def _add(vector: Floats, factor: float, other: Floats) -> None:
    for at in range(len(vector)):
        vector[at] += factor * other[at]
