"""The points that the search tries around a base: sweeps of single features, and mutants."""

import numpy as np

from optworkers._jit.decorators import inline, kernel, subroutine
from optworkers._util.arrays import Floats, Ints, Record
from optworkers.counterfactual.solvers.black_box.row_space import (
    NO_MOVE,
    RowSpace,
    amount_of,
    cost_of,
    move_to,
    uniform,
    value_at,
)

# A range this many times a feature's own size is vast, and gets a probe in each decade besides.
VAST, MOST_DECADES = 1e3, 16


@kernel
def nearby_probes(
    space: RowSpace, base: Floats, spare: float, zoom: float, count: int
) -> tuple[Ints, Floats]:
    """Features and values that undo each change of the base, shorten it and lengthen it.

    A change moves by at most `zoom` times what the base pays for distance, and `spare` on top.
    """
    features, values = _room_for(len(base) * (2 * count + 2))
    window, size = zoom * _bill(space, base)[0], 0
    for feature in range(len(base)):
        at = move_to(space, feature, base[feature])
        if at == NO_MOVE:
            continue
        move, amount = space.moves[at], amount_of(space.moves[at], base[feature])
        size = _append(features, values, size, feature, space.row[feature], base)
        back = min(amount, window / move.price if move.price else amount)
        on = min(move.furthest - amount, (window + spare) / move.price if move.price else np.inf)
        for k in range(count):
            share = (k + uniform(space)) / count
            if zoom >= 1:  # crowd both ends: a threshold is often just behind, or far behind
                share = share**2 / (share**2 + (1 - share) ** 2)
            value = value_at(move, amount - back * share, -1)
            size = _append(features, values, size, feature, value, base)
        for k in range(count + 1):
            share = min((k + uniform(space)) / count, 1.0) ** (2.5 if zoom >= 1 else 1.0)
            value = value_at(move, amount + on * share, 1)
            size = _append(features, values, size, feature, value, base)
    return features[:size], values[:size]


@kernel
def new_probes(
    space: RowSpace, base: Floats, spare: float, promise: Floats, count: int, donors: Floats
) -> tuple[Ints, Floats]:
    """About `count` features and values for moves that the base lacks, shared by their promise.

    The changes of the donors are tried too, since those tend to end just past a threshold.
    """
    rooms, weight = _affordable_amounts(space, base, spare), 0.0
    for at in range(len(rooms)):
        weight += promise[at] * (rooms[at] > 0)
    features, values = _room_for(count + len(rooms) * (2 + MOST_DECADES) + donors.size)
    size = 0
    for at in range(len(rooms)):
        move, room = space.moves[at], rooms[at]
        if room == 0:
            continue
        n_probes = int(count * promise[at] / weight + uniform(space))
        unit = max(abs(move.origin), move.step) or 1.0
        if n_probes and room > VAST * unit:
            n_decades = min(int(np.log10(room / unit)) - 1, MOST_DECADES)
            for k in range(n_decades):
                amount = 0.1 * unit * (0.1 * room / unit) ** ((k + uniform(space)) / n_decades)
                size = _append(
                    features, values, size, move.feature, value_at(move, amount, 0), base
                )
        for k in range(n_probes):
            share = 1.0 if k == n_probes - 1 else ((k + uniform(space)) / (n_probes - 1)) ** 2.5
            value = value_at(move, room * share, -1 if share == 1 else 0)
            size = _append(features, values, size, move.feature, value, base)
    for feature in range(len(base)):
        for value in donors[:, feature]:
            at = move_to(space, feature, value)
            if at != NO_MOVE and amount_of(space.moves[at], value) <= rooms[at]:
                size = _append(features, values, size, feature, value, base)
    return features[:size], values[:size]


@kernel
def with_each(base: Floats, features: Ints, values: Floats) -> Floats:
    points = np.empty((len(features), len(base)))
    for at in range(len(features)):
        for feature in range(len(base)):
            points[at, feature] = base[feature]
        points[at, features[at]] = values[at]
    return points


@kernel
def mutants(space: RowSpace, base: Floats, limit: float, count: int, most_new: int) -> Floats:
    """Points that differ from the base in several features at random, and cost nearly `limit`.

    They find what no single change hints at, as with a model that gives only labels.
    """
    points = np.empty((count, len(base)))
    for point in points:
        spread, dropped = uniform(space) ** 2, 0.6 * uniform(space) ** 2
        for feature in range(len(base)):
            point[feature] = space.row[feature]
            at = move_to(space, feature, base[feature])
            if at != NO_MOVE and uniform(space) > dropped:
                factor = np.exp(3 * spread * (uniform(space) - uniform(space)))
                amount = factor * amount_of(space.moves[at], base[feature])
                point[feature] = value_at(space.moves[at], amount, 0)
        power = 3 * uniform(space)
        for _ in range(int((most_new + 2) ** uniform(space)) - 1):
            move = space.moves[int(uniform(space) * len(space.moves))]
            point[move.feature] = value_at(move, move.furthest * uniform(space) ** power, 0)
        _fit_within(space, point, limit * (1 - 0.1 * uniform(space) ** 2))
    return points


@subroutine
def _fit_within(space: RowSpace, point: Floats, limit: float) -> None:
    """Undo changes at random until the fees fit, and then shorten or lengthen all alike."""
    for_distance, fees, _, n_changes = _bill(space, point)
    while n_changes > space.max_changes or (n_changes and fees >= limit):
        feature = int(uniform(space) * len(point))
        while move_to(space, feature, point[feature]) == NO_MOVE:
            feature = (feature + 1) % len(point)
        point[feature] = space.row[feature]
        for_distance, fees, _, n_changes = _bill(space, point)
    if for_distance and limit < np.inf:
        for feature in range(len(point)):
            at = move_to(space, feature, point[feature])
            if at != NO_MOVE:
                amount = amount_of(space.moves[at], point[feature]) * (limit - fees) / for_distance
                point[feature] = value_at(space.moves[at], amount, -1)


@kernel
def _affordable_amounts(space: RowSpace, base: Floats, spare: float) -> Floats:
    """How far each new move may go: beside the base's changes or, failing that, in place of one."""
    for_distance, _, dearest, n_changes = _bill(space, base)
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


@subroutine
def _bill(space: RowSpace, point: Floats) -> tuple[float, float, float, int]:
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


@kernel
def _room_for(count: int) -> tuple[Ints, Floats]:
    return np.empty(count, np.int64), np.empty(count)


@inline
def _append(
    features: Ints, values: Floats, size: int, feature: int, value: float, base: Floats
) -> int:
    """Add a probe, unless it is the base or the last one over again. Returns the new size."""
    if value == base[feature] or (
        size and features[size - 1] == feature and values[size - 1] == value
    ):
        return size
    features[size], values[size] = feature, value
    return size + 1
