"""Opens estimators that wrap others: pipelines, searches, averages, and those that add a link."""

from collections.abc import Callable
from copy import copy
from functools import partial
from inspect import isroutine
from typing import Any, NamedTuple

import numpy as np

from optworkers.counterfactual.models.boosters.booster import NO_HINTS, Hints
from optworkers.counterfactual.models.fitted.discretizers import ScorecardBins
from optworkers.counterfactual.models.fitted.estimators import Final, read_final
from optworkers.counterfactual.models.fitted.judges import in_words, kind_of, kinds_of
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.structure import Unreadable
from optworkers.errors import InputError

# Where a target's inverse transform is tried, to tell which curve it is.
TRIED_SCORES = np.linspace(-12, 12, 97)


class Member(NamedTuple):
    steps: list[Any]  # those that act before the last at prediction time
    last: Any
    final: Final | None  # None if the last cannot be read
    weight: float = 1.0


class Opened(NamedTuple):
    """The weighted sum of the members' sums, and then a link for each."""

    members: list[Member]
    links: tuple[Link, ...] = ()
    method: str | None = None  # as in `Final`
    threshold: float | None = None
    reason: str = ""  # why it has no structure


def opened(fitted: Any, hints: Hints = NO_HINTS) -> Opened:
    kinds = kinds_of(fitted)
    if hasattr(fitted, "best_estimator_"):
        return opened(fitted.best_estimator_, hints)
    if kinds[0] == "sklearn.FrozenEstimator":
        return opened(fitted.estimator, hints)
    if "sklearn.Pipeline" in kinds:
        *earlier, last = (step for _, step in fitted.steps)
        return _after(earlier, opened(last, hints))
    is_known = kinds[0].partition(".")[0] in ("sklearn", "xgboost", "lightgbm")
    if is_known and hasattr(fitted, "fit") and not _has_width(fitted):
        raise InputError(f"its {type(fitted).__name__} is not fitted. Call `fit` first.")
    if kinds[0] == "optbinning.Scorecard":
        if fitted.estimator_ is None:
            raise InputError("its Scorecard is not fitted. Call `fit` first.")
        return _after([ScorecardBins(fitted)], opened(fitted.estimator_, hints))
    if kinds[0] in ("sklearn.RFE", "sklearn.RFECV"):
        return _after([fitted], opened(fitted.estimator_, hints))
    if "sklearn.BaseHistGradientBoosting" in kinds and getattr(fitted, "_preprocessor", None):
        # It keeps its categories only in a private encoder, whose text treelite cannot read.
        trees = copy(fitted)
        trees._preprocessor = None
        return _after([fitted._preprocessor], opened(trees, hints))
    if kinds[0] in WRAPPERS:
        return _wrapped(fitted, hints, *WRAPPERS[kinds[0]])
    if isroutine(fitted) or isinstance(fitted, partial):
        return Opened([Member([], fitted, None)], reason="it is a function, whose steps are hidden")
    try:
        final = read_final(fitted, hints)
    except Unreadable as error:
        return Opened([Member([], fitted, None)], reason=str(error))
    return Opened([Member([], fitted, final)], final.structure.links, final.method, final.threshold)


def _has_width(fitted: Any) -> bool:
    inner = fitted.estimator if kind_of(fitted) == "sklearn.FixedThresholdClassifier" else None
    return any(hasattr(x, key) for x in (fitted, inner) for key in ("n_features_in_", "classes_"))


def _after(earlier: list[Any], last: Opened) -> Opened:
    return last._replace(members=[x._replace(steps=[*earlier, *x.steps]) for x in last.members])


def _wrapped(
    fitted: Any, hints: Hints, inside: Callable[[Any], list[Any]], join: Callable[..., Opened]
) -> Opened:
    """The members are kept even with no structure, since their steps tell the levels."""
    parts = [opened(each, hints) for each in inside(fitted)]
    reason = next((part.reason for part in parts if part.reason), "")
    try:
        if not reason:
            return join(fitted, *parts)
    except Exception as error:
        fault = (
            str(error) if isinstance(error, Unreadable) else f"cannot be read ({in_words(error)})"
        )
        reason = f"its {type(fitted).__name__} {fault}"
    return Opened([member for part in parts for member in part.members], reason=reason)


def _thresholded(fitted: Any, inner: Opened) -> Opened:
    threshold = getattr(fitted, "best_threshold_", getattr(fitted, "threshold", "auto"))
    on_scores = fitted.response_method == "decision_function" or not hasattr(
        fitted, "predict_proba"
    )
    threshold = (0.0 if on_scores else 0.5) if threshold == "auto" else float(threshold)
    is_fixed = hasattr(fitted, "pos_label")
    positive = fitted.pos_label if is_fixed else fitted._curve_scorer._get_pos_label()
    if positive is not None and positive == fitted.classes_[0]:
        threshold = float(np.nextafter((0 if on_scores else 1) - threshold, np.inf))
    (link,) = inner.links
    if on_scores:
        return inner._replace(threshold=float(link.to_output(threshold)))
    if inner.method:
        raise Unreadable("decides by probabilities that are no curve of the score")
    return inner._replace(threshold=threshold)


def _calibrated(fitted: Any, inner: Opened, *others: Opened) -> Opened:
    if others:
        raise Unreadable(f"averages the probabilities of {len(others) + 1} models")
    if len(fitted.classes_) > 2 or len(inner.links) > 1:
        raise Unreadable("rescales the probabilities of three or more classes together")
    pair = fitted.calibrated_classifiers_[0]
    (curve,), has_score = pair.calibrators, hasattr(pair.estimator, "decision_function")
    response = Link() if has_score else inner.links[0]
    if fitted.method == "isotonic":
        knots = curve.X_thresholds_.tolist(), curve.y_thresholds_.tolist()
        link = Link("knots", knots=tuple(map(tuple, knots)))
    elif fitted.method == "sigmoid":
        link = _rising(-curve.a_, -curve.b_).then(Link("sigmoid"))
    else:  # a temperature, on the logits of both classes
        response, link = Link(), _rising(curve.beta_ * (1 + has_score), 0).then(Link("sigmoid"))
    return Opened(inner.members, (response.then(link),))


def _retransformed(fitted: Any, inner: Opened) -> Opened:
    link = _inverse_of(fitted.transformer_)
    return inner._replace(links=tuple(own.then(link) for own in inner.links))


def _inverse_of(transformer: Any) -> Link:
    """A transform that is not known by name is told by its values: a line, or an exponential."""
    if kind_of(transformer) == "sklearn.PowerTransformer":
        unscaled = _inverse_of(transformer._scaler) if transformer.standardize else Link()
        return unscaled.then(Link(transformer.method, knots=transformer.lambdas_.item()))
    if kind_of(transformer) == "sklearn.QuantileTransformer":
        knots = transformer.references_.tolist(), transformer.quantiles_.ravel().tolist()
        shares = Link("normal") if transformer.output_distribution == "normal" else Link()
        return shares.then(Link("knots", knots=tuple(map(tuple, knots))))
    with np.errstate(all="ignore"):
        values = np.ravel(transformer.inverse_transform(TRIED_SCORES[:, None].copy()))
        before, at_zero, after = values[np.searchsorted(TRIED_SCORES, [-1, 0, 1])].tolist()
        growth = np.float64(after - at_zero) / (at_zero - before)
        scale = float((after - at_zero) / (growth - 1))
        exponential = Link("identity", abs(float(np.log(growth))))
        exponential = exponential.then(Link("exp", scale, at_zero - scale))
        for link in Link("identity", after - at_zero, at_zero), exponential:
            if np.allclose(link.to_output(TRIED_SCORES), values, 1e-9, 1e-9 * (after - before)):
                return link
    raise Unreadable("transforms the target by a function that we do not know to be increasing")


def _voted(fitted: Any, *parts: Opened) -> Opened:
    if getattr(fitted, "voting", "soft") != "soft":
        raise Unreadable("counts the labels of its members")
    weights = [1.0] * len(fitted.estimators) if fitted.weights is None else fitted.weights
    kept = [w for w, (_, x) in zip(weights, fitted.estimators, strict=True) if x != "drop"]
    return _summed(parts, np.divide(kept, sum(kept)), parts[0].links)


def _summed(parts: tuple[Opened, ...], weights: Any, links: tuple[Link, ...]) -> Opened:
    if any(set(part.links) != {Link()} or part.method for part in parts):
        raise Unreadable("averages its members after their links, as probabilities are")
    pairs = [(x, w) for part, w in zip(parts, weights, strict=True) for x in part.members]
    if len({type(x.final.structure.terms) for x, _ in pairs if x.final}) > 1:
        raise Unreadable("mixes trees with a linear model or a network")
    return Opened([x._replace(weight=x.weight * float(w)) for x, w in pairs], links)


def _stacked(fitted: Any, *parts: Opened) -> Opened:
    """A linear model of its members' raw scores is their weighted sum."""
    top = opened(fitted.final_estimator_)
    last = top.members[0].last
    is_linear = not top.reason and not top.members[0].steps and hasattr(last, "coef_")
    if not is_linear or fitted.passthrough or np.size(last.coef_) != len(parts):
        raise Unreadable("feeds its members' predictions to another model")
    link = Link("identity", 1, float(np.ravel(last.intercept_)[0])).then(top.links[0])
    return _summed(parts, np.ravel(last.coef_), (link,))._replace(method=top.method)


def _rising(slope: float, intercept: float) -> Link:
    if not slope > 0:
        raise Unreadable("reverses the order of its model's scores")
    return Link("identity", float(slope), float(intercept))


# For each wrapper, the estimators inside it, and what it makes of them once they are opened.
WRAPPERS: dict[str, Any] = {
    **dict.fromkeys(
        ["sklearn.FixedThresholdClassifier", "sklearn.TunedThresholdClassifierCV"],
        (lambda x: [getattr(x, "estimator_", x.estimator)], _thresholded),
    ),
    "sklearn.CalibratedClassifierCV": (
        lambda x: [pair.estimator for pair in x.calibrated_classifiers_],
        _calibrated,
    ),
    "sklearn.TransformedTargetRegressor": (lambda x: [x.regressor_], _retransformed),
    **dict.fromkeys(
        ["sklearn.VotingClassifier", "sklearn.VotingRegressor"], (lambda x: x.estimators_, _voted)
    ),
    **dict.fromkeys(
        ["sklearn.StackingClassifier", "sklearn.StackingRegressor"],
        (lambda x: x.estimators_, _stacked),
    ),
}
