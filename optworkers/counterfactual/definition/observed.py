"""The range and spread of each column of a reference table, read once and in flat memory."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

from optworkers.arrays import Floats


class Observed(NamedTuple):
    """What one column holds. `low` is above `high` when it holds no number."""

    low: float
    high: float
    deviation: float  # 0 unless asked for


def observe(blocks: Iterable[Floats], n_columns: int, with_deviations: bool) -> list[Observed]:
    """Describe each column of the (rows, columns) blocks, passing over cells that are not finite.

    A median needs its whole column, so the blocks wait on disk and return a column at a time.
    """
    low, high = np.full(n_columns, np.inf), np.full(n_columns, -np.inf)
    deviations = [0.0] * n_columns
    block_sizes = []
    with tempfile.TemporaryFile() as spill:
        for block in blocks:
            finite = np.isfinite(block)
            low = np.minimum(low, block.min(axis=0, where=finite, initial=np.inf))
            high = np.maximum(high, block.max(axis=0, where=finite, initial=-np.inf))
            if with_deviations:
                spill.write(block.T.tobytes())
                block_sizes.append(len(block))
        if with_deviations:
            deviations = list(map(deviation, _spilled_columns(spill, block_sizes, n_columns)))
    return list(map(Observed, low.tolist(), high.tolist(), deviations))


def deviation(values: Floats) -> float:
    """The median absolute deviation or, where most values are equal and that is 0, the mean one."""
    values = values[np.isfinite(values)]
    if len(values) == 0:
        return 0.0
    distances = np.abs(values - np.median(values))
    return float(np.median(distances) or distances.mean())


def _spilled_columns(spill: IO[bytes], block_sizes: list[int], n_columns: int) -> Iterator[Floats]:
    for position in range(n_columns):
        column = np.empty(sum(block_sizes))
        start = 0
        for size in block_sizes:
            spill.seek((start * n_columns + position * size) * column.itemsize)
            column[start : start + size] = np.frombuffer(spill.read(size * column.itemsize))
            start += size
        yield column
