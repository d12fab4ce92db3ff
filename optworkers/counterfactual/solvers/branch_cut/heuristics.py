"""Finds incumbents: completes a point greedily, and improves an answer by local search."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import LANES, copy_into, padded_zeros, vector_at
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._jit.simd import lowest_bit, minimum, pack, where
from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.solvers.branch_cut.branching import is_free
from optworkers.counterfactual.solvers.branch_cut.points import (
    clear_variables,
    cost_of,
    evaluate,
    find_gains,
    find_surplus,
    term_of,
    update_incumbent,
)
from optworkers.counterfactual.solvers.branch_cut.state import (
    COUNT,
    FIRST_MOVE,
    NO_VARIABLE,
    Node,
    RowState,
    Scores,
    all_moves,
    fee_of,
    find_support,
    is_overdue,
    list_nonzero,
    round_down,
    round_up,
    used_moves,
)

# Each of these caps passes through the networks, at the risk of a dearer incumbent.
NEWTON_STEPS = 12
HALVINGS = 4
MOST_IMPROVEMENTS = 20
# A step is halved until it gains this share of what its slope promised.
KEPT_SHARE = 0.5


class Trial(NamedTuple):
    """A point other than the relaxed answer."""

    amounts: Floats
    gains: Floats  # how fast each move cuts the deficit
    taken: Flags  # the features that it changes


def new_trial(n_variables: int, n_features: int) -> Trial:
    return Trial(padded_zeros(n_variables), padded_zeros(n_variables), np.zeros(n_features, bool))


@inline
def keep_decided_moves(node: Node, amounts: Floats) -> None:
    """Start a trial from the relaxed answer, without the moves that it uses only in part."""
    clear_variables(node, amounts)
    for move in node.support[: list_nonzero(node, node.value)]:
        value = min(max(node.value[move], node.low[move]), node.high[move])
        if is_free(node, move) or value == node.high[move]:
            amounts[move] = round_down(node.first[move], value)


@inline
def _deficit_at(scores: Scores, node: Node, point: Floats) -> float:
    find_support(node, point)
    return evaluate(scores, node.moves, used_moves(node), point)


@inline_ir
def improve(scores: Scores, row: RowState, node: Node, trial: Trial) -> None:
    """Plan afresh by the tangent at the incumbent, for as long as that helps."""
    for _ in range(MOST_IMPROVEMENTS):
        # When raising a convex score, a tangent underestimates, so planning by it can only gain.
        for move in all_moves(node):
            amount = row.best[node.moves[move].number]
            trial.amounts[move] = amount and amount / abs(node.moves[move].unit)
        _deficit_at(scores, node, trial.amounts)
        find_gains(scores, node, FIRST_MOVE, node.size.columns, trial.gains)
        copy_into(trial.amounts[: node.size.columns], node.low)
        if not complete(scores, row, node, trial):
            break


@subroutine
def complete(scores: Scores, row: RowState, node: Node, trial: Trial) -> bool:
    """Add the moves of best gain per cost to the trial, trying at each turn to finish with one.

    With several scores it takes fresh gains at each turn, and stops short where they reverse.
    Returns whether it found a better answer.
    """
    goal, amounts, improved, has_several = row.goal, trial.amounts, False, len(scores.targets) > 1
    for turn in range(node.size.columns):
        deficit = _deficit_at(scores, node, amounts)
        improved |= update_incumbent(scores.targets, row, node, amounts)
        cost, count = cost_of(node, amounts)
        if deficit <= goal.tolerance or cost >= goal.cutoff or is_overdue(row, turn):
            break
        if has_several:
            find_gains(scores, node, FIRST_MOVE, node.size.columns, trial.gains)
        last, last_limit, best, best_limit = _choose_moves(
            row, node, trial, deficit, goal.cutoff - cost, node.high[COUNT] - count
        )
        if last != NO_VARIABLE:
            before = amounts[last]
            left = _step_to_edge(scores, row, node, trial, last, last_limit, deficit)
            improved |= update_incumbent(scores.targets, row, node, amounts)
            if best == NO_VARIABLE and has_several and left > goal.tolerance:
                best, best_limit = last, last_limit
            amounts[last] = before
        if best == NO_VARIABLE:
            break
        before, amounts[best] = amounts[best], best_limit
        for _ in range(HALVINGS if has_several else 0):  # a slope can flatten or turn
            promise = trial.gains[best] * (amounts[best] - before)
            if deficit - _deficit_at(scores, node, amounts) >= KEPT_SHARE * promise:
                break
            amounts[best] = round_up(node.first[best], (before + amounts[best]) / 2)
    return improved


@inline
def _choose_moves(
    row: RowState, node: Node, trial: Trial, deficit: float, budget: float, slots: float
) -> tuple[int, float, int, float]:
    """The cheapest move that covers the deficit alone, and the most efficient that does not.

    Each comes with the value that it may run to, and is `NO_VARIABLE` if none is worth trying.
    """
    amounts = trial.amounts
    for move in used_moves(node):
        trial.taken[node.moves[move].feature] = True
    find_surplus(row, node, amounts)
    last, last_limit, last_cost = NO_VARIABLE, 0.0, budget
    best, best_limit = NO_VARIABLE, 0.0
    best_efficiency = 0.0 if row.goal.shortfall_unit else deficit / budget  # less could not win
    for first in range(0, node.size.columns, LANES):
        promising = _promising_moves(node, trial, first, best_efficiency, deficit)
        while promising:
            move, promising = first + lowest_bit(promising), promising & (promising - 1)
            own, gain, step = amounts[move], trial.gains[move], node.first[move]
            if own == 0 and (trial.taken[node.moves[move].feature] or node.counts[move] > slots):
                continue
            limit = node.high[move]
            for side in range(len(row.sides)):
                drain = -term_of(row, side, node.moves[move])
                if drain > 0:
                    surplus = max(row.surplus[side], 0.0)
                    allowed = own + (1 - 1e-9) * surplus / drain + 1e-6 * (step > 0)
                    limit = min(limit, round_down(step, allowed))
            room = limit - own
            cost = node.cost[move] * min(room, round_up(step, own + deficit / gain) - own)
            cost += fee_of(node, move) * (own == 0)
            if gain * room >= deficit:
                if cost < last_cost:
                    last, last_limit, last_cost = move, limit, cost
            elif room > 1e-9 and gain * room > best_efficiency * (cost + 1e-12):
                best, best_limit, best_efficiency = move, limit, gain * room / (cost + 1e-12)
    for move in used_moves(node):
        trial.taken[node.moves[move].feature] = False
    return last, last_limit, best, best_limit


@inline
def _promising_moves(node: Node, trial: Trial, at: int, efficiency: float, deficit: float) -> int:
    """A bit for each of some moves that could be more efficient, or cover the deficit."""
    amounts = vector_at(trial.amounts, at)
    fees = node.cost[COUNT] * vector_at(node.counts, at) + vector_at(node.surcharge, at)
    room = vector_at(node.high, at) - amounts
    cost = vector_at(node.cost, at) * room + where(amounts > 0.0, 0.0, fees)
    is_promising = vector_at(trial.gains, at) * room > minimum(efficiency * cost, 0.999 * deficit)
    return np.int64(pack(is_promising))  # type: ignore[return-value]


@inline_ir
def _step_to_edge(
    scores: Scores, row: RowState, node: Node, trial: Trial, move: int, limit: float, deficit: float
) -> float:
    """Advance one move of the trial by Newton steps until no deficit is left. Returns what is."""
    amounts, before, first = trial.amounts, trial.amounts[move], node.first[move]
    gain = planned_gain = trial.gains[move]
    for step in range(NEWTON_STEPS):
        value = amounts[move] + deficit / gain - 1e-9 * (first > 0)
        value = min(max(round_up(first, value), before), limit)
        if value == amounts[move] or is_overdue(row, step):
            break
        amounts[move] = value
        deficit = _deficit_at(scores, node, amounts)
        if abs(deficit) <= row.goal.tolerance or first == limit:
            break
        find_gains(scores, node, move, move + 1, trial.gains)
        gain, trial.gains[move] = trial.gains[move], planned_gain
        if gain <= 0:
            break
    return deficit
