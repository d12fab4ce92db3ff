"""The `Predictor` of a model that has no structure: its scores are its own predictions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from optworkers._util.arrays import Floats

# How far a prediction may vary with its batch or machine, as a share of it: 64 float32 roundings.
VARIATION = 2.0**-18
# Predictions that differ by more than this share of the largest are not those of one model.
SAME_MODEL = 3e-5


@dataclass(frozen=True, eq=False)
class BlackBox:
    """A whole number, such as a label or a sum of points, is taken to be exact."""

    score: Callable[[Floats], Floats]  # from rows to (rows, scores); NaN where there is none
    n_features: int
    n_scores: int = 1
    least_size: float = 0.0  # a smaller score varies as much as one of this size

    @property
    def error_slopes(self) -> Floats:
        return np.zeros(self.n_features)

    def measure(self, rows: Floats) -> tuple[Floats, Floats]:
        scores = self.score(rows) if len(rows) else np.empty((0, self.n_scores))
        scores = np.where(np.isinf(scores), np.nan, scores)
        return scores, self.error_at(scores)

    def error_at(self, scores: Floats) -> Floats:
        sizes = np.fmax(abs(scores), self.least_size)
        return np.where(scores == np.rint(scores), 0.0, VARIATION * sizes)


def predict_alike(one: Floats, other: Floats) -> bool:
    if one.shape != other.shape:
        return False
    size = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, 0, SAME_MODEL * size, equal_nan=True)
