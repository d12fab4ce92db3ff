"""Guesses which two columns each column may be a formula of, since triples are too many to try.

A sum is linear in the values, a product in their logarithms, and most else nearly so in their
ranks. In each of those views, the first operand is a column that correlates with the target, and
the second one that explains what the first leaves over.
"""

from itertools import combinations

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints

MOST_CORRELATED, MOST_PARTIALLY_CORRELATED, SECOND_OPERANDS = 3, 2, 2
CLOSEST_COLUMNS = 8  # all pairs of these are tried as well
RIDGE = 1e-4
LARGEST = 1e50  # whose square is still far from overflow
# A target is passed over unless two columns explain this share of its variance in some view.
LEAST_EXPLAINED = 0.05


def likely_operands(columns: Floats) -> dict[int, Ints]:
    """Pairs of other columns, for each column that depends on any."""
    count = len(columns)
    with np.errstate(divide="ignore"):
        logarithms = np.log(np.abs(columns))
    ranks = np.array([_ranks(column) for column in columns])
    pairs, closeness, explained = [], np.zeros((count, count)), np.zeros(count)
    for view in (columns, logarithms, ranks):
        is_known = np.isfinite(view)
        values = _standardized(view, is_known)
        correlations = values @ values.T
        precision = np.linalg.inv(correlations + RIDGE * np.eye(count))
        partial = np.abs(precision) / np.sqrt(np.outer(np.diag(precision), np.diag(precision)))
        closeness = np.maximum(closeness, np.maximum(np.abs(correlations), partial))
        firsts = _largest(np.abs(correlations), MOST_CORRELATED)
        for first in (*firsts, *_largest(partial, MOST_PARTIALLY_CORRELATED)):
            gains = (_left_over(values, is_known, first) @ values.T) ** 2
            gains /= np.maximum(1 - correlations[first] ** 2, 1e-9)
            gains[np.arange(count), first] = gains[np.diag_indices(count)] = 0
            shares = correlations[np.arange(count), first] ** 2 + gains.max(axis=1)
            explained = np.maximum(explained, shares)
            pairs += [(first, second) for second in _largest(gains, SECOND_OPERANDS)]
    pairs += combinations(_largest(closeness, CLOSEST_COLUMNS), 2)
    by_target = np.sort(np.array(pairs).transpose(2, 0, 1))
    is_open = (explained >= LEAST_EXPLAINED) | (count <= 2 * CLOSEST_COLUMNS)
    return {at: np.unique(by_target[at], axis=0) for at in np.flatnonzero(is_open).tolist()}


def _ranks(column: Floats) -> Floats:
    _, place, counts = np.unique(column, return_inverse=True, return_counts=True)
    return np.where(np.isnan(column), np.nan, (np.cumsum(counts) - counts / 2)[place])


def _standardized(view: Floats, is_known: Flags) -> Floats:
    """Each line with mean 0 and length 1, and 0 where it is not known."""
    values = _centred(np.where(is_known, np.clip(view, -LARGEST, LARGEST), 0), is_known)
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-150)


def _centred(values: Floats, is_known: Flags) -> Floats:
    means = values.sum(axis=1) / np.maximum(is_known.sum(axis=1), 1)
    return (values - means[:, None]) * is_known


def _left_over(values: Floats, is_known: Flags, first: Ints) -> Floats:
    """Each line's residual from its first operand, over the rows that have both."""
    targets, operands = values, values[first]
    if not is_known.all():
        both = is_known & is_known[first]
        targets, operands = _centred(targets * both, both), _centred(operands * both, both)
    slopes = np.vecdot(targets, operands) / np.maximum(np.vecdot(operands, operands), 1e-150)
    return targets - slopes[:, None] * operands


def _largest(scores: Floats, count: int) -> Ints:
    """For each line, the other lines with the highest scores, as a (count, lines) array."""
    count = min(count, len(scores) - 1)
    others = np.where(np.eye(len(scores), dtype=bool), np.inf, -scores)
    return np.argpartition(others, count - 1, axis=1)[:, :count].T
