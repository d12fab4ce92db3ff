"""Charts with axes, as inline SVG. They hold numbers and our own words, never users' text."""

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from optworkers._util.arrays import Floats
from optworkers.report.page import Card, Colour, amount
from optworkers.report.tallies import Sample

FEWEST_BINS, MOST_BINS = 10, 40
MOST_POINTS = 400  # of one line
# A drawing scales with its card, and its text with it. So each chart is drawn in several sizes, and
# the style sheet shows the one that fits.
INCHES = {"small": (3.8, 2.7), "medium": (6.2, 3.0), "large": (13.2, 2.6)}
TICK_CHARACTERS_PER_INCH = 8
ROUND_STEPS = [1, 2, 5, 10]
FAINT_INK = "#5d6878"
STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": Colour.GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": FAINT_INK,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.color": "#e8ecf2",
    "svg.fonttype": "none",
    "xtick.color": Colour.GREY,
    "xtick.labelcolor": FAINT_INK,
    "ytick.labelcolor": FAINT_INK,
    "ytick.left": False,
}


class Series(NamedTuple):
    x: Floats
    y: Floats
    colour: Colour


def histogram(sample: Sample, label: str) -> Axes | None:
    """A sample's distribution, if it has one. A far tail is gathered in the last bar."""
    if sample.count < 2:
        return None
    values, median = sample.values, sample.quantile(0.5)
    top = sample.quantile(0.995)
    has_tail = values.max() > 2 * top > 2 * values.min()
    with _chart(label + f"\n(last bar: {amount(top)} and above)" * bool(has_tail), "Rows") as axes:
        shown = np.minimum(values, top) if has_tail else values
        _bins(axes, shown, _edges(shown), sample.weight, Colour.BLUE)
        _mark(axes, median, f"median {amount(median)}")
        return axes


def split_histogram(sample: Sample, threshold: float, label: str) -> Axes:
    """Values on each side of a threshold, with counts on a log scale so that the tail shows."""
    values = sample.values
    # A few extreme values would else squeeze all the others into one bar.
    reach = 4 * abs(threshold - sample.quantile(0.5)) or np.inf
    low, high = sample.quantile(0.5) - reach, threshold + reach
    is_cut = values.max() > high or values.min() < low
    shown = np.clip(values, low, high)
    edges = _edges(np.append(shown, threshold))
    step = edges[1] - edges[0]
    edges = np.append(edges, edges[-1] + step) - (edges[0] - threshold) % step
    with _chart(label + "\n(the end bars hold all beyond them)" * bool(is_cut), "Rows") as axes:
        _bins(axes, shown[values <= threshold], edges, sample.weight, Colour.SKY)
        _bins(axes, shown[values > threshold], edges, sample.weight, Colour.RED)
        axes.set_yscale("log")
        axes.set_ylim(bottom=0.6 * sample.weight)
        axes.yaxis.set(major_formatter=FuncFormatter(_tick), minor_locator=NullLocator())
        _mark(axes, threshold, f"threshold {amount(threshold)}")
        return axes


def columns(counts: Mapping[int, int], label: str) -> Axes | None:
    """How many rows have each whole number, if there are several rows."""
    if sum(counts.values()) < 2:
        return None
    with _chart(label, "Rows") as axes:
        least, most = min(counts), max(counts)
        step = (most - least) // MOST_BINS + 1
        heights = np.bincount([(key - least) // step for key in counts], list(counts.values()))
        middles = least + (step - 1) / 2 + step * np.arange(len(heights))
        axes.bar(middles, heights, width=0.8 * step, color=Colour.BLUE)
        axes.set_xlim(least - 0.8 * step, max(most, least + 2) + 0.8 * step)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=ROUND_STEPS))
        return axes


def progress_lines(lines: Iterable[Series], baseline: float | None, across: str, up: str) -> Axes:
    """Rising steps, with a dashed level to compare them to."""
    with _chart(across, up) as axes:
        for line in lines:
            turns = np.diff(line.y, prepend=-np.inf) > 0
            turns[-1] = True
            steps = _thinned(line._replace(x=line.x[turns], y=line.y[turns]))
            axes.step(*steps, where="post", color=line.colour, alpha=0.8, linewidth=1.5)
        if baseline is not None:
            axes.axhline(baseline, color=Colour.INK, linestyle="--", linewidth=1)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.8g}"))
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter=FuncFormatter(_tick), minor_locator=NullLocator())
        return axes


def share_curve(line: Series, point: tuple[float, float], across: str, up: str) -> Axes:
    """One share against another, with a point picked out."""
    with _chart(across, up) as axes:
        axes.plot(*_thinned(line), color=line.colour, linewidth=2)
        axes.plot(*point, "o", color=Colour.RED, markersize=8, clip_on=False)
        axes.set(xlim=(0, 1.01), ylim=(0, 1.03))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        return axes


@contextmanager
def _chart(across: str, up: str) -> Iterator[Axes]:
    with style.context(["default", STYLE]):
        axes = Figure(layout="constrained").subplots()
        axes.set(xlabel=across, ylabel=up)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(_tick))
        yield axes


def _tick(value: float, _: int) -> str:
    return f"{round(value, 12) + 0.0:,.10g}"


def _edges(values: Floats) -> Floats:
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * abs(high):
        half_width = abs(high) / 2 or 0.5
        low, high = low - half_width, high + half_width
    return np.linspace(low, high, min(max(int(2 * len(values) ** 0.5), FEWEST_BINS), MOST_BINS) + 1)


def _bins(axes: Axes, values: Floats, edges: Floats, weight: float, colour: Colour) -> None:
    heights = weight * np.histogram(values, edges)[0]
    filled = heights > 0
    middles, width = (edges[:-1] + edges[1:]) / 2, 0.88 * (edges[1] - edges[0])
    axes.bar(middles[filled], heights[filled], width, color=colour)
    axes.set_xlim(edges[0] - width, edges[-1] + width)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=ROUND_STEPS))


def _mark(axes: Axes, position: float, text: str) -> None:
    axes.axvline(position, color=Colour.INK, linestyle="--", linewidth=1)
    transform = axes.get_xaxis_transform()
    axes.text(position, 1.04, text, transform=transform, ha="center", color=Colour.INK)


def _thinned(line: Series) -> tuple[Floats, Floats]:
    kept = np.unique(np.linspace(0, len(line.x) - 1, MOST_POINTS).astype(np.int64))
    return line.x[kept], line.y[kept]


def to_svgs(card: Card) -> dict[str, str]:
    """A card's chart in each size at which it may be shown."""
    return {size: _to_svg(card, size) for size in INCHES if card.wide or size != "large"}


def _to_svg(card: Card, size: str) -> str:
    figure = card.chart.get_figure(root=True) if card.chart else None
    assert card.chart and figure
    figure.set_size_inches(INCHES[size])
    if isinstance(locator := card.chart.xaxis.get_major_locator(), MaxNLocator):
        longest = max(len(_tick(at, 0)) for at in locator())
        bins = INCHES[size][0] * TICK_CHARACTERS_PER_INCH // (longest + 1)
        locator.set_params(nbins=int(np.clip(bins, 2, 9)), steps=ROUND_STEPS)
    file = io.StringIO()
    # The salt keeps ids apart: a drawing cannot borrow a clipping path from one that is hidden.
    with style.context(["default", STYLE, {"svg.hashsalt": card.title + size}]):
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=no_metadata)
    text = file.getvalue()
    return text[text.index("<svg") :]
