"""Tells the user how far a run is: a live bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, Self

from optworkers._util.wording import counted, counts_in_words, duration_in_words

FIRST_LINE_SECONDS = 2.0  # the pause between plain lines grows from here
LONGEST_LINE_SECONDS = 30.0
RATE_WINDOW_SECONDS = 60.0
SOLVING = "Solving"  # the activity whose units are input rows


class Progress:
    """Keeps the latest figures and shows nothing."""

    def __init__(self) -> None:
        self.latest: dict[str, Any] = {"activity": "Starting", "done": 0, "total": 0, "counts": {}}
        self.advanced_at = time.monotonic()
        self._history: deque[tuple[float, int]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def update(
        self,
        activity: str,
        done: int = 0,
        total: int = 0,
        counts: Mapping[str, int] | None = None,
        workers: int | None = None,
    ) -> None:
        if activity != self.latest["activity"]:
            self._history.clear()
        if (activity, done) != (self.latest["activity"], self.latest["done"]):
            self.advanced_at = time.monotonic()
        rate = self._rate(done)
        self.latest = {
            "activity": activity,
            "done": done,
            "total": total,
            "per_second": rate,
            "seconds_left": (total - done) / rate if rate else None,
            "workers": workers,
            "counts": dict(counts or {}),
        }
        self._show()

    def _rate(self, done: int) -> float | None:
        now, history = time.monotonic(), self._history
        if not history or now - history[-1][0] > 0.5:
            history.append((now, done))
        while len(history) > 2 and now - history[0][0] > RATE_WINDOW_SECONDS:
            history.popleft()
        then, done_then = history[0]
        return (done - done_then) / (now - then) if done > done_then and now > then else None

    def _show(self) -> None:
        pass


class _Lines(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._last_line = time.monotonic()
        self._pause = FIRST_LINE_SECONDS

    def _show(self) -> None:
        if time.monotonic() - self._last_line >= self._pause:
            self._last_line = time.monotonic()
            self._pause = min(1.2 * self._pause, LONGEST_LINE_SECONDS)
            parts = progress_in_words(self.latest), counts_in_words(self.latest["counts"])
            print("; ".join(filter(None, parts)), file=sys.stderr, flush=True)


class _Bar(Progress):
    def __enter__(self) -> Self:
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True)
        self._live = Live(console=console, get_renderable=self._draw, transient=True)
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def _draw(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        latest = self.latest
        bar = ProgressBar(latest["total"] or None, latest["done"], width=20)
        counts = counts_in_words(latest["counts"])
        grid = Table.grid(padding=(0, 1))
        grid.add_row(bar, Text(progress_in_words(latest)))
        grid.add_row("", Text(counts, style="dim"))
        return grid


def make_progress(visible: bool) -> Progress:
    if not visible:
        return Progress()
    return _Bar() if sys.stderr.isatty() else _Lines()


def progress_in_words(latest: Mapping[str, Any]) -> str:
    if not latest["total"]:
        return latest["activity"]
    words = [f"{latest['activity']}: {latest['done']:,} of {latest['total']:,}"]
    if rate := latest["per_second"]:
        words.append(f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s")
        words.append(f"{duration_in_words(latest['seconds_left'])} left")
    if (workers := latest["workers"]) is not None:
        words.append(counted(workers, "worker") if workers else "waiting for workers")
    return ", ".join(words)
