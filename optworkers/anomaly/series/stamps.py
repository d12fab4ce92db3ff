"""Reads when each row was taken and by which series, and spots a table that has such columns."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.inputs.cells import complain, distinct_cells
from optworkers.anomaly.inputs.roles import Role, role_of
from optworkers.anomaly.inputs.times import read_times
from optworkers.anomaly.likelihood.columns import Cells
from optworkers.anomaly.series.history import History
from optworkers.errors import InputError
from optworkers.io.tables.cells import Faults
from optworkers.io.tables.columns import fold

ROWS_FOR_HINT = 300_000
_MOST_SERIES_TRIED = 5
_LEAST_REGULAR_SHARE = 0.7
_SUMMER_TIME = 3600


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
    local, offsets, day_first = read_times(
        table, time, day_first, known.day_first if known else None
    )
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


def fixed_in_series(cells: Cells, stamps: Stamps) -> Iterator[str]:
    """Such a column describes the device, and would make a new one odd on every row."""
    for name, values in cells.items():
        filled = ~np.isnan(values) & (stamps.series >= 0)
        series, one_of_each = stamps.series[filled], np.empty(len(stamps.names))
        one_of_each[series] = values[filled]
        if (one_of_each[series] == values[filled]).all():
            yield name


def by_series(series: Ints) -> Ints:
    """The stable order. Small integers sort in linear time."""
    return np.argsort(series.astype(np.min_scalar_type(series.max(initial=0))), stable=True)


def steps_in_time(series: Ints, times: Floats) -> Floats:
    """From each reading to the next of its series, given rows in time order."""
    order = by_series(series)
    return np.diff(times[order])[np.diff(series[order]) == 0]


def hint_of_time(table: pa.Table, names: Sequence[str]) -> str | None:
    """The keys to set, if some of these columns place the rows at a steady pace."""
    head = table.slice(0, ROWS_FOR_HINT)
    could_be_time = [name for name in names if not pa.types.is_nested(head[name].type)]
    time = next(
        (name for name in could_be_time if role_of(head[:2000], name, False) == Role.TIME), None
    )
    if time is None:
        return None
    others = (name for name in could_be_time if not pa.types.is_floating(head[name].type))
    sizes = {name: len(head[name].unique()) for name in others if name != time}
    rivals = sorted(
        (name for name in sizes if 1 < sizes[name] < len(head) / 2), key=sizes.__getitem__
    )
    for series in [None, *rivals[::-1][:_MOST_SERIES_TRIED]]:
        with suppress(InputError, pa.ArrowException):
            stamps = read_stamps(head, time, series, None)
            order = np.argsort(stamps.times, stable=True)
            steps = steps_in_time(stamps.series[order] + 1, stamps.times[order])
            usual = np.nanmedian(steps)
            if np.mean(np.abs(steps - usual) < usual / 5) > _LEAST_REGULAR_SHARE:
                keys = f'`time = "{time}"`' + (f' and `series = "{series}"`' if series else "")
                return (
                    f"The rows look like readings in time. Set {keys} to judge each against the "
                    "readings before it, and to get incidents."
                )
    return None
