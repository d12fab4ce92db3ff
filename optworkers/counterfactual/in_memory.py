"""`explain`: the counterfactual job on rows in memory, with no files and no Ray."""

import tempfile
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from optworkers.counterfactual.description import described_features
from optworkers.counterfactual.explainer import SAMPLE_ROWS, Explainer
from optworkers.counterfactual.explanations import Explanations
from optworkers.counterfactual.features import Reference, build_problem
from optworkers.counterfactual.frames import column_names_of, select
from optworkers.counterfactual.model import Model, load_model
from optworkers.counterfactual.order import feature_names, order_of_table
from optworkers.counterfactual.reading import file_reference, input_columns
from optworkers.counterfactual.records import RECORD
from optworkers.counterfactual.settings import Settings
from optworkers.errors import InputError
from optworkers.job import CsvOptions, Location
from optworkers.job_errors import explain_invalid
from optworkers.tables import column_names, read_numbers

Table = Mapping[str, Any]  # a table of the job file, as a dict

ROWS_AT_ONCE = 4096
SECONDS_AT_ONCE = 0.5  # Ctrl-C is heard between calls to the solver


def explain(
    model: str | PathLike[str] | bytes | Model,
    rows: Any,
    *,
    target: Table,
    cost: Table | None = None,
    features: Table | None = None,
    feature: Mapping[str, Table] | None = None,
    constraint: Sequence[Table] = (),
    solver: Table | None = None,
    id: str | None = None,
    keep: Sequence[str] = (),
) -> Explanations:
    """For each row, find the cheapest change that takes the model's prediction to the target.

    `model` is the path of an ONNX or .npz file, its bytes, or the result of `load_model`.
    `rows` is a pandas, Polars or Arrow table or a dict, whose columns are matched by name, or
    an array with a column for each feature. The other arguments are the keys and tables of a
    job file; `order` and `ranges_from` in `features` may also be tables in memory.

        explain("model.onnx", applicants, target={"at_least": 0.5},
                features={"order": train, "ranges_from": train},
                feature={"age": {"immutable": True}})

    Raises `InputError` for bad settings. A bad row gets the status `invalid_input`.
    """
    features, keep = dict(features or {}), [keep] if isinstance(keep, str) else keep
    order_table = features.pop("order") if _is_frame(features.get("order")) else None
    ranges_table = (
        None if _is_path(features.get("ranges_from")) else features.pop("ranges_from", None)
    )
    settings = _validated(
        target=target,
        cost=cost,
        features=features,
        feature=feature,
        constraint=constraint,
        solver=solver,
    )
    loaded = _loaded(model, settings.target.output)
    n_inputs = loaded.network.n_inputs
    order = _order(settings, order_table, id, keep, n_inputs)
    if not order and not loaded.input_names and column_names_of(rows) is None:
        order = [f"x{position}" for position in range(n_inputs)]
    names = feature_names(settings, order, loaded.input_names, n_inputs)
    problem = build_problem(
        settings, loaded.network, names, _reference(settings, ranges_table, names)
    )
    copied = _copied_columns(id, keep)
    inputs = select(rows, [*input_columns(problem, settings.target), *copied], names, "rows")
    explainer = Explainer(loaded, problem, settings.target)
    explainer.check_target(inputs.slice(0, SAMPLE_ROWS))
    return Explanations(_answer(explainer, inputs, copied), inputs, described_features(problem), id)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | PathLike)


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns")


def _validated(**tables: Any) -> Settings:
    given = {name: table for name, table in tables.items() if table is not None}
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        raise InputError("\n".join(explain_invalid(error, Settings, given))) from None


def _loaded(model: Any, output: str | int | None) -> Model:
    if isinstance(model, Model):
        if output is not None:
            raise InputError("The model is already loaded. Give `output` to `load_model` instead.")
        return model
    if _is_path(model):
        return load_model(fspath(model), output)
    if not isinstance(model, bytes):
        raise InputError(
            "`model` should be the path or the bytes of an ONNX or .npz file, but is of type "
            f"{type(model).__name__}. Export it with torch.onnx.export or skl2onnx; of an ONNX "
            "object, pass `.SerializeToString()`."
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.npz" if model.startswith(b"PK") else "model.onnx")
        path.write_bytes(model)
        return load_model(str(path), output)


def _order(
    settings: Settings, table: Any, id_column: str | None, keep: Sequence[str], n_inputs: int
) -> list[str] | None:
    order = settings.features.order
    columns = (
        column_names(order, CsvOptions()) if isinstance(order, Location) else column_names_of(table)
    )
    if columns is None:
        return order if isinstance(order, list) else None
    return order_of_table(columns, id_column, keep, settings, n_inputs)


def _reference(settings: Settings, table: Any, features: Sequence[str]) -> Reference | None:
    if table is None:
        return file_reference(settings.features.ranges_from, CsvOptions())
    return lambda names: [read_numbers(select(table, names, features, "ranges_from"), names)[0]]


def _copied_columns(id_column: str | None, keep: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys([*filter(None, [id_column]), *keep]))
    for name in names:
        if name in ("row", *RECORD.names):
            raise InputError(f"Column {name!r} has the name of a result column. Rename it.")
    return names


def _answer(explainer: Explainer, inputs: pa.RecordBatch, copied: Sequence[str]) -> pa.RecordBatch:
    """The records of all rows, with the columns that a job's results have."""
    batches, owners = [pa.RecordBatch.from_pylist([], RECORD)], [np.empty(0, np.int64)]
    done = 0
    while done < inputs.num_rows:
        answers = explainer.solve(inputs.slice(done, ROWS_AT_ONCE), SECONDS_AT_ONCE)
        batches.append(answers.records)
        owners.append(done + np.asarray(answers.positions))
        done += answers.rows_done
    row, records = np.concatenate(owners), pa.concat_batches(batches)
    columns = {"row": row} | {name: inputs[name].take(row) for name in copied}
    return pa.record_batch(columns | dict(zip(RECORD.names, records.columns, strict=True)))
