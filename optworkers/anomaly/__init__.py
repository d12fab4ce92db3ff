"""Anomaly weight search: which weights and threshold turn log-likelihoods into good alerts."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optworkers.anomaly.fitness import Fitness

__all__ = ["Fitness"]


def __getattr__(name: str) -> Any:
    # Reading a job or its results should not pay for importing numba.
    if name == "Fitness":
        from optworkers.anomaly.fitness import Fitness

        return Fitness
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
