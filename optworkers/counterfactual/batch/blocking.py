"""Names the user's limits that the nearest change of a row without an answer runs against.

A limit counts if the change ends on it, or if one more move would come nearer but breaks it. Trees
stop at their last threshold, so the first alone would miss most.
"""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints, cells_where
from optworkers._util.wording import MOST_LISTED
from optworkers.counterfactual.problem import Feature, Limits, Problem, Share, Targets
from optworkers.counterfactual.problem.action_space import changed
from optworkers.counterfactual.solvers.acceptance import budgets, depth_in

PAST_THE_END = (0.0, 1.0, 0.1, 0.4)  # the moves that are tried, as shares of a feature's range
MOST_PROBES = 200  # for a row; wide tables get fewer of those moves
CELLS_AT_ONCE = 250_000
KEYS = ("max", "max_up", "min", "max_down", "allowed", "switch_cost", "direction", "immutable")
MAX, MAX_UP, MIN, MAX_DOWN, ALLOWED, SWITCH_COST, DIRECTION, IMMUTABLE = range(len(KEYS))


class Probe(NamedTuple):
    feature: int
    sense: int  # 0 for a switch
    amount: float  # the share of the range past the end, or the level


class BlockingLimits:
    """A limit is a position in `_names`: each key of each feature, and then the other rules."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._space = problem, problem.space
        self._first_rule = len(KEYS) * len(problem.space.features)

    def of(self, limits: Limits, targets: Targets, nearest: Floats) -> list[list[str]]:
        """For each row, with the limit first that costs it most."""
        size = max(CELLS_AT_ONCE // max(len(self._probes) * nearest.shape[1], len(self._names)), 1)
        names = []
        for first in range(0, len(nearest), size):
            some = slice(first, first + size)
            names += self._gravest(
                self._gains(limits.take(some), targets.take(some), nearest[some])
            )
        return names

    def _gains(self, limits: Limits, targets: Targets, nearest: Floats) -> Floats:
        """The share of each row's shortfall that lifting each limit would close; -1 if none."""
        space, gains = self._space, np.full((len(nearest), len(self._names)), -1.0)
        is_on_end = (nearest == limits.low) | (nearest == limits.high)
        row, at = cells_where(is_on_end & changed(limits.rows, nearest) & ~space.is_category)
        is_rise = nearest[row, at] > limits.rows[row, at]
        gains[row, self._limit_on(limits, row, at, is_rise)] = 0

        values, probed = self._values(limits), np.array([p.feature for p in self._probes], int)
        row, probe = cells_where(changed(nearest[:, probed], values))
        feature, points = probed[probe], nearest[row]
        points[np.arange(len(row)), feature] = values[row, probe]
        completed = space.completed(limits.rows[row], points)
        scores = self._problem.score(np.where(np.isnan(completed), points, completed))
        shortfalls = depth_in(targets, self._problem.score(nearest)).min(axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = 1 - depth_in(targets.take(row), scores).min(axis=1) / shortfalls[row]
        row, feature, points, gain = (x[gain > 0] for x in (row, feature, points, gain))
        point, limit = self._broken(limits.take(row), points, feature)
        np.maximum.at(gains, (row[point], limit), np.minimum(gain[point], 1))
        gains[:, self._first_rule : -2][~space.can_meet(limits)] = np.inf
        return gains

    def _broken(self, limits: Limits, points: Floats, feature: Ints) -> tuple[Ints, Ints]:
        """Pairs of a point and a limit that the way there, along one feature, meets first."""
        space, cells = self._space, (np.arange(len(points)), feature)
        value = points[cells]
        points[cells] = end = np.clip(value, limits.low[cells], limits.high[cells])
        points = space.completed(limits.rows, points)
        costs = space.cost(limits, points)
        is_barred = costs == np.inf
        for at, barred in space.barred.items():
            if space.is_category[at]:
                is_barred |= (
                    (feature == at) & np.isin(value, barred) & (value != limits.rows[:, at])
                )
        totals = space.totals(limits, points)
        slack = space.matrix.slack(limits.rows, points, limits.factors)
        n_changes = (changed(limits.rows, points) & space.counts).sum(axis=1)
        breaks = np.column_stack(
            [
                (totals < limits.least - slack) | (totals > limits.most + slack),
                n_changes > (space.max_changes or np.inf),
                costs > budgets(limits),
            ]
        )
        ruled, rule = cells_where(breaks & ~is_barred[:, None])
        is_above, is_below = points > limits.high, points < limits.low  # a derived column may be
        is_above[cells], is_below[cells] = value > end, value < end
        is_outside = (is_above | is_below) & ~breaks.any(axis=1)[:, None]
        is_outside[cells] |= is_barred
        point, at = cells_where(is_outside)
        keys = self._limit_on(limits, point, at, is_above[point, at], is_barred[point])
        return np.append(ruled, point), np.append(self._first_rule + rule, keys)

    def _limit_on(
        self,
        limits: Limits,
        row: Ints,
        feature: Ints,
        is_rise: Flags,
        is_barred: Flags | None = None,
    ) -> Ints:
        """The limit that stops each of some rows' features on its way up or down."""
        keys = np.empty(len(row), np.int64)
        start, low, high = (x[row, feature] for x in (limits.rows, limits.low, limits.high))
        for at in np.unique(feature).tolist():
            own, is_own = self._space.features[at], feature == at
            rising = _key_at_end(own, 1, start[is_own], high[is_own])
            falling = _key_at_end(own, -1, start[is_own], low[is_own])
            keys[is_own] = np.where(is_rise[is_own], rising, falling)
            if is_barred is not None:
                keys[is_own & is_barred] = SWITCH_COST if own.switch_cost else ALLOWED
            if own.immutable or own.immutable_if:
                keys[is_own & (low == high)] = IMMUTABLE
        return len(KEYS) * feature + keys

    def _gravest(self, gains: Floats) -> list[list[str]]:
        """Nearly every fixed feature would help a little: one counts if it would be enough."""
        limits = np.arange(gains.shape[1])
        is_bar = (limits < self._first_rule) & (limits % len(KEYS) >= DIRECTION)
        is_named = (gains >= 1) | ((gains >= 0) & ~is_bar)
        rows, gravest = np.arange(len(gains)), gains.argmax(axis=1)
        is_named[rows, gravest] |= ~is_named.any(axis=1) & (gains[rows, gravest] >= 0)
        row, limit = cells_where(is_named)
        ordered = limit[np.lexsort((is_bar[limit], -gains[row, limit], row))]
        names = [self._names[each] for each in ordered.tolist()]
        ends = np.searchsorted(row, np.arange(len(gains) + 1)).tolist()
        return [names[first:end][:MOST_LISTED] for first, end in pairwise(ends)]

    def _values(self, limits: Limits) -> Floats:
        """Where each probe puts its feature, as (rows, probes). NaN leaves it out."""
        values = np.empty((len(limits.rows), len(self._probes)))
        for column, (at, sense, amount) in zip(values.T, self._probes, strict=True):
            feature, own = self._space.features[at], limits.rows[:, at]
            if not sense:
                column[:] = amount + 0 * own
                continue
            low, high = (np.nan if isinstance(x, str) else x for x in (feature.low, feature.high))
            size = high - low if 0 < high - low <= 100 * feature.scale else np.fmax(abs(own), 1)
            step, end = self._space.steps[at], (limits.high if sense > 0 else limits.low)[:, at]
            distance = np.ceil(amount * size / step) * step if step else amount * size
            past = end + sense * distance
            # Where something else holds it back, its bounds still say which values make sense.
            column[:] = np.where(
                (end <= low) | (end >= high), past, np.fmin(np.fmax(past, low), high)
            )
            column[
                ((own >= 0) & (not -np.inf < low < 0) & (column < 0))
                | np.isin(own, feature.missing)
            ] = np.nan
        return values

    @cached_property
    def _probes(self) -> list[Probe]:
        features = [(at, f) for at, f in enumerate(self._space.features) if not f.formula]
        numbers = [(at, sense) for at, f in features if not f.levels for sense in (1, -1)]
        switches = [Probe(at, 0, level) for at, f in features for level in range(len(f.levels))]
        shares = PAST_THE_END[: MOST_PROBES // max(len(numbers), 1)]
        return [Probe(*move, share) for share in shares for move in numbers] + switches[
            :MOST_PROBES
        ]

    @cached_property
    def _names(self) -> list[str]:
        keys = [f"{key} of {feature.name}" for feature in self._space.features for key in KEYS]
        return [*keys, *(each.label for each in self._space.constraints), "max_changes", "max_cost"]


def _key_at_end(feature: Feature, sense: int, start: Floats, end: Floats) -> Ints | int:
    """The key that stops a feature at `end`."""
    bound, most = (feature.high, feature.max_up) if sense > 0 else (feature.low, feature.max_down)
    keys, step = (MAX, MAX_UP) if sense > 0 else (MIN, MAX_DOWN), feature.step or feature.integer
    if feature.direction == ("down" if sense > 0 else "up"):
        return DIRECTION
    if most == np.inf or feature.levels:
        return keys[most != np.inf]
    if not isinstance(bound, str):
        return np.where(sense * (bound - end) > 0.999 * step, keys[1], keys[0])
    if isinstance(most, str):  # with both from columns, either may be the one
        return keys[1]
    reach = most.fraction * abs(start) if isinstance(most, Share) else most
    return np.where(abs(end - start) + step >= reach * (1 - 1e-9), keys[1], keys[0])
