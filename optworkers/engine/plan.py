"""Checks a job against its files and sizes its parts. Writes nothing."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from optworkers.engine.protocol import Workload
from optworkers.errors import InputError
from optworkers.io.storage import without_credentials
from optworkers.io.tables import (
    Columns,
    ColumnType,
    InputTable,
    MissingColumnError,
    code_page_note,
    open_table,
)
from optworkers.jobs.kinds import kind_module
from optworkers.jobs.schema import Job

PART_SECONDS = 1.0
PART_BYTES = 32 << 20  # input and results together, in memory
FEWEST_PART_ROWS = 16
MOST_PARTS = 100_000  # unless `PART_BYTES` forces more

_CSV_NAME = re.compile(r"\.(csv|tsv|txt)\b[^/]*$", re.IGNORECASE)
_ROW = pa.field("row", pa.int64())
_OUTCOME = [pa.field("status", pa.string()), pa.field("message", pa.string())]


@dataclass(frozen=True)
class RunPlan:
    job: Job
    workload: Workload
    columns: Columns
    table: InputTable
    rows: int
    schema: pa.Schema  # of the results
    notes: list[str]  # what was assumed about the job's files

    @property
    def part_rows(self) -> int:
        """Depends on the job alone, never on the workers."""
        by_time = int(PART_SECONDS / self.workload.seconds_per_row)
        kept = self.table.text_bytes() * self.workload.results_per_row
        by_size = PART_BYTES // (self.table.row_bytes() + kept + self.workload.bytes_per_row)
        return max(1, min(by_size, max(by_time, FEWEST_PART_ROWS, self.rows // MOST_PARTS)))


def plan_run(job: Job) -> RunPlan:
    """Raises `InputError` for anything that would keep the job from running."""
    notes = list(_code_page_notes(job))
    try:
        return _plan(job, notes)
    except InputError as error:
        error.args = ("\n".join([str(error), *notes]),)  # a wrong code page garbles names
        raise


def _code_page_notes(job: Job) -> Iterator[str]:
    tables = (file for file in job.files().values() if file == job.input or _CSV_NAME.search(file))
    for location in dict.fromkeys(tables):
        with suppress(InputError):  # whoever reads the table says so, and what it was for
            if note := code_page_note(location, job.csv):
                yield without_credentials(note)


def _plan(job: Job, notes: list[str]) -> RunPlan:
    workload = kind_module(job.kind, "workload").WORKLOAD(job)
    ids = [] if job.id is None else [job.id]
    copied = list(dict.fromkeys([*ids, *job.keep, *workload.copied]))
    _refuse_clashes(job, copied, pa.schema([_ROW, *_OUTCOME, *workload.schema]))
    columns = dict(workload.columns)
    columns |= {name: ColumnType.COPY for name in copied if name not in columns}
    try:
        table = open_table(job.input, columns, job.csv)
    except MissingColumnError as error:
        raise InputError(f"{error} {workload.column_purpose(error.column)}".strip()) from None
    workload.check_input(table)
    rows = table.count_rows()
    fields = [_ROW, *map(table.schema.field, copied), *_OUTCOME, *workload.schema]
    return RunPlan(
        job, workload, columns, table, rows, pa.schema(fields, workload.schema.metadata), notes
    )


def _refuse_clashes(job: Job, copied: list[str], own_columns: pa.Schema) -> None:
    taken = {name.casefold() for name in own_columns.names}  # SQL readers ignore letter case
    for name in copied:
        if name.casefold() in taken:
            key = "id" if name == job.id else "keep"
            if name not in (job.id, *job.keep):
                raise InputError(f"The results have a column {name!r}. Rename it in {job.input}.")
            raise InputError(
                f"`{key}` names the column {name!r}, but the results have a column of that name. "
                f"Rename it in {job.input}, or leave it out of `{key}`."
            )
