"""Reads a run folder, finished or not."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from numbers import Integral
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from optworkers._util.wording import counted, printable
from optworkers.errors import ERROR, INVALID_INPUT, InputError, did_you_mean
from optworkers.io.tables import Columns, ColumnType, column_names, open_table, python_rows
from optworkers.io.tables.files import is_parquet
from optworkers.jobs.kinds import kind_module, kind_names
from optworkers.jobs.schema import CsvOptions
from optworkers.runs.feed import InputFeed
from optworkers.runs.folder import RESULTS, RunFolder
from optworkers.runs.identity import Snapshot
from optworkers.runs.manifest import Manifest, read_manifest, stored_schema
from optworkers.runs.parts import Span, part_name, read_footer, span_named
from optworkers.runs.recovery import read_status

if TYPE_CHECKING:
    import pyarrow.dataset as ds

Part = TypeVar("Part")

PARTS_READ_AHEAD = 3
MOST_ROWS_SHOWN = 10  # of those that share an id


class Results:
    """The results of one run. Nothing is read until it is asked for. Each kind subclasses it.

    While a run goes on, each call sees the parts that are finished by then.
    """

    # Files and folders that the kind adds to a run folder. No export may replace them.
    own_files: ClassVar[tuple[str, ...]] = ()

    def __init__(self, location: str, manifest: Manifest) -> None:
        self.location = location
        self.record = manifest  # run.json
        self.job: dict[str, Any] = manifest["job"]
        self.details: dict[str, Any] = manifest["details"]
        self.input: str = self.job["input"]  # set this if the input has moved since the run
        self.folder = RunFolder(location)

    def __repr__(self) -> str:
        return f"<{self.record['kind']} results of {self.record['rows']:,} rows in {self.folder}>"

    @cached_property
    def schema(self) -> pa.Schema:
        for name in self._part_names()[:1]:
            return self._read_part(name, None).schema
        return stored_schema(self.record)

    @property
    def copied(self) -> list[str]:
        """The input columns that the results hold."""
        return _copied(self.schema)

    def dataset(self) -> "ds.Dataset":
        """A lazy Arrow dataset, which DuckDB and Polars can also scan."""
        import pyarrow.dataset as ds

        paths = [self.folder.path(name) for name in self._part_names()]
        return ds.dataset(paths, self.schema, "parquet", self.folder.filesystem)

    def table(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Every record, in input order."""
        return pa.Table.from_batches(self.batches(columns))

    def head(self, records: int, columns: Sequence[str] | None = None) -> pa.Table:
        """The first records."""
        batches = []
        for batch in self.batches(columns):
            batches.append(batch.slice(0, records))
            records -= batch.num_rows
            if records <= 0:
                break
        return pa.Table.from_batches(batches)

    def batches(
        self, columns: Sequence[str] | None = None, every: int = 1
    ) -> Iterator[pa.RecordBatch]:
        """Stream the records in input order, a part at a time; one empty batch if there are none.

        A row's records are never split between batches. `every=10` samples a tenth of the parts.
        """
        for name in columns or ():
            if name not in self.schema.names:
                hint = did_you_mean(name, self.schema.names)
                raise InputError(f"The results have no column {name!r}.{hint}")
        is_empty, columns = True, columns and list(dict.fromkeys(columns))
        read = partial(self._read_part, columns=columns)
        for part in _read_ahead(read, self._part_names()[::every]):
            for batch in part.combine_chunks().to_batches():
                is_empty = False
                yield batch
        if is_empty:
            yield pa.RecordBatch.from_pylist([], self.schema).select(columns or self.schema.names)

    def summary(self) -> dict[str, Any]:
        """The run's state, its input rows by status, and the kind's headline figures. Streams."""
        return self.progress()

    def progress(self) -> dict[str, Any]:
        """The part of the summary that all kinds share, from the parts' footers alone."""
        statuses: Counter[str] = Counter()
        for counts in _read_ahead(self._read_counts, self._part_names()):
            statuses += counts
        rows = self.record["rows"]
        is_finished = self.record["state"] == "finished" and statuses.total() == rows
        return {
            "kind": self.record["kind"],
            "state": "finished" if is_finished else read_status(self.location)["state"],
            "rows": rows,
            "rows_done": statuses.total(),
            "statuses": dict(statuses.most_common()),
        }

    def highlights(self) -> list[str]:
        """A few findings in plain words, to close a run with. Quick however large the run."""
        return []

    def show(self, id: object = None, *, row: int | None = None) -> str:
        """One input row's result in words, by its `id` or by its position in the input, from 0."""
        if (id is None) == (row is None):
            raise InputError("Give either an id or a row number, as in `--row 0`.")
        rows = self._rows_with_id(id) if row is None else [row]
        shown = [self._row_in_words(each) for each in rows[:MOST_ROWS_SHOWN]]
        if len(rows) > len(shown):
            shown.append(f"{len(rows):,} rows have this id; the next is row {rows[len(shown)]}.")
        return "\n\n".join(shown)

    def in_words(self, records: list[dict[str, Any]]) -> list[str]:
        """The lines that `show` prints for one row's records, best first."""
        return [". ".join(filter(None, (each["status"], each["message"]))) for each in records]

    def flat_batches(self) -> Iterator[pa.RecordBatch]:
        """The records with no nested column, for `optworkers export`."""
        return self.batches()

    def joined(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Each record followed by its input row: the named input columns, or all."""
        return pa.Table.from_batches(self.joined_batches(columns))

    def joined_batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Stream `joined`. An input column named like a result column gets the suffix `_input`."""
        for records, inputs in self.with_inputs(columns):
            own = set(records.schema.names)
            added = [name for name in inputs.schema.names if name not in self.copied]
            yield pa.RecordBatch.from_arrays(
                records.columns + inputs.select(added).columns,
                records.schema.names + [f"{name}_input" if name in own else name for name in added],
            )

    def with_inputs(
        self,
        columns: Columns | Sequence[str] | None = None,
        result_columns: Sequence[str] | None = None,
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        """Stream pairs of batches: records, and the input row of each."""
        snapshot = self._unchanged_input()
        # A run that met percentages without a `percent` has no answer that depends on them.
        settled = self.job["csv"] | {"percent": self.job["csv"].get("percent") or "as_written"}
        source, options = snapshot.location, CsvOptions(**settled)
        used = {name: ColumnType(use) for name, use in self.record["columns"].items()}
        if not isinstance(columns, Mapping):
            names = column_names(source, options, list(used)) if columns is None else columns
            columns = {name: used.get(name, ColumnType.COPY) for name in names}
        # The run's own columns settled a CSV file's header and decimal mark, so they do again.
        wanted = columns if is_parquet(source) else {**used, **columns}
        feed = InputFeed(open_table(source, wanted, options), snapshot)
        for records in self.batches(result_columns and ["row", *result_columns]):
            rows = records["row"].to_numpy()
            span = Span(int(rows[0]), int(rows[-1]) + 1) if len(rows) else Span(0, 0)
            yield records, feed.read(span).select(list(columns)).take(rows - span.start)

    def _rows_with_id(self, wanted: object) -> list[int]:
        import pyarrow.compute as pc

        if (name := self.job["id"]) is None:
            raise InputError("This run's job names no `id` column. Give a row number: `--row N`.")
        rows: list[int] = []
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # no cell could hold it
            value = pa.scalar(str(wanted)).cast(self.schema.field(name).type)
            for batch in self.batches(["row", name]):
                rows += batch["row"].filter(pc.equal(batch[name], value)).unique().to_pylist()
        if not rows:
            so_far = "" if self.record["state"] == "finished" else " so far: the run is unfinished"
            raise InputError(f"No row has the {name} {str(wanted)!r}{so_far}.")
        return rows

    def _row_in_words(self, row: int) -> str:
        import pyarrow.compute as pc

        rows, part_rows = self.record["rows"], self.record["part_rows"]
        if not isinstance(row, Integral) or not 0 <= row < rows:
            raise InputError(
                f"There is no row {row!r}. The input has {counted(rows, 'row')}, from 0."
            )
        start = row - row % part_rows
        name = part_name(Span(start, min(start + part_rows, rows)))
        if not self.folder.filesystem.get_file_info(self.folder.path(name)).is_file:
            raise InputError(f"Row {row} has no result yet: the run is unfinished.")
        part = self._read_part(name, None)
        records = python_rows(part.filter(pc.equal(part["row"], row)))
        cells = [
            f"{each} {records[0][each]!s:.200}"
            for each in _copied(part.schema)
            if records[0][each] is not None
        ]
        is_answered = records[0]["status"] not in (INVALID_INPUT, ERROR)
        lines = self.in_words(records) if is_answered else Results.in_words(self, records)
        return printable("\n  ".join([", ".join([f"Row {row}", *cells]), *lines]))

    def _unchanged_input(self) -> Snapshot:
        source = fspath(self.input)
        with suppress(OSError, InputError):
            snapshot = Snapshot(source)
            if snapshot.fingerprint() == self.record["fingerprints"]["input"]:
                return snapshot
        raise InputError(
            f"{source} is gone or has changed since the run, so its rows cannot be matched "
            "to the results. Set `results.input` to the path of the table as it was."
        )

    def _part_names(self) -> list[str]:
        return [f"{RESULTS}/{name}" for name in self.folder.names(RESULTS) if span_named(name)]

    def _read_part(self, name: str, columns: Sequence[str] | None) -> pa.Table:
        try:
            with self.folder.filesystem.open_input_file(self.folder.path(name)) as file:
                return pq.ParquetFile(file).read(columns, use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise self._damaged(name) from error

    def _read_counts(self, name: str) -> Counter[str]:
        if (footer := read_footer(self.folder, name)) is None:
            raise self._damaged(name)
        return footer.counts

    def _damaged(self, name: str) -> InputError:
        return InputError(f"Cannot read {name} in {self.folder}. Run the job again to restore it.")


def open_results(location: str | PathLike[str]) -> Results:
    """Open a run folder or URI."""
    location = fspath(location)
    manifest = read_manifest(location)
    if manifest["kind"] not in kind_names():
        raise InputError(f"{location} holds a {manifest['kind']!r} run. Upgrade optworkers.")
    return kind_module(manifest["kind"], "results").RESULTS(location, manifest)


def _read_ahead(read: Callable[[str], Part], names: Iterable[str]) -> Iterator[Part]:
    """`map`, with the next few calls under way on threads."""
    with ThreadPoolExecutor(PARTS_READ_AHEAD) as readers:
        pending: deque[Future[Part]] = deque()
        for position, name in enumerate(names):
            pending.append(readers.submit(read, name))
            if position == 0 or len(pending) > PARTS_READ_AHEAD:  # the first may be all one needs
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _copied(schema: pa.Schema) -> list[str]:
    return schema.names[1 : schema.get_field_index("status")]
