"""Tunes and scores data frames and arrays with the job's own code: no files, and no Ray."""

from collections.abc import Sequence
from functools import partial
from inspect import signature
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from pydantic import ValidationError

from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.detector import Detector, Weighting
from optworkers.anomaly.inputs.roles import require_log_likelihood_looks
from optworkers.anomaly.inputs.training import (
    TrainingSet,
    candidate_columns,
    load_detector,
    require_rows,
    training_set,
)
from optworkers.anomaly.job import TuningOptions
from optworkers.anomaly.objectives.custom import ScoreFunction
from optworkers.anomaly.objectives.fitness import checked_matrix, require_log_likelihoods
from optworkers.anomaly.optimizers.restart import Runner, run_here
from optworkers.anomaly.results import PLOT
from optworkers.anomaly.scorer import Scorer
from optworkers.anomaly.scoring import standard_scores
from optworkers.anomaly.series.incidents import find_incidents
from optworkers.anomaly.series.timeline import Timeline, continued
from optworkers.anomaly.settings import Settings, Values
from optworkers.anomaly.tuning import Tuning, tune_detector
from optworkers.errors import InputError
from optworkers.io.frames import as_batch, as_doubles, column_labels
from optworkers.jobs.faults import explain_invalid


def tune(
    log_likelihood: Any,
    settings: Settings | None = None,
    *,
    values: Values | None = None,
    labels: ArrayLike | None = None,
    groups: Sequence[str] | None = None,
    objective: ScoreFunction | None = None,
    run: Runner = run_here,
) -> Tuning:
    """Search for weights and a threshold. `labels` holds 1, 0 or NaN (unknown) for each row.

    With `values="raw"` the data are readings, to which models are fitted first. With no `values`
    they must look like log-likelihoods. `objective` takes the rows' scores, and returns a number
    to maximize in place of the fitness.
    """
    data, settings = log_likelihood, settings or Settings()
    if values not in (None, "log_likelihood", "raw"):
        raise InputError(f'`values` should be "raw" or "log_likelihood", not {values!r}.')
    if objective is not None and (labels is not None or not callable(objective)):
        raise InputError("`objective` should be a function of the scores, given without `labels`.")
    if values == "raw":
        keys = {key: getattr(settings, key) for key in Settings.model_fields}
        options = TuningOptions(**keys, values="raw")
        training = _of_table(data, "log_likelihood", options, labels, groups)
    else:
        training = _of_matrix(data, values, labels, groups)
    function = objective and partial(_of_all_rows, objective, training)
    return tune_detector(training, settings, run, function)


def score(weighting: Weighting, log_likelihood: Any) -> Floats:
    """Scores of new rows, (N, K), or of a data frame that has the detector's columns.

    They are in standard deviations of the tuning rows' scores, and infinite for an impossible row.
    A detector of raw columns takes those, and gives NaN for a row that it cannot read.
    """
    if isinstance(weighting, Detector) and weighting.models:
        by_position = weighting.inputs or weighting.columns
        scorer, rows, _ = _scorer_for(weighting, log_likelihood, "log_likelihood", by_position)
        return scorer.score(rows).scores
    matrix = as_doubles(log_likelihood, "log_likelihood", getattr(weighting, "groups", None))
    groups = len(weighting.weights)
    if matrix.shape[1:] != (groups,):
        raise InputError(f"The matrix must have shape (N, {groups}), not {matrix.shape}.")
    require_log_likelihoods(matrix)
    return standard_scores(weighting, matrix)


class AnomalyDetector:
    """An anomaly job on a data frame, with the methods and signs of scikit-learn's detectors.

    The arguments are the job's keys. After `fit`, `detector_` holds what detector.json does.
    """

    detector_: Detector
    feature_names_in_: np.ndarray

    def __init__(
        self,
        *,
        alert_rate: float | None = None,
        columns: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        label: str | None = None,
        time: str | None = None,
        series: str | None = None,
        day_first: bool | None = None,
        values: Values = "raw",
        optimizer: Literal["cma", "ga", "both"] = "cma",
        restarts: int = 4,
        seed: int = 0,
        cma: dict[str, Any] | None = None,
        ga: dict[str, Any] | None = None,
    ) -> None:
        self.alert_rate, self.label, self.values = alert_rate, label, values
        self.columns, self.ignore, self.categorical = columns, ignore, categorical
        self.optimizer, self.restarts, self.seed = optimizer, restarts, seed
        self.time, self.series, self.day_first = time, series, day_first
        self.cma, self.ga = cma, ga

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:  # noqa: N803
        """`y` holds 1 for an anomaly, 0 for a normal row, and NaN where it is unknown."""
        keys = {key: value for key, value in self.get_params().items() if value is not None}
        try:
            options = TuningOptions.model_validate(keys)
        except ValidationError as error:
            raise InputError("\n".join(explain_invalid(error, TuningOptions, keys))) from None
        if y is not None and self.label is not None:
            raise InputError("Give the labels as `y` or name their column in `label`, not both.")
        self.detector_ = tune_detector(_of_table(X, "X", options, y), options, run_here).detector
        self.feature_names_in_ = np.array(_header(X, "X"), object)
        return self

    def score_samples(self, X: Any) -> Floats:  # noqa: N803
        """Lower is more anomalous: the job's `score`, negated. NaN for a row that is unusable."""
        scorer, rows, _ = self._scorer_for(X)
        return -scorer.score(rows).scores

    def decision_function(self, X: Any) -> Floats:  # noqa: N803
        """Negative for an alert."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Ints:  # noqa: N803
        """-1 for an alert or an unusable row, and 1 for any other."""
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def fit_predict(self, X: Any, y: ArrayLike | None = None) -> Ints:  # noqa: N803
        return self.fit(X, y).predict(X)

    def explain(self, X: Any) -> pa.Table:  # noqa: N803
        """The result columns of a job: `status`, `score`, `flagged`, the reasons and so on."""
        scorer, rows, _ = self._scorer_for(X)
        records, history = scorer.solve(rows, np.inf).records, self.detector_.history
        keys = {name: rows[name] for name in history.keys} if history else {}
        return pa.table(keys | dict(zip(records.schema.names, records.columns, strict=True)))

    def incidents(self, X: Any) -> pa.Table:  # noqa: N803
        """One line for each stretch of alerts in a series, or silence, gravest first."""
        return find_incidents(*self._follow(X)).drop_columns(PLOT.name)

    def advance(self, X: Any) -> Self:  # noqa: N803
        """Take these readings into the history, so that the next period goes on from them."""
        self.detector_ = self.detector_.model_copy(update={"history": self._follow(X)[1].history})
        return self

    def save(self, path: str | PathLike[str]) -> None:
        """Write detector.json, which a job's `detector` key takes too."""
        Path(path).write_bytes(self._fitted().to_json())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """From a detector.json that `save` or a run wrote."""
        detector = load_detector(fspath(path))
        loaded = cls(alert_rate=detector.alert_rate, values=detector.values)
        if history := detector.history:
            loaded.set_params(time=history.time, series=history.series)
        loaded.detector_ = detector
        loaded.feature_names_in_ = np.array(detector.inputs or detector.columns, object)
        return loaded

    @property
    def offset_(self) -> float:
        return -self._fitted().threshold

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        vars(self).update(type(self)(**self.get_params() | params).get_params())
        return self

    def __repr__(self) -> str:
        defaults = type(self)().get_params()
        given = (
            f"{key}={value!r}"
            for key, value in self.get_params().items()
            if repr(value) != repr(defaults[key])
        )
        return f"{type(self).__name__}({', '.join(given)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags  # only scikit-learn calls this

        inputs = InputTags(allow_nan=True, categorical=True, string=True)
        return Tags("outlier_detector", TargetTags(required=False), input_tags=inputs)

    def _fitted(self) -> Detector:
        if "detector_" not in vars(self):
            raise _NotFittedError("This detector is not fitted yet. Call `fit`, or `load` one.")
        return self.detector_

    def _scorer_for(self, data: Any) -> tuple[Scorer, pa.RecordBatch, Timeline | None]:
        detector = self._fitted()
        by_position = list(self.feature_names_in_)
        return _scorer_for(detector, data, "X", by_position, self.ignore, self.day_first)

    def _follow(self, data: Any) -> tuple[Scorer, Timeline]:
        scorer, _, timeline = self._scorer_for(data)
        if timeline is None:
            raise InputError("This detector was fitted without `time`. Set that, and fit it again.")
        return scorer, timeline


class _NotFittedError(InputError, AttributeError):
    """Also an `AttributeError`, as in scikit-learn, so that `hasattr` works on `offset_`."""


def _header(data: Any, argument: str) -> list[str]:
    if names := column_labels(data):
        return names
    if len(shape := np.shape(data)) != 2:
        raise InputError(f"`{argument}` should be a data frame, or an array of rows and columns.")
    return [f"x{position}" for position in range(shape[1])]


def _of_matrix(
    data: Any, values: Values | None, labels: ArrayLike | None, groups: Sequence[str] | None
) -> TrainingSet:
    header = column_labels(data)  # a sparse or lazy input is refused here, with its own remedy
    try:
        matrix = as_doubles(data, "log_likelihood")
    except InputError as error:
        raise InputError(f'{error}. For a table of readings, pass values="raw".') from None
    if values is None and matrix.ndim == 2:
        require_log_likelihood_looks(matrix, header)
    rows, columns = checked_matrix(matrix).shape
    require_rows(rows, "The matrix")
    names = list(map(str, header if groups is None else groups)) or list(map(str, range(columns)))
    if len(names) != columns:
        raise InputError(f"groups must name each of the {columns} columns, not {len(names)}.")
    known = None if labels is None else _checked_labels(labels, rows)
    return TrainingSet([], names, np.arange(rows), rows, matrix, labels=known)


def _of_table(
    data: Any,
    argument: str,
    options: TuningOptions,
    labels: ArrayLike | None,
    names: Sequence[str] | None = None,
) -> TrainingSet:
    header = _header(data, argument) if names is None else [str(name) for name in names]
    chosen = candidate_columns(options, header, f"`{argument}`")
    wanted = [*chosen, *options.time_keys] + ([] if options.label is None else [options.label])
    features = chosen if column_labels(data) else header
    table = pa.table(as_batch(data, argument, wanted, features))
    training = training_set(table, chosen, options, f"`{argument}`")
    if labels is not None:
        training.labels = _checked_labels(labels, table.num_rows)[training.rows]
    training.look_for_time(lambda stop: pa.table(as_batch(data, argument, header, features))[:stop])
    return training


def _checked_labels(labels: ArrayLike, rows: int) -> Floats:
    values = as_doubles(labels, "labels")
    if values.shape != (rows,) or not (np.isnan(values) | (values == 0) | (values == 1)).all():
        raise InputError(f"labels must hold 1, 0 or NaN for each of the {rows} rows.")
    return values


def _of_all_rows(objective: ScoreFunction, training: TrainingSet, scores: Floats) -> float:
    """An unusable row keeps its place, as NaN."""
    of_all = np.full(training.input_rows, np.nan)
    of_all[training.rows] = scores
    return objective(of_all)


def _scorer_for(
    detector: Detector,
    data: Any,
    argument: str,
    by_position: list[str],
    ignore: Sequence[str] = (),
    day_first: bool | None = None,
) -> tuple[Scorer, pa.RecordBatch, Timeline | None]:
    header, keys = column_labels(data), detector.history.keys if detector.history else []
    invariants = detector.invariants_for(header or by_position, ignore)
    names = list(dict.fromkeys([*detector.columns, *(each.column for each in invariants), *keys]))
    rows, timeline = as_batch(data, argument, names, names if header else by_position), None
    if keys:
        timeline = continued(detector, pa.table(rows), day_first)
        rows = pa.record_batch(
            [each.combine_chunks() for each in timeline.table.columns], timeline.table.schema
        )
    return Scorer(detector, invariants), rows, timeline
