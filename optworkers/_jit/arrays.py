"""Loops over whole arrays, for kernels that may not allocate."""

import numpy as np

from optworkers._jit.decorators import inline, inline_fastmath
from optworkers._jit.simd import Vector, aligned_zeros, load_vector, pack
from optworkers._util.arrays import Floats

LANES = 8  # of a vector, which fills one cache line
WORD = 64  # values that are tested for zero at once


def padded_zeros(*shape: int) -> Floats:
    """Lines that start on a cache line, with room for a word that starts at their last value."""
    return aligned_zeros(*shape[:-1], -(-shape[-1] // LANES) * LANES + WORD)


@inline
def vector_at(values: Floats, first: int) -> Vector:
    return load_vector(values, first, LANES)


@inline
def nonzero_bits(values: Floats, first: int, end: int) -> int:
    """A bit for each of the values from `first` on, up to a word of them. The array is padded."""
    bits = pack(abs(load_vector(values, first, WORD)) > 0.0)
    return bits if end - first >= WORD else bits & ((1 << (end - first)) - 1)


@inline_fastmath
def dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for i in range(min(len(left), len(right))):
        total += left[i] * right[i]
    return total


@inline
def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@inline
def clear(values: Floats) -> None:
    for i in range(len(values)):
        values[i] = 0.0


@inline_fastmath
def add_scaled(target: Floats, source: Floats, factor: float) -> None:
    for i in range(min(len(target), len(source))):
        target[i] += factor * source[i]
