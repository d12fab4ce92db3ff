"""Asks the head of a cluster with a deadline. Ray's own calls wait for minutes, then exit."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from optworkers.errors import RunStoppedError

Answer = TypeVar("Answer")

HEAD_SECONDS = 45  # after 60 without a head that has closed its port, Ray ends the process

_unanswered: list[Future[Any]] = []


def ask_head(call: Callable[[], Answer]) -> Answer:
    """The call's result. It runs in a thread, as it cannot be interrupted."""
    if not _is_stuck():
        answer: Future[Answer] = Future()
        threading.Thread(target=_fulfil, args=(answer, call), daemon=True).start()
        # Second by second, so that the time for which this process was paused does not count.
        if any(wait([answer], 1).done for _ in range(HEAD_SECONDS)):
            return answer.result()
        _unanswered.append(answer)
        atexit.register(_exit_if_stuck)
    raise RunStoppedError(
        f"The head of the Ray cluster has not answered for {HEAD_SECONDS} s. "
        "Bring it back, or start a new cluster."
    )


def _is_stuck() -> bool:
    return not all(answer.done() for answer in _unanswered)


def _exit_if_stuck() -> None:
    """Ray's own clean-up would hang, or crash the process."""
    if _is_stuck():
        sys.stdout.flush()
        os._exit(1)


def _fulfil(answer: Future[Answer], call: Callable[[], Answer]) -> None:
    try:
        answer.set_result(call())
    except BaseException as error:
        answer.set_exception(error)
