"""How far each row lies from its nearest neighbours among a few samples of rows.

Coordinates are whole numbers, so every product and sum is exact: a row's distance depends neither
on the rows that it comes with, nor on the processor.
"""

import numpy as np

from optworkers._jit.decorators import kernel, noalloc_kernel
from optworkers._jit.simd import (
    aligned_zeros,
    load_vector,
    maximum,
    minimum,
    multiply_add,
    store,
    zeros,
)
from optworkers._util.arrays import Floats, Ints

_LANES = 32  # rows at once: their five least distances then fill the SIMD registers


def nearest(points: Floats, references: Floats) -> tuple[Floats, Ints]:
    """The mean distance to the fifth nearest row of each sample, and the axis on which those
    rows differ most.

    `points` is (axes, rows) and `references` is (samples, size, axes). An axis on which a point is
    NaN is left out, and the others stand in for it.
    """
    axes, rows = points.shape
    samples, size, _ = references.shape
    flat, absent = references.reshape(-1, axes), np.isnan(points)
    gappy = absent.any(axis=1)
    filled = np.where(absent, 0, points)
    # |p - r|^2 is |p|^2 + |r|^2 - 2 p.r. A fraction added to |r|^2 tells which reference won.
    tag = 2.0 ** -len(flat).bit_length()
    offsets = (flat**2).sum(axis=1) + tag * np.arange(len(flat))
    factors = np.hstack([-2 * flat, -(flat[:, gappy] ** 2)])
    features = np.zeros((factors.shape[1], -(-rows // _LANES) * _LANES))
    features[:axes, :rows], features[axes:, :rows] = filled, absent[gappy]
    fifth = np.empty((samples, features.shape[1]))
    tile = aligned_zeros(len(features), _LANES)
    _least_products(features, np.ascontiguousarray(factors), offsets, size, tile, fifth)

    whole = np.floor(fifth[:, :rows])
    squares = (whole + (filled**2).sum(axis=0)) * (axes / np.maximum(axes - absent.sum(axis=0), 1))
    winners = ((fifth[:, :rows] - whole) / tag).astype(np.int64)
    return sum(np.sqrt(squares)) / samples, _farthest_axes(points, flat, winners)


@kernel
def _farthest_axes(points: Floats, references: Floats, winners: Ints) -> Ints:
    farthest = np.zeros(points.shape[1], np.int64)
    for row in range(len(farthest)):
        greatest = -1.0
        for axis in range(len(points)):
            squares = 0.0
            for sample in range(len(winners)):
                squares += (points[axis, row] - references[winners[sample, row], axis]) ** 2
            if squares > greatest:  # never, for an empty cell
                greatest, farthest[row] = squares, axis
    return farthest


@noalloc_kernel
def _least_products(
    features: Floats, factors: Floats, offsets: Floats, size: int, tile: Floats, fifth: Floats
) -> None:
    """For each row and sample, the fifth least of `offsets + factors @ features`."""
    count, rows = features.shape
    for start in range(0, rows, _LANES):
        for feature in range(count):
            store(tile, feature * _LANES, load_vector(features, feature * rows + start, _LANES))
        for sample in range(len(fifth)):
            one = two = three = four = five = zeros(_LANES) + np.inf
            for reference in range(sample * size, (sample + 1) * size):
                value = zeros(_LANES) + offsets[reference]
                for feature in range(count):
                    coordinates = load_vector(tile, feature * _LANES, _LANES)
                    value = multiply_add(coordinates, factors[reference, feature], value)
                # Insertion into a sorted list, with no branch.
                five = minimum(five, maximum(four, value))
                four = minimum(four, maximum(three, value))
                three = minimum(three, maximum(two, value))
                two = minimum(two, maximum(one, value))
                one = minimum(one, value)
            store(fifth, sample * rows + start, five)
