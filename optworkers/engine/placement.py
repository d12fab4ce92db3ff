"""Decides where work runs: in this process, on an embedded Ray, or on a cluster."""

import logging
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

from optworkers._util.machine import usable_cores
from optworkers.engine.pool import LocalPool, Pool, ThreadPool
from optworkers.engine.progress import Progress
from optworkers.errors import InputError, RunStoppedError

RAY_START_SECONDS = 10.0  # to start and stop an embedded Ray and its workers
WAIT_FOR_WORKERS = 900.0  # seconds, in which an autoscaler can start a machine and pull the image
MOST_THREADS = 4  # one reader cannot feed more

_log = logging.getLogger(__name__)


def inside_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


class Placement(ExitStack):
    """Starts or joins Ray on request, and leaves it on exit."""

    def __init__(
        self, workers: int | None, address: str | None, wait_for_workers: float | None = None
    ) -> None:
        super().__init__()
        self._wait_for_workers = WAIT_FOR_WORKERS if wait_for_workers is None else wait_for_workers
        if not self._wait_for_workers >= 0:
            raise InputError(f"`--wait-for-workers` must be 0 or more, not {wait_for_workers}.")
        if workers is not None and workers < 0:
            raise InputError(f"`--workers` must be 0 or more, not {workers}.")
        if address is not None:
            if workers == 0:
                raise InputError("`--workers 0` uses no cluster. Leave it out, or `--address`.")
            _require_reachable(address)
        elif inside_ray_job() and workers != 0:
            address = "auto"
        self._workers = workers
        self._address = address
        self._is_connected = False
        self.insists_on_ray = bool(workers or address)

    @property
    def is_on_cluster(self) -> bool:
        return self._address is not None

    def prefers_ray(self, seconds: float, threads: int = 1) -> bool:
        """Whether work that takes one core this long belongs on Ray, rather than on threads."""
        if self._workers == 0:
            return False
        cost = RAY_START_SECONDS / 4 if self._is_connected else RAY_START_SECONDS
        return self.insists_on_ray or seconds / threads - seconds / usable_cores() > cost

    def local_pool(self, factory: Callable[..., Any], shared: Sequence[Any], threads: int) -> Pool:
        return LocalPool(factory, shared) if threads == 1 else ThreadPool(factory, shared, threads)

    def ray_pool(self, factory: Callable[..., Any], shared: Sequence[Any], actors: bool) -> Pool:
        from optworkers.engine.ray.nodes import Nodes
        from optworkers.engine.ray.pools import ActorPool, TaskPool

        nodes = Nodes(self._wait_for_workers)
        return (ActorPool if actors else TaskPool)(factory, shared, self._workers, nodes)

    def connect(self, run: str, progress: Progress) -> bool:
        """False if an embedded Ray fails to start, as it does on a very busy machine."""
        from optworkers.engine.ray.connection import connection
        from optworkers.engine.ray.metrics import publishing_metrics

        if not self._is_connected:
            cores = min(self._workers or usable_cores(), usable_cores())
            try:
                self.enter_context(connection(self._address, cores))
                if self.is_on_cluster:
                    self.enter_context(publishing_metrics(run, progress))
                self._is_connected = True
            except RunStoppedError as error:
                if self.is_on_cluster:
                    raise
                _log.warning("%s\nThe job goes on in this process.", error)
                self._workers = 0
        return self._is_connected


def usable_threads() -> int:
    return min(usable_cores(), MOST_THREADS)


def _require_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    if "://" in address:
        raise InputError(
            f"`run --address` takes a Ray head's HOST:PORT (often port 6379) or `auto`, not "
            f"{address}. For the Jobs API at http://HOST:8265, use `optworkers submit`."
        )
    try:
        head = urlsplit(f"//{address}")
        socket.create_connection((head.hostname, head.port or 0), timeout=5).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}). Give the head's HOST:PORT."
        ) from error

    from optworkers.engine.ray.connection import may_join

    if not may_join(address):
        raise InputError(
            f"This machine is no node of the Ray cluster at {address}, and `run --address` works "
            "only on one. From here, use:\n"
            f"  optworkers submit JOB --address http://{address.rpartition(':')[0]}:8265 --out URI"
        )
