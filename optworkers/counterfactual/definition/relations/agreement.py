"""Whether a column is a formula of others, to within the way that the table was stored."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.problem.formula import Formula

Cells = Mapping[str, Floats]  # columns by name

# The share by which a number may be off: as a double, as a float32, and as text of six digits.
DOUBLE_NOISE, FLOAT32_NOISE, TEXT_NOISE = 1e-12, 2e-7, 6e-6
DECIMALS = range(-4, 8)
NUDGE = 1e-8  # of a unit; it takes every tie upwards, as spreadsheets and databases do


class Derivation(NamedTuple):
    """`name = formula`."""

    name: str
    formula: Formula
    unrounded: Formula  # the middle of what is rounded to one value
    # For each of `columns`: a cell may be off by this share of itself, and by half of this unit.
    noises: tuple[float, ...]
    units: tuple[float, ...]

    def __str__(self) -> str:
        return f"{self.name} = {self.formula}"

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name, *self.formula.names)

    def breaks(self, cells: Cells) -> Flags:
        """An empty cell breaks nothing, nor does a row where the formula is undefined."""
        formula, columns = self.unrounded, [cells[name] for name in self.columns]
        values = formula(cells)
        own_error, *errors = (
            noise * np.abs(column) + unit / 2
            for column, noise, unit in zip(columns, self.noises, self.units, strict=True)
        )
        excess = np.abs(values - columns[0]) - own_error
        if len(rows := np.flatnonzero(excess > 0)):
            # An operand's error counts for more in a small difference, or at a tie in `round`.
            own, sense = {n: cells[n][rows] for n in formula.names}, np.sign(columns[0] - values)
            for name, error in zip(formula.names, errors, strict=True):
                ends = [formula(own | {name: own[name] + s * error[rows]}) for s in (1, -1)]
                excess[rows] -= np.fmax.reduce(sense[rows] * (ends - values[rows]), initial=0)
        return excess > 0


class Storage(NamedTuple):
    """How exactly a column holds its numbers."""

    decimals: int | None  # the fewest that write every value, if there are such
    unit: float  # of the last of them; else 0
    noise: float
    is_float32: bool


def storage_of(column: Floats) -> Storage:
    values = np.clip(column[np.isfinite(column)], -1e30, 1e30)
    largest, some = np.abs(values).max(initial=0), values[:: len(values) // 32 or 1]
    kind = np.float32 if (values.astype(np.float32) == values).all() else np.float64

    def has(decimals: int, own: Floats) -> bool:
        return np.allclose(np.round(own, decimals).astype(kind), own, rtol=1e-15, atol=0)

    decimals = next((each for each in DECIMALS if has(each, some) and has(each, values)), None)
    unit = 0.0 if decimals is None else 10.0**-decimals
    # Halves and small whole numbers are float32 by chance.
    is_float32 = kind is np.float32 and bool(
        largest > 2**24 * unit or (np.round(values, decimals or 0) != values).any()
    )
    if decimals is None:  # generously, for ratios such as a / (b + 1e-6), if the spread is far more
        noise = np.clip(1e-4 * values.std() / largest, FLOAT32_NOISE, TEXT_NOISE)
    elif largest >= 1e6 * unit and all(float(f"{x:.6g}") == x for x in some):
        noise = TEXT_NOISE
    else:  # a float32 may have been written as text
        is_short = unit < 1 and (some.astype(np.float32).astype(str).astype(float) == some).all()
        noise = FLOAT32_NOISE if is_float32 or is_short else DOUBLE_NOISE
    return Storage(decimals, unit, float(noise), is_float32)


def as_stored(
    name: str, formula: Formula, cells: Cells, storages: Mapping[str, Storage]
) -> Derivation:
    """The formula with the rounding that agrees best with a column. It may still disagree."""
    own, *operands = (storages[each] for each in (name, *formula.names))
    noises = own.noise, *(max(own.noise, each.noise) for each in operands)
    exact = (0.0,) * len(operands)
    ways = [Derivation(name, formula, formula, noises, (0.0, *exact))] + [
        Derivation(name, rounded, formula.then("+", bias * own.unit), noises, (own.unit, *exact))
        for rounded, bias in _roundings(formula, own.decimals)
    ]
    if 0 < own.unit < 1:  # a table that was rounded as a whole, after the column was computed
        units = own.unit, *(each.unit * (each.unit <= own.unit) for each in operands)
        ways.append(ways[not formula.is_linear]._replace(units=units))

    def faults(way: Derivation) -> tuple[int, bool]:
        """How many rows disagree, and whether some agree only since a tie may go either way."""
        n_broken = min(int(way.breaks(cells).sum()), len(cells[name]) // 2)
        if n_broken or way.formula is formula:
            return n_broken, False
        return 0, bool((np.abs(way.formula(cells) - cells[name]) > own.unit / 2).any())

    (_, is_unsure), best = min(((faults(way), way) for way in ways), key=lambda pair: pair[0])
    if is_unsure or any(each.is_float32 for each in operands):
        return best._replace(formula=_doubted(best.formula))
    return best


def _roundings(formula: Formula, decimals: int | None) -> Iterator[tuple[Formula, float]]:
    """The plainest first, each with the share of a unit that it adds on average."""
    if decimals is None:
        return
    yield formula.then("round", decimals), 0
    yield formula.then("+", float(f"{NUDGE / 10**decimals:g}")).then("round", decimals), 0
    shift, back = ("*", "/") if decimals > 0 else ("/", "*")
    scaled = formula.then(shift, 10 ** abs(decimals)) if decimals else formula
    for whole, bias in (
        (scaled.then("floor"), -0.5),
        (scaled.then("+", NUDGE).then("floor"), -0.5),
        (scaled.then("negative").then("floor").then("negative"), 0.5),
    ):
        yield whole.then(back, 10 ** abs(decimals)) if decimals else whole, bias


def _doubted(formula: Formula) -> Formula:
    """Such that no answer lands on a tie, since nothing tells which way the table takes it."""
    doubt = FLOAT32_NOISE * (formula.operation in ("round", "floor"))
    return replace(formula, operands=tuple(map(_doubted, formula.operands)), doubt=doubt)
