"""Narrows a box, and prices the literals in it."""

import numpy as np

from optworkers._jit.decorators import inline, noalloc_kernel, subroutine
from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.ensembles.ensemble import Subsets, is_member
from optworkers.counterfactual.problem.moves import multiple_from
from optworkers.counterfactual.solvers.ensembles.state import (
    ALMOST_FREE,
    IMPLIED,
    BinBox,
    Factual,
    Grid,
    signed,
)


@inline
def mirror(grid: Grid, side: int, literal: int) -> int:
    """The literal of the same bin on the other side. The next one is this one's negation."""
    return 2 * grid.side_start[side | 1] - 1 - literal


@inline
def furthest(grid: Grid, held: Ints, side: int) -> int:
    """The last literal of a side that some point of a box meets."""
    return mirror(grid, side, held[side ^ 1])


@inline
def cheapest_literal(grid: Grid, row: Factual, box: BinBox, side: int) -> int:
    return min(max(row.own_literal[side], box.held[side]), furthest(grid, box.held, side))


@inline
def cheapest_value(row: Factual, box: BinBox, side: int) -> float:
    return min(max(row.own[side], box.least[side]), -box.least[side ^ 1])


@inline
def is_changed(row: Factual, box: BinBox, feature: int) -> bool:
    """Whether every point of the box changes the feature."""
    return cheapest_value(row, box, 2 * feature) != row.own[2 * feature]


@inline
def is_spare(grid: Grid, row: Factual, box: BinBox, feature: int) -> bool:
    """Whether changing the feature would use up one more of `max_changes`."""
    return grid.traits[feature].counts and not is_changed(row, box, feature)


@inline
def cost_at(grid: Grid, row: Factual, box: BinBox, side: int, value: float) -> float:
    """Of one feature's change. A listed category counts as the cheapest level in the box."""
    if value == row.own[side]:
        return 0.0
    change, traits = value - row.own[side], grid.traits[side >> 1]
    if traits.is_listed:
        return row.fees[side >> 1] + cheapest_switch(grid, row, box, side)
    return row.fees[side >> 1] + row.rates[side ^ (change < 0)] * min(abs(change), traits.span)


@subroutine
def cheapest_switch(grid: Grid, row: Factual, box: BinBox, side: int) -> float:
    cheapest = np.inf
    for literal in range(box.held[side], furthest(grid, box.held, side) + 1):
        cheapest = min(cheapest, row.switch_costs[literal])
    return cheapest


@subroutine
def find_literal(grid: Grid, side: int, value: float) -> int:
    low, high = grid.side_start[side], grid.side_start[side + 1]
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if grid.start[middle] <= value else (low, middle)
    return low


@subroutine
def first_allowed(grid: Grid, side: int, value: float) -> float:
    """The first value from here on that is a multiple of the step, and not barred."""
    traits = grid.traits[side >> 1]
    if traits.numerator:
        value = multiple_from(value, traits.numerator, traits.denominator)
    elif traits.is_free_to_shift:
        # A bin of one number, such as the mean that a scaler takes to zero, holds no float32.
        literal = find_literal(grid, side, value)
        if grid.safe[literal] > -grid.start[mirror(grid, side, literal)]:
            value = grid.start[literal + 1]
    for gap in range(grid.gap_start[side], grid.gap_start[side + 1]):
        if grid.gaps[gap, 0] < value < grid.gaps[gap, 1]:
            value = grid.gaps[gap, 1]
    return value


@noalloc_kernel
def fill_entries(grid: Grid) -> None:
    for literal, start in enumerate(grid.start):
        side = signed(grid.side_of[literal])
        grid.entry[literal] = first_allowed(grid, side, start)
        grid.entry_literal[literal] = find_literal(grid, side, grid.entry[literal])


@subroutine
def require_value(grid: Grid, row: Factual, box: BinBox, side: int, asked: float) -> bool:
    """Cut off the values of a side before this one. False if that leaves none."""
    value = first_allowed(grid, side, asked)
    return _advance(grid, row, box, side, asked, value, find_literal(grid, side, value))


@inline
def require_literal(grid: Grid, row: Factual, box: BinBox, side: int, literal: int) -> bool:
    value, reached = grid.entry[literal], grid.entry_literal[literal]
    return _advance(grid, row, box, side, grid.start[literal], value, reached)


@inline
def _advance(
    grid: Grid, row: Factual, box: BinBox, side: int, asked: float, value: float, literal: int
) -> bool:
    last = -box.least[side ^ 1]
    if asked > box.least[side]:
        if asked <= row.own[side] < value:
            value, literal = row.own[side], row.own_literal[side]
        if value > last:
            value, literal = last, furthest(grid, box.held, side)
        box.least[side], box.held[side] = value, literal
    return asked <= last


@inline
def freeze(row: Factual, box: BinBox, feature: int) -> None:
    for side in range(2 * feature, 2 * feature + 2):
        box.least[side], box.held[side] = row.own[side], row.own_literal[side]


@subroutine
def price_literals(
    grid: Grid,
    row: Factual,
    box: BinBox,
    listed: Ints,
    budget: float,
    price: Floats,
) -> None:
    """Cut off what the budget cannot buy, and price the literals that are open in `listed`."""
    for side in range(len(listed)):
        first, last = listed[side], furthest(grid, listed, side)
        here, end = cheapest_literal(grid, row, box, side), furthest(grid, box.held, side)
        if here < end:
            own, limit = row.own[side], -box.least[side ^ 1]
            rate, span = row.rates[side], grid.traits[side >> 1].span
            spent = cost_at(grid, row, box, side, cheapest_value(row, box, side))
            fee = row.fees[side >> 1] - spent
            entries, prices = grid.entry[here + 1 : end + 1], price[here + 1 : end + 1]
            affordable = 0
            for at in range(len(entries)):
                extra = max(fee + rate * min(min(entries[at], limit) - own, span), ALMOST_FREE)
                prices[at] = extra
                affordable += extra < budget
            if grid.traits[side >> 1].is_listed:
                affordable = _price_switches(row.switch_costs[here + 1 :], fee, budget, prices)
            if here + affordable < end:
                require_literal(grid, row, box, side ^ 1, mirror(grid, side, here + affordable))
                end = furthest(grid, box.held, side)
        _fill(price[box.held[side] + 1 : here + 1], 0.0)
        _fill(price[first : box.held[side] + 1], IMPLIED)
        _fill(price[end + 1 : last + 1], np.inf)


@subroutine
def _price_switches(costs: Floats, fee: float, budget: float, prices: Floats) -> int:
    """A literal costs as much as the cheapest level that meets it. Counts the affordable ones."""
    cheapest, affordable = np.inf, 0
    for at in range(len(prices) - 1, -1, -1):
        cheapest = min(cheapest, costs[at])
        prices[at] = max(fee + cheapest, ALMOST_FREE)
        affordable += prices[at] < budget
    return affordable


@inline
def _fill(values: Floats, value: float) -> None:
    for at in range(len(values)):
        values[at] = value


@inline
def is_open(grid: Grid, row: Factual, box: BinBox, side: int, literal: int) -> bool:
    """Whether a bin of the box holds a value that the feature may take."""
    is_own = literal == row.own_literal[side]
    return grid.entry_literal[literal] == literal or is_own or literal == box.held[side]


@inline
def holds_at(grid: Grid, subsets: Subsets, subset: int, literal: int) -> bool:
    """Whether a subset has the bin of a literal, which may be on either side."""
    side = signed(grid.side_of[literal])
    position = (mirror(grid, side, literal) if side & 1 else literal) - grid.side_start[side & ~1]
    return is_member(subsets, subset - len(grid.start), position)


@subroutine
def price_subset(
    grid: Grid, subsets: Subsets, row: Factual, box: BinBox, price: Floats, literal: int
) -> float:
    side = signed(grid.side_of[literal])
    here = cheapest_literal(grid, row, box, side)
    cheapest, is_implied = np.inf, True
    for other in range(box.held[side], furthest(grid, box.held, side) + 1):
        if not is_open(grid, row, box, side, other):
            continue
        if is_member(subsets, literal - len(grid.start), other - grid.side_start[side]):
            way = other if other > here else mirror(grid, side, other)
            cheapest = min(cheapest, 0.0 if other == here else price[way])
        else:
            is_implied = False
    return IMPLIED if is_implied else cheapest
