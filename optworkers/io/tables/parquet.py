"""Reads Parquet as pandas, Polars and Spark write it: one file, or a folder with partitions."""

import re
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from optworkers.errors import InputError
from optworkers.io.storage import is_local, locate
from optworkers.io.tables.columns import (
    FREE_FORM,
    UNREADABLE,
    Columns,
    ColumnType,
    data_columns,
    fold,
    require_columns,
)
from optworkers.io.tables.files import reading, table_files
from optworkers.io.tables.table import InputTable, between, widest_stretch

BATCH_BYTES = 8 << 20
SMALL_GROUP_BYTES = 32 << 20
SAMPLE_ROWS = 256  # from the start of a row group, to size its text
SAMPLED_GROUPS = 16
READ_BUFFER_BYTES = 1 << 16  # per column; without one, a whole row group is held at once
PARTITION_KEY = re.compile(r"([^/=]+)=[^/]*/")


class RangeIndex(NamedTuple):
    """A pandas range index, which is stored as its start and step alone."""

    start: int
    step: int


# Where a column's values come from: a stored column's name, a range index, or a folder's name.
Origin: TypeAlias = str | RangeIndex | pa.Scalar


class Fragment(NamedTuple):
    """One file of a table."""

    path: str
    group_rows: list[int]
    names: list[str]
    types: list[pa.DataType]
    origins: list[Origin]
    index_names: list[str]
    long_columns: list[str]  # the copied columns that hold text or lists
    group_bytes: list[int]  # of those, uncompressed
    int96_columns: list[str]  # the copied columns that hold Spark's old timestamps


class ParquetTable(InputTable):
    def __init__(self, location: str, columns: Columns) -> None:
        self.location = location
        copied = {fold(name) for name, use in columns.items() if use in FREE_FORM}
        self._int96_unit = "us"
        fragments = _fragments(location, copied)
        if _fit_nanoseconds(location, fragments):
            self._int96_unit = "ns"
            fragments = _fragments(location, copied, "ns")
        names = [*columns, UNREADABLE] if UNREADABLE in fragments[0].names else list(columns)
        self._fragments = [_select(fragment, names) for fragment in fragments]
        self.schema = pa.schema(
            (name, _common_type(name, position, self._fragments))
            for position, name in enumerate(names)
        )
        for name, use in columns.items():
            _check_use(location, self.schema.field(name), use)
        self._ends = np.cumsum([sum(fragment.group_rows) for fragment in fragments])
        self._text_bytes = _text_bytes(location, fragments)
        self._batch_rows = min(max(BATCH_BYTES // self.row_bytes(), 16), 1 << 16)
        self.largest_row_group = max(max(each.group_rows, default=0) for each in fragments)

    def count_rows(self) -> int:
        return int(self._ends[-1])

    def text_bytes(self) -> int:
        return self._text_bytes

    def paths(self, start: int, stop: int) -> list[str]:
        first, last = np.searchsorted(self._ends, [start, stop - 1], side="right")
        return [fragment.path for fragment in self._fragments[first : last + 1]]

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[pa.RecordBatch]:
        filesystem, _ = locate(self.location)
        stop = self.count_rows() if stop is None else stop
        for fragment in self._fragments:
            rows = sum(fragment.group_rows)
            if max(start, 0) < min(stop, rows):
                with reading(fragment.path):
                    yield from self._fragment_batches(filesystem, fragment, max(start, 0), stop)
            start, stop = start - rows, stop - rows

    def _fragment_batches(
        self, filesystem: fs.FileSystem, fragment: Fragment, start: int, stop: int
    ) -> Iterator[pa.RecordBatch]:
        stored = [origin for origin in fragment.origins if isinstance(origin, str)]
        # Over a network few large reads beat many small ones, where a row group fits in memory.
        is_small = max(fragment.group_rows) * self.row_bytes() <= SMALL_GROUP_BYTES
        at_once = is_small and not is_local(filesystem)
        with filesystem.open_input_file(fragment.path) as source:
            buffer_size = 0 if at_once else READ_BUFFER_BYTES
            file = pq.ParquetFile(
                source,
                buffer_size=buffer_size,
                pre_buffer=at_once,
                coerce_int96_timestamp_unit=self._int96_unit,
            )
            first = 0
            for group, rows in enumerate(fragment.group_rows):
                if rows and start < first + rows and first < stop:
                    decoded = file.iter_batches(self._batch_rows, [group], stored, False)
                    position = max(start, first)
                    for batch in between(decoded, start - first, stop - first):
                        yield self._complete(batch, fragment.origins, position)
                        position += batch.num_rows
                first += rows

    def _complete(self, batch: pa.RecordBatch, origins: list[Origin], first: int) -> pa.RecordBatch:
        """A file's batch under the job's names and the table's types."""
        if batch.schema.equals(self.schema):
            return batch.replace_schema_metadata()
        arrays = []
        for origin, field in zip(origins, self.schema, strict=True):
            if isinstance(origin, str):
                array = batch[origin]
            elif isinstance(origin, RangeIndex):
                array = pa.array(origin.start + origin.step * np.arange(first, first + len(batch)))
            else:
                array = pa.repeat(origin, len(batch))
            # An integer may round on its way to a float, but a date must not wrap around.
            arrays.append(
                array.cast(field.type, safe=not pa.types.is_floating(field.type))
                if array.type != field.type
                else array
            )
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)


def parquet_columns(location: str, expected: Sequence[str]) -> list[str]:
    first = _fragments(location, set(), most=1)[0]
    return data_columns(location, first.names, expected, first.index_names)


def _fragments(
    location: str, copied: Set[str], int96_unit: str = "us", most: int | None = None
) -> list[Fragment]:
    filesystem, root = locate(location)
    paths = [file.path for file in table_files(location)]
    fragments = [
        _describe(filesystem, path, partition, copied, int96_unit)
        for path, partition in zip(paths[:most], _partitions(paths, root), strict=False)
    ]
    # Writers leave empty files whose columns have no type, or that have no columns.
    return [fragment for fragment in fragments if sum(fragment.group_rows)] or fragments[:1]


def _partitions(paths: list[str], root: str) -> list[dict[str, pa.Scalar]]:
    """Each file's `key=value` folders. Left to infer the types, Arrow would read `007` as 7."""
    paths = [path.removeprefix(root) for path in paths]
    keys = {unquote(key): pa.string() for path in paths for key in PARTITION_KEY.findall(path)}
    if not keys:
        return [{}] * len(paths)
    import pyarrow.dataset as ds

    schema = pa.schema(keys)
    folders = map(ds.HivePartitioning(schema).parse, paths)
    texts = pa.Table.from_pylist(list(map(ds.get_partition_keys, folders)), schema)
    columns = list(map(_whole_numbers_if_lossless, texts.columns))
    return [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]


def _whole_numbers_if_lossless(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    with suppress(pa.ArrowInvalid):
        if (numbers := texts.cast(pa.int64())).cast(pa.string()) == texts:
            return numbers
    return texts


def _describe(
    filesystem: fs.FileSystem,
    path: str,
    partition: dict[str, pa.Scalar],
    copied: Set[str],
    int96_unit: str,
) -> Fragment:
    with reading(path), filesystem.open_input_file(path) as source:
        file = pq.ParquetFile(source, coerce_int96_timestamp_unit=int96_unit)
        schema, footer = file.schema_arrow, file.metadata
    columns = [(field.name, _plain(field.type), field.name) for field in schema]
    columns += [
        (key, value.type, value) for key, value in partition.items() if key not in schema.names
    ]
    index = []
    for level in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(level, str):
            index.append(level)
        elif level["name"] is not None and level["name"] not in schema.names and not partition:
            if len(range(level["start"], level["stop"], level["step"])) != footer.num_rows:
                continue  # it is that of a table which this file was cut from
            index.append(str(level["name"]))
            columns.append((index[-1], pa.int64(), RangeIndex(level["start"], level["step"])))
    names, types, origins = ([column[part] for column in columns] for part in range(3))
    long_leaves, int96_leaves = {}, {}
    for leaf, stored in enumerate(file.schema if copied else ()):
        name = stored.path if stored.path in names else stored.path.partition(".")[0]
        if fold(name) not in copied:
            continue
        if stored.physical_type == "INT96":
            int96_leaves[leaf] = name
        if stored.physical_type.endswith("BYTE_ARRAY") or name != stored.path:
            long_leaves[leaf] = name
    groups = list(map(footer.row_group, range(footer.num_row_groups)))
    return Fragment(
        path,
        [group.num_rows for group in groups],
        names,
        types,
        origins,
        index,
        sorted({*long_leaves.values()}),
        [sum(group.column(at).total_uncompressed_size for at in long_leaves) for group in groups],
        sorted({*int96_leaves.values()}),
    )


def _text_bytes(location: str, fragments: list[Fragment]) -> int:
    """Footers count a repeated text only once, so some row groups' first rows are read too."""
    groups = [
        (fragment, group, rows)
        for fragment in fragments
        for group, rows in enumerate(fragment.group_rows)
        if rows and fragment.long_columns
    ]
    stretches = [(fragment.group_bytes[group], rows) for fragment, group, rows in groups]
    filesystem, _ = locate(location)
    for fragment, group, rows in groups[:: -(len(groups) // SAMPLED_GROUPS + 1)]:
        with reading(fragment.path), filesystem.open_input_file(fragment.path) as source:
            file = pq.ParquetFile(source, buffer_size=READ_BUFFER_BYTES, pre_buffer=False)
            sample = next(file.iter_batches(SAMPLE_ROWS, [group], fragment.long_columns, False))
        cells = (
            each.dictionary_decode() if pa.types.is_dictionary(each.type) else each
            for each in sample.columns
        )
        stretches.append((sum(each.nbytes for each in cells) * rows // len(sample), rows))
    return widest_stretch(stretches)


def _fit_nanoseconds(location: str, fragments: list[Fragment]) -> bool:
    """Whether INT96 timestamps can keep every digit. Outside 1677 to 2262 they would wrap."""
    if not all(fragment.int96_columns for fragment in fragments):
        return False
    filesystem, _ = locate(location)
    for fragment in fragments:
        with reading(fragment.path), filesystem.open_input_file(fragment.path) as source:
            fine = pq.read_schema(source)
            file = pq.ParquetFile(source, coerce_int96_timestamp_unit="us")
            for batch in file.iter_batches(columns=fragment.int96_columns, use_threads=False):
                try:
                    batch.cast(pa.schema(map(fine.field, batch.schema.names)))
                except pa.ArrowInvalid:
                    return False
    return True


def _plain(stored: pa.DataType) -> pa.DataType:
    """The type without its encoding: each slice would else carry the whole dictionary."""
    if pa.types.is_dictionary(stored):
        return stored.value_type
    return pa.large_string() if pa.types.is_string_view(stored) else stored


def _select(fragment: Fragment, names: list[str]) -> Fragment:
    positions = require_columns(fragment.path, fragment.names, names).values()
    return fragment._replace(
        names=names,
        types=[fragment.types[position] for position in positions],
        origins=[fragment.origins[position] for position in positions],
    )


def _common_type(name: str, position: int, fragments: list[Fragment]) -> pa.DataType:
    common = fragments[0].types[position]
    for fragment in fragments:
        if (other := fragment.types[position]) == common:
            continue
        try:
            both = [pa.schema([(name, common)]), pa.schema([(name, other)])]
            common = pa.unify_schemas(both, promote_options="permissive").field(0).type
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            raise InputError(
                f"{fragment.path}: column {name!r} is {other}, but {common} in the files before "
                "it. Write all the files with one schema."
            ) from None
    return common


def _check_use(location: str, field: pa.Field, use: ColumnType) -> None:
    holds_no_number = pa.types.is_temporal(field.type) and use == ColumnType.NUMBER
    holds_no_value = pa.types.is_nested(field.type) and use != ColumnType.COPY
    if holds_no_number or holds_no_value:
        raise InputError(
            f"{location}: column {field.name!r} holds {field.type}, where the job needs "
            f"{'a number' if use == ColumnType.NUMBER else 'one plain value'} in each row. "
            "Convert it, or leave it out of the job."
        )
