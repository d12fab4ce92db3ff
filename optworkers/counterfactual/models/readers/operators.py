"""ONNX operators on `Affine` tensors. Those that only move values about take any array too.

Inputs are positional and attributes are keywords, so that an attribute which is not understood
is an error and never ignored.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from optworkers.counterfactual.models.readers.affine import (
    Affine,
    NotAffineError,
    Tensor,
    rearrange,
)
from optworkers.counterfactual.models.readers.graph import Operation
from optworkers.errors import InputError

# Runtimes and exporters write "no limit" as the largest float32.
NO_LIMIT = float(np.finfo(np.float32).max)
# A clamp further out than this is written so that it adds no rounding while it is idle. Nearer ones
# are written so that they keep a convex network convex, at under 1e-3 of margin.
FAR_LIMIT = 1e3
# PyTorch returns the argument of a softplus above 20, where they differ by 2e-9.
SOFTPLUS_THRESHOLD = 20


class Comparison(NamedTuple):
    """`value > limit`, of which only one use can be read: see `where`."""

    value: Affine
    limit: np.ndarray


def leaky_relu(x: Affine, alpha: Any = 0.01) -> Affine:
    """A skip plus a ReLU. Both factors are at least zero for a slope in [0, 1]: still convex."""
    slope = np.asarray(alpha, np.float64)
    return x * slope + x.activate("relu") * (1 - slope)


def maximum(x: Tensor, y: Tensor) -> Tensor:
    if not isinstance(x, Affine):
        return maximum(y, x) if isinstance(y, Affine) else np.maximum(x, y)
    if isinstance(y, Affine):
        return y + (x - y).activate("relu")
    has_limit, is_far = ~(y <= -NO_LIMIT), y < -FAR_LIMIT
    limit, sense = np.where(has_limit, y, 0), np.where(is_far, -1.0, 1.0)
    excess = (x * sense).activate("relu", -sense * limit) * has_limit
    return excess + x * is_far + np.where(is_far, 0, limit)


def minimum(x: Tensor, y: Tensor) -> Tensor:
    return -maximum(-x, -y)


def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else maximum(x, np.asarray(min, np.float64))
    return x if max is None else minimum(x, np.asarray(max, np.float64))


def softmax(is_log: bool, x: Affine, *, axis: int = -1, flattens: bool = False) -> Affine:
    """Before opset 13, it `flattens` all axes from `axis` on into one."""
    if flattens:
        return reshape(softmax(is_log, flatten(x, axis=axis)), np.array(x.shape))
    if x.shape[axis] == 2:
        log_odds = x - rearrange(partial(np.flip, axis=axis), x)
        return -(-log_odds).activate("softplus") if is_log else log_odds.activate("sigmoid")
    if not 2 < x.shape[axis] == prod(x.shape):
        raise NotAffineError("is not over one row's classes")
    return x.activate("softmax")  # its logarithm ranks the classes alike, and no more is read


def post_transformed(scores: Affine, post_transform: str) -> Affine:
    """The last step of ONNX's operators for linear models and trees."""
    if post_transform == "LOGISTIC":
        return scores.activate("sigmoid")
    if post_transform == "SOFTMAX":
        return softmax(False, scores)
    if post_transform != "NONE":
        raise NotAffineError(f"ends in {post_transform}")
    return scores


def after_trees(sums: Affine, operation: Operation) -> Affine:
    """A classifier of two classes may have one sum, which the runtime makes into two columns."""
    transform = operation.attributes.get("post_transform", "NONE")
    if not isinstance(transform, str):
        transform = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")[transform]
    if operation.operator == "TreeEnsembleClassifier" and sums.shape == (1, 1):
        is_share = transform == "NONE" and gives_votes(operation)
        sums = concat(1 - sums if is_share else -sums, sums, axis=1)
    return post_transformed(sums, transform)


def gives_votes(operation: Operation) -> bool:
    """Whether it is a classifier whose leaves hold shares of a vote, as a forest's do."""
    attributes = operation.attributes
    leaves = attributes.get("class_weights", attributes.get("class_weights_as_tensor"))
    return leaves is not None and bool(np.min(leaves) >= 0)


def linear_regressor(
    x: Affine, *, coefficients: Any, intercepts: Any = 0, targets: int = 1, **last: str
) -> Affine:
    weights = np.reshape(coefficients, (targets, -1)).astype(np.float64)
    scores = reshape(x, np.array([1, -1])) @ weights.T + np.asarray(intercepts, np.float64)
    return post_transformed(scores, **{"post_transform": "NONE"} | last)


def linear_classifier(
    x: Affine,
    *,
    intercepts: Any,
    classlabels_ints: Any = (),
    classlabels_strings: Any = (),
    multi_class: int = 0,
    **rest: Any,
) -> tuple[None, Affine]:
    return None, linear_regressor(x, intercepts=intercepts, targets=len(intercepts), **rest)


def normalizer(x: Affine, *, norm: str = "MAX") -> Affine:
    """Exporters put one after probabilities, which add up to 1 already."""
    scores, links = zip(*map(x.as_link, range(len(x.bias))), strict=True)
    are_opposite = len(scores) == 2 and (scores[0] + scores[1]).is_constant(0)
    curves = {link.curve for link in links}
    if norm == "L1" and (curves == {"softmax"} or (curves == {"sigmoid"} and are_opposite)):
        return x
    if curves == {"sigmoid"}:
        raise NotAffineError("rescales one-vs-rest probabilities, unlike skl2onnx's `raw_scores`")
    raise NotAffineError("divides a row by its norm, which is not linear")


def greater(x: Tensor, y: Tensor) -> Comparison:
    if not isinstance(x, Affine) or isinstance(y, Affine):
        raise NotAffineError("makes a step, which a ReLU network cannot")
    return Comparison(x, y)


def where(condition: Any, x: Tensor, y: Tensor) -> Tensor:
    """A mask of constants, or softplus as PyTorch writes it: `x if z > 20 else softplus(z)`."""
    if isinstance(condition, np.ndarray):
        return x * condition + y * ~condition
    if isinstance(y, Affine) and np.all(condition.limit >= SOFTPLUS_THRESHOLD):
        scores, links = zip(*map(y.as_link, range(len(y.bias))), strict=True)
        z = reshape(concat(*scores, axis=0), np.array(y.shape))
        is_softplus = set(links) == {("softplus", links[0].scale, 0)}
        differences = concat(z - condition.value, z * links[0].scale - x, axis=0)
        if is_softplus and differences.is_constant(0):
            return y
    raise NotAffineError("chooses by a value that depends on the input")


def conv(x: Affine, kernel: np.ndarray, bias: Any = None, /, **attributes: Any) -> Affine:
    """A kernel that covers its whole input is a dense layer; MATLAB writes them so."""
    plain: dict[str, Any] = {"pads": 0, "dilations": 1, "group": 1, "auto_pad": ["NOTSET", "VALID"]}
    is_plain = all(
        name in ("kernel_shape", "strides") or np.isin(value, plain[name]).all()
        for name, value in attributes.items()
    )
    if not is_plain or x.shape[1:] != kernel.shape[1:]:
        raise NotAffineError("slides its kernel over the input")
    dense = flatten(x) @ kernel.reshape(len(kernel), -1).T + (0.0 if bias is None else bias)
    return reshape(dense, np.array([*dense.shape, *[1] * (x.ndim - 2)]))


def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, /, **attributes: Any) -> Tensor:
    a = rearrange(np.transpose, a) if attributes.pop("transA", 0) else a
    b = rearrange(np.transpose, b) if attributes.pop("transB", 0) else b
    return _scaled_product(a, b, c, **attributes)


def _scaled_product(a: Any, b: Any, c: Any, alpha: float = 1, beta: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * float(alpha)
    return product if c is None else product + c * float(beta)


def batch_normalization(
    x: Tensor,
    *statistics: np.ndarray,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    _refuse_training(training_mode)
    scale, bias, mean, variance = (v.reshape(-1, *[1] * (x.ndim - 2)) for v in statistics)
    return (x - mean) * (scale / np.sqrt(variance + epsilon)) + bias


def dropout(x: Tensor, ratio: Any = None, training_mode: Any = False, *, seed: int = 0) -> Tensor:
    _refuse_training(training_mode)
    return x


def _refuse_training(training_mode: Any) -> None:
    if training_mode:
        raise InputError("a layer of it is in training mode. Call model.eval() before the export.")


def concat(*parts: Tensor, axis: int) -> Any:
    return rearrange(lambda *each: np.concatenate(each, axis), *parts)


def reshape(x: Tensor, shape: np.ndarray, *, allowzero: int = 0) -> Any:
    sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape.tolist())]
    return rearrange(lambda values: values.reshape(sizes), x)


def flatten(x: Tensor, *, axis: int = 1) -> Any:
    return rearrange(lambda values: values.reshape(prod(x.shape[:axis]), -1), x)


def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    return rearrange(partial(np.squeeze, axis=None if axes is None else tuple(axes)), x)


def slice_(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    ranges = [slice(None)] * x.ndim
    for place, axis in enumerate(range(len(starts)) if axes is None else axes):
        ranges[axis] = slice(starts[place], ends[place], None if steps is None else steps[place])
    return rearrange(lambda values: values[tuple(ranges)], x)


def split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> tuple[Tensor, ...]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else split
    ends = np.cumsum(sizes)
    return tuple(slice_(x, [a], [b], [axis]) for a, b in zip(ends - sizes, ends, strict=True))


def gather(x: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    if isinstance(indices, Affine):
        raise NotAffineError("looks up a value that several inputs decide")
    return rearrange(lambda values: np.take(values, indices, axis), x)


def expand(x: Tensor, shape: np.ndarray) -> Tensor:
    return rearrange(partial(np.broadcast_to, shape=np.broadcast_shapes(x.shape, tuple(shape))), x)


def reduce_axes(
    is_mean: bool, x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    if axes is None or len(axes) == 0:
        axes = () if noop_with_empty_axes else range(x.ndim)
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        shares = np.full(x.shape[axis], 1 / x.shape[axis] if is_mean else 1.0)
        x = rearrange(partial(np.moveaxis, source=axis, destination=-1), x) @ shares
        x = rearrange(partial(np.expand_dims, axis=axis), x) if keepdims else x
    return x


MOVES: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Dropout": dropout,
    "Reshape": reshape,
    "Flatten": flatten,
    "Squeeze": squeeze,
    "Unsqueeze": lambda x, axes: rearrange(partial(np.expand_dims, axis=tuple(np.ravel(axes))), x),
    "Transpose": lambda x, *, perm=None: rearrange(partial(np.transpose, axes=perm), x),
    "Concat": concat,
    "FeatureVectorizer": lambda *parts, inputdimensions: concat(*map(flatten, parts), axis=1),
    "Slice": slice_,
    "Split": split,
    "Gather": gather,
    "Expand": expand,
    "ArrayFeatureExtractor": lambda x, indices: gather(x, indices.ravel(), axis=-1),
    "ZipMap": lambda x, **labels: x,
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **MOVES,
    "Cast": lambda x, **types: x,  # the tracer refuses one that would round
    # Linear
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Neg": operator.neg,
    "Sum": lambda *terms: reduce(operator.add, terms),
    "MatMul": operator.matmul,
    "Gemm": gemm,
    "Conv": conv,
    "ReduceSum": partial(reduce_axes, False),
    "ReduceMean": partial(reduce_axes, True),
    "BatchNormalization": batch_normalization,
    "Scaler": lambda x, *, offset=0.0, scale=1.0: (x - np.float64(offset)) * np.float64(scale),
    "LinearRegressor": linear_regressor,
    "LinearClassifier": linear_classifier,
    # Piecewise linear activations
    "Relu": lambda x: x.activate("relu"),
    "LeakyRelu": leaky_relu,
    "PRelu": leaky_relu,
    "Abs": partial(leaky_relu, alpha=-1.0),
    "Clip": clip,
    "Max": lambda *terms: reduce(maximum, terms),
    "Min": lambda *terms: reduce(minimum, terms),
    # For the last step
    "Sigmoid": lambda x: x.activate("sigmoid"),
    "Softplus": lambda x: x.activate("softplus"),
    "Exp": lambda x: x.activate("exp"),
    "Tanh": lambda x: (x * 2.0).activate("sigmoid") * 2.0 - 1.0,
    "Softmax": partial(softmax, False),
    "LogSoftmax": partial(softmax, True),
    "Normalizer": normalizer,
    "Greater": greater,
    "Where": where,
}
