"""Fits a simplex around those answers in a node that could beat the incumbent.

The simplex has an *apex*, which puts each move at one of its bounds, and one more corner along
each move. Three budgets limit how far a cheaper answer can stray from the apex: its cost, its
number of changes and its reduced costs. Each is a knapsack that charges for sending a move from the
low end of its interval to the high end; a negative charge is for leaving the high end instead.
"""

from typing import Any, NamedTuple

import numpy as np

from optworkers._jit.arrays import copy_into, padded_zeros
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Ints, Record, Records, new_record, record_type
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    Node,
    all_moves,
    fee_of,
    may_be_partial,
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


EDGE = record_type(
    size=float,  # of the move, across its interval
    charge=float,  # for sending it away from the apex
    group=int,
    weakness=float,  # the share of its cost that the relaxation does not see repaid
    length=float,  # how far the corner lies along it
)


class Hull(NamedTuple):
    """The simplex within which a secant cut holds."""

    apex: Floats
    open_moves: Ints  # those whose interval is more than a point
    edges: Records  # along each of those
    charges: Floats  # (budgets, open moves)
    allowed: Floats  # by each budget
    rate: Floats  # the last good price on each
    at: Record


def new_hull(n_variables: int) -> Hull:
    by_move: tuple[Any, Any] = np.zeros(n_variables, np.uint32), np.zeros(n_variables, EDGE)
    by_budget = np.zeros((N_BUDGETS, n_variables)), np.zeros(N_BUDGETS), np.zeros(N_BUDGETS)
    return Hull(padded_zeros(n_variables), *by_move, *by_budget, new_record(n_open=int))


@inline_ir
def fit_hull(node: Node, goal: Record, hull: Hull) -> None:
    """Find the smallest simplex that one of the budgets justifies."""
    _list_budgets(node, goal, hull)
    n_open, best_budget, best_radius, least = hull.at.n_open, BY_REDUCED_COST, np.inf, np.inf
    for budget in (BY_COUNT, BY_COST, BY_REDUCED_COST):
        if budget != BY_COUNT or 2 * hull.allowed[budget] < n_open:
            radius = _price_budget(node, hull, budget)
            weighed = radius if budget == BY_REDUCED_COST else COST_PREFERENCE * radius
            if weighed <= least:
                best_budget, best_radius, least = budget, radius, weighed
    if best_budget != BY_REDUCED_COST:
        _choose_apex(node, hull, best_budget)
    for position, move in enumerate(hull.open_moves[:n_open]):
        edge = hull.edges[position]
        weight = max(edge.size, hull.rate[best_budget] * edge.charge)
        stretch = max(best_radius / weight, LEAST_STRETCH)
        edge.length = stretch * (node.low[move] + node.high[move] - 2 * hull.apex[move])


@inline
def _list_budgets(node: Node, goal: Record, hull: Hull) -> None:
    charges, allowed, n_open = hull.charges, hull.allowed, 0
    allowed[BY_REDUCED_COST] = goal.cutoff - node.at.dual_bound
    allowed[BY_COST] = goal.cutoff - node.cost[COUNT] * node.at.count_on - node.at.surcharge_on
    allowed[BY_COUNT] = node.high[COUNT] - node.at.count_on
    for move in all_moves(node):
        width = node.high[move] - node.low[move]
        allowed[BY_COST] -= node.cost[move] * node.low[move]
        if width > 0:
            is_new = 1 - node.on[move]
            fee = node.at.charge * node.counts[move] + node.surcharge[move]
            charges[BY_REDUCED_COST, n_open] = node.reduced[move] * width + fee * is_new
            charges[BY_COST, n_open] = node.cost[move] * width + fee_of(node, move) * is_new
            charges[BY_COUNT, n_open] = node.counts[move] * is_new
            hull.open_moves[n_open] = move
            n_open += 1
    hull.at.n_open = n_open


@inline_ir
def _price_budget(node: Node, hull: Hull, budget: int) -> float:
    """Bound the total size of the moves away from the apex that a budget can pay for.

    Any price on the budget gives a bound, and a short walk from the last price finds a good one.
    """
    allowed = _choose_apex(node, hull, budget)
    edges, partials = hull.edges[: hull.at.n_open], max(node.at.partials_left, 0)
    unpriced = _radius(edges, partials, allowed, 0.0)
    highest_rate = unpriced / max(hull.allowed[budget], 1e-12)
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
def _choose_apex(node: Node, hull: Hull, budget: int) -> float:
    """Put it at the relaxed answer for reduced costs, and else at what is decided.

    Returns what is left of the budget there.
    """
    allowed = hull.allowed[budget]
    copy_into(hull.apex[: node.size.columns], node.low)
    for position, move in enumerate(hull.open_moves[: hull.at.n_open]):
        low, high, group = node.low[move], node.high[move], int(node.moves[move].feature)
        is_high = 2 * node.value[move] > low + high
        if may_be_partial(node, move):
            is_high, group = node.on[move] > 0, PARTIAL_GROUP
        elif not node.on[move] and budget != BY_REDUCED_COST:
            is_high = False
        elif is_high:
            group = PARTIAL_GROUP - move  # alone: it can stop while another of its feature starts
        edge, charge = hull.edges[position], hull.charges[budget, position]
        hull.apex[move], edge.charge = (high, -charge) if is_high else (low, charge)
        unpaid = hull.charges[BY_REDUCED_COST, position] / hull.charges[BY_COST, position]
        edge.weakness = min(unpaid, 1.0) if unpaid > 0 else 0.0
        edge.size = size_of(node, move) * (1 - WEAK_DISCOUNT * edge.weakness)
        edge.group = group
        allowed += (1 - CHARGE_ROUNDING) * min(edge.charge, 0.0)
    return allowed


@inline
def size_of(node: Node, move: int) -> float:
    """How far a move shifts the neurons, across its interval."""
    return node.moves[move].size * abs(node.moves[move].unit) * (node.high[move] - node.low[move])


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
