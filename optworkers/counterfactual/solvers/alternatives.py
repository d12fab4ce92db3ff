"""After each answer that no more time would improve, seeks the next.

That is the cheapest which leaves out part of every earlier one.
"""

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem.solution import Solutions, Status, Stop
from optworkers.counterfactual.solvers.schedule import Chunk, Schedule


def with_alternatives(chunk: Chunk, best: Solutions) -> Solutions:
    """The records of a chunk by row and rank, given the best one of each row."""
    n_rows, rounds, last = len(best.cost), [best], best
    # These three have a column for each round.
    excluded: Flags = chunk.problem.space.moved(chunk.limits.rows, best.answer)[:, None]
    costs: Floats = best.cost[:, None]
    is_kept: Flags = np.ones((n_rows, 1), bool)
    final_stop = best.stop.copy()
    is_unproved = np.zeros(n_rows, bool)
    while True:
        goes_on = (last.status == Status.FEASIBLE) & (last.stop == Stop.NO_PROOFS)
        is_unproved |= goes_on
        goes_on |= last.status == Status.OPTIMAL
        goes_on &= is_kept.sum(axis=1) < chunk.problem.alternatives
        if len(rows := np.flatnonzero(goes_on)) == 0:
            break
        bound = last.lower_bound
        last = Schedule(chunk, excluded).solve(rows, bound)
        # What leaves out part of an unproved answer may still be dearer than a better one with it.
        last.lower_bound[is_unproved] = bound[is_unproved]
        last.status[is_unproved & (last.cost < np.inf)] = Status.FEASIBLE
        last.stop[is_unproved & (last.stop == Stop.FINISHED)] = Stop.NO_PROOFS
        final_stop[rows], has_answer = last.stop[rows], last.cost < np.inf
        rounds.append(last.take(has_answer))
        changes = chunk.problem.space.moved(chunk.limits.rows, last.answer)[:, None]
        # Within the gap, an earlier answer can turn out to be this one with a needless change.
        makes_them_all = ~(changes & ~excluded).any(axis=2)
        is_kept &= ~(makes_them_all & (last.cost[:, None] < costs))
        is_kept = np.column_stack([is_kept, has_answer])
        excluded = np.concatenate([excluded, changes], axis=1)
        costs = np.column_stack([costs, last.cost])
    kept = [found.take(is_kept[found.position, at]) for at, found in enumerate(rounds)]
    return _ranked(Solutions.concatenate(kept), final_stop, chunk.clock.spent, is_unproved)


def _ranked(found: Solutions, final_stop: Ints, spent: Floats, is_unproved: Flags) -> Solutions:
    """Cheapest first. A row's last record says why its search ended, and takes its other time."""
    records = found.take(np.lexsort((found.cost, found.position)))
    row = records.position
    records.rank[:] = np.arange(len(row)) - np.searchsorted(row, row)
    is_last = np.diff(row, append=-1) != 0
    is_open = is_unproved[row] & (records.status == Status.FEASIBLE)
    records.status[~is_last & ~is_open] = Status.OPTIMAL
    records.stop[:] = np.where(is_open, Stop.NO_PROOFS, Stop.FINISHED)
    records.stop[is_last] = final_stop
    records.seconds[is_last] += np.maximum(spent - np.bincount(row, records.seconds), 0)
    # An answer that overtook earlier ones has only their bound, which rules out less than its own.
    for rank in reversed(range(records.rank.max())):
        at = np.flatnonzero((records.rank == rank) & ~is_last)
        records.lower_bound[at] = np.minimum(records.lower_bound[at], records.lower_bound[at + 1])
    return records
