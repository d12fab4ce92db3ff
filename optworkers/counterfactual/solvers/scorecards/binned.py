"""A number that a scorecard takes in bins, and the category whose levels stand for those bins."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.ensembles.bins import LARGEST, make_bins
from optworkers.counterfactual.problem import ActionSpace, Constraint, Feature, LevelTerm, Limits
from optworkers.counterfactual.problem.steps import into_runs, multiple_from

# Coupling needs outer bins that end: at the number's bounds, or at this many times the largest cut.
OUTER_END = 1e3


class BinnedNumber(NamedTuple):
    feature: int
    cuts: Floats  # a value that equals one is in the bin below it
    # The least and the greatest allowed value of each bin, as (2, bins). They cross if it has none.
    ends: Floats
    clear: Floats  # the same, of the values that stay in their bin as a float32
    extent: tuple[float, float]  # where the outer bins end in the `couplings`

    @classmethod
    def of(cls, space: ActionSpace, at: int, cuts: Floats, keeps_clear: bool) -> "BinnedNumber":
        def allowed(starts: Floats) -> Floats:
            up, down = starts.reshape(2, -1).clip(min=-LARGEST)
            if space.steps[at]:
                up, down = multiple_from(np.array([up, down]), *space.step_ratios[:, at])
            runs = space.runs[at]
            return np.array([into_runs(up, runs, 1), into_runs(-down[::-1], runs, -1)])

        bins = make_bins([cuts])
        clear = allowed(bins.safe if space.steps[at] else bins.edge)
        ends = clear if keeps_clear else allowed(bins.start)
        return cls(at, cuts, ends, clear, _extent(space, at, cuts))

    def category(self, number: Feature, counts: bool) -> Feature:
        levels = tuple(map(str, range(len(self.cuts) + 1)))
        allowed = tuple(map(str, np.flatnonzero(self.ends[0] <= self.ends[1])))
        category = Feature(number.name, levels=levels, allowed=allowed, counts=counts)
        return replace(category, immutable=number.immutable, may_be_empty=number.may_be_empty)

    def level_of(self, values: Floats) -> Floats:
        return np.where(np.isnan(values), np.nan, self.cuts.searchsorted(values))

    def switch_costs(self, limits: Limits) -> Floats:
        """What the distance to each bin costs each row, as (rows, bins)."""
        own, prices = np.nan_to_num(limits.rows[:, self.feature, None]), limits.prices
        changes = own.clip(*self.ends) - own
        up, down = prices.up[:, self.feature, None], prices.down[:, self.feature, None]
        return changes * np.where(changes > 0, up, -down)

    def couplings(self, category: int, n_features: int) -> list[Constraint]:
        """The number is at least the first value of the category's bin, and at most the last."""
        terms = 1.0 * (np.arange(n_features) == self.feature)
        above, below = (
            tuple(LevelTerm(category, level, -end) for level, end in enumerate(ends))
            for ends in self.ends.clip(*self.extent).tolist()
        )
        return [
            Constraint(terms, 0, np.inf, on="kept", levels=above),
            Constraint(terms, -np.inf, 0, on="kept", levels=below),
        ]

    def overshoot(self, limits: Limits) -> Floats:
        """By how much each row must loosen the two couplings, so that they cut off no value."""
        (lowest, highest), at = self.extent, self.feature
        return np.fmax(
            np.column_stack([lowest - limits.low[:, at], limits.high[:, at] - highest]), 0
        )

    def placed(self, own: Floats, values: Floats, levels: Floats) -> Floats:
        """The values, each moved into the bin of its level unless it is the row's own in that."""
        stays = np.isnan(own) | ((values == own) & (levels == self.level_of(own)))
        first, last = self.clear[:, np.nan_to_num(levels).astype(np.int64)]
        return np.where(stays, own, values.clip(first, last))


def _extent(space: ActionSpace, at: int, cuts: Floats) -> tuple[float, float]:
    """The least and greatest value that a row is likely to take. Narrower is better conditioned."""
    low, high = space.features[at].low, space.features[at].high
    furthest = OUTER_END * max(abs(cuts).max(), 1)
    is_box_splitting = bool(space.varying)  # which gives each box bounds of its own
    if is_box_splitting or isinstance(low, str) or isinstance(high, str):
        return -furthest, furthest
    return max(min(low, cuts[0]), -furthest), min(max(high, cuts[-1]), furthest)
