"""Describes a resolved job: to the user for `check`, and to readers of run.json."""

from typing import Any

import numpy as np

from optworkers.counterfactual.explainer import Explainer
from optworkers.counterfactual.margins import Aims
from optworkers.counterfactual.problem import Categorical, Feature, Numeric, Problem
from optworkers.counterfactual.solver import describe_method
from optworkers.counterfactual.targets import target_in_words
from optworkers.counterfactual.wording import counted, listed, number

SCALE_NAMES = {"range": "its range", "mad": "its median absolute deviation", "none": "1"}


def describe(explainer: Explainer, sample: Aims, scale: str) -> dict[str, str]:
    problem, model = explainer.problem, explainer.model
    lines = {
        "Model": _model_in_words(explainer),
        "Target": f"a prediction {target_in_words(explainer.target)}",
        "Features": _features_in_words(problem),
        "Cost": (
            f"each change, in units of {SCALE_NAMES[scale]}, plus {number(problem.sparsity)} "
            "for each changed feature"
        ),
        "Rules": _rules_in_words(problem),
        "Method": _method(explainer),
        "Effort": (
            f"{counted(problem.alternatives, 'answer')} a row, to a gap of {problem.gap:g}, "
            f"within {problem.time_limit:g} s"
        ),
    }
    if len(sample.rows):
        predictions = model.to_output(sample.scores)
        inside = (sample.bands.floor <= sample.scores) & (sample.scores <= sample.bands.top)
        lines["First rows"] = (
            f"{counted(len(predictions), 'valid row')} predicted from {number(predictions.min())} "
            f"to {number(predictions.max())}; {inside.sum():,} already on target"
        )
    return {label: line for label, line in lines.items() if line}


def details(explainer: Explainer, sample: Aims) -> dict[str, Any]:
    problem = explainer.problem
    return {
        "target": target_in_words(explainer.target),
        "output": explainer.model.output_name,
        "method": _method(explainer),
        "gap": problem.gap,
        "margin": float(np.median(sample.margin)) if len(sample.rows) else None,
        "features": [feature.name for feature in problem.features],
        "resolved_features": described_features(problem),
    }


def described_features(problem: Problem) -> list[dict[str, Any]]:
    """Each feature's bounds, price and rules, as JSON can hold them."""
    return [
        {key: value for key, value in vars(feature).items() if value not in (np.inf, -np.inf)}
        for feature in problem.features
    ]


def _method(explainer: Explainer) -> str:
    keys = explainer.target.terms.keys()
    return describe_method(explainer.problem, keys != {"at_most"}, keys != {"at_least"})


def _model_in_words(explainer: Explainer) -> str:
    network = explainer.model.network
    shape = (
        "convex"
        if network.is_convex
        else "concave"
        if network.negated().is_convex
        else "non-convex"
    )
    return (
        f"{counted(network.n_inputs, 'input')}, {counted(network.n_neurons, 'neuron')} after "
        f"simplifying, {shape}; explaining {explainer.model.output_name}"
    )


def _features_in_words(problem: Problem) -> str:
    groups: dict[str, list[str]] = {}
    for feature in problem.features:
        groups.setdefault(_group(feature), []).append(feature.name)
    return "; ".join(f"{len(names):,} {group} ({listed(names)})" for group, names in groups.items())


def _group(feature: Feature) -> str:
    if feature.immutable:
        return "fixed"
    if isinstance(feature, Categorical):
        return "categorical"
    return "integer" if feature.integer else "continuous"


def _rules_in_words(problem: Problem) -> str:
    one_way = listed(
        f"{feature.name} only {feature.direction}"
        for feature in problem.features
        if isinstance(feature, Numeric) and feature.direction != "any"
    )
    cap = problem.max_changes and f"at most {counted(problem.max_changes, 'change')}"
    constraints = listed(constraint.label for constraint in problem.constraints)
    return "; ".join(rule for rule in (cap, one_way, constraints) if rule)
