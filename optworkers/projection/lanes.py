"""Lets a kernel do arithmetic on eight rows at once, one in each lane of a vector register.

A group has a handful of children, too few to vectorize over, but every row of a batch walks the
same tree. So kernels are written as if for one row, with `where` in place of `if`, and run on
these types. LLVM maps them to whatever vector instructions the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import (
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from optworkers.arrays import Floats
from optworkers.compiled import kernel

LANES = 8

# Annotations for values that exist only inside kernels.
Numbers: TypeAlias = Any  # a float64 for each lane; a plain number stands for eight copies
Mask: TypeAlias = Any  # a truth value for each lane
Tile: TypeAlias = Any  # `Numbers` for each node, indexed like an array

# These kernels allocate nothing, so they need not count references to arrays.
lane_kernel = kernel(_nrt=False)
# One that only other kernels call needs no wrapper for Python, which is slow to compile.
lane_helper = kernel(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)

# numba supplies an intrinsic's first parameter, which its type hints would demand of callers.
intrinsic: Callable[[Any], Any] = extending.intrinsic

_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_BITS = ir.VectorType(ir.IntType(1), LANES)
_VECTOR_BYTES = 8 * LANES


class _NumbersType(types.Type):
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


class _MaskType(types.Type):
    pass


_NUMBERS = _NumbersType("LaneNumbers")
_MASK = _MaskType("LaneMask")
register_model(_NumbersType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _DOUBLES))
register_model(_MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BITS))


def _from_scalars(builder: Any, scalars: list[Any]) -> Any:
    vector = _DOUBLES(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, cgutils.int32_t(lane))
    return vector


@lower_cast(types.Number, _NumbersType)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return _from_scalars(builder, [context.cast(builder, value, source, types.float64)] * LANES)


def _operation(signature: Any, emit: Callable[..., Any], *functions: Any) -> None:
    """Teach numba that each of `functions`, given lanes, is `emit(builder, *operands)`."""

    def typer(first: Any, second: Any = None, third: Any = None) -> Any:
        return signature if {first, second, third} & set(signature.args) else None

    for function in functions:
        type_callable(function)(lambda context: typer)
        lower_builtin(function, *signature.args)(
            lambda context, builder, signature, operands: emit(builder, *operands)
        )


def _llvm_function(name: str) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(_DOUBLES, [_DOUBLES])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f64")
        return builder.call(function, [value])

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


_ARITHMETIC = _NUMBERS(_NUMBERS, _NUMBERS)
_operation(_ARITHMETIC, ir.IRBuilder.fadd, operator.add, operator.iadd)
_operation(_ARITHMETIC, ir.IRBuilder.fsub, operator.sub, operator.isub)
_operation(_ARITHMETIC, ir.IRBuilder.fmul, operator.mul)
_operation(_ARITHMETIC, ir.IRBuilder.fdiv, operator.truediv)
_operation(_NUMBERS(_NUMBERS), _llvm_function("fabs"), abs)
_operation(_NUMBERS(_NUMBERS), _llvm_function("floor"), np.floor)
_operation(_MASK(_NUMBERS, _NUMBERS), _comparison("<"), operator.lt)
_operation(_MASK(_NUMBERS, _NUMBERS), _comparison("<="), operator.le)
_operation(_MASK(_NUMBERS, _NUMBERS), _comparison(">"), operator.gt)
_operation(_MASK(_NUMBERS, _NUMBERS), _comparison(">="), operator.ge)
_operation(_MASK(_MASK, _MASK), ir.IRBuilder.and_, operator.and_, operator.iand)
_operation(_MASK(_MASK, _MASK), ir.IRBuilder.or_, operator.or_, operator.ior)
_operation(_MASK(_MASK), ir.IRBuilder.not_, operator.invert)


def _instruction(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Any]:
    return signature, lambda context, builder, signature, operands: emit(builder, *operands)


@intrinsic
def lanes(context: Any, number: Any) -> Numbers:
    """A number in every lane, to start a variable with."""
    return _instruction(_NUMBERS(_NUMBERS), lambda builder, numbers: numbers)


@intrinsic
def where(context: Any, mask: Mask, chosen: Numbers, otherwise: Numbers) -> Numbers:
    return _instruction(_NUMBERS(_MASK, _NUMBERS, _NUMBERS), ir.IRBuilder.select)


@intrinsic
def pack(context: Any, mask: Mask) -> Any:
    """A mask as a byte, with the first lane in its lowest bit."""
    return _instruction(
        types.uint8(_MASK), lambda builder, mask: builder.bitcast(mask, cgutils.int8_t)
    )


@intrinsic
def unpack(context: Any, byte: Any) -> Mask:
    return _instruction(_MASK(types.uint8), lambda builder, byte: builder.bitcast(byte, _BITS))


@intrinsic
def any_lane(context: Any, mask: Mask) -> Any:
    def emit(builder: Any, mask: Any) -> Any:
        return cgutils.is_true(builder, builder.bitcast(mask, cgutils.int8_t))

    return _instruction(types.boolean(_MASK), emit)


def _minimum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


def _maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@intrinsic
def minimum(context: Any, first: Numbers, second: Numbers) -> Numbers:
    return _instruction(_ARITHMETIC, _minimum)


@intrinsic
def maximum(context: Any, first: Numbers, second: Numbers) -> Numbers:
    return _instruction(_ARITHMETIC, _maximum)


@intrinsic
def clip(context: Any, value: Numbers, low: Numbers, high: Numbers) -> Numbers:
    def emit(builder: Any, value: Any, low: Any, high: Any) -> Any:
        return _minimum(builder, _maximum(builder, value, low), high)

    return _instruction(_NUMBERS(_NUMBERS, _NUMBERS, _NUMBERS), emit)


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
        return builder.inttoptr(aligned, _DOUBLES.as_pointer())

    return types.CPointer(types.float64 if is_shared else _NUMBERS)(memory), emit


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
        values = [builder.load(cell) for cell in _cells(context, builder, matrix, operands)]
        return _from_scalars(
            builder, [context.cast(builder, value, matrix.dtype, types.float64) for value in values]
        )

    return _NUMBERS(matrix, types.intp, types.intp), emit


@intrinsic
def write_column(context: Any, matrix: Any, first_row: Any, column: Any, values: Numbers) -> Any:
    """`matrix[first_row : first_row + 8, column] = values`, less the lanes past the last row."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        cells = _cells(context, builder, matrix, operands)
        for lane in reversed(range(LANES)):  # so that the last row ends with its own lane
            value = builder.extract_element(operands[3], cgutils.int32_t(lane))
            builder.store(context.cast(builder, value, types.float64, matrix.dtype), cells[lane])
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, _NUMBERS), emit
