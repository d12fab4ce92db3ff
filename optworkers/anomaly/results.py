"""Reads an anomaly run: its detector, its trials and its alerts."""

from collections.abc import Iterator
from itertools import product, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from optworkers._util.arrays import Floats
from optworkers._util.wording import counted, number
from optworkers.anomaly.detector import DETECTOR_FILE, Detector
from optworkers.anomaly.explainer import VALUES, Explainer
from optworkers.anomaly.objectives.metrics import average_precision
from optworkers.errors import InputError
from optworkers.io.tables import python_rows
from optworkers.runs.results import Results

SCORED = "scored"
KNOWN_LABEL = "known_label"
TRIALS = "trials"
INCIDENTS_FILE = "incidents.parquet"
MOST_REASONS = 3
INCIDENTS_SHOWN = 20  # in the report, and so stored with a plot

REASON = pa.struct([("group", pa.string()), ("share", pa.float64())])
_LINES = dict.fromkeys(["seconds", "observed", "expected"], pa.list_(pa.float64()))
PLOT = pa.field("plot", pa.struct({"column": pa.string(), "duration": pa.float64(), **_LINES}))


def result_schema(has_labels: bool) -> pa.Schema:
    fields = [("score", pa.float64()), ("flagged", pa.bool_()), ("top_groups", pa.list_(REASON))]
    fields += [("top_values", pa.list_(VALUES)), ("top_reason", pa.string())]
    return pa.schema(fields + [(KNOWN_LABEL, pa.int8())] * has_labels)


_SUMMARY_KEYS = {"objective", "weights", "groups", "tau", "fitness", "components", "threshold"}
_SUMMARY_KEYS |= {"equal_weights", "shared_alerts", "held_out"}


class _Alerts(NamedTuple):
    flagged: int
    scored: int
    standing_out: int | None  # not counted in a run of format 1, or from a sample

    def in_words(self) -> str:
        share = self.flagged / max(self.scored, 1)
        verb = "is" if self.flagged == 1 else "are"
        text = f"{self.flagged:,} of {self.scored:,} scored rows {verb} flagged ({share:.2%})"
        if self.standing_out is None or not self.flagged:
            return text
        few = {0: "but none stands", 1: "and 1 stands"}
        some = few.get(self.standing_out, f"and {self.standing_out:,} stand")
        return f"{text}, {some} out from the tail of ordinary rows"

    def have_jumped(self, usual_share: float) -> bool:
        """By half, and by more than four standard deviations of the count."""
        expected = usual_share * self.scored
        return self.flagged - expected > max(expected / 2, 4 * expected**0.5)


class AnomalyResults(Results):
    own_files = (DETECTOR_FILE, INCIDENTS_FILE, TRIALS)

    def detector(self) -> Detector | None:
        """None until the search has ended."""
        stored = self.folder.read(DETECTOR_FILE)
        return None if stored is None else Detector.from_json(stored)

    def trials(self) -> pa.Table | None:
        """Every evaluated candidate; None if this run did not search, or is still searching."""
        if not self._has_searched or self.detector() is None:
            return None
        return pq.read_table(self.folder.path(TRIALS), filesystem=self.folder.filesystem)

    def alerts(self) -> pa.Table:
        """The flagged rows, most anomalous first."""
        flagged = pa.Table.from_batches(batch.filter(batch["flagged"]) for batch in self.batches())
        return flagged.sort_by([("score", "descending"), ("row", "ascending")])

    def incidents(self, plots: bool = False) -> pa.Table:
        """One line for each stretch of alerts in a series, or silence, gravest first."""
        if (stored := self.folder.read(INCIDENTS_FILE)) is None:
            raise InputError(
                "This run has no incidents. They need `time` in the job, and are there once the "
                "search has ended. `alerts()` gives the flagged rows."
            )
        table = pq.ParquetFile(pa.BufferReader(stored)).read()
        return table if plots else table.drop_columns(PLOT.name)

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        if (detector := self.detector()) is None:
            return summary
        flagged, scored, standing_out = alerts = self._alerts(detector)
        summary |= {"flagged": flagged, "alert_rate": 100 * flagged / max(scored, 1)}
        summary |= {"standing_out": standing_out}
        summary |= {"incidents": len(self.incidents()) if detector.history else None}
        summary |= detector.model_dump(include=_SUMMARY_KEYS)
        labels = self._against_labels(detector.threshold)
        return summary | {"labels": labels, "findings": self._findings(detector, alerts)}

    def highlights(self) -> list[str]:
        if (detector := self.detector()) is None:
            return []
        return self._findings(detector, None if self._has_searched else self._alerts(detector))

    def in_words(self, records: list[dict[str, Any]]) -> list[str]:
        """The verdict, then each reason with its share of the score's rise."""
        (record,) = records
        detector = self.detector()
        assert detector is not None  # rows are scored only once it is stored
        score, threshold = record["score"], detector.threshold
        verdict, verb = ("Flagged", "is") if record["flagged"] else ("Not flagged", "is not")
        lines = [
            f"{verdict}: its score of {number(score, threshold)} {verb} above the threshold of "
            f"{number(threshold, score)}."
        ]
        if (label := record.get(KNOWN_LABEL)) is not None:
            lines.append(f"It is labelled as {'an anomaly' if label else 'normal'}.")
        if reasons := record["top_groups"]:
            lines.append("What raises its score most:")
        explainer = Explainer(detector)
        for each, values in zip_longest(reasons, record.get("top_values", [])):  # new in 0.3.0
            details = f" ({explainer.in_words(each['group'], **values)})" if values else ""
            lines.append(f"  {each['group']}: {each['share']:.0%}{details}")
        return lines

    def flat_batches(self) -> Iterator[pa.RecordBatch]:
        """`top_groups` and `top_values` become `group_1`, `share_1`, `observed_1` and so on."""
        import pyarrow.compute as pc

        for batch in super().flat_batches():
            lists = [name for name in ("top_groups", "top_values") if name in batch.schema.names]
            flat = batch.drop_columns(lists)
            lengths = pc.list_value_length(batch["top_groups"]).fill_null(0).to_numpy()
            starts = lengths.cumsum() - lengths
            for nested, place in product(lists, range(MOST_REASONS)):
                entry = (
                    batch[nested].flatten().take(pa.array(starts + place, mask=lengths <= place))
                )
                for name, column in zip(entry.type.names, entry.flatten(), strict=True):
                    flat = flat.append_column(f"{name}_{place + 1}", column)
            yield flat

    @property
    def _has_searched(self) -> bool:
        return self.job["detector"] is None

    def _findings(self, detector: Detector, alerts: _Alerts | None) -> list[str]:
        if self._has_searched or alerts is None:
            tuned = _Alerts(detector.flagged, detector.rows, detector.standing_out)
            return [tuned.in_words() + ".", *self._on_incidents(detector), *detector.findings]
        usual = detector.flagged / detector.rows
        has_jumped = alerts.have_jumped(usual)
        if has_jumped and not alerts.standing_out:  # so many alerts leave no tail to judge by
            alerts = alerts._replace(standing_out=None)
        lines = [
            f"{alerts.in_words()}; the detector flagged {usual:.2%} of those it was tuned on.",
            *self._on_incidents(detector),
            *self.details.get("faults", []),
        ]
        if has_jumped and (drifted := self.details.get("drift")):
            lines.append(f"The alert rate has jumped. What drifted: {'; '.join(drifted)}.")
        return lines

    def _on_incidents(self, detector: Detector) -> list[str]:
        if not detector.history or not len(incidents := self.incidents()):
            return []
        (gravest,) = python_rows(incidents.slice(0, 1))
        where = "" if gravest["series"] is None else f" in {gravest['series']}"
        stopped = incidents["row"].null_count
        return [
            f"The gravest of {counted(len(incidents), 'incident')} began{where} at "
            f"{gravest['start']}: {gravest['reason']}."
            + f" At the end, {stopped:,} series had fallen silent."
            * bool(stopped)
        ]

    def _alerts(self, detector: Detector) -> _Alerts:
        flagged = scored = 0
        for batch in self.batches(["flagged"]):
            flagged += batch["flagged"].true_count
            scored += batch.num_rows - batch["flagged"].null_count
        counted = detector.standing_out if self._has_searched else self.details.get("standing_out")
        return _Alerts(flagged, scored, counted)

    def _against_labels(self, threshold: float) -> dict[str, float] | None:
        """On all labelled rows. Optimistic if this run tuned on them: see `held_out` then."""
        if self.job["label"] is None:
            return None
        anomalies, normals, unknown = self._scores_by_label()
        if not len(anomalies):
            return None
        normals = normals if len(normals) else unknown
        hits, false_alerts = (int((each > threshold).sum()) for each in (anomalies, normals))
        return {
            "average_precision": average_precision(anomalies, normals),
            "precision": hits / max(1, hits + false_alerts),
            "recall": hits / len(anomalies),
        }

    def _scores_by_label(self) -> list[Floats]:
        """Of the rows labelled 1, those labelled 0, and the others."""
        parts: dict[int, list[Floats]] = {1: [], 0: [], -1: []}
        for batch in self.batches(["score", KNOWN_LABEL]):
            scored = batch.filter(batch["score"].is_valid())
            scores, labels = scored[0].to_numpy(), scored[1].fill_null(-1).to_numpy()
            for label, its_parts in parts.items():
                its_parts.append(scores[labels == label])
        return [np.concatenate(its_parts) for its_parts in parts.values()]


RESULTS = AnomalyResults
