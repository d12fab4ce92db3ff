"""Moves numbers between callers' matrices, which hold rows, and tiles, which hold nodes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from optworkers.arrays import Floats
from optworkers.projection.lanes import DOUBLES, LANES, NUMBERS, Tile, lane_helper
from optworkers.vectors import Numbers, intrinsic

_VECTOR_BYTES = 8 * LANES


def tile_memory(tiles: int, nodes: int) -> Floats:
    """Room for some tiles, each with a spare vector for `as_tile` to align it."""
    return np.empty((tiles, nodes + 1, LANES))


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


def _cells(context: Any, builder: Any, kind: Any, operands: Any) -> list[Any]:
    """Pointers to eight cells of a column. Lanes past the last row repeat that row."""
    matrix = context.make_array(kind)(context, builder, operands[0])
    first_row, column = operands[1:3]
    last_row = builder.sub(builder.extract_value(matrix.shape, 0), cgutils.intp_t(1))
    cells = []
    for lane in range(LANES):
        row = builder.add(first_row, cgutils.intp_t(lane))
        row = builder.select(builder.icmp_signed("<", row, last_row), row, last_row)
        cells.append(cgutils.get_item_pointer(context, builder, kind, matrix, [row, column]))
    return cells


@intrinsic
def read_column(context: Any, matrix: Any, first_row: Any, column: Any) -> Numbers:
    """`matrix[first_row : first_row + 8, column]`. A matrix of one row serves every row."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        vector = DOUBLES(ir.Undefined)
        for lane, cell in enumerate(_cells(context, builder, matrix, operands)):
            value = context.cast(builder, builder.load(cell), matrix.dtype, types.float64)
            vector = builder.insert_element(vector, value, cgutils.int32_t(lane))
        return vector

    return NUMBERS(matrix, types.intp, types.intp), emit


@intrinsic
def write_column(context: Any, matrix: Any, first_row: Any, column: Any, values: Numbers) -> Any:
    """`matrix[first_row : first_row + 8, column] = values`, less the lanes past the last row."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        cells = _cells(context, builder, matrix, operands)
        for lane in reversed(range(LANES)):  # so that the last row ends with its own lane
            value = builder.extract_element(operands[3], cgutils.int32_t(lane))
            builder.store(context.cast(builder, value, types.float64, matrix.dtype), cells[lane])
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, NUMBERS), emit


@lane_helper
def read_tile(matrix: Any, first_row: int, tile: Tile) -> None:
    """Load eight rows of a C-ordered matrix."""
    in_blocks = matrix.shape[1] // LANES * LANES
    for column in range(0, in_blocks, LANES):
        _read_block(matrix, first_row, column, tile)
    for column in range(in_blocks, matrix.shape[1]):
        tile[column] = read_column(matrix, first_row, column)


@lane_helper
def write_tile(matrix: Any, first_row: int, tile: Tile) -> None:
    """Store eight rows of a C-ordered matrix."""
    in_blocks = matrix.shape[1] // LANES * LANES
    for column in range(0, in_blocks, LANES):
        _write_block(matrix, first_row, column, tile)
    for column in range(in_blocks, matrix.shape[1]):
        write_column(matrix, first_row, column, tile[column])


@intrinsic
def _read_block(context: Any, matrix: Any, first_row: Any, column: Any, tile: Tile) -> Any:
    """`read_column` for eight columns, by whole vectors."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        rows, columns = _block(context, builder, matrix, operands)
        vectors = [builder.fpext(builder.load(row, align=1), DOUBLES) for row in rows]
        for vector, place in zip(_transposed(builder, vectors), columns, strict=True):
            builder.store(vector, place)
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, tile), emit


@intrinsic
def _write_block(context: Any, matrix: Any, first_row: Any, column: Any, tile: Tile) -> Any:
    """`write_column` for eight columns, by whole vectors."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        rows, columns = _block(context, builder, matrix, operands)
        vectors = _transposed(builder, [builder.load(place) for place in columns])
        stored = ir.VectorType(context.get_data_type(matrix.dtype), LANES)
        for lane in reversed(range(LANES)):
            builder.store(builder.fptrunc(vectors[lane], stored), rows[lane], align=1)
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, tile), emit


def _block(context: Any, builder: Any, kind: Any, operands: Any) -> tuple[list[Any], list[Any]]:
    """Pointers to the vectors of a square block: rows in the matrix, columns in the tile."""
    stored = ir.VectorType(context.get_data_type(kind.dtype), LANES).as_pointer()
    rows = [builder.bitcast(cell, stored) for cell in _cells(context, builder, kind, operands)]
    first = builder.gep(operands[3], [operands[2]])
    return rows, [builder.gep(first, [cgutils.intp_t(column)]) for column in range(LANES)]


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """Interleaving the first half of the vectors with the second, three times, transposes them."""
    half, indices = LANES // 2, ir.VectorType(cgutils.int32_t, LANES)
    orders = [
        indices([start + lane + side for lane in range(half) for side in (0, LANES)])
        for start in (0, half)
    ]
    for _ in range(3):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [builder.shuffle_vector(*pair, order) for pair in pairs for order in orders]
    return vectors
