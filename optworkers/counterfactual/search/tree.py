"""The search itself: refine the node in hand by one cut, or split it, or take up the next."""

from optworkers.counterfactual.search.branching import (
    branch,
    fractional_variable,
    round_nearly_whole,
    widest_move,
)
from optworkers.counterfactual.search.lowering import tangent_cut
from optworkers.counterfactual.search.nonconvex import CUTS_OFF, refine_enclosure
from optworkers.counterfactual.search.points import find_slopes, offer, set_levels
from optworkers.counterfactual.search.raising import secant_cut
from optworkers.counterfactual.search.relaxation import relax
from optworkers.counterfactual.search.repair import repair
from optworkers.counterfactual.search.simplex import INFEASIBLE, STUCK, follow_bounds
from optworkers.counterfactual.search.stack import pop_node
from optworkers.counterfactual.search.state import SHORTFALL, Search
from optworkers.counterfactual.search.tightening import (
    drop_gone_moves,
    fix_by_reduced_cost,
    propagate,
)
from optworkers.counterfactual.wiring import backward, copy_into, forward, step

RUNNING, PROVED, TROUBLE = 0, 1, 2

# What a round of refinement decides, if not a variable to branch on.
CUT_AGAIN, CLOSE, GIVE_UP = -1, -2, -3

MOST_ROUNDS_AT_A_NODE = 20_000


@step
def advance(search: Search) -> int:
    """Do one round of work."""
    node, goal = search.node, search.row.goal
    decision = _refine(search)
    goal.rounds += 1
    node.at.rounds += 1
    if decision == CLOSE:
        goal.nodes += 1
        is_open = pop_node(node, search.cuts, search.tableau, search.stack, goal.cutoff)
        return RUNNING if is_open else PROVED
    if decision == GIVE_UP or node.at.rounds > MOST_ROUNDS_AT_A_NODE:
        return TROUBLE
    if decision >= 0 and not branch(
        search.moves, node, search.cuts, search.tableau, search.stack, decision
    ):
        return TROUBLE
    return RUNNING


@step
def _refine(search: Search) -> int:
    wiring, work, _, moves, row, node, cuts, tableau, scratch, _, enclosure = search
    goal, at, earlier_bound = row.goal, node.at, node.at.bound
    if not propagate(moves, row, node):
        return CLOSE
    follow_bounds(tableau, node)
    drop_gone_moves(node)
    outcome = relax(moves, row, node, cuts, tableau)
    if outcome == STUCK:
        return GIVE_UP
    if outcome == INFEASIBLE or at.bound >= goal.cutoff:
        return CLOSE

    round_nearly_whole(moves, node, tableau)
    set_levels(wiring, work, moves, row, node, node.value, work.levels)
    score = forward(wiring, work)
    offer(moves, row, node, node.value, score)
    allowed_miss = goal.tolerance + goal.shortfall_unit * node.value[SHORTFALL]
    too_high, too_low = score > goal.top + allowed_miss, score < goal.floor - allowed_miss
    variable = fractional_variable(moves, row, node, tableau, scratch.tuning)
    gain, slack = at.bound - earlier_bound, goal.cutoff - at.bound

    wants_repair = goal.rounds >= goal.next_repair and (too_high or too_low or variable >= 0)
    if too_high or wants_repair:
        backward(wiring, work)
        find_slopes(wiring, work, moves, node, scratch.slopes)
    if not goal.is_convex:
        copy_into(enclosure.levels, work.levels)
    elif too_high:
        tangent_cut(row, node, cuts, score, scratch.slopes)
    if wants_repair:
        way = -1.0 if too_high or (not too_low and goal.top - score < score - goal.floor) else 1.0
        if not repair(wiring, work, moves, row, node, scratch, way):
            goal.failed_repairs += 1
        goal.next_repair = (
            goal.rounds
            + 1
            + min(int(goal.failed_repairs * scratch.tuning[7]), int(scratch.tuning[8]))
        )
    if at.bound >= goal.cutoff:
        return CLOSE

    fix_by_reduced_cost(moves, row, node)
    if not goal.is_convex and (too_low or too_high):
        split = refine_enclosure(search, 1.0 if too_low else -1.0, gain / slack, variable)
        if split == CUTS_OFF:
            return CUT_AGAIN
        variable = split
    elif too_low:
        if at.rounds < scratch.tuning[9] or gain > scratch.tuning[10] * slack or goal.rounds < 2:
            secant_cut(wiring, work, moves, row, node, cuts, scratch)
            return CUT_AGAIN
        variable = widest_move(moves, node, scratch)
    elif too_high and (
        variable < 0 or at.rounds < scratch.tuning[11] or gain > scratch.tuning[12] * slack
    ):
        return CUT_AGAIN
    if variable < 0:
        return CUT_AGAIN if at.rounds < 3 else GIVE_UP
    if (
        node.low[variable] == node.high[variable]
        or not node.low[variable] <= node.value[variable] <= node.high[variable]
    ):
        return CUT_AGAIN
    return variable
