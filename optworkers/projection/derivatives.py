"""Compact Jacobians, and what can be made of them."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from optworkers._jit.first_call import interpret_small_calls
from optworkers._util.arrays import Flags, Floats
from optworkers._util.machine import node_memory
from optworkers.errors import InputError
from optworkers.io.frames import as_floats
from optworkers.projection.kernels.active_set import (
    AT_LOWER,
    FLAG_COUNT,
    FOLLOWS,
    FREE,
    MASKED,
    Bits,
    from_codes,
    to_codes,
)
from optworkers.projection.kernels.jacobian import TILE_COUNT, dense_jacobians, multiply
from optworkers.projection.kernels.memory import DOUBLE, empty_matrix
from optworkers.projection.kernels.simd import LANES, tile_memory
from optworkers.projection.kernels.threads import FEWEST_CELLS, in_chunks
from optworkers.projection.row_order import RowOrder

if TYPE_CHECKING:
    from optworkers.projection.tree import Tree

# How results spell a node's first three flags: held; moved by proposals only, by the total only,
# or freely by both; masked.
_LETTERS = b"hptfm"
_TO_LETTER = bytes(_LETTERS[min(code % (1 << AT_LOWER), 1 << MASKED)] for code in range(256))
_FROM_LETTER = bytes.maketrans(_LETTERS, bytes(range(len(_LETTERS))))

interpret_small_calls(multiply, dense_jacobians, to_codes, from_codes)


@dataclass(slots=True, eq=False)
class Derivatives:
    """The derivatives of a batch of allocations by their proposals, totals and bounds."""

    tree: "Tree"
    joint: bool
    proposals: int
    active_set: Bits
    batch_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    weighing: Floats | None = None  # see `kernels.weights`
    proportional: bool = False  # the weights are the proposals
    index: Any = None  # the rows' labels, if pandas gave any

    @property
    def free(self) -> Flags:
        """(..., nodes but the root): whether a node lies strictly inside its range."""
        return self._unpacked(FREE)

    @property
    def follows(self) -> Flags:
        """(..., nodes but the root): whether a node takes part of a change in the total."""
        return self._unpacked(FOLLOWS)

    def vjp(self, upstream: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
        """The gradients by the proposals and by the totals, given that by the allocations."""
        by_proposal, by_total = self.pull_back(self._upstream(upstream), 1)
        if by_total.dtype is not self.dtype:
            by_total = by_total.astype(self.dtype)
        return with_batch(by_proposal, self.batch_shape), by_total.reshape(self.batch_shape)

    def vjp_bounds(self, upstream: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
        """The gradients by the call's `low` and `high`, each with a column for every node."""
        if self.active_set.shape[1] < FLAG_COUNT:
            raise InputError(
                "there are no bounds to differentiate by: pass `low` or `high` to `project`"
            )
        nodes = len(self.tree.names)
        _, by_limit = self.pull_back(self._upstream(upstream), 1 + 2 * nodes)
        by_limit = with_batch(by_limit.astype(self.dtype, copy=False), self.batch_shape)
        return by_limit[..., 1 : 1 + nodes], by_limit[..., 1 + nodes :]

    def dense(self) -> NDArray[Any]:
        """(..., proposals + 1, leaves): a row for each proposal, then the total's."""
        shape = (math.prod(self.batch_shape), self.proposals + 1, len(self.tree.leaf_names))
        if (size := math.prod(shape) * self.dtype.itemsize) > node_memory() / 2:
            raise InputError(
                f"dense Jacobians of shape {shape} take {size / 1e9:,.1f} GB, more than half of "
                "this machine's memory; use `vjp`, or fewer rows at a time"
            )
        jacobians = np.empty(shape, self.dtype)
        row_set = np.empty(self.active_set.shape[1:], np.uint8)
        memory = tile_memory(TILE_COUNT, len(self.tree.names), 0)
        layout, flags, weighing = self.tree.layout(), self.active_set, self.weighing
        if weighing is not None:
            weighing = self.weighing_by_row().repeat(LANES, axis=1).reshape(-1, flags.shape[2])
        dense_jacobians(
            layout, self.joint, flags, row_set, weighing, self.proportional, jacobians, memory
        )
        return with_batch(jacobians, self.batch_shape)

    def pull_back(self, upstream: NDArray[Any], limit_count: int) -> tuple[NDArray[Any], Floats]:
        """From rows of gradients by the allocation, those by the proposals and the limits."""
        by_proposal = empty_matrix(len(upstream), self.proposals, upstream.dtype)
        by_limit = empty_matrix(len(upstream), limit_count, DOUBLE)
        self._multiply(True, by_proposal, by_limit, upstream)
        return by_proposal, by_limit

    def push_forward(self, proposals: NDArray[Any], limits: Floats) -> NDArray[Any]:
        """From rows of tangents of the proposals and the limits, those of the allocation.

        With weights, it takes pushes and gives shifts too: see `kernels.jacobian`.
        """
        width = len(self.tree.leaf_names) + len(self.tree.names) * (self.weighing is not None)
        allocation = empty_matrix(len(proposals), width, proposals.dtype)
        self._multiply(None, proposals, limits, allocation)
        return allocation

    def codes(self) -> Bits:
        """(rows, nodes): the active set, a byte for each node, so that rows can be rearranged."""
        codes = np.empty((math.prod(self.batch_shape), self.active_set.shape[2]), np.uint8)
        to_codes(self.active_set, codes)
        return codes

    def letters(self, with_root: bool) -> Bits:
        """(rows, nodes): ASCII codes. The root needs one only if its total is a range."""
        codes = self.codes()[:, : None if with_root else -1]
        return np.frombuffer(codes.tobytes().translate(_TO_LETTER), np.uint8).reshape(codes.shape)

    def weighing_by_row(self) -> Floats:
        """(rows, nodes): the leaves' weights, and the groups' shifts."""
        nodes = len(self.tree.names)
        tiles = np.reshape(self.weighing, (-1, nodes, LANES))  # type: ignore[arg-type]
        tiles = np.broadcast_to(tiles, (len(self.active_set), nodes, LANES))
        return tiles.swapaxes(1, 2).reshape(-1, nodes)[: math.prod(self.batch_shape)]

    def set_weighing(self, by_row: NDArray[Any]) -> None:
        rows, nodes = by_row.shape
        padded = np.pad(by_row, ((0, -rows % LANES), (0, 0))) if rows % LANES else by_row
        self.weighing = empty_matrix(len(padded), nodes, DOUBLE)
        self.weighing.reshape(-1, nodes, LANES)[:] = padded.reshape(-1, LANES, nodes).swapaxes(1, 2)

    @classmethod
    def from_codes(cls, tree: "Tree", joint: bool, proposals: int, codes: Bits) -> Self:
        active_set = np.zeros((-(-len(codes) // LANES), FLAG_COUNT, len(tree.names)), np.uint8)
        from_codes(codes, active_set)
        return cls(tree, joint, proposals, active_set, (len(codes),), DOUBLE)

    @classmethod
    def from_letters(cls, tree: "Tree", joint: bool, proposals: int, words: list[str]) -> Self:
        codes = np.frombuffer("".join(words).encode().translate(_FROM_LETTER), np.uint8)
        return cls.from_codes(tree, joint, proposals, codes.reshape(len(words), -1 if words else 0))

    def _upstream(self, upstream: ArrayLike) -> NDArray[Any]:
        if self.index is not None:
            upstream = RowOrder(self.index).of_table(upstream, "upstream")
        if type(upstream) is not np.ndarray or upstream.dtype is not self.dtype:
            upstream = as_floats(upstream, "upstream", self.tree.leaf_names)
            upstream = upstream.astype(self.dtype, copy=False)
        shape = (*self.batch_shape, len(self.tree.leaf_names))
        if upstream.shape != shape:
            raise InputError(f"`upstream` has shape {upstream.shape}, not the allocation's {shape}")
        return np.ascontiguousarray(upstream if upstream.ndim == 2 else as_rows(upstream))

    def _multiply(self, transposed: bool | None, y: Any, limits: Floats, allocation: Any) -> None:
        constants = self.tree.packed_layout, self.joint, self.proportional, transposed
        flags, weighing = self.active_set, self.weighing
        memory = tile_memory(TILE_COUNT, flags.shape[2], limits.shape[1])
        if y.size < 2 * FEWEST_CELLS:  # a cell costs less here than in the projection
            multiply(*constants, flags, y, limits, allocation, weighing, memory)
        else:
            in_chunks(multiply, constants, memory, flags, y, limits, allocation, weighing)

    def _unpacked(self, flag: int) -> Flags:
        return with_batch(self.codes()[:, :-1] & (1 << flag) > 0, self.batch_shape)


def as_rows(array: NDArray[Any]) -> NDArray[Any]:
    """Merge the leading axes into one."""
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def with_batch(rows: NDArray[Any], batch_shape: tuple[int, ...]) -> NDArray[Any]:
    """Split the first axis into the caller's leading axes."""
    return rows if len(batch_shape) == 1 else rows.reshape(batch_shape + rows.shape[1:])
