"""Reads a run folder, finished or not."""

import json
from collections.abc import Iterator
from os import PathLike, fspath
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from optworkers.kinds import kind_module
from optworkers.storage import locate


class Results:
    """The results of one run. Nothing is read until it is asked for. Each kind subclasses it."""

    def __init__(self, location: str, record: dict[str, Any]) -> None:
        self.location = location
        self.record = record  # run.json: `kind`, `job`, `details`, `rows`, `state` and more

    def dataset(self) -> ds.Dataset:
        filesystem, path = locate(self.location)
        return ds.dataset(f"{path}/results", filesystem=filesystem, format="parquet")

    def table(self) -> pa.Table:
        """Every record, in input order."""
        return self.dataset().to_table()

    def summary(self) -> dict[str, Any]:
        """Counts by status, and the kind's headline figures. Streams."""
        counts = self.dataset().to_table(columns=["status"])["status"].value_counts().to_pylist()
        return {"statuses": {count["values"]: count["counts"] for count in counts}}

    def highlights(self) -> list[str]:
        """A few findings in plain words, to close a run with. Quick however large the run."""
        return []

    def flat_batches(self) -> Iterator[pa.RecordBatch]:
        """The records with no nested column, for `optworkers export`."""
        return self.dataset().to_batches()


def open_results(location: str | PathLike[str]) -> Results:
    """Open a run folder or URI."""
    filesystem, path = locate(fspath(location))
    with filesystem.open_input_file(f"{path}/run.json") as file:
        record = json.load(file)
    return kind_module(record["kind"], "results").RESULTS(fspath(location), record)
