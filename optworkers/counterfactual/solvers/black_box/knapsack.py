"""Combines the probes of a sweep, as if their gains added up: a multiple-choice knapsack."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import inline, kernel, subroutine
from optworkers._util.arrays import Floats, Ints, Records, record_type
from optworkers.counterfactual.solvers.black_box.pool import Points
from optworkers.counterfactual.solvers.black_box.row_space import (
    RowSpace,
    uniform,
)
from optworkers.counterfactual.solvers.black_box.sweeps import Round, spare_of

BUCKETS = 192  # of cost; each keeps the combination that gains most
KEEP = -1  # as the probe of a feature that stays as it is in the base
# Gains do not quite add up, so these neighbours of the first sufficient combination are tried too.
OFFSETS = (-34, -13, -5, -2, -1, 0, 1, 2, 3, 5, 8, 13, 21, 34, 55, BUCKETS)
WIDE_RUNS = 3
# A combination is an earlier one with a dearer option for one more feature. The first takes the
# cheapest option of each, and costs count from there.
NODE = record_type(parent=np.int64, option=np.int64, cost=float, gain=float, n_changes=np.int64)


class Sweep(NamedTuple):
    """Points that differ from a base in one feature, and in what its repair moved."""

    base: Floats
    points: Floats
    features: Ints
    extra_costs: Floats  # over the base
    gains: Floats  # in height


@kernel
def combine(
    space: RowSpace, plan: Round, swept: Points, features: Ints, starts: Ints, bar: float
) -> Floats:
    """The points that a round's sweeps suggest."""
    n_bases, n_features = plan.bases.cells.shape
    points, size = np.empty((n_bases * WIDE_RUNS * len(OFFSETS), n_features)), 0
    for at in range(n_bases):
        own, height = slice(starts[at], starts[at + 1]), plan.bases.heights[at]
        extra_costs, gains = np.empty(own.stop - own.start), np.empty(own.stop - own.start)
        for probe in range(len(gains)):
            extra_costs[probe] = swept.costs[own.start + probe] - plan.bases.costs[at]
            gains[probe] = swept.heights[own.start + probe] - height
        sweep = Sweep(plan.bases.cells[at], swept.cells[own], features[own], extra_costs, gains)
        n_runs, spare = WIDE_RUNS if at < plan.n_wide else 1, spare_of(plan, at)
        firsts, options = _undominated(sweep)
        for run in range(n_runs):  # each after the first blurs the gains
            nodes, front = _solve(space, sweep, firsts, options, spare, run > 0)
            first, last = 0, -1
            while first < len(front) - 1 and nodes[front[first]].gain < bar - height:
                first += 1
            for offset in OFFSETS:
                place = min(first + offset, len(front) - 1)
                if place > last and (run == 0 or offset % 2 == 0):
                    last = place
                    size += _trace(sweep, firsts, options, nodes, front[place], points[size]) > 1
    return points[:size]


@kernel
def _undominated(sweep: Sweep) -> tuple[Ints, Ints]:
    """For each feature, by rising cost, the probes that gain more than any cheaper; `KEEP` too."""
    n_features, n_probes = len(sweep.base), len(sweep.features)
    starts, options = np.zeros(n_features + 1, np.int64), np.empty(n_probes + n_features, np.int64)
    latest, earlier = np.empty(n_features, np.int64), np.empty(n_probes, np.int64)
    for feature in range(n_features):
        latest[feature] = KEEP
    for probe, feature in enumerate(sweep.features):
        earlier[probe], latest[feature] = latest[feature], probe
    for feature in range(n_features):
        start = starts[feature]
        options[start], end, probe = KEEP, start + 1, latest[feature]
        while probe != KEEP:
            if sweep.gains[probe] > -np.inf and (
                sweep.gains[probe] > 0 or sweep.extra_costs[probe] < 0
            ):
                place, end = end, end + 1
                while (
                    place > start
                    and _of(sweep.extra_costs, options[place - 1]) > sweep.extra_costs[probe]
                ):
                    options[place], place = options[place - 1], place - 1
                options[place] = probe
            probe = earlier[probe]
        size = start + 1
        for place in range(start + 1, end):
            if _of(sweep.gains, options[place]) > _of(sweep.gains, options[size - 1]):
                options[size], size = options[place], size + 1
        starts[feature + 1] = size
    return starts, options


@kernel
def _solve(
    space: RowSpace, sweep: Sweep, firsts: Ints, options: Ints, spare: float, is_blurred: bool
) -> tuple[Records, Ints]:
    """Combinations within `spare` of the base's cost, and the undominated ones by rising cost."""
    nodes, size = np.empty(1 + BUCKETS * len(sweep.base), NODE), 1
    root, width = nodes[0], 0.0
    root.cost, root.gain, root.n_changes = 0.0, 0.0, 0
    for feature in range(len(sweep.base)):
        cheapest, dearest = options[firsts[feature]], options[firsts[feature + 1] - 1]
        spare -= _of(sweep.extra_costs, cheapest)
        width += _of(sweep.extra_costs, dearest) - _of(sweep.extra_costs, cheapest)
        root.gain += _of(sweep.gains, cheapest)
        root.n_changes += _counts(space, sweep, feature, cheapest)
    per_cost = (BUCKETS - 1) / max(min(width, spare), 1e-300)
    # Of each bucket: its node or -1, and the most that it or a cheaper one gains.
    held, to_beat = np.empty(BUCKETS, np.int64), np.empty(BUCKETS)
    for bucket in range(BUCKETS):
        held[bucket], to_beat[bucket] = -1 if bucket else 0, root.gain
    front, n_front = np.zeros(BUCKETS, np.int64), 1
    for feature in range(len(sweep.base)):
        cheapest, n_earlier = options[firsts[feature]], size
        trust = 2 * uniform(space) if is_blurred else 1.0
        for option in range(firsts[feature] + 1, firsts[feature + 1]):
            probe = options[option]
            extra = _of(sweep.extra_costs, probe) - _of(sweep.extra_costs, cheapest)
            gain = trust * (_of(sweep.gains, probe) - _of(sweep.gains, cheapest))
            more = _counts(space, sweep, feature, probe) - _counts(space, sweep, feature, cheapest)
            for source in front[:n_front]:
                parent = nodes[source]
                if parent.cost + extra > spare:
                    break
                bucket = min(int((parent.cost + extra) * per_cost + 0.999), BUCKETS - 1)
                is_allowed = parent.n_changes + more <= space.max_changes
                if is_allowed and parent.gain + gain > to_beat[bucket]:
                    if held[bucket] < n_earlier:
                        held[bucket], size = size, size + 1
                    node, to_beat[bucket] = nodes[held[bucket]], parent.gain + gain
                    node.parent, node.option, node.cost = source, option, parent.cost + extra
                    node.gain, node.n_changes = parent.gain + gain, parent.n_changes + more
        if size > n_earlier:
            n_front, highest = 0, -np.inf
            for bucket in range(BUCKETS):
                if to_beat[bucket] > highest:
                    front[n_front], n_front, highest = held[bucket], n_front + 1, to_beat[bucket]
                to_beat[bucket] = highest
    return nodes, front[:n_front]


@subroutine
def _trace(
    sweep: Sweep, firsts: Ints, options: Ints, nodes: Records, at: int, point: Floats
) -> int:
    """Write a combination as a point, and return how many probes it takes."""
    copy_into(point, sweep.base)
    n_probes = 0
    for feature in range(len(point) - 1, -1, -1):
        probe = options[firsts[feature]]
        if at and nodes[at].option >= firsts[feature]:
            probe, at = options[nodes[at].option], nodes[at].parent
        if probe != KEEP:
            n_probes += 1
            for moved in range(len(point)):
                if sweep.points[probe, moved] != sweep.base[moved]:
                    point[moved] = sweep.points[probe, moved]
    return n_probes


@inline
def _counts(space: RowSpace, sweep: Sweep, feature: int, probe: int) -> int:
    """1 if the feature then has a change that counts towards `max_changes`."""
    value = sweep.base[feature] if probe == KEEP else sweep.points[probe, feature]
    is_changed = abs(value - space.row[feature]) > 0
    return space.moves[space.first_move[feature]].counts if is_changed else 0


@inline
def _of(values: Floats, probe: int) -> float:
    return 0.0 if probe == KEEP else values[probe]
