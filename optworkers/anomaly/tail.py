"""Percentile counts and Cohen's d for a population, in one pass over the matrix.

A sample brackets each candidate's three percentiles. The pass counts and sums the scores above the
bracket, and keeps only the few inside it, among which the percentiles are then found exactly.
"""

import math
from typing import NamedTuple

import numpy as np

from optworkers.anomaly.lanes import (
    LANES,
    count_bits,
    load,
    lowest_bit,
    prefetch,
    store,
    total,
    zeros,
)
from optworkers.anomaly.tiles import CACHE_LINE, Tiles, aligned_empty, score_tile, score_tiles
from optworkers.arrays import Floats, Ints
from optworkers.compiled import kernel
from optworkers.vectors import maximum, pack

SD_GUARD = 1e-8  # the published standardisation divides by sd + 1e-8
MISSED = -1
_MARGIN = 3.5  # a bracket's allowance for sampling error, in standard deviations
_MOST_BAND_VALUES = 2**22  # kept at once, over all the candidates of a pass
_CACHE_BYTES = (30_000, 220_000)
_SURE_COPIES = 4
_NEARLY_ONE = 1 - 1e-6

# What the pass learns of one candidate's scores.
_TALLY = np.dtype(
    [
        ("centre", "f8"),  # the mean
        ("low", "f8"),
        ("high", "f8"),
        ("squares", "f8"),  # of all deviations from the mean
        ("excess", "f8"),  # by how much the scores above `high` exceed it, in all
        ("above_high", "i8"),
        ("from_high", "i8"),  # `from` includes scores equal to the end
        ("from_low", "i8"),
        ("inside", "i8"),  # scores strictly between `low` and `high`, which make the band
        ("room", "i8"),  # more of them than this is a miss too
    ]
)


class Tails(NamedTuple):
    counts: Ints  # (candidates, 3): the rows above each percentile
    cohens_d: Floats  # at the middle percentile; 0 where a side has under two finite rows


class Ranks(NamedTuple):
    """Where percentiles fall among the finite scores, from the top."""

    above: Ints  # (candidates, 3): how many sorted scores follow the lower neighbour
    fraction: Floats  # the way from the lower neighbour to the upper


def measure_tails(
    tiles: Tiles, weights: Floats, means: Floats, ranks: Ranks, margin: float = _MARGIN
) -> Tails:
    """Measure each candidate; those whose bracket misses are measured again with a wider one."""
    tails = Tails(np.full_like(ranks.above, MISSED), np.empty(len(weights)))
    sample_rows = min(tiles.rows, LANES * math.ceil(3 * tiles.rows ** (2 / 3) / LANES))
    ends = _sample_ranks(ranks.above * (sample_rows / tiles.rows), margin)
    block = _block_tiles(tiles)
    tallies = np.zeros(len(weights), _TALLY)
    tallies["centre"] = means
    tallies["room"] = np.minimum(1, 2 * (ends[:, 1] - ends[:, 0]) / sample_rows) * tiles.rows
    capacity = LANES * (int(tallies["room"].max()) // LANES + block + 2)
    at_once = max(1, min(len(weights), 64, _MOST_BAND_VALUES // capacity))
    bands = aligned_empty(at_once * capacity).reshape(at_once, capacity)
    for start in range(0, len(weights), at_once):
        part = slice(start, start + at_once)
        _bracket(tiles.values, sample_rows, weights[part], ends[part], tallies[part])
        _tally(tiles.values, block, weights[part], tallies[part], bands)
        _settle(
            tiles.rows,
            tallies[part],
            bands,
            Ranks(ranks.above[part], ranks.fraction[part]),
            Tails(tails.counts[part], tails.cohens_d[part]),
        )
    missed = tails.counts.min(axis=1) == MISSED
    if missed.any():
        their_ranks = Ranks(ranks.above[missed], ranks.fraction[missed])
        again = measure_tails(tiles, weights[missed], means[missed], their_ranks, 4 * margin)
        tails.counts[missed], tails.cohens_d[missed] = again
    return tails


def _sample_ranks(expected: Floats, margin: float) -> Ints:
    """For each candidate, two ranks in the sample that very likely enclose its percentiles."""
    top, bottom = expected.min(axis=1), expected.max(axis=1)
    ends = [top - margin * np.sqrt(top + 1), bottom + margin * np.sqrt(bottom + 1)]
    return np.column_stack(ends).astype(np.int64)


def _block_tiles(tiles: Tiles) -> int:
    """As many as stay in the first-level cache or, for a wide matrix, well inside the second."""
    first, second = (size // tiles.values[0].nbytes for size in _CACHE_BYTES)
    return max(1, min(16, first), min(4, second))


@kernel(_nrt=False)
def _count_above(values: Floats, level: float) -> int:
    """Here and below, `values` is padded with NaN to a whole number of lanes."""
    count = 0
    for start in range(0, len(values), LANES):
        count += count_bits(pack(load(values, start) > level))
    return count


@kernel(_nrt=False)
def _select(values: Floats, fewest: int, most: int) -> float:
    """A value with `fewest` to `most` others above it or, where ties forbid that, the next one up.

    Bisects with the values themselves as pivots, which come in random order. Counting is all
    vector compares, so this beats a quickselect although it reads each value about 2 ln n times.
    """
    too_low, high_enough = -np.inf, np.inf
    for start in range(0, len(values), LANES):
        lanes = load(values, start)
        open_lanes = pack(lanes > too_low) & pack(lanes < high_enough)
        while open_lanes:
            pivot = values[start + lowest_bit(open_lanes)]
            count = _count_above(values, pivot)
            if count > most:
                too_low = pivot
            elif count >= fewest:
                return pivot
            else:
                high_enough = pivot
            open_lanes = pack(lanes > too_low) & pack(lanes < high_enough)
    return high_enough


@kernel
def _bracket(
    values: Floats, sample_rows: int, weights: Floats, ends: Ints, tallies: np.ndarray
) -> None:
    """Set each bracket to the sample's scores at about the ranks in `ends`."""
    scores = aligned_empty(-(-sample_rows // LANES) * LANES)
    for candidate in range(len(weights)):
        score_tiles(values, weights[candidate], scores)
        top, bottom = ends[candidate, 0], ends[candidate, 1]
        slack = (bottom - top) // 12
        tally = tallies[candidate]
        tally.high = _select(scores, top - slack, top) if top >= 0 else np.inf
        tally.low = _select(scores, bottom, bottom + slack) if bottom < sample_rows else -np.inf


@kernel
def _tally(values: Floats, block: int, weights: Floats, tallies: np.ndarray, bands: Floats) -> None:
    """The pass: each block of tiles is read from memory once, and scored for every candidate."""
    scratch = aligned_empty(LANES + 1)  # `lowest_bit` of an empty mask points one past the lanes
    tile_size = values.shape[1] * LANES
    lines_each = block * tile_size * 8 // CACHE_LINE // len(weights) + 1
    for first in range(0, len(values), block):
        stop = min(first + block, len(values))
        for candidate in range(len(weights)):
            # Memory would idle meanwhile, so each candidate fetches a bit of the next block.
            for line in range(candidate * lines_each, (candidate + 1) * lines_each):
                prefetch(values, stop * tile_size + line * CACHE_LINE // 8)
            tally, band = tallies[candidate], bands[candidate]
            if tally.inside <= tally.room:
                _tally_block(values, first, stop, weights[candidate], tally, band, scratch)


@kernel(_nrt=False)
def _tally_block(
    values: Floats,
    first: int,
    stop: int,
    weights: Floats,
    tally: np.record,
    band: Floats,
    scratch: Floats,
) -> None:
    """Padding is NaN, which fails every comparison and which `maximum` drops."""
    mean, low, high, inside = tally.centre, tally.low, tally.high, tally.inside
    squares = excess = zeros()
    above_high = from_high = from_low = 0
    for index in range(first, stop):
        scores = score_tile(values, index, weights)
        deviations = scores - mean
        squares += maximum(deviations * deviations, 0.0)
        excess += maximum(scores - high, 0.0)
        reach_high = pack(scores >= high)
        above_high += count_bits(pack(scores > high))
        from_high += count_bits(reach_high)
        from_low += count_bits(pack(scores >= low))
        store(scratch, 0, scores)
        inside = _append(band, inside, scratch, pack(scores > low) & ~reach_high)
    tally.squares += total(squares)
    tally.excess += total(excess)
    tally.above_high += above_high
    tally.from_high += from_high
    tally.from_low += from_low
    tally.inside = inside


@kernel(inline="always")
def _append(band: Floats, length: int, scores: Floats, mask: int) -> int:
    """Copy the scores that a mask picks. Copying a few too many beats a mispredicted branch."""
    end = length + count_bits(mask)
    while True:
        for _ in range(_SURE_COPIES):
            band[np.uint64(length)] = scores[np.uint64(lowest_bit(mask))]
            length += 1
            mask &= mask - 1
        if not mask:
            return end


@kernel
def _settle(rows: int, tallies: np.ndarray, bands: Floats, ranks: Ranks, tails: Tails) -> None:
    """Turn each tally into counts and Cohen's d, or mark it as missed."""
    for candidate in range(len(tallies)):
        tally = tallies[candidate]
        if tally.inside > tally.room:
            continue
        band = bands[candidate, : -(-tally.inside // LANES) * LANES]
        for position in range(tally.inside, len(band)):
            band[position] = np.nan
        for which in range(3):
            rank, fraction = ranks.above[candidate, which], ranks.fraction[candidate, which]
            cut = _cut(tally, band, rows, rank, fraction)
            count = MISSED if np.isnan(cut) else _rows_above(tally, band, cut)
            tails.counts[candidate, which] = count
            if which == 1:
                excess = _excess_over(tally, band, cut) + count * (cut - tally.centre)
                tails.cohens_d[candidate] = _cohens_d(rows, count, excess, tally.squares)


@kernel(_nrt=False)
def _cut(tally: np.record, band: Floats, rows: int, rank: int, fraction: float) -> float:
    """The greatest score that is not above a percentile; NaN if the bracket does not hold it."""
    lower = _score_at(tally, band, rank)
    if rank == 0 or fraction < _NEARLY_ONE or np.isnan(lower):
        return lower
    # NumPy interpolates between standardised scores, and may round up to the upper one.
    upper = _score_at(tally, band, rank - 1)
    scale = math.sqrt(tally.squares / rows) + SD_GUARD
    start, end = (lower - tally.centre) / scale, (upper - tally.centre) / scale
    return lower if end - (end - start) * (1 - fraction) < end else upper


@kernel(_nrt=False)
def _score_at(tally: np.record, band: Floats, rank: int) -> float:
    """The sorted score that `rank` others follow; NaN if it lies outside the bracket."""
    if rank < tally.above_high or rank >= tally.from_low:
        return np.nan
    if rank < tally.from_high:
        return tally.high
    within = rank - tally.from_high
    return _select(band, within, within) if within < tally.inside else tally.low


@kernel(inline="always")
def _rows_above(tally: np.record, band: Floats, cut: float) -> int:
    return tally.above_high if cut == tally.high else tally.from_high + _count_above(band, cut)


@kernel(_nrt=False)
def _excess_over(tally: np.record, band: Floats, cut: float) -> float:
    """By how much the scores above `cut` exceed it, in all."""
    excess = zeros()
    for start in range(0, len(band), LANES):
        excess += maximum(load(band, start) - cut, 0.0)
    up_to_high = tally.from_high * (tally.high - cut) if tally.from_high else 0.0
    return total(excess) + up_to_high + tally.excess


@kernel
def _cohens_d(rows: int, flagged: int, excess: float, squares: float) -> float:
    """From the flagged scores' summed deviation, and the squared deviations of all scores."""
    if flagged < 2 or rows - flagged < 2:
        return 0.0
    difference = excess / flagged + excess / (rows - flagged)
    within = squares - difference * excess
    return difference / math.sqrt(within / (rows - 2)) if within > 0 else np.inf
