"""Judges a ranking against labels."""

import numpy as np

from optworkers._util.arrays import Floats, Ints


def average_precision(anomaly_scores: Floats, normal_scores: Floats) -> float:
    """The mean, over anomalies, of the share of anomalies among the rows that score as high."""
    thresholds = np.sort(anomaly_scores)
    hits = count_reaching(anomaly_scores, thresholds)
    return float(np.mean(hits / (hits + count_reaching(normal_scores, thresholds))))


def count_reaching(scores: Floats, thresholds: Floats) -> Ints:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)
