"""`project`: checks and shapes its arguments, and calls the kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from optworkers._jit.first_call import interpret_small_calls
from optworkers._util.arrays import Floats
from optworkers.errors import InputError, did_you_mean
from optworkers.io.frames import as_floats
from optworkers.projection.derivatives import Derivatives, as_rows, with_batch
from optworkers.projection.faults import Faults
from optworkers.projection.kernels.active_set import FLAG_COUNT, MASKED
from optworkers.projection.kernels.forward import (
    DISTANCE,
    HAS_MASKS,
    NOTE_COUNT,
    TILE_COUNT,
    Options,
    project_rows,
)
from optworkers.projection.kernels.memory import BYTE, DOUBLE, empty_matrix
from optworkers.projection.kernels.simd import LANES, tile_memory
from optworkers.projection.kernels.threads import FEWEST_CELLS, in_chunks
from optworkers.projection.limits import NUMPY, Shape, gather_limits, gather_weights
from optworkers.projection.row_order import RowOrder
from optworkers.projection.tree import DECIMAL_SLACK, Tree

Method = Literal["greedy", "joint"]
OnInfeasible = Literal["raise", "nan"]
Bounds = ArrayLike | Mapping[str, ArrayLike] | None
METHODS = ("greedy", "joint")

_UNLABELLED = (type(None), str, np.ndarray)

# By the bytes of a proposal: the most units that it counts exactly, and a sum's relative error.
_PRECISIONS = {4: (2.0**24, 2.0**-22), 8: (1e12, DECIMAL_SLACK)}

interpret_small_calls(project_rows)


@dataclass(slots=True, eq=False)
class Projected:
    """Feasible allocations and their derivatives. Leading axes are those of the proposals."""

    allocation: NDArray[Any]  # (..., k)
    distance: Floats  # (...): L1, from the leaves' proposals
    derivatives: Derivatives = field(repr=False)

    def jacobian(self) -> NDArray[Any]:
        """(..., k + 1, k): the allocation's derivatives by each proposal, then by the total."""
        return self.derivatives.dense()

    def vjp(self, upstream: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
        """A loss's gradients by `y` and by the total, from its gradient by the allocation."""
        return self.derivatives.vjp(upstream)

    def vjp_bounds(self, upstream: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
        """Likewise by `low` and by `high`, each (..., nodes) in the order of `tree.names`."""
        return self.derivatives.vjp_bounds(upstream)


def project(
    y: ArrayLike,
    tree: Tree,
    total: ArrayLike | None = None,
    method: Method = "greedy",
    *,
    low: Bounds = None,
    high: Bounds = None,
    weights: Bounds = None,
    group_columns: bool = False,
    round: bool = False,
    on_infeasible: OnInfeasible = "raise",
) -> Projected:
    """Make proposals feasible: within every bound of the tree, and summing to the total.

    Args:
        y: Proposals, (..., k), in the order of `tree.leaf_names`; or a data frame, pandas row
            or dict, matched by name. Minus infinity holds a leaf at its minimum. float32 stays
            float32.
        tree: The bounds.
        total: One number, or one for each row. The default is the root's `equals`, or without
            that any total within the root's `min` and `max`.
        method: "greedy" shares out from the root down; "joint" finds the nearest point overall.
        low: Further lower bounds, (k,) or (..., k); or by name, on any leaves and groups. The
            tree's still hold.
        high: Further upper bounds, likewise.
        weights: How far each node moves beside its siblings: "proportional", or a positive number
            for each leaf, given as `low` is. A group weighs what its leaves do.
        group_columns: `y` goes on with a proposal for each of `tree.group_names`.
        round: Give whole numbers. The derivatives are those of the point before rounding.
        on_infeasible: "nan" leaves a row that cannot be projected NaN, with zero derivatives.

    Raises:
        InputError: An argument is unusable, or a row is; the message then names the row.
    """
    projector = projector_for(tree, method, group_columns, round, on_infeasible)
    index = None
    if not (type(y) is np.ndarray and low is high is None and type(weights) in _UNLABELLED):
        order = RowOrder()
        y, total, low, high, weights = order.of_call(y, total, low, high, weights)
        index = order.index
    y = as_floats(y, "y", projector.proposal_names)
    y = y.reshape(0, projector.width) if y.shape == (0,) else y  # an empty list of rows
    projector.check_shape(shape := y.shape)
    limits, ranged = projector.limits(shape[:-1], total, low, high)
    if weights is not None:
        weights = gather_weights(NUMPY, tree, shape[:-1], weights)
    projected = projector.project(y, limits, ranged, weights)
    if index is not None:
        projected.derivatives.index = index
    return projected


class Projector:
    """A tree and the options of `project`, checked against each other."""

    def __init__(
        self,
        tree: Tree,
        method: Method,
        group_columns: bool,
        round: bool,
        on_infeasible: OnInfeasible = "raise",
    ) -> None:
        if not isinstance(tree, Tree):
            raise InputError("`tree` must be a Tree: see Tree.from_json, from_dict and from_bounds")
        if method not in METHODS:
            hint = did_you_mean(str(method), METHODS)
            raise InputError(f"`method` must be 'greedy' or 'joint', not {method!r}.{hint}")
        if group_columns and method == "joint":
            raise InputError("`group_columns` needs the method 'greedy'")
        tree.check_method(method)
        if on_infeasible not in ("raise", "nan"):
            raise InputError(f"`on_infeasible` must be 'raise' or 'nan', not {on_infeasible!r}")
        self.on_infeasible = on_infeasible
        self.tree, self.method, self.joint = tree, method, method == "joint"
        self.group_columns, self.round = bool(group_columns), bool(round)
        self.proposal_names = tree.proposal_names(group_columns)
        self.width, self.leaves = len(self.proposal_names), len(tree.leaf_names)
        self._layout, self._nodes = tree.layout(self.round).packed(), len(tree.names)
        self._options = {
            (size, ranged): (self.joint, ranged, most_units * self.round, slack * (not round))
            for size, (most_units, slack) in _PRECISIONS.items()
            for ranged in (False, True)
        }

    def check_shape(self, shape: Shape) -> None:
        if not shape or shape[-1] != self.width:
            each = "leaf" if self.width == self.leaves else "leaf and each group"
            raise InputError(
                f"`y` has shape {tuple(shape)}, but its last axis must have {self.width} "
                f"proposals, one for each {each}"
            )

    def limits(self, batch: Shape, total: Any, low: Any, high: Any) -> tuple[Floats, bool]:
        total = self.tree.total if total is None else total
        if low is None and high is None and isinstance(total, (float, int)):
            return _total_for_all(total), False
        return gather_limits(NUMPY, self.tree, batch, total, low, high)

    def project(
        self, y: NDArray[Any], limits: Floats, ranged: bool, weights: Any = None
    ) -> Projected:
        projected, faults = self.attempt(y, limits, ranged, weights)
        if faults is not None and self.on_infeasible == "raise":
            row = int(np.flatnonzero(faults.codes)[0])
            index = tuple(map(int, np.unravel_index(row, projected.distance.shape or (1,))))
            raise InputError(f"row {index if len(index) > 1 else row}: {faults.message(row)}")
        return projected

    def attempt(
        self, y: NDArray[Any], limits: Floats, ranged: bool, weights: Any = None
    ) -> tuple[Projected, Faults | None]:
        """Project the rows that can be, and leave the others NaN. `weights` is None, or what
        `gather_weights` gives."""
        batch, nodes, proportional = y.shape[:-1], self._nodes, type(weights) is str
        options = self._options[y.itemsize, ranged]
        proposals = y if len(batch) == 1 else as_rows(y)
        if limits.shape != (1, 1):
            limits = _rows_of(limits, batch)
            limits = _inwards(limits) if self.round and limits.shape[1] > 1 else limits
        rows, count = len(proposals), limits.shape[1]
        allocation, notes = empty_matrix(rows, self.leaves, y.dtype), np.empty((rows, NOTE_COUNT))
        weighing = None
        if weights is not None:
            weights = None if proportional else _rows_of(weights, batch)
            distinct = rows if weights is None else len(weights)
            weighing = empty_matrix(distinct + -distinct % LANES, nodes, DOUBLE)
        memory = tile_memory(TILE_COUNT, nodes, count)
        matrices = proposals, limits, allocation, notes, weights, weighing
        for bounded in (None, True) if count == 1 else (True,):
            flags = np.empty((-(-rows // LANES), FLAG_COUNT if bounded else MASKED, nodes), BYTE)
            if rows * nodes < FEWEST_CELLS:
                outcome = project_rows(self._layout, options, bounded, flags, *matrices, memory)
            else:
                constants = self._layout, options, bounded
                outcome = max(in_chunks(project_rows, constants, memory, flags, *matrices))
            if outcome != HAS_MASKS:
                break
        distance = notes[:, DISTANCE]
        if len(batch) != 1:
            allocation, distance = with_batch(allocation, batch), with_batch(distance, batch)
        derivatives = Derivatives(
            self.tree, self.joint, self.width, flags, batch, y.dtype, weighing, proportional
        )
        projected = Projected(allocation, distance, derivatives)
        if not outcome:
            return projected, None
        return projected, Faults(self.tree, Options(*options), proposals, limits, weights, notes)


def _rows_of(values: Floats, batch: Shape) -> Floats:
    """One row for all, or one for each."""
    count = values.shape[-1]
    if values.size != count and values.shape[:-1] != batch:
        values = np.broadcast_to(values, (*batch, count))
    return np.ascontiguousarray(as_rows(values))


def _inwards(limits: Floats) -> Floats:
    total, lower, upper = np.split(limits, [1, 1 + limits.shape[1] // 2], axis=1)
    return np.hstack([total, np.ceil(lower), np.floor(upper)])


_cached_projector = lru_cache(maxsize=8)(Projector)


def projector_for(*options: Any) -> Projector:
    try:
        return _cached_projector(*options)
    except TypeError:  # an argument that cannot be hashed, and so is wrong: let it be named
        return Projector(*options)


@lru_cache
def _total_for_all(total: float) -> Floats:
    return np.array([[total]], np.float64)
