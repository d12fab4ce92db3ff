"""Tells impossible rows from those that only the margin blocks, and finds what is in reach."""

import numpy as np

from optworkers.counterfactual.problem.solution import Solutions, Status, Stop
from optworkers.counterfactual.solvers.backend import Reach
from optworkers.counterfactual.solvers.clock import Clock
from optworkers.counterfactual.solvers.nearest import NearestChanges
from optworkers.counterfactual.solvers.schedule import Chunk, Schedule


def explain_shortfall(chunk: Chunk, records: Solutions) -> None:
    """Complete the records of the rows whose search ran to its end and found no answer."""
    has_ended = (records.lower_bound == np.inf) | (records.stop == Stop.NO_PROOFS)
    rows = np.flatnonzero((has_ended & (records.cost == np.inf))[: chunk.clock.n_kept])
    if len(rows) == 0:
        return
    problem, own = chunk.problem, records.take(rows)
    clock = Clock(len(rows), problem.time_limit - chunk.clock.spent[rows], chunk.clock.deadline)
    short = Chunk(problem, chunk.backends, chunk.limits.take(rows), chunk.targets.take(rows), clock)
    nearest = NearestChanges(short, own)
    if (reach := _find_reach(short, own)) and reach.answers is not None:
        nearest.consider(reach.answers, reach.attained[:, None], reach.is_thorough)
    _mark_impossible(short, own)
    nearest.bisect()
    nearest.round_off()
    own.seconds[:] += clock.spent
    for whole, part in zip(records, own, strict=True):
        whole[rows] = part
    chunk.clock.charge(rows, clock.spent[: clock.n_kept])


def _mark_impossible(chunk: Chunk, records: Solutions) -> None:
    """Of the rows that are proved to have no answer which clears the margin."""
    lowest, highest, is_proved = records.lowest, records.highest, records.lower_bound == np.inf
    lower, upper = chunk.targets.lower[:, 0], chunk.targets.upper[:, 0]
    is_impossible = (lowest > highest) | (lowest > upper) | (highest < lower)
    if len(in_doubt := np.flatnonzero(is_proved & ~is_impossible)):
        as_written = Schedule(chunk, as_written=True).solve(in_doubt).take(in_doubt)
        is_open = as_written.status == Status.UNKNOWN
        records.stop[in_doubt[is_open]] = as_written.stop[is_open]
        is_impossible[in_doubt] = as_written.lower_bound == np.inf
    records.status[is_proved & is_impossible] = Status.INFEASIBLE


def _find_reach(chunk: Chunk, records: Solutions) -> Reach | None:
    """Fill in `lowest` and `highest`, as far as a backend can tell."""
    if chunk.problem.n_requirements > 1:
        return None
    # Far out, rounding swamps a bound; a change nearby is still worth telling.
    box, is_vast = chunk.staging.trusted_box()
    instances = Schedule(chunk, as_written=True).whole(box)
    if reach := next(filter(None, (each.reach(instances) for each in chunk.backends)), None):
        chunk.clock.spent += reach.seconds
        sense = np.where(instances.lower[:, 0] > -np.inf, 1, -1)
        furthest = np.where(is_vast, np.inf, sense * reach.bound)
        others = np.where(furthest == -np.inf, -np.inf, np.inf)
        lowest, highest = np.where(sense > 0, [others, furthest], [furthest, others])
        records.lowest[:], records.highest[:] = -lowest, highest
    return reach
