"""The best answer so far, and how a promising point is made as cheap as its own moves allow."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import clear, copy_into
from optworkers._jit.decorators import inline, inline_ir
from optworkers._util.arrays import Floats, Ints, Record, new_record
from optworkers.counterfactual.models.packed_network import PackedNetworks, count_networks
from optworkers.counterfactual.solvers.networks import REACH_GAP
from optworkers.counterfactual.solvers.primal_simplex import (
    NO_ROW,
    Dictionary,
    add_column,
    add_row,
    maximize,
    new_dictionary,
    reset,
)
from optworkers.counterfactual.solvers.simplicial.moves import (
    RowMoves,
    is_between_steps,
    next_above,
    rank_largest,
    round_down,
    tally,
)
from optworkers.counterfactual.solvers.simplicial.points import (
    NO_CHANGE,
    Point,
    evaluate,
    is_missed,
    linearize,
    load_amounts,
    new_point,
    score_after,
)

MOST_TRIM_STEPS = 40
MOST_POLISH_ROUNDS, MOST_POLISH_ROWS = 30, 128


class Incumbent(NamedTuple):
    """When it seeks the reach, the best answer is the one that scores most, whatever it costs."""

    best: Floats  # amounts
    point: Point  # the one that is being tried; a candidate is one that the tree has left here
    merit: Floats  # by move
    ranked: Ints
    program: Dictionary
    state: Record


def new_incumbent(networks: PackedNetworks, n_moves: int, n_requirements: int) -> Incumbent:
    return Incumbent(
        best=np.zeros(n_moves),
        point=new_point(networks, n_moves, n_requirements),
        merit=np.zeros(n_moves),
        ranked=np.zeros(n_moves, np.int64),
        program=new_dictionary(n_requirements + MOST_POLISH_ROWS, n_moves),
        state=new_record(cost=float, n_found=int, seeks_reach=bool, has_candidate=bool),
    )


@inline_ir
def update_incumbent(
    networks: PackedNetworks, moves: RowMoves, incumbent: Incumbent, mends: bool
) -> None:
    """Keep the point if it is, or leads to, a better answer. This changes the point.

    A valid one is always polished, and one that misses a requirement only if `mends` is set.
    """
    is_valid = evaluate(networks, moves, incumbent.point)
    for is_polished in (False, True):
        if is_polished and (is_valid or mends):
            is_valid = _polish(networks, moves, incumbent)
        if is_valid and incumbent.state.seeks_reach:
            _raise_goal(networks, moves, incumbent)
        elif is_valid:
            _trim(networks, moves, incumbent)
            cost = tally(moves, incumbent.point.amounts)[0]
            if cost < incumbent.state.cost:
                copy_into(incumbent.best, incumbent.point.amounts)
                incumbent.state.cost = cost
                incumbent.state.n_found += 1


@inline_ir
def _raise_goal(networks: PackedNetworks, moves: RowMoves, incumbent: Incumbent) -> None:
    """To just past the score of a point that meets it."""
    point, target = incumbent.point, moves.requirements[0]
    target.goal = 0.0  # so that the slack is the score, with all its digits
    evaluate(networks, moves, point)
    score = point.slacks[0]
    target.goal = score + max(REACH_GAP * abs(score), 2 * target.tolerance)
    copy_into(incumbent.best, point.amounts)
    incumbent.state.n_found += 1


@inline
def rank_donors(moves: RowMoves, point: Point, merit: Floats, most: int, ranked: Ints) -> int:
    """The moves that a linearized point makes, those that do least for their price first."""
    for move in range(len(point.amounts)):
        efficiency = point.slopes[move] / (moves.price[move] + 1e-100)
        merit[move] = -efficiency if point.amounts[move] > 0 else -np.inf
    return rank_largest(merit, -np.inf, most, ranked)


@inline_ir
def _trim(networks: PackedNetworks, moves: RowMoves, incumbent: Incumbent) -> None:
    """Take back as much of each move as the point can spare, by regula falsi and bisection."""
    point, amounts = incumbent.point, incumbent.point.amounts
    linearize(networks, moves, point)
    high_score, has_slack = point.state.score, True
    for rank in range(rank_donors(moves, point, incumbent.merit, len(amounts), incumbent.ranked)):
        move = incumbent.ranked[rank]
        high, low, low_score, amount, amounts[move] = amounts[move], 0.0, 0.0, 0.0, 0.0
        load_amounts(networks, moves, point)  # afresh, as subtracting a huge amount loses digits
        for turn in range(MOST_TRIM_STEPS if has_slack else 1):
            score = score_after(networks, moves, point, (move, amount), NO_CHANGE)
            if score >= 0:
                high, high_score = amount, score
            else:
                low, low_score = amount, score
            # The aim is a little high, so that the last step lands on the right side.
            share = 0.5 if turn % 3 == 2 else low_score / (low_score - high_score) + 1e-10
            amount = min(low + share * (high - low), high - moves.step[move])
            amount = max(round_down(moves, move, amount), next_above(moves, move, low))
            if not low < amount < high - 0.5 * moves.step[move] or high - low <= 1e-9 * high:
                break
        amounts[move] = high
        has_slack &= high == 0 or moves.step[move] > 0


@inline_ir
def _polish(networks: PackedNetworks, moves: RowMoves, incumbent: Incumbent) -> bool:
    """Whether other amounts of the point's moves make a valid point, and a cheaper one.

    This is Kelley's cutting-plane method: each requirement that a trial misses adds its tangent.
    The tangents of a network need not be valid, so a failure proves nothing.
    """
    point, program, used = incumbent.point, incumbent.program, incumbent.ranked
    amounts, unit, count = point.amounts, incumbent.merit, 0
    reset(program)
    cost = tally(moves, amounts)[0] + 1e-300
    for move in range(len(amounts)):
        if amounts[move] > 0:
            used[count], unit[count], count = move, amounts[move], count + 1
            low, high = moves.first[move] / amounts[move], moves.room[move] / amounts[move]
            add_column(program, low, 1.0, max(high, 1.0), -moves.price[move] * amounts[move] / cost)
    for turn in range(MOST_POLISH_ROUNDS):
        linearize(networks, moves, point)
        is_valid = point.state.score >= 0
        for at in range(len(point.slacks)):
            if is_missed(point, at) or (turn == 0 and at < count_networks(networks)):
                constant = point.slacks[at]
                for column in range(count):
                    slope = point.gradients[at, used[column]]
                    program.coefficients[column] = slope * unit[column]
                    constant -= slope * amounts[used[column]]
                # An answer that is exactly on a constraint could miss it by a rounding error.
                if add_row(program, constant + 0.25 * point.leeway[at]) == NO_ROW:
                    return False
        if turn > 0 and not _round_up_a_step(moves, incumbent, count) and is_valid:
            return True
        if not maximize(program):
            return False
        for column in range(count):
            move, amount = used[column], unit[column] * max(program.value[column], 0.0)
            is_between = is_between_steps(moves, move, amount)
            amounts[move] = amount if is_between else round_down(moves, move, amount)
        if not tally(moves, amounts)[0] < incumbent.state.cost * (1 - 1e-9):
            return False
    return False


@inline_ir
def _round_up_a_step(moves: RowMoves, incumbent: Incumbent, count: int) -> bool:
    """Require the next step of the coarsest move that lies between two, if there is one."""
    amounts, program, chosen, dearest = incumbent.point.amounts, incumbent.program, -1, -1.0
    for column in range(count):
        move = incumbent.ranked[column]
        price = moves.price[move] * moves.step[move]
        if price > dearest and is_between_steps(moves, move, amounts[move]):
            chosen, dearest = column, price
    if chosen >= 0:
        move = incumbent.ranked[chosen]
        clear(program.coefficients)
        program.coefficients[chosen] = incumbent.merit[chosen]
        add_row(program, -next_above(moves, move, round_down(moves, move, amounts[move])))
    return chosen >= 0
