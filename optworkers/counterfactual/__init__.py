"""The cheapest change to a row that moves a ReLU network's prediction to a target.

`job` validates a job file, `model` reads the network, and `definition` resolves both into one
`problem`. `answering` takes each batch from cells to records, by way of `solver`, which calls
`search` or `milp`. The ways in are `workload` for the engine and `in_memory` for `explain`.
The ways out are `results` and `report`, on top of `analysis`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optworkers.counterfactual.in_memory.explain import explain
    from optworkers.counterfactual.in_memory.explanations import Explanations
    from optworkers.counterfactual.job import CounterfactualJob
    from optworkers.counterfactual.model import load_model

__all__ = ["CounterfactualJob", "Explanations", "explain", "load_model"]

_HOMES = {
    "CounterfactualJob": "job",
    "Explanations": "in_memory.explanations",
    "explain": "in_memory.explain",
    "load_model": "model",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that reading a job or its results does not load the solvers."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
