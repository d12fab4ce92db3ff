"""Projection onto constraint trees, with exact derivatives."""

from typing import TYPE_CHECKING, Any

from optworkers.projection.tree import Tree

if TYPE_CHECKING:
    from optworkers.projection.projector import Projected, project

__all__ = ["Projected", "Tree", "project"]


def __getattr__(name: str) -> Any:
    """Import the kernels on first use: checking a job or reading its results needs none."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from optworkers.projection import projector

    return getattr(projector, name)
