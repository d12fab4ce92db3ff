"""The Arrow records of the counterfactual job: their schema, and building them in bulk."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Flags, Floats, Ints, cells_where
from optworkers.counterfactual.batch.targets import wanted_classes
from optworkers.counterfactual.definition.assembly import Definition
from optworkers.counterfactual.problem import ActionSpace
from optworkers.counterfactual.problem.action_space import changed
from optworkers.counterfactual.problem.solution import Solutions, Status, Stop
from optworkers.errors import INVALID_INPUT

CHANGE = pa.struct(
    [
        ("feature", pa.string()),
        ("before", pa.float64()),
        ("after", pa.float64()),
        ("before_level", pa.string()),
        ("after_level", pa.string()),
    ]
)
OWN_COLUMNS = pa.schema(
    [
        ("rank", pa.int64()),
        ("prediction", pa.float64()),
        ("achieved", pa.float64()),
        ("cost", pa.float64()),
        ("lower_bound", pa.float64()),
        ("n_changes", pa.int64()),
        ("changes", pa.list_(CHANGE)),
        ("seconds", pa.float64()),
        ("stop", pa.string()),
        ("nearest_prediction", pa.float64()),
        ("nearest_changes", pa.list_(CHANGE)),
        ("blocking_limits", pa.list_(pa.string())),
    ]
)
RECORD = pa.schema([("status", pa.string()), ("message", pa.string()), *OWN_COLUMNS])
DERIVED_CHANGES = pa.field("derived_changes", pa.list_(CHANGE))
BROKEN_RELATION = pa.field("broken_relation", pa.string())
WANTED_CLASS = pa.field("wanted_class", pa.string())
OPTIONAL_COLUMNS = DERIVED_CHANGES.name, BROKEN_RELATION.name, WANTED_CLASS.name


def record_schema(definition: Definition) -> pa.Schema:
    """With columns for derived features, relations not kept and opposite classes, if it has any."""
    fields = [DERIVED_CHANGES] * bool(_is_followed(definition.problem.space).any())
    fields += [BROKEN_RELATION] * bool(definition.watched)
    return pa.schema([*RECORD, *fields, *[WANTED_CLASS] * bool(definition.opposites)])


def _is_followed(space: ActionSpace) -> Flags:
    return np.array([bool(each.formula and not each.curve) for each in space.features])


def solved_records(
    definition: Definition,
    rows: Floats,
    ends: Floats,
    solutions: Solutions,
    prediction: Floats,
    achieved: Floats,
    messages: Mapping[int, str],
    blocking: Mapping[int, list[str]],
) -> pa.RecordBatch:
    """All arrays have a line for each record."""
    schema, unanswered = record_schema(definition), solutions.cost == np.inf
    space = definition.problem.space
    changes = _changes(space, rows, solutions.answer, unanswered, ~space.is_derived)
    no_nearest = ~unanswered | np.isnan(solutions.nearest)
    columns = {
        "status": pa.array([status.name.lower() for status in Status]).take(solutions.status),
        "message": _sparse(messages, len(rows), pa.string()),
        "rank": pa.array(solutions.rank),
        "prediction": pa.array(prediction),
        "achieved": pa.array(achieved, mask=unanswered),
        "cost": pa.array(solutions.cost, mask=unanswered),
        "lower_bound": pa.array(solutions.lower_bound, mask=~np.isfinite(solutions.lower_bound)),
        "n_changes": pa.array(np.diff(changes.offsets), pa.int64(), mask=unanswered),
        "changes": changes,
        "seconds": pa.array(solutions.seconds),
        "stop": pa.array([stop.name.lower() for stop in Stop]).take(solutions.stop),
        "nearest_prediction": pa.array(achieved, mask=no_nearest),
        "nearest_changes": _changes(space, rows, solutions.answer, no_nearest, ~space.is_derived),
        "blocking_limits": _sparse(blocking, len(rows), pa.list_(pa.string())),
    }
    if DERIVED_CHANGES.name in schema.names:
        followed = _changes(space, rows, solutions.answer, unanswered, _is_followed(space))
        columns[DERIVED_CHANGES.name] = followed
    if WANTED_CLASS.name in schema.names:
        columns[WANTED_CLASS.name] = pa.array(wanted_classes(definition, ends), pa.string())
    if BROKEN_RELATION.name in schema.names:
        columns[BROKEN_RELATION.name] = _broken_relations(
            definition, rows, np.where(unanswered[:, None], rows, solutions.answer)
        )
    return pa.RecordBatch.from_pydict(columns, schema)


def invalid_records(messages: list[str], schema: pa.Schema) -> pa.RecordBatch:
    count = len(messages)
    columns = {field.name: pa.nulls(count, field.type) for field in schema}
    columns["status"] = pa.repeat(INVALID_INPUT, count)
    columns["message"] = pa.array(messages, pa.string())
    columns["rank"] = pa.repeat(0, count)
    columns["seconds"] = pa.repeat(0.0, count)
    return pa.RecordBatch.from_pydict(columns, schema)


def _sparse(values: Mapping[int, object], count: int, kind: pa.DataType) -> pa.Array:
    """Null except at the given places."""
    positions = np.full(count, -1)
    positions[list(values)] = np.arange(len(values))
    return pa.array(values.values(), kind).take(pa.array(positions, mask=positions < 0))


def _changes(
    space: ActionSpace, rows: Floats, answers: Floats, is_null: Flags, is_listed: Flags
) -> pa.ListArray:
    if is_null.all():
        return pa.nulls(len(rows), pa.list_(CHANGE))
    is_changed = (rows != answers) & is_listed & ~np.isnan(answers)
    is_changed[is_null] = False
    record, feature = cells_where(is_changed)
    before, after = rows[record, feature], answers[record, feature]
    is_level = space.is_category[feature]
    items = [
        pa.array([feature.name for feature in space.features]).take(feature),
        pa.array(before, mask=is_level | np.isnan(before)),
        pa.array(after, mask=is_level),
        _level_names(space, feature, before),
        _level_names(space, feature, after),
    ]
    offsets = np.searchsorted(record, np.arange(len(rows) + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(
        offsets, pa.StructArray.from_arrays(items, fields=list(CHANGE)), mask=pa.array(is_null)
    )


def _level_names(space: ActionSpace, feature: Ints, values: Floats) -> pa.Array:
    """The level that each value of a category stands for; null for other features."""
    firsts = np.cumsum([0, *(len(own.levels) for own in space.features)])
    is_level = space.is_category[feature]
    positions = firsts[feature] + np.where(is_level, values, 0).astype(np.int64)
    names = pa.array([name for own in space.features for name in own.levels], pa.string())
    return names.take(pa.array(positions, mask=~is_level))


def _broken_relations(definition: Definition, rows: Floats, answers: Floats) -> pa.Array:
    """For each answer, one relation that it breaks although its row obeys it."""
    record, feature = cells_where(changed(rows, answers))
    # Only a lesser feature that rises, or a greater one that falls, can break a relation.
    has_fallen = (answers[record, feature] < rows[record, feature]).astype(np.int64)
    numbers = definition.watched_numbers[has_fallen, feature]
    change, other = cells_where(numbers >= 0)
    record, number = record[change], numbers[change, other]
    lesser, greater = definition.watched_pairs[number].T
    is_broken = answers[record, lesser] > answers[record, greater]
    is_broken &= rows[record, lesser] <= rows[record, greater]
    for at, own in enumerate(definition.problem.space.features):
        if own.missing:
            is_broken &= ~(
                ((lesser == at) | (greater == at)) & np.isin(rows[record, at], own.missing)
            )
    broken = np.full(len(rows), -1)
    np.maximum.at(broken, record[is_broken], number[is_broken])
    return pa.array([*map(str, definition.watched)]).take(pa.array(broken, mask=broken < 0))
