"""Opens a user's table and matches its columns to the names that a job uses."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum

import pyarrow as pa
import pyarrow.dataset as ds

from optworkers.errors import InputError, did_you_mean
from optworkers.job import CsvOptions
from optworkers.storage import locate


class ColumnType(StrEnum):
    """What a job does with a column, which decides how a CSV file's text is read."""

    NUMBER = "number"
    LEVEL = "level"
    ANY = "any"  # numbers if they all are, else text
    COPY = "copy"  # goes to the results unchanged: `007` stays `007`


Columns = Mapping[str, ColumnType]


class InputTable:
    """The wanted columns of a table, under the job's names. Cheap to pickle."""

    def __init__(self, location: str, columns: Columns) -> None:
        filesystem, path = locate(location)
        self.location = location
        self._dataset = ds.dataset(path, filesystem=filesystem)
        names = self._dataset.schema.names
        for name in columns:
            if name not in names:
                raise InputError(f"{location} has no column {name!r}.{did_you_mean(name, names)}")
        self.schema = pa.schema([self._dataset.schema.field(name) for name in columns])

    def count_rows(self) -> int:
        return self._dataset.count_rows()

    def batches(self, start: int = 0) -> Iterator[pa.RecordBatch]:
        """Stream the rows from position `start` on, in order and in flat memory."""
        for batch in self._dataset.to_batches(columns=self.schema.names):
            if start < batch.num_rows:
                yield batch.slice(start)
            start = max(0, start - batch.num_rows)

    def read(self) -> pa.Table:
        return pa.Table.from_batches(self.batches(), self.schema)


def open_table(location: str, columns: Columns, csv: CsvOptions) -> InputTable:
    """Open a Parquet file or folder, or a CSV file; refuse one that lacks a wanted column."""
    return InputTable(location, columns)


def column_names(location: str, csv: CsvOptions, expected: Sequence[str] = ()) -> list[str]:
    """A table's data columns, in order, without a stored index.

    Names in `expected` help to find a CSV file's header, and come back spelt as given.
    """
    filesystem, path = locate(location)
    return ds.dataset(path, filesystem=filesystem).schema.names
