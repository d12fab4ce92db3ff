"""Tells alerts that stand out from those that are merely the highest of the ordinary rows.

In a smooth tail, the gap between neighbouring values, over the step in the logarithm of their
ranks, has about the same mean from one rank to the next. A break is a run of such gaps whose mean
is far greater than that of the gaps under it, and more so than chance would make it.
"""

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.anomaly.likelihood.table_model import EVIDENCE_BOOST, TableModel
from optworkers.anomaly.objectives.tiles import IMPOSSIBLE

# These trade false reports on clean tables against missed groups. Set on generated tables.
_LEAST_BREAK = 4.0  # times the gaps under it
_LEAST_EVIDENCE = 6.0  # a log-likelihood ratio, beyond what the number of tries explains
_LEAST_GAP = 0.7  # of the way from the median to the highest 4%: smaller gaps count as this
_FOLLOWING = (3, 30)  # the fewest gaps to compare with, and the number wanted
_MOST_STANDING_OUT = 0.08  # of the rows; more are a second kind of ordinary row
_MOST_RANKS = 20_000  # looked at in each group


def count_standing_out(
    matrix: Floats, scores: Floats, flagged: Flags, models: TableModel | None
) -> int:
    """The flagged rows that lie beyond a break in the scores, or in any one group."""
    groups, least_gap = list(range(matrix.shape[1])), _LEAST_GAP
    if models:
        # A column's last term is the one given its parents: by itself, a price has gaps between
        # products. Beyond its knee a term is made steeper, and that is no break either.
        groups = [last for _, last in models.places().values()]
        least_gap *= 1 + (models.balance.boost if models.balance else 0)
    in_scores = _LEAST_GAP * (EVIDENCE_BOOST if models and models.evidence else 1)
    stands_out = scores > _under_break(scores[scores < np.inf], len(scores), 1, in_scores)
    ordinary = scores[~flagged]
    if len(ordinary) and np.median(ordinary) == ordinary.max():  # they tie, and so have no tail
        return int(flagged.sum())
    for group in groups:
        values = -matrix[:, group]
        possible = values[values < -IMPOSSIBLE]
        stands_out |= values > _under_break(possible, _MOST_RANKS, len(groups), least_gap)
    return int((stands_out & flagged).sum())


def _under_break(values: Floats, most_ranks: int, tries: int, least_gap: float) -> float:
    """The highest value under the lowest break, or the highest of all if there is none."""
    rows, fewest, wanted = len(values), *_FOLLOWING
    if (top := min(rows // 2, most_ranks)) <= fewest:
        return values.max(initial=-np.inf)
    distinct, counts = np.unique(np.partition(values, -top)[-top:], return_counts=True)
    distinct, ranks = distinct[::-1], counts[::-1].cumsum()
    gaps = -np.diff(distinct) / np.diff(np.log(ranks))
    starts = np.flatnonzero(ranks[: max(0, len(gaps) - fewest)] <= _MOST_STANDING_OUT * rows)
    least = least_gap * np.ptp(np.quantile(values[:: 1 + rows // _MOST_RANKS], [0.5, 0.96]))
    sums, under = np.append(0, gaps.cumsum()), 0
    for widths in (1, 1 + starts // 4, 1 + starts):
        ends = np.minimum(starts + widths, len(starts))
        inside = ends - starts
        following = np.minimum(np.maximum(wanted, 2 * ends), len(gaps) - ends)
        within = np.maximum((sums[ends] - sums[starts]) / inside, 1e-100)
        after = np.maximum((sums[ends + following] - sums[ends]) / following, max(least, 1e-100))
        pooled = (inside * within + following * after) / (inside + following)
        evidence = inside * np.log(pooled / within) + following * np.log(pooled / after)
        is_break = within > _LEAST_BREAK * after
        is_break &= evidence > _LEAST_EVIDENCE + np.log(tries * (1 + starts) / inside)
        if is_break.any():
            start = np.flatnonzero(is_break)[-1]
            under = max(under, 1 + start + gaps[start : ends[start]].argmax())
    return float(distinct[under])
