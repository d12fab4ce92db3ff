"""One driver at a time."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import optworkers
from optworkers import InputError, RunStoppedError
from optworkers.engine import worker
from optworkers.engine.plan import plan_run
from optworkers.runs import lease
from optworkers.runs.folder import RunFolder
from optworkers.runs.lease import Lease
from optworkers.runs.parts import Span
from tests.engine.harness import assert_all_solved, parts
from tests.engine.toy import ToySolver, write_job
from tests.services import wait_until


@pytest.fixture(autouse=True)
def quick_heart(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)


@pytest.mark.parametrize("pause", [0, 0.6], ids=["idle", "busy"])
def test_of_drivers_that_start_together_one_holds_the_folder(out, monkeypatch, pause):
    def write_then_stall(folder, name, content, write=RunFolder.write):
        write(folder, name, content)
        time.sleep(pause * next(stalls))

    stalls = itertools.chain([0.2, 2, 2, 2], itertools.repeat(0))  # each sees the others' claims
    monkeypatch.setattr(RunFolder, "write", write_then_stall)
    together = threading.Barrier(4, timeout=60)

    def contend(_):
        together.wait()
        try:
            with Lease(RunFolder(str(out)), dict):
                together.wait()
                return "held"
        except InputError:
            together.wait()
            return "refused"

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(contend, range(4))) == ["held", *["refused"] * 3]


def test_a_live_driver_on_another_machine_is_known_by_its_heartbeat(tmp_path, out, monkeypatch):
    monkeypatch.setattr(lease.Claim, "holds_its_lock", lambda _: None)
    with Lease(RunFolder(str(out)), dict), pytest.raises(InputError, match="in use by process"):
        optworkers.run(write_job(tmp_path), out)


@pytest.mark.parametrize("clock_offset", [-3600, 0, 3600])
def test_a_dead_driver_on_another_machine_is_outlasted(tmp_path, out, monkeypatch, clock_offset):
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.3)
    claim = {"host": "gone", "pid": 1, "time": time.time() + clock_offset, "progress": {}}
    (out / ".work/drivers").mkdir(parents=True)
    (out / ".work/drivers/abc.json").write_text(json.dumps(claim))
    optworkers.run(write_job(tmp_path, 10), out)
    assert_all_solved(out, 10)


def test_a_driver_that_was_taken_for_dead_stops(tmp_path, out):
    job = write_job(tmp_path, 2000, sleep=0.01)
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(optworkers.run, job, out, workers=0)
        wait_until(lambda: list(out.glob("results/*")), "a part")

        def evict():
            for claim in out.glob(".work/drivers/*"):
                claim.unlink()
            return running.done()

        wait_until(evict, "the driver to stop")
    with pytest.raises(RunStoppedError, match="Another driver took over"):
        running.result()


def test_a_late_worker_keeps_what_another_stored_and_needs_its_driver(tmp_path, out, monkeypatch):
    plan = plan_run(optworkers.load_job(write_job(tmp_path, 16)))
    optworkers.run(plan.job, out)
    before, folder = parts(out), RunFolder(str(out))
    task = worker.Assignment(Span(0, 16), 0, Span(0, 16), next(iter(plan.table.batches(0))))
    monkeypatch.setattr(worker, "LATE_SECONDS", 0)
    with Lease(folder, dict) as held:
        late = worker.Worker(ToySolver(plan.job), plan.schema, folder, held.token, (), None)
        assert late.answer(task).stored.counts == {"solved": 16}
    with pytest.raises(RunStoppedError, match="Another driver took over"):
        late.answer(task)
    assert parts(out) == before


def test_a_claim_keeps_its_size_so_that_no_reader_of_s3_cuts_it(out):
    progress = {}
    with Lease(RunFolder(str(out)), progress.copy):
        (claim,) = out.glob(".work/drivers/*")
        size = claim.stat().st_size
        progress["activity"] = "Solving"
        wait_until(lambda: "Solving" in claim.read_text(), "a heartbeat")
        assert claim.stat().st_size == size


def test_a_driver_whose_claim_stands_beside_a_successors_stops(out):
    with Lease(RunFolder(str(out)), dict) as held:
        successor = {"host": "other", "pid": 1, "time": time.time(), "progress": {}}
        (out / ".work/drivers/abc.json").write_text(json.dumps(successor))
        with pytest.raises(RunStoppedError, match="Another driver took over"):
            wait_until(held.require_held, "the driver to stop")


def test_a_driver_that_wakes_leaves_its_successors_ending_alone(tmp_path, out, monkeypatch):
    def sleep_through_a_takeover(*_):
        next(out.glob(".work/drivers/*")).unlink()
        (out / "_SUCCESS").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 600)
    monkeypatch.setattr(ToySolver, "act", sleep_through_a_takeover)
    with pytest.raises(KeyboardInterrupt):
        optworkers.run(write_job(tmp_path, 16), out, workers=0)
    assert (out / "_SUCCESS").exists()
