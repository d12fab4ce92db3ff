"""The LP of a region: a column for each open move, the rules, and linear bounds on the score."""

from typing import NamedTuple

import numpy as np

from optworkers.arrays import Floats, Ints
from optworkers.counterfactual.milp.bounds import linear_bound
from optworkers.counterfactual.milp.region import (
    Region,
    affordable_changes,
    least_cost,
    lower_high,
    places_left,
    raise_low,
)
from optworkers.counterfactual.milp.simplex import Program, new_program, solve_program
from optworkers.counterfactual.milp.task import Task
from optworkers.counterfactual.wiring import Pass, dot, feed_inputs, forward, new_pass, step

MAX_CUTS = 6
COUNT_TOLERANCE = 1e-9
ROWS, COLUMNS = 0, 1


class Relaxation(NamedTuple):
    """A column is the share that is used of a move's interval, and owes that share of its fee."""

    program: Program
    size: Ints
    moves: Ints  # of the columns
    point: Floats  # the solution, as amounts
    work: Pass
    looseness: Floats
    bound: Floats  # one number: the bound of the last solution


def new_relaxation(task: Task) -> Relaxation:
    n_moves = len(task.moves.room)
    n_rows = len(task.rules.least) + len(task.rules.limits) + MAX_CUTS
    return Relaxation(
        new_program(n_rows, n_moves),
        np.zeros(2, np.int64),
        np.empty(n_moves, np.int64),
        np.empty(n_moves),
        new_pass(task.wiring),
        np.zeros(len(task.wiring.bias)),
        np.zeros(1),
    )


@step
def score_at(task: Task, amounts: Floats, work: Pass) -> float:
    feed_inputs(task.wiring, work, amounts, work.levels)
    return forward(task.wiring, work)


@step
def start_relaxation(task: Task, region: Region, cutoff: float, relaxation: Relaxation) -> None:
    """Write the columns, and the rows of the rules."""
    program, moves, rules = relaxation.program, relaxation.moves, task.rules
    low, high, paid = region
    n_columns = 0
    for move in range(len(low)):
        if high[move] > low[move]:
            fee = 0.0 if paid[move] else task.fee
            program.costs[n_columns] = fee + task.moves.price[move] * (high[move] - low[move])
            moves[n_columns] = move
            n_columns += 1
    for row in range(len(rules.least)):
        program.least[row], program.tolerance[row] = rules.least[row], rules.tolerance[row] / 2
        for move in range(len(low)):
            program.least[row] -= rules.terms[row, move] * low[move]
        for column in range(n_columns):
            move = moves[column]
            program.matrix[row, column] = rules.terms[row, move] * (high[move] - low[move])
    row = len(rules.least)
    for group in range(len(rules.limits)):
        if group == 0:
            places = affordable_changes(task, region, cutoff - least_cost(task, region))
        else:
            places = places_left(rules, region, group)
        candidates = 0
        for column in range(n_columns):
            counts = rules.groups[group, moves[column]] and not paid[moves[column]]
            program.matrix[row, column] = -1.0 if counts else 0.0
            candidates += counts
        program.least[row], program.tolerance[row] = -places, COUNT_TOLERANCE
        row += candidates > places
    relaxation.size[ROWS], relaxation.size[COLUMNS] = row, n_columns


@step
def add_cut(
    task: Task, region: Region, relaxation: Relaxation, sign: float, lower: Floats, upper: Floats
) -> None:
    """Require a linear bound on the score to reach the floor (sign 1) or the top (sign -1).

    The bound holds where levels are within `lower` and `upper`, and leans on the last point scored.
    """
    program, size, work = relaxation.program, relaxation.size, relaxation.work
    constant = linear_bound(task.wiring, sign, lower, upper, work, relaxation.looseness)
    row, column = size[ROWS], 0
    for move in range(len(region.low)):
        low, high = region.low[move], region.high[move]
        if high > 0:
            slope = dot(work.sensitivity, task.wiring.from_inputs[move])
            constant += slope * low
            if high > low:
                program.matrix[row, column] = slope * (high - low)
                column += 1
    program.least[row] = (task.floor if sign > 0 else -task.top) - constant
    program.tolerance[row] = task.tolerance / 2
    size[ROWS] += 1


@step
def solve_relaxation(task: Task, region: Region, relaxation: Relaxation) -> float:
    """A lower bound on the cost in the region; the solution goes to `point`."""
    program, size, point = relaxation.program, relaxation.size, relaxation.point
    bound = solve_program(program, size[ROWS], size[COLUMNS])
    for move in range(len(point)):
        point[move] = region.low[move]
    for column in range(size[COLUMNS]):
        move, share = relaxation.moves[column], program.shares[column]
        width = region.high[move] - region.low[move]
        point[move] = region.high[move] if share == 1 else point[move] + share * width
    relaxation.bound[0] = least_cost(task, region) + bound
    return relaxation.bound[0]


@step
def fix_by_reduced_cost(task: Task, region: Region, relaxation: Relaxation, slack: float) -> None:
    """Cut off the amounts that would raise the solved LP's bound by more than `slack`."""
    for column in range(relaxation.size[COLUMNS]):
        move, reduced = relaxation.moves[column], relaxation.program.reduced_costs[column]
        low, width = region.low[move], region.high[move] - region.low[move]
        fee = 0.0 if region.paid[move] else task.fee
        if reduced < -slack:
            raise_low(task.moves, region, move, low + max(width, 0.0) * (1 + slack / reduced))
        elif reduced > slack:
            share = (slack - fee) / (reduced - fee) if slack > fee else 0.0
            lower_high(task.moves, region, move, low + width * share)
