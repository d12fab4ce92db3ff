"""Tunes on known anomalies, and measures the result on labels that the search did not see."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.anomaly.detector import HeldOut
from optworkers.anomaly.objectives.metrics import average_precision, count_reaching
from optworkers.anomaly.objectives.precision import AveragePrecision, suspicion_of
from optworkers.anomaly.objectives.tiles import scores_of, shuffled
from optworkers.anomaly.optimizers.restart import Restart
from optworkers.anomaly.optimizers.space import towards_equal

FEWEST_LABELS = 3  # of each class, to tune on them at all
FEWEST_LABELS_FOR_TAU = 20
MOST_FOLDS = 5
_INCIDENTS_APART = 1.5  # times the lower quartile of the gaps between anomalies
_HIGHEST_TAU = 99.0
_HALF_TRUST_LABELS = 2  # with this many, the tuned weights and equal weights count alike


class Labels:
    """The labelled rows, dealt into folds.

    `labels` holds 1, 0 or NaN for unknown. Unknown rows count as normal only if no row is 0.
    """

    def __init__(self, labels: Floats, rankable: Flags | bool = True) -> None:
        self.unknown_as_normal = not (labels == 0).any()
        is_normal = labels != 1 if self.unknown_as_normal else labels == 0
        self.anomalies = shuffled(np.flatnonzero((labels == 1) & rankable))
        self.normals = shuffled(np.flatnonzero(is_normal & rankable))
        self.scarcer = min(len(self.anomalies), len(self.normals))
        self.rows = len(labels)

    @cached_property
    def fold_of(self) -> Ints:
        """Each labelled row's fold: a stretch of rows, which ends between two incidents if it can.

        Neighbouring rows are alike, so on both sides of a fold they would give each other away.
        """
        anomalies, normals = np.sort(self.anomalies), np.sort(self.normals)
        gaps, count = np.diff(anomalies), min(MOST_FOLDS, self.scarcer)
        # Folds would ideally hold as many anomalies each. Each cut moves to the widest gap nearby.
        ranks = np.arange(1, len(anomalies))
        nearest_cut = np.round(ranks * count / len(anomalies)).clip(1, count - 1)
        cuts = np.array([np.argmax(gaps * (nearest_cut == cut)) for cut in range(1, count)])
        cuts = cuts[gaps[cuts] > _INCIDENTS_APART * np.quantile(gaps, 0.25)]
        if not len(cuts):  # one incident, or rows that are sorted by label
            cuts = np.arange(1, count) * len(anomalies) // count - 1
        folds = np.searchsorted(anomalies[cuts] + gaps[cuts] / 2, np.arange(self.rows))
        if not np.bincount(folds[normals], minlength=len(cuts) + 1).all():  # each needs normal rows
            folds[normals] = np.arange(len(normals)) * (len(cuts) + 1) // len(normals)
        return folds

    @property
    def are_sorted(self) -> bool:
        """Whether all anomalies come before all normal rows, or after them."""
        anomalies, normals = self.anomalies, self.normals
        return bool(anomalies.min() > normals.max() or normals.min() > anomalies.max())

    @property
    def folds(self) -> int:
        return int(self.fold_of[self.anomalies].max()) + 1

    def objectives(self, matrix: Floats, left_out: Iterable[int | None]) -> list[AveragePrecision]:
        """One without each of these folds."""
        suspicion, classes = suspicion_of(matrix, self.normals), (self.anomalies, self.normals)
        subsets = ([rows[self.fold_of[rows] != fold] for rows in classes] for fold in left_out)
        return [
            AveragePrecision(matrix, anomalies, normals, suspicion)
            for anomalies, normals in subsets
        ]

    def weights(self, restarts: list[Restart], objective: int = 0) -> Floats:
        """The mean of an objective's winners, nearer to equal weights the fewer the labels."""
        its_restarts = [each for each in restarts if each.plan.objective == objective]
        winners = [each.space.weights(each.best()[0]) for each in its_restarts]
        trust = self.scarcer / (self.scarcer + _HALF_TRUST_LABELS)
        return towards_equal(np.mean(winners, axis=0), trust)


class CrossValidation:
    """Each labelled row's percentile rank under weights that were tuned without it.

    That is the percentage of all rows that score as high, which folds can be compared by.
    `baseline` are the weights to compare with, which owe nothing to labels.
    """

    def __init__(
        self, log_likelihood: Floats, labels: Labels, restarts: list[Restart], baseline: Floats
    ) -> None:
        self._labels = labels
        classes = (labels.anomalies, labels.normals)
        ranks: tuple[list[Floats], ...] = ([], [])
        for fold in range(labels.folds):
            scores = scores_of(log_likelihood, labels.weights(restarts, fold + 1))
            for rows, found in zip(classes, ranks, strict=True):
                its_scores = np.sort(scores[rows[labels.fold_of[rows] == fold]])
                found.append(100 * count_reaching(scores, its_scores) / len(scores))
        self._anomalies, self._normals = (np.sort(np.concatenate(each)) for each in ranks)
        equal = scores_of(log_likelihood, baseline)
        self._equal_weights_precision = average_precision(*(equal[rows] for rows in classes))

    def best_tau(self) -> float:
        """The tau of greatest F1 score, at any size: halfway to the next normal row."""
        hits, alerts = self._hits_and_alerts(self._anomalies)
        best = self._anomalies[np.argmax(hits / (alerts + len(self._anomalies)))]
        next_normal = self._normals.min(where=self._normals > best, initial=100)
        return float(min((best + next_normal) / 2, _HIGHEST_TAU))

    def held_out(self, alert_percent: float) -> HeldOut:
        [hits], [alerts] = self._hits_and_alerts(np.array([alert_percent]))
        return HeldOut(
            anomalies=len(self._anomalies),
            normals=len(self._normals),
            unknown_as_normal=self._labels.unknown_as_normal,
            folds=self._labels.folds,
            average_precision=average_precision(-self._anomalies, -self._normals),
            equal_weights_average_precision=self._equal_weights_precision,
            precision=hits / max(1, alerts),
            recall=hits / len(self._anomalies),
        )

    def _hits_and_alerts(self, percents: Floats) -> tuple[Ints, Ints]:
        hits = np.searchsorted(self._anomalies, percents, side="right")
        return hits, hits + np.searchsorted(self._normals, percents, side="right")
