"""Batch optimization on Ray: counterfactuals, projections and anomaly weight search."""

import os
from typing import TYPE_CHECKING

from optworkers._util.lazy import on_first_use
from optworkers.errors import InputError, RunStoppedError

if TYPE_CHECKING:
    from optworkers.engine.driver import run
    from optworkers.jobs.schema import load_job
    from optworkers.runs.results import open_results

# Otherwise onnxruntime reports to its maker, and leaves a device id in the home folder. It is set
# here so that it precedes that import in every process, Ray's workers included.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__all__ = ["InputError", "RunStoppedError", "load_job", "open_results", "run"]

__getattr__ = on_first_use(
    __name__, load_job="jobs.schema", open_results="runs.results", run="engine.driver"
)
