"""Reads a column of times, however they are typed or spelt, as seconds since 1970."""

import re
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optworkers._util.arrays import Floats
from optworkers.errors import InputError
from optworkers.io.tables.cells import read_matrix

_DATE_AND_CLOCK = (
    r"(?i)^\s*(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]*\s+)?(?P<date>.{6,24}?)"
    r"(?:[T\s,_]+(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?\s*(?P<zone>[a-z]{1,5})?"
    r"\s*(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?)?\s*$"
)
# Rewrites rarer spellings into those that the pattern above takes.
_RESPELLINGS = {
    r"^\s*(\d{8})T?(\d\d)(\d\d)(\d\d)": r"\1 \2:\3:\4",  # 20240131T180000
    r"^\s*(\d{8})T?(\d\d)(\d\d)": r"\1 \2:\3",
    r"^\s*(\d{8})T?(\d\d)\s*$": r"\1 \2:00",
    r"(?i)(\s\d\d?)\s*([ap]\.?m\b)": r"\1:00 \2",  # 6 PM
    r"(\d\d?:\d\d.*)\s(\d{4})\s*$": r"\2 \1",  # Wed Jan 31 18:00:00 2024
    r"([-+]\d\d:?\d\d)\s*(\[.*\]|[A-Z][\w/]+)\s*$": r"\1",  # a zone's name after its offset
}
_DATES = ("%Y %m %d", "%Y%m%d", "%Y %m", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y", "%Y %b %d")
_PACKED_DATE = r"^(19[7-9]|20[0-9])\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d([0-5]\d){0,2})?$"  # 2024013118
_DATE_NAME = re.compile("date|datum|day|stamp|week|month|^time$", re.I)
_MOST_DATES = 200_000  # more different ones are some other text


class Times(NamedTuple):
    local: Floats  # as a clock on the wall showed them; NaN if empty or unreadable
    utc_offsets: Floats | None = None  # NaN for a time with no zone
    day_first: bool | None = None  # if the dates told


def read_times(
    table: pa.Table,
    name: str,
    day_first: bool | None,
    usual: bool | None = None,
    are_dates: bool | None = None,
) -> Times:
    """`usual` stands in for `day_first` only where the dates could be read in both ways.

    `are_dates` settles whether numbers such as 45,000 are a spreadsheet's days or a count.
    """
    column = table[name].combine_chunks()
    if getattr(column.type, "extension_name", None) == "pandas.period":
        column = pa.array(column.type.to_pandas_dtype().__from_arrow__(column).to_timestamp())
    kind = column.type
    if pa.types.is_timestamp(kind) and kind.tz:
        local = _seconds(pc.local_timestamp(column))
        return Times(local, (local - _seconds(column)).round())
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind):
        return Times(_seconds(column))
    if not pa.types.is_primitive(kind):
        with suppress(pa.ArrowInvalid):  # ISO 8601 with no zone, far sooner
            return Times(_seconds(column.cast(pa.large_string()).cast(pa.timestamp("us"))))
    column = column.dictionary_decode() if pa.types.is_dictionary(kind) else column
    encoded = column.dictionary_encode(null_encoding="encode")
    text = encoded.dictionary
    numbers = read_matrix(pa.table({name: encoded.dictionary}), [name])[:, 0]
    is_number = np.isfinite(numbers)
    if 2 * is_number.sum() > len(text) - text.null_count:
        text = pa.array(np.where(is_number, numbers, 0).clip(0, 1e18).astype(int)).cast(pa.string())
        is_packed = pc.match_substring_regex(text, _PACKED_DATE).to_numpy(False)
        if np.mean(is_packed[is_number]) < 0.99:
            numbers = np.where(is_number, numbers, np.nan)
            if are_dates is None:  # fractions of a day are no counter
                are_dates = bool(_DATE_NAME.search(name) or (numbers[is_number] % 1).any())
            return Times(_of_numbers(numbers, are_dates)[encoded.indices])
    local, offsets, day_first = _of_text(text.cast(pa.large_string()), name, day_first, usual)
    indices = encoded.indices.to_numpy()
    return Times(local[indices], None if offsets is None else offsets[indices], day_first)


def _seconds(times: pa.Array) -> Floats:
    unit = pa.duration("us") if pa.types.is_duration(times.type) else pa.timestamp("us")
    return _floats(times.cast(unit, safe=False).cast(pa.int64())) / 1e6


def _floats(values: pa.Array) -> Floats:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _of_numbers(values: Floats, are_dates: bool) -> Floats:
    """Seconds, or their thousandths and so on; or a spreadsheet's days."""
    middle = np.nanmedian(values)
    if are_dates and 30_000 < middle < 70_000 and np.nanmax(values) - np.nanmin(values) < middle:
        return ((values - 25_569) * 86_400).round()
    return values / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], middle)


def _of_text(text: pa.Array, name: str, day_first: bool | None, usual: bool | None) -> Times:
    for pattern, replacement in _RESPELLINGS.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    matched = pc.extract_regex(text, _DATE_AND_CLOCK)
    parts = dict(zip(matched.type.names, matched.flatten(), strict=True))

    def amount(part: str) -> Floats:
        digits = pc.replace_substring(parts[part], ",", ".")
        return _floats(pc.if_else(pc.equal(digits, ""), "0", digits))

    def is_among(part: str, *spellings: str) -> np.ndarray:
        return pc.is_in(pc.utf8_lower(parts[part]), pa.array(spellings)).to_numpy(False)

    dates = parts["date"].fill_null("").dictionary_encode()
    days, day_first = _days(dates.dictionary.to_pylist(), name, day_first, usual)
    hour, minute, second = amount("hour"), amount("minute"), amount("second")
    hour = np.where(is_among("half", "a", "p"), hour % 12 + 12 * is_among("half", "p"), hour)
    clock = 3600 * hour + 60 * minute + second
    clock[(clock > 86_400) | (minute >= 60) | (second >= 61)] = np.nan
    offsets = (3600 * amount("hours") + 60 * amount("minutes")) * (1 - 2 * is_among("sign", "-"))
    has_zone = is_among("sign", "-", "+") | is_among("zone", "z", "utc", "gmt")
    offsets[~has_zone] = np.nan
    return Times(
        days[dates.indices.to_numpy()] + clock, offsets if has_zone.any() else None, day_first
    )


def _days(
    dates: list[str], name: str, day_first: bool | None, usual: bool | None
) -> tuple[Floats, bool | None]:
    """The start of each date, in the order of day and month that reads more of them."""
    if len(dates) > _MOST_DATES:
        return np.full(len(dates), np.nan), None
    read = {order: np.array([_date(each, order) for each in dates]) for order in (True, False)}
    if day_first is None and not np.array_equal(read[True], read[False], equal_nan=True):
        gain = np.isnan(read[False]).sum() - np.isnan(read[True]).sum()
        example = dates[np.nan_to_num(np.abs(read[True] - read[False])).argmax()]
        day_first = bool(gain > 0) if gain else True if "." in example else usual
        if day_first is None:
            raise InputError(
                f"The dates in {name!r}, such as {example!r}, could begin with the day or with "
                "the month. Set `day_first` to true or false."
            )
    return read[bool(day_first)], day_first


def _date(text: str, day_first: bool) -> float:
    words = " ".join(re.findall(r"\d+|\b(?!st|nd|rd|th)[a-z]{3}|(?<=\d)[a-z]{3}", text.lower()))
    if words.isdigit() and len(words) != 8:
        return np.nan
    order = "%d %m" if day_first else "%m %d"
    for layout in (f"{order} %Y", f"{order} %y", *_DATES):
        with suppress(ValueError):
            return (datetime.strptime(words, layout) - datetime(1970, 1, 1)).total_seconds()
    return np.nan
