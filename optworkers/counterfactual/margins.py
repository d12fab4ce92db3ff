"""Keeps answers valid at the model's own precision, by aiming a margin inside each band."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from optworkers.arrays import Flags, Floats, Ints
from optworkers.counterfactual.model import Baseline, Model
from optworkers.counterfactual.problem import Problem
from optworkers.counterfactual.solution import Solutions, Status, Targets
from optworkers.counterfactual.solver import BatchSolver
from optworkers.counterfactual.targets import Bands, place_bands


@dataclass(frozen=True)
class Aims:
    """Valid rows, each with its band and its margin."""

    rows: Floats
    scores: Floats
    bands: Bands
    margin: Floats  # on the score; 0 for a row that needs no change
    baseline: Baseline

    @property
    def is_too_narrow(self) -> Flags:
        room = (self.bands.floor + self.margin) < (self.bands.top - self.margin)
        return ~room & (self.margin > 0) & ~self.bands.is_beyond_model

    def take(self, positions: Ints) -> "Aims":
        base = self.baseline
        return Aims(
            self.rows[positions],
            self.scores[positions],
            Bands._make(field[positions] for field in self.bands),
            self.margin[positions],
            Baseline(
                base.model, base.inputs[positions], base.score[positions], base.error[positions]
            ),
        )


def take_aim(problem: Problem, model: Model, rows: Floats, ends: Floats, relative: bool) -> Aims:
    scores = problem.score(rows)
    bands = place_bands(ends, relative, model, scores)
    baseline = model.baseline(problem.encode(rows))
    margin = baseline.margin(bands.floor, bands.top)
    inside = (bands.floor <= scores) & (scores <= bands.top)
    at_edge = np.flatnonzero(
        inside & ((scores < bands.floor + margin) | (scores > bands.top - margin))
    )
    for row in at_edge[problem.obeys_rules(rows[at_edge], rows[at_edge])]:
        if bands.needs_no_move[row] or _holds_at_own_precision(baseline, bands, row):
            margin[row] = 0
    return Aims(rows, scores, bands, margin, baseline)


def _holds_at_own_precision(baseline: Baseline, bands: Bands, row: int) -> bool:
    """One row at a time, since the rounding of a matrix product depends on its batch."""
    return bands.low[row] <= baseline.model.predict(baseline.inputs[[row]])[0] <= bands.high[row]


def solve_with_margin(
    solver: BatchSolver, problem: Problem, aims: Aims, seconds: float
) -> Solutions:
    """Solve, and aim further inside for the few answers that round worse than their row did."""
    floor, top, margin = aims.bands.floor, aims.bands.top, aims.margin.copy()
    solutions = solver.solve(aims.rows, Targets(floor, top, margin), seconds, aims.scores)
    while True:
        moved = np.isin(solutions.status, (Status.OPTIMAL, Status.FEASIBLE))
        owners, answers = solutions.position[moved], problem.encode(solutions.answer[moved])
        needed = aims.baseline.margin_needed(owners, answers, floor, top)
        short = needed > margin[owners]
        if not short.any():
            return solutions
        np.maximum.at(margin, owners[short], 2 * needed[short])
        again = np.unique(owners[short])
        targets = Targets(floor[again], top[again], margin[again])
        fresh = solver.solve(aims.rows[again], targets, np.inf, aims.scores[again])
        solutions = _replace_rows(solutions, again, fresh)


def _replace_rows(old: Solutions, positions: Ints, fresh: Solutions) -> Solutions:
    """The old solutions, with the fresh ones for the rows at these positions."""
    fresh = fresh._replace(position=positions[fresh.position])
    kept = ~np.isin(old.position, positions)
    order = np.argsort(np.concatenate([old.position[kept], fresh.position]), kind="stable")
    columns: list[Any] = [
        np.concatenate([getattr(old, name)[kept], getattr(fresh, name)])[order]
        for name in Solutions._fields[1:]
    ]
    return Solutions(old.rows_done, *columns)
