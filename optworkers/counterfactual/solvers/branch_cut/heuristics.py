"""Finds incumbents: completes a point greedily, and improves an answer by local search."""

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Floats, Records
from optworkers.counterfactual.solvers.branch_cut.points import (
    cost_of,
    evaluate,
    find_gains,
    find_surplus,
    gain_of,
    offer,
)
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    NO_VARIABLE,
    ON,
    TURNS_PER_LOOK,
    LpNode,
    Requirement,
    RowState,
    Scratch,
    find_support,
    is_overdue,
    live_moves,
    round_down,
    round_up,
    used_moves,
)

# Each of these caps passes through the networks, at the risk of a dearer incumbent.
NEWTON_STEPS = 12
HALVINGS = 4
MOST_IMPROVEMENTS = 20
# A step is halved until it gains this share of what its slope promised.
KEPT_PROMISE = 0.5


@inline
def keep_decided_moves(moves: Records, node: LpNode, trial: Floats) -> None:
    """Start a trial from the relaxed answer, without the moves that it uses only in part."""
    for move in live_moves(node):
        value = min(max(node.value[move], node.low[move]), node.high[move])
        is_free = node.state[move] == ON or not moves[move].is_counted
        trial[move] = round_down(moves[move], value) if is_free or value == node.high[move] else 0.0


@inline_ir
def improve(
    requirements: Requirement, moves: Records, row: RowState, node: LpNode, scratch: Scratch
) -> None:
    """Plan afresh by the tangent at the incumbent, for as long as that helps."""
    for _ in range(MOST_IMPROVEMENTS):
        # When raising a convex score, a tangent underestimates, so planning by it can only gain.
        find_support(node, row.best)
        evaluate(requirements, moves, node, row.best)
        find_gains(requirements, moves, node, scratch.gains)
        copy_into(scratch.trial, node.low)
        if not complete(requirements, moves, row, node, scratch):
            break


@subroutine
def complete(
    requirements: Requirement, moves: Records, row: RowState, node: LpNode, scratch: Scratch
) -> bool:
    """Add the moves of best gain per cost to `trial`, trying at each turn to finish with one.

    With several scores it is wary: it takes fresh gains at each turn, and stops short where they
    reverse. Returns whether it found a better answer.
    """
    goal, trial, improved, is_wary = row.goal, scratch.trial, False, len(requirements.target) > 1
    for _ in range(node.at.n_live):
        find_support(node, trial)
        deficit = evaluate(requirements, moves, node, trial)
        improved |= offer(requirements.target, moves, row, node, trial)
        budget = goal.cutoff - cost_of(moves, node, trial, goal)
        if deficit <= goal.tolerance or budget <= 0 or is_overdue(row.clock, TURNS_PER_LOOK - 1):
            break
        if is_wary:
            find_gains(requirements, moves, node, scratch.gains)
        last, last_limit, best, best_limit = _choose_moves(
            moves, row, node, scratch, deficit, budget
        )
        if last != NO_VARIABLE:
            before = trial[last]
            left = _step_to_edge(requirements, moves, row, node, scratch, last, last_limit, deficit)
            improved |= offer(requirements.target, moves, row, node, trial)
            if best == NO_VARIABLE and is_wary and left > goal.tolerance:
                best, best_limit = last, last_limit
            trial[last] = before
        if best == NO_VARIABLE:
            break
        before, trial[best] = trial[best], best_limit
        if is_wary:
            _stop_short_of_the_turn(requirements, moves, node, scratch, best, before, deficit)
    return improved


@inline
def _choose_moves(
    moves: Records, row: RowState, node: LpNode, scratch: Scratch, deficit: float, budget: float
) -> tuple[int, float, int, float]:
    """The cheapest move that covers the deficit alone, and the most efficient that does not.

    Each comes with the value that it may run to, and is `NO_VARIABLE` if none is worth trying.
    """
    trial, goal, is_full = scratch.trial, row.goal, node.at.n_support >= node.high[COUNT]
    for move in used_moves(node):
        scratch.taken[moves[move].feature] = True
    for side in range(len(row.sides)):
        row.sides[side].surplus = max(find_surplus(moves, row, node, trial, side), 0.0)
    last, last_limit, last_cost = NO_VARIABLE, 0.0, budget
    best, best_limit = NO_VARIABLE, 0.0
    best_efficiency = 0.0 if goal.shortfall_unit else deficit / budget  # any less could not win
    for at in live_moves(node):
        move, gain, room = moves[at], scratch.gains[at], node.high[at] - trial[at]
        fee = goal.sparsity * (trial[at] == 0)
        if gain * room <= min(best_efficiency * (move.cost * room + fee), 0.999 * deficit):
            continue  # nearly all moves stop here
        if trial[at] == 0 and (scratch.taken[move.feature] or is_full):
            continue
        limit = node.high[at]
        for side in range(len(row.sides)):
            drain = -row.terms[side, move.feature] * move.change
            if drain > 0:
                allowed = trial[at] + (1 - 1e-9) * row.sides[side].surplus / drain
                limit = min(limit, round_down(move, allowed + 1e-6 * move.is_discrete))
        room = limit - trial[at]
        if room <= 1e-9:
            continue
        cost = move.cost * min(room, round_up(move, trial[at] + deficit / gain) - trial[at]) + fee
        if gain * room >= deficit:
            if cost < last_cost:
                last, last_limit, last_cost = at, limit, cost
        elif gain * room > best_efficiency * (cost + 1e-12):
            best, best_limit, best_efficiency = at, limit, gain * room / (cost + 1e-12)
    for move in used_moves(node):
        scratch.taken[moves[move].feature] = False
    return last, last_limit, best, best_limit


@inline_ir
def _stop_short_of_the_turn(
    requirements: Requirement,
    moves: Records,
    node: LpNode,
    scratch: Scratch,
    move: int,
    before: float,
    deficit: float,
) -> None:
    """A slope can flatten or turn: halve a step until it keeps enough of its promise."""
    trial = scratch.trial
    find_support(node, trial)
    for _ in range(HALVINGS):
        promise = scratch.gains[move] * (trial[move] - before)
        if deficit - evaluate(requirements, moves, node, trial) >= KEPT_PROMISE * promise:
            break
        trial[move] = round_up(moves[move], (before + trial[move]) / 2)


@inline_ir
def _step_to_edge(
    requirements: Requirement,
    moves: Records,
    row: RowState,
    node: LpNode,
    scratch: Scratch,
    move: int,
    limit: float,
    deficit: float,
) -> float:
    """Advance one move of `trial` by Newton steps until no deficit is left. Returns what is."""
    trial, before, gain = scratch.trial, scratch.trial[move], scratch.gains[move]
    for step in range(NEWTON_STEPS):
        value = trial[move] + deficit / gain - 1e-9 * moves[move].is_discrete
        value = min(max(round_up(moves[move], value), before), limit)
        if value == trial[move] or is_overdue(row.clock, step):
            break
        trial[move] = value
        find_support(node, trial)
        deficit = evaluate(requirements, moves, node, trial)
        if abs(deficit) <= row.goal.tolerance or moves[move].heading == 0:
            break
        gain = gain_of(requirements, moves[move])
        if gain <= 0:
            break
    return deficit
