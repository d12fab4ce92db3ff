"""A part of the space of amounts: an interval for each move, and which are known to be in use."""

from typing import NamedTuple

import numpy as np

from optworkers.arrays import Flags, Floats
from optworkers.counterfactual.milp.task import Moves, Rules, Task
from optworkers.counterfactual.wiring import step

WHOLE_TOLERANCE = 1e-9


class Region(NamedTuple):
    """A move that is not `paid` starts at zero, and owes the fee if it leaves there."""

    low: Floats
    high: Floats
    paid: Flags


def whole_region(moves: Moves) -> Region:
    return Region(np.zeros(len(moves.room)), moves.room.copy(), moves.forced.copy())


@step
def copy_region(source: Region, target: Region) -> None:
    for move in range(len(source.low)):
        target.low[move] = source.low[move]
        target.high[move] = source.high[move]
        target.paid[move] = source.paid[move]


@step
def raise_low(moves: Moves, region: Region, move: int, amount: float) -> None:
    """Put a move in use, by at least `amount`, which closes its feature's other moves."""
    if moves.whole[move]:
        amount = max(np.ceil(amount - WHOLE_TOLERANCE), 0.0 if moves.forced[move] else 1.0)
    region.low[move] = max(region.low[move], amount)
    region.paid[move] = True
    for direction in (-1, 1):
        other = move + direction
        while 0 <= other < len(moves.feature) and moves.feature[other] == moves.feature[move]:
            region.high[other] = -1.0 if region.paid[other] else 0.0
            other += direction


@step
def lower_high(moves: Moves, region: Region, move: int, amount: float) -> None:
    if moves.whole[move]:
        amount = np.floor(amount + WHOLE_TOLERANCE)
    region.high[move] = min(region.high[move], max(amount, region.low[move]))


@step
def least_cost(task: Task, region: Region) -> float:
    cost = task.base_cost
    for move in range(len(region.low)):
        if region.paid[move]:
            cost += task.fee + task.moves.price[move] * region.low[move]
    return cost


@step
def places_left(rules: Rules, region: Region, group: int) -> int:
    places = rules.limits[group]
    for move in range(len(region.low)):
        places -= region.paid[move] and rules.groups[group, move]
    return places


@step
def narrow(task: Task, region: Region, cutoff: float) -> bool:
    """Cut off what costs `cutoff` or more, or overfills a group. False if nothing is left."""
    moves, rules = task.moves, task.rules
    budget = cutoff - least_cost(task, region)
    if budget <= 0:
        return False
    for move in range(len(region.low)):
        if region.high[move] < region.low[move]:
            return False
        spare = budget if region.paid[move] else budget - task.fee
        if spare <= 0:
            region.high[move] = 0.0
        elif spare < moves.price[move] * (region.high[move] - region.low[move]):
            lower_high(moves, region, move, region.low[move] + spare / moves.price[move])
    for group in range(len(rules.limits)):
        places = places_left(rules, region, group)
        if places < 0:
            return False
        if places == 0:
            for move in range(len(region.low)):
                if rules.groups[group, move] and not region.paid[move]:
                    region.high[move] = 0.0
    return True


@step
def affordable_changes(task: Task, region: Region, budget: float) -> int:
    """How many more moves can come into use."""
    places = places_left(task.rules, region, 0)
    return int(budget / task.fee) if task.fee * places > budget else places
