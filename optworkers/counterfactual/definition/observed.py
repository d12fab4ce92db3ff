"""The range and spread of each column of a reference table, read once and in flat memory."""

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats
from optworkers.counterfactual.problem import Feature
from optworkers.errors import InputError
from optworkers.io.tables import (
    ColumnType,
    column_names,
    find_unreadable,
    open_table,
    read_levels,
    read_matrix,
)
from optworkers.jobs.schema import CsvOptions

STRAY_ROWS, STRAY_SHARE = 3, 0.01  # units, totals and typing slips may be passed over


class Observed(NamedTuple):
    """What one column holds. `low` is above `high` when it holds no number."""

    low: float
    high: float
    deviation: float  # 0 unless asked for
    is_full: bool  # every cell is an amount


class Reference(NamedTuple):
    """The `ranges_from` table."""

    has: Callable[[Sequence[str]], Sequence[str]]  # those of some columns that it holds, in order
    # Some features, as blocks of `read_cells`.
    blocks: Callable[[Sequence[Feature]], Iterable[Floats]]
    integers: Callable[[Sequence[str]], Collection[str]]  # those that have an integer type
    in_memory: Any = None  # the table itself, if it is no file


def read_cells(batch: pa.RecordBatch, features: Sequence[Feature]) -> Floats:
    """A line for each row. A category is its level's position, and an unusable cell is NaN."""
    numbers = read_matrix(batch, [feature.name for feature in features if not feature.levels])
    if numbers.shape[1] == len(features):
        return numbers
    cells = np.empty((batch.num_rows, len(features)), order="F")
    cells[:, [not feature.levels for feature in features]] = numbers
    for column, feature in zip(cells.T, features, strict=True):
        if feature.levels:
            column[:] = read_levels(batch, feature.name, feature.levels)[0]
            column[column < 0] = np.nan
    return cells


def integer_columns(schema: pa.Schema) -> set[str]:
    return {f.name for f in schema if pa.types.is_integer(f.type) or pa.types.is_boolean(f.type)}


def file_reference(location: str | None, csv: CsvOptions) -> Reference | None:
    """Streams the columns of a `ranges_from` file, if there is one."""
    if location is None:
        return None

    def blocks(features: Sequence[Feature]) -> Iterator[Floats]:
        rows, unreadable, example = 0, 0, ""
        uses = {f.name: ColumnType.LEVEL if f.levels else ColumnType.NUMBER for f in features}
        for batch in open_table(location, uses, csv).batches():
            faults = find_unreadable(batch)
            rows, unreadable = rows + batch.num_rows, unreadable + len(faults)
            example = next(iter(faults.values()), example)
            yield read_cells(batch, features)
        if unreadable > max(STRAY_ROWS, STRAY_SHARE * rows):
            raise InputError(
                f"{location}: {unreadable:,} of {rows:,} rows cannot be read, so its ranges would "
                f"be wrong. For one, {example}. Correct them, or the job's [csv] keys, which "
                "hold for all of its tables."
            )

    def has(names: Sequence[str]) -> list[str]:
        return list(filter(set(names).__contains__, column_names(location, csv, names)))

    def integers(names: Sequence[str]) -> set[str]:
        as_stored = open_table(location, dict.fromkeys(names, ColumnType.COPY), csv)
        return integer_columns(as_stored.schema)

    return Reference(has, blocks, integers)


def observe(blocks: Iterable[Floats], n_columns: int, with_deviations: bool) -> list[Observed]:
    """Describe each column of the (rows, columns) blocks, passing over cells that are not finite.

    A median needs its whole column, so the blocks wait on disk and return a column at a time.
    """
    low, high = np.full(n_columns, np.inf), np.full(n_columns, -np.inf)
    deviations = [0.0] * n_columns
    is_full, block_sizes = np.ones(n_columns, bool), []
    with tempfile.TemporaryFile() as spill:
        for block in blocks:
            finite = np.isfinite(block)
            is_full &= finite.all(axis=0)
            low = np.minimum(low, block.min(axis=0, where=finite, initial=np.inf))
            high = np.maximum(high, block.max(axis=0, where=finite, initial=-np.inf))
            if with_deviations:
                spill.write(block.T.tobytes())
                block_sizes.append(len(block))
        if with_deviations:
            deviations = list(map(deviation, _spilled_columns(spill, block_sizes, n_columns)))
    return list(map(Observed, low.tolist(), high.tolist(), deviations, is_full.tolist()))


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
