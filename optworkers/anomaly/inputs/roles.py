"""Tells what a column holds: measurements, categories, log-likelihoods, ids, times or text."""

import re
from collections.abc import Sequence
from enum import StrEnum

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats
from optworkers.anomaly.inputs.cells import count_levels, numbers_in
from optworkers.errors import InputError
from optworkers.io.tables.columns import MOST_NUMERIC_LEVELS, is_numeric

_ROWS_LOOKED_AT = 20_000
_ROWS_FOR_QUANTILES = 2_000
_TEXT_ROWS_LOOKED_AT = 200_000  # enough for thousands of levels to repeat
_FEWEST_TELLING_ROWS = 20
_MOSTLY = 0.9
_GREATEST_LOG_DENSITY = 30
_GREATEST_LOG_DENSITY_WITHOUT_TAIL = 3
_FEWEST_REPEATED_IN_CATALOGUE = 50
_SECONDS_A_YEAR = 365.25 * 86_400

_DATE_OR_TIME = re.compile(r"\d{4}-\d\d|\d{1,4}([-/.])(\d\d?|[a-z]{3})\1\d{1,4}\b|\d\d?:\d\d")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key))$|[a-z]I[dD]$")
_SERIAL_NAME = re.compile(r"(^|[\W_])(no|nr|number|ref|index|zip|zipcode|postcode|phone)\.?$", re.I)
_TIME_NAME = re.compile(r"(^|[\W_])(time|timestamp|ts|date|datetime|epoch|at)($|[\W_])", re.I)
_CALENDAR_NAME = re.compile(
    r"(?<!per.)(?:\b|_|(?<=[a-z])(?=[A-Z]))(?i:year|yr|quarter|season|month|week|(week)?day|period)"
    r"(?i:.?(name|no|number|num|id))?$"
)
# Seconds since 1970 for the years 2000 to 2100, also in ms, µs and ns; and dates as 20240131.
_TIME_RANGES = [(9.4e8 * unit, 4.2e9 * unit) for unit in (1, 1e3, 1e6, 1e9)] + [(1.9e7, 2.1e7)]


class Role(StrEnum):
    """The values end the sentence "This column is ..."."""

    NUMBER = "a number"
    CATEGORY = "a category"
    TIME = "a date or time"
    ID = "an id or counter"
    TEXT = "free text or an id"


def role_of(table: pa.Table, name: str, is_chosen: bool) -> Role:
    """Numbers in a column that the user chose by name are taken at face value."""
    kind = table[name].type
    if pa.types.is_boolean(kind):
        return Role.NUMBER
    if pa.types.is_temporal(kind):
        return Role.TIME
    if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return Role.TEXT
    head = table.select([name]).slice(0, _ROWS_LOOKED_AT)
    if not pa.types.is_primitive(kind):
        head = table.select([name]).drop_null().slice(0, _TEXT_ROWS_LOOKED_AT)
        if role := _role_of_text(head, name):
            return role
    values = numbers_in(head, name)
    return Role.NUMBER if is_chosen else _role_of_numbers(name, values[np.isfinite(values)])


def _role_of_text(head: pa.Table, name: str) -> Role | None:
    """None if the text spells numbers."""
    counts = count_levels(head, name)
    filled = counts.total()
    numbers = numbers_in(head, name)
    numbers = numbers[~np.isnan(numbers)]
    distinct = len(np.unique(numbers))
    # Even a tenth of varied numbers, beside a few words such as "unknown", is a damaged amount.
    is_damaged = (
        len(counts) - distinct <= MOST_NUMERIC_LEVELS < distinct and 10 * len(numbers) >= filled
    )
    if is_damaged or is_numeric(len(numbers), filled - len(numbers), distinct):
        return None
    if sum(count for cell, count in counts.items() if _DATE_OR_TIME.match(cell)) > _MOSTLY * filled:
        return Role.TIME
    # The share of values seen once is the chance that the next row brings a new one.
    seen_once = sum(count == 1 for count in counts.values())
    # A catalogue has a long tail of rare items; notes repeat only a few stock phrases.
    is_catalogue = len(counts) - seen_once >= _FEWEST_REPEATED_IN_CATALOGUE
    most_new = 0.5 if is_catalogue else 1 - _MOSTLY
    return Role.TEXT if seen_once > max(2, most_new * filled) else Role.CATEGORY


def _role_of_numbers(name: str, values: Floats) -> Role:
    if len(values) < _FEWEST_TELLING_ROWS:
        return Role.NUMBER
    steps = np.diff(values)
    is_sorted = (steps >= 0).all() or (steps <= 0).all()
    low, high = values.min(), values.max()
    could_be_time = any(start <= low and high <= end for start, end in _TIME_RANGES)
    if _TIME_NAME.search(name) and (could_be_time or (steps > 0).all()):
        return Role.TIME
    if (values == values.round()).all():
        is_counter = is_sorted and steps.all() and high - low < 2 * len(values)
        is_serial = _SERIAL_NAME.search(name) and len(np.unique(values)) > len(values) / 2
        if is_counter or is_serial or _ID_NAME.search(name):
            return Role.ID
    is_even = steps.all() and np.allclose(steps, steps[0], rtol=1e-6, atol=0)
    return Role.ID if is_even else Role.NUMBER


def is_of_calendar(name: str, constant: float | str | None, times: Floats | None) -> bool:
    """Whether a column is constant only for now, by its name or since it holds the times' year."""
    year = None if times is None else 1970 + np.nanmedian(times) // _SECONDS_A_YEAR
    return bool(_CALENDAR_NAME.search(name) or constant == year)


def require_log_likelihood_looks(matrix: Floats, names: Sequence[str]) -> None:
    """Refuse what looks like readings, in which the wildest row would rank as the most normal.

    A log-likelihood is seldom large, no row's lies far above the others', and its long tail points
    down. Only a bare array may centre on zero without that tail, as standardised ones do.
    """
    stride = 1 + len(matrix) // _ROWS_FOR_QUANTILES
    plainly_raw, doubtful, judged = [], [], 0
    for position, column in enumerate(matrix.T):
        sample = column[::stride][np.isfinite(column[::stride])]
        if len(sample) < _FEWEST_TELLING_ROWS or not np.ptp(sample):
            continue
        judged += 1
        lowest, low, median, highest = np.quantile(sample, [0.02, 0.25, 0.5, 0.98])
        lacks_tail = median - lowest < 1.5 * (highest - median)
        greatest = _GREATEST_LOG_DENSITY_WITHOUT_TAIL if lacks_tail else _GREATEST_LOG_DENSITY
        if median > greatest or (lacks_tail and _has_wild_peak(column, lowest, highest)):
            plainly_raw.append(position)
        elif lacks_tail and (highest > 0 if names else low >= 0 < highest):
            doubtful.append(position)
    if plainly_raw or 2 * len(doubtful) >= max(judged, 1):
        first = [*plainly_raw, *doubtful][0]
        raise InputError(
            f"The data look like raw readings, not log-likelihoods: column "
            f"{names[first] if names else first!r} has high values, or no long tail of low "
            'ones. Pass values="raw" to fit models to them, or values="log_likelihood" if that is '
            "what they are."
        )


def _has_wild_peak(values: Floats, lowest: float, highest: float) -> bool:
    """Whether the greatest value lies far beyond the usual range, and the least does not."""
    values = values[np.isfinite(values)]
    return values.max() - highest > max(highest - lowest, 3 * (lowest - values.min()))
