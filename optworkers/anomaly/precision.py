"""Average precision of weighted scores on labelled rows, as an objective for the search."""

import numpy as np

from optworkers.anomaly.search.space import Space, normalised
from optworkers.anomaly.tiles import (
    TILE_ROWS,
    Tiles,
    aligned_empty,
    pass_seconds,
    read_only,
    score_tiles,
    scores_of,
    shuffled,
    tile,
)
from optworkers.arrays import Flags, Floats, Ints
from optworkers.compiled import kernel

# Beyond these the objective is estimated from a sample: more rows no longer move the weights.
MOST_ANOMALIES = 2048
MOST_NORMALS = 16_384


class AveragePrecision:
    """The objective for these anomalous and normal rows of a matrix, all of them finite."""

    outcome_names: tuple[str, ...] = ("average_precision",)

    def __init__(self, log_likelihood: Floats, anomalies: Ints, normals: Ints) -> None:
        self.space = Space(log_likelihood.shape[1], has_tau=False)
        sampled_anomalies = shuffled(anomalies)[:MOST_ANOMALIES]
        sampled_normals, stands_for = _sample_normals(log_likelihood, normals)
        self._anomalies = tile(log_likelihood, sampled_anomalies)
        self._normals = tile(log_likelihood, sampled_normals)
        self._stands_for = read_only(stands_for * len(sampled_anomalies) / len(anomalies))
        self.seconds_per_candidate = precision_seconds(len(normals), self.space.groups)

    def outcomes(self, candidates: Floats) -> Floats:
        values = np.empty(len(candidates))
        weights = normalised(candidates)
        _average_precisions(self._anomalies, self._normals, self._stands_for, weights, values)
        return values[:, None]


def precision_seconds(rows: int, groups: int) -> float:
    """A rough guess at the time for one candidate."""
    return pass_seconds(min(rows, MOST_NORMALS), groups + 100)


def average_precision(scores: Floats, is_anomaly: Flags) -> float:
    """The mean, over anomalies, of the share of anomalies among the rows that score as high."""
    anomalies, everyone = np.sort(scores[is_anomaly]), np.sort(scores)
    hits = len(anomalies) - np.searchsorted(anomalies, anomalies)
    return float(np.mean(hits / (len(everyone) - np.searchsorted(everyone, anomalies))))


def _sample_normals(log_likelihood: Floats, normals: Ints) -> tuple[Ints, Floats]:
    """Normal rows, and how many each stands for. The most suspicious decide, so all those stay."""
    if len(normals) <= MOST_NORMALS:
        return normals, np.ones(len(normals))
    half = MOST_NORMALS // 2
    suspicion = scores_of(log_likelihood, np.ones(log_likelihood.shape[1]))[normals]
    is_suspect = np.zeros(len(normals), bool)
    is_suspect[np.argpartition(-suspicion, half)[:half]] = True
    others = normals[~is_suspect]
    rows = np.concatenate([normals[is_suspect], shuffled(others)[:half]])
    return rows, np.repeat([1, len(others) / half], half)


@kernel
def _average_precisions(
    anomalies: Tiles, normals: Tiles, stands_for: Floats, weights: Floats, values: Floats
) -> None:
    anomaly_scores = aligned_empty(len(anomalies.values) * TILE_ROWS)
    normal_scores = aligned_empty(len(normals.values) * TILE_ROWS)
    for candidate in range(len(weights)):
        score_tiles(anomalies.values, weights[candidate], anomaly_scores)
        score_tiles(normals.values, weights[candidate], normal_scores)
        ranked = anomaly_scores[: anomalies.rows]
        ranked.sort()
        values[candidate] = _mean_precision(ranked, normal_scores, stands_for)


@kernel
def _mean_precision(ranked: Floats, normal_scores: Floats, stands_for: Floats) -> float:
    """Average precision, given the anomalies' scores in rising order."""
    reaching = np.zeros(len(ranked))  # normal rows that reach this anomaly, and no higher one
    for row in range(len(stands_for)):
        if normal_scores[row] >= ranked[0]:
            reaching[_last_reached(ranked, normal_scores[row])] += stands_for[row]
    total = false_alerts = 0.0
    tied = 0
    for position in range(len(ranked) - 1, -1, -1):
        false_alerts += reaching[position]
        tied += 1
        if position == 0 or ranked[position - 1] < ranked[position]:
            hits = len(ranked) - position
            total += tied * hits / (hits + false_alerts)
            tied = 0
    return total / len(ranked)


@kernel(inline="always")
def _last_reached(ranked: Floats, score: float) -> int:
    """A binary search with no branch to mispredict."""
    position, span = 0, len(ranked)
    while span > 1:
        half = span // 2
        position += half * (ranked[position + half] <= score)
        span -= half
    return position
