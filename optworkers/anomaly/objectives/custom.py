"""A user's own function of the scores, as an objective for the search."""

from collections.abc import Callable
from numbers import Real

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.anomaly.objectives.tail import SD_GUARD
from optworkers.anomaly.objectives.tiles import pass_seconds, scores_of
from optworkers.anomaly.optimizers.space import Space
from optworkers.errors import InputError

ScoreFunction = Callable[[Floats], float]


class CustomObjective:
    """The function gets each row's standardised score, and returns a number to maximize."""

    outcome_names: tuple[str, ...] = ("objective",)

    def __init__(self, log_likelihood: Floats, function: ScoreFunction) -> None:
        self._matrix, self._function = log_likelihood, function
        self.space = Space(log_likelihood.shape[1], has_tau=False)
        self.seconds_per_candidate = 10 * pass_seconds(*log_likelihood.shape)

    def outcomes(self, candidates: Floats) -> Floats:
        return np.array([[self.value(weights)] for weights in self.space.weights(candidates)])

    def value(self, weights: Floats) -> float:
        scores = scores_of(self._matrix, weights)
        finite = scores[scores < np.inf]
        value = self._function((scores - finite.mean()) / (finite.std() + SD_GUARD))
        if not isinstance(value, Real) or not np.isfinite(value := float(value)):
            raise InputError(f"`objective` should return one finite number, not {value!r:.80}.")
        return value
