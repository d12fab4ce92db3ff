"""Reads the .npz layout of docs/counterfactual-models.md into a `Graph`."""

import io
import zipfile
from itertools import count, takewhile
from typing import Any

import numpy as np

from optworkers.counterfactual.models.readers.graph import (
    MAX_BYTES,
    Graph,
    Input,
    Metadata,
    Operation,
    check_size,
)
from optworkers.errors import InputError, did_you_mean

FORMAT_VERSION = 1
SETTINGS = (
    *("input_mean", "input_scale", "output_mean", "output_scale"),
    *("negative_slope", "sigmoid", "feature_names", "format_version"),
)
Arrays = dict[str, np.ndarray]


def read_npz(content: bytes) -> Graph:
    arrays = _read_arrays(io.BytesIO(content))
    n_layers = len(list(takewhile(lambda layer: f"W{layer}" in arrays, count())))
    _check_keys(arrays, n_layers)
    names = arrays.pop("feature_names", None)
    _check_shapes(arrays, n_layers)
    first = arrays["W0"]
    dtype = first.dtype if first.dtype.kind == "f" else np.dtype(np.float64)
    nodes = _nodes(arrays, n_layers)
    return Graph(
        inputs=(Input("input", (-1, first.shape[1]), dtype),),
        constants={key: value.astype(np.float64) for key, value in arrays.items()},
        operations=(*nodes, Operation("Identity", nodes[-1].outputs, ("output",), {})),
        outputs=("output",),
        metadata=Metadata(None if names is None else tuple(names.astype(str).ravel().tolist())),
    )


def _read_arrays(content: io.BytesIO) -> Arrays:
    try:
        with zipfile.ZipFile(content) as packed:
            check_size(sum(entry.file_size for entry in packed.infolist()), MAX_BYTES, "bytes")
        with np.lib.npyio.NpzFile(content, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive.files}
    except InputError:
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy raise all kinds
        raise InputError(
            f"it is not an archive of plain arrays ({error}). Save numbers and strings, "
            "not Python objects, with numpy.savez."
        ) from None


def _check_keys(arrays: Arrays, n_layers: int) -> None:
    if np.any(arrays.get("format_version", 1) != FORMAT_VERSION):
        raise InputError("its `format_version` is not one that this release reads. Upgrade it.")
    layout = "Layers are W0, b0, then W1, U1, b1, and so on without a gap."
    if n_layers == 0:
        raise InputError(f"it has no array 'W0'. {layout}")
    known = {f"{letter}{layer}" for letter in "WUb" for layer in range(n_layers)} - {"U0"}
    for key in sorted(arrays.keys() - known - set(SETTINGS)):
        raise InputError(f"array {key!r} is unknown.{did_you_mean(key, SETTINGS)} {layout}")


def _check_shapes(arrays: Arrays, n_layers: int) -> None:
    for key, value in arrays.items():
        if value.dtype.kind not in "fiub":
            raise InputError(f"array {key!r} must hold numbers.")
        if key[0] in "WU" and value.ndim != 2:
            raise InputError(f"array {key!r} must be a matrix of (outputs, inputs).")
    n_inputs = width = arrays["W0"].shape[1]
    shapes: dict[str, tuple[int, ...]] = {"input_mean": (width,), "input_scale": (width,)}
    for layer in range(n_layers):
        height = len(arrays[f"W{layer}"])
        shapes[f"W{layer}"], shapes[f"U{layer}"] = (height, width), (height, n_inputs)
        shapes[f"b{layer}"] = (height,)
        width = height
    shapes |= {"output_mean": (width,), "output_scale": (width,)}
    for key, value in arrays.items():
        shape = shapes.get(key, ())
        if value.shape != shape and (value.size != 1 or len(shape) == 2):
            raise InputError(
                f"array {key!r} has shape {value.shape} where {shape} is needed. "
                "Matrices are (outputs, inputs), as in PyTorch."
            )


def _nodes(arrays: Arrays, n_layers: int) -> list[Operation]:
    nodes: list[Operation] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(Operation(operator, inputs, (f"step {len(nodes)}",), attributes))
        return nodes[-1].outputs[0]

    def add_if_given(operator: str, value: str, key: str) -> str:
        return add(operator, value, key) if key in arrays else value

    scaled = add_if_given("Div", add_if_given("Sub", "input", "input_mean"), "input_scale")
    value = scaled
    for layer in range(n_layers):
        if layer > 0:
            has_slope = "negative_slope" in arrays
            value = add("PRelu", value, "negative_slope") if has_slope else add("Relu", value)
        value = add_if_given("Add", add("Gemm", value, f"W{layer}", transB=1), f"b{layer}")
        if f"U{layer}" in arrays:
            value = add("Add", value, add("Gemm", scaled, f"U{layer}", transB=1))
    value = add_if_given("Add", add_if_given("Mul", value, "output_scale"), "output_mean")
    if arrays.get("sigmoid", False):
        add("Sigmoid", value)
    return nodes
