"""Shares the rows of a large batch among a few threads. The kernels do not hold the GIL."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numba import config

from optworkers._jit.first_call import always_compiled
from optworkers._util.arrays import Floats
from optworkers._util.machine import usable_cores
from optworkers.projection.kernels.simd import LANES

Result = TypeVar("Result")

# Rows times nodes. Below it, waking a thread costs what it saves (`benchmarks.projection jaxopt`).
FEWEST_CELLS = 100_000
MOST_THREADS = 4  # beyond that, memory is the limit


def in_chunks(
    kernel: Callable[..., Result],
    constants: tuple[Any, ...],
    memory: Floats,
    active_set: Any,
    *matrices: Any,
) -> list[Result]:
    """Call a kernel on each chunk of rows. A matrix of one row or tile serves all, as does None."""
    is_main = threading.current_thread() is threading.main_thread()  # others run side by side
    chunks = min(_thread_count(), len(active_set)) if is_main else 1

    @always_compiled()
    def work(first: int, end: int) -> Result:
        rows = (
            each if each is None or len(each) <= LANES else each[first * LANES : end * LANES]
            for each in matrices
        )
        return kernel(
            *constants, active_set[first:end], *rows, np.empty_like(memory) if first else memory
        )

    own, *others = pairwise(len(active_set) * chunk // chunks for chunk in range(chunks + 1))
    pending = [_helpers().submit(work, *chunk) for chunk in others]
    return [work(*own), *(future.result() for future in pending)]


@cache
def _thread_count() -> int:
    allowed = config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]  # 1 on a Ray worker
    return min(usable_cores(), allowed, MOST_THREADS)


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS - 1, "optworkers")


os.register_at_fork(after_in_child=_helpers.cache_clear)  # a child has none of its parent's threads
