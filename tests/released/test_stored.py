"""What earlier releases stored opens whole. See make.py for how the folders were made."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import optworkers
from optworkers.counterfactual import explain, load_model
from optworkers.export import export
from optworkers.report import write_report
from tests.released.make import FOLDER, interface, read_whole

JOBS = sorted(file.parent for file in Path(__file__).parent.glob("*/*/job.toml"))


def each_job(*names):
    jobs = [job for job in JOBS if job.name in names or not names]
    ids = [f"{job.parent.name}-{job.name}" for job in jobs]
    return pytest.mark.parametrize("folder", jobs, ids=ids, indirect=True)


@pytest.fixture
def folder(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "job")
    manifest = folder / "run/run.json"
    manifest.write_text(manifest.read_text().replace(FOLDER, str(folder)))
    return folder


def read_then(folder):
    return json.loads(gzip.decompress((folder / "read.json.gz").read_bytes()))


def assert_holds(now, then, where=""):
    """Keys and columns may have been added since, but none lost or changed."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, where
            assert_holds(now[key], value, f"{where}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for new, old in zip(now, then, strict=True):
            assert_holds(new, old, where)
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=1e-9, abs=1e-12, nan_ok=True), where
    else:
        assert now == then, where


@each_job()
def test_a_run_reads_and_exports_as_it_did(folder):
    results = optworkers.open_results(folder / "run")
    export(results, str(folder / "flat.parquet"))
    flat = json.dumps(pq.read_table(folder / "flat.parquet").to_pydict(), default=str)
    assert_holds(read_whole(results) | {"export": json.loads(flat)}, read_then(folder))


@each_job()
def test_a_run_has_a_report(folder):
    write_report(optworkers.open_results(folder / "run"))
    page = (folder / "run/report.html").read_text()
    assert f"{read_then(folder)['summary']['rows']} rows" in page


@each_job("people", "bikes", "pumps", "matrix")
def test_running_a_finished_job_again_keeps_its_results(folder):
    results = optworkers.run(folder / "job.toml", out=folder / "run", workers=0)
    assert_holds(read_whole(results)["table"], read_then(folder)["table"])


@each_job("people", "bikes", "pumps", "matrix")
def test_the_same_job_file_still_gives_the_same_columns(folder):
    now = optworkers.run(folder / "job.toml", out=folder / "again", workers=0)
    then = optworkers.open_results(folder / "run")
    assert [field for field in now.schema if field.name in then.schema.names] == list(then.schema)
    assert now.summary().keys() >= read_then(folder)["summary"].keys()


@pytest.mark.parametrize(
    "release", sorted({job.parent for job in JOBS}), ids=lambda each: each.name
)
def test_every_public_name_option_and_key_is_still_there(release):
    assert set((release / "interface.txt").read_text().splitlines()) - set(interface()) == set()


@each_job("pumps", "matrix")
def test_a_detector_scores_as_it_did(folder):
    (table,) = folder.glob("*.parquet")
    job = folder / "again.toml"
    job.write_text(f'kind = "anomaly"\ninput = "{table.name}"\ndetector = "run/detector.json"\n')
    now = optworkers.run(job, out=folder / "again", workers=0).table().to_pydict()
    then = read_then(folder)["table"]
    assert_holds(now, {name: then[name] for name in ("status", "score", "flagged", "top_groups")})


@each_job("people")
def test_an_npz_model_predicts_as_it_did(folder):
    ann, bob, cy = [6, 20, 1, 0, 0], [5, 50, 0, 0, 1], [9, 0, 0, 1, 0]
    then = read_then(folder)["table"]
    by_name = dict(zip(then["name"], then["prediction"], strict=True))
    now = load_model(folder / "risk.npz").predict(np.array([ann, bob, cy], float))
    assert list(now) == pytest.approx([by_name[name] for name in ("Ann", "Bob", "Cy")], rel=1e-6)


@each_job("loans")
def test_the_files_of_save_model_predict_as_their_objects_did(folder):
    rows = pq.read_table(folder / "loans.parquet").to_pandas()
    for name, then in json.loads((folder / "predictions.json").read_text()).items():
        now = load_model(folder / name, wanted_class=1).predict(rows)
        assert list(now) == pytest.approx(then, abs=1e-5), name


@each_job("loans")
def test_the_files_of_save_model_are_still_proved(folder):
    rows = pq.read_table(folder / "loans.parquet")
    for name in json.loads((folder / "predictions.json").read_text()):
        found = explain(
            folder / name, rows[:8], target={"class": 1}, features={"ranges_from": rows}
        )
        assert found.summary()["statuses"].keys() == {"optimal", "satisfied"}, name
