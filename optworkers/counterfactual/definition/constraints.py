"""Resolves a job's `[[constraint]]` tables."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats
from optworkers._util.wording import listed, number
from optworkers.counterfactual.definition.features import level_spelt, written_bounds
from optworkers.counterfactual.definition.settings import ConstraintSettings, ProblemSettings
from optworkers.counterfactual.problem import Constraint, Feature, LevelTerm
from optworkers.counterfactual.problem.constraints import can_hold
from optworkers.counterfactual.problem.features import table_layout
from optworkers.errors import InputError, did_you_mean


class Terms:
    """Resolves the names in a constraint: a feature, a level as in `job=cook`, or a dummy."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = features
        self.positions = {feature.name: at for at, feature in enumerate(features)}
        self._columns = {name: (at, level) for name, at, level in table_layout(features)}

    def is_category(self, name: str) -> bool:
        return name in self.positions and bool(self._features[self.positions[name]].levels)

    def constraint(
        self, factors: Mapping[str, float], low: float, high: float, label: str, on: Any
    ) -> Constraint:
        terms, levels = np.zeros(len(self._features)), []
        for name, factor in factors.items():
            at, level = self._columns.get(name) or self._level(name)
            feature = self._features[at]
            if level is not None:
                levels.append(LevelTerm(at, level, float(factor)))
            elif feature.levels and not feature.ordered:
                raise InputError(_has_no_order(feature))
            else:
                terms[at] = factor
        return Constraint(terms, low, high, label, on, tuple(levels))

    def _level(self, term: str) -> tuple[int, int | None]:
        if term in self.positions:
            return self.positions[term], None
        for sign in re.finditer("=", term):
            name, text = term[: sign.start()], term[sign.end() :]
            if (at := self.positions.get(name, self.positions.get(name.rstrip()))) is None:
                continue
            if not (levels := self._features[at].levels):
                raise InputError(f"names {term!r}, but {name!r} is a number. Leave out the level.")
            if (level := level_spelt(text, levels)) is None:
                hint = did_you_mean(text, levels) or f" Its levels are {listed(levels)}."
                raise InputError(f"names {term!r}, but {name!r} has no such level.{hint}")
            return at, levels.index(level)
        hint = did_you_mean(term.partition("=")[0], self.positions)
        hint = hint or f" The features are {listed(self.positions)}."
        raise InputError(f"names {term!r}, which is not a feature.{hint}")


def _has_no_order(feature: Feature) -> str:
    name = feature.name
    return (
        f"names {name!r}, which is a category with no order. Name a level, as in "
        f'"{name}={feature.levels[0]}" = 1, or set `ordered` under [feature.{name}] to use its '
        "position."
    )


def written_constraints(settings: ProblemSettings, features: Sequence[Feature]) -> list[Constraint]:
    terms = Terms(features)
    constraints = [_constraint(own, at, terms) for at, own in enumerate(settings.constraint, 1)]
    for constraint in constraints:
        low, high = np.array([_interval(f, settings, constraint.on) for f in features]).T
        by_levels = _range_of_levels(constraint, features)
        least, most = constraint.low - by_levels[1], constraint.high - by_levels[0]
        if not can_hold(constraint.terms, least, most, low, high):
            raise InputError(
                f"No values within the features' bounds meet {constraint.label}. Loosen the "
                "constraint, or widen `min` and `max`."
            )
    return constraints


def _constraint(own: ConstraintSettings, ordinal: int, terms: Terms) -> Constraint:
    low, high = (own.at_least, own.at_most) if own.equals is None else (own.equals, own.equals)
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    try:
        label = f"constraint {ordinal} ({_formula(own)})"
        return terms.constraint(own.terms, low, high, label, own.on)
    except InputError as error:
        raise InputError(f"Constraint {ordinal} {error}") from None


def _range_of_levels(constraint: Constraint, features: Sequence[Feature]) -> Floats:
    """The least and most that the levels can add. A row has one level of a category, or none."""
    ends = np.zeros(2)
    for at in {term.feature for term in constraint.levels}:
        factors = np.zeros(len(features[at].levels) + 1)
        for term in constraint.levels:
            factors[term.level] += term.factor * (term.feature == at)
        span = np.ptp(factors)
        ends += (-span, span) if constraint.on == "change" else (factors.min(), factors.max())
    return ends


def _interval(feature: Feature, settings: ProblemSettings, on: str) -> Floats:
    """What the job itself says of a feature's value or change, in a row within its bounds."""
    if on == "change":
        is_barred = [feature.immutable or feature.direction == way for way in ("up", "down")]
        return np.where(is_barred, 0, [-np.inf, np.inf])
    if feature.levels:
        return np.array([0, len(feature.levels) - 1.0])
    written = [None, None] if feature.immutable else written_bounds(feature.name, settings)
    ends = zip(written, (-np.inf, np.inf), strict=True)
    return np.array([end if isinstance(end, float) else far for end, far in ends])


def _formula(constraint: ConstraintSettings) -> str:
    """As in `loan - 4 * income <= 0`."""
    terms = (
        f"{'-' if factor < 0 else '+'} {'' if abs(factor) == 1 else f'{abs(factor):g} * '}{name}"
        for name, factor in constraint.terms.items()
    )
    total = listed(terms, " ").removeprefix("+ ")
    sides = {">=": constraint.at_least, "<=": constraint.at_most, "=": constraint.equals}
    limits = (f"{sign} {number(side)}" for sign, side in sides.items() if side is not None)
    return f"{'change of ' * (constraint.on == 'change')}{total} {' and '.join(limits)}"
