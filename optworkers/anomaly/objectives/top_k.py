"""The top-k scan: the highest scores of each candidate, in one pass over the matrix.

A sample sets a cutoff just under a candidate's percentiles. The pass skips the tiles whose upper
bound is lower, and keeps the scores from the cutoff up. Quickselect then finds ranks among those.
"""

import math

import numpy as np

from optworkers._jit.decorators import inline_ir, kernel, noalloc_kernel
from optworkers._jit.simd import (
    CACHE_LINE,
    aligned_empty,
    count_bits,
    lowest_bit,
    maximum,
    pack,
    prefetch,
    store,
    total,
)
from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.objectives.pruning_index import PruningIndex, squared_deviations
from optworkers.anomaly.objectives.tiles import LANES, score_tile, score_tiles

SPARE_CAPACITY = 2 * LANES  # that a tail's array needs beyond its `capacity`
_CACHE_BYTES = (22_000, 220_000)
_UNROLLED_COPIES = 8
_PIVOT_CHOICES = 15

# What is known of one candidate's scores.
SCAN = np.dtype(
    [
        ("centre", "f8"),  # the mean
        ("cutoff", "f8"),
        ("least_bound", "f8"),  # a tile with less cannot reach the cutoff
        ("distance_from_equal", "f8"),  # of the weights, Euclidean
        ("squares", "f8"),  # of all deviations from the mean
        ("sums_squares", "i8"),  # whether the pass must find them, and so can skip no tile
        ("kept", "i8"),  # the length of the tail
        ("capacity", "i8"),  # a longer one is given up
    ]
)


@kernel
def set_cutoffs(
    matrix: PruningIndex, weights: Floats, ranks: Ints, margin: float, scans: np.ndarray
) -> None:
    """Choose cutoffs that very likely lie under the ranks, and room for what reaches them."""
    scores = aligned_empty(len(matrix.sample) * LANES)
    sample, scratch = scores[: matrix.rows], np.empty(len(scores))
    share = len(sample) / matrix.rows
    for candidate in range(len(weights)):
        scan = scans[candidate]
        score_tiles(matrix.sample, weights[candidate], scores)
        rank = _with_margin(ranks[candidate].max() * share, margin)
        scan.cutoff = select(sample, rank, scratch) if rank < len(sample) else -np.inf
        reaching = _with_margin(count_reaching(sample, scan.cutoff), 2 * margin)
        scan.capacity = min(matrix.rows, int(reaching / share))
        _describe(matrix, weights[candidate], scan)


@inline_ir
def _with_margin(count: float, margin: float) -> int:
    return int(count + margin * math.sqrt(count + 1))


@noalloc_kernel
def _describe(matrix: PruningIndex, weights: Floats, scan: np.record) -> None:
    """Note what follows from the weights alone."""
    scan.least_bound = scan.cutoff
    for group, weight in enumerate(weights):
        scan.centre += weight * matrix.group_means[group]
        scan.least_bound -= weight * matrix.origin[group]
        scan.distance_from_equal += (weight - 1 / len(weights)) ** 2
    scan.distance_from_equal = math.sqrt(scan.distance_from_equal)
    scan.squares = squared_deviations(matrix, weights)
    if np.isnan(scan.squares):
        scan.squares, scan.sums_squares, scan.least_bound = 0.0, True, -np.inf


def scan_top_k(matrix: PruningIndex, weights: Floats, scans: np.ndarray, tails: Floats) -> None:
    """Fill a row of `tails` for each candidate, in no particular order."""
    # A block stays in the first-level cache or, for a wide matrix, well inside the second.
    first, second = (size // matrix.values[0].nbytes for size in _CACHE_BYTES)
    block = max(1, min(16, first), min(2, second))
    scratch = aligned_empty(LANES + 1)  # `lowest_bit` of an empty mask points one past the lanes
    _scan(matrix, block, weights, scans, tails, scratch)


@noalloc_kernel
def _scan(
    matrix: PruningIndex,
    block: int,
    weights: Floats,
    scans: np.ndarray,
    tails: Floats,
    scratch: Floats,
) -> None:
    """Each block of tiles is read from memory once, and scored for every candidate.

    Padding is NaN, which fails every comparison and which `maximum` drops.
    """
    values = matrix.values
    tile_size = values.shape[1] * LANES
    lines_each = tile_size * 8 // CACHE_LINE // len(weights) + 1
    for first in range(0, len(values), block):
        for candidate in range(len(weights)):
            scan, tail = scans[candidate], tails[candidate]
            for index in range(first, min(first + block, len(values))):
                bound = (
                    matrix.row_means[index]
                    + scan.distance_from_equal * matrix.residual_norms[index]
                )
                if bound < scan.least_bound or scan.kept > scan.capacity:
                    continue
                # Memory would idle meanwhile, so each candidate fetches a bit of the next block.
                for line in range(candidate * lines_each, (candidate + 1) * lines_each):
                    prefetch(values, (index + block) * tile_size + line * CACHE_LINE // 8)
                scores = score_tile(values, index, weights[candidate])
                store(scratch, 0, scores)
                scan.kept = _append(tail, scan.kept, scratch, pack(scores >= scan.cutoff))
                if scan.sums_squares:
                    deviations = scores - scan.centre
                    scan.squares += total(maximum(deviations * deviations, 0.0))


@inline_ir
def _append(tail: Floats, length: int, scores: Floats, mask: int) -> int:
    """Copy the scores that a mask picks. Copying a few too many beats a mispredicted branch."""
    end = length + count_bits(mask)
    while True:
        for _ in range(_UNROLLED_COPIES):
            tail[np.uint64(length)] = scores[np.uint64(lowest_bit(mask))]
            length += 1
            mask &= mask - 1
        if not mask:
            return end


@noalloc_kernel
def count_above(values: Floats, threshold: float) -> int:
    count = 0
    for position in range(len(values)):
        count += values[position] > threshold
    return count


@noalloc_kernel
def count_reaching(values: Floats, threshold: float) -> int:
    return count_above(values, np.nextafter(threshold, -np.inf))


@noalloc_kernel
def select(values: Floats, rank: int, scratch: Floats) -> float:
    """The value that `rank` others follow in sorted order."""
    while True:
        pivot = _pivot(values, rank)
        if rank < count_above(values, pivot):
            values = keep_beyond(values, pivot, 1.0, scratch)
            continue
        rank -= count_reaching(values, pivot)
        if rank < 0:
            return pivot
        values = keep_beyond(values, pivot, -1.0, scratch)


@inline_ir
def keep_beyond(values: Floats, threshold: float, sense: float, kept: Floats) -> Floats:
    """Copy the values above a threshold (sense 1) or below it (-1) to the start of `kept`."""
    count, limit = np.uint64(0), sense * threshold
    for position in range(len(values)):
        value = values[position]
        kept[count] = value
        count += np.uint64(sense * value > limit)
    return kept[:count]


@noalloc_kernel
def _pivot(values: Floats, rank: int) -> float:
    """One of a few values: near the rank, but towards the middle, so that the larger side goes."""
    stride = len(values) // _PIVOT_CHOICES
    if stride < 8:
        return values[len(values) // 2]
    wanted = int(2 + (_PIVOT_CHOICES - 4) * rank / len(values))
    pivot = np.inf
    for choice in range(_PIVOT_CHOICES):
        value, above = values[choice * stride], 0
        for other in range(_PIVOT_CHOICES):
            above += values[other * stride] > value
        pivot = min(pivot, value if above <= wanted else np.inf)
    return pivot
