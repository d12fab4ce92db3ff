"""Every private name of numba that the package uses. Check this module when numba is upgraded."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from numba.core import cgutils
from numba.core.caching import CompileResultCacheImpl, FunctionCache, UserProvidedCacheLocator
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.core.typeconv import Conversion

from optworkers._jit.cache import cache_folder, compile_notices, source_digest

__all__ = ["Conversion", "cgutils"]  # besides what is defined here

NO_ALLOCATION = {"_nrt": False}
NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # they are slow to compile

# While this is set, it gives what to call for a kernel and a signature that are not in the cache.
instead_of_compiling: ContextVar[Callable[[Any, Any], Any]] = ContextVar("instead_of_compiling")


def attach_cache(dispatcher: Any) -> Any:
    if hasattr(dispatcher, "compile"):  # not under NUMBA_DISABLE_JIT
        dispatcher._cache = _SharedCache(dispatcher.py_func)
        dispatcher.compile = partial(dispatcher._cache.compile_once, dispatcher.compile)
    intercept_new_types(dispatcher, partial(_on_new_types, dispatcher))
    return dispatcher


def intercept_new_types(dispatcher: Any, choose: Callable[..., Any]) -> None:
    """For arguments whose types it has no code for, numba calls what `choose` returns. That is
    given numba's own choice, which loads or compiles, and the arguments."""
    if hasattr(dispatcher, "compile"):
        dispatcher._compile_for_args = partial(choose, dispatcher._compile_for_args)


class _NotCachedError(BaseException):
    """With the signature."""


def _on_new_types(dispatcher: Any, load_or_compile: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return load_or_compile(*arguments)
    except _NotCachedError as missing:
        return instead_of_compiling.get()(dispatcher, *missing.args)


class _DigestLocator(UserProvidedCacheLocator):
    """Files a kernel by its source alone, so that copies of the package share one cache."""

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> "_DigestLocator":
        locator = cls(py_func, py_file)
        locator._cache_path = str(cache_folder() / source_digest(py_func.__module__))
        return locator

    def get_source_stamp(self) -> str:
        return "the folder's name"


class _DigestCacheImpl(CompileResultCacheImpl):
    _locator_classes = [_DigestLocator]  # noqa: RUF012


class _SharedCache(FunctionCache):
    """Lets one process of a machine compile a missing kernel while the others wait to load it."""

    _impl_class = _DigestCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._turns: list[ExitStack] = []

    def compile_once(self, load_or_compile: Callable[[Any], Any], signature: Any) -> Any:
        with global_compiler_lock, ExitStack() as turn:
            self._turns.append(turn)
            turn.callback(self._turns.pop)
            return load_or_compile(signature)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # numba would first import all that a compile needs, which takes longer than most jobs.
        rtsys.initialize(target_context)
        with suppress(Exception):
            if found := self._load_overload(sig, target_context):
                return found
        if instead_of_compiling.get(None):
            raise _NotCachedError(sig)
        from filelock import FileLock

        self._turns[-1].enter_context(compile_notices.kernel())
        self._turns[-1].enter_context(FileLock(f"{self.cache_path}.lock", is_singleton=True))
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # a damaged file can raise anything: forget it, and compile again
            self.flush()
            return None
