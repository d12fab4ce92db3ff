"""Weights: a node moves by its weight times a shift that it has in common with its siblings.

A proportional weight is the proposal's size. A leaf that asks for nothing has the smallest weight
instead of none, so it moves only when no other can, and the search needs no case for it.

A row's *weighing* is what its Jacobian needs beside the active set: for each leaf the number whose
size is its weight, and for each group the shift of its children. It is stored tile after tile.
If all rows have the same weights and no shifts are wanted, the first tile may serve them all.
"""

from optworkers._jit.decorators import inline, subroutine
from optworkers._jit.simd import (
    Mask,
    Vector,
    clip,
    load_vector,
    maximum,
    minimum,
    prefetch,
    store,
    where,
)
from optworkers._util.arrays import Floats
from optworkers.projection.kernels.active_set import FOLLOWS, FREE, Bits
from optworkers.projection.kernels.box_simplex import EPSILON
from optworkers.projection.kernels.layout import LARGEST_NUMBER, SMALLEST_WEIGHT, Layout
from optworkers.projection.kernels.simd import LANES, Tile, Tiles, children, splat, sum_over, unpack

NEGLIGIBLE = 1e10 * SMALLEST_WEIGHT  # more than any group weighs whose leaves all ask for nothing


@subroutine
def weigh(layout: Layout, given: Tile, weight: Tile, weighing: Floats, row: int) -> Mask:
    """Set every node's weight from the leaves' numbers. Tell the rows where one is no weight."""
    nodes, lightest = len(layout.lower), splat(1.0)
    for leaf in range(nodes - len(layout.groups)):
        store(weighing, row * nodes + leaf * LANES, given[leaf])
        prefetch(weighing, (row + LANES) * nodes + leaf * LANES)
        weight[leaf] = _size(given[leaf])
        lightest = minimum(minimum(given[leaf], weight[leaf]), lightest)
    _add_up(layout, weight)
    return lightest <= SMALLEST_WEIGHT


@subroutine
def read_weighing(layout: Layout, weighing: Floats, row: int, stored: Tile, weight: Tile) -> None:
    if row >= len(weighing):
        return
    nodes = len(layout.lower)
    for node in range(nodes):
        stored[node] = numbers = load_vector(weighing, row * nodes + node * LANES, LANES)
        prefetch(weighing, (row + LANES) * nodes + node * LANES)
        weight[node] = _size(numbers)
    _add_up(layout, weight)


@inline
def _size(number: Vector) -> Vector:
    """A masked leaf is weightless too."""
    return maximum(where(abs(number) <= LARGEST_NUMBER, abs(number), 0.0), SMALLEST_WEIGHT)


@inline
def _add_up(layout: Layout, weight: Tile) -> None:
    for group in layout.groups[:0:-1]:
        weight[group.node] = sum_over(children(layout, group), weight)


@subroutine
def drop_traces(leaves: int, size: Vector, workspace: Tiles) -> None:
    """Take back the trace of a share that a leaf got for the smallest weight."""
    _, share, box, _, _, weight = workspace
    for leaf in range(leaves):
        is_trace = (weight[leaf] <= SMALLEST_WEIGHT) & (abs(share[leaf]) < EPSILON**2 * size)
        share[leaf] = where(
            is_trace, clip(splat(0.0), box.lower[leaf], box.upper[leaf]), share[leaf]
        )


@subroutine
def write_shifts(
    layout: Layout, joint: bool, workspace: Tiles, active_set: Bits, weighing: Floats, row: int
) -> None:
    """For each group, the shift of its children that move, which derivatives by weights need."""
    proposal, share, _, _, _, weight = workspace
    free, follows = active_set[FREE], active_set[FREE if joint else FOLLOWS]
    shifted = len(free) - len(layout.groups) * joint  # `joint` shifts only leaves
    for group in layout.groups:
        moved = weights = splat(0.0)
        for node in children(layout, group):
            moves = unpack(free[node] & follows[node] if node < shifted else 0)
            moved = where(moves, moved + (share[node] - proposal[node]), moved)
            weights = where(moves, weights + weight[node], weights)
        shift = where(weights > NEGLIGIBLE, moved / weights, 0.0)
        store(weighing, row * len(free) + group.node * LANES, shift)
