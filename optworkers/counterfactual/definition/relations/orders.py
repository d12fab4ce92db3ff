"""Finds the order relations `a <= b` that every row of a table obeys, in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import noalloc_kernel
from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.definition.relations.agreement import Cells
from optworkers.counterfactual.definition.relations.sample import breaks_needed

LUCKY_ROWS = 3  # so many extreme values may be in a sample of the rows by luck
# More rows at a time suit SIMD; fewer drop a broken pair sooner.
ROWS_AT_ONCE = 128
COARSE_VALUES = 64  # of a column, which are enough to settle most pairs


class Order(NamedTuple):
    lesser: str
    greater: str

    def __str__(self) -> str:
        return f"{self.lesser} <= {self.greater}"

    @property
    def columns(self) -> tuple[str, ...]:
        return self

    def breaks(self, cells: Cells) -> Flags:
        return cells[self.lesser] > cells[self.greater]


class OrderFinder:
    """Keeps the pairs of columns that no row has broken yet."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._holds = ~np.eye(len(names), dtype=bool)  # by lesser and by greater column

    def add(self, cells: Cells) -> None:
        """Cells that are no amounts are NaN, and break nothing."""
        if self._holds.any():
            columns = np.array([cells[name] for name in self._names])
            _drop_broken(columns, self._overlapping(columns), self._holds)

    def orders(self, cells: Cells, stride: int) -> list[Order]:
        """Those that independence would have broken many times, by a sample of the rows."""
        if not self._holds.any():
            return []
        sample = np.array([cells[name] for name in self._names])
        is_amount, needed = ~np.isnan(sample), breaks_needed(len(sample) ** 2)
        pairs, found = self._overlapping(sample), []
        ordered = {at: np.sort(sample[at, is_amount[at]]) for at in np.unique(pairs).tolist()}
        for lesser, greater in pairs.tolist():
            if shared := np.count_nonzero(is_amount[lesser] & is_amount[greater]):
                least = (needed / stride + LUCKY_ROWS * (stride > 1)) / shared
                if _often_exceeds(ordered[lesser], ordered[greater], least):
                    found.append(Order(self._names[lesser], self._names[greater]))
        return found

    def _overlapping(self, columns: Floats) -> Ints:
        """Where the ranges of a pair do not overlap, they alone explain the order."""
        lowest = np.fmin.reduce(columns, 1, initial=np.inf)
        highest = np.fmax.reduce(columns, 1, initial=-np.inf)
        return np.argwhere(self._holds & (highest[:, None] > lowest)).copy()


def _often_exceeds(a: Floats, b: Floats, least: float) -> bool:
    """Whether a draw from one sorted column exceeds one from the other with this chance or more."""
    for run in (max(len(a) // COARSE_VALUES, 1), 1):
        # Each run counts as its least value, so a coarse count is never too high.
        firsts = a[: len(a) - len(a) % run : run]
        if run * b.searchsorted(firsts).sum() >= least * len(a) * len(b):
            return True
    return False


@noalloc_kernel
def _drop_broken(columns: Floats, pairs: Ints, holds: Flags) -> None:
    for pair in range(len(pairs)):
        lesser, greater = pairs[pair, 0], pairs[pair, 1]
        for first in range(0, columns.shape[1], ROWS_AT_ONCE):
            a, b = columns[lesser, first : first + ROWS_AT_ONCE], columns[greater, first:]
            breaks = 0
            for row in range(len(a)):
                breaks += a[row] > b[row]
            if breaks:
                holds[lesser, greater] = False
                break
