"""After each answer that no more time would improve, seeks the next.

That is the cheapest which leaves out part of every earlier one.
"""

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.problem.solution import Solutions, Status, Stop
from optworkers.counterfactual.solvers.schedule import Chunk, Schedule

FINAL_STOPS = Stop.NO_PROOFS, Stop.ON_THRESHOLD


def with_alternatives(chunk: Chunk, best: Solutions) -> Solutions:
    """The records of a chunk by row and rank, given the best one of each row."""
    problem, rounds, last = chunk.problem, [best], best
    final_stop, known_bound = best.stop.copy(), best.lower_bound
    # These have a column for each round.
    excluded = problem.space.moved(chunk.limits.rows, best.answer)[:, None]
    costs, bounds, stops = best.cost[:, None], best.lower_bound[:, None], best.stop[:, None]
    is_kept = np.ones(costs.shape, bool)
    while True:
        goes_on = (last.status == Status.FEASIBLE) & np.isin(last.stop, FINAL_STOPS)
        goes_on |= last.status == Status.OPTIMAL
        goes_on &= is_kept.sum(axis=1) < problem.alternatives
        if len(rows := np.flatnonzero(goes_on)) == 0:
            break
        last = Schedule(chunk, excluded).solve(rows, known_bound)
        final_stop[rows], known_bound = last.stop[rows], last.lower_bound.copy()
        # Within the gap, or after an unproved answer, it may be cheaper than earlier ones. It then
        # takes the place of the first of those, and has only that one's proof.
        overtakes = last.cost[:, None] < costs
        at = np.flatnonzero(overtakes.any(axis=1))
        first = overtakes[at].argmax(axis=1)
        last.lower_bound[at] = np.minimum(last.lower_bound[at], bounds[at, first])
        is_open = last.lower_bound[at] < (1 - problem.proof_gap) * last.cost[at]
        last.status[at[is_open]], last.stop[at[is_open]] = (
            Status.FEASIBLE,
            stops[at, first][is_open],
        )
        # An earlier answer can even be this one with a needless change.
        changes = problem.space.moved(chunk.limits.rows, last.answer)[:, None]
        is_kept &= ~overtakes | (changes & ~excluded).any(axis=2)
        rounds.append(last.take(last.cost < np.inf))
        excluded = np.concatenate([excluded, changes], axis=1)
        costs = np.column_stack([costs, last.cost])
        bounds = np.column_stack([bounds, last.lower_bound])
        stops = np.column_stack([stops, last.stop])
        is_kept = np.column_stack([is_kept, last.cost < np.inf])
    kept = [found.take(is_kept[found.position, at]) for at, found in enumerate(rounds)]
    return _ranked(Solutions.concatenate(kept), final_stop, chunk.clock.spent)


def _ranked(found: Solutions, final_stop: Ints, spent: Floats) -> Solutions:
    """Cheapest first. A row's last record says why its search ended, and takes its other time."""
    records = found.take(np.lexsort((found.cost, found.position)))
    row = records.position
    records.rank[:] = np.arange(len(row)) - np.searchsorted(row, row)
    last = np.flatnonzero(np.diff(row, append=-1))
    records.stop[last] = np.where(final_stop == Stop.FINISHED, records.stop[last], final_stop)
    records.seconds[last] += np.maximum(spent - np.bincount(row, records.seconds), 0)
    return records
