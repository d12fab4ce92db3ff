"""The results of a counterfactual run, in the shapes that analysis needs."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from optworkers.counterfactual.analysis import findings, views
from optworkers.engine.protocol import STOP
from optworkers.runs.results import Results

if TYPE_CHECKING:
    from optworkers.counterfactual.analysis.retraining import Verification

HIGHLIGHT_RECORDS = 10_000
RETRY_HINT = "For rows that ran out of time: raise `time_limit`, and add --retry feasible,unknown."


class CounterfactualResults(Results):
    """Each method that returns a table has a twin that streams it in batches."""

    def summary(self) -> dict[str, Any]:
        columns = [*findings.FIGURE_COLUMNS, *{"broken_relation"}.intersection(self.schema.names)]
        found = super().summary() | findings.figures(self.batches(columns))
        return found | findings.proofs(self.details, found["statuses"])

    def highlights(self) -> list[str]:
        first = self.head(HIGHLIGHT_RECORDS)
        lines = findings.highlights(first, self.job["id"], self.record["rows"])
        lines += findings.proofs(self.details, self.record["counts"]).values()
        if self._ran_out_of_time():
            lines.append(RETRY_HINT)
        return lines

    def _ran_out_of_time(self) -> bool:
        may_have = self.record["counts"].keys() & {"feasible", "unknown"}
        if STOP not in self.schema.names or not (
            may_have or self.job["solver"]["alternatives"] > 1
        ):
            return False
        return any(pc.equal(some[STOP], "time_limit").true_count for some in self.batches([STOP]))

    def in_words(self, records: list[dict[str, Any]]) -> list[str]:
        lines = []
        for record in records:
            label = f"Alternative {record['rank']}: " if record["rank"] else ""
            lines.append(label + findings.answer_in_words(record, whole=True))
            if followed := record.get("derived_changes"):
                lines.append(
                    f"  It follows that {', '.join(map(findings.derived_in_words, followed))}."
                )
            if record["message"] and record["changes"] is not None:
                lines.append(f"  {record['message']}")
            if relation := record.get("broken_relation"):
                lines.append(f"  It breaks {relation}, which `keep_relations = true` would keep.")
        return lines

    def changes(self) -> pa.Table:
        """One line for each change of each answer."""
        return pa.Table.from_batches(self.change_batches())

    def change_batches(self) -> Iterator[pa.RecordBatch]:
        keys = views.key_columns(self.job["id"])
        for records in self.batches([*keys, "changes"]):
            yield views.long_changes(records, keys)

    def counterfactuals(self) -> pa.Table:
        """Each answer as a whole row of features. Reads the job's input again."""
        return pa.Table.from_batches(self.counterfactual_batches())

    def counterfactual_batches(self) -> Iterator[pa.RecordBatch]:
        keys, features = views.key_columns(self.job["id"]), self.details["resolved_features"]
        for records, inputs in self.with_inputs(views.described_columns(features)):
            yield views.counterfactual_rows(records, inputs, keys, features)

    def verify(
        self, model: Any, *, target: Mapping[str, Any] | None = None, example: Any = None
    ) -> "Verification":
        """Which answers still hold on another model, given as for `explain`. Reads the input again.

        `target` replaces the run's own, on the same output. `example` is as for `load_model`.
        """
        from optworkers.counterfactual.analysis.retraining import Verification

        return Verification(self, model, target, example)

    def flat_batches(self) -> Iterator[pa.RecordBatch]:
        for records in self.batches():
            yield views.flat_records(records, self.details["resolved_features"])


RESULTS = CounterfactualResults
