"""One self-contained HTML page about a run. Each kind's `report` module says what goes on it."""

from optworkers.report.render import write_report

__all__ = ["write_report"]
