"""What a second run does with a folder: continue, repair or refuse."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import optworkers
from optworkers import InputError, RunStoppedError
from optworkers.engine.placement import Placement
from optworkers.runs.recovery import read_status
from tests.engine.harness import assert_all_solved, command, parts, records, snapshot
from tests.engine.toy import ToySolver, ToyWorkload, write_job
from tests.services import Process, missing, program


@pytest.fixture
def job(tmp_path, out):
    """A job that has run into `out`."""
    path = write_job(tmp_path / "job", 100)
    optworkers.run(path, out)
    return path


def assert_refused_untouched(job, out, complaint):
    before = snapshot(out)
    with pytest.raises(InputError, match=complaint):
        optworkers.run(job, out)
    assert snapshot(out) == before


def test_a_finished_run_is_not_prepared_or_solved_again(job, out, monkeypatch):
    before = parts(out)
    monkeypatch.setattr(ToyWorkload, "solver", None)
    assert optworkers.run(job, out).record["counts"] == {"solved": 100}
    assert parts(out) == before


def test_paths_and_file_times_are_no_part_of_a_job(job, out, tmp_path):
    moved = shutil.move(job.parent, tmp_path / "elsewhere", shutil.copy)
    os.utime(moved / "rows.parquet", (0, 0))
    before = parts(out)
    optworkers.run(moved / "job.toml", out)
    assert parts(out) == before


def test_a_changed_setting_is_refused(job, out):
    write_job(job.parent, 100, factor=3.0)
    assert_refused_untouched(job, out, "`factor` was 2.0 and is now 3.0")


def test_a_changed_input_is_refused_even_with_its_size_and_time(job, out):
    rows = job.parent / "rows.parquet"
    stat = rows.stat()
    rows.write_bytes(rows.read_bytes().replace(b"r99", b"r98"))
    os.utime(rows, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_refused_untouched(job, out, "the content of `input` has changed")


def test_a_folder_input_changes_with_its_data_files_only(tmp_path, out):
    job = write_job(tmp_path, 10, input="table")
    (tmp_path / "table").mkdir()
    shutil.copy(tmp_path / "rows.parquet", tmp_path / "table/a.parquet")
    optworkers.run(job, out)
    (tmp_path / "table/_SUCCESS").touch()
    optworkers.run(job, out)
    shutil.copy(tmp_path / "rows.parquet", tmp_path / "table/b.parquet")
    assert_refused_untouched(job, out, "the content of `input` has changed")
    with pytest.raises(InputError, match="lies within `input`"):
        optworkers.run(job, tmp_path / "table/out")


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("notes.txt", "not from a run, such as notes.txt"),
        (".work/notes.txt", "not from a run, such as .work"),
        ("results/part-0.parquet", "not from a run, such as results"),
        ("run.json", "not from optworkers"),
    ],
)
def test_somebody_elses_files_are_refused(tmp_path, out, name, complaint):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    assert_refused_untouched(write_job(tmp_path), out, complaint)


def test_a_file_is_no_output(job):
    with pytest.raises(InputError, match="is a file"):
        optworkers.run(job, job)
    with pytest.raises(InputError, match="Cannot use"):
        optworkers.run(job, job / "below")


def test_a_stranger_among_the_parts_is_refused(job, out):
    (out / "results/mine.parquet").touch()
    with pytest.raises(InputError, match=r"results/mine\.parquet"):
        optworkers.run(job, out)


def test_a_newer_format_is_refused(job, out):
    (out / "run.json").write_text(json.dumps({"format_version": 99}))
    assert_refused_untouched(job, out, "newer optworkers")


def test_other_result_columns_are_refused(job, out, monkeypatch):
    monkeypatch.setattr(ToyWorkload, "schema", ToyWorkload.schema.remove(0))
    with pytest.raises(InputError, match="other columns"):
        optworkers.run(job, out)


def test_a_driver_that_keeps_crashing_leaves_the_rows_to_ray(tmp_path, out, monkeypatch):
    job = write_job(tmp_path, acts={20: "crash"})
    assert [command("run", job, "--out", out).returncode for _ in range(2)] == [-9, -9]
    monkeypatch.setattr(Placement, "connect", lambda *_: sys.exit("off to Ray"))
    monkeypatch.setattr(ToySolver, "solve", None)
    with pytest.raises(SystemExit, match="off to Ray"):
        optworkers.run(job, out)


def test_the_success_file_is_there_only_while_the_run_is_finished(tmp_path, out, monkeypatch):
    job = write_job(tmp_path, acts={20: "hard"})
    optworkers.run(job, out)
    assert (out / "_SUCCESS").read_bytes() == b""
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ToySolver, "solve", lambda *_: sys.exit())
        optworkers.run(job, out, retry="rough")
    assert not (out / "_SUCCESS").exists()
    optworkers.run(job, out)
    assert (out / "_SUCCESS").exists()


def test_a_relative_output_is_refused_inside_a_ray_job(job, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.chdir(job.parent)
    with pytest.raises(InputError, match="is relative"):
        optworkers.run(job, "out", workers=0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[100:],
        lambda content: content[:-600] + b"\xff" * 592 + content[-8:],
    ],
    ids=["emptied", "truncated", "beheaded", "garbled footer"],
)
def test_a_damaged_part_alone_is_solved_again(job, out, damage):
    part = sorted(out.glob("results/*"))[2]
    part.write_bytes(damage(part.read_bytes()))
    before = parts(out)
    status = read_status(str(out))
    assert (status["state"], status["rows_done"]) == ("stopped", 84)
    assert status["damaged_parts"] == [f"results/{part.name}"]
    optworkers.run(job, out)
    assert_all_solved(out, 100)
    assert dict(before.items() - parts(out).items()).keys() == {part.name}


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 256 KB, mounted where only its holder process has it."""
    point = tmp_path / "disk"
    point.mkdir()
    mount = [
        program("unshare"),
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=256k x "$0" && $1',
        point,
    ]
    if subprocess.run([*mount, "true"], check=False).returncode:
        missing("this user may not mount a tmpfs")
    with Process([*mount, "sleep 600"], tmp_path / "mount.log") as holder:
        disk = Path(f"/proc/{holder.popen.pid}/root{point}")
        holder.wait_until(lambda: disk.stat().st_dev != point.stat().st_dev, "the mount")
        yield disk


def test_a_full_disk_stops_the_run_and_leaves_only_whole_parts(tmp_path, small_disk):
    job, out = write_job(tmp_path, 400), small_disk / "out"
    (small_disk / "ballast").write_bytes(bytes(200_000))
    with pytest.raises(RunStoppedError, match="No space left"):
        optworkers.run(job, out)
    before = parts(out)
    assert 0 < len(before) < 25
    assert records(out).num_rows == 16 * len(before)
    assert read_status(str(out))["state"] == "stopped"
    (small_disk / "ballast").unlink()
    optworkers.run(job, out)
    assert_all_solved(out, 400)
    assert before.items() <= parts(out).items()


def test_a_thousand_parts_resume_where_they_stopped(tmp_path, out, monkeypatch):
    monkeypatch.setattr("optworkers.engine.plan.FEWEST_PART_ROWS", 1)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # a slow disk would take minutes
    job = write_job(tmp_path, 1_000, part_rows=1)
    optworkers.run(job, out, workers=0)
    names = sorted(out.glob("results/*"))
    assert len(names) == 1_000
    for lost in (0, 500, 999):
        names[lost].unlink()
    solved = []
    monkeypatch.setattr(ToySolver, "act", lambda _, row: solved.append(row["x"]) or "solved")
    assert optworkers.run(job, out, workers=0).record["counts"] == {"solved": 1_000}
    assert solved == [0, 500, 999]
    assert pq.read_table(names[500])["name"].to_pylist() == ["r500"]
