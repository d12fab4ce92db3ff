"""What every method of solving offers to the portfolio."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop

SLOW_ROW_SECONDS = 0.5
PAUSE_SECONDS = 0.05


class Attempts(NamedTuple):
    """What a backend found for each instance. The portfolio rechecks and prices every answer."""

    found: Flags
    answers: Floats  # whole rows, which mean nothing where none was found
    lower_bound: Floats  # no answer costs less; inf proves that there is none
    stop: Ints
    seconds: Floats

    @classmethod
    def blank(cls, instances: Instances) -> "Attempts":
        count, stop = len(instances.scores), Stop.WORK_LIMIT.value
        found, answers = np.zeros(count, bool), instances.limits.rows.copy()
        return cls(found, answers, np.zeros(count), np.full(count, stop), np.zeros(count))

    def take(self, which: Ints | slice) -> "Attempts":
        return Attempts._make(values[which] for values in self)


class Reach(NamedTuple):
    """How near each instance gets to its one finite edge, in score."""

    attained: Floats  # by some allowed change; NaN if none was found
    # No allowed change gets further. Infinite towards the edge if nothing is known, and infinite
    # away from it if the rules allow no answer at all.
    bound: Floats
    seconds: Floats
    answers: Floats | None = None  # the changes that attain it, as whole rows
    is_thorough: bool = False  # a longer search would hardly get further, even without a bound


def no_instances(problem: Problem) -> Instances:
    """An empty batch, on which a backend can warm up."""
    n_features, nothing = len(problem.space.features), np.empty(0)
    limits, excluded = (
        problem.space.limits(np.empty((0, n_features))),
        np.zeros((0, 0, n_features), bool),
    )
    scores = np.empty((0, problem.n_requirements))
    return Instances(limits, scores, scores, scores, scores, excluded, nothing, nothing, nothing)


def pauses(stop: float = np.inf) -> Iterator[float]:
    """The times at which a kernel is to return and be called again, up to `stop`; at least one.

    Python hears Ctrl-C only between those calls.
    """
    while True:
        yield min(time.monotonic() + PAUSE_SECONDS, stop)
        if time.monotonic() >= stop:
            return


class Backend(ABC):
    """Solves the instances of one problem. Not for two threads at once.

    The constructor is cheap and compiles nothing. No row's result depends on its batch or on
    earlier rows, time limits aside.
    """

    # The share of a row's remaining time that it gets when another backend follows.
    time_share = 1.0
    # The rows of the first chunk, and how long later ones should take. More spreads a high cost
    # for each call.
    first_chunk, chunk_seconds = 4, 0.1
    takes_formulas = False  # whether it knows that derived features follow the others

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @classmethod
    @abstractmethod
    def supports(cls, problem: Problem) -> bool: ...

    @abstractmethod
    def describe(self, has_lower: bool, has_upper: bool) -> str:
        """The method in a few words, for `optworkers check`, given which ends the target has."""

    @abstractmethod
    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        """A rough guess from the problem alone, which sizes the parts of a job."""

    def warm_up(self) -> None:  # noqa: B027
        """Compile or load the kernels, so that no row's time pays for that."""

    @abstractmethod
    def solve(self, instances: Instances, deadline: float) -> Attempts:
        """Attempts for the first instances: at least one, and none begun after `deadline`.

        The deadline is on the clock of `time.monotonic`. A row stops within milliseconds of its
        own `seconds`, and kernels return to Python at each of the `pauses`.
        """

    def reach(self, instances: Instances) -> Reach | None:
        """For a problem of one requirement, with little work; None if this backend cannot tell."""
        return None


class RowByRow(Backend):
    """A backend so slow that a loop in Python costs it nothing."""

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        return SLOW_ROW_SECONDS

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        attempts = Attempts.blank(instances)
        for at in range(len(attempts.found)):
            started = time.monotonic()
            if at and started > deadline:
                return Attempts._make(values[:at] for values in attempts)
            answer, attempts.lower_bound[at], attempts.stop[at] = self.solve_row(
                instances.take(slice(at, at + 1)), started + instances.seconds[at]
            )
            if answer is not None:
                attempts.found[at], attempts.answers[at] = True, answer
            attempts.seconds[at] = time.monotonic() - started
        return attempts

    @abstractmethod
    def solve_row(self, instance: Instances, deadline: float) -> tuple[Floats | None, float, Stop]:
        """The answer if one was found, a lower bound, and why the work stopped."""
