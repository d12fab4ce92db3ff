"""The anomaly job as the engine sees it: tune or load a detector, then score rows in parts."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from optworkers._util.wording import listed
from optworkers.anomaly import drift
from optworkers.anomaly.detector import DETECTOR_FILE, Detector
from optworkers.anomaly.distributed import parquet_bytes, run_on_workers, write_trials
from optworkers.anomaly.inputs.cells import read_labels
from optworkers.anomaly.inputs.training import (
    LEFT_OUT,
    MOST_COLUMNS_LISTED,
    in_words,
    label_use,
    load_detector,
    read_training_set,
    require_room,
)
from optworkers.anomaly.job import AnomalyJob, TuningOptions
from optworkers.anomaly.results import INCIDENTS_FILE, SCORED, result_schema
from optworkers.anomaly.scorer import Scorer
from optworkers.anomaly.scoring import threshold_for
from optworkers.anomaly.series.incidents import find_incidents
from optworkers.anomaly.series.timeline import WithPast, continued
from optworkers.anomaly.tuning import search_seconds, tune_detector
from optworkers.engine.protocol import Preparation, Workload
from optworkers.errors import InputError
from optworkers.io.tables import ColumnType, InputTable, column_names, open_table


class AnomalyWorkload(Workload):
    suits_threads = True
    statuses = (SCORED,)

    def __init__(self, job: AnomalyJob) -> None:
        self._job = job
        self._source: NewDetector | StoredDetector = (
            NewDetector(job) if job.detector is None else StoredDetector(job)
        )
        names, levels = self._source.names, self._source.levels
        self.columns = self._source.watched | _uses(names, levels) | label_use(job)
        if timeline := self._source.timeline:
            self.copied = timeline.history.keys
            self.columns |= dict.fromkeys(self.copied, ColumnType.COPY)
        self._details: dict[str, Any] = {}
        self.schema = result_schema(has_labels=job.label is not None)
        seconds_per_cell = 3e-8 if job.values == "log_likelihood" else 1.5e-7
        self.seconds_per_row = 5e-7 + len(names) * seconds_per_cell
        self.bytes_per_row = 400 + (400 if timeline else 96) * len(names)

    def describe(self) -> dict[str, str]:
        names, levels = self._source.names, self._source.levels
        kinds = {
            "Numbers": [name for name in names if name not in levels],
            "Categories": [f"{name} ({len(levels[name]):,} levels)" for name in levels],
        }
        lines = {kind: listed(its, most=MOST_COLUMNS_LISTED) for kind, its in kinds.items() if its}
        if timeline := self._source.timeline:
            lines["In time"] = timeline.in_words()
        return lines | self._source.describe()

    def preparation_seconds(self, rows: int) -> float:
        if self._job.detector:
            return 0.0
        groups = len(self._source.names) * (5 if self._job.time else 1)
        return search_seconds(rows, groups, self._job, bool(self._job.label))

    def fed_table(self, table: InputTable) -> InputTable:
        return WithPast(table, self._source.timeline) if self._source.timeline else table

    def solver(self, table: InputTable, preparation: Preparation) -> Scorer:
        source, table = self._source, self.fed_table(table)
        stored = preparation.read(DETECTOR_FILE)
        detector = Detector.from_json(stored) if stored else source.detector(table, preparation)
        invariants = source.invariants if isinstance(source, StoredDetector) else []
        if not stored:
            if source.timeline:  # first, so that a run with a detector has its incidents too
                incidents = find_incidents(Scorer(detector, invariants), source.timeline)
                preparation.write(INCIDENTS_FILE, parquet_bytes(incidents))
            preparation.write(DETECTOR_FILE, detector.to_json())
        scorer = Scorer(detector, invariants, self._job.label)
        if isinstance(source, StoredDetector):
            self._details = drift.compare(scorer, table, source.unscored)
        return scorer

    def details(self) -> dict[str, Any]:
        return self._details


class NewDetector:
    """Gets a detector by searching."""

    def __init__(self, job: AnomalyJob) -> None:
        self._job = job
        self._training = read_training_set(job)
        self.names, self.levels = self._training.names, self._training.levels
        self.watched: dict[str, ColumnType] = {}
        self.timeline = self._training.timeline

    def describe(self) -> dict[str, str]:
        job, training = self._job, self._training
        lines = {"Left out": in_words(training.left_out)} if training.left_out else {}
        if training.hint:
            lines["Time"] = training.hint
        if invalid := training.input_rows - len(training.rows):
            lines["Invalid rows"] = f"{invalid:,}"
        if training.labels is not None:
            anomalies, normals = (np.count_nonzero(training.labels == label) for label in (1, 0))
            lines["Labels"] = f"{anomalies:,} anomalies, {normals:,} normal rows"
        optimizers = " and ".join({"cma": "CMA-ES", "ga": "GA"}[name] for name in job.optimizers)
        return lines | {"Search": f"{optimizers}, restarts = {job.restarts}, seed = {job.seed}"}

    def detector(self, table: InputTable, preparation: Preparation) -> Detector:
        tuning = tune_detector(self._training, self._job, partial(run_on_workers, preparation))
        self._training.matrix = None  # these are no longer needed, and scoring wants the room
        self._training.cells.clear()
        write_trials(preparation, tuning.restarts)
        return tuning.detector


class StoredDetector:
    """Gets a detector from an earlier run."""

    def __init__(self, job: AnomalyJob) -> None:
        self._job = job
        self._stored = stored = load_detector(str(job.detector))
        self.names = stored.columns
        self.levels = stored.models.levels() if stored.models else {}
        if job.values not in (None, stored.values):
            raise InputError(
                f'{job.detector} was tuned with values = "{stored.values}". Remove `values`.'
            )
        constants = [each.column for each in stored.invariants if each.constant is not None]
        keys = stored.history.keys if stored.history else []
        if not set(job.time_keys) <= set(keys):
            tuned = f"on the columns {listed(map(repr, keys))}" if keys else "without `time`"
            raise InputError(f"{job.detector} was tuned {tuned}. Remove `time` and `series`.")
        header = column_names(job.input, job.csv, [*self.names, *constants, *keys])
        if missing := [name for name in (*self.names, *keys) if name not in header]:
            raise InputError(
                f"{job.input} lacks columns that {job.detector} scores: "
                f"{', '.join(map(repr, missing))}. Add them, or tune a detector without them."
            )
        self.invariants = stored.invariants_for(header, job.ignore)
        self.unscored = [
            name
            for name in header
            if name not in job.ignore and _was_constant_in_format_1(stored, name)
        ]
        self.watched = dict.fromkeys(self.unscored, ColumnType.LEVEL) | {
            each.column: ColumnType.LEVEL if isinstance(each.constant, str) else ColumnType.NUMBER
            for each in self.invariants
        }
        self.timeline = None
        if keys:
            uses = (
                self.watched | _uses(self.names, self.levels) | dict.fromkeys(keys, ColumnType.COPY)
            )
            source = open_table(job.input, uses, job.csv)
            require_room(
                job.input, source.count_rows(), len(self.names), TuningOptions(time=keys[-1])
            )
            self.timeline = continued(stored, source.read(), job.day_first)
            self._stored = stored.model_copy(update={"history": self.timeline.history})
        if job.label is not None:
            for rows in open_table(job.input, label_use(job), job.csv).batches():
                read_labels(rows, job.label, job.input)

    def describe(self) -> dict[str, str]:
        stored = self._stored
        return {
            "Detector": f"tuned on {stored.rows:,} rows, of which it flagged {stored.flagged:,}"
        }

    def detector(self, table: InputTable, preparation: Preparation) -> Detector:
        """The stored one, with a new threshold only if the job asks for another `alert_rate`."""
        rate = self._job.alert_rate
        if rate is None or rate == self._stored.alert_rate:
            return self._stored
        scorer = Scorer(self._stored, self.invariants)
        scores = np.concatenate([[], *(scorer.score(rows).scores for rows in table.batches())])
        if not len(scores := scores[~np.isnan(scores)]):
            return self._stored
        changes = {"alert_rate": rate, "threshold": threshold_for(scores, rate)}
        return self._stored.model_copy(update=changes)


def _uses(names: list[str], levels: Collection[str]) -> dict[str, ColumnType]:
    return {name: ColumnType.LEVEL if name in levels else ColumnType.NUMBER for name in names}


def _was_constant_in_format_1(detector: Detector, name: str) -> bool:
    """Whether a detector of format 1 left this column out as constant. Only its findings say."""
    entries = (f"{lead}{name} (constant)" for lead in (LEFT_OUT, ", "))
    return detector.format_version == 1 and any(
        each in "".join(detector.findings) for each in entries
    )


WORKLOAD = AnomalyWorkload
