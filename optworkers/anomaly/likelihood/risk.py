"""What labels add to rarity: for each term, which of its values or levels mark known anomalies.

The log odds of an anomaly are a sum of one step function for each term, fitted by boosting.py.
"""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.likelihood.columns import Cells, positions
from optworkers.anomaly.settings import Record


class RiskCurve(Record):
    term: str
    edges: list[float] | None  # between a number's steps; a category has a step for each level
    risks: list[float] = Field(min_length=2)  # of each step, then of an empty cell; 0 is usual

    @model_validator(mode="after")
    def _a_risk_for_each_step(self) -> Self:
        if self.edges is not None and len(self.risks) != len(self.edges) + 2:
            raise ValueError(f"the risk curve of {self.term!r} is incomplete")
        return self

    def at(self, features: Cells) -> Floats:
        return np.array(self.risks)[steps_of(features[self.term], self.edges, len(self.risks) - 1)]


def steps_of(values: Floats, edges: list[float] | None, empty: int) -> Ints:
    if edges is None:
        return positions(values, empty)
    # With a few dozen edges, counting beats a binary search, whose branches cannot be predicted.
    steps = (values > np.array(edges)[:, None]).sum(axis=0, dtype=np.uint8).astype(np.int64)
    return np.where(np.isnan(values), empty, steps)
