"""Combines the probes of a sweep, as if their gains added up: a multiple-choice knapsack."""

from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import inline, kernel, subroutine
from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.solvers.black_box.pool import Points
from optworkers.counterfactual.solvers.black_box.row_space import (
    NO_MOVE,
    RowSpace,
    is_changed,
    move_to,
    uniform,
)
from optworkers.counterfactual.solvers.black_box.sweeps import Round, spare_of

BUCKETS = 192  # of cost; each keeps the combination that gains most
KEEP = -1  # as the probe of a feature that stays as it is in the base
# Gains do not quite add up, so these neighbours of the first sufficient combination are tried too.
OFFSETS = (-34, -13, -5, -2, -1, 0, 1, 2, 3, 5, 8, 13, 21, 34, 55, BUCKETS)
WIDE_RUNS = 4
LEAST_PROMISE, PROMISE_DECAY = 0.08, 0.8


class Sweep(NamedTuple):
    """Points that differ from a base in one feature, and in what its repair moved."""

    base: Floats
    points: Floats
    features: Ints
    extra_costs: Floats  # over the base
    gains: Floats  # in height


@kernel
def combine(
    space: RowSpace,
    plan: Round,
    swept: Points,
    features: Ints,
    starts: Ints,
    bar: float,
    promise: Floats,
) -> Floats:
    """The points that a round's sweeps suggest. Wide sweeps also update each move's promise."""
    n_bases, n_features = plan.bases.cells.shape
    points, size = np.empty((n_bases * WIDE_RUNS * len(OFFSETS), n_features)), 0
    for at in range(n_bases):
        own, height = slice(starts[at], starts[at + 1]), plan.bases.heights[at]
        extra_costs, gains = np.empty(own.stop - own.start), np.empty(own.stop - own.start)
        for probe in range(len(gains)):
            extra_costs[probe] = swept.costs[own.start + probe] - plan.bases.costs[at]
            gains[probe] = swept.heights[own.start + probe] - height
        sweep = Sweep(plan.bases.cells[at], swept.cells[own], features[own], extra_costs, gains)
        if at < plan.n_wide:
            _update_promise(space, sweep, promise)
        n_runs = WIDE_RUNS if at < plan.n_wide else 1
        size += _combinations(space, sweep, bar - height, spare_of(plan, at), n_runs, points[size:])
    return points[:size]


@kernel
def _combinations(
    space: RowSpace, sweep: Sweep, needed: float, spare: float, n_runs: int, points: Floats
) -> int:
    """Write points that should gain about what is needed, and return how many.

    They cost at most `spare` more than the base. Each run after the first blurs the gains.
    """
    starts, options = _undominated(sweep)
    choices, size = np.empty((2, len(sweep.base), BUCKETS), np.int64), 0
    probes, sources = choices[0], choices[1]
    for run in range(n_runs):
        front, gains = _fill_table(space, sweep, starts, options, spare, run > 0, probes, sources)
        first, last = 0, -1
        while first < len(front) - 1 and gains[front[first]] < needed:
            first += 1
        for offset in OFFSETS:
            place = min(first + offset, len(front) - 1)
            if place > last and (run == 0 or offset % 2 == 0):
                last = place
                size += _trace(sweep, probes, sources, front[place], points[size]) > 1
    return size


@kernel
def _update_promise(space: RowSpace, sweep: Sweep, promise: Floats) -> None:
    """Note how much each new move gained at best, beside the best of all. Above 1 is untried."""
    best, overall = np.full(len(promise), -1.0), 0.0
    for probe, feature in enumerate(sweep.features):
        at = move_to(space, feature, sweep.points[probe, feature])
        if at != NO_MOVE and at != move_to(space, feature, sweep.base[feature]):
            best[at] = max(best[at], sweep.gains[probe], 0.0)
            overall = max(overall, best[at])
    for at in range(len(promise)):
        if best[at] >= 0 and overall > 0:
            seen = max(np.sqrt(best[at] / overall), LEAST_PROMISE)
            promise[at] = seen if promise[at] > 1 else max(seen, PROMISE_DECAY * promise[at])


@kernel
def _undominated(sweep: Sweep) -> tuple[Ints, Ints]:
    """For each feature, by rising cost, the probes that gain more than any cheaper; `KEEP` too."""
    n_features, n_probes = len(sweep.base), len(sweep.features)
    starts, options = np.zeros(n_features + 1, np.int64), np.empty(n_probes + n_features, np.int64)
    latest, earlier = np.full(n_features, KEEP), np.empty(n_probes, np.int64)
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
def _fill_table(
    space: RowSpace,
    sweep: Sweep,
    starts: Ints,
    options: Ints,
    spare: float,
    is_blurred: bool,
    probes: Ints,
    sources: Ints,
) -> tuple[Ints, Floats]:
    """The buckets of the undominated combinations by rising cost, and each bucket's gain.

    For each feature and bucket, it notes the probe that was taken and the bucket before that.
    Costs count from each feature's cheapest option.
    """
    width = 0.0
    for feature in range(len(sweep.base)):
        cheapest = _of(sweep.extra_costs, options[starts[feature]])
        spare -= cheapest
        width += _of(sweep.extra_costs, options[starts[feature + 1] - 1]) - cheapest
    per_cost = (BUCKETS - 1) / max(min(width, spare), 1e-300)
    # Each is (before and after a feature, buckets).
    costs, gains = np.zeros((2, BUCKETS)), np.zeros((2, BUCKETS))
    changes, front = np.zeros((2, BUCKETS), np.int64), np.zeros(BUCKETS, np.int64)
    size, old = 1, 0
    for feature in range(len(sweep.base)):
        has_choice = starts[feature + 1] - starts[feature] > 1 or options[starts[feature]] != KEEP
        if not has_choice and not is_changed(space, sweep.base, feature):
            for bucket in front[:size]:
                probes[feature, bucket], sources[feature, bucket] = KEEP, bucket
            continue
        new, cheapest = 1 - old, _of(sweep.extra_costs, options[starts[feature]])
        trust = 2 * uniform(space) if is_blurred else 1.0
        gains[new] = -np.inf
        for probe in options[starts[feature] : starts[feature + 1]]:
            extra, gain = _of(sweep.extra_costs, probe) - cheapest, trust * _of(sweep.gains, probe)
            is_change = space.counts[feature] and is_changed(
                space, sweep.base if probe == KEEP else sweep.points[probe], feature
            )
            for source in front[:size]:
                cost = costs[old, source] + extra
                if cost > spare:
                    break
                bucket, n_changes = (
                    min(int(cost * per_cost + 0.999), BUCKETS - 1),
                    changes[old, source] + is_change,
                )
                if (
                    gains[old, source] + gain > gains[new, bucket]
                    and n_changes <= space.max_changes
                ):
                    costs[new, bucket], gains[new, bucket] = cost, gains[old, source] + gain
                    changes[new, bucket] = n_changes
                    probes[feature, bucket], sources[feature, bucket] = probe, source
        size, old, highest = 0, new, -np.inf
        for bucket in range(BUCKETS):
            if gains[new, bucket] > highest:
                front[size], size, highest = bucket, size + 1, gains[new, bucket]
    return front[:size], gains[old]


@subroutine
def _trace(sweep: Sweep, probes: Ints, sources: Ints, bucket: int, point: Floats) -> int:
    """Write the combination of a bucket as a point, and return how many probes it takes."""
    for feature in range(len(point)):
        point[feature] = sweep.base[feature]
    n_probes = 0
    for feature in range(len(point) - 1, -1, -1):
        probe, bucket = probes[feature, bucket], sources[feature, bucket]
        if probe != KEEP:
            n_probes += 1
            for moved in range(len(point)):
                if sweep.points[probe, moved] != sweep.base[moved]:
                    point[moved] = sweep.points[probe, moved]
    return n_probes


@inline
def _of(values: Floats, probe: int) -> float:
    return 0.0 if probe == KEEP else values[probe]
