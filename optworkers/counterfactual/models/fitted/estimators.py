"""The last step of a pipeline, as a structure over its own columns."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from optworkers.counterfactual.models.boosters.booster import NO_HINTS, Hints
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.imported import link_of, trees_of
from optworkers.counterfactual.models.ensembles.trees import TreeSum
from optworkers.counterfactual.models.fitted.boosters import booster_reading, is_booster
from optworkers.counterfactual.models.fitted.judges import in_words, kind_of, kinds_of, libraries_of
from optworkers.counterfactual.models.fitted.scorecards import explainable_boosting
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.memory import remembered
from optworkers.counterfactual.models.network_model import NetworkSum
from optworkers.counterfactual.models.reading import Reading
from optworkers.counterfactual.models.structure import Structure, Unreadable


class Final(NamedTuple):
    structure: Structure
    inputs: tuple[ModelInput, ...] = ()  # if it names its columns, or takes categories itself
    method: str | None = None  # whose numbers the links give, if not `predict_proba` or `predict`
    threshold: float | None = None  # as in `Output`
    classes: tuple[str, ...] = ()  # if it has no `classes_`
    reads_sparse_zero_as_empty: bool = False

    @classmethod
    def of(cls, reading: Reading) -> "Final":
        """From the file that its library writes."""
        output = reading.outputs[-1]
        if isinstance(output.structure, str):
            raise Unreadable(output.structure)
        return cls(output.structure, reading.inputs, None, output.threshold, output.classes)


def read_final(last: Any, hints: Hints = NO_HINTS) -> Final:
    name = type(last).__name__
    kinds = (key for kind in kinds_of(last) for key in (kind, kind.partition(".")[0]))
    reader = next((READERS[kind] for kind in kinds if kind in READERS), _linear)
    try:
        if is_booster(last):
            return _remembered_booster(last, hints)
        return remembered(partial(reader, last), last)
    except Unreadable:
        raise
    except Exception as error:  # a limit on size, or attributes that are not as we know them
        raise Unreadable(f"its {name} cannot be read ({in_words(error)})") from error


def _remembered_booster(last: Any, hints: Hints) -> Final:
    """The last reading holds if the example still shows the levels that it asked for."""

    def read() -> tuple[Final, dict[str, Sequence[str]]]:
        asked: dict[str, Sequence[str]] = {}
        noting = hints._replace(seen=lambda name: asked.setdefault(name, hints.seen(name)))
        return _booster(last, noting), asked

    final, asked = remembered(read, last, hints.levels, sorted(hints.plain))  # type: ignore[call-overload]
    return final if all(hints.seen(x) == own for x, own in asked.items()) else read()[0]


def _linear(last: Any) -> Final:
    name, is_classifier = type(last).__name__, hasattr(last, "classes_")
    parts = last.estimators_ if kind_of(last) == "sklearn.OneVsRestClassifier" else [last]
    is_one_vs_one = hasattr(last, "support_vectors_") and len(getattr(last, "classes_", ())) > 2
    if is_one_vs_one or not all(hasattr(each, "coef_") for each in parts):
        kind = "a kernel machine" if hasattr(last, "support_vectors_") else ""
        raise Unreadable(f"its {name} is {kind or 'no linear model, ReLU network or sum of trees'}")
    weights = np.vstack([x.coef_.toarray() if sparse.issparse(x.coef_) else x.coef_ for x in parts])
    score = last.decision_function if is_classifier else last.predict
    bias, link, method = np.ravel(score(np.zeros((1, weights.shape[1])))), Link(), None
    if is_classifier:
        # The link is told by the estimator's output at a row whose first score is 1.
        row = np.linalg.pinv(weights[:1].T.astype(float)) * (1 - bias[0])
        scores = np.ravel(row @ weights.T + bias)
        shares = special.softmax(np.append(0, scores) if len(scores) == 1 else scores)
        if hasattr(last, "predict_proba") and np.allclose(
            last.predict_proba(row), shares, atol=1e-5
        ):
            link = Link("sigmoid" if len(scores) == 1 else "softmax")
        else:
            method = "decision_function"
    elif "sklearn._GeneralizedLinearRegressor" in kinds_of(last) and bias != last.intercept_:
        link, bias = Link("exp"), np.ravel(last.intercept_)
    return Final(Structure(NetworkSum.dense([(weights, bias)]), (link,) * len(bias)), (), method)


def _perceptron(last: Any) -> Final:
    layers = [
        (weights.T, bias) for weights, bias in zip(last.coefs_, last.intercepts_, strict=True)
    ]
    if last.activation == "identity":
        layers = [reduce(lambda a, b: (b[0] @ a[0], b[0] @ a[1] + b[1]), layers)]
    elif last.activation != "relu":
        name = type(last).__name__
        raise Unreadable(
            f"its {name} has the activation {last.activation}, which is not piecewise linear"
        )
    link = Link(last.out_activation_.replace("logistic", "sigmoid"))
    return Final(Structure(NetworkSum.dense(layers), (link,) * last.n_outputs_))


def _trees(last: Any) -> Final:
    from treelite import sklearn

    is_classifier, name = hasattr(last, "classes_"), type(last).__name__
    votes, model = "Gradient" not in name, copy(last)
    if hasattr(last, "tree_"):  # treelite reads one tree only as a forest
        from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

        model = (RandomForestClassifier if is_classifier else RandomForestRegressor)()
        learned = {key: value for key, value in vars(last).items() if key.endswith("_")}
        vars(model).update(learned, estimators_=[last])
    if hasattr(model, "estimators_"):  # early stopping leaves fewer, and treelite would crash
        model.n_estimators = len(model.estimators_)
    imported = sklearn.import_model(model)
    dtype = np.float64 if name.startswith("Hist") else np.float32
    terms = TreeSum.of(
        trees_of(imported), [Column.of(k, dtype) for k in range(last.n_features_in_)]
    )
    link = link_of(imported)
    if getattr(last, "loss", "") == "exponential":
        link = Link("identity", 2).then(link)
    if votes and is_classifier and len(last.classes_) == 2:
        terms = terms.combined(np.array([[0.0, 1.0]]), 0)
    return Final(Structure(terms, (link,) * len(terms.weights)))


def _bagged(last: Any) -> Final:
    """An average of trees, each on some of the columns."""
    parts = []
    for member, positions in zip(last.estimators_, last.estimators_features_, strict=True):
        terms, links, *_ = read_final(member).structure
        is_whole = len(getattr(member, "classes_", ())) == len(getattr(last, "classes_", ()))
        if not isinstance(terms, TreeSum) or set(links) != {Link()} or not is_whole:
            raise Unreadable(f"its {type(last).__name__} averages more than the votes of trees")
        columns = [x.after(Column.of(int(positions[x.source]))) for x in terms.columns]
        parts.append(terms._replace(columns=columns))
    mean = np.tile(np.eye(len(links)), len(parts)) / len(parts)
    return Final(Structure(reduce(TreeSum.beside, parts).combined(mean, 0), links))


def _booster(last: Any, hints: Hints) -> Final:
    final = Final.of(booster_reading(last, hints))
    return final._replace(reads_sparse_zero_as_empty="xgboost" in libraries_of(last))


def _module(last: Any) -> Final:
    from optworkers.counterfactual.models.fitted.modules import Names, read_module

    final = Final.of(read_module(last, None, Names()))
    if any(own.levels for own in final.inputs):
        raise Unreadable("its module embeds what the steps before it give")
    return final._replace(inputs=())


# By a class that the estimator has or inherits from, or by that class's library.
READERS: dict[str, Callable[[Any], Final]] = {
    "sklearn.BaseMultilayerPerceptron": _perceptron,
    **dict.fromkeys(["sklearn.BaseDecisionTree", "sklearn.BaseForest"], _trees),
    **dict.fromkeys(["sklearn.BaseGradientBoosting", "sklearn.BaseHistGradientBoosting"], _trees),
    **dict.fromkeys(["sklearn.BaggingClassifier", "sklearn.BaggingRegressor"], _bagged),
    **dict.fromkeys(
        ["interpret.ExplainableBoostingClassifier", "interpret.ExplainableBoostingRegressor"],
        lambda last: Final(*explainable_boosting(last)),
    ),
    "torch": _module,
}
