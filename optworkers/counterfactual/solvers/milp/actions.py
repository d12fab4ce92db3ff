"""One row's action space, as columns and rows of a program."""

from collections.abc import Callable

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.problem import ActionSpace, Limits
from optworkers.counterfactual.problem.moves import (
    SWITCH,
    Moves,
    effects,
    list_moves,
    offers,
)
from optworkers.counterfactual.solvers.milp.program import Linear, Program


class Actions:
    """The moves that a row can make for at most `budget`: an amount and an indicator for each."""

    def __init__(
        self, program: Program, space: ActionSpace, limits: Limits, excluded: Flags, budget: float
    ) -> None:
        """`limits` holds the one row."""
        self.space, self.limits, self.row, self.budget = space, limits, limits.rows[0], budget
        # Whether to leave out the values that lie on a tree's threshold, and whether there are any.
        self.keeps_clear, self.has_passed_over = True, False
        self.can_be_pinned = space.can_be_pinned
        # Each takes the columns' values, and mends the answer in place.
        self.adjustments: list[Callable[[Floats, Floats], None]] = []
        moves, box = list_moves(space, cuts_continuous=True), _affordable(space, limits, budget)
        _, _, furthest, price, fee = terms = np.array(offers(moves, box))[:, 0]
        is_open = (furthest > 0) & (fee + price * (moves.sense == SWITCH) <= budget)
        self.moves = Moves._make(values[is_open] for values in moves)
        self.shift, self.nearest, self.furthest, self.price, self.fee = terms[:, is_open]
        feature, ones = self.moves.feature, np.ones(is_open.sum())
        self.counts = space.counts[feature] & (space.max_changes is not None)

        is_free = (np.bincount(feature, self.nearest)[feature] == 0) & (self.fee == 0)
        is_free &= ~self.counts & ~excluded[:, feature].any(axis=0)
        self.amounts = program.add_columns(self.furthest, self.price)
        self.indicators = program.add_columns(ones, self.fee, ~is_free)
        program.add_switches(self.amounts[~is_free], self.indicators[~is_free], True)
        self._add_jumps(program)

        program.add_sparse_rows(len(self.row), -np.inf, 1, feature, self.indicators, ones)
        groups = np.vstack([excluded[:, feature], self.counts])
        places = np.append(excluded.sum(axis=1) - 1, space.max_changes or 0)
        program.add_rows(-np.inf, places, (self.indicators, groups.astype(float)))
        terms = space.input_terms_of(limits, 0)
        changes = Linear(self.amounts, effects(self.moves, self.row, terms), np.zeros(len(terms)))
        slack = 1e-16 * np.abs(terms) @ np.abs(space.encode(limits.rows)[0])
        program.require(changes, limits.least[0] - slack, limits.most[0] + slack)

    def answer(self, values: Floats) -> Floats:
        feature, amounts = self.moves.feature, values[self.amounts]
        changes = np.bincount(feature, self.shift * amounts, len(self.row))
        answer = np.clip(self.row + changes, self.limits.low[0], self.limits.high[0])
        is_made = (values[self.indicators] > 0.5) & (self.shift * changes[feature] > 0)
        ends = self.moves.lowest[is_made], self.moves.highest[is_made]
        answer[feature[is_made]] = np.clip(answer[feature[is_made]], *ends)
        for adjust in self.adjustments:
            adjust(values, answer)
        return self.space.snap(self.row[None], answer[None])[0]

    def _add_jumps(self, program: Program) -> None:
        """An amount that cannot be small is its nearest value, and some steps on top of that."""
        jumps = np.flatnonzero(self.nearest > 0)
        is_stepped = self.moves.step[jumps] > 0
        units = np.where(is_stepped, self.moves.step[jumps], 1)
        spans = (self.furthest - self.nearest)[jumps] / units
        further = program.add_columns(np.where(is_stepped, np.rint(spans), spans), 0, is_stepped)
        parts = (self.indicators[jumps], self.nearest[jumps]), (further, units)
        program.add_rows(0, 0, *parts, (self.amounts[jumps], -np.ones(len(jumps))))
        program.note_conditioning(spans[is_stepped] / 10)


def _affordable(space: ActionSpace, limits: Limits, budget: float) -> Limits:
    prices = limits.prices
    rates, left = np.array([prices.up, prices.down]), (budget - prices.fee).clip(min=0)
    reaches = np.divide(left, rates, out=np.full_like(rates, np.inf), where=rates > 0)
    up, down = (space.narrowed(limits, reach) for reach in reaches)
    return limits._replace(low=down.low, high=up.high)
