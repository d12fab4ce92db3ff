"""Resolves a job's `[[constraint]]` tables."""

from collections.abc import Sequence

import numpy as np

from optworkers._util.arrays import Floats
from optworkers._util.wording import listed, number
from optworkers.counterfactual.definition.features import written_bounds
from optworkers.counterfactual.definition.settings import ConstraintSettings, ProblemSettings
from optworkers.counterfactual.problem import Constraint, Feature
from optworkers.counterfactual.problem.constraints import can_hold
from optworkers.errors import InputError, did_you_mean


def written_constraints(settings: ProblemSettings, features: Sequence[Feature]) -> list[Constraint]:
    by_name = {feature.name: feature for feature in features}
    constraints = [_constraint(own, at, by_name) for at, own in enumerate(settings.constraint, 1)]
    for constraint in constraints:
        low, high = np.array([_interval(f, settings, constraint.on) for f in features]).T
        if not can_hold(constraint.terms, constraint.low, constraint.high, low, high):
            raise InputError(
                f"No values within the features' bounds meet {constraint.label}. Loosen the "
                "constraint, or widen `min` and `max`."
            )
    return constraints


def _constraint(own: ConstraintSettings, ordinal: int, by_name: dict[str, Feature]) -> Constraint:
    for name in own.terms:
        if name not in by_name:
            hint = did_you_mean(name, by_name) or f" The features are {listed(by_name)}."
            raise InputError(f"Constraint {ordinal} names {name!r}, which is not a feature.{hint}")
        if by_name[name].levels and not by_name[name].ordered:
            raise InputError(
                f"Constraint {ordinal} names {name!r}, which is a category with no order. Under "
                f"[feature.{name}], set `ordered` to use its position, or `allowed` to limit its "
                "levels."
            )
    low, high = (own.at_least, own.at_most) if own.equals is None else (own.equals, own.equals)
    return Constraint(
        terms=np.array([own.terms.get(name, 0.0) for name in by_name]),
        low=-np.inf if low is None else low,
        high=np.inf if high is None else high,
        label=f"constraint {ordinal} ({_formula(own)})",
        on=own.on,
    )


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
