"""What a row may change, and at what cost.

A row is a vector with one number for each feature. A category is held as its level's position,
and an empty cell as NaN.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints, cells_where
from optworkers.counterfactual.problem.constraints import (
    CONSTRAINT_TOLERANCE,
    Constraint,
    ConstraintMatrix,
)
from optworkers.counterfactual.problem.derived import DerivedColumns
from optworkers.counterfactual.problem.features import Feature, Share
from optworkers.counterfactual.problem.prices import Prices, SwitchCosts, switch_costs
from optworkers.counterfactual.problem.steps import (
    ROUNDOFF,
    decimal_sum,
    into_runs,
    multiple_from,
    nearest_multiple,
    runs_between,
    step_ratio,
)


class Limits(NamedTuple):
    """The action space of each row. All arrays are C-ordered, with a line for each row."""

    rows: Floats
    # Each feature ends in [low, high]. That holds the row's own value, and an end is either that
    # value or one that some answer may take; of a category, the ends are positions. An empty cell
    # has NaN for both.
    low: Floats
    high: Floats
    prices: Prices
    # For each constraint, `least <= totals(limits, answers) <= most`. Either may be infinite.
    # A backend never gets a row whose `least` is above its `most`.
    least: Floats
    most: Floats
    factors: Floats  # the row's own terms, at the places that `ActionSpace.varying` lists
    max_cost: Floats  # dearer answers are of no use, which the schedule sees to

    def take(self, which: Ints | Flags | slice) -> "Limits":
        """Consecutive rows come as a view, which is safe since nothing writes to limits."""
        if not isinstance(which, slice):
            which = np.arange(len(self.rows))[which]
            if len(which) and (np.diff(which) == 1).all():
                which = slice(which[0], which[-1] + 1)
        prices = self.prices._replace(line=self.prices.line[which])
        return Limits._make(prices if isinstance(x, Prices) else x[which] for x in self)

    def free(self) -> "Limits":
        """The same moves, with nothing to pay."""
        return self._replace(prices=self.prices.free())


class _Field:
    """A value for each feature. Some may come from the row, or from a column."""

    def __init__(self, values: Sequence[float | Share | str]) -> None:
        self._varying = {at: v for at, v in enumerate(values) if isinstance(v, Share | str)}
        constants = [np.nan if at in self._varying else value for at, value in enumerate(values)]
        self._constants = np.array([constants], float)

    def of(self, rows: Floats, columns: Mapping[str, Floats]) -> Floats:
        """With one line for all rows, if none varies."""
        if not self._varying or not len(rows):
            return self._constants
        values = self._constants.repeat(len(rows), axis=0)
        for at, value in self._varying.items():
            if isinstance(value, Share):
                values[:, at] = value.fraction * np.abs(rows[:, at])
            else:
                values[:, at] = columns[value]
        return values


@dataclass(frozen=True, eq=False)
class ActionSpace:
    """Features, costs and rules. A number that may change has finite bounds."""

    features: tuple[Feature, ...]
    constraints: tuple[Constraint, ...] = ()
    sparsity: float = 0.1  # the fee for changing a feature that has no `fixed_cost`
    max_changes: int | None = None
    max_cost: float | str = np.inf
    # The constraint and the number of each term that `Limits.factors` gives. It is 0 in `terms`.
    varying: tuple[tuple[int, int], ...] = ()

    @cached_property
    def is_category(self) -> Flags:
        return np.array([bool(feature.levels) for feature in self.features])

    @cached_property
    def is_nominal(self) -> Flags:
        return np.array([bool(f.levels) and not f.ordered for f in self.features])

    @cached_property
    def is_derived(self) -> Flags:
        return np.array([feature.formula is not None for feature in self.features])

    @cached_property
    def derived(self) -> DerivedColumns:
        return DerivedColumns(self.features)

    @cached_property
    def counts(self) -> Flags:
        return np.array([feature.counts for feature in self.features])

    @cached_property
    def steps(self) -> Floats:
        """The spacing of the values that each feature may change to; 0 where it is continuous."""
        return np.array([f.step or float(f.integer or bool(f.levels)) for f in self.features])

    @cached_property
    def step_ratios(self) -> Floats:
        """The steps' numerators and denominators, in two lines."""
        return np.array([*map(step_ratio, self.steps.tolist())], float).T.copy()

    @cached_property
    def has_inexact_step(self) -> Flags:
        """Whether each feature has a step, such as 0.1, whose multiples change as float32."""
        return self.steps.astype(np.float32) != self.steps

    @cached_property
    def barred(self) -> dict[int, Floats]:
        """For some features, the values within the bounds that no answer may change to."""
        return {at: np.sort(f.missing) for at, f in enumerate(self.features) if f.missing} | {
            at: np.setdiff1d(np.arange(len(feature.levels)), feature.destinations).astype(float)
            for at, feature in enumerate(self.features)
            if feature.allowed is not None or feature.switch_cost
        }

    @cached_property
    def runs(self) -> list[Floats]:
        """For each feature, the lowest and highest value of each stretch between barred ones."""
        steps = enumerate(self.steps.tolist())
        return [runs_between(list(self.barred.get(at, ())), step) for at, step in steps]

    @cached_property
    def matrix(self) -> ConstraintMatrix:
        return ConstraintMatrix(self.constraints, self.features, self.steps, self.varying)

    @property
    def terms(self) -> Floats:
        """Of the numbers and positions, as (constraints, features). Levels are left out."""
        return self.matrix.terms

    @cached_property
    def can_be_pinned(self) -> Flags:
        """Whether a step or a constraint can hold each feature to one exact value."""
        is_varying = np.isin(np.arange(len(self.features)), [at for _, at in self.varying])
        return (self.steps > 0) | self.terms.any(axis=0) | is_varying

    @cached_property
    def input_terms(self) -> Floats:
        """The whole of each constraint, as (constraints, inputs), on an encoded row."""
        terms = np.zeros((len(self.constraints), self.n_inputs))
        for at, first in enumerate(self.first_inputs[:-1]):
            units = np.arange(len(self.features[at].levels)) if self.is_category[at] else np.ones(1)
            own = np.outer(units, self.terms[:, at]) + self.matrix.level_terms.get(at, 0)
            terms[:, first : first + len(units)] = own.T
        return terms

    def input_terms_of(self, limits: Limits, row: int) -> Floats:
        """With the row's own factors in place."""
        terms = self.input_terms.copy() if self.varying else self.input_terms
        for (constraint, feature), factor in zip(self.varying, limits.factors[row], strict=True):
            terms[constraint, self.first_inputs[feature]] = factor
        return terms

    @cached_property
    def first_inputs(self) -> Ints:
        """Where each feature begins in an encoded row, and last where the features end."""
        return np.cumsum([0, *(len(feature.levels) or 1 for feature in self.features)])

    @cached_property
    def may_be_empty(self) -> Ints:
        return np.flatnonzero([feature.may_be_empty for feature in self.features])

    @property
    def n_inputs(self) -> int:
        return int(self.first_inputs[-1]) + len(self.may_be_empty)

    def encode(self, rows: Floats) -> Floats:
        """Rows as networks take them: numbers as they are, and categories one-hot.

        An empty cell is zeros, and sets a flag. The flags come last, in the order of the features.
        """
        if self.n_inputs == len(self.features) and not self.is_category.any():
            return rows
        is_empty, firsts = np.isnan(rows), self.first_inputs[:-1]
        filled = np.where(is_empty, 0, rows)
        columns = firsts + np.where(self.is_category, filled, 0).astype(np.int64)
        inputs = np.zeros((len(rows), self.n_inputs))
        np.put_along_axis(inputs, columns, np.where(self.is_category, ~is_empty, filled), axis=1)
        inputs[:, self.first_inputs[-1] :] = is_empty[:, self.may_be_empty]
        return inputs

    def limits(self, rows: Floats, columns: Mapping[str, Floats] | None = None) -> Limits:
        """What each row may do, given its cells in the columns that the features name."""
        rows, columns = np.ascontiguousarray(rows, float), {} if columns is None else columns
        own = {name: field.of(rows, columns) for name, field in self._fields.items()}
        low = np.maximum(own["low"], decimal_sum(rows, -own["max_down"]))
        high = np.minimum(own["high"], decimal_sum(rows, own["max_up"]))
        low, high = self._inward(low, 1), self._inward(high, -1)
        np.minimum(low, rows, out=low)
        np.maximum(high, rows, out=high)
        no_amount = np.isnan(rows)
        for at, feature in enumerate(self.features if len(rows) else ()):
            if feature.missing or feature.immutable_if:
                no_amount[:, at] |= np.isin(rows[:, at], feature.missing)
                is_locked = columns[feature.immutable_if] != 0 if feature.immutable_if else False
                for ends in (low, high):
                    np.copyto(ends[:, at], rows[:, at], where=no_amount[:, at] | is_locked)
        prices, sides = self._prices(len(rows), own), self.matrix.sides(rows, no_amount)
        factors = np.zeros((len(rows), len(self.varying)))
        max_cost = np.full(len(rows), own["max_cost"][:, 0])
        return Limits(rows, low, high, prices, *sides, factors, max_cost)

    def narrowed(self, limits: Limits, reaches: Floats) -> Limits:
        """The same limits, but with every allowed value further than its reach left out."""
        rows = limits.rows
        reaches = np.where(self.is_nominal, np.inf, reaches)
        low = self._inward(np.maximum(limits.low, rows - reaches), 1)
        high = self._inward(np.minimum(limits.high, rows + reaches), -1)
        low, high = np.clip(low, limits.low, rows), np.clip(high, rows, limits.high)
        return limits._replace(low=low, high=high)

    def moved(self, rows: Floats, answers: Floats) -> Flags:
        """Which cells each answer changes, apart from those that follow."""
        return changed(rows, answers) & ~self.is_derived

    def completed(self, rows: Floats, answers: Floats) -> Floats:
        return self.derived.completed(rows, answers)

    def cost(self, limits: Limits, answers: Floats) -> Floats:
        """Infinite for an answer that makes a switch which its price list lacks."""
        cells = cells_where(changed(limits.rows, answers))
        costs = limits.prices.of_changes(*cells, limits.rows[cells], answers[cells])
        return np.bincount(cells[0], costs, minlength=len(answers)).astype(float)

    def allows(self, limits: Limits, answers: Floats) -> Flags:
        """Whether each answer meets every rule."""
        is_changed = changed(limits.rows, answers)
        row, feature = cells = cells_where(is_changed)
        values = answers[cells]
        # The bounds of a derived column are constraints on its operands.
        give = CONSTRAINT_TOLERANCE * np.where(self.is_derived[feature], abs(values), 0)
        fits = (limits.low[cells] <= values + give) & (values - give <= limits.high[cells])
        fits &= values == self._on_steps(values, feature)
        for at, barred in self.barred.items():
            fits &= (feature != at) | ~np.isin(values, barred)
        if self._switch_costs.stride.any():
            fits &= limits.prices.of_changes(*cells, limits.rows[cells], values) < np.inf
        allowed = np.bincount(row, ~fits, minlength=len(answers)) == 0
        is_empty, was_empty = np.isnan(answers), np.isnan(limits.rows)
        allowed &= ((is_empty == was_empty) | (was_empty & self.is_derived)).all(axis=1)
        if self.max_changes is not None:
            allowed &= (is_changed & self.counts).sum(axis=1) <= self.max_changes
        if self.constraints:
            totals = self.totals(limits, answers)
            slack = self.matrix.slack(limits.rows, answers, limits.factors)
            allowed &= ((limits.least - slack <= totals) & (totals <= limits.most + slack)).all(1)
        return allowed

    def totals(self, limits: Limits, answers: Floats) -> Floats:
        """What each answer adds to each constraint."""
        return self.matrix.totals(limits.rows, answers, limits.factors)

    def can_meet(self, limits: Limits) -> Flags:
        """Whether each constraint, by itself, holds somewhere within each row's bounds."""
        box = limits.rows, limits.low, limits.high
        rises, falls = (self.matrix.largest_totals(*box, sense) for sense in (1, -1))
        return (limits.least <= limits.most) & (limits.least <= rises) & (-falls <= limits.most)

    def snap(self, rows: Floats, answers: Floats) -> Floats:
        """The answers, completed, with each changed value that has a step on a multiple of it."""
        row, feature = cells_where(changed(rows, answers) & (self.steps > 0))
        snapped = answers.copy()
        snapped[row, feature] = self._on_steps(answers[row, feature], feature)
        return self.completed(rows, snapped)

    def _on_steps(self, values: Floats, feature: Ints) -> Floats:
        nearest = nearest_multiple(values, *self.step_ratios[:, feature])
        return np.where(self.steps[feature] > 0, nearest, values)

    def _inward(self, ends: Floats, sense: int) -> Floats:
        """Move the ends of intervals up (1) or down (-1) to values that an answer may take."""
        stepped = np.flatnonzero(self.steps)
        signed = sense * ends[:, stepped]
        signed -= ROUNDOFF * np.minimum(np.abs(signed), 1e12 * self.steps[stepped])
        ends[:, stepped] = sense * multiple_from(signed, *self.step_ratios[:, stepped]) + 0.0
        for at in self.barred:
            ends[:, at] = into_runs(ends[:, at], self.runs[at], sense)
        return ends

    def _prices(self, count: int, own: dict[str, Floats]) -> Prices:
        up, down, fees = np.broadcast_arrays(own["weight_up"], own["weight_down"], own["fee"])
        rates = np.stack([up / own["scale"], down / own["scale"]], axis=2)
        line = np.arange(count) if len(rates) > 1 else np.zeros(count, np.int64)
        span = np.where(self.is_nominal, 1, np.inf)
        return Prices(line, rates, fees.copy(), span, self._switch_costs)

    @cached_property
    def _switch_costs(self) -> SwitchCosts:
        return switch_costs(self.features)

    @cached_property
    def _fields(self) -> dict[str, _Field]:
        each = [_in_effect(feature, self.sparsity) for feature in self.features]
        fields = {name: _Field([own[name] for own in each]) for name in each[0]}
        return fields | {"max_cost": _Field([self.max_cost])}


def changed(rows: Floats, answers: Floats) -> Flags:
    """Which cells each answer changes. An empty cell never does."""
    return (answers < rows) | (answers > rows)


def _in_effect(feature: Feature, sparsity: float) -> dict[str, float | Share | str]:
    """The feature's limits and prices, once its keys have had their effect on each other."""
    weight = 0.0 if feature.switch_cost else feature.weight
    return {
        "low": 0.0 if feature.levels else feature.low,
        "high": len(feature.levels) - 1.0 if feature.levels else feature.high,
        "max_up": 0.0 if feature.immutable or feature.direction == "down" else feature.max_up,
        "max_down": 0.0 if feature.immutable or feature.direction == "up" else feature.max_down,
        "weight_up": weight if feature.weight_up is None else feature.weight_up,
        "weight_down": weight if feature.weight_down is None else feature.weight_down,
        "fee": sparsity if feature.fixed_cost is None else feature.fixed_cost,
        "scale": feature.scale,
    }
