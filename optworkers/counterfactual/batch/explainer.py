"""Answers batches of a user's table: the one path of a job and of `explain`."""

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers._util.heap import keep_freed_memory
from optworkers._util.wording import MOST_LISTED
from optworkers.counterfactual.batch import messages, records, retry
from optworkers.counterfactual.batch.blocking import BlockingLimits
from optworkers.counterfactual.batch.loosening import Loosening, blocking_in_words
from optworkers.counterfactual.batch.reading import read_batch
from optworkers.counterfactual.batch.targets import (
    holds_as_answer,
    is_too_narrow,
    place_targets,
    telling_outputs,
)
from optworkers.counterfactual.definition.assembly import Definition
from optworkers.counterfactual.problem import Limits, Targets
from optworkers.counterfactual.problem.solution import Solutions, Status
from optworkers.counterfactual.solvers.portfolio import Portfolio
from optworkers.engine.protocol import Answers
from optworkers.errors import InputError
from optworkers.io.tables import read_numbers

SAMPLE_ROWS = 256  # looked at before any work, to check and describe the target
CELLS_AT_ONCE = 480_000  # more spreads Python's overhead, and fewer stay in the processor's cache
ROWS_THROUGH_PREDICT = 1_024  # each call predicts for all of its rows, and may solve only a few


class Explainer:
    """The engine's `Solver` for counterfactuals."""

    def __init__(self, definition: Definition) -> None:
        self.definition, self.portfolio = definition, Portfolio(definition.problem)
        self._loosening = Loosening(definition)
        self._blocking = BlockingLimits(definition.problem)
        self.schema = records.record_schema(definition)
        self._rows_at_once = max(1, CELLS_AT_ONCE // definition.problem.space.n_inputs)
        if any(model.structure is None for model in definition.models):
            self._rows_at_once = min(self._rows_at_once, ROWS_THROUGH_PREDICT)

    def warm_up(self) -> None:
        self.portfolio.warm_up()

    def check_target(self, first_rows: pa.RecordBatch) -> tuple[Targets, dict[int, str]]:
        """Refuse a band too narrow for all of the first rows. Returns their targets and faults."""
        _, _, targets, ends, faults = self._read(first_rows, refuses_narrow=False)
        too_narrow = is_too_narrow(targets).any(axis=1)
        is_hopeless = too_narrow.any() and (too_narrow | targets.is_met).all()
        if is_hopeless and not self.definition.settings.target.columns:
            fault = messages.too_narrow(self.definition, targets, ends, int(too_narrow.argmax()))
            raise InputError(f"[target]: {fault}")
        return targets, faults

    def solve(self, rows: pa.RecordBatch, seconds: float) -> Answers:
        keep_freed_memory()
        rows = rows.slice(0, self._rows_at_once)
        valid, limits, targets, ends, faults = self._read(rows, refuses_narrow=True)
        owners, done = np.fromiter(faults, np.int64), rows.num_rows
        pieces = [records.invalid_records(list(faults.values()), self.schema)] if faults else []
        if len(valid):
            solutions = self._solve(limits, targets, ends, seconds)
            pieces.append(self._records(solutions, limits, targets, ends, rows, valid))
            owners = np.append(owners, valid[solutions.position])
            done = int(np.append(valid, done)[solutions.position[-1] + 1])
        order = np.argsort(owners, kind="stable")
        order = order[owners[order] < done]
        return Answers(done, pa.concat_batches(pieces).take(order), owners[order])

    def better_of(self, old: pa.Table, new: pa.Table) -> pa.Table:
        problem = self.definition.problem
        return retry.better_of(old, new, problem.gap, problem.alternatives)

    def _read(
        self, rows: pa.RecordBatch, refuses_narrow: bool
    ) -> tuple[Ints, Limits, Targets, Floats, dict[int, str]]:
        """The positions of the usable rows, what each may and must do, and the others' faults."""
        definition = self.definition
        limits, ends, faults = read_batch(rows, definition)
        valid = np.delete(np.arange(rows.num_rows), list(faults))
        targets = place_targets(definition, limits.rows, ends)
        unusable = messages.failures(definition, limits.rows, targets)
        for row in np.flatnonzero(is_too_narrow(targets).any(axis=1) & refuses_narrow).tolist():
            unusable.setdefault(row, messages.too_narrow(definition, targets, ends, row))
        faults |= {int(valid[row]): fault for row, fault in unusable.items()}
        left = np.delete(np.arange(len(valid)), list(unusable)) if unusable else slice(None)
        return valid[left], limits.take(left), targets.take(left), ends[left], faults

    def _solve(self, limits: Limits, targets: Targets, ends: Floats, seconds: float) -> Solutions:
        def confirm(at: Ints, answers: Floats) -> Flags:
            return holds_as_answer(self.definition, answers, ends[at], limits.rows[at])

        return self.portfolio.solve(limits, targets, seconds, confirm)

    def _records(
        self,
        solutions: Solutions,
        limits: Limits,
        targets: Targets,
        ends: Floats,
        rows: pa.RecordBatch,
        valid: Ints,
    ) -> pa.RecordBatch:
        """`valid` has the positions of the rows that were solved."""
        definition, owners = self.definition, solutions.position
        own = targets.scores[owners], ends[owners]
        achieved = telling_outputs(definition, solutions.achieved, *own)
        texts = messages.by_record(definition, limits, targets, ends, solutions, achieved)
        blocking: dict[int, list[str]] = {}
        is_infeasible = solutions.status == Status.INFEASIBLE
        if len(places := np.flatnonzero(is_infeasible | ~np.isnan(solutions.nearest))):
            at, nearest = owners[places], solutions.answer[places]
            bounds = self._bound_columns(rows, valid[at])
            names = self._blocking.of(limits.take(at), targets.take(at), nearest, bounds)
            blocking = dict(zip(places.tolist(), names, strict=True))
        if definition.kept and len(places := np.flatnonzero(is_infeasible)):
            for place, found in self._loosening.blocking(rows.take(valid[owners[places]])).items():
                texts[record := int(places[place])] += blocking_in_words(found)
                labels = [f"the relation {relation}" for relation in found]
                blocking[record] = list(dict.fromkeys(labels + blocking[record]))[:MOST_LISTED]
        return records.solved_records(
            definition,
            limits.rows[owners],
            ends[owners],
            solutions,
            prediction=telling_outputs(definition, own[0], *own),
            achieved=achieved,
            messages=texts,
            blocking=blocking,
        )

    def _bound_columns(self, rows: pa.RecordBatch, at: Ints) -> dict[str, Floats]:
        features = self.definition.problem.space.features
        names = list({end for f in features for end in (f.low, f.high) if isinstance(end, str)})
        return dict(zip(names, read_numbers(rows, names)[0][at].T, strict=True))
