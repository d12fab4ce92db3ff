"""Keeps a run folder to one driver, on storage that has no locks.

A driver writes a claim of its own and then looks for others, so of two that start together at
least one sees the other, steps back and tries again. The one that finds itself alone holds the
folder, and rewrites its claim as a heartbeat. Only such a claim turns others away. A driver also
holds a lock on its own machine, which lets a successor there see at once that it was killed.
"""

import fcntl
import json
import logging
import os
import random
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from uuid import uuid4

from optworkers.errors import InputError, RunStoppedError
from optworkers.runs.folder import DRIVERS, RunFolder

HEARTBEAT_SECONDS = 2.0
STALE_SECONDS = 20.0
CLAIM_BYTES = 2048  # always: a reader of S3 asks for the size first, and would cut a grown claim

_log = logging.getLogger(__name__)


class Claim(NamedTuple):
    token: str
    host: str
    pid: int
    time: float
    progress: dict[str, Any] | None  # None until the driver holds the folder

    def holds_its_lock(self) -> bool | None:
        """None if the driver ran on another machine, or as another user."""
        try:
            with _lock_path(self.token).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False

    def seems_alive(self) -> bool:
        holds_lock = self.holds_its_lock()
        return time.time() - self.time < STALE_SECONDS if holds_lock is None else holds_lock


def read_claims(folder: RunFolder) -> list[Claim]:
    tokens = (name.removesuffix(".json") for name in folder.names(DRIVERS))
    return [claim for token in tokens if (claim := _read_claim(folder, token))]


def read_holders(folder: RunFolder) -> list[Claim]:
    return [claim for claim in read_claims(folder) if claim.progress is not None]


def require_shared(folder: RunFolder, token: str) -> None:
    """On a worker: refuse a folder that is not the driver's, where results would be lost."""
    for _ in range(6):  # a network file system may show a new file late
        if _read_claim(folder, token):
            return
        time.sleep(0.5)
    raise InputError(
        f"A worker on {socket.gethostname()} does not see the driver's {folder}, so its results "
        "would be lost. Give a URI such as s3://..., or a folder that every node mounts."
    )


def require_claim(folder: RunFolder, token: str) -> None:
    """Before a write that may be late: the folder could be another driver's by now."""
    if f"{token}.json" not in folder.names(DRIVERS):
        raise _taken_over(folder)


class Lease:
    """Holds the folder from entry to exit, and publishes `progress()` for `optworkers status`."""

    def __init__(self, folder: RunFolder, progress: Callable[[], dict[str, Any]]) -> None:
        self.token = uuid4().hex
        self._folder = folder.impatient()  # a missed heartbeat is just skipped
        self._progress = progress
        self._is_lost = False
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        self._lock = _lock_path(self.token).open("x")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self._acquire()
        except BaseException:
            self.__exit__()
            raise
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_beating()
        with suppress(OSError):
            self._withdraw(self.token)
        self._lock.close()

    def stop_beating(self) -> None:
        self._ended.set()
        if self._heart.is_alive():
            self._heart.join()

    def require_held(self) -> None:
        if self._is_lost:
            raise _taken_over(self._folder)

    def _acquire(self) -> None:
        while True:
            for claim in read_claims(self._folder):
                self._outlast(claim)
            self._folder.make(DRIVERS)
            self._claim(None)
            if [claim.token for claim in read_claims(self._folder)] == [self.token]:
                self._claim(self._progress())
                return
            self._folder.delete(_claim_name(self.token))
            time.sleep(random.uniform(0.1, 1.0))

    def _outlast(self, claim: Claim) -> None:
        """Wait for a contender or a dead driver to go; refuse if a live one holds the folder."""
        if claim.holds_its_lock() is None and claim.seems_alive():
            _log.warning("Waiting to see whether the driver on %s is still alive.", claim.host)
        deadline = time.monotonic() + STALE_SECONDS  # its clock may be ahead of ours
        while claim.seems_alive() and time.monotonic() < deadline:
            time.sleep(0.5)
            if (latest := _read_claim(self._folder, claim.token)) is None:
                return
            has_moved = latest.time != claim.time
            if latest.progress is not None and (has_moved or claim.holds_its_lock()):
                raise self._in_use(claim)
            if has_moved:
                claim, deadline = latest, time.monotonic() + STALE_SECONDS
        if claim.holds_its_lock():
            raise self._in_use(claim)
        self._withdraw(claim.token)

    def _in_use(self, claim: Claim) -> InputError:
        return InputError(
            f"{self._folder} is in use by process {claim.pid} on {claim.host}. "
            "Wait for that run, stop it, or give another output folder."
        )

    def _withdraw(self, token: str) -> None:
        self._folder.delete(_claim_name(token))
        with suppress(OSError):
            _lock_path(token).unlink()

    def _claim(self, progress: dict[str, Any] | None) -> None:
        claim = Claim(self.token, socket.gethostname(), os.getpid(), time.time(), progress)
        content = json.dumps(claim._asdict()).encode().ljust(CLAIM_BYTES)
        self._folder.write(_claim_name(self.token), content)

    def _keep_beating(self) -> None:
        while not self._is_lost and not self._ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                # A write that was held up can bring back a claim that a successor has removed.
                self._is_lost = [each.token for each in read_holders(self._folder)] != [self.token]
                if not self._is_lost:
                    self._claim(self._progress())


def _taken_over(folder: RunFolder) -> RunStoppedError:
    return RunStoppedError(f"Another driver took over {folder}, or it was deleted.")


def _read_claim(folder: RunFolder, token: str) -> Claim | None:
    try:
        return Claim(**json.loads(folder.read(_claim_name(token)) or b"") | {"token": token})
    except (ValueError, TypeError):
        return None


def _claim_name(token: str) -> str:
    return f"{DRIVERS}/{token}.json"


def _lock_path(token: str) -> Path:
    return Path(tempfile.gettempdir()) / f"optworkers-driver-{token}.lock"
