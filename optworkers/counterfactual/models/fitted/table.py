"""The table that a fitted object takes: what an example tells of it, and how to build one."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats
from optworkers._util.lazy import needs_extra
from optworkers.counterfactual.models.boosters.booster import Hints
from optworkers.counterfactual.models.column import Origin
from optworkers.counterfactual.models.inputs import ModelInput, cells_of_table
from optworkers.errors import InputError
from optworkers.io.frames import column_labels, labelled_columns

DOUBLE = np.dtype(np.float64)
BLANKS = ("", "?")
EXAMPLE_ROWS = 1024  # of each table, on which a reading is compared with its judge


class Example:
    """A table like the one that a model was trained on, and any rows that it is to explain.

    Each is a table of any library, an array, or None. A job for a model's file has no table,
    but can `read_table` in the rare case that the file does not tell a category's levels.
    """

    def __init__(
        self, table: Any, rows: Any = None, read_table: Callable[[], Any] | None = None
    ) -> None:
        self._job: Mapping[str, Any] = {}  # the settings of each feature
        self._read_table = read_table
        self.table, self.rows = table, None if rows is table else rows
        self.is_the_batch = False  # it is just the rows of one call, for want of a reference
        self.names = column_labels(table) or None
        self.is_polars = hasattr(table if rows is None else rows, "get_column")

    @cached_property
    def _columns(self) -> dict[str, Any]:
        return labelled_columns(self.table, ()) or {}

    @cached_property
    def _of_rows(self) -> dict[str, Any]:
        return labelled_columns(self.rows, ()) or {}

    @cached_property
    def _labels(self) -> dict[str, str]:
        """LightGBM stores names with underscores for spaces."""
        return {x.replace(" ", "_"): x for x in self._columns} | {x: x for x in self._columns}

    @property
    def hints(self) -> Hints:
        """For a booster whose file does not say which columns are categories, or their levels."""
        levels = {name: own.levels for name, own in self._job.items() if own.levels}
        integers = {name for name, own in self._job.items() if own.integer}
        return Hints(levels, integers, self._seen)

    def _seen(self, name: str) -> list[str]:
        return list(map(level_name, self._read.values(self._read.label(name))))

    @cached_property
    def _read(self) -> "Example":
        return Example(self._read_table()) if self._read_table else self

    @property
    def hints_for_fitted(self) -> Hints:
        """A fitted object takes a frame like this one, so the columns' types say more."""
        plain = {x for x, name in self._labels.items() if self.dtype(name).kind in "biu"}
        return self.hints._replace(
            plain={x for x in plain if self.categories(self.label(x)) is None}
        )

    def of(self, names: Sequence[str], job: Mapping[str, Any]) -> "Example":
        """With the columns for a model that names none, and the job's [feature] tables."""
        own = copy(self)
        own.names, own._job = list(names) or self.names, job
        return own

    def label(self, name: str) -> str:
        return self._labels.get(name, name)

    def dtype(self, name: str | None) -> np.dtype:
        """The type of a column of numbers; a double unless the tables say more."""
        dtype = _number_type(self._columns.get(name or "", self.table))
        is_float = dtype.kind == "f" and (name in self._of_rows or hasattr(self.rows, "dtype"))
        given = _number_type(self._of_rows.get(name or "", self.rows)) if is_float else dtype
        return given if given.kind == dtype.kind else DOUBLE

    def categories(self, name: str | None) -> Any:
        """Those of a pandas category, as an index; else None."""
        return getattr(getattr(self._columns.get(name or ""), "dtype", None), "categories", None)

    def values(self, name: str | None) -> list[Any]:
        """The different cells of a column that are not empty."""
        if (categories := self.categories(name)) is not None:
            return list(categories.tolist())
        column = self._columns.get(name or "", ())
        column = column.unique() if hasattr(column, "unique") else column
        cells = column.to_pylist() if hasattr(column, "to_pylist") else np.ravel(column).tolist()
        found = {cell for cell in cells if not is_empty(cell)}
        return sorted(found, key=lambda cell: (isinstance(cell, str), cell))

    def levels(self, name: str | None) -> list[Any]:
        """The values of a column of text or a pandas category; none for numbers."""
        kind = getattr(getattr(self._columns.get(name or ""), "dtype", None), "kind", "O")
        values = self.values(name) if kind in "OUS" else []
        is_text = any(isinstance(value, str) for value in values)
        if is_text and name and name in self._job:
            values = list(dict.fromkeys([*values, *(self._job[name].levels or ())]))
        return values if is_text or self.categories(name) is not None else []

    def text_type(self, name: str | None) -> Any:
        """`object` if pandas holds a column so; else None, which leaves it to pandas."""
        return (
            object if str(getattr(self._columns.get(name or ""), "dtype", "")) == "object" else None
        )

    def cells(self, inputs: Sequence[ModelInput]) -> Floats:
        """Some rows of both tables that the model can take, with each column's extremes."""
        samples = [np.empty((0, len(inputs)))]
        for table in self.table, self.rows:
            try:
                cells, faults = cells_of_table(table, inputs)
            except (ValueError, TypeError):  # the job may encode some columns itself
                continue
            is_usable = abs(cells) <= np.finfo(np.float32).max
            is_usable |= np.isnan(cells) & [own.accepts_empty for own in inputs]
            is_usable[list(faults)] = False
            if table is not None and len(cells := cells[is_usable.all(axis=1)]):
                filled = np.nan_to_num(cells)
                spread = np.linspace(0, len(cells) - 1, EXAMPLE_ROWS, dtype=np.int64)
                samples.append(cells[np.unique([*spread, *filled.argmin(0), *filled.argmax(0)])])
        return np.vstack(samples)


@dataclass(eq=False)
class TableColumn(Origin):
    """A column of the table. Following a pipeline's steps fills in the fields from `values` on."""

    stored: np.dtype = DOUBLE  # its type there, if it holds numbers
    is_polars: bool = False
    seen: list[Any] = field(default_factory=list)  # the example's levels, if it is text
    values: list[Any] = field(default_factory=list)  # its levels, as the model takes them
    pandas_type: Any = None  # of those: "category", `object`, or None for what pandas infers
    level_type: Any = None  # of a pandas category's levels
    is_read: bool = True
    is_required: bool = False  # by a step that mixes or drops it, as PCA and selectors do
    is_imputed: bool = False
    refuses_empty: bool = False  # known without asking the model
    made_up: Any = None  # the level that an imputer gives to empty cells
    integer: bool = False
    accepts_empty: bool = False
    lowest: float = -np.inf
    cuts: Floats | None = None  # if steps bin it. A value that equals one is in the bin below.
    ends: tuple[float, float] = (-np.inf, np.inf)  # of the outer bins

    def one_of_each_bin(self) -> Floats:
        assert self.cuts is not None
        edges = self.cuts if len(self.cuts) else np.zeros(1)
        inner = np.maximum(
            (self.cuts[:-1] + self.cuts[1:]) / 2, np.nextafter(self.cuts[:-1], np.inf)
        )
        first, last = edges[0] - 1 - abs(edges[0]), edges[-1] + 1 + abs(edges[-1])
        values = np.array([first, *inner, last])[-len(self.cuts) - 1 :]
        if self.stored.kind == "b" and len(self.cuts) == 1 and 0 <= self.cuts[0] < 1:
            return np.array([0.0, 1.0])
        return values.clip(max(self.lowest, self.ends[0]), self.ends[1])

    @property
    def input(self) -> ModelInput:
        own = ModelInput(self.name, tuple(map(level_name, self.values)), False, self.accepts_empty)
        if self.values:
            blanks = tuple(level for level in own.levels if level in BLANKS)
            return own._replace(blanks=blanks, is_pandas_category=self.pandas_type == "category")
        return own._replace(
            integer=self.integer,
            seen_whole=self.name is not None and self.stored.kind != "f",
            dtype=self.stored.name if self.stored.itemsize < 4 + (self.stored.kind == "f") else "",
            lowest=self.lowest,
        )

    def filled(self, cells: Floats, has_float32: bool) -> Any:
        if self.stored.kind == "f" and not self.values:
            with np.errstate(over="ignore"):
                return cells.astype(self.stored)
        if not self.values:
            # An empty cell must not turn a scaler from float32 to doubles, for all of its batch.
            narrow: list[Any] = [self.stored, np.float32] if has_float32 else [self.stored]
            dtypes = narrow if self.input.dtype else [np.int64]
            with np.errstate(all="ignore"):
                typed = [cells.astype(dtype) for dtype in dtypes]
            fits = [x for x in typed if np.array_equal(x, cells, equal_nan=x.dtype.kind == "f")]
            return fits[0] if fits else cells.copy()  # so that the model may write to its frame
        import pandas as pd

        positions = np.nan_to_num(cells, nan=-1).astype(np.int64)
        if self.pandas_type == "category":
            return pd.Categorical.from_codes(positions, pd.Index(self.values, self.level_type))
        has_empty = bool((positions < 0).any())
        dtype = object if has_empty and self.empty is None else self.pandas_type
        levels = pd.Series([*self.values, *[self.empty] * has_empty], dtype=dtype)
        return pd.Series(levels.array.take(positions), dtype=levels.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Table:
    columns: list[TableColumn]

    @classmethod
    def of(cls, example: Example, names: Sequence[str | None]) -> "Table":
        """A model that was fitted on an array has None for each name."""
        columns = []
        for at, name in enumerate(name and example.label(name) for name in names):
            stored, categories = example.dtype(name), example.categories(name)
            column = TableColumn(at, name, stored if stored.kind == "f" else DOUBLE, stored=stored)
            column.is_polars, column.seen = example.is_polars, example.levels(name)
            column.empty = None if example.is_polars else np.nan
            column.pandas_type = example.text_type(name) if categories is None else "category"
            column.level_type = getattr(categories, "dtype", None)
            columns.append(column)
        return cls(columns)

    @property
    def read(self) -> list[TableColumn]:
        return [column for column in self.columns if column.is_read]

    @property
    def inputs(self) -> tuple[ModelInput, ...]:
        return tuple(column.input for column in self.read)

    @property
    def is_binned(self) -> bool:
        return any(column.cuts is not None for column in self.columns)

    def settle(self) -> None:
        """Once all steps are followed: number the inputs, and let other text have its levels."""
        for position, column in enumerate(self.read):
            column.position, column.values = position, column.values or column.seen
            if odd := [x for x in column.values if not isinstance(x, str | int | float)]:
                raise InputError(
                    f"the levels of {column.name!r} are of type {type(odd[0]).__name__}, which "
                    "results cannot hold. Turn them into text with `astype(str)`, and fit it again."
                )

    def frame(self, cells: Floats) -> Any:
        """The table that the model takes; a column that it never reads holds zeros."""
        has_float32 = any(column.stored == np.float32 for column in self.columns)
        cells = np.asfortranarray(cells)
        data = {
            column.name or at: column.filled(cells[:, column.position], has_float32)
            if column.is_read
            else np.zeros(len(cells))
            for at, column in enumerate(self.columns)
        }
        if self.columns[0].name is None and not any(column.values for column in self.columns):
            return np.column_stack(list(data.values()))
        with needs_extra("convert", "A model that was fitted on a data frame"):
            import pandas as pd

        frame = pd.DataFrame(data, copy=False)
        if self.columns[0].name is None:
            return frame.to_numpy()
        if not self.columns[0].is_polars:
            return frame
        import polars

        return polars.from_pandas(frame)


def is_empty(cell: Any) -> bool:
    return cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell != cell


def level_name(level: Any) -> str:
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def _number_type(column: Any) -> np.dtype:
    dtype = getattr(column, "dtype", getattr(column, "type", None))
    if not isinstance(dtype, np.dtype):
        is_typed = dtype is not None and np.ndim(column[:0] if hasattr(column, "__len__") else 0)
        dtype = np.asarray(column[:0]).dtype if is_typed else DOUBLE
    return dtype if dtype.kind in "biu" or dtype == np.float32 else DOUBLE
