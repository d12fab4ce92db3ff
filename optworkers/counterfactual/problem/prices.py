"""What a change costs: a fee for touching the feature, and a rate for the distance or a list."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.problem.features import Feature

UNLISTED = -1  # as the `start` of a feature that has no `switch_cost`


class SwitchCosts(NamedTuple):
    """A switch costs `costs[start + line_stride * line + stride * source + level]`.

    That is infinite if the switch is barred, and then on every line of prices.
    """

    start: Ints  # for each feature
    line_stride: Ints  # 0 where all rows have the same list
    stride: Ints  # 0 where the level switched from makes no difference
    costs: Floats


class Prices(NamedTuple):
    """Rows share one line of prices, unless some price comes from a column."""

    line: Ints  # of each row
    rates: Floats  # (lines, features, 2): for one raw unit or level, up and then down
    fees: Floats  # (lines, features)
    span: Floats  # the longest distance that is paid for: 1 for a category without order
    switches: SwitchCosts  # a feature that has them has no rates

    @property
    def up(self) -> Floats:
        """This and the next two are (rows, features), and not to be written to."""
        return self._by_row(self.rates[:, :, 0])

    @property
    def down(self) -> Floats:
        return self._by_row(self.rates[:, :, 1])

    @property
    def fee(self) -> Floats:
        return self._by_row(self.fees)

    def rate(self, row: Ints, feature: Ints, change: Floats) -> Floats:
        return self.rates[self.line[row], feature, (change < 0).astype(np.int64)]

    def of_changes(self, row: Ints, feature: Ints, before: Floats, after: Floats) -> Floats:
        """The whole cost of each change of one cell. The arguments broadcast together."""
        row, feature, before, after = np.broadcast_arrays(row, feature, before, after)
        change, (start, line_stride, stride, listed) = after - before, self.switches
        distances = np.minimum(abs(change), self.span[feature])
        costs = distances * self.rate(row, feature, change) + self.fees[self.line[row], feature]
        if len(listed):
            is_listed = (start[feature] != UNLISTED) & (distances > 0)
            own = feature[is_listed]
            places = start[own] + stride[own] * before[is_listed] + after[is_listed]
            places += line_stride[own] * self.line[row[is_listed]]
            costs[is_listed] += listed.take(places.astype(np.int64), mode="clip")
        return np.where(distances > 0, costs, 0.0)

    def free(self) -> "Prices":
        """With nothing to pay. A barred switch stays barred."""
        costs = np.where(self.switches.costs < np.inf, 0.0, np.inf)
        return self._replace(
            line=np.zeros_like(self.line),
            rates=np.zeros((1, *self.rates.shape[1:])),
            fees=np.zeros((1, self.fees.shape[1])),
            switches=self.switches._replace(costs=costs),
        )

    def _by_row(self, lines: Floats) -> Floats:
        if len(lines) == 1:
            return np.broadcast_to(lines, (len(self.line), lines.shape[1]))
        return lines[self.line]


def switch_costs(features: Sequence[Feature]) -> SwitchCosts:
    start, stride = np.full(len(features), UNLISTED), np.zeros(len(features), np.int64)
    costs = np.empty(0)
    for at, feature in enumerate(features):
        if not feature.switch_cost:
            continue
        positions = {level: position for position, level in enumerate(feature.levels)}
        has_sources = any(switch.source is not None for switch in feature.switch_cost)
        table = np.full((len(positions) if has_sources else 1, len(positions)), np.inf)
        for source, level, cost in feature.switch_cost:
            table[slice(None) if source is None else positions[source], positions[level]] = cost
        start[at], stride[at] = len(costs), has_sources * len(positions)
        costs = np.append(costs, table)
    return SwitchCosts(start, np.zeros_like(stride), stride, costs)
