"""Answers a small call at once where its kernels are not compiled yet, by interpreting them.

A process of its own then compiles them for the calls to come, and ends.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from optworkers._jit.cache import cache_folder
from optworkers._jit.interpreter import interpret
from optworkers._jit.numba_internals import instead_of_compiling

Result = TypeVar("Result")
Request = tuple[str, str, Any]  # a kernel's module, its name, and the types of its arguments

MOST_SECONDS = 8.0  # a call that takes longer is better off waiting for the compiler

_requested: set[Request] = set()
_interpreted: ContextVar[dict[Request, None]] = ContextVar("interpreted")


def without_waiting(
    call: Callable[[], Result], is_complete: Callable[[Result], bool] = lambda _: True
) -> Result:
    """The call is made again, compiled, if interpreting fails, is slow, or leaves it incomplete."""
    requests: dict[Request, None] = {}
    give_up_at = time.monotonic() + MOST_SECONDS

    def stand_in(kernel: Any, signature: Any) -> Callable[..., Any]:
        requests[kernel.__module__, kernel.__name__, signature] = None
        return partial(_guarded, partial(interpret, kernel, give_up_at))

    def attempt() -> Result:
        instead_of_compiling.set(stand_in)
        _interpreted.set(requests)
        return call()

    with suppress(_NeedsCompilingError):
        result = copy_context().run(attempt)
        if not requests or is_complete(result):
            _compile_in_background([each for each in requests if each not in _requested])
            return result
    return call()


def extra_seconds() -> float:
    """To add to a time limit in a call that is being interpreted, since it ends by then anyway."""
    return MOST_SECONDS if _interpreted.get(None) else 0.0


class _NeedsCompilingError(BaseException):
    """No `Exception`, which the code on its way might take for a fault of the user's model."""


def _guarded(kernel: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return kernel(*arguments)
    except Exception as error:  # Python raises where compiled code goes on, as after 1 / 0
        raise _NeedsCompilingError from error


def _compile_in_background(requests: list[Request]) -> None:
    if not requests:
        return
    _requested.update(requests)
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        pickle.dump(requests, file)
        file.seek(0)
        compiler = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": str(cache_folder())},
            start_new_session=True,  # it may outlast a short script
        )
    threading.Thread(target=compiler.wait, daemon=True).start()


if __name__ == "__main__":
    for module, name, signature in pickle.load(sys.stdin.buffer):
        getattr(import_module(module), name).compile(signature)
