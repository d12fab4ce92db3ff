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
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from optworkers._jit.cache import cache_folder
from optworkers._jit.interpreter import interpret
from optworkers._jit.numba_internals import instead_of_compiling, intercept_new_types

Result = TypeVar("Result")
Request = tuple[str, str, Any]  # a kernel's module, its name, and the types of its arguments

MOST_SECONDS = 8.0  # a call that takes longer is better off waiting for the compiler
MOST_NUMBERS = 200_000  # in the arrays of a small call: about two seconds in the interpreter
# A kernel is no longer interpreted after so many seconds in all: by then its compiler has failed,
# or it is called in a loop, which would gain nothing from going on at a thousandth of its speed.
SEARCH_PATIENCE, LOOP_PATIENCE = 40.0, 0.25

# Compilers take turns, even at importing numba, so that they leave the other cores to their caller.
_COMPILER = f"""
import fcntl, sys
fcntl.flock(turn := open(sys.argv[1], "a"), fcntl.LOCK_EX)
from {__name__} import compile_requests
compile_requests()
"""

_requested: set[Request] = set()
_spent: defaultdict[Request, float] = defaultdict(float)
_interpreted: ContextVar[dict[Request, None]] = ContextVar("interpreted")
_must_compile = ContextVar("must_compile", default=False)


def without_waiting(
    call: Callable[[], Result],
    is_complete: Callable[[Result], bool] = lambda _: True,
    patience: float = SEARCH_PATIENCE,
) -> Result:
    """The call is made again, compiled, if interpreting fails, is slow, or leaves it incomplete."""
    requests: dict[Request, None] = {}
    give_up_at = time.monotonic() + MOST_SECONDS

    def stand_in(kernel: Any, signature: Any) -> Callable[..., Any]:
        request = kernel.__module__, kernel.__name__, signature
        if _spent[request] > patience:
            raise _NeedsCompilingError
        requests[request] = None
        return partial(_guarded, request, partial(interpret, kernel, give_up_at))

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


def interpret_small_calls(*kernels: Any) -> None:
    """`without_waiting` around each small call of these kernels, at no cost once they are loaded.

    A call that is cut short is made again, so a kernel must not depend on what it has written.
    """

    def choose(load_or_compile: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
        if _must_compile.get() or sum(getattr(a, "size", 0) for a in arguments) > MOST_NUMBERS:
            return load_or_compile(*arguments)
        return lambda *_: without_waiting(
            lambda: load_or_compile(*arguments)(*arguments), patience=LOOP_PATIENCE
        )

    for kernel in kernels:
        intercept_new_types(kernel, choose)


@contextmanager
def always_compiled() -> Iterator[None]:
    """Suspends `interpret_small_calls`, for work that is timed or that should fill the cache."""
    token = _must_compile.set(True)
    try:
        yield
    finally:
        _must_compile.reset(token)


def extra_seconds() -> float:
    """To add to a time limit in a call that is being interpreted, since it ends by then anyway."""
    return MOST_SECONDS if _interpreted.get(None) else 0.0


class _NeedsCompilingError(BaseException):
    """No `Exception`, which the code on its way might take for a fault of the user's model."""


def _guarded(request: Request, kernel: Callable[..., Any], *arguments: Any) -> Any:
    began = time.thread_time()
    try:
        return kernel(*arguments)
    except Exception as error:  # Python raises where compiled code goes on, as after 1 / 0
        raise _NeedsCompilingError from error
    finally:
        _spent[request] += time.thread_time() - began


def _compile_in_background(requests: list[Request]) -> None:
    if not requests:
        return
    _requested.update(requests)
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    # A full disk or a limit on processes must not cost the answer, which is there already.
    with suppress(OSError), tempfile.TemporaryFile(dir=cache_folder()) as file:
        pickle.dump(requests, file)
        file.seek(0)
        compiler = subprocess.Popen(
            [sys.executable, "-P", "-c", _COMPILER, cache_folder() / "compiler.lock"],
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": str(cache_folder())},
            start_new_session=True,  # it may outlast a short script
        )
        threading.Thread(target=compiler.wait, daemon=True).start()


def compile_requests() -> None:
    for module, name, signature in pickle.load(sys.stdin.buffer):
        getattr(import_module(module), name).compile(signature)
