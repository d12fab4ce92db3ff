"""Tunes on known anomalies, and measures the result on labels that the search did not see."""

import numpy as np

from optworkers.anomaly.detector import HeldOut
from optworkers.anomaly.precision import AveragePrecision, average_precision
from optworkers.anomaly.search.restart import Restart
from optworkers.anomaly.search.space import TAU_RANGE, towards_equal
from optworkers.anomaly.tiles import is_impossible, scores_of, shuffled
from optworkers.arrays import Floats

FEWEST_LABELS = 3  # of each class, to tune on them at all
FEWEST_LABELS_FOR_TAU = 20
MOST_FOLDS = 5
_HALF_TRUST_LABELS = 2  # with this many, the tuned weights and equal weights count alike


class Labels:
    """The labelled rows of a matrix, dealt into folds.

    `labels` holds 1, 0 or NaN for unknown. Unknown rows count as normal only if no row is 0.
    """

    def __init__(self, log_likelihood: Floats, labels: Floats) -> None:
        self._matrix = log_likelihood
        self.unknown_as_normal = not (labels == 0).any()
        rankable = ~is_impossible(log_likelihood)  # no weights can move the others
        is_normal = labels != 1 if self.unknown_as_normal else labels == 0
        self.anomalies = shuffled(np.flatnonzero((labels == 1) & rankable))
        self.normals = shuffled(np.flatnonzero(is_normal & rankable))
        self.scarcer = min(len(self.anomalies), len(self.normals))
        self.folds = min(MOST_FOLDS, self.scarcer)

    def objectives(self) -> list[AveragePrecision]:
        """One on all labels, then one without each fold."""
        classes = (self.anomalies, self.normals)
        subsets = [
            [np.delete(rows, slice(fold, None, self.folds)) for rows in classes]
            for fold in range(self.folds)
        ]
        return [AveragePrecision(self._matrix, *subset) for subset in [classes, *subsets]]

    def weights(self, restarts: list[Restart], objective: int = 0) -> Floats:
        """The mean of an objective's winners, nearer to equal weights the fewer the labels."""
        its_restarts = [each for each in restarts if each.plan.objective == objective]
        winners = [each.space.weights(each.best()[0]) for each in its_restarts]
        trust = self.scarcer / (self.scarcer + _HALF_TRUST_LABELS)
        return towards_equal(np.mean(winners, axis=0), trust)


class CrossValidation:
    """Each labelled row's standing under weights that were tuned without it."""

    def __init__(self, log_likelihood: Floats, labels: Labels, restarts: list[Restart]) -> None:
        self._labels = labels
        rows = np.concatenate([labels.anomalies, labels.normals])
        self._is_anomaly = np.arange(len(rows)) < len(labels.anomalies)
        places = np.concatenate([np.arange(len(labels.anomalies)), np.arange(len(labels.normals))])
        # The percentage of all rows that score at least as high, which folds can be compared by.
        self._top_percent = np.empty(len(rows))
        for fold in range(labels.folds):
            held_out = places % labels.folds == fold
            scores = scores_of(log_likelihood, labels.weights(restarts, fold + 1))
            below = np.searchsorted(np.sort(scores), scores[rows[held_out]])
            self._top_percent[held_out] = 100 * (1 - below / len(scores))
        self._equal_scores = scores_of(log_likelihood, np.ones(log_likelihood.shape[1]))[rows]

    def best_tau(self) -> float:
        """The tau of greatest F1 score."""
        taus = np.linspace(*TAU_RANGE, 181)
        alerts = np.searchsorted(np.sort(self._top_percent), taus, side="right")
        hits = np.searchsorted(np.sort(self._top_percent[self._is_anomaly]), taus, side="right")
        return float(taus[np.argmax(hits / (alerts + len(self._labels.anomalies)))])

    def held_out(self, alert_percent: float) -> HeldOut:
        alerted = self._is_anomaly[self._top_percent <= alert_percent]
        return HeldOut(
            anomalies=len(self._labels.anomalies),
            normals=len(self._labels.normals),
            unknown_as_normal=self._labels.unknown_as_normal,
            folds=self._labels.folds,
            average_precision=average_precision(-self._top_percent, self._is_anomaly),
            equal_weights_average_precision=average_precision(self._equal_scores, self._is_anomaly),
            precision=alerted.sum() / max(1, len(alerted)),
            recall=alerted.sum() / len(self._labels.anomalies),
        )
