"""Answers a batch of a job's rows: Arrow columns in, Arrow records out."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from optworkers._jit.first_call import always_compiled
from optworkers._util.arrays import Flags, Floats
from optworkers.engine.protocol import Answers
from optworkers.errors import INVALID_INPUT
from optworkers.io.tables import read_numbers
from optworkers.projection.binding import on_bounds, to_letters
from optworkers.projection.faults import Faults
from optworkers.projection.job import ProjectionJob
from optworkers.projection.kernels.forward import TOTAL_OUT_OF_RANGE
from optworkers.projection.limits import NUMPY, PROPORTIONAL, gather_weights
from optworkers.projection.projector import Projected, Projector
from optworkers.projection.tree import Tree

Outcomes = dict[int, tuple[str, str]]  # the status and message of each row that has no answer


class ProjectionSolver:
    def __init__(
        self,
        job: ProjectionJob,
        tree: Tree,
        bound_columns: dict[str, dict[str, str]],
        weights: dict[str, Any],
        schema: pa.Schema,
    ) -> None:
        self._job, self._bound_columns, self._weights = job, bound_columns, weights
        self._projector = Projector(tree, job.method, job.group_columns, job.round)
        self._names = ["status", "message", *schema.names]
        self._ranged = job.total is None and tree.total is None

    @always_compiled()
    def warm_up(self) -> None:
        bound = 0.0 if any(self._bound_columns.values()) else None
        limits, ranged = self._projector.limits((1,), 0.0, bound, None)
        weights = PROPORTIONAL if self._job.weights else None
        projected, _ = self._projector.attempt(
            np.zeros((1, self._projector.width)), limits, ranged, weights
        )
        self._answer_columns(projected, limits, np.ones(1, np.bool_))

    @always_compiled()
    def solve(self, rows: pa.RecordBatch, seconds: float) -> Answers:
        proposals, unreadable = read_numbers(rows, self._projector.proposal_names, infinity=-np.inf)
        total: Floats | float | str | None = self._job.total
        if isinstance(total, str):
            total, unreadable_totals = read_numbers(rows, [total])
            unreadable = unreadable_totals | unreadable
        bounds = []
        for key, no_limit in (("low", -np.inf), ("high", np.inf)):
            values, unreadable_bounds = _by_node(rows, self._bound_columns[key], no_limit)
            bounds.append(values or None)
            unreadable = unreadable_bounds | unreadable
        weights: Any = self._job.weights or None
        if self._weights:
            values, unreadable_weights = _by_node(rows, self._weights, np.inf)
            weights = gather_weights(NUMPY, self._projector.tree, (rows.num_rows,), values)
            weights = np.broadcast_to(weights, (rows.num_rows, weights.shape[-1]))  # for the shifts
            unreadable = unreadable_weights | unreadable
        limits, ranged = self._projector.limits((rows.num_rows,), total, *bounds)
        projected, faults = self._projector.attempt(proposals, limits, ranged, weights)

        outcomes = {row: (INVALID_INPUT, message) for row, message in unreadable.items()}
        if faults:
            outcomes |= self._explain(faults, known=outcomes)
        answered = np.ones(rows.num_rows, np.bool_)
        answered[list(outcomes)] = False
        columns = _outcome_columns(outcomes, answered)
        columns += self._answer_columns(projected, limits, answered)
        return Answers(rows.num_rows, pa.RecordBatch.from_arrays(columns, self._names))

    def better_of(self, old: pa.Table, new: pa.Table) -> pa.Table:
        return new

    def _explain(self, faults: Faults, known: Outcomes) -> Outcomes:
        total_name = self._job.total if isinstance(self._job.total, str) else "the total"
        infeasible = (faults.codes == TOTAL_OUT_OF_RANGE) | (faults.codes > 0)
        return {
            row: (
                "infeasible" if infeasible[row] else INVALID_INPUT,
                faults.message(row, total_name),
            )
            for row in np.flatnonzero(faults.codes).tolist()
            if row not in known
        }

    def _answer_columns(
        self, projected: Projected, limits: Floats, answered: Flags
    ) -> list[pa.Array]:
        rows = len(answered)
        distance = pa.py_buffer(np.ascontiguousarray(projected.distance))
        columns = [
            _lists(projected.allocation, answered),
            pa.Array.from_buffers(pa.float64(), rows, [_validity(answered), distance]),
        ]
        if "on_row_bound" in self._names:
            shares = self._projector.tree.shares(projected.allocation)
            low, high = np.split(limits[..., 1:], 2, axis=-1)
            if self._job.round:
                low, high = np.ceil(low), np.floor(high)
            columns.append(_strings(to_letters(on_bounds(shares, low, high)), answered))
        if self._job.jacobian == "compact":
            columns.append(_strings(projected.derivatives.letters(self._ranged), answered))
        elif self._job.jacobian == "dense":
            columns.append(_lists(projected.jacobian().reshape(rows, -1), answered))
        if "jacobian_weights" in self._names:
            columns.append(_lists(projected.derivatives.weighing_by_row(), answered))
        return columns


def _by_node(
    rows: pa.RecordBatch, sources: dict[str, Any], no_limit: float
) -> tuple[dict[str, Any], dict[int, str]]:
    """Each node's number, or those of its column; and what is wrong with the rows that lack one."""
    own = [node for node, column in sources.items() if column == node]
    others = [
        column for node, column in sources.items() if isinstance(column, str) and column != node
    ]
    others = list(dict.fromkeys(others))
    values, unreadable = read_numbers(rows, others, infinity=no_limit)
    asked, _ = read_numbers(rows, own, infinity=-np.inf)
    asked = np.where(asked > -np.inf, asked, no_limit)  # a mask keeps its meaning
    by_column = dict(zip(others + own, [*values.T, *asked.T], strict=True))
    return {node: by_column.get(source, source) for node, source in sources.items()}, unreadable


def _outcome_columns(outcomes: Outcomes, answered: Flags) -> list[pa.Array]:
    rows = len(answered)
    if not outcomes:
        optimal = np.tile(np.frombuffer(b"optimal", np.uint8), (rows, 1))
        return [_strings(optimal, answered), pa.nulls(rows, pa.string())]
    by_row = [outcomes.get(row, ("optimal", None)) for row in range(rows)]
    return [pa.array(column, pa.string()) for column in zip(*by_row, strict=True)]


# Arrays are built on NumPy's own memory. `pa.array` would also spend a while importing pandas.


def _lists(matrix: Floats, present: Flags) -> pa.Array:
    validity, offsets, content = _ragged(matrix, present)
    numbers = pa.Array.from_buffers(pa.float64(), content.size // 8, [None, content])
    kind = pa.list_(pa.float64())
    return pa.Array.from_buffers(kind, len(present), [validity, offsets], children=[numbers])


def _strings(letters: NDArray[np.uint8], present: Flags) -> pa.Array:
    return pa.Array.from_buffers(pa.string(), len(present), _ragged(letters, present))


def _ragged(matrix: NDArray[Any], present: Flags) -> list[pa.Buffer]:
    """The validity, offsets and content of a column whose cells are a matrix's present rows."""
    offsets = np.zeros(len(present) + 1, np.int32)
    np.cumsum(present * matrix.shape[1], out=offsets[1:])
    content = matrix if present.all() else matrix[present]
    return [_validity(present), pa.py_buffer(offsets), pa.py_buffer(content.ravel())]


def _validity(present: Flags) -> pa.Buffer:
    return pa.py_buffer(np.packbits(present, bitorder="little"))
