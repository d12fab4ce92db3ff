"""From a model's file, its bytes or a fitted object to a `Model`."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from typing import Any

import numpy as np

from optworkers.counterfactual.models.boosters.files import read_booster
from optworkers.counterfactual.models.choice import choose, is_same_class
from optworkers.counterfactual.models.comparison import compared, with_usual_size, witness_rows
from optworkers.counterfactual.models.fitted.judges import libraries_of
from optworkers.counterfactual.models.fitted.reading import read_fitted
from optworkers.counterfactual.models.fitted.table import Example
from optworkers.counterfactual.models.formats import Format, format_of
from optworkers.counterfactual.models.model import Model
from optworkers.counterfactual.models.readers.assembly import onnx_reading
from optworkers.counterfactual.models.readers.files import read_file
from optworkers.counterfactual.models.readers.graph import MAX_BYTES, check_size
from optworkers.counterfactual.models.readers.npz_file import npz_reading
from optworkers.counterfactual.models.reading import Reading
from optworkers.counterfactual.models.script_judge import ScriptJudge
from optworkers.errors import InputError
from optworkers.io.scripts import Script, split_script
from optworkers.io.storage import without_credentials


def load_model(
    location: Any,
    output: str | int | None = None,
    wanted_class: str | int | None = None,
    *,
    example: Any = None,
) -> Model:
    """Read a model from a path or URI, the bytes of a file, a fitted object or a function.

    A path such as `scoring.py:model` runs that Python file, and takes the name from it.

    `output` is a class, name or index, if the model gives several numbers. With `wanted_class`,
    the target is that the model predicts that class. `example` is a table like the one that a
    fitted object was trained on, which tells its columns' types; or a module's arguments.
    The object is copied, so the result stays as it is if you fit the object again. One that
    cannot be copied is read anew by each `explain`.
    """
    try:
        location = deepcopy(location) if is_fitted_object(location) else location
    except Exception:  # it holds a lock, a connection or a tensor in mid-training
        load = partial(_loaded, location, output, wanted_class, example)
        return replace(load(), read_again=load)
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
        models.append(source.read_again() if source.read_again else source)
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
        case Format.LIGHTGBM:  # it adds in doubles, and a file has no step before or after it
            inputs, (output,) = read_booster(content, Format.LIGHTGBM, example.hints)
            if not isinstance(structure := output.structure, str):
                structure = structure._replace(roundoff=2.0**-53)
            return Reading(inputs, [output._replace(structure=structure)])
        case booster:
            return read_booster(content, booster, example.hints)


def chosen(reading: Reading, output: Any, wanted_class: Any, example: Example) -> Model:
    """The model of one output or class, with its structure only if its judge bears that out."""
    choice = choose(reading.outputs, output, wanted_class)
    cells = example.cells(reading.inputs)
    if isinstance(scores := choice.scores(), str):
        model = Model(reading.inputs, choice, None, scores)
    else:
        model = Model(reading.inputs, choice, scores)
    if (model := compared(model, cells)).structure or choice.is_class:
        return model
    # No row's margin may depend on the other rows.
    reference = Example(None if example.is_the_batch else example.table)
    return with_usual_size(model, reference.cells(reading.inputs))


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
    location = fspath(source) if isinstance(source, str | PathLike) else None
    with naming(location):
        if location and (parts := split_script(location)):
            script = Script(*parts, read_file(parts[0]))
            return _scripted(script, output, wanted_class, example)
        reading = read(source, example)
        example = example if is_fitted_object(source) else Example(None)
        return chosen(reading, output, wanted_class, example)


def _scripted(script: Script, output: Any, wanted_class: Any, example: Example) -> Model:
    if not is_fitted_object(fitted := script.run()):
        raise InputError(f"it is of type {type(fitted).__name__}, not a fitted object or function.")
    reading = read(fitted, example)
    model = chosen(reading, output, wanted_class, example)
    position = [each.judge for each in reading.outputs].index(model.judge)
    cells = witness_rows(model.inputs, example.cells(model.inputs))
    is_scored = np.isfinite(numbers := model.numbers(cells)).all(axis=1)
    witness = cells[is_scored], numbers[is_scored]
    judge = ScriptJudge(model.judge, script, partial(read, example=example), position, *witness)
    return replace(
        model, choice=model.choice._replace(output=model.choice.output._replace(judge=judge))
    )
