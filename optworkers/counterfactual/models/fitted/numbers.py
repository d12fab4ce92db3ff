"""Steps that scale or fill numbers, computed in the types and the order that they use."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from optworkers.counterfactual.models.column import Column, impute
from optworkers.counterfactual.models.fitted.judges import kind_of
from optworkers.counterfactual.models.fitted.table import DOUBLE, TableColumn, is_empty
from optworkers.counterfactual.models.structure import Unreadable

Columns = list[Column]
Step = Callable[[Any, Columns], Columns]

# A column that an encoder made. It has no origin, and its values are asked of the pipeline.
ENCODED = Column(None, fixed=np.float64(0))


def table_column(column: Column) -> TableColumn | None:
    return column.origin if isinstance(column.origin, TableColumn) else None


def is_asked(column: Column) -> bool:
    """Whether its values are to be asked of the pipeline."""
    own = table_column(column)
    return own is None or bool(own.values or own.seen)


def on_named(change: Callable[[Any, Any, Column], Column]) -> Step:
    """A step of feature-engine, which changes each of some columns and leaves the others."""

    def step_on_named(step: Any, columns: Columns) -> Columns:
        pairs = zip(step.feature_names_in_, columns, strict=True)
        return [change(step, name, x) if name in step.variables_ else x for name, x in pairs]

    return step_on_named


def fill_one(step: Any, name: Any, column: Column) -> Column:
    fill = step.imputer_dict_[name]
    if own := table_column(column):
        own.is_imputed, own.made_up = True, fill if isinstance(fill, str) else None
    return applied(impute, [column], fill)[0] if isinstance(fill, Real) else column


def cap_one(step: Any, name: Any, column: Column) -> Column:
    if getattr(step, "add_indicators", False):
        raise Unreadable("flags the outliers that it caps")
    for function, caps in (np.maximum, step.left_tail_caps_), (np.minimum, step.right_tail_caps_):
        column = applied(function, [column], caps[name])[0] if name in caps else column
    return column


def add_flags(step: Any, columns: Columns) -> Columns:
    flagged = [columns[list(step.feature_names_in_).index(name)] for name in step.variables_]
    return columns + [x if is_asked(x) else x.then(np.isnan).cast(DOUBLE) for x in flagged]


def impute_all(step: Any, columns: Columns) -> Columns:
    columns, filled, marker = in_precision_of(step, columns), [], step.missing_values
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
            (column,) = applied(impute, [column], fill)
        if not is_empty(fill):  # the imputer drops a column that was all empty
            filled.append(column)
    return filled + (flag_empties(step.indicator_, columns) if step.add_indicator else [])


def flag_empties(step: Any, columns: Columns) -> Columns:
    flagged = [columns[at] for at in step.features_]
    if not is_empty(step.missing_values) and not all(map(is_asked, flagged)):
        raise Unreadable("takes a number for a missing value")
    return [x if is_asked(x) else x.then(np.isnan).cast(x.dtype) for x in flagged]


def scale(step: Any, columns: Columns) -> Columns:
    """In the order in which the step computes, so that thresholds fall on the same side."""
    columns, clips = in_precision_of(step, columns), getattr(step, "clip", False)
    low, high = getattr(step, "feature_range", (-1, 1)) if clips else (None, None)
    match type(step).__name__:
        case "StandardScaler":
            given = {np.subtract: step.mean_ if step.with_mean else None, np.divide: step.scale_}
            dtype = next((column.dtype for column in columns if not is_asked(column)), DOUBLE)
            operations: dict[Any, Any] = {
                f: x.astype(dtype) for f, x in given.items() if x is not None
            }
        case "MinMaxScaler":
            operations = {np.multiply: step.scale_, np.add: step.min_}
        case _:
            operations = {np.subtract: getattr(step, "center_", None), np.divide: step.scale_}
    if clips and any(column.cause for column in columns if column.origin is None):
        raise Unreadable("clips a mixture of columns")
    for function, constants in (*operations.items(), (np.maximum, low), (np.minimum, high)):
        columns = columns if constants is None else applied(function, columns, constants)
    return columns


def mix(step: Any, columns: Columns) -> Columns:
    """A linear map, whose weights are asked of the pipeline."""
    for column in columns:
        is_plain = column.line and not column.bend and column.line[3:] == (-np.inf, np.inf)
        if not is_plain and not is_asked(column):
            raise Unreadable("mixes columns that are clipped or curved")
        if own := table_column(column):
            own.is_required = True
    mixed = replace(ENCODED, cause=f"its {type(step).__name__} step mixes the columns")
    return [mixed] * len(step.get_feature_names_out())


def select(step: Any, columns: Columns) -> Columns:
    for own in filter(None, map(table_column, columns)):
        own.is_required |= kind_of(step).startswith("sklearn.") and not own.seen
    return [columns[at] for at in step.get_support(indices=True)]


def applied(function: Callable[..., Any], columns: Columns, constants: Any) -> Columns:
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


def in_precision_of(step: Any, columns: Columns) -> Columns:
    """A step computes in the type that holds all its columns, which decides sides of thresholds."""
    keeps_type = getattr(step, "strategy", "") in ("constant", "most_frequent")
    given = set(map(type_of, columns))
    is_single = np.result_type(*given) == np.float32 and (keeps_type or not is_polars(columns[0]))
    dtype = np.dtype(np.float32) if is_single else DOUBLE
    return [replace(x, fixed=dtype.type(0)) if x.origin is None else x.cast(dtype) for x in columns]


def type_of(column: Column) -> np.dtype:
    own = table_column(column)
    return own.stored if own and not column.function else column.dtype


def is_polars(column: Column) -> bool:
    """Most steps read a column that is still in a Polars frame as doubles."""
    own = table_column(column)
    return bool(own and own.is_polars and not column.function)
