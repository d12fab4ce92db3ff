"""From a model's file, its bytes or a fitted object to a `Model`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

from optworkers.counterfactual.models.boosters.files import read_booster
from optworkers.counterfactual.models.choice import choose, is_same_class
from optworkers.counterfactual.models.comparison import compared
from optworkers.counterfactual.models.fitted.judges import libraries_of
from optworkers.counterfactual.models.fitted.reading import read_fitted
from optworkers.counterfactual.models.fitted.table import Example
from optworkers.counterfactual.models.formats import Format, format_of
from optworkers.counterfactual.models.model import Model
from optworkers.counterfactual.models.readers.assembly import npz_reading, onnx_reading
from optworkers.counterfactual.models.readers.files import read_file
from optworkers.counterfactual.models.readers.graph import MAX_BYTES, check_size
from optworkers.counterfactual.models.reading import Reading
from optworkers.errors import InputError
from optworkers.io.storage import without_credentials


def load_model(
    location: Any,
    output: str | int | None = None,
    wanted_class: str | int | None = None,
    *,
    example: Any = None,
) -> Model:
    """Read a model from a path or URI, from the bytes of a file, or from a fitted object.

    `output` is a class, name or index, if the model gives several numbers. With `wanted_class`,
    the target is that the model predicts that class. `example` is a table like the one that a
    fitted object was trained on, which tells its columns' types; or a module's arguments.
    The object is copied, so the result stays as it is if you fit the object again.
    """
    with suppress(Exception):  # an object that holds a lock or a connection is used as it is
        location = deepcopy(location) if is_fitted_object(location) else location
    return _loaded(location, output, wanted_class, example)


def load_models(
    sources: Any, output: str | int | None, wanted_class: str | None, example: Any
) -> list[Model]:
    """One model or a list of them, each as `load_model` takes it or gives it, for use at once."""
    models = []
    for source in sources if isinstance(sources, list | tuple) and sources else [sources]:
        if not isinstance(source, Model):
            source = _loaded(source, output, wanted_class, example)
        elif output is not None:
            raise InputError("The model is already loaded. Give `output` to `load_model` instead.")
        elif not is_same_class(wanted_class, source.wanted_class):
            raise InputError(
                "Give the same class to `load_model`, as `wanted_class`, and `target`."
            )
        models.append(source)
    return models


def is_fitted_object(source: Any) -> bool:
    return not isinstance(source, str | PathLike | bytes | bytearray | memoryview | Model)


def side_files(location: str) -> list[str]:
    """The other files that hold parts of a model."""
    with naming(location):
        try:
            content = read_file(location)
        except InputError:  # it may be on the cluster; else loading it says what is wrong
            return []
        if format_of(content) != Format.ONNX:
            return []
        from optworkers.counterfactual.models.readers.onnx_file import onnx_side_files

        return onnx_side_files(content, location)


def read(source: Any, example: Example) -> Reading:
    """All that a model returns, before one output is chosen."""
    if "torch" in libraries_of(source):
        from optworkers.counterfactual.models.fitted.modules import Names, read_module

        return read_module(source, example.table, Names())
    if hasattr(source, "SerializeToString"):
        source = source.SerializeToString()
    if is_fitted_object(source):
        return read_fitted(source, example)
    location = fspath(source) if isinstance(source, str | PathLike) else None
    content = bytes(source) if location is None else read_file(location)
    check_size(len(content), MAX_BYTES, "bytes")
    match format_of(content):
        case Format.ONNX:
            return onnx_reading(content, location)
        case Format.NPZ:
            return npz_reading(content)
        case booster:
            return read_booster(content, booster, example.hints)


def chosen(reading: Reading, output: Any, wanted_class: Any, example: Example) -> Model:
    """The model of one output or class, with its structure only if its judge bears that out."""
    choice = choose(reading.outputs, output, wanted_class)
    cells = example.cells(reading.inputs)
    if isinstance(scores := choice.scores(), str):
        return compared(Model(reading.inputs, choice, None, scores), cells)
    return compared(Model(reading.inputs, choice, scores), cells)


@contextmanager
def naming(location: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        subject = f"The model {without_credentials(location)}" if location else "The model"
        error.args = (f"{subject} cannot be used: {error}",)
        raise


def _loaded(source: Any, output: Any, wanted_class: Any, example: Any) -> Model:
    example = example if isinstance(example, Example) else Example(example)
    with naming(fspath(source) if isinstance(source, str | PathLike) else None):
        reading = read(source, example)
        example = example if is_fitted_object(source) else Example(None)
        return _usable(chosen(reading, output, wanted_class, example))


def _usable(model: Model) -> Model:
    """No search takes a network whose inputs are curved."""
    for bend in model.structure.bends.values() if model.structure else ():
        return replace(model, structure=None, why_no_proofs=f"its {bend.name} step is not linear")
    return model
