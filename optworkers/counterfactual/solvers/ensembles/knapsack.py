"""Spends a budget on staircases: one for each side, whose height is what a move there gains.

It is a multiple-choice knapsack, solved by dynamic programming. Prices are rounded down to whole
cells of the budget, so the result is an upper bound.
"""

import numpy as np

from optworkers._jit import simd
from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.ensembles.ensemble import Subsets
from optworkers.counterfactual.solvers.ensembles.boxes import (
    cheapest_literal,
    furthest,
    holds_at,
    is_spare,
)
from optworkers.counterfactual.solvers.ensembles.state import (
    ONE,
    BinBox,
    Factual,
    Grid,
    Staircases,
    index,
    signed,
)

BLOCK = 64  # the cells that are held in registers at once
# The lines of `Staircases.rise`. With Python's own types, numba would compile for each value.
ALONE, JOINT, NOT_SHARED = signed(0), signed(1), np.False_
NOT_TAKEN = -1
# Lower, the near child is much like its parent; higher, the far one is. Any value from 0.4 to 0.7
# does about as well in benchmarks/counterfactual_trees.py.
SPLIT_HEIGHT = 0.55


@inline
def add_rise(stairs: Staircases, line: int, literal: int, rise: float) -> None:
    stairs.rise[line, index(literal)] += rise
    stairs.marks[line, index(literal >> 6)] |= ONE << index(literal & 63)


@subroutine
def add_subset_rises(
    grid: Grid,
    subsets: Subsets,
    row: Factual,
    box: BinBox,
    stairs: Staircases,
    subset: int,
    on_entry: float,
    on_exit: float,
) -> bool:
    """Add a rise wherever a move enters or leaves a subset. True if the cheapest point is in it."""
    up = signed(grid.side_of[subset])
    for side in (up, up + 1):
        here = cheapest_literal(grid, row, box, side)
        is_inside = starts_inside = holds_at(grid, subsets, subset, here)
        for literal in range(here + 1, furthest(grid, box.held, side) + 1):
            if holds_at(grid, subsets, subset, literal) != is_inside:
                add_rise(stairs, ALONE, literal, on_exit if is_inside else on_entry)
                is_inside = not is_inside
    return starts_inside


@subroutine
def list_steps(grid: Grid, stairs: Staircases, line: int, is_shared: bool | np.bool_) -> int:
    """Clear a line of rises, and list each step that tops all nearer ones. Returns their number.

    If it is shared, the rises are added to the joint line.
    """
    stairs.top[:] = 0
    count, side, height, top = index(0), index(0), 0.0, 0.0
    for word in range(stairs.marks.shape[1]):
        marks, stairs.marks[line, word] = stairs.marks[line, word], 0
        if is_shared:
            stairs.marks[JOINT, word] |= marks
        while marks:
            literal = index(64 * word) + index(simd.lowest_bit(marks))
            marks &= marks - ONE
            if grid.side_of[literal] != side:
                side, height, top = index(grid.side_of[literal]), 0.0, 0.0
            rise, stairs.rise[line, literal] = stairs.rise[line, literal], 0.0
            if is_shared:
                stairs.rise[JOINT, literal] += rise
            height += rise
            stairs.literal[count], stairs.height[count] = literal, height
            count += index(height > top)
            stairs.top[side] = top = max(top, height)
    return signed(count)


@subroutine
def best_gains(
    grid: Grid, stairs: Staircases, n_steps: int, price: Floats, budget: float, table: Floats
) -> int:
    """Fill a line of the table for each feature that has steps, and return the last line.

    The second half of a line has the most that each number of cells buys from the features so
    far. The first half is minus infinity, for steps that cost more than that.
    """
    width = table.shape[1]
    n_cells, line, end = width // 2, 0, 0
    cells_per_price = n_cells / budget
    while end < n_steps:
        first, feature = end, grid.side_of[stairs.literal[end]] >> 1
        while end < n_steps and grid.side_of[stairs.literal[end]] >> 1 == feature:
            stairs.cells[end] = min(int(price[stairs.literal[end]] * cells_per_price), n_cells - 1)
            end += 1
        for block in range(line * width + n_cells, (line + 1) * width, BLOCK):
            best = simd.load_vector(table, block, BLOCK)
            for step in range(index(first), index(end)):
                before = simd.load_vector(table, block - stairs.cells[step], BLOCK)
                best = simd.maximum(best, before + stairs.height[step])
            simd.store(table, block + width, best)
        line += 1
    return line


@subroutine
def trace_back(grid: Grid, stairs: Staircases, n_steps: int, table: Floats, line: int) -> None:
    """Note in `taken` the steps that make up the best gain."""
    stairs.taken[:] = NOT_TAKEN
    cell, feature, is_open = table.shape[1] - 1, -1, False
    for step in range(n_steps - 1, -1, -1):
        side = signed(grid.side_of[stairs.literal[step]])
        if side >> 1 != feature:
            feature, line = side >> 1, line - 1
            is_open = table[line + 1, cell] > table[line, cell]
        before = cell - stairs.cells[step]
        if is_open and table[line, before] + stairs.height[step] == table[line + 1, cell]:
            stairs.taken[side], cell, is_open = stairs.literal[step], before, False


@subroutine
def limit_allowances(stairs: Staircases, gains: Floats, budget: float, need: float) -> None:
    """A move is of no use once its side's whole gain and the rest of the budget fall short."""
    n_cells = len(gains) // 2
    if budget == np.inf:
        return
    for side, top in enumerate(stairs.top):
        low, high = n_cells - 1, 2 * n_cells - 1  # the fewest cells that the rest must be given
        while high - low > 1:
            middle = (low + high) >> 1
            low, high = (low, middle) if gains[middle] + top >= need else (middle, high)
        allowance = (2 * n_cells - high) * budget / n_cells
        stairs.allowance[side] = min(stairs.allowance[side], allowance)


@subroutine
def gain_of_few(
    grid: Grid, row: Factual, box: BinBox, stairs: Staircases, spare_changes: int
) -> float:
    """The most that the changed features and this many others can gain, at any price."""
    gains, total = stairs.level[: len(row.fees)], 0.0
    for feature in range(len(gains)):
        top = max(stairs.top[2 * feature], stairs.top[2 * feature + 1])
        if is_spare(grid, row, box, feature):
            gains[feature] = top
        else:
            total += top
    for _ in range(spare_changes):
        best = 0
        for feature in range(len(gains)):
            best = feature if gains[feature] > gains[best] else best
        total, gains[best] = total + gains[best], 0.0
    gains[:] = 0
    return total


@subroutine
def choose_split(grid: Grid, stairs: Staircases, n_steps: int) -> int:
    """The literal at which the highest staircase reaches `SPLIT_HEIGHT` of its top."""
    side = 0
    for other, top in enumerate(stairs.top):
        side = other if top > stairs.top[side] else side
    for step in range(n_steps):
        literal = stairs.literal[step]
        if grid.side_of[literal] == side and stairs.height[step] >= SPLIT_HEIGHT * stairs.top[side]:
            break
    return literal
