"""Turns Arrow columns into arrays, and says which rows hold something unusable."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats, Ints
from optworkers.io.tables.columns import MISSING, UNREADABLE, fold

Rows: TypeAlias = pa.RecordBatch | pa.Table
Faults = dict[int, str]  # a row's position in the batch -> a message naming column and value

TENSOR_TYPES = (pa.float64(), pa.float32(), pa.int64())  # these mix without losing digits
DECIMAL_COMMA = re.compile(r"(?<=\d),(?!\d{3}$)(?=\d+$)")  # in 1,500 it may mark thousands


def read_matrix(rows: Rows, names: Sequence[str]) -> Floats:
    """A C-ordered (rows, names) matrix. Empty and unreadable cells are NaN; infinities stay."""
    if not names or not rows.num_rows:
        return np.empty((rows.num_rows, len(names)))
    selected = rows.select(names)
    batches = selected.to_batches() if isinstance(selected, pa.Table) else [selected]
    blocks = [_matrix(batch) for batch in batches if batch.num_rows]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def read_numbers(
    rows: Rows, names: Sequence[str], may_be_empty: Collection[str] = (), infinity: float = 0.0
) -> tuple[Floats, Faults]:
    """The matrix of `read_matrix`, and a fault for each row that is not all finite.

    In the columns `may_be_empty`, an empty cell is NaN and no fault. Nor is `infinity`, if given.
    """
    values = read_matrix(rows, names)
    usable = np.isfinite(values)
    if usable.all():
        return values, {}
    usable |= values == infinity
    unreadable, columns = find_unreadable(rows), rows.select(names).columns
    for position, name in enumerate(names):
        if name in may_be_empty:
            gaps = np.isnan(values[:, position])
            gaps[list(unreadable)] = False
            if columns[position].type not in TENSOR_TYPES:  # any other text is NaN too
                gaps[gaps] = list(map(_is_empty, columns[position].filter(gaps).to_pylist()))
            usable[:, position] |= gaps
    faulty = np.flatnonzero(~usable.all(axis=1))
    return values, {
        row: unreadable.get(row)
        or complaint(names[position], columns[position][row].as_py(), "not a finite number")
        for row, position in zip(
            faulty.tolist(), usable[faulty].argmin(axis=1).tolist(), strict=True
        )
    }


def read_levels(
    rows: Rows,
    name: str,
    levels: Sequence[str],
    may_be_empty: Collection[str] = (),
    fault: str = "not one of its levels",
) -> tuple[Ints, Faults]:
    """Each cell's position in `levels`, or -1 with a fault.

    If the column is among `may_be_empty`, an empty cell that is no level is -1 and no fault.
    """
    column = rows[name]
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.string())
    encoded = column.dictionary_encode(null_encoding="encode")
    cells = encoded.dictionary.to_pylist()
    excused = np.array([name in may_be_empty and _is_empty(cell) for cell in cells], dtype=bool)
    codes: Any = np.from_dlpack(encoded.indices)  # `to_numpy` would import pandas
    positions = np.array(_level_positions(cells, levels), dtype=np.int64)[codes]
    unreadable, is_excused = find_unreadable(rows), excused[codes]
    is_excused[list(unreadable)] = False
    return positions, {
        row: unreadable.get(row) or complaint(name, column[row].as_py(), fault)
        for row in np.flatnonzero((positions < 0) & ~is_excused).tolist()
    }


def find_unreadable(rows: Rows, notes: str = UNREADABLE) -> Faults:
    """The rows of a CSV file that are broken, or hold text in place of a number.

    Their cells read as empty, so a job that accepts empty cells must ask for these.
    """
    if notes not in rows.schema.names or rows[notes].null_count == rows.num_rows:
        return {}
    return {row: note for row, note in enumerate(rows[notes].to_pylist()) if note}


def python_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Like `to_pylist`, with times in nanoseconds as text: Python's own types cannot hold them."""
    values = column.cast(_without_nanoseconds(column.type)).to_pylist()
    if getattr(column.type, "unit", None) == "ns":  # pandas' unit, even for whole days
        return [text and text.replace(".000000000", "") for text in values]
    return values


def python_rows(rows: Rows) -> list[dict[str, Any]]:
    """A dict of `python_values` for each row."""
    columns = map(python_values, rows.columns)
    return [dict(zip(rows.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _without_nanoseconds(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_without_nanoseconds(each.type)) for each in kind])
    if pa.types.is_map(kind):
        return pa.map_(_without_nanoseconds(kind.key_type), _without_nanoseconds(kind.item_type))
    if pa.types.is_nested(kind):
        return pa.large_list(_without_nanoseconds(kind.value_type))
    return pa.string() if getattr(kind, "unit", None) == "ns" else kind


def _is_empty(cell: object) -> bool:
    return str(cell).strip().lower() in MISSING  # None and NaN are spelt so too


def _matrix(batch: pa.RecordBatch) -> Floats:
    if not set(batch.schema.types).issubset(TENSOR_TYPES):
        batch = pa.RecordBatch.from_arrays(list(map(_numeric, batch.columns)), batch.schema.names)
    return batch.to_tensor(null_to_nan=True).to_numpy().astype(np.float64, copy=False)


def _numeric(column: pa.Array) -> pa.Array:
    kind = column.type
    if kind in TENSOR_TYPES:
        return column
    if pa.types.is_dictionary(kind):
        return _numeric(column.dictionary_decode())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column.cast(pa.float64(), safe=False)
    from optworkers.io.tables.numerals import parse_numbers

    # Decimals go through text too: Arrow's direct cast can miss the nearest float.
    return parse_numbers(column.cast(pa.string()), decimal=None)[0]


def _level_positions(cells: list[object], levels: Sequence[str]) -> list[int]:
    """An exact spelling first; else the one level that means the same."""
    exact = {level: position for position, level in enumerate(levels)}
    meanings = [_meaning(level) for level in levels]
    counts = Counter(meanings)
    alike = {meaning: place for place, meaning in enumerate(meanings) if counts[meaning] == 1}
    return [
        -1 if cell is None else exact.get(str(cell), alike.get(_meaning(str(cell)), -1))
        for cell in cells
    ]


def _meaning(text: str) -> str | Decimal:
    """What `Clerk ` shares with `clerk`, `2.0` and `2,0` with `2`, and `TRUE` with `1`."""
    folded = fold(text)
    with suppress(InvalidOperation):
        number = Decimal({"true": "1", "false": "0"}.get(folded) or DECIMAL_COMMA.sub(".", folded))
        if number.is_finite():
            return number
    return folded


def complaint(name: str, cell: object, fault: str) -> str:
    """The message for a row with an unusable cell."""
    return f"{name} is empty" if cell is None else f"{name} is {cell!r:.80}, {fault}"
