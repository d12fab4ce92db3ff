"""A mixed-integer program, built in blocks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem.solution import Stop


class Linear(NamedTuple):
    """Several linear functions of a program's columns, with a line of weights for each."""

    columns: Ints
    weights: Floats
    constant: Floats


class Outcome(NamedTuple):
    values: Floats | None  # of the columns, if they cost less than the cutoff
    lower_bound: float  # infinite if nothing is below the cutoff
    stop: Stop


class Program:
    """Columns run from zero to their `upper`, and each row adds up to within its two ends.

    A switch lets a column leave zero only while a binary has a given value. It is kept apart from
    the rows, since as a row it needs a big M, which only some solvers can afford.
    """

    def __init__(self) -> None:
        self.upper, self.costs, self.whole = np.empty(0), np.empty(0), np.empty(0, np.bool_)
        self.row_lower, self.row_upper, self.row_scale = np.empty(0), np.empty(0), np.empty(0)
        self.switched, self.switches = np.empty(0, np.int64), np.empty(0, np.int64)
        self.switch_is_on: Flags = np.empty(0, np.bool_)
        # The largest ratio of a big M to the differences that must not be lost beside it.
        self.conditioning = 1.0
        self.is_for_proof = True  # else only its answer is wanted
        self._entries = [(self.switched, self.switched, self.costs)]

    def add_columns(self, upper: Floats, costs: ArrayLike = 0, whole: ArrayLike = False) -> Ints:
        first = len(self.upper)
        self.upper = np.append(self.upper, upper)
        self.costs = np.append(self.costs, np.broadcast_to(costs, len(upper)))
        self.whole = np.append(self.whole, np.broadcast_to(whole, len(upper)))
        return np.arange(first, len(self.upper))

    def add_rows(self, lower: ArrayLike, upper: ArrayLike, *terms: tuple[Ints, Floats]) -> None:
        """A term is columns with a matrix, or with a vector to give each row one of the columns."""
        entries = []
        for own_columns, own_values in terms:
            places = np.nonzero(own_values)
            entries.append((places[0], own_columns[places[-1]], own_values[places]))
        count = len(terms[0][1])
        self.add_sparse_rows(count, lower, upper, *map(np.concatenate, zip(*entries, strict=True)))

    def add_sparse_rows(
        self, count: int, lower: ArrayLike, upper: ArrayLike, *entries: np.ndarray
    ) -> None:
        """The entries are three arrays: each one's row among the new ones, column and value."""
        rows, columns, values = entries
        swings = np.zeros(count)
        np.maximum.at(swings, rows, np.abs(values) * self.units[columns])
        self._entries.append((len(self.row_lower) + rows, columns, values))
        self.row_lower = np.append(self.row_lower, np.broadcast_to(lower, count))
        self.row_upper = np.append(self.row_upper, np.broadcast_to(upper, count))
        self.row_scale = np.append(self.row_scale, np.where(swings > 0, swings, 1))

    def require(self, functions: Linear, lower: Floats, upper: Floats) -> None:
        """Rows whose tolerance is small beside both their terms and what is asked of them."""
        has_end = np.isfinite(lower) | np.isfinite(upper)
        weights = functions.weights[has_end]
        lower, upper = (lower - functions.constant)[has_end], (upper - functions.constant)[has_end]
        self.add_rows(lower, upper, (functions.columns, weights))
        swings = np.abs(weights * self.upper[functions.columns]).max(axis=1, initial=0)
        asked, scale = np.maximum(lower, -upper), self.row_scale[len(self.row_scale) - len(upper) :]
        scale[:] = np.where(swings > 0, np.clip(abs(asked), 1e-3 * scale, scale), abs(asked))
        scale[scale == 0] = 1
        self.note_conditioning(swings[asked > 0] / asked[asked > 0])

    def add_switches(self, columns: Ints, binaries: Ints, is_on: bool) -> None:
        """Each column must be zero unless its binary is 1, or unless it is 0."""
        self.switched = np.append(self.switched, columns)
        self.switches = np.append(self.switches, binaries)
        self.switch_is_on = np.append(self.switch_is_on, np.full(len(columns), is_on))

    def note_conditioning(self, ratios: Floats) -> None:
        self.conditioning = float(ratios.max(initial=self.conditioning))

    @property
    def units(self) -> Floats:
        """A unit for each column in which a continuous one runs from 0 to 1."""
        return np.where(self.whole | (self.upper == 0), 1.0, self.upper)

    @property
    def entries(self) -> tuple[Ints, Ints, Floats]:
        rows, columns, values = map(np.concatenate, zip(*self._entries, strict=True))
        return rows, columns, values

    def add_big_m_rows(self, largest: float) -> None:
        """Write as rows the switches whose big M is at most `largest`."""
        fits = self.upper[self.switched] <= largest
        columns, is_on = self.switched[fits], self.switch_is_on[fits]
        big_m = self.upper[columns]
        terms = (
            (columns, np.ones(len(big_m))),
            (self.switches[fits], np.where(is_on, -1, 1) * big_m),
        )
        self.add_rows(-np.inf, big_m * ~is_on, *terms)

    def settle_switches(self, lower: Floats, upper: Floats) -> None:
        """Given bounds on all columns, hold at zero those whose binary is fixed against them."""
        is_off = np.where(self.switch_is_on, upper[self.switches] == 0, lower[self.switches] == 1)
        upper[self.switched[is_off]] = 0
