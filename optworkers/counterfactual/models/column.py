"""Steps on single features: what scalers, imputers and encoders do before any two inputs meet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optworkers._util.arrays import Floats

ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide, np.negative)
ONE_SIDED = (np.less, np.less_equal, np.greater, np.greater_equal, np.maximum, np.minimum)


@dataclass(eq=False)
class Origin:
    """One input of a model, as its runtime takes it. Reading the graph fills in the levels."""

    position: int
    name: str | None
    dtype: np.dtype
    levels: dict[str, Any] = field(default_factory=dict)  # what the runtime is given for each
    empty: Any = None  # what it is given for an empty cell, if it takes one
    has_stored_levels: bool = False

    def raw(self, cells: Floats) -> np.ndarray:
        """A cell is a number or the position of a level, and NaN if it is empty."""
        if not self.levels:
            return cells.astype(self.dtype)
        values = list(self.levels.values())
        table = np.array([*values, values[0] if self.empty is None else self.empty], self.dtype)
        return table[np.nan_to_num(cells, nan=-1).astype(np.int64)]


class Line(NamedTuple):
    """`slope * x + intercept`, clipped to `[low, high]`."""

    slope: float
    intercept: float
    bulk: float  # as in `Affine`
    low: float = -np.inf
    high: float = np.inf


class Bend(NamedTuple):
    """The last step of a column that is not linear."""

    name: str
    formula: str  # of all steps up to it, in terms of the input `x`
    column: "Column"  # its values


@dataclass(frozen=True, eq=False, slots=True)
class Column:
    """A value that depends on at most one input, computed in the model's own types."""

    origin: Origin | None
    function: Callable[..., Any] | None = None  # None for the input itself, or a constant
    operands: tuple["Column", ...] = ()
    is_cell: bool = False  # it is the input, but for its type and what stands in for empty cells
    # The rest describes it as a function of an input that is a number, and not empty.
    fixed: Any = None  # its value, if that never varies
    line: Line | None = None  # of the input, or of the bend if there is one
    bend: Bend | None = None
    is_monotone: bool = False
    blank: tuple[float, float] | None = None  # it is monotone, but has NaN for values in this range
    cause: str = ""  # why it has no line

    @classmethod
    def of(cls, origin: Origin | int, dtype: Any = np.float64) -> "Column":
        """An input as it is."""
        origin = origin if isinstance(origin, Origin) else Origin(origin, None, np.dtype(dtype))
        return cls(origin, is_cell=True, line=Line(1, 0, 0), is_monotone=True)

    @classmethod
    def constant(cls, value: Any) -> "Column":
        value = np.asarray(value)[()]
        line = (
            None if isinstance(value, str) else Line(0, float(value), float(value) * float(value))
        )
        return cls(None, fixed=value, line=line, is_monotone=True)

    @property
    def source(self) -> int | None:
        return self.origin.position if self.origin else None

    @property
    def dtype(self) -> np.dtype:
        with np.errstate(all="ignore"):
            return np.asarray(self.raw(np.zeros(1))).dtype

    def raw(self, cells: Floats) -> Any:
        if self.function and self.origin:
            return self.function(*(operand.raw(cells) for operand in self.operands))
        return self.origin.raw(cells) if self.origin else self.fixed

    def __call__(self, cells: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return np.broadcast_to(self.raw(cells), cells.shape).astype(np.float64)

    def then(
        self, function: Callable[..., Any], *constants: Any, label: str = "a step"
    ) -> "Column":
        """After one of NumPy's functions, or `impute`."""
        return derived(label, function, (self, *map(Column.constant, constants)))

    def cast(self, dtype: Any) -> "Column":
        return self.then(partial(cast, dtype=np.dtype(dtype)))

    def curved(self, function: Callable[..., Any], name: str, formula: str = "") -> "Column":
        """After a monotone step. Only with a `formula` in `{x}` may a network follow it."""
        is_monotone, line = self.is_monotone and not self.blank, self.line
        cause = self.cause or f"its {name} step is not linear"
        column = Column(self.origin, function, (self,), is_monotone=is_monotone, cause=cause)
        if not formula or line is None:
            return column
        inner = f"({self.bend.formula})" if self.bend else "x"
        if line[:2] != (1, 0):
            inner = f"({float(line.slope)!r} * {inner} + {float(line.intercept)!r})"
        for clip, limit in ("max", line.low), ("min", line.high):
            inner = f"{clip}({inner}, {float(limit)!r})" if np.isfinite(limit) else inner
        bend = Bend(name, formula.format(x=inner), column)
        return replace(column, line=Line(1, 0, 0), bend=bend, cause="")

    def looked_up(self, table: Any, if_empty: float = np.nan) -> "Column":
        """The table's value for each level, of a column that holds their positions."""
        table = np.append(np.asarray(table, float), if_empty)
        return Column(self.origin, partial(_at_position, table=table), (self,))

    def blanking(self, low: float, high: float) -> "Column":
        """With NaN for the values from `low` to `high`, as for the zeros of a sparse matrix."""
        function = partial(_blanked, low=low, high=high)
        fixed = None if self.fixed is None else function(self.fixed)[()]
        return replace(
            self, function=function, operands=(self,), is_cell=False, fixed=fixed, blank=(low, high)
        )

    def after(self, inner: "Column") -> "Column":
        """With another column, which has no blank range, in place of the input."""
        if self.origin is None:
            return self
        is_monotone = self.is_monotone and inner.is_monotone
        fixed = None if inner.fixed is None else self.raw(np.array([inner.fixed], float))[0]
        return Column(
            inner.origin, self.raw, (inner,), False, fixed, None, None, is_monotone, self.blank
        )


def derived(label: str, function: Callable[..., Any], operands: tuple[Column, ...]) -> Column:
    """The function of columns of one input, with what can be told of its shape."""
    origin, first = next((x.origin for x in operands if x.origin), None), operands[0]
    varying = [operand for operand in operands if operand.fixed is None]
    is_ruled_out = function is np.logical_and and any(x.fixed is np.False_ for x in operands)
    equals_nan = function is np.equal and operands[1].fixed != operands[1].fixed
    if not varying:
        like = Column.constant(function(*(operand.fixed for operand in operands)))
    elif function in (np.isnan, np.isinf) or is_ruled_out or equals_nan:
        like = Column.constant(False)
    elif function is impute:
        like = first
    elif function is np.where and first.fixed is not None:
        like = operands[1 if first.fixed else 2]
    elif function is np.where and (blank := _blank_range(*operands)):
        like = replace(operands[2], blank=blank, is_cell=False)
    else:
        like = _shape_of(label, function, operands, varying)
    return replace(like, origin=origin, function=function, operands=operands) if origin else like


def _blank_range(test: Column, blank: Column, value: Column) -> tuple[float, float] | None:
    """The values for which `where` of these gives NaN, as files for sparse data have it."""
    tests = test.operands if test.function is np.logical_and else (test, test)
    functions = [each.function for each in tests]
    is_range = functions in ([np.equal, np.equal], [np.greater_equal, np.less_equal])
    if not is_range or blank.fixed == blank.fixed:
        return None
    if any(x.operands[0] is not value or x.operands[1].fixed is None for x in tests):
        return None
    return float(tests[0].operands[1].fixed), float(tests[1].operands[1].fixed)


def _shape_of(
    label: str, function: Callable[..., Any], operands: Sequence[Column], varying: list[Column]
) -> Column:
    first, last = operands[0], operands[-1]
    cause = next((x.cause for x in operands if x.cause), "")
    if isinstance(function, partial):  # a cast
        dtype, given = function.keywords["dtype"], first.dtype
        if dtype.kind == "f" or (given.kind != "f" and dtype.itemsize >= 4):
            return first
        cause = cause or f"{label} rounds a value that depends on the input"
        is_wide = dtype.itemsize >= 4
        return replace(first, line=None, is_monotone=first.is_monotone and is_wide, cause=cause)
    line = _line(function, *(x.line for x in operands)) if not cause else None
    keeps_order = function in (*ARITHMETIC, *ONE_SIDED)
    keeps_order &= len(varying) == 1 and not (function is np.divide and last.fixed is None)
    if function is np.where:
        cause = f"{label} replaces some values of a number"
    return Column(
        None,
        is_cell=function is np.where and last.is_cell and operands[1].origin is None,
        line=line,
        bend=first.bend,
        is_monotone=keeps_order and varying[0].is_monotone and not varying[0].blank,
        cause="" if line else cause or f"{label} is not linear",
    )


def _line(function: Callable[..., Any], *lines: Line | None) -> Line | None:
    x, y = lines[0], lines[-1]
    if x is None or y is None:
        return None
    if function is np.negative:
        function, y = np.multiply, Line(0, -1, 0)
    if function is np.multiply and x.slope == 0:
        x, y = y, x
    if function in (np.add, np.subtract):
        low, high = function([x.low, x.high], y.intercept)
        slope, intercept = function(x.slope, y.slope), function(x.intercept, y.intercept)
        return Line(slope, intercept, x.bulk + y.bulk, low, high)
    if function in (np.multiply, np.divide) and y.slope == 0:
        factor = function(1.0, y.intercept)
        low, high = sorted([x.low * factor, x.high * factor]) if factor else (-np.inf, np.inf)
        return Line(x.slope * factor, x.intercept * factor, x.bulk * factor**2, low, high)
    if function in (np.maximum, np.minimum) and y.slope == 0:
        return Line(*x[:3], *function([x.low, x.high], y.intercept))
    return None


# The functions that columns are made of, besides NumPy's own. They are here so that they pickle.


def cast(values: Any, dtype: np.dtype) -> Any:
    if dtype.kind in "iu" and values.dtype.kind == "f" and np.isnan(values).any():
        return np.trunc(values)  # runtimes give any number here, so the cell must stay empty
    return values.astype(dtype)


def impute(values: Any, fill: Any) -> Any:
    return np.where(np.isnan(values), fill, values)


def look_up(values: Any, keys: np.ndarray, table: np.ndarray, default: Any) -> Any:
    order = np.argsort(keys)
    nearest = order[np.minimum(np.searchsorted(keys, values, sorter=order), len(keys) - 1)]
    found = keys[nearest]
    return np.where(
        (found == values) | ((found != found) & (values != values)), table[nearest], default
    )


def indicate(values: Any, level: Any) -> Any:
    return np.where(values != values, np.nan, values == level).astype(np.float32)


def _at_position(positions: Any, table: Floats) -> Any:
    return table[np.nan_to_num(positions, nan=-1).astype(np.int64)]


def _blanked(values: Any, low: float, high: float) -> Any:
    return np.where((low <= values) & (values <= high), np.nan, values)
