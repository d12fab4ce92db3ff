"""The cheapest way from a box's cheapest point to one that meets the constraints.

It is a small linear program, with a column for the move along each side. Only the rules that turn
out to be broken are added. The simplex method just steers: the bound is recomputed from its duals.
"""

import numpy as np

from optworkers._jit.decorators import inline, subroutine
from optworkers.counterfactual.solvers.ensembles.boxes import cheapest_value, is_changed
from optworkers.counterfactual.solvers.ensembles.rules import headroom, surplus
from optworkers.counterfactual.solvers.ensembles.state import BinBox, Factual, Grid, Repair, Rules
from optworkers.counterfactual.solvers.primal_simplex import (
    add_column,
    add_row,
    maximize,
    reset,
)

# A difference that is this small a share of its operands is taken for rounding.
CANCELLATION = 1e-12
NO_COLUMN = -1


@subroutine
def cheapest_repair(grid: Grid, rules: Rules, row: Factual, box: BinBox, lp: Repair) -> float:
    """Move `lp.point` to the solution, and return a lower bound on what that adds to the cost.

    The bound is infinite if there is no solution. Each level counts as the best in the box.
    """
    lp.unit[:], lp.is_active[:] = 0.0, False
    n_active, bound = 0, 0.0
    while True:
        before, n_active = n_active, _add_broken_rules(grid, rules, row, box, lp, n_active)
        if n_active == before:
            return bound
        for side in range(len(lp.point)):
            lp.point[side] = cheapest_value(row, box, side)
        # Rules that clash by less than their tolerance get a second try, with some of it.
        for given in (0.0, 0.5):
            scale = _set_up(grid, rules, row, box, lp, n_active, given)
            if maximize(lp.program):
                bound = max(bound, scale * _dual_bound(rules, lp, n_active, 1.0, 0.0))
                break
            if _dual_bound(rules, lp, n_active, 0.0, 0.5 - given) > 0:
                return np.inf
        _move_point(box, lp)


@inline
def _add_broken_rules(
    grid: Grid, rules: Rules, row: Factual, box: BinBox, lp: Repair, n_active: int
) -> int:
    """A side's unit is the move that would mend a rule alone, which keeps the numbers near 1."""
    for rule, need in enumerate(rules.need):
        if need == -np.inf or lp.is_active[rule]:
            continue
        total, tolerance = surplus(grid, rules, row, lp.point, rule)
        total += headroom(grid, rules, row, box, rule)
        if total < -tolerance:
            lp.active[n_active], lp.is_active[rule] = rule, True
            n_active += 1
            for term in range(rules.start[rule], rules.start[rule + 1]):
                side, weight = rules.side[term], rules.weight[term]
                lp.unit[side] = max(lp.unit[side], -total / weight if weight else 0.0)
    return n_active


@inline
def _set_up(
    grid: Grid, rules: Rules, row: Factual, box: BinBox, lp: Repair, n_active: int, given: float
) -> float:
    """Returns the unit of cost. An unchanged feature's fee is spread over its room."""
    program, scale = lp.program, 1e-300
    reset(program)
    for side, unit in enumerate(lp.unit):
        room, lp.column[side] = -box.least[side ^ 1] - lp.point[side], NO_COLUMN
        if unit > 0 and room > 0:
            fee = 0.0 if is_changed(row, box, side >> 1) else row.fees[side >> 1] / room
            price, lp.column[side] = unit * (row.rates[side] + fee), program.size.columns
            add_column(program, 0.0, 0.0, room / unit, -price)
            scale = max(scale, price)
    for column in range(program.size.columns):
        program.profit[column] /= scale
    for at, rule in enumerate(lp.active[:n_active]):
        total, lp.tolerance[at] = surplus(grid, rules, row, lp.point, rule)
        total += headroom(grid, rules, row, box, rule)
        total = max(total, 0.0) if total >= -lp.tolerance[at] else total
        lp.constant[at] = total + given * lp.tolerance[at]
        program.coefficients[: program.size.columns] = 0.0
        _add_terms(rules, lp, rule, 1.0, -1.0, program.coefficients)
        add_row(program, lp.constant[at])
    return scale


@inline
def _add_terms(
    rules: Rules, lp: Repair, rule: int, along: float, against: float, sums: np.ndarray
) -> None:
    """Add a rule's weights to the columns of its sides, and to those of the opposite sides."""
    for term in range(rules.start[rule], rules.start[rule + 1]):
        for side, factor in ((rules.side[term], along), (rules.side[term] ^ 1, against)):
            if lp.column[side] != NO_COLUMN:
                sums[lp.column[side]] += factor * rules.weight[term] * lp.unit[side]


@subroutine
def _dual_bound(rules: Rules, lp: Repair, n_active: int, cost_share: float, given: float) -> float:
    """The least of the Lagrangian over the box, which bounds the cost whatever the duals.

    Without the costs, a positive value proves that there is no solution.
    """
    program, bound = lp.program, 0.0
    gains = program.coefficients[: program.size.columns]
    gains[:] = 0.0
    for at, rule in enumerate(lp.active[:n_active]):
        dual = program.duals[at]
        term = -dual * (lp.constant[at] + given * lp.tolerance[at])
        bound += term - 2 * CANCELLATION * abs(term)
        _add_terms(rules, lp, rule, dual * (1 - CANCELLATION), -dual, gains)
    for column, gain in enumerate(gains):
        bound -= max(gain + cost_share * program.profit[column], 0.0) * program.high[column]
    return bound


@inline
def _move_point(box: BinBox, lp: Repair) -> None:
    for side, column in enumerate(lp.column):
        if column != NO_COLUMN and lp.program.value[column] > CANCELLATION:
            value = lp.point[side] + lp.program.value[column] * lp.unit[side]
            lp.point[side] = min(value, -box.least[side ^ 1])
            lp.point[side ^ 1] = -lp.point[side]
