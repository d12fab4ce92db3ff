"""The points worth going on from: in each band of cost, the highest with different moves."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import kernel, noalloc_kernel, subroutine
from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.solvers.black_box.row_space import RowSpace, move_to, uniform

# Where each band ends, as a share of the cost to beat. A dearer point may yet be shortened.
BANDS = np.array([0, 0.3, 0.45, 0.6, 0.7, 0.8, 0.88, 0.94, 0.98, 1, 1.02, 1.06, 1.12, 1.25])
PER_BAND = 16
N_KEYS = 4093  # sets of moves are told apart by a hash below this


class Points(NamedTuple):
    cells: Floats
    costs: Floats
    heights: Floats


@kernel
def survivors(space: RowSpace, points: Points, to_beat: float) -> tuple[Ints, Ints]:
    """The places of the points to keep, and the keys of their sets of moves."""
    kept, keys = np.full(len(BANDS) * PER_BAND, -1), np.full(len(BANDS) * PER_BAND, -1)
    lowest = np.arange(len(BANDS)) * PER_BAND  # the slot of each band to give up next
    for at in range(len(points.costs)):
        band = 0
        while band < len(BANDS) and points.costs[at] > BANDS[band] * to_beat:
            band += 1
        if band == len(BANDS) or not _is_better(points, at, kept[lowest[band]]):
            continue
        key, slot = _key(space, points.cells[at]), lowest[band]
        slots = range(band * PER_BAND, (band + 1) * PER_BAND)
        for other in slots:
            if keys[other] == key:
                slot = other
        if _is_better(points, at, kept[slot]):
            kept[slot], keys[slot] = at, key
            for other in slots:
                if kept[lowest[band]] >= 0 and _is_better(points, kept[lowest[band]], kept[other]):
                    lowest[band] = other
    size = 0
    for slot in range(len(kept)):
        if kept[slot] >= 0:
            kept[size], keys[size], size = kept[slot], keys[slot], size + 1
    return kept[:size], keys[:size]


@noalloc_kernel
def choose(space: RowSpace, pool: Points, keys: Ints, visits: Ints, most_cost: float) -> int:
    """A high point within a cost. The more often its moves were visited, the less likely it is."""
    chosen, passed = -1, -1
    while True:
        chosen = -1
        for at in range(len(keys)):
            is_left = pool.costs[at] <= most_cost and (passed < 0 or _is_better(pool, passed, at))
            if is_left and _is_better(pool, at, chosen):
                chosen = at
        if chosen < 0 or uniform(space) * (1 + visits[keys[chosen]]) ** 2 < 1:
            break
        passed = chosen
    chosen = chosen if chosen >= 0 else passed
    if chosen >= 0:
        visits[keys[chosen]] += 1
    return chosen


@subroutine
def _is_better(points: Points, one: int, other: int) -> bool:
    """Higher, or as high and cheaper. Any point that has a height is better than none, -1."""
    if other < 0:
        return points.heights[one] > -np.inf
    if points.heights[one] == points.heights[other]:
        return points.costs[one] < points.costs[other]
    return points.heights[one] > points.heights[other]


@subroutine
def _key(space: RowSpace, point: Floats) -> int:
    key = 0
    for feature in range(len(point)):
        at = move_to(space, feature, point[feature])
        if at >= 0:
            key = (key * 1237 + at + 1) % N_KEYS
    return key
