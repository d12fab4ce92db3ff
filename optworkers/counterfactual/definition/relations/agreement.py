"""Whether a column is a formula of others, to within the column's own rounding."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.problem.formula import Formula

Cells = Mapping[str, Floats]  # columns by name

# By how much storing a number may change it: as a float32, and as text of six digits.
FLOAT32_NOISE, TEXT_NOISE = 2e-7, 6e-6
DECIMALS = range(-4, 8)


class Derivation(NamedTuple):
    """`name = formula`, where each cell may be off by the share `noise`."""

    name: str
    formula: Formula
    noise: float = FLOAT32_NOISE

    def __str__(self) -> str:
        return f"{self.name} = {self.formula}"

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name, *self.formula.names)

    def breaks(self, cells: Cells) -> Flags:
        """An empty cell breaks nothing, nor does a row where the formula is undefined."""
        stored, values = cells[self.name], self.formula(cells)
        excess = np.abs(values - stored) - self.noise * np.abs(stored)
        if len(rows := np.flatnonzero(excess > 0)):
            # Noise in an operand counts for more in a small difference, or at a tie in `round`.
            own = {name: cells[name][rows] for name in self.formula.names}
            for name, column in own.items():
                ends = [self.formula(own | {name: column * (1 + s * self.noise)}) for s in (1, -1)]
                excess[rows] -= np.fmax.reduce(np.abs(ends - values[rows]), initial=0)
        return excess > 0


def decimals_of(values: Floats) -> int | None:
    """The fewest decimals that write every value, if there are such."""
    values = values[~np.isnan(values)]
    as_float32 = _are_float32(values)
    for decimals in DECIMALS:
        if all(_is_rounded(some, decimals, as_float32) for some in (values[:32], values)):
            return decimals
    return None


def as_stored(name: str, formula: Formula, decimals: int | None) -> Iterator[Derivation]:
    """The ways in which a column of so many decimals may hold a formula, the plainest first."""
    yield Derivation(name, formula)
    if decimals is not None:
        yield Derivation(name, formula.then("round", decimals))
    if decimals == 0:
        yield Derivation(name, formula.then("floor"))
    yield Derivation(name, formula, TEXT_NOISE)


def _are_float32(values: Floats) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float32) == values).all())


def _is_rounded(values: Floats, decimals: int, as_float32: bool) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.round(values, decimals)
    if as_float32:
        return bool((rounded.astype(np.float32) == values).all())
    return bool((np.abs(rounded - values) <= 1e-15 * np.abs(values)).all())
