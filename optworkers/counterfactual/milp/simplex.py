"""A dense dual simplex for LPs of a few rows: least `costs . u`, `matrix u >= least`, u in [0, 1].

Costs are at least zero, so u = 0 is a dual feasible start. The bound comes from the multipliers and
the original data, so rounding in the tableau can weaken it but cannot make it wrong.
"""

from typing import NamedTuple

import numpy as np

from optworkers.arrays import Floats, Ints
from optworkers.counterfactual.wiring import step

SMALLEST_PIVOT = 1e-13
AT_ZERO, BASIC, AT_ONE = 1, 0, -1  # also the direction in which a variable can move


class Program(NamedTuple):
    costs: Floats
    matrix: Floats
    least: Floats
    tolerance: Floats  # by which each row may be missed
    shares: Floats  # the solution
    multipliers: Floats
    reduced_costs: Floats
    tableau: Floats  # the reduced costs come after the rows, and the slacks after the columns
    values: Floats
    scales: Floats
    basis: Ints
    states: Ints


def new_program(n_rows: int, n_columns: int) -> Program:
    return Program(
        costs=np.empty(n_columns),
        matrix=np.empty((n_rows, n_columns)),
        least=np.empty(n_rows),
        tolerance=np.empty(n_rows),
        shares=np.empty(n_columns),
        multipliers=np.empty(n_rows),
        reduced_costs=np.empty(n_columns),
        tableau=np.empty((n_rows + 1, n_columns + n_rows)),
        values=np.empty(n_rows),
        scales=np.empty(n_rows),
        basis=np.empty(n_rows, np.int64),
        states=np.empty(n_columns + n_rows, np.int64),
    )


@step
def solve_program(program: Program, n_rows: int, n_columns: int) -> float:
    """A lower bound on the cost; infinite if infeasible, when `shares` is as far as it got."""
    tableau, values, basis, states = program.tableau, program.values, program.basis, program.states
    _start(program, n_rows, n_columns)
    blocked_row, blocked_sign = -1, 0.0
    for _ in range(20 + 10 * n_rows):
        row, excess = _most_violated(program, n_rows, n_columns)
        if row < 0:
            break
        column = _flip_to_entering(program, n_rows, n_columns, row, excess)
        if column < 0:
            blocked_row, blocked_sign = row, -np.sign(excess)
            break
        _pivot(program, n_rows, n_columns, row, column, excess > 0)
    for column in range(n_columns):
        program.shares[column] = states[column] == AT_ONE
    for row in range(n_rows):
        if basis[row] < n_columns:
            program.shares[basis[row]] = min(max(values[row], 0.0), 1.0)
    if blocked_row >= 0:
        ray = _lagrangian(program, n_rows, n_columns, tableau[blocked_row], blocked_sign, 0.0)
        if ray > 0:
            return np.inf
    return _lagrangian(program, n_rows, n_columns, tableau[n_rows], 1.0, 1.0)


@step
def _start(program: Program, n_rows: int, n_columns: int) -> None:
    tableau, matrix = program.tableau, program.matrix
    for row in range(n_rows + 1):
        for slack in range(n_rows):
            tableau[row, n_columns + slack] = row == slack
    for row in range(n_rows):
        largest = 0.0
        for column in range(n_columns):
            largest = max(largest, abs(matrix[row, column]))
        scale = program.scales[row] = 1 / largest if largest > 0 else 1.0
        for column in range(n_columns):
            tableau[row, column] = -scale * matrix[row, column]
        program.values[row] = -scale * program.least[row]
        program.basis[row] = n_columns + row
        program.states[n_columns + row] = BASIC
    for column in range(n_columns):
        tableau[n_rows, column] = program.costs[column]
        program.states[column] = AT_ZERO


@step
def _most_violated(program: Program, n_rows: int, n_columns: int) -> tuple[int, float]:
    """A row, or -1, and how far its variable is above one (positive) or below zero (negative)."""
    worst, worst_excess = -1, 0.0
    for row in range(n_rows):
        value, slack = program.values[row], program.basis[row] - n_columns
        excess, allowed = min(value, 0.0), 1e-14
        if slack >= 0:
            allowed = program.tolerance[slack] * program.scales[slack]
        elif value > 1:
            excess = value - 1
        if abs(excess) > max(allowed, abs(worst_excess)):
            worst, worst_excess = row, excess
    return worst, worst_excess


@step
def _flip_to_entering(
    program: Program, n_rows: int, n_columns: int, row: int, excess: float
) -> int:
    """The ratio test. Variables that cannot mend the row even in full go to their other bound."""
    tableau, states, values = program.tableau, program.states, program.values
    sign, remaining = np.sign(excess), abs(excess)
    while True:
        best, best_ratio, best_rate = -1, np.inf, 0.0
        for column in range(n_columns + n_rows):
            rate = sign * states[column] * tableau[row, column]
            if rate > SMALLEST_PIVOT:
                ratio = abs(tableau[n_rows, column]) / rate
                if ratio < best_ratio or (ratio == best_ratio and rate > best_rate):
                    best, best_ratio, best_rate = column, ratio, rate
        if best < 0 or best >= n_columns or best_rate >= remaining * (1 - 1e-14):
            return best
        for other in range(n_rows):
            values[other] -= states[best] * tableau[other, best]
        states[best] = -states[best]
        remaining -= best_rate


@step
def _pivot(
    program: Program, n_rows: int, n_columns: int, row: int, column: int, leaves_at_one: bool
) -> None:
    tableau, states, values = program.tableau, program.states, program.values
    inverse = 1 / tableau[row, column]
    change = (values[row] - leaves_at_one) * inverse
    for other in range(n_rows):
        values[other] -= change * tableau[other, column]
    values[row] = change + (states[column] == AT_ONE)
    states[program.basis[row]] = AT_ONE if leaves_at_one else AT_ZERO
    states[column], program.basis[row] = BASIC, column
    for entry in range(n_columns + n_rows):
        tableau[row, entry] *= inverse
    for other in range(n_rows + 1):
        factor = tableau[other, column]
        if other != row and factor != 0:
            for entry in range(n_columns + n_rows):
                tableau[other, entry] -= factor * tableau[row, entry]


@step
def _lagrangian(
    program: Program, n_rows: int, n_columns: int, entries: Floats, sign: float, cost_weight: float
) -> float:
    """The bound from the multipliers in a tableau row. Without costs, above zero is infeasible."""
    reduced_costs, matrix = program.reduced_costs, program.matrix
    bound = size = 0.0
    for column in range(n_columns):
        reduced_costs[column] = cost_weight * program.costs[column]
    for row in range(n_rows):
        multiplier = max(sign * entries[n_columns + row], 0.0) * program.scales[row]
        program.multipliers[row] = multiplier
        bound += multiplier * (program.least[row] - program.tolerance[row])
        size += multiplier * abs(program.least[row])
        for column in range(n_columns):
            reduced_costs[column] -= multiplier * matrix[row, column]
    for column in range(n_columns):
        bound += min(reduced_costs[column], 0.0)
    return bound - 1e-14 * size
