"""Sweeps: the points that differ from a base in one feature.

A narrow sweep undoes, shortens and lengthens the base's own changes. A wide one also tries others.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import inline, kernel, subroutine
from optworkers._util.arrays import Floats, Ints, Record
from optworkers.counterfactual.solvers.black_box.pool import Points
from optworkers.counterfactual.solvers.black_box.row_space import (
    NO_MOVE,
    RowSpace,
    amount_of,
    bill,
    cost_of,
    move_to,
    uniform,
    value_at,
)

# These were chosen beside proved optima; see benchmarks/counterfactual_black_box.py.
NEARBY_PROBES, PROBES_OF_ONE_CHANGE = 8, 20  # each way, for each change
# For a move that a base lacks, at full promise. The row gets more, since each may be an answer.
PROBES_PER_MOVE, PROBES_FROM_ROW, MOST_PROBES = 5, 20, 2_000
USUAL_MOVES, LEAST_SHARE = 26, 0.4  # any number of moves share the probes of so many, down to that
UNTRIED_SHARE = 0.4  # of those probes
LEAST_PROMISE, PROMISE_DECAY = 0.08, 0.8
DONORS = 8
SHORT = 0.9995  # of the limit, so that a single change which is enough takes the lead
STRETCH = 1.02  # a probe overshoots its threshold, so a wide sweep may be this much too dear
# A range this many times a feature's own size is vast, and gets a probe in each decade besides.
VAST, MOST_DECADES = 1e3, 16


class Round(NamedTuple):
    bases: Points
    n_wide: int  # the first bases get wide sweeps
    limit: float  # the cost to beat
    zoom: float  # a change moves by at most this share of what its base pays for distance


class Probes(NamedTuple):
    features: Ints
    values: Floats
    size: Ints  # how many are filled in, as one number


@kernel
def sweep(space: RowSpace, plan: Round, pool: Points) -> tuple[Floats, Ints, Ints]:
    """The points of all sweeps, the feature that each changes, and where each sweep starts."""
    bases, n_features, n_moves = plan.bases.cells, len(space.row), len(space.moves)
    room = len(bases) * (2 * PROBES_OF_ONE_CHANGE + n_features * (2 * NEARBY_PROBES + 2))
    room += plan.n_wide * (MOST_PROBES + n_moves * (2 + MOST_DECADES) + DONORS * n_features)
    probes = Probes(np.empty(room, np.int64), np.empty(room), np.zeros(1, np.int64))
    rooms = np.empty(n_moves)
    starts = np.zeros(len(bases) + 1, np.int64)
    for at in range(len(bases)):
        base, spare, is_row = bases[at], spare_of(plan, at), plan.bases.costs[at] == 0
        _add_nearby(space, base, spare, plan.zoom, probes)
        if at < plan.n_wide:
            _find_rooms(space, base, spare, rooms)
            _add_new(space, base, rooms, is_row, probes)
            if not is_row:
                _add_donated(space, base, rooms, pool, probes)
        starts[at + 1] = probes.size[0]
    points = np.empty((starts[-1], n_features))
    for at in range(len(bases)):
        base, given_up = bases[at], _change_to_give_up(space, bases[at])
        for probe in range(starts[at], starts[at + 1]):
            feature = probes.features[probe]
            copy_into(points[probe], base)
            points[probe, feature] = probes.values[probe]
            if given_up >= 0 and base[feature] == space.row[feature]:
                points[probe, given_up] = space.row[given_up]
    return points, probes.features[: starts[-1]], starts


@kernel
def update_promise(
    space: RowSpace, plan: Round, swept: Points, features: Ints, starts: Ints
) -> None:
    """Note how much each new move gained at best in a wide sweep, beside the best of all."""
    best = np.empty(len(space.moves))
    for base in range(plan.n_wide):
        overall, is_graded = 0.0, False  # labels tell nothing of a move that falls short
        for at in range(len(best)):
            best[at] = -1.0
        for probe in range(starts[base], starts[base + 1]):
            feature, gain = features[probe], swept.heights[probe] - plan.bases.heights[base]
            at = move_to(space, feature, swept.cells[probe, feature])
            if at != NO_MOVE and at != move_to(space, feature, plan.bases.cells[base, feature]):
                best[at] = max(best[at], max(gain, 0.0))
                is_graded |= gain > 0 and overall > 0 and gain != overall
                overall = max(overall, best[at])
        for at, move in enumerate(space.moves):
            if best[at] >= 0 and is_graded:
                seen = max(np.sqrt(best[at] / overall), LEAST_PROMISE)
                move.promise = seen if move.promise > 1 else max(seen, PROMISE_DECAY * move.promise)


@inline
def _change_to_give_up(space: RowSpace, base: Floats) -> int:
    """A random one, if `max_changes` leaves no room for another; else -1."""
    n_changes, chosen = 0, -1
    for feature in range(len(base)):
        at = move_to(space, feature, base[feature])
        if at != NO_MOVE and space.moves[at].counts:
            n_changes += 1
            chosen = feature if uniform(space) * n_changes < 1 else chosen
    return chosen if n_changes == space.max_changes else -1


@inline
def spare_of(plan: Round, at: int) -> float:
    """How much more than a base a point of its sweep may cost."""
    cost = plan.bases.costs[at]
    share = (STRETCH if cost else SHORT) if at < plan.n_wide else 1.0
    return max(share * plan.limit - cost, 0.0)


@subroutine
def _add_nearby(space: RowSpace, base: Floats, spare: float, zoom: float, probes: Probes) -> None:
    for_distance, _, _, n_changes = bill(space, base)
    window = zoom * for_distance
    reach = window + spare if zoom >= 1 else window
    for feature in range(len(base)):
        at = move_to(space, feature, base[feature])
        if at == NO_MOVE:
            continue
        move, amount = space.moves[at], amount_of(space.moves[at], base[feature])
        if zoom >= 1:
            _add(probes, feature, space.row[feature], base)
        back = min(amount, window / move.price if move.price else zoom * amount)
        on = min(move.furthest - amount, reach / move.price if move.price else np.inf)
        # One change that uses up the limit has no other to trade with, and can only get shorter.
        is_alone = n_changes == 1 and spare == 0
        count = PROBES_OF_ONE_CHANGE // (1 + (zoom < 1)) if is_alone else NEARBY_PROBES
        phase = _next_phase(move)
        for k in range(count):
            share = (k + phase) / count
            if zoom >= 1 and not is_alone:  # a threshold is often just behind, or far behind
                share = share**2 / (share**2 + (1 - share) ** 2)
            _add(probes, feature, value_at(move, amount - back * share, -1.0), base)
        for k in range(0 if is_alone else count + 1):
            share = min((k + phase) / count, 1.0)
            further = _spread(0.3 * max(move.unit, amount), on, share) if zoom >= 1 else on * share
            _add(probes, feature, value_at(move, amount + further, 1.0), base)


@subroutine
def _add_new(space: RowSpace, base: Floats, rooms: Floats, is_row: bool, probes: Probes) -> None:
    """Each affordable move gets probes by its promise, the last of them as far as it may go."""
    usual = PROBES_FROM_ROW if is_row else PROBES_PER_MOVE
    most = min(usual * max(USUAL_MOVES / len(rooms), LEAST_SHARE), MOST_PROBES / len(rooms))
    for at, room in enumerate(rooms):
        move = space.moves[at]
        share = UNTRIED_SHARE if move.promise > 1 else move.promise ** (1.6 if is_row else 1.0)
        count = max(int(most * share + uniform(space)), int(is_row)) if room else 0
        phase = _next_phase(move)
        if count and room > VAST * move.unit:
            count += min(int(np.log10(room / (VAST * move.unit))), MOST_DECADES)
        for k in range(count):
            share = (k + phase) / (count - 1) if k < count - 1 else 1.0
            amount = _spread(move.unit, room, share**0.75)
            _add(probes, move.feature, value_at(move, amount, -1.0 if share >= 1 else 0.0), base)


@inline
def _next_phase(move: Record) -> float:
    """By the golden ratio, so that each sweep probes the widest gaps that the others left."""
    move.phase = (move.phase + 0.618034) % 1
    return move.phase


@inline
def _spread(unit: float, room: float, share: float) -> float:
    """An amount up to `room`: in proportion below the unit, and on a logarithmic scale above it."""
    return room if share == 1 else unit * np.expm1(share * np.log1p(room / unit))


@subroutine
def _add_donated(
    space: RowSpace, base: Floats, rooms: Floats, pool: Points, probes: Probes
) -> None:
    """The changes of some points of the pool, since those tend to end just past a threshold."""
    for _ in range(DONORS):
        for feature, value in enumerate(pool.cells[int(uniform(space) * len(pool.cells))]):
            at = move_to(space, feature, value)
            if at != NO_MOVE and amount_of(space.moves[at], value) <= rooms[at]:
                _add(probes, feature, value, base)


@subroutine
def _find_rooms(space: RowSpace, base: Floats, spare: float, rooms: Floats) -> None:
    """How far each new move may go: beside the base's changes or, failing that, in place of one."""
    for_distance, _, dearest, n_changes = bill(space, base)
    for at in range(len(rooms)):
        move, rooms[at] = space.moves[at], 0.0
        current = move_to(space, move.feature, base[move.feature])
        if current == at:
            continue
        funds = spare + for_distance / 2
        if current != NO_MOVE:
            funds = spare + cost_of(space.moves[current], base[move.feature])
        elif n_changes > 1 and funds <= _entry_cost(move):
            funds = spare + dearest
        if funds > _entry_cost(move):
            rooms[at] = min(
                move.furthest, (funds - move.fee) / move.price if move.price else np.inf
            )


@inline
def _entry_cost(move: Record) -> float:
    return move.fee + move.price * move.nearest


@inline
def _add(probes: Probes, feature: int, value: float, base: Floats) -> None:
    """Unless it is the base, or the last probe over again."""
    size = probes.size[0]
    is_repeat = size and probes.features[size - 1] == feature and probes.values[size - 1] == value
    if value != base[feature] and not is_repeat:
        probes.features[size], probes.values[size], probes.size[0] = feature, value, size + 1
