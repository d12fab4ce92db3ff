"""A dual simplex method for boxed variables, with a bound-flipping ratio test.

It minimizes a cost subject to cuts, `coefficients . value >= least`, which the caller adds when it
finds them violated. Only tight cuts take part: each has a row, and its slack takes the column of
that row's basic variable. Prove nothing on the tableau's word, but from its multipliers.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import LANES, padded_zeros, vector_at
from optworkers._jit.decorators import inline, inline_ir
from optworkers._jit.simd import (
    any_true,
    lowest,
    lowest_bit,
    maximum,
    minimum,
    pack,
    store,
    where,
    zeros,
)
from optworkers._util.arrays import Floats, Ints, Record, new_record

NONE = -1
N_VECTORS = 6  # the lines of a tableau before its entries
# These suit cuts whose largest coefficient is 1.
BOUND_TOLERANCE, SMALLEST_PIVOT = 1e-11, 1e-11
TIE_BREAK = 1e-13  # added to reduced costs in the ratio test, so that the largest pivot wins a tie
GOLDEN_RATIO = 1.618033988749895


class Tableau(NamedTuple):
    """Columns come in whole `LANES`. One that is not needed has the bounds 0 and 0."""

    lines: Floats  # the next seven, which are views of it
    low: Floats
    high: Floats
    value: Floats
    heading: Floats  # the way that a column can leave its bound
    width: Floats  # how far; infinite for a slack
    reduced: Floats
    entries: Floats  # how fast each row's variable changes with each column
    basic: Ints  # by row: its variable, or `NONE` for the slack of a cut that is not yet tight ...
    cuts: Ints  # ... the caller's number for its cut ...
    multipliers: Floats  # ... and that cut's weight, in a proof of the bound or of infeasibility
    ratios: Floats
    state: Record


def new_tableau(n_variables: int, most_rows: int) -> Tableau:
    lines = padded_zeros(N_VECTORS + most_rows, n_variables)
    low, high, value, heading, width, reduced = lines[:N_VECTORS]
    by_column = low, high, value, heading, width, reduced, lines[N_VECTORS:]
    by_row = np.zeros(most_rows, np.int64), np.zeros(most_rows, np.int64), np.zeros(most_rows)
    state = new_record(rows=int, columns=int, objective=float)
    return Tableau(lines, *by_column, *by_row, padded_zeros(n_variables), state)


@inline
def start(lp: Tableau, costs: Floats, n_columns: int) -> None:
    """Begin at 0, with no cuts. The caller has set `high`, which is finite. No cost is negative."""
    lp.state.rows, lp.state.columns, lp.state.objective = 0, n_columns, 0.0
    for at in range(0, lp.state.columns, LANES):
        store(lp.low, at, zeros(LANES))
        store(lp.value, at, zeros(LANES))
        store(lp.heading, at, zeros(LANES) + 1.0)
        store(lp.width, at, vector_at(lp.high, at))
        store(lp.reduced, at, vector_at(costs, at))


@inline
def follow_bounds(lp: Tableau) -> None:
    """Move the nonbasic variables to their bounds, after those have narrowed."""
    for at in range(0, lp.state.columns, LANES):
        low, high, value = vector_at(lp.low, at), vector_at(lp.high, at), vector_at(lp.value, at)
        is_nonbasic = vector_at(lp.width, at) < np.inf
        bound = where(vector_at(lp.heading, at) > 0.0, low, high)
        moved = np.int64(pack(is_nonbasic & (abs(bound - value) > 0.0)))
        while moved:
            column, moved = at + lowest_bit(moved), moved & (moved - 1)
            end = lp.low[column] if lp.heading[column] > 0 else lp.high[column]
            _advance(lp, column, end - lp.value[column])
            lp.value[column] = end
        store(lp.width, at, where(is_nonbasic, high - low, np.inf))


@inline
def add_cut(lp: Tableau, coefficients: Floats, cut: int) -> int:
    """Write a violated cut in terms of the columns, and return its row, for `pivot_out`."""
    row, entries = lp.state.rows, lp.entries[lp.state.rows]
    for at in range(0, lp.state.columns, LANES):
        sums = where(vector_at(lp.width, at) < np.inf, vector_at(coefficients, at), 0.0)
        for other in range(row):
            sums += coefficients[lp.basic[other]] * vector_at(lp.entries[other], at)
        store(entries, at, sums)
    lp.basic[row], lp.cuts[row], lp.state.rows = NONE, cut, row + 1
    return row


@inline
def most_violated_bound(lp: Tableau) -> tuple[int, float]:
    """The row of the basic variable that is furthest outside its bounds, or `NONE`; how far."""
    worst_row, worst = NONE, 0.0
    for row in range(lp.state.rows):
        variable = lp.basic[row]
        value = lp.value[variable]
        violation = max(lp.low[variable] - value, value - lp.high[variable])
        if violation > max(worst, BOUND_TOLERANCE * max(1.0, value)):
            worst_row, worst = row, violation
    return worst_row, worst


@inline
def snap_to_bounds(lp: Tableau) -> None:
    for variable in lp.basic[: lp.state.rows]:
        if lp.value[variable] < lp.low[variable] + 1e-14:
            lp.value[variable] = lp.low[variable]
        elif lp.value[variable] > lp.high[variable] - 1e-14:
            lp.value[variable] = lp.high[variable]


@inline
def perturb(lp: Tableau, most: float) -> None:
    """Make each variable dearer to move, by an uneven share of `most`: ties let pivots cycle."""
    for column in range(lp.state.columns):
        if 0 < lp.width[column] < np.inf:
            share = 1 - 0.5 * (column * GOLDEN_RATIO % 1)
            lp.reduced[column] += lp.heading[column] * share * most / lp.width[column]


@inline
def find_multipliers(lp: Tableau, by_column: Floats, sign: float) -> None:
    """Given `lp.reduced` and 1, they prove the cost that the tableau has reached."""
    for row in range(lp.state.rows):
        column = lp.basic[row]
        lp.multipliers[row] = 1.0 if column == NONE else max(sign * by_column[column], 0.0)


@inline_ir
def pivot_out(lp: Tableau, row: int, violation: float) -> bool:
    """Make a row's cut tight, or send its variable to the bound that it violates.

    If nothing can, returns False, and leaves multipliers whose sum of cuts no point can meet.
    """
    leaving, solved = lp.basic[row], lp.entries[row]
    sense = -1.0 if leaving != NONE and lp.value[leaving] > lp.high[leaving] else 1.0
    column, violation = _ratio_test(lp, solved, sense, violation)
    if column == NONE:
        find_multipliers(lp, solved, -sense)
        return False
    inverse, is_slack = 1 / solved[column], lp.width[column] == np.inf
    _advance(lp, column, sense * violation * inverse)
    if not is_slack:
        lp.value[column] += sense * violation * inverse
    _exchange(lp, row, column, inverse, column if leaving == NONE else leaving)
    lp.heading[column], lp.width[column] = 1.0, np.inf
    if leaving != NONE:
        lp.value[leaving] = lp.low[leaving] if sense > 0 else lp.high[leaving]
        lp.heading[leaving], lp.width[leaving] = sense, lp.high[leaving] - lp.low[leaving]
    if is_slack:
        _drop_row(lp, row, column)
    else:
        lp.basic[row] = column
    return True


@inline
def _ratio_test(lp: Tableau, entries: Floats, sense: float, violation: float) -> tuple[int, float]:
    """Flip the cheapest columns to their far bounds until one can cover what is left."""
    for at in range(0, lp.state.columns, LANES):
        heading = vector_at(lp.heading, at)
        rate, cost = sense * heading * vector_at(entries, at), heading * vector_at(lp.reduced, at)
        helps = (rate > SMALLEST_PIVOT) & (vector_at(lp.width, at) > 0.0)
        store(lp.ratios, at, where(helps, (maximum(cost, 0.0) + TIE_BREAK) / rate, np.inf))
    column = _take_least(lp.ratios, lp.state.columns)
    while column != NONE:
        relief = abs(entries[column]) * lp.width[column]
        if relief >= violation:
            break
        following = _take_least(lp.ratios, lp.state.columns)
        if following == NONE and relief + BOUND_TOLERANCE >= violation:
            break
        _advance(lp, column, lp.heading[column] * lp.width[column])
        lp.value[column] = lp.high[column] if lp.heading[column] > 0 else lp.low[column]
        lp.heading[column] *= -1
        column, violation = following, violation - relief
    return column, violation


@inline
def _take_least(values: Floats, count: int) -> int:
    """The position of the least finite value, which becomes infinite; or else `NONE`."""
    by_lane = zeros(LANES) + np.inf
    for at in range(0, count, LANES):
        by_lane = minimum(vector_at(values, at), by_lane)
    least, at = lowest(by_lane), 0
    if least == np.inf:
        return NONE
    while not any_true(vector_at(values, at) <= least):
        at += LANES
    at += lowest_bit(pack(vector_at(values, at) <= least))
    values[at] = np.inf
    return at


@inline
def _advance(lp: Tableau, column: int, change: float) -> None:
    """Let the cost and the basic variables follow a column."""
    lp.state.objective += lp.reduced[column] * change
    for row in range(lp.state.rows):
        if lp.basic[row] != NONE:
            lp.value[lp.basic[row]] += lp.entries[row, column] * change


@inline
def _exchange(lp: Tableau, row: int, column: int, inverse: float, home: int) -> None:
    """Solve a row for a column. What leaves the basis goes to `home`, whose slack moves over."""
    solved = lp.entries[row]
    for other in range(-1, lp.state.rows):  # the reduced costs lie just before the entries
        line = lp.lines[N_VECTORS + other]
        if other != row:
            factor = line[column] * inverse
            for at in range(0, lp.state.columns, LANES):
                store(line, at, vector_at(line, at) - factor * vector_at(solved, at))
            line[column], line[home] = line[home], factor
    for at in range(0, lp.state.columns, LANES):
        store(solved, at, -inverse * vector_at(solved, at))
    solved[column], solved[home] = solved[home], inverse


@inline
def _drop_row(lp: Tableau, row: int, column: int) -> None:
    """The cut in that column went slack, and the row's own cut takes its place."""
    last = lp.state.rows = lp.state.rows - 1
    for other in range(last + 1):
        if lp.basic[other] == column:
            lp.cuts[other] = lp.cuts[row]
    lp.basic[row], lp.cuts[row] = lp.basic[last], lp.cuts[last]
    for at in range(0, lp.state.columns, LANES):
        store(lp.entries[row], at, vector_at(lp.entries[last], at))
