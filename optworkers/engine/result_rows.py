"""Turns a solver's answers into result rows, and isolates a row that makes it fail."""

import time
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Flags, Ints
from optworkers.engine.protocol import FINISHED, STOP, Answers, Solver
from optworkers.errors import ERROR, InputError, RunStoppedError
from optworkers.runs.parts import Footer, Span

UNKNOWN = "unknown"


def answer_rows(
    solver: Solver, rows: pa.RecordBatch, numbers: Ints, schema: pa.Schema, seconds: float
) -> tuple[int, pa.Table]:
    """Answer leading rows for about `seconds`: how many, and their result rows.

    `numbers` holds each row's position in the input.
    """
    deadline = time.monotonic() + seconds
    batches = []
    done, stride = 0, rows.num_rows
    while done < rows.num_rows and (done == 0 or time.monotonic() < deadline):
        attempt = rows.slice(done, stride)
        try:
            answers = solver.solve(attempt, max(deadline - time.monotonic(), 0.0))
            stride *= 2
        except (InputError, RunStoppedError):
            raise
        except Exception as error:
            if attempt.num_rows > 1:
                stride = attempt.num_rows // 2
                continue
            answers = failure(f"{type(error).__name__}: {error}", schema)
        batches.append(as_result_rows(answers, attempt, numbers[done:], schema))
        done += answers.rows_done
        stride = min(stride, rows.num_rows)
    return done, pa.Table.from_batches(batches, schema)


def failure(message: str, schema: pa.Schema) -> Answers:
    """The answer for one row that could not be solved."""
    solver_columns = pa.schema(list(schema)[schema.get_field_index("status") :])
    record = {"status": ERROR, "message": message, "rank": 0}  # `rank` where the kind has one
    return Answers(1, pa.RecordBatch.from_pylist([record], solver_columns))


def as_result_rows(
    answers: Answers, rows: pa.RecordBatch, numbers: Ints, schema: pa.Schema
) -> pa.RecordBatch:
    """Put `row` and the copied input columns before the solver's columns."""
    copied = [rows[name] for name in schema.names[1 : schema.get_field_index("status")]]
    leading = [pa.array(numbers[: rows.num_rows]), *copied]
    if answers.positions is None:
        leading = [column.slice(0, answers.rows_done) for column in leading]
    else:
        leading = [column.take(answers.positions) for column in leading]
    return pa.RecordBatch.from_arrays([*leading, *answers.records.columns], schema=schema)


def footer_of(results: pa.Table, span: Span, revision: int) -> Footer:
    is_best = np.diff(results["row"].to_numpy(), prepend=-1) != 0
    best = results["status"] if is_best.all() else results["status"].filter(is_best)
    counts = Counter({each["values"]: each["counts"] for each in best.value_counts().to_pylist()})
    statuses = {*results["status"].unique().to_pylist()}
    statuses |= {UNKNOWN} if _is_cut_short(results).any() else set()
    return Footer(span, revision, counts, sorted(statuses - counts.keys()))


def rows_with_status(results: pa.Table, statuses: Collection[str]) -> Ints:
    """The rows with a record of one of these statuses. One that was never reached is `unknown`."""
    is_wanted = np.isin(results["status"].to_pylist(), list(statuses))
    if UNKNOWN in statuses:
        is_wanted |= _is_cut_short(results)
    return np.unique(results["row"].to_numpy()[is_wanted])


def between(results: pa.Table, start: int, stop: int) -> pa.Table:
    first, last = np.searchsorted(results["row"].to_numpy(), [start, stop])
    return results.slice(first, last - first)


def improved(old: pa.Table, new: pa.Table, solver: Solver) -> pa.Table:
    """The old results, with the better ones for each row that was solved again."""
    old, new = old.combine_chunks(), new.combine_chunks()
    old_rows = old["row"].to_numpy()
    kept, position = [], 0
    for row in np.unique(new["row"].to_numpy()):
        first, last = np.searchsorted(old_rows, [row, row + 1])
        before, after = old.slice(first, last - first), between(new, row, row + 1)
        kept += [old.slice(position, first - position), _better_of(before, after, solver)]
        position = last
    return pa.concat_tables([*kept, old.slice(position)]).combine_chunks()


def _better_of(old: pa.Table, new: pa.Table, solver: Solver) -> pa.Table:
    if old["status"][0].as_py() == ERROR:
        return new
    return old if new["status"][0].as_py() == ERROR else solver.better_of(old, new)


def _is_cut_short(results: pa.Table) -> Flags:
    """Whether each record is proved, although work on its row stopped before it was finished."""
    if results.schema.get_field_index(STOP) < results.schema.get_field_index("status"):
        return np.zeros(len(results), bool)
    import pyarrow.compute as pc

    is_proved = pc.equal(results["status"], "optimal")
    return pc.and_(is_proved, pc.not_equal(results[STOP], FINISHED)).fill_null(False).to_numpy()
