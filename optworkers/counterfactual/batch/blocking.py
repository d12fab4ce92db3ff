"""Names the user's limits that the nearest change of a row without an answer runs against.

A limit counts if the change ends on it, or if one more move would come nearer but breaks it. Trees
stop at their last threshold, so the first alone would miss most.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers._util.wording import MOST_LISTED
from optworkers.counterfactual.problem import Feature, Limits, Problem, Share, Targets
from optworkers.counterfactual.problem.action_space import changed
from optworkers.counterfactual.solvers.acceptance import budgets, depth_in

PAST_THE_END = (0.0, 1.0, 0.1, 0.4)  # the moves that are tried, as shares of a feature's range
MOST_PROBES = 200  # for a row; wide tables get fewer of those moves
CELLS_AT_ONCE = 1_000_000
BARS = ("immutable", "direction")


class Probe(NamedTuple):
    feature: int
    sense: int  # 0 for a switch
    amount: float  # the share of the range past the end, or the level


class BlockingLimits:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._space = problem, problem.space

    def of(self, limits: Limits, targets: Targets, nearest: Floats) -> list[list[str]]:
        """For each row, with the limit first that costs it most."""
        size = max(CELLS_AT_ONCE // (len(self._probes) * nearest.shape[1] + 1), 1)
        spans = (slice(first, first + size) for first in range(0, len(nearest), size))
        found = (self._of_few(limits.take(at), targets.take(at), nearest[at]) for at in spans)
        return [names for some in found for names in some]

    def _of_few(self, limits: Limits, targets: Targets, nearest: Floats) -> Iterator[list[str]]:
        space, (n_rows, n_probes) = self._space, (len(nearest), len(self._probes))
        shortfall = -depth_in(targets, self._problem.score(nearest)).min(axis=1)
        gains: list[dict[str, float]] = [{} for _ in nearest]  # as shares of the shortfall
        row, feature = np.repeat(np.arange(n_rows), n_probes), np.tile(self._features, n_rows)
        values = self._values(limits).ravel()
        is_new = abs(values - nearest[row, feature]) > 0
        row, feature, values = row[is_new], feature[is_new], values[is_new]
        points = nearest[row]
        points[np.arange(len(row)), feature] = values
        points = space.completed(limits.rows[row], points)
        points = np.where(np.isnan(points), nearest[row], points)
        left = -depth_in(targets.take(row), self._problem.score(points)).min(axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = np.minimum(1 - left / shortfall[row], 1)
        helps = np.flatnonzero(gain > 0)
        for at, name in self._broken(limits.take(row[helps]), points[helps], feature[helps]):
            own = gains[row[helps[at]]]
            own[name] = max(own.get(name, 0), gain[helps[at]])
        is_on_end = (nearest == limits.low) | (nearest == limits.high)
        is_on_end &= changed(limits.rows, nearest) & ~space.is_category
        unmet = ~space.can_meet(limits)
        for at, own in enumerate(gains):
            for end in np.flatnonzero(is_on_end[at])[:MOST_LISTED].tolist():
                start, value = limits.rows[at, end], nearest[at, end]
                own.setdefault(_limit_on(space.features[end], start, value, value > start), 0)
            own |= {space.constraints[c].label: np.inf for c in np.flatnonzero(unmet[at])}
            yield _gravest(own)

    def _broken(self, limits: Limits, points: Floats, feature: Ints) -> Iterator[tuple[int, str]]:
        """Each point's place, with each limit that the way there meets first."""
        space, cells = self._space, (np.arange(len(points)), feature)
        start, value, low, high = (x[cells] for x in (limits.rows, points, limits.low, limits.high))
        points[cells] = end = np.clip(value, low, high)
        points = space.completed(limits.rows, points)
        costs = space.cost(limits, points)
        is_barred = costs == np.inf
        for at, barred in space.barred.items():
            is_barred |= (feature == at) & np.isin(end, barred) & (end != start)
        totals = space.totals(limits, points)
        slack = space.matrix.slack(limits.rows, points, limits.factors)
        n_changes = (changed(limits.rows, points) & space.counts).sum(axis=1)
        breaks: Flags = ~is_barred[:, None] & np.column_stack(
            [
                (totals < limits.least - slack) | (totals > limits.most + slack),
                n_changes > (space.max_changes or np.inf),
                costs > budgets(limits),
            ]
        )
        names = [*(each.label for each in space.constraints), "max_changes", "max_cost"]
        for at, rule in np.argwhere(breaks).tolist():
            yield at, names[rule]
        is_outside = ((points < limits.low) | (points > limits.high)) & space.is_derived
        for at, derived in np.argwhere(is_outside).tolist():
            own, is_rise = space.features[derived], points[at, derived] > limits.high[at, derived]
            edge = (limits.high if is_rise else limits.low)[at, derived]
            name = _limit_on(own, limits.rows[at, derived], edge, is_rise)
            yield at, f"immutable of {own.name}" if own.immutable else name
        for at in np.flatnonzero((is_barred | (end != value)) & ~breaks.any(axis=1)).tolist():
            own = space.features[feature[at]]
            if own.immutable or (own.immutable_if and low[at] == high[at]):
                yield at, f"immutable of {own.name}"
            elif end[at] != value[at]:
                yield at, _limit_on(own, start[at], end[at], value[at] > end[at])
            elif own.levels:
                yield at, f"{'switch_cost' if own.switch_cost else 'allowed'} of {own.name}"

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
    def _features(self) -> Ints:
        return np.array([probe.feature for probe in self._probes], np.int64)


def _limit_on(feature: Feature, start: float, end: float, is_rise: bool) -> str:
    """The key that stops a feature at `end`."""
    bound, most = (feature.high, feature.max_up) if is_rise else (feature.low, feature.max_down)
    keys = ("max", "max_up") if is_rise else ("min", "max_down")
    sense, step = 1 if is_rise else -1, feature.step or feature.integer
    if feature.direction == ("down" if is_rise else "up"):
        key = "direction"
    elif most == np.inf or feature.levels:
        key = keys[most != np.inf]
    elif not isinstance(bound, str):
        key = keys[bool(sense * (bound - end) > 0 and sense * (bound - end) >= step)]
    elif isinstance(most, str):
        key = " or ".join(keys)
    else:
        reach = most.fraction * abs(start) if isinstance(most, Share) else most
        key = keys[bool(abs(end - start) + step >= reach * (1 - 1e-9))]
    return f"{key} of {feature.name}"


def _gravest(gains: dict[str, float]) -> list[str]:
    """Nearly every fixed feature would help a little, so one counts only if it would be enough."""
    names = sorted(gains, key=lambda name: (-gains[name], name.startswith(BARS)))
    telling = [name for name in names if gains[name] >= 1 or not name.startswith(BARS)]
    return (telling or names[:1])[:MOST_LISTED]
