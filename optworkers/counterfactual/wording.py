"""Numbers, lists and answers as people read them."""

from collections.abc import Iterable, Mapping
from typing import Any

MOST_LISTED = 8


def number(value: float, unlike: float | None = None) -> str:
    """Six digits and no exponent for everyday sizes; more digits to tell it from `unlike`."""
    digits = max(6, len(f"{abs(value):.0f}")) if abs(value) < 1e15 else 6
    while (
        unlike is not None and value != unlike and f"{value:.{digits}g}" == f"{unlike:.{digits}g}"
    ):
        digits += 1
    return f"{value + 0.0:.{digits}g}"


def listed(items: Iterable[str], separator: str = ", ") -> str:
    """The items in a line; of a long list, only its ends."""
    items = list(items)
    if len(items) > MOST_LISTED:
        items = [*items[: MOST_LISTED - 2], "...", items[-1]]
    return separator.join(items)


def change_in_words(change: Mapping[str, Any]) -> str:
    """One item of `changes`, as in `age 31 -> 34`."""
    if change["after_level"] is not None:
        return f"{change['feature']} {change['before_level']} -> {change['after_level']}"
    before, after = change["before"], change["after"]
    return f"{change['feature']} {number(before, after)} -> {number(after, before)}"
