"""Follows the columns of a table through the steps of a pipeline."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from optworkers.counterfactual.models.fitted.curves import (
    log_one,
    power_all,
    power_one,
    quantiles,
    through_function,
)
from optworkers.counterfactual.models.fitted.discretizers import DISCRETIZERS
from optworkers.counterfactual.models.fitted.encoders import (
    by_name,
    discretize,
    encode,
    encode_by_name,
)
from optworkers.counterfactual.models.fitted.judges import in_words, kind_of, kinds_of
from optworkers.counterfactual.models.fitted.numbers import (
    ENCODED,
    Columns,
    Step,
    add_flags,
    applied,
    cap_one,
    fill_one,
    flag_empties,
    impute_all,
    is_polars,
    mix,
    on_named,
    scale,
    select,
    table_column,
)
from optworkers.counterfactual.models.structure import Unreadable
from optworkers.errors import InputError


class UnreadableStep(Unreadable):
    def __init__(self, reason: str, columns: Columns) -> None:
        super().__init__(reason)
        self.columns = columns  # those that the model may still read


def follow(step: Any, columns: Columns) -> Columns:
    """The columns that a fitted step returns, given those that it takes."""
    if step is None or isinstance(step, str) or hasattr(step, "fit_resample"):
        return [] if step == "drop" else columns
    try:
        return _reader_of(step)(step, columns)
    except (UnreadableStep, InputError):
        raise
    except Exception as error:  # a library's attributes are not as we know them
        fault = (
            str(error) if isinstance(error, Unreadable) else f"cannot be read ({in_words(error)})"
        )
        raise UnreadableStep(f"its {type(step).__name__} step {fault}", columns) from error


def follow_all(steps: Iterable[Any], columns: Columns) -> Columns:
    for step in steps:
        columns = follow(step, columns)
    return columns


def side_by_side(branches: Iterable[tuple[list[Any], Columns]]) -> list[Columns]:
    """Follows every branch even if one cannot be read, since each may tell levels."""
    results, reasons = [], []
    for steps, columns in branches:
        try:
            results.append(follow_all(steps, columns))
        except UnreadableStep as error:
            results.append(error.columns)
            reasons.append(str(error))
    if reasons:
        raise UnreadableStep(reasons[0], [column for own in results for column in own])
    return results


def _reader_of(step: Any) -> Step:
    kinds = kinds_of(step)
    if kinds[0] in STEPS:
        return STEPS[kinds[0]]
    if kinds[0] in DISCRETIZERS:
        return discretize
    if "sklearn.Pipeline" in kinds:
        return STEPS["sklearn.Pipeline"]
    if (
        kinds[0].startswith("category_encoders.")
        or "feature_engine.CategoricalMethodsMixin" in kinds
    ):
        return encode_by_name
    if hasattr(step, "get_support"):
        return select
    return encode if hasattr(step, "categories_") else _unknown


def _unknown(step: Any, columns: Columns) -> Columns:
    """Whatever it does to one category is a table."""
    if len(columns) > 1 or not (own := table_column(columns[0])) or not (own.values or own.seen):
        raise Unreadable("is no scaler, imputer, encoder or monotone function that we know")
    own.values = own.values or own.seen
    return [ENCODED] * len(step.get_feature_names_out())


def _function(step: Any, columns: Columns) -> Columns:
    return through_function(step, columns) or _unknown(step, columns)


def _stacked(step: Any, columns: Columns) -> Columns:
    if kind_of(step) == "sklearn.FeatureUnion":
        branches = [(name, inner, columns) for name, inner in step.transformer_list]
    else:
        branches = [
            (name, x, _selected(step, keys, columns)) for name, x, keys in step.transformers_
        ]
    parts, stacked = side_by_side(([inner] * bool(own), own) for _, inner, own in branches), []
    for (name, *_), own in zip(branches, parts, strict=True):
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            own = applied(np.multiply, own, weight)
        stacked += [x.cast(x.dtype) if is_polars(x) else x for x in own]
    return stacked


def _selected(step: Any, keys: Any, columns: Columns) -> Columns:
    places = {name: at for at, name in enumerate(getattr(step, "feature_names_in_", ()))}
    if isinstance(keys, slice):
        stop = places[keys.stop] + 1 if isinstance(keys.stop, str) else keys.stop
        return columns[places.get(keys.start, keys.start) : stop : keys.step]
    keys = [places[key] if isinstance(key, str) else key for key in np.ravel(keys).tolist()]
    return [columns[at] for at in np.arange(len(columns))[keys]]


def _of_scikit(step: Step, names: str) -> dict[str, Step]:
    return {f"sklearn.{name}": step for name in names.split()}


# By the library and the name of a step's own class: a subclass may do anything.
STEPS: dict[str, Step] = {
    "sklearn.Pipeline": lambda step, columns: follow_all((x for _, x in step.steps), columns),
    "sklearn.FrozenEstimator": lambda step, columns: follow(step.estimator, columns),
    **_of_scikit(_stacked, "ColumnTransformer FeatureUnion"),
    **_of_scikit(scale, "StandardScaler RobustScaler MinMaxScaler MaxAbsScaler"),
    "sklearn.SimpleImputer": impute_all,
    "sklearn.MissingIndicator": flag_empties,
    "sklearn.FunctionTransformer": _function,
    "sklearn.PowerTransformer": power_all,
    "sklearn.QuantileTransformer": quantiles,
    **_of_scikit(mix, "PCA IncrementalPCA TruncatedSVD FactorAnalysis FastICA PLSRegression"),
    **_of_scikit(mix, "LinearDiscriminantAnalysis GaussianRandomProjection SparseRandomProjection"),
    **{
        f"feature_engine.{kind}Imputer": on_named(fill_one)
        for kind in ("MeanMedian", "ArbitraryNumber", "EndTail", "Categorical")
    },
    "feature_engine.AddMissingIndicator": add_flags,
    "feature_engine.Winsorizer": on_named(cap_one),
    "feature_engine.ArbitraryOutlierCapper": on_named(cap_one),
    "feature_engine.LogTransformer": on_named(log_one),
    "feature_engine.BoxCoxTransformer": on_named(power_one),
    "feature_engine.YeoJohnsonTransformer": on_named(power_one),
    "feature_engine.DropFeatures": lambda step, columns: by_name(step, columns, {}),
}
