"""The moves of one row, with what each does to the networks and to the constraints."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import add_scaled, copy_into
from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Flags, Floats, Ints, Records, record_type

# An amount this near a multiple of its step, in steps, is that multiple. So is one within this
# share of it, for a count of steps so large that doubles cannot be that exact.
SNAP_TOLERANCE, SNAP_SHARE = 1e-6, 1e-15
# A barred feature is the last unchanged one of an excluded set.
FREE, CHANGED, BARRED = range(3)

# A network's score, or the sum of a constraint's terms, must reach `goal`, or miss it by at most
# `tolerance`. `error` is how much rounding can add to a bound at the row itself, and `unit` makes
# different requirements comparable.
REQUIREMENT = record_type(goal=float, tolerance=float, error=float, unit=float)


class RowMoves(NamedTuple):
    """In the table's order. The requirements are the networks, and then the constraints' sides."""

    feature: Ints
    price: Floats  # of a unit of the amount
    fee: Floats  # for any amount
    counts: Flags  # whether it takes one of the `max_changes` slots
    room: Floats  # the largest amount; 0 if this row cannot make the move
    step: Floats  # 0 if it is continuous; else amounts are 0, `first`, `first + step` and so on
    first: Floats
    edges: Floats  # (moves, places): what a unit adds directly to pre-activations
    norm: Floats  # of each edge
    origin: Floats  # the direct pre-activations of the row itself
    requirements: Records
    terms: Floats  # (requirements, moves): what a unit adds to a constraint
    errors: Floats  # (requirements, moves): how much rounding a unit can add to a bound on it
    leeway: Floats  # by what share of its own term a move may miss a constraint
    excluded: Flags  # (sets, features)
    state: Ints  # of each feature, as `tally` leaves it
    slot_fee: float  # the least fee of a move that counts
    max_changes: int


@inline
def round_down(moves: RowMoves, move: int, amount: float) -> float:
    """The largest allowed amount that is no more than this one."""
    amount, step = min(amount, moves.room[move]), moves.step[move]
    if step > 0 and amount > 0:
        steps = np.floor((amount * (1 + SNAP_SHARE) - moves.first[move]) / step + SNAP_TOLERANCE)
        amount = moves.first[move] + steps * step if steps >= 0 else 0.0
    return max(amount, 0.0)


@inline
def next_above(moves: RowMoves, move: int, amount: float) -> float:
    """The allowed amount that follows an allowed one; itself if the move is continuous."""
    return amount + moves.step[move] if amount > 0 else moves.first[move]


@inline
def is_between_steps(moves: RowMoves, move: int, amount: float) -> bool:
    rest = amount * (1 - 2 * SNAP_SHARE) - round_down(moves, move, amount)
    return moves.step[move] > 0 and rest > SNAP_TOLERANCE * moves.step[move]


@inline
def affordable(moves: RowMoves, move: int, residual: float) -> float:
    """How much of a move this residual budget pays for, fee aside."""
    if residual < 0:
        return 0.0
    return residual / moves.price[move] if moves.price[move] > 0 else moves.room[move]


@subroutine
def tally(moves: RowMoves, amounts: Floats) -> tuple[float, int]:
    """A point's cost, and how many more features may change. Sets each feature's state."""
    cost, slots, state = 0.0, moves.max_changes, moves.state
    for feature in range(len(state)):
        state[feature] = FREE
    for move in range(len(amounts)):
        if amounts[move] > 0:
            cost += moves.fee[move] + amounts[move] * moves.price[move]
            state[moves.feature[move]], slots = CHANGED, slots - moves.counts[move]
    for excluded in range(len(moves.excluded)):
        n_unchanged = last = 0
        for feature in range(len(state)):
            if moves.excluded[excluded, feature] and state[feature] != CHANGED:
                n_unchanged, last = n_unchanged + 1, feature
        if n_unchanged == 1:
            state[last] = BARRED
    return cost, slots


@inline
def may_begin(moves: RowMoves, move: int, slots: int) -> bool:
    """At the point of the last `tally`, with this many slots."""
    is_free = moves.state[moves.feature[move]] == FREE
    return is_free and moves.room[move] > 0 and slots >= moves.counts[move]


@subroutine
def add_move(moves: RowMoves, amounts: Floats, move: int, wanted: float, budget: float) -> None:
    """Raise a move towards an amount, as far as the rules and the budget allow."""
    cost, slots = tally(moves, amounts)
    if amounts[move] > 0 or may_begin(moves, move, slots):
        residual = budget - cost - (0.0 if amounts[move] > 0 else moves.fee[move])
        most = amounts[move] + affordable(moves, move, residual)
        amounts[move] = max(round_down(moves, move, min(wanted, most)), amounts[move])


@subroutine
def feed(moves: RowMoves, amounts: Floats, direct: Floats, slacks: Floats) -> None:
    """Set a point's direct pre-activations, and its slacks as they would be with scores of 0."""
    copy_into(direct, moves.origin)
    for at in range(len(slacks)):
        slacks[at] = -moves.requirements[at].goal
    for move in range(len(amounts)):
        if amounts[move] > 0:
            add_scaled(direct, moves.edges[move], amounts[move])
            for at in range(len(slacks)):
                slacks[at] += amounts[move] * moves.terms[at, move]


@subroutine
def rank_largest(values: Floats, above: float, most: int, ranked: Ints) -> int:
    """List the positions of the largest values that exceed `above`, in order, and count them."""
    count = 0
    for position in range(len(values) if most > 0 else 0):
        if values[position] > above:
            at, count = min(count, most - 1), min(count + 1, most)
            while at > 0 and values[ranked[at - 1]] < values[position]:
                ranked[at] = ranked[at - 1]
                at -= 1
            ranked[at] = position
            if count == most:
                above = values[ranked[most - 1]]
    return count
