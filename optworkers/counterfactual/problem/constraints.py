"""Linear constraints on an answer, whose terms are numbers, positions and levels."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from math import gcd, lcm
from typing import Any, Literal, NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem.features import Feature
from optworkers.counterfactual.problem.steps import ROUNDOFF, nearest_multiple, step_ratio

# How far an answer may miss a constraint, as a share of the terms of the continuous features that
# it changes. All other terms must add up as exactly as doubles can.
CONSTRAINT_TOLERANCE = 1e-9
MOST_DENSE_CONSTRAINTS = 64


class LevelTerm(NamedTuple):
    """Adds its factor if a category has this level. An empty cell has none."""

    feature: int
    level: int
    factor: float


class Constraint(NamedTuple):
    """`low <= terms . x <= high`, with a term for each feature; 0 for an unordered category."""

    terms: Floats
    low: float
    high: float
    label: str = "a constraint"  # how messages name it
    # `x` is the answer, or the answer less the row. A kept constraint is on the answer, but widens
    # to take in a row that breaks it.
    on: Literal["answer", "change", "kept"] = "answer"
    levels: tuple[LevelTerm, ...] = ()  # added to `terms . x`


class ConstraintMatrix:
    """All the constraints of an action space, applied to a batch of rows."""

    def __init__(
        self,
        constraints: Sequence[Constraint],
        features: Sequence[Feature],
        steps: Floats,
        varying: Sequence[tuple[int, int]],
    ) -> None:
        self._constraints, self._features, self._steps = constraints, features, steps
        self._varying = varying
        terms = [constraint.terms for constraint in constraints]
        self.terms = np.array(terms, float).reshape(len(terms), len(features))
        # For each category whose levels are named: their factors, as (levels, constraints).
        self.level_terms: dict[int, Floats] = {}
        for at, constraint in enumerate(constraints):
            for feature, level, factor in constraint.levels:
                if feature not in self.level_terms:
                    shape = len(features[feature].levels), len(constraints)
                    self.level_terms[feature] = np.zeros(shape)
                self.level_terms[feature][level, at] += factor

    def totals(self, rows: Floats, answers: Floats, factors: Floats) -> Floats:
        """What each answer adds to each constraint."""
        totals = self._sums(np.nan_to_num(answers - rows), self._weights, factors)
        return totals + (self._of_levels(answers) - self._of_levels(rows))

    def slack(self, rows: Floats, answers: Floats, factors: Floats) -> Floats:
        """By how much each answer may miss each constraint."""
        sizes = np.nan_to_num(np.abs(rows) + np.abs(answers))
        shares = ROUNDOFF + CONSTRAINT_TOLERANCE * ((rows != answers) & (self._steps == 0))
        of_levels = sum(np.abs(terms).max(axis=0) for terms in self.level_terms.values())
        return (
            self._sums(sizes * shares, abs(self._weights), abs(factors)) + 2 * ROUNDOFF * of_levels
        )

    def sides(self, rows: Floats, no_amount: Flags) -> tuple[Floats, Floats]:
        """The least and most of `totals`. A constraint on a value that is no amount is void."""
        if not self._constraints:
            return np.empty((len(rows), 0)), np.empty((len(rows), 0))
        sides = np.array([(c.low, c.high) for c in self._constraints], float)
        on = np.array([constraint.on for constraint in self._constraints], str)
        at_row = _weighted(np.where(no_amount, 0, rows), self._weights) + self._of_levels(rows)
        at_row *= on != "change"
        least, most = sides[:, 0] - at_row, sides[:, 1] - at_row
        least = np.where(on == "kept", np.minimum(least, 0), least)
        most = np.where(on == "kept", np.maximum(most, 0), most)
        for at, (grain, used, ratios) in self._grains.items():
            is_on_steps = (nearest_multiple(rows[:, used], *ratios) == rows[:, used]).all(axis=1)
            for ends, sense in ((least, 1), (most, -1)):
                multiples = sense * ends[is_on_steps, at] / grain
                noise = CONSTRAINT_TOLERANCE + ROUNDOFF * abs(at_row[is_on_steps, at]) / grain
                ends[is_on_steps, at] = sense * grain * np.ceil(multiples - noise)
        is_void = (_weighted(no_amount.astype(float), abs(self._weights)) > 0) & (on != "change")
        return np.where(is_void, -np.inf, least), np.where(is_void, np.inf, most)

    @np.errstate(over="ignore")  # a derived column has no bounds
    def largest_totals(self, rows: Floats, low: Floats, high: Floats, sense: int) -> Floats:
        """The most that `totals`, times the sense, can be within each row's box."""
        rising, falling = ((abs(self._weights) + s * self._weights) / 2 for s in (sense, -sense))
        largest = _weighted(np.nan_to_num(high - rows), rising)
        largest += _weighted(np.nan_to_num(rows - low), falling)
        for at, terms in self.level_terms.items():
            own, gains = self._of_level(rows, at), np.zeros_like(largest)
            for level in self._features[at].destinations:
                fits = (low[:, at] <= level) & (level <= high[:, at])
                gains = np.maximum(gains, fits[:, None] * sense * (terms[level] - own))
            largest += gains
        return largest * (1 + CONSTRAINT_TOLERANCE)

    @cached_property
    def _weights(self) -> Any:
        """The `terms`. A wide table can show hundreds of relations, each of a few features."""
        if len(self.terms) <= MOST_DENSE_CONSTRAINTS:
            return self.terms
        from scipy.sparse import csr_array

        return csr_array(self.terms)

    def _sums(self, values: Floats, terms: Any, factors: Floats) -> Floats:
        sums = _weighted(values, terms)
        for at, (constraint, feature) in enumerate(self._varying):
            sums[:, constraint] += factors[:, at] * values[:, feature]
        return sums

    def _of_levels(self, rows: Floats) -> Floats | float:
        return sum((self._of_level(rows, at) for at in self.level_terms), 0.0)

    def _of_level(self, rows: Floats, at: int) -> Floats:
        levels = np.nan_to_num(rows[:, at]).astype(np.int64)
        terms = self.level_terms[at].take(levels, axis=0, mode="clip")
        return terms * ~np.isnan(rows[:, at, None])

    @cached_property
    def _grains(self) -> dict[int, tuple[float, Ints, Floats]]:
        """For each constraint on steps alone: what its total is a multiple of, and on which steps.

        No amount of branching over vast bounds would find out that `2 a + 2 b = 1` cannot be met.
        """
        grains, may_change = {}, [not feature.immutable for feature in self._features]
        for at, terms in enumerate(self.terms):
            used = np.flatnonzero((terms != 0) & may_change)
            if len(used) and (steps := self._steps[used]).all():
                factors = zip(terms[used].tolist(), steps.tolist(), strict=True)
                units = [Fraction(repr(term)) * Fraction(repr(step)) for term, step in factors]
                units += [Fraction(str(term.factor)) for term in self._constraints[at].levels]
                numerators, denominators = zip(*(u.as_integer_ratio() for u in units), strict=True)
                if (denominator := lcm(*denominators)) < 1e9:
                    ratios = np.array([*map(step_ratio, steps.tolist())], float).T
                    grains[at] = gcd(*numerators) / denominator, used, ratios
        return grains


def can_hold(terms: Floats, least: float, most: float, low: Floats, high: Floats) -> bool:
    """Whether `least <= terms . x <= most` at some point of the box from `low` to `high`."""
    used = terms != 0
    ends = np.sort(np.array([low[used], high[used]]) * terms[used], axis=0)
    slack = CONSTRAINT_TOLERANCE * np.abs(ends).sum(axis=1)
    return bool(
        least <= most and ends[0].sum() - slack[0] <= most and ends[1].sum() + slack[1] >= least
    )


def _weighted(values: Floats, terms: Any) -> Floats:
    """`values @ terms.T`, but in an order that does not depend on the batch."""
    if isinstance(terms, np.ndarray):
        return np.einsum("rf,cf->rc", values, terms)
    return np.ascontiguousarray((terms @ values.T).T)
