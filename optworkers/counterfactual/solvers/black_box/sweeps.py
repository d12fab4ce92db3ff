"""Sweeps: the points that differ from a base in one feature.

A narrow sweep undoes, shortens and lengthens the base's own changes. A wide one also tries others.
"""

from typing import NamedTuple

import numpy as np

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
NEARBY_PROBES, PROBES_OF_ONE_CHANGE = 10, 32  # each way, for each change
PROBES_PER_MOVE, FEWEST_PROBES, MOST_PROBES = 2, 48, 2_000  # for the moves that a base lacks
ROW_PROBES = 4  # times as many from the row itself, where each may be an answer
DONORS = 12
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
def sweep(space: RowSpace, plan: Round, pool: Points, promise: Floats) -> tuple[Floats, Ints, Ints]:
    """The points of all sweeps, the feature that each changes, and where each sweep starts."""
    bases, n_features = plan.bases.cells, len(space.row)
    room = len(bases) * (2 * PROBES_OF_ONE_CHANGE + n_features * (2 * NEARBY_PROBES + 2))
    room += plan.n_wide * (MOST_PROBES + len(promise) * (2 + MOST_DECADES) + DONORS * n_features)
    probes = Probes(np.empty(room, np.int64), np.empty(room), np.zeros(1, np.int64))
    starts = np.zeros(len(bases) + 1, np.int64)
    for at, base in enumerate(bases):
        _add_nearby(space, base, spare_of(plan, at) if plan.zoom >= 1 else 0.0, plan.zoom, probes)
        if at < plan.n_wide:
            rooms = _affordable_amounts(space, base, spare_of(plan, at))
            _add_new(space, base, rooms, promise, plan.bases.costs[at] == 0, probes)
            _add_donated(space, base, rooms, pool, probes)
        starts[at + 1] = probes.size[0]
    points = np.empty((starts[-1], n_features))
    for at, base in enumerate(bases):
        for probe in range(starts[at], starts[at + 1]):
            for feature in range(n_features):
                points[probe, feature] = base[feature]
            points[probe, probes.features[probe]] = probes.values[probe]
    return points, probes.features[: starts[-1]], starts


@inline
def spare_of(plan: Round, at: int) -> float:
    """How much more than a base a point of its sweep may cost."""
    cost = plan.bases.costs[at]
    return max((STRETCH if at < plan.n_wide and cost else 1) * plan.limit - cost, 0.0)


@subroutine
def _add_nearby(space: RowSpace, base: Floats, spare: float, zoom: float, probes: Probes) -> None:
    for_distance, _, _, n_changes = bill(space, base)
    window = zoom * for_distance
    for feature in range(len(base)):
        at = move_to(space, feature, base[feature])
        if at == NO_MOVE:
            continue
        move, amount = space.moves[at], amount_of(space.moves[at], base[feature])
        _add(probes, feature, space.row[feature], base)
        back = min(amount, window / move.price if move.price else zoom * amount)
        on = min(move.furthest - amount, (window + spare) / move.price if move.price else np.inf)
        # One change that uses up the limit has no other to trade with, and can only get shorter.
        is_alone = n_changes == 1 and spare == 0 and zoom >= 1
        count = PROBES_OF_ONE_CHANGE if n_changes == 1 and spare == 0 else NEARBY_PROBES
        for k in range(count):
            share = (k + uniform(space)) / count
            if zoom >= 1:  # crowd both ends: a threshold is often just behind, or far behind
                share = share**2 / (share**2 + (1 - share) ** 2)
            _add(probes, feature, value_at(move, amount - back * share, -1), base)
        for k in range(0 if is_alone else NEARBY_PROBES + 1):
            share = min((k + uniform(space)) / NEARBY_PROBES, 1.0) ** (2.5 if zoom >= 1 else 1.0)
            _add(probes, feature, value_at(move, amount + on * share, 1), base)


@subroutine
def _add_new(
    space: RowSpace, base: Floats, rooms: Floats, promise: Floats, is_row: bool, probes: Probes
) -> None:
    """The affordable moves share the probes by their promise; more evenly from the row itself."""
    count = max(PROBES_PER_MOVE * len(rooms), FEWEST_PROBES) * (ROW_PROBES if is_row else 1)
    count, power, total = min(count, MOST_PROBES), 0.3 if is_row else 1.0, 0.0
    for at in range(len(rooms)):
        total += promise[at] ** power if rooms[at] else 0.0
    for at in range(len(rooms)):
        move, room = space.moves[at], rooms[at]
        n_probes = int(count * promise[at] ** power / total + uniform(space)) if room else 0
        unit = max(abs(move.origin), move.step) or 1.0
        if n_probes and room > VAST * unit:
            n_decades = min(int(np.log10(room / unit)) - 1, MOST_DECADES)
            for k in range(n_decades):
                amount = 0.1 * unit * (0.1 * room / unit) ** ((k + uniform(space)) / n_decades)
                _add(probes, move.feature, value_at(move, amount, 0), base)
        for k in range(n_probes):
            share = 1.0 if k == n_probes - 1 else (k + uniform(space)) / (n_probes - 1)
            amount = room * share**2 * np.sqrt(share)
            _add(probes, move.feature, value_at(move, amount, -1 if share == 1 else 0), base)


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


@kernel
def _affordable_amounts(space: RowSpace, base: Floats, spare: float) -> Floats:
    """How far each new move may go: beside the base's changes or, failing that, in place of one."""
    for_distance, _, dearest, n_changes = bill(space, base)
    rooms = np.zeros(len(space.moves))
    for at in range(len(rooms)):
        move = space.moves[at]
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
    return rooms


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
