"""Reads the .npz layout of docs/counterfactual-models.md."""

import io
import zipfile
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.inputs import ModelInput, space_of
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.readers.affine import Affine, Variables
from optworkers.counterfactual.models.readers.folding import fold
from optworkers.counterfactual.models.readers.graph import MAX_BYTES, MAX_INPUTS, check_size
from optworkers.counterfactual.models.readers.operators import leaky_relu
from optworkers.counterfactual.models.reading import Judge, Output, Reading, Unit
from optworkers.counterfactual.models.structure import Structure
from optworkers.counterfactual.problem import Predictor
from optworkers.errors import InputError, did_you_mean

FORMAT_VERSION = 1
SETTINGS = (
    *("input_mean", "input_scale", "output_mean", "output_scale"),
    *("negative_slope", "sigmoid", "feature_names", "format_version"),
)
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class ArrayJudge(Judge):
    """An .npz file has no runtime, but at least its inputs and outputs are in its own type."""

    structure: Structure
    inputs: tuple[ModelInput, ...]
    dtype: np.dtype

    def predict(self, cells: Floats) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            sums = self._predictor.measure(cells.astype(self.dtype).astype(float))[0]
            return self.structure.links[0].to_output(sums).astype(self.dtype).astype(float)

    @cached_property
    def _predictor(self) -> Predictor:
        return self.structure.predictor(self.inputs, space_of(self.inputs))


def npz_reading(content: bytes) -> Reading:
    arrays = _read_arrays(io.BytesIO(content))
    n_layers = len(list(takewhile(lambda layer: f"W{layer}" in arrays, count())))
    _check_keys(arrays, n_layers)
    stored = arrays.pop("feature_names", None)
    _check_shapes(arrays, n_layers)
    first = arrays["W0"]
    dtype, width = first.dtype if first.dtype.kind == "f" else np.dtype(np.float64), first.shape[1]
    names = [None] * width if stored is None else stored.astype(str).ravel().tolist()
    if stored is not None and not len(set(names)) == len(names) == width:
        raise InputError(
            f"its `feature_names` hold {len(set(names))} different names for {width} inputs."
        )
    inputs = tuple(ModelInput(x, dtype="float16" if dtype == np.float16 else "") for x in names)
    with np.errstate(all="ignore"):
        terms = fold(_scores({key: x.astype(float) for key, x in arrays.items()}, n_layers))
    n_outputs, has_sigmoid = len(terms.network.output.bias), bool(arrays.get("sigmoid", False))
    links = (Link("sigmoid" if has_sigmoid else "identity"),) * n_outputs
    structure = Structure(terms, links, float(np.finfo(dtype).eps) / 2)
    unit: Unit = "probability" if has_sigmoid and n_outputs == 1 else ""
    judge = ArrayJudge(structure, inputs, dtype)
    return Reading(inputs, [Output(judge, "output", n_outputs, unit, structure)])


def _scores(arrays: Arrays, n_layers: int) -> Affine:
    check_size(width := arrays["W0"].shape[1], MAX_INPUTS, "inputs")
    inputs = Variables(width).tensor(0, (width,))
    value = scaled = (inputs - arrays.get("input_mean", 0)) / arrays.get("input_scale", np.ones(1))
    for layer in range(n_layers):
        value = leaky_relu(value, arrays.get("negative_slope", 0)) if layer else value
        value = value @ arrays[f"W{layer}"].T + arrays.get(f"b{layer}", 0)
        if f"U{layer}" in arrays:
            value += scaled @ arrays[f"U{layer}"].T
    return value * arrays.get("output_scale", 1) + arrays.get("output_mean", 0)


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
