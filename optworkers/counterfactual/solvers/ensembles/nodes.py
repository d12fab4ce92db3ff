"""Visits one node: narrows its box, bounds it, and then takes its answer or splits it."""

import numpy as np

from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Record
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.ensembles.boxes import (
    cheapest_literal,
    cheapest_value,
    cost_at,
    furthest,
    mirror,
    price_literals,
    require_literal,
)
from optworkers.counterfactual.solvers.ensembles.cover import cover_gains
from optworkers.counterfactual.solvers.ensembles.greedy import best_move
from optworkers.counterfactual.solvers.ensembles.knapsack import (
    ALONE,
    JOINT,
    NOT_SHARED,
    NOT_TAKEN,
    best_gains,
    choose_split,
    gain_of_few,
    limit_allowances,
    list_steps,
)
from optworkers.counterfactual.solvers.ensembles.lagrangian import is_refuted
from optworkers.counterfactual.solvers.ensembles.leaves import NO_LEAF, filter_leaves, walk_trees
from optworkers.counterfactual.solvers.ensembles.repair import cheapest_repair
from optworkers.counterfactual.solvers.ensembles.rules import NO_RULE, first_broken, propagate
from optworkers.counterfactual.solvers.ensembles.slots import restore_multipliers
from optworkers.counterfactual.solvers.ensembles.splits import (
    split_at_literal,
    split_on_level,
    split_on_new_change,
    split_on_switch_cost,
    split_on_value,
    visit_again,
)
from optworkers.counterfactual.solvers.ensembles.state import (
    LEAST_IMPROVEMENT,
    BinBox,
    BinSearch,
    Factual,
    Grid,
)
from optworkers.counterfactual.solvers.ensembles.thresholds import clear_or_split, fails_as_float32

# What the bounds say of a box, other than a literal to split it at.
TARGET_MET, OUT_OF_REACH = -1, -2
NUMERICAL, ON_THRESHOLD = Stop.NUMERICAL.value, Stop.ON_THRESHOLD.value


@inline_ir
def visit(search: BinSearch, row: Factual, depth: int, parent: int) -> bool:
    """True if the node at this depth was split. The root's parent is -1."""
    grid, stack, status, leaves = search.grid, search.stack, search.status, search.leaves
    box, frame = BinBox(stack.least[depth], stack.held[depth]), stack.frames[depth]
    point, spare, has_rules = search.repair.point, status.max_changes, len(search.rules.need) > 0
    if has_rules or len(row.excluded) or spare <= len(row.fees):  # a call costs more than these
        spare = propagate(grid, search.rules, row, box, spare)
    if spare < 0:
        return False
    for side in range(0, len(point), 2):
        point[side] = cheapest_value(row, box, side)
        point[side + 1] = -point[side]
    cost = _cost(grid, row, box, point)
    is_lawful = not has_rules or first_broken(grid, search.rules, row, point) == NO_RULE
    repair, n_passed = 0.0, 0
    if not is_lawful:
        n_passed = box.held.sum()
        repair = cheapest_repair(grid, search.rules, row, box, search.repair)
    if cost + repair >= status.cutoff:
        return False

    budget, settled = status.cutoff - cost, stack.settled[depth]
    price_literals(grid, row, box, stack.listed[max(parent, 0)], budget, leaves.price)
    for side, literal in enumerate(box.held):
        stack.listed[depth, side] = literal
    for score in range(len(settled)):
        settled[score] = search.base[score] if parent < 0 else stack.settled[parent, score]
        leaves.scores[score] = settled[score]
    forest, subsets = search.forest, search.subsets
    if parent < 0:
        frame.start = 0
        frame.end = walk_trees(forest, subsets, grid, row, box, leaves, settled, budget, spare)
    else:
        source = stack.frames[parent].start, stack.frames[parent].end
        restore_multipliers(search.relaxation, leaves, stack.frames[parent])
        frame.start = source[0] if parent == depth else stack.frames[parent].saved
        frame.end = filter_leaves(
            forest, subsets, grid, row, box, leaves, settled, budget, source, frame.start
        )
        status.work += source[1] - source[0]
    if frame.end == NO_LEAF:
        return False
    status.work += frame.end - frame.start + 4 * len(point)
    status.nodes += 1

    frame.is_far_done, frame.saved = False, frame.end
    literal = _bound(search, row, box, frame, budget, spare)
    if literal == OUT_OF_REACH:
        return False
    if not is_lawful and split_on_new_change(row, box, point, frame):
        return True
    if not is_lawful and split_on_level(grid, search.rules, row, box, point, frame):
        return True
    if literal != TARGET_MET:
        split_at_literal(grid, frame, literal)
        return True
    if not is_lawful and box.held.sum() > n_passed:  # the budget has narrowed it since the repair
        visit_again(box, frame)
        return True
    if not is_lawful and split_on_value(grid, row, box, point, frame):
        return True
    return split_on_switch_cost(grid, row, box, frame) or _settle(
        search, row, box, frame, cost + repair
    )


@subroutine
def _settle(search: BinSearch, row: Factual, box: BinBox, frame: Record, bound: float) -> bool:
    """Take the answer of a box whose cheapest point meets the target. True if it is split anew."""
    grid, status, point = search.grid, search.status, search.repair.point
    if first_broken(grid, search.rules, row, point) != NO_RULE:
        _doubt(status, bound, NUMERICAL)
        return False
    is_proved = bound >= (1 - status.gap) * _cost(grid, row, box, point)
    if clear_or_split(search, row, box, frame):
        return True
    if not status.seeks_extreme and fails_as_float32(search, row, frame):
        _doubt(status, bound, ON_THRESHOLD)
        return True
    cost = _cost(grid, row, box, point)
    if cost < status.best_cost or status.seeks_extreme:
        status.best_cost = cost
        for feature in range(len(search.answer)):
            search.answer[feature] = point[2 * feature]
    if status.seeks_extreme:
        _move_target_past(row, search.leaves.scores[0])
        visit_again(box, frame)
        return True
    if not is_proved:
        _doubt(status, bound, NUMERICAL)
    elif bound + _negligible_cost(grid, row, point) < (1 - status.gap) * cost:
        _doubt(status, bound, ON_THRESHOLD)  # moving clear of the thresholds was dear
    status.cutoff = min(status.cutoff, status.best_cost * (1 - status.gap))
    return False


@inline
def _doubt(status: Record, bound: float, stop: int) -> None:
    if bound < status.doubt:
        status.doubt, status.doubt_stop = bound, stop


@inline
def _negligible_cost(grid: Grid, row: Factual, point: Floats) -> float:
    cost = 0.0
    for side, value in enumerate(point):
        cost += (value > row.own[side]) * row.rates[side] * grid.traits[side >> 1].negligible
    return cost


@inline
def _move_target_past(row: Factual, score: float) -> None:
    step = LEAST_IMPROVEMENT * (1 + abs(score))
    if row.lower[0] > -np.inf:
        row.lower[0] = score + step
    else:
        row.upper[0] = score - step


@inline
def _cost(grid: Grid, row: Factual, box: BinBox, point: Floats) -> float:
    cost = 0.0
    for side in range(0, len(point), 2):
        cost += cost_at(grid, row, box, side, point[side])
    return cost


@inline_ir
def _bound(
    search: BinSearch, row: Factual, box: BinBox, frame: Record, budget: float, spare: int
) -> int:
    """Bound the scores that miss their intervals, and cut off the moves that cannot help."""
    grid, stairs, leaves = search.grid, search.stairs, search.leaves
    n_unmet, need = 0, 0.0
    for score, value in enumerate(leaves.scores):
        miss = max(row.lower[score] - value, value - row.upper[score], 0.0)
        n_unmet, need = n_unmet + (miss > 0), need + miss
    if n_unmet == 0:
        return TARGET_MET
    if search.status.is_greedy:
        literal = best_move(search, row, box, frame, need)
        if literal != NOT_TAKEN:
            return literal
    stairs.allowance[:] = budget
    literal = _bound_by_covers(search, row, box, frame, budget, spare, need, n_unmet > 1)
    if literal == OUT_OF_REACH:
        return OUT_OF_REACH
    if search.status.is_hard:
        if is_refuted(search, row, box, frame, budget, need):
            return OUT_OF_REACH
        n_steps = list_steps(grid, stairs, ALONE, NOT_SHARED)
        if n_steps:
            literal = choose_split(grid, stairs, n_steps)
    for side, allowance in enumerate(stairs.allowance):
        here, last = cheapest_literal(grid, row, box, side), furthest(grid, box.held, side)
        if here < last and leaves.price[last] >= allowance:
            while leaves.price[here + 1] < allowance:
                here += 1
            require_literal(grid, row, box, side ^ 1, mirror(grid, side, here))
    return literal


@inline_ir
def _bound_by_covers(
    search: BinSearch,
    row: Factual,
    box: BinBox,
    frame: Record,
    budget: float,
    spare: int,
    joint_need: float,
    is_joint: bool,
) -> int:
    """Bound each score by itself, and then their sum if several miss."""
    grid, stairs, leaves = search.grid, search.stairs, search.leaves
    n_scores, is_short = len(leaves.scores), False
    for score in range(n_scores + is_joint):
        line, need = JOINT, joint_need
        if score < n_scores:
            rise = row.lower[score] - leaves.scores[score]
            line, need = ALONE, max(rise, leaves.scores[score] - row.upper[score])
            if need <= 0 or is_short:
                continue
            span, sense = (frame.start, frame.end), 1.0 if rise > 0 else -1.0
            cover_gains(
                search.forest, search.subsets, grid, row, box, leaves, stairs, span, score, sense
            )
        n_steps = list_steps(grid, stairs, line, is_joint and line == ALONE)
        if not is_short:
            last = best_gains(grid, stairs, n_steps, leaves.price, budget, stairs.table)
            is_short = stairs.table[last, -1] < need
            if search.status.max_changes < len(row.fees):
                is_short |= gain_of_few(grid, row, box, stairs, spare) < need
            if not is_short:
                limit_allowances(stairs, stairs.table[last], budget, need)
    return OUT_OF_REACH if is_short else choose_split(grid, stairs, n_steps)
