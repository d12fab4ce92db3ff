"""The table of moves: every single change that an action space has, and its terms for a row.

A move takes a number one way, within one run of values between missing codes, or switches a
category to one level. Its amount is a distance in raw units, and 1 for a switch. The moves of a
feature are neighbours, and an answer makes at most one of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import inline, noalloc_kernel
from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.problem import steps
from optworkers.counterfactual.problem.action_space import ActionSpace, Limits
from optworkers.counterfactual.problem.prices import UNLISTED, SwitchCosts

SWITCH = 0  # as the sense of a move

nearest_multiple, multiple_from = inline(steps.nearest_multiple), inline(steps.multiple_from)


class Moves(NamedTuple):
    """What the rows share."""

    feature: Ints
    sense: Ints  # 1 up, -1 down, or `SWITCH`
    lowest: Floats  # the values on which it may end; both are the level of a switch
    highest: Floats
    column: Ints  # the input of an encoded row that it adds to
    step: Floats  # 0 if it is continuous
    numerator: Floats
    denominator: Floats


class Offers(NamedTuple):
    """The terms of each move for each row, as (rows, moves). It costs `fee + price * amount`."""

    shift: Floats  # what one unit of the amount adds to the feature
    # The amount is 0, or from one of these to the other. Both are 0 if the row cannot make it.
    nearest: Floats
    furthest: Floats
    price: Floats
    fee: Floats


def list_moves(space: ActionSpace, cuts_continuous: bool = False) -> Moves:
    """Codes cut only the numbers that have a step, unless they are asked to cut all."""
    features = range(len(space.features))
    listed = [(at, *move) for at in features for move in _moves_of(space, at, cuts_continuous)]
    table = np.reshape(listed, (-1, 4)).T.astype(float, order="C")
    (feature, sense), (lowest, highest) = table[:2].astype(np.int64), table[2:]
    column = space.first_inputs[feature] + np.where(sense == SWITCH, lowest, 0).astype(np.int64)
    ratios = space.step_ratios.take(feature, axis=1)
    return Moves(feature, sense, lowest, highest, column, space.steps[feature], *ratios)


def offers(moves: Moves, limits: Limits) -> Offers:
    table = np.empty((len(Offers._fields), len(limits.rows), len(moves.feature)))
    _fill_offers(moves, limits, table)
    return Offers(*table)


@inline
def offer(
    moves: Moves, limits: Limits, row: int, move: int
) -> tuple[float, float, float, float, float]:
    """One entry of each of the `Offers`."""
    feature, sense, prices = moves.feature[move], float(moves.sense[move]), limits.prices
    own, line = limits.rows[row, feature], prices.line[row]
    low = max(moves.lowest[move], limits.low[row, feature])
    high = min(moves.highest[move], limits.high[row, feature])
    if sense == SWITCH:
        shift, nearest, furthest = moves.lowest[move] - own, 1.0, 1.0
        is_possible, price = low <= high and abs(shift) > 0, 0.0
        if is_possible:
            price = listed_cost(prices.switches, line, feature, own, low)
            distance = min(abs(shift), prices.span[feature])
            price += distance * prices.rates[line, feature, int(shift < 0)]
            is_possible = price < np.inf
    else:
        start, end = (low, high) if sense > 0 else (-high, -low)
        own, shift, price = sense * own, sense, prices.rates[line, feature, int(sense < 0)]
        if moves.step[move] and start <= own:
            start = multiple_from(
                np.nextafter(own, np.inf), moves.numerator[move], moves.denominator[move]
            )
        nearest, furthest = max(start - own, 0.0), end - own
        is_possible = nearest <= furthest and furthest > 0
    if not is_possible:
        return sense, 0.0, 0.0, 0.0, prices.fees[line, feature]
    return shift, nearest, furthest, price, prices.fees[line, feature]


@inline
def listed_cost(
    switches: SwitchCosts, line: int, feature: int, source: float, level: float
) -> float:
    """Of a switch; 0 if the feature has no price list."""
    start = switches.start[feature]
    if start == UNLISTED:
        return 0.0
    start += switches.line_stride[feature] * line
    return switches.costs[start + switches.stride[feature] * int(source) + int(level)]


def effects(moves: Moves, row: Floats, weights: Floats) -> Floats:
    """What one unit of each move adds to some linear functions of the encoded row.

    The weights are (functions, inputs), such as `ActionSpace.input_terms`.
    """
    is_switch = moves.sense == SWITCH
    shifts = np.where(is_switch, moves.lowest - np.nan_to_num(row[moves.feature]), 0)
    joined, vacated = weights[:, moves.column], weights[:, moves.column - shifts.astype(np.int64)]
    return np.where(is_switch, joined - vacated, moves.sense * joined)


def apply_moves(moves: Moves, limits: Limits, amounts: Floats) -> Floats:
    """The answers that make these amounts, as (rows, moves), of the moves."""
    answers, (row, move) = limits.rows.copy(), np.nonzero(amounts)
    cells = row, moves.feature[move]
    values = answers[cells] + moves.sense[move] * amounts[row, move]
    on_steps = steps.nearest_multiple(values, moves.numerator[move], moves.denominator[move])
    values = np.where(moves.step[move] > 0, on_steps, values)
    values = values.clip(moves.lowest[move], moves.highest[move])
    answers[cells] = values.clip(limits.low[cells], limits.high[cells])
    return answers


def _moves_of(
    space: ActionSpace, at: int, cuts_continuous: bool
) -> Iterator[tuple[float, float, float]]:
    """Each move's sense, and the lowest and highest value on which it may end."""
    feature = space.features[at]
    if feature.levels:
        yield from ((SWITCH, level, level) for level in feature.destinations)
    elif not feature.immutable:
        senses = {"up": [1], "down": [-1], "any": [1, -1]}[feature.direction]
        runs = space.runs[at] if space.steps[at] or cuts_continuous else [(-np.inf, np.inf)]
        yield from ((sense, lowest, highest) for lowest, highest in runs for sense in senses)


@noalloc_kernel
def _fill_offers(moves: Moves, limits: Limits, table: Floats) -> None:
    for row in range(table.shape[1]):
        for move in range(table.shape[2]):
            for field, value in enumerate(offer(moves, limits, row, move)):
                table[field, row, move] = value
