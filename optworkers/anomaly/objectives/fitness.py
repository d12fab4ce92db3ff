"""The published fitness of weights and an alert percentage, for a whole population at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.objectives.pruning_index import build_index
from optworkers.anomaly.objectives.tail import Ranks, Tails, measure_tails
from optworkers.anomaly.objectives.tiles import IMPOSSIBLE, LARGEST, is_impossible, pass_seconds
from optworkers.anomaly.optimizers.space import Space
from optworkers.errors import InputError
from optworkers.io.frames import as_doubles

TIE = 1e-3  # values of F this close count as equal


class Components(NamedTuple):
    """The fitness F, from 0 to 100, and its four parts, from 0 to 1; one value a candidate."""

    fitness: Floats
    separation: Floats
    rate: Floats
    robustness: Floats
    diversity: Floats
    flagged: Ints


class Fitness:
    """Evaluates candidates on one N x K matrix of log-likelihoods.

    A row that holds minus infinity is always flagged, and stays out of means and variances.
    """

    outcome_names: tuple[str, ...] = Components._fields

    def __init__(self, log_likelihood: ArrayLike) -> None:
        matrix = checked_matrix(log_likelihood)
        self.rows, self.groups = matrix.shape
        self.space = Space(self.groups, has_tau=True)
        self.seconds_per_candidate = pass_seconds(self.rows, self.groups)
        has_impossible = matrix.min() <= IMPOSSIBLE
        finite = np.flatnonzero(~is_impossible(matrix)) if has_impossible else np.arange(self.rows)
        if not len(finite):
            raise InputError("Every row holds minus infinity, so no row stands out.")
        self._matrix = build_index(matrix, finite)

    def __call__(self, weights: ArrayLike, tau: ArrayLike) -> Floats:
        """F for weights (P, K) and alert percentages (P,). Either may be one for all."""
        fitness = self.components(weights, tau).fitness
        return fitness[0] if np.ndim(weights) == 1 and np.ndim(tau) == 0 else fitness

    def components(self, weights: ArrayLike, tau: ArrayLike) -> Components:
        """F with its parts and the number of flagged rows."""
        weights, tau = self._checked_candidates(weights, tau)
        return self._combine(weights, self._tails(weights, tau))

    def tie_bonus(self, weights: Floats, tau: float) -> float:
        """How much of one candidate's F it owes to tied scores at the three percentiles."""
        population, taus = self._checked_candidates(weights, tau)
        tails = self._tails(population, taus)
        untied = tails._replace(counts=percentile_ranks(self.rows, taus).above)
        with_ties, without = (self._combine(population, each).fitness for each in (tails, untied))
        return float(with_ties[0] - without[0])

    def outcomes(self, candidates: Floats) -> Floats:
        """The components of candidates `[weights..., tau]`, side by side."""
        return np.column_stack(self.components(candidates[:, :-1], candidates[:, -1]))

    def _combine(self, weights: Floats, tails: Tails) -> Components:
        flagged = tails.counts[:, 1]
        separation, rate = _separation(tails.cohens_d), _rate(100 * flagged / self.rows)
        robustness, diversity = _robustness(tails.counts), _diversity(weights)
        fitness = 100 * (0.45 * separation + 0.25 * rate + 0.20 * robustness + 0.10 * diversity)
        fitness[(flagged == 0) | (2 * flagged >= self.rows)] = 0
        return Components(fitness, separation, rate, robustness, diversity, flagged)

    def _tails(self, weights: Floats, tau: Floats) -> Tails:
        if not len(tau):
            return Tails(np.empty((0, 3), np.int64), np.empty(0))
        impossible = self.rows - self._matrix.rows
        above, fraction = percentile_ranks(self.rows, tau)
        ranks = Ranks(np.maximum(above - impossible, 0), fraction)
        counts, cohens_d = measure_tails(self._matrix, weights, ranks)
        return Tails(counts + impossible, cohens_d)

    def _checked_candidates(self, weights: ArrayLike, tau: ArrayLike) -> tuple[Floats, Floats]:
        weights = np.array(as_doubles(weights, "weights"), ndmin=2)
        tau = np.atleast_1d(as_doubles(tau, "tau"))
        if weights.ndim != 2 or weights.shape[1] != self.groups:
            raise InputError(f"weights must have shape (P, {self.groups}), not {weights.shape}.")
        if tau.ndim != 1 or (len(tau) != len(weights) and 1 not in (len(tau), len(weights))):
            raise InputError(f"tau must have shape ({len(weights)},), not {tau.shape}.")
        totals = weights.sum(axis=1, keepdims=True)
        if not ((weights >= 0).all() and ((totals > 0) & (totals < np.inf)).all()):
            raise InputError("weights must be finite, not negative, and not all zero.")
        if not ((tau >= 0) & (tau <= 100)).all():
            raise InputError("tau is a percentage: it must lie between 0 and 100.")
        weights /= totals
        if len(weights) == 1:
            return weights.repeat(len(tau), axis=0), tau
        return weights, np.broadcast_to(tau, len(weights))


def percentile_ranks(rows: int, tau: Floats) -> Ranks:
    """Where NumPy puts the three percentiles of each tau. Without ties, `above` rows pass each."""
    taus = np.column_stack([np.maximum(1, tau - 0.5), tau, np.minimum(10, tau + 0.5)])
    position = (rows - 1) * ((100 - taus) / 100)
    lower = np.floor(position)
    return Ranks(rows - 1 - lower.astype(np.int64), position - lower)


def checked_matrix(log_likelihood: ArrayLike) -> Floats:
    matrix = as_doubles(log_likelihood, "log_likelihood")
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise InputError(f"The log-likelihoods must be an N x K matrix, not {matrix.shape}.")
    require_log_likelihoods(matrix)
    return matrix


def require_log_likelihoods(matrix: Floats) -> None:
    if not matrix.max(initial=0) < LARGEST:
        row, column = np.argwhere(~(matrix < LARGEST))[0]
        raise InputError(
            f"The log-likelihood in row {row}, column {column} is {matrix[row, column]}. "
            "Drop such rows; only minus infinity has a meaning."
        )


def _separation(cohens_d: Floats) -> Floats:
    return np.minimum(1, cohens_d / 2 + 0.1 * (cohens_d > 1.5))


def _rate(percent: Floats) -> Floats:
    heights, centres, widths = np.array([[1, 0.8, 0.6], [4, 1.5, 7], [1, 0.5, 1.5]])[:, :, None]
    return (heights * np.exp(-0.5 * ((percent - centres) / widths) ** 2)).max(axis=0)


def _robustness(counts: Ints) -> Floats:
    mean = counts.sum(axis=1) / 3
    sd = np.sqrt(((counts - mean[:, None]) ** 2).sum(axis=1) / 3)
    return np.exp(-5 * sd / np.maximum(mean, 1 / 3)) * (mean > 0)


def _diversity(weights: Floats) -> Floats:
    groups = weights.shape[1]
    if groups == 1:  # the only weighting is also the most even one
        return np.ones(len(weights))
    entropy = -(weights * np.log(weights + 1e-8)).sum(axis=1) / np.log(groups)
    large = (weights > 0.05).sum(axis=1)
    return np.where((large >= 3) & (large <= 0.7 * groups), np.minimum(1, entropy + 0.1), entropy)
