"""Describes a resolved job: to the user for `check`, and to readers of run.json."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from optworkers._util.wording import counted, listed, number
from optworkers.counterfactual.batch.explainer import Explainer
from optworkers.counterfactual.batch.messages import output_range
from optworkers.counterfactual.batch.targets import is_beyond_model
from optworkers.counterfactual.definition.assembly import Definition
from optworkers.counterfactual.definition.relations.survey import MOST_COLUMNS
from optworkers.counterfactual.definition.settings import SCALE_NAMES
from optworkers.counterfactual.models.inputs import fill_inputs
from optworkers.counterfactual.problem import ActionSpace, Feature, Targets
from optworkers.counterfactual.problem.features import Share

MOST_RELATIONS_LISTED, MOST_PRICES_LISTED = 200, 30
NUMBERS = ("stepped", "integer", "continuous")


def describe(explainer: Explainer, sample: Targets, faults: dict[int, str]) -> dict[str, str]:
    """`sample` and `faults` are those of the first rows."""
    definition = explainer.definition
    problem = definition.problem
    lines = {
        "Model": "\n".join(f"{m.describe()}; output: {m.output_name}" for m in definition.models),
        "Target": f"a prediction {_target_in_words(definition)}",
        "Prediction": definition.models[0].choice.meaning,
        "Features": _features_in_words(problem.space),
        "Cost": "\n".join(_costs_in_words(definition)),
        "Rules": "; ".join(_rules_in_words(problem.space)),
        "Relations": "\n".join(_relations_in_words(definition)),
        "Method": _method(explainer),
        "Proofs": _why_no_proofs(definition),
        "Effort": (
            f"{counted(problem.alternatives, 'answer')} a row, to a gap of {problem.gap:g}, "
            f"within {problem.time_limit:g} s"
        ),
        "First rows": "; ".join(_sample_in_words(definition, sample, faults)),
    }
    return {label: line for label, line in lines.items() if line}


def details(explainer: Explainer, sample: Targets) -> dict[str, Any]:
    definition, margins = explainer.definition, sample.margin[np.isfinite(sample.margin)]
    space = definition.problem.space
    return {
        "target": _target_in_words(definition),
        "output": definition.models[0].output_name,
        "prediction": definition.models[0].choice.meaning,
        "rules": [*_rules_in_words(space), *_limits_in_words(definition)],
        "prices": _price_list(space),
        "method": _method(explainer),
        "no_proofs": _why_no_proofs(definition),
        "gap": definition.problem.gap,
        "margin": float(np.median(margins)) if len(margins) else None,
        "features": [feature.name for feature in _shown(space)],
        "resolved_features": _with_types(described_features(space), definition),
        "relations": [*map(str, (definition.kept or definition.watched)[:MOST_RELATIONS_LISTED])],
        "relations_kept": len(definition.kept),
    }


def described_features(space: ActionSpace) -> list[dict[str, Any]]:
    """Each feature's bounds, price and rules, as JSON can hold them. Defaults go unsaid."""
    plain, described = vars(Feature("")), []
    for feature in _shown(space):
        own = {key: value for key, value in vars(feature).items() if value != plain[key]}
        own |= {
            key: _limit_in_words(value) for key, value in own.items() if isinstance(value, Share)
        }
        if feature.formula:
            own["formula"] = str(feature.formula)
        if not isinstance(feature.weight, str):
            own["price"] = feature.weight / feature.scale
        described.append(own | {"immutable": feature.immutable})
    return described


def _shown(space: ActionSpace) -> list[Feature]:
    return [feature for feature in space.features if not feature.curve]


def _with_types(described: list[dict[str, Any]], definition: Definition) -> list[dict[str, Any]]:
    """Whole answers are given in the types that the models were asked in."""
    for model in definition.models:
        fills = fill_inputs(model.inputs, definition.problem.space)
        for own, (at, table, _) in zip(model.inputs, fills, strict=True):
            if own.dtype and table is None:
                described[at]["dtype"] = own.dtype
            elif own.is_pandas_category:
                described[at]["dtype"] = "category"
    return described


def _target_in_words(definition: Definition) -> str:
    """As in `within 0.01 of 0.85`, or `at most the row's own - 5`."""
    target = definition.settings.target

    def point(term: float | str) -> str:
        if not target.relative:
            return _term_in_words(term)
        if isinstance(term, float) and term < 0:
            return f"the row's own - {number(-term)}"
        return f"the row's own + {_term_in_words(term)}"

    if definition.opposites:
        return "of the class that the row does not have, {!r} or {!r}".format(*definition.opposites)
    if target.wanted_class is not None:
        return f"of class {target.wanted_class!r}"
    terms = target.terms
    if "value" in terms:
        return f"within {_term_in_words(terms['tolerance'])} of {point(terms['value'])}"
    return " and ".join(f"{key.replace('_', ' ')} {point(term)}" for key, term in terms.items())


def _term_in_words(term: float | str) -> str:
    return f"column {term!r}" if isinstance(term, str) else repr(term).removesuffix(".0")


def _limit_in_words(limit: float | Share | str) -> str:
    return f"{number(100 * limit.fraction)}%" if isinstance(limit, Share) else _term_in_words(limit)


def _why_no_proofs(definition: Definition) -> str:
    models = definition.models
    for place, model in enumerate(models, 1):
        if model.structure is None:
            who = f"Model {place}" if len(models) > 1 else "This model"
            return (
                f"{who} gets no proofs, because {model.why_no_proofs}. Its answers hold, but "
                "cheaper ones may exist, unless a row's choices are few enough to try them all."
            )
    return ""


def _method(explainer: Explainer) -> str:
    has_ends = explainer.definition.problem.ends
    methods = (backend.describe(*has_ends) for backend in explainer.portfolio.backends)
    return ", then ".join(dict.fromkeys(methods))


def _sample_in_words(
    definition: Definition, sample: Targets, faults: dict[int, str]
) -> Iterator[str]:
    if definition.opposites:
        counts = np.count_nonzero([sample.upper[:, 0] == 0, sample.lower[:, 0] == 0], axis=1)
        yield from map("{:,} to become {!r}".format, counts.tolist(), definition.opposites)
    elif len(sample.scores):
        pairs = zip(definition.models, definition.problem.requirements, strict=True)
        outputs = [model.to_output(sample.scores[:, own]) for model, own in pairs]
        lowest, highest = number(np.min(outputs)), number(np.max(outputs))
        yield f"{len(sample.scores):,} predicted from {lowest} to {highest}"
        yield f"{np.count_nonzero(sample.is_met):,} on target already"
    if (is_beyond := is_beyond_model(sample)).any():
        model = definition.models[is_beyond.any(axis=0).argmax()]
        yield f"{is_beyond.any(axis=1).sum():,} cannot reach it, as {output_range(model)}"
    if faults:
        yield f"{len(faults):,} invalid, such as row {min(faults)}: {faults[min(faults)]}"


def _features_in_words(space: ActionSpace) -> str:
    groups: dict[str, list[str]] = {}
    for feature in _shown(space):
        groups.setdefault(_group(feature), []).append(feature.name)
    return "; ".join(f"{len(names):,} {group} ({listed(names)})" for group, names in groups.items())


def _group(feature: Feature) -> str:
    if feature.formula:
        return "derived"
    if feature.immutable:
        return "fixed"
    if feature.levels:
        return "ordered" if feature.ordered else "categorical"
    return "stepped" if feature.step else "integer" if feature.integer else "continuous"


def _costs_in_words(definition: Definition) -> Iterator[str]:
    cost = definition.settings.cost
    fee = f", plus {number(cost.sparsity)} for each changed feature" if cost.sparsity else ""
    yield f"each change {SCALE_NAMES[cost.scale]}{fee}"
    if lines := _price_list(definition.problem.space):
        yield listed(lines, "\n", MOST_PRICES_LISTED)


def _price_list(space: ActionSpace) -> list[str]:
    features = (f for f in space.features if not (f.immutable or f.formula))
    return [f"{f.name}: {prices}" for f in features if (prices := _prices_in_words(f))]


def _prices_in_words(feature: Feature) -> str:
    rates = {
        "a unit up": feature.weight_up,
        "a unit down": feature.weight_down,
        "for any change": feature.fixed_cost,
    }
    prices = [f"{_term_in_words(rate)} {unit}" for unit, rate in rates.items() if rate is not None]
    for source, level, cost in feature.switch_cost:
        prices.append(f"{number(cost)}{'' if source is None else f' from {source}'} to {level}")
    return listed(prices)


def _rules_in_words(space: ActionSpace) -> list[str]:
    features = _shown(space)
    rules = [
        [f"at most {counted(space.max_changes, 'change')}"] if space.max_changes else [],
        [f"{f.name} = {f.formula}" for f in features if not f.is_read],
        [f"a cost of at most {_term_in_words(space.max_cost)}"] if space.max_cost != np.inf else [],
        [f"no change to {f.name} where {f.immutable_if}" for f in features if f.immutable_if],
        [f"{f.name} only {f.direction}" for f in features if f.direction != "any"],
        [f"{f.name} in steps of {number(f.step)}" for f in features if f.step],
        [
            f"{f.name} {way} by at most {_limit_in_words(limit)}"
            for f in features
            for way, limit in (("up", f.max_up), ("down", f.max_down))
            if limit != np.inf
        ],
        [f"{f.name} only to {' or '.join(f.allowed or ())}" for f in features if _is_limited(f)],
        [constraint.label for constraint in space.constraints if constraint.on != "kept"],
    ]
    return [listed(group) for group in rules if group]


def _is_limited(category: Feature) -> bool:
    """Dummies have a last level for a row with none of them, which is usually no destination."""
    return category.allowed not in (None, category.levels[: len(category.dummies)])


def _limits_in_words(definition: Definition) -> Iterator[str]:
    """Beside the rules: what is fixed, and the bounds."""
    settings, features = definition.settings, definition.problem.space.features
    if fixed := [feature.name for feature in features if feature.immutable]:
        yield f"no change to {listed(fixed)}"
    bounds = []
    written = [(name, keys.min, keys.max) for name, keys in settings.feature.items()]
    for name, low, high in (*written, ("numbers", settings.features.min, settings.features.max)):
        ends = [("at least", low), ("at most", high)]
        if said := [f"{side} {_term_in_words(end)}" for side, end in ends if end is not None]:
            bounds.append(f"{name} {' and '.join(said)}")
    yield from filter(None, [listed(bounds)])
    numbers = (settings.of_feature(f.name) for f in features if _group(f) in NUMBERS)
    if any(
        getattr(own, end) is getattr(settings.features, end) is None
        for own in numbers
        for end in ("min", "max")
    ):
        yield "other bounds as seen in `ranges_from`"
    if definition.kept:
        yield f"{counted(len(definition.kept), 'relation')} between columns kept"


def _relations_in_words(definition: Definition) -> Iterator[str]:
    kept, watched = ([*map(str, each)] for each in (definition.kept, definition.watched))
    found = "that every row of `ranges_from` obeys"
    if kept:
        yield f"answers keep the {len(kept):,} {found}; `ignore_relations` switches one off"
        yield listed(kept, "\n", MOST_RELATIONS_LISTED)
    if watched:
        remedy = "set `keep_relations = true` under [features] to keep them"
        remedy = "they are too many to keep" if kept else remedy
        yield f"answers may break {len(watched):,} {found} ({listed(watched, most=4)}); {remedy}"
    if (others := definition.survey.passed_over) and definition.settings.features.keep_relations:
        yield f"only {MOST_COLUMNS:,} numbers were compared, which leaves out {listed(others)}"
