"""Projects a batch, eight rows at a time, and notes the rows that cannot be projected."""

from typing import Any, NamedTuple

import numpy as np

from optworkers._jit.decorators import inline, noalloc_kernel, subroutine
from optworkers._jit.simd import Mask, Vector, any_true, clip, maximum, minimum, pack, where
from optworkers._util.arrays import Floats
from optworkers.projection.kernels.active_set import (
    ALL_LANES,
    MASKED,
    Bits,
    find_active_set,
    find_binding_bounds,
)
from optworkers.projection.kernels.layout import LARGEST_NUMBER, Layout
from optworkers.projection.kernels.methods import add_up_proposals, greedy, joint, round_shares
from optworkers.projection.kernels.simd import (
    LANES,
    Ranges,
    Tile,
    Tiles,
    as_layout,
    as_limits,
    as_tile,
    as_workspace,
    children,
    nth_tile,
    splat,
    sum_over,
    unpack,
)
from optworkers.projection.kernels.transpose import read_column, read_tile, write_column, write_tile
from optworkers.projection.kernels.weights import drop_traces, weigh, write_shifts

TILE_COUNT = 9  # a workspace, the rows' own bounds, and the weights as given

# How a batch ends. A mask is a bound of one row, so it calls for a second run, `bounded`.
PROJECTED, HAS_FAULTS, HAS_MASKS = range(3)

# What is wrong with a row. A positive fault is one more than a node whose range is empty.
BAD_PROPOSAL, BAD_WEIGHT, BAD_TOTAL = -1, -2, -3
FRACTIONAL_TOTAL, TOTAL_OUT_OF_RANGE, TOO_MANY_UNITS = -4, -5, -6

# The columns of a batch's notes.
NOTE_COUNT = 4
FAULT, DISTANCE, LEAST, MOST = range(NOTE_COUNT)


class Options(NamedTuple):
    joint: bool
    ranged: bool  # there is no total: the root may hold anything within its bounds
    most_units: float  # the largest allocation that can be rounded; 0 for no rounding
    slack: float  # the relative error that the precision of the inputs can explain


@noalloc_kernel
def project_rows(
    layout_fields: tuple[Any, ...],
    options_fields: tuple[Any, ...],
    bounded: bool | None,
    active_set: Bits,
    proposals: Any,
    limits: Floats,
    allocation: Any,
    notes: Floats,
    weights: Floats | None,
    weighing: Floats | None,
    memory: Floats,
) -> int:
    """Fill in `allocation`, `active_set` and `notes`. A row with a fault is NaN, and has no flags.

    If `bounded`, each row has bounds of its own. Otherwise pass None: all rows then share the
    layout's bounds, which take an eighth of the cache, and the code for others is not compiled.
    Likewise `weighing` is None for equal weights. With it, no `weights` means proportional ones.
    """
    # Passed as plain tuples, because numba is slow to recognise named ones.
    layout, options = as_layout(layout_fields), Options(*options_fields)
    nodes = len(layout.lower)
    batch = proposals, limits, allocation, active_set, notes, as_tile(nth_tile(memory, 8, nodes))
    if bounded is None:
        shared = Ranges(as_tile(layout.lower), as_tile(layout.upper))
        workspace = as_workspace(memory, nodes, shared, weighing)
        return _project_tiles(layout, options, batch, workspace, None, weights, weighing)
    own = Ranges(as_tile(nth_tile(memory, 6, nodes)), as_tile(nth_tile(memory, 7, nodes)))
    given = nth_tile(memory, TILE_COUNT, nodes)
    return _project_tiles(
        layout, options, batch, as_workspace(memory, nodes, own, weighing), given, weights, weighing
    )


@subroutine
def _project_tiles(
    layout: Layout,
    options: Options,
    batch: tuple[Any, ...],
    workspace: Tiles,
    given: Floats | None,
    weights: Floats | None,
    weighing: Floats | None,
) -> int:
    proposals, limits, allocation, active_sets, notes, weight_tile = batch
    root, leaves, width = layout.groups[0].node, allocation.shape[1], proposals.shape[1]
    outcome, weightless = PROJECTED, unpack(0)
    for tile in range(len(active_sets)):
        row, active_set = tile * LANES, active_sets[tile]
        usable, has_masks = _read_proposals(proposals, row, workspace.proposal)
        fault = where(usable, 0.0, BAD_PROPOSAL)
        if weighing is not None:
            if weights is None:
                weightless = weigh(layout, workspace.proposal, workspace.weight, weighing, row)
            else:
                if row < len(weighing):
                    read_tile(weights, row, weight_tile)
                    weightless = weigh(layout, weight_tile, workspace.weight, weighing, row)
                fault = _first(fault, where(weightless, BAD_WEIGHT, 0.0))
        if given is not None:
            read_tile(limits, row, as_tile(given))
            _find_masks(workspace.proposal, width * has_masks, active_set[MASKED])
            fault = _cut_ranges(layout, options.slack, given, workspace, active_set[MASKED], fault)
        elif has_masks:
            return HAS_MASKS
        if not options.ranged:
            fault = _first(
                fault, _read_total(read_column(limits, row, 0), root, options, workspace)
            )

        if options.joint:
            joint(layout, workspace, options.ranged)
        else:
            if width == leaves:
                add_up_proposals(layout, workspace)
            greedy(layout, workspace, options.ranged)
        size, distance = _size_and_distance(workspace, leaves)
        margin = find_active_set(layout, workspace, options.joint, options.ranged, size, active_set)
        if given is not None:
            find_binding_bounds(
                layout, workspace, options.joint, options.ranged, given, margin, active_set
            )
        if weighing is not None:
            if row < len(weighing):
                write_shifts(layout, options.joint, workspace, active_set, weighing, row)
            if any_true(weightless):
                drop_traces(leaves, size, workspace)
        if options.most_units:
            round_shares(layout, workspace)
            fault = _first(fault, where(size > options.most_units, TOO_MANY_UNITS, 0.0))
            _, distance = _size_and_distance(workspace, leaves)

        if any_true(abs(fault) > 0):
            outcome, distance = HAS_FAULTS, where(abs(fault) > 0, np.nan, distance)
            _blank(abs(fault) > 0, workspace.share, active_set)
            write_column(notes, row, LEAST, workspace.bounds.lower[root])
            write_column(notes, row, MOST, workspace.bounds.upper[root])
        write_tile(allocation, row, workspace.share)
        write_column(notes, row, DISTANCE, distance)
        write_column(notes, row, FAULT, fault)
    return outcome


@subroutine
def _blank(rows: Mask, share: Tile, active_set: Bits) -> None:
    for node in range(active_set.shape[1]):
        share[node] = where(rows, np.nan, share[node])
        for flag in range(len(active_set)):
            active_set[flag, node] &= pack(~rows)


@inline
def _first(fault: Vector, later_fault: Vector) -> Vector:
    return where(abs(fault) > 0, fault, later_fault)


@subroutine
def _size_and_distance(workspace: Tiles, leaves: int) -> tuple[Vector, Vector]:
    size = distance = splat(0.0)
    for leaf in range(leaves):
        size += abs(workspace.share[leaf])
        distance += abs(workspace.share[leaf] - workspace.proposal[leaf])
    return size, distance


@subroutine
def _read_proposals(proposals: Any, row: int, proposal: Tile) -> tuple[Mask, bool]:
    """Load them, with 0 for an unusable one. Tell which rows have none, and if any has a mask."""
    all_usable, has_masks = unpack(ALL_LANES), False
    if any_true(~(read_tile(proposals, row, proposal) <= LARGEST_NUMBER)):
        for node in range(proposals.shape[1]):
            masked = proposal[node] <= -np.inf
            usable = masked | (abs(proposal[node]) <= LARGEST_NUMBER)
            proposal[node] = where(usable, proposal[node], 0.0)
            all_usable &= usable
            has_masks |= any_true(masked)
    return all_usable, has_masks


@subroutine
def _find_masks(proposal: Tile, width: int, masked: Bits) -> None:
    for node in range(len(masked)):
        masked[node] = pack(proposal[node] <= -np.inf) if node < width else 0


@subroutine
def _read_total(total: Vector, root: int, options: Options, workspace: Tiles) -> Vector:
    """Give the root its total, or else the nearest that it can hold; return the fault."""
    lower, upper = workspace.bounds
    usable = abs(total) <= LARGEST_NUMBER
    share = clip(where(usable, total, 0.0), lower[root], upper[root])
    fault = where(abs(share - total) > options.slack * abs(total), TOTAL_OUT_OF_RANGE, 0)
    if options.most_units:
        fault = where(total > np.floor(total), FRACTIONAL_TOTAL, fault)
    workspace.share[root] = share
    return where(usable, fault, BAD_TOTAL)


@subroutine
def _cut_ranges(
    layout: Layout, slack: float, given: Floats, workspace: Tiles, masked: Bits, fault: Vector
) -> Vector:
    """From the leaves up, cut every range to what the rows' own bounds and masks allow."""
    box, tree = workspace.bounds, Ranges(as_tile(layout.lower), as_tile(layout.upper))
    for leaf in range(len(masked) - len(layout.groups)):
        box.lower[leaf], box.upper[leaf] = tree.lower[leaf], tree.upper[leaf]
        fault = _cut_range(leaf, slack, given, workspace, masked, fault)
    for group in layout.groups[::-1]:
        node, members = group.node, children(layout, group)
        least, most = sum_over(members, box.lower), sum_over(members, box.upper)
        # A row that changes nothing keeps the tree's own range to the last bit.
        least = where(least > sum_over(members, tree.lower), least, -np.inf)
        most = where(most < sum_over(members, tree.upper), most, np.inf)
        box.lower[node] = maximum(least, tree.lower[node])
        box.upper[node] = minimum(most, tree.upper[node])
        fault = _cut_range(node, slack, given, workspace, masked, fault)
    return fault


@inline
def _cut_range(
    node: int, slack: float, given: Floats, workspace: Tiles, masked: Bits, fault: Vector
) -> Vector:
    box, is_masked = workspace.bounds, unpack(masked[node])
    lower, upper, usable = box.lower[node], box.upper[node], unpack(ALL_LANES)
    limits, has_bounds = as_limits(given, len(masked))
    if has_bounds:
        usable = (limits.lower[node] <= LARGEST_NUMBER) & (limits.upper[node] >= -LARGEST_NUMBER)
        lower = where(usable, maximum(limits.lower[node], lower), lower)
        upper = where(usable, minimum(limits.upper[node], upper), upper)
    bottomless = is_masked & (lower < -LARGEST_NUMBER)
    is_empty = ~usable | bottomless | (lower - upper > slack * abs(upper))
    lower = minimum(where(bottomless, 0.0, lower), upper)
    box.lower[node], box.upper[node] = lower, where(is_masked, lower, upper)
    if masked[node]:
        workspace.proposal[node] = where(is_masked, lower, workspace.proposal[node])
    return _first(fault, where(is_empty, node + 1, 0.0))
