"""Raising the score: within a simplex, a convex function lies below the plane through its corners.

The simplex has one corner at a *centre*, which puts each move at the bound that the relaxation
prefers, and one more along each move. Reduced costs limit how far a cheaper answer can stray from
the centre, and the simplex is stretched just enough to hold all such answers. As the bound nears
the incumbent's cost the simplex shrinks, which tightens the next cut in turn.
"""

import numpy as np

from optworkers.counterfactual.search.cuts import blank_cut, push_cut
from optworkers.counterfactual.search.points import set_levels, shift_levels
from optworkers.counterfactual.search.rule_cuts import may_be_partial
from optworkers.counterfactual.search.state import (
    ON,
    SHORTFALL,
    Cuts,
    Moves,
    Node,
    Row,
    Scratch,
    find_support,
    live_moves,
)
from optworkers.counterfactual.wiring import Pass, Wiring, copy_into, forward, step


@step
def secant_cut(
    wiring: Wiring, work: Pass, moves: Moves, row: Row, node: Node, cuts: Cuts, scratch: Scratch
) -> None:
    """The plane through the simplex's corners must reach the floor."""
    centre = scratch.trial
    _choose_centre(moves, node, scratch)
    rate, radius = _least_radius(moves, node, scratch, row.goal.cutoff - node.at.dual_bound)
    find_support(node, centre)
    set_levels(wiring, work, moves, row, node, centre, scratch.levels)
    copy_into(work.levels, scratch.levels)
    at_centre = forward(wiring, work)

    coefficients, least = blank_cut(cuts, node), row.goal.floor - at_centre
    coefficients[SHORTFALL] = row.goal.shortfall_unit
    for move in live_moves(node):
        width = node.high[move] - node.low[move]
        if width > 0:
            stretch = radius / max(moves.size[move] * width, rate * scratch.weight[move])
            distance = stretch * (width if centre[move] == node.low[move] else -width)
            copy_into(work.levels, scratch.levels)
            shift_levels(wiring, moves, move, distance, work.levels)
            coefficients[move] = (forward(wiring, work) - at_centre) / distance
            least += coefficients[move] * centre[move]
    push_cut(cuts, node, least, row.goal.tolerance / 2, False)


@step
def _choose_centre(moves: Moves, node: Node, scratch: Scratch) -> None:
    """Put the centre in `trial`, and in `weight` what the dual bound gains at the far bound."""
    for move in live_moves(node):
        low, high = node.low[move], node.high[move]
        upwards = node.reduced[move] * (high - low)
        if node.state[move] != ON:
            upwards += node.at.charge * moves.counted[move]
        if may_be_partial(moves, node, move):
            is_high = node.state[move] == ON
        else:
            is_high = 2 * node.value[move] > low + high
        scratch.trial[move] = high if is_high else low
        scratch.weight[move] = max(-upwards if is_high else upwards, 0.0)


@step
def _least_radius(moves: Moves, node: Node, scratch: Scratch, slack: float) -> tuple[float, float]:
    """Bound the total size of the moves away from the centre that `slack` can pay for.

    It is a knapsack. Any price per unit of slack gives a bound; a short walk finds a good one.
    """
    best_rate, best = 0.0, _radius(moves, node, scratch, slack, 0.0)
    rate, factor = min(node.at.rate or np.inf, best / slack / 4), 2.0
    radius = _radius(moves, node, scratch, slack, rate)
    for attempt in range(12):
        next_radius = _radius(moves, node, scratch, slack, rate * factor)
        if next_radius < radius:
            rate, radius = rate * factor, next_radius
        elif attempt == 0:
            factor = 1 / factor
        else:
            break
    if radius < best:
        best_rate, best = rate, radius
    node.at.rate = rate
    return best_rate, best


@step
def _radius(moves: Moves, node: Node, scratch: Scratch, slack: float, rate: float) -> float:
    radius, largest_partial, all_partial = rate * slack, 0.0, 0.0
    feature, largest_of_feature = -1, 0.0
    for move in live_moves(node):
        size = moves.size[move] * (node.high[move] - node.low[move])
        excess = size - rate * scratch.weight[move]
        if excess <= 0:
            continue
        if may_be_partial(moves, node, move):
            largest_partial, all_partial = max(largest_partial, excess), all_partial + excess
        elif scratch.trial[move] > node.low[move]:
            radius += excess
        else:  # a feature makes one move at most
            if moves.feature[move] != feature:
                feature, largest_of_feature = moves.feature[move], 0.0
            radius += max(excess - largest_of_feature, 0.0)
            largest_of_feature = max(largest_of_feature, excess)
    return radius + min(all_partial, largest_partial * max(node.at.partials_left, 0))
