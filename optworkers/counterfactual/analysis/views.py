"""Other shapes of a batch of records: a line per change, whole rows, and flat columns."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optworkers.io.tables import Columns, ColumnType, read_levels, read_numbers

# A feature as run.json describes it: `name`, `immutable`, and `levels` or `integer`, among others.
Described = Mapping[str, Any]


def key_columns(id_column: str | None) -> list[str]:
    """The columns that tell one record from another."""
    return ["row", "rank"] if id_column is None else ["row", id_column, "rank"]


def described_columns(features: Sequence[Described]) -> Columns:
    """The input columns that hold the features."""
    kinds = ColumnType.NUMBER, ColumnType.LEVEL
    return {feature["name"]: kinds["levels" in feature] for feature in features}


def long_changes(records: pa.RecordBatch, keys: Sequence[str]) -> pa.RecordBatch:
    """One line for each change, led by its record's key columns."""
    changes = records["changes"]
    owners = records.select(keys).take(pc.list_parent_indices(changes))
    items = changes.flatten()
    return _beside(owners, dict(zip(items.type.names, items.flatten(), strict=True)))


def counterfactual_rows(
    records: pa.RecordBatch,
    inputs: pa.RecordBatch,
    keys: Sequence[str],
    features: Sequence[Described],
) -> pa.RecordBatch:
    """Each answer as a whole row: the input beside its record, with the changes made."""
    answered = records["changes"].is_valid()
    records, inputs = records.filter(answered), inputs.filter(answered)
    columns = {}
    for feature, after in zip(features, _values_after(records, features), strict=True):
        name, values = feature["name"], pc.coalesce(after, _values_before(inputs, feature))
        if "levels" in feature:
            values = _in_type_of_input(values, feature["levels"], inputs[name].type)
        columns[name] = values
    return _beside(records.select(keys), columns)


def flat_records(records: pa.RecordBatch, features: Sequence[Described]) -> pa.RecordBatch:
    """The records with their lists as text, and the new value of each feature that may change."""
    flat = records
    for name, as_text in LISTS_AS_TEXT.items():
        # A run of an earlier release has only the first, and may keep a column of another's name.
        if (position := flat.schema.get_field_index(name)) > flat.schema.get_field_index("status"):
            flat = flat.set_column(position, name, as_text(flat[name]))
    mutable = [feature for feature in features if not feature["immutable"]]
    names = [f"{feature['name']}_after" for feature in mutable]
    return _beside(
        flat,
        dict(zip(names, _values_after(records, mutable), strict=True)),
    )


def _changes_as_text(changes: pa.ListArray) -> pa.Array:
    """With every digit, since a rounded answer can miss the target."""
    feature, before, after, before_level, after_level = changes.flatten().flatten()
    before = pc.coalesce(before_level, before.cast(pa.string()))
    after = pc.coalesce(after_level, after.cast(pa.string()))
    items = pc.binary_join_element_wise(feature, before, "->", after, " ")
    offsets = pc.subtract(changes.offsets, changes.offsets[0])
    return pc.binary_join(pa.ListArray.from_arrays(offsets, items, mask=changes.is_null()), "; ")


LISTS_AS_TEXT: dict[str, Callable[[pa.ListArray], pa.Array]] = {
    "changes": _changes_as_text,
    "nearest_changes": _changes_as_text,
    "blocking_limits": lambda names: pc.binary_join(names, "; "),
}


def _values_after(records: pa.RecordBatch, features: Sequence[Described]) -> Iterator[pa.Array]:
    """For each feature, its new value in each record; null where it does not change."""
    items = records["changes"].flatten()
    owners = pc.list_parent_indices(records["changes"]).to_numpy()
    names = pa.array([feature["name"] for feature in features], pa.string())
    positions = pc.index_in(items.field("feature"), names).to_numpy()
    for position, feature in enumerate(features):
        own = np.flatnonzero(positions == position)
        item_of_record = np.full(records.num_rows, -1)
        item_of_record[owners[own]] = own
        values = items.field("after_level" if "levels" in feature else "after")
        yield _typed(values.take(pa.array(item_of_record, mask=item_of_record < 0)), feature)


def _values_before(inputs: pa.RecordBatch, feature: Described) -> pa.Array:
    if "levels" in feature:
        positions, _ = read_levels(inputs, feature["name"], feature["levels"])
        return pa.array(feature["levels"]).take(pa.array(positions, mask=positions < 0))
    values, _ = read_numbers(inputs, [feature["name"]])
    return _typed(pa.array(values[:, 0], from_pandas=True), feature)


def _in_type_of_input(names: pa.Array, levels: Sequence[str], kind: pa.DataType) -> pa.Array:
    """Levels as the input holds them, since a model takes the text "2" for another level than 2."""
    spelt = typed = pa.array(levels, pa.string())
    cells = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_boolean(cells) or pa.types.is_integer(cells) or pa.types.is_floating(cells):
        with suppress(pa.ArrowException):  # some level does not fit that type
            typed = spelt.cast(cells)
    positions = pc.index_in(names, spelt)
    if pa.types.is_dictionary(kind) and len(typed.unique()) == len(typed):
        return pa.DictionaryArray.from_arrays(positions, typed)
    return typed.take(positions)


def _typed(values: pa.Array, feature: Described) -> pa.Array:
    """In the model's narrow type, if it has one: a scaler computes in the type that it is given."""
    if feature.get("dtype") == "float32" and not feature.get("integer"):
        return values.cast(pa.float32())
    if not feature.get("integer"):
        return values
    whole = values.cast(pa.int64())
    narrow = whole.cast(pa.from_numpy_dtype(feature.get("dtype", "int64")), safe=False)
    return narrow if narrow.cast(pa.int64()) == whole else whole


def _beside(leading: pa.RecordBatch, columns: Mapping[str, pa.Array]) -> pa.RecordBatch:
    names = [_unlike(name, columns) for name in leading.schema.names]
    return pa.record_batch([*leading.columns, *columns.values()], names=[*names, *columns])


def _unlike(name: str, taken: Collection[str]) -> str:
    return _unlike(f"{name}_", taken) if name in taken else name
