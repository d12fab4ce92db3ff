"""Puts a table's readings in time order, and adds to each row the evidence of its past."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers._util.wording import span_in_words
from optworkers.anomaly.detector import Detector
from optworkers.anomaly.inputs.cells import PAST, TRAIT, breaches, messages, read_raw, usable_rows
from optworkers.anomaly.series import tracking
from optworkers.anomaly.series.history import SILENCE, History, States, groups_of
from optworkers.anomaly.series.stamps import Stamps, by_series, read_stamps, steps_in_time
from optworkers.errors import InputError
from optworkers.io.tables import InputTable

_CLEARLY_DEAD = 5.0  # in standard deviations
_LARGEST_COUNT = 1e8  # a later time, from 1973 on, is taken for a date
MOST_PROFILE_CELLS = 50_000_000  # of all series and columns; detector.json takes 11 bytes for each

Levels = Mapping[str, list[str]]


@dataclass
class Timeline:
    """All arrays but `last_silences` hold the usable rows, by time and then by series."""

    table: pa.Table  # the input, followed by columns whose names begin with PAST
    rows: Ints  # the position of each in the table
    readings: tracking.Readings
    cells: dict[str, Floats]  # what the models take
    history: History  # as it stands after these rows
    last_silences: Floats  # the evidence that each series has stopped

    def is_dead(self) -> Flags:
        """Which rows are clearly those of a frozen or silent series."""
        return np.any([self.cells[name] > _CLEARLY_DEAD for name in self.history.stillness], axis=0)

    def ceilings(self) -> dict[str, float]:
        """Labels give no weight to a fault that these rows lack, so it is flagged without."""
        return {
            name: self.cells[name].max(initial=_CLEARLY_DEAD) for name in self.history.stillness
        }

    def in_words(self) -> str:
        history = self.history
        states = history.unpacked().columns.ravel()
        cycles = np.array([tracking.cycle_of(state) for state in states], int)
        if history.spacing >= tracking.DAY:  # the daily profile is then just a second level
            cycles[cycles == 1] = 0
        counts = Counter(tracking.CYCLES[cycle] for cycle in cycles).most_common()
        found = ", ".join(f"{cycle} in {count:,}" for cycle, count in counts)
        pace = f"{len(history.names):,} series, read about every {span_in_words(history.spacing)}"
        if len(counts) < 2:
            return pace + "".join(f", with {cycle}" for cycle, _ in counts)
        return f"{pace}, with {found}" + " (counting each column)" * (len(history.columns) > 1)


def begun(
    table: pa.Table, stamps: Stamps, names: list[str], levels: Levels, source: str
) -> Timeline:
    """The timeline of the tuning rows. `names` are the columns to score."""
    timeline = _follow(table, stamps, names, levels, None)
    for name in timeline.history.columns:
        if np.count_nonzero(np.nan_to_num(timeline.cells[name])) < 2:
            raise InputError(
                f"{source} has too few readings of {name!r} in each series to learn what to "
                "expect. Give a longer period, `ignore` that column, or leave out `time`."
            )
    return timeline


def continued(detector: Detector, table: pa.Table, day_first: bool | None) -> Timeline:
    """The timeline of new rows, which goes on from the detector's history."""
    history, models = detector.history, detector.models
    assert history and models
    stamps = read_stamps(table, history.time, history.series, day_first, history)
    timeline = _follow(table, stamps, detector.columns, models.levels(), history)
    newcomers = list(range(len(history.names), len(stamps.names)))
    if newcomers or any(history.traits.values()):
        _mark_traits(timeline, _strange_cells(detector, models.levels(), timeline), newcomers)
    return timeline


def _strange_cells(detector: Detector, levels: Levels, timeline: Timeline) -> dict[str, Flags]:
    """By column: those that are empty, hold a new level, or differ from a constant."""
    strange = {name: np.isnan(timeline.cells[name]) for name in detector.columns}
    for name, known in levels.items():
        strange[name] |= timeline.cells[name] == len(known)
    for each in detector.invariants:
        if each.constant is not None and each.column in timeline.table.column_names:
            ways = breaches([each], timeline.table, {}).values()
            strange[each.column] = np.any(list(ways), axis=0)[timeline.rows]
    return strange


def _mark_traits(timeline: Timeline, strange: dict[str, Flags], newcomers: list[int]) -> None:
    """What a new device has shown from its first row on is a *trait* of it, and no anomaly.

    It may lack a sensor, or stand at a site that tuning never saw.
    """
    readings, traits = timeline.readings, dict(timeline.history.traits)
    for name, is_strange in strange.items():
        ends = np.full(len(timeline.history.names), -np.inf)  # of the trait, for each series
        ends[traits.get(name, []) + newcomers] = np.inf
        np.minimum.at(ends, readings.series[~is_strange], readings.times[~is_strange])
        traits[name] = np.flatnonzero(ends == np.inf).tolist()
        shows = np.zeros(len(timeline.table), bool)
        shows[timeline.rows] = (readings.times < ends[readings.series]) & ~readings.is_blank
        timeline.table = timeline.table.append_column(TRAIT + name, pa.array(shows))
    timeline.history = timeline.history.model_copy(update={"traits": traits})


def _follow(
    table: pa.Table, stamps: Stamps, names: list[str], levels: Levels, history: History | None
) -> Timeline:
    cells, faults = read_raw(table, names, levels, may_be_blank=True)
    rows = _in_time_order(
        stamps, np.flatnonzero(usable_rows(len(table), faults | stamps.faults)), cells
    )
    cells = {name: values[rows] for name, values in cells.items()}
    numbers = [name for name in names if name not in levels]
    is_blank = np.all([np.isnan(cells[name]) for name in numbers or names], axis=0)
    is_zero = ~np.any([np.abs(cells[name]) > 0 for name in numbers or names], axis=0)
    readings = tracking.Readings(
        stamps.series[rows], stamps.times[rows], stamps.local_times[rows], is_blank, is_zero
    )
    history = history or History(
        time=stamps.keys[0],
        series=stamps.keys[1],
        day_first=stamps.day_first,
        utc_offset=stamps.utc_offset,
        are_dates=bool(readings.times[-1] > _LARGEST_COUNT),
        spacing=_spacing(readings, stamps.keys[0]),
        columns=numbers,
    )
    if clash := set(names).intersection(history.groups):
        raise InputError(
            f"With `time`, {min(clash)!r} names a group. Rename the column of that name."
        )
    _require_room(history, len(stamps.names))
    states = history.unpacked(new_series=len(stamps.names) - len(history.names))
    past, last_silences = _evidence(readings, cells, history, states)
    for name, values in past.items():
        column = np.zeros(len(table))
        column[rows] = values
        table = table.append_column(PAST + name, pa.array(column))
    table = table.append_column(PAST, messages(len(table), stamps.faults))
    cells |= {name: past[name] for name in (*history.columns, *history.groups)}
    after = history.holding(stamps.names, states)
    return Timeline(table, rows, readings, cells, after, last_silences)


def _in_time_order(stamps: Stamps, rows: Ints, cells: Mapping[str, Floats]) -> Ints:
    """By time, then series, then values, so that the order of the input changes nothing."""
    rows = rows[by_series(stamps.series[rows])]
    rows = rows[np.argsort(stamps.times[rows], stable=True)]
    is_repeat = (np.diff(stamps.times[rows]) == 0) & (np.diff(stamps.series[rows]) == 0)
    tied = np.union1d(places := np.flatnonzero(is_repeat), places + 1)
    keys = [each[rows[tied]] for each in (*cells.values(), stamps.series, stamps.times)]
    rows[tied] = rows[tied][np.lexsort(keys)]
    return rows


def _spacing(readings: tracking.Readings, time: str) -> float:
    steps = steps_in_time(readings.series, readings.times)
    if np.count_nonzero(steps) <= 0.6 * len(steps):
        raise InputError(
            f"Too few rows have a {time!r} of their own and others in their series to follow. Set "
            "`series` to the column that names the device, see that `time` has the time of day as "
            "well as the date, and remove rows that are there twice."
        )
    return float(np.median(steps[steps > 0]))


def _require_room(history: History, series: int) -> None:
    each = max(history.blank(1).profiles.size, 1)
    if series * each > MOST_PROFILE_CELLS:
        raise InputError(
            f"There are {series:,} series, and with these columns and this spacing a detector can "
            f"follow {MOST_PROFILE_CELLS // each:,}. Split the series among several jobs."
        )


def _evidence(
    readings: tracking.Readings, cells: Mapping[str, Floats], history: History, states: States
) -> tuple[dict[str, Floats], Floats]:
    """Updates the states. Rows that those have seen start afresh, so that none knows its future."""
    count, pace = len(readings.times), tracking.Pace.of(history.spacing)
    is_new = readings.times > states.arrivals["time"][readings.series]
    is_stray = _are_stray(readings.times, pace.spacing)
    passes = [
        (each, history.blank(len(states.arrivals))) for each in (is_stray, ~is_stray & ~is_new)
    ]
    passes.append((~is_stray & is_new, states))
    found = {name: tracking.Evidence(*np.zeros((6, count))) for name in history.columns}
    silences, gaps, last = np.zeros(count), np.zeros(count), np.zeros(len(states.arrivals))
    for is_taken, (arrivals, columns, profiles) in passes:
        if not len(rows := np.flatnonzero(is_taken)):
            continue
        last = tracking.find_silences(rows, readings, pace.spacing, arrivals, silences, gaps)
        for place, (name, evidence) in enumerate(found.items()):
            filled = rows[~np.isnan(cells[name][rows])]
            its = columns[:, place].copy(), profiles[:, place].copy()
            tracking.follow(filled, readings, cells[name], pace, *its, evidence)
            columns[:, place], profiles[:, place] = its
    past = {SILENCE: silences, "gap": gaps}
    for name, (deviation, jump, shift, frozen, expected, expected_next) in found.items():
        deviation[np.isnan(cells[name])] = expected[np.isnan(cells[name])] = np.nan
        past |= dict(zip(groups_of(name), (jump, shift, frozen), strict=True))
        past |= {name: deviation, f"{name} expected": expected, f"{name} next": expected_next}
    return past, last


def _are_stray(times: Floats, spacing: float) -> Flags:
    """The few of these sorted times, such as 1970 or 2071, that are too far out to learn from."""
    few = 1 + len(times) // 100
    if not len(bulk := times[few:-few]):
        return np.zeros(len(times), bool)
    margin = max(10 * (bulk[-1] - bulk[0]), 50 * spacing, 300 * tracking.DAY)
    return (times < bulk[0] - margin) | (times > bulk[-1] + margin)


class WithPast(InputTable):
    """A job's input with a timeline's columns, which the driver feeds to the workers."""

    largest_row_group = None

    def __init__(self, table: InputTable, timeline: Timeline) -> None:
        self._table, self.location = table, table.location
        self._past = timeline.table.select(
            [name for name in timeline.table.column_names if name.startswith(PAST)]
        )
        self.schema = pa.schema([*table.schema, *self._past.schema])

    def count_rows(self) -> int:
        return self._past.num_rows

    def text_bytes(self) -> int:
        return self._table.text_bytes()

    def paths(self, start: int, stop: int) -> list[str]:
        return self._table.paths(start, stop)

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[pa.RecordBatch]:
        for batch in self._table.batches(start, stop):
            past = [each.combine_chunks() for each in self._past.slice(start, len(batch)).columns]
            yield pa.RecordBatch.from_arrays([*batch.columns, *past], schema=self.schema)
            start += len(batch)
