"""Depth-first branch and bound that splits the moves' intervals, and never a neuron.

Cheap answers change few features. Within a cost budget a region soon has only a few dimensions,
where most ReLUs are decided and linear bounds are nearly exact.
"""

from typing import NamedTuple

import numpy as np

from optworkers.arrays import Flags, Floats, Ints
from optworkers.compiled import kernel
from optworkers.counterfactual.milp.bounds import (
    FIRST_MOVE,
    Ranges,
    bound_neurons,
    new_ranges,
)
from optworkers.counterfactual.milp.dive import CUTOFF, Incumbent, dive
from optworkers.counterfactual.milp.region import (
    Region,
    copy_region,
    least_cost,
    lower_high,
    narrow,
    raise_low,
    whole_region,
)
from optworkers.counterfactual.milp.relaxation import (
    COLUMNS,
    MAX_CUTS,
    ROWS,
    Relaxation,
    add_cut,
    fix_by_reduced_cost,
    new_relaxation,
    score_at,
    solve_relaxation,
    start_relaxation,
)
from optworkers.counterfactual.milp.task import Task
from optworkers.counterfactual.wiring import step, vector_step

MAX_DEPTH = 1024
NARROWEST = 1e-13  # an interval is not split below this, relative to its ends
# Work is counted in multiplications; these are what the rest of a region's handling is worth.
WORK_PER_REGION = 40_000
WORK_PER_BOUND = 300


class Tree(NamedTuple):
    """A stack of the regions that are still to be examined, and room to examine them."""

    lows: Floats
    highs: Floats
    paids: Flags
    bounds: Floats
    depth: Ints  # one number
    trial: Region
    ranges: Ranges
    relaxation: Relaxation
    dive_relaxation: Relaxation


def new_tree(task: Task) -> Tree:
    shape = (MAX_DEPTH, len(task.moves.room))
    stack = np.empty(shape), np.empty(shape), np.empty(shape, np.bool_), np.empty(MAX_DEPTH)
    room = (
        whole_region(task.moves),
        new_ranges(task.wiring),
        new_relaxation(task),
        new_relaxation(task),
    )
    return Tree(*stack, np.zeros(1, np.int64), *room)


def plant(tree: Tree, region: Region) -> None:
    tree.lows[0], tree.highs[0], tree.paids[0] = region
    tree.bounds[0], tree.depth[0] = 0, 1


@kernel(_nrt=False)
def explore(task: Task, tree: Tree, best: Incumbent, allowance: int) -> int:
    """Examine regions until none is left, the stack is full, or the work reaches `allowance`.

    With no allowance, it only dives from the corner of the next region.
    """
    work, depth, lp = 0, tree.depth, tree.relaxation
    region = _region(tree, depth[0] - 1)
    if allowance == 0 and narrow(task, region, np.inf):
        dive(task, region, region.low, tree.trial, tree.dive_relaxation, best)
    while 0 < depth[0] < MAX_DEPTH and work < allowance:
        depth[0] -= 1
        top = depth[0]
        region = _region(tree, top)
        cutoff = best.figures[CUTOFF]
        if tree.bounds[top] >= cutoff or not narrow(task, region, cutoff):
            continue
        work += bound_neurons(task, region, cutoff - least_cost(task, region), tree.ranges)
        bound = max(tree.bounds[top], _bound_cost(task, region, cutoff, tree.ranges, lp))
        work += WORK_PER_REGION + WORK_PER_BOUND * lp.size[COLUMNS] * len(lp.work.levels) // 32
        if bound >= cutoff:
            continue
        dive(task, region, lp.point, tree.trial, tree.dive_relaxation, best)
        if bound >= best.figures[CUTOFF]:
            continue
        depth[0] += _branch(task, region, tree, top, best.figures[CUTOFF])
        tree.bounds[top] = tree.bounds[top + 1] = bound
    return work


@kernel(_nrt=False)
def bound_region(task: Task, region: Region, cutoff: float, ranges: Ranges) -> bool:
    """Narrow a region to the cutoff and bound its neurons. False if nothing is left."""
    if not narrow(task, region, cutoff):
        return False
    bound_neurons(task, region, cutoff - least_cost(task, region), ranges)
    return True


@step
def _region(tree: Tree, index: int) -> Region:
    return Region(tree.lows[index], tree.highs[index], tree.paids[index])


@step
def _bound_cost(task: Task, region: Region, cutoff: float, ranges: Ranges, lp: Relaxation) -> float:
    """Solve the region's LP, with a new cut at each solution that misses the target."""
    start_relaxation(task, region, cutoff, lp)
    last_row = lp.size[ROWS] + MAX_CUTS
    score = score_at(task, region.low, lp.work)
    for place in range(len(lp.work.levels)):
        lp.work.levels[place] = ranges.lower[place] + ranges.upper[place]
    sign = 1.0 if task.top == np.inf or score < task.floor else -1.0
    bound = -np.inf
    while True:
        add_cut(task, region, lp, sign, ranges.lower, ranges.upper)
        previous, bound = bound, solve_relaxation(task, region, lp)
        if bound >= cutoff or lp.size[ROWS] == last_row:
            return bound
        score = score_at(task, lp.point, lp.work)
        if task.floor - task.tolerance <= score <= task.top + task.tolerance:
            return bound
        if bound - previous < 0.1 * (cutoff - bound) and (score < task.floor) == (sign > 0):
            return bound
        sign = 1.0 if score < task.floor else -1.0


@step
def _branch(task: Task, region: Region, tree: Tree, top: int, cutoff: float) -> int:
    """Narrow the region by its LP and replace it by its parts; returns how many there are."""
    moves, lp = task.moves, tree.relaxation
    move, is_fractional = _choose_move(task, region, tree.ranges, lp, cutoff)
    if move < 0:
        return 0
    width = region.high[move] - region.low[move]
    fix_by_reduced_cost(task, region, lp, cutoff - lp.bound[0])
    low, high = region.low[move], region.high[move]
    if high - low < width / 2:
        return 1
    upper = _region(tree, top + 1)
    copy_region(region, upper)
    if not region.paid[move] and (is_fractional or _is_worth_deciding(task, move, high)):
        cut = 0.0
    elif moves.whole[move] and is_fractional:
        cut = min(max(lp.point[move], low), high - 1)
    else:
        cut = (low + high) / 2
    cut = np.floor(cut) if moves.whole[move] else cut
    lower_high(moves, region, move, cut)
    raise_low(moves, upper, move, cut + moves.whole[move])
    if cut > 0 and lp.point[move] <= cut:  # the part that holds the LP's solution goes first
        copy_region(region, tree.trial)
        copy_region(upper, region)
        copy_region(tree.trial, upper)
    return 2


@step
def _is_worth_deciding(task: Task, move: int, high: float) -> bool:
    """Whether putting a move in use costs enough, in fee or in places, to make a branch."""
    return task.fee >= 0.1 * task.moves.price[move] * high and (
        task.fee > 0 or task.rules.limits[0] < len(task.base)
    )


@vector_step
def _choose_move(
    task: Task, region: Region, ranges: Ranges, lp: Relaxation, cutoff: float
) -> tuple[int, bool]:
    """The move to split, or -1, and whether that is because the LP uses a fraction of it."""
    n_columns, lower, upper, blame = (
        lp.size[COLUMNS],
        ranges.lower,
        ranges.upper,
        ranges.work.levels,
    )
    for place in range(len(blame)):
        is_loose = lp.looseness[place] > 0
        blame[place] = lp.looseness[place] / (upper[place] - lower[place]) if is_loose else 0.0
    score = score_at(task, lp.point, lp.work)
    miss = max(task.floor - score, score - task.top)
    loosest, most_blame, fractional, most_owed = -1, -1.0, -1, -1.0
    for column in range(n_columns):
        move, share = lp.moves[column], lp.program.shares[column]
        if region.high[move] - region.low[move] <= NARROWEST * region.high[move]:
            continue
        total = 0.0
        for place in range(len(blame)):
            total += blame[place] * abs(ranges.forms[FIRST_MOVE + column, place])
        if total > most_blame:
            loosest, most_blame = move, total
        owed = -1.0
        if not region.paid[move] and 0 < share < 1:
            owed = task.fee * (1 - share) + 1e-9 * share
        elif task.moves.whole[move] and abs(lp.point[move] - np.rint(lp.point[move])) > 1e-9:
            owed = task.moves.price[move] * (np.ceil(lp.point[move]) - lp.point[move])
        if owed > most_owed:
            fractional, most_owed = move, owed
    if fractional >= 0 and (miss <= task.tolerance or most_blame <= 0):
        return fractional, True
    return loosest, False
