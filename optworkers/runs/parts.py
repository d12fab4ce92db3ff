"""Spans of input rows, and the Parquet files that hold their results.

A part holds the results of a planned span of rows. A piece holds some of a part's rows until the
rest are answered. A part's `revision` counts the times that it was retried; a piece carries the
revision that it is meant for, so a leftover can never replace newer answers.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from optworkers.runs.folder import PIECES, RESULTS, RunFolder

# A key of a schema's metadata: its list columns hold floats that compression would hardly shrink.
INCOMPRESSIBLE_LISTS = b"optworkers.incompressible_lists"

_MAGIC = b"PAR1"
_FOOTER_KEY = b"optworkers.part"
_SPAN_IN_NAME = re.compile(r"(?:part|piece-\d+)-(\d+)-(\d+)\.parquet")


class Span(NamedTuple):
    """The input rows from `start` up to, but not including, `stop`."""

    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def split(self, count: int) -> list["Span"]:
        """Up to `count` spans of nearly equal size."""
        count = min(count, self.rows)
        edges = (self.start + self.rows * step // count for step in range(count + 1))
        return [Span(*pair) for pair in pairwise(edges)]

    def without(self, covered: Iterable["Span"]) -> list["Span"]:
        """What remains once some disjoint spans inside this one are taken away."""
        edges = [self.start, *(edge for span in sorted(covered) for edge in span), self.stop]
        pairs = zip(edges[::2], edges[1::2], strict=True)
        return [Span(start, stop) for start, stop in pairs if start < stop]


def cut_into_parts(rows: int, part_rows: int) -> list[Span]:
    """An empty input has one empty part, which carries the schema."""
    starts = range(0, max(rows, 1), part_rows)
    return [Span(start, min(start + part_rows, rows)) for start in starts]


class Footer(NamedTuple):
    """What the footer of a part or piece says."""

    span: Span
    revision: int
    counts: Counter[str]  # input rows by status
    unsettled: Sequence[str] = ()  # further statuses, under which `--retry` also finds rows here

    def has_any(self, statuses: Set[str]) -> bool:
        return not statuses.isdisjoint([*self.counts, *self.unsettled])


def part_name(span: Span) -> str:
    return f"{RESULTS}/part-{span.start:012}-{span.stop:012}.parquet"


def piece_name(span: Span, revision: int) -> str:
    return f"{PIECES}/piece-{revision}-{span.start:012}-{span.stop:012}.parquet"


def span_named(name: str) -> Span | None:
    match = _SPAN_IN_NAME.fullmatch(name.rpartition("/")[2])
    return Span(int(match[1]), int(match[2])) if match else None


def write_result_rows(folder: RunFolder, name: str, results: pa.Table, footer: Footer) -> None:
    sink = pa.BufferOutputStream()
    schema = results.schema
    flat_columns = [field.name for field in schema if not pa.types.is_nested(field.type)]
    is_incompressible = INCOMPRESSIBLE_LISTS in (schema.metadata or {})
    with pq.ParquetWriter(
        sink,
        schema,
        use_dictionary=[field.name for field in schema if pa.types.is_string(field.type)],
        write_statistics=flat_columns,
        compression=dict.fromkeys(flat_columns, "snappy") if is_incompressible else "snappy",
    ) as writer:
        writer.write_table(results)
        writer.add_key_value_metadata({_FOOTER_KEY: json.dumps(footer._asdict())})
    folder.write(name, sink.getvalue())


def read_result_rows(folder: RunFolder, name: str, schema: pa.Schema) -> pa.Table:
    if (content := folder.read(name)) is None:
        raise FileNotFoundError(f"{name} has vanished")
    return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).cast(schema)


def read_footer(folder: RunFolder, name: str) -> Footer | None:
    """None if the file is gone, cut short, or not what its name says."""

    def read_once() -> Footer | None:
        try:
            with folder.filesystem.open_input_file(folder.path(name)) as file:
                if file.read(len(_MAGIC)) != _MAGIC:
                    return None
                footer = json.loads(pq.read_metadata(file).metadata[_FOOTER_KEY])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        except OSError as error:
            if "thrift" in str(error):  # how Arrow reports a garbled footer
                return None
            raise
        footer |= {"span": Span(*footer["span"]), "counts": Counter(footer["counts"])}
        stored = Footer(**footer)
        return stored if stored.span == span_named(name) else None

    return folder.patiently(read_once)
