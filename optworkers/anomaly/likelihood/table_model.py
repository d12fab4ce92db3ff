"""The models of all columns together: from a table's cells to the matrix that weights act on."""

from base64 import b64decode
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator

from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.likelihood.columns import (
    CategoryModel,
    Cells,
    GapModel,
    NumberModel,
    share_influence,
    student,
)
from optworkers.anomaly.likelihood.risk import RiskCurve
from optworkers.anomaly.settings import Record

NEIGHBOURS = "distance to similar rows"
RISK = "likeness to known anomalies"
# Stored detectors depend on these three. Beyond its knee, evidence grows this many times as fast.
_KNEE, EVIDENCE_BOOST, _SATURATION = 3.0, 8.0, 256.0
_BLOCK_CELLS = 60_000  # with their temporaries, these stay in the second-level cache


class Axis(Record):
    """A numeric column as a coordinate: a whole number of steps from the centre."""

    name: str
    centre: float
    step: PositiveFloat
    reach: PositiveFloat  # a greater departure counts as this one

    def coordinates(self, values: Floats) -> Floats:
        return (np.clip(values - self.centre, -self.reach, self.reach) / self.step).round()


class References(Record):
    """Samples from one pool of rows, and what a distance from them costs."""

    samples: list[str] = Field(min_length=1)  # each holds coordinates as signed bytes, in Base64
    usual: float = 0.0  # the median distance
    slope: NonNegativeFloat = 1.0
    saturation: PositiveFloat = 1.0  # the distance above the median at which the slope flattens

    def distances(self, points: Floats) -> tuple[Floats, Ints]:
        """Of each of the (axes, rows), with the axis that adds most to it."""
        from optworkers.anomaly.likelihood.neighbours import nearest  # numba is slow to import

        return nearest(points, self.coordinates(len(points)))

    def surprises(self, distances: Floats) -> Floats:
        return self.slope * _saturated(distances - self.usual, self.saturation)

    def coordinates(self, axes: int) -> Floats:
        stored = [np.frombuffer(b64decode(each), np.int8) for each in self.samples]
        return np.array(stored, np.float64).reshape(len(stored), -1, axes)


class Neighbours(Record):
    """A row is as odd as its distance from the pool by which it is oddest."""

    axes: list[Axis] = Field(min_length=1)
    pools: list[References] = Field(min_length=1)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if any(pool.coordinates(len(self.axes)).shape[1] < 5 for pool in self.pools):
            raise ValueError("the samples of rows are incomplete")
        return self

    def surprises(self, cells: Cells) -> tuple[Floats, Ints]:
        """Each row's surprise, and the axis that adds most to it."""
        points = np.array([axis.coordinates(cells[axis.name]) for axis in self.axes])
        greatest, farthest = np.full(points.shape[1], -np.inf), np.zeros(points.shape[1], np.int64)
        for pool in self.pools:
            distances, axes = pool.distances(points)
            surprises = pool.surprises(distances)
            farthest = np.where(surprises > greatest, axes, farthest)
            greatest = np.maximum(surprises, greatest)
        return greatest, farthest


class Balance(Record):
    """Sets how much each kind of evidence counts at equal weights.

    A term's surprise is how far it falls short of its usual value. Beyond its knee, it grows
    faster for a while, so that one clear outlier is not lost among many ordinary columns. Near the
    saturation it turns logarithmic, so that one wild cell does not make up the variance of all
    scores: the fitness would then be best with that column silenced.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    usual: list[float]  # for each term of a column or its gaps
    knees: list[float]
    boost: NonNegativeFloat
    boosted_span: NonNegativeFloat
    # Of a long tail, for each unit of `log(1 + excess)`. The alias is its key in detector.json.
    tail_influence: Annotated[NonNegativeFloat, Field(alias="tail_say")]
    tail_scale: PositiveFloat  # the unit of that excess
    saturation: PositiveFloat
    # For a category's term, the surprises between which a level gains `rare_level`.
    rarities: dict[int, tuple[float, float]] = Field(default_factory=dict)
    rare_level: NonNegativeFloat = 0.0

    def log_likelihood(self, terms: Floats, excesses: dict[int, Floats]) -> Floats:
        """From (terms, rows), and the excesses of those terms that have long tails."""
        usual, knees = np.array([self.usual, self.knees])[:, :, None]
        surprises = usual - terms
        surprises += self.boost * np.clip(surprises - knees, 0, self.boosted_span)
        for term, excess in excesses.items():
            surprises[term] += self.tail_influence * np.log1p(excess / self.tail_scale)
        total = sum(surprises) if self.rarities else 0
        for term, bounds in self.rarities.items():
            # The gain fades as the other columns make the row odd: it is only to reach the alerts.
            fading = np.exp(-np.maximum(total - surprises[term], 0) / (self.rare_level or 1))
            gain = np.interp(usual[term] - terms[term], bounds, (0, self.rare_level))
            surprises[term] += fading * gain
        return -_saturated(surprises, self.saturation)


class Terms(NamedTuple):
    """Log-likelihoods, and which columns lie behind the two terms that span many."""

    matrix: Floats  # (rows, terms)
    farthest: Ints | None = None  # for each row, one of the neighbours' axes
    risks: Floats | None = None  # (rows, risk curves)


class TableModel(Record):
    """Format 1 has only `columns`, and format 2 lacks `evidence`."""

    columns: list[Annotated[NumberModel | CategoryModel, Field(discriminator="type")]]
    gaps: list[GapModel] = Field(default_factory=list)
    evidence: list[str] = Field(default_factory=list)  # cells that are in standard deviations
    balance: Balance | None = None
    neighbours: Neighbours | None = None
    risk: list[RiskCurve] = Field(default_factory=list)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        numbers = {column.name for column in self.numbers()}
        contexts = {None, *self.levels()}
        for column in self.columns:
            is_whole = (
                numbers.issuperset(column.slopes)
                if isinstance(column, NumberModel)
                else column.is_whole()
            )
            if not is_whole or column.context not in contexts:
                raise ValueError(f"the model of {column.name!r} is incomplete")
        features = {*self.levels(), *(name for each in self.numbers() for name in each.term_names)}
        features.update(self.evidence)
        terms = sum(len(each.term_names) for each in self.columns) + len(self.gaps)
        if not (
            all(gap.name in features and gap.context in contexts for gap in self.gaps)
            and (not self.neighbours or all(axis.name in numbers for axis in self.neighbours.axes))
            and all(
                curve.term in features | {self.neighbours and NEIGHBOURS} for curve in self.risk
            )
            and (not self.balance or set(self.balance.rarities) <= set(range(terms)))
            and (not self.balance or len(self.balance.usual) == len(self.balance.knees) == terms)
        ):
            raise ValueError("its models do not match its columns")
        return self

    def numbers(self) -> list[NumberModel]:
        return [each for each in self.columns if isinstance(each, NumberModel)]

    def levels(self) -> dict[str, list[str]]:
        return {each.name: each.levels for each in self.columns if isinstance(each, CategoryModel)}

    def cell_names(self) -> list[str]:
        return [*(column.name for column in self.columns), *self.evidence]

    def term_names(self) -> list[str]:
        names = [name for column in self.columns for name in column.term_names]
        names += [*(gap.term_name for gap in self.gaps), *self.evidence]
        return names + [NEIGHBOURS] * bool(self.neighbours) + [RISK] * bool(self.risk)

    def places(self) -> dict[str, tuple[int, int]]:
        """The positions of each column's first and last term."""
        ends = np.cumsum([len(column.term_names) for column in self.columns]).tolist()
        return {
            column.name: (end - len(column.term_names), end - 1)
            for column, end in zip(self.columns, ends, strict=True)
        }

    def log_likelihood(self, cells: Cells) -> Floats:
        """A (rows, terms) matrix. Each term is right up to a constant, which no ranking sees."""
        return self.evaluate(cells, explains=False).matrix

    def evaluate(self, cells: Cells, explains: bool = True) -> Terms:
        rows = len(cells[self.columns[0].name])
        found = Terms(
            np.empty((rows, len(self.term_names()))),
            np.empty(rows, np.int64) if explains and self.neighbours else None,
            np.empty((rows, len(self.risk))) if explains and self.risk else None,
        )
        size = max(4096, _BLOCK_CELLS // len(self.columns))
        for start in range(0, rows, size):
            block = {name: cells[name][start : start + size] for name in self.cell_names()}
            for whole, piece in zip(found, self._evaluate(block), strict=True):
                if whole is not None and piece is not None:
                    whole[start : start + size] = piece
        return found

    def features(self, cells: Cells) -> dict[str, Floats]:
        """The input of each term, by its name: level codes, transformed numbers and residuals."""
        numbers = {each.name: each.transform(cells[each.name]) for each in self.numbers()}
        found = {**cells, **numbers}
        distances = {each.name: each.distances_in_context(found) for each in self.numbers()}
        related = (each for each in self.numbers() if each.parents)
        return found | {each.term_names[1]: each.residuals(distances) for each in related}

    def expected(self, cells: Cells) -> dict[str, Floats]:
        """What each term of a column expects of each row: a number, or the code of a level."""
        cells = {
            **cells,
            **{each.name: each.transform(cells[each.name]) for each in self.numbers()},
        }
        distances = {each.name: each.distances_in_context(cells) for each in self.numbers()}
        return {
            name: values
            for each in self.columns
            for name, values in zip(each.term_names, each.expected(cells, distances), strict=False)
        }

    def plain_terms(self, features: Cells) -> Floats:
        """The (terms, rows) of the columns and their gaps, before the balance."""
        terms = []
        for column in self.columns:
            if isinstance(column, CategoryModel):
                terms += column.terms(features)
            elif column.parents:
                given = student(features[column.term_names[1]])
                terms += share_influence(column.alone(features[column.name]), given)
            else:
                terms.append(column.alone(features[column.name]))
        return np.array(terms + [gap.term(features) for gap in self.gaps])

    def excesses(self, cells: Cells, features: Cells) -> dict[int, Floats]:
        """Of the numbers with a long tail, by the position of their first term."""
        places = self.places()
        return {
            places[each.name][0]: each.excess(cells[each.name], features[each.name])
            for each in self.numbers()
            if each.plain
        }

    def _evaluate(self, cells: Cells) -> Terms:
        features = self.features(cells)
        terms, farthest, risks = self.plain_terms(features), None, None
        if self.balance:
            terms = self.balance.log_likelihood(terms, self.excesses(cells, features))
        further = [evidence_term(cells[name]) for name in self.evidence]
        if self.neighbours:
            features[NEIGHBOURS], farthest = self.neighbours.surprises(features)
            further.append(-features[NEIGHBOURS])
        if self.risk:
            by_curve = [curve.at(features) for curve in self.risk]
            further.append(-np.add.accumulate(by_curve)[-1])  # `sum` may reorder for a lone row
            risks = np.transpose(by_curve)
        return Terms(np.vstack([terms, *further]).T, farthest, risks)


def evidence_term(distances: Floats) -> Floats:
    """A normal log-likelihood up to the knee, and beyond it steep enough to outrank a column."""
    sizes = np.abs(distances)
    beyond = EVIDENCE_BOOST * _KNEE * np.maximum(sizes - _KNEE, 0)
    surprises = np.minimum(sizes, _KNEE) ** 2 / 2 + beyond
    return -_saturated(surprises, _SATURATION)


def _saturated(values: Floats, level: float) -> Floats:
    """Small values stay as they are, and those beyond the level grow as a logarithm."""
    return level * np.arcsinh(values / level)
