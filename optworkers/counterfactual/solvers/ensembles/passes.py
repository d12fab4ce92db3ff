"""Takes the search through a batch of rows, one node at a time, so that it can pause anywhere."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.clock import now
from optworkers._jit.decorators import inline, inline_ir, noalloc_kernel, subroutine
from optworkers._util.arrays import Floats, Ints, Record
from optworkers.counterfactual.problem import Instances, Limits
from optworkers.counterfactual.problem.moves import listed_cost
from optworkers.counterfactual.problem.prices import SwitchCosts
from optworkers.counterfactual.solvers.backend import Attempts, Stop
from optworkers.counterfactual.solvers.ensembles.boxes import (
    find_literal,
    freeze,
    mirror,
    require_value,
)
from optworkers.counterfactual.solvers.ensembles.nodes import visit
from optworkers.counterfactual.solvers.ensembles.planning import (
    POLISH,
    PROOF,
    choose_method,
    plan_pass,
    should_give_up,
)
from optworkers.counterfactual.solvers.ensembles.slots import SAVED_WORDS
from optworkers.counterfactual.solvers.ensembles.state import (
    BinBox,
    BinSearch,
    Factual,
    Grid,
    Rules,
)

FINISHED, TIME_LIMIT = Stop.FINISHED.value, Stop.TIME_LIMIT.value
WORK_LIMIT = Stop.WORK_LIMIT.value
RUNNING = -1
BETWEEN_PASSES = -1  # as the depth
# The first ceiling buys one short move: this many times the least fee for a change, or if there is
# none, this share of the price of an average feature's longest move.
FIRST_FEES, FIRST_MOVE_SHARE = 1.1, 0.01
LATE_SHARE = 0.1  # of its time, after which a row must have an answer before all else


class RowQueue(NamedTuple):
    instances: Instances
    attempts: Attempts
    row: Factual
    root: BinBox
    clock: Ints


@noalloc_kernel
def search_rows(search: BinSearch, batch: RowQueue, pause: float, deadline: float) -> None:
    """Work on the batch from where the last call left it.

    Returns within a row at the time `pause`, and between rows at the `deadline`.
    """
    status, attempts, row = search.status, batch.attempts, batch.row
    last = now(batch.clock)
    while status.position < len(attempts.found):
        at = status.position
        if not status.is_within_row:
            if at and last >= deadline:
                return
            _begin_row(search, batch)
        stop = _advance(search, row, batch.root)
        time = now(batch.clock)
        attempts.seconds[at] += time - last
        last = time
        status.is_late = attempts.seconds[at] >= LATE_SHARE * batch.instances.seconds[at]
        if stop == RUNNING and attempts.seconds[at] >= batch.instances.seconds[at]:
            stop = TIME_LIMIT
        if stop != RUNNING:
            _end_row(status, search.answer, batch, stop)
        if time >= pause:
            return


@inline_ir
def _end_row(status: Record, answer: Floats, batch: RowQueue, stop: int) -> None:
    attempts, at = batch.attempts, status.position
    attempts.found[at] = status.best_cost < batch.instances.ceiling[at]
    for feature, value in enumerate(answer):
        if attempts.found[at] and not batch.row.is_empty[feature]:
            attempts.answers[at, feature] = value + 0.0
    attempts.lower_bound[at] = min(status.lower_bound, status.doubt)
    is_doubtful = stop == FINISHED and status.doubt < status.lower_bound
    attempts.stop[at] = status.doubt_stop if is_doubtful else stop
    status.position, status.is_within_row = at + 1, False


@subroutine
def _begin_row(search: BinSearch, batch: RowQueue) -> None:
    grid, status, row, root = search.grid, search.status, batch.row, batch.root
    instances, limits, at = batch.instances, batch.instances.limits, status.position
    prices, line = limits.prices, limits.prices.line[at]
    status.dearest, least_fee = 0.0, np.inf
    for feature in range(len(row.fees)):
        row.is_empty[feature] = is_empty = np.isnan(limits.rows[at, feature])
        up, down = 2 * feature, 2 * feature + 1
        row.rates[up], row.rates[down] = (
            prices.rates[line, feature, 0],
            prices.rates[line, feature, 1],
        )
        row.fees[feature] = fee = prices.fees[line, feature]
        root.least[up] = root.least[down] = -np.inf
        root.held[up], root.held[down] = grid.side_start[up], grid.side_start[down]
        for side, sign, ends in ((up, 1.0, limits.low), (down, -1.0, limits.high)):
            row.own[side] = 0.0 if is_empty else sign * limits.rows[at, feature]
            row.own_literal[side] = find_literal(grid, side, row.own[side])
            require_value(grid, row, root, side, 0.0 if is_empty else sign * ends[at, feature])
        rise, fall = _furthest_useful(grid, row, root, up), _furthest_useful(grid, row, root, down)
        least, most = 0.0, max(row.rates[up] * rise, row.rates[down] * fall)
        if grid.traits[feature].is_listed:
            least, most = _list_switches(grid, row, limits.prices.switches, line, feature)
        if rise or fall:
            status.dearest += fee + most
            least_fee = min(least_fee, fee + least or np.inf)
        for excluded in range(len(row.excluded)):
            row.excluded[excluded, feature] = instances.excluded[at, excluded, feature]
    for score in range(len(row.lower)):
        row.lower[score] = instances.lower[at, score] - instances.tolerance[at, score]
        row.upper[score] = instances.upper[at, score] + instances.tolerance[at, score]
    _load_rules(search.rules, limits, at)
    status.best_cost, status.lower_bound = instances.ceiling[at], instances.known_bound[at]
    status.doubt, status.depth, status.is_within_row = np.inf, BETWEEN_PASSES, True
    status.work = status.work_before = status.last_proof_work = status.probe_work = status.nodes = 0
    status.kind, status.probe_ceiling = PROOF, 0.0
    status.is_late = status.has_multipliers = False
    one_move = FIRST_MOVE_SHARE * status.dearest / len(row.fees)
    status.first_ceiling = FIRST_FEES * least_fee if least_fee < np.inf else one_move


@inline
def _list_switches(
    grid: Grid, row: Factual, switches: SwitchCosts, line: int, feature: int
) -> tuple[float, float]:
    """Price each level of a listed category. Returns the least and the most of any switch."""
    side, least, most = 2 * feature, np.inf, 0.0
    for literal in range(grid.side_start[side], grid.side_start[side + 1]):
        level, cost = literal - grid.side_start[side], 0.0
        if level != row.own[side]:
            cost = listed_cost(switches, line, feature, row.own[side], level)
            least, most = min(least, cost), max(most, cost if cost < np.inf else 0.0)
        row.switch_costs[literal] = row.switch_costs[mirror(grid, side, literal)] = cost
    return least, most


@inline
def _load_rules(rules: Rules, limits: Limits, at: int) -> None:
    for constraint in range(limits.least.shape[1]):
        rules.need[2 * constraint] = limits.least[at, constraint]
        rules.need[2 * constraint + 1] = -limits.most[at, constraint]
    for place, factor in enumerate(limits.factors[at]):
        for way, term in enumerate(rules.varying[place]):
            rules.side[term] = (rules.side[term] & ~1) + (way ^ (factor < 0))
            rules.weight[term] = abs(factor)


@inline
def _furthest_useful(grid: Grid, row: Factual, root: BinBox, side: int) -> float:
    """How far a move along a side can go before the trees stop caring."""
    last_bin = grid.entry[grid.side_start[side + 1] - 1]
    distance = min(last_bin, -root.least[side ^ 1]) - row.own[side]
    return min(max(distance, 0.0), grid.traits[side >> 1].span)


@inline_ir
def _advance(search: BinSearch, row: Factual, root: BinBox) -> int:
    """Visit one node."""
    status, stack = search.status, search.stack
    parent = status.depth
    if parent == BETWEEN_PASSES:
        if status.lower_bound >= status.best_cost * (1 - status.gap):
            return FINISHED
        plan_pass(status)
        depth, source, is_open = 0, root, True
        for side in range(len(root.held)):
            stack.listed[0, side] = search.grid.side_start[side]
    else:
        frame = stack.frames[parent]
        depth = parent if frame.is_far_done else parent + 1
        source = BinBox(stack.least[parent], stack.held[parent])
        words = frame.saved + (1 + SAVED_WORDS) * (frame.end - frame.start)
        if depth == len(stack.frames) or words > len(search.leaves.words):
            return WORK_LIMIT
    box = BinBox(stack.least[depth], stack.held[depth])
    for side in range(len(root.held)):
        box.least[side], box.held[side] = source.least[side], source.held[side]
    if parent != BETWEEN_PASSES:
        frame = stack.frames[parent]
        side, value = (frame.side ^ 1, frame.near) if frame.is_far_done else (frame.side, frame.far)
        frame.is_far_done = True
        is_open = require_value(search.grid, row, box, side, value)
    elif status.kind == POLISH:
        for feature, value in enumerate(search.answer):
            if value == row.own[2 * feature]:
                freeze(row, box, feature)

    status.work += len(root.held)
    choose_method(status)
    if status.is_hard and not status.has_multipliers:
        search.relaxation.stored[:], status.has_multipliers = 0, True
    status.depth = depth if is_open and visit(search, row, depth, parent) else depth - 1
    if status.depth == BETWEEN_PASSES and status.kind != POLISH:
        status.lower_bound = max(status.lower_bound, status.cutoff)
    elif should_give_up(status):
        status.depth = BETWEEN_PASSES
    return WORK_LIMIT if status.work > status.most_work else RUNNING
