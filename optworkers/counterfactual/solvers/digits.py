"""Rechecks a backend's answers from scratch, and makes them answers that a person can read."""

from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints, cells_where
from optworkers.counterfactual.problem import ActionSpace, Instances, Limits, Problem, Targets
from optworkers.counterfactual.problem.action_space import changed

# The share of the gap that is spent on short numbers; backends close the rest.
ROUNDING_SHARE = 0.5
# Rounding lengthens a move by at most this share, however little the move costs.
MOST_OVERSHOOT = 1e-3
# A value on a bound or a constraint can only give way, and by so small a share of what it could
# have gained that the margin covers it.
GIVE_SHARE = 1e-2
# Each try keeps more digits. The last, 0, keeps them all.
FINENESS = (1.0, 1e-2, 1e-5, 0.0)
NOISE = 1e-14  # what arithmetic leaves on a value, as a share of it
MOST_RESTORED = 4  # constraints in one answer
BISECTIONS = 40


class Checked(NamedTuple):
    answers: Floats
    scores: Floats
    needed: Floats  # how far inside its interval each score must be to hold in any runtime
    obeys: Flags  # whether the answer meets every rule


def recheck(
    problem: Problem, instances: Instances, targets: Targets, answers: Floats, tidy: bool
) -> Checked:
    """Measure each answer as it will be written: with the fewest digits at which it holds."""
    space, limits = problem.space, instances.limits
    answers = space.snap(limits.rows, answers)
    if not tidy:
        scores, errors = problem.measure(answers)
        return Checked(
            answers, scores, targets.allowance - errors, _obeys(space, instances, answers)
        )
    _retract_free_moves(problem, instances, answers)
    shape = targets.scores.shape
    checked = Checked(answers.copy(), np.empty(shape), np.empty(shape), np.empty(shape[0], bool))
    pending = np.arange(len(answers))
    for fineness in FINENESS:
        own = instances.take(pending) if len(pending) < len(answers) else instances
        rounded = _rounded(problem, own.limits, answers[pending], fineness)
        scores, errors = problem.measure(rounded)
        needed, obeys = targets.allowance[pending] + errors, _obeys(space, own, rounded)
        for kept, fresh in zip(checked, (rounded, scores, needed, obeys), strict=True):
            kept[pending] = fresh
        depth = np.minimum(scores - targets.lower[pending], targets.upper[pending] - scores)
        pending = pending[~(obeys & (depth >= needed).all(axis=1))]
        if len(pending) == 0:
            break
    return checked


def steps_hold_as_float32(
    problem: Problem, limits: Limits, targets: Targets, answers: Floats
) -> Flags:
    """A multiple such as 1.8 is another number as a float32, and a tree may split between them."""
    if not problem.space.has_inexact_step.any():
        return np.ones(len(answers), bool)
    is_inexact = changed(limits.rows, answers) & problem.space.has_inexact_step
    scores = problem.score(np.where(is_inexact, answers.astype(np.float32), answers))
    return np.all((targets.lower <= scores) & (scores <= targets.upper), axis=1)


def _obeys(space: ActionSpace, instances: Instances, answers: Floats) -> Flags:
    obeys = space.allows(instances.limits, answers)
    if instances.excluded.shape[1]:
        is_kept = ~changed(instances.limits.rows, answers)
        obeys &= np.all(np.any(instances.excluded & is_kept[:, None], axis=2), axis=1)
    return obeys


def _rounded(problem: Problem, limits: Limits, answers: Floats, fineness: float) -> Floats:
    """Lengthen each continuous move to a round number, at a cost that the gap can absorb."""
    space = problem.space
    cells = cells_where(changed(limits.rows, answers) & (space.steps == 0))
    if fineness == 0 or len(row := cells[0]) == 0:
        return answers
    values, moves = answers[cells], answers[cells] - limits.rows[cells]
    costs, gap = space.cost(limits, answers), 0.9 * ROUNDING_SHARE * problem.gap
    with np.errstate(divide="ignore", invalid="ignore"):
        affordable = gap * costs[row] / np.bincount(row)[row] / limits.prices[cells]
    noise = NOISE * (abs(values) + abs(moves))
    reach = np.maximum(fineness * np.fmin(affordable, MOST_OVERSHOOT * abs(moves)), noise)
    outward = _roundest(values, np.sign(moves), reach, noise)
    inward = _roundest(values, -np.sign(moves), np.maximum(GIVE_SHARE * reach, noise), noise)
    fits = (limits.low[cells] <= outward) & (outward <= limits.high[cells])
    rounded = answers.copy()
    rounded[cells] = np.where(fits, outward, inward)
    if not space.constraints:
        return rounded
    _restore_constraints(space, limits, rounded, cells, reach, noise)
    is_too_dear = space.cost(limits, rounded) > (1 + gap + NOISE) * costs
    return np.where(is_too_dear[:, None], answers, rounded)


def _restore_constraints(
    space: ActionSpace,
    limits: Limits,
    rounded: Floats,
    cells: tuple[Ints, ...],
    reach: Floats,
    noise: Floats,
) -> None:
    """Where rounding broke a constraint, the value with the most room in it follows the others."""
    (row, feature), give = cells, np.maximum(GIVE_SHARE * reach, noise)
    for _ in range(min(len(space.constraints), MOST_RESTORED)):
        totals = space.totals(limits.rows, rounded)
        misses = (np.clip(totals, limits.least, limits.most) - totals)[row]
        terms = space.terms.T[feature]
        worst = (abs(misses) * (terms != 0)).argmax(axis=1)
        miss, term = misses[np.arange(len(row)), worst], terms[np.arange(len(row)), worst]
        room = abs(term) * reach * (miss != 0)
        most_room = np.zeros(len(rounded))
        np.maximum.at(most_room, row, room)
        chosen = np.flatnonzero((room == most_room[row]) & (room > 0))
        chosen = chosen[np.unique(row[chosen], return_index=True)[1]]
        if len(chosen) == 0:
            return
        own, shift = (row[chosen], feature[chosen]), miss[chosen] / term[chosen]
        sides = row[chosen], worst[chosen]
        slack = np.where(limits.least[sides] == limits.most[sides], noise[chosen], give[chosen])
        rounded[own] = _roundest(rounded[own] + shift, np.sign(shift), slack, noise[chosen])


def _roundest(values: Floats, sense: Floats, reach: Floats, noise: Floats) -> Floats:
    """The number with the fewest digits within `reach` on one side of each value, or `noise`."""
    best = values
    for coarser in (0, 1):
        exponent = np.floor(np.log10(reach + noise)) + coarser
        # Powers of ten are exact only from 1 to 1e22, so divide by one for a fraction.
        up, down = 10.0 ** np.clip(-exponent, 0, 22), 10.0 ** np.clip(exponent, 0, 22)
        rounded = sense * np.ceil((sense * values - noise) * up / down) * down / up + 0.0
        best = np.where(abs(rounded - values) <= reach + noise, rounded, best)
    return best


def _retract_free_moves(problem: Problem, instances: Instances, answers: Floats) -> None:
    """A number of no weight costs the same at any distance. Move it no further than is needed."""
    space, limits = problem.space, instances.limits
    is_free = (limits.prices == 0) & ~space.is_category
    if not is_free.any():
        return
    is_free &= changed(limits.rows, answers)
    for _ in range(is_free.sum(axis=1).max(initial=0)):
        which = np.flatnonzero(is_free.any(axis=1))
        own, feature = instances.take(which), is_free[which].argmax(axis=1)
        is_free[which, feature] = False
        cells, best = (np.arange(len(which)), feature), answers[which]
        too_near = own.limits.rows[cells]
        for _ in range(BISECTIONS):
            trial = best.copy()
            trial[cells] = (too_near + best[cells]) / 2
            trial = space.snap(own.limits.rows, trial)
            scores = problem.score(trial)
            is_inside = ((own.lower <= scores) & (scores <= own.upper)).all(axis=1)
            holds = is_inside & space.allows(own.limits, trial)
            best[holds], too_near = trial[holds], np.where(holds, too_near, trial[cells])
        answers[which] = best
