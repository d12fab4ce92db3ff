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

DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_BITS = ir.VectorType(ir.IntType(1), LANES)


class _NumbersType(types.Type):
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


class _MaskType(types.Type):
    pass


NUMBERS = _NumbersType("LaneNumbers")
_MASK = _MaskType("LaneMask")
register_model(_NumbersType)(lambda manager, kind: models.PrimitiveModel(manager, kind, DOUBLES))
register_model(_MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BITS))


def from_scalars(builder: Any, scalars: list[Any]) -> Any:
    vector = DOUBLES(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, cgutils.int32_t(lane))
    return vector


@lower_cast(types.Number, _NumbersType)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return from_scalars(builder, [context.cast(builder, value, source, types.float64)] * LANES)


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
        kind = ir.FunctionType(DOUBLES, [DOUBLES])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f64")
        return builder.call(function, [value])

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


_ARITHMETIC = NUMBERS(NUMBERS, NUMBERS)
_operation(_ARITHMETIC, ir.IRBuilder.fadd, operator.add, operator.iadd)
_operation(_ARITHMETIC, ir.IRBuilder.fsub, operator.sub, operator.isub)
_operation(_ARITHMETIC, ir.IRBuilder.fmul, operator.mul)
_operation(_ARITHMETIC, ir.IRBuilder.fdiv, operator.truediv)
_operation(NUMBERS(NUMBERS), _llvm_function("fabs"), abs)
_operation(NUMBERS(NUMBERS), _llvm_function("floor"), np.floor)
_operation(_MASK(NUMBERS, NUMBERS), _comparison("<"), operator.lt)
_operation(_MASK(NUMBERS, NUMBERS), _comparison("<="), operator.le)
_operation(_MASK(NUMBERS, NUMBERS), _comparison(">"), operator.gt)
_operation(_MASK(NUMBERS, NUMBERS), _comparison(">="), operator.ge)
_operation(_MASK(_MASK, _MASK), ir.IRBuilder.and_, operator.and_, operator.iand)
_operation(_MASK(_MASK, _MASK), ir.IRBuilder.or_, operator.or_, operator.ior)
_operation(_MASK(_MASK), ir.IRBuilder.not_, operator.invert)


def _instruction(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Any]:
    return signature, lambda context, builder, signature, operands: emit(builder, *operands)


@intrinsic
def lanes(context: Any, number: Any) -> Numbers:
    """A number in every lane, to start a variable with."""
    return _instruction(NUMBERS(NUMBERS), lambda builder, numbers: numbers)


@intrinsic
def where(context: Any, mask: Mask, chosen: Numbers, otherwise: Numbers) -> Numbers:
    return _instruction(NUMBERS(_MASK, NUMBERS, NUMBERS), ir.IRBuilder.select)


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

    return _instruction(NUMBERS(NUMBERS, NUMBERS, NUMBERS), emit)
