"""Finds valid answers in a region, by following the network's tangents."""

from typing import NamedTuple

import numpy as np

from optworkers.arrays import Floats
from optworkers.counterfactual.milp.region import (
    Region,
    copy_region,
    least_cost,
    narrow,
    raise_low,
)
from optworkers.counterfactual.milp.relaxation import (
    Relaxation,
    add_cut,
    score_at,
    solve_relaxation,
    start_relaxation,
)
from optworkers.counterfactual.milp.task import TOLERANCE, Task
from optworkers.counterfactual.wiring import step

MAX_STEPS = 24
COST, CUTOFF, RELATIVE_GAP, ABSOLUTE_GAP = range(4)


class Incumbent(NamedTuple):
    """The best answer so far. Only answers that cost less than `figures[CUTOFF]` are sought."""

    amounts: Floats
    figures: Floats


@step
def dive(
    task: Task, region: Region, start: Floats, trial: Region, lp: Relaxation, best: Incumbent
) -> None:
    """Take the cheapest step that the tangent says will do, and keep it while it falls short.

    After each better answer, start again from its tangent with nothing kept, to trim it.
    """
    levels, point = lp.work.levels, lp.point
    copy_region(region, trial)
    score_at(task, start, lp.work)
    for _ in range(MAX_STEPS):
        start_relaxation(task, trial, best.figures[COST], lp)
        if task.floor > -np.inf:
            add_cut(task, trial, lp, 1.0, levels, levels)
        if task.top < np.inf:
            add_cut(task, trial, lp, -1.0, levels, levels)
        bound = solve_relaxation(task, trial, lp)
        if bound >= best.figures[COST] and best.figures[COST] < np.inf:
            return
        has_moved = _keep(task, trial, point, best.figures[COST])
        if not narrow(task, trial, best.figures[COST] * (1 - TOLERANCE)):
            return
        score = score_at(task, trial.low, lp.work)
        if _is_valid(task, trial.low, score):
            _record(task, trial, best)
            copy_region(region, trial)
        elif not has_moved:
            return


@step
def _keep(task: Task, trial: Region, point: Floats, cost: float) -> bool:
    """Raise the region's low corner to a point, largest shares first, as far as the rules allow."""
    has_moved = False
    while True:
        chosen, largest = -1, 0.0
        for move in range(len(point)):
            if min(point[move], trial.high[move]) > trial.low[move]:
                share = np.inf if trial.paid[move] else point[move] / trial.high[move]
                if share > largest:
                    chosen, largest = move, share
        if chosen < 0:
            return has_moved
        raise_low(task.moves, trial, chosen, min(point[chosen], trial.high[chosen]))
        point[chosen], has_moved = 0.0, True
        if not narrow(task, trial, cost):
            return False


@step
def _is_valid(task: Task, amounts: Floats, score: float) -> bool:
    rules = task.rules
    for row in range(len(rules.least)):
        total = size = 0.0
        for move in range(len(amounts)):
            total += rules.terms[row, move] * amounts[move]
            size += abs(rules.terms[row, move] * amounts[move])
        if total < rules.least[row] - rules.tolerance[row] - TOLERANCE * size:
            return False
    return task.floor - task.tolerance <= score <= task.top + task.tolerance


@step
def _record(task: Task, trial: Region, best: Incumbent) -> None:
    for move in range(len(trial.low)):
        best.amounts[move] = trial.low[move]
        trial.paid[move] = trial.low[move] > 0 or task.moves.forced[move]
    figures = best.figures
    cost = figures[COST] = least_cost(task, trial)
    gap = max(figures[RELATIVE_GAP] * cost, figures[ABSOLUTE_GAP])
    figures[CUTOFF] = min(figures[CUTOFF], cost - gap)
