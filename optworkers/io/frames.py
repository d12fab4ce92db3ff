"""Reads rows that are already in memory: data frames, Arrow streams, mappings and arrays.

pyarrow is imported only where a table needs it, so that a call on plain arrays never loads it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from optworkers._util.arrays import Floats
from optworkers.errors import InputError, did_you_mean

if TYPE_CHECKING:
    import pyarrow as pa

_KERNEL_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))


def column_labels(data: Any) -> list[str]:
    """The names of a table's columns; none for an array."""
    return [str(label) for label in _labelled(data)[1] or ()]


def labelled_columns(data: Any, names: Sequence[str]) -> dict[str, Any] | None:
    """Each column under its label; None for an array, or a table that `as_floats` reads as one."""
    data, labels = _labelled(data)
    if labels is None or _are_positions(data, labels, names):
        return None
    return {str(label): data[label] for label in labels}


def as_batch(
    data: Any, argument: str, names: Sequence[str], features: Sequence[str]
) -> "pa.RecordBatch":
    """The named columns as one batch. An array's columns are the `features`, in order."""
    import pyarrow as pa

    from optworkers.io.tables.columns import require_columns

    if hasattr(data, "reset_index") and set(data.index.names) & (set(names) - set(data.keys())):
        data = data.reset_index()  # a pandas frame that holds a wanted column as its index
    data, labels = _labelled(data)
    if labels is None:
        data, labels = _columns_of_array(data, argument, features), list(features)
    positions = require_columns(f"`{argument}`", list(map(str, labels)), names)
    columns = {name: _as_arrow(data[labels[position]]) for name, position in positions.items()}
    for name in set(features).intersection(columns):
        if pa.types.is_nested(columns[name].type):
            raise InputError(f"Column {name!r} of `{argument}` holds lists. Give one value a row.")
    if len({len(column) for column in columns.values()}) > 1:
        raise InputError(f"The columns of `{argument}` differ in length. Give each a value a row.")
    return pa.record_batch(columns)


def as_floats(values: Any, argument: str, names: Sequence[str] | None = None) -> NDArray[Any]:
    """A C-ordered array with NaN for missing cells: float32 if the values are, else float64.

    Values that carry labels are matched to `names`, which then make the last axis.
    """
    if type(values) is not np.ndarray:
        # A pandas column has a label for each row, which would be slow to list for nothing.
        needs_no_labels = names is None and hasattr(values, "keys")
        values, labels = (values, None) if needs_no_labels else _labelled(values)
        if names is not None and labels and not _are_positions(values, labels, names):
            return _by_name(values, argument, {str(label): label for label in labels}, names)
        values = _with_nan_for_missing(values)
    try:
        array = np.asarray(values, order="C")
        if array.dtype in _KERNEL_DTYPES:
            return array
        if array.dtype.kind not in "biufO":
            raise TypeError("it holds text" if array.dtype.kind in "US" else f"not {array.dtype}")
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{argument}` must be an array of real numbers: {error}") from None


def as_doubles(values: Any, argument: str, names: Sequence[str] | None = None) -> Floats:
    """`as_floats`, always in float64."""
    return as_floats(values, argument, names).astype(np.float64, copy=False)


def _labelled(data: Any) -> tuple[Any, list[Any] | None]:
    """The data in a form that gives a column for each label, and the labels: None for an array."""
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        labels = list(dict.fromkeys(label for row in data for label in row))
        return {label: [row.get(label) for row in data] for label in labels}, labels
    if hasattr(type(data), "collect"):
        raise InputError("A lazy frame has no rows yet. Pass `.collect()` of it.")
    if hasattr(type(data), "toarray"):
        raise InputError("A sparse matrix cannot be read as it is. Pass `.toarray()` of it.")
    if hasattr(data, "keys"):  # a mapping, a pandas frame, or one of its rows
        return data, list(data.keys())
    if hasattr(data, "get_column"):  # Polars, whose columns need no conversion
        return data, list(data.columns)
    if hasattr(data, "__arrow_c_stream__"):
        import pyarrow as pa

        with suppress(pa.ArrowInvalid):  # a stream of one column's cells is an array
            table = pa.table(data)
            return table, table.column_names
    return data, None


def _are_positions(values: Any, labels: list[Any], names: Sequence[str]) -> bool:
    """Whether the labels are just the 0, 1, 2 that pandas gives to unnamed columns."""
    counts_up = labels == list(range(len(labels))) and not isinstance(values, Mapping)
    return counts_up and not set(map(str, labels)) >= set(names)


def _by_name(
    values: Any, argument: str, labels: dict[str, Any], names: Sequence[str]
) -> NDArray[Any]:
    for name in names:
        if name not in labels:
            hint = did_you_mean(name, labels.keys() - set(names))
            remedy = hint or " Pass an array to match columns by position."
            raise InputError(f"`{argument}` has no column {name!r}.{remedy}")
    columns = [as_floats(values[labels[name]], f"{argument}[{name!r}]") for name in names]
    for name, column in zip(names, columns, strict=True):
        if column.shape != columns[0].shape:
            raise InputError(
                f"`{argument}` has shape {column.shape} under {name!r}, but {columns[0].shape} "
                f"under {names[0]!r}. Give each name once, and all as many values."
            )
    return np.stack(columns, axis=-1)


def _with_nan_for_missing(values: Any) -> Any:
    """`np.asarray` would drop a NumPy mask, and keep pandas' NA as an object."""
    if hasattr(values, "filled"):
        return np.where(values.mask, np.nan, values.data)
    if hasattr(values, "isna") and np.asarray(values).dtype == object:
        return np.where(values.isna(), np.nan, values)
    return values


def _columns_of_array(data: Any, argument: str, features: Sequence[str]) -> Mapping[str, Any]:
    array = np.atleast_2d(np.array(data, dtype=object) if isinstance(data, list | tuple) else data)
    if array.ndim != 2 or array.shape[1] != len(features):
        found = f"of shape {array.shape}" if array.size != 1 else f"{data!r:.80}"
        raise InputError(
            f"`{argument}` should be a data frame, or an array of shape (rows, {len(features)}) "
            f"with a column for each feature, but is {found}."
        )
    return dict(zip(features, array.T, strict=True))


def _as_arrow(column: Any) -> "pa.Array":
    import pyarrow as pa

    if hasattr(column, "to_arrow"):
        column = column.to_arrow()
    if isinstance(column, str) or not hasattr(column, "__len__"):
        column = [column]
    with suppress(pa.ArrowException, OverflowError):
        array = column if isinstance(column, pa.ChunkedArray) else pa.array(column)
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    # Mixed types: each cell is read from its text.
    return pa.array([None if cell is None else str(cell) for cell in column], pa.string())
