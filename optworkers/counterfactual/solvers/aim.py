"""Where inside its target each row aims, and how a failed answer moves that aim."""

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem import Instances, Targets
from optworkers.counterfactual.solvers.acceptance import Verdicts, depth_in

# How far a backend's answer may miss its aim, as a share of the margin.
TOLERANCE_SHARE = 1e-3
MARGIN_AFTER_REJECTION = 8.0  # times the margin at which the judge rejected an answer


class Aim:
    """For a chunk of rows. A target that is taken `as_written` has no margin."""

    def __init__(self, targets: Targets, as_written: bool) -> None:
        self._targets, self._as_written = targets, as_written
        self._margin = targets.margin.copy()
        # A band's nearer edge stands alone at first: only a step or a rule can overshoot it.
        self._has_both_edges = np.zeros(len(targets.margin), bool)

    def intervals(self, rows: Ints) -> tuple[Floats, Floats, Floats]:
        """The `lower`, `upper` and `tolerance` of these rows' `Instances`."""
        targets, margin = self._targets.take(rows), self._margin[rows]
        has_lower, has_upper = np.isfinite(targets.lower), np.isfinite(targets.upper)
        edges = np.where(has_lower, targets.lower, 0), np.where(has_upper, targets.upper, 0)
        magnitude = np.abs([*edges, targets.scores]).max(axis=0)
        tolerance = TOLERANCE_SHARE * np.where(np.isfinite(margin), margin, 0)
        tolerance = np.maximum(tolerance, 1e-12 * magnitude + 1e-300)
        inset = 0 if self._as_written else margin + 2 * tolerance
        lower = targets.lower + np.where(has_lower, inset, 0)
        upper = targets.upper - np.where(has_upper, inset, 0)
        is_band = np.isfinite(lower) & np.isfinite(upper) & (lower <= upper)
        is_band &= ~self._has_both_edges[rows, None]
        falls = upper - targets.scores < targets.scores - lower
        lower[is_band & falls], upper[is_band & ~falls] = -np.inf, np.inf
        return lower, upper, tolerance

    def adjust(self, rows: Ints, instances: Instances, verdicts: Verdicts) -> Flags:
        """Aim anew where that may mend an answer, and say for which of the rows."""
        margin, depth, needed = self._margin[rows], verdicts.depth, verdicts.needed
        is_short = (depth < needed) & (needed > margin) & verdicts.obeys[:, None]
        is_past_far_edge = (depth < depth_in(instances, verdicts.scores) - margin).any(axis=1)
        overshot = is_past_far_edge & ~verdicts.holds & ~self._has_both_edges[rows]
        margin = np.where(is_short & ~overshot[:, None], 2 * needed, margin)
        margin[verdicts.is_rejected] *= MARGIN_AFTER_REJECTION
        self._margin[rows] = margin
        self._has_both_edges[rows] |= overshot
        return overshot | is_short.any(axis=1) | verdicts.is_rejected
