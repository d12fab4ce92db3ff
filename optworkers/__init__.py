"""Batch optimization on Ray: counterfactuals, projections and anomaly weight search."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from optworkers.errors import InputError, RunStoppedError

if TYPE_CHECKING:
    from optworkers.engine.driver import run
    from optworkers.job import load_job
    from optworkers.results import open_results

__version__ = "0.1.0"
__all__ = ["InputError", "RunStoppedError", "load_job", "open_results", "run"]

_HOMES = {"load_job": "job", "open_results": "results", "run": "engine.driver"}


def __getattr__(name: str) -> Any:
    """Import on first use, which keeps `import optworkers` and `--help` quick."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
