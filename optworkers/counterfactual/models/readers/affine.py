"""Tensors that are affine in a model's inputs and in the activations met so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.inputs import empty_flags
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.readers.graph import MAX_NEURONS, check_size
from optworkers.counterfactual.models.structure import Unreadable
from optworkers.counterfactual.problem import ActionSpace


class NotAffineError(Exception):
    """An operation that a ReLU network cannot express; the text says what it does."""


class Activation(NamedTuple):
    """One new variable for each element of `argument + shift`."""

    curve: str  # "relu", "softmax", or the name of a link
    argument: "Affine"
    node: str
    shift: Floats  # the limit of a clamp, which a runtime compares with and does not round


@dataclass
class Variables:
    """The inputs, followed by the elements of each activation in turn."""

    n_inputs: int
    n_flags: int = 0  # the last inputs, which mark empty cells
    activations: list[Activation] = field(default_factory=list)
    current_node: str = ""
    centres: dict[int, float] = field(default_factory=dict)  # see `note_centres`

    @property
    def count(self) -> int:
        return self.n_inputs + sum(len(step.argument.bias) for step in self.activations)

    def note_centres(self, operand: "Affine") -> None:
        """Record what a scaler takes from each input before a product, or 0 if products differ."""
        reads = operand.weights != 0
        reads[:, self.n_inputs - self.n_flags : self.n_inputs] = False
        for row in np.flatnonzero(reads.sum(axis=1) == 1):
            if (column := int(reads[row].argmax())) < self.n_inputs:
                centre = -operand.bias[row] / operand.weights[row, column]
                self.centres[column] = centre * (self.centres.get(column, centre) == centre)

    def curve_at(self, variable: int) -> tuple[Activation, int] | None:
        """The activation that gives a variable, and its element; None for an input or a ReLU."""
        element = variable - self.n_inputs
        for step in self.activations:
            if 0 <= element < len(step.shift):
                return None if step.curve == "relu" else (step, element)
            element -= len(step.shift)
        return None

    def lifted(self, columns: Sequence[Column], space: ActionSpace) -> "Affine":
        """Columns as a vector, if the inputs are as the space encodes them. Clips are left out."""
        count, flags = len(columns), empty_flags(space)
        weights, bias, bulk = np.zeros((count, space.n_inputs)), np.zeros(count), np.zeros(count)
        for row, column in enumerate(columns):
            first = space.first_inputs[column.source or 0]
            if column.origin and (n_levels := len(space.features[column.origin.position].levels)):
                weights[row, first : first + n_levels] = column(np.arange(float(n_levels)))
            elif column.line is None:
                raise Unreadable(column.cause or "it computes with text")
            else:
                weights[row, first], bias[row], bulk[row] = column.line[:3]
            if column.source in flags:
                weights[row, flags[column.source]] = column(np.array([np.nan]))[0] - bias[row]
        return Affine(self, (count,), weights, bias, bulk)

    def tensor(self, first: int, shape: tuple[int, ...]) -> "Affine":
        """Consecutive variables, as a tensor."""
        size = int(np.prod(shape))
        weights = np.eye(size, first + size, k=first)
        return Affine(self, shape, weights, np.zeros(size), np.zeros(size))


@dataclass(frozen=True, eq=False)
class Affine:
    """Element i, in row-major order, is `weights[i] . variables + bias[i]`."""

    variables: Variables
    shape: tuple[int, ...]
    weights: Floats  # later variables than it has columns for have weight zero
    bias: Floats
    # The sum of squares of the constants added on the way. They may cancel in `bias`, but
    # the rounding errors that they cause do not.
    bulk: Floats

    __array_ufunc__ = None  # makes arrays defer to the reflected operators below

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def positions(self) -> Ints:
        return np.arange(len(self.bias)).reshape(self.shape)

    def take(self, positions: Ints) -> "Affine":
        """The tensor, shaped like `positions`, of the elements that they name."""
        check_size(positions.size, MAX_NEURONS, "values in one layer")
        flat: Any = positions.ravel()
        if np.array_equal(flat, np.arange(len(self.bias))):
            flat = slice(None)
        parts = self.weights[flat], self.bias[flat], self.bulk[flat]
        return Affine(self.variables, positions.shape, *parts)

    def activate(self, curve: str, shift: Floats | float = 0.0) -> "Affine":
        variables, first = self.variables, self.variables.count
        check_size(first - variables.n_inputs + len(self.bias), MAX_NEURONS, "neurons")
        shifts = np.broadcast_to(shift, self.shape).ravel()
        variables.activations.append(Activation(curve, self, variables.current_node, shifts))
        return variables.tensor(first, self.shape)

    def as_link(self, element: int) -> tuple["Affine", Link]:
        """An element as an increasing function of a score, which is itself if it has no curve."""
        read = np.flatnonzero(self.weights[element])
        found = self.variables.curve_at(read[0]) if len(read) == 1 else None
        if found is None:
            return self.take(np.array([element])), Link()
        step, position = found
        scale = float(self.weights[element, read[0]])
        score = step.argument.take(np.array([position])) * float(np.sign(scale))
        return score, Link(step.curve, scale, float(self.bias[element]))

    def is_constant(self, value: float) -> bool:
        """Whether every element is this value, but for the rounding of float32 constants."""
        return bool(
            np.allclose(self.weights, 0, atol=1e-6) and np.allclose(self.bias, value, atol=1e-6)
        )

    def __add__(self, other: "Tensor | float") -> "Affine":
        shape = np.broadcast_shapes(self.shape, np.shape(other))
        left, right = self._spread(self, shape), self._spread(other, shape)
        width = max(left.weights.shape[1], right.weights.shape[1])
        weights = widen(left.weights, width) + widen(right.weights, width)
        bias = left.bias + right.bias
        return Affine(self.variables, shape, weights, bias, left.bulk + right.bulk)

    def __mul__(self, other: "Tensor | float") -> "Affine":
        if isinstance(other, Affine):
            raise NotAffineError("multiplies two values that both depend on the input")
        shape = np.broadcast_shapes(self.shape, np.shape(other))
        left, factors = self._spread(self, shape), np.broadcast_to(other, shape).ravel()
        parts = left.weights * factors[:, None], left.bias * factors, left.bulk * factors**2
        return Affine(self.variables, shape, *parts)

    def __matmul__(self, matrix: "Tensor") -> "Affine":
        if isinstance(matrix, Affine):
            raise NotAffineError("multiplies two values that both depend on the input")
        if matrix.ndim > 2 or self.shape[-1] != len(matrix):
            raise ValueError(f"shapes {self.shape} and {matrix.shape} do not fit")
        shape = self.shape[:-1] + matrix.shape[1:]
        check_size(int(np.prod(shape)), MAX_NEURONS, "values in one layer")
        self.variables.note_centres(self)
        mixing = matrix.reshape(len(matrix), -1).T
        weights = mixing @ self.weights.reshape(-1, len(matrix), self.weights.shape[1])
        bias = self.bias.reshape(-1, len(matrix)) @ mixing.T
        bulk = self.bulk.reshape(-1, len(matrix)) @ mixing.T**2
        weights = weights.reshape(bias.size, -1)
        return Affine(self.variables, shape, weights, bias.ravel(), bulk.ravel())

    def __rmatmul__(self, matrix: np.ndarray) -> "Affine":
        return rearrange(np.transpose, rearrange(np.transpose, self) @ matrix.T)

    def __truediv__(self, other: "Tensor") -> "Affine":
        return self * (1 / other)

    def __rtruediv__(self, other: "Tensor | float") -> "Affine":
        raise NotAffineError("divides by a value that depends on the input")

    def __neg__(self) -> "Affine":
        return self * -1.0

    def __sub__(self, other: "Tensor | float") -> "Affine":
        return self + -other

    def __rsub__(self, other: "Tensor | float") -> "Affine":
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def _spread(self, value: "Tensor | float", shape: tuple[int, ...]) -> "Affine":
        """An operand, constant or not, broadcast to `shape`."""
        if not isinstance(value, Affine):
            bias = np.ravel(value).astype(np.float64)
            value = Affine(self.variables, np.shape(value), np.zeros((len(bias), 0)), bias, bias**2)
        return value.take(np.broadcast_to(value.positions, shape))


Tensor = Affine | np.ndarray


def widen(weights: Floats, width: int) -> Floats:
    missing = width - weights.shape[1]
    return np.pad(weights, ((0, 0), (0, missing))) if missing else weights


def rearrange(move: Callable[..., np.ndarray], *tensors: Any) -> Any:
    """Apply a function that only moves elements about to tensors, constant or not."""
    traced = next((tensor for tensor in tensors if isinstance(tensor, Affine)), None)
    if traced is None:
        return move(*tensors)
    parts = [traced._spread(tensor, tensor.shape) for tensor in tensors]
    if len(parts) == 1:
        return traced.take(np.asarray(move(traced.positions)))
    width = max(part.weights.shape[1] for part in parts)
    bias = np.concatenate([part.bias for part in parts])
    weights = np.vstack([widen(part.weights, width) for part in parts])
    bulk = np.concatenate([part.bulk for part in parts])
    firsts = np.cumsum([0] + [len(part.bias) for part in parts[:-1]])
    positions = move(*(part.positions + first for part, first in zip(parts, firsts, strict=True)))
    return Affine(traced.variables, bias.shape, weights, bias, bulk).take(positions)
