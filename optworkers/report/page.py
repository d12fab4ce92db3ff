"""What a report is made of. All of its text is plain, and is escaped when the page is rendered."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from matplotlib.axes import Axes

MOST_TABLE_ROWS = 500  # a long table scrolls within its card


class Colour(StrEnum):
    """Told apart by lightness as well as hue."""

    BLUE = "#2f6fdb"
    SKY = "#8fb8f2"
    TEAL = "#1b9e8a"
    AMBER = "#ee9b2e"
    RED = "#cf4a4a"
    PURPLE = "#8a63c9"
    GREY = "#aab3c0"
    INK = "#1c2533"


class Figure(NamedTuple):
    """A large number at the top of the page."""

    value: str
    label: str


class Bar(NamedTuple):
    """A table cell drawn as a bar of coloured parts, each a share of the cell's width."""

    parts: Sequence[tuple[float, Colour]]
    text: str
    mark: float | None = None  # a line across the bar, for comparison


class Tags(NamedTuple):
    """A table cell of named items, such as the changes of one answer."""

    items: Sequence[tuple[str, str]]


class Number(str):
    """A table cell that lines up on the right."""


Cell = str | Number | Bar | Tags


@dataclass
class Card:
    """A titled chart, a table, or both."""

    title: str
    note: str = ""
    chart: Axes | None = None
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Cell]] = ()
    legend: dict[str, Colour] = field(default_factory=dict)
    wide: bool = False


@dataclass
class Page:
    headline: str
    findings: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)


def amount(value: float) -> Number:
    """Three digits, or all of a large number's whole digits."""
    return Number(f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value + 0.0:.3g}")


def percent(share: float) -> Number:
    """Never rounds to all or nothing."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return Number("<0.1%" if share < 0.5 else ">99.9%")
    return Number(f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}")


def share_bar(share: float, colour: Colour = Colour.BLUE) -> Bar:
    return Bar([(share, colour)], percent(share))
