"""Follows the columns of a table through the steps of a pipeline.

Numbers get the arithmetic that the steps do. Categories only get their levels: what becomes of
each level is asked of the pipeline itself, so every option of every encoder holds.
"""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from optworkers.counterfactual.models.column import Column, impute
from optworkers.counterfactual.models.ensembles.bins import LARGEST, find_cuts
from optworkers.counterfactual.models.fitted.discretizers import DISCRETIZERS, Binning
from optworkers.counterfactual.models.fitted.judges import in_words, kind_of, kinds_of
from optworkers.counterfactual.models.fitted.table import DOUBLE, TableColumn, is_empty
from optworkers.counterfactual.models.structure import Unreadable
from optworkers.errors import InputError

Columns = list[Column]
Step = Callable[[Any, Columns], Columns]

# A column that an encoder made. It has no origin, and its values are asked of the pipeline.
ENCODED = Column(None, fixed=np.float64(0))
TINY = float(np.finfo(np.float32).tiny)
# Increasing functions, each with its formula if it has one, and the least value that it takes.
FUNCTIONS: dict[Any, tuple[str, float]] = {
    np.log1p: ("log1p({x})", -1 + 2.0**-24),
    np.log: ("log({x})", TINY),
    np.log2: (f"log({{x}}) / {np.log(2)}", TINY),
    np.log10: (f"log({{x}}) / {np.log(10)}", TINY),
    np.sqrt: ("sqrt({x})", 0),
    np.exp: ("exp({x})", -np.inf),
    np.expm1: ("exp({x}) - 1", -np.inf),
    **dict.fromkeys([np.cbrt, np.arcsinh, np.tanh, np.arctan], ("", -np.inf)),
}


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


def table_column(column: Column) -> TableColumn | None:
    return column.origin if isinstance(column.origin, TableColumn) else None


def is_asked(column: Column) -> bool:
    """Whether its values are to be asked of the pipeline."""
    own = table_column(column)
    return own is None or bool(own.values or own.seen)


def note_levels(column: Column, levels: Iterable[Any]) -> None:
    if (own := table_column(column)) is None:
        if column.cause:
            raise Unreadable("encodes a mixture of columns")
        return
    if not column.is_cell:
        raise Unreadable("encodes a number that was computed")
    levels = [level.item() if isinstance(level, np.generic) else level for level in levels]
    if len({level is None for level in levels if is_empty(level)}) > 1:
        raise InputError(
            f"it takes None and NaN for two levels of {own.name!r}, which results cannot tell "
            "apart. Give one of them a name, and fit it again."
        )
    known = {*own.values, *{own.made_up}.difference(own.seen)}
    for level in levels:
        if is_empty(level):
            # An imputer of NaN lets None through, and the encoder takes that for a level.
            own.empty = own.empty if own.is_imputed and level is not None else level
        elif level not in known:
            own.values.append(level)


def curved(column: Column, function: Any, name: str, formula: str, lowest: float) -> Column:
    """After an increasing function that is defined from `lowest` on."""
    own, line = table_column(column), column.line
    if own and lowest > -np.inf:
        if line is None or column.bend or line.slope <= 0:
            raise Unreadable("follows another curve, and is not defined for all numbers")
        if line.low < lowest:
            own.lowest = max(own.lowest, float((lowest - line.intercept) / line.slope))
    return column.curved(partial(_within_domain, function, lowest), name, formula)


def by_name(
    step: Any, columns: Columns, made: dict[str, Column], default: Column = ENCODED
) -> Columns:
    """For a step that keeps the names of the columns which it leaves alone."""
    known = dict(zip(map(str, step.feature_names_in_), columns, strict=True)) | made
    return [known.get(str(name), default) for name in step.get_feature_names_out()]


def _reader_of(step: Any) -> Step:
    kinds = kinds_of(step)
    if kinds[0] in STEPS:
        return STEPS[kinds[0]]
    if kinds[0] in DISCRETIZERS:
        return _binned
    if "sklearn.Pipeline" in kinds:
        return STEPS["sklearn.Pipeline"]
    if (
        kinds[0].startswith("category_encoders.")
        or "feature_engine.CategoricalMethodsMixin" in kinds
    ):
        return _named_encoder
    if hasattr(step, "get_support"):
        return lambda _, columns: [columns[at] for at in step.get_support(indices=True)]
    return _encoder if hasattr(step, "categories_") else _unknown


def _unknown(step: Any, columns: Columns) -> Columns:
    """Whatever it does to one category is a table."""
    if len(columns) > 1 or not (own := table_column(columns[0])) or not (own.values or own.seen):
        raise Unreadable("is no scaler, imputer, encoder or monotone function that we know")
    own.values = own.values or own.seen
    return [ENCODED] * len(step.get_feature_names_out())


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
            own = _applied(np.multiply, own, weight)
        stacked += [x.cast(x.dtype) if _is_polars(x) else x for x in own]
    return stacked


def _selected(step: Any, keys: Any, columns: Columns) -> Columns:
    places = {name: at for at, name in enumerate(getattr(step, "feature_names_in_", ()))}
    if isinstance(keys, slice):
        stop = places[keys.stop] + 1 if isinstance(keys.stop, str) else keys.stop
        return columns[places.get(keys.start, keys.start) : stop : keys.step]
    keys = [places[key] if isinstance(key, str) else key for key in np.ravel(keys).tolist()]
    return [columns[at] for at in np.arange(len(columns))[keys]]


def _encoder(step: Any, columns: Columns) -> Columns:
    for column, levels in zip(columns, step.categories_, strict=True):
        note_levels(column, levels)
        if (own := table_column(column)) and getattr(step, "handle_unknown", "") == "error":
            own.refuses_empty |= not own.is_imputed and not any(map(is_empty, levels))
    encoded = replace(ENCODED, fixed=np.dtype(getattr(step, "dtype", DOUBLE)).type(0))
    return [encoded] * len(step.get_feature_names_out())


def _named_encoder(step: Any, columns: Columns) -> Columns:
    """Those of category_encoders and feature-engine take a whole table, and encode part of it."""
    known = getattr(getattr(step, "ordinal_encoder", step), "mapping", None)
    known = known or getattr(step, "encoder_dict_", {})
    known = {x["col"]: x["mapping"] for x in known} if isinstance(known, list) else known
    places, made = list(step.feature_names_in_), {}
    for name in step.cols if hasattr(step, "cols") else step.variables_:
        column, levels = columns[places.index(name)], known.get(name, ())
        own = table_column(column)
        # These list only the levels that get a column or keep their name.
        if own and (isinstance(levels, list | tuple) or kind_of(step).endswith("CountEncoder")):
            levels = own.seen or levels
        note_levels(column, levels.index if hasattr(levels, "iloc") else levels)
        if own and not own.values:
            raise Unreadable(f"does not keep the levels of {name!r}, and no example shows them")
        made[str(name)] = ENCODED
    return by_name(step, columns, made)


def _binned(step: Any, columns: Columns) -> Columns:
    binnings = DISCRETIZERS[kind_of(step)](step)
    if kind_of(step).startswith("sklearn."):
        columns = _in_precision_of(step, columns)
    for column, binning in zip(columns, binnings, strict=True):
        if binning and binning.levels is not None:
            note_levels(column, binning.levels)
        elif binning:
            _note_cuts(column, binning)
    if hasattr(step, "get_support"):
        return [ENCODED] * len(step.get_support(indices=True))
    if all(binnings):
        return [ENCODED] * len(step.get_feature_names_out())
    return [ENCODED if binning else x for x, binning in zip(columns, binnings, strict=True)]


def _note_cuts(column: Column, binning: Binning) -> None:
    """In terms of the raw number."""
    own = table_column(column)
    if column.cause and not (own and (column.is_monotone or is_asked(column))):
        raise Unreadable("bins a mixture of columns, or a number that rises and falls")
    if own is None or is_asked(column):
        return
    column, (low, high) = column.cast(binning.dtype or column.dtype), binning.ends
    cuts, _ = find_cuts(column, np.asarray(binning.cuts, float))
    own.cuts = np.union1d(cuts[abs(cuts) < LARGEST / 2], [] if own.cuts is None else own.cuts)
    if np.isfinite([low, high]).any():
        found, _ = find_cuts(column, np.array([np.nextafter(low, -np.inf), high]))
        low, high = np.sort(np.where(abs(found) < LARGEST / 2, found, found * np.inf))
        own.ends = (
            max(own.ends[0], np.nextafter(low, np.inf) if low > -np.inf else low),
            min(own.ends[1], high),
        )


def _on_named(change: Callable[[Any, Any, Column], Column]) -> Step:
    """A step of feature-engine, which changes each of some columns and leaves the others."""

    def step_on_named(step: Any, columns: Columns) -> Columns:
        pairs = zip(step.feature_names_in_, columns, strict=True)
        return [change(step, name, x) if name in step.variables_ else x for name, x in pairs]

    return step_on_named


def _filled(step: Any, name: Any, column: Column) -> Column:
    fill = step.imputer_dict_[name]
    if own := table_column(column):
        own.is_imputed, own.made_up = True, fill if isinstance(fill, str) else None
    return _applied(impute, [column], fill)[0] if isinstance(fill, Real) else column


def _capped(step: Any, name: Any, column: Column) -> Column:
    if getattr(step, "add_indicators", False):
        raise Unreadable("flags the outliers that it caps")
    for function, caps in (np.maximum, step.left_tail_caps_), (np.minimum, step.right_tail_caps_):
        column = _applied(function, [column], caps[name])[0] if name in caps else column
    return column


def _flagged(step: Any, columns: Columns) -> Columns:
    flagged = [columns[list(step.feature_names_in_).index(name)] for name in step.variables_]
    return columns + [x if is_asked(x) else x.then(np.isnan).cast(DOUBLE) for x in flagged]


def _imputed(step: Any, columns: Columns) -> Columns:
    columns, filled, marker = _in_precision_of(step, columns), [], step.missing_values
    for column, fill in zip(columns, step.statistics_, strict=True):
        if own := table_column(column):
            if is_empty(marker) and marker is not np.nan and not own.is_imputed:
                own.empty = marker
            if isinstance(marker, str) and marker not in own.values:
                own.values.append(marker)
            own.is_imputed = is_empty(marker)
            own.made_up = fill if step.strategy == "constant" and isinstance(fill, str) else None
        if not is_empty(marker):
            cause = "its imputer takes a number for a missing value"
            column = replace(column, line=None, is_monotone=False, cause=cause) if own else column
        elif isinstance(fill, Real):
            (column,) = _applied(impute, [column], fill)
        if not is_empty(fill):  # the imputer drops a column that was all empty
            filled.append(column)
    return filled + (_indicated(step.indicator_, columns) if step.add_indicator else [])


def _indicated(step: Any, columns: Columns) -> Columns:
    flagged = [columns[at] for at in step.features_]
    if not is_empty(step.missing_values) and not all(map(is_asked, flagged)):
        raise Unreadable("takes a number for a missing value")
    return [x if is_asked(x) else x.then(np.isnan).cast(x.dtype) for x in flagged]


def _scaled(step: Any, columns: Columns) -> Columns:
    """In the order in which the step computes, so that thresholds fall on the same side."""
    columns, clips = _in_precision_of(step, columns), getattr(step, "clip", False)
    low, high = getattr(step, "feature_range", (-1, 1)) if clips else (None, None)
    match type(step).__name__:
        case "StandardScaler":
            given = {np.subtract: step.mean_ if step.with_mean else None, np.divide: step.scale_}
            dtype = next((column.dtype for column in columns if not is_asked(column)), DOUBLE)
            operations = {f: x.astype(dtype) for f, x in given.items() if x is not None}
        case "MinMaxScaler":
            operations = {np.multiply: step.scale_, np.add: step.min_}
        case _:
            operations = {np.subtract: getattr(step, "center_", None), np.divide: step.scale_}
    if clips and any(column.cause for column in columns if column.origin is None):
        raise Unreadable("clips a mixture of columns")
    for function, constants in (*operations.items(), (np.maximum, low), (np.minimum, high)):
        columns = columns if constants is None else _applied(function, columns, constants)
    return columns


def _function(step: Any, columns: Columns) -> Columns:
    function = step.func
    if (
        function is None
        or getattr(getattr(function, "func", None), "__name__", "") == "check_array"
    ):
        return columns
    if function not in FUNCTIONS or step.kw_args:
        return _unknown(step, columns)
    return _each_curved(
        columns, lambda _, x: curved(x, function, function.__name__, *FUNCTIONS[function])
    )


def _powered(step: Any, columns: Columns) -> Columns:
    from scipy import special, stats

    def one(at: int, column: Column) -> Column:
        power, name = step.lambdas_[at], type(step).__name__
        if step.method == "box-cox":
            function = partial(_with_power, special.boxcox, power)
            return curved(column, function, name, _power_formula("{x}", power), TINY).cast(
                column.dtype
            )
        rising = _power_formula("(1 + max({x}, 0))", power)
        formula = f"{rising} - {_power_formula('(1 - min({x}, 0))', 2 - power)}"
        function = partial(_with_power, stats.yeojohnson, power)
        return curved(column, function, name, formula, -np.inf).cast(column.dtype)

    columns = _each_curved(_in_precision_of(step, columns), one)
    return _scaled(step._scaler, columns) if step.standardize else columns


def _quantiles(step: Any, columns: Columns) -> Columns:
    def one(at: int, column: Column) -> Column:
        alone = copy(step)
        vars(alone).pop("feature_names_in_", None)
        alone.quantiles_, alone.n_features_in_ = step.quantiles_[:, [at]], 1
        return column.curved(partial(_transformed, alone), type(step).__name__)

    return _each_curved(_in_precision_of(step, columns), one)


def _mixed(step: Any, columns: Columns) -> Columns:
    """A linear map, whose weights are asked of the pipeline."""
    for column in columns:
        is_plain = column.line and not column.bend and column.line[3:] == (-np.inf, np.inf)
        if not is_plain and not is_asked(column):
            raise Unreadable("mixes columns that are clipped or curved")
        if own := table_column(column):
            own.is_mixed_in = True
    mixed = replace(ENCODED, cause=f"its {type(step).__name__} step mixes the columns")
    return [mixed] * len(step.get_feature_names_out())


def _each_curved(columns: Columns, one: Callable[[int, Column], Column]) -> Columns:
    if any(column.origin is None and column.cause for column in columns):
        raise Unreadable("bends a mixture of columns")
    return [x if is_asked(x) else one(at, x) for at, x in enumerate(columns)]


def _applied(function: Callable[..., Any], columns: Columns, constants: Any) -> Columns:
    """As NumPy computes in place: in the wider type of the two, and then rounded."""
    results = []
    for column, constant in zip(columns, np.broadcast_to(constants, len(columns)), strict=True):
        if not is_asked(column):
            dtype = column.dtype
            wider = np.result_type(dtype, constant if np.ndim(constants) else constants)
            column = column.then(function, wider.type(constant))
            column = column if wider == dtype else column.cast(dtype)
        results.append(column)
    return results


def _in_precision_of(step: Any, columns: Columns) -> Columns:
    """A step computes in the type that holds all its columns, which decides sides of thresholds."""
    keeps_type = getattr(step, "strategy", "") in ("constant", "most_frequent")
    given = {
        own.stored if (own := table_column(x)) and not x.function else x.dtype for x in columns
    }
    is_single = np.result_type(*given) == np.float32 and (keeps_type or not _is_polars(columns[0]))
    dtype = np.dtype(np.float32) if is_single else DOUBLE
    return [replace(x, fixed=dtype.type(0)) if x.origin is None else x.cast(dtype) for x in columns]


def _is_polars(column: Column) -> bool:
    """Most steps read a column that is still in a Polars frame as doubles."""
    own = table_column(column)
    return bool(own and own.is_polars and not column.function)


def _power_formula(base: str, power: float) -> str:
    return (
        f"({base} ** ({float(power)!r}) - 1) / ({float(power)!r})"
        if abs(power) > 1e-9
        else f"log({base})"
    )


# The functions that columns are made of. They are here so that they pickle.


def _within_domain(function: Callable[..., Any], lowest: float, values: Any) -> Any:
    return function(np.maximum(values, lowest))


def _with_power(function: Callable[..., Any], power: Any, values: Any) -> Any:
    return function(values, power)


def _transformed(step: Any, values: Any) -> Any:
    largest = np.finfo(values.dtype).max
    return np.ravel(step.transform(values.clip(-largest, largest)[:, None]))


def _of_scikit(step: Step, names: str) -> dict[str, Step]:
    return {f"sklearn.{name}": step for name in names.split()}


# By the library and the name of a step's own class: a subclass may do anything.
STEPS: dict[str, Step] = {
    "sklearn.Pipeline": lambda step, columns: follow_all((x for _, x in step.steps), columns),
    "sklearn.FrozenEstimator": lambda step, columns: follow(step.estimator, columns),
    **_of_scikit(_stacked, "ColumnTransformer FeatureUnion"),
    **_of_scikit(_scaled, "StandardScaler RobustScaler MinMaxScaler MaxAbsScaler"),
    "sklearn.SimpleImputer": _imputed,
    "sklearn.MissingIndicator": _indicated,
    "sklearn.FunctionTransformer": _function,
    "sklearn.PowerTransformer": _powered,
    "sklearn.QuantileTransformer": _quantiles,
    **_of_scikit(_mixed, "PCA IncrementalPCA TruncatedSVD FactorAnalysis FastICA PLSRegression"),
    **_of_scikit(
        _mixed, "LinearDiscriminantAnalysis GaussianRandomProjection SparseRandomProjection"
    ),
    **{
        f"feature_engine.{kind}Imputer": _on_named(_filled)
        for kind in ("MeanMedian", "ArbitraryNumber", "EndTail", "Categorical")
    },
    "feature_engine.AddMissingIndicator": _flagged,
    "feature_engine.Winsorizer": _on_named(_capped),
    "feature_engine.ArbitraryOutlierCapper": _on_named(_capped),
    "feature_engine.DropFeatures": lambda step, columns: by_name(step, columns, {}),
}
