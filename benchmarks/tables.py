"""Reading a 1 GB CSV file, analysing 10,000,000 result rows, and keeping long text.

An argument scales them all: `python -m benchmarks.tables 0.1`. It needs 3 GB of scratch space.
"""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

import optworkers
from benchmarks.measure import duration, print_table, ratio, run_command, run_python
from optworkers.engine.result_rows import footer_of
from optworkers.jobs.kinds import kind_module
from optworkers.runs.parts import Span, part_name, write_result_rows

CSV_BYTES = 10**9
RESULT_ROWS = 10_000_000
BLOCK_ROWS = 10_000
PART_ROWS = 50_000
DEMO_ROWS = 2_000
TEXT_ROWS = 200_000

# As a run reads: settle the types, count the rows, then stream them.
OURS = """
import sys
from optworkers.io.tables import ColumnType, CsvOptions, open_table
path, rows, total, *columns = sys.argv[1:]
uses = {name: ColumnType(use) for name, use in (column.split(":") for column in columns)}
table = open_table(path, uses, CsvOptions())
assert table.count_rows() == int(rows)
found = sum(batch["x0"].sum().as_py() for batch in table.batches())
assert abs(found / float(total) - 1) < 1e-9
"""
STREAMING_PEER = "import sys, pyarrow.csv\nfor _ in pyarrow.csv.open_csv(sys.argv[1]): pass"
WHOLE_FILE_PEER = "import sys, pyarrow.csv\npyarrow.csv.read_csv(sys.argv[1])"
SUMMARY = """
import sys, optworkers
assert optworkers.open_results(sys.argv[1]).summary()["rows_done"] == int(sys.argv[2])
"""


def csv_blocks() -> Iterator[tuple[str, pa.Table]]:
    random = np.random.default_rng(0)
    ids = {"id": np.arange(BLOCK_ROWS)}
    yield "id, 95 floats", pa.table(ids | {f"x{at}": random.random(BLOCK_ROWS) for at in range(95)})
    wholes = {f"x{at}": random.integers(0, 5000, BLOCK_ROWS) for at in range(6)}
    jobs = ["clerk", "machine operator", "nurse", "self-employed"]
    levels = {f"level{at}": random.choice(jobs, BLOCK_ROWS) for at in range(5)}
    yield "id, 6 integers, 5 levels", pa.table(ids | wholes | levels)


def write_csv(path: Path, block: pa.Table, size: float) -> int:
    """Repeat a block up to a size in bytes, and return how many times."""
    csv.write_csv(block, path, csv.WriteOptions(quoting_style="none"))
    header, body = path.read_bytes().split(b"\n", 1)
    repeats = max(1, round(size / len(body)))
    with path.open("wb") as file:
        file.writelines([header, b"\n", *[body] * repeats])
    return repeats


def measure_csv(path: Path, scale: float) -> Iterator[list[str]]:
    for label, block in csv_blocks():
        uses = {"i": "copy", "x": "number", "l": "level"}
        columns = [f"{name}:{uses[name[0]]}" for name in block.column_names]
        ours = []
        for size in (CSV_BYTES * scale / 5, CSV_BYTES * scale):
            repeats = write_csv(path, block, size)
            expected = (repeats * BLOCK_ROWS, repeats * block["x0"].to_numpy().sum())
            ours.append(run_python("-c", OURS, path, *expected, *columns))
        streaming, whole = (
            run_python("-c", peer, path) for peer in (STREAMING_PEER, WHOLE_FILE_PEER)
        )
        path.unlink()
        yield [
            label,
            f"{duration(ours[1].seconds)} ({duration(ours[1].cpu_seconds)})",
            *(
                f"{duration(peer.seconds)} ({duration(peer.cpu_seconds)}): "
                f"{ratio(ours[1].cpu_seconds / peer.cpu_seconds)}"
                for peer in (streaming, whole)
            ),
            f"{ours[0].peak_megabytes:.0f} MB, {ours[1].peak_megabytes:.0f} MB",
        ]


def large_run(folder: Path, kind: str, rows: int) -> Path:
    """A run folder of the demo's real records, repeated."""
    folder.mkdir()
    run = folder / "run"
    results = optworkers.run(kind_module(kind, "demo").write_demo(folder), run, workers=0)
    seed = results.head(DEMO_ROWS)
    part = seed.take(np.arange(PART_ROWS) % seed.num_rows)
    shutil.rmtree(run / "results")
    for name in ("results", ".work"):
        (run / name).mkdir()
    for start in range(0, rows, PART_ROWS):
        span = Span(start, start + PART_ROWS)
        part = part.set_column(0, "row", pa.array(np.arange(*span)))
        write_result_rows(results.folder, part_name(span), part, footer_of(part, span, 0))
    (run / "run.json").write_text(
        json.dumps(results.record | {"rows": rows, "part_rows": PART_ROWS})
    )
    return run


def measure_results(scratch: Path, rows: int) -> Iterator[list[str]]:
    for kind in ("counterfactual", "projection", "anomaly"):
        run = large_run(scratch / kind, kind, rows)
        usages = (run_python("-c", SUMMARY, run, rows), run_command("report", run))
        last = run_command("show", run, "--row", rows - 1)
        page = (run / "report.html").read_text(encoding="utf-8")
        assert f"{rows:,}" in page
        shutil.rmtree(run)
        yield [
            kind,
            *(
                f"{duration(usage.seconds)} ({duration(usage.cpu_seconds)}), "
                f"{usage.peak_megabytes:.0f} MB"
                for usage in usages
            ),
            f"{len(page.encode()) / 1e3:.0f} kB",
            f"{duration(last.seconds)} ({duration(last.cpu_seconds)})",
        ]


def measure_kept_text(folder: Path, rows: int) -> Iterator[list[str]]:
    (folder / "tree.json").write_text('{"name": "all", "equals": 1, "children": [{"name": "x"}]}')
    notes = pa.array(f"{row:04000}" for row in range(rows))
    table = pa.table({"x": np.ones(rows), "note": notes})
    for name, write in {"text.parquet": pq.write_table, "text.csv": csv.write_csv}.items():
        write(table, folder / name)
        job = folder / "job.toml"
        job.write_text(
            f'kind = "projection"\ninput = "{name}"\ntree = "tree.json"\nkeep = ["note"]'
        )
        usage = run_command("run", job, "--out", folder / f"{name}.run", "--workers", 0)
        (folder / name).unlink()
        yield [
            name,
            f"{duration(usage.seconds)} ({duration(usage.cpu_seconds)})",
            f"{usage.peak_megabytes:.0f} MB",
        ]


def main(scale: float) -> None:
    rows = max(1, round(RESULT_ROWS * scale / PART_ROWS)) * PART_ROWS
    with TemporaryDirectory() as scratch:
        print_table(
            f"Reading a {scale:g} GB CSV file: wall time (CPU time): our CPU time over theirs",
            [
                "Columns",
                "optworkers",
                "pyarrow `open_csv`",
                "pyarrow `read_csv`",
                "Peak at a fifth, and whole",
            ],
            measure_csv(Path(scratch) / "rows.csv", scale),
        )
        print_table(
            f"Analysing {rows:,} result rows: wall time (CPU time), peak memory",
            [
                "Kind",
                "`summary()`",
                "`optworkers report`",
                "Page",
                "`optworkers show --row`",
            ],
            measure_results(Path(scratch), rows),
        )
        print_table(
            f"Keeping 4 KB of text in each of {TEXT_ROWS * scale:,.0f} rows",
            ["Input", "Wall time (CPU time)", "Peak memory"],
            measure_kept_text(Path(scratch), round(TEXT_ROWS * scale)),
        )


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1.0)
