"""Batch optimization on Ray: counterfactuals, projections and anomaly weight search."""

from typing import TYPE_CHECKING

from optworkers.errors import InputError, RunStoppedError
from optworkers.lazy import on_first_use

if TYPE_CHECKING:
    from optworkers.engine.driver import run
    from optworkers.job import load_job
    from optworkers.results import open_results

__version__ = "0.1.0"
__all__ = ["InputError", "RunStoppedError", "load_job", "open_results", "run"]

__getattr__ = on_first_use(__name__, load_job="job", open_results="results", run="engine.driver")
