"""Points that differ from a base in several features at random.

They find what no single change hints at, as with a model that gives only labels.
"""

import numpy as np

from optworkers._jit.decorators import kernel, subroutine
from optworkers._util.arrays import Floats
from optworkers.counterfactual.solvers.black_box.pool import BEST, ROW, Points
from optworkers.counterfactual.solvers.black_box.row_space import (
    NO_MOVE,
    RowSpace,
    amount_of,
    bill,
    move_to,
    uniform,
    value_at,
)

PER_CHANGE, MOST_CHANGES = 8, 4
WITHOUT_ANSWER, PER_STALE_ROUND = 16, 128
FLAT_BOOST = 24  # times as many where the pool has only two heights, so that sweeps tell little


@kernel
def mutants(space: RowSpace, pool: Points, limit: float, n_changes: int, n_stale: int) -> Floats:
    """Each costs nearly the limit. `n_changes` is 0 while there is no answer."""
    is_flat = n_changes > 0
    for height in pool.heights:
        is_flat &= height == pool.heights[ROW] or height == pool.heights[BEST]
    count = PER_CHANGE * min(n_changes - 1, MOST_CHANGES) * (FLAT_BOOST if is_flat else 1)
    base, most_new = BEST, 1 + is_flat
    if n_changes == 0:
        count = WITHOUT_ANSWER + PER_STALE_ROUND * n_stale
        base, most_new = BEST if n_stale % 2 else ROW, 2 * len(space.row)
    points = np.empty((count, len(space.row)))
    for at in range(count):
        point, other = points[at], int(uniform(space) * len(pool.heights))
        is_answer = is_flat and pool.heights[other] == pool.heights[BEST]
        _mutate(space, pool.cells[other if is_answer else base], most_new, point)
        _fit_within(space, point, limit * (1 - 0.1 * uniform(space) ** 2))
    return points


@subroutine
def _mutate(space: RowSpace, base: Floats, most_new: int, point: Floats) -> None:
    spread, dropped = uniform(space) ** 2, 0.6 * uniform(space) ** 2
    for feature in range(len(base)):
        point[feature] = space.row[feature]
        at = move_to(space, feature, base[feature])
        if at != NO_MOVE and uniform(space) > dropped:
            factor = np.exp(3 * spread * (uniform(space) - uniform(space)))
            amount = factor * amount_of(space.moves[at], base[feature])
            point[feature] = value_at(space.moves[at], amount, 0.0)
    power = 3 * uniform(space)
    for _ in range(int((most_new + 2) ** uniform(space)) - 1):
        move = space.moves[int(uniform(space) * len(space.moves))]
        point[move.feature] = value_at(move, move.furthest * uniform(space) ** power, 0.0)


@subroutine
def _fit_within(space: RowSpace, point: Floats, limit: float) -> None:
    """Undo changes at random until the fees fit, and then shorten or lengthen all alike."""
    for_distance, fees, _, n_changes = bill(space, point)
    while n_changes > space.max_changes or (n_changes and fees >= limit):
        feature = int(uniform(space) * len(point))
        while move_to(space, feature, point[feature]) == NO_MOVE:
            feature = (feature + 1) % len(point)
        point[feature] = space.row[feature]
        for_distance, fees, _, n_changes = bill(space, point)
    if for_distance and limit < np.inf:
        for feature in range(len(point)):
            at = move_to(space, feature, point[feature])
            if at != NO_MOVE:
                amount = amount_of(space.moves[at], point[feature]) * (limit - fees) / for_distance
                point[feature] = value_at(space.moves[at], amount, -1.0)
