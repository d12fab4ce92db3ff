"""What solving a batch of rows yields."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints


class Status(IntEnum):
    """Lower-cased, these names are the statuses that users see."""

    OPTIMAL = 0
    FEASIBLE = 1
    SATISFIED = 2
    INFEASIBLE = 3
    UNKNOWN = 4


class Stop(IntEnum):
    """Why work on a row stopped, whatever had been found. Users see these names lower-cased."""

    FINISHED = 0  # the bound is within the gap of the answer or of the ceiling, or is infinite
    TIME_LIMIT = 1
    WORK_LIMIT = 2  # a backend ran out of room, or leaves a row like this to the next
    NUMERICAL = 3
    RUNTIME_DISAGREES = 4  # the model's own runtime rejected answer after answer
    CRASHED = 5  # the process of HiGHS died, twice
    NO_PROOFS = 6  # the search through `predict` came to its end, which proves nothing
    ON_THRESHOLD = 7  # a cheaper change lies so near a tree's threshold that it fails as a float32


class Solutions(NamedTuple):
    """A record for each answer, and for each row without one, ordered by row and then by rank."""

    position: Ints  # the record's row in the batch
    rank: Ints
    status: Ints
    # Why the record is not settled or, if it is optimal, why its next alternative is not. An
    # `unknown` row that has finished is one that only the margin blocks.
    stop: Ints
    answer: Floats  # (records, features); where there is none, the nearest change or else the row
    achieved: Floats  # (records, requirements): the answer's scores, by a fresh forward pass
    cost: Floats  # inf where there is no answer
    lower_bound: Floats
    seconds: Floats
    # Where infeasible: no allowed change scores outside [lowest, highest]. An infinite end was
    # not examined; lowest > highest means that the rules alone allow no answer.
    lowest: Floats
    highest: Floats
    nearest: Floats  # the first score of that nearest change; NaN if none is known

    @classmethod
    def blank(cls, rows: Floats, scores: Floats) -> "Solutions":
        count = len(rows)
        return cls(
            position=np.arange(count),
            rank=np.zeros(count, np.int64),
            status=np.full(count, Status.UNKNOWN.value),
            stop=np.full(count, Stop.FINISHED.value),
            answer=rows.copy(),
            achieved=scores.copy(),
            cost=np.full(count, np.inf),
            lower_bound=np.zeros(count),
            seconds=np.zeros(count),
            lowest=np.full(count, -np.inf),
            highest=np.full(count, np.inf),
            nearest=np.full(count, np.nan),
        )

    @classmethod
    def concatenate(cls, pieces: list["Solutions"]) -> "Solutions":
        if len(pieces) == 1:
            return pieces[0]
        return cls._make(map(np.concatenate, zip(*pieces, strict=True)))

    def take(self, which: Ints | Flags | slice) -> "Solutions":
        return Solutions._make(values[which] for values in self)
