"""Products with the Jacobian from either side, in time linear in the tree's size.

A free node moves with its proposal, and a held one with the bound that holds it. What that leaves
of a change in their parent's share is split among the nodes that follow, by their weights. A held
group with nothing free inside it just passes on the changes in its children's bounds.

A change in a node's weight acts as a *push*: a change in that node's proposal alone, by the change
times the node's shift. So with weights, a product can also take a push for each node, after the
limits, and give the change in each node's shift, before the allocation.

Each `_pull_back` is the transpose of its `_push_forward`, step for step in the reverse order.
"""

from typing import Any, NamedTuple

from optworkers._jit.decorators import inline, noalloc_kernel, subroutine
from optworkers._jit.simd import Mask, Vector, where
from optworkers._util.arrays import Floats
from optworkers.projection.kernels.active_set import (
    ALL_LANES,
    AT_LOWER,
    AT_UPPER,
    FOLLOWS,
    FREE,
    MASKED,
    Bits,
)
from optworkers.projection.kernels.layout import LARGEST_NUMBER, Layout, Nodes
from optworkers.projection.kernels.simd import (
    LANES,
    Tile,
    as_layout,
    as_limits,
    as_tile,
    children,
    if_given,
    leaves_under,
    nth_tile,
    splat,
    sum_over,
    unpack,
    weight_of,
)
from optworkers.projection.kernels.transpose import read_tile, write_column, write_tile
from optworkers.projection.kernels.weights import NEGLIGIBLE, read_weighing

TILE_COUNT = 7


class Changes(NamedTuple):
    """Tangents on the way forward, and gradients on the way back."""

    value: Tile  # of the proposals at one end, and of the shares at the other
    bound: Tile  # of the bound that holds each node
    block: Tile  # `joint` only: the weight of the free leaves in each group's block
    # The rest are None without weights.
    push: Tile
    shift: Tile
    weight: Tile
    weighing: Tile


@noalloc_kernel
def multiply(
    layout_fields: tuple[Any, ...],
    joint: bool,
    proportional: bool,
    transposed: bool | None,
    active_set: Bits,
    proposals: Any,
    limits: Floats,
    allocation: Any,
    weighing: Floats | None,
    memory: Floats,
) -> None:
    """From tangents of `proposals` and `limits`, fill in that of `allocation`.

    If `transposed`, from the gradient by `allocation`, fill in those by the other two. Otherwise
    pass None, so that only one direction is compiled. `weighing` is None for equal weights.
    If they are `proportional`, the gradients by the proposals include those by the weights.
    """
    layout = as_layout(layout_fields)
    changes, given = (
        _as_changes(layout, memory, weighing),
        nth_tile(memory, TILE_COUNT, len(layout.lower)),
    )
    # The tile of shifts ends where that of values begins, so they are read and written as one.
    has_shifts = allocation.shape[1] > len(layout.lower)
    batch = proposals, limits, allocation, as_tile(memory[1:]) if has_shifts else changes.value
    if transposed is None:
        _push_tiles(layout, joint, active_set, batch, weighing, changes, given)
    else:
        _pull_tiles(layout, joint, active_set, batch, weighing, proportional, changes, given)


@inline
def _as_changes(layout: Layout, memory: Floats, weighing: Floats | None) -> Changes:
    nodes = len(layout.lower)
    if weighing is not None:
        for node in range(nodes):  # the way back never sets a shift, nor the root's push
            as_tile(memory[1:])[node] = as_tile(nth_tile(memory, 4, nodes))[node] = 0.0
    return Changes(
        as_tile(nth_tile(memory, 1, nodes)),
        as_tile(nth_tile(memory, 2, nodes)),
        as_tile(nth_tile(memory, 3, nodes)),
        if_given(weighing, as_tile(nth_tile(memory, 4, nodes))),
        if_given(weighing, as_tile(memory[1:])),
        if_given(weighing, as_tile(nth_tile(memory, 5, nodes))),
        if_given(weighing, as_tile(nth_tile(memory, 6, nodes))),
    )


@subroutine
def _push_tiles(
    layout: Layout,
    joint: bool,
    active_sets: Bits,
    batch: Any,
    weighing: Floats | None,
    changes: Changes,
    given: Floats,
) -> None:
    (proposals, limits, allocation, result), nodes = batch, len(layout.lower)
    bounds, has_bounds = as_limits(given, nodes)
    for tile in range(len(active_sets)):
        row, active_set = tile * LANES, active_sets[tile]
        read_tile(proposals, row, changes.value)
        read_tile(limits, row, as_tile(given))
        for node in range(nodes):
            changes.bound[node] = 0.0
            if has_bounds:
                upper = where(unpack(active_set[AT_UPPER, node]), bounds.upper[node], 0.0)
                changes.bound[node] = where(
                    unpack(active_set[AT_LOWER, node]), bounds.lower[node], upper
                )
        if weighing is not None:
            read_weighing(layout, weighing, row, changes.weighing, changes.weight)
            for node in range(nodes):
                changes.push[node] = as_tile(given)[limits.shape[1] - nodes + node]
                changes.shift[node] = 0.0
        total = as_tile(given)[0] + changes.bound[nodes - 1]
        if joint:
            _push_forward_joint(layout, active_set, changes, total)
        else:
            _push_forward_greedy(layout, proposals.shape[1], active_set, changes, total)
        write_tile(allocation, row, result)


@subroutine
def _pull_tiles(
    layout: Layout,
    joint: bool,
    active_sets: Bits,
    batch: Any,
    weighing: Floats | None,
    proportional: bool,
    changes: Changes,
    given: Floats,
) -> None:
    (proposals, limits, allocation, upstream), nodes = batch, len(layout.lower)
    bounds, has_bounds = as_limits(given, nodes)
    for tile in range(len(active_sets)):
        row, active_set = tile * LANES, active_sets[tile]
        read_tile(allocation, row, upstream)
        if weighing is not None:
            read_weighing(layout, weighing, row, changes.weighing, changes.weight)
        total = _pull_back(layout, joint, proposals.shape[1], active_set, changes)
        if weighing is not None:
            if proportional:
                _pull_back_sizes(layout, changes)
            if allocation.shape[1] > nodes:
                for node in range(nodes):
                    as_tile(given)[limits.shape[1] - nodes + node] = changes.push[node]
        as_tile(given)[0] = changes.bound[nodes - 1] = total
        for node in range(nodes if has_bounds else 0):
            bounds.lower[node] = where(unpack(active_set[AT_LOWER, node]), changes.bound[node], 0.0)
            bounds.upper[node] = where(unpack(active_set[AT_UPPER, node]), changes.bound[node], 0.0)
        write_tile(limits, row, as_tile(given))
        write_tile(proposals, row, changes.value)


@noalloc_kernel
def dense_jacobians(
    layout: Layout,
    joint: bool,
    active_set: Bits,
    row_set: Bits,
    weighing: Floats | None,
    proportional: bool,
    jacobians: Any,
    memory: Floats,
) -> None:
    """Pull back unit vectors. Here the lanes hold eight leaves of one row, so `weighing` has a
    whole tile for each row."""
    changes = _as_changes(layout, memory, weighing)
    width, leaves = jacobians.shape[1] - 1, jacobians.shape[2]
    for row in range(len(jacobians)):
        for flag in range(len(row_set)):
            for node in range(active_set.shape[2]):
                bit = (active_set[row // LANES, flag, node] >> (row % LANES)) & 1
                row_set[flag, node] = ALL_LANES * bit
        if weighing is not None:
            read_weighing(layout, weighing, row * LANES, changes.weighing, changes.weight)
        by_leaf = jacobians[row].T
        for first in range(0, leaves, LANES):
            for leaf in range(leaves):
                changes.value[leaf] = 0.0
            for lane in range(min(LANES, leaves - first)):
                changes.value[first + lane] = where(unpack(1 << lane), 1.0, 0.0)
            total = _pull_back(layout, joint, width, row_set, changes)
            if weighing is not None:  # noqa: SIM102 (numba drops a branch only for a plain test)
                if proportional:
                    _pull_back_sizes(layout, changes)
            write_column(by_leaf, first, width, total)
            for node in range(width):
                write_column(by_leaf, first, node, changes.value[node])


@subroutine
def _pull_back(
    layout: Layout, joint: bool, width: int, active_set: Bits, changes: Changes
) -> Vector:
    """Turn a gradient by the leaves into those by proposals and bounds; return the total's."""
    if joint:
        return _pull_back_joint(layout, active_set, changes)
    return _pull_back_greedy(layout, width, active_set, changes)


@subroutine
def _pull_back_sizes(layout: Layout, changes: Changes) -> None:
    """A proposal's size is its leaf's weight, and a term in the weight of each of its groups."""
    value, _, _, push, _, _, weighing = changes
    leaves = len(layout.lower) - len(layout.groups)
    for group in layout.groups:
        above, shift = push[group.node], weighing[group.node]
        for node in children(layout, group):
            by_size, proposal = above + push[node] * shift, weighing[node]
            if node < leaves:
                is_negative = (proposal < 0) & (proposal >= -LARGEST_NUMBER)
                added = where(proposal > 0, value[node] + by_size, value[node])
                value[node] = where(is_negative, added - by_size, added)
            else:
                push[node] = by_size


@subroutine
def _push_forward_greedy(
    layout: Layout, width: int, active_set: Bits, changes: Changes, total: Vector
) -> None:
    value, bound = changes[:2]
    free, follows, root = active_set[FREE], active_set[FOLLOWS], layout.groups[0].node
    sums_leaves = width < root
    for group in layout.groups[::-1]:
        members = children(layout, group)
        if len(active_set) > MASKED:  # a masked node proposes its lower bound
            for node in members:
                value[node] = where(unpack(active_set[MASKED, node]), bound[node], value[node])
        if sums_leaves:
            value[group.node] = sum_over(members, value)
        passed_on = sum_over(members, bound)
        bound[group.node] = where(_any(members, free), bound[group.node], passed_on)
    value[root] = total
    for group in layout.groups:
        members = children(layout, group)
        for node in members:
            pushed = _plus(value[node], changes.push, node, follows[node])
            value[node] = where(unpack(free[node]), pushed, bound[node])
        rest = value[group.node] - sum_over(members, value)
        _split(where(_is_free_root(group.node, free), 0.0, rest), members, follows, changes)


@subroutine
def _pull_back_greedy(layout: Layout, width: int, active_set: Bits, changes: Changes) -> Vector:
    value, bound = changes[:2]
    free, follows, root = active_set[FREE], active_set[FOLLOWS], layout.groups[0].node
    sums_leaves = width < root
    bounded = len(active_set) > MASKED
    for group in layout.groups[::-1]:
        members = children(layout, group)
        mean = where(_is_free_root(group.node, free), 0.0, _mean(members, follows, changes))
        value[group.node] = mean
        for node in members:
            if bounded:
                bound[node] = where(unpack(free[node]), 0.0, value[node] - mean)
            value[node] = where(unpack(free[node]), value[node] - mean, 0.0)
            _note(value[node], changes.push, node, follows[node])
    for group in layout.groups[1:]:
        members = children(layout, group)
        if sums_leaves:  # a leaf's proposal is also a term in that of each of its groups
            for node in members:
                value[node] += value[group.node]
        if bounded:
            passed_on = where(_any(members, free), 0.0, bound[group.node])
            bound[group.node] -= passed_on
            for node in members:
                masked = unpack(active_set[MASKED, node])
                bound[node] += passed_on + where(masked, value[node], 0.0)
                value[node] = where(masked, 0.0, value[node])
    return value[root]


@subroutine
def _push_forward_joint(layout: Layout, active_set: Bits, changes: Changes, total: Vector) -> None:
    """A block is the free leaves that share their nearest held ancestor. They shift together."""
    value, bound, block = changes[:3]
    free, root = active_set[FREE], layout.groups[0]
    leaves = leaves_under(layout, root)
    for leaf in leaves:
        pushed = _plus(value[leaf], changes.push, leaf, ALL_LANES)
        value[leaf] = where(unpack(free[leaf]), pushed, bound[leaf])
    shift = bound  # a group's entry is read before it is replaced
    for group in layout.groups[:0:-1]:
        node, members = group.node, children(layout, group)
        block[node], moved = (
            _block_weight(members, free, len(leaves), changes),
            sum_over(members, value),
        )
        value[node] = where(_heads_block(node, free, block), bound[node], moved)
        shift[node] = (value[node] - moved) / block[node]
    rest = where(unpack(free[root.node]), 0.0, total - sum_over(children(layout, root), value))
    shift[root.node] = 0.0
    for group in layout.groups:
        for node in children(layout, group):
            if node < len(leaves):
                _move(node, unpack(free[node]), shift[group.node], changes, changes.shift)
            else:
                shift[node] = where(_heads_block(node, free, block), shift[node], shift[group.node])
    _split(rest, leaves, active_set[FOLLOWS], changes)


@subroutine
def _pull_back_joint(layout: Layout, active_set: Bits, changes: Changes) -> Vector:
    value, bound, block = changes[:3]
    free, root = active_set[FREE], layout.groups[0]
    leaves = leaves_under(layout, root)
    for group in layout.groups[:0:-1]:
        members, by_shift = children(layout, group), splat(0.0)
        block[group.node] = _block_weight(members, free, len(leaves), changes)
        for node in members:
            own = _by_shift(node, changes) if node < len(leaves) else value[node]
            by_shift = where(unpack(free[node]), by_shift + own, by_shift)
        value[group.node] = by_shift
    value[root.node] = where(
        unpack(free[root.node]), 0.0, _mean(leaves, active_set[FOLLOWS], changes)
    )
    for group in layout.groups:
        mean = value[group.node]  # of the group's block
        for node in children(layout, group):
            if node < len(leaves):
                if len(active_set) > MASKED:
                    bound[node] = where(unpack(free[node]), 0.0, value[node] - mean)
                value[node] = where(unpack(free[node]), value[node] - mean, 0.0)
            else:
                value[node] = where(
                    _heads_block(node, free, block), value[node] / block[node], mean
                )
                bound[node] = value[node] - mean
            _note(value[node], changes.push, node, ALL_LANES if node < len(leaves) else 0)
    return value[root.node]


@inline
def _is_free_root(node: int, free: Bits) -> Mask:
    """A total that lies inside its range takes up any change, so nothing has to make up for it."""
    return unpack(free[node] if node == len(free) - 1 else 0)


@inline
def _heads_block(group: int, free: Bits, block: Tile) -> Mask:
    return ~unpack(free[group]) & (block[group] > 0)


@inline
def _block_weight(members: Nodes, free: Bits, leaves: int, changes: Changes) -> Vector:
    total = splat(0.0)
    for node in members:
        own = weight_of(changes.weight, node) if node < leaves else changes.block[node]
        total += where(unpack(free[node]), own, 0.0)
    return total


@inline
def _any(members: Nodes, chosen: Bits) -> Mask:
    found = 0
    for node in members:
        found |= chosen[node]
    return unpack(found)


@inline
def _mean(members: Nodes, chosen: Bits, changes: Changes) -> Vector:
    """The weighted mean over the chosen members; 0 if there are none."""
    total = weights = splat(0.0)
    for node in members:
        total = where(unpack(chosen[node]), total + _by_shift(node, changes), total)
        weights = where(unpack(chosen[node]), weights + weight_of(changes.weight, node), weights)
    return where(weights > 0, total / weights, 0.0)


@inline
def _split(amount: Vector, members: Nodes, chosen: Bits, changes: Changes) -> None:
    """Add its part to each of the chosen members: the transpose of `_mean`."""
    weights = splat(0.0)
    for node in members:
        weights = where(unpack(chosen[node]), weights + weight_of(changes.weight, node), weights)
    for node in members:
        _move(node, unpack(chosen[node]), amount / weights, changes, changes.shift)


@inline
def _move(node: int, chosen: Mask, shift: Vector, changes: Changes, shifts: Tile | None) -> None:
    weight = weight_of(changes.weight, node)
    changes.value[node] += where(chosen, weight * shift, 0.0)
    if shifts is not None:  # that of a weightless node has no effect, and would overflow float32
        shifts[node] += where(chosen & (weight > NEGLIGIBLE), shift, 0.0)


@inline
def _by_shift(node: int, changes: Changes) -> Vector:
    """The transpose of `_move`."""
    return _plus(
        weight_of(changes.weight, node) * changes.value[node], changes.shift, node, ALL_LANES
    )


@inline
def _plus(value: Vector, tile: Tile | None, node: int, lanes: int) -> Vector:
    return value if tile is None else where(unpack(lanes), value + tile[node], value)


@inline
def _note(value: Vector, tile: Tile | None, node: int, lanes: int) -> None:
    """The transpose of `_plus`."""
    if tile is not None:
        tile[node] = where(unpack(lanes), value, 0.0)
