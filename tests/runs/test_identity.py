"""Every stored result comes from the job that run.json describes, and from its bytes."""

import json
import os

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import optworkers
from optworkers import InputError, RunStoppedError
from optworkers.io.tables import parquet
from optworkers.jobs.schema import Job, Location, Section
from optworkers.runs.identity import Identity
from optworkers.runs.recovery import read_status
from tests.engine.harness import assert_all_solved, background, command, parts, snapshot
from tests.engine.toy import ToySolver, ToyWorkload, write_job


def negated(path):
    rows = pq.read_table(path)
    return rows.set_column(1, "x", pc.negate(rows["x"]))


def split_in_two(folder):
    """A second file is opened only when the run reaches it."""
    rows = pq.read_table(folder / "rows.parquet")
    (folder / "table").mkdir()
    for name, half in {"a": rows[:48], "b": rows[48:]}.items():
        pq.write_table(half, folder / f"table/{name}.parquet")
    return folder / "table/b.parquet"


def test_no_part_is_ever_stored_from_a_swapped_file(tmp_path, out):
    job = write_job(tmp_path, 100, input="table", acts={5: "hang"})
    second = split_in_two(tmp_path)
    original = second.read_bytes()
    with background(tmp_path / "log", "run", job, "--out", out, "--workers", 0) as driver:
        driver.wait_until(lambda: any(tmp_path.glob("hanging-*")), "the first part")
        pq.write_table(negated(second), second)
        (tmp_path / "mended").touch()
        assert driver.popen.wait(60) == 1
    assert "changed during the run" in driver.output()
    assert len(parts(out)) == 3  # so no kill could have come too late
    second.write_bytes(original)
    assert command("run", job, "--out", out).returncode == 0
    assert_all_solved(out, 100)


def on_row(monkeypatch, row, action):
    def act(_, cells):
        if cells["x"] == row:
            action()
        return "solved"

    monkeypatch.setattr(ToySolver, "act", act)


@pytest.mark.parametrize("change", ["rewritten with its old times", "cut short", "deleted"])
@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
def test_any_change_stops_the_run_until_it_is_undone(tmp_path, out, monkeypatch, change, name):
    job, file = write_job(tmp_path, 100, input=name), tmp_path / name
    csv.write_csv(pq.read_table(tmp_path / "rows.parquet"), tmp_path / "rows.csv")
    original, stat = file.read_bytes(), file.stat()

    def spoil():
        file.write_bytes(original[:99] if change == "cut short" else original.replace(b"r9", b"x9"))
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        if change == "deleted":
            file.unlink()

    with monkeypatch.context() as patch:
        on_row(patch, 20, spoil)
        with pytest.raises(RunStoppedError, match="changed during the run"):
            optworkers.run(job, out)
    file.write_bytes(original)
    optworkers.run(job, out)
    assert_all_solved(out, 100)


def test_rows_read_while_a_file_was_briefly_another_are_read_again(tmp_path, out, monkeypatch):
    job = write_job(tmp_path, 100, input="table")
    second = split_in_two(tmp_path)
    original, others = second.read_bytes(), [negated(second)]
    read = parquet.ParquetTable.batches

    def read_during_a_swap(table, start=0, stop=None):
        yield from read(table, start, min(stop or 48, 48))
        if (stop or 100) > 48:
            if others:
                pq.write_table(others.pop(), second)
            batches = list(read(table, max(start, 48), stop))
            if second.read_bytes() != original:
                second.write_bytes(original)
            yield from batches

    monkeypatch.setattr(parquet.ParquetTable, "batches", read_during_a_swap)
    optworkers.run(job, out)
    assert not others
    assert_all_solved(out, 100)


def test_a_touched_file_is_the_same_file(tmp_path, out, monkeypatch):
    job = write_job(tmp_path, 100)
    on_row(monkeypatch, 20, lambda: os.utime(tmp_path / "rows.parquet", (0, 0)))
    optworkers.run(job, out)
    assert_all_solved(out, 100)


@pytest.mark.parametrize(
    ("step", "error"), [("check_input", InputError), ("solver", RunStoppedError)]
)
def test_nothing_is_prepared_from_a_changing_file(tmp_path, out, monkeypatch, step, error):
    job, file = write_job(tmp_path, 10, prepare=2), tmp_path / "rows.parquet"
    proceed = getattr(ToyWorkload, step)

    def change_first(*arguments):
        pq.write_table(negated(file), file)
        return proceed(*arguments)

    monkeypatch.setattr(ToyWorkload, step, change_first)
    with pytest.raises(error, match=r"rows\.parquet"):
        optworkers.run(job, out)
    assert not (out / "fitted").exists()


def manifest_of(version, settings):
    return {"versions": {"optworkers": version}, "settings": settings, "fingerprints": {}}


class Extras(Section):
    strength: float = 1.0


class LaterJob(Job):
    model: Location | list[Location]
    mode: str = "plain"
    solver: Extras = Extras()
    plausibility: Extras | None = None


@pytest.mark.parametrize(
    ("keys", "changed"),
    [
        ({}, None),
        ({"mode": "plain", "solver": {}}, None),
        ({"mode": "fancy"}, "`mode`"),
        ({"solver": {"strength": 2}}, "`solver.strength`"),
        ({"plausibility": {}}, "`plausibility.strength`"),
    ],
)
def test_keys_that_a_run_did_not_know_matter_only_when_used(keys, changed):
    job = LaterJob(kind="k", input="rows", model="a", **keys)
    before = manifest_of("0.1.0", {"kind": "k", "id": None, "keep": []})
    changes = Identity(job.definition(), {}, job.keys_at_default()).changes_from(before)
    assert [change.split()[0] for change in changes] == ([changed] if changed else [])


def test_an_unset_flag_is_off_only_for_another_release():
    now = Identity({"kind": "k", "integer": None}, {}, set())
    stored = {"kind": "k", "integer": False}
    assert not now.changes_from(manifest_of("0.1.0", stored))
    assert now.changes_from(manifest_of(optworkers.__version__, stored))


def test_a_list_of_files_is_files_and_no_setting():
    several, one = (LaterJob(kind="k", input="/r", model=each) for each in (["/a", "/b"], ["/a"]))
    assert several.files() == {"input": "/r", "model[0]": "/a", "model[1]": "/b"}
    assert one.files() == {"input": "/r", "model": "/a"}
    assert several.definition() == one.definition()


def as_of_first_release(out):
    manifest = json.loads((out / "run.json").read_text())
    manifest["versions"]["optworkers"] = "0.1.0"
    del manifest["settings"]["factor"], manifest["notes"]
    (out / "run.json").write_text(json.dumps(manifest))
    return snapshot(out)


def test_a_finished_run_of_another_release_is_left_as_it_is(tmp_path, out):
    optworkers.run(job := write_job(tmp_path), out)
    before = as_of_first_release(out)
    done = command("run", job, "--out", out)
    assert done.returncode == 0 and "Finished 100 rows" in done.stdout
    with pytest.raises(InputError, match="different job"):
        optworkers.run(write_job(tmp_path, factor=3.0), out)
    assert snapshot(out) == before


@pytest.mark.parametrize("lack", ["a part", "an answer", "a retry"])
def test_another_release_solves_no_more_rows_of_a_run(tmp_path, out, lack):
    job = write_job(tmp_path, acts={3: "raise"} if lack == "an answer" else {})
    optworkers.run(job, out)
    if lack == "a part":
        min(out.glob("results/*")).unlink()
    before = as_of_first_release(out)
    with pytest.raises(InputError, match=r"begun by optworkers 0\.1\.0.*into a new folder"):
        optworkers.run(job, out, retry=["rough"] if lack == "a retry" else [])
    assert snapshot(out) == before
    assert not read_status(str(out))["can_resume"]
