"""The primal simplex method, on the dictionary of a small linear program with bounded variables.

Rows can be added after a solve. While any row is broken, the objective is to mend them. Nothing is
proved on this solver's word: callers recompute bounds from its duals, and rescore its points.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import add_scaled
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Ints, Record, new_record

TOLERANCE, SMALLEST_PIVOT = 1e-12, 1e-11  # on rows whose largest coefficient is 1
NO_ROW = -1


class Dictionary(NamedTuple):
    """The variables are the columns, and then each row's slack, which must not be negative."""

    low: Floats  # by variable
    high: Floats
    value: Floats
    profit: Floats  # which is maximized
    coefficients: Floats  # by column: the row that `add_row` is to add
    entries: Floats  # how fast each basic variable changes with each non-basic one
    basic: Ints
    non_basic: Ints
    reduced: Floats  # how fast the objective does
    scales: Floats  # by row
    duals: Floats  # by row: at the optimum, or else the proof that there is no solution
    size: Record


def new_dictionary(most_rows: int, most_columns: int) -> Dictionary:
    low, high, value, profit = np.zeros((4, most_columns + most_rows))
    coefficients, reduced = np.zeros((2, most_columns))
    entries, (scales, duals) = np.zeros((most_rows, most_columns)), np.zeros((2, most_rows))
    basis = np.zeros(most_rows, np.int64), np.zeros(most_columns, np.int64)
    size = new_record(rows=int, columns=int)
    return Dictionary(
        low, high, value, profit, coefficients, entries, *basis, reduced, scales, duals, size
    )


@inline
def reset(program: Dictionary) -> None:
    program.size.rows = program.size.columns = 0


@inline
def add_column(program: Dictionary, low: float, value: float, high: float, profit: float) -> None:
    """Before any row. The value is where the search starts."""
    column = program.size.columns
    program.low[column], program.value[column], program.high[column] = low, value, high
    program.profit[column], program.non_basic[column] = profit, column
    program.size.columns += 1


@subroutine
def add_row(program: Dictionary, constant: float) -> int:
    """Require `constant + coefficients . columns >= 0`. Returns the row, or `NO_ROW` if full."""
    row, n_columns, coefficients = program.size.rows, program.size.columns, program.coefficients
    if row == len(program.basic):
        return NO_ROW
    largest, slack = 0.0, constant
    for column in range(n_columns):
        largest = max(largest, abs(coefficients[column]))
        slack += coefficients[column] * program.value[column]
    scale, entries = 1 / (largest or abs(constant) or 1.0), program.entries[row, :n_columns]
    for position in range(n_columns):
        variable = program.non_basic[position]
        entries[position] = scale * coefficients[variable] if variable < n_columns else 0.0
    for other in range(row):
        if program.basic[other] < n_columns:
            add_scaled(entries, program.entries[other], scale * coefficients[program.basic[other]])
    variable = n_columns + row
    program.low[variable], program.high[variable], program.profit[variable] = 0.0, np.inf, 0.0
    program.value[variable], program.basic[row] = scale * slack, variable
    program.scales[row], program.size.rows = scale, row + 1
    return row


@subroutine
def maximize(program: Dictionary) -> bool:
    """Returns whether the values meet all rows. Gives up, with some duals, if it cycles."""
    n_rows, n_columns, is_feasible = program.size.rows, program.size.columns, False
    for pivots_left in range(20 + 4 * (n_rows + n_columns), -1, -1):
        is_feasible = _price(program)
        position = _entering(program)
        if position < 0 or pivots_left == 0 or not _advance(program, position):
            break
    for row in range(n_rows):
        program.duals[row] = program.scales[row] if _is_broken(program, n_columns + row) else 0.0
    for position in range(n_columns):
        row = program.non_basic[position] - n_columns
        if row >= 0:
            program.duals[row] = max(-program.reduced[position], 0.0) * program.scales[row]
    return is_feasible


@inline
def _is_broken(program: Dictionary, variable: int) -> bool:
    return variable >= program.size.columns and program.value[variable] < -TOLERANCE


@inline_ir
def _price(program: Dictionary) -> bool:
    """Set the reduced profits, which go to mend any broken rows. Returns whether none is."""
    reduced, is_feasible = program.reduced[: program.size.columns], True
    for row in range(program.size.rows):
        is_feasible &= not _is_broken(program, program.basic[row])
    for position in range(len(reduced)):
        reduced[position] = program.profit[program.non_basic[position]] if is_feasible else 0.0
    for row in range(program.size.rows):
        variable = program.basic[row]
        weight = program.profit[variable] if is_feasible else 1.0 * _is_broken(program, variable)
        if weight != 0:
            add_scaled(reduced, program.entries[row], weight)
    return is_feasible


@inline_ir
def _entering(program: Dictionary) -> int:
    """The position of the non-basic variable that gains most; -1 if none does."""
    chosen, most = -1, TOLERANCE
    for position in range(program.size.columns):
        gain = program.reduced[position]
        if abs(gain) > most:
            variable = program.non_basic[position]
            end = program.high[variable] if gain > 0 else program.low[variable]
            if program.value[variable] != end:
                chosen, most = position, abs(gain)
    return chosen


@inline_ir
def _advance(program: Dictionary, position: int) -> bool:
    """Move a variable until it or a basic one reaches a bound. Returns False if none does."""
    entering, value = program.non_basic[position], program.value
    sense = 1.0 if program.reduced[position] > 0 else -1.0
    leaving, end = NO_ROW, program.high[entering] if sense > 0 else program.low[entering]
    distance = abs(end - value[entering])
    for row in range(program.size.rows):
        variable, rate = program.basic[row], sense * program.entries[row, position]
        is_broken = _is_broken(program, variable)
        if abs(rate) > SMALLEST_PIVOT and not (is_broken and rate < 0):
            bound = program.low[variable] if rate < 0 or is_broken else program.high[variable]
            if (bound - value[variable]) / rate < distance:
                leaving, end, distance = row, bound, max((bound - value[variable]) / rate, 0.0)
    if not distance < np.inf:
        return False
    value[entering] += sense * distance
    for row in range(program.size.rows):
        value[program.basic[row]] += sense * distance * program.entries[row, position]
    value[entering if leaving == NO_ROW else program.basic[leaving]] = end
    if leaving != NO_ROW:
        _pivot(program, leaving, position)
    return True


@inline_ir
def _pivot(program: Dictionary, row: int, position: int) -> None:
    solved = program.entries[row, : program.size.columns]
    inverse = 1 / solved[position]
    for column in range(len(solved)):
        solved[column] *= -inverse
    solved[position] = inverse
    for other in range(program.size.rows):
        factor = program.entries[other, position]
        if other != row and factor != 0:
            program.entries[other, position] = 0.0
            add_scaled(program.entries[other], solved, factor)
    program.basic[row], program.non_basic[position] = (
        program.non_basic[position],
        program.basic[row],
    )
