"""An ONNX model as plain data, which needs no import of onnx."""

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from optworkers.counterfactual.models.link import Link
from optworkers.errors import InputError

# Networks are dense matrices over all inputs and neurons; these limits keep them in memory.
MAX_INPUTS = 5_000
MAX_NEURONS = 8_192
MAX_BYTES = 2**30

# In the files of `save_model`: the value before the link, the prefix of a curved input, and the sum
# of trees and raw numbers, which is also the prefix of the term of each.
SCORE, CURVED, SLOPED = "score::", "curved::", "sloped::"
OUR_PRODUCER = "optworkers"
TREE_OPERATORS = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
# By their codes in ONNX.
DTYPES = {
    code: np.dtype(name)
    for code, name in {
        **{1: "<f4", 10: "<f2", 11: "<f8"},
        **{2: "u1", 3: "i1", 5: "<i2", 6: "<i4", 7: "<i8", 8: "str", 9: "bool"},
    }.items()
}


class Operation(NamedTuple):
    operator: str
    inputs: tuple[str, ...]  # an empty name is an optional input left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    name: str = ""
    on_constants: Callable[..., tuple[np.ndarray, ...]] | None = None  # runs it in its runtime

    def __str__(self) -> str:
        return f"node {self.name or self.outputs[0]!r} ({self.operator})"


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]  # for one row; a leading -1 is the batch axis
    dtype: np.dtype

    @property
    def width(self) -> int:
        return abs(prod(self.shape))


class Metadata(NamedTuple):
    """What a file says of its model. All fields but the last are keys of ONNX's metadata."""

    feature_names: tuple[str, ...] | None = None
    feature_levels: Mapping[str, tuple[str, ...]] = {}
    class_names: tuple[str, ...] = ()
    accepts_empty: tuple[str, ...] | None = None  # if given, no other feature does
    integer_features: tuple[str, ...] = ()
    feature_details: Mapping[str, Mapping[str, Any]] = {}  # the last fields of `ModelInput`
    threshold: float | None = None  # as in `Output`
    link: Link | None = None  # from the value named `SCORE` to the output, or its second column
    producer: str = ""  # the exporter


class Graph(NamedTuple):
    inputs: tuple[Input, ...]
    constants: dict[str, np.ndarray]
    operations: tuple[Operation, ...]  # each after those that it reads
    outputs: tuple[str, ...]
    metadata: Metadata

    def leading_to(self, outputs: Iterable[str]) -> list[Operation]:
        """The operations that these values need."""
        needed, operations = set(outputs), []
        for operation in reversed(self.operations):
            if needed.intersection(operation.outputs):
                needed.update(filter(None, operation.inputs))
                operations.append(operation)
        return operations[::-1]


def check_size(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(
            f"it has {count:,} or more {what}, and the limit is {limit:,}. Train a smaller model."
        )
