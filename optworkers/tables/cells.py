"""Turns Arrow columns into arrays, and says which rows hold something unusable."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from optworkers.arrays import Floats, Ints

Faults = dict[int, str]  # a row's position in the batch -> a message naming column and value


def read_numbers(rows: pa.RecordBatch | pa.Table, names: Sequence[str]) -> tuple[Floats, Faults]:
    """A C-ordered (rows, names) matrix, and a fault for each row that is not all finite.

    Empty and unreadable cells are NaN; infinities are kept.
    """
    values = np.empty((rows.num_rows, len(names)))
    for position, name in enumerate(names):
        values[:, position] = rows[name].cast(pa.float64()).to_numpy(zero_copy_only=False)
    faults: Faults = {}
    for row, position in zip(*np.nonzero(~np.isfinite(values)), strict=True):
        name = names[position]
        faults.setdefault(int(row), f"{name} is {rows[name][row].as_py()}, not a finite number")
    return values, faults


def read_levels(
    rows: pa.RecordBatch | pa.Table, name: str, levels: Sequence[str]
) -> tuple[Ints, Faults]:
    """Each cell's position in `levels`, or -1 with a fault."""
    position_of = {level: position for position, level in enumerate(levels)}
    cells = rows[name].to_pylist()
    positions = np.array([position_of.get(str(cell), -1) for cell in cells], dtype=np.int64)
    return positions, {
        int(row): f"{name} is {cells[row]!r}, not one of its levels"
        for row in np.flatnonzero(positions < 0)
    }
