"""From a model's file, its bytes or a fitted object to a `Model`."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike, fspath
from pathlib import PurePosixPath
from typing import Any

from optworkers.counterfactual.models.ensembles.native import read_native
from optworkers.counterfactual.models.fitted.conversion import Converted, Names, compare, convert
from optworkers.counterfactual.models.fitted.example import Example
from optworkers.counterfactual.models.formats import Format, format_of
from optworkers.counterfactual.models.model import Model, is_same_class
from optworkers.counterfactual.models.network_model import GraphModel
from optworkers.counterfactual.models.readers.assembly import npz_model, onnx_model
from optworkers.counterfactual.models.readers.files import read_file
from optworkers.counterfactual.models.readers.graph import MAX_BYTES, check_size
from optworkers.errors import InputError
from optworkers.io.storage import locate, without_credentials, without_options, write_whole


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
    """
    if isinstance(location, str | PathLike):
        location = fspath(location)
        with _naming(location):
            return _read(read_file(location), location, output, wanted_class)
    with _naming(None):
        if isinstance(location, bytes | bytearray | memoryview):
            return _read(bytes(location), None, output, wanted_class)
        model = _read_converted(convert(location, example, Names()), output, wanted_class)
        return model if isinstance(model, GraphModel) else _noting_integers(model, Example(example))


def load_models(
    sources: Any, output: str | int | None, wanted_class: str | None, example: Any
) -> list[Model]:
    """One model or a list of them, each as `load_model` takes it or gives it."""
    models = []
    for source in sources if isinstance(sources, list | tuple) and sources else [sources]:
        if not isinstance(source, Model):
            source = load_model(source, output, wanted_class, example=example)
        elif output is not None:
            raise InputError("The model is already loaded. Give `output` to `load_model` instead.")
        elif not is_same_class(wanted_class, source.wanted_class):
            raise InputError(
                "Give the same class to `load_model`, as `wanted_class`, and `target`."
            )
        models.append(source)
    return models


def save_model(
    fitted: Any,
    path: str | PathLike[str],
    *,
    example: Any = None,
    features: Sequence[str] | None = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
    classes: Sequence[Any] | None = None,
) -> None:
    """Write a fitted object as a file that jobs read, once it is known to predict the same.

    The path ends in .onnx; or in .json for XGBoost, or .txt for LightGBM, without a pipeline.
    For a PyTorch module, `features`, `levels` and `classes` are stored so that jobs need not
    repeat them.
    """
    location = fspath(path)
    with _naming(None):
        converted = convert(fitted, example, Names(features, levels, classes), _suffix(location))
        if _suffix(location) != converted.suffix:
            raise InputError(f"it is saved as a {converted.suffix} file. End the path in that.")
        try:
            _read_converted(converted, 0, None)
        except InputError as error:  # one probability among three is no target, but its class is
            try:
                _read_converted(converted, None, getattr(fitted, "classes_", classes or [0])[0])
            except InputError:
                raise error from None
    filesystem, file = locate(location)
    try:
        write_whole(filesystem, file, converted.content, posixpath.dirname(file))
    except OSError as error:
        raise InputError(f"{without_credentials(location)} cannot be written: {error}") from error


def is_fitted_object(source: Any) -> bool:
    return not isinstance(source, str | PathLike | bytes | bytearray | memoryview | Model)


def side_files(location: str) -> list[str]:
    """The other files that hold parts of a model."""
    with _naming(location):
        try:
            content = read_file(location)
        except InputError:  # it may be on the cluster; else loading it says what is wrong
            return []
        if format_of(content) != Format.ONNX:
            return []
        from optworkers.counterfactual.models.readers.onnx_file import onnx_side_files

        return onnx_side_files(content, location)


def _read_converted(converted: Converted, output: Any, wanted_class: Any) -> Model:
    model = _read(converted.content, None, output, wanted_class)
    if converted.original and isinstance(model, GraphModel):
        compare(model, converted.original)
    return model


def _noting_integers(model: Any, example: Example) -> Model:
    """The files of XGBoost and LightGBM have no place for what a graph's metadata says of this."""
    inputs = (own._replace(seen_whole=example.is_integer(own.name)) for own in model.inputs)
    return replace(model, inputs=tuple(inputs))


def _read(content: bytes, location: str | None, output: Any, wanted_class: Any) -> Model:
    check_size(len(content), MAX_BYTES, "bytes")
    match format_of(content):
        case Format.ONNX:
            return onnx_model(content, location, output, wanted_class)
        case Format.NPZ:
            return npz_model(content, output, wanted_class)
        case booster:
            return read_native(content, booster, output, wanted_class)


@contextmanager
def _naming(location: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        subject = f"The model {without_credentials(location)}" if location else "The model"
        error.args = (f"{subject} cannot be used: {error}",)
        raise


def _suffix(location: str) -> str:
    return PurePosixPath(without_options(location)).suffix.lower()
