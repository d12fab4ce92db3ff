"""Whole runs in this process."""

import json

import duckdb
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import optworkers
from optworkers.engine import plan, worker
from tests.engine.harness import assert_all_solved, parts, records, statuses
from tests.engine.toy import ToyJob, ToySolver, ToyWorkload, write_job


def test_a_run_folder_holds_its_record_and_its_parts(tmp_path, out):
    optworkers.run(write_job(tmp_path, 100), out)
    assert_all_solved(out, 100)
    assert {path.name for path in out.iterdir()} == {"run.json", "results", "_SUCCESS"}
    assert len(parts(out)) == 7
    assert duckdb.sql(f"select count(*) from '{out}/results/*.parquet'").fetchall() == [(100,)]
    record = json.loads((out / "run.json").read_text())
    assert (record["state"], record["counts"]) == ("finished", {"solved": 100})


def test_a_job_object_runs(tmp_path, out):
    write_job(tmp_path, 5)
    optworkers.run(ToyJob(kind="toy", input=tmp_path / "rows.parquet", id="name"), out)
    assert_all_solved(out, 5)


def test_a_csv_input_gives_the_same_results(tmp_path, out):
    job = write_job(tmp_path, 100, input="rows.csv")
    pyarrow.csv.write_csv(pq.read_table(tmp_path / "rows.parquet"), tmp_path / "rows.csv")
    optworkers.run(job, out)
    assert_all_solved(out, 100)


def test_an_empty_input_gives_the_schema(tmp_path, out):
    optworkers.run(write_job(tmp_path, 0), out)
    assert records(out).num_rows == 0
    assert records(out).column_names == ["row", "name", "status", "message", "rank", "value", "pid"]


def test_rows_with_several_answers_count_once(tmp_path, out):
    results = optworkers.run(write_job(tmp_path, 20, answers=3), out)
    assert records(out)["name"].to_pylist() == [f"r{row}" for row in range(20) for _ in range(3)]
    assert results.record["counts"] == {"solved": 20}


def test_a_kept_column_may_be_an_input_or_the_id(tmp_path, out):
    optworkers.run(write_job(tmp_path, 20, keep=["x", "name"]), out)
    assert records(out).column_names[:4] == ["row", "name", "x", "status"]
    assert records(out)["x"].to_pylist() == list(range(20))


@pytest.mark.parametrize("name", ["status", "Row", "value"])
def test_a_kept_column_may_not_hide_a_result_column(tmp_path, out, name):
    with pytest.raises(optworkers.InputError, match=f"`keep` names the column '{name}'"):
        optworkers.run(write_job(tmp_path, keep=[name]), out)
    assert not out.exists()


def test_slices_end_up_in_the_planned_parts(tmp_path, out, monkeypatch):
    monkeypatch.setattr(worker, "SLICE_SECONDS", 0.0)
    optworkers.run(write_job(tmp_path, 40, row_group_size=7), out, workers=0)
    assert_all_solved(out, 40)
    assert len(parts(out)) == 3


def test_wide_results_make_small_parts(tmp_path, out, monkeypatch):
    monkeypatch.setattr(ToyWorkload, "bytes_per_row", plan.PART_BYTES // 3)
    optworkers.run(write_job(tmp_path, 10), out)
    assert len(parts(out)) == 5


def test_a_row_that_raises_fails_alone_and_is_tried_again(tmp_path, out):
    failing = {0, 17, 18, 99}
    job = write_job(tmp_path, 100, acts=dict.fromkeys(failing, "raise"))
    optworkers.run(job, out)
    assert_all_solved(out, 100, but=failing)
    assert records(out).slice(17, 1).to_pylist()[0].items() >= {
        ("message", "ArithmeticError: cannot do 17.0"),
        ("rank", 0),
    }
    before = parts(out)
    (tmp_path / "mended").touch()
    optworkers.run(job, out)
    assert_all_solved(out, 100)
    assert len(before.items() - parts(out).items()) == 3


def test_retry_solves_only_the_rows_that_it_names(tmp_path, out, monkeypatch):
    job = write_job(tmp_path, 50, answers=2, acts={3: "hard", 40: "hard"})
    optworkers.run(job, out)
    (tmp_path / "mended").touch()
    solved = []
    monkeypatch.setattr(ToySolver, "act", lambda _, row: solved.append(row["x"]) or "solved")
    optworkers.run(job, out)
    assert solved == []
    results = optworkers.run(job, out, retry="failed, rough")
    assert solved == [3, 40]
    assert statuses(out) == ["solved"] * 100
    assert results.record["counts"] == {"solved": 50}


@pytest.mark.parametrize("switch", ["worse", "broken"])
def test_retry_never_makes_a_row_worse(tmp_path, out, switch):
    job = write_job(tmp_path, 20, acts={3: "hard"})
    optworkers.run(job, out)
    before = records(out)
    (tmp_path / switch).touch()
    optworkers.run(job, out, retry=["rough"])
    assert records(out) == before


def test_an_interrupted_retry_keeps_its_gains(tmp_path, out, monkeypatch):
    job = write_job(tmp_path, 10, acts={3: "hard", 7: "hard"})
    optworkers.run(job, out)

    def interrupt_at_seven(_, row):
        if row["x"] == 7:
            raise KeyboardInterrupt
        return "solved"

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(worker, "SLICE_SECONDS", 0.0)
        patch.setattr(ToySolver, "act", interrupt_at_seven)
        optworkers.run(job, out, retry=["rough"])
    optworkers.run(job, out)
    assert statuses(out) == ["rough" if row == 7 else "solved" for row in range(10)]


def test_retry_refuses_an_unknown_status(tmp_path, out):
    with pytest.raises(optworkers.InputError, match="Did you mean 'rough'"):
        optworkers.run(write_job(tmp_path), out, retry=["rogh"])


def test_a_preparation_has_workers_and_files(tmp_path, out):
    optworkers.run(write_job(tmp_path, 5, prepare=4), out)
    assert json.loads((out / "fitted/squares.json").read_text()) == [0, 1, 4, 9]


def test_a_job_can_be_a_dict(tmp_path, out, monkeypatch):
    job = write_job(tmp_path, 10)
    monkeypatch.chdir(tmp_path)
    optworkers.run({"kind": "toy", "input": "rows.parquet", "id": "name"}, out)
    assert_all_solved(out, 10)
    optworkers.run(job, out)
    with pytest.raises(optworkers.InputError, match=r"^`facter` .* Did you mean 'factor'"):
        optworkers.run({"kind": "toy", "input": tmp_path / "rows.parquet", "facter": 1}, out)


def test_kept_text_makes_parts_shorter(tmp_path):
    job = write_job(tmp_path, 3000, part_rows=10**6, keep=["note"])
    rows = pq.read_table(tmp_path / "rows.parquet")
    notes = pa.array(["a" * 20_000] * 3000)
    pq.write_table(rows.append_column("note", notes), tmp_path / "rows.parquet")
    part_rows = plan.plan_run(optworkers.load_job(job)).part_rows
    assert plan.PART_BYTES / 4 < part_rows * 20_000 <= plan.PART_BYTES / 2


def test_files_added_to_a_run_folder_outlive_the_next_run(tmp_path, out):
    optworkers.run(job := write_job(tmp_path, 10), out)
    (out / "work").mkdir()
    (out / "work/notes.txt").write_text("mine")
    optworkers.run(job, out)
    assert (out / "work/notes.txt").read_text() == "mine"


def test_a_path_that_is_not_utf8_is_refused(tmp_path):
    with pytest.raises(optworkers.InputError, match="not UTF-8"):
        optworkers.run(write_job(tmp_path, 10), tmp_path / "caf\udce9")


def test_a_name_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = write_job(tmp_path, 10, input="~rows.parquet")
    (tmp_path / "rows.parquet").rename("~rows.parquet")
    optworkers.run(job, "~a run é")
    assert_all_solved(tmp_path / "~a run é", 10)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"workers": -1}, "0 or more"),
        ({"workers": 0, "address": "auto"}, "uses no cluster"),
        ({"address": "http://127.0.0.1:8265"}, "use `optworkers submit`"),
    ],
)
def test_a_senseless_placement_is_refused(tmp_path, out, options, complaint):
    with pytest.raises(optworkers.InputError, match=complaint):
        optworkers.run(write_job(tmp_path), out, **options)
    assert not out.exists()
