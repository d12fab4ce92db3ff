"""A dual simplex for boxed variables and a few tight cuts, with a bound-flipping ratio test.

Nothing is pruned on the tableau's word: `relaxation` proves each bound from the cuts themselves.
"""

import numpy as np

from optworkers._jit.arrays import add_scaled, copy_into
from optworkers._jit.decorators import inline, inline_ir
from optworkers._util.arrays import Floats, Records
from optworkers.counterfactual.solvers.branch_cut.state import (
    GONE,
    Cuts,
    DualTableau,
    LpNode,
    live_variables,
)

FEASIBLE, INFEASIBLE, STUCK = 0, 1, 2
NO_ROW = -1

BOUND_TOLERANCE = 1e-11
SMALLEST_PIVOT = 1e-11
# Added to reduced costs in the ratio test, so that the largest pivot wins a tie.
TIE_BREAK = 1e-13


@inline
def start_tableau(tableau: DualTableau, node: LpNode, moves: Records) -> None:
    """With no cuts, every variable sits at its lower bound."""
    for slot, variable in enumerate(live_variables(node)):
        tableau.nonbasic[slot], tableau.heading[slot] = variable, 1.0
        tableau.reduced[slot] = moves[variable].cost
    tableau.size.rows, tableau.size.columns, node.at.objective = 0, node.at.n_live, 0.0


@inline
def follow_bounds(tableau: DualTableau, node: LpNode) -> None:
    """Move nonbasic variables to their new bounds, and drop those that can no longer move."""
    rows, kept = tableau.size.rows, 0
    for slot in range(tableau.size.columns):
        variable, width = tableau.nonbasic[slot], np.inf
        if variable >= 0:
            low, high = node.low[variable], node.high[variable]
            bound = low if tableau.heading[slot] > 0 else high
            if bound != node.value[variable]:
                _advance(
                    tableau, node, slot, (bound - node.value[variable]) * tableau.heading[slot]
                )
                node.value[variable] = bound
            width = high - low
            if high == 0:
                node.state[variable] = GONE
        if width > 0:
            if kept < slot:
                tableau.nonbasic[kept], tableau.heading[kept] = variable, tableau.heading[slot]
                tableau.reduced[kept] = tableau.reduced[slot]
                for row in range(rows):
                    tableau.entries[row, kept] = tableau.entries[row, slot]
            tableau.width[kept] = width
            kept += 1
    tableau.size.columns = kept


@inline
def add_cut_row(tableau: DualTableau, cuts: Cuts, cut: int) -> int:
    """Write a violated cut in terms of the nonbasic variables, and return its row."""
    row, coefficients = tableau.size.rows, cuts.coefficients[cut]
    entries = tableau.entries[row, : tableau.size.columns]
    for slot in range(len(entries)):
        variable = tableau.nonbasic[slot]
        entries[slot] = coefficients[variable] * tableau.heading[slot] if variable >= 0 else 0.0
    for other in range(row):
        add_scaled(entries, tableau.entries[other], coefficients[tableau.basic[other]])
    tableau.basic[row] = ~cut
    tableau.size.rows += 1
    return row


@inline
def most_violated_bound(tableau: DualTableau, node: LpNode) -> tuple[int, float]:
    """The row of the basic variable that is furthest outside its bounds, or `NO_ROW`; how far."""
    worst_row, worst = NO_ROW, 0.0
    for row in range(tableau.size.rows):
        variable = tableau.basic[row]
        value = node.value[variable]
        violation = max(node.low[variable] - value, value - node.high[variable])
        if violation > max(worst, BOUND_TOLERANCE * max(1.0, value)):
            worst_row, worst = row, violation
    return worst_row, worst


@inline
def snap_to_bounds(tableau: DualTableau, node: LpNode) -> None:
    for variable in tableau.basic[: tableau.size.rows]:
        if node.value[variable] < node.low[variable] + 1e-14:
            node.value[variable] = node.low[variable]
        elif node.value[variable] > node.high[variable] - 1e-14:
            node.value[variable] = node.high[variable]


@inline_ir
def pivot_out(tableau: DualTableau, node: LpNode, cuts: Cuts, row: int, violation: float) -> int:
    """Make a row's cut tight, or send its variable to the bound that it violates."""
    leaving, heading = tableau.basic[row], 1.0
    if leaving >= 0 and node.value[leaving] > node.high[leaving]:
        heading = -1.0
        _scale(tableau.entries[row, : tableau.size.columns], heading)
    slot, violation = _ratio_test(tableau, node, row, violation)
    if slot < 0:
        _record_ray(tableau, cuts, row)
        return INFEASIBLE
    entering, entries = tableau.nonbasic[slot], tableau.entries[row, : tableau.size.columns]
    pivot = entries[slot]
    _advance(tableau, node, slot, violation / pivot)
    _scale(entries, -1 / pivot)
    entries[slot] = 1 / pivot
    for other in range(tableau.size.rows):
        if other != row:
            _substitute(tableau.entries[other], entries, slot)
    _substitute(tableau.reduced, entries, slot)

    if entering >= 0:
        node.value[entering] += tableau.heading[slot] * violation / pivot
        tableau.basic[row] = entering
        if tableau.heading[slot] < 0:
            _scale(entries, -1.0)
    else:  # a cut went slack, and takes no further part
        tableau.size.rows -= 1
        tableau.basic[row] = tableau.basic[tableau.size.rows]
        copy_into(entries, tableau.entries[tableau.size.rows])
    tableau.nonbasic[slot], tableau.heading[slot], tableau.width[slot] = leaving, heading, np.inf
    if leaving >= 0:
        node.value[leaving] = node.low[leaving] if heading > 0 else node.high[leaving]
        tableau.width[slot] = node.high[leaving] - node.low[leaving]
    return FEASIBLE


@inline_ir
def _ratio_test(
    tableau: DualTableau, node: LpNode, row: int, violation: float
) -> tuple[int, float]:
    """Flip the cheapest variables to their far bounds until one can cover what is left."""
    entries, ratios, count = tableau.entries[row], tableau.ratios, 0
    for slot in range(tableau.size.columns):
        tableau.candidates[count] = slot
        ratios[count] = (max(tableau.reduced[slot], 0.0) + TIE_BREAK) / entries[slot]
        count += entries[slot] > SMALLEST_PIVOT
    while count:
        cheapest = _position_of_least(ratios[:count])
        slot = tableau.candidates[cheapest]
        relief = entries[slot] * tableau.width[slot]
        if relief >= violation or (
            count == 1 and relief + BOUND_TOLERANCE >= violation > relief > 0
        ):
            return slot, violation
        _flip(tableau, node, slot)
        violation -= relief
        count -= 1
        ratios[cheapest], tableau.candidates[cheapest] = ratios[count], tableau.candidates[count]
    return -1, violation


@inline
def _position_of_least(values: Floats) -> int:
    position, least = 0, values[0]
    for i in range(len(values)):
        if values[i] < least:
            position, least = i, values[i]
    return position


@inline_ir
def _flip(tableau: DualTableau, node: LpNode, slot: int) -> None:
    _advance(tableau, node, slot, tableau.width[slot])
    variable = tableau.nonbasic[slot]
    node.value[variable] = node.high[variable] if tableau.heading[slot] > 0 else node.low[variable]
    tableau.heading[slot] *= -1
    tableau.reduced[slot] *= -1
    for row in range(tableau.size.rows):
        tableau.entries[row, slot] *= -1


@inline
def _advance(tableau: DualTableau, node: LpNode, slot: int, distance: float) -> None:
    """Let the basic variables follow a nonbasic one that leaves its bound."""
    node.at.objective += tableau.reduced[slot] * distance
    for row in range(tableau.size.rows):
        if tableau.basic[row] >= 0:
            node.value[tableau.basic[row]] += tableau.entries[row, slot] * distance


@inline
def _substitute(target: Floats, definition: Floats, slot: int) -> None:
    factor, target[slot] = target[slot], 0.0
    if factor != 0:
        add_scaled(target[: len(definition)], definition, factor)


@inline
def _scale(values: Floats, factor: float) -> None:
    for i in range(len(values)):
        values[i] *= factor


@inline_ir
def record_duals(tableau: DualTableau, cuts: Cuts) -> None:
    """List the tight cuts with their multipliers."""
    _list_multipliers(tableau, cuts, tableau.reduced, 1.0)


@inline_ir
def _record_ray(tableau: DualTableau, cuts: Cuts, row: int) -> None:
    """List the cuts whose weighted sum no point within the bounds can meet."""
    _list_multipliers(tableau, cuts, tableau.entries[row], -1.0)
    if tableau.basic[row] < 0:
        cuts.tight[cuts.size.tight], cuts.multiplier[cuts.size.tight] = ~tableau.basic[row], 1.0
        cuts.size.tight += 1


@inline
def _list_multipliers(tableau: DualTableau, cuts: Cuts, by_slot: Floats, sign: float) -> None:
    count = 0
    for slot in range(tableau.size.columns):
        if tableau.nonbasic[slot] < 0:
            cuts.tight[count] = ~tableau.nonbasic[slot]
            cuts.multiplier[count] = max(sign * by_slot[slot], 0.0)
            count += 1
    cuts.size.tight = count
