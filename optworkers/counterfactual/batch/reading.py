"""Reads a batch of the user's table as rows and their limits, and finds the unusable rows."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Flags, Floats
from optworkers._util.wording import listed, number
from optworkers.counterfactual.batch.targets import (
    has_second_class,
    opposite_ends,
    undefined_rows,
    written_ends,
)
from optworkers.counterfactual.definition.assembly import Definition
from optworkers.counterfactual.definition.relations.dummies import BROKEN, level_positions
from optworkers.counterfactual.definition.settings import ProblemSettings
from optworkers.counterfactual.problem import ActionSpace, Feature, Limits
from optworkers.counterfactual.problem.features import table_layout
from optworkers.io.tables import Columns, ColumnType, read_levels, read_numbers

LARGEST_VALUE = float(np.finfo(np.float32).max)
LARGEST_INTEGER = 2.0**53  # beyond it, a double skips whole numbers
FLAGS = ("false", "true", "no", "yes", "n", "y", "f", "t")  # the first two match 0 and 1 as well
PRICES = ("weight", "weight_up", "weight_down", "fixed_cost")

Faults = dict[int, str]  # by row


def input_columns(
    features: Sequence[Feature], others: Sequence[str], flags: Sequence[str] = ()
) -> Columns:
    own = {
        name: ColumnType.LEVEL if features[at].levels and level is None else ColumnType.NUMBER
        for name, at, level in table_layout(features)
        if features[at].is_read
    }
    return dict.fromkeys(others, ColumnType.NUMBER) | dict.fromkeys(flags, ColumnType.LEVEL) | own


def read_batch(batch: pa.RecordBatch, definition: Definition) -> tuple[Limits, Floats, Faults]:
    """The limits and the `written_ends` of the usable rows, and the faults of the others."""
    space, settings = definition.problem.space, definition.settings
    rows, faults = read_rows(batch, space)
    columns, other_faults = _read_named_columns(batch, settings)
    ends = written_ends(settings.target, columns, len(rows))
    is_empty = ends[:, 0] > ends[:, 1]
    checks = [(is_empty, settings.target.columns, "which leaves the target empty")]
    for is_bad, names, complaint in (*checks, *_checks_on_limits(space, columns)):
        for row in np.flatnonzero(is_bad).tolist():
            cells = " and ".join(f"{name} is {number(columns[name][row])}" for name in names)
            other_faults.setdefault(row, f"{cells}, {complaint}")
    if faults := undefined_rows(definition, rows) | other_faults | faults:
        valid = np.delete(np.arange(len(rows)), list(faults))
        rows, ends = rows[valid], ends[valid]
        columns = {name: column[valid] for name, column in columns.items()}
    if definition.opposites:
        ends = opposite_ends(has_second_class(definition, rows))
    return space.limits(rows, columns), ends, faults


def _read_named_columns(
    batch: pa.RecordBatch, settings: ProblemSettings
) -> tuple[dict[str, Floats], Faults]:
    """The columns that the job's keys name. True is 1, and false 0."""
    names = [name for name in settings.columns if name not in settings.flag_columns]
    values, faults = read_numbers(batch, names)
    columns = dict(zip(names, values.T, strict=True))
    for name in settings.flag_columns:
        positions, unread = read_levels(batch, name, FLAGS, fault="neither true nor false")
        columns[name], faults = positions % 2.0, unread | faults
    return columns, faults


def read_rows(batch: pa.RecordBatch, space: ActionSpace) -> tuple[Floats, Faults]:
    """The features of each row. Those of a row with a fault mean nothing."""
    is_number = [feature.is_read and not feature.levels for feature in space.features]
    features = list(compress(space.features, is_number))
    may_be_empty = {space.features[at].name for at in space.may_be_empty}
    numbers, faults = read_numbers(batch, [feature.name for feature in features], may_be_empty)
    faults = _unusable_numbers(numbers, features) | faults
    if len(features) == len(space.features):
        return numbers, faults
    rows = np.empty((batch.num_rows, len(space.features)))
    rows[:, is_number] = numbers
    for at in np.flatnonzero(space.is_category).tolist():
        feature = space.features[at]
        if feature.dummies:
            levels, unknown = _read_dummies(batch, feature)
        else:
            levels, unknown = read_levels(batch, feature.name, feature.levels, may_be_empty)
        rows[:, at], faults = np.where(levels < 0, np.nan, levels), unknown | faults
    space.derived.fill(rows)
    return rows, _unusable_formulas(rows, space) | faults


def _read_dummies(batch: pa.RecordBatch, feature: Feature) -> tuple[Any, Faults]:
    names = [name for name, _ in feature.dummies]
    cells, faults = read_numbers(batch, names, names * feature.may_be_empty)
    levels = level_positions(cells.T)
    is_partly_empty = np.isnan(levels) & ~np.isnan(cells).all(axis=1)
    for row in np.flatnonzero((levels == BROKEN) | is_partly_empty).tolist():
        own = zip(names, cells[row], strict=True)
        given = (f"{name} is {'empty' if np.isnan(x) else number(x)}" for name, x in own if x)
        faults.setdefault(
            row,
            f"{listed(given, ' and ')}, but one dummy of {feature.name} is 1 and the rest are 0. "
            f"If that is no rule, list {feature.name!r} in `ignore_relations` under [features]",
        )
    return levels, faults


def _unusable_formulas(rows: Floats, space: ActionSpace) -> Faults:
    faults: Faults = {}
    for at, formula in space.derived.formulas.items():
        feature, values = space.features[at], rows[:, at]
        is_unusable = (np.abs(values) > LARGEST_VALUE) | (np.isnan(values) > feature.may_be_empty)
        for row in np.flatnonzero(is_unusable).tolist():
            cells = map(number, rows[row, space.derived.operands(at)])
            given = listed(map("{} is {}".format, formula.names, cells), " and ")
            what = feature.name if feature.curve else f"{feature.name} = {formula}"
            fault = "undefined" if np.isnan(values[row]) else "too large"
            faults.setdefault(row, f"{given}, where {what} is {fault}")
    return faults


def _unusable_numbers(numbers: Floats, features: Sequence[Feature]) -> Faults:
    is_integer = np.array([feature.integer for feature in features], bool)
    too_large = np.abs(numbers) > np.where(is_integer, LARGEST_INTEGER, LARGEST_VALUE)
    fractional = np.zeros_like(too_large)
    is_strict = is_integer > np.array([feature.keeps_fraction for feature in features], bool)
    fractional[:, is_strict] = numbers[:, is_strict] > np.floor(numbers[:, is_strict])
    faults = {}
    for flags, complaint in ((fractional, "not a whole number"), (too_large, "which is too large")):
        for row in np.flatnonzero(flags.any(axis=1)).tolist():
            column = flags[row].argmax()
            faults[row] = f"{features[column].name} is {numbers[row, column]}, {complaint}"
    return faults


def _checks_on_limits(
    space: ActionSpace, columns: dict[str, Floats]
) -> Iterator[tuple[Flags, list[str], str]]:
    """For each thing that limits from columns can get wrong: the rows, the columns, and why."""
    if isinstance(name := space.max_cost, str):
        yield columns[name] < 0, [name], "but a `max_cost` cannot be negative"
    for feature in space.features if columns else ():
        for key in ("max_up", "max_down", *PRICES):
            if isinstance(name := getattr(feature, key), str):
                yield columns[name] < 0, [name], f"but a `{key}` cannot be negative"
                if key in PRICES:
                    yield columns[name] > LARGEST_VALUE, [name], "which is too large"
        if names := [end for end in (feature.low, feature.high) if isinstance(end, str)]:
            for name in names:
                yield np.abs(columns[name]) > LARGEST_VALUE, [name], "which is too large"
        if len(names) == 2:
            complaint = f"which puts the `min` of {feature.name} above its `max`"
            yield columns[names[0]] > columns[names[1]], names, complaint
