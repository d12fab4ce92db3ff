"""Cuts each feature into the bins that no split tells apart.

Feature `f` has two sides: `2f` looks up, and `2f + 1` looks down, at negated values. A literal says
that a value has got to some bin of a side, or past it. Literals are numbered side by side, so that
a larger number always means further.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.problem.steps import SMALLEST_AMOUNT

# No feature gets near this, and float32 has room above it.
LARGEST = 1e38
# A bin that is this narrow, relative to its values, is one number but for rounding.
POINT_WIDTH = 1e-14
_SIGN = np.int64(-(2**63))


class Bins(NamedTuple):
    """The last three have a value for each literal, in its side's own direction."""

    side_start: Ints  # each side's first literal, which always holds; last, their number
    start: Floats  # the least value in the bin
    safe: Floats  # the least that is still in the bin as a float32
    edge: Floats  # a safe one with few digits, which also survives being written as a float32

    def of_side(self, side: int) -> slice:
        return slice(*self.side_start[side : side + 2])

    def cuts(self, feature: int) -> Floats:
        """As `make_bins` took them. Looking down, each bin but the first starts at a cut."""
        return -self.start[self.of_side(2 * feature + 1)][:0:-1]

    def number(self, feature: int) -> int:
        return int(self.side_start[2 * feature + 1] - self.side_start[2 * feature])


def make_bins(cuts: Sequence[Floats]) -> Bins:
    """Each feature's cuts are sorted. A value that equals one is in the bin below it."""
    starts = [
        np.append(-np.inf, side) for c in cuts for side in (np.nextafter(c, np.inf), -c[::-1])
    ]
    side_start = np.cumsum([0, *map(len, starts)])
    start = np.concatenate(starts)
    with np.errstate(over="ignore", invalid="ignore"):
        above = start.astype(np.float32)
        above = np.where(above < start, np.nextafter(above, np.float32(np.inf)), above)
        rounds_up = (np.nextafter(above, np.float32(-np.inf)).astype(float) + above) / 2
        is_tied_down = rounds_up.astype(np.float32) != above
        rounds_up = np.where(is_tied_down, np.nextafter(rounds_up, np.inf), rounds_up)
        # A file may hold a float32 in place of its library's finer threshold, as LightGBM's ONNX
        # does. A value that falls to exactly that one would be on either side.
        is_downward = np.repeat(np.arange(len(starts)) % 2 == 1, np.diff(side_start))
        is_unsure = (rounds_up < start) | (is_downward & (start > -np.inf) & (above != 0))
        inner = np.where(is_unsure, np.nextafter(above, np.float32(np.inf)), above)
    safe, edge = np.maximum(start, rounds_up), inner.astype(str).astype(float)
    edge = np.where(np.abs(edge) < SMALLEST_AMOUNT, SMALLEST_AMOUNT * (edge > 0), edge)

    # A narrow bin makes do with the float32 inside it, and one that has none with its own ends.
    lengths = np.repeat(np.diff(side_start)[::2], 2 * np.diff(side_start)[::2])
    firsts = np.repeat(side_start[:-1:2], 2 * np.diff(side_start)[::2])
    mirror = 2 * (firsts + lengths) - 1 - np.arange(len(start))
    has_float32 = above <= -start[mirror]
    edge = np.where(edge <= -edge[mirror], edge, above)
    # But answers pass over a bin of a single number, such as the mean that a scaler takes to zero.
    is_point = -start[mirror] - start <= POINT_WIDTH * np.abs(start)
    return Bins(side_start, start, *np.where(has_float32 | is_point, [safe, edge], start))


def find_cuts(column: Column, thresholds: Floats) -> tuple[Floats, bool]:
    """For each threshold, the last double on its near side; and whether the column falls.

    Bisection finds it whatever the rounding. If all numbers are on one side, it is out of reach.
    A value that the column turns into NaN counts as the first of its blank range.
    """

    def values(doubles: Floats) -> Floats:
        seen = column(doubles)
        return np.where(np.isnan(seen), column.blank[0], seen) if column.blank else seen

    at_lowest, at_highest = values(np.array([-LARGEST, LARGEST]))
    falls = bool(at_lowest > at_highest)
    low = np.full(len(thresholds), _ranks(np.array([-LARGEST])))
    high = np.full(len(thresholds), _ranks(np.array([LARGEST])))
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_near = (values(_doubles(middle)) <= thresholds) != falls
        low, high = np.where(is_near, middle, low), np.where(is_near, high, middle)
    return _doubles(low), falls


def _ranks(doubles: Floats) -> Ints:
    """Integers in the order of the doubles, with no gaps between them."""
    bits = doubles.view(np.int64)
    return np.where(bits < 0, _SIGN - bits, bits)


def _doubles(ranks: Ints) -> Floats:
    return np.where(ranks < 0, _SIGN - ranks, ranks).view(np.float64)
