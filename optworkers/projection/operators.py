"""The projection and its Jacobian products as pure functions of arrays, for PyTorch and JAX.

A compiled or exported graph can hold no Python objects. So a projector travels as text, and the
active set as a byte for each node of each row. All arrays of a call share their leading axes.

With weights, the limits go on with a column for each node, and the allocation comes after such
columns. In `solve`, those hold the weights and the shifts. In the products, they hold pushes and
changes in the shifts (see `kernels.jacobian`). A change in a weight acts on all three functions as
a push, which gives derivatives of every order.
"""

import json
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optworkers.projection.derivatives import Derivatives, as_rows, with_batch
from optworkers.projection.limits import PROPORTIONAL
from optworkers.projection.projector import Projector
from optworkers.projection.tree import Tree

Array = NDArray[Any]


@lru_cache(maxsize=8)
def to_text(projector: Projector) -> str:
    options = projector.method, projector.group_columns, projector.round, projector.on_infeasible
    return json.dumps([projector.tree.to_dict(), *options], separators=(",", ":"))


@lru_cache(maxsize=32)
def from_text(text: str) -> Projector:
    tree, *options = json.loads(text)
    return Projector(Tree(tree), *options)


def is_weighted(limits: Any, nodes: int) -> bool:
    return limits.shape[-1] not in (1, 1 + 2 * nodes)


def result_width(limits: Any, text: str) -> int:
    tree = from_text(text).tree
    return len(tree.leaf_names) + len(tree.names) * is_weighted(limits, len(tree.names))


def solve(
    y: Array, limits: Array, text: str, ranged: bool, proportional: bool = False
) -> tuple[Array, Array]:
    """The allocation, and the codes of its active set."""
    projector = from_text(text)
    weights: Any = None
    tree, nodes = projector.tree, len(projector.tree.names)
    if is_weighted(limits, nodes):
        limits, weights = limits[..., :-nodes], limits[..., -nodes : projector.leaves - nodes]
        weights = PROPORTIONAL if proportional else weights.astype(np.float64)
    y, limits = np.ascontiguousarray(y), np.asarray(limits, np.float64)
    projected = projector.project(y, limits, ranged, weights)
    result, derivatives = projected.allocation, projected.derivatives
    if weights is not None:
        shifts = with_batch(derivatives.weighing_by_row().take(_parents(tree), 1), y.shape[:-1])
        result = np.concatenate([shifts, result], axis=-1, dtype=y.dtype)
    return result, with_batch(derivatives.codes(), y.shape[:-1])


def push_forward(codes: Array, y: Array, limits: Array, weights: Any = None, text: str = "") -> Any:
    """The tangent of the allocation, from those of the proposals and the limits."""
    tangent = _derivatives(codes, weights, text).push_forward(_rows(y), _rows(limits, np.float64))
    return with_batch(tangent, y.shape[:-1])


def pull_back(
    codes: Array, upstream: Array, weights: Any = None, text: str = "", limit_count: int = 1
) -> tuple[Array, Array]:
    """The gradients by the proposals and the limits, from that by the allocation."""
    by_y, by_limit = _derivatives(codes, weights, text).pull_back(_rows(upstream), limit_count)
    return with_batch(by_y, codes.shape[:-1]), with_batch(by_limit, codes.shape[:-1])


def pushes(codes: Any, result: Any, limits: Any) -> Any:
    """Each node's shift in a result, times its last column in limits or in changes of weights."""
    nodes = codes.shape[-1]
    return result[..., :nodes] * limits[..., -nodes:]


def as_pushes(concatenate: Any, codes: Any, result: Any, limits: Any) -> Any:
    """Turns changes in the weights into pushes, and gradients by pushes into those by weights."""
    return concatenate([limits[..., : -codes.shape[-1]], pushes(codes, result, limits)], -1)


def pushed_limits(concatenate: Any, codes: Any, limits: Any, result: Any, change: Any) -> Any:
    """The tangent of `push_forward`'s limits that also stands for a change in its weights."""
    nodes = codes.shape[-1]
    pushed = limits[..., -nodes:] + pushes(codes, result, change)
    return concatenate([limits[..., :-nodes], pushed], -1)


def pushed_upstream(concatenate: Any, codes: Any, upstream: Any, by_limit: Any, change: Any) -> Any:
    """Likewise that of `pull_back`'s upstream."""
    nodes = codes.shape[-1]
    by_shift = upstream[..., :nodes] + pushes(codes, change, by_limit)
    return concatenate([by_shift, upstream[..., nodes:]], -1)


def _derivatives(codes: Array, weights: Array | None, text: str) -> Derivatives:
    projector = from_text(text)
    found = Derivatives.from_codes(projector.tree, projector.joint, projector.width, _rows(codes))
    if weights is not None:
        found.set_weighing(as_rows(weights))
    return found


@lru_cache(maxsize=32)
def _parents(tree: Tree) -> Array:
    """For each node, its parent's place in `tree.names`. The root stands for its own."""
    return np.array([tree.positions[(node.parent or node).name] for node in tree.nodes])


def _rows(array: Array, dtype: Any = None) -> Array:
    return np.ascontiguousarray(as_rows(array), dtype)
