"""Names the user's limits that the nearest change of a row without an answer runs against.

A limit counts if the change ends on it, or if one more move would come nearer but breaks it. Trees
stop at their last threshold, so the first alone would miss most.
"""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints, cells_where
from optworkers._util.wording import MOST_LISTED
from optworkers.counterfactual.problem import Limits, Problem, Targets
from optworkers.counterfactual.problem.action_space import changed
from optworkers.counterfactual.solvers.acceptance import budgets, depth_in

PAST_THE_END = (0.0, 1.0, 0.1, 0.4)  # the moves that are tried, as shares of a feature's range
MOST_PROBES = 200  # for a row; wide tables get fewer of those moves
CELLS_AT_ONCE = 250_000
KEYS = (
    *(f"{key} of {{}}" for key in ("max", "max_up", "min", "max_down", "allowed levels")),
    *("switch_cost of {}", "direction of {}", "{} is immutable"),
)
MAX, MAX_UP, MIN, MAX_DOWN, ALLOWED, SWITCH_COST, DIRECTION, IMMUTABLE = range(len(KEYS))
NO_GAIN = -1.0


class Probe(NamedTuple):
    feature: int
    sense: int  # 0 for a switch
    amount: float  # the share of the range past the end, or the level


class BlockingLimits:
    """A limit is a position in `_names`: each key of each feature, and then the other rules."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._space = problem, problem.space
        self._first_rule = len(KEYS) * len(problem.space.features)

    def of(
        self, limits: Limits, targets: Targets, nearest: Floats, columns: Mapping[str, Floats]
    ) -> list[list[str]]:
        """For each row, with the gravest limit first. `columns` are those that bounds name."""
        size = max(CELLS_AT_ONCE // max(len(self._probes) * nearest.shape[1], len(self._names)), 1)
        at_ends, values, names = self._limits_at_ends(limits, columns), self._values(limits), []
        for some in (slice(first, first + size) for first in range(0, len(nearest), size)):
            own = limits.take(some), targets.take(some), nearest[some], at_ends[some], values[some]
            names += self._gravest(self._gains(*own))
        return names

    def _limits_at_ends(self, limits: Limits, columns: Mapping[str, Floats]) -> Ints:
        """The limit that stops each cell on its way down and up, as (rows, features, 2)."""
        keys = np.empty((*limits.rows.shape, 2), np.int64)
        for at, feature in enumerate(self._space.features):
            low, high, step = limits.low[:, at], limits.high[:, at], self._space.steps[at]
            bounds = [columns[x] if isinstance(x, str) else x for x in (feature.low, feature.high)]
            # It stops short of its bound, if there is room for another step.
            rooms = np.array([low > bounds[0] + 0.999 * step, high < bounds[1] - 0.999 * step]).T
            rooms &= [feature.max_down != np.inf, feature.max_up != np.inf]
            keys[:, at] = np.where(rooms, [MAX_DOWN, MAX_UP], [MIN, MAX])
            keys[:, at, [feature.direction == "up", feature.direction == "down"]] = DIRECTION
            if feature.immutable or feature.immutable_if:
                keys[low == high, at] = IMMUTABLE
        return keys + len(KEYS) * np.arange(keys.shape[1])[:, None]

    def _gains(
        self, limits: Limits, targets: Targets, nearest: Floats, at_ends: Ints, values: Floats
    ) -> Floats:
        """The share of each row's shortfall that lifting each limit would close."""
        space, gains = self._space, np.full((len(nearest), len(self._names)), NO_GAIN)
        is_on_end = (nearest == limits.low) | (nearest == limits.high)
        row, at = cells_where(is_on_end & changed(limits.rows, nearest) & ~space.is_category)
        gains[row, at_ends[row, at, 1 * (nearest[row, at] > limits.rows[row, at])]] = 0

        probed = np.array([probe.feature for probe in self._probes], int)
        row, probe = cells_where(changed(nearest[:, probed], values))
        feature, points = probed[probe], nearest[row]
        points[np.arange(len(row)), feature] = values[row, probe]
        completed = space.completed(limits.rows[row], points)
        scores = self._problem.score(np.where(np.isnan(completed), points, completed))
        depths = depth_in(targets, self._problem.score(nearest)).min(axis=1)[row]
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = 1 - depth_in(targets.take(row), scores).min(axis=1) / depths
        row, feature, points, gain = (
            x[(gain > 0) & (depths < 0)] for x in (row, feature, points, gain)
        )
        point, limit = self._first_met(limits.take(row), points, feature, at_ends[row])
        np.maximum.at(gains, (row[point], limit), np.minimum(gain[point], 1))
        # Where the rules allow no change at all, `nearest` is the row itself, and breaks some.
        gains[:, self._first_rule :][self._broken_rules(limits, nearest)] = 1
        gains[:, self._first_rule : -2][~space.can_meet(limits)] = np.inf
        return gains

    def _first_met(
        self, limits: Limits, points: Floats, feature: Ints, at_ends: Ints
    ) -> tuple[Ints, Ints]:
        """Pairs of a point and a limit that the way there, along one feature, meets first."""
        space, cells = self._space, (np.arange(len(points)), feature)
        value = points[cells]
        points[cells] = end = np.clip(value, limits.low[cells], limits.high[cells])
        points = space.completed(limits.rows, points)
        is_barred = space.cost(limits, points) == np.inf
        for at, barred in space.barred.items():
            is_own = (feature == at) & (value != limits.rows[:, at]) & space.is_category[at]
            is_barred |= is_own & np.isin(value, barred)
        is_barred &= limits.low[cells] < limits.high[cells]
        breaks = self._broken_rules(limits, points) & ~is_barred[:, None]
        is_above, is_below = points > limits.high, points < limits.low  # a derived column may be
        is_above[cells], is_below[cells] = value > end, value < end
        outside, crossed = cells_where(
            (is_above | is_below) & ~(breaks.any(1) | is_barred)[:, None]
        )
        is_listed = np.array([bool(each.switch_cost) for each in space.features])[feature]
        bars = len(KEYS) * feature + np.where(is_listed, SWITCH_COST, ALLOWED)
        ruled, rule = cells_where(breaks)
        ends = at_ends[outside, crossed, 1 * is_above[outside, crossed]]
        return (
            np.concatenate([ruled, outside, np.flatnonzero(is_barred)]),
            np.concatenate([self._first_rule + rule, ends, bars[is_barred]]),
        )

    def _broken_rules(self, limits: Limits, points: Floats) -> Flags:
        """With a column for each constraint, then for `max_changes` and `max_cost`."""
        space, totals = self._space, self._space.totals(limits, points)
        slack = space.matrix.slack(limits.rows, points, limits.factors)
        n_changes = (changed(limits.rows, points) & space.counts).sum(axis=1)
        return np.column_stack(
            [
                (totals < limits.least - slack) | (totals > limits.most + slack),
                n_changes > (space.max_changes or np.inf),
                space.cost(limits, points) > budgets(limits),
            ]
        )

    def _gravest(self, gains: Floats) -> list[list[str]]:
        """Nearly every fixed feature would help a little: one counts if it would be enough."""
        limits = np.arange(gains.shape[1])
        is_fixing = (limits < self._first_rule) & (limits % len(KEYS) >= DIRECTION)
        is_named = (gains >= 1) | ((gains >= 0) & ~is_fixing)
        rows, gravest = np.arange(len(gains)), gains.argmax(axis=1)
        is_named[rows, gravest] |= ~is_named.any(axis=1) & (gains[rows, gravest] >= 0)
        row, limit = cells_where(is_named)
        ordered = limit[np.lexsort((is_fixing[limit], -gains[row, limit], row))]
        names = [self._names[each] for each in ordered.tolist()]
        ends = np.searchsorted(row, np.arange(len(gains) + 1)).tolist()
        return [names[first:end][:MOST_LISTED] for first, end in pairwise(ends)]

    def _values(self, limits: Limits) -> Floats:
        """Where each probe puts its feature, as (rows, probes). NaN leaves it out."""
        values = np.empty((len(limits.rows), len(self._probes)), order="F")
        for column, (at, sense, amount) in zip(values.T, self._probes, strict=True):
            feature, own = self._space.features[at], limits.rows[:, at]
            if not sense:
                column[:] = amount + 0 * own
                continue
            low, high = (np.nan if isinstance(x, str) else x for x in (feature.low, feature.high))
            size = high - low if 0 < high - low <= 100 * feature.scale else np.fmax(abs(own), 1)
            step, end = self._space.steps[at], (limits.high if sense > 0 else limits.low)[:, at]
            past = end + sense * (np.ceil(amount * size / step) * step if step else amount * size)
            # Where something else holds it back, its bounds still say which values make sense.
            is_on_bound = (end <= low) | (end >= high)
            column[:] = np.where(is_on_bound, past, np.fmin(np.fmax(past, low), high))
            turns_negative = (own >= 0) & (column < 0) & (not -np.inf < low < 0)
            column[turns_negative | np.isin(own, feature.missing)] = np.nan
        return values

    @cached_property
    def _probes(self) -> list[Probe]:
        features = [(at, f) for at, f in enumerate(self._space.features) if not f.formula]
        numbers = [(at, sense) for at, f in features if not f.levels for sense in (1, -1)]
        shares = PAST_THE_END[: max(MOST_PROBES // max(len(numbers), 1), 1)]
        switches = [Probe(at, 0, level) for at, f in features for level in range(len(f.levels))]
        moves = [Probe(*move, share) for share in shares for move in numbers]
        return moves + switches[:MOST_PROBES]

    @cached_property
    def _names(self) -> list[str]:
        keys = [key.format(feature.name) for feature in self._space.features for key in KEYS]
        return [*keys, *(each.label for each in self._space.constraints), "max_changes", "max_cost"]
