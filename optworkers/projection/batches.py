"""Moves between callers' leading axes, of any number, and the rows that kernels take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from optworkers.errors import InputError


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
