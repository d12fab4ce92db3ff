"""Which numbers an answer may take: multiples of a step, and none that passes for a missing code.

A step is a numerator and a denominator. Its multiple `k` is `k * numerator / denominator`, which
makes three tenths 0.3 exactly. The first two functions take numbers or arrays, and numba can
compile them.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats

ROUNDOFF = 4 * float(np.finfo(float).eps)
DECIMAL_DIGITS = 14  # that a few operations on doubles leave intact
SMALLEST_AMOUNT = 1e-30  # libraries read much smaller numbers as zero
# A continuous value clears a missing code by one float32, since a model may see no finer
# difference. Beside a large code that would shut out real values, so the gap has a limit.
WIDEST_CODE_GAP, NARROWEST_CODE_SHARE = 1e-3, 1e-11


def nearest_multiple(value: Any, numerator: Any, denominator: Any) -> Any:
    return np.rint(value * denominator / numerator) * numerator / denominator + 0.0


def multiple_from(value: Any, numerator: Any, denominator: Any) -> Any:
    """The first multiple that is not below the value."""
    count = np.rint(value * denominator / numerator)
    return (count + (count * numerator / denominator < value)) * numerator / denominator + 0.0


def step_ratio(step: float) -> tuple[int, int]:
    """Of the step as it was written. Where there is none, 1 and 1."""
    return Fraction(repr(step or 1.0)).as_integer_ratio()


def runs_between(codes: Sequence[float], step: float) -> Floats:
    """The lowest and highest value of each stretch that the codes leave, in order."""
    starts = [-np.inf, *(_first_above(code, step) for code in sorted(codes))]
    ends = [*(-_first_above(-code, step) + 0.0 for code in sorted(codes)), np.inf]
    return np.array([run for run in zip(starts, ends, strict=True) if run[0] <= run[1]])


def into_runs(values: Floats, runs: Floats, sense: int) -> Floats:
    """Move each value that lies between two runs up (1) or down (-1) to the next of them."""
    starts, stops = (sense * runs[::sense, ::sense]).T
    run = np.searchsorted(stops, sense * values).clip(max=len(stops) - 1)
    return sense * np.maximum(sense * values, starts[run]) + 0.0


def decimal_sum(rows: Floats, shifts: Floats) -> Floats:
    """The sum as a person would write it: 0.1 and 0.2 make 0.3, and not 0.30000000000000004."""
    sums = rows + shifts
    moved = np.flatnonzero(np.atleast_2d(np.isfinite(shifts) & (shifts != 0)).any(axis=0))
    own, start = sums[:, moved], rows[:, moved]
    with np.errstate(all="ignore"):
        size = np.maximum(abs(own), abs(start))
        unit = 10.0 ** np.clip(DECIMAL_DIGITS - np.ceil(np.log10(size)), 0, 22)
        short = np.rint(own * unit) / unit
        is_noise = (abs(short - own) <= ROUNDOFF * size) & (own != start)
    sums[:, moved] = np.where(is_noise, short, own)
    return sums


def _first_above(code: float, step: float) -> float:
    if step:
        return float(multiple_from(np.nextafter(code, np.inf), *step_ratio(step)))
    above = float(str(np.nextafter(np.float32(code), np.float32(np.inf))))
    above = min(above, code + max(WIDEST_CODE_GAP, NARROWEST_CODE_SHARE * abs(code)))
    return SMALLEST_AMOUNT if abs(above) < SMALLEST_AMOUNT else above
