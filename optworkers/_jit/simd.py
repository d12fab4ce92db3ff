"""SIMD: a kernel treats several floats as one value, which LLVM keeps in vector registers.

Arithmetic and comparisons work lane by lane, and a plain number stands for itself in every lane.
The operations are portable and never reordered. All but `multiply_add` give the same bits on every
processor.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from optworkers._jit.interpreter import interpreted_as
from optworkers._jit.numba_internals import Conversion, cgutils

CACHE_LINE = 64  # bytes

# Annotations for values that exist only inside kernels.
Vector: TypeAlias = Any  # a float64 for each lane
Mask: TypeAlias = Any  # a truth value for each lane

Emit = Callable[..., Any]  # given LLVM's builder and the operands, writes an operation's code

# numba supplies an intrinsic's first parameter, which its type hints would demand of callers.
intrinsic: Callable[[Any], Any] = extending.intrinsic


class Lanes(np.ndarray):
    """A vector or a mask in the interpreter. It is a value, so `+=` makes a new one."""

    __iadd__: Any = np.ndarray.__add__
    __isub__: Any = np.ndarray.__sub__
    __iand__: Any = np.ndarray.__and__
    __ior__: Any = np.ndarray.__or__


def as_lanes(numbers: Any) -> Vector:
    return numbers.astype(np.float64).view(Lanes)


def _loaded(array: Any, position: int, lanes: int) -> Vector:
    """Compiled code may use the spare room that follows an array."""
    cells = array.ravel()[position : position + lanes]
    return as_lanes(cells if len(cells) == lanes else np.pad(cells, (0, lanes - len(cells))))


def _store(array: Any, position: int, vector: Vector) -> None:
    cells = array.ravel()[position : position + len(vector)]
    cells[:] = vector[: len(cells)]


def _chosen(mask: Mask, chosen: Vector, otherwise: Vector) -> Vector:
    return np.asarray(np.where(mask, chosen, otherwise)).view(Lanes)[()]


def _lesser(first: Vector, second: Vector) -> Vector:
    return _chosen(first < second, first, second)


def _greater(first: Vector, second: Vector) -> Vector:
    return _chosen(first > second, first, second)


class _SimdType(types.Type):
    element: Any

    def __init__(self, lanes: int) -> None:
        super().__init__(f"{type(self).__name__}{lanes}")
        self.lanes = lanes

    @property
    def llvm(self) -> Any:
        return ir.VectorType(self.element, self.lanes)


class MaskType(_SimdType):
    element = ir.IntType(1)


class VectorType(_SimdType):
    element = ir.DoubleType()

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


for _kind in (MaskType, VectorType):
    register_model(_kind)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


@lower_cast(types.Number, VectorType)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    number = context.cast(builder, value, source, types.float64)
    first = builder.insert_element(target.llvm(ir.Undefined), number, cgutils.int32_t(0))
    return shuffle(builder, first, [0] * target.lanes)


def shuffle(builder: Any, vector: Any, lanes: Iterable[int], following: Any = None) -> Any:
    """Lanes past the end of `vector` are those of `following`."""
    positions = list(lanes)
    order = ir.VectorType(cgutils.int32_t, len(positions))(positions)
    return builder.shuffle_vector(vector, following or vector, order)


def instruction(signature: Any, emit: Emit) -> tuple[Any, Any]:
    """What an intrinsic returns, if its code needs only the operands."""
    return signature, lambda context, builder, signature, operands: emit(builder, *operands)


def _overload_operator(result: Any, kinds: list[Any], emit: Emit, *functions: Any) -> None:
    """Teach numba what Python's own operators and functions mean for vectors."""

    def typer(first: Any, second: Any = None, third: Any = None) -> Any:
        vectors = [operand for operand in (first, second) if isinstance(operand, kinds[0])]
        return result(vectors[0].lanes)(*[vectors[0]] * len(kinds)) if vectors else None

    for function in functions:
        type_callable(function)(lambda context: typer)
        lower_builtin(function, *kinds)(instruction(None, emit)[1])


def _llvm_function(name: str) -> Emit:
    def emit(builder: Any, *values: Any) -> Any:
        vector = values[0].type
        kind, suffix = ir.FunctionType(vector, [vector] * len(values)), f"v{vector.count}f64"
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}")
        return builder.call(function, values)

    return emit


def _comparison(symbol: str) -> Emit:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


_TWO_VECTORS, _TWO_MASKS = [VectorType] * 2, [MaskType] * 2
_overload_operator(VectorType, _TWO_VECTORS, ir.IRBuilder.fadd, operator.add, operator.iadd)
_overload_operator(VectorType, _TWO_VECTORS, ir.IRBuilder.fsub, operator.sub, operator.isub)
_overload_operator(VectorType, _TWO_VECTORS, ir.IRBuilder.fmul, operator.mul)
_overload_operator(VectorType, _TWO_VECTORS, ir.IRBuilder.fdiv, operator.truediv)
_overload_operator(VectorType, [VectorType], _llvm_function("fabs"), abs)
_overload_operator(VectorType, [VectorType], _llvm_function("floor"), np.floor)
_overload_operator(MaskType, _TWO_VECTORS, _comparison("<"), operator.lt)
_overload_operator(MaskType, _TWO_VECTORS, _comparison("<="), operator.le)
_overload_operator(MaskType, _TWO_VECTORS, _comparison(">"), operator.gt)
_overload_operator(MaskType, _TWO_VECTORS, _comparison(">="), operator.ge)
_overload_operator(MaskType, _TWO_MASKS, ir.IRBuilder.and_, operator.and_, operator.iand)
_overload_operator(MaskType, _TWO_MASKS, ir.IRBuilder.or_, operator.or_, operator.ior)
_overload_operator(MaskType, [MaskType], ir.IRBuilder.not_, operator.invert)


@interpreted_as(_chosen)
@intrinsic
def where(context: Any, mask: Mask, chosen: Vector, otherwise: Vector) -> Vector:
    vector = VectorType(mask.lanes)
    return instruction(vector(mask, vector, vector), ir.IRBuilder.select)


def _packed(builder: Any, mask: Any) -> Any:
    return builder.bitcast(mask, ir.IntType(mask.type.count))


@interpreted_as(lambda mask: int.from_bytes(np.packbits(mask, bitorder="little"), "little"))
@intrinsic
def pack(context: Any, mask: Mask) -> Any:
    """A mask as an integer, with the first lane in its lowest bit."""
    # Signed at full width, because numba makes a float of a uint64 and an ordinary integer.
    integer = types.Integer.from_bitwidth(mask.lanes, signed=mask.lanes == 64)
    return instruction(integer(mask), _packed)


@interpreted_as(np.any)
@intrinsic
def any_true(context: Any, mask: Mask) -> Any:
    return instruction(
        types.boolean(mask), lambda builder, mask: cgutils.is_true(builder, _packed(builder, mask))
    )


def _as_wide_as_the_widest(*operands: Any) -> Any:
    vectors = (operand for operand in operands if isinstance(operand, VectorType))
    widest = next(vectors, types.float64)
    return widest(*[widest] * len(operands))


def _minimum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


def _maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@interpreted_as(_lesser)
@intrinsic
def minimum(context: Any, first: Vector, second: Vector) -> Vector:
    """The second where the first is NaN."""
    return instruction(_as_wide_as_the_widest(first, second), _minimum)


@interpreted_as(_greater)
@intrinsic
def maximum(context: Any, first: Vector, second: Vector) -> Vector:
    """The second where the first is NaN."""
    return instruction(_as_wide_as_the_widest(first, second), _maximum)


@interpreted_as(lambda value, low, high: _lesser(_greater(value, low), high))
@intrinsic
def clip(context: Any, value: Vector, low: Vector, high: Vector) -> Vector:
    def emit(builder: Any, value: Any, low: Any, high: Any) -> Any:
        return _minimum(builder, _maximum(builder, value, low), high)

    return instruction(_as_wide_as_the_widest(value, low, high), emit)


@interpreted_as(lambda factor, value, addend: factor * value + addend)
@intrinsic
def multiply_add(context: Any, factor: Vector, value: Vector, addend: Vector) -> Vector:
    """`factor * value + addend`, in one instruction where the processor has one."""
    return instruction(_as_wide_as_the_widest(factor, value, addend), _llvm_function("fmuladd"))


def element_address(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    """For an intrinsic whose first operands are a contiguous array and a flat position in it."""
    array = context.make_array(signature.args[0])(context, builder, operands[0])
    return builder.gep(array.data, [operands[1]])


@interpreted_as(_loaded)
@intrinsic
def load_vector(context: Any, array: Any, position: Any, lanes: Any) -> Vector:
    """The number of lanes must be a constant."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = VectorType(lanes.literal_value)

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        start = builder.bitcast(element_address(context, builder, *call), vector.llvm.as_pointer())
        return builder.load(start, align=8, typ=vector.llvm)

    return vector(array, types.intp, lanes), emit


@interpreted_as(lambda lanes: as_lanes(np.zeros(lanes)))
@intrinsic
def zeros(context: Any, lanes: Any) -> Vector:
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = VectorType(lanes.literal_value)
    return instruction(vector(lanes), lambda builder, _: vector.llvm([0.0] * vector.lanes))


@interpreted_as(_store)
@intrinsic
def store(context: Any, array: Any, position: Any, vector: Vector) -> Any:
    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        start = element_address(context, builder, signature, operands)
        builder.store(operands[2], builder.bitcast(start, vector.llvm.as_pointer()), align=8)

    return types.void(array, types.intp, vector), emit


@interpreted_as(lambda array, at: None)
@intrinsic
def prefetch(context: Any, array: Any, position: Any) -> Any:
    """Start to load the cache line at a position. One beyond the array's end does no harm."""

    def emit(context: Any, builder: Any, *call: Any) -> None:
        address = builder.bitcast(element_address(context, builder, *call), cgutils.voidptr_t)
        options = [cgutils.int32_t(each) for each in (0, 2, 1)]  # to read, second-level cache, data
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in (address, *options)])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *options])

    return types.void(array, types.intp), emit


def _reduction(vector: Any, combine: Emit) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        while half := vector.type.count // 2:
            halves = (shuffle(builder, vector, range(at, at + half)) for at in (0, half))
            vector = combine(builder, *halves)
        return builder.extract_element(vector, cgutils.int32_t(0))

    return instruction(types.float64(vector), emit)


@interpreted_as(lambda vector: np.asarray(vector).sum())
@intrinsic
def total(context: Any, vector: Vector) -> Any:
    """The sum over the lanes."""
    return _reduction(vector, ir.IRBuilder.fadd)


@interpreted_as(lambda vector: np.asarray(vector).min())
@intrinsic
def lowest(context: Any, vector: Vector) -> Any:
    """The least of the lanes, none of which is NaN."""
    return _reduction(vector, _minimum)


@interpreted_as(lambda bits: (int(bits) % 2**64).bit_count())
@intrinsic
def count_bits(context: Any, bits: Any) -> Any:
    return instruction(types.int64(types.int64), ir.IRBuilder.ctpop)


@interpreted_as(lambda bits: (int(bits) & -int(bits) or 2**64).bit_length() - 1)
@intrinsic
def lowest_bit(context: Any, bits: Any) -> Any:
    """Its position; 64 if no bit is set."""
    return instruction(
        types.int64(types.int64), lambda builder, bits: builder.cttz(bits, cgutils.false_bit)
    )


@extending.register_jitable
def aligned_empty(size: int) -> np.ndarray:
    """Floats that start on a cache line: vector loads that straddle two cost double."""
    return _from_cache_line(np.empty(size + CACHE_LINE), size)


def aligned_zeros(*shape: int, dtype: Any = np.float64) -> np.ndarray:
    """Like `aligned_empty`, in any shape and type, but not for use inside kernels."""
    size = math.prod(shape)
    return _from_cache_line(np.zeros(size + CACHE_LINE, dtype), size).reshape(shape)


@extending.register_jitable
def _from_cache_line(spare: np.ndarray, size: int) -> np.ndarray:
    start = -np.int64(spare.ctypes.data) % CACHE_LINE // spare.itemsize
    return spare[start : start + size]
