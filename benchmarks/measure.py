"""Timing and printing that all benchmarks share."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

SHARED_DATA = Path(os.getenv("OPTWORKERS_DATA") or Path(__file__).parents[2] / "shared" / "data")

# A process inherits the peak memory of the one that starts it, so a small one must do that.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(code)
"""


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float


def _timed(
    clock: Callable[[], float], call: Callable[..., Any], /, *arguments: Any, **keys: Any
) -> tuple[float, Any]:
    started = clock()
    result = call(*arguments, **keys)
    return clock() - started, result


# Each makes one call, and returns its time and its result.
cpu_timed, wall_timed = partial(_timed, time.process_time), partial(_timed, time.perf_counter)


def best_seconds(
    call: Callable[[], object], budget: float = 0.3, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The least time of one call, repeated for `budget` seconds after a first, untimed one."""
    call()
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while not times or time.perf_counter() < deadline:
        times.append(_timed(clock, call)[0])
    return min(times)


def least_cpu_seconds(call: Callable[[], object], budget: float = 0.3) -> float:
    """Likewise in CPU time, which other work on the machine disturbs far less."""
    return best_seconds(call, budget, time.process_time)


def net_cpu_seconds(call: Callable[[Any], Any], rows: Any) -> tuple[float, Any]:
    """The CPU time of one call on all rows, less that of a call on none; and what it returns."""
    call(rows[:1])
    setting_up, _ = cpu_timed(call, rows[:0])
    seconds, result = cpu_timed(call, rows)
    return seconds - setting_up, result


def run_python(*arguments: object) -> Usage:
    """Run a fresh interpreter to its end, start-up included."""
    os.sync()  # or a run's own fsync would wait for the input that was just generated
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return Usage(*map(float, printed.split()))


def run_command(*arguments: object) -> Usage:
    """Run `optworkers` as a user does."""
    return run_python("-m", "optworkers", *arguments)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def ratio(value: float) -> str:
    return f"{value:,.0f}x" if value >= 20 else f"{value:.2f}x"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print(f"\n### {title}\n")
    print("| " + " | ".join(header) + " |")
    print("|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
