"""Turns formulas and found relations into features and constraints."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from optworkers.counterfactual.definition.constraints import Terms
from optworkers.counterfactual.definition.features import declared_feature, written_bounds
from optworkers.counterfactual.definition.observed import Observed
from optworkers.counterfactual.definition.relations.agreement import Derivation
from optworkers.counterfactual.definition.relations.dummies import Dummies
from optworkers.counterfactual.definition.relations.level_pairs import Apart, Levels
from optworkers.counterfactual.definition.relations.orders import Order
from optworkers.counterfactual.definition.relations.survey import Relation, Survey
from optworkers.counterfactual.definition.settings import ProblemSettings
from optworkers.counterfactual.models import Model
from optworkers.counterfactual.models.inputs import ModelInput, fill_inputs
from optworkers.counterfactual.problem import ActionSpace, Constraint, Feature
from optworkers.counterfactual.problem.formula import Formula, in_order, parse

MOST_CONSTRAINTS = 1_000
FEW_ORDERS = 100  # of more than these, those that follow from two others are left out
FREE: dict[str, Any] = {"weight": 0.0, "fixed_cost": 0.0, "counts": False}
KEEP_WHOLE = ("+", "-", "*", "negative", "abs", "min", "max", "column", "number")


def on_what_may_change(found: Survey, features: Sequence[Feature]) -> list[Relation]:
    """A derived column changes with its operands, even where `only` leaves it out."""
    fixed = {feature.name for feature in features if feature.immutable}
    formulas = _formulas(found.written, found.relations)
    for name in in_order(formulas):
        if not fixed.issuperset(formulas[name].names):
            fixed.discard(name)
    return [e for e in found.relations if isinstance(e, Dummies) or not fixed.issuperset(e.columns)]


def _formulas(written: Mapping[str, Formula], relations: Sequence[Relation]) -> dict[str, Formula]:
    return {**written, **{e.name: e.formula for e in relations if isinstance(e, Derivation)}}


def with_formulas(
    features: Sequence[Feature],
    written: Mapping[str, Formula],
    relations: Sequence[Relation],
    settings: ProblemSettings,
) -> list[Feature]:
    formulas, by_name = _formulas(written, relations), {each.name: each for each in features}
    for name in in_order(formulas):
        integers = [operand for operand in formulas[name].names if by_name[operand].integer]
        by_name[name] = _derived(by_name[name], formulas[name], settings, integers)
    return list(by_name.values())


def curve_features(models: Sequence[Model], features: Sequence[Feature]) -> list[Feature]:
    """A derived column for each logarithm or power that a network applies to a feature."""
    space, curves = ActionSpace(tuple(features)), {}
    for model in models:
        for position, text in model.curves.items():
            source = features[fill_inputs(model.inputs, space)[position][0]]
            formula = parse(text).with_columns({"x": Formula.column(source.name)})
            curves[source.name, text] = Feature(
                f"the model's step {formula}",
                formula=formula,
                curve=(source.name, text),
                may_be_empty=source.may_be_empty,
                is_read=False,
                is_input=False,
                **FREE,
            )
    return list(curves.values())


def with_usable_curves(model: Model, features: Sequence[Feature]) -> Model:
    fills = fill_inputs(model.inputs, ActionSpace(tuple(features))) if model.curves else []
    if any(features[fills[position][0]].levels for position in model.curves):
        return replace(model, structure=None, why_no_proofs="it bends the codes of a category")
    return model


def _derived(
    feature: Feature, formula: Formula, settings: ProblemSettings, integers: Collection[str]
) -> Feature:
    """It costs nothing and is no change. Only what the job writes for it limits it."""
    own, (low, high) = settings.of_feature(feature.name), written_bounds(feature.name, settings)
    is_whole = _is_whole(formula, integers)
    if feature.integer and not feature.keeps_fraction and not is_whole:
        formula, is_whole = formula.then("round", 0), True
    return Feature(
        feature.name,
        low=-np.inf if low is None else low,
        high=np.inf if high is None else high,
        **FREE,
        formula=formula,
        is_read=feature.name not in settings.derived,
        integer=feature.integer and is_whole,
        immutable=own.immutable is True,
        **{key: getattr(feature, key) for key in _LIMITS_OF_DERIVED},
    )


_LIMITS_OF_DERIVED = (
    *("direction", "max_up", "max_down", "immutable_if"),
    *("missing", "may_be_empty", "keeps_fraction", "is_input"),
)


def _is_whole(formula: Formula, integers: Collection[str]) -> bool:
    if formula.operation in ("round", "floor"):
        return formula.operands[-1].value <= 0
    if formula.operation == "column":
        return formula.name in integers
    is_kept = formula.operation in KEEP_WHOLE and formula.value % 1 == 0
    return is_kept and all(_is_whole(operand, integers) for operand in formula.operands)


def with_dummies_merged(
    features: Sequence[Feature],
    relations: Sequence[Relation],
    settings: ProblemSettings,
    observed: Mapping[str, Observed],
) -> list[Feature]:
    """Each group of dummies as one category, in the place of the first of them.

    Dummies stay columns of their own where a formula reads one or the job treats them unalike.
    A constraint then keeps them, and they are whole, as is any flag that has a relation.
    """
    groups = [each for each in relations if isinstance(each, Dummies)]
    flags = {
        name for each in relations if isinstance(each, Dummies | Apart) for name in each.columns
    }
    places = {feature.name: place for place, feature in enumerate(features)}
    operands = {name for each in features if each.formula for name in each.formula.names}
    kept = {
        each.name: replace(each, integer=True) if each.name in flags and not each.levels else each
        for each in features
    }
    for group in groups:
        members = [kept[name] for name in group.columns]
        if operands.isdisjoint(group.columns) and _are_alike(members, settings):
            seen = [observed[name].high > 0 for name in group.columns]
            merged = _merged(group, members, settings, [*seen, not group.is_complete])
            dummies = tuple((name, places[name]) for name in group.columns)
            kept[group.columns[0]] = replace(merged, dummies=dummies)
            for name in group.columns[1:]:
                del kept[name]
    return list(kept.values())


def _are_alike(members: Sequence[Feature], settings: ProblemSettings) -> bool:
    def is_free(feature: Feature) -> bool:
        low, high = written_bounds(feature.name, settings)
        has_room = all(end is None or isinstance(end, float) for end in (low, high))
        has_room = has_room and float(low or 0) <= 0 and float(1 if high is None else high) >= 1
        keys = "direction", "max_up", "max_down", "missing", "weight_up", "weight_down"
        is_plain = all(getattr(feature, key) == getattr(Feature(""), key) for key in keys)
        return feature.is_input and has_room and is_plain

    kinds = {(f.weight, f.scale, f.fixed_cost, f.immutable, f.immutable_if) for f in members}
    return len(kinds) == 1 and all(map(is_free, members))


def _merged(
    group: Dummies, members: Sequence[Feature], settings: ProblemSettings, seen: Sequence[bool]
) -> Feature:
    """A level that no row of `ranges_from` has is no destination."""
    may_be_empty = all(each.may_be_empty for each in members)
    feature = replace(members[0], name=group.name, integer=False, step=0.0, keeps_fraction=False)
    feature = replace(feature, levels=group.levels, may_be_empty=may_be_empty)
    if group.name in settings.feature:
        taken_as = ModelInput(levels=group.levels, accepts_empty=may_be_empty)
        feature = declared_feature(group.name, settings.of_feature(group.name), [taken_as])
    allowed = tuple(level for level, is_seen in zip(group.levels, seen, strict=True) if is_seen)
    return replace(feature, allowed=feature.allowed or (None if all(seen) else allowed))


def kept_constraints(
    features: Sequence[Feature], relations: Sequence[Relation], observed: Mapping[str, Observed]
) -> tuple[list[Constraint], list[Relation]]:
    """The constraints, and the relations that are left out because they are too many."""
    groups = {each.name: each for each in relations if isinstance(each, Dummies)}
    terms = Terms(features)
    constraints: list[Constraint] = []
    left_out: list[Relation] = []
    orders = [each for each in relations if isinstance(each, Order)]
    implied = set(_implied(orders, observed)) if len(orders) > FEW_ORDERS else set()
    for each in relations:
        is_merged = isinstance(each, Dummies) and each.name in terms.positions
        if isinstance(each, Derivation) or is_merged or each in implied:
            continue
        if len(constraints) == MOST_CONSTRAINTS:
            left_out.append(each)
            continue
        factors: Counter[str] = Counter()
        low, high = -np.inf, 1.0
        if isinstance(each, Order):
            factors.update({each.lesser: 1, each.greater: -1})
            high = 0.0
        elif isinstance(each, Dummies):
            factors.update(each.columns)
            low = 1.0 if each.is_complete else low
        else:
            high -= sum(_add_levels(factors, side, terms, groups) for side in each)
        constraints.append(terms.constraint(factors, low, high, f"the relation {each}", "kept"))
    return constraints, left_out


def _add_levels(
    factors: Counter[str], side: Levels, terms: Terms, groups: Mapping[str, Dummies]
) -> int:
    """Add the terms that, with the constant returned, are 1 for a row with one of the levels."""
    if terms.is_category(side.category):
        factors.update(f"{side.category}={name}" for name in side.names)
        return 0
    # A flag is a dummy whose other level is 0.
    group = groups.get(side.category)
    columns = [*group.columns, None] if group else [None, side.category]
    own = [columns[position] for position in side.positions]
    factors.update(filter(None, own))
    if None in own:
        factors.subtract(filter(None, columns))
    return None in own


def _implied(orders: Sequence[Order], observed: Mapping[str, Observed]) -> Iterator[Order]:
    """Those that follow from two others, through a column that always holds an amount."""
    names, pairs = np.unique(np.array(orders), return_inverse=True)
    lesser, greater = pairs.reshape(-1, 2).T
    holds = np.zeros((len(names), len(names)), np.float32)
    holds[lesser, greater] = 1
    strictly = holds * (1 - holds.T)  # columns that are equal would each excuse the other
    paths = (strictly * np.array([observed[name].is_full for name in names])) @ strictly
    return compress(orders, paths[lesser, greater])
