"""A client of the Ray Jobs API, whose failures are worded for the person at the keyboard."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails

from optworkers.engine.ray.ray_internals import jobs_client
from optworkers.errors import InputError, RunStoppedError

TIMEOUTS = (10, 60)  # seconds to connect, and to wait for an answer
RECONNECT_SECONDS = 1
QUIET_SECONDS = 5  # between questions to the head: a quiet job and a dead head have the same log
SILENCE_SECONDS = 45  # without an answer; with the last question's timeout, under two minutes


class JobServer:
    """The Jobs API of one cluster."""

    def __init__(self, address: str) -> None:
        self._address = address
        logging.disable(logging.INFO)  # Ray's client narrates each step
        os.environ["RAY_API_SERVER_ADDRESS"] = address  # else Ray would prefer RAY_ADDRESS to it
        try:
            self._client = jobs_client(address, TIMEOUTS)
        except AuthenticationError as error:
            raise InputError(self._explain_authentication(error)) from None
        except (OSError, RuntimeError, ValueError, KeyError):
            raise InputError(
                f"No Ray Jobs API answers at {address}. Check that the cluster is up, that this is "
                "its dashboard's port (8265 by default), and that any port forwarding is running."
            ) from None

    def submit(self, entrypoint: str, archive: Path, runtime_env: dict[str, Any]) -> str:
        """Start a command in the unpacked `archive`; return the job's id."""
        try:
            return self._client.submit_job(
                entrypoint=entrypoint, runtime_env=runtime_env | {"working_dir": str(archive)}
            )
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"The job could not be sent to {self._address}: {error}") from None

    def follow(self, job_id: str, show: Callable[[str], object]) -> int:
        """Pass on the job's log as it grows, and return its exit code. Ctrl-C stops the job."""
        try:
            with self._in_contact(job_id):
                details = self._await_end(job_id, _Log(show))
        except KeyboardInterrupt:
            with self._in_contact(job_id):
                self._client.stop_job(job_id)
            raise RunStoppedError(f"Interrupted, so Ray job {job_id} was stopped.") from None
        return _exit_code(details)

    def _await_end(self, job_id: str, log: "_Log") -> JobDetails:
        while not (details := self._details(job_id)).status.is_terminal():
            asyncio.run(self._tail_while_running(job_id, log))
            time.sleep(RECONNECT_SECONDS)
        log.update(0, self._client.get_job_logs(job_id))
        return details

    def _details(self, job_id: str) -> JobDetails:
        deadline = time.monotonic() + SILENCE_SECONDS
        while True:
            try:
                return self._client.get_job_info(job_id)
            except (OSError, RuntimeError):
                if time.monotonic() >= deadline:
                    raise
            time.sleep(RECONNECT_SECONDS)

    async def _tail_while_running(self, job_id: str, log: "_Log") -> None:
        tail = asyncio.create_task(self._tail(job_id, log))
        while not (await asyncio.wait([tail], timeout=QUIET_SECONDS))[0]:
            if self._details(job_id).status.is_terminal():
                return
        tail.result()

    async def _tail(self, job_id: str, log: "_Log") -> None:
        position = 0
        with suppress(RuntimeError, aiohttp.ClientError, TimeoutError):  # proxies cut connections
            async for text in self._client.tail_job_logs(job_id):
                log.update(position, text)
                position += len(text)

    @contextmanager
    def _in_contact(self, job_id: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, AuthenticationError):
            raise RunStoppedError(
                f"Lost contact with {self._address}. Ray job {job_id} may still be running: "
                "`optworkers status` tells. If the head is gone, start a new cluster."
            ) from None

    def _explain_authentication(self, error: AuthenticationError) -> str:
        remedy = "Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head node."
        if "invalid" in str(error).lower():
            return f"{self._address} rejected the token. {remedy}"
        return (
            f"{self._address} needs a token and none is set, or takes none and one is set. "
            f"{remedy} For a cluster without authentication, set RAY_AUTH_MODE=disabled."
        )


class _Log:
    """Shows each character once, though every new connection replays the log from its start."""

    def __init__(self, show: Callable[[str], object]) -> None:
        self._show = show
        self._shown = 0

    def update(self, position: int, text: str) -> None:
        if fresh := text[self._shown - position :]:
            self._show(fresh)
            self._shown += len(fresh)


def _exit_code(details: JobDetails) -> int:
    if details.driver_exit_code in (0, 1, 2):
        return details.driver_exit_code
    reason = (details.message or "").partition(", last available logs")[0]
    ending = details.status.value.lower()
    raise RunStoppedError(f"Ray reports job {details.submission_id} as {ending}: {reason}")
