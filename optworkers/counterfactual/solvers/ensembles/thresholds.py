"""Keeps an answer clear of the thresholds, so that it holds as a float32 as well as a float64.

Boxes cover every allowed value, and so their cheapest points lie on the very ends of bins.
"""

import numpy as np

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Floats, Record
from optworkers.counterfactual.solvers.ensembles.boxes import (
    find_literal,
    first_allowed,
    holds_at,
    mirror,
)
from optworkers.counterfactual.solvers.ensembles.rules import NO_RULE, first_broken
from optworkers.counterfactual.solvers.ensembles.state import (
    BinBox,
    BinSearch,
    Factual,
    Grid,
    signed,
)


@subroutine
def clear_or_split(search: BinSearch, row: Factual, box: BinBox, frame: Record) -> bool:
    """Move the point's continuous values to their bins' edges, and return False.

    If that breaks a rule, split the box at one such edge instead. Where the box ends short of
    them all, a rule pins the values, and they stay.
    """
    grid, point, trial = search.grid, search.repair.point, search.repair.trial
    copy_into(trial, point)
    has_moved, can_split = False, False
    for side, value in enumerate(point):
        if value == row.own[side] or grid.traits[side >> 1].numerator:
            continue
        literal, last = find_literal(grid, side, value), -box.least[side ^ 1]
        edge = first_allowed(grid, side, grid.edge[literal])
        if value < grid.edge[literal] and edge <= -grid.start[mirror(grid, side, literal)]:
            trial[side], trial[side ^ 1], has_moved = min(edge, last), -min(edge, last), True
            if edge <= last:
                frame.side, frame.far, frame.near = side, edge, np.nextafter(-edge, np.inf)
                can_split = True
    if has_moved and first_broken(grid, search.rules, row, trial) != NO_RULE:
        return can_split
    copy_into(point, trial)
    return False


@subroutine
def fails_as_float32(search: BinSearch, row: Factual, frame: Record) -> bool:
    """Whether the point misses the target as float32. If so, splits the box around the value."""
    grid, point, trial = search.grid, search.repair.point, search.repair.trial
    has_slipped = False
    copy_into(trial, point)
    for side, value in enumerate(point):
        if value == row.own[side]:
            continue
        literal, single = find_literal(grid, side, value), float(np.float32(value))
        # A bin too narrow to hold a float32 is safe throughout, since no model of float32 has one.
        is_cast = value < grid.safe[literal] or grid.traits[side >> 1].is_inexact
        if is_cast and single < grid.start[literal]:
            trial[side], trial[side ^ 1], has_slipped = single, -single, True
            frame.side, frame.far = side, max(grid.safe[literal], np.nextafter(value, np.inf))
            frame.near = grid.start[mirror(grid, side, literal) + 1]
    return has_slipped and not _meets_target(search, row, trial)


@inline
def _meets_target(search: BinSearch, row: Factual, point: Floats) -> bool:
    forest, scores = search.forest, search.leaves.scores
    copy_into(scores, search.base)
    for tree, root in enumerate(forest.roots):
        node = signed(root)
        while forest.child[node]:
            left = signed(forest.child[node])
            if row.is_empty[forest.feature[node]]:
                node = left + (not forest.empty_left[node])
            else:
                node = left + (not _holds(search, search.grid, point, signed(forest.literal[left])))
        scores[forest.tree_score[tree]] += forest.value[node]
    is_met = True
    for score, value in enumerate(scores):
        is_met &= row.lower[score] <= value <= row.upper[score]
    return is_met


@inline
def _holds(search: BinSearch, grid: Grid, point: Floats, literal: int) -> bool:
    side = signed(grid.side_of[literal])
    if literal < len(grid.start):
        return point[side] >= grid.start[literal]
    return holds_at(grid, search.subsets, literal, find_literal(grid, side, point[side]))
