"""For rows without an answer, finds the allowed change that comes nearest to the target.

It bisects on how far the target is loosened, so every search serves, for every kind of target.
"""

from dataclasses import replace

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.problem.solution import Solutions, Stop
from optworkers.counterfactual.solvers.acceptance import check, depth_in
from optworkers.counterfactual.solvers.schedule import Chunk, Schedule

MOST_SECONDS = 0.25  # for a row, since this is no answer
PRECISION = 1e-3  # as a share of the way from the row to its target
MOST_TURNS = 14
ANY_SHORTFALL = 1e3  # times that way, for a row that must move to meet the rules at all


class NearestChanges:
    """Keeps the nearest change so far in the `answer`, `achieved` and `nearest` of the records."""

    def __init__(self, chunk: Chunk, records: Solutions, rows: Ints) -> None:
        self._chunk, self._records, self._rows = chunk, records, rows
        self._own = self._shortfalls(np.arange(len(records.cost)), chunk.targets.scores)
        self._best = np.full(len(records.cost), np.inf)
        own = chunk.limits.take(rows)
        obeying = rows[chunk.problem.space.allows(own, own.rows)]
        self._keep(obeying, chunk.limits.rows[obeying], chunk.targets.scores[obeying])

    def consider(self, answers: Floats, scores: Floats) -> None:
        """A change for each row, whose score is NaN if there is none."""
        shortfalls = np.zeros(len(self._best))
        shortfalls[self._rows] = self._shortfalls(self._rows, scores)
        is_given = np.isfinite(shortfalls[self._rows])
        rows = self._rows[is_given]
        chunk = self._loosened(shortfalls + PRECISION / 2 * abs(self._own))
        instances = Schedule(chunk).instances(
            chunk.limits, rows, np.zeros(len(shortfalls)), np.zeros(len(rows))
        )
        verdicts = check(chunk.problem, instances, chunk.targets.take(rows), answers[is_given])
        fits = verdicts.obeys & verdicts.is_affordable
        self._keep(rows[fits], verdicts.answers[fits], verdicts.scores[fits])

    @np.errstate(invalid="ignore")  # where nothing is known yet, both ends are infinite
    def bisect(self) -> None:
        records, targets, best = self._records, self._chunk.targets, self._best
        ends = targets.lower[:, 0] - records.highest, records.lowest - targets.upper[:, 0]
        too_near, step = np.fmax.reduce([*ends, 0 * self._own]), PRECISION * self._own
        # With steps or trees, the best change is often known long before the interval closes.
        asks_if_best, is_gradual = best < self._own, np.zeros(len(best), bool)
        rows = self._rows[np.isfinite(self._own[self._rows]) & (self._own[self._rows] > 0)]
        # The search through `predict` has climbed as far as it can, where there is one edge.
        if self._chunk.problem.n_requirements == 1:
            is_band = np.isfinite(targets.upper - targets.lower)[rows, 0]
            rows = rows[is_band | (records.stop[rows] != Stop.NO_PROOFS)]
        self._chunk.clock.shorten(rows, MOST_SECONDS)
        for _ in range(MOST_TURNS):
            if len(rows := rows[best[rows] > too_near[rows] + 1.5 * step[rows]]) == 0:
                return
            trials = np.where(asks_if_best, best - step, (best + too_near) / 2)
            trials = np.where(best == np.inf, ANY_SHORTFALL * self._own, trials)
            found = Schedule(self._loosened(trials)).solve(rows)
            hits, misses = rows[found.cost[rows] < np.inf], rows[found.cost[rows] == np.inf]
            self._keep(hits, found.answer[hits], found.achieved[hits])
            too_near[misses] = np.where(best < np.inf, trials, np.inf)[misses]
            is_gradual[hits] |= (asks_if_best & (best > trials - step))[hits]
            asks_if_best = (found.cost == np.inf) & ~is_gradual

    def _loosened(self, by: Floats) -> Chunk:
        targets, by = self._chunk.targets, np.nan_to_num(by, posinf=0)[:, None]
        loosened = targets._replace(lower=targets.lower - by, upper=targets.upper + by)
        return replace(self._chunk, targets=loosened, confirm=None)

    def _shortfalls(self, rows: Ints, scores: Floats) -> Floats:
        return -depth_in(self._chunk.targets.take(rows), scores).min(axis=1)

    def _keep(self, rows: Ints, answers: Floats, scores: Floats) -> None:
        shortfalls = self._shortfalls(rows, scores)
        is_nearer = shortfalls < self._best[rows]
        rows, records = rows[is_nearer], self._records
        records.answer[rows], records.achieved[rows] = answers[is_nearer], scores[is_nearer]
        records.nearest[rows], self._best[rows] = scores[is_nearer, 0], shortfalls[is_nearer]
