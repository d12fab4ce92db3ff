"""Secant cuts: within a simplex, a convex function lies below the plane through its corners.

That plane must reach the target's lower edge. As the node's bound nears the incumbent's cost, the
simplex shrinks, which tightens the next cut in turn.

A corner costs a pass through the network, but any number above its score will do. Most moves are
too weak to matter, and for their corners the plane of an earlier cut gives such a number for free.
"""

import numpy as np

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Ints, Records
from optworkers.counterfactual.models.packed_network import (
    POINTS_AT_ONCE,
    forward,
    forward_together,
)
from optworkers.counterfactual.solvers.branch_cut.cuts import blank_cut, may_be_partial, push_cut
from optworkers.counterfactual.solvers.branch_cut.hull import fit_hull
from optworkers.counterfactual.solvers.branch_cut.points import add_move, feed_moves, score_error
from optworkers.counterfactual.solvers.branch_cut.state import (
    FIRST_MOVE,
    NO_VARIABLE,
    ON,
    SHORTFALL,
    Cuts,
    Hull,
    LpNode,
    Planes,
    Raising,
    Requirement,
    RowState,
    find_support,
    is_overdue,
    live_moves,
    requirement_at,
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


@inline_ir
def cut_or_split(
    requirements: Requirement,
    moves: Records,
    row: RowState,
    node: LpNode,
    cuts: Cuts,
    raising: Raising,
    progress: float,
) -> int:
    """Cut while that closes enough of the gap; else the variable to split, if one is left.

    `progress` is what the last round gained, relative to the gap that it left.
    """
    if not (node.at.rounds == 0 or progress > WORTH_A_SECANT or row.goal.rounds < ROOT_CUTS):
        return _widest_move(moves, node)
    _add_secants(requirements, moves, row, node, cuts, raising)
    return NO_VARIABLE


@subroutine
def _add_secants(
    requirements: Requirement,
    moves: Records,
    row: RowState,
    node: LpNode,
    cuts: Cuts,
    raising: Raising,
) -> None:
    """Add a cut for each score that is too low, unless time runs out."""
    budgets, hull, planes = raising
    fit_hull(moves, node, row.goal, budgets, hull)
    open_moves = budgets.open_moves[: budgets.at.n_open]
    for at in range(len(requirements.target)):
        requirement = requirement_at(requirements, at)
        network, work, _, target = requirement
        if not (target.is_missed and target.sense > 0):
            continue
        find_support(node, hull.apex)
        feed_moves(requirement, moves, node, hull.apex, hull.corners[POINTS_AT_ONCE])
        copy_into(work.preactivations, hull.corners[POINTS_AT_ONCE])
        height, slopes = forward(network, work), blank_cut(cuts, node)
        least = target.lower - height
        enough = least - row.goal.shortfall_unit * row.goal.cutoff
        n_left = _inherit_slopes(planes, at, node, open_moves, hull, height, enough, slopes)
        if not _score_corners(
            requirement, moves, open_moves, hull, n_left, height, slopes, row.clock
        ):
            return
        _keep_plane(planes, at, node, open_moves, hull, height, slopes)
        for move in open_moves:
            least += slopes[move] * hull.apex[move]
        slopes[SHORTFALL] = row.goal.shortfall_unit
        error = score_error(moves, node, hull.apex, row.goal, target)
        push_cut(cuts, node, least, target.tolerance / 2, error)


@inline
def _inherit_slopes(
    planes: Planes,
    requirement: int,
    node: LpNode,
    open_moves: Ints,
    hull: Hull,
    height: float,
    enough: float,
    slopes: Floats,
) -> int:
    """Bound the slopes to harmless corners by the last plane. List the others, and count them."""
    headers, count = planes.headers[requirement], planes.depth[requirement]
    while count and headers[count - 1].stack_top > node.at.stack_top:
        count -= 1
    planes.depth[requirement], earlier = count, planes.edges[requirement, count - 1]
    # The plane's excess over the score at the apex, and the share of its simplex that lies beyond.
    excess, room = headers[count - 1].height - height, 1.0 if count else -np.inf
    for move in range(FIRST_MOVE, len(earlier)):
        shift = hull.apex[move] - earlier[move].apex
        if shift != 0:
            share = shift / earlier[move].length
            excess += shift * earlier[move].slope
            room = room - share if share >= 0 else -np.inf
    n_left = 0
    for position, move in enumerate(open_moves):
        edge, longest = hull.edges[position], room * earlier[move].length
        slope = earlier[move].slope + excess / longest
        is_covered = room > 0 and 0 < edge.length <= longest
        if is_covered and slope * edge.length < HARMLESS_SHARE * enough:
            edge.length, slopes[move] = longest, slope
        else:
            edge.length *= 1 + SPARE_LENGTH * edge.weakness * (enough > 0)
            hull.unscored[n_left] = position
            n_left += 1
    return n_left


@inline_ir
def _score_corners(
    requirement: Requirement,
    moves: Records,
    open_moves: Ints,
    hull: Hull,
    n_left: int,
    height: float,
    slopes: Floats,
    clock: Ints,
) -> bool:
    """Find the slopes to the corners that are listed as unscored. False if time ran out."""
    network, work, _, _ = requirement
    for first in range(0, n_left, POINTS_AT_ONCE):
        if is_overdue(clock, first // POINTS_AT_ONCE):
            return False
        group = hull.unscored[first : min(first + POINTS_AT_ONCE, n_left)]
        for slot, position in enumerate(group):
            move, length = moves[open_moves[position]], hull.edges[position].length
            copy_into(hull.corners[slot], hull.corners[POINTS_AT_ONCE])
            add_move(network.from_inputs, move, length, hull.corners[slot])
        forward_together(network, work, hull.corners, hull.heights[: len(group)])
        for slot, position in enumerate(group):
            rise = hull.heights[slot] - height
            slopes[open_moves[position]] = rise / hull.edges[position].length
    return True


@inline
def _keep_plane(
    planes: Planes,
    requirement: int,
    node: LpNode,
    open_moves: Ints,
    hull: Hull,
    height: float,
    slopes: Floats,
) -> None:
    """Each open node is left with the last plane of its parent."""
    headers, count = planes.headers[requirement], planes.depth[requirement]
    if count == 0 or (count < len(headers) and headers[count - 1].stack_top < node.at.stack_top):
        count = planes.depth[requirement] = count + 1
    headers[count - 1].stack_top, headers[count - 1].height = node.at.stack_top, height
    edges = planes.edges[requirement, count - 1]
    for move in range(len(edges)):
        edges[move].apex, edges[move].length = hull.apex[move], 0.0
    for position, move in enumerate(open_moves):
        edges[move].length, edges[move].slope = hull.edges[position].length, slopes[move]


@inline
def _widest_move(moves: Records, node: LpNode) -> int:
    """The move whose freedom loosens the secant cut most."""
    chosen, highest = NO_VARIABLE, 0.0
    for move in live_moves(node):
        width = node.high[move] - node.low[move]
        if width <= NARROWEST:
            continue
        share = node.value[move] / node.high[move]
        if node.state[move] != ON:
            priority = max(share, SIZE_IF_UNUSED)
        elif may_be_partial(moves, node, move):
            priority = SIZE_IF_SHORT if share < 1 else SIZE_IF_FULL
        else:
            priority = SIZE_IF_ON
        priority *= (moves[move].size * width) ** 2
        if priority > highest:
            chosen, highest = move, priority
    return chosen
