"""The points worth going on from: in each band of cost, the highest with different moves.

A pool begins with the row itself and the best point so far. That is the cheapest answer or, until
there is one, the highest point within the limit.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import inline, kernel, noalloc_kernel, subroutine
from optworkers._util.arrays import Flags, Floats, Ints, Records, record_type
from optworkers.counterfactual.solvers.black_box.row_space import (
    RowSpace,
    is_changed,
    move_to,
    price,
    uniform,
)

ROW, BEST = 0, 1
# Where each band ends, as a share of the cost to beat. A dearer point may yet be shortened.
BANDS = np.array([0, 0.3, 0.45, 0.6, 0.7, 0.8, 0.88, 0.94, 0.98, 1, 1.02, 1.06, 1.12, 1.25])
PER_BAND = 16
N_KEYS = 1021  # sets of moves are told apart by a hash below this
WIDE_BASES, NARROW_BASES = 5, 3  # in a round, at most
SEEN, MEMORY_SIZE = record_type(digest=np.int64, height=float), 2_048


class Points(NamedTuple):
    cells: Floats
    costs: Floats
    heights: Floats

    def take(self, which: Ints) -> "Points":
        return Points(self.cells.take(which, 0), self.costs[which], self.heights[which])


@kernel
def screen(
    space: RowSpace, cells: Floats, is_broken: Flags, memory: Records
) -> tuple[Points, Ints, Floats]:
    """The points, their digests, and those that the model must score, whose height is NaN.

    It never sees one that breaks a rule, whose height is minus infinity, nor one in the memory.
    """
    points = Points(cells, np.empty(len(cells)), np.empty(len(cells)))
    digests, unknown, size = np.empty(len(cells), np.int64), np.empty(cells.shape), 0
    for at in range(len(cells)):
        point = cells[at]
        points.costs[at], digests[at] = price(space, point), _digest(space, point)
        if len(is_broken) and is_broken[at]:
            points.costs[at] = np.inf
        seen = memory[digests[at] & (MEMORY_SIZE - 1)]
        points.heights[at] = seen.height if seen.digest == digests[at] else np.nan
        if points.costs[at] == np.inf:
            points.heights[at] = -np.inf
        elif seen.digest != digests[at]:
            copy_into(unknown[size], point)
            size += 1
    return points, digests, unknown[:size]


@noalloc_kernel
def fill_in(points: Points, digests: Ints, heights: Floats, memory: Records) -> None:
    """The heights that were unknown, which the memory keeps until others take their place."""
    size = 0
    for at, digest in enumerate(digests):
        if np.isnan(points.heights[at]):
            seen = memory[digest & (MEMORY_SIZE - 1)]
            seen.digest, seen.height, points.heights[at] = digest, heights[size], heights[size]
            size += 1


@noalloc_kernel
def note_best(pool: Points, points: Points, bar: float, limit: float) -> float:
    """Update the pool's best point, and return the new limit. An answer is as high as `bar`."""
    for at in range(len(points.costs)):
        cost, height, highest = points.costs[at], points.heights[at], pool.heights[BEST]
        is_higher = height > highest or (height == highest and cost < pool.costs[BEST])
        if cost < limit and (height >= bar or (is_higher and highest < bar)):
            pool.costs[BEST], pool.heights[BEST] = cost, height
            limit = cost if height >= bar else limit
            copy_into(pool.cells[BEST], points.cells[at])
    return limit


@kernel
def survivors(space: RowSpace, points: Points, to_beat: float) -> Ints:
    """The places of the points to keep, among a pool followed by new points."""
    n_slots = len(BANDS) * PER_BAND + 2
    kept, keys = np.empty(n_slots, np.int64), np.empty(n_slots, np.int64)
    lowest = np.empty(len(BANDS), np.int64)  # the slot of each band to give up next
    for slot in range(2, n_slots):
        kept[slot], keys[slot], lowest[(slot - 2) // PER_BAND] = -1, -1, slot
    for at in range(len(points.costs)):
        band = 0
        while band < len(BANDS) and points.costs[at] > BANDS[band] * to_beat:
            band += 1
        if band == len(BANDS) or not _is_better(points, at, kept[lowest[band]]):
            continue
        key, slot = _key(space, points.cells[at]), lowest[band]
        slots = range(band * PER_BAND + 2, (band + 1) * PER_BAND + 2)
        for other in slots:
            if keys[other] == key:
                slot = other
        if _is_better(points, at, kept[slot]):
            kept[slot], keys[slot] = at, key
            for other in slots:
                if kept[lowest[band]] >= 0 and _is_better(points, kept[lowest[band]], kept[other]):
                    lowest[band] = other
    kept[ROW], kept[BEST], size = ROW, BEST, 0
    for slot in range(n_slots):
        if kept[slot] >= 0:
            kept[size], size = kept[slot], size + 1
    return kept[:size]


@kernel
def choose_bases(
    space: RowSpace, pool: Points, visits: Ints, to_beat: float, n_changes: int
) -> tuple[Ints, int]:
    """The places of the points to sweep next, and how many of the first get a wide sweep.

    Those lie up to one change short of the cost to beat, and the others near it. `n_changes` is 0
    while there is no answer. `visits` counts by key, for narrow sweeps and then for wide ones.
    """
    bases, size = np.empty(WIDE_BASES + NARROW_BASES + 2, np.int64), 0
    if n_changes == 0:
        bases[0] = _choose(space, pool, visits[1], to_beat)
        bases[1] = _choose(space, pool, visits[1], (0.3 + 0.7 * uniform(space)) * to_beat)
        return bases[:2], 2
    if uniform(space) * n_changes < 1.5:
        bases[0], size = ROW, 1
    for _ in range(min(2 * n_changes - 2, WIDE_BASES)):
        share = 1 - (1.4 * uniform(space) - 0.1) / n_changes
        bases[size], size = _choose(space, pool, visits[1], share * to_beat), size + 1
    n_wide, bases[size] = size, BEST
    for _ in range(min(n_changes, NARROW_BASES)):
        size += 1
        bases[size] = _choose(space, pool, visits[0], (0.97 + 0.18 * uniform(space)) * to_beat)
    return bases[: size + 1], n_wide


@subroutine
def _choose(space: RowSpace, pool: Points, visits: Ints, most_cost: float) -> int:
    """A high point within a cost. The more often its moves were visited, the less likely it is."""
    passed = -1
    while True:
        chosen = -1
        for at in range(len(pool.costs)):
            is_left = pool.costs[at] <= most_cost and (passed < 0 or _is_better(pool, passed, at))
            if is_left and _is_better(pool, at, chosen):
                chosen = at
        if chosen < 0:
            return max(passed, ROW)
        key, passed = _key(space, pool.cells[chosen]), chosen
        if uniform(space) * (1 + visits[key]) ** 2 < 1:
            visits[key] += 1
            return chosen


@inline
def _is_better(points: Points, one: int, other: int) -> bool:
    """Higher, or as high and cheaper. Any point that has a height is better than none, -1."""
    if other < 0:
        return points.heights[one] > -np.inf
    if points.heights[one] == points.heights[other]:
        return points.costs[one] < points.costs[other]
    return points.heights[one] > points.heights[other]


@inline
def _digest(space: RowSpace, point: Floats) -> int:
    """63 bits that tell a point from any other; never 0, which an empty memory holds."""
    digest = 0
    for feature in range(len(point)):
        if is_changed(space, point, feature):
            for word in (feature + 1, int(np.float64(point[feature]).view(np.int64))):
                digest = (digest ^ word) * 0x2545F4914F6CDD1D
                digest ^= (digest >> 32) & 0xFFFFFFFF
    return digest | 1 << 62


@inline
def _key(space: RowSpace, point: Floats) -> int:
    key = 0
    for feature in range(len(point)):
        at = move_to(space, feature, point[feature])
        if at >= 0:
            key = (key * 1237 + at + 1) % N_KEYS
    return key
