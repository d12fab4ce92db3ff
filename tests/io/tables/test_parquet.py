import pickle
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from optworkers.errors import InputError
from optworkers.io.tables import ColumnType, column_names, open_table, read_levels, read_numbers
from optworkers.jobs.schema import CsvOptions

NUMBER, LEVEL, ANY, COPY = ColumnType


def opened(path, **columns):
    return pickle.loads(pickle.dumps(open_table(str(path), columns, CsvOptions())))


def write(path, group_rows=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group_rows)
    return path


@pytest.mark.parametrize(("start", "stop"), [(0, None), (3, 4), (6, 21), (10, 20), (25, None)])
def test_any_slice_of_a_folder(tmp_path, start, stop):
    write(tmp_path / "a.parquet", 4, x=range(10))
    write(tmp_path / "b.parquet")
    write(tmp_path / "c.parquet", 7, other=range(15), X=np.arange(10.0, 25))
    table = opened(tmp_path, x=NUMBER)
    assert table.count_rows() == 25
    assert table.read(start, stop)["x"].to_pylist() == list(range(25))[start:stop]


def test_a_folder_as_spark_writes_it(tmp_path):
    write(tmp_path / "year=2023/zip=007/part-0.c000.snappy.parquet", x=[1.0])
    write(tmp_path / "year=2024/zip=a%2Fb/000000_0", x=[2.0])
    write(tmp_path / "year=__HIVE_DEFAULT_PARTITION__/zip=1/part-0.parquet", x=[3.0])
    write(tmp_path / "_temporary/0/part-0.parquet", x=[4.0])
    for name in ("_SUCCESS", ".part-0.parquet.crc", "README.md"):
        (tmp_path / name).write_text("")
    assert column_names(str(tmp_path), CsvOptions()) == ["x", "year", "zip"]
    assert opened(tmp_path, zip=COPY, year=COPY, x=NUMBER).read().to_pydict() == {
        "zip": ["007", "a/b", "1"],
        "year": [2023, 2024, None],
        "x": [1, 2, 3],
    }
    assert opened(tmp_path, zip=COPY).read(1)["zip"].to_pylist() == ["a/b", "1"]


def test_partitions_as_polars_writes_them(tmp_path):
    frame = pl.DataFrame({"x": [1, 2], "job": ["a", "b"], "day": [1, 2]})
    frame.cast({"job": pl.Categorical}).write_parquet(tmp_path / "t", partition_by="day")
    rows = opened(tmp_path / "t", x=NUMBER, job=LEVEL, day=COPY).read()
    assert rows.to_pydict() == frame.to_dict(as_series=False)


@pytest.mark.parametrize("index", [pd.RangeIndex(10, 16, 2), pd.Index([5, 3, 9])])
def test_a_pandas_index_is_no_data_column_but_can_be_the_id(tmp_path, index):
    path, frame = tmp_path / "t.parquet", pd.DataFrame({"x": [1.0, 2.0, 3.0]}, index=index)
    frame.to_parquet(path)
    assert column_names(str(path), CsvOptions()) == ["x"]
    frame.rename_axis("case").to_parquet(path)
    assert column_names(str(path), CsvOptions()) == ["x"]
    assert column_names(str(path), CsvOptions(), ["case"]) == ["x", "case"]
    assert opened(path, case=COPY, x=NUMBER).read(1)["case"].to_pylist() == list(index[1:])


def test_every_numeric_type_reads_exactly(tmp_path):
    columns = {
        "decimal": pa.array([Decimal("0.3"), Decimal("123456.789")]),
        "flag": [True, False],
        "small": pa.array([-3, 4], pa.int8()),
        "large": pa.array([2**63, 1], pa.uint64()),
        "whole": [2**40 + 1, 2],
        "single": pa.array([0.5, 0.1], pa.float32()),
        "half": pa.array(np.array([0.5, 2], np.float16)),
        "coded": pa.array(["1.5", " 2"]).dictionary_encode(),
    }
    rows = opened(write(tmp_path / "t.parquet", 1, **columns), **dict.fromkeys(columns, NUMBER))
    values, faults = read_numbers(rows.read(), list(columns))
    assert not faults
    assert values.flags.c_contiguous
    assert values.tolist() == [
        [0.3, 1, -3, 2.0**63, 2**40 + 1, 0.5, 0.5, 1.5],
        [123456.789, 0, 4, 1, 2, float(np.float32(0.1)), 2, 2],
    ]


def test_a_fault_names_the_first_bad_column_and_its_value():
    rows = pa.record_batch({"a": [0, 1, None, 3, 4], "b": ["0", "1", "x", "1,234", "-inf"]})[1:]
    values, faults = read_numbers(rows, ["a", "b"])
    assert values[3].tolist() == [4, -np.inf]
    assert faults == {
        1: "a is empty",
        2: "b is '1,234', not a finite number",
        3: "b is '-inf', not a finite number",
    }
    assert read_numbers(rows, ["a"])[0].flags.writeable


@pytest.mark.parametrize(
    ("cells", "levels", "expected"),
    [
        ([" Cook", "clerk", "pilot", None], ["clerk", "cook"], [1, 0, -1, -1]),
        (["a", "A", "a "], ["A", "a"], [1, 0, -1]),
        (["Cafe\u0301"], ["café"], [0]),
        ([2.0, 1.0, 1.5], ["1", "2"], [1, 0, -1]),
        (["1,5", "2,0", "1,500"], ["1.5", "2"], [0, 1, -1]),
        ([True, False], ["false", "true"], [1, 0]),
        ([None, None], ["a"], [-1, -1]),
        (pa.array([], pa.string()), ["a"], []),
    ],
)
def test_levels_match_by_meaning(cells, levels, expected):
    positions, faults = read_levels(pa.table({"x": cells}), "x", levels)
    assert positions.tolist() == expected
    assert list(faults) == [row for row, position in enumerate(expected) if position < 0]


def test_one_giant_row_group_streams(tmp_path):
    values = np.random.default_rng(0).random(5_000_000)
    table = opened(write(tmp_path / "t.parquet", len(values), x=values), x=NUMBER)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in table.batches()) - before < values.nbytes / 5
    assert table.largest_row_group == len(values)


def test_plain_parquet_needs_no_slow_import(tmp_path):
    script = f"""
import sys
from optworkers.jobs.schema import CsvOptions
from optworkers.io.tables import *
path = {str(write(tmp_path / "t.parquet", x=[1.0], y=[2]))!r}
rows = open_table(path, dict.fromkeys("yx", ColumnType.NUMBER), CsvOptions()).read()
assert read_numbers(rows, ["x", "y"])[0].tolist() == [[1, 2]]
assert not {{"pandas", "pyarrow.compute", "pyarrow.dataset"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_refusals_name_the_file_and_the_cause(tmp_path):
    def refusal(path):
        with pytest.raises(InputError) as caught:
            opened(path, x=NUMBER)
        return str(caught.value)

    assert "does not exist" in refusal(tmp_path / "absent")
    assert "holds no Parquet file" in refusal(tmp_path)
    assert "'x' holds date32" in refusal(write(tmp_path / "a.parquet", x=[date(2024, 1, 1)]))
    write(tmp_path / "b.parquet", x=[1.0])
    assert "b.parquet: column 'x' is double, but date32" in refusal(tmp_path)
    write(tmp_path / "b.parquet", y=[1.0])
    assert "b.parquet has no column 'x'" in refusal(tmp_path)
    (tmp_path / "b.parquet").write_bytes(b"PAR1 cut short")
    assert "b.parquet cannot be read" in refusal(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    assert "Delta" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/00001-5e1f.metadata.json", "Iceberg"),
        ("metadata/v2.gz.metadata.json", "Iceberg"),
    ],
)
@pytest.mark.parametrize("named", ["", "data", "data/day=1"])
def test_a_table_that_keeps_deleted_rows_is_refused(tmp_path, flat_store, log, kind, named):
    write(tmp_path / "data/day=1/0.parquet", x=[1.0])
    assert opened(tmp_path / named, x=NUMBER).count_rows() == 1
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).touch()
    for location in (tmp_path / named, f"flat://{tmp_path / named}"):
        with pytest.raises(InputError, match=kind):
            opened(location, x=NUMBER)


def write_int96(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(
        pa.table(columns), path, use_deprecated_int96_timestamps=True, store_schema=False
    )


def test_int96_timestamps_keep_far_dates(tmp_path):
    dates = [datetime(2024, 5, 6, 7, 8, 9, 123456), datetime(9999, 12, 31), datetime(1, 1, 1)]
    for place, day in enumerate(dates):
        write_int96(tmp_path / f"{place}.parquet", day=[day], days=[[day]])
    assert opened(tmp_path, day=COPY).read()["day"].to_pylist() == dates
    assert opened(tmp_path, days=COPY).read()["days"].to_pylist() == [[day] for day in dates]


def test_int96_timestamps_keep_nanoseconds_where_they_can(tmp_path):
    instants = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))
    write_int96(tmp_path / "t.parquet", at=instants)
    assert opened(tmp_path, at=COPY).read()["at"].chunk(0) == instants


def test_a_date_never_wraps_to_fit_the_other_files(tmp_path):
    write(tmp_path / "a.parquet", day=pa.array([1], pa.timestamp("ns")))
    write(tmp_path / "b.parquet", day=[datetime(9999, 12, 31)])
    with pytest.raises(InputError, match="out of bounds"):
        opened(tmp_path, day=COPY).read()


@pytest.mark.parametrize(
    "cells",
    [
        [f"{row:04000}" for row in range(3000)],
        ["a" * 4000] * 3000,
        pa.array(["a" * 4000] * 3000).dictionary_encode(),
        [[0.5] * 500] * 3000,
        ["short"] * 9000 + [f"{row:04000}" for row in range(3000)],
    ],
    ids=["distinct", "repeated", "dictionary", "lists", "late"],
)
def test_long_cells_size_rows_and_batches(tmp_path, cells):
    table = opened(write(tmp_path / "t.parquet", 3000, note=cells), note=COPY)
    assert 3900 < table.text_bytes() < 4300
    assert max(batch.nbytes for batch in table.batches()) < 9 << 20


def test_a_range_index_of_another_length_is_no_column(tmp_path):
    frame = pd.DataFrame({"x": [0.0, 1, 2, 3]}, index=pd.RangeIndex(100, 104, name="case"))
    pq.write_table(pa.table(frame).slice(2), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="case"):
        opened(tmp_path / "t.parquet", case=COPY, x=NUMBER)
