"""Where the counterfactual job meets the engine."""

from typing import Any

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats
from optworkers.counterfactual.batch import description
from optworkers.counterfactual.batch.explainer import SAMPLE_ROWS, Explainer
from optworkers.counterfactual.batch.reading import input_columns
from optworkers.counterfactual.definition.assembly import declared_features, define
from optworkers.counterfactual.definition.loading import (
    file_example,
    load_for,
    shared_columns,
    takes_frames,
)
from optworkers.counterfactual.definition.observed import file_reference
from optworkers.counterfactual.definition.order import order_of_table
from optworkers.counterfactual.job import CounterfactualJob
from optworkers.counterfactual.models import Model
from optworkers.counterfactual.models.black_box import predict_alike
from optworkers.counterfactual.models.fitted.table import Example
from optworkers.counterfactual.models.script_judge import ScriptJudge
from optworkers.counterfactual.problem.solution import Status
from optworkers.engine.protocol import Preparation, Workload
from optworkers.io.tables import InputTable, column_names
from optworkers.jobs.schema import Location

RECORD_BYTES = 256
FEATURE_BYTES = 8  # an answer is held as a whole row until its changes are listed
LIKELY_ALTERNATIVES = 100  # rows run out of alternatives long before a large limit


class CounterfactualWorkload(Workload):
    statuses = tuple(status.name.lower() for status in Status)

    def __init__(self, job: CounterfactualJob) -> None:
        models = _models(job)
        order = _order(job, models[0])
        features = declared_features(job, models, order, lambda: _columns(job, job.input))
        definition = define(
            job, models, features, file_reference(job.features.ranges_from, job.csv)
        )
        self._job, self._explainer = job, Explainer(definition)
        self._features = {feature.name for feature in features}
        self.columns = input_columns(
            definition.problem.space.features, job.columns, job.flag_columns
        )
        self.schema = pa.schema(list(self._explainer.schema)[2:])  # less `status` and `message`
        self.results_per_row = job.solver.alternatives
        answers = min(job.solver.alternatives, LIKELY_ALTERNATIVES)
        first_backend = self._explainer.portfolio.backends[0]
        self.seconds_per_row = answers * first_backend.seconds_per_row(*definition.problem.ends)
        self.bytes_per_row = answers * (RECORD_BYTES + FEATURE_BYTES * len(features))

    def check_input(self, table: InputTable) -> None:
        self._sample, self._faults = self._explainer.check_target(_first_rows(table))

    def column_purpose(self, name: str) -> str:
        if name in self._features:
            return "It is one of the model's features."
        where = "[target]" if name in self._job.target.columns else "A feature's limit or weight"
        hint = f"{where} names it; to give a number there, leave out the quotes."
        return hint if name in self.columns else ""

    def describe(self) -> dict[str, str]:
        return description.describe(self._explainer, self._sample, self._faults)

    def details(self) -> dict[str, Any]:
        # A Python file can load others, so its content does not settle what it predicts.
        witnessed = {key: own.tolist() for key, own in self._witnessed().items()}
        return description.details(self._explainer, self._sample) | {"witnessed": witnessed}

    def changes_from(self, details: dict[str, Any]) -> list[str]:
        return [
            f"{key} now predicts otherwise, although its own file is the same"
            for key, numbers in self._witnessed().items()
            if not predict_alike(np.array(details["witnessed"][key]), numbers)
        ]

    def _witnessed(self) -> dict[str, Floats]:
        """What each model from a Python file predicts for some fixed rows."""
        judges = enumerate((model.judge for model in self._explainer.definition.models), 1)
        return {
            f"model {at} ({x.name})": x.numbers for at, x in judges if isinstance(x, ScriptJudge)
        }

    def solver(self, table: InputTable, preparation: Preparation) -> Explainer:
        return self._explainer


def _models(job: CounterfactualJob) -> list[Model]:
    order, table = job.features.order, job.features.ranges_from or job.input
    if not takes_frames(job.models):
        example = Example(None, None, lambda: file_example(table, job.csv, _columns(job, table)))
        return load_for(job.models, job, example, [])
    if isinstance(order, Location):
        order = _columns(job, order)
    names = order or shared_columns(_columns(job, table), [*_columns(job, job.input), *job.derived])
    example = Example(
        file_example(table, job.csv, [name for name in [*names, *job.derived] if name != job.id])
    )
    return load_for(job.models, job, example, names, job.id, job.keep)


def _order(job: CounterfactualJob, model: Model) -> list[str] | None:
    if not isinstance(order := job.features.order, Location):
        return order
    return order_of_table(_columns(job, order), job.id, job.keep, job, model.inputs)


def _columns(job: CounterfactualJob, table: str) -> list[str]:
    expected = [*filter(None, [job.id]), *job.keep, *job.feature, *job.columns]
    return column_names(table, job.csv, expected)


def _first_rows(table: InputTable) -> pa.RecordBatch:
    batches = [pa.RecordBatch.from_pylist([], table.schema)]
    for batch in table.batches():
        batches.append(batch)
        if sum(map(len, batches)) >= SAMPLE_ROWS:
            break
    return pa.concat_batches(batches).slice(0, SAMPLE_ROWS)


WORKLOAD = CounterfactualWorkload
