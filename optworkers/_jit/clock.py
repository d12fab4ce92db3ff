"""The time, inside compiled code."""

import time
from typing import Any

from numba import types

from optworkers._jit.decorators import inline
from optworkers._jit.interpreter import interpreted_as, stopped_clock
from optworkers._util.arrays import Ints

_clock_gettime: Any = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.uintp))
_MONOTONIC = time.CLOCK_MONOTONIC


@interpreted_as(stopped_clock)
@inline
def now(clock: Ints) -> float:
    """Monotonic seconds. `clock` is room for two integers, where the system writes them."""
    _clock_gettime(_MONOTONIC, clock.ctypes.data)
    return clock[0] + 1e-9 * clock[1]
