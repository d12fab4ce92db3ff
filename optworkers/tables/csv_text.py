"""Streams a CSV file as blocks of unconverted cells, and accounts for every line."""

import re
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from optworkers.arrays import Flags, Ints
from optworkers.errors import InputError
from optworkers.tables.csv_layout import Layout, open_stream, wrong_encoding
from optworkers.tables.files import reading
from optworkers.tables.numerals import raw_bytes

LEAST_BLOCK_BYTES = 1 << 21  # also the longest line that is sure to be read
MOST_BLOCK_BYTES = 1 << 23  # the parser reads some 32 blocks ahead
BLOCK_BYTES_PER_COLUMN = 1 << 13
TOTALS = re.compile(rb"\s*(grand total|totals?|sum|summe|gesamt):?\s*", re.IGNORECASE)


class Block(NamedTuple):
    cells: pa.RecordBatch  # binary, one column for each of the file's; null where empty
    lines: Ints  # the line on which each row starts
    broken: dict[int, str]  # rows that are no data, all null here, and why


def text_blocks(location: str, layout: Layout) -> Generator[Block, None, None]:
    """Every row that is not blank. Which rows those are never depends on the job's columns."""
    if not layout.has_rows:
        return
    line, held = layout.header_line + 1, None
    for cells, ragged in _records(location, layout):
        spans = _line_spans(location, layout, cells, ragged, line)
        block = _drop_blank(cells, line + np.cumsum(spans) - spans, ragged, layout)
        line += int(spans.sum())
        if len(block.cells):
            if held:
                yield held
            held = block
    if held:
        yield _without_totals(held)


def _records(location: str, layout: Layout) -> Iterator[tuple[pa.RecordBatch, dict[int, str]]]:
    """Parsed batches, with a null row and the line's text wherever a line has the wrong width."""
    waiting: deque[tuple[int, str]] = deque()

    def set_aside(row: csv.InvalidRow) -> str:
        waiting.append((row.number - layout.header_line - 1, row.text))
        return "skip"

    done = 0
    for cells in _parse(location, layout, set_aside):
        ragged: dict[int, str] = {}
        while waiting and waiting[0][0] <= done + len(cells) + len(ragged):
            record, text = waiting.popleft()
            ragged[record - done] = text
        if ragged:
            absent = _flags(len(cells) + len(ragged), list(ragged))
            cells = cells.take(pa.array(np.cumsum(~absent) - 1, mask=absent))
        done += len(cells)
        yield cells, ragged


def _parse(
    location: str, layout: Layout, on_ragged: Callable[..., str]
) -> Iterator[pa.RecordBatch]:
    names = [str(position) for position in range(len(layout.header))]
    block_bytes = max(BLOCK_BYTES_PER_COLUMN * len(names), LEAST_BLOCK_BYTES)
    read = csv.ReadOptions(
        use_threads=False,  # threads would not know a ragged line's number
        block_size=min(block_bytes, MOST_BLOCK_BYTES),
        skip_rows=layout.header_line,
        column_names=names,
        encoding=layout.encoding,
    )
    parse = csv.ParseOptions(
        delimiter=layout.separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=on_ragged,
    )
    convert = csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.binary()),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=len(names) > 1,  # alone on its line, `""` is a row
    )
    try:
        with reading(location), open_stream(location) as stream:
            with csv.open_csv(stream, read, parse, convert) as reader:
                yield from reader
            # Ragged lines after the last whole one still need a batch to go into.
            yield pa.RecordBatch.from_arrays([pa.nulls(0, pa.binary())] * len(names), names)
    except UnicodeError:
        raise wrong_encoding(location) from None


def _line_spans(
    location: str, layout: Layout, cells: pa.RecordBatch, ragged: dict[int, str], first_line: int
) -> Ints:
    """How many lines each row takes. Refuses a stray quote that swallowed the rows after it."""
    multiline = [(row, text) for row, text in ragged.items() if "\n" in text]
    for column in cells.columns:
        if b"\n" in raw_bytes(column):
            rows = pc.indices_nonzero(pc.match_substring(column, "\n"))
            texts = (cell.decode(errors="replace") for cell in column.take(rows).to_pylist())
            multiline += zip(rows.to_pylist(), texts, strict=True)
    spans = np.ones(len(cells), dtype=np.int64)
    for row, text in sorted(multiline):
        if row in ragged or any(_is_like_a_row(line, layout) for line in text.split("\n")[1:]):
            raise InputError(
                f"{location}: line {first_line + spans[:row].sum()} opens a quote that takes in "
                'the lines after it. Close the quote, or write it twice ("") inside a quoted cell.'
            )
        spans[row] += text.count("\n")
    return spans


def _is_like_a_row(line: str, layout: Layout) -> bool:
    cells = line.split(layout.separator)
    return len(cells) == len(layout.header) and any(
        re.fullmatch(r"[-+.,\d]+\s*", cell) for cell in cells
    )


def _drop_blank(
    cells: pa.RecordBatch, lines: Ints, ragged: dict[int, str], layout: Layout
) -> Block:
    if not ragged and any(column.null_count == 0 for column in cells.columns):
        return Block(cells, lines, {})
    faulty = [row for row, text in ragged.items() if text.strip(f' \t\r"\x1a{layout.separator}')]
    filled = _flags(len(cells), faulty)
    for column in cells.columns:
        filled |= column.is_valid().to_numpy(zero_copy_only=False)
    positions = np.cumsum(filled) - 1
    broken = {
        int(positions[row]): f"line {lines[row]} does not have the header's "
        f"{len(layout.header)} cells: {ragged[row][:80]!r}"
        for row in faulty
    }
    return Block(cells if filled.all() else cells.filter(filled), lines[filled], broken)


def _without_totals(block: Block) -> Block:
    """A last row led by a word such as `Total`, which no row above it has, is no data."""
    last = len(block.cells) - 1
    column = next((column for column in block.cells.columns if column[last].is_valid), None)
    if column is None or not TOTALS.fullmatch(word := column[last].as_py()):
        return block
    if word in column[:last].to_pylist():
        return block
    cells = block.cells.take(pa.array([*range(last), None], pa.int64()))
    note = f"line {block.lines[last]} is a row of totals ({word.decode().strip()!r}), not data"
    return Block(cells, block.lines, block.broken | {last: note})


def _flags(count: int, raised: list[int]) -> Flags:
    flags = np.zeros(count, dtype=np.bool_)
    flags[raised] = True
    return flags
