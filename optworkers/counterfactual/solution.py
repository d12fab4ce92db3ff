"""What the solvers return."""

from enum import IntEnum
from typing import NamedTuple

from optworkers.arrays import Floats, Ints


class Status(IntEnum):
    """Lower-cased, these names are the statuses that users see."""

    OPTIMAL = 0
    FEASIBLE = 1
    SATISFIED = 2
    INFEASIBLE = 3
    UNKNOWN = 4


class Targets(NamedTuple):
    """For each row, the band as written on the network's score, and how far inside it to aim."""

    floor: Floats  # -inf where there is none
    top: Floats  # inf where there is none
    margin: Floats


class Solutions(NamedTuple):
    """Records for the first `rows_done` rows of a batch, ordered by row and then by rank."""

    rows_done: int
    position: Ints  # the record's row in the batch
    rank: Ints
    status: Ints
    answer: Floats  # (records, features); NaN where there is no answer
    achieved: Floats  # the answer's score, by a forward pass of the whole network
    cost: Floats
    lower_bound: Floats
    seconds: Floats
    # Where infeasible: no allowed change scores outside [lowest, highest]. An infinite end was
    # not examined; lowest > highest means that the rules alone allow no answer.
    lowest: Floats
    highest: Floats
    # Records that are `unknown` because only the margin blocks them, not the time limit.
    blocked_by_margin: Ints
