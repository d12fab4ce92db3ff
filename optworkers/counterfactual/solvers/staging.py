"""Boxes around each row that grow by stages, since vast bounds would swamp any tolerance.

A near answer needs a small margin, and its cost usually rules out all that is outside its box.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.problem import Limits, Problem

# Each box reaches as far as the rounding error needs to grow to this many margins.
BOX_RADII = (10.0, 1e3, 1e6)
# A box is skipped unless the bounds are this many times wider, so ordinary jobs take one solve.
WORTH_A_STAGE = 10.0


class Stage(NamedTuple):
    applies: Flags  # to each row
    box: Limits
    exit_costs: Floats  # no answer outside the box costs less


class Staging:
    def __init__(self, problem: Problem, limits: Limits, margins: Floats) -> None:
        self._space, self._limits, self._margin = problem.space, limits, margins.max(axis=1)
        self._slopes = np.max([each.error_slopes for each in problem.predictors], axis=0)
        self._slopes[problem.space.is_derived] = 0  # their operands bound them

    def __iter__(self) -> Iterator[Stage]:
        """The last stage has every row's whole bounds."""
        for radius in BOX_RADII:
            if (applies := self._widths > WORTH_A_STAGE * radius).any():
                reaches = radius * self._units
                exit_costs = self._exit_costs(reaches)
                box = self._space.narrowed(self._limits, reaches)
                yield Stage(applies & (exit_costs < np.inf), box, exit_costs)
        count = len(self._margin)
        yield Stage(np.ones(count, bool), self._limits, np.full(count, np.inf))

    def trusted_box(self) -> tuple[Limits, Flags]:
        """The bounds, and the rows whose bounds were so vast that they are cut to the first box."""
        is_vast = self._widths > WORTH_A_STAGE * BOX_RADII[1]
        if not is_vast.any():
            return self._limits, is_vast
        reaches = np.where(is_vast, BOX_RADII[0], np.inf)[:, None] * self._units
        return self._space.narrowed(self._limits, reaches), is_vast

    @cached_property
    def _widths(self) -> Floats:
        """How many margins the rounding error can grow by, within each row's bounds."""
        spans = self._limits.high - self._limits.low
        with np.errstate(divide="ignore", invalid="ignore"):
            spans *= self._slopes
            return np.fmax.reduce(spans, axis=1, initial=0) / self._margin

    @cached_property
    def _units(self) -> Floats:
        """How far each feature of each row moves for one margin of error; inf if it adds none."""
        with np.errstate(divide="ignore", invalid="ignore"):
            units = np.where(self._slopes > 0, self._margin[:, None] / self._slopes, np.inf)
        units = np.maximum(units, self._space.steps)
        return np.where(units > 0, units, 1.0)

    def _exit_costs(self, reaches: Floats) -> Floats:
        limits, prices = self._limits, self._limits.prices
        costs = np.full(len(reaches), np.inf)
        for end, rates in (limits.high, prices.up), (limits.low, prices.down):
            is_cut = abs(end - limits.rows) > reaches
            own = np.where(is_cut, prices.fee + rates * np.where(is_cut, reaches, 0), np.inf)
            costs = np.minimum(costs, own.min(axis=1))
        return costs
