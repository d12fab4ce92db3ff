"""Rounds the numbers of an answer, so that a person can read and copy them."""

import numpy as np

from optworkers._util.arrays import Floats, Ints, cells_where
from optworkers.counterfactual.problem import ActionSpace, Limits, Problem
from optworkers.counterfactual.problem.requirements import ROUNDING_SHARE

# Rounding lengthens a move by at most this share, however little the move costs.
MOST_OVERSHOOT = 1e-3
# A value on a bound or a constraint can only give way, and by so small a share of what it could
# have gained that the margin covers it.
GIVE_SHARE = 1e-2
# Each try keeps more digits. The last, 0, keeps them all.
FINENESS = (1.0, 1e-2, 1e-5, 0.0)
NOISE = 1e-14  # what arithmetic leaves on a value, as a share of it
MOST_RESTORED = 4  # constraints in one answer


def shortened(problem: Problem, limits: Limits, answers: Floats, fineness: float) -> Floats:
    """Lengthen each continuous move to a round number, at a cost that the gap can absorb."""
    space = problem.space
    cells = cells_where(space.moved(limits.rows, answers) & (space.steps == 0))
    if fineness == 0 or len(row := cells[0]) == 0:
        return answers.copy()
    values, moves = answers[cells], answers[cells] - limits.rows[cells]
    costs, gap = space.cost(limits, answers), ROUNDING_SHARE * problem.gap
    with np.errstate(divide="ignore", invalid="ignore"):
        affordable = gap * costs[row] / np.bincount(row)[row] / limits.prices.rate(*cells, moves)
    noise = NOISE * (abs(values) + abs(moves))
    reach = np.maximum(fineness * np.fmin(affordable, MOST_OVERSHOOT * abs(moves)), noise)
    outward = _roundest(values, np.sign(moves), reach, noise)
    inward = _roundest(values, -np.sign(moves), np.maximum(GIVE_SHARE * reach, noise), noise)
    fits = (limits.low[cells] <= outward) & (outward <= limits.high[cells])
    rounded = answers.copy()
    rounded[cells] = np.where(fits, outward, inward)
    rounded = space.completed(limits.rows, rounded)
    if not space.constraints:
        return rounded
    _restore_constraints(space, limits, rounded, cells, reach, noise)
    rounded = space.completed(limits.rows, rounded)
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
        totals = space.totals(limits, rounded)
        misses = np.clip(totals, limits.least, limits.most) - totals
        at = np.flatnonzero(misses.any(axis=1).take(row))
        row, feature, give, reach, noise = row[at], feature[at], give[at], reach[at], noise[at]
        misses, terms = misses[row], space.terms.T[feature]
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
