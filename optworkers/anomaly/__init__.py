"""Anomaly weight search: which weights and threshold turn log-likelihoods into good alerts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optworkers.anomaly.fitness import Fitness
    from optworkers.anomaly.scoring import score
    from optworkers.anomaly.settings import Settings
    from optworkers.anomaly.tuning import tune

__all__ = ["Fitness", "Settings", "score", "tune"]

_HOMES = {"Fitness": "fitness", "Settings": "settings", "score": "scoring", "tune": "tuning"}


def __getattr__(name: str) -> Any:
    # Reading a job or its results should not pay for importing numba.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
