"""Other shapes of a batch of records: a line per change, whole rows, and flat columns."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optworkers.counterfactual.batch.reading import input_columns
from optworkers.counterfactual.problem.derived import DerivedColumns
from optworkers.counterfactual.problem.features import Feature, table_layout
from optworkers.counterfactual.problem.formula import parse
from optworkers.io.tables import Columns, read_levels, read_matrix

# A feature as run.json describes it: `name`, `immutable`, and `levels` or `integer`, among others.
Described = Mapping[str, Any]


def key_columns(id_column: str | None) -> list[str]:
    """The columns that tell one record from another."""
    return ["row", "rank"] if id_column is None else ["row", id_column, "rank"]


def described_columns(features: Sequence[Described]) -> Columns:
    """The input columns that hold the features."""
    return input_columns(list(map(_restored, features)), ())


def described_names(features: Sequence[Described]) -> list[str]:
    """The columns that the run's models took, in order."""
    restored = list(map(_restored, features))
    return [name for name, at, _ in table_layout(restored) if restored[at].is_input]


def _restored(feature: Described) -> Feature:
    """All that says how a row holds the feature."""
    keys = feature.keys() & {"name", "levels", "missing", "dummies", "is_read", "is_input"}
    formula = parse(feature["formula"]) if "formula" in feature else None
    return Feature(**{key: feature[key] for key in keys}, formula=formula)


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
    restored, numbers = list(map(_restored, features)), {}
    columns: dict[str, pa.Array] = {}
    for feature, after in zip(features, _values_after(records, features), strict=True):
        name = feature["name"]
        if "dummies" in feature:
            columns |= _dummies(inputs, feature, after)
        elif "levels" in feature:
            values = pc.coalesce(after, _levels_before(inputs, feature))
            columns[name] = _in_type_of_input(values, feature, inputs[name].type)
        elif "formula" not in feature:
            numbers[name] = pc.coalesce(after, _numbers(inputs, name))
    numbers |= _derived(inputs, numbers | columns, restored)
    kinds = {field.name: field.type for field in inputs.schema}
    for feature in features:
        if (name := feature["name"]) in numbers:
            columns[name] = _typed(numbers[name], feature, kinds.get(name, pa.float64()))
    in_order = {name: columns[name] for name, *_ in table_layout(restored)}
    return _beside(records.select(keys), in_order)


def _dummies(inputs: pa.RecordBatch, feature: Described, after: pa.Array) -> dict[str, pa.Array]:
    columns = {}
    for (name, _), level in zip(feature["dummies"], feature["levels"], strict=False):
        kind = inputs[name].type
        is_kept = pa.types.is_boolean(kind) or pa.types.is_integer(kind)
        values = pc.coalesce(pc.equal(after, level).cast(pa.float64()), _numbers(inputs, name))
        columns[name] = values.cast(kind) if is_kept else values
    return columns


def _derived(
    inputs: pa.RecordBatch,
    answers: Mapping[str, pa.Array],
    restored: Sequence[Feature],
) -> dict[str, pa.Array]:
    """Recomputed as the search did, from the row and from the answer's other columns."""
    derived = DerivedColumns(restored)
    if not derived.formulas:
        return {}
    before, after = np.zeros((2, inputs.num_rows, len(restored)))
    for at in {each for own in derived.formulas for each in (own, *derived.operands(own))}:
        if (feature := restored[at]).is_read:
            before[:, at] = read_matrix(inputs, [feature.name])[:, 0]
        if not feature.formula:
            after[:, at] = answers[feature.name].to_numpy(zero_copy_only=False)
    derived.fill(before)
    after = derived.completed(before, after)
    return {restored[at].name: pa.array(after[:, at], from_pandas=True) for at in derived.formulas}


def flat_records(records: pa.RecordBatch, features: Sequence[Described]) -> pa.RecordBatch:
    """The records with their lists as text, and the new value of each feature that may change."""
    flat = records
    for name, as_text in LISTS_AS_TEXT.items():
        # A run of an earlier release has only the first, and may keep a column of another's name.
        if (position := flat.schema.get_field_index(name)) > flat.schema.get_field_index("status"):
            flat = flat.set_column(position, name, as_text(flat[name]))
    raw = [each for each in features if not each["immutable"] and "formula" not in each]
    derived = [each for each in features if "formula" in each]
    after = {
        f"{feature['name']}_after": _typed(values, feature)
        for own, column in ((raw, "changes"), (derived, "derived_changes"))
        if own
        for feature, values in zip(own, _values_after(records, own, column), strict=True)
    }
    return _beside(flat, after)


def _changes_as_text(changes: pa.ListArray) -> pa.Array:
    """With every digit, since a rounded answer can miss the target."""
    feature, before, after, before_level, after_level = changes.flatten().flatten()
    before = pc.coalesce(before_level, before.cast(pa.string()), "empty")
    after = pc.coalesce(after_level, after.cast(pa.string()))
    items = pc.binary_join_element_wise(feature, before, "->", after, " ")
    offsets = pc.subtract(changes.offsets, changes.offsets[0])
    return pc.binary_join(pa.ListArray.from_arrays(offsets, items, mask=changes.is_null()), "; ")


LISTS_AS_TEXT: dict[str, Callable[[pa.ListArray], pa.Array]] = {
    "changes": _changes_as_text,
    "nearest_changes": _changes_as_text,
    "derived_changes": _changes_as_text,
    "blocking_limits": lambda names: pc.binary_join(names, "; "),
}


def _values_after(
    records: pa.RecordBatch, features: Sequence[Described], column: str = "changes"
) -> Iterator[pa.Array]:
    """For each feature, its new value in each record; null where it does not change."""
    items = records[column].flatten()
    owners = pc.list_parent_indices(records[column]).to_numpy()
    names = pa.array([feature["name"] for feature in features], pa.string())
    positions = pc.index_in(items.field("feature"), names).to_numpy()
    for position, feature in enumerate(features):
        own = np.flatnonzero(positions == position)
        item_of_record = np.full(records.num_rows, -1)
        item_of_record[owners[own]] = own
        values = items.field("after_level" if "levels" in feature else "after")
        yield values.take(pa.array(item_of_record, mask=item_of_record < 0))


def _levels_before(inputs: pa.RecordBatch, feature: Described) -> pa.Array:
    positions, _ = read_levels(inputs, feature["name"], feature["levels"])
    return pa.array(feature["levels"]).take(pa.array(positions, mask=positions < 0))


def _numbers(inputs: pa.RecordBatch, name: str) -> pa.Array:
    return pa.array(read_matrix(inputs, [name])[:, 0], from_pandas=True)


def _in_type_of_input(names: pa.Array, feature: Described, kind: pa.DataType) -> pa.Array:
    """Levels as the input holds them, since a model takes the text "2" for another level than 2."""
    spelt = typed = pa.array(feature["levels"], pa.string())
    cells = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_boolean(cells) or pa.types.is_integer(cells) or pa.types.is_floating(cells):
        with suppress(pa.ArrowException):  # some level does not fit that type
            typed = spelt.cast(cells)
    positions = pc.index_in(names, spelt)
    # Digits in a CSV file may stand for numbers, which a booster would silently not recognize.
    is_sure = typed is not spelt or not all(x.lstrip("-").isdigit() for x in feature["levels"])
    is_category = pa.types.is_dictionary(kind) or (feature.get("dtype") == "category" and is_sure)
    if is_category and len(typed.unique()) == len(typed):
        return pa.DictionaryArray.from_arrays(positions, typed)
    return typed.take(positions)


def _typed(values: pa.Array, feature: Described, source: pa.DataType | None = None) -> pa.Array:
    """In the model's narrow type, if it has one: a scaler computes in the type that it is given.

    Rows from a `source` column of floats may have kept a fraction.
    """
    is_whole = source is None or pa.types.is_integer(source) or pa.types.is_boolean(source)
    if not feature.get("integer") or (feature.get("keeps_fraction") and not is_whole):
        return values.cast(pa.float32()) if feature.get("dtype") == "float32" else values
    whole = values.cast(pa.int64())
    narrow = whole.cast(pa.from_numpy_dtype(feature.get("dtype", "int64")), safe=False)
    return narrow if narrow.cast(pa.int64()) == whole else whole


def _beside(leading: pa.RecordBatch, columns: Mapping[str, pa.Array]) -> pa.RecordBatch:
    names = [_unlike(name, columns) for name in leading.schema.names]
    return pa.record_batch([*leading.columns, *columns.values()], names=[*names, *columns])


def _unlike(name: str, taken: Collection[str]) -> str:
    return _unlike(f"{name}_", taken) if name in taken else name
