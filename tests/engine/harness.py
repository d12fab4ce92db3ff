"""Runs the command line, and reads run folders without the package's own readers."""

import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

from tests.services import Process

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tests.engine.toy"]


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT)} | more


def command(*words, env=None, **options):
    return subprocess.run(
        [*COMMAND, *map(str, words)],
        capture_output=True,
        text=True,
        env=environment(**env or {}),
        check=False,
        **options,
    )


def background(log, *words):
    return Process([*COMMAND, *words], log, env=environment())


def records(out):
    return pq.read_table(out / "results")


def statuses(out):
    return records(out)["status"].to_pylist()


def parts(out):
    """Tells each part, and whether it was written again."""
    return {
        path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in out.glob("results/*")
    }


def snapshot(folder):
    """Every file and folder, with its time and content."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


def assert_all_solved(out, rows, but=()):
    """Each toy row is there once, in order, with its own name and answer."""
    found = records(out).to_pydict()
    assert found["row"] == list(range(rows))
    assert found["name"] == [f"r{row}" for row in range(rows)]
    assert found["value"] == [None if row in but else 2.0 * row for row in range(rows)]
    assert found["status"] == ["error" if row in but else "solved" for row in range(rows)]
    assert not (out / ".work").exists()
