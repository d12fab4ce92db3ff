"""Narrows a box by the rules: constraints, the number of changes, and excluded sets."""

import numpy as np

from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Floats
from optworkers.counterfactual.problem.constraints import CONSTRAINT_TOLERANCE
from optworkers.counterfactual.problem.steps import ROUNDOFF
from optworkers.counterfactual.solvers.ensembles.boxes import (
    cheapest_value,
    freeze,
    is_changed,
    require_value,
)
from optworkers.counterfactual.solvers.ensembles.state import BinBox, Factual, Grid, Rules

# Constraints can push each other on by tiny amounts for ever. The simplex finishes their work.
MOST_ROUNDS = 6
# The share of the constraints' tolerance that the search uses, so that rounding cannot exceed it.
TOLERANCE_SHARE = 0.5


@subroutine
def propagate(grid: Grid, rules: Rules, row: Factual, box: BinBox, max_changes: int) -> int:
    """Returns how many more features may change, or -1 if the box holds no answer."""
    for _ in range(MOST_ROUNDS):
        has_moved = False
        for rule in range(len(rules.need)):
            if rules.need[rule] > -np.inf:
                is_possible, is_forced = _tighten(grid, rules, row, box, rule)
                if not is_possible:
                    return -1
                has_moved |= is_forced
        spare = _limit_changes(row, box, max_changes)
        if spare < 0 or not has_moved:
            break
    return spare


@inline
def _limit_changes(row: Factual, box: BinBox, max_changes: int) -> int:
    n_features = len(row.prices)
    for excluded in range(len(row.excluded)):
        n_unchanged = last = 0
        for feature in range(n_features):
            if row.excluded[excluded, feature] and not is_changed(row, box, feature):
                n_unchanged, last = n_unchanged + 1, feature
        if n_unchanged == 0:
            return -1
        if n_unchanged == 1:
            freeze(row, box, last)
    spare = max_changes
    for feature in range(n_features):
        spare -= is_changed(row, box, feature)
    if spare == 0:
        for feature in range(n_features):
            if not is_changed(row, box, feature):
                freeze(row, box, feature)
    return spare


@inline
def _tighten(grid: Grid, rules: Rules, row: Factual, box: BinBox, rule: int) -> tuple[bool, bool]:
    """Keep the values with which the rule can hold. Returns whether it can, and whether the box's
    cheapest point had to move."""
    has_moved = False
    for term in range(rules.start[rule], rules.start[rule + 1]):
        # Summed afresh for each term, because a vast bound would swallow the others.
        rest = size = 0.0
        for other in range(rules.start[rule], rules.start[rule + 1]):
            side = rules.side[other]
            if other != term:
                rest += rules.weight[other] * (-box.least[side ^ 1] - row.own[side])
                size += rules.weight[other] * (abs(box.least[side ^ 1]) + abs(row.own[side]))
        side, weight = rules.side[term], rules.weight[term]
        asked = row.own[side] + (rules.need[rule] - rest) / weight
        slack = TOLERANCE_SHARE * ROUNDOFF * (size / weight + abs(row.own[side]) + abs(asked))
        if asked - slack > box.least[side]:
            before = cheapest_value(row, box, side)
            is_exact = not grid.numerator[side >> 1] and not asked - slack <= row.own[side] <= asked
            asked = (
                max(min(asked, -box.least[side ^ 1]), asked - slack) if is_exact else asked - slack
            )
            if not require_value(grid, row, box, side, asked):
                return False, False
            has_moved |= cheapest_value(row, box, side) != before
    return rules.start[rule] < rules.start[rule + 1] or rules.need[rule] <= 0, has_moved


@subroutine
def surplus(
    grid: Grid, rules: Rules, row: Factual, point: Floats, rule: int
) -> tuple[float, float]:
    """By how much a point meets a rule, and by how much it may miss it."""
    total, tolerance = -rules.need[rule], 0.0
    for term in range(rules.start[rule], rules.start[rule + 1]):
        side, weight = rules.side[term], rules.weight[term]
        total += weight * (point[side] - row.own[side])
        is_loose = point[side] != row.own[side] and not grid.numerator[side >> 1]
        share = ROUNDOFF + CONSTRAINT_TOLERANCE * is_loose
        tolerance += share * weight * (abs(point[side]) + abs(row.own[side]))
    return total, TOLERANCE_SHARE * tolerance


@subroutine
def meets_rules(grid: Grid, rules: Rules, row: Factual, point: Floats) -> bool:
    for rule in range(len(rules.need)):
        total, tolerance = surplus(grid, rules, row, point, rule)
        if total < -tolerance:
            return False
    return True
