"""An even sample of a table that streams past, and how much evidence a relation needs."""

import numpy as np

from optworkers._util.arrays import Floats

SAMPLE_CELLS = 2_000_000
# The chance that any relation of a kind is found among independent columns is at most about this.
FALSE_ALARMS = 1e-3


def breaks_needed(n_candidates: float) -> float:
    """How often chance must be expected to break a relation, for it to be no luck that it holds."""
    return float(np.log(max(n_candidates, 1) / FALSE_ALARMS))


class Sample:
    """Every `stride`-th row. A cell that is no amount, or no known level, is NaN."""

    def __init__(self, n_columns: int) -> None:
        self.stride, self._n_rows = 1, 0
        self._pieces = [np.empty((n_columns, 0))]

    def add(self, columns: Floats) -> None:
        first, self._n_rows = -self._n_rows % self.stride, self._n_rows + columns.shape[1]
        self._pieces.append(columns[:, first :: self.stride])
        while self._n_rows * len(columns) > self.stride * SAMPLE_CELLS:
            self._pieces, self.stride = [piece[:, ::2] for piece in self._joined()], 2 * self.stride
        self._pieces[-1] = self._pieces[-1].copy()  # so that the block can go

    @property
    def columns(self) -> Floats:
        """A line for each column."""
        return self._joined()[0]

    def _joined(self) -> list[Floats]:
        if len(self._pieces) > 1:
            self._pieces = [np.hstack(self._pieces)]
        return self._pieces
