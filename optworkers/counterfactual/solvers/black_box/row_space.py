"""The moves and rules of one row, and what a point costs under them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Flags, Floats, Ints, Record, Records, record_type
from optworkers.counterfactual.problem import ActionSpace, Instances
from optworkers.counterfactual.problem.moves import (
    SWITCH,
    Moves,
    effects,
    multiple_from,
    nearest_multiple,
    offers,
)

# A move of some amount ends on `origin + sense * amount`. A switch rises by 1 to its level.
MOVE = record_type(
    feature=np.int64,
    origin=float,
    sense=float,
    low=float,  # the values on which it may end
    high=float,
    nearest=float,  # the same, as amounts
    furthest=float,
    price=float,
    fee=float,
    step=float,
    numerator=float,
    denominator=float,
    counts=np.int64,  # 1 if it counts towards `max_changes`
    unit=float,  # an amount that is modest for a value like the row's
    phase=float,  # where its last probes lay between two points of their grid
    promise=float,  # how much it has gained beside the best move, from 0 to 1; or `UNTRIED`
)
# `slack` is what rounding can leave on it. The point last checked adds `total`, and may miss by
# `give`.
CONSTRAINT = record_type(least=float, most=float, slack=float, total=float, give=float)
UNTRIED = 1.001
ZERO_AS_SHARE = 4e-3  # of its range: the size that a feature counts as having on its lower bound
NO_MOVE = -1
# The Lehmer generator of Park and Miller, whose state is cheap to hand to a kernel.
MULTIPLIER, MODULUS, SEED = 48271, 2**31 - 1, 20240229


class RowSpace(NamedTuple):
    row: Floats
    moves: Records  # those that this row can make
    first_move: Ints  # of each feature, and last the number of moves
    max_changes: int
    excluded: Flags  # (sets, features)
    constraints: Records
    effects: Floats  # (moves, constraints): of one unit of the amount
    random_state: Ints


def row_spaces(space: ActionSpace, moves: Moves, instances: Instances) -> Iterator[RowSpace]:
    limits, features = instances.limits, np.arange(len(space.features) + 1)
    table, constraints = _table(space, moves, instances), np.zeros(limits.least.shape, CONSTRAINT)
    constraints["least"], constraints["most"] = limits.least, limits.most
    constraints["slack"] = space.matrix.slack(limits.rows, limits.rows, limits.factors)
    for at, is_possible in enumerate(table["furthest"] > 0):
        row, own = limits.rows[at].copy(), table[at][is_possible]
        on_constraints = np.empty((len(own), 0))
        if space.constraints:
            input_terms = space.input_terms_of(limits, at)
            on_constraints = effects(moves, row, input_terms).T[is_possible].copy()
        yield RowSpace(
            row,
            own,
            own["feature"].searchsorted(features),
            len(row) if space.max_changes is None else space.max_changes,
            instances.excluded[at].copy(),
            constraints[at],
            on_constraints,
            np.array([SEED]),
        )


def _table(space: ActionSpace, moves: Moves, instances: Instances) -> Records:
    limits, is_switch = instances.limits, moves.sense == SWITCH
    table, offered = np.empty((len(limits.rows), len(moves.feature)), MOVE), offers(moves, limits)
    for name in ("feature", "step", "numerator", "denominator"):
        table[name] = getattr(moves, name)
    for name in ("nearest", "furthest", "price", "fee"):
        table[name] = getattr(offered, name)
    own = limits.rows[:, moves.feature]
    table["origin"] = np.where(is_switch, moves.lowest - 1, own)
    table["sense"] = np.where(is_switch, 1, moves.sense)
    low = np.where(moves.sense > 0, own, limits.low[:, moves.feature])
    high = np.where(moves.sense < 0, own, limits.high[:, moves.feature])
    table["low"], table["high"] = np.maximum(low, moves.lowest), np.minimum(high, moves.highest)
    table["counts"], table["promise"] = space.counts[moves.feature], UNTRIED
    table["phase"] = 0
    # A value near 0 or its lower bound is likely one of a skewed column, where small moves matter.
    size = np.minimum(abs(own), own - limits.low[:, moves.feature])
    at_zero = np.minimum(ZERO_AS_SHARE * table["furthest"], np.fmax(abs(own), 1))
    size = np.where(size > 1e-6 * abs(own), size, at_zero)  # else it is on the bound
    table["unit"] = np.maximum(0.7 * size, moves.step)
    return table


@inline
def uniform(space: RowSpace) -> float:
    space.random_state[0] = space.random_state[0] * MULTIPLIER % MODULUS
    return space.random_state[0] / MODULUS


@inline
def is_changed(space: RowSpace, point: Floats, feature: int) -> bool:
    return abs(point[feature] - space.row[feature]) > 0


@inline
def move_to(space: RowSpace, feature: int, value: float) -> int:
    """The move that ends on a value; `NO_MOVE` for the row's own, and for one out of bounds."""
    if abs(value - space.row[feature]) > 0:
        for at in range(space.first_move[feature], space.first_move[feature + 1]):
            if space.moves[at].low <= value <= space.moves[at].high:
                return at
    return NO_MOVE


@inline
def amount_of(move: Record, value: float) -> float:
    return abs(value - move.origin)


@inline
def cost_of(move: Record, value: float) -> float:
    return move.fee + move.price * amount_of(move, value)


@subroutine
def value_at(move: Record, amount: float, rounding: float) -> float:
    """Where a move of about this amount ends: a step further (1), shorter (-1) or nearest (0)."""
    value = move.origin + move.sense * min(max(amount, move.nearest), move.furthest)
    if move.step:
        side, nearest = (
            rounding * move.sense,
            nearest_multiple(value, move.numerator, move.denominator),
        )
        if side and abs(value - nearest) > 1e-9 * move.step:
            nearest = side * multiple_from(side * value, move.numerator, move.denominator) + 0.0
        value = nearest
    return move.high if value > move.high else max(value, move.low)


@inline
def price(space: RowSpace, point: Floats) -> float:
    """The cost of a point, which is infinite if it breaks a rule other than a constraint."""
    cost, n_changes = 0.0, 0
    for feature in range(len(point)):
        if is_changed(space, point, feature):
            at = move_to(space, feature, point[feature])
            if at == NO_MOVE:
                return np.inf
            cost += cost_of(space.moves[at], point[feature])
            n_changes += space.moves[at].counts
    if n_changes > space.max_changes:
        return np.inf
    for members in range(len(space.excluded)):
        changes_all = True
        for feature in range(len(point)):
            changes_all &= is_changed(space, point, feature) or not space.excluded[members, feature]
        if changes_all:
            return np.inf
    return cost


@subroutine
def bill(space: RowSpace, point: Floats) -> tuple[float, float, float, int]:
    """What a point pays for distance, in fees and for its dearest change; and its changes."""
    for_distance, fees, dearest, n_changes = 0.0, 0.0, 0.0, 0
    for feature in range(len(point)):
        at = move_to(space, feature, point[feature])
        if at != NO_MOVE:
            move = space.moves[at]
            cost = cost_of(move, point[feature])
            fee = move.fee if move.nearest < move.furthest else cost
            for_distance, fees = for_distance + cost - fee, fees + fee
            dearest, n_changes = max(dearest, cost), n_changes + 1
    return for_distance, fees, dearest, n_changes
