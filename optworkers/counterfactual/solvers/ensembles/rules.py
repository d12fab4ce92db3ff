"""Narrows a box by the rules: constraints, the number of changes, and excluded sets."""

import numpy as np

from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Floats
from optworkers.counterfactual.problem.constraints import CONSTRAINT_TOLERANCE
from optworkers.counterfactual.problem.steps import ROUNDOFF
from optworkers.counterfactual.solvers.ensembles.boxes import (
    cheapest_value,
    freeze,
    furthest,
    is_changed,
    is_open,
    is_spare,
    require_literal,
    require_value,
)
from optworkers.counterfactual.solvers.ensembles.state import BinBox, Factual, Grid, Rules

# Constraints can push each other on by tiny amounts for ever. The repair finishes their work.
MOST_ROUNDS = 6
# The share of the constraints' tolerance that the search uses, so that rounding cannot exceed it.
TOLERANCE_SHARE = 0.5
NO_RULE = NO_TERM = -1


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
        spare = _limit_changes(grid, row, box, max_changes)
        if spare < 0 or not has_moved:
            break
    return spare


@inline
def _limit_changes(grid: Grid, row: Factual, box: BinBox, max_changes: int) -> int:
    n_features = len(row.fees)
    for excluded in range(len(row.excluded)):
        n_unchanged = last = 0
        for feature in range(n_features):
            if row.excluded[excluded, feature] and not is_changed(row, box, feature):
                n_unchanged, last = n_unchanged + 1, feature
        if n_unchanged == 0:
            return -1
        if n_unchanged == 1:
            freeze(row, box, last)
    if max_changes > n_features:
        return max_changes
    spare = max_changes
    for feature in range(n_features):
        spare -= grid.traits[feature].counts and is_changed(row, box, feature)
    if spare == 0:
        for feature in range(n_features):
            if is_spare(grid, row, box, feature):
                freeze(row, box, feature)
    return spare


@inline
def _tighten(grid: Grid, rules: Rules, row: Factual, box: BinBox, rule: int) -> tuple[bool, bool]:
    """Keep the values with which the rule can hold. Returns whether it can, and whether the box's
    cheapest point had to move."""
    has_moved, need, level_size = False, rules.need[rule], 0.0
    categories = range(rules.first_category[rule], rules.first_category[rule + 1])
    for term in categories:
        own = _factor(rules, term, row.own[2 * rules.category[term]])
        best = best_factor(grid, rules, row, box, term)
        need, level_size = need - (best - own), level_size + abs(best) + abs(own)
    most, size = _most_without(rules, row, box, rule, NO_TERM)
    excess = most - need + TOLERANCE_SHARE * ROUNDOFF * (size + level_size)
    if not excess >= 0:
        return False, False
    for term in categories:
        has_moved |= _drop_levels(grid, rules, row, box, term, excess)
    for term in range(rules.start[rule], rules.start[rule + 1]):
        side, weight = rules.side[term], rules.weight[term]
        if weight * (-box.least[side ^ 1] - box.least[side]) < excess / 2 or not weight:
            continue
        # Summed afresh for each term, because a vast bound would swallow the others.
        rest, size = _most_without(rules, row, box, rule, term)
        asked, size = row.own[side] + (need - rest) / weight, size + level_size
        slack = TOLERANCE_SHARE * ROUNDOFF * (size / weight + abs(row.own[side]) + abs(asked))
        if asked - slack > box.least[side]:
            before = cheapest_value(row, box, side)
            is_exact = (
                not grid.traits[side >> 1].numerator and not asked - slack <= row.own[side] <= asked
            )
            asked = (
                max(min(asked, -box.least[side ^ 1]), asked - slack) if is_exact else asked - slack
            )
            if not require_value(grid, row, box, side, asked):
                return False, False
            has_moved |= cheapest_value(row, box, side) != before
    return True, has_moved


@inline
def _most_without(
    rules: Rules, row: Factual, box: BinBox, rule: int, term: int
) -> tuple[float, float]:
    """The most that a rule's other sides can add within the box, and the size of their terms."""
    most = size = 0.0
    for other in range(rules.start[rule], rules.start[rule + 1]):
        side = rules.side[other]
        if other != term:
            most += rules.weight[other] * (-box.least[side ^ 1] - row.own[side])
            size += rules.weight[other] * (abs(box.least[side ^ 1]) + abs(row.own[side]))
    return most, size


@inline
def _factor(rules: Rules, term: int, level: float) -> float:
    return rules.factors[rules.first_factor[term] + int(level)]


@inline
def factor_at(grid: Grid, rules: Rules, row: Factual, term: int, literal: int) -> float:
    """A category's factor at a literal of its upward side; minus infinity if that is barred."""
    level = literal - grid.side_start[2 * rules.category[term]]
    return _factor(rules, term, level) if row.switch_costs[literal] < np.inf else -np.inf


@subroutine
def best_factor(grid: Grid, rules: Rules, row: Factual, box: BinBox, term: int) -> float:
    best, side = -np.inf, 2 * rules.category[term]
    for literal in range(box.held[side], furthest(grid, box.held, side) + 1):
        if is_open(grid, row, box, side, literal):
            best = max(best, factor_at(grid, rules, row, term, literal))
    return best


@subroutine
def _drop_levels(
    grid: Grid, rules: Rules, row: Factual, box: BinBox, term: int, excess: float
) -> bool:
    """Cut off the levels at each end that fall short of the best by more than the rule can bear."""
    up, least = 2 * rules.category[term], best_factor(grid, rules, row, box, term) - excess
    before = cheapest_value(row, box, up)
    while factor_at(grid, rules, row, term, box.held[up]) < least:
        require_literal(grid, row, box, up, box.held[up] + 1)
    while factor_at(grid, rules, row, term, furthest(grid, box.held, up)) < least:
        require_literal(grid, row, box, up + 1, box.held[up + 1] + 1)
    return cheapest_value(row, box, up) != before


@inline
def headroom(grid: Grid, rules: Rules, row: Factual, box: BinBox, rule: int) -> float:
    """How much more the box's levels can add to a rule than those of its cheapest point do."""
    total = 0.0
    for term in range(rules.first_category[rule], rules.first_category[rule + 1]):
        level = cheapest_value(row, box, 2 * rules.category[term])
        total += best_factor(grid, rules, row, box, term) - _factor(rules, term, level)
    return total


@subroutine
def surplus(
    grid: Grid, rules: Rules, row: Factual, point: Floats, rule: int
) -> tuple[float, float]:
    """By how much a point meets a rule, and by how much it may miss it."""
    total, tolerance = -rules.need[rule], 0.0
    for term in range(rules.start[rule], rules.start[rule + 1]):
        side, weight = rules.side[term], rules.weight[term]
        total += weight * (point[side] - row.own[side])
        is_loose = point[side] != row.own[side] and not grid.traits[side >> 1].numerator
        share = ROUNDOFF + CONSTRAINT_TOLERANCE * is_loose
        tolerance += share * weight * (abs(point[side]) + abs(row.own[side]))
    for term in range(rules.first_category[rule], rules.first_category[rule + 1]):
        side = 2 * rules.category[term]
        after, own = _factor(rules, term, point[side]), _factor(rules, term, row.own[side])
        total, tolerance = total + (after - own), tolerance + ROUNDOFF * (abs(after) + abs(own))
    return total, TOLERANCE_SHARE * tolerance


@subroutine
def first_broken(grid: Grid, rules: Rules, row: Factual, point: Floats) -> int:
    for rule, need in enumerate(rules.need):
        if need > -np.inf:
            total, tolerance = surplus(grid, rules, row, point, rule)
            if total < -tolerance:
                return rule
    return NO_RULE
