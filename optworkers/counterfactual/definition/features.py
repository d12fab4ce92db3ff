"""Resolves one feature's keys, its model inputs and its reference column into a `Feature`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from optworkers._util.wording import listed, number
from optworkers.counterfactual.definition.observed import Observed
from optworkers.counterfactual.definition.settings import (
    FeatureSettings,
    Keys,
    ProblemSettings,
    share_in,
)
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.problem import Feature, Share, Switch
from optworkers.counterfactual.problem.steps import multiple_from, step_ratio
from optworkers.errors import InputError, did_you_mean
from optworkers.io.tables.columns import fold

NUMBER_KEYS = ("min", "max", "integer", "step", "missing")
# These are for ordered categories too.
ORDER_KEYS = ("direction", "max_up", "max_down", "scale", "weight_up", "weight_down")


def declared_feature(name: str, own: FeatureSettings, taken_as: Sequence[ModelInput]) -> Feature:
    """All but the bounds and the scale. `taken_as` is the feature's first input in each model."""
    feature = Feature(
        name,
        weight=own.weight,
        weight_up=own.weight_up,
        weight_down=own.weight_down,
        fixed_cost=own.fixed_cost,
        scale=own.scale or 1.0,
        direction=own.direction,
        max_up=_limit_on_change(own.max_up),
        max_down=_limit_on_change(own.max_down),
        immutable=own.immutable is True,
        immutable_if=own.immutable if isinstance(own.immutable, str) else None,
        may_be_empty=all(each.accepts_empty for each in taken_as),
    )
    if levels := tuple(own.levels or _shared_levels(name, taken_as)):
        return _keeping_blanks(_category(feature, own, levels), taken_as)
    if keys := own.given("drop_first", "allowed", "ordered", "switch_cost"):
        flag = ". Price a number or a flag by `weight_up` and `weight_down`" * bool(own.switch_cost)
        raise _misplaced(name, f"should have `levels`, since `{keys[0]}` is for categories{flag}")
    is_usual = own.integer is None and not own.step
    is_strict = own.integer or any(each.integer for each in taken_as)
    integer = is_strict or (is_usual and any(each.seen_whole for each in taken_as))
    if integer and own.step and own.step % 1:
        raise _misplaced(name, "should have a whole `step`, since the model takes an integer there")
    codes = tuple(sorted(set(own.missing or ())))
    feature = replace(feature, integer=integer, keeps_fraction=integer and not is_strict)
    return replace(feature, step=own.step or 0.0, missing=codes)


def as_integer(feature: Feature, settings: ProblemSettings) -> Feature:
    """A number whose column in `ranges_from` has an integer type, unless the job says otherwise."""
    own, (low, high) = settings.of_feature(feature.name), written_bounds(feature.name, settings)
    has_no_room = isinstance(low, float) and isinstance(high, float) and np.ceil(low) > high
    if feature.integer or own.integer is not None or own.step or has_no_room:
        return feature
    return replace(feature, integer=True, keeps_fraction=True)


def needs_reference(feature: Feature, settings: ProblemSettings) -> bool:
    own = settings.of_feature(feature.name)
    needs_scale = own.scale is None and settings.cost.scale != "none"
    is_mutable_number = not (
        feature.levels or feature.immutable or feature.name in settings.derived
    )
    return is_mutable_number and (needs_scale or None in written_bounds(feature.name, settings))


def written_bounds(name: str, settings: ProblemSettings) -> list[float | str | None]:
    own, shared = settings.of_feature(name), settings.features
    return [shared.min if own.min is None else own.min, shared.max if own.max is None else own.max]


def with_bounds(feature: Feature, settings: ProblemSettings, seen: Observed | None) -> Feature:
    """A number that may change, with its bounds and its unit of distance."""
    if feature.levels or feature.immutable or feature.formula:
        return feature
    name, (low, high) = feature.name, written_bounds(feature.name, settings)
    if seen and seen.low > seen.high:
        raise InputError(
            f"`features.ranges_from` holds no number for {name!r}. Use a table that does, or "
            f"give `min`, `max` and `scale` under [feature.{name}]."
        )
    if seen and seen.low == seen.high and low is None and high is None:
        return replace(feature, immutable=True)
    if seen:
        low, high = seen.low if low is None else low, seen.high if high is None else high
    if low is None or high is None:
        missing = [f"`{key}`" for key, end in (("min", low), ("max", high)) if end is None]
        raise InputError(
            f"Feature {name!r} may change but has no {' or '.join(missing)}. Give bounds under "
            f"[feature.{name}] or, for all features, under [features]; or set "
            "`features.ranges_from` to a table, such as the training data."
        )
    feature, span = replace(feature, low=low, high=high), None
    if not isinstance(low, str) and not isinstance(high, str):
        _check_room(feature, low, high)
        span = high - low
    own_scale = settings.of_feature(name).scale
    return replace(feature, scale=own_scale or _scale(name, settings, seen, span))


def _limit_on_change(limit: float | str | None) -> float | Share | str:
    if limit is None:
        return np.inf
    return limit if (share := share_in(limit)) is None else Share(share)


def _shared_levels(name: str, taken_as: Sequence[ModelInput]) -> list[str]:
    first, *others = [each.levels for each in taken_as if each.levels] or [()]
    shared = set(first).intersection(*others)
    if first and not shared:
        raise InputError(f"The models have no level of {name!r} in common. Train them alike.")
    return [level for level in first if level in shared]


def _category(feature: Feature, own: FeatureSettings, levels: tuple[str, ...]) -> Feature:
    name = feature.name
    if keys := [key for key in own.given(*NUMBER_KEYS) if getattr(own, key) is not False]:
        raise _misplaced(
            name, f"should have `levels` or `{keys[0]}`, which is for numbers, not both"
        )
    if not own.ordered and (keys := own.given(*ORDER_KEYS)):
        raise _misplaced(
            name, f"is a category, so should have no `{keys[0]}`, unless it is `ordered`"
        )
    if own.ordered and own.levels is None:
        raise _misplaced(name, f"is `ordered`, so list its `levels` in order: {listed(levels)}")
    if isinstance(feature.max_up, Share) or isinstance(feature.max_down, Share):
        raise _misplaced(name, "should count `max_up` and `max_down` in levels, not as a share")
    if own.drop_first and len(levels) == 1:
        raise _misplaced(name, "should have two levels or more, since `drop_first` takes one away")
    allowed = own.allowed and tuple(
        _spelt_as_level(name, "allowed", text, levels) for text in own.allowed
    )
    switches = () if own.switch_cost is None else _switches(name, own.switch_cost, levels)
    if allowed and switches and (odd := set(allowed) ^ {each.level for each in switches}):
        fault = f"has `allowed` and `switch_cost`, but only one of them lists {min(odd)!r}"
        raise _misplaced(name, f"{fault}. Keep just `switch_cost`, which bars what it leaves out")
    return replace(
        feature,
        levels=levels,
        ordered=own.ordered,
        drop_first=own.drop_first,
        allowed=allowed or None,
        switch_cost=switches,
    )


def _switches(name: str, written: Keys, levels: Sequence[str]) -> tuple[Switch, ...]:
    def level(text: str) -> str:
        return _spelt_as_level(name, "switch_cost", text, levels)

    switches = []
    for key, entry in written.items():
        source, costs = (level(key), entry) if isinstance(entry, dict) else (None, {key: entry})
        switches += [Switch(source, level(text), cost) for text, cost in costs.items()]
    seen = set()
    for source, to, cost in switches:
        if (source, to) in seen:
            raise _misplaced(name, f"should not list a switch to {to!r} twice in `switch_cost`")
        if source == to and cost:
            raise _misplaced(name, f"has a `switch_cost` from {to!r} to itself, which is no change")
        seen.add((source, to))
    if not (changes := tuple(each for each in switches if each.source != each.level)):
        raise _misplaced(name, "should list a switch in `switch_cost`, or else be `immutable`")
    return changes


def limited_to(only: Sequence[str] | None, features: Sequence[Feature]) -> list[Feature]:
    """With all features immutable that `only` leaves out, apart from those that follow others.

    A name that is no feature yet may be a category whose dummies begin with it, so those stay.
    """
    if only is None:
        return list(features)
    known = {name for each in features for name in (each.name, *dict(each.dummies))}
    names, to_come = set(only), tuple(set(only) - known)
    return [
        feature
        if feature.formula
        or feature.name.startswith(to_come)
        or names & {feature.name, *dict(feature.dummies)}
        else replace(feature, immutable=True)
        for feature in features
    ]


def _keeping_blanks(feature: Feature, taken_as: Sequence[ModelInput]) -> Feature:
    """A level such as "?" stands for an empty cell, so it is kept and is no one's answer."""
    blanks = {level for each in taken_as for level in each.blanks}
    if not (codes := tuple(float(at) for at, x in enumerate(feature.levels) if x in blanks)):
        return feature
    allowed = tuple(level for level in feature.allowed or feature.levels if level not in blanks)
    return replace(feature, missing=codes, allowed=allowed)


def level_spelt(text: str, levels: Sequence[str]) -> str | None:
    alike = [text] if text in levels else [level for level in levels if fold(level) == fold(text)]
    return alike[0] if len(alike) == 1 else None


def _spelt_as_level(name: str, key: str, text: str, levels: Sequence[str]) -> str:
    if (level := level_spelt(text, levels)) is None:
        fault = f"should have only its `levels` in `{key}`, and {text!r} is not one"
        raise InputError(f"`feature.{name}` {fault}.{did_you_mean(text, levels)}")
    return level


def _misplaced(name: str, fault: str) -> InputError:
    return InputError(f"`feature.{name}` {fault}.")


def _check_room(feature: Feature, low: float, high: float) -> None:
    name, ends = feature.name, f"its `min` ({number(low)}) {{}} its `max` ({number(high)})"
    if low > high:
        raise InputError(
            f"Feature {name!r} has {ends.format('above')}, one of them from [features] or "
            f"`ranges_from`. Give both under [feature.{name}]."
        )
    if not feature.step and not feature.integer:
        return
    if multiple_from(low, *step_ratio(feature.step)) > high:
        fault = "has a `step`, but no multiple of it"
        fault = fault if feature.step else "is an integer, but no whole number"
        raise InputError(f"Feature {name!r} {fault} lies between {ends.format('and')}. Widen them.")


def _scale(
    name: str, settings: ProblemSettings, seen: Observed | None, span: float | None
) -> float:
    """The feature's unit of distance: the first of its measures that is not zero."""
    if settings.cost.scale == "none":
        return 1.0
    if seen is None and (settings.cost.scale == "mad" or span is None):
        raise InputError(
            f'`cost.scale` is "{settings.cost.scale}", but there is no table to measure {name!r} '
            f"in. Set `features.ranges_from`, or give a `scale` under [feature.{name}]."
        )
    measured = (seen.deviation or seen.high - seen.low) if seen else 0.0
    return measured or span or 1.0
