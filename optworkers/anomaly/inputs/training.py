"""Reads and checks the rows that a detector is tuned on."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Flags, Floats
from optworkers._util.machine import node_memory
from optworkers._util.wording import listed
from optworkers.anomaly.detector import Detector, Invariant
from optworkers.anomaly.inputs.cells import (
    count_levels,
    read_labels,
    read_log_likelihood,
    read_raw,
    usable_rows,
)
from optworkers.anomaly.inputs.roles import Role, role_of
from optworkers.anomaly.job import AnomalyJob, TuningOptions
from optworkers.anomaly.objectives.custom import ScoreFunction
from optworkers.anomaly.objectives.tiles import is_impossible
from optworkers.anomaly.optimizers.restart import Runner
from optworkers.anomaly.scoring import standard_scores
from optworkers.anomaly.series.stamps import (
    ROWS_FOR_HINT,
    Stamps,
    fixed_in_series,
    hint_of_time,
    read_stamps,
)
from optworkers.anomaly.series.timeline import Timeline, begun
from optworkers.anomaly.settings import Settings
from optworkers.anomaly.tail_breaks import count_standing_out
from optworkers.anomaly.tuning import (
    FEWEST_ROWS,
    RawColumns,
    Tuning,
    fit_models,
    recounted,
    require_rows,
    tune_matrix,
)
from optworkers.errors import InputError, did_you_mean
from optworkers.io.storage import read_bytes
from optworkers.io.tables import ColumnType, column_names, open_table
from optworkers.io.tables.cells import Faults
from optworkers.io.tables.columns import fold

LEFT_OUT = "Columns left out: "
LABEL_NAMES = {"label", "class", "target", "y"}
MOST_COLUMNS_LISTED = 30
MOST_LEVELS = 20_000  # rarer ones count as new
MOST_COLUMNS = 2000
# The table as read, the matrix, its tiles, Ray's copy of those, and room to work.
# A raw column can make two columns of the matrix, and with `time` five.
COPIES = {"log_likelihood": 5, "raw": 10, "time": 40}
_MOST_TEXT = 0.1  # a numeric column with more has a cause, which a few invalid rows do not
_FEWEST_TELLING_CELLS = 10


@dataclass
class TrainingSet:
    """The usable rows of the columns that are worth scoring."""

    inputs: list[str]  # the columns that were offered
    names: list[str]
    usable: Flags
    data: Floats | dict[str, Floats]  # log-likelihoods, or raw cells by column
    levels: dict[str, list[str]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # column -> why
    invariants: list[Invariant] = field(default_factory=list)
    labels: Floats | None = None
    timeline: Timeline | None = None  # if set, `data` and `labels` are in its order
    hint: str | None = None  # that the rows look like readings in time

    def set_labels(self, labels: Floats) -> None:
        """Given one for each row of the input."""
        self.labels = labels[self.timeline.rows if self.timeline else self.usable]

    def tune(
        self, settings: Settings, run: Runner, objective: ScoreFunction | None = None
    ) -> Tuning:
        """Fit the models if the columns are raw, search, and add what the summary reports."""
        history = self.timeline.history if self.timeline else None
        is_dead = self._dead_rows(settings)
        if isinstance(self.data, dict):
            cells = self.data
            if is_dead.any():
                cells = {name: values[~is_dead] for name, values in cells.items()}
            evidence = history.groups if history else []
            models, out_of_fold = fit_models(cells, self.levels, self.labels, evidence)
            matrix = models.log_likelihood(cells)
            raw = RawColumns(cells, models, out_of_fold, history)
        else:
            matrix, raw = self.data, None
        detector, restarts = tune_matrix(
            matrix,
            settings,
            labels=self.labels,
            groups=self.names,
            run=run,
            raw=raw,
            objective=objective,
        )
        if raw and isinstance(self.data, dict) and is_dead.any():
            matrix = raw.models.log_likelihood(self.data)
            detector = recounted(detector, matrix)
        scores = standard_scores(detector, matrix)
        flagged = scores > detector.threshold
        left_out = [f"{LEFT_OUT}{in_words(self.left_out)}."] if self.left_out else []
        changes = {
            "standing_out": count_standing_out(matrix, scores, flagged, detector.models),
            "findings": [*filter(None, [self.hint]), *detector.findings, *left_out],
            "inputs": self.inputs,
            "invariants": self.invariants,
            # Even the most ordinary row must pass the threshold with it.
            "breach_penalty": float(detector.threshold - scores.min() + 1) if raw else 0.0,
        }
        return Tuning(detector.model_copy(update=changes), restarts)

    def _dead_rows(self, settings: Settings) -> Flags:
        """Left out of the search, or one dead meter among twenty would use up all the alerts."""
        if self.timeline and self.labels is None and settings.alert_rate is None:
            is_dead = self.timeline.is_dead()
            return is_dead & (np.count_nonzero(~is_dead) >= FEWEST_ROWS)
        return np.zeros(0, bool)


def read_training_set(job: AnomalyJob) -> TrainingSet:
    set_aside = [name for name in (job.id, *job.keep) if name is not None]
    named = [*set_aside, *label_use(job), *job.ignore, *(job.columns or []), *job.categorical]
    header = column_names(job.input, job.csv, [*named, *job.time_keys])
    names = candidate_columns(job, header, job.input, set_aside)
    uses = {name: ColumnType.LEVEL if name in job.categorical else ColumnType.ANY for name in names}
    unscored = [name for name in dict.fromkeys(set_aside) if name not in (*uses, job.label)] * (
        job.values == "raw"
    )
    uses |= dict.fromkeys(job.time_keys, ColumnType.COPY)
    source = open_table(job.input, uses | label_use(job), job.csv)
    require_room(job.input, source.count_rows(), len(names), job)
    table = source.read()
    training = training_set(table, names, job, job.input)
    if not job.columns:
        taken_out = (name for name in unscored if name not in (job.id, *job.ignore, *job.time_keys))
        training.left_out = dict.fromkeys(taken_out, "named in `keep`") | training.left_out
    if unscored and job.time is None:  # either key may be among them
        with suppress(InputError):  # a column that is only copied need not be readable
            more = open_table(job.input, dict.fromkeys(unscored, ColumnType.ANY), job.csv)
            head, others = table.slice(0, ROWS_FOR_HINT), more.read(0, ROWS_FOR_HINT)
            columns = [*head.select(names).columns, *others.select(unscored).columns]
            training.hint = hint_of_time(pa.table(columns, names + unscored), names + unscored)
    return training


def training_set(
    table: pa.Table, names: list[str], options: TuningOptions, source: str
) -> TrainingSet:
    require_rows(table.num_rows, source)
    require_room(source, table.num_rows, len(names), options)
    labels = None if options.label is None else read_labels(table, options.label, source)
    roles = {
        name: Role.CATEGORY
        if name in options.categorical
        else role_of(table, name, bool(options.columns))
        for name in names
    }
    if options.values != "raw":
        training = _of_log_likelihoods(source, table, roles)
    elif options.time is None:
        training = _of_raw_columns(source, table, roles)
        training.hint = hint_of_time(table, names) if Role.TIME in roles.values() else None
    else:
        stamps = read_stamps(table, options.time, options.series, options.day_first)
        training = _of_raw_columns(source, table, roles, stamps)
        timeline = begun(table, stamps, training.names, training.levels, source)
        training.timeline, training.data = timeline, timeline.cells
    if labels is not None:
        training.set_labels(labels)
    return training


def load_detector(location: str) -> Detector:
    try:
        return Detector.from_json(read_bytes(location), location)
    except OSError as error:
        raise InputError(
            f"`detector`: cannot read {location} ({error}). "
            "Give the detector.json that an anomaly run wrote."
        ) from None


def label_use(job: AnomalyJob) -> dict[str, ColumnType]:
    return {} if job.label is None else {job.label: ColumnType.LEVEL}


def candidate_columns(
    options: TuningOptions, header: list[str], source: str, set_aside: Sequence[str] = ()
) -> list[str]:
    unwanted = {*set_aside, options.label, *options.ignore}
    names = options.columns or [name for name in header if name not in unwanted]
    names = [name for name in names if name not in options.time_keys]
    for key, named, known in (
        ("ignore", options.ignore, header),
        ("categorical", options.categorical, [*names, *options.time_keys]),
    ):
        if unknown := [name for name in named if name not in known]:
            raise InputError(
                f"`{key}` names {unknown[0]!r}, which is not among the columns to score in "
                f"{source}.{did_you_mean(unknown[0], known)}"
            )
    suspects = [
        name for name in names if fold(name) in LABEL_NAMES and name not in options.categorical
    ]
    if suspects and not options.columns:
        raise InputError(
            f"{source} has a column called {suspects[0]!r}, which as a feature would give the "
            f'answer away. Set label = "{suspects[0]}" to tune on it, add it to `ignore` '
            "to leave it out, or list it in `columns` if it is a feature."
        )
    if not names:
        raise InputError(f"{source} has no column left to score. Take one out of `ignore`.")
    return names


def _require_mostly_numbers(source: str, rows: int, names: list[str], faults: Faults) -> None:
    if len(faults) < (too_many := max(_FEWEST_TELLING_CELLS, _MOST_TEXT * rows)):
        return
    complaints = Counter(faults.values())
    for name in names:
        about_text = {
            each: count for each, count in complaints.items() if each.startswith(f"{name} is '")
        }
        if (count := sum(about_text.values())) >= too_many:
            raise InputError(
                f"{source}: {count / rows:.0%} of the column {name!r} is text among numbers "
                f"({max(about_text, key=about_text.__getitem__)}), and those rows could not be "
                "scored. Empty those cells if they mean a missing value, or name the column in "
                "`ignore` or `categorical`."
            )


def _of_log_likelihoods(source: str, table: pa.Table, roles: dict[str, Role]) -> TrainingSet:
    for name, role in roles.items():
        if role != Role.NUMBER:
            raise InputError(
                f"{source}: the column {name!r} looks like {role}, not a log-likelihood. "
                "Name it under `id`, `keep` or `ignore`, or list the right ones in `columns`. "
                'For a table of readings, set values = "raw".'
            )
    matrix, faults = read_log_likelihood(table, list(roles))
    _require_mostly_numbers(source, table.num_rows, list(roles), faults)
    usable = _enough_usable(source, table, faults)
    matrix = matrix[usable] if faults else matrix
    if is_impossible(matrix).all():
        raise InputError(
            f"{source}: every row holds minus infinity, so none stands out. "
            "Leave out the columns that cause it, with `ignore`."
        )
    if not any((column != column[0]).any() for column in matrix.T):
        raise InputError(f"{source} has no usable column: each holds one value throughout.")
    return TrainingSet(list(roles), list(roles), usable, matrix)


def _of_raw_columns(
    source: str, table: pa.Table, roles: dict[str, Role], stamps: Stamps | None = None
) -> TrainingSet:
    names = [name for name, role in roles.items() if role in (Role.NUMBER, Role.CATEGORY)]
    left_out = {name: str(role) for name, role in roles.items() if name not in names}
    levels = {name: _levels(table, name) for name in names if roles[name] == Role.CATEGORY}
    cells, faults = read_raw(table, names, levels, bool(stamps))
    _require_mostly_numbers(source, table.num_rows, names, faults)
    usable = usable_rows(table.num_rows, faults)
    redundant = _redundant(cells, usable)
    if stamps:
        redundant = (
            dict.fromkeys(fixed_in_series(cells, stamps), "constant in each series") | redundant
        )
    constants = [
        _constant(name, cells[name][usable], levels.get(name))
        for name, why in redundant.items()
        if why == "constant" and usable.any()
    ]
    if redundant:
        left_out |= redundant
        names = [name for name in names if name not in redundant]
        levels = {name: levels[name] for name in names if name in levels}
        cells, faults = read_raw(table, names, levels, bool(stamps))  # as the scorer will
    if not names:
        raise InputError(
            f"{source} has no usable column: {in_words(left_out)}. Add numeric or categorical "
            "columns, or name some of these in `columns` or `categorical`."
        )
    faults = stamps.faults | faults if stamps else faults
    usable = _enough_usable(source, table, faults)
    if faults:
        cells = {name: values[usable] for name, values in cells.items()}
    filled = [
        Invariant(column=name, is_filled=True) for name in names if not np.isnan(cells[name]).any()
    ]
    return TrainingSet(list(roles), names, usable, cells, levels, left_out, filled + constants)


def _constant(name: str, values: Floats, levels: list[str] | None) -> Invariant:
    value = float(np.nanmax(values))
    constant = value if levels is None else levels[int(value)]
    return Invariant(column=name, is_filled=not np.isnan(values).any(), constant=constant)


def in_words(left_out: dict[str, str]) -> str:
    return listed([f"{name} ({why})" for name, why in left_out.items()], most=MOST_COLUMNS_LISTED)


def _levels(table: pa.Table, name: str) -> list[str]:
    counts = count_levels(table, name)
    return sorted(counts, key=lambda level: (-counts[level], level))[:MOST_LEVELS]


def _redundant(cells: dict[str, Floats], usable: Flags) -> dict[str, str]:
    """Columns that say nothing, or nothing new: a copy would give one measurement two votes."""
    redundant, first_with = {}, dict[int, str]()
    for name, column in cells.items():
        values = column[usable] if usable.any() else column
        present = values[~np.isnan(values)]
        if not len(present) or not np.ptp(present):
            redundant[name] = "constant" if len(present) else "empty"
        elif (first := first_with.setdefault(hash(values.tobytes()), name)) != name:
            redundant[name] = f"a copy of {first}"
    return redundant


def _enough_usable(source: str, table: pa.Table, faults: Faults) -> Flags:
    example = f" (in row {min(faults):,}, {faults[min(faults)]})" if faults else ""
    require_rows(table.num_rows - len(faults), source, example)
    return usable_rows(table.num_rows, faults)


def require_room(source: str, rows: int, columns: int, options: TuningOptions) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{source} has {columns:,} columns to weigh, and the limit is {MOST_COLUMNS:,}. "
            "Choose among them with `columns` or `ignore`."
        )
    memory = node_memory()
    most_rows = memory // (
        8 * COPIES["time" if options.time else str(options.values)] * (columns + 1)
    )
    if rows > most_rows:
        remedy = "Tune on a sample, then score everything with `detector`, which has no limit."
        if options.time:
            remedy = "Split it into periods, and score each with the `detector` of the one before."
        raise InputError(
            f"{source} has {rows:,} rows of {columns:,} columns, and this job holds them all in "
            f"memory: this node's {memory / 2**30:.1f} GiB allow {most_rows:,} rows. {remedy}"
        )
