"""Reads when each row was taken and by which series, and finds the columns that say no more."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.inputs.cells import complain, distinct_cells
from optworkers.anomaly.likelihood.columns import Cells
from optworkers.anomaly.series.history import History
from optworkers.errors import InputError
from optworkers.io.tables.cells import Faults
from optworkers.io.tables.columns import fold
from optworkers.io.tables.times import read_times

_SUMMER_TIME = 3600
# The seconds in a unit of the calendar, and the units after which it comes round.
_CALENDAR = {"day": (86_400, np.inf), "time of day": (60, 1440), "hour of the week": (3600, 168)}
_FEWEST_TIMES_IN_UNIT = 3


class Stamps(NamedTuple):
    keys: tuple[str, str | None]  # the columns of the time and of the series
    series: Ints  # positions in `names`
    times: Floats  # in seconds
    local_times: Floats  # which cycles follow
    names: list[str]  # those that the history knows, then the new ones
    faults: Faults
    day_first: bool | None
    utc_offset: float | None


def read_stamps(
    table: pa.Table,
    time: str,
    series: str | None,
    day_first: bool | None,
    known: History | None = None,
) -> Stamps:
    habits = (known.day_first, known.are_dates) if known else ()
    local, offsets, day_first = read_times(table, time, day_first, *habits)
    faults: Faults = {}
    unread = np.isnan(local)
    if 2 * unread.sum() > max(len(local), 10):
        raise InputError(
            f"The `time` column {time!r} holds {table[time][unread.argmax()].as_py()!r:.80}, which "
            "is no time. Give dates with their times of day, as in 2024-01-31 18:00."
        )
    complain(faults, table, time, unread, "not a date and time")
    usual = known.utc_offset if known else None
    if not known and offsets is not None and len(zoned := offsets[~np.isnan(offsets)]):
        usual = float(np.quantile(zoned, 0.5, method="lower"))
    times = local - (usual or 0)
    if usual is not None and offsets is not None:
        # Cycles follow summer time, but not a time that is merely written in another zone.
        times = np.where(np.isnan(offsets), times, local - offsets)
        local = np.where(np.abs(offsets - usual) <= _SUMMER_TIME, local, times + usual)
    codes, names = np.zeros(len(local), np.int64), [""]
    if series is not None:
        codes, names = _series_codes(table, series, known.names if known else [])
        complain(faults, table, series, codes < 0, "not the name of a series")
    return Stamps((time, series), codes, times, local, names, faults, day_first, usual)


def _series_codes(table: pa.Table, column: str, known: list[str]) -> tuple[Ints, list[str]]:
    distinct, indices = distinct_cells(table, column)
    cells = [(cell or "").strip() for cell in distinct.to_pylist()]
    names: dict[str, str] = {}
    for name in [*known, *sorted(filter(None, cells), key=lambda cell: (fold(cell), cell))]:
        names.setdefault(fold(name), name)
    positions = {folded: position for position, folded in enumerate(names)}
    codes = np.array([positions.get(fold(cell), -1) for cell in cells], np.int64)
    return codes[indices], list(names.values())


def set_by_stamps(cells: Cells, stamps: Stamps) -> dict[str, str]:
    """The columns that describe the device or the calendar, each with the reason to leave it out.

    They would make a new device odd on every row, and a new month on every device.
    """
    found = {
        name: "constant in each series"
        for name, values in cells.items()
        if _is_constant_within(stamps.series, values)
    }
    encoded = pa.array(stamps.local_times, from_pandas=True).dictionary_encode()
    times, time_of_row = encoded.dictionary.to_numpy(), encoded.indices.fill_null(-1).to_numpy()
    of_calendar: dict[str, str] = {}
    for unit, (seconds, period) in _CALENDAR.items():
        units, codes = np.unique(np.fmod(times // seconds, period), return_inverse=True)
        if 0 < _FEWEST_TIMES_IN_UNIT * len(units) <= len(times):
            codes = np.append(codes, -1)[time_of_row]
            fixed = (name for name in cells if _is_constant_within(codes, cells[name]))
            of_calendar |= dict.fromkeys(fixed, f"set by the {unit}")
    return of_calendar | found if len(of_calendar | found) < len(cells) else found


def _is_constant_within(codes: Ints, values: Floats) -> bool:
    """Among the rows of each code. Negative codes and empty cells do not count."""
    for rows in (slice(10_000), slice(None)):  # the first rows settle most columns
        filled = ~np.isnan(values[rows]) & (codes[rows] >= 0)
        its_codes, its_values = codes[rows][filled], values[rows][filled]
        one_of_each = np.empty(its_codes.max(initial=0) + 1)
        one_of_each[its_codes] = its_values
        if (one_of_each[its_codes] != its_values).any():
            return False
    return True


def by_series(series: Ints) -> Ints:
    """The stable order. Small integers sort in linear time."""
    return np.argsort(series.astype(np.min_scalar_type(series.max(initial=0))), stable=True)


def steps_in_time(series: Ints, times: Floats) -> Floats:
    """From each reading to the next of its series, given rows in time order."""
    order = by_series(series)
    return np.diff(times[order])[np.diff(series[order]) == 0]
