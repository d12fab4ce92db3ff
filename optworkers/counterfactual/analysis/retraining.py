"""Tries a run's stored answers on another model, such as a retrained one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from optworkers._util.arrays import Flags, Floats
from optworkers._util.wording import counted
from optworkers.counterfactual.analysis.views import (
    counterfactual_rows,
    described_columns,
    described_names,
    key_columns,
)
from optworkers.counterfactual.batch.reading import Faults, input_columns, read_rows
from optworkers.counterfactual.batch.records import WANTED_CLASS
from optworkers.counterfactual.batch.targets import (
    has_second_class,
    holds_in_runtimes,
    opposite_ends,
    telling_outputs,
    written_ends,
)
from optworkers.counterfactual.definition.assembly import Definition, declared_features, define
from optworkers.counterfactual.definition.loading import file_example, load_for, takes_frames
from optworkers.counterfactual.definition.order import names_any_of, needs_levels
from optworkers.counterfactual.definition.settings import Keys, ProblemSettings, validated_settings
from optworkers.counterfactual.models import Model
from optworkers.counterfactual.models.choice import find_class
from optworkers.counterfactual.models.fitted.table import Example
from optworkers.errors import InputError
from optworkers.export import write_table
from optworkers.io.storage import locate
from optworkers.io.tables import CsvOptions, read_numbers
from optworkers.runs.results import Results

COUNTS = (
    *("answers", "answers_holding"),
    *("rows", "rows_holding"),  # rows with an answer, and those with one that holds
    *("satisfied", "satisfied_holding"),
    "unreadable",
)


class Verification:
    """Which answers of a run still meet their target. Each method streams the run once at most."""

    def __init__(self, results: Results, model: Any, target: Keys | None, example: Any) -> None:
        self._results, self._stored = results, results.details["resolved_features"]
        self._keys = key_columns(results.job["id"])
        settings = _settings_of(results.job, target)
        models = _models(model, settings, example, results)
        self._definition = _definition(settings, models, described_names(self._stored))
        self._counts: Counter[str] | None = None

    @property
    def share(self) -> float | None:
        """The share of the answers that hold, alternatives included; None if there are none."""
        return self.summary()["share"]

    def summary(self) -> dict[str, Any]:
        if self._counts is None:
            for _ in self.batches():
                pass
        counts = self._counts or Counter()
        share = counts["answers_holding"] / counts["answers"] if counts["answers"] else None
        return {"share": share} | {name: counts[name] for name in COUNTS}

    def table(self) -> pa.Table:
        """A line for each answer and each `satisfied` row, with `achieved` and `holds`."""
        return pa.Table.from_batches(self.batches())

    def batches(self) -> Iterator[pa.RecordBatch]:
        space, target = self._definition.problem.space, self._definition.settings.target
        columns = input_columns(space.features, target.columns)
        computed = {each["name"] for each in self._stored if not each.get("is_read", True)}
        columns = {name: use for name, use in columns.items() if name not in computed}
        columns |= described_columns(self._stored)
        counts: Counter[str] = Counter()
        own_columns = [*self._keys, "status", "changes"]
        own_columns += {WANTED_CLASS.name}.intersection(self._results.schema.names)
        for records, inputs in self._results.with_inputs(columns, own_columns):
            is_answered = records["changes"].is_valid()
            checked = self._check(records.filter(is_answered), inputs.filter(is_answered))
            counts.update(_count(checked))
            yield checked
        self._counts = counts

    def export(self, to: str | PathLike[str]) -> int:
        """Write `table` to a `.csv` or `.parquet` file or URI. Returns the number of lines."""
        return write_table(self._results, self.batches(), to)

    def __repr__(self) -> str:
        found = self.summary()
        lines = [_share_in_words(found, "answers", "answer", "still meet{} the target")]
        if found["rows"] < found["answers"]:
            lines.append(_share_in_words(found, "rows", "row", "keep{} at least one that does"))
        if found["satisfied"]:
            lines.append(
                _share_in_words(found, "satisfied", "satisfied row", "still need{} no change")
            )
        if found["unreadable"]:
            lines.append(
                f"The model cannot read {found['unreadable']:,} of these, which count as failing. "
                "The column `message` says why."
            )
        return "\n".join(lines)

    def _check(self, records: pa.RecordBatch, inputs: pa.RecordBatch) -> pa.RecordBatch:
        unchanged = records.set_column(
            records.schema.get_field_index("changes"),
            "changes",
            pc.list_slice(records["changes"], 0, 0),
        )
        rows, answers = (self._whole_rows(each, inputs) for each in (unchanged, records))
        has_wanted = WANTED_CLASS.name in records.schema.names
        wanted = records[WANTED_CLASS.name].to_pylist() if has_wanted else None
        achieved, holds, faults = _try(self._definition, rows, answers, wanted)
        messages = np.full(records.num_rows, None)
        messages[list(faults)] = list(faults.values())
        found = {
            "achieved": pa.array(achieved, from_pandas=True),
            "holds": pa.array(holds),
            "message": pa.array(messages, pa.string()),
        }
        return pa.record_batch({name: records[name] for name in (*self._keys, "status")} | found)

    def _whole_rows(self, records: pa.RecordBatch, inputs: pa.RecordBatch) -> pa.RecordBatch:
        """The run's features, beside the other columns that the new model or the target reads."""
        both = inputs, counterfactual_rows(records, inputs, [], self._stored)
        return pa.record_batch({name: each[name] for each in both for name in each.schema.names})


def _models(model: Any, settings: ProblemSettings, example: Any, results: Results) -> list[Model]:
    """A function gets the run's features, typed as they were for the run."""
    job, names = results.job, described_names(results.details["resolved_features"])

    def read_table() -> Any:
        tables = filter(None, [job["features"]["ranges_from"], job["input"]])
        table = next((x for x in tables if _exists(x)), job["input"])
        return file_example(table, CsvOptions(**job["csv"]), names) if _exists(table) else None

    example = read_table() if example is None and takes_frames(model) else example
    return load_for(
        model, settings, Example(example, None, read_table if example is None else None), names
    )


def _exists(location: str) -> bool:
    filesystem, path = locate(location)
    return bool(filesystem.get_file_info(path).type != fs.FileType.NotFound)


def _settings_of(job: Keys, target: Keys | None) -> ProblemSettings:
    """What the job says of the target and of how categories are encoded. Its rules play no part."""
    if target is None:
        target = job["target"]
    elif "class" not in target:
        target = {"output": job["target"].get("class") or job["target"]["output"], **target}
    feature = {
        name: {"levels": own["levels"], "drop_first": own["drop_first"]}
        for name, own in job["feature"].items()
        if own["levels"]
    }
    return validated_settings(target=target, feature=feature)


def _definition(settings: ProblemSettings, models: Sequence[Model], names: list[str]) -> Definition:
    """A model that names its inputs may take other columns or levels, in any order."""
    models = list(map(_taking_fractions, models))
    order = None if any(names_any_of(model.inputs, names) for model in models) else names
    if order is None:
        needed = {
            name: own
            for name, own in settings.feature.items()
            if any(needs_levels(name, own.levels or (), model.inputs) for model in models)
        }
        settings = settings.model_copy(update={"feature": needed})
    try:
        features = declared_features(settings, models, order, lambda: names)
    except InputError as error:
        raise InputError(f"The model does not fit the features of this run. {error}") from None
    return define(settings, models, [replace(each, immutable=True) for each in features], None)


def _taking_fractions(model: Any) -> Model:
    """A column that was whole in training is no reason to turn away a stored answer."""
    return replace(model, inputs=tuple(own._replace(seen_whole=False) for own in model.inputs))


def _try(
    definition: Definition, rows: pa.RecordBatch, answers: pa.RecordBatch, wanted: list[str] | None
) -> tuple[Floats, Flags, Faults]:
    """Each answer's output, and whether every model's own runtime puts it on target.

    The opposite class is the one `wanted` in the run, whichever the row has in the new model.
    """
    problem, target = definition.problem, definition.settings.target
    after, faults = read_rows(answers, problem.space)
    reads_rows = target.relative or (definition.opposites and wanted is None)
    before, own_faults = read_rows(rows, problem.space) if reads_rows else (after, {})
    faults = own_faults | faults
    columns = dict(zip(target.columns, read_numbers(rows, target.columns)[0].T, strict=True))
    valid = np.delete(np.arange(len(after)), list(faults))
    achieved, holds = np.full(len(after), np.nan), np.zeros(len(after), bool)
    if len(valid):
        ends = written_ends(target, columns, len(after))[valid]
        before, after = before[valid], after[valid]
        if definition.opposites and wanted is None:
            ends = opposite_ends(has_second_class(definition, before))
        elif definition.opposites and wanted:
            is_first = {x: find_class(x, definition.opposites) == 0 for x in set(wanted)}
            ends = opposite_ends(np.array([is_first[x] for x in wanted])[valid])
        scores = problem.score(after)
        own_scores = problem.score(before) if target.relative else scores
        achieved[valid] = telling_outputs(definition, scores, own_scores, ends)
        holds[valid] = holds_in_runtimes(definition, after, ends, before)
    return achieved, holds, faults


def _count(checked: pa.RecordBatch) -> dict[str, int]:
    holds, rows = checked["holds"].to_numpy(zero_copy_only=False), checked["row"].to_numpy()
    is_answer = pc.not_equal(checked["status"], "satisfied").to_numpy(zero_copy_only=False)
    counts = (
        *(is_answer.sum(), (is_answer & holds).sum()),
        *(len(np.unique(rows[is_answer])), len(np.unique(rows[is_answer & holds]))),
        *((~is_answer).sum(), (~is_answer & holds).sum()),
        checked.num_rows - checked["message"].null_count,
    )
    return dict(zip(COUNTS, map(int, counts), strict=True))


def _share_in_words(found: dict[str, Any], what: str, noun: str, claim: str) -> str:
    count, total = found[f"{what}_holding"], found[what]
    if total == 0:
        return "The run has no answer that changes anything."
    share = np.floor(1000 * count / total) / 10  # so that 100% means all
    return f"{count:,} of {counted(total, noun)} ({share:g}%) {claim.format('s' * (count == 1))}."
