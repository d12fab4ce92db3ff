"""Runs a job into a run folder, from the first check to the finished manifest."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike, fspath
from typing import Any

from optworkers.engine.placement import Placement
from optworkers.engine.plan import RunPlan, plan_run
from optworkers.engine.preflight import (
    is_finished_by_another_release,
    manifest_to_resume,
    refuse_unsafe_output,
    require_same_columns,
)
from optworkers.engine.progress import make_progress
from optworkers.engine.scheduler import Scheduler
from optworkers.engine.session import Session
from optworkers.errors import (
    ERROR,
    INVALID_INPUT,
    InputError,
    RunStoppedError,
    did_you_mean,
    naming,
)
from optworkers.io.storage import without_credentials
from optworkers.jobs.schema import Job, load_job
from optworkers.runs.folder import PIECES, RESULTS, RunFolder
from optworkers.runs.identity import Identity, identifying
from optworkers.runs.lease import Lease, require_claim
from optworkers.runs.manifest import (
    Manifest,
    job_to_manifest,
    new_manifest,
    schema_to_manifest,
    write_manifest,
)
from optworkers.runs.recovery import Part, recover
from optworkers.runs.results import Results, open_results

CRASHES_BEFORE_RAY = 2  # of the driver; on Ray, a row that crashes takes only its worker down

_log = logging.getLogger(__name__)


def run(
    job: Job | Mapping[str, Any] | str | PathLike[str],
    out: str | PathLike[str],
    *,
    workers: int | None = None,
    address: str | None = None,
    retry: str | Iterable[str] = (),
    progress: bool = False,
    wait_for_workers: float | None = None,
) -> Results:
    """Run a job, or resume it, and open its results.

    Args:
        job: A job file, a dict with a job file's keys, or a job object.
        out: A folder or URI that is new, empty, or holds an earlier run of the same job.
        workers: How many Ray workers to use at most; 0 stays in this process. By default a small
            job stays here and a large one uses every core.
        address: The `HOST:PORT` of a Ray cluster that this machine is a node of, or `auto`.
        retry: Statuses whose rows are solved again. Rows marked `error` always are.
        progress: Whether to show progress on standard error.
        wait_for_workers: For how many seconds a cluster may have no worker node; 900 by default.

    Raises:
        InputError: The job was refused before any work.
        RunStoppedError: The run ended early. The same call continues it.
    """
    job_file = None if isinstance(job, Job | Mapping) else fspath(job)
    job = job if isinstance(job, Job) else load_job(job)
    out = fspath(out)
    refuse_unsafe_output(job, out)
    folder = RunFolder(out)
    placement = Placement(workers, address, wait_for_workers)
    statuses = {name.strip() for name in (retry.split(",") if isinstance(retry, str) else retry)}
    statuses -= {""}
    with _refusing_unusable(folder):
        if is_finished_by_another_release(folder, statuses):
            with identifying(job) as pending:
                manifest_to_resume(folder, pending.result()[0])
            return open_results(out)
    with ExitStack() as stack:
        display = stack.enter_context(make_progress(progress))
        display.update("Checking the job")
        with identifying(job) as pending:
            with naming(job_file):
                plan = plan_run(job)
            _refuse_unknown_statuses(statuses, plan)
            identity, snapshot = pending.result()
        with _refusing_unusable(folder):
            manifest_to_resume(folder, identity, plan.workload)
            lease = stack.enter_context(Lease(folder, lambda: display.latest))
            manifest, parts = _begin(plan, identity, folder)  # checks again, now that it is ours
        if workers is None and manifest["driver_crashes"] >= CRASHES_BEFORE_RAY:
            placement.insists_on_ray = True
        session = Session(plan, snapshot, folder, lease, placement, display)
        _complete(session, manifest, parts, statuses | {ERROR})
        lease.stop_beating()
        folder.delete_work()
    return open_results(out)


@contextmanager
def _refusing_unusable(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(without_credentials(f"Cannot use {folder}: {error}")) from error


def _refuse_unknown_statuses(statuses: Set[str], plan: RunPlan) -> None:
    known = [*plan.workload.statuses, INVALID_INPUT, ERROR]
    if unknown := sorted(statuses - set(known)):
        raise InputError(
            f"`--retry` names {unknown[0]!r}, but a {plan.job.kind} job's statuses are "
            f"{', '.join(known)}.{did_you_mean(unknown[0], known)}"
        )


def _begin(plan: RunPlan, identity: Identity, folder: RunFolder) -> tuple[Manifest, list[Part]]:
    """Find what is already done, and mark the run as running."""
    manifest = manifest_to_resume(folder, identity, plan.workload) or new_manifest(
        plan.job.kind,
        rows=plan.rows,
        part_rows=plan.part_rows,
        settings=identity.settings,
        fingerprints=identity.fingerprints,
    )
    require_same_columns(folder, manifest, plan.schema)
    recovery = recover(folder, manifest["rows"], manifest["part_rows"])
    if recovery.foreign:
        raise InputError(
            f"{folder} holds {recovery.foreign[0]}, which is not from this run. Move it away."
        )
    for name in recovery.damaged:
        _log.warning("%s is damaged, so its rows will be solved again.", name)
        folder.delete(name)
    manifest["driver_crashes"] += manifest["state"] == "running"
    manifest["job"] = job_to_manifest(plan.job)
    manifest["notes"] = plan.notes
    manifest["columns"] = plan.columns
    manifest["schema"] = schema_to_manifest(plan.schema)
    manifest.setdefault("details", plan.workload.details())
    write_manifest(folder, manifest := manifest | {"state": "running", "stop_reason": None})
    folder.make(RESULTS)
    folder.make(PIECES)
    folder.delete_drafts()
    folder.is_open = True
    return manifest, recovery.parts


def _complete(session: Session, manifest: Manifest, parts: list[Part], retry: Set[str]) -> None:
    plan = session.plan
    scheduler = Scheduler(parts, retry, plan.workload.seconds_per_row)
    if done := scheduler.counts.total():
        _log.warning("Resuming: %s of %s rows are already done.", f"{done:,}", f"{plan.rows:,}")
    with session.placement, _recording_the_end(session, manifest, scheduler):
        if scheduler.is_done:
            return
        solver = plan.workload.solver(plan.table, session)
        session.require_untouched_input()
        manifest["details"] = plan.workload.details()
        write_manifest(session.folder, manifest)
        session.answer_all(solver, scheduler, retry)


@contextmanager
def _recording_the_end(
    session: Session, manifest: Manifest, scheduler: Scheduler
) -> Iterator[None]:
    """Store how the run ended, and report a failure of storage as a stop that can be resumed."""
    started, rows_left = time.monotonic(), scheduler.rows_left

    def store(state: str, **fields: Any) -> None:
        session.lease.require_held()
        require_claim(session.folder, session.lease.token)  # the last heartbeat may be long ago
        seconds = round(manifest["seconds"] + time.monotonic() - started, 3)
        counts = dict(scheduler.counts.most_common())
        ending = {"state": state, "seconds": seconds, "counts": counts, **fields}
        write_manifest(session.folder, manifest | ending)

    try:
        yield
        store("finished", driver_crashes=0)
    except BaseException as error:
        reason = without_credentials(str(error)) or "Interrupted."
        session.folder.is_open = False  # do not wait out the same outage again
        with suppress(OSError, RunStoppedError):
            store("stopped", stop_reason=reason)
        if isinstance(error, OSError):
            raise RunStoppedError(
                f"Storage failed while writing {session.folder}: {reason}"
            ) from error
        if isinstance(error, InputError) and scheduler.rows_left < rows_left:
            raise RunStoppedError(reason) from error
        raise
