"""Brings points back within the constraints, by moving other features along."""

import numpy as np

from optworkers._jit.arrays import add_scaled, clear, dot
from optworkers._jit.decorators import inline, kernel, subroutine
from optworkers._util.arrays import Flags, Floats, Ints, Record
from optworkers.counterfactual.solvers.black_box.row_space import (
    NO_MOVE,
    RowSpace,
    amount_of,
    cost_of,
    move_to,
    uniform,
    value_at,
)

# What rounding may leave of the terms that change. A proof needs all that the action space allows
# on steps to pass, and an answer must not miss by more than it allows.
ON_STEPS, CONTINUOUS = 1e-14, 1e-11
RELUCTANCE = 1e6  # to move a feature that was just set
NOISE = 4.0  # a repair may be this many times dearer than the best, so that all get their turn


@kernel
def repair(space: RowSpace, points: Floats, pinned: Ints, most_repairs: int) -> Flags:
    """In place, and returns which stay broken. The first points have a feature to leave alone."""
    is_broken = np.empty(len(points), np.bool_)
    is_set, is_held = np.empty(len(space.row), np.bool_), np.empty(len(space.constraints), np.bool_)
    normals, shift = np.empty((len(is_held), len(is_set))), np.empty(len(is_set))
    for at in range(len(points)):
        point, own = points[at], pinned[at] if at < len(pinned) else -1
        for n_repairs in range(most_repairs + 1):
            constraint = _broken_constraint(space, point)
            is_broken[at] = constraint >= 0
            if constraint < 0 or n_repairs == most_repairs:
                break
            if n_repairs == 0:
                is_set[:], is_held[:] = False, False
            feature = _mend(space, point, constraint, own, is_set)
            if feature < 0:
                break
            is_set[feature] = is_held[constraint] = True
            if n_repairs:
                _broken_constraint(space, point)
                _project(space, point, is_set, is_held, normals, shift)
    return is_broken


@inline
def _violation(rule: Record, total: float) -> float:
    """What must be added to a total to meet the constraint."""
    return min(max(total, rule.least), rule.most) - total


@subroutine
def _broken_constraint(space: RowSpace, point: Floats) -> int:
    """One that the point breaks, or -1. Leaves the `total` of each."""
    for rule in space.constraints:
        rule.total, rule.give = 0.0, rule.slack
    for feature in range(len(point)):
        at = move_to(space, feature, point[feature])
        if at != NO_MOVE:
            amount = amount_of(space.moves[at], point[feature])
            tolerance = ON_STEPS if space.moves[at].step else CONTINUOUS
            for constraint, rule in enumerate(space.constraints):
                rule.total += space.effects[at, constraint] * amount
                rule.give += tolerance * abs(space.effects[at, constraint]) * amount
    for constraint, rule in enumerate(space.constraints):
        if abs(_violation(rule, rule.total)) > rule.give:
            return constraint
    return -1


@subroutine
def _mend(space: RowSpace, point: Floats, constraint: int, pinned: int, is_set: Flags) -> int:
    """Change the one feature that mends most of a constraint for its cost, and return it."""
    rule = space.constraints[constraint]
    miss = _violation(rule, rule.total)
    least_effort, chosen, chosen_value = np.inf, -1, 0.0
    for feature in range(len(point)):
        first, end = space.first_move[feature], space.first_move[feature + 1]
        is_in_rule = False
        for at in range(first, end):
            is_in_rule |= space.effects[at, constraint] != 0
        if not is_in_rule:
            continue
        share, paid = 0.0, 0.0
        current = move_to(space, feature, point[feature])
        if current != NO_MOVE:
            move = space.moves[current]
            share = space.effects[current, constraint] * amount_of(move, point[feature])
            paid = cost_of(move, point[feature])
        for at in range(first - 1, end):
            value, new_share, cost = space.row[feature], 0.0, 0.0  # first, to undo its change
            if at >= first:
                move, effect = space.moves[at], space.effects[at, constraint]
                amount = (share + miss) / effect if effect else 0.0
                value = value_at(move, amount, 1.0 if effect * miss > 0 else -1.0)
                new_share, cost = effect * amount_of(move, value), cost_of(move, value)
            mended = 1 - abs(_violation(rule, rule.total - share + new_share) / miss)
            if mended > 1e-9:
                effort = (abs(cost - paid) + 1e-12) * NOISE ** uniform(space) / mended**2
                effort *= RELUCTANCE ** (2 * (feature == pinned) + is_set[feature])
                if effort < least_effort:
                    least_effort, chosen, chosen_value = effort, feature, value
    if chosen >= 0:
        point[chosen] = chosen_value
    return chosen


@subroutine
def _project(
    space: RowSpace, point: Floats, is_set: Flags, is_held: Flags, normals: Floats, shift: Floats
) -> None:
    """Meet the held constraints together, by the least shift of the continuous features set.

    Mending them in turn would never end where equalities share their features.
    """
    clear(shift)
    for constraint, rule in enumerate(space.constraints):
        if not is_held[constraint]:
            continue
        normal = normals[constraint]
        for feature in range(len(point)):
            at, normal[feature] = space.first_move[feature], 0.0
            if is_set[feature] and space.moves[at].step == 0:
                normal[feature] = space.moves[at].sense * space.effects[at, constraint]
        miss, whole = _violation(rule, rule.total) - dot(normal, shift), dot(normal, normal)
        for earlier in range(constraint):  # Gram-Schmidt
            if is_held[earlier]:
                add_scaled(normal, normals[earlier], -dot(normal, normals[earlier]))
        length = np.sqrt(dot(normal, normal))
        inverse = 1 / length if length > 1e-9 * np.sqrt(whole) else 0.0
        for feature in range(len(point)):
            normal[feature] *= inverse
        add_scaled(shift, normal, miss * inverse)
    add_scaled(point, shift, 1.0)
