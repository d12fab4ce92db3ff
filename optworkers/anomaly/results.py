"""Reads an anomaly run: its detector, its trials and its alerts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from optworkers.anomaly.detector import DETECTOR_FILE, Detector
from optworkers.anomaly.records import KNOWN_LABEL, MOST_REASONS, TRIALS
from optworkers.results import Results
from optworkers.storage import locate, read_bytes

_SUMMARY_KEYS = {"objective", "weights", "groups", "tau", "fitness", "components", "threshold"}
_SUMMARY_KEYS |= {"equal_weights", "shared_alerts", "held_out"}


class AnomalyResults(Results):
    def detector(self) -> Detector | None:
        """None until the search has ended."""
        try:
            return Detector.from_json(read_bytes(f"{self.location}/{DETECTOR_FILE}"))
        except FileNotFoundError:
            return None

    def trials(self) -> pa.Table | None:
        """Every evaluated candidate; None if this run did not search, or is still searching."""
        import pyarrow.parquet as pq

        if not self._has_searched or self.detector() is None:
            return None
        filesystem, path = locate(self.location)
        return pq.read_table(f"{path}/{TRIALS}", filesystem=filesystem)

    def alerts(self) -> pa.Table:
        """The flagged rows, most anomalous first."""
        import pyarrow.compute as pc

        flagged = self.dataset().to_table(filter=pc.field("flagged"))
        return flagged.sort_by([("score", "descending"), ("row", "ascending")])

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        if (detector := self.detector()) is None:
            return summary
        flagged, scored = self._count_alerts()
        summary |= {"flagged": flagged, "alert_rate": 100 * flagged / max(scored, 1)}
        summary |= detector.model_dump(include=_SUMMARY_KEYS)
        return summary | {"labels": self._against_labels(), "findings": self.highlights()}

    def highlights(self) -> list[str]:
        if (detector := self.detector()) is None:
            return []
        if self._has_searched:
            return [_alerts_in_words(detector.flagged, detector.rows) + ".", *detector.findings]
        alerts = _alerts_in_words(*self._count_alerts())
        tuning_rate = 100 * detector.flagged / detector.rows
        return [f"{alerts}; the detector flagged {tuning_rate:.2f}% of those it was tuned on."]

    def flat_batches(self) -> Iterator[pa.RecordBatch]:
        """`top_groups` becomes `group_1`, `share_1`, `group_2` and so on."""
        import pyarrow.compute as pc

        for batch in super().flat_batches():
            flat = batch.drop_columns("top_groups")
            lengths = pc.list_value_length(batch["top_groups"]).fill_null(0).to_numpy()
            entries, starts = batch["top_groups"].flatten(), lengths.cumsum() - lengths
            for place in range(MOST_REASONS):
                reason = entries.take(pa.array(starts + place, mask=lengths <= place))
                for name, column in zip(("group", "share"), reason.flatten(), strict=True):
                    flat = flat.append_column(f"{name}_{place + 1}", column)
            yield flat

    @property
    def _has_searched(self) -> bool:
        return self.record["job"]["detector"] is None

    def _count_alerts(self) -> tuple[int, int]:
        """How many rows are flagged, and how many are scored."""
        flagged = scored = 0
        for batch in self.dataset().to_batches(columns=["flagged"]):
            flagged += batch["flagged"].true_count
            scored += batch.num_rows - batch["flagged"].null_count
        return flagged, scored

    def _against_labels(self) -> dict[str, float] | None:
        """On all labelled rows. Optimistic if this run tuned on them: see `held_out` then."""
        if self.record["job"]["label"] is None:
            return None
        from optworkers.anomaly.precision import average_precision

        table = self.dataset().to_table(columns=["score", "flagged", KNOWN_LABEL])
        table = table.filter(table["score"].is_valid())
        scores, flagged, labels = (column.to_numpy() for column in table.columns)
        if not (labels == 1).any():
            return None
        known = ~np.isnan(labels) | (not (labels == 0).any())
        is_anomaly, flagged = labels[known] == 1, flagged[known]
        hits = int((is_anomaly & flagged).sum())
        return {
            "average_precision": average_precision(scores[known], is_anomaly),
            "precision": hits / max(1, int(flagged.sum())),
            "recall": hits / int(is_anomaly.sum()),
        }


def _alerts_in_words(flagged: int, scored: int) -> str:
    return f"{flagged:,} of {scored:,} scored rows are flagged ({flagged / max(scored, 1):.2%})"


RESULTS = AnomalyResults
