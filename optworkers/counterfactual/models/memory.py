"""Keeps the last few results of slow steps, by the content of what they were made from.

An object that was fitted again has other content, so it never meets an old result.
"""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import xxhash

MOST_KEPT = 8
MOST_BYTES = 2**26  # a larger model takes far longer to search than to read

Result = TypeVar("Result")
_kept: OrderedDict[bytes, Any] = OrderedDict()
_lock = threading.Lock()


def remembered(make: Callable[[], Result], *sources: Any) -> Result:
    """What `make` returns, if that depends on the sources alone."""
    if (key := _digest(sources)) is None:
        return make()
    with _lock:
        found = [_kept.pop(key)] if key in _kept else []
    result: Result = found[0] if found else make()
    with _lock:
        _kept[key] = result
        while len(_kept) > MOST_KEPT:
            _kept.popitem(last=False)
    return result


class Last:
    """Like `remembered`, but it keeps one result, and a copy of it keeps none."""

    _found: tuple[bytes | None, Any] = None, None

    def or_else(self, make: Callable[[], Result], *sources: Any) -> Result:
        key, found = _digest(sources), self._found
        if key is None or key != found[0]:
            found = self._found = key, make()
        return found[1]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Last, ()


def _digest(sources: Any) -> bytes | None:
    digest, size = xxhash.xxh3_128(), 0

    def write(data: Any) -> None:
        nonlocal size
        if (size := size + memoryview(data).nbytes) > MOST_BYTES:
            raise OverflowError
        digest.update(data)

    try:
        pickle.dump(sources, SimpleNamespace(write=write), protocol=5)
    except Exception:  # too large, or it holds a lambda or a lock
        return None
    return digest.digest()
