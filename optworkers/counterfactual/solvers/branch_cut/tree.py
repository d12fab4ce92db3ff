"""The search itself: refine the node in hand by a round of cuts, split it, or take up the next."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import clear
from optworkers._jit.clock import now
from optworkers._jit.decorators import inline, inline_ir, noalloc_kernel
from optworkers._util.arrays import Record, Records
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.branch_cut.branching import (
    Stack,
    branch,
    can_split,
    clashing_move,
    fractional_variable,
    pop_node,
)
from optworkers.counterfactual.solvers.branch_cut.cuts import Cuts, tangent_cut
from optworkers.counterfactual.solvers.branch_cut.heuristics import (
    Trial,
    complete,
    improve,
    keep_decided_moves,
)
from optworkers.counterfactual.solvers.branch_cut.points import (
    evaluate,
    find_deficit,
    find_gains,
    miss_of,
    update_incumbent,
)
from optworkers.counterfactual.solvers.branch_cut.relaxation import (
    INFEASIBLE,
    STUCK,
    fix_by_reduced_cost,
    relax,
)
from optworkers.counterfactual.solvers.branch_cut.root import (
    RowBatch,
    Template,
    start_row,
    write_answer,
)
from optworkers.counterfactual.solvers.branch_cut.secants import Raising, cut_or_split
from optworkers.counterfactual.solvers.branch_cut.simplex import Tableau, start
from optworkers.counterfactual.solvers.branch_cut.state import (
    CLOSE,
    CUT_AGAIN,
    FIRST_MOVE,
    GIVE_UP,
    NO_VARIABLE,
    SHORTFALL,
    Node,
    RowState,
    Scores,
    find_support,
    used_moves,
)

FINISHED, NUMERICAL = Stop.FINISHED.value, Stop.NUMERICAL.value
TIME_LIMIT, WORK_LIMIT = Stop.TIME_LIMIT.value, Stop.WORK_LIMIT.value
RUNNING = -1

# A node is lost to rounding after this many rounds, or this many that leave its relaxed answer
# where it was. A cheaper incumbent may yet make a few lost nodes irrelevant.
MOST_ROUNDS_AT_A_NODE, MOST_IDLE_ROUNDS, MOST_LOST_NODES = 20_000, 3, 8
# A round that gains less than this, relative to the gap that it leaves, is followed by a split.
# Higher means more nodes, and lower more passes at each. Set on the matrix benchmark's "lower".
WORTH_A_TANGENT = 0.3
# Each failed repair lengthens the wait for the next by some rounds, up to a limit.
WAIT_PER_FAILURE, LONGEST_WAIT = 3, 60


class SearchState(NamedTuple):
    """Kernels take these parts one by one, as numba is slow to compile a copy of the whole."""

    template: Template
    scores: Scores
    row: RowState
    node: Node
    lp: Tableau
    cuts: Cuts
    trial: Trial
    stack: Stack


@noalloc_kernel
def search_rows(
    template: Template,
    scores: Scores,
    row: RowState,
    node: Node,
    lp: Tableau,
    cuts: Cuts,
    trial: Trial,
    stack: Stack,
    raising: Raising | None,
    batch: RowBatch,
    pause: float,
) -> bool:
    """Go on with the batch until the pause. True once it is done, or the deadline ends it.

    Without `raising` it can only lower convex scores, and numba compiles half as much.
    """
    goal, at, orders, time = row.goal, node.at, batch.orders, now(row.clock)
    while goal.row < len(batch.inputs):
        if orders.stop != RUNNING:
            if goal.row > 0 and time >= orders.deadline:
                break
            orders.began, goal.deadline = time, time + batch.instances.seconds[goal.row]
            is_possible = start_row(template, scores, row, node, batch)
            start(lp, node.cost, len(template.moves))
            orders.stop = RUNNING if is_possible else FINISHED
            cuts.size.count = cuts.size.shared = 0
            if raising is not None:
                clear(raising.hull.rate)
                raising.planes.depth[:] = 0
        while orders.stop == RUNNING:
            decision, stop = _refine(scores, row, node, lp, cuts, trial, raising), RUNNING
            goal.rounds += 1
            at.rounds += 1
            if decision == GIVE_UP or at.rounds > MOST_ROUNDS_AT_A_NODE:
                goal.lost_bound, decision = min(goal.lost_bound, at.bound), CLOSE
                goal.lost_nodes += 1
            if decision == CLOSE:
                stop = RUNNING if pop_node(node, cuts, lp, stack, goal.cutoff) else FINISHED
            elif decision != CUT_AGAIN and not branch(node, cuts, lp, stack, decision):
                stop = WORK_LIMIT
            time = now(row.clock)
            orders.stop = _why_to_stop(stop, goal, batch, time)
            if orders.stop == RUNNING and time > pause:
                return False
        _end_row(template, row, at, batch, time)
        if time > pause:
            return False
    return True


@inline
def _why_to_stop(stop: int, goal: Record, batch: RowBatch, time: float) -> int:
    is_exhausted = stop == FINISHED and goal.lost_bound >= goal.cutoff
    if is_exhausted or goal.cutoff <= batch.instances.known_bound[goal.row]:
        return FINISHED
    if time >= goal.deadline:
        return TIME_LIMIT
    if stop == FINISHED or goal.lost_nodes > MOST_LOST_NODES:
        return NUMERICAL
    return WORK_LIMIT if goal.rounds >= batch.orders.most_rounds else stop


@inline
def _end_row(template: Template, row: RowState, at: Record, batch: RowBatch, time: float) -> None:
    goal, attempts, limits, index = row.goal, batch.attempts, batch.instances.limits, row.goal.row
    bound = (1 - goal.gap) * batch.instances.ceiling[index]
    if goal.best_cost < np.inf:
        bound, attempts.found[index] = goal.cutoff, True
        ends = limits.low[index], limits.high[index]
        write_answer(template.table, row.best, *ends, attempts.answers[index])
    if batch.orders.stop != FINISHED:
        bound = min(bound, at.bound, at.open_bound, goal.lost_bound)
    attempts.lower_bound[index] = (
        (bound - 1) * goal.shortfall_unit if goal.shortfall_unit else bound
    )
    attempts.stop[index], attempts.seconds[index] = batch.orders.stop, time - batch.orders.began
    batch.costs[index], goal.row = goal.best_cost, index + 1


@inline_ir
def _refine(
    scores: Scores,
    row: RowState,
    node: Node,
    lp: Tableau,
    cuts: Cuts,
    trial: Trial,
    raising: Raising | None,
) -> int:
    """Relax the node and look at the relaxed answer. Returns a decision, or a variable to split."""
    goal, at, targets, earlier_bound = row.goal, node.at, scores.targets, node.at.bound
    outcome = relax(row, node, cuts, lp)
    if outcome == STUCK:
        return GIVE_UP
    if outcome == INFEASIBLE or at.bound >= goal.cutoff:
        return CLOSE

    variable = fractional_variable(node, lp)
    find_support(node, node.value)
    if variable == NO_VARIABLE:
        variable = clashing_move(node)
    evaluate(scores, node.moves, used_moves(node), node.value)
    update_incumbent(targets, row, node, node.value)
    if at.bound >= goal.cutoff:
        return CLOSE
    shortfall = goal.shortfall_unit * node.value[SHORTFALL]
    n_missed = _mark_misses(targets, at, shortfall)
    fix_by_reduced_cost(node, goal)

    n_tangents = 0
    for index in range(len(targets)):
        if targets[index].is_missed and targets[index].sense < 0:
            tangent_cut(scores, index, node, cuts, goal, trial.gains)
            n_tangents += 1
    if goal.rounds >= goal.next_repair:
        if not n_tangents:
            find_gains(scores, node, FIRST_MOVE, node.size.columns, trial.gains)
        keep_decided_moves(node, trial.amounts)
        improved = complete(scores, row, node, trial)
        if raising is not None:  # noqa: SIM102, as numba prunes only a test by itself
            if improved and targets[0].sense > 0:
                improve(scores, row, node, trial)
        goal.failed_repairs += not improved
        wait = min(WAIT_PER_FAILURE * goal.failed_repairs, LONGEST_WAIT)
        goal.next_repair = goal.rounds + 1 + wait
        if at.bound >= goal.cutoff:
            return CLOSE

    progress = (at.bound - earlier_bound) / (goal.cutoff - at.bound)
    if n_missed == n_tangents > 0 and variable != NO_VARIABLE:
        # To round a move is of no use while the point misses by more than a step of it.
        is_early = variable >= FIRST_MOVE and node.on[variable] > 0 and at.idle_rounds == 0
        is_early = is_early and at.deficit - shortfall > abs(trial.gains[variable])
        if is_early or at.rounds == 0 or progress > WORTH_A_TANGENT:
            variable = NO_VARIABLE
    if raising is not None:  # noqa: SIM102
        if n_missed > n_tangents:
            variable = cut_or_split(scores, row, node, cuts, raising, progress)
    if variable != NO_VARIABLE and can_split(node, variable):
        return variable
    return CUT_AGAIN if at.idle_rounds < MOST_IDLE_ROUNDS else GIVE_UP


@inline
def _mark_misses(targets: Records, at: Record, shortfall: float) -> int:
    """Turn each requirement towards its nearer edge, and count those that the point misses."""
    n_missed = 0
    for target in targets:
        target.sense = -1.0 if target.upper - target.score < target.score - target.lower else 1.0
        target.is_missed = miss_of(target) > target.tolerance + shortfall
        n_missed += target.is_missed
    deficit = find_deficit(targets)
    is_idle = at.rounds > 0 and deficit == at.deficit and at.bound == at.last_bound
    at.idle_rounds = at.idle_rounds + 1 if is_idle else 0
    at.deficit, at.last_bound = deficit, at.bound
    return n_missed
