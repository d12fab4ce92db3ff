"""Settles what a CSV file's text stands for: each column's type, and the decimal mark."""

from collections import Counter
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from optworkers._util.arrays import Ints
from optworkers.errors import InputError
from optworkers.io.tables.columns import MOST_NUMERIC_LEVELS, is_numeric
from optworkers.io.tables.numerals import (
    matches,
    parse_numbers,
    possible_marks,
    raw_bytes,
    tidy,
    without_missing,
    without_signs,
)

CELLS_THAT_SETTLE_A_TYPE = 1000
CELLS_TO_SAMPLE = 1000  # of a block, for the decimal mark

PERCENT_REMEDY = (
    'Under [csv] in the job, set `percent = "as_written"` to read 5% as 5, or '
    '`percent = "fraction"` to read it as 0.05.'
)

# A copied column leaves text only for a type that gives each cell back as it was written.
COPY_PATTERNS = {
    pa.int64(): "0|-?[1-9][0-9]{0,17}",
    pa.float64(): r"-?(0|[1-9][0-9]{0,14})(MARK(0|[0-9]{0,20}[1-9]))?(e[+-][0-9]{1,3})?",
    pa.bool_(): "(?i:true|false)",
}


class ColumnTally:
    """Counts an `ANY` column's numbers and other texts, to tell which it is a column of."""

    def __init__(self) -> None:
        self.numbers = self.others = 0
        self.distinct: set[float] = set()

    def add(self, cells: pa.Array) -> None:
        values, unreadable = parse_numbers(cells, ".", "as_written")
        if unreadable is not None and unreadable.true_count:
            with_commas, still_unreadable = parse_numbers(cells, ",", "as_written")
            values = pc.coalesce(values, with_commas)
            if still_unreadable is not None:
                self.others += pc.and_(unreadable, still_unreadable).true_count
        self.numbers += len(values) - values.null_count
        if len(self.distinct) <= MOST_NUMERIC_LEVELS:
            self.distinct.update(values.unique()[:1000].to_pylist())

    def is_settled(self) -> bool:
        varied = len(self.distinct) > MOST_NUMERIC_LEVELS
        return (varied and not self.others) or self.others >= CELLS_THAT_SETTLE_A_TYPE

    def is_numeric(self) -> bool:
        return is_numeric(self.numbers, self.others, len(self.distinct))


class CopyTally:
    """Narrows down the types that could hold a `COPY` column."""

    def __init__(self) -> None:
        self.possible = [(kind, ".") for kind in COPY_PATTERNS] + [(pa.float64(), ",")]
        self.is_empty = True

    def add(self, cells: pa.Array) -> None:
        if (pa.int64(), ".") in self.possible and _are_plain_integers(cells):
            self.is_empty = False
            self.possible = [each for each in self.possible if each[0] != pa.bool_()]
            return
        text = without_missing(tidy(cells)).drop_null()
        self.is_empty &= len(text) == 0
        self.possible = [
            (kind, mark)
            for kind, mark in self.possible
            if not matches(text, COPY_PATTERNS[kind].replace("MARK", f"[{mark}]")).false_count
        ]

    def is_settled(self) -> bool:
        return not self.possible

    def type(self, decimal: str) -> pa.DataType:
        fitting = (kind for kind, mark in self.possible if kind != pa.float64() or mark == decimal)
        return pa.string() if self.is_empty else next(fitting, pa.string())


def _are_plain_integers(cells: pa.Array) -> bool:
    """Whether a float holds them too: the usual id, told far sooner than by a pattern."""
    try:
        numbers = cells.cast(pa.int64())
        numbers.cast(pa.float64())  # raises if a digit would be lost
    except pa.ArrowInvalid:
        return False
    return cells.null_count < len(cells) and numbers.cast(pa.string()).view(cells.type) == cells


def refuse_percentages(location: str, columns: dict[str, pa.Array], lines: Ints) -> None:
    """A column of percentages has two meanings. A stray one is only a fault of its row."""
    for name, cells in columns.items():
        if b"%" not in raw_bytes(cells):
            continue
        text = without_missing(tidy(cells))
        is_percent = matches(text, ".*[0-9].?%")
        if is_percent.true_count > is_percent.false_count:
            row = pc.index(is_percent, True).as_py()
            raise InputError(
                f"{location}: line {lines[row]}, column {name!r}: {text[row].as_py()[:40]!r} has "
                f"the sign %, and the job could mean either unit. {PERCENT_REMEDY}"
            )


class Doubt(NamedTuple):
    line: int
    column: str
    cell: str


class MarkTally:
    """Gathers what a file's numbers prove about its decimal mark."""

    def __init__(self) -> None:
        self.proofs: Counter[str] = Counter()
        self.doubts: dict[str, Doubt] = {}  # by mark, the first cell such as `1,234`

    def add(self, columns: dict[str, pa.Array], lines: Ints) -> None:
        """Note the first doubtful cell, and what a sample of the others proves."""
        contents = map(raw_bytes, columns.values())
        if not any(b"." in content or b"," in content for content in contents):
            return
        text = without_signs(tidy(pa.concat_arrays(columns.values())))
        for mark in ".,":
            doubtful = matches(text, f"[-+\u2212]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}")
            if doubtful.true_count:
                places = pc.indices_nonzero(doubtful).to_numpy()
                first = int(places[(places % len(lines)).argmin()])
                column, row = divmod(first, len(lines))
                doubt = Doubt(int(lines[row]), list(columns)[column], text[first].as_py())
                self.doubts.setdefault(mark, doubt)
            telling = text.filter(pc.and_not(pc.match_substring(text, mark), doubtful))
            stride = len(telling) // CELLS_TO_SAMPLE + 1
            for marks in map(possible_marks, telling[::stride].to_pylist()):
                if marks:
                    self.proofs[marks] += stride

    def decimal(self, location: str, separator: str) -> str:
        """The file's decimal mark. Refuses a file that could be read in two ways."""
        proved = [mark for mark, _ in self.proofs.most_common()]
        if not proved and separator == "," and "," not in self.doubts:
            return "."
        if len(proved) != 1 and self.doubts:
            line, column, cell = self.doubts.get(",") or self.doubts["."]
            mark, other = ",." if "," in cell else ".,"
            raise InputError(
                f"{location}: line {line}, column {column!r}: {cell!r} could be "
                f"{cell.replace(mark, '.')} or {cell.replace(mark, '')}. Under [csv] in the job, "
                f'set `decimal = "{mark}"` for the first or `decimal = "{other}"` for the second.'
            )
        return proved[0] if proved else "."
