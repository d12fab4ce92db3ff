"""What a report is made of. All of its text is plain, and is escaped when the page is rendered."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from markupsafe import Markup, escape
from matplotlib.axes import Axes

from optworkers._util.arrays import Floats
from optworkers._util.wording import counted

MOST_LEADING_FINDINGS = 4  # the others close the page
MOST_TABLE_ROWS = 500  # a long table scrolls within its card

_DIRECTION_CONTROLS = re.compile("[\u202a-\u202e\u2066-\u2069]")
_RIGHT_TO_LEFT = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"
_MARKED = re.compile(
    "\u2068(?P<name>[^\u2069]*)\u2069"
    "|`(?P<code>[^`\u2068]+)`"
    rf"|(?P<words>[{_RIGHT_TO_LEFT}](?:[ _\d-]*[{_RIGHT_TO_LEFT}])*)"
)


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
    remark: str = ""


class Tags(NamedTuple):
    """A table cell of named items, such as the changes of one answer."""

    items: Sequence[tuple[str, str]]


class Plot(NamedTuple):
    """A table cell with a small line chart, in coordinates from 0 to 100."""

    paths: Sequence[tuple[str, Colour]]
    band: tuple[float, float]  # a stretch to shade
    caption: str


class Number(str):
    """A table cell that lines up on the right."""


class Sentence(str):
    """A table cell of prose. A plain `str` cell is a name, and takes its own direction."""


Cell = str | Number | Sentence | Bar | Tags | Plot


@dataclass
class Card:
    """A titled chart, a table, or both."""

    title: str
    note: str = ""
    chart: Axes | None = None
    header: Sequence[str] = ()
    rows: Sequence[Sequence[Cell]] = ()
    total_rows: int = 0  # if there are more than the table holds
    selection: str = ""  # which of them it holds
    legend: dict[str, Colour] = field(default_factory=dict)
    wide: bool = False
    findings: Sequence[str] = ()


class Measure(NamedTuple):
    """Something that `--by` compares among groups."""

    heading: str
    subject: str  # starts a sentence
    scope: str  # the rows that it applies to
    columns: Sequence[str]  # the result columns that `values` reads
    values: Callable[[pa.RecordBatch], Floats]  # one for each record; NaN where it does not apply
    is_share: bool = False  # the values are 0 or 1
    colour: Colour = Colour.BLUE


@dataclass
class Page:
    headline: str
    findings: list[str] = field(default_factory=list)  # those that matter most come first
    figures: list[Figure] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)
    measures: Sequence[Measure] = ()
    left_out: Sequence[str] = ()  # statuses that the page ignores, beside those of all kinds
    premise: str = ""  # what was asked, which the headline answers


def isolated(name: str) -> str:
    """Marks a user's text in a sentence, so that its direction cannot reorder what is around it."""
    return f"\u2068{_DIRECTION_CONTROLS.sub('', name)}\u2069"


def to_html(sentence: str) -> Markup:
    """Escapes text, and sets apart `code`, isolated names and any other right-to-left words."""

    def tagged(match: re.Match[str]) -> str:
        if match["code"]:
            return f"<code>{_MARKED.sub(tagged, match['code'])}</code>"
        return f"<bdi>{match['name'] or match['words'] or ''}</bdi>"

    return Markup(_DIRECTION_CONTROLS.sub("", _MARKED.sub(tagged, escape(sentence))))


def all_of(count: int, noun: str) -> str:
    """To follow "the": "12 rows", or "only row"."""
    return f"only {noun}" if count == 1 else counted(count, noun)


def amount(value: float) -> Number:
    """Three digits, or all of a large number's whole digits."""
    return Number(f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value + 0.0:.3g}")


def exact(value: float, separator: str = ",") -> Number:
    """With every digit that it takes to read back the same number."""
    return Number(f"{float(value) + 0.0:{separator}}".removesuffix(".0"))


def percent(share: float) -> Number:
    """Never rounds to all or nothing."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return Number("<0.1%" if share < 0.5 else ">99.9%")
    return Number(f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}")


def plot(
    x: Floats, lines: Mapping[Colour, Floats], band: tuple[float, float], caption: str
) -> Plot:
    """Lines over the same `x`, which break at NaN."""
    ys = np.array(list(lines.values()))
    across, up = (
        (each.min(initial=np.inf), each.max(initial=-np.inf))
        for each in (np.append(x, band), ys[np.isfinite(ys)])
    )
    up = (up[0] - 1, up[1] + 1) if up[0] == up[1] else up  # a flat line runs through the middle
    paths = []
    for colour, y in lines.items():
        shown = np.flatnonzero(np.isfinite(y))
        moves = np.where(np.diff(shown, prepend=-2) > 1, "M", "L")
        points = zip(
            moves,
            np.interp(x[shown], across, (0, 100)),
            np.interp(y[shown], up, (96, 4)),
            strict=True,
        )
        paths.append(
            ("".join(f"{move}{right:.1f} {down:.1f}" for move, right, down in points), colour)
        )
    start, end = np.interp(band, across, (0, 100))
    return Plot(paths, (start - 0.6, end + 0.6), caption)


def share_bar(share: float, colour: Colour = Colour.BLUE) -> Bar:
    return Bar([(share, colour)], percent(share))
