"""The fitness as it is published, in plain NumPy, one candidate at a time."""

import numpy as np


def plain_scores(log_likelihood, weights):
    """Summed column by column, so that equal rows tie."""
    scores = np.zeros(len(log_likelihood))
    for column, weight in zip(log_likelihood.T, weights, strict=True):
        scores -= weight * column
    return scores


def plain_fitness(log_likelihood, weights, tau, score=plain_scores):
    weights = np.asarray(weights) / np.sum(weights)
    scores = score(log_likelihood, weights)
    scores = (scores - scores.mean()) / (scores.std() + 1e-8)
    flagged = scores > np.percentile(scores, 100 - tau)
    count = flagged.sum()
    if count == 0 or count >= len(scores) / 2:
        return 0.0
    neighbours = (max(1, tau - 0.5), min(10, tau + 0.5))
    counts = [count, *((scores > np.percentile(scores, 100 - t)).sum() for t in neighbours)]
    robustness = min(1, np.exp(-5 * np.std(counts) / np.mean(counts)))
    return 100 * (
        0.45 * separation(scores[flagged], scores[~flagged])
        + 0.25 * rate(100 * count / len(scores))
        + 0.20 * robustness
        + 0.10 * diversity(weights)
    )


def separation(flagged, others):
    if min(len(flagged), len(others)) < 2:
        return 0.0
    squares = (len(flagged) - 1) * flagged.var(ddof=1) + (len(others) - 1) * others.var(ddof=1)
    pooled = np.sqrt(squares / (len(flagged) + len(others) - 2))
    d = (flagged.mean() - others.mean()) / pooled if pooled else np.inf
    return min(1, d / 2 + 0.1) if d > 1.5 else min(1, d / 2)


def rate(percent):
    def bell(centre, width):
        return np.exp(-(((percent - centre) / width) ** 2) / 2)

    return max(bell(4, 1), 0.8 * bell(1.5, 0.5), 0.6 * bell(7, 1.5))


def diversity(weights):
    if len(weights) == 1:
        return 1.0
    entropy = -np.sum(weights * np.log(weights + 1e-8)) / np.log(len(weights))
    return min(1, entropy + 0.1) if 3 <= np.sum(weights > 0.05) <= 0.7 * len(weights) else entropy
