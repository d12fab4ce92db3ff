"""The cheapest change to a row that moves a ReLU network's prediction to a target.

Setting up: `settings` and `job` validate, `model` reads the network, and `order` and `features`
resolve them into one `problem`.
Each batch, in `explainer`: `reading` makes arrays, `targets` and `margins` make bands, `solver`
answers them by `search` or `milp`, and `messages` and `records` make the results.
Ways in: `workload` for the engine, and `in_memory` for `explain`.
Ways out: `results`, `explanations` and `report`, which share `views` and `findings`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optworkers.counterfactual.explanations import Explanations
    from optworkers.counterfactual.in_memory import explain
    from optworkers.counterfactual.job import CounterfactualJob
    from optworkers.counterfactual.model import load_model

__all__ = ["CounterfactualJob", "Explanations", "explain", "load_model"]

_HOMES = {
    "CounterfactualJob": "job",
    "Explanations": "explanations",
    "explain": "in_memory",
    "load_model": "model",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that reading a job or its results does not load the solvers."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
