"""Takes the search through a batch: sets up each row, keeps the time, and writes its answer."""

import time
from typing import NamedTuple

import numpy as np
from numba import types

from optworkers.arrays import Flags, Floats, Ints
from optworkers.compiled import kernel
from optworkers.counterfactual.search.simplex import start_tableau
from optworkers.counterfactual.search.state import (
    COUNT,
    FIRST_MOVE,
    ON,
    SHORTFALL,
    UNDECIDED,
    Moves,
    Node,
    Record,
    Row,
    Rules,
    Search,
)
from optworkers.counterfactual.search.tree import PROVED, RUNNING, advance
from optworkers.counterfactual.wiring import copy_into, feed_inputs, forward, step

STOPPED = 3  # by a limit; the other outcomes are those of `advance`

# A reach only words a message, so it gets a fixed effort, the same on every machine.
REACH_ROUNDS = 400
REACH_GAP = 1e-4
LARGEST_SHORTFALL = 1e9

_clock_gettime = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.uintp))
_MONOTONIC = time.CLOCK_MONOTONIC


class Batch(NamedTuple):
    rows: Floats
    low: Floats
    high: Floats
    floor: Floats
    top: Floats
    tolerance: Floats
    limit: Floats  # seconds
    excluded: Flags
    # Filled by the search. When seeking the reach, costs and bounds are distances in score.
    answer: Floats
    cost: Floats
    lower_bound: Floats
    outcome: Ints
    seconds: Floats
    rounds: Ints
    clock: Ints  # where the system writes the time
    progress: Record


@step
def _now(clock: Ints) -> float:
    _clock_gettime(_MONOTONIC, clock.ctypes.data)
    return clock[0] + 1e-9 * clock[1]


@kernel(_nrt=False)
def search_rows(search: Search, batch: Batch, pause_after: float, stop_after: float) -> None:
    """Work on the batch from where the last call left it.

    Returns within a row after `pause_after` seconds, and between rows after `stop_after`.
    """
    progress, goal = batch.progress, search.row.goal
    began = now = _now(batch.clock)
    while progress.row < len(batch.rows):
        task = progress.row
        if not progress.is_within_row:
            if task > 0 and now - began >= stop_after:
                return
            progress.is_within_row, progress.row_began = True, now
            batch.outcome[task] = _begin_row(search, batch, task)
        while batch.outcome[task] == RUNNING:
            batch.outcome[task] = advance(search)
            now = _now(batch.clock)
            if batch.outcome[task] == RUNNING:
                if (
                    progress.seeks_reach and goal.rounds >= REACH_ROUNDS
                ) or now - progress.row_began >= batch.limit[task]:
                    batch.outcome[task] = STOPPED
                elif now - began >= pause_after:
                    return
        _write_answer(search, batch, task)
        progress.row, progress.is_within_row = task + 1, False
        batch.seconds[task], batch.rounds[task] = now - progress.row_began, goal.rounds
        if now - began >= pause_after:
            return


@step
def _begin_row(search: Search, batch: Batch, task: int) -> int:
    wiring, work, rules, moves, row, node, cuts, tableau, _, _, _ = search
    goal, at, seeks_reach = row.goal, node.at, batch.progress.seeks_reach
    goal.best_cost, goal.rounds, goal.nodes = np.inf, 0, 0
    goal.failed_repairs, goal.next_repair, goal.enclosed_node = 0, 0, -1
    goal.floor, goal.top, goal.tolerance = batch.floor[task], batch.top[task], batch.tolerance[task]
    goal.shortfall_unit, goal.n_excluded = 0.0, batch.excluded.shape[1]
    if not (goal.floor <= goal.top and goal.floor < np.inf and goal.top > -np.inf):
        return PROVED
    if not _force_inside(
        rules, row, batch.rows[task], batch.low[task], batch.high[task], batch.excluded[task]
    ):
        return PROVED
    _encode(rules, row.start, row.inputs)
    feed_inputs(wiring, work, row.inputs, row.levels)
    _list_moves(rules, moves, row, node, batch.rows[task], batch.low[task], batch.high[task])
    _shift_constraints(rules, moves, row, node)

    peaks_at_vertex = goal.top == np.inf and goal.is_convex
    goal.gap, goal.partials = rules.limits.gap, rules.limits.partials if peaks_at_vertex else -1
    moves.cost[COUNT], moves.cost[SHORTFALL] = rules.limits.sparsity, 0.0
    if seeks_reach:
        copy_into(work.levels, row.levels)
        score = forward(wiring, work)
        goal.shortfall_unit = max(goal.floor - score, score - goal.top, 1e3 * goal.tolerance)
        goal.gap, goal.fixed_cost, goal.partials = REACH_GAP, 0.0, max(goal.partials - 1, -1)
        for variable in range(len(moves.cost)):
            moves.cost[variable] = variable == SHORTFALL
        node.high[SHORTFALL] = LARGEST_SHORTFALL
    dearest = goal.fixed_cost
    for variable in node.live[: at.n_live]:
        dearest += moves.cost[variable] * node.high[variable]
    goal.cutoff = min(1.001 * dearest + 1e-9, batch.progress.ceiling)
    at.bound, at.open_bound, at.rate = goal.fixed_cost, np.inf, 0.0
    at.rounds, at.stack_top, cuts.size.count, cuts.size.shared = 0, 0, 0, 0
    start_tableau(tableau, node, moves.cost)
    return RUNNING


@step
def _force_inside(
    rules: Rules, row: Row, values: Floats, low: Floats, high: Floats, excluded: Flags
) -> bool:
    """Set the start, and charge the changes that it takes. False if the rules forbid them."""
    goal, forced, distance, is_possible = row.goal, 0, 0.0, True
    for feature in range(len(values)):
        row.start[feature] = min(max(values[feature], low[feature]), high[feature])
        forced += row.start[feature] != values[feature]
        distance += rules.price[feature] * abs(row.start[feature] - values[feature])
        is_possible &= low[feature] <= high[feature]
    goal.fixed_cost = distance + rules.limits.sparsity * forced
    goal.most_changes = rules.limits.max_changes - forced
    for which in range(len(excluded)):
        copy_into(row.excluded[which], excluded[which])
        row.allowance[which] = -1
        for feature in range(len(values)):
            row.allowance[which] += (
                excluded[which, feature] and row.start[feature] == values[feature]
            )
        is_possible &= row.allowance[which] >= 0
    return is_possible and goal.most_changes >= 0


@step
def _column_of_level(rules: Rules, feature: int, level: float, no_column: int) -> int:
    if level < rules.first_level[feature]:
        return no_column
    return rules.first_column[feature] + int(level)


@step
def _encode(rules: Rules, values: Floats, inputs: Floats) -> None:
    for column in range(len(inputs)):
        inputs[column] = 0.0
    for feature in range(len(values)):
        if rules.first_level[feature] < 0:
            inputs[rules.first_column[feature]] = values[feature]
        else:
            inputs[_column_of_level(rules, feature, values[feature], len(inputs) - 1)] = 1.0


@step
def _list_moves(
    rules: Rules, moves: Moves, row: Row, node: Node, values: Floats, low: Floats, high: Floats
) -> None:
    """Make live each move that has room."""
    counts_changes = rules.limits.sparsity > 0 or row.goal.n_excluded > 0
    counts_changes |= rules.limits.max_changes < len(values)
    count, no_column = FIRST_MOVE, len(row.inputs) - 1
    for move in range(FIRST_MOVE, len(moves.feature)):
        feature, heading = moves.feature[move], moves.heading[move]
        start, size = row.start[feature], rules.column_sizes[moves.column[move]]
        if heading == 0:
            room, moves.unit[move] = 0.0 if moves.level[move] == start else 1.0, 1.0
            moves.vacated[move] = _column_of_level(rules, feature, start, no_column)
            size += rules.column_sizes[moves.vacated[move]]
        else:
            room = high[feature] - start if heading > 0 else start - low[feature]
            moves.unit[move] = heading if moves.whole[move] else heading * room
        moves.cost[move] = rules.price[feature] * abs(moves.unit[move])
        moves.size[move] = size * abs(moves.unit[move])
        moves.counted[move] = counts_changes and start == values[feature]
        node.low[move], node.high[move] = 0.0, room if moves.whole[move] else 1.0
        node.value[move], node.state[move] = 0.0, UNDECIDED
        node.live[count] = move
        count += room > 0
    node.at.n_live = count
    for variable in (COUNT, SHORTFALL):
        node.low[variable] = node.high[variable] = node.value[variable] = 0.0
        node.live[variable], node.state[variable] = variable, ON
    node.high[COUNT] = row.goal.most_changes


@step
def _shift_constraints(rules: Rules, moves: Moves, row: Row, node: Node) -> None:
    for constraint in range(len(rules.least)):
        terms, total, magnitude = rules.terms[constraint], 0.0, 0.0
        for feature in range(len(terms)):
            term = terms[feature] * row.start[feature]
            total, magnitude = total + term, magnitude + abs(term)
        row.least[constraint], row.magnitude[constraint] = (
            rules.least[constraint] - total,
            magnitude,
        )
        for move in node.live[FIRST_MOVE : node.at.n_live]:
            row.terms[constraint, move] = terms[moves.feature[move]] * moves.unit[move]


@step
def _write_answer(search: Search, batch: Batch, task: int) -> None:
    moves, row, at, goal = search.moves, search.row, search.node.at, search.row.goal
    found, scale = goal.best_cost < np.inf, goal.shortfall_unit or 1.0
    bound = goal.cutoff if found else np.inf
    if batch.outcome[task] != PROVED:
        bound = min(bound, at.bound, at.open_bound)
    batch.cost[task], batch.lower_bound[task] = goal.best_cost * scale, bound * scale
    answer, low, high = batch.answer[task], batch.low[task], batch.high[task]
    for feature in range(len(answer)):
        answer[feature] = row.start[feature] if found else np.nan
    for move in range(FIRST_MOVE, len(row.best) * found):
        amount, feature = row.best[move], moves.feature[move]
        if amount == 0:
            continue
        if moves.heading[move] == 0:
            answer[feature] = moves.level[move]
        elif amount == 1 and not moves.whole[move]:
            answer[feature] = high[feature] if moves.heading[move] > 0 else low[feature]
        else:
            moved = answer[feature] + moves.unit[move] * amount
            answer[feature] = min(max(moved, low[feature]), high[feature])
