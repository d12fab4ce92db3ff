"""Turns a user's table into the cells and labels that a network is trained on."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats
from optworkers._util.wording import counted, listed
from optworkers.counterfactual.models.choice import find_class
from optworkers.errors import InputError
from optworkers.io.frames import as_batch, column_labels
from optworkers.io.tables import (
    ColumnType,
    CsvOptions,
    column_names,
    find_unreadable,
    open_table,
    read_levels,
    read_numbers,
    require_columns,
)
from optworkers.io.tables.columns import fold, is_numeric

MOST_LEVELS = 200  # text with more is an identifier or prose, which a network would learn by heart
MOST_NUMERIC_LEVELS = 10  # few, since a doubtful column is refused here, and not guessed at
LARGEST_NUMBER = 1e30  # leaves room for sums in single precision
FEWEST_ROWS = 20
FEWEST_OF_A_CLASS = 5  # one for each fold


class TrainingTable(NamedTuple):
    features: list[str]
    levels: dict[str, tuple[str, ...]]  # of the features that are categories
    cells: Floats  # (rows, features): a number or the position of a level; NaN if empty
    label: str
    labels: Floats  # amounts, or 1 for the second of `classes`
    classes: tuple[str, str] | None

    @property
    def integer_features(self) -> list[str]:
        """The numbers that are whole in every row. True and false are 1 and 0."""
        pairs = zip(self.features, self.cells.T, strict=True)
        return [name for name, cells in pairs if not (name in self.levels or np.any(cells % 1 > 0))]


def read_training_table(
    table: Any,
    label: str,
    features: Sequence[str] | None,
    ignore: Collection[str],
    categories: Collection[str],
    positive: object,
) -> TrainingTable:
    """Rows without a label are left out."""
    is_path = isinstance(table, str | PathLike)
    header = column_names(fspath(table), CsvOptions(), [label]) if is_path else column_labels(table)
    if not header:
        raise InputError("`table` must be a data frame, or the path of a Parquet or CSV file.")

    def as_in_header(names: Collection[str]) -> list[str]:
        names = [names] if isinstance(names, str) else list(map(str, names))
        return [header[position] for position in require_columns("`table`", header, names).values()]

    (label,), categories = as_in_header([label]), as_in_header(categories)
    left_out = {label, *as_in_header(ignore)}
    features = header if features is None else as_in_header(features)
    features = [name for name in features if name not in left_out]
    if not features:
        raise InputError(f"`table` has no feature to predict {label!r} from.")
    names = [*features, label]
    rows = (
        _read_file(table, names, categories) if is_path else as_batch(table, "table", names, names)
    )
    _require_rows(len(rows))
    labels, classes = _labels(rows, label, label in categories, positive)
    is_labelled = ~np.isnan(labels)
    _require_rows(is_labelled.sum())
    levels = {
        name: _levels(rows.select([name]).filter(is_labelled), name)
        for name in features
        if name in categories or _is_category(rows, name)
    }
    cells = np.column_stack([_cells(rows, name, levels.get(name)) for name in features])
    return TrainingTable(features, levels, cells[is_labelled], label, labels[is_labelled], classes)


def _read_file(path: Any, names: Sequence[str], categories: Collection[str]) -> pa.RecordBatch:
    def read(as_levels: Collection[str]) -> pa.Table:
        uses = {name: ColumnType.LEVEL if name in as_levels else ColumnType.ANY for name in names}
        return open_table(fspath(path), uses, CsvOptions()).read()

    table = read(categories)
    # In a CSV file, "none" is an empty cell until its column is known to be a category.
    if texts := {name for name in names if table[name].type == pa.string()} - set(categories):
        table = read({*categories, *texts})
    rows = pa.record_batch([column.combine_chunks() for column in table.columns], table.schema)
    _refuse(find_unreadable(rows))
    return rows


def _require_rows(count: int) -> None:
    if count < FEWEST_ROWS:
        raise InputError(
            f"`table` has {counted(count, 'row')} to learn from; training needs {FEWEST_ROWS}."
        )


def _is_category(rows: pa.RecordBatch, name: str) -> bool:
    kind = rows[name].type
    if pa.types.is_temporal(kind) or pa.types.is_nested(kind) or pa.types.is_binary(kind):
        raise InputError(
            f"Column {name!r} holds values of type {kind}. Turn them into numbers, or add it to "
            "`ignore`."
        )
    if pa.types.is_dictionary(kind):
        return True
    values, faults = read_numbers(rows, [name], [name])
    numerals = values[np.isfinite(values)]
    if is_numeric(len(numerals), len(faults), len(np.unique(numerals)), MOST_NUMERIC_LEVELS):
        _refuse(faults, " Correct or empty that cell, or add the column to `categories`.")
    return bool(faults) and not pa.types.is_floating(kind)


def _levels(rows: pa.RecordBatch, name: str) -> tuple[str, ...]:
    """Of spellings that differ only in letter case or spaces, the commonest."""
    counts: Counter[str] = Counter()
    for entry in rows[name].value_counts().to_pylist():
        if (cell := entry["values"]) is not None and cell == cell:
            counts[f"{cell:.15g}" if isinstance(cell, float) else str(cell)] += entry["counts"]
    spellings = {fold(cell): cell.strip() for cell, _ in reversed(counts.most_common())}
    levels = sorted(filter(None, spellings.values()))
    if not levels:
        raise InputError(f"Column {name!r} is empty. Fill it in, or add it to `ignore`.")
    if len(levels) > min(MOST_LEVELS, len(rows) // 2):
        raise InputError(
            f"Column {name!r} has {len(levels):,} different values, too many for a category. If it "
            "identifies rows, add it to `ignore`; otherwise merge its rare levels."
        )
    with suppress(ValueError):  # 9 comes before 10
        levels = sorted(levels, key=float)
    return tuple(levels)


def _cells(rows: pa.RecordBatch, name: str, levels: Sequence[str] | None) -> Floats:
    if levels:  # only a row without a label can hold another level
        positions, _ = read_levels(rows, name, levels, [name])
        return np.where(positions < 0, np.nan, positions)
    values, faults = read_numbers(rows, [name], [name])
    _refuse(faults)
    for row in np.flatnonzero(np.abs(values) > LARGEST_NUMBER).tolist():
        _refuse({row: f"{name} is {values[row, 0]:g}, too large for single precision"})
    return values[:, 0]


def _labels(
    rows: pa.RecordBatch, name: str, is_code: bool, positive: object
) -> tuple[Floats, tuple[str, str] | None]:
    if not (is_code or _is_category(rows, name)):
        amounts = _cells(rows, name, None)
        if positive is None and len(np.unique(amounts[~np.isnan(amounts)])) > 2:
            return amounts, None
    classes = _levels(rows, name)
    if len(classes) < 2:
        raise InputError(f"The label {name!r} is the same in every row: there is nothing to learn.")
    if positive is None and len(classes) > 2:
        raise InputError(
            f"The label {name!r} has {len(classes)} classes: {listed(map(repr, classes))}. Set "
            "`positive` to the one whose probability the network is to give."
        )
    try:
        wanted = 1 if positive is None else find_class(str(positive), classes)
    except InputError as error:
        raise InputError(f"`positive` does not fit the label {name!r}: {error}") from None
    positions = _cells(rows, name, classes)
    labels = np.where(np.isnan(positions), np.nan, positions == wanted)
    other = classes[1 - wanted] if len(classes) == 2 else f"not {classes[wanted]}"
    for value, own in enumerate((other, classes[wanted])):
        if (count := (labels == value).sum()) < FEWEST_OF_A_CLASS:
            raise InputError(
                f"The label {name!r} is {own!r} in only {counted(count, 'row')}; training needs "
                f"{FEWEST_OF_A_CLASS}."
            )
    return labels, (other, classes[wanted])


def _refuse(faults: Mapping[int, str], remedy: str = "") -> None:
    for row, fault in faults.items():
        raise InputError(f"In row {row} of `table`, {fault}.{remedy}")
