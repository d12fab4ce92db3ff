"""For rows without an answer, finds the allowed change that comes nearest to the target.

It bisects on how far the target is loosened, so every search serves, for every kind of target.
A shortfall is how far the worst score lies outside its interval.
"""

from dataclasses import replace

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.problem.solution import Solutions, Stop
from optworkers.counterfactual.solvers.acceptance import budgets, check, depth_in
from optworkers.counterfactual.solvers.schedule import Chunk, Schedule

MOST_SECONDS = 0.25  # for a row, since this is no answer
PRECISION = 1e-3  # as a share of the way between the row and its target's edge
MOST_TURNS = 14
ANY_SHORTFALL = 1e6  # times that precision, for a row that must move to meet the rules at all


class NearestChanges:
    """Keeps the nearest change so far in the `answer`, `achieved` and `nearest` of the records."""

    def __init__(self, chunk: Chunk, records: Solutions) -> None:
        self._chunk, self._records = chunk, records
        limits, targets = chunk.limits, chunk.targets
        self._own = self._shortfalls(targets.scores)
        self._precision = np.maximum(PRECISION * abs(self._own), targets.margin.max(axis=1))
        self._best = np.full(len(self._own), np.inf)
        self._is_settled = np.zeros(len(self._own), bool)
        self._keep(chunk.problem.space.allows(limits, limits.rows), limits.rows, targets.scores)

    def consider(self, answers: Floats, scores: Floats, is_thorough: bool) -> None:
        """A change for each row, whose score is NaN if there is none."""
        space, limits = self._chunk.problem.space, self._chunk.limits
        answers = space.snap(limits.rows, np.where(np.isnan(scores[:, :1]), limits.rows, answers))
        is_affordable = space.cost(limits, answers) <= budgets(limits)
        is_allowed = space.allows(limits, answers) & is_affordable
        self._keep(is_allowed, answers, scores)
        if is_thorough:  # unless it has stepped over a band, or has left vast bounds unsearched
            is_short = self._sides(scores) == self._sides(self._chunk.targets.scores)
            is_vast = self._chunk.staging.trusted_box()[1]
            self._is_settled = is_allowed & is_short & ~is_vast & ~np.isnan(scores[:, 0])

    def round_off(self) -> None:
        """Give each change the short numbers of an answer, where it stays as near."""
        chunk = self._loosened(self._best + self._precision + self._chunk.targets.margin.max(1))
        instances = Schedule(chunk).whole(chunk.limits)
        verdicts = check(chunk.problem, instances, chunk.targets, self._records.answer)
        is_as_near = verdicts.holds & verdicts.is_affordable
        self._best[is_as_near] = np.inf
        self._keep(is_as_near, verdicts.answers, verdicts.scores)

    @np.errstate(invalid="ignore")  # where nothing is known yet, both ends are infinite
    def bisect(self) -> None:
        records, targets = self._records, self._chunk.targets
        best, precision = self._best, self._precision
        ends = targets.lower[:, 0] - records.highest, records.lowest - targets.upper[:, 0]
        too_near = np.fmax(np.fmax(*ends), 0)  # no change has a smaller shortfall
        is_open = np.isfinite(precision) & ~self._is_settled
        # The search through `predict` has climbed as far as it can, where there is one edge.
        if self._chunk.problem.n_requirements == 1:
            is_band = np.isfinite(targets.upper - targets.lower)[:, 0]
            is_open &= is_band | (records.stop != Stop.NO_PROOFS)
        # With steps or trees, the best change is often known long before the interval closes. So a
        # miss is followed by a trial just short of it, until one finds a change that is gradual.
        tests_best, is_gradual = best < self._own, np.zeros(len(best), bool)
        self._chunk.clock.shorten(MOST_SECONDS)
        for _ in range(MOST_TURNS):
            is_open &= best > too_near + 1.5 * precision
            if not is_open.any():
                return
            trials = np.where(tests_best, best - precision, (best + too_near) / 2)
            trials = np.where(best == np.inf, ANY_SHORTFALL * precision, trials)
            found = Schedule(self._loosened(trials), as_written=True).solve(np.flatnonzero(is_open))
            is_hit = (found.cost < np.inf) & (found.cost <= budgets(self._chunk.limits))
            self._keep(is_hit, found.answer, found.achieved)
            too_near = np.where(is_hit, too_near, np.where(best < np.inf, trials, np.inf))
            is_gradual |= is_hit & tests_best & (best > trials - precision)
            tests_best = ~is_hit & ~is_gradual

    def _loosened(self, by: Floats) -> Chunk:
        targets, by = self._chunk.targets, np.nan_to_num(by, posinf=0)[:, None]
        loosened = targets._replace(lower=targets.lower - by, upper=targets.upper + by)
        return replace(self._chunk, targets=loosened)

    def _sides(self, scores: Floats) -> Flags:
        return scores[:, 0] < self._chunk.targets.lower[:, 0]

    def _shortfalls(self, scores: Floats) -> Floats:
        return -depth_in(self._chunk.targets, scores).min(axis=1)

    def _keep(self, is_allowed: Flags, answers: Floats, scores: Floats) -> None:
        shortfalls, records = self._shortfalls(scores), self._records
        at = np.flatnonzero(is_allowed & (shortfalls < self._best))
        records.answer[at], records.achieved[at] = answers[at], scores[at]
        records.nearest[at], self._best[at] = scores[at, 0], shortfalls[at]
