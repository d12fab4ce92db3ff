"""A second bound, by Lagrangian relaxation. It is far dearer than a cover, and far tighter.

It relaxes the rule that a tree's leaf may need only literals that the point meets. Each tree picks
its own leaf, less a multiplier for each literal that the leaf needs. The knapsack picks a point
within the budget, plus the multipliers of the literals that the point meets. Whatever the
multipliers, the two together bound the gain. Subgradient steps lower that bound, starting from the
multipliers of the node's parent.
"""

import numpy as np

from optworkers._jit.decorators import inline_fastmath, subroutine
from optworkers._util.arrays import Floats, Record
from optworkers.counterfactual.models.ensembles.ensemble import Subsets
from optworkers.counterfactual.solvers.ensembles.boxes import cheapest_literal, holds_at
from optworkers.counterfactual.solvers.ensembles.knapsack import (
    ALONE,
    NOT_SHARED,
    NOT_TAKEN,
    add_rise,
    add_subset_rises,
    best_gains,
    limit_allowances,
    list_steps,
    trace_back,
)
from optworkers.counterfactual.solvers.ensembles.slots import NEVER, gather_trees, save_multipliers
from optworkers.counterfactual.solvers.ensembles.state import (
    ONE,
    BinBox,
    BinSearch,
    Factual,
    Grid,
    Lagrangian,
    Staircases,
    index,
    signed,
)

# These were set on the hardest rows of the "harder" section of benchmarks/counterfactual_trees.py.
# More rounds close more nodes, until they cost more than the nodes would. Work caps them too, so
# that the clock is read often enough on a vast model.
MOST_ROUNDS, MOST_WORK = 60, 30_000_000
# The rounds stop unless every few of them cut the bound's excess over the need to this share.
ROUNDS_PER_CHECK, LEAST_PROGRESS = 3, 0.88
# Polyak's step aims a little below the need. Its length follows how well the last one did.
UNDERSHOOT, FIRST_PACE, AFTER_SUCCESS, AFTER_FAILURE, SMALLEST_NORM = 0.06, 0.2, 1.1, 0.85, 0.01
# The knapsack's point jumps about, so its average has a long memory, which starts as the parent's.
LEAF_MEMORY, POINT_MEMORY, INHERITED_ROUNDS = 0.5, 0.95, 5
# Leaves are tied within this share of the need per tree. Treating them alike halves the zigzag.
TIE_SHARE = 0.1


@subroutine
def is_refuted(
    search: BinSearch, row: Factual, box: BinBox, frame: Record, budget: float, need: float
) -> bool:
    """Whether the scores that miss their intervals cannot gain this much together.

    If not, it leaves rises on the line `ALONE` that say how much the bound leans on each move.
    """
    grid, subsets, stairs = search.grid, search.subsets, search.stairs
    dual, leaves, size = search.relaxation, search.leaves, frame.end - frame.start
    n_trees = gather_trees(search.forest, grid, row, leaves, dual, frame, budget)
    n_slots = dual.first_slot[n_trees]
    multipliers, least, last_checked, pace = dual.multiplier[:n_slots], np.inf, np.inf, FIRST_PACE
    for turn in range(min(MOST_ROUNDS, 1 + MOST_WORK // size)):
        search.status.work += size
        fixed = _choose_leaves(dual, n_trees, TIE_SHARE * need / n_trees)
        fixed += _add_rises(grid, subsets, row, box, stairs, dual, multipliers, -1.0)
        n_steps = list_steps(grid, stairs, ALONE, NOT_SHARED)
        line = best_gains(grid, stairs, n_steps, leaves.price, budget, dual.table)
        excess = fixed + dual.table[line, -1] - need
        if excess < 0:
            return True
        pace *= AFTER_SUCCESS if excess < least else AFTER_FAILURE
        if excess < least:
            least = excess
            for slot in range(index(n_slots)):
                dual.best[slot] = multipliers[slot]
        if turn % ROUNDS_PER_CHECK == 0:
            if least > LEAST_PROGRESS * last_checked:
                break
            last_checked = least
        trace_back(grid, stairs, n_steps, dual.table, line)
        _mark_point(grid, subsets, row, box, stairs, dual, n_slots)
        _descend(dual, n_slots, turn, pace * (least + UNDERSHOOT * need))
    limit_allowances(stairs, dual.table[line], budget, need - fixed)
    save_multipliers(dual, leaves, frame, n_slots)
    for slot in range(index(n_slots)):
        is_negated = dual.step[slot] != dual.literal[slot]
        multipliers[slot] = dual.best[slot] * abs(dual.mean_at_point[slot] - is_negated)
    _add_rises(grid, subsets, row, box, stairs, dual, multipliers, 1.0)
    return False


@subroutine
def _choose_leaves(dual: Lagrangian, n_trees: int, tie: float) -> float:
    """The sum of each tree's best leaf, net of multipliers. Notes the slots that those need."""
    followers = dual.followers[: dual.first_follower[n_trees]]
    for slot in range(index(dual.first_slot[n_trees])):
        dual.cumulative[slot], dual.in_leaves[slot] = dual.multiplier[slot], 0.0
    for follower in followers:
        dual.cumulative[follower] += dual.cumulative[follower - ONE]
    total, term = 0.0, index(0)
    for tree in range(n_trees):
        best, n_near = -np.inf, index(0)
        for leaf in range(index(dual.first_leaf[tree]), index(dual.first_leaf[tree + 1])):
            net, end = dual.gain[leaf], index(dual.first_term[leaf + ONE])
            while term < end:
                net -= dual.cumulative[dual.terms[term]]
                term += ONE
            dual.near_leaf[n_near], dual.nearness[n_near] = leaf, net
            n_near += index(net >= best - tie)
            best = max(best, net)
        total, shares = total + best, 0.0
        for near in range(n_near):
            dual.nearness[near] = max(dual.nearness[near] - best + tie, 0.0)
            shares += dual.nearness[near]
        for near in range(n_near):
            if dual.nearness[near]:
                leaf, share = index(dual.near_leaf[near]), dual.nearness[near] / shares
                for at in range(index(dual.first_term[leaf]), index(dual.first_term[leaf + ONE])):
                    dual.in_leaves[dual.terms[at]] += share
    for follower in followers[::-1]:
        dual.in_leaves[follower - ONE] += dual.in_leaves[follower]
    return total


@subroutine
def _add_rises(
    grid: Grid,
    subsets: Subsets,
    row: Factual,
    box: BinBox,
    stairs: Staircases,
    dual: Lagrangian,
    amounts: Floats,
    loss: float,
) -> float:
    """Make staircases of the slots' amounts, and return their sum at the cheapest point.

    A step that gives up a literal rises by its amount times `loss`.
    """
    total, first_subset = 0.0, len(grid.start)
    for slot, amount in enumerate(amounts):
        if amount == 0:
            continue
        literal, step = dual.literal[index(slot)], dual.step[index(slot)]
        if literal < first_subset:
            if step != NEVER:
                add_rise(stairs, ALONE, signed(step), amount if step == literal else loss * amount)
            total += amount * (step != literal)
        else:
            subset, on_exit = signed(literal), loss * amount
            if add_subset_rises(grid, subsets, row, box, stairs, subset, amount, on_exit):
                total += amount
    return total


@subroutine
def _mark_point(
    grid: Grid,
    subsets: Subsets,
    row: Factual,
    box: BinBox,
    stairs: Staircases,
    dual: Lagrangian,
    n_slots: int,
) -> None:
    """Note the slots whose literals the knapsack's point meets."""
    first_subset = len(grid.start)
    for slot in range(index(n_slots)):
        literal, step = dual.literal[slot], dual.step[slot]
        side = index(grid.side_of[step])
        dual.at_point[slot] = ((stairs.taken[side] >= step) & (step != NEVER)) == (step == literal)
        if literal >= first_subset:
            reached = max(stairs.taken[side], stairs.taken[side + ONE])
            if reached == NOT_TAKEN:
                reached = cheapest_literal(grid, row, box, signed(side))
            dual.at_point[slot] = holds_at(grid, subsets, signed(literal), reached)


@inline_fastmath
def _descend(dual: Lagrangian, n_slots: int, turn: int, drop: float) -> None:
    """Raise the multipliers of literals that leaves need more often than the point meets them."""
    leaf_memory = min(LEAF_MEMORY, turn / (turn + 1))
    point_memory = min(POINT_MEMORY, 1 - 1 / (turn + 1 + INHERITED_ROUNDS))
    norm = 0.0
    for slot in range(index(n_slots)):
        needed = (1 - leaf_memory) * dual.in_leaves[slot] + leaf_memory * dual.mean_in_leaves[slot]
        met = (1 - point_memory) * dual.at_point[slot] + point_memory * dual.mean_at_point[slot]
        dual.mean_in_leaves[slot], dual.mean_at_point[slot] = needed, met
        norm += (needed - met) ** 2 if (needed > met) | (dual.multiplier[slot] > 0) else 0.0
    length = drop / max(norm, SMALLEST_NORM)
    for slot in range(index(n_slots)):
        change = length * (dual.mean_in_leaves[slot] - dual.mean_at_point[slot])
        dual.multiplier[slot] = max(dual.multiplier[slot] + change, 0.0)
