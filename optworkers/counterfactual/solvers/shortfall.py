"""Tells impossible rows from those that only the margin blocks, and finds what is in reach."""

import numpy as np

from optworkers._util.arrays import Ints
from optworkers.counterfactual.problem.solution import Solutions, Status, Stop
from optworkers.counterfactual.solvers.backend import Reach
from optworkers.counterfactual.solvers.nearest import NearestChanges
from optworkers.counterfactual.solvers.schedule import Chunk, Schedule


def explain_shortfall(chunk: Chunk, records: Solutions) -> None:
    """Complete the records of the rows whose search ran to its end and found no answer."""
    is_proved = records.lower_bound == np.inf
    has_ended = is_proved | (records.stop == Stop.NO_PROOFS)
    if len(rows := np.flatnonzero(has_ended & (records.cost == np.inf))) == 0:
        return
    before, nearest = chunk.clock.spent.copy(), NearestChanges(chunk, records, rows)
    if (reach := _find_reach(chunk, records, rows)) and reach.answers is not None:
        nearest.consider(reach.answers, reach.attained[:, None])
    _mark_impossible(chunk, records, np.flatnonzero(is_proved))
    nearest.bisect()
    records.seconds[:] += chunk.clock.spent - before


def _mark_impossible(chunk: Chunk, records: Solutions, rows: Ints) -> None:
    """Of rows that are proved to have no answer which clears the margin."""
    lowest, highest = records.lowest[rows], records.highest[rows]
    lower, upper = chunk.targets.lower[rows, 0], chunk.targets.upper[rows, 0]
    is_impossible = (lowest > highest) | (lowest > upper) | (highest < lower)
    if len(in_doubt := rows[~is_impossible]):
        as_written = Schedule(chunk, as_written=True).solve(in_doubt).take(in_doubt)
        is_open = as_written.status == Status.UNKNOWN
        records.stop[in_doubt[is_open]] = as_written.stop[is_open]
        is_impossible[~is_impossible] = as_written.lower_bound == np.inf
    records.status[rows[is_impossible]] = Status.INFEASIBLE


def _find_reach(chunk: Chunk, records: Solutions, rows: Ints) -> Reach | None:
    """Fill in `lowest` and `highest`, as far as a backend can tell."""
    if chunk.problem.n_requirements > 1:
        return None
    # Far out, rounding swamps a bound; a change nearby is still worth telling.
    box, is_vast = chunk.staging.trusted_box()
    seconds = np.full(len(rows), chunk.problem.time_limit)
    schedule = Schedule(chunk, as_written=True)
    instances = schedule.instances(box, rows, np.zeros(len(is_vast)), seconds)
    if reach := next(filter(None, (each.reach(instances) for each in chunk.backends)), None):
        chunk.clock.charge(rows, reach.seconds)
        sense = np.where(instances.lower[:, 0] > -np.inf, 1, -1)
        furthest = np.where(is_vast[rows], np.inf, sense * reach.bound)
        others = np.where(furthest == -np.inf, -np.inf, np.inf)
        lowest, highest = np.where(sense > 0, [others, furthest], [furthest, others])
        records.lowest[rows], records.highest[rows] = -lowest, highest
    return reach
