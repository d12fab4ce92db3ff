"""Numbers and lists as messages word them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

MOST_LISTED = 8

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With the codes that would steer a terminal spelt out."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def number(value: float, unlike: float | None = None) -> str:
    """Six digits and no exponent for everyday sizes; more digits to tell it from `unlike`."""
    digits = max(6, len(f"{abs(value):.0f}")) if abs(value) < 1e15 else 6
    while (
        unlike is not None and value != unlike and f"{value:.{digits}g}" == f"{unlike:.{digits}g}"
    ):
        digits += 1
    return f"{value + 0.0:.{digits}g}"


def listed(items: Iterable[str], separator: str = ", ", most: int = MOST_LISTED) -> str:
    """The items in a line; of a long list, only its ends."""
    items = list(items)
    if len(items) > most:
        items = [*items[: most - 2], "...", items[-1]]
    return separator.join(items)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counts_in_words(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in Counter(counts).most_common())


def span_in_words(seconds: float) -> str:
    """In one unit, as in "15 min" or "3.5 days"."""
    units = ((2 * 86_400, 86_400, "days"), (3570, 3600, "h"), (59.5, 60, "min"), (0, 1, "s"))
    size, unit = next((size, unit) for least, size, unit in units if seconds >= least)
    return f"{number(float(f'{seconds / size:.3g}'))} {unit}"


def duration_in_words(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60:,} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
