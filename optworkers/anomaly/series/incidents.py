"""Gathers the alerts of each series into incidents, so that one fault is one line."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Ints
from optworkers.anomaly.inputs.cells import PAST, numbers_in
from optworkers.anomaly.likelihood.table_model import evidence_term
from optworkers.anomaly.results import INCIDENTS_SHOWN, PLOT
from optworkers.anomaly.scorer import Scorer
from optworkers.anomaly.scoring import standard_scores
from optworkers.anomaly.series.history import SILENCE
from optworkers.anomaly.series.stamps import by_series
from optworkers.anomaly.series.timeline import Timeline

_MOST_READINGS_BETWEEN = 4  # two alerts of one incident
_CLEAR_SILENCE = 3.0  # in standard deviations: four times the longest usual gap
_STILL_SILENT = 2.0  # times the evidence of a silence that has ended
_PLOT_MARGIN, _MOST_POINTS = 36, 400  # readings
_BATCH_ROWS = 100_000
_FOUND = pa.schema(
    dict.fromkeys(["code", "first", "last", "alerts"], pa.int64())  # a series, and two places
    | {"score": pa.float64(), "reason": pa.string(), "group": pa.string(), "row": pa.int64()}
)


def find_incidents(scorer: Scorer, timeline: Timeline) -> pa.Table:
    """Gravest first. The first few have a PLOT of their surroundings."""
    return _Finder(scorer, timeline).incidents()


class _Finder:
    """A *place* is a position among the usable rows, sorted by series and then by time."""

    def __init__(self, scorer: Scorer, timeline: Timeline) -> None:
        self._scorer, self._timeline, self._table = scorer, timeline, timeline.table
        order = by_series(timeline.readings.series)
        self._rows = timeline.rows[order]
        self._series, self._times = timeline.readings.series[order], timeline.readings.times[order]

    def incidents(self) -> pa.Table:
        stopped = pa.Table.from_pylist(list(self._of_stopped_series()), _FOUND)
        found = pa.concat_tables([*self._of_alerts(), stopped])
        found = found.sort_by(
            [("score", "descending"), ("code", "ascending"), ("first", "ascending")]
        )
        plots = [self._plot(each) for each in found.slice(0, INCIDENTS_SHOWN).to_pylist()]
        padding = pa.nulls(len(found) - len(plots), PLOT.type)
        times = self._table[self._timeline.history.time]
        columns = {
            "series": self._names(found["code"].to_numpy()),
            "start": times.take(self._rows[found["first"].to_numpy()]),
            "end": times.take(self._rows[found["last"].to_numpy()]),
            **{name: found[name] for name in ("score", "reason", "group", "alerts", "row")},
            PLOT.name: pa.chunked_array([pa.array(plots, PLOT.type), padding]),
        }
        return pa.table(columns)

    def _of_alerts(self) -> Iterator[pa.Table]:
        batches = self._table.to_batches(_BATCH_ROWS)
        scores = np.concatenate([[], *(self._scorer.score(each).scores for each in batches)])
        scores = scores[self._rows]
        alerts = np.flatnonzero(scores > self._scorer.detector.threshold)
        begins = np.diff(alerts, prepend=-np.inf) > _MOST_READINGS_BETWEEN + 1
        begins |= np.diff(self._series[alerts], prepend=-1) != 0
        starts = np.flatnonzero(begins)
        counts = np.diff(starts, append=len(alerts))
        first, last = alerts[starts], alerts[starts + counts - 1]
        peaks = alerts[np.lexsort((-scores[alerts], begins.cumsum()))[starts]]
        # A silence began at the reading before the one that ends it.
        was_silent = self._table[PAST + SILENCE].to_numpy()[self._rows[first]] >= _CLEAR_SILENCE
        first -= was_silent & (first > np.searchsorted(self._series, self._series[first]))
        spans = pa.table(
            {"code": self._series[peaks], "first": first, "last": last, "alerts": counts}
        )
        for start in range(0, len(peaks), _BATCH_ROWS):
            rows = self._rows[peaks[start : start + _BATCH_ROWS]]
            (batch,) = self._table.take(rows).combine_chunks().to_batches()
            records = self._scorer.solve(batch, np.inf).records
            offsets = records["top_groups"].offsets.to_numpy()
            leaders = pa.array(offsets[:-1], mask=np.diff(offsets) == 0)
            groups = records["top_groups"].values.field("group").take(leaders)
            own = [records["score"], records["top_reason"], groups, rows]
            yield pa.table([*spans.slice(start, len(rows)).columns, *own], schema=_FOUND)

    def _of_stopped_series(self) -> Iterator[dict[str, Any]]:
        """These have no row to flag. Each lasts from its last reading to the end of the table."""
        detector, timeline = self._scorer.detector, self._timeline
        if not len(stopped := np.flatnonzero(timeline.last_silences >= _CLEAR_SILENCE)):
            return
        terms = np.tile(detector.usual, (len(stopped), 1))
        evidence = _STILL_SILENT * timeline.last_silences[stopped]
        terms[:, detector.groups.index(SILENCE)] = evidence_term(evidence)
        scores = np.maximum(standard_scores(detector, terms), detector.threshold)
        stored = timeline.history.unpacked().arrivals["time"]
        start, end = self._times.argmin(), self._times.argmax()
        for code, score in zip(stopped, scores, strict=True):
            latest = np.searchsorted(self._series, code, side="right") - 1
            has_rows = self._series[latest] == code
            if has_rows and self._times[end] - self._times[latest] <= timeline.history.spacing:
                continue  # its rows go on, empty, and are flagged
            silence = self._times[end] - (self._times[latest] if has_rows else stored[code])
            hours = silence / 3600, timeline.history.spacing / 3600
            reason = self._scorer.explainer.in_words(SILENCE, *hours)
            span = {"code": code, "first": latest if has_rows else start, "last": end, "alerts": 0}
            yield span | {"score": score, "reason": reason, "group": SILENCE}

    def _names(self, codes: Ints) -> pa.Array:
        """In the column's own type. A series may have no row here to take its name from."""
        history = self._timeline.history
        if history.series is None:
            return pa.nulls(len(codes), pa.string())
        names, kind = (
            pa.array(history.names, pa.string()).take(codes),
            self._table[history.series].type,
        )
        with suppress(pa.ArrowException):
            return names.cast(getattr(kind, "value_type", kind))
        return names

    def _plot(self, incident: dict[str, Any]) -> dict[str, Any] | None:
        numbers = self._timeline.history.columns
        column = self._scorer.explainer.column_of(incident["group"])
        low, high = np.searchsorted(self._series, [incident["code"], incident["code"] + 1])
        if low == high or not numbers:
            return None
        column = column if column in numbers else numbers[0]
        first, last = incident["first"], incident["last"] if incident["alerts"] else high - 1
        margin = max(_PLOT_MARGIN, (last - first) // 2)
        places = np.arange(max(low, first - margin), min(high, last + margin + 1))
        is_shown = np.arange(len(places)) % (1 + len(places) // _MOST_POINTS) == 0
        places = places[is_shown | (self._rows[places] == incident["row"])]
        rows, start = self._table.take(self._rows[places]), self._times[first]
        return {
            "column": column,
            "duration": self._times[incident["last"]] - start,
            "seconds": self._times[places] - start,
            "observed": numbers_in(rows, column),
            "expected": rows[f"{PAST}{column} expected"].to_numpy(),
        }
