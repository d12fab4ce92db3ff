"""What a job says of one feature: where it may go, and at what price."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from optworkers.counterfactual.problem.formula import Formula


class Share(NamedTuple):
    """A limit that is this fraction of the row's absolute value."""

    fraction: float


class Switch(NamedTuple):
    """An entry of a category's price list."""

    source: str | None  # None is every level
    level: str
    cost: float


@dataclass(frozen=True)
class Feature:
    """A number, or a category if it has levels. A field that is a string names an input column."""

    name: str
    low: float | str = -np.inf  # bounds limit movement: they widen to take in the row's own value
    high: float | str = np.inf
    weight: float | str = 1.0
    scale: float = 1.0  # the unit of distance
    integer: bool = False
    step: float = 0.0  # a changed value is a multiple of this
    direction: Literal["up", "down", "any"] = "any"
    max_up: float | Share | str = np.inf
    max_down: float | Share | str = np.inf
    immutable: bool = False
    missing: tuple[float, ...] = ()  # codes: a row keeps its own, and no answer lands on one
    may_be_empty: bool = False  # an empty cell stays empty
    levels: tuple[str, ...] = ()
    ordered: bool = False  # distance counts levels; otherwise every switch is a distance of 1
    allowed: tuple[str, ...] | None = None  # the levels that an answer may switch to; None is all
    drop_first: bool = False  # where a model takes it one-hot, the first level has no input
    weight_up: float | str | None = None  # these two are `weight` unless they are given
    weight_down: float | str | None = None
    fixed_cost: float | str | None = None  # the action space's `sparsity` unless it is given
    switch_cost: tuple[Switch, ...] = ()  # in place of weight and distance; it bars other switches
    immutable_if: str | None = None  # in the rows where this column is not zero
    counts: bool = True  # whether a change of it counts towards `max_changes`
    keeps_fraction: bool = False  # it is an integer only by default, so a row's own may be none
    formula: Formula | None = None  # if it is derived: it follows other features, at no cost
    is_read: bool = True  # from the input; else a row's own cell comes from the formula too
    is_input: bool = True  # of the models; else only formulas read it
    # If it is derived only for a network that takes a feature after a curve: that feature's name,
    # and the curve as a formula in `x`. Users never see it.
    curve: tuple[str, str] | None = None
    # A category that tables and models hold as columns of 0 and 1: for each level but the last,
    # that column's name and its place among all columns.
    dummies: tuple[tuple[str, int], ...] = ()

    @property
    def destinations(self) -> list[int]:
        """The positions of the levels that some row may switch to, in order."""
        allowed = set(self.levels if self.allowed is None else self.allowed)
        if self.switch_cost:
            allowed &= {switch.level for switch in self.switch_cost}
        return (
            [] if self.immutable else [at for at, lvl in enumerate(self.levels) if lvl in allowed]
        )

    @property
    def columns(self) -> list[str]:
        """The input columns that its limits and its prices come from."""
        limits = self.low, self.high, self.max_up, self.max_down, self.immutable_if
        prices = self.weight, self.weight_up, self.weight_down, self.fixed_cost
        return [field for field in (*limits, *prices) if isinstance(field, str)]


def table_layout(features: Sequence[Feature]) -> list[tuple[str, int, int | None]]:
    """Each column of a row: its name, its feature, and the level that it marks if it is a dummy."""
    layout: list[tuple[str, int, int | None]]
    layout = [(each.name, at, None) for at, each in enumerate(features) if not each.dummies]
    for place, name, at, level in sorted(
        (place, name, at, level)
        for at, feature in enumerate(features)
        for level, (name, place) in enumerate(feature.dummies)
    ):
        layout.insert(place, (name, at, level))
    return layout
