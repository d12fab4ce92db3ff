"""Average precision of weighted scores on labelled rows, as an objective for the search."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import inline_ir, kernel
from optworkers._jit.simd import aligned_empty
from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.objectives.tiles import (
    LANES,
    RowTiles,
    pass_seconds,
    read_only,
    score_tiles,
    scores_of,
    shuffled,
    tile,
)
from optworkers.anomaly.optimizers.space import Space

# Beyond these the objective is estimated from a sample: more rows no longer move the weights.
MOST_ANOMALIES = 1024
MOST_NORMALS = 8192
_POWER = 3  # labels often single out a few groups, and cubes let the search silence the rest
_DAMPING = 0.3
_BLOCK_CELLS = 100_000


class _Rows(NamedTuple):
    anomalies: RowTiles
    normals: RowTiles
    sample_weights: Floats  # how many false alerts each normal row counts as
    pseudo_count: float  # of false alerts above every row


class AveragePrecision:
    """The objective for these anomalous and normal rows of a matrix, all of them finite.

    It is damped by a pseudo-count of false alerts, which is greater if the anomalies are few.
    Otherwise a search gains most by lifting two or three of them to the very top, which is luck.
    """

    outcome_names: tuple[str, ...] = ("damped_average_precision",)

    def __init__(
        self, log_likelihood: Floats, anomalies: Ints, normals: Ints, suspicion: Floats
    ) -> None:
        self.space = Space(log_likelihood.shape[1], has_tau=False, power=_POWER)
        sampled_anomalies = shuffled(anomalies)[:MOST_ANOMALIES]
        sampled_normals, sample_weights = _sample_normals(normals, suspicion)
        sampled_share = len(sampled_anomalies) / len(anomalies)
        self._rows = _Rows(
            anomalies=tile(log_likelihood, sampled_anomalies),
            normals=tile(log_likelihood, sampled_normals),
            sample_weights=read_only(sample_weights * sampled_share),
            pseudo_count=_DAMPING * len(normals) / len(anomalies) * sampled_share,
        )
        self.seconds_per_candidate = precision_seconds(len(normals), self.space.groups)

    def outcomes(self, candidates: Floats) -> Floats:
        values = np.empty(len(candidates))
        _average_precisions(self._rows, self.space.weights(candidates), values)
        return values[:, None]


def precision_seconds(rows: int, groups: int) -> float:
    """A rough guess at the time for one candidate."""
    return pass_seconds(min(rows, MOST_NORMALS), groups + 100)


def suspicion_of(log_likelihood: Floats, normals: Ints) -> Floats:
    """How high some weighting could rank each row: by its worst group, or by its total."""
    sample = log_likelihood[normals[:MOST_NORMALS]]
    mean, sd = sample.mean(axis=0), np.maximum(sample.std(axis=0), 1e-12)
    blocks = np.array_split(log_likelihood, 1 + log_likelihood.size // _BLOCK_CELLS)
    worst = np.concatenate([((mean - block) / sd).max(axis=1, initial=0) for block in blocks])
    totals = scores_of(log_likelihood, np.ones(len(mean))) + mean.sum()
    return np.maximum(worst, totals / max(sample.sum(axis=1).std(), 1e-12))


def _sample_normals(normals: Ints, suspicion: Floats) -> tuple[Ints, Floats]:
    """Normal rows, and how many each stands for. The most suspicious decide, so all those stay."""
    if len(normals) <= MOST_NORMALS:
        return normals, np.ones(len(normals))
    half = MOST_NORMALS // 2
    is_suspect = np.zeros(len(normals), bool)
    is_suspect[np.argpartition(-suspicion[normals], half)[:half]] = True
    others = normals[~is_suspect]
    rows = np.concatenate([normals[is_suspect], shuffled(others)[:half]])
    return rows, np.repeat([1, len(others) / half], half)


@kernel
def _average_precisions(rows: _Rows, weights: Floats, values: Floats) -> None:
    anomalies, normals = rows.anomalies, rows.normals
    anomaly_scores = aligned_empty(len(anomalies.values) * LANES)
    normal_scores = aligned_empty(len(normals.values) * LANES)
    for candidate in range(len(weights)):
        score_tiles(anomalies.values, weights[candidate], anomaly_scores)
        score_tiles(normals.values, weights[candidate], normal_scores)
        ranked = anomaly_scores[: anomalies.rows]
        ranked.sort()
        values[candidate] = _mean_precision(ranked, normal_scores, rows)


@kernel
def _mean_precision(ranked: Floats, normal_scores: Floats, rows: _Rows) -> float:
    """Average precision, given the anomalies' scores in rising order."""
    reaching = np.zeros(len(ranked))  # normal rows that reach this anomaly, and no higher one
    sample_weights = rows.sample_weights
    for row in range(len(sample_weights)):
        if normal_scores[row] >= ranked[0]:
            reaching[_last_reached(ranked, normal_scores[row])] += sample_weights[row]
    total, false_alerts, tied = 0.0, rows.pseudo_count, 0
    for position in range(len(ranked) - 1, -1, -1):
        false_alerts += reaching[position]
        tied += 1
        if position == 0 or ranked[position - 1] < ranked[position]:
            hits = len(ranked) - position
            total += tied * hits / (hits + false_alerts)
            tied = 0
    return total / len(ranked)


@inline_ir
def _last_reached(ranked: Floats, score: float) -> int:
    """A binary search with no branch to mispredict."""
    position, span = 0, len(ranked)
    while span > 1:
        half = span // 2
        position += half * (ranked[position + half] <= score)
        span -= half
    return position
