"""Sixty-four floats as one value inside a kernel, which LLVM keeps in vector registers.

numba vectorizes an ordinary loop too, but stores each partial sum and cannot turn comparisons into
a bit mask, and the fitness then takes twice as long. These are portable LLVM operations with no
fusing or reordering, so every processor gives the same bits.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 64
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)

Lanes = Any  # in annotations


class _LanesType(types.Type):
    """numba's name for `_VECTOR`."""


_LANES = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _operation(result: Any, emit: Callable[..., Any]) -> Any:
    """A kernel function of two arguments, each lanes or one float for all lanes."""

    def typed(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(builder, *(_in_all_lanes(builder, each) for each in arguments))

        return result(
            *(each if each == _LANES else types.float64 for each in (left, right))
        ), generate

    return intrinsic(typed)


def _in_all_lanes(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(_VECTOR(ir.Undefined), value, ir.IntType(32)(0))
    return _pick(builder, first, [0] * LANES)


def _pick(builder: Any, vector: Any, lanes: Any) -> Any:
    positions = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
    return builder.shuffle_vector(vector, vector, positions)


def _comparison(sign: str) -> Any:
    """Gives an integer whose bit i says whether the comparison holds in lane i."""

    def emit(builder: Any, left: Any, right: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(sign, left, right), ir.IntType(LANES))

    return _operation(types.int64, emit)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Of the lanes that start at a flat position in a contiguous array."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _VECTOR.as_pointer())


def _load(_: Any, array: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(_address(context, builder, *call), align=8, typ=_VECTOR)

    return _LANES(array, types.intp), generate


def _store(_: Any, array: Any, position: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=8)

    return types.void(array, types.intp, _LANES), generate


def _prefetch(_: Any, array: Any, position: Any) -> Any:
    """Start to load the cache line at a position. One beyond the array's end does no harm."""

    def generate(context: Any, builder: Any, *call: Any) -> None:
        address = builder.bitcast(_address(context, builder, *call), cgutils.voidptr_t)
        options = [ir.IntType(32)(each) for each in (0, 2, 1)]  # to read, second-level cache, data
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in (address, *options)])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *options])

    return types.void(array, types.intp), generate


def _total(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        while half := vector.type.count // 2:
            halves = (_pick(builder, vector, range(start, start + half)) for start in (0, half))
            vector = builder.fadd(*halves)
        return builder.extract_element(vector, ir.IntType(32)(0))

    return types.float64(_LANES), generate


def _of_bits(emit: Callable[[Any, Any], Any]) -> Any:
    def typed(_: Any, mask: Any) -> Any:
        return types.int64(types.int64), lambda _, builder, __, masks: emit(builder, masks[0])

    return intrinsic(typed)


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
prefetch: Any = intrinsic(_prefetch)
total: Any = intrinsic(_total)
add = _operation(_LANES, ir.IRBuilder.fadd)
subtract = _operation(_LANES, ir.IRBuilder.fsub)
multiply = _operation(_LANES, ir.IRBuilder.fmul)
larger = _operation(_LANES, _larger)  # the right one where the left is NaN
above = _comparison(">")
at_least = _comparison(">=")
count_bits = _of_bits(ir.IRBuilder.ctpop)
lowest_bit = _of_bits(lambda builder, mask: builder.cttz(mask, ir.IntType(1)(0)))  # 64 if none
