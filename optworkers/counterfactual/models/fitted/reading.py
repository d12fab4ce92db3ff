"""From a fitted object, or a function of a table, to its inputs, its judge and its structure."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.choice import plain_label
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.comparison import plain_rows
from optworkers.counterfactual.models.fitted.composition import base_row, composed, one_change_each
from optworkers.counterfactual.models.fitted.encoders import note_levels
from optworkers.counterfactual.models.fitted.judges import (
    FittedJudge,
    in_words,
    kind_of,
    kinds_of,
    libraries_of,
    quietly,
)
from optworkers.counterfactual.models.fitted.numbers import table_column
from optworkers.counterfactual.models.fitted.scorecards import scorecard
from optworkers.counterfactual.models.fitted.steps import UnreadableStep, side_by_side
from optworkers.counterfactual.models.fitted.table import (
    DOUBLE,
    Example,
    Table,
    TableColumn,
    level_name,
)
from optworkers.counterfactual.models.fitted.wrappers import Member, Opened, opened
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.network_model import NetworkSum
from optworkers.counterfactual.models.readers.assembly import unit_of
from optworkers.counterfactual.models.reading import JudgeError, Output, Reading, Unit
from optworkers.counterfactual.models.structure import POINTS, Structure, Unreadable
from optworkers.errors import InputError
from optworkers.io.frames import column_labels

ROWS_TRIED_ALONE, COLUMNS_TRIED_ALONE = 32, 16
OUTPUT_NAMES = {"predict_proba": "probabilities", "decision_function": "logits"}


def read_fitted(fitted: Any, example: Example) -> Reading:
    with quietly():
        parts = opened(fitted, example.hints_for_fitted)
        # A Scorecard has all the methods of a classifier and no classes, whatever its estimator.
        has_points = kind_of(fitted) == "optbinning.Scorecard"
        owner = fitted.estimator_ if has_points else fitted
        method = _method_of(owner, parts.members[0].last)
        table = Table.of(example, _input_names(fitted, parts.members[0], example))
        followed, reason = _follow(parts, table, example)

        sample, given = _answered(FittedJudge(fitted, method, table), _sample(table, example))
        labels = (_classes_of(owner) if hasattr(fitted, "predict") else ()) or _text_labels(given)
        gives_labels = labels and method in ("predict", "__call__")
        judge = FittedJudge(fitted, "" if gives_labels else method, table, labels)
        numbers = judge.predict(sample) if gives_labels else judge.as_numbers(given, sample)
        row = sample[np.isfinite(numbers).all(axis=1).argmax()]
        _note_empties(judge, [column for column in table.read if not column.refuses_empty], row)
        _note_outer_bins(judge, table.read, row)

        structure = reason or _composed(parts, followed, table)
        outputs = [_with_column_labels(_output(judge, numbers, parts, structure), given)]
        if parts.method and parts.method != method:
            # The structure is that of the scores, which decide the class.
            judge = FittedJudge(fitted, parts.method, table, labels)
            reason = "its probabilities are no curve of one score, unlike a `class` under [target]"
            outputs = [outputs[0]._replace(structure=reason, threshold=None)]
            outputs.append(_output(judge, judge.predict(sample), parts, structure))
        if has_points:
            outputs.append(_points(FittedJudge(fitted, "score", table), structure))
    return Reading(table.inputs, outputs)


def _with_column_labels(output: Output, given: Any) -> Output:
    """A data frame that a function gives names its classes, or else its numbers."""
    if output.classes or np.ndim(given) != 2:
        return output
    if output.unit == "probability" and output.width > 1:
        return output._replace(classes=tuple(column_labels(given)))
    return output._replace(columns=tuple(column_labels(given)))


def _classes_of(fitted: Any) -> tuple[Any, ...]:
    """None if it has several targets, each with its own."""
    classes = np.array(getattr(fitted, "classes_", None), object)
    is_flat = classes.ndim == 1 and all(map(np.isscalar, classes))
    return tuple(np.asarray(fitted.classes_).tolist()) if is_flat else ()


def _method_of(fitted: Any, last: Any) -> str:
    if kind_of(fitted) == "xgboost.Booster" and '"multi:softmax"' in fitted.save_config():
        return "decision_function"  # its `predict` gives only labels
    for method in ("predict_proba", "decision_function", "predict"):
        if hasattr(fitted, method):
            return method
    if callable(fitted) or "torch" in libraries_of(last):
        return "__call__"
    if hasattr(last, "transform"):
        raise InputError(f"it ends in a {type(last).__name__}, which predicts nothing.")
    raise InputError(
        f"it is of type {type(fitted).__name__}. Pass the path or the bytes of a model file, a "
        "fitted object with `predict_proba` or `predict`, a PyTorch module, or a function."
    )


def _input_names(fitted: Any, first: Member, example: Example) -> Sequence[str | None]:
    """Those of the columns that it was fitted on; None for each column of an array."""
    steps = [step for step in first.steps if step is not None and not isinstance(step, str)]
    for owner in fitted, (*steps, first.last)[0]:
        names = getattr(owner, "feature_names_in_", getattr(owner, "feature_names_", None))
        names = getattr(owner, "variable_names", None) if names is None else names  # optbinning's
        if names is not None:  # LightGBM and CatBoost number the columns of an array
            names = list(map(str, names))
            are_numbered = all(x in (f"Column_{at}", str(at)) for at, x in enumerate(names))
            return [None] * len(names) if are_numbered and names != example.names else names
        if count := getattr(owner, "n_features_in_", 0):
            return [None] * count
    if first.final and first.final.inputs and not steps:
        return [own.name for own in first.final.inputs]
    if example.names or np.ndim(example.table) == 2:
        return example.names or [None] * np.shape(example.table)[1]
    raise InputError("it does not say which columns it takes. Give such a table as `example`.")


def _follow(parts: Opened, table: Table, example: Example) -> tuple[list[list[Column]], str]:
    """Settles the table. Returns the columns of each last step, or why there is no structure."""
    columns, reason = list(map(Column.of, table.columns)), parts.reason
    try:
        followed = side_by_side((member.steps, columns) for member in parts.members)
        for member, given in zip(parts.members, followed, strict=True):
            inputs = member.final.inputs if member.final else ()
            for each, taken_as in zip(given, inputs, strict=False):
                _note_taken_as(each, taken_as, example)
    except UnreadableStep as error:
        followed, reason = [error.columns], str(error)
    read = {column.origin for own in followed for column in own}
    for column in table.columns:
        is_kept = column.name is None or bool(column.values) or column in read
        column.is_read = is_kept or column.is_required or column.cuts is not None
    final = parts.members[0].final
    is_network = not reason and final and isinstance(final.structure.terms, NetworkSum)
    if is_network and table.is_binned:  # any other number has a table for being true or empty
        for column in (x for x in table.columns if x.cuts is None):
            column.cuts = np.array([0.5] * (column.stored.kind == "b"))
    elif is_network:
        # Its margin covers float32, so answers keep all their digits.
        for column in table.columns:
            column.stored = DOUBLE if column.stored.kind == "f" else column.stored
        for each in (column for columns in followed for column in columns):
            if (own := table_column(each)) and not own.values and not own.seen:
                own.refuses_empty |= bool(np.isnan(each(np.array([np.nan]))[0]))
    table.settle()
    return followed, reason


def _note_taken_as(column: Column, taken_as: ModelInput, example: Example) -> None:
    """A column that a booster takes as a category: by pandas' levels, or as whole numbers."""
    if not (own := table_column(column)) or not column.is_cell:
        return
    own.integer |= taken_as.integer
    if not taken_as.levels or own.values:
        return
    seen = example.values(own.name)
    known = {key(level_name(x)): x for key in (plain_label, str) for x in seen}
    is_text = any(isinstance(x, str) for x in seen)
    parsed = taken_as.levels if is_text else _parsed(taken_as.levels)
    pairs = zip(taken_as.levels, parsed, strict=True)
    note_levels(column, [known.get(name, known.get(plain_label(name), x)) for name, x in pairs])
    are_codes = bool(seen) and not own.seen
    if are_codes:  # any other number goes where empty cells do
        own.values = sorted({*own.values, *seen})
    elif own.name is not None and taken_as.is_pandas_category:
        own.pandas_type = "category"


def _parsed(levels: Sequence[str]) -> Sequence[Any]:
    for kind in int, float, {"True": True, "False": False}.__getitem__:
        with suppress(ValueError, KeyError):
            return [kind(level) for level in levels]
    return levels


def _sample(table: Table, example: Example) -> Any:
    """Rows that the model should take: the example's, or else made-up ones."""
    inputs = table.inputs
    cells = example.cells(inputs)
    cells = cells[(cells >= [own.lowest for own in inputs]).all(axis=1)]
    if len(cells):
        return cells
    is_number = [not own.levels for own in inputs]
    return np.vstack([base_row(inputs) + is_number, plain_rows(inputs)])


def _answered(judge: FittedJudge, sample: Floats) -> tuple[Floats, Any]:
    """The sample, or some of its rows if others make the model fail; and what it gives for them."""
    try:
        return sample, judge.ask(judge.method, sample)
    except JudgeError:
        answered = []
        for row in sample[:: len(sample) // ROWS_TRIED_ALONE + 1]:
            with suppress(JudgeError):
                judge.ask(judge.method, row[None])
                answered.append(row)
        if not answered:
            raise
    return np.array(answered), judge.ask(judge.method, np.array(answered))


def _text_labels(given: Any) -> tuple[str, ...]:
    """The classes of a model that does not list them, if it gives two or more different texts."""
    cells = np.asarray(given, object)
    is_text = cells.ndim == 1 and all(isinstance(cell, str) for cell in cells)
    return tuple(sorted(set(cells))) if is_text and len(set(cells)) > 1 else ()


def _note_empties(judge: FittedJudge, columns: list[TableColumn], row: Any) -> None:
    """Each column is empty in one row. If the model objects, smaller groups are tried."""
    if not columns:
        return
    # The last row is full, as a column that is all empty would lose its type.
    cells = np.tile(row, (len(columns) + 1, 1))
    cells[np.arange(len(columns)), [column.position for column in columns]] = np.nan
    try:
        is_number: Any = np.isfinite(judge.predict(cells)).all(axis=1)
    except JudgeError:
        ordered = sorted(columns, key=lambda column: (bool(column.values), column.is_imputed))
        n_groups = len(columns) if len(columns) <= COLUMNS_TRIED_ALONE else 4
        for group in np.array_split(np.array(ordered), n_groups) if n_groups > 1 else ():
            _note_empties(judge, list(group), row)
        return
    for column, accepts in zip(columns, is_number.tolist(), strict=False):
        column.accepts_empty = accepts


def _note_outer_bins(judge: FittedJudge, columns: list[TableColumn], row: Floats) -> None:
    """The numbers beyond a step's first or last edge are a bin, unless the model rejects them."""
    for column, side in product(columns, (0, 1)):
        if column.cuts is None or not np.isfinite(end := column.ends[side]):
            continue
        beyond = row.copy()
        beyond[column.position] = end + (2 * side - 1) * (1 + abs(end))
        with suppress(JudgeError):
            if np.isfinite(judge.predict(beyond[None])).all():
                column.cuts = np.union1d(column.cuts, end if side else np.nextafter(end, -np.inf))
                column.ends = (column.ends[0], np.inf) if side else (-np.inf, column.ends[1])


def _points(judge: FittedJudge, of_estimator: Structure | str) -> Output:
    """A Scorecard adds up the points of each bin, which may be rounded one by one."""
    structure = of_estimator
    if not isinstance(structure, str):
        cells, starts = one_change_each(judge.table)
        base, *by_input = np.split(judge.predict(cells), starts)
        structure = Structure(scorecard(judge.table.read, base[0], by_input), (Link(),)).in_points()
    return Output(judge, POINTS, 1, "value", structure)


def _composed(parts: Opened, followed: list[list[Column]], table: Table) -> Structure | str:
    try:
        return composed(parts, followed, table)
    except (Unreadable, InputError) as error:
        return str(error).rstrip(".")
    except Exception as error:  # a step objects to the rows that it is asked about
        return f"its steps cannot be asked about each level ({in_words(error)})"


def _output(judge: FittedJudge, numbers: Any, parts: Opened, structure: Structure | str) -> Output:
    first, width = parts.members[0], numbers.shape[1]
    classes = tuple(map(str, judge.classes)) or (first.final.classes if first.final else ())
    unit: Unit = unit_of(numbers)
    if judge.method == "decision_function":
        unit = "logit"
    elif judge.method == "predict_proba" and len(classes) == 2 and not isinstance(structure, str):
        unit = "probability"  # even XGBoost's `logitraw`, whose class changes at 0.5 too
    elif judge.method == "predict" and not classes:
        links = {Link()} if isinstance(structure, str) else set(structure.links)
        is_regressor = any("Regressor" in kind for kind in kinds_of(first.last))
        unit = "value" if is_regressor and links != {Link("sigmoid")} else unit
    elif not isinstance(structure, str) and judge.method == "__call__":
        unit = unit if structure.links[0].curve in ("sigmoid", "softmax") else ""
    name = OUTPUT_NAMES.get(judge.method, "prediction")
    is_bare = first.last is judge.fitted and libraries_of(first.last) & {"xgboost", "lightgbm"}
    implies_second = bool(is_bare) and len(classes) == 2  # as for that library's file
    return Output(judge, name, width, unit, structure, classes, parts.threshold, implies_second)
