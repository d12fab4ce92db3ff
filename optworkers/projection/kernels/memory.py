"""A caching allocator for results, like PyTorch's for GPU memory.

The system takes a large block back as soon as it is freed, and hands the next one over a page at a
time. In a training loop those page faults cost four to six times the projection itself
(`benchmarks.projection jaxopt`, 4,096 rows).
"""

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optworkers._jit.simd import aligned_zeros

BYTE, DOUBLE = np.dtype(np.uint8), np.dtype(np.float64)

# Smaller blocks are reused by malloc. Larger ones, or more of them, would keep too much idle.
SMALLEST_BYTES, LARGEST_BYTES = 1 << 17, 1 << 25
_idle: deque[NDArray[np.uint8]] = deque(maxlen=4)


def empty_matrix(rows: int, columns: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `np.empty`. Its memory is reused once the matrix and all views of it are gone."""
    size = rows * columns * dtype.itemsize
    if not SMALLEST_BYTES <= size <= LARGEST_BYTES:
        return np.empty((rows, columns), dtype)
    block = _take(size)
    owner = np.frombuffer(block.data, dtype)
    weakref.finalize(owner, _idle.append, block).atexit = False
    return owner.reshape(rows, columns)


def _take(size: int) -> NDArray[np.uint8]:
    with suppress(IndexError):  # another thread took the last one
        for _ in range(len(_idle)):
            if len(block := _idle.pop()) == size:
                return block
            _idle.appendleft(block)
    return aligned_zeros(size, dtype=BYTE)
