"""What `explain` returns."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from os import PathLike
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from optworkers._util.wording import counted, counts_in_words, printable
from optworkers.counterfactual.analysis.findings import (
    figures,
    proofs,
    record_in_words,
    relations_in_words,
    value_counts,
)
from optworkers.counterfactual.analysis.views import (
    counterfactual_rows,
    key_columns,
    long_changes,
)
from optworkers.counterfactual.in_memory.notebook import html_table
from optworkers.io.frames import as_batch, column_labels
from optworkers.io.tables import python_rows
from optworkers.runs.manifest import Manifest

MOST_RECORDS_PRINTED, MOST_RECORDS_IN_A_TABLE = 10, 30
# As Arrow tells pandas 2 a column's type.
TEXT_OF_PANDAS_3 = {"pandas_type": "unicode", "numpy_type": "string[pyarrow_numpy]", "metadata": {}}


@dataclass(frozen=True, repr=False, eq=False)
class Explanations:
    """The records that a job would write, in memory. Print it to read the first answers."""

    _records: pa.RecordBatch
    _inputs: pa.RecordBatch
    _rows: Any  # the caller's whole table, as it was
    _manifest: Manifest  # what run.json would say
    _keeps_float32: bool = False
    _fitted_on: Sequence[str] = ()  # the columns of a fitted object, even those that it drops

    def table(self) -> pa.Table:
        """Every record, in input order."""
        return pa.table(self._records)

    def changes(self) -> pa.Table:
        """One line for each change of each answer."""
        return pa.table(long_changes(self._records, key_columns(self._id)))

    def counterfactuals(self) -> pa.Table:
        """Each answer as a whole row of features."""
        inputs = self._inputs.take(self._records["row"])
        features = self._manifest["details"]["resolved_features"]
        rows = counterfactual_rows(self._records, inputs, key_columns(self._id), features)
        kept = {f.with_type(pa.float64()): f for f in inputs.schema if f.type == pa.float32()}
        fields = (kept.get(field, field) if self._keeps_float32 else field for field in rows.schema)
        return _with_nan_as_in(
            self._rows, self._with_unread(pa.table(rows).cast(pa.schema(fields)))
        )

    def summary(self) -> dict[str, Any]:
        """Counts by status, and figures on the best answers."""
        counts = {"rows": self._inputs.num_rows, "statuses": self._statuses()}
        return counts | figures([self._records]) | self._proofs()

    def to_pandas(self) -> Any:
        """Every record, under its row's label if the rows were a pandas frame."""
        frame = self.table().to_pandas()
        if (index := self._index) is not None:
            # pandas cannot group by a name that both a column and the index have.
            names = [None if name in frame else name for name in index.names]
            frame.index = index.take(self._records["row"].to_numpy()).set_names(names)
        return frame

    def to_polars(self) -> Any:
        import polars

        return polars.from_arrow(self.table())

    def report(self, path: str | PathLike[str], by: str | Sequence[str] | None = None) -> str:
        """Write the page that a run gets. `by` names columns of the rows, to compare groups."""
        from optworkers.counterfactual.in_memory.results import ResultsInMemory
        from optworkers.report import write_report

        manifest = self._manifest | {"counts": self._statuses()}
        return write_report(ResultsInMemory(manifest, self._records, self._rows), path, by)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table().__arrow_c_stream__(requested_schema)

    def __len__(self) -> int:
        return self._records.num_rows

    def __getitem__(self, position: int | slice) -> Any:
        """One record as a dict of plain Python values, or for a slice a list of them."""
        if isinstance(position, slice):
            return [self[at] for at in range(len(self))[position]]
        return self._records.slice(range(len(self))[position], 1).to_pylist()[0]

    def __repr__(self) -> str:
        key, labels, records, notes = self._first(MOST_RECORDS_PRINTED)
        lines = map(record_in_words, records, repeat(key), labels)
        return "\n  ".join(map(printable, [self._title, *lines, *notes]))

    def _repr_html_(self) -> str:
        return html_table(self._title, *self._first(MOST_RECORDS_IN_A_TABLE))

    @property
    def _title(self) -> str:
        statuses = counts_in_words(self._statuses())
        return f"Counterfactuals for {counted(self._inputs.num_rows, 'row')}: {statuses or 'none'}"

    @property
    def _id(self) -> str | None:
        return self._manifest["job"]["id"]

    @property
    def _index(self) -> Any:
        """That of a pandas frame. One of its rows knows its own label."""
        if not hasattr(self._rows, "iloc"):
            return None
        return self._rows.index if self._rows.ndim == 2 else self._rows.to_frame().columns

    def _first(self, count: int) -> tuple[str, list[Any], list[dict[str, Any]], list[str]]:
        """What a row is known by; the first records' labels; those records; and notes on all."""
        records, key = python_rows(self._records.slice(0, count)), self._id or "row"
        labels = [record[key] for record in records]
        if self._id is None and (index := self._index) is not None:
            key, labels = str(index.name or key), index.take(labels).tolist()
        notes = [f"... and {counted(len(self) - count, 'more record')}"] * (len(self) > count)
        notes.append(f"A prediction is {self._manifest['details']['prediction']}.")
        notes += filter(None, [relations_in_words(figures([self._records]))])
        return key, labels, records, [*notes, *self._proofs().values()]

    def _with_unread(self, answers: pa.Table) -> pa.Table:
        """A pipeline may insist on columns that it drops, so the rows' own cells are passed on."""
        unread = set(self._fitted_on).intersection(column_labels(self._rows))
        if not (unread := unread.difference(answers.column_names)):
            return answers
        cells = as_batch(self._rows, "rows", list(unread), ())
        cells = cells.take(self._records["row"].filter(self._records["changes"].is_valid()))
        for name in unread:
            answers = answers.append_column(name, cells[name])
        places = {name: at for at, name in enumerate(self._fitted_on)}
        return answers.select(sorted(answers.column_names, key=lambda name: places.get(name, -1)))

    def _proofs(self) -> dict[str, str]:
        return proofs(self._manifest["details"], self._statuses())

    def _statuses(self) -> dict[str, int]:
        counts = value_counts(self._records["status"].filter(pc.equal(self._records["rank"], 0)))
        return dict(Counter(counts).most_common())


def _with_nan_as_in(rows: Any, answers: pa.Table) -> pa.Table:
    """pandas 2 would read None for text that is NaN in the rows, and encoders tell those apart."""
    if not hasattr(rows, "select_dtypes"):
        return answers
    import pandas as pd

    if not pd.__version__.startswith("2."):
        return answers
    texts = [
        TEXT_OF_PANDAS_3 | {"name": name, "field_name": name}
        for name, cells in rows.select_dtypes(object).items()
        if name in answers.column_names and answers[name].type == pa.string()
        if answers[name].null_count and isinstance(next(iter(cells[cells.isna()]), None), float)
    ]
    described = json.dumps({"columns": texts, "index_columns": []})
    return answers.replace_schema_metadata({"pandas": described} if texts else None)
