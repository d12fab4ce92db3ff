"""The records of `explain`, offered as those of a run, so that they get the same report."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from optworkers.counterfactual.results import CounterfactualResults
from optworkers.io.frames import as_batch
from optworkers.io.tables import Columns
from optworkers.runs.manifest import Manifest


class ResultsInMemory(CounterfactualResults):
    """They have no folder, and their location is empty."""

    def __init__(self, manifest: Manifest, records: pa.RecordBatch, rows: Any) -> None:
        self.location = self.input = ""
        self.record, self.job, self.details = manifest, manifest["job"], manifest["details"]
        self.schema, self._records, self._rows = records.schema, records, rows

    def batches(
        self, columns: Sequence[str] | None = None, every: int = 1
    ) -> Iterator[pa.RecordBatch]:
        yield self._records.select(list(dict.fromkeys(columns or self.schema.names)))

    def progress(self) -> dict[str, Any]:
        record = self.record
        counts = {"rows_done": record["rows"], "statuses": record["counts"]}
        return {key: record[key] for key in ("kind", "state", "rows")} | counts

    def with_inputs(
        self,
        columns: Columns | Sequence[str] | None = None,
        result_columns: Sequence[str] | None = None,
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        names = list(columns or self.record["columns"])
        inputs = as_batch(self._rows, "rows", names, self.details["features"])
        for records in self.batches(result_columns and ["row", *result_columns]):
            yield records, inputs.take(records["row"])
