"""What an answer must achieve: each score of each predictor must end in an interval."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem.action_space import ActionSpace, Limits

SMALLEST_GAP = 1e-6  # no solver's tolerances allow a finer proof
WIDEST_GAP_UNDER_MAX_COST = 1e-4
# A search closes a little under half of the gap. The rest pays for short numbers in the answer.
SEARCH_SHARE, ROUNDING_SHARE = 0.4995, 0.45


class Predictor(Protocol):
    """A model's scores, as a function of the rows of an action space. It must pickle.

    A score is the model's output before any sigmoid or the like. Where the target is a class,
    there is a score for each other class: by how much the wanted class leads it.
    """

    @property
    def n_scores(self) -> int: ...

    @property
    def error_slopes(self) -> Floats:
        """For each feature, how fast the error of `measure` can grow with one raw unit of it."""

    def measure(self, rows: Floats) -> tuple[Floats, Floats]:
        """The exact scores, and how far a runtime's can be from them, both as (rows, scores).

        No row's figures depend on the other rows.
        """

    def error_at(self, scores: Floats) -> Floats:
        """The part of that error which scores of this size bring by themselves, at any row."""


@dataclass(frozen=True, eq=False)
class Problem:
    """All that the rows of a job share. Each score of each predictor is one requirement."""

    space: ActionSpace
    predictors: tuple[Predictor, ...]
    alternatives: int = 1
    gap: float = 1e-4
    time_limit: float = 5.0
    ends: tuple[bool, bool] = (True, True)  # whether a target may have a lower end, and an upper

    @property
    def proof_gap(self) -> float:
        """An answer is optimal once a lower bound is within this share of its cost."""
        return max(self.gap, SMALLEST_GAP)

    @property
    def search_gap(self) -> float:
        """Under a `max_cost` it stays small, since it could hide the only affordable answer."""
        widest = np.inf if self.space.max_cost == np.inf else WIDEST_GAP_UNDER_MAX_COST
        return SEARCH_SHARE * min(self.proof_gap, widest)

    @cached_property
    def requirements(self) -> list[slice]:
        """The requirements of each predictor, as columns of `measure` and of `Instances.lower`."""
        ends = np.cumsum([0, *(predictor.n_scores for predictor in self.predictors)]).tolist()
        return list(map(slice, ends, ends[1:]))

    @property
    def n_requirements(self) -> int:
        return self.requirements[-1].stop

    def measure(self, rows: Floats) -> tuple[Floats, Floats]:
        scores, errors = zip(*(p.measure(rows) for p in self.predictors), strict=True)
        return np.hstack(scores), np.hstack(errors)

    def score(self, rows: Floats) -> Floats:
        return self.measure(rows)[0]


class Targets(NamedTuple):
    """The requirements on each row. All but the last are (rows, requirements), in score units."""

    scores: Floats  # of the row itself
    lower: Floats  # the interval as written; an end may be infinite
    upper: Floats
    # An answer must be inside that interval by this much, and by its own error on top.
    allowance: Floats
    margin: Floats  # how far inside to aim at first, which is enough for nearly every answer
    is_met: Flags  # whether the row meets every requirement as it is, in any runtime

    def take(self, which: Ints | Flags | slice) -> "Targets":
        return Targets._make(values[which] for values in self)


class Instances(NamedTuple):
    """Rows for a backend to solve. All arrays are C-ordered, with a line for each row."""

    limits: Limits
    # These four are (rows, requirements).
    scores: Floats  # of the row itself
    lower: Floats  # each score must end in [lower, upper]; an end may be infinite
    upper: Floats
    tolerance: Floats  # by how much an answer may miss that interval
    excluded: Flags  # (rows, sets, features): no answer may change every feature of a set
    ceiling: Floats  # dearer answers are of no use: the cost of a known one, or inf
    known_bound: Floats  # no answer costs less
    seconds: Floats  # each row's own time limit

    def take(self, which: Ints | Flags | slice) -> "Instances":
        return Instances._make([self.limits.take(which), *(values[which] for values in self[1:])])
