"""`explain`: the counterfactual job on rows in memory, with no files and no Ray."""

import threading
from collections.abc import Mapping, Sequence, Sized
from copy import copy, deepcopy
from datetime import UTC, datetime
from functools import partial
from os import PathLike, fspath
from typing import Any

import numpy as np
import pyarrow as pa

from optworkers._jit.first_call import without_waiting
from optworkers.counterfactual.batch.description import details
from optworkers.counterfactual.batch.explainer import SAMPLE_ROWS, Explainer
from optworkers.counterfactual.batch.reading import input_columns
from optworkers.counterfactual.batch.records import OPTIONAL_COLUMNS, RECORD
from optworkers.counterfactual.definition.assembly import declared_features, define
from optworkers.counterfactual.definition.loading import (
    file_example,
    load_for,
    shared_columns,
    takes_frames,
)
from optworkers.counterfactual.definition.observed import (
    Reference,
    file_reference,
    integer_columns,
    read_cells,
)
from optworkers.counterfactual.definition.order import Inputs, order_of_table
from optworkers.counterfactual.definition.settings import Keys, ProblemSettings, validated_settings
from optworkers.counterfactual.in_memory.explanations import Explanations
from optworkers.counterfactual.models import Model
from optworkers.counterfactual.models.fitted.table import Example
from optworkers.counterfactual.models.load import is_fitted_object
from optworkers.errors import InputError
from optworkers.io.frames import as_batch, column_labels
from optworkers.io.storage import without_credentials
from optworkers.io.tables import column_names
from optworkers.io.tables.columns import fold
from optworkers.jobs.schema import CsvOptions

SECONDS_AT_ONCE = 0.5  # Ctrl-C is heard between calls to the solver
MOST_INTERPRETED_ROWS = 20


def explain(
    model: Any,
    rows: Any,
    *,
    target: Keys,
    cost: Keys | None = None,
    features: Keys | None = None,
    feature: Mapping[str, Keys] | None = None,
    derived: Mapping[str, str] | None = None,
    constraint: Sequence[Keys] = (),
    solver: Keys | None = None,
    id: str | None = None,
    keep: Sequence[str] = (),
) -> Explanations:
    """For each row, find the cheapest change that takes the model's prediction to the target.

    `model` is a fitted object, a function of a data frame, the path or the bytes of a model file,
    or the result of `load_model`; or a list, and then each answer holds for all.
    `rows` is a pandas, Polars or Arrow table or a dict, whose columns are matched by name, or
    an array with a column for each feature. The other arguments are the keys and tables of a
    job file; `order` and `ranges_from` in `features` may also be tables in memory.

        explain("model.onnx", applicants, target={"at_least": 0.5},
                features={"order": train, "ranges_from": train},
                feature={"age": {"immutable": True}})

    Raises `InputError` for bad settings. A bad row gets the status `invalid_input`.
    """
    features, tables = _split_off_tables(features)
    settings = validated_settings(
        target=target,
        cost=cost,
        features=features,
        feature=feature,
        derived=derived,
        constraint=constraint,
        solver=solver,
    )
    call = partial(_explain, model, rows, settings, tables, id, _copied_columns(id, keep))
    if _count_rows(rows) > MOST_INTERPRETED_ROWS:
        return call()
    return without_waiting(
        call, lambda found: "time_limit" not in found.table()["stop"].to_pylist()
    )


def _count_rows(rows: Any) -> int:
    if shape := getattr(rows, "shape", None):
        return shape[0] if len(shape) > 1 else 1
    cells = next(iter(rows.values()), ()) if isinstance(rows, Mapping) else rows
    return len(cells) if isinstance(cells, Sized) and not isinstance(cells, str) else 1


def _explain(
    model: Any,
    rows: Any,
    settings: ProblemSettings,
    tables: Mapping[str, Any],
    id: str | None,
    copied: list[str],
) -> Explanations:
    started = datetime.now(UTC)
    prepare = partial(_prepare, model, rows, settings, tables, id, copied)
    has_files = any(
        isinstance(x, str) for x in (settings.features.order, settings.features.ranges_from)
    )
    if isinstance(model, Model) and model.structure and not (has_files or model.read_again):
        # For one row, preparing takes as long as searching. Each thread needs its own searches.
        layout = column_labels(rows) or np.shape(rows)[-1:]
        sources = settings, tables, id, copied, layout, threading.get_ident()
        explainer = model.last_explainer.or_else(prepare, *sources)
    else:
        explainer = prepare()
    names = [feature.name for feature in explainer.definition.declared]
    if not column_labels(rows) and np.shape(rows)[-1:] != (len(names),):
        names = [name for name in names if name not in settings.derived]
    columns = input_columns(
        explainer.definition.problem.space.features, settings.columns, settings.flag_columns
    )
    rows = (
        deepcopy(rows) if isinstance(rows, dict) else copy(rows)
    )  # the caller may edit them later
    batch = as_batch(rows, "rows", [*columns, *copied], names)
    sample, _ = explainer.check_target(batch.slice(0, SAMPLE_ROWS))
    records = _answer(explainer, batch, copied)
    job = settings.model_dump(mode="json") | {"id": id, "keep": copied, "input": "rows in memory"}
    job["model"] = list(map(_model_name, model if isinstance(model, list | tuple) else [model]))
    manifest = {
        "kind": "counterfactual",
        "state": "finished",
        "created": started.isoformat(),
        "seconds": (datetime.now(UTC) - started).total_seconds(),
        "rows": batch.num_rows,
        "columns": columns,
        "job": job,
        "settings": settings.model_dump(mode="json", exclude_defaults=True),
        "fingerprints": dict.fromkeys(["model", "features.ranges_from"]),
        "details": details(explainer, sample),
    }
    keeps_float32 = any(each.minds_column_types for each in explainer.definition.models)
    fitted_on = explainer.definition.models[0].judge.column_names
    return Explanations(records, batch, rows, manifest, keeps_float32, fitted_on)


def _prepare(
    model: Any,
    rows: Any,
    settings: ProblemSettings,
    tables: Mapping[str, Any],
    id: str | None,
    copied: list[str],
) -> Explainer:
    example = tables.get("ranges_from", rows)
    first = model[0] if isinstance(model, list | tuple) and model else model
    if isinstance(settings.features.order, list) and hasattr(first, "forward"):
        example = np.empty((0, len(settings.features.order)))  # tells a module's number of inputs
    models = _models(model, settings, example, rows, tables, id, copied)
    inputs = models[0].inputs
    order = _order(settings, tables.get("order"), id, copied, inputs)
    stored = [each.inputs[0].name for each in models]
    if not any([order, *stored, *map(column_labels, [rows, *tables.values()])]):
        order = [f"x{position}" for position in range(len(inputs))]
    elif not any([order, *stored]) and is_fitted_object(first):  # it takes columns by position
        order = order_of_table(column_labels(example), id, copied, settings, inputs)
    declared = declared_features(settings, models, order, lambda: column_labels(rows))
    names = [feature.name for feature in declared]
    reference = _reference(settings, tables.get("ranges_from"), names)
    return Explainer(define(settings, models, declared, reference))


def _models(
    model: Any,
    settings: ProblemSettings,
    example: Any,
    rows: Any,
    tables: Mapping[str, Any],
    id_column: str | None,
    copied: Sequence[str],
) -> list[Model]:
    order, location, csv = settings.features.order, settings.features.ranges_from, CsvOptions()
    of_rows = [*column_labels(rows), *settings.derived]
    if location and example is rows and column_labels(rows) and takes_frames(model):
        example = file_example(location, csv, of_rows)
    given = tables.get("order")
    columns = column_names(order, csv) if isinstance(order, str) else column_labels(given)
    columns = columns or shared_columns(column_labels(example), of_rows)
    own = Example(example, rows)
    own.is_the_batch = example is rows and "ranges_from" not in tables
    return load_for(model, settings, own, columns, id_column, copied)


def _model_name(model: Any) -> str:
    if isinstance(model, str | PathLike):
        return without_credentials(fspath(model))
    is_own = is_fitted_object(model)
    return getattr(model, "__name__", f"the {type(model).__name__}") if is_own else "the model"


def _split_off_tables(features: Keys | None) -> tuple[Keys | None, dict[str, Any]]:
    """What a job file could hold, and the tables that are in memory where it would have paths."""
    if not isinstance(features, Mapping):
        return features, {}
    tables = {}
    if hasattr(features.get("order"), "columns"):
        tables["order"] = features["order"]
    if not isinstance(features.get("ranges_from"), str | PathLike | None):
        tables["ranges_from"] = features["ranges_from"]
    return {key: value for key, value in features.items() if key not in tables}, tables


def _order(
    settings: ProblemSettings,
    table: Any,
    id_column: str | None,
    keep: Sequence[str],
    inputs: Inputs,
) -> list[str] | None:
    order = settings.features.order
    if isinstance(order, list) or (order is None and table is None):
        return order
    columns = column_names(order, CsvOptions()) if order else column_labels(table)
    return order_of_table(columns, id_column, keep, settings, inputs)


def _reference(settings: ProblemSettings, table: Any, features: Sequence[str]) -> Reference | None:
    if table is None:
        return file_reference(settings.features.ranges_from, CsvOptions())
    places = {fold(label): at for at, label in enumerate(column_labels(table) or features)}

    def has(names: Sequence[str]) -> list[str]:
        return sorted((n for n in names if fold(n) in places), key=lambda n: places[fold(n)])

    def batch(names: Sequence[str]) -> pa.RecordBatch:
        return as_batch(table, "ranges_from", names, features)

    return Reference(
        has,
        blocks=lambda wanted: [read_cells(batch([each.name for each in wanted]), wanted)],
        integers=lambda names: integer_columns(batch(names).schema),
        in_memory=table,
    )


def _copied_columns(id_column: str | None, keep: Sequence[str]) -> list[str]:
    keep = [keep] if isinstance(keep, str) else keep
    names = list(dict.fromkeys([*filter(None, [id_column]), *keep]))
    for name in names:
        if name in ("row", *RECORD.names, *OPTIONAL_COLUMNS):
            raise InputError(f"Column {name!r} has the name of a result column. Rename it.")
    return names


def _answer(explainer: Explainer, inputs: pa.RecordBatch, copied: Sequence[str]) -> pa.RecordBatch:
    """The records of all rows, with the columns that a job's results have."""
    batches, owners = [pa.RecordBatch.from_pylist([], explainer.schema)], [np.empty(0, np.int64)]
    done = 0
    while done < inputs.num_rows:
        answers = explainer.solve(inputs.slice(done), SECONDS_AT_ONCE)
        batches.append(answers.records)
        owners.append(done + np.asarray(answers.positions))
        done += answers.rows_done
    row, records = np.concatenate(owners), pa.concat_batches(batches)
    columns = {"row": row} | {name: inputs[name].take(row) for name in copied}
    return pa.record_batch(columns | dict(zip(records.schema.names, records.columns, strict=True)))
