"""Moves numbers between callers' matrices, which hold rows, and tiles, which hold nodes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from optworkers._jit.decorators import inline, subroutine
from optworkers._jit.interpreter import interpreted_as, stopped_clock
from optworkers._jit.numba_internals import cgutils
from optworkers._jit.simd import Vector, as_lanes, intrinsic, shuffle
from optworkers.projection.kernels.simd import DOUBLES, LANES, NUMBERS, Tile, splat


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


def _read(matrix: Any, first_row: int, columns: int | slice) -> Any:
    rows = np.minimum(np.arange(first_row, first_row + LANES), len(matrix) - 1)
    return as_lanes(np.asarray(matrix)[rows, columns].T)


def _write(matrix: Any, first_row: int, column: int, *vectors: Vector) -> None:
    stopped_clock()  # ends a call that is too slow, as on a very deep tree
    rows = np.asarray(matrix)[first_row : first_row + LANES]
    for at, vector in enumerate(vectors, column):
        rows[:, at] = np.ravel(vector)[: len(rows)]


@interpreted_as(_read)
@intrinsic
def read_column(context: Any, matrix: Any, first_row: Any, column: Any) -> Vector:
    """`matrix[first_row : first_row + 8, column]`. A matrix of one row serves every row."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        vector = DOUBLES(ir.Undefined)
        for lane, cell in enumerate(_cells(context, builder, matrix, operands)):
            value = context.cast(builder, builder.load(cell), matrix.dtype, types.float64)
            vector = builder.insert_element(vector, value, cgutils.int32_t(lane))
        return vector

    return NUMBERS(matrix, types.intp, types.intp), emit


@interpreted_as(_write)
@intrinsic
def write_column(context: Any, matrix: Any, first_row: Any, column: Any, values: Vector) -> Any:
    """`matrix[first_row : first_row + 8, column] = values`, less the lanes past the last row."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        cells = _cells(context, builder, matrix, operands)
        for lane in reversed(range(LANES)):  # so that the last row ends with its own lane
            value = builder.extract_element(operands[3], cgutils.int32_t(lane))
            builder.store(context.cast(builder, value, types.float64, matrix.dtype), cells[lane])
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, NUMBERS), emit


@inline
def read_tile(matrix: Any, first_row: int, tile: Tile) -> Vector:
    """Load eight rows of a C-ordered matrix, and return the sum of each row's magnitudes."""
    last = matrix.shape[1] - 1
    size = splat(0.0)
    for column in range(0, last, 2):
        left, right = _read_pair(matrix, first_row, column)
        tile[column], tile[column + 1] = left, right
        size += abs(left) + abs(right)
    tile[last] = read_column(matrix, first_row, last)
    return size if last % 2 else size + abs(tile[last])


@subroutine
def write_tile(matrix: Any, first_row: int, tile: Tile) -> None:
    """Store eight rows of a C-ordered matrix."""
    in_fours = matrix.shape[1] // 4 * 4
    for at in range(0, in_fours, 4):
        _write_four(matrix, first_row, at, (tile[at], tile[at + 1], tile[at + 2], tile[at + 3]))
    for column in range(in_fours, matrix.shape[1]):
        write_column(matrix, first_row, column, tile[column])


@interpreted_as(lambda matrix, first_row, at: _read(matrix, first_row, slice(at, at + 2)))
@intrinsic
def _read_pair(context: Any, matrix: Any, first_row: Any, column: Any) -> Any:
    """`read_column` for two columns, with half the loads."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        pairs = [builder.load(row, align=1) for row in _runs(context, builder, matrix, operands, 2)]
        even, odd = (builder.fpext(_joined(builder, pairs[at::2]), DOUBLES) for at in (0, 1))
        return context.make_tuple(builder, signature.return_type, _swap(builder, even, odd))

    return types.UniTuple(NUMBERS, 2)(matrix, types.intp, types.intp), emit


@interpreted_as(lambda matrix, first_row, at, columns: _write(matrix, first_row, at, *columns))
@intrinsic
def _write_four(context: Any, matrix: Any, first_row: Any, column: Any, columns: Any) -> Any:
    """`write_column` for four columns, with a quarter of the stores."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        rows = _runs(context, builder, matrix, operands, 4)
        stored = ir.VectorType(context.get_data_type(matrix.dtype), LANES)
        values = [
            builder.fptrunc(each, stored) for each in cgutils.unpack_tuple(builder, operands[3])
        ]
        left, right = _swap(builder, *values[:2]), _swap(builder, *values[2:])
        for lane in reversed(range(LANES)):
            places = [side + at for side in (0, LANES) for at in (lane & ~1, lane | 1)]
            row = shuffle(builder, left[lane % 2], places, right[lane % 2])
            builder.store(row, rows[lane], align=1)
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, types.UniTuple(NUMBERS, 4)), emit


def _runs(context: Any, builder: Any, kind: Any, operands: Any, length: int) -> list[Any]:
    """`_cells`, each as the start of a run of columns."""
    run = ir.VectorType(context.get_data_type(kind.dtype), length).as_pointer()
    return [builder.bitcast(cell, run) for cell in _cells(context, builder, kind, operands)]


def _joined(builder: Any, vectors: list[Any]) -> Any:
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = _joined(builder, vectors[:half]), _joined(builder, vectors[half:])
    return shuffle(builder, first, range(2 * first.type.count), second)


def _swap(builder: Any, first: Any, second: Any) -> list[Any]:
    """Transpose each 2 x 2 square: the even and the odd rows become two columns, and back."""
    lefts = [lane + side for lane in range(0, LANES, 2) for side in (0, LANES)]
    return [shuffle(builder, first, [lane + at for lane in lefts], second) for at in (0, 1)]
