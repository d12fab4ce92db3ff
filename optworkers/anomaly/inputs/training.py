"""Reads and checks the rows that a detector is tuned on."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Flags, Floats, Ints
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
from optworkers.anomaly.inputs.roles import Role, is_of_calendar, role_of
from optworkers.anomaly.job import AnomalyJob, TuningOptions
from optworkers.anomaly.objectives.tiles import is_impossible
from optworkers.anomaly.series.hints import ROWS_FOR_HINT, hint_of_time, time_columns
from optworkers.anomaly.series.stamps import Stamps, read_stamps, set_by_stamps
from optworkers.anomaly.series.timeline import Timeline, begun
from optworkers.errors import InputError, did_you_mean
from optworkers.io.storage import read_bytes
from optworkers.io.tables import ColumnType, column_names, open_table
from optworkers.io.tables.cells import Faults
from optworkers.io.tables.columns import fold
from optworkers.io.tables.times import read_times

FEWEST_ROWS = 20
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

    inputs: list[str]  # the columns that were offered; none for a bare matrix
    names: list[str]
    rows: Ints  # the position of each in the input
    input_rows: int
    matrix: Floats | None = None  # log-likelihoods,
    cells: dict[str, Floats] = field(default_factory=dict)  # or else raw columns
    levels: dict[str, list[str]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # column -> why
    invariants: list[Invariant] = field(default_factory=list)
    labels: Floats | None = None
    timeline: Timeline | None = None
    hint: str | None = None  # that the rows look like readings in time

    def with_notes(self, findings: list[str]) -> list[str]:
        left_out = [f"{LEFT_OUT}{in_words(self.left_out)}."] if self.left_out else []
        return [*filter(None, [self.hint]), *findings, *left_out]

    def live_rows(self) -> Flags | slice:
        """All but those of a frozen or silent series, if enough remain."""
        is_live = ~self.timeline.is_dead() if self.timeline else np.zeros(0, bool)
        return is_live if FEWEST_ROWS <= is_live.sum() < len(is_live) else slice(None)

    def look_for_time(self, read: Callable[[int | None], pa.Table]) -> None:
        """Where `time` is unset. `read` gives so many leading rows, with every column.

        Labelled rows are put in time order if incidents show in it, so that folds keep them whole.
        """
        if self.timeline or not self.cells:
            return
        with suppress(InputError, pa.ArrowException):  # an unscored column need not be readable
            head = read(ROWS_FOR_HINT)
            for time in time_columns(head):
                self.hint = hint_of_time(head, time)
                if self.labels is not None:
                    times = read_times(read(None), time, None).local[self.rows]
                    order = np.argsort(times, stable=True)
                    if self.hint or _come_in_bursts(self.labels[order] == 1):
                        self.rows, self.labels = self.rows[order], self.labels[order]
                        self.cells = {name: values[order] for name, values in self.cells.items()}
                if self.hint:
                    return


def _come_in_bursts(is_anomaly: Flags) -> bool:
    """By chance, the median gap would be 0.7 of the mean one."""
    gaps = np.diff(np.flatnonzero(is_anomaly))
    return len(gaps) > 0 and bool(np.median(gaps) < 0.25 * gaps.mean())


def read_training_set(job: AnomalyJob) -> TrainingSet:
    set_aside = [name for name in (job.id, *job.keep) if name is not None]
    named = [*set_aside, *label_use(job), *job.ignore, *(job.columns or []), *job.categorical]
    header = column_names(job.input, job.csv, [*named, *job.time_keys])
    names = candidate_columns(job, header, job.input, set_aside)
    uses = {name: ColumnType.LEVEL if name in job.categorical else ColumnType.ANY for name in names}
    uses |= dict.fromkeys(job.time_keys, ColumnType.COPY)
    source = open_table(job.input, uses | label_use(job), job.csv)
    require_room(job.input, source.count_rows(), len(names), job)
    table = source.read()
    training = training_set(table, names, job, job.input)
    if job.values == "raw" and not job.columns:
        named_elsewhere = (job.id, job.label, *job.ignore, *job.time_keys)
        taken_out = (name for name in job.keep if name not in named_elsewhere)
        training.left_out = dict.fromkeys(taken_out, "named in `keep`") | training.left_out
    others = {name: ColumnType.ANY for name in header if name not in table.column_names}

    def read(stop: int | None) -> pa.Table:
        more = open_table(job.input, others, job.csv).read(0, stop) if others else pa.table({})
        columns = {name: each[name] for each in (table[:stop], more) for name in each.column_names}
        return pa.table({name: columns[name] for name in header})

    training.look_for_time(read)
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
    else:
        stamps = read_stamps(table, options.time, options.series, options.day_first)
        training = _of_raw_columns(source, table, roles, stamps)
        timeline = begun(table, stamps, training.names, training.levels, source)
        training.timeline, training.rows, training.cells = timeline, timeline.rows, timeline.cells
    training.labels = None if labels is None else labels[training.rows]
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
    return TrainingSet(list(roles), list(roles), np.flatnonzero(usable), len(table), matrix)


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
        varying = {name: values for name, values in cells.items() if name not in redundant}
        redundant |= set_by_stamps(varying, stamps)
    constants = [
        _constant(name, cells[name][usable], levels.get(name))
        for name, why in redundant.items()
        if why == "constant" and usable.any()
    ]
    times = stamps.times if stamps else None
    constants = [
        each for each in constants if not is_of_calendar(each.column, each.constant, times)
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
    rows = np.flatnonzero(usable), len(table)
    return TrainingSet(list(roles), names, *rows, None, cells, levels, left_out, filled + constants)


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


def require_rows(rows: int, source: str = "The matrix", example: str = "") -> None:
    if rows < FEWEST_ROWS:
        raise InputError(
            f"{source} has {rows} usable rows{example}, and tuning needs at least {FEWEST_ROWS}. "
            "Add rows, or score these with the `detector` of an earlier run."
        )


def require_room(source: str, rows: int, columns: int, options: TuningOptions) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{source} has {columns:,} columns to weigh, and the limit is {MOST_COLUMNS:,}. "
            "Choose among them with `columns` or `ignore`."
        )
    memory = node_memory()
    copies = COPIES["time" if options.time else str(options.values)]
    most_rows = memory // (8 * copies * (columns + 1))
    if rows > most_rows:
        remedy = "Tune on a sample, then score everything with `detector`, which has no limit."
        if options.time:
            remedy = "Split it into periods, and score each with the `detector` of the one before."
        raise InputError(
            f"{source} has {rows:,} rows of {columns:,} columns, and this job holds them all in "
            f"memory: this node's {memory / 2**30:.1f} GiB allow {most_rows:,} rows. {remedy}"
        )
