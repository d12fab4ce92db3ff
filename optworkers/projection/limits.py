"""Gathers a call's total, bounds and weights into the rows that kernels take.

Each array library does so with its own functions, so that it can differentiate through them.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.errors import InputError, did_you_mean
from optworkers.io.frames import as_doubles, labelled_columns
from optworkers.projection.kernels.memory import DOUBLE, empty_matrix
from optworkers.projection.tree import Tree

PROPORTIONAL = "proportional"

Shape = tuple[int, ...]
Block = tuple[Any, int]  # a number or an array, and how many columns it is to fill


class Library(NamedTuple):
    array: type[Any]
    convert: Callable[[Any, str], Any]  # a caller's values, and their name, to an array of doubles
    join: Callable[[Shape, list[Block]], Any]  # broadcasts blocks and sets them side by side

    @classmethod
    def of(cls, module: Any, array: type, convert: Callable[[Any, str], Any]) -> "Library":
        def join(batch: Shape, blocks: list[Block]) -> Any:
            arrays = [
                module.broadcast_to(convert(values, "limits"), (*batch, width))
                for values, width in blocks
                if width
            ]
            return module.concatenate(arrays, axis=-1)

        return cls(array, convert, join)


def _join_in_place(batch: Shape, blocks: list[Block]) -> Floats:
    """Faster on a small batch than broadcasting and concatenating."""
    limits, start = empty_matrix(math.prod(batch), sum(width for _, width in blocks), DOUBLE), 0
    limits = limits.reshape(*batch, limits.shape[1])
    for values, width in blocks:
        limits[..., start : start + width] = values
        start += width
    return limits


NUMPY = Library(np.ndarray, as_doubles, _join_in_place)


def gather_limits(
    library: Library, tree: Tree, batch: Shape, total: Any, low: Any, high: Any
) -> tuple[Any, bool]:
    """The limits, whose leading axes broadcast to `batch`, and whether the total is a range."""
    if isinstance(total, tuple) and len(total) == 2:
        raise InputError(
            "`total` is a pair, which could be a range or two rows' totals. For a range, bound the "
            f"root, {tree.names[-1]!r}, in `low` and `high`. For rows, pass a list."
        )
    blocks, bounds_root = [], False
    if low is not None or high is not None:
        lower, low_has_root = _bounds(library, tree, batch, low, "low", -math.inf)
        upper, high_has_root = _bounds(library, tree, batch, high, "high", math.inf)
        blocks, bounds_root = lower + upper, low_has_root or high_has_root
    total = tree.total if total is None else total
    if total is None and not (bounds_root or tree.is_ranged):
        raise InputError(
            "there is no total: pass `total`, or give the tree's root an `equals` or a `max`"
        )
    totals = _column(library, batch, 0.0 if total is None else total, "total")
    if not blocks:
        return totals, total is None
    return _joined(library, batch, [(totals, 1), *blocks]), total is None


def gather_weights(library: Library, tree: Tree, batch: Shape, given: Any) -> Any:
    """`PROPORTIONAL`, or a weight for each leaf in an array whose leading axes fit `batch`."""
    if isinstance(given, str):
        if given != PROPORTIONAL:
            raise InputError(f"`weights` must be {PROPORTIONAL!r} or numbers, not {given!r}")
        return given
    leaves = len(tree.leaf_names)
    if isinstance(given, library.array) and given.shape in ((leaves,), (*batch, leaves)):
        return library.convert(given, "weights")
    return _joined(library, batch, _bounds(library, tree, batch, given, "weights", 1.0)[0])


def with_weights(
    module: Any, add_at: Any, tree: Tree, ancestry: Any, y: Any, limits: Any, weights: Any
) -> Any:
    """The limits, and after them every node's weight, so that a library can differentiate by it."""
    leaves = len(tree.leaf_names)
    y = y[..., :leaves]
    if isinstance(weights, str):  # a size's derivative at 0 is 0
        weights = module.where(y > 0, y, module.where((y < 0) & (y > -math.inf), -y, 0))
    weights = module.broadcast_to(weights, y.shape)
    sums = add_at(weights[..., ancestry[0]], ancestry[1] - leaves, len(tree.names) - leaves)
    return module.concatenate([limits, weights, sums], axis=-1)


def _joined(library: Library, batch: Shape, blocks: list[Block]) -> Any:
    by_row = any(not isinstance(values, float) and values.ndim > 1 for values, _ in blocks)
    return library.join(batch if by_row else (), blocks)


def _bounds(
    library: Library, tree: Tree, batch: Shape, given: Any, argument: str, no_limit: float
) -> tuple[list[Block], bool]:
    """Blocks that make up a bound for every node, and whether the root's was given. Weights are
    given in the same way, but only for leaves."""
    names = tree.leaf_names if argument == "weights" else tree.names
    nodes, leaves = len(names), len(tree.leaf_names)
    if given is None:
        return [(no_limit, nodes)], False
    columns = None if isinstance(given, np.ndarray) else labelled_columns(given, tree.leaf_names)
    if columns is not None:
        _refuse_strays(tree, columns, argument, isinstance(given, Mapping))
        for name in tree.names[nodes:]:
            if name in columns:
                raise InputError(
                    f"`weights` has the group {name!r}, which weighs what its leaves do"
                )
        blocks: list[Block] = []
        gap = 0
        for name in names:
            if name in columns:
                blocks += [(no_limit, gap)] if gap else []
                blocks.append((_column(library, batch, columns[name], f"{argument}[{name!r}]"), 1))
            gap = 0 if name in columns else gap + 1
        return [*blocks, (no_limit, gap)], gap == 0
    values = library.convert(given, argument)
    shape = tuple(values.shape)
    width = leaves if shape[-1:] in ((), (1,)) else shape[-1]
    if width not in (leaves, max(nodes - 1, leaves), nodes) or not _fits(shape[:-1], batch):
        groups = ", and may go on with each group and then the root" * (nodes > leaves)
        raise InputError(
            f"`{argument}` has shape {shape}, which does not fit {(*batch, leaves)}. Its last axis "
            f"must have a number for each leaf{groups}."
        )
    return [(values, width), (no_limit, nodes - width)], width == nodes


def _refuse_strays(tree: Tree, columns: dict[str, Any], argument: str, is_mapping: bool) -> None:
    """A table that bounds every leaf may have other columns, unless one looks like a group's."""
    strays = [label for label in columns if label not in tree.positions]
    if not strays:
        return
    unbounded = [name for name in tree.names if name not in columns]
    may_describe = not is_mapping and all(name in columns for name in tree.leaf_names)
    for label in strays:
        if (hint := did_you_mean(label, unbounded)) or not may_describe:
            raise InputError(f"`{argument}` has {label!r}, which is no node of the tree.{hint}")


def _column(library: Library, batch: Shape, given: Any, argument: str) -> Any:
    """One number, or one for each row, with a last axis of length 1."""
    values = library.convert(given, argument)
    shape = tuple(values.shape)
    if shape in ((), batch) or _fits(shape, batch):
        return values[..., None]
    if shape == (*batch, 1):
        return values
    if math.prod(shape) == 1:
        return values.reshape(1)
    raise InputError(f"`{argument}` has shape {shape}, which does not fit {batch}")


def _fits(shape: Shape, batch: Shape) -> bool:
    sizes = zip(shape[::-1], batch[::-1], strict=False)
    return len(shape) <= len(batch) and all(own == size or own == 1 for own, size in sizes)
