"""The search itself: refine the node in hand by a round of cuts, split it, or take up the next."""

import numpy as np

from optworkers._jit.arrays import clear
from optworkers._jit.clock import now
from optworkers._jit.decorators import inline, inline_ir, noalloc_kernel
from optworkers._util.arrays import Floats, Record, Records
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.branch_cut.branching import (
    barred_move,
    branch,
    can_split,
    fractional_variable,
    pop_node,
)
from optworkers.counterfactual.solvers.branch_cut.cuts import tangent_cut
from optworkers.counterfactual.solvers.branch_cut.heuristics import (
    complete,
    improve,
    keep_decided_moves,
)
from optworkers.counterfactual.solvers.branch_cut.points import (
    evaluate,
    find_deficit,
    find_gains,
    miss_of,
    offer,
)
from optworkers.counterfactual.solvers.branch_cut.relaxation import fix_by_reduced_cost, relax
from optworkers.counterfactual.solvers.branch_cut.root import set_targets, start_row, write_answer
from optworkers.counterfactual.solvers.branch_cut.secants import cut_or_split
from optworkers.counterfactual.solvers.branch_cut.simplex import INFEASIBLE, STUCK, start_tableau
from optworkers.counterfactual.solvers.branch_cut.state import (
    CANCELLED,
    CLOSE,
    CUT_AGAIN,
    DEADLINE,
    GIVE_UP,
    NO_VARIABLE,
    SHORTFALL,
    Cuts,
    DualTableau,
    LpNode,
    MoveSpace,
    Raising,
    Requirement,
    RowBatch,
    RowState,
    Scratch,
    find_support,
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
# Each failed repair lengthens the wait for the next, up to this many rounds.
LONGEST_WAIT = 30


@noalloc_kernel
def search_rows(
    space: MoveSpace,
    requirements: Requirement,
    moves: Records,
    row: RowState,
    node: LpNode,
    cuts: Cuts,
    tableau: DualTableau,
    scratch: Scratch,
    stack: Floats,
    raising: Raising | None,
    batch: RowBatch,
) -> int:
    """Search the first rows: at least one, and none after the deadline. Returns how many.

    Without `raising` it can only lower convex scores, and numba compiles half as much.
    """
    goal, at, clock, orders, tasks = row.goal, node.at, row.clock, batch.orders, batch.tasks
    time = now(clock)
    for index in range(len(tasks)):
        if clock[CANCELLED] or (index > 0 and time >= orders.deadline):
            return index
        task, began = tasks[index], time
        clock[DEADLINE] = int(1e9 * min(began + max(task.limit, 0.0), 9e9))
        start_row(space, moves, row, node, batch, index)
        is_possible = set_targets(requirements, goal, batch.inputs[index], batch.targets[index])
        start_tableau(tableau, node, moves)
        cuts.size.count = cuts.size.shared = 0
        if raising is not None:
            clear(raising.hull.rate)
            raising.planes.depth[:] = 0
        stop = RUNNING if is_possible else FINISHED
        while stop == RUNNING:
            decision = _refine(requirements, moves, row, node, cuts, tableau, scratch, raising)
            goal.rounds += 1
            at.rounds += 1
            if decision == GIVE_UP or at.rounds > MOST_ROUNDS_AT_A_NODE:
                goal.lost_bound, decision = min(goal.lost_bound, at.bound), CLOSE
                goal.lost_nodes += 1
            if decision == CLOSE:
                stop = RUNNING if pop_node(node, cuts, tableau, stack, goal.cutoff) else FINISHED
            elif decision != CUT_AGAIN and not branch(moves, node, cuts, tableau, stack, decision):
                stop = WORK_LIMIT
            time = now(clock)
            is_late = time >= began + task.limit or clock[CANCELLED] != 0
            stop = _why_to_stop(stop, task, goal, orders, is_late)
        _record_outcome(task, stop, goal, at)
        if goal.best_cost < np.inf:
            write_answer(space, moves, row.best, batch, index)
        task.seconds = time - began
    return len(tasks)


@inline
def _why_to_stop(stop: int, task: Record, goal: Record, orders: Record, is_late: bool) -> int:
    if goal.cutoff <= task.known_bound or (stop == FINISHED and goal.lost_bound >= goal.cutoff):
        return FINISHED
    if is_late:
        return TIME_LIMIT
    if stop == FINISHED or goal.lost_nodes > MOST_LOST_NODES:
        return NUMERICAL
    return WORK_LIMIT if goal.rounds >= orders.most_rounds else stop


@inline
def _record_outcome(task: Record, stop: int, goal: Record, at: Record) -> None:
    bound = goal.cutoff if goal.best_cost < np.inf else task.cutoff
    if stop != FINISHED:
        bound = min(bound, at.bound, at.open_bound, goal.lost_bound)
    scale = goal.shortfall_unit or 1.0
    task.stop, task.cost, task.lower_bound = stop, goal.best_cost * scale, bound * scale


@inline_ir
def _refine(
    requirements: Requirement,
    moves: Records,
    row: RowState,
    node: LpNode,
    cuts: Cuts,
    tableau: DualTableau,
    scratch: Scratch,
    raising: Raising | None,
) -> int:
    """Relax the node and look at the relaxed answer. Returns a decision, or a variable to split."""
    goal, at, targets, earlier_bound = row.goal, node.at, requirements.target, node.at.bound
    outcome = relax(moves, row, node, cuts, tableau)
    if outcome == STUCK:
        return GIVE_UP
    if outcome == INFEASIBLE or at.bound >= goal.cutoff:
        return CLOSE

    variable = fractional_variable(moves, node, tableau)
    find_support(node, node.value)
    if variable == NO_VARIABLE:
        variable = barred_move(row.barred, node)
    evaluate(requirements, moves, node, node.value)
    offer(targets, moves, row, node, node.value)
    if at.bound >= goal.cutoff:
        return CLOSE
    n_missed = _mark_misses(targets, at, goal.shortfall_unit * node.value[SHORTFALL])
    fix_by_reduced_cost(moves, node, goal)

    n_tangents = 0
    for index in range(len(targets)):
        if targets[index].is_missed and targets[index].sense < 0:
            tangent_cut(requirements, index, moves, node, cuts, goal, scratch.gains)
            n_tangents += 1
    if goal.rounds >= goal.next_repair:
        if not n_tangents:
            find_gains(requirements, moves, node, scratch.gains)
        keep_decided_moves(moves, node, scratch.trial)
        improved = complete(requirements, moves, row, node, scratch)
        if raising is not None:  # noqa: SIM102, as numba prunes only a test by itself
            if improved and targets[0].sense > 0:
                improve(requirements, moves, row, node, scratch)
        goal.failed_repairs += not improved
        goal.next_repair = goal.rounds + 1 + min(goal.failed_repairs, LONGEST_WAIT)
        if at.bound >= goal.cutoff:
            return CLOSE

    progress = (at.bound - earlier_bound) / (goal.cutoff - at.bound)
    if n_missed == n_tangents > 0 and (at.rounds == 0 or progress > WORTH_A_TANGENT):
        variable = NO_VARIABLE
    if raising is not None:  # noqa: SIM102
        if n_missed > n_tangents:
            variable = cut_or_split(requirements, moves, row, node, cuts, raising, progress)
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
