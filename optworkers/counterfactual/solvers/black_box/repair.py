"""Brings points back within the constraints, by moving other features along."""

import numpy as np

from optworkers._jit.arrays import add_scaled, clear, dot
from optworkers._jit.decorators import kernel, subroutine
from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.solvers.black_box.row_space import (
    NO_MOVE,
    RowSpace,
    amount_of,
    broken_constraint,
    cost_of,
    move_to,
    uniform,
    value_at,
    violation,
)

MOST_REPAIRS = 12  # of one point
RELUCTANCE = 1e6  # to move a feature that was just set
NOISE = 4.0  # a repair may be this many times dearer than the best, so that all get their turn


@kernel
def repair(space: RowSpace, points: Floats, pinned: Ints) -> None:
    """In place. Each of the first points has a feature that should stay as it is."""
    is_set, is_held = np.empty(len(space.row), np.bool_), np.empty(len(space.constraints), np.bool_)
    normals, shift = np.empty((len(is_held), len(is_set))), np.empty(len(is_set))
    for at in range(len(points)):
        point, own = points[at], pinned[at] if at < len(pinned) else -1
        for n_repairs in range(MOST_REPAIRS):
            constraint = broken_constraint(space, point)
            if constraint < 0:
                break
            if n_repairs == 0:
                is_set[:], is_held[:] = False, False
            feature = _mend(space, point, constraint, own, is_set)
            if feature < 0:
                break
            is_set[feature] = is_held[constraint] = True
            if n_repairs:
                broken_constraint(space, point)
                _project(space, point, is_set, is_held, normals, shift)


@subroutine
def _mend(space: RowSpace, point: Floats, constraint: int, pinned: int, is_set: Flags) -> int:
    """Change the one feature that mends most of a constraint for its cost, and return it."""
    rule = space.constraints[constraint]
    miss = violation(rule, rule.total)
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
            mended = 1 - abs(violation(rule, rule.total - share + new_share) / miss)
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
        miss, whole = violation(rule, rule.total) - dot(normal, shift), dot(normal, normal)
        for earlier in range(constraint):  # Gram-Schmidt
            if is_held[earlier]:
                add_scaled(normal, normals[earlier], -dot(normal, normals[earlier]))
        length = np.sqrt(dot(normal, normal))
        inverse = 1 / length if length > 1e-9 * np.sqrt(whole) else 0.0
        for feature in range(len(point)):
            normal[feature] *= inverse
        add_scaled(shift, normal, miss * inverse)
    add_scaled(point, shift, 1.0)
