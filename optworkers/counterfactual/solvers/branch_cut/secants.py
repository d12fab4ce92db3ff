"""Secant cuts: within a simplex, a convex function lies below the plane through its corners.

That plane must reach the target's lower edge. As the node's bound nears the incumbent's cost, the
simplex shrinks, which tightens the next cut in turn.

A corner costs a pass through the network, but any number above its score will do. Most moves are
too weak to matter, and for their corners the plane of an earlier cut gives such a number for free.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Ints, Records, record_type
from optworkers.counterfactual.models.packed_network import (
    POINTS_AT_ONCE,
    by_place,
    forward,
    forward_together,
)
from optworkers.counterfactual.solvers.branch_cut.cuts import (
    Cuts,
    blank_cut,
    push_cut,
)
from optworkers.counterfactual.solvers.branch_cut.hull import Hull, fit_hull, new_hull, size_of
from optworkers.counterfactual.solvers.branch_cut.points import (
    add_move,
    copy_places,
    feed_moves,
    score_error,
)
from optworkers.counterfactual.solvers.branch_cut.state import (
    NO_VARIABLE,
    SHORTFALL,
    Node,
    RowState,
    Scores,
    all_moves,
    find_support,
    is_overdue,
    may_be_partial,
    used_moves,
)

NARROWEST = 2e-9  # an interval that is not split further
# The constants below were set on the matrix benchmark's "raise" cells.
# A round that gains less than this, relative to the gap that it leaves, is followed by a split.
# Higher means more nodes, and lower more passes at each.
WORTH_A_SECANT = 0.3
ROOT_CUTS = 3  # these rounds cut whatever they gain
# A corner is not scored if an earlier plane shows that it gets at most this share of the way from
# the apex to the target. Higher means fewer passes, and weaker cuts.
HARMLESS_SHARE = 0.8
# The corner of a weak move is scored up to this much further out than it need be, so that later
# simplices fit inside this one.
SPARE_LENGTH = 0.2
# How much of a move's squared size counts towards splitting it. One that is on but stops short
# comes first: either it runs to its end, or every other move must.
SIZE_IF_SHORT, SIZE_IF_FULL, SIZE_IF_ON, SIZE_IF_UNUSED = 3.0, 0.1, 0.4, 0.03
MOST_PLANES = 64  # deeper nodes share the last

# When it was made, its height at its apex, and how many moves that apex makes.
PLANE = record_type(depth=int, height=float, n_made=int)
PLANE_EDGE = record_type(apex=float, length=float, slope=float)


class Planes(NamedTuple):
    """For each requirement, a stack of earlier secant planes. Each holds within its simplex."""

    depth: Ints
    headers: Records  # (requirements, planes)
    edges: Records  # (requirements, planes, the table's moves)


class Raising(NamedTuple):
    """What it takes to raise a convex score."""

    hull: Hull
    planes: Planes
    unscored: Ints  # the hull's edges whose corners need a pass through the network
    corners: Floats  # what a few of them feed to each place, and last the apex
    heights: Floats  # their scores


def new_raising(scores: Scores, n_variables: int) -> Raising:
    shape = len(scores.targets), MOST_PLANES
    planes = Planes(
        np.zeros(shape[0], np.int64),
        np.zeros(shape, PLANE),
        np.zeros((*shape, n_variables), PLANE_EDGE),
    )
    corners = by_place(scores.networks, POINTS_AT_ONCE + 1), np.zeros(POINTS_AT_ONCE)
    return Raising(new_hull(n_variables), planes, np.zeros(n_variables, np.uint32), *corners)


@inline_ir
def cut_or_split(
    scores: Scores, row: RowState, node: Node, cuts: Cuts, raising: Raising, progress: float
) -> int:
    """Cut while that closes enough of the gap; else the variable to split, if one is left.

    `progress` is what the last round gained, relative to the gap that it left.
    """
    if not (node.at.rounds == 0 or progress > WORTH_A_SECANT or row.goal.rounds < ROOT_CUTS):
        return _widest_move(node)
    _add_secants(scores, row, node, cuts, raising)
    return NO_VARIABLE


@subroutine
def _add_secants(scores: Scores, row: RowState, node: Node, cuts: Cuts, raising: Raising) -> None:
    """Add a cut for each score that is too low, unless time runs out."""
    hull, at_apex = raising.hull, raising.corners[POINTS_AT_ONCE]
    fit_hull(node, row.goal, hull)
    find_support(node, hull.apex)
    feed_moves(scores, node.moves, used_moves(node), hull.apex, at_apex)
    for at, target in enumerate(scores.targets):
        if not (target.is_missed and target.sense > 0):
            continue
        copy_places(scores, at_apex, scores.outputs)
        height, slopes = forward(scores.networks, at, scores.outputs), blank_cut(cuts, node)
        least = target.lower - height
        enough = least - row.goal.shortfall_unit * row.goal.cutoff
        n_left = _inherit_slopes(raising, at, node, height, enough, slopes)
        for first in range(0, n_left, POINTS_AT_ONCE):
            if is_overdue(row, first // POINTS_AT_ONCE):
                return
            group = raising.unscored[first : min(first + POINTS_AT_ONCE, n_left)]
            _score_corners(scores, at, node, raising, group, height, slopes)
        _keep_plane(raising, at, node, height, slopes)
        for move in used_moves(node):
            least += slopes[move] * hull.apex[move]
        slopes[SHORTFALL] = row.goal.shortfall_unit
        error = score_error(node, hull.apex, row.goal, target)
        push_cut(cuts, node, least, target.tolerance / 2, error)


@inline
def _inherit_slopes(
    raising: Raising, requirement: int, node: Node, height: float, enough: float, slopes: Floats
) -> int:
    """Bound the slopes to harmless corners by the last plane. List the others, and count them."""
    hull, planes = raising.hull, raising.planes
    headers, count = planes.headers[requirement], planes.depth[requirement]
    while count and headers[count - 1].depth > node.at.depth:
        count -= 1
    planes.depth[requirement], earlier = count, planes.edges[requirement, count - 1]
    # The plane's excess over the score at the apex, and the share of its simplex that lies beyond.
    excess, room, n_made = headers[count - 1].height - height, 1.0, 0
    for move in all_moves(node):
        old = earlier[node.moves[move].number]
        shift, n_made = hull.apex[move] - old.apex, n_made + (old.apex != 0)
        if shift != 0:
            excess += shift * old.slope
            room = room - shift / old.length if shift / old.length >= 0 else -np.inf
    if count == 0 or n_made != headers[count - 1].n_made:  # the root may have dropped one
        room = -np.inf
    n_left = 0
    for position, move in enumerate(hull.open_moves[: hull.at.n_open]):
        edge, old = hull.edges[position], earlier[node.moves[move].number]
        longest = room * old.length
        slope, is_covered = old.slope + excess / longest, room > 0 and 0 < edge.length <= longest
        if is_covered and slope * edge.length < HARMLESS_SHARE * enough:
            edge.length, slopes[move] = longest, slope
        else:
            edge.length *= 1 + SPARE_LENGTH * edge.weakness * (enough > 0)
            raising.unscored[n_left] = position
            n_left += 1
    return n_left


@inline_ir
def _score_corners(
    scores: Scores,
    at: int,
    node: Node,
    raising: Raising,
    group: Ints,
    height: float,
    slopes: Floats,
) -> None:
    """Find the slopes along a few of the hull's edges."""
    hull, corners = raising.hull, raising.corners
    for slot in range(POINTS_AT_ONCE):
        position = group[min(slot, len(group) - 1)]
        move, length = node.moves[hull.open_moves[position]], hull.edges[position].length
        copy_places(scores, corners[POINTS_AT_ONCE], corners[slot])
        add_move(scores, move, length, corners[slot])
    forward_together(scores.networks, at, corners, raising.heights)
    for slot, position in enumerate(group):
        rise = raising.heights[slot] - height
        slopes[hull.open_moves[position]] = rise / hull.edges[position].length


@inline
def _keep_plane(
    raising: Raising, requirement: int, node: Node, height: float, slopes: Floats
) -> None:
    """Each open node is left with the last plane of its parent."""
    hull, planes = raising.hull, raising.planes
    headers, count = planes.headers[requirement], planes.depth[requirement]
    if count == 0 or (count < len(headers) and headers[count - 1].depth < node.at.depth):
        count = planes.depth[requirement] = count + 1
    header, edges = headers[count - 1], planes.edges[requirement, count - 1]
    header.depth, header.height, header.n_made = node.at.depth, height, node.at.n_support
    for move in all_moves(node):
        edge = edges[node.moves[move].number]
        edge.apex, edge.length = hull.apex[move], 0.0
    for position, move in enumerate(hull.open_moves[: hull.at.n_open]):
        edge = edges[node.moves[move].number]
        edge.length, edge.slope = hull.edges[position].length, slopes[move]


@inline
def _widest_move(node: Node) -> int:
    """The move whose freedom loosens the secant cut most."""
    chosen, highest = NO_VARIABLE, 0.0
    for move in all_moves(node):
        if node.high[move] - node.low[move] <= NARROWEST:
            continue
        share = node.value[move] / node.high[move]
        if not node.on[move]:
            priority = max(share, SIZE_IF_UNUSED)
        elif may_be_partial(node, move):
            priority = SIZE_IF_SHORT if share < 1 else SIZE_IF_FULL
        else:
            priority = SIZE_IF_ON
        priority *= size_of(node, move) ** 2
        if priority > highest:
            chosen, highest = np.int64(move), priority  # type: ignore[assignment]
    return chosen
