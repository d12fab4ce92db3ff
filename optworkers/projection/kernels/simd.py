"""Kernels work on eight rows at once, one in each lane of a vector.

A group has a handful of children, too few to vectorize over, but every row of a batch walks the
same tree. So kernels are written as if for one row, with `where` in place of `if`.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types

from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._jit.interpreter import interpreted_as
from optworkers._jit.numba_internals import cgutils
from optworkers._jit.simd import Lanes, Mask, MaskType, Vector, VectorType, instruction, intrinsic
from optworkers._util.arrays import Floats
from optworkers.projection.kernels.layout import Layout, Nodes

LANES = 8
NUMBERS = VectorType(LANES)
DOUBLES = NUMBERS.llvm
_VECTOR_BYTES = 8 * LANES

Tile: TypeAlias = Any  # inside kernels: `Vector` for each node, indexed like an array


_EVERY_LANE = np.ones(LANES).view(Lanes)
_MASKS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little") > 0
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's shifts and factors
_ONE = 0x3FF << 52  # the bits of 1.0


@interpreted_as(lambda number: _EVERY_LANE * number)
@intrinsic
def splat(context: Any, number: Any) -> Vector:
    """A number in every lane, to start a variable with."""
    return instruction(NUMBERS(NUMBERS), lambda builder, numbers: numbers)


@interpreted_as(lambda byte: _MASKS[byte].view(Lanes))
@intrinsic
def unpack(context: Any, byte: Any) -> Mask:
    """The mask that `pack` was given."""
    mask = MaskType(LANES)
    return instruction(mask(types.uint8), lambda builder, byte: builder.bitcast(byte, mask.llvm))


def _scrambled(values: Vector, salt: int) -> Vector:
    bits = values.view(np.uint64) + salt
    for shift, factor in _MIXING:
        bits = (bits ^ bits >> shift) * factor
    return (bits >> 12 | _ONE).view(np.float64)


@interpreted_as(_scrambled)
@intrinsic
def scramble(context: Any, values: Vector, salt: Any) -> Vector:
    """A hash of each lane's bits, uniform between 1 and 2: the output function of SplitMix64."""
    words = ir.VectorType(ir.IntType(64), LANES)

    def emit(builder: Any, values: Any, salt: Any) -> Any:
        bits = builder.add(builder.bitcast(values, words), builder.fptoui(salt, words))
        for shift, factor in _MIXING:
            bits = builder.xor(bits, builder.lshr(bits, words([shift] * LANES)))
            bits = builder.mul(bits, words([factor] * LANES))
        mantissa = builder.lshr(bits, words([12] * LANES))
        return builder.bitcast(builder.or_(mantissa, words([_ONE] * LANES)), DOUBLES)

    return instruction(NUMBERS(NUMBERS, NUMBERS), emit)


def tile_memory(tiles: int, nodes: int, limits: int) -> Floats:
    """Room for some tiles of nodes and then one of limits, each with a spare vector to align it."""
    return np.empty((tiles * (nodes + 1) + limits + 1, LANES))


@inline_ir
def nth_tile(memory: Floats, position: int, nodes: int) -> Floats:
    """The memory from a tile on. For the last, that of the limits, it is the tile's alone."""
    return memory[position * (nodes + 1) :]


class _InterpretedTile:
    def __init__(self, memory: Floats) -> None:
        self._vectors = memory.view(Lanes)

    def __getitem__(self, node: int) -> Vector:
        return self._vectors[node].copy()

    def __setitem__(self, node: int, vector: Vector) -> None:
        self._vectors[node] = vector


@interpreted_as(_InterpretedTile)
@intrinsic
def as_tile(context: Any, memory: Any) -> Tile:
    """View one tile of `tile_memory`, or a flat array whose entries all the lanes share.

    The array must outlive the view.
    """
    is_shared = memory.ndim == 1

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        start = context.make_array(memory)(context, builder, operands[0]).data
        if is_shared:
            return start
        address = builder.ptrtoint(start, cgutils.intp_t)
        padded = builder.add(address, cgutils.intp_t(_VECTOR_BYTES - 1))
        aligned = builder.and_(padded, cgutils.intp_t(-_VECTOR_BYTES))
        return builder.inttoptr(aligned, DOUBLES.as_pointer())

    return types.CPointer(types.float64 if is_shared else NUMBERS)(memory), emit


@interpreted_as(lambda argument, tile: None if argument is None else tile)
@intrinsic
def if_given(context: Any, argument: Any, tile: Tile) -> Tile | None:
    """The tile, or None if the argument is. Code that asks for None is then not compiled."""
    if argument == types.none:
        return types.none(argument, tile), lambda context, *_: context.get_dummy_value()
    return instruction(tile(argument, tile), lambda builder, _, tile: tile)


@inline
def weight_of(weight: Tile | None, node: int) -> Vector:
    return splat(1.0) if weight is None else weight[node]


class Ranges(NamedTuple):
    lower: Tile
    upper: Tile


class Tiles(NamedTuple):
    proposal: Tile
    share: Tile
    bounds: Ranges
    narrowed: Ranges  # with the bounds of groups folded in (`joint`), or priorities (`greedy`)
    scratch: Tile
    weight: Tile  # None for equal weights


@inline
def as_workspace(memory: Floats, nodes: int, bounds: Ranges, weights: Any) -> Tiles:
    """In the first six tiles."""
    proposal, share = as_tile(memory), as_tile(nth_tile(memory, 1, nodes))
    narrowed = Ranges(as_tile(nth_tile(memory, 2, nodes)), as_tile(nth_tile(memory, 3, nodes)))
    weight = if_given(weights, as_tile(nth_tile(memory, 5, nodes)))
    return Tiles(proposal, share, bounds, narrowed, as_tile(nth_tile(memory, 4, nodes)), weight)


@inline
def as_limits(memory: Floats, nodes: int) -> tuple[Ranges, bool]:
    """The bounds in a tile of limits, after its total, and whether it has any."""
    has_bounds = len(memory) > 2 * nodes
    return Ranges(as_tile(memory[1:]), as_tile(memory[1 + nodes * has_bounds :])), has_bounds


@inline_ir
def as_layout(packed: tuple[Any, ...]) -> Layout:
    """From `Layout.packed`."""
    groups, members, numbers = packed
    return Layout(groups, members, numbers[0], numbers[1], numbers[2])


@inline_ir
def children(layout: Layout, group: Any) -> Nodes:
    return layout.members[group.first_child : group.end_child]


@inline_ir
def leaves_under(layout: Layout, group: Any) -> Nodes:
    return layout.members[group.first_leaf : group.end_leaf]


@inline
def has_priorities(layout: Layout, group: Any) -> bool:
    first, last = layout.members[group.first_child], layout.members[group.end_child - 1]
    return layout.priority[first] < layout.priority[last]


@subroutine
def sum_over(members: Nodes, tile: Tile) -> Vector:
    total = splat(0.0)
    for node in members:
        total += tile[node]
    return total


@subroutine
def copy_over(members: Nodes, source: Tile, target: Tile) -> None:
    for node in members:
        target[node] = source[node]
