"""Solves batches of rows: the best answer of each, why it has none, and its alternatives."""

import time
from functools import cached_property
from importlib import import_module

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.problem import Limits, Problem, Targets
from optworkers.counterfactual.problem.solution import Solutions, Status
from optworkers.counterfactual.solvers.acceptance import Confirm
from optworkers.counterfactual.solvers.alternatives import with_alternatives
from optworkers.counterfactual.solvers.backend import Backend
from optworkers.counterfactual.solvers.clock import Clock
from optworkers.counterfactual.solvers.schedule import Chunk, Schedule
from optworkers.counterfactual.solvers.shortfall import explain_shortfall

# Every backend, as `module:class`. Those that support a problem take each row in this order.
BACKENDS = (
    "black_box.backend:PredictSearch",
    "splitting.backend:BoxSplitting",
    "simplicial.backend:SimplicialSearch",
    "branch_cut.backend:BranchAndCut",
    "ensembles.backend:EnsembleSearch",
    "scorecards.tabulation:TabulatedSearch",
    "scorecards.backend:ScorecardSearch",
    "families:EachFamily",
    "milp.backend:Milp",
)

# Rows are taken in chunks that grow while they are quick. A large chunk spreads Python's overhead,
# which matters on the headline benchmark; a quick one keeps the engine's time slice.
LARGEST_CHUNK = 16_384
WALL_SHARE = 0.25  # of a chunk's time counts, however little of it the searches took


class Portfolio:
    """The backends that support one problem. Not for two threads at once."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._chunk_size = 0

    def __reduce__(self) -> tuple[type, tuple[Problem]]:
        return Portfolio, (self.problem,)

    @cached_property
    def backends(self) -> list[Backend]:
        return backends_for(self.problem)

    def warm_up(self) -> None:
        for backend in self.backends:
            backend.warm_up()

    def solve(
        self, limits: Limits, targets: Targets, seconds: float, confirm: Confirm | None = None
    ) -> Solutions:
        """Solve the rows in order, at least one, and start no more after `seconds`."""
        deadline, done = time.monotonic() + seconds, 0
        quick = max(backend.chunk_seconds for backend in self.backends)
        chunks: list[Solutions] = []
        while not chunks or (done < len(limits.rows) and time.monotonic() < deadline):
            started, size = time.monotonic(), self._chunk_size or self.backends[0].first_chunk
            # A chunk that is cut short loses work, so a quick one may run past the deadline.
            cutoff = deadline + min(8 * seconds, 2 * quick)
            span = slice(done, done + size)
            chunk = self._chunk(limits, targets, confirm, span, cutoff)
            records = _solve_chunk(chunk)
            chunks.append(records._replace(position=records.position + done))
            # Python's overhead is much the same for any chunk, so it must not make them smaller.
            taken = max(chunk.clock.spent.sum(), WALL_SHARE * (time.monotonic() - started))
            reached = max(int(np.count_nonzero(chunk.clock.spent)), chunk.clock.n_kept)
            self._chunk_size = int(
                np.clip(quick * reached / taken, 1, min(4 * size, LARGEST_CHUNK))
            )
            done += chunk.clock.n_kept
        return Solutions.concatenate(chunks)

    def first_answers(self, limits: Limits, targets: Targets) -> tuple[Ints, Floats]:
        """The rows that have an answer, and the best one of each, with nothing to explain it."""
        chunk = self._chunk(limits, targets, None, slice(0, None), np.inf)
        records = Schedule(chunk).solve(np.arange(len(limits.rows)))
        answered = np.flatnonzero(records.cost < np.inf)
        return answered, records.answer[answered]

    def _chunk(
        self, limits: Limits, targets: Targets, confirm: Confirm | None, span: slice, cutoff: float
    ) -> Chunk:
        limits, targets = limits.take(span), targets.take(span)
        clock = Clock(len(limits.rows), self.problem.time_limit, cutoff)
        own = confirm and (lambda rows, answers: confirm(span.start + rows, answers))
        return Chunk(self.problem, self.backends, limits, targets, clock, own)


def backend_kinds() -> list[type[Backend]]:
    homes = (entry.split(":") for entry in BACKENDS)
    return [getattr(import_module(f"{__package__}.{home}"), name) for home, name in homes]


def backends_for(problem: Problem) -> list[Backend]:
    """The first backend also takes models that are too large for all the others."""
    has_formulas = problem.space.is_derived.any()
    kinds = [kind for kind in backend_kinds() if kind.takes_formulas or not has_formulas]
    return [kind(problem) for kind in [k for k in kinds if k.supports(problem)] or kinds[:1]]


def _solve_chunk(chunk: Chunk) -> Solutions:
    """The records of the leading rows of a chunk."""
    is_satisfied = chunk.targets.is_met.copy()
    if is_satisfied.any():
        own = chunk.limits.take(is_satisfied)
        is_satisfied[is_satisfied] = chunk.problem.space.allows(own, own.rows)
    records = Schedule(chunk).solve(np.flatnonzero(~is_satisfied))
    records.status[is_satisfied], records.cost[is_satisfied] = Status.SATISFIED, 0
    explain_shortfall(chunk, records)
    if chunk.problem.alternatives > 1:
        records = with_alternatives(chunk, records)
    return records.take(slice(np.searchsorted(records.position, chunk.clock.n_kept)))
