"""Percentile counts and Cohen's d for a population, in one pass over the matrix.

A sample brackets each candidate's three percentiles. The pass counts and sums the scores above the
bracket, and keeps only the few inside it, among which the percentiles are then found exactly.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from optworkers.anomaly.tiles import TILE_ROWS, Tiles, aligned_empty, score_tile, score_tiles
from optworkers.arrays import Floats
from optworkers.compiled import REORDER_SUMS, kernel

SD_GUARD = 1e-8  # the published standardisation divides by sd + 1e-8
MISSED = -1
_MARGIN = 3.5  # a bracket's allowance for sampling error, in standard deviations
_MOST_BAND_VALUES = 2**22  # kept at once, over all the candidates of a pass

# What the pass learns of one candidate's scores.
_TALLY = np.dtype(
    [
        ("centre", "f8"),  # the mean
        ("low", "f8"),
        ("high", "f8"),
        ("squares", "f8"),  # of all deviations from the mean
        ("excess", "f8"),  # the sum of the deviations of scores above `high`
        ("above_high", "i8"),
        ("from_high", "i8"),  # `from` includes scores equal to the end
        ("from_low", "i8"),
        ("inside", "i8"),
    ]
)


class Tails(NamedTuple):
    counts: np.ndarray  # (candidates, 3): the rows above each percentile
    cohens_d: Floats  # at the middle percentile; 0 where a side has under two finite rows


class Ranks(NamedTuple):
    """Where percentiles fall among the finite scores, from the top."""

    above: np.ndarray  # (candidates, 3): how many sorted scores follow the lower neighbour
    fraction: Floats  # the way from the lower neighbour to the upper


def measure_tails(
    tiles: Tiles, weights: Floats, means: Floats, ranks: Ranks, margin: float = _MARGIN
) -> Tails:
    """Measure each candidate; those whose bracket misses are measured again with a wider one."""
    tails = Tails(np.empty_like(ranks.above), np.empty(len(weights)))
    sample_tiles = min(len(tiles.values), math.ceil(3 * tiles.rows ** (2 / 3) / TILE_ROWS))
    sample_rows = min(tiles.rows, sample_tiles * TILE_ROWS)
    shares = ranks.above * (sample_rows / tiles.rows)
    least, most = shares.min(axis=1), shares.max(axis=1)
    ends = np.column_stack(
        [least - margin * np.sqrt(least + 1), most + margin * np.sqrt(most + 1)]
    ).astype(np.int64)
    widest = (ends[:, 1] - ends[:, 0]).max() / sample_rows
    capacity = math.ceil(min(1, 2 * widest) * tiles.rows) + TILE_ROWS
    at_once = max(1, min(len(weights), 64, _MOST_BAND_VALUES // capacity))
    bands = np.empty((at_once, capacity))
    tallies = np.zeros(len(weights), _TALLY)
    tallies["centre"] = means
    for start in range(0, len(weights), at_once):
        part = slice(start, start + at_once)
        _bracket(tiles.values, sample_rows, weights[part], ends[part], tallies[part])
        _tally(tiles.values, tiles.rows, weights[part], tallies[part], bands)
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


@kernel
def _count_above(values: Floats, level: float) -> int:
    count = 0
    for position in range(len(values)):
        count += values[position] > level
    return count


@kernel
def _select(values: Floats, fewest: int, most: int) -> float:
    """A value with `fewest` to `most` others above it or, where ties forbid that, the next one up.

    Bisects with the values themselves as pivots, which come in random order. Counting is all
    vector compares, so this beats a quickselect although it reads each value about 2 ln n times.
    """
    too_low, high_enough = -np.inf, np.inf
    for position in range(len(values)):
        pivot = values[position]
        if (pivot > too_low) & (pivot < high_enough):
            count = _count_above(values, pivot)
            if count > most:
                too_low = pivot
            elif count >= fewest:
                return pivot
            else:
                high_enough = pivot
    return high_enough


@kernel
def _bracket(
    values: Floats, sample_rows: int, weights: Floats, ends: np.ndarray, tallies: np.ndarray
) -> None:
    """Set each bracket to the sample's scores at about the ranks in `ends`."""
    scores = aligned_empty(-(-sample_rows // TILE_ROWS) * TILE_ROWS)
    sample = scores[:sample_rows]
    for candidate in range(len(weights)):
        score_tiles(values, weights[candidate], scores)
        top, bottom = ends[candidate, 0], ends[candidate, 1]
        slack = (bottom - top) // 12
        tally = tallies[candidate]
        tally.high = _select(sample, top - slack, top) if top >= 0 else np.inf
        tally.low = _select(sample, bottom, bottom + slack) if bottom < sample_rows else -np.inf


@kernel
def _tally(values: Floats, rows: int, weights: Floats, tallies: np.ndarray, bands: Floats) -> None:
    """The pass: each tile is read from memory once, and scored for every candidate."""
    scores = aligned_empty(TILE_ROWS)
    for index in range(len(values)):
        filled = min(TILE_ROWS, rows - index * TILE_ROWS)
        for candidate in range(len(weights)):
            score_tile(values, index, weights[candidate], scores)
            _add_up(scores, filled, tallies[candidate])
            _keep_inside(scores, tallies[candidate], bands[candidate])


@kernel(fastmath=REORDER_SUMS)
def _add_up(scores: Floats, filled: int, tally: np.record) -> None:
    mean, low, high = tally.centre, tally.low, tally.high
    squares = excess = 0.0
    above_high = from_high = from_low = 0
    for row in range(filled):
        score = scores[row]
        deviation = score - mean
        squares += deviation * deviation
        excess += deviation if score > high else 0.0
        above_high += score > high
        from_high += score >= high
        from_low += score >= low
    tally.squares += squares
    tally.excess += excess
    tally.above_high += above_high
    tally.from_high += from_high
    tally.from_low += from_low


@kernel(inline="always")
def _keep_inside(scores: Floats, tally: np.record, band: Floats) -> None:
    """Append the scores strictly inside the bracket. A bit mask spares a branch for each row."""
    low, high, inside = tally.low, tally.high, tally.inside
    if inside + TILE_ROWS > len(band):
        tally.inside = len(band) + 1
        return
    for word in range(TILE_ROWS // 64):
        mask = 0
        for bit in range(64):
            score = scores[64 * word + bit]
            mask |= np.int64((score > low) & (score < high)) << bit
        while mask:
            band[inside] = scores[64 * word + trailing_zeros(mask)]
            inside += 1
            mask &= mask - 1
    tally.inside = inside


@kernel
def _settle(rows: int, tallies: np.ndarray, bands: Floats, ranks: Ranks, tails: Tails) -> None:
    """Turn each tally into counts and Cohen's d, or mark it as missed."""
    for candidate in range(len(tallies)):
        tally = tallies[candidate]
        band = bands[candidate, : tally.inside]
        for which in range(3):
            above, fraction = ranks.above[candidate, which], ranks.fraction[candidate, which]
            cut = _cut(tally, band, rows, above, fraction) if tally.inside == len(band) else np.nan
            count = MISSED if np.isnan(cut) else _rows_above(tally, band, cut)
            tails.counts[candidate, which] = count
            if which == 1:
                excess = _excess_above(tally, band, cut)
                tails.cohens_d[candidate] = _cohens_d(rows, count, excess, tally.squares)


@kernel
def _cut(tally: np.record, band: Floats, rows: int, above: int, fraction: float) -> float:
    """The greatest score that is not above a percentile; NaN if the bracket does not hold it."""
    lower = _score_at(tally, band, above)
    if above == 0 or np.isnan(lower):
        return lower
    if _rows_above(tally, band, lower) < above:  # the upper neighbour ties with the lower
        return lower
    if lower == tally.high:
        return np.nan
    upper = tally.high
    for position in range(len(band)):
        upper = min(upper, band[position] if band[position] > lower else np.inf)
    # NumPy interpolates between standardised scores, and may round up to the upper one.
    scale = math.sqrt(tally.squares / rows) + SD_GUARD
    start, end = (lower - tally.centre) / scale, (upper - tally.centre) / scale
    return upper if end - (end - start) * (1 - fraction) >= end else lower


@kernel
def _score_at(tally: np.record, band: Floats, above: int) -> float:
    """The sorted score that `above` others follow."""
    if above < tally.above_high or above >= tally.from_low:
        return np.nan
    if above < tally.from_high:
        return tally.high
    within = above - tally.from_high
    return _select(band, within, within) if within < len(band) else tally.low


@kernel
def _rows_above(tally: np.record, band: Floats, cut: float) -> int:
    return tally.above_high if cut == tally.high else tally.from_high + _count_above(band, cut)


@kernel(fastmath=REORDER_SUMS)
def _excess_above(tally: np.record, band: Floats, cut: float) -> float:
    mean, excess = tally.centre, tally.excess
    if cut < tally.high and tally.from_high > tally.above_high:
        excess += (tally.from_high - tally.above_high) * (tally.high - mean)
    for position in range(len(band)):
        excess += band[position] - mean if band[position] > cut else 0.0
    return excess


@kernel
def _cohens_d(rows: int, flagged: int, excess: float, squares: float) -> float:
    """The squares within the two sides are all squares less those between the sides."""
    if flagged < 2 or rows - flagged < 2:
        return 0.0
    difference = excess / flagged + excess / (rows - flagged)
    within = squares - difference * excess
    return difference / math.sqrt(within / (rows - 2)) if within > 0 else np.inf
