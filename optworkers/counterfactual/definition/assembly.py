"""Puts a job's settings, models and tables together, for a job file and `explain` alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from optworkers._util.arrays import Ints
from optworkers.counterfactual.definition.constraints import written_constraints
from optworkers.counterfactual.definition.features import (
    as_integer,
    declared_feature,
    limited_to,
    needs_reference,
    with_bounds,
)
from optworkers.counterfactual.definition.observed import Reference
from optworkers.counterfactual.definition.order import (
    feature_names,
    formula_columns,
    refuse_unknown,
    widths,
)
from optworkers.counterfactual.definition.relations.dummies import Dummies
from optworkers.counterfactual.definition.relations.keeping import (
    curve_features,
    kept_constraints,
    on_what_may_change,
    with_dummies_merged,
    with_formulas,
    with_usable_curves,
)
from optworkers.counterfactual.definition.relations.orders import Order
from optworkers.counterfactual.definition.relations.survey import Relation, Survey, survey, without
from optworkers.counterfactual.definition.settings import ProblemSettings
from optworkers.counterfactual.models import Model
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.memory import remembered
from optworkers.counterfactual.problem import ActionSpace, Feature, Problem
from optworkers.errors import InputError, did_you_mean
from optworkers.io.tables.columns import fold


@dataclass(frozen=True, eq=False)
class Definition:
    """A job with everything resolved."""

    settings: ProblemSettings
    models: tuple[Model, ...]
    problem: Problem
    declared: Sequence[Feature]  # as they were before `ranges_from` was read
    survey: Survey
    kept: Sequence[Relation]  # of those that it shows
    watched: Sequence[Order]  # not kept, but an answer that breaks one says so

    @property
    def opposites(self) -> tuple[str, ...]:
        """The first model's two classes, if each row is to get the one that it lacks."""
        return self.models[0].choice.opposites

    @cached_property
    def watched_pairs(self) -> Ints:
        positions = self.problem.space.derived.positions
        return np.array([[positions[name] for name in order] for order in self.watched])

    @cached_property
    def watched_numbers(self) -> Ints:
        """Each order's place, at [0, lesser, greater] and at [1, greater, lesser]; else -1."""
        count = len(self.problem.space.features)
        numbers = np.full((count, count), -1, np.int32)
        numbers[tuple(self.watched_pairs.T)] = np.arange(len(self.watched))
        return np.array([numbers, numbers.T])

    def without_relations(self) -> "Definition":
        """The same job with nothing found, but for the categories that it names."""
        names = set(self.settings.names)
        named = [each for each in self.kept if isinstance(each, Dummies) and each.name in names]
        found = self.survey._replace(relations=named)
        return _assemble(self.settings, self.models, self.declared, found)


def declared_features(
    settings: ProblemSettings,
    models: Sequence[Model],
    order: Sequence[str] | None,
    table_columns: Callable[[], Sequence[str]],
) -> list[Feature]:
    """The features that fill every model's inputs. `table_columns` names the input's columns."""
    has_names = [model for model in models if model.inputs[0].name is not None]
    names = feature_names(settings, order, (has_names or models)[0].inputs, table_columns)
    taken_as = []
    for place, model in enumerate(models, 1):
        try:
            feature_names(settings, names, model.inputs, table_columns)
        except InputError as error:
            raise InputError(f"Model {place} has other inputs than the rest. {error}") from None
        firsts = np.cumsum([0, *widths(names, settings, model.inputs)[:-1]])
        taken_as.append([model.inputs[first] for first in firsts])
    features = [
        declared_feature(name, settings.of_feature(name), inputs)
        for name, *inputs in zip(names, *taken_as, strict=True)
    ]
    features += _only_in_formulas(settings, features, table_columns)
    return limited_to(settings.features.only, features)


def _only_in_formulas(
    settings: ProblemSettings,
    features: Sequence[Feature],
    table_columns: Callable[[], Sequence[str]],
) -> list[Feature]:
    """The operands that no model takes, and the derived columns that only rules read."""
    by_name, others = {feature.name: feature for feature in features}, []
    mentions = Counter(settings.names)
    for name in formula_columns(settings):
        if name not in by_name:
            is_derived = name in settings.derived
            columns = [] if is_derived else table_columns()
            if mentions[name] == 1 if is_derived else fold(name) not in map(fold, columns):
                fault = "and is read by no rule" if is_derived else "and no column of the input"
                raise InputError(
                    f"[derived] names {name!r}, which is no feature of the model {fault}."
                    f"{did_you_mean(name, [*by_name, *columns])}"
                )
            own = settings.of_feature(name)
            feature = declared_feature(name, own, [ModelInput(accepts_empty=True)])
            others.append(replace(feature, is_input=False))
        if (by_name.get(name) or others[-1]).levels:
            raise InputError(f"[derived] names {name!r}, but that is a category, and no number.")
    return others


def define(
    settings: ProblemSettings,
    models: Sequence[Model],
    declared: Sequence[Feature],
    reference: Reference | None,
) -> Definition:
    """Complete the features from the `ranges_from` table, and add the rules."""
    _refuse_logit_for_probability(settings, models)
    models = [with_usable_curves(model, declared) for model in models]
    needed = [feature.name for feature in declared if needs_reference(feature, settings)]
    read = partial(survey, settings, declared, needed, reference)
    table = reference and reference.in_memory
    found = read() if table is None else remembered(read, table, settings, declared)
    return _assemble(settings, models, declared, found)


def _assemble(
    settings: ProblemSettings, models: Sequence[Model], declared: Sequence[Feature], found: Survey
) -> Definition:
    columns = [as_integer(f, settings) if f.name in found.integers else f for f in declared]
    relations = on_what_may_change(found, declared)
    kept = relations if settings.features.keep_relations else []
    columns = with_formulas(columns, found.written, kept, settings)
    columns += curve_features(models, columns)
    columns = with_dummies_merged(columns, kept, settings, found.observed)
    names = [feature.name for feature in (*declared, *columns)]
    refuse_unknown(settings.feature, names)
    refuse_unknown(settings.features.only or (), names, "{!r} in `features.only`")
    features = tuple(
        with_bounds(
            f, settings, found.observed.get(f.name) if needs_reference(f, settings) else None
        )
        for f in limited_to(settings.features.only, columns)
    )
    of_relations, left_out = kept_constraints(features, kept, found.observed)
    constraints = written_constraints(settings, features) + of_relations
    kept = without(kept, set(left_out))
    watched = [each for each in (left_out if kept else relations) if isinstance(each, Order)]
    cost = settings.cost
    max_cost = np.inf if cost.max_cost is None else cost.max_cost
    space = ActionSpace(features, tuple(constraints), cost.sparsity, cost.max_changes, max_cost)
    predictors = tuple(model.predictor(space) for model in models)
    solver = settings.solver
    ends = (True, True) if models[0].choice.opposites else settings.target.has_ends
    problem = Problem(space, predictors, solver.alternatives, solver.gap, solver.time_limit, ends)
    return Definition(settings, tuple(models), problem, declared, found, kept, watched)


def _refuse_logit_for_probability(settings: ProblemSettings, models: Sequence[Model]) -> None:
    target = settings.target
    numbers = [term for term in target.terms.values() if not isinstance(term, str)]
    is_like_probability = any(0 < x < 1 for x in numbers) and all(abs(x) <= 1 for x in numbers)
    for model in models:
        if model.logit_by_index and is_like_probability:
            raise InputError(
                f"[target] looks like a probability, but {model.output_name} is a raw number, such "
                "as one of a classifier's logits, which alone decides nothing. For a class to be "
                "predicted, set `class` in place of `output` and the limit. If you "
                f'do mean this number, give its name: `output = "{model.logit_by_index}"`.'
            )
