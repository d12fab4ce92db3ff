"""What a worker does with a span of rows, the same in the driver's process and on Ray."""

import time
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Ints
from optworkers.engine import result_rows
from optworkers.engine.protocol import Solver
from optworkers.io.tables import InputTable
from optworkers.runs.feed import InputFeed
from optworkers.runs.folder import RunFolder
from optworkers.runs.identity import Snapshot
from optworkers.runs.lease import require_claim
from optworkers.runs.parts import (
    Footer,
    Span,
    part_name,
    piece_name,
    read_footer,
    read_result_rows,
    write_result_rows,
)

SLICE_SECONDS = 2.0  # then the answers so far are stored, and other workers may share the rest
LATE_SECONDS = 10.0  # after a call this long, its node may have been taken for dead


class Assignment(NamedTuple):
    part: Span
    revision: int  # above 0, only rows of the statuses to retry are solved
    span: Span
    rows: pa.RecordBatch | None  # those of `span`; None when workers read the input themselves
    give_up: str | None = None  # if set, the span's one row gets `error` with this message


class Receipt(NamedTuple):
    stored: Footer  # a leading stretch of the assigned span
    seconds: float


class Worker:
    def __init__(
        self,
        solver: Solver,
        schema: pa.Schema,
        folder: RunFolder,
        token: str,
        retry: Collection[str],
        source: tuple[InputTable, Snapshot] | None,
    ) -> None:
        self._solver = solver
        self._schema = schema
        self._folder = folder
        self._token = token
        self._retry = retry
        self._feed = InputFeed(*source) if source else None
        solver.warm_up()

    def answer(self, task: Assignment) -> Receipt:
        """Work for one time slice. Store a part if it was all done, and otherwise a piece."""
        started = time.monotonic()
        rows = self._read_input(task.span) if task.rows is None else task.rows
        stop, answered = self._revise(task, rows) if task.revision else self._solve_all(task, rows)
        done = Span(task.span.start, stop)
        footer = result_rows.footer_of(answered, done, task.revision)
        stored = self._folder.patiently(lambda: self._store(task, answered, footer, started))
        return Receipt(stored, time.monotonic() - started)

    def merge(self, part: Span, pieces: list[Footer]) -> None:
        """Join pieces that cover a part. Safe to repeat after a crash at any point."""
        revision = pieces[0].revision
        names = [piece_name(piece.span, revision) for piece in sorted(pieces)]
        present = read_footer(self._folder, part_name(part))
        if present is None or present.revision < revision:
            whole = pa.concat_tables(
                read_result_rows(self._folder, name, self._schema) for name in names
            )
            footer = result_rows.footer_of(whole, part, revision)
            write_result_rows(self._folder, part_name(part), whole, footer)
        for name in names:
            self._folder.delete(name)

    def _store(self, task: Assignment, answered: pa.Table, new: Footer, started: float) -> Footer:
        """One attempt, and what the file then holds: another worker may have stood in for this."""
        folder, is_whole = self._folder.impatient(), new.span == task.part
        name = part_name(new.span) if is_whole else piece_name(new.span, task.revision)
        if time.monotonic() - started > LATE_SECONDS:
            require_claim(folder, self._token)
            present = read_footer(folder, name) if is_whole else None
            if present and present.revision >= task.revision:
                return present
        write_result_rows(folder, name, answered, new)
        return new

    def _read_input(self, span: Span) -> pa.RecordBatch:
        assert self._feed
        return self._feed.read(span)

    def _solve_all(self, task: Assignment, rows: pa.RecordBatch) -> tuple[int, pa.Table]:
        done, answered = self._solve(task, rows, np.arange(*task.span))
        return task.span.start + done, answered

    def _revise(self, task: Assignment, rows: pa.RecordBatch) -> tuple[int, pa.Table]:
        start, stop = task.span
        part = read_result_rows(self._folder, part_name(task.part), self._schema)
        numbers = result_rows.rows_with_status(result_rows.between(part, start, stop), self._retry)
        done, new = self._solve(task, rows.take(numbers - start), numbers)
        if done < len(numbers):
            stop = int(numbers[done])
        return stop, result_rows.improved(result_rows.between(part, start, stop), new, self._solver)

    def _solve(self, task: Assignment, rows: pa.RecordBatch, numbers: Ints) -> tuple[int, pa.Table]:
        if task.give_up and rows.num_rows:
            failure = result_rows.failure(task.give_up, self._schema)
            return 1, pa.table(result_rows.as_result_rows(failure, rows, numbers, self._schema))
        return result_rows.answer_rows(self._solver, rows, numbers, self._schema, SLICE_SECONDS)
