"""Scores rows with a detector, for a job's parts and for data frames alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Flags, Floats
from optworkers.anomaly.detector import Detector, Invariant
from optworkers.anomaly.explainer import Explainer
from optworkers.anomaly.inputs.cells import (
    PAST,
    TRAIT,
    breaches,
    messages,
    read_labels,
    read_log_likelihood,
    read_raw,
    usable_rows,
)
from optworkers.anomaly.likelihood.columns import Cells
from optworkers.anomaly.likelihood.table_model import Terms
from optworkers.anomaly.results import KNOWN_LABEL, MOST_REASONS, REASON, SCORED
from optworkers.anomaly.scoring import reasons, rises, standard_scores
from optworkers.engine.protocol import Answers
from optworkers.errors import INVALID_INPUT
from optworkers.io.tables.cells import Faults, Rows, find_unreadable


class Scored(NamedTuple):
    scores: Floats  # NaN for an unusable row
    faults: Faults
    cells: Cells  # what the models took: raw columns, or with `time` the evidence of their past
    terms: Terms
    breaches: dict[str, Flags]  # a reason, and the rows that it applies to


class Scorer:
    """`invariants` are those of the detector's that this input is held to.

    If the detector has a history, the rows must come with the columns of a timeline.
    """

    def __init__(
        self, detector: Detector, invariants: Sequence[Invariant] = (), label: str | None = None
    ) -> None:
        self.detector = detector
        self.invariants = invariants
        self.explainer = Explainer(detector)
        self._label = label

    def score(self, rows: Rows) -> Scored:
        detector = self.detector
        cells: Cells = {}
        traits = {
            name.removeprefix(TRAIT): np.asarray(rows[name])
            for name in rows.column_names
            if name.startswith(TRAIT)
        }
        if detector.models is None:
            matrix, faults = read_log_likelihood(rows, detector.columns)
            terms = Terms(matrix)
        else:
            history = detector.history
            cells, faults = read_raw(
                rows, detector.columns, detector.models.levels(), bool(history)
            )
            if history:
                past = [*history.columns, *history.groups]
                cells = {**cells, **{name: rows[PAST + name].to_numpy() for name in past}}
                faults = find_unreadable(rows, PAST) | faults
                for name in traits.keys() & cells.keys():  # no deviation, or the commonest level
                    cells[name] = np.where(traits[name], 0.0, cells[name])
            terms = detector.models.evaluate(cells)
        broken = {
            reason: its_rows & ~traits.get(each.column, np.False_)
            for each in self.invariants
            for reason, its_rows in breaches([each], rows, cells).items()
        }
        broken |= {group: cells[group] > most for group, most in detector.ceilings.items()}
        broken = {reason: its_rows for reason, its_rows in broken.items() if its_rows.any()}
        scores = standard_scores(detector, terms.matrix)
        scores += detector.breach_penalty * sum(broken.values())
        scores[list(faults)] = np.nan
        return Scored(scores, faults, cells, terms, broken)

    def warm_up(self) -> None:
        detector = self.detector
        terms = Terms(np.array([detector.usual]))
        if detector.models:
            terms = detector.models.evaluate(
                dict.fromkeys(detector.models.cell_names(), np.zeros(1))
            )
        standard_scores(detector, terms.matrix)
        reasons(rises(detector, terms), MOST_REASONS)

    def solve(self, rows: pa.RecordBatch, seconds: float) -> Answers:
        scored = self.score(rows)
        invalid = ~usable_rows(rows.num_rows, scored.faults)
        columns = {
            "status": pa.array([SCORED, INVALID_INPUT]).take(invalid.view(np.int8)),
            "message": messages(rows.num_rows, scored.faults),
            "score": pa.array(scored.scores, mask=invalid),
            "flagged": pa.array(scored.scores > self.detector.threshold, mask=invalid),
            **self._reasons(rows, scored, invalid),
        }
        if self._label is not None:
            labels = read_labels(rows, self._label)
            columns[KNOWN_LABEL] = pa.array((labels == 1).view(np.int8), mask=np.isnan(labels))
        return Answers(rows.num_rows, pa.record_batch(columns))

    def better_of(self, old: pa.Table, new: pa.Table) -> pa.Table:
        return old if old["status"][0].as_py() == SCORED else new

    def _reasons(self, rows: Rows, scored: Scored, invalid: Flags) -> dict[str, pa.Array]:
        risen = rises(self.detector, scored.terms)
        names = self.detector.groups
        names = names + [reason for reason in scored.breaches if reason not in names]
        if scored.breaches:
            risen = np.pad(risen, [(0, 0), (0, len(names) - risen.shape[1])])
        for reason, its_rows in scored.breaches.items():
            risen[its_rows, names.index(reason)] += self.detector.breach_penalty
        found = reasons(risen, MOST_REASONS)
        listed = (found.groups >= 0) & ~invalid[:, None]
        offsets = np.append(0, listed.cumsum()[MOST_REASONS - 1 :: MOST_REASONS]).astype(np.int32)
        groups = found.groups[listed]
        named = pa.array(names).take(groups)
        fields = [named, found.shares[listed]]
        positions = np.flatnonzero(listed) // MOST_REASONS
        values = self.explainer.values(
            rows, scored.cells, scored.terms.matrix, names, positions, groups
        )
        is_worded = listed[:, 0] & (scored.scores > self.detector.threshold)
        leading = offsets[:-1][is_worded]
        parts = (each.take(leading).to_pylist() for each in (named, *values.flatten()))
        sentences = pa.array(list(map(self.explainer.in_words, *parts)), pa.string())
        entries, mask = pa.StructArray.from_arrays(fields, fields=list(REASON)), pa.array(invalid)
        return {
            "top_groups": pa.ListArray.from_arrays(offsets, entries, mask=mask),
            "top_values": pa.ListArray.from_arrays(offsets, values, mask=mask),
            "top_reason": sentences.take(pa.array(is_worded.cumsum() - 1, mask=~is_worded)),
        }
