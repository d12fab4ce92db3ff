"""Shares out a root's total over a tree, in real numbers and then in whole ones."""

import numpy as np

from optworkers._jit.decorators import subroutine
from optworkers._jit.simd import Mask, Vector, any_true, clip, maximum, minimum, where
from optworkers.projection.kernels.box_simplex import project_box_simplex, rounding_error
from optworkers.projection.kernels.layout import Layout, Nodes
from optworkers.projection.kernels.simd import (
    Ranges,
    Tile,
    Tiles,
    children,
    copy_over,
    has_priorities,
    leaves_under,
    scramble,
    splat,
    sum_over,
)

# Remainders are compared in this many steps, so that rounding error does not break their ties.
REMAINDER_STEPS = 2.0**26
TIE_STEPS = 1 << 25  # what a float has left, to rank equal remainders


@subroutine
def add_up_proposals(layout: Layout, workspace: Tiles) -> None:
    """Let each group propose the sum of its leaves."""
    for group in layout.groups[:0:-1]:
        workspace.proposal[group.node] = sum_over(children(layout, group), workspace.proposal)


@subroutine
def greedy(layout: Layout, workspace: Tiles, ranged: bool) -> None:
    """From the root down, project each group's share onto its children."""
    proposal, share, bounds, narrowed, _, weight = workspace
    if ranged:
        _choose_total(layout.groups[0].node, children(layout, layout.groups[0]), bounds, workspace)
    for group in layout.groups:
        members = children(layout, group)
        if has_priorities(layout, group):
            _narrow_by_priority(layout, group.node, members, workspace)
            project_box_simplex(share[group.node], members, proposal, weight, narrowed, share)
        else:
            project_box_simplex(share[group.node], members, proposal, weight, bounds, share)


@subroutine
def _narrow_by_priority(layout: Layout, group: int, members: Nodes, workspace: Tiles) -> None:
    """Leave room to move only to the members of one priority: the lowest that does not run out of
    room. Those below it are pinned to a bound, and those above it next to their proposals."""
    proposal, share, box, narrowed, later, _ = workspace
    # Between two priorities, take the one that `find_active_set` expects a change to move.
    root, total = layout.groups[0].node, share[group]
    error = rounding_error(len(members), abs(total))
    is_full = share[root] >= box.upper[root] - rounding_error(len(members), abs(share[root]))
    total += where(is_full, 0.0 - error, error)

    unmoved = splat(0.0)
    for node in members[::-1]:
        later[node] = unmoved
        unmoved += clip(proposal[node], box.lower[node], box.upper[node])
    rising, spent, moving = total > unmoved, splat(0.0), splat(layout.priority[members[-1]])
    for node in members:
        spent += where(rising, box.upper[node], box.lower[node])
        suffices = where(rising, spent + later[node] - total, total - spent - later[node]) >= 0
        moving = where(suffices, minimum(moving, layout.priority[node]), moving)
    for node in members:
        lower, upper, priority = box.lower[node], box.upper[node], layout.priority[node]
        wanted = where(moving > priority, where(rising, np.inf, -np.inf), proposal[node])
        is_pinned, pin = abs(moving - priority) > 0, clip(wanted, lower, upper)
        narrowed.lower[node] = where(is_pinned, pin, lower)
        narrowed.upper[node] = where(is_pinned, pin, upper)


@subroutine
def joint(layout: Layout, workspace: Tiles, ranged: bool) -> None:
    """The least-squares point under all the bounds at once.

    No leaf's share falls when its group's rises. So a group's minimum says no more than that each
    leaf gets at least what it would get at that minimum, and likewise its maximum. Folding the
    groups' bounds into the leaves', from the bottom up, leaves one flat problem.
    """
    proposal, share, bounds, narrowed, _, weight = workspace
    root = layout.groups[0]
    all_leaves = leaves_under(layout, root)
    copy_over(all_leaves, bounds.lower, narrowed.lower)
    copy_over(all_leaves, bounds.upper, narrowed.upper)
    for group in layout.groups[:0:-1]:
        leaves, members = leaves_under(layout, group), children(layout, group)
        lower, upper = bounds.lower[group.node], bounds.upper[group.node]
        _narrow(lower, lower > sum_over(members, bounds.lower), leaves, workspace, narrowed.lower)
        _narrow(upper, upper < sum_over(members, bounds.upper), leaves, workspace, narrowed.upper)
    if ranged:
        _choose_total(root.node, all_leaves, narrowed, workspace)
    project_box_simplex(share[root.node], all_leaves, proposal, weight, narrowed, share)

    for group in layout.groups[:0:-1]:
        held = sum_over(children(layout, group), share)
        share[group.node] = clip(held, bounds.lower[group.node], bounds.upper[group.node])


@subroutine
def _choose_total(root: int, members: Nodes, box: Ranges, workspace: Tiles) -> None:
    """The root proposes what its members would take on their own, and gets the nearest it may."""
    wanted = splat(0.0)
    for node in members:
        wanted += clip(workspace.proposal[node], box.lower[node], box.upper[node])
    workspace.proposal[root] = wanted
    workspace.share[root] = clip(wanted, workspace.bounds.lower[root], workspace.bounds.upper[root])


@subroutine
def _narrow(bound: Vector, can_bind: Mask, leaves: Nodes, workspace: Tiles, side: Tile) -> None:
    """Move one side of the leaves' narrowed box to their shares at a bound of their group."""
    if any_true(can_bind):
        proposal, share, _, narrowed, _, weight = workspace
        project_box_simplex(bound, leaves, proposal, weight, narrowed, share)
        for leaf in leaves:
            side[leaf] = where(can_bind, share[leaf], side[leaf])


@subroutine
def round_shares(layout: Layout, workspace: Tiles) -> None:
    """Largest remainders, from the root down. Each node ends at the floor or the ceiling of its
    real share, and both lie within whole bounds. Ties are broken by lots, drawn from a hash of the
    row's proposals and total."""
    share, rank, upper = workspace.share, workspace.scratch, workspace.bounds.upper
    share[layout.groups[0].node] = np.floor(share[layout.groups[0].node] + 0.5)
    seed = scramble(share[layout.groups[0].node], 0)
    for leaf in leaves_under(layout, layout.groups[0]):
        seed += scramble(workspace.proposal[leaf] + 0.0, leaf + 1)  # -0.0 becomes 0.0
    for group in layout.groups:
        members = children(layout, group)
        spare, lots = share[group.node], TIE_STEPS // len(members)
        for position, node in enumerate(members):
            whole = np.floor(share[node])
            steps = np.floor((share[node] - whole) * REMAINDER_STEPS + 0.5)
            lot = np.floor((scramble(seed, node) - 1.0) * lots) * len(members) + position
            # Ranks are distinct, and a full child comes last.
            rank[node] = where(whole < upper[node], steps, -1) * TIE_STEPS + lot
            share[node] = whole
            spare -= whole
        threshold = _threshold(members, rank, spare)
        for node in members:
            share[node] += where(rank[node] > threshold, 1.0, 0.0)


@subroutine
def _threshold(members: Nodes, rank: Tile, wanted: Vector) -> Vector:
    """A value that exactly `wanted` ranks exceed, by bisection between the ranks themselves."""
    lowest, highest = splat(-2.0 * TIE_STEPS), splat((REMAINDER_STEPS + 1) * TIE_STEPS)
    searching = (wanted > 0) & (wanted < len(members))
    threshold = where(wanted > 0, -np.inf, np.inf)
    while any_true(searching):
        threshold = where(searching, (lowest + highest) * 0.5, threshold)
        count, next_above, next_below = splat(0.0), splat(np.inf), splat(-np.inf)
        for node in members:
            exceeds = rank[node] > threshold
            count += where(exceeds, 1.0, 0.0)
            next_above = where(exceeds, minimum(rank[node], next_above), next_above)
            next_below = where(exceeds, next_below, maximum(rank[node], next_below))
        lowest = where(count > wanted, next_above, lowest)
        highest = where(count < wanted, next_below, highest)
        searching &= abs(count - wanted) > 0.5
    return threshold
