"""The decorator for numba kernels, with a disk cache that never goes stale.

numba's own cache misses a change to a callee in another file, and sits in the package's folder,
which may be read-only. Here each module's kernels are cached in the user's cache folder, under a
digest of that module's source and of the package modules that it imports from.
"""

import hashlib
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, overload

import numba
import platformdirs

Function = TypeVar("Function", bound=Callable[..., Any])

# Lets sums vectorize and fuse, while comparisons with inf and NaN keep their meaning.
REORDER_SUMS = {"reassoc", "contract", "nsz"}


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(**options: Any) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile with `numba.njit` on first use, cached on disk. Options go to numba."""
    if function is None:
        return partial(kernel, **options)
    configured_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(cache_folder() / _source_digest(function.__module__))
    try:
        defaults = {"cache": True, "nogil": True, "error_model": "numpy"}
        return numba.njit(**(defaults | options))(function)
    finally:
        numba.config.CACHE_DIR = configured_folder


@cache
def cache_folder() -> Path:
    """Where compiled kernels are kept."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen)
    return platformdirs.user_cache_path("optworkers")


@cache
def _source_digest(module_name: str) -> str:
    digest = hashlib.sha256()
    for name in sorted(_with_its_imports(module_name, set())):
        digest.update(Path(sys.modules[name].__file__ or "").read_bytes())
    return digest.hexdigest()[:16]


def _with_its_imports(module_name: str, seen: set[str]) -> set[str]:
    seen.add(module_name)
    for value in list(vars(sys.modules[module_name]).values()):
        if isinstance(value, ModuleType):
            continue
        home = getattr(value, "__module__", None)
        if isinstance(home, str) and home.startswith("optworkers.") and home not in seen:
            _with_its_imports(home, seen)
    return seen
