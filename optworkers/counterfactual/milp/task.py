"""One row's problem, restated over moves.

A move is one way to change one feature: up, down, or to one other level. Its amount is at least
zero, in the feature's own units, and a feature uses at most one of its moves.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from optworkers.arrays import Flags, Floats, Ints
from optworkers.counterfactual.network import Network
from optworkers.counterfactual.problem import Categorical, Problem
from optworkers.counterfactual.wiring import OUTPUT, Wiring, aligned_zeros

# How far a score or a constraint may miss its edge, relative to the terms that make it up.
TOLERANCE = 1e-12


class Moves(NamedTuple):
    """Sorted by feature."""

    feature: Ints
    step: Floats  # what one unit adds to the feature
    room: Floats
    price: Floats  # per unit
    whole: Flags
    forced: Flags  # the feature starts out of bounds, so it changes whatever the amount


class Rules(NamedTuple):
    """`terms . amounts >= least`, and at most `limits` moves in use from each group."""

    terms: Floats
    least: Floats
    tolerance: Floats
    groups: Flags  # (groups, moves); the first holds every move that counts as a change
    limits: Ints


class Task(NamedTuple):
    wiring: Wiring  # of the network with the amounts as its inputs
    moves: Moves
    rules: Rules
    base: Floats  # the row, moved into its box
    base_cost: float  # the distance of that move
    fee: float  # for each move in use
    floor: float
    top: float
    tolerance: float  # on the score


def make_task(
    problem: Problem, row: Floats, floor: float, top: float, excluded: Sequence[Collection[int]]
) -> Task | None:
    """None if some feature has no allowed value."""
    low, high = (side[0] for side in problem.box(row[None]))
    if (low > high).any():
        return None
    shared = _shared_by_rows(problem)
    base = np.clip(row, low, high)
    moves, chosen = _moves(problem, shared, row, base, low, high)
    inputs = problem.encode(base[None])[0]
    wiring = problem.network.wiring
    bias = wiring.bias + inputs @ wiring.from_inputs[:-1]
    direct = aligned_zeros(len(chosen) + 1, len(bias))
    is_switch = problem.is_categorical[moves.feature]
    signs = np.where(is_switch, 1, moves.step)[:, None]
    np.multiply(wiring.from_inputs[shared.input[chosen]], signs, out=direct[:-1])
    if is_switch.any():
        own = np.flatnonzero(shared.level == base[shared.feature])
        own_of_move = own[np.searchsorted(shared.feature[own], moves.feature[is_switch])]
        direct[np.flatnonzero(is_switch)] -= wiring.from_inputs[shared.input[own_of_move]]
    edges = [abs(edge) for edge in (floor, top) if np.isfinite(edge)]
    size = min(edges, default=0) + shared.constant_size + np.abs(inputs) @ shared.input_sizes
    return Task(
        wiring._replace(from_inputs=direct, bias=bias),
        moves,
        _rules(problem, moves, base, excluded),
        base,
        float(np.abs(base - row) @ problem.prices),
        float(problem.sparsity),
        float(floor),
        float(top),
        float(TOLERANCE * size),
    )


def answer_of(problem: Problem, task: Task, row: Floats, amounts: Floats) -> Floats:
    moved = task.base + np.bincount(task.moves.feature, task.moves.step * amounts, len(row))
    low, high = (side[0] for side in problem.box(row[None]))
    return np.where(problem.is_categorical, moved, np.clip(moved, low, high))


def amounts_of(problem: Problem, task: Task, answer: Floats) -> Floats:
    moves = task.moves
    units = (answer - task.base)[moves.feature] / moves.step
    return np.where(problem.is_categorical[moves.feature], units == 1, np.maximum(units, 0))


def with_shortfall(task: Task, sign: float, goal: float, room: float) -> Task:
    """The task whose least cost is how far the score must stay from a goal above or below it.

    All moves are free, and one more adds `sign` straight to the score at a price of one.
    """
    moves, rules = task.moves, task.rules
    direct = aligned_zeros(len(moves.room) + 2, len(task.wiring.bias))
    direct[:-1], direct[-2, OUTPUT] = task.wiring.from_inputs, sign
    free = moves._replace(price=np.zeros_like(moves.price))
    shortfall = (len(task.base), 1.0, room, 1.0, False, False)
    one_more = ((0, 0), (0, 1))
    return task._replace(
        wiring=task.wiring._replace(from_inputs=direct),
        moves=Moves(*map(np.append, free, shortfall)),
        rules=rules._replace(
            terms=np.pad(rules.terms, one_more), groups=np.pad(rules.groups, one_more)
        ),
        base_cost=0.0,
        fee=0.0,
        floor=goal if sign > 0 else -np.inf,
        top=goal if sign < 0 else np.inf,
    )


class _Shared(NamedTuple):
    """Each possible move: both directions, or every level."""

    feature: Ints
    direction: Floats  # 0 for a level
    level: Floats  # NaN for a direction
    input: Ints  # -1, the wiring's row of zeros, for a dropped first level
    is_allowed: Flags
    input_sizes: Floats  # with the next, about how large the terms behind the score are
    constant_size: float


@lru_cache(maxsize=4)
def _shared_by_rows(problem: Problem) -> _Shared:
    table: list[tuple[int, float, float, int, bool]] = []
    for position, feature in enumerate(problem.features):
        first = int(problem.first_inputs[position])
        if isinstance(feature, Categorical):
            destinations = set(feature.destinations)
            for level in range(len(feature.levels)):
                column = first + level - feature.drop_first if level >= feature.drop_first else -1
                table.append((position, 0.0, float(level), column, level in destinations))
        else:
            table += [(position, direction, np.nan, first, True) for direction in (1.0, -1.0)]
    features, directions, levels, inputs, allowed = map(np.array, zip(*table, strict=True))
    return _Shared(features, directions, levels, inputs, allowed, *_term_sizes(problem.network))


def _term_sizes(network: Network) -> tuple[Floats, float]:
    squares, constant_size = network.output.weights[0] ** 2, abs(network.output.bias[0])
    for weights, bias in reversed(network.hidden):
        own = squares[weights.shape[1] :]
        constant_size += np.abs(bias) @ np.sqrt(own)
        squares = squares[: weights.shape[1]] + own @ weights**2
    return np.sqrt(squares), float(constant_size)


def _moves(
    problem: Problem, shared: _Shared, row: Floats, base: Floats, low: Floats, high: Floats
) -> tuple[Moves, Ints]:
    """The moves that this row has, and their places among the possible ones."""
    feature, is_level = shared.feature, shared.direction == 0
    step = np.where(is_level, shared.level - base[feature], shared.direction)
    room = np.where(step > 0, (high - base)[feature], (base - low)[feature])
    room = np.where(is_level, shared.is_allowed & (step != 0), room)
    forced = (base - row)[feature] * step > 0
    whole = is_level | problem.is_integer[feature]
    chosen = np.flatnonzero((room > 0) | forced)
    columns: list[np.ndarray] = [feature, step, room, problem.prices[feature], whole, forced]
    return Moves(*(column[chosen] for column in columns)), chosen


def _rules(
    problem: Problem, moves: Moves, base: Floats, excluded: Sequence[Collection[int]]
) -> Rules:
    terms, least, tolerance = [], [], []
    for constraint in problem.constraints:
        for sign, edge in ((1, constraint.low), (-1, constraint.high)):
            if np.isfinite(edge):
                terms.append(sign * constraint.terms[moves.feature] * moves.step)
                least.append(sign * (edge - constraint.terms @ base))
                tolerance.append(TOLERANCE * (abs(edge) + np.abs(constraint.terms) @ np.abs(base)))
    groups = [np.ones(len(moves.feature), np.bool_)]
    limits = [len(base) if problem.max_changes is None else problem.max_changes]
    for features in excluded:
        groups.append(np.isin(moves.feature, list(features)))
        limits.append(len(features) - 1)
    for position in np.unique(moves.feature[problem.is_categorical[moves.feature]]):
        groups.append(moves.feature == position)
        limits.append(1)
    return Rules(
        np.array(terms, np.float64).reshape(len(terms), len(moves.feature)),
        np.array(least, np.float64),
        np.array(tolerance, np.float64),
        np.array(groups),
        np.array(limits, np.int64),
    )
