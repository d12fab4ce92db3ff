"""Writes a fitted object as a file for jobs, once that is known to predict as the object does."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from optworkers.counterfactual.models.comparison import compared, plain_rows
from optworkers.counterfactual.models.fitted.boosters import booster_file, is_booster
from optworkers.counterfactual.models.fitted.judges import libraries_of
from optworkers.counterfactual.models.fitted.table import Example
from optworkers.counterfactual.models.load import chosen, naming, read
from optworkers.counterfactual.models.model import Model
from optworkers.counterfactual.models.reading import Reading
from optworkers.counterfactual.models.structure import POINTS, Unreadable
from optworkers.errors import InputError
from optworkers.io.storage import locate, without_credentials, without_options, write_whole

IN_A_JOB = 'A job can load it from your own Python file, as in `model = "scoring.py:model"`.'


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
    suffix = PurePosixPath(without_options(location)).suffix.lower()
    with naming(None):
        if "torch" in libraries_of(fitted):
            from optworkers.counterfactual.models.fitted.modules import Names, exported, judged_by

            names = Names(features, levels, classes)
            content, own_suffix = exported(fitted, example, names), ".onnx"
            original = judged_by(fitted, read(content, Example(None)))
        elif any(given is not None for given in (features, levels, classes)):
            raise InputError("only a PyTorch module takes `features`, `levels` and `classes`.")
        else:
            original = read(fitted, Example(example))
            content, own_suffix = _file_of(fitted, original, suffix)
        if suffix != own_suffix:
            raise InputError(f"it is saved as a {own_suffix} file. End the path in that.")
        written = read(content, Example(None))
        for last in (-2, -1) if written.outputs[-1].name == POINTS else (-1,):
            theirs, ours = (x._replace(outputs=[x.outputs[last]]) for x in (original, written))
            _check(theirs, ours, Example(example), suffix)
    filesystem, file = locate(location)
    try:
        write_whole(filesystem, file, content, posixpath.dirname(file))
    except OSError as error:
        raise InputError(f"{without_credentials(location)} cannot be written: {error}") from error


def _file_of(fitted: Any, reading: Reading, suffix: str) -> tuple[bytes, str]:
    if hasattr(fitted, "SerializeToString"):
        return fitted.SerializeToString(), ".onnx"
    if is_booster(fitted) and suffix != ".onnx":
        return booster_file(fitted)
    from optworkers.counterfactual.models.writing import onnx_file

    points = [x.structure for x in reading.outputs if x.name == POINTS]
    output = reading.outputs[-1 - len(points)]
    try:
        if isinstance(structure := output.structure, str):
            raise Unreadable(structure)
        terms = (x.terms for x in points if not isinstance(x, str))
        return onnx_file(reading.inputs, output, structure, *terms), ".onnx"
    except Unreadable as reason:
        raise InputError(f"no file can hold it, since {reason}. {IN_A_JOB}") from None


def _check(original: Reading, written: Reading, example: Example, suffix: str) -> None:
    """What a job will prove about the file must hold in the object's own `predict`."""
    theirs, ours = _last_of(original, example), _last_of(written, Example(None))
    if ours.structure is None:  # a module, whose numbers are all that can be compared
        cells = plain_rows(ours.inputs)
        expected, found = theirs.numbers(cells), ours.numbers(cells)
        agrees = np.allclose(found, expected, 1e-3, 1e-3 * np.abs(expected).max(), equal_nan=True)
        fault = "" if agrees else theirs.why_no_proofs or ours.why_no_proofs
    else:
        fault = theirs.why_no_proofs or _misreading(theirs, ours, example)
    if fault:
        remedy = IN_A_JOB if suffix == ".onnx" or theirs.why_no_proofs else "Save it as .onnx."
        raise InputError(f"a {suffix} file would not predict as it does: {fault}. {remedy}")


def _misreading(theirs: Model, ours: Model, example: Example) -> str:
    """A library's own file may not store the levels as the object has them."""
    for one, other in zip(theirs.inputs, ours.inputs, strict=True):
        if len(one.levels) != len(other.levels):
            return f"it does not store all levels of {one.name!r}"
    judged = replace(theirs, structure=ours.structure)
    return compared(judged, example.cells(theirs.inputs)).why_no_proofs


def _last_of(reading: Reading, example: Example) -> Model:
    """The model of its last class, or else of its first number."""
    output = reading.outputs[-1]
    reading = reading._replace(outputs=[output])
    if len(output.classes) > 1 or (output.width > 2 and output.unit != "value"):
        return chosen(reading, None, (output.classes or [output.width - 1])[-1], example)
    return chosen(reading, 0, None, example)
