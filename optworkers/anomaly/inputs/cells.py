"""Turns the columns of a batch into numbers, level codes, labels and log-likelihoods."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optworkers._util.arrays import Flags, Floats
from optworkers.anomaly.detector import Invariant
from optworkers.anomaly.likelihood.columns import Cells
from optworkers.anomaly.objectives.tiles import LARGEST
from optworkers.errors import InputError
from optworkers.io.tables import complaint, find_unreadable, read_levels, read_matrix
from optworkers.io.tables.cells import Faults, Rows
from optworkers.io.tables.columns import fold
from optworkers.io.tables.numerals import MISSING, parse_numbers

# Begins the names of the columns that a timeline adds. The one of just this name holds faults.
PAST = "optworkers:past:"
TRAIT = f"{PAST}trait:"  # and of those that tell where a column's odd cell is the device's own
# Only a CSV file declares its decimal mark. Elsewhere a point is one only in cells such as these.
_SHOWS_DECIMAL_POINT = r"[$£%]|\.[0-9]{2}\b"


def read_log_likelihood(rows: Rows, names: Sequence[str]) -> tuple[Floats, Faults]:
    """The matrix, and a fault for each row with an empty cell or plus infinity."""
    matrix = read_matrix(rows, names)
    faults: Faults = {}
    if not matrix.max(initial=0) < LARGEST:
        for name, column in zip(names, matrix.T, strict=True):
            complain(faults, rows, name, ~(column < LARGEST), "not a log-likelihood")
    return matrix, faults | find_unreadable(rows)


def read_raw(
    rows: Rows, names: Sequence[str], levels: Mapping[str, list[str]], may_be_blank: bool = False
) -> tuple[dict[str, Floats], Faults]:
    """Numbers and level codes. Cells may be empty, but all of a row's only if `may_be_blank`."""
    cells: dict[str, Floats] = {}
    faults: Faults = {}
    all_empty = np.full(rows.num_rows, not may_be_blank)
    for name in names:
        if name in levels:
            cells[name] = level_codes(rows, name, levels[name])
        else:
            cells[name], unusable = _numbers(rows, name)
            complain(faults, rows, name, unusable, "not a finite number")
        all_empty &= np.isnan(cells[name])
    empty_rows = dict.fromkeys(np.flatnonzero(all_empty).tolist(), "every scored column is empty")
    return cells, empty_rows | faults | find_unreadable(rows)


def breaches(invariants: Sequence[Invariant], rows: Rows, cells: Cells) -> dict[str, Flags]:
    """Each way to break an invariant, and the rows that do."""
    found = {}
    for each in invariants:
        if isinstance(each.constant, str):
            values, constant = level_codes(rows, each.column, [each.constant]), 0.0
        elif each.constant is not None:
            values, unusable = _numbers(rows, each.column)
            values, constant = np.where(unusable, np.inf, values), each.constant
        else:
            values = cells[each.column]
        if each.constant is not None:
            # The same number may come as float32 today, and as text tomorrow.
            found[each.changed] = np.abs(values - constant) > 1e-7 * abs(constant)
        if each.is_filled:
            found[each.emptied] = np.isnan(values)
    return found


def read_labels(rows: Rows, name: str, source: str = "The input") -> Floats:
    """1, 0, or NaN for unknown. Refuses anything else."""
    labels = level_codes(rows, name, ["0", "1"])
    if len(others := np.flatnonzero(labels > 1)):
        raise InputError(
            f"{source}: the label column {name!r} holds {rows[name][others[0]].as_py()!r}. "
            "Use 1 for an anomaly, 0 for a normal row, and an empty cell for unknown."
        )
    return labels


def level_codes(rows: Rows, name: str, levels: Sequence[str]) -> Floats:
    """Each cell's position in `levels`; one past the last for any other; NaN if it is empty."""
    distinct, indices = distinct_cells(rows, name)
    positions, _ = read_levels(pa.record_batch({name: distinct}), name, levels)
    codes = np.where(positions < 0, len(levels), positions).astype(np.float64)
    codes[[_is_missing(cell) for cell in distinct.to_pylist()]] = np.nan
    return codes[indices]


def count_levels(rows: Rows, name: str) -> Counter[str]:
    """How often each value occurs, whatever its letter case and stray spaces."""
    distinct, indices = distinct_cells(rows, name)
    counts: Counter[str] = Counter()
    for cell, count in zip(distinct.to_pylist(), np.bincount(indices).tolist(), strict=True):
        if not _is_missing(cell):
            counts[fold(str(cell))] += count
    return counts


def numbers_in(rows: Rows, name: str) -> Floats:
    """NaN for an empty or unreadable cell. Text such as `$1,234.00` and `8.90%` is a number."""
    values = read_matrix(rows, [name])[:, 0]
    if pa.types.is_primitive(rows[name].type) or not np.isnan(values).any():
        return values
    distinct, indices = distinct_cells(rows, name)
    signed = pc.if_else(pc.match_substring_regex(distinct, _SHOWS_DECIMAL_POINT), distinct, None)
    numbers, _ = parse_numbers(signed, ".", "as_written")
    return np.where(np.isnan(values), numbers.to_numpy(zero_copy_only=False)[indices], values)


def usable_rows(rows: int, faults: Faults) -> Flags:
    usable = np.ones(rows, bool)
    usable[list(faults)] = False
    return usable


def _is_missing(cell: str | None) -> bool:
    return cell is None or fold(cell) in MISSING


def distinct_cells(rows: Rows, name: str) -> tuple[pa.Array, np.ndarray]:
    column = rows[name]
    if not pa.types.is_integer(column.type):  # of those, only the distinct ones need spelling out
        column = column.cast(pa.large_string())
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.cast(pa.large_string()), np.from_dlpack(encoded.indices)


def _numbers(rows: Rows, name: str) -> tuple[Floats, Flags]:
    """The values with NaN for any that are unusable, and which those are."""
    values = numbers_in(rows, name)
    unusable = np.abs(values) >= LARGEST
    if not pa.types.is_primitive(rows[name].type):  # text that is no number reads as NaN too
        unusable |= np.isnan(values) & ~np.isnan(level_codes(rows, name, []))
    return np.where(unusable, np.nan, values), unusable


def complain(faults: Faults, rows: Rows, name: str, where: Flags, fault: str) -> None:
    column = rows[name]
    for row in np.flatnonzero(where).tolist():
        if row not in faults:
            faults[row] = complaint(name, column[row].as_py(), fault)


def messages(rows: int, faults: Faults) -> pa.Array:
    if not faults:
        return pa.nulls(rows, pa.string())
    return pa.array(map(faults.get, range(rows)), pa.string())
