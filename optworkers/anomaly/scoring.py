"""Scores, thresholds and reasons, the same for the tuning rows and for new ones."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import kernel
from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.detector import Detector, Weighting
from optworkers.anomaly.likelihood.table_model import NEIGHBOURS, Terms
from optworkers.anomaly.objectives.tiles import IMPOSSIBLE, scores_of


class Reasons(NamedTuple):
    """For each row, the groups that raise its score most, greatest first."""

    groups: Ints  # one row for each; -1 where fewer groups raise it
    shares: Floats  # of all that its groups raise it by


def standard_scores(weighting: Weighting, log_likelihood: Floats) -> Floats:
    weighted = scores_of(log_likelihood, np.array(weighting.weights))
    return (weighted - weighting.mean) / weighting.scale


def threshold_for(scores: Floats, percent: float) -> float:
    """The percentile that this percentage of scores exceed. Infinite scores always do."""
    greatest = scores.max(where=scores < np.inf, initial=scores.min())
    return float(np.percentile(np.minimum(scores, greatest), 100 - percent))


def rises(detector: Detector, terms: Terms) -> Floats:
    """What each group adds to each row's score, above its median.

    The two terms that span columns pass theirs on to the columns behind them.
    """
    weights = np.array(detector.weights) / detector.scale
    found = (np.array(detector.usual) - terms.matrix) * weights
    found[terms.matrix <= IMPOSSIBLE] = -IMPOSSIBLE
    if (models := detector.models) is None:
        return found
    if terms.risks is not None:
        found[:, -1] = 0
        for curve, risks in zip(models.risk, terms.risks.T, strict=True):
            found[:, detector.groups.index(curve.term)] += weights[-1] * risks
    if models.neighbours and terms.farthest is not None:
        rows, distance = np.arange(len(found)), detector.groups.index(NEIGHBOURS)
        places = models.places()
        first, last = np.array([places[axis.name] for axis in models.neighbours.axes]).T
        first, last = first[terms.farthest], last[terms.farthest]
        credited = np.where(found[rows, last] > found[rows, first], last, first)
        found[rows, credited] += np.maximum(found[:, distance], 0)
        found[:, distance] = 0
    return found


def reasons(rises: Floats, most: int) -> Reasons:
    shape = (len(rises), most)
    found = Reasons(np.full(shape, -1), np.zeros(shape))
    _find_reasons(np.ascontiguousarray(rises), found.groups, found.shares)
    return found


@kernel
def _find_reasons(all_rises: Floats, groups: Ints, shares: Floats) -> None:
    rises = np.empty(all_rises.shape[1])
    for row in range(len(all_rises)):
        total = 0.0
        for group in range(len(rises)):
            rises[group] = all_rises[row, group]
            total += max(rises[group], 0.0)
        for place in range(groups.shape[1]):
            leader, greatest = -1, 0.0
            for group in range(len(rises)):
                leader = group if rises[group] > greatest else leader
                greatest = max(greatest, rises[group])
            if leader < 0:
                break
            groups[row, place], shares[row, place] = leader, greatest / total
            rises[leader] = 0.0
