"""Fixes the dtype and memory order of callers' arrays, once, before they reach a kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from optworkers.errors import InputError, did_you_mean

_KERNEL_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))


def as_floats(values: ArrayLike, name: str) -> NDArray[Any]:
    """A C-ordered array: float32 if the values are, else float64."""
    try:
        array = np.asarray(values, order="C")
        if array.dtype in _KERNEL_DTYPES:
            return array
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {array.dtype}")
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be an array of real numbers: {error}") from None


def as_rows(array: NDArray[Any]) -> NDArray[Any]:
    """Merge the leading axes into one."""
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def with_batch(rows: NDArray[Any], batch_shape: tuple[int, ...]) -> NDArray[Any]:
    """Split the first axis into the caller's leading axes."""
    return rows if len(batch_shape) == 1 else rows.reshape(batch_shape + rows.shape[1:])


def broadcast(values: NDArray[Any], shape: tuple[int, ...], name: str) -> NDArray[Any]:
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise InputError(f"`{name}` has shape {values.shape}, which does not fit {shape}") from None


def columns_by_name(frame: Any, names: Sequence[str]) -> NDArray[Any]:
    """The named columns of a pandas, Polars or Arrow table, in that order."""
    label_of = {str(label): label for label in getattr(frame, "column_names", frame.columns)}
    for name in names:
        if name not in label_of:
            hint = did_you_mean(name, label_of.keys() - set(names))
            remedy = hint or " Pass an array to match columns by position."
            raise InputError(f"`y` has no column {name!r}.{remedy}")
    return np.stack([as_floats(frame[label_of[name]], name) for name in names], axis=-1)
