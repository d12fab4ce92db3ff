"""One driver's work on a folder that it holds: prepare, then answer every row."""

import pickle
import socket
from collections.abc import Callable, Iterator, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass
from posixpath import dirname
from typing import Any

from pyarrow.fs import FileType

from optworkers.engine.placement import Placement, usable_threads
from optworkers.engine.plan import RunPlan
from optworkers.engine.pool import Pool, PoolWorkers
from optworkers.engine.progress import SOLVING, Progress
from optworkers.engine.protocol import Solver, Workers
from optworkers.engine.scheduler import Scheduler
from optworkers.engine.worker import Worker
from optworkers.errors import InputError, RunStoppedError
from optworkers.io.storage import is_local, locate
from optworkers.io.tables import InputTable, table_files
from optworkers.runs.feed import InputFeed
from optworkers.runs.folder import RunFolder
from optworkers.runs.identity import Snapshot
from optworkers.runs.lease import Lease, require_shared

TRIAL_SECONDS = 1.0  # of work in this process before its pace is believed
DRIVER_FED_BYTES = 256 << 20  # a smaller input need not be visible to the workers
MOST_GROUP_BYTES = 256 << 20  # a worker may have to decode a whole row group to reach its rows

Sizes = dict[str, int]


@dataclass
class Session:
    """Also the `Preparation` of the protocol."""

    plan: RunPlan
    snapshot: Snapshot  # of the input
    folder: RunFolder
    lease: Lease
    placement: Placement
    display: Progress

    @contextmanager
    def workers(self, factory: Callable[..., Any], *shared: Any, most: int) -> Iterator[Workers]:
        seconds = self.plan.workload.preparation_seconds(self.plan.rows)
        if self.placement.prefers_ray(seconds if most > 1 else 0.0) and self._connect():
            pool = self._ray_pool(factory, shared, actors=True)
        else:
            pool = self.placement.local_pool(factory, shared, threads=1)
        with closing(pool):
            yield PoolWorkers(pool, most)

    def read(self, name: str) -> bytes | None:
        return self.folder.read(name)

    def write(self, name: str, content: bytes) -> None:
        self.lease.require_held()
        self.require_untouched_input()
        self.folder.make(dirname(name))
        self.folder.write(name, content)

    def require_untouched_input(self) -> None:
        """A preparation reads the table by itself, so it cannot be made to read a span again."""
        if not self.folder.patiently(self.snapshot.is_untouched):
            self.snapshot.confirms(self.snapshot.sizes)
            raise RunStoppedError(f"{self.snapshot.location} was written to during the run.")

    def progress(self, activity: str, done: int, total: int) -> None:
        self.lease.require_held()
        self.display.update(activity, done, total)

    def answer_all(self, solver: Solver, scheduler: Scheduler, retry: Set[str]) -> None:
        """Begin in this process unless Ray was asked for; move there once that would pay."""
        setup = (self.plan.schema, self.folder, self.lease.token, retry)
        table = self.plan.workload.fed_table(self.plan.table)
        scheduler.feed = InputFeed(table, self.snapshot)
        if not (self.placement.prefers_ray(0.0) and self._connect()):
            self._answer_here((solver, *setup, None), scheduler)
        if scheduler.is_done:
            return
        if not self.placement.is_on_cluster:
            solver.warm_up()  # here the user sees why compiling takes a while
        if input_sizes := self._sizes_if_workers_read(table):
            scheduler.feed = None
        shared = (
            _Copied(solver),
            *setup,
            (table, self.snapshot) if input_sizes else None,
        )
        actors = self.plan.workload.uses_actors
        pool = self._ray_pool(Worker, shared, actors=actors, input_sizes=input_sizes)
        with closing(pool):
            while not scheduler.is_done:
                self._advance(scheduler, pool, on_ray=True)

    def _answer_here(self, shared: tuple[Any, ...], scheduler: Scheduler) -> None:
        # Ctrl-C would not reach a thread that is waiting out the outage of a remote store.
        is_threaded = self.plan.workload.suits_threads and is_local(self.folder.filesystem)
        threads = usable_threads() if is_threaded else 1
        with closing(self.placement.local_pool(Worker, shared, threads)) as pool:
            while not scheduler.is_done and not self._moves_to_ray(scheduler, threads):
                self._advance(scheduler, pool, on_ray=False)
            while scheduler.calls_out:
                _collect(scheduler, pool)

    def _moves_to_ray(self, scheduler: Scheduler, threads: int) -> bool:
        return (
            scheduler.pace.seconds_measured >= TRIAL_SECONDS
            and self.placement.prefers_ray(scheduler.seconds_left, threads)
            and self._connect()
        )

    def _connect(self) -> bool:
        self.display.update("Starting Ray")
        return self.placement.connect(str(self.folder), self.display)

    def _advance(self, scheduler: Scheduler, pool: Pool, on_ray: bool) -> None:
        self.lease.require_held()
        rows, workers = self.plan.rows, pool.size if on_ray else None
        self.display.update(SOLVING, rows - scheduler.rows_left, rows, scheduler.counts, workers)
        pool.resize(scheduler.workers_wanted(pool.capacity))
        while pool.has_room() and (call := scheduler.next_call()):
            pool.submit(call)
        _collect(scheduler, pool)

    def _ray_pool(
        self,
        factory: Callable[..., Any],
        shared: tuple[Any, ...],
        *,
        actors: bool,
        input_sizes: Sizes | None = None,
    ) -> Pool:
        checks = (self.folder, self.lease.token, self.plan.job.input, input_sizes)
        return self.placement.ray_pool(_build_if_shared, (*checks, factory, *shared), actors)

    def _sizes_if_workers_read(self, table: InputTable) -> Sizes | None:
        """Workers read a large input themselves if its row groups let them do so cheaply."""
        row_group = table.largest_row_group
        if row_group is None or row_group * table.row_bytes() > MOST_GROUP_BYTES:
            return None
        sizes = self.snapshot.sizes
        return sizes if sum(sizes.values()) > DRIVER_FED_BYTES else None


def _collect(scheduler: Scheduler, pool: Pool) -> None:
    for call, result in pool.wait():
        scheduler.settle(call, result, pool.capacity)


@dataclass
class _Copied:
    """Unpickles as a plain copy of its value.

    Ray would make the value's arrays read-only, and numba would compile each kernel again for them.
    """

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.value, protocol=5),)


def _build_if_shared(
    folder: RunFolder,
    token: str,
    input_location: str,
    input_sizes: Sizes | None,
    factory: Callable[..., Any],
    *shared: Any,
) -> Any:
    """Runs on each Ray worker, since nodes may join late and mount other disks."""
    require_shared(folder, token)
    if input_sizes and input_sizes != folder.patiently(lambda: _file_sizes(input_location)):
        raise InputError(
            f"A worker on {socket.gethostname()} does not see the driver's {input_location}. "
            "Put an input this large at a URI, or in a folder that every node mounts."
        )
    return factory(*shared)


def _file_sizes(location: str) -> Sizes:
    filesystem, path = locate(location)
    if filesystem.get_file_info(path).type == FileType.NotFound:
        return {}
    return {file.path: file.size for file in table_files(location)}
