"""Answers batches of a user's table: the one path of a job and of `explain`."""

from collections.abc import Mapping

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
from optworkers.counterfactual.definition.relations.survey import Relation
from optworkers.counterfactual.problem import Limits, Targets
from optworkers.counterfactual.problem.solution import Solutions, Status
from optworkers.counterfactual.solvers.portfolio import Portfolio
from optworkers.engine.protocol import Answers
from optworkers.errors import InputError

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
        limits, ends, faults = read_batch(first_rows, self.definition)
        targets = place_targets(self.definition, limits.rows, ends)
        if failures := messages.failures(self.definition, limits.rows, targets):
            valid = np.delete(np.arange(first_rows.num_rows), list(faults))
            faults |= {int(valid[row]): fault for row, fault in failures.items()}
            targets = targets.take(np.delete(np.arange(len(valid)), list(failures)))
            ends = np.delete(ends, list(failures), axis=0)
        too_narrow = is_too_narrow(targets).any(axis=1)
        is_hopeless = too_narrow.any() and (too_narrow | targets.is_met).all()
        if is_hopeless and not self.definition.settings.target.columns:
            fault = messages.too_narrow(self.definition, targets, ends, int(too_narrow.argmax()))
            raise InputError(f"[target]: {fault}")
        return targets, faults

    def solve(self, rows: pa.RecordBatch, seconds: float) -> Answers:
        keep_freed_memory()
        definition = self.definition
        rows = rows.slice(0, self._rows_at_once)
        limits, ends, faults = read_batch(rows, definition)
        valid = np.delete(np.arange(rows.num_rows), list(faults))
        targets = place_targets(definition, limits.rows, ends)
        unusable = messages.failures(definition, limits.rows, targets)
        for row in np.flatnonzero(np.any(is_too_narrow(targets), axis=1)).tolist():
            unusable.setdefault(row, messages.too_narrow(definition, targets, ends, row))
        if unusable:
            faults |= {valid[row]: fault for row, fault in unusable.items()}
            left = np.delete(np.arange(len(valid)), list(unusable))
            valid, ends, limits, targets = (
                valid[left],
                ends[left],
                limits.take(left),
                targets.take(left),
            )

        owners, done = np.fromiter(faults, np.int64), rows.num_rows
        pieces = [records.invalid_records(list(faults.values()), self.schema)] if faults else []
        if len(valid):
            solutions = self._solve(limits, targets, ends, seconds)
            relations = self._blocking_relations(solutions, rows, valid)
            pieces.append(self._records(solutions, limits, targets, ends, relations))
            owners = np.append(owners, valid[solutions.position])
            done = int(np.append(valid, done)[solutions.position[-1] + 1])
        order = np.argsort(owners, kind="stable")
        order = order[owners[order] < done]
        return Answers(done, pa.concat_batches(pieces).take(order), owners[order])

    def better_of(self, old: pa.Table, new: pa.Table) -> pa.Table:
        problem = self.definition.problem
        return retry.better_of(old, new, problem.gap, problem.alternatives)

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
        relations: Mapping[int, list[Relation]],
    ) -> pa.RecordBatch:
        definition, owners = self.definition, solutions.position
        own = targets.scores[owners], ends[owners]
        achieved = telling_outputs(definition, solutions.achieved, *own)
        texts = messages.by_record(definition, limits, targets, ends, solutions, achieved)
        blocking = self._blocking_limits(solutions, limits, targets)
        for record, found in relations.items():
            texts[record] += blocking_in_words(found)
            labels = [f"the relation {relation}" for relation in found[:MOST_LISTED]]
            blocking[record] = list(dict.fromkeys(labels + blocking[record]))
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

    def _blocking_relations(
        self, solutions: Solutions, rows: pa.RecordBatch, valid: Ints
    ) -> dict[int, list[Relation]]:
        """By record. `valid` has the positions of the rows that were solved."""
        places = np.flatnonzero(solutions.status == Status.INFEASIBLE)
        if len(places) == 0 or not self.definition.kept:
            return {}
        found = self._loosening.blocking(rows.take(valid[solutions.position[places]]))
        return {int(places[at]): relations for at, relations in found.items()}

    def _blocking_limits(
        self, solutions: Solutions, limits: Limits, targets: Targets
    ) -> dict[int, list[str]]:
        has_ended = (solutions.status == Status.INFEASIBLE) | ~np.isnan(solutions.nearest)
        if len(places := np.flatnonzero(has_ended)) == 0:
            return {}
        rows = solutions.position[places]
        names = self._blocking.of(limits.take(rows), targets.take(rows), solutions.answer[places])
        return dict(zip(places.tolist(), names, strict=True))
