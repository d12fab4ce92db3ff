"""Spots a table of readings in time whose keys `time` and `series` are unset."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from optworkers.anomaly.inputs.roles import Role, role_of
from optworkers.anomaly.series.stamps import read_stamps, steps_in_time
from optworkers.errors import InputError

ROWS_FOR_HINT = 300_000
_ROWS_FOR_ROLE = 2000
_MOST_TRIED = 5  # columns, for each key
_LEAST_REGULAR_SHARE = 0.7


def time_columns(table: pa.Table) -> list[str]:
    head = table[:_ROWS_FOR_ROLE]
    flat = (field.name for field in table.schema if not pa.types.is_nested(field.type))
    return [name for name in flat if role_of(head, name, False) == Role.TIME][:_MOST_TRIED]


def hint_of_time(table: pa.Table, time: str) -> str | None:
    """The keys to set, if this column places the rows of each series at a steady pace."""
    sizes = {
        name: len(table[name].unique())
        for name, kind in zip(table.schema.names, table.schema.types, strict=True)
        if name != time and not (pa.types.is_nested(kind) or pa.types.is_floating(kind))
    }
    rivals = [name for name in sizes if 1 < sizes[name] < len(table) / 2]
    at_once = len(table) / len(table[time].unique())  # about as many as there are series
    rivals.sort(key=lambda name: abs(np.log(sizes[name] / at_once)))
    for series in [None, *rivals[:_MOST_TRIED]]:
        with suppress(InputError, pa.ArrowException):
            stamps = read_stamps(table, time, series, None)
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
