"""Fits a simplex around those answers in a node that could beat the incumbent.

The simplex has an *apex*, which puts each move at one of its bounds, and one more corner along
each move. Three budgets limit how far a cheaper answer can stray from the apex: its cost, its
number of changes and its reduced costs. Each is a knapsack that charges for sending a move from the
low end of its interval to the high end; a negative charge is for leaving the high end instead.
"""

import numpy as np

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Record, Records
from optworkers.counterfactual.solvers.branch_cut.cuts import may_be_partial
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    ON,
    Budgets,
    Hull,
    LpNode,
    live_moves,
)

N_BUDGETS = 3
BY_REDUCED_COST, BY_COST, BY_COUNT = range(N_BUDGETS)
CHARGE_ROUNDING = 1e-9  # which a high price would magnify

# Moves that cannot all leave the apex at once share a group: those of one feature do, and these.
PARTIAL_GROUP = -1
# A shorter step would drown in rounding.
LEAST_STRETCH = 1e-4
# The walk to a good price on a budget. Each step is a pass over the open moves.
PRICE_STEPS, PRICE_FACTOR = 14, 1.7
# Any sizes and prices give a valid simplex, and the smallest does not give the best cut. These were
# set on the matrix benchmark's "raise" cells. A move that the relaxation has no use for may lose
# this share of its size, which lengthens its edge alone.
WEAK_DISCOUNT = 0.7
# A higher price shortens the edges of the many small moves, and lengthens those of the few large.
PRICE_MARKUP = 1.4
# Planes are inherited best from the budget of costs, so its radius counts for this much.
COST_PREFERENCE = 0.8


@inline_ir
def fit_hull(moves: Records, node: LpNode, goal: Record, budgets: Budgets, hull: Hull) -> None:
    """Find the smallest simplex that one of the budgets justifies."""
    _list_budgets(moves, node, goal, budgets)
    n_open, best_budget, best_radius, least = budgets.at.n_open, BY_REDUCED_COST, np.inf, np.inf
    for budget in (BY_COUNT, BY_COST, BY_REDUCED_COST):
        if budget != BY_COUNT or 2 * budgets.allowed[budget] < n_open:
            radius = _price_budget(moves, node, budgets, hull, budget)
            weighed = radius if budget == BY_REDUCED_COST else COST_PREFERENCE * radius
            if weighed <= least:
                best_budget, best_radius, least = budget, radius, weighed
    if best_budget != BY_REDUCED_COST:
        _choose_apex(moves, node, budgets, hull, best_budget)
    for position, move in enumerate(budgets.open_moves[:n_open]):
        edge = hull.edges[position]
        weight = max(edge.size, hull.rate[best_budget] * edge.charge)
        stretch = max(best_radius / weight, LEAST_STRETCH)
        edge.length = stretch * (node.low[move] + node.high[move] - 2 * hull.apex[move])


@inline
def _list_budgets(moves: Records, node: LpNode, goal: Record, budgets: Budgets) -> None:
    charges, allowed, n_open = budgets.charges, budgets.allowed, 0
    allowed[BY_REDUCED_COST] = goal.cutoff - node.at.dual_bound
    allowed[BY_COST] = goal.cutoff - goal.sparsity * node.at.n_counted_on
    allowed[BY_COUNT] = node.high[COUNT] - node.at.n_counted_on
    for move in live_moves(node):
        width = node.high[move] - node.low[move]
        allowed[BY_COST] -= moves[move].cost * node.low[move]
        if width > 0:
            counts = 1.0 if moves[move].is_counted and node.state[move] != ON else 0.0
            charges[BY_REDUCED_COST, n_open] = node.reduced[move] * width + node.at.charge * counts
            charges[BY_COST, n_open] = moves[move].cost * width + goal.sparsity * counts
            charges[BY_COUNT, n_open] = counts
            budgets.open_moves[n_open] = move
            n_open += 1
    budgets.at.n_open = n_open


@inline_ir
def _price_budget(moves: Records, node: LpNode, budgets: Budgets, hull: Hull, budget: int) -> float:
    """Bound the total size of the moves away from the apex that a budget can pay for.

    Any price on the budget gives a bound, and a short walk from the last price finds a good one.
    """
    allowed = _choose_apex(moves, node, budgets, hull, budget)
    edges, partials = hull.edges[: budgets.at.n_open], max(node.at.partials_left, 0)
    unpriced = _radius(edges, partials, allowed, 0.0)
    highest_rate = unpriced / max(budgets.allowed[budget], 1e-12)
    rate, factor = min(hull.rate[budget] / PRICE_MARKUP or np.inf, highest_rate / 2), 1.0
    radius = np.inf
    for attempt in range(PRICE_STEPS):
        next_radius = _radius(edges, partials, allowed, rate * factor)
        if next_radius < radius:
            rate, radius, factor = rate * factor, next_radius, factor if attempt else PRICE_FACTOR
        elif attempt == 1:
            factor = 1 / factor
        else:
            break
    hull.rate[budget] = PRICE_MARKUP * rate if radius < unpriced else 0.0
    return _radius(edges, partials, allowed, hull.rate[budget])


@subroutine
def _choose_apex(moves: Records, node: LpNode, budgets: Budgets, hull: Hull, budget: int) -> float:
    """Put it at the relaxed answer for reduced costs, and else at what is decided.

    Returns what is left of the budget there.
    """
    allowed = budgets.allowed[budget]
    copy_into(hull.apex, node.low)
    for position, move in enumerate(budgets.open_moves[: budgets.at.n_open]):
        low, high, group = node.low[move], node.high[move], int(moves[move].feature)
        is_high = 2 * node.value[move] > low + high
        if may_be_partial(moves, node, move):
            is_high, group = node.state[move] == ON, PARTIAL_GROUP
        elif node.state[move] != ON and budget != BY_REDUCED_COST:
            is_high = False
        elif is_high:
            group = PARTIAL_GROUP - move  # alone: it can stop while another of its feature starts
        edge, charge = hull.edges[position], budgets.charges[budget, position]
        hull.apex[move], edge.charge = (high, -charge) if is_high else (low, charge)
        unpaid = budgets.charges[BY_REDUCED_COST, position] / budgets.charges[BY_COST, position]
        edge.weakness = min(unpaid, 1.0) if unpaid > 0 else 0.0
        edge.size = moves[move].size * (high - low) * (1 - WEAK_DISCOUNT * edge.weakness)
        edge.group = group
        allowed += (1 - CHARGE_ROUNDING) * min(edge.charge, 0.0)
    return allowed


@inline
def _radius(edges: Records, partials: int, allowed: float, rate: float) -> float:
    radius, largest_partial, all_partial = rate * allowed, 0.0, 0.0
    group, largest_of_group = PARTIAL_GROUP, 0.0
    for edge in edges:
        excess = edge.size - rate * edge.charge
        if excess <= 0:
            continue
        if edge.group == PARTIAL_GROUP:
            largest_partial, all_partial = max(largest_partial, excess), all_partial + excess
            continue
        if edge.group != group:
            group, largest_of_group = edge.group, 0.0
        radius += max(excess - largest_of_group, 0.0)
        largest_of_group = max(largest_of_group, excess)
    return radius + min(all_partial, largest_partial * partials)
