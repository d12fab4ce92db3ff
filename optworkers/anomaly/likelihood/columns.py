"""The fitted model of one column, and the log-likelihoods that it gives.

All columns count alike. One with no parents has a single term. One with parents has two,
which share its influence: how usual its value is, and how usual it is given theirs. The first
alone would miss a broken relation, and the second a row that is extreme in all related columns.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.settings import Record

# Stored detectors depend on these: a change needs a new format.
DEGREES_OF_FREEDOM = 30  # normal in the middle, yet no one wild cell outweighs all else
MISSING_DISTANCE = 0.8  # an empty cell counts as an ordinary value, neither central nor odd
CONDITIONAL_INFLUENCE = 0.6
_DISCOUNT = 0.95  # a pair that was seen once may be the anomaly, so it hardly counts
_FARTHEST = 1e100

# A column as numbers, or as positions in its levels, where one past the last means "new".
# NaN is an empty cell.
Cells = Mapping[str, Floats]


class Spread(Record):
    centre: float
    scale: PositiveFloat

    def distances(self, values: Floats) -> Floats:
        return np.clip((values - self.centre) / self.scale, -_FARTHEST, _FARTHEST)


class LogTails(Record):
    """Pulls in a long tail: a departure d from the centre becomes `log(1 + rate * d) / rate`."""

    centre: float
    lower_rate: NonNegativeFloat
    upper_rate: NonNegativeFloat

    def transform(self, values: Floats) -> Floats:
        departures = values - self.centre
        for sense, rate in ((-1, self.lower_rate), (1, self.upper_rate)):
            if rate:
                most = np.log1p(rate * np.abs(departures)) / rate
                departures = sense * np.minimum(sense * departures, most)
        return self.centre + departures

    def restore(self, transformed: Floats) -> Floats:
        departures = transformed - self.centre
        for sense, rate in ((-1, self.lower_rate), (1, self.upper_rate)):
            if rate:
                whole = np.expm1(np.minimum(rate * np.abs(departures), 200)) / rate
                departures = np.where(sense * departures > 0, sense * whole, departures)
        return self.centre + departures


class Mode(Record):
    """One of several clusters of a column's values, with nearly nothing between them."""

    centre: float
    lower_scale: PositiveFloat
    upper_scale: PositiveFloat
    peak: float  # the log-likelihood at its centre

    def log_likelihood(self, values: Floats) -> Floats:
        scales = np.where(values < self.centre, self.lower_scale, self.upper_scale)
        return self.peak + student(np.clip((values - self.centre) / scales, -_FARTHEST, _FARTHEST))


class _ColumnModel(Record):
    name: str
    context: str | None = None

    @property
    def parents(self) -> list[str]:
        return [] if self.context is None else [self.context]

    @property
    def term_names(self) -> list[str]:
        given = f"{self.name} given {', '.join(self.parents)}"
        return [self.name, given] if self.parents else [self.name]


class NumberModel(_ColumnModel):
    """Student's t, around a centre that a category (the context) and other numbers can move.

    A context level that is new, rare or empty uses the overall `spread`.
    """

    type: Literal["number"] = "number"
    tails: LogTails | None = None  # every spread is of the transformed values
    spread: Spread
    plain: Spread | None = None  # of the values as they are, if `spread` makes light of a tail
    modes: list[Mode] = Field(default_factory=list)  # if any, they judge the value by itself
    spread_by_level: list[Spread] = Field(default_factory=list)
    slopes: dict[str, float] = Field(default_factory=dict)  # on the parents' distances
    residual: Spread = Spread(centre=0, scale=1)

    @property
    def parents(self) -> list[str]:
        return [*super().parents, *self.slopes]

    def transform(self, values: Floats) -> Floats:
        return self.tails.transform(values) if self.tails else values

    def alone(self, values: Floats) -> Floats:
        """The log-likelihood of transformed values by themselves."""
        if not self.modes:
            return student(self.spread.distances(values))
        return np.max([mode.log_likelihood(values) for mode in self.modes], axis=0)

    def excess(self, values: Floats, transformed: Floats) -> Floats:
        """How much less likely the values would be if their long tail were a sign of anomalies."""
        plain = student((self.plain or self.spread).distances(values))
        return np.maximum(self.alone(transformed) - plain, 0)

    def distances_in_context(self, cells: Cells) -> Floats:
        centres, scales = self._in_context(cells)
        return np.clip((cells[self.name] - centres) / scales, -_FARTHEST, _FARTHEST)

    def expected(self, cells: Cells, distances: Cells) -> list[Floats]:
        """By itself (the nearest mode, if it has modes), and given its parents."""
        modes = np.array([each.centre for each in self.modes] or [self.spread.centre])
        found = [modes[np.searchsorted((modes[1:] + modes[:-1]) / 2, cells[self.name])]]
        if self.parents:
            centres, scales = self._in_context(cells)
            explained = np.zeros(len(found[0])) + self._explained(distances) + self.residual.centre
            found.append(centres + scales * np.nan_to_num(explained))
        return [self.tails.restore(each) if self.tails else each for each in found]

    def residuals(self, distances: Cells) -> Floats:
        """The part of the distance in context that the parents do not explain."""
        residuals = self.residual.distances(distances[self.name] - self._explained(distances))
        return np.where(np.isnan(residuals), distances[self.name], residuals)

    def _explained(self, distances: Cells) -> Floats | float:
        return sum(slope * distances[parent] for parent, slope in self.slopes.items())

    def _in_context(self, cells: Cells) -> tuple[Floats, Floats]:
        """Each row's centre and scale."""
        centres, scales = np.frombuffer(self._spreads).reshape(2, -1)
        levels = [-1] if self.context is None else positions(cells[self.context], len(centres) - 1)
        return centres[levels], scales[levels]

    @cached_property
    def _spreads(self) -> bytes:
        """Thousands of levels are too many to unpack for each batch. Bytes keep `==` working."""
        spreads = [*self.spread_by_level, self.spread]
        return np.array([(each.centre, each.scale) for each in spreads]).T.tobytes()


class Pairs(Record):
    """How often each level was seen with each level of a context. Unlisted pairs never were."""

    context_levels: list[NonNegativeInt]  # in rising order, and within each so are `levels`
    levels: list[NonNegativeInt]
    counts: list[PositiveInt] = Field(min_length=1)

    def log_shares(self, context: Floats, levels: Ints, overall: Floats) -> Floats:
        """Each count gives up a little, which is spread by the `overall` log shares."""
        seen_in = np.array(self.context_levels)
        totals = np.append(np.bincount(seen_in, self.counts), 0)
        given_up = np.append(np.bincount(seen_in), 0) * _DISCOUNT + 1
        contexts = positions(context, len(totals) - 1)
        keys, wanted = seen_in * len(overall) + self.levels, contexts * len(overall) + levels
        nearest = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        kept = (np.array(self.counts)[nearest] - _DISCOUNT) * (keys[nearest] == wanted)
        spread = given_up[contexts] * np.exp(overall)[levels]
        return np.log((kept + spread) / (totals[contexts] + 1))


class CategoryModel(_ColumnModel):
    """The frequencies of levels, overall and for each level of a context."""

    type: Literal["category"] = "category"
    levels: list[str]
    log_shares: list[float]  # of each level, then of a new one
    pairs: Pairs | None = None
    expected_in_context: float = 0.0  # stands in for an empty cell
    log_shares_by_level: list[list[float]] = Field(default_factory=list)  # format 1 has no `pairs`

    def is_whole(self) -> bool:
        rows, pairs = [self.log_shares, *self.log_shares_by_level], self.pairs
        lengths = (
            {len(pairs.context_levels), len(pairs.levels), len(pairs.counts)} if pairs else {1}
        )
        return {len(row) for row in rows} == {len(self.levels) + 1} and len(lengths) == 1

    def expected(self, cells: Cells, distances: Cells) -> list[Floats]:
        """The commonest level, overall and in each row's context."""
        table = np.array([*self.log_shares_by_level, self.log_shares])
        commonest = table[:, :-1].argmax(axis=1).astype(float)
        if self.pairs:
            order = np.argsort(self.pairs.counts, stable=True)  # the greatest is written last
            commonest = np.full(self.pairs.context_levels[-1] + 2, commonest[-1])
            commonest[np.take(self.pairs.context_levels, order)] = np.take(self.pairs.levels, order)
        contexts = positions(cells[self.context or self.name], len(commonest) - 1)
        return [np.full(len(contexts), commonest[-1]), commonest[contexts]]

    def terms(self, cells: Cells) -> list[Floats]:
        table = np.array([*self.log_shares_by_level, self.log_shares])
        expected = (np.exp(table) * table).sum(axis=1)  # stands in for an empty cell
        table = np.column_stack([table, expected])
        levels = positions(cells[self.name], len(self.log_shares))
        alone = table[-1, levels]
        if self.context is None:
            return [alone]
        context = cells[self.context]
        if self.pairs is None:
            return share_influence(alone, table[positions(context, len(table) - 1), levels])
        given = self.pairs.log_shares(context, levels, table[-1])
        is_incomplete = np.isnan(cells[self.name] + context)
        return share_influence(alone, np.where(is_incomplete, self.expected_in_context, given))


class GapModel(Record):
    """The log-likelihood of an empty cell, in a column that had some. A filled one has 0."""

    name: str
    context: str | None = None
    log_likelihoods: list[float] = Field(min_length=1)  # for each context level, then overall

    @property
    def term_name(self) -> str:
        return f"{self.name} is empty"

    def term(self, cells: Cells) -> Floats:
        table = np.array(self.log_likelihoods)
        level = -1 if self.context is None else positions(cells[self.context], len(table) - 1)
        return np.isnan(cells[self.name]) * table[level]


def share_influence(alone: Floats, given: Floats) -> list[Floats]:
    return [(1 - CONDITIONAL_INFLUENCE) * alone, CONDITIONAL_INFLUENCE * given]


def student(distances: Floats) -> Floats:
    squares = np.where(np.isnan(distances), MISSING_DISTANCE, distances) ** 2
    return -(DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(squares / DEGREES_OF_FREEDOM)


def positions(codes: Floats, last: int) -> Ints:
    """Codes as indices, with `last` for empty cells and for any beyond it."""
    return np.fmin(codes, last).astype(np.int64)
