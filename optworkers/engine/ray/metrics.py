"""A run's progress as Ray metrics, which Prometheus collects along with Ray's own."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ray.util.metrics import Gauge

from optworkers.engine.progress import SOLVING, Progress

PAUSE_SECONDS = 1.0


@contextmanager
def publishing_metrics(run: str, progress: Progress) -> Iterator[None]:
    """From a thread, so that the figures go on while the driver is stuck."""
    rows = Gauge("optworkers_rows", "Input rows that are answered.", ("run", "status"))
    rate = Gauge("optworkers_rows_per_second", "Over the last minute.", ("run",))
    stall = Gauge("optworkers_seconds_since_progress", "Since any work was done.", ("run",))
    ended = threading.Event()

    def publish() -> None:
        while not ended.wait(PAUSE_SECONDS):
            latest = progress.latest
            for status, count in latest["counts"].items():
                rows.set(count, {"run": run, "status": status})
            rate.set((latest["activity"] == SOLVING and latest["per_second"]) or 0, {"run": run})
            stall.set(time.monotonic() - progress.advanced_at, {"run": run})

    publisher = threading.Thread(target=publish, daemon=True)
    publisher.start()
    try:
        yield
    finally:
        ended.set()
        publisher.join()
