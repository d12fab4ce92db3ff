"""Statistics of a stream of records, in memory that does not grow with it."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy

from optworkers._util.arrays import Flags, Floats, Ints

SAMPLE_SIZE = 1 << 19
FEWEST_TO_COMPARE = 10  # values in a group, and outside it
SIGNIFICANCE = 0.05


class Sample:
    """The finite values of a stream: all of them, or a random share once they are too many."""

    def __init__(self, most: int = SAMPLE_SIZE) -> None:
        self.count, self._most = 0, most
        self._share = 1.0
        self._held: list[Floats] = [np.empty(0)]
        self._size = 0
        self._random = np.random.default_rng(0)

    def add(self, values: Floats) -> None:
        values = values[np.isfinite(values)]
        self.count += len(values)
        self._held.append(self._thinned(values, self._share))
        self._size += len(self._held[-1])
        while self._size > self._most:
            self._share /= 2
            self._held = [self._thinned(self.values, 0.5)]
            self._size = len(self._held[0])

    @property
    def values(self) -> Floats:
        self._held = [np.concatenate(self._held)]
        return self._held[0]

    @property
    def weight(self) -> float:
        """How many values each one held stands for."""
        return self.count / max(self._size, 1)

    @property
    def note(self) -> str:
        """A sentence, led by a space, to own up to sampling; empty if nothing was left out."""
        return f" Drawn from a random sample of {self._size:,}." if self._share < 1 else ""

    def quantile(self, share: float) -> float:
        return float(np.quantile(self.values, share))

    def _thinned(self, values: Floats, share: float) -> Floats:
        return values if share == 1 else values[self._random.random(len(values)) < share]


class GroupComparison(NamedTuple):
    """Each group's mean beside that of all the other rows. NaN stands for no value."""

    size: Floats
    mean: Floats
    margin: Floats  # of error, at 95%
    rest: Floats
    is_tested: Flags
    sign: Ints  # 1 or -1 for a mean that is higher or lower than chance explains, else 0


@np.errstate(divide="ignore", invalid="ignore")
def compare(moments: Floats, is_share: bool) -> GroupComparison:
    """Test each large enough group, given the count, sum and sum of squares of every group.

    The significance level is divided among the groups (Bonferroni) and the two directions.
    """
    size, mean, variance = _summarize(moments)
    rest_size, rest, rest_variance = _summarize(moments.sum(axis=1, keepdims=True) - moments)
    is_tested = np.minimum(size, rest_size) >= FEWEST_TO_COMPARE
    if is_share:  # Fisher's exact test
        rows, hits = moments[:2].sum(axis=1)
        law = scipy.stats.hypergeom(rows, hits, size)
        chance = np.minimum(law.cdf(moments[1]), law.sf(moments[1] - 1))
    else:
        # Welch's test. A small group of skewed values is often low and narrow at once, so the
        # smaller side is never taken to vary less than the larger.
        wider = np.maximum(variance, rest_variance)
        larger_side = np.where(size > rest_size, variance / size, rest_variance / rest_size)
        smaller = np.minimum(size, rest_size)
        error = np.maximum(np.sqrt(wider / smaller + larger_side), 1e-9 * np.abs(mean))
        chance = scipy.special.stdtr(smaller - 1, -np.abs(mean - rest) / error)
    tests = 1 if np.count_nonzero(size) == 2 else max(is_tested.sum(), 1)  # two groups, one test
    differs = is_tested & (chance < SIGNIFICANCE / 2 / tests)
    margin = scipy.special.stdtrit(size - 1, 1 - SIGNIFICANCE / 2) * np.sqrt(variance / size)
    sign = np.where(differs, np.sign(mean - rest), 0).astype(np.int64)
    return GroupComparison(size, mean, margin, rest, is_tested, sign)


def _summarize(moments: Floats) -> tuple[Floats, Floats, Floats]:
    size, total, squares = moments
    return size, total / size, np.maximum(squares - total**2 / size, 0) / (size - 1)


def floats(column: pa.Array) -> Floats:
    """A column of numbers or flags, with NaN for null."""
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def flags(column: pa.Array) -> Flags:
    """A column of flags, with False for null."""
    return floats(column) == 1
