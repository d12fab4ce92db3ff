"""The active set: which bounds hold a row's answer. With the weights, it gives the Jacobian.

Each node of each row has these flags:

FREE      It lies strictly inside its range, so that proposals move it.
FOLLOWS   It takes a part of a change in its parent's share (`greedy`), or it is a leaf that takes
          a part of a change in the total (`joint`).
MASKED    Its proposal is minus infinity.
AT_LOWER  It is held by the row's own lower bound, not by a tighter one of the tree.
AT_UPPER  Likewise.

They are stored as `pack` gives them, in an array of shape (rows / 8, flags, nodes). A batch with
neither masks nor bounds of its own has only the first two.
"""

import numpy as np
from numpy.typing import NDArray

from optworkers._jit.decorators import noalloc_kernel, subroutine
from optworkers._jit.simd import Mask, Vector, any_true, maximum, minimum, pack, where
from optworkers._util.arrays import Floats
from optworkers.projection.kernels.box_simplex import rounding_error
from optworkers.projection.kernels.layout import Layout, Nodes
from optworkers.projection.kernels.simd import (
    LANES,
    Ranges,
    Tiles,
    as_limits,
    children,
    has_priorities,
    leaves_under,
    splat,
    unpack,
    weight_of,
)

Bits = NDArray[np.uint8]
FLAG_COUNT = 5
FREE, FOLLOWS, MASKED, AT_LOWER, AT_UPPER = range(FLAG_COUNT)
ALL_LANES = 0xFF


@subroutine
def find_active_set(
    layout: Layout, workspace: Tiles, joint: bool, ranged: bool, size: Vector, active_set: Bits
) -> Vector:
    """Fill in FREE and FOLLOWS. `size` is the sum of the magnitudes of the leaves' shares.

    Returns the margin within which a node counts as on a bound.
    """
    free, follows = active_set[FREE], active_set[FOLLOWS]
    root = layout.groups[0]
    leaves = leaves_under(layout, root)
    margin = 2 * rounding_error(len(leaves), size)
    rising = workspace.share[root.node] < workspace.bounds.upper[root.node] - margin
    for node in range(root.node):
        free[node] = follows[node] = pack(_inside(node, workspace, workspace.bounds, margin))
    free[root.node], follows[root.node] = 0, ALL_LANES
    if ranged:
        free[root.node] = pack(
            abs(workspace.share[root.node] - workspace.proposal[root.node]) <= margin
        )

    if joint:
        follows[len(leaves) : root.node] = 0
        for leaf in leaves:
            follows[leaf] = pack(_inside(leaf, workspace, workspace.narrowed, margin))
        _add_first_movers(
            leaves, workspace, workspace.narrowed, margin, rising, unpack(ALL_LANES), follows
        )
        return margin
    for group in layout.groups:
        members, moves = children(layout, group), unpack(free[group.node] | follows[group.node])
        if has_priorities(layout, group):
            for node in members:
                follows[node] = pack(_inside(node, workspace, workspace.narrowed, margin))
                moves |= unpack(free[node])
            _add_first_movers(
                members, workspace, workspace.narrowed, margin, rising, moves, follows
            )
        else:
            _add_first_movers(members, workspace, workspace.bounds, margin, rising, moves, follows)
    return margin


@subroutine
def find_binding_bounds(
    layout: Layout,
    workspace: Tiles,
    joint: bool,
    ranged: bool,
    given: Floats,
    margin: Vector,
    active_set: Bits,
) -> None:
    """Fill in AT_LOWER and AT_UPPER."""
    share, box = workspace.share, workspace.bounds
    free, at_lower, at_upper = active_set[FREE], active_set[AT_LOWER], active_set[AT_UPPER]
    root = len(free) - 1
    limits, has_bounds = as_limits(given, len(free))
    if not has_bounds:
        for node in range(len(free)):
            at_lower[node] = at_upper[node] = 0
        return
    is_up, on_both = at_upper, unpack(0)
    for node in range(root):
        above = share[node] > box.lower[node] + margin
        is_up[node] = pack(above)
        on_both |= ~above & (share[node] >= box.upper[node] - margin)
    is_up[root] = pack(workspace.proposal[root] > share[root])
    if any_true(on_both):
        _find_pressed_sides(layout, workspace, joint, margin, active_set, is_up)
    for node in range(len(free)):
        held, up = ~unpack(free[node]), unpack(is_up[node])
        at_lower[node] = pack(held & ~up & (limits.lower[node] >= box.lower[node]))
        at_upper[node] = pack(held & up & (limits.upper[node] <= box.upper[node]))
    if not ranged:
        at_lower[root] = at_upper[root] = 0


@subroutine
def _find_pressed_sides(
    layout: Layout, workspace: Tiles, joint: bool, margin: Vector, active_set: Bits, is_up: Bits
) -> None:
    """A node whose range is one point lies on both bounds. The one that holds it is the one that it
    presses against, which its group's shift tells: the sign of the bound's Lagrange multiplier."""
    proposal, share, box, _, shift, weight = workspace
    free, follows, root = active_set[FREE], active_set[FOLLOWS], layout.groups[0].node
    leaves = root + 1 - len(layout.groups)
    for group in layout.groups[::-1]:  # -inf where nothing free shows the shift
        shift[group.node] = -np.inf
        for node in children(layout, group):
            own = (share[node] - proposal[node]) / weight_of(weight, node)
            own = shift[node] if joint and node >= leaves else own
            shows = unpack(free[node] if joint else free[node] & follows[node])
            shift[group.node] = maximum(where(shows, own, -np.inf), shift[group.node])
    shift[root] = where(shift[root] > -np.inf, shift[root], 0.0)
    for group in layout.groups:
        moving = splat(np.nan)  # the priority that the shift is for, if any
        for node in children(layout, group):
            moving = where(unpack(follows[node]), layout.priority[node], moving)
        if group.node == root:  # within its range, nothing is shifted
            moving = where(unpack(free[root]), np.nan, moving)
        for node in children(layout, group):
            move = weight_of(weight, node) * shift[group.node]
            move = where(moving > layout.priority[node], move * np.inf, move)
            move = where(moving < layout.priority[node], 0.0, move)
            presses_up = proposal[node] + move > share[node]
            if joint and node >= leaves:
                presses_up = shift[group.node] > shift[node]
            presses_up &= share[node] >= box.upper[node] - margin
            is_up[node] |= pack(presses_up) & ~active_set[MASKED, node]
            if node >= leaves:
                outwards = where(unpack(is_up[node]), np.inf, -np.inf)
                is_own = (shift[node] > -np.inf) & ~unpack(free[node] if joint else 0)
                shift[node] = where(is_own, shift[node], shift[group.node] if joint else outwards)


@subroutine
def _inside(node: int, workspace: Tiles, box: Ranges, margin: Vector) -> Mask:
    share = workspace.share[node]
    return (share > box.lower[node] + margin) & (share < box.upper[node] - margin)


@subroutine
def _add_first_movers(
    members: Nodes,
    workspace: Tiles,
    box: Ranges,
    margin: Vector,
    rising: Mask,
    moves: Mask,
    follows: Bits,
) -> None:
    """Where no member is inside the box and yet their total `moves`, add the first to move."""
    any_inside = 0
    for node in members:
        any_inside |= follows[node]
        if any_inside == ALL_LANES:
            return
    stuck = moves & ~unpack(any_inside)
    if not any_true(stuck):
        return

    nearest = splat(np.inf)
    for node in members:
        leeway = margin / weight_of(workspace.weight, node)
        nearest = minimum(_shift_to_move(node, workspace, box, margin, rising) + leeway, nearest)
    stuck &= nearest < np.inf
    tied = nearest + rounding_error(1, abs(nearest))
    for node in members:
        follows[node] |= pack(
            stuck & (_shift_to_move(node, workspace, box, margin, rising) <= tied)
        )


@subroutine
def _shift_to_move(
    node: int, workspace: Tiles, box: Ranges, margin: Vector, rising: Mask
) -> Vector:
    """How far the shift must go, up or down, for a node to leave its bound; inf if it cannot."""
    share, proposal = workspace.share[node], workspace.proposal[node]
    room = where(rising, box.upper[node] - share, share - box.lower[node])
    gap = where(rising, share - proposal, proposal - share)
    return where(room > margin, gap / weight_of(workspace.weight, node), np.inf)


@noalloc_kernel
def to_codes(active_set: Bits, codes: Bits) -> None:
    """Fill in `codes`, (rows, nodes): a byte for each node, with a bit for each flag."""
    for row in range(len(codes)):
        lane, own = np.uint8(1 << (row % LANES)), codes[row]
        own[:] = 0
        for flag in range(active_set.shape[1]):
            bit, packed = np.uint8(1 << flag), active_set[row // LANES, flag]
            for node in range(len(own)):
                own[node] |= bit if packed[node] & lane else np.uint8(0)


@noalloc_kernel
def from_codes(codes: Bits, active_set: Bits) -> None:
    """Set the flags that `to_codes` was given, in an `active_set` of zeros."""
    for row in range(len(codes)):
        lane, own = np.uint8(1 << (row % LANES)), codes[row]
        for flag in range(active_set.shape[1]):
            bit, packed = np.uint8(1 << flag), active_set[row // LANES, flag]
            for node in range(len(own)):
                packed[node] |= lane if own[node] & bit else np.uint8(0)
