"""Adds the distance to similar rows, and sets how much each kind of evidence counts.

A term's influence is what it counts before any search, mostly in units of the spread of all terms
together. The constants trade one kind of anomaly against another. They were set on the ADBench
sets and other tables, and `benchmarks anomaly_constants` measures what they owe to those.
"""

from base64 import b64encode

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.likelihood.columns import CONDITIONAL_INFLUENCE, Cells
from optworkers.anomaly.likelihood.table_model import (
    Axis,
    Balance,
    Neighbours,
    References,
    TableModel,
)

_KNEE = 4.0  # about three standard deviations
_KNEE_PER_TOP_SURPRISE = 1.5  # a term that is often high must be this much higher to be boosted
_BOOST, _BOOSTED_SPAN = 3.0, 12.0  # more favours one odd cell over many slightly odd ones
_TAIL_INFLUENCE = 2.0  # more keeps more of a long tail flagged
_MOST_TAIL_INFLUENCE = 3.0  # times what the tail would count in a plain model
_SATURATION = 16.0  # more lets wild cells move the search
_RARE_LEVEL = 1.5  # times the way from a median row to an alert
_LEAST_RARITY = 2.0  # the surprise from which a level can count as rare
_RARE_SHARE = 0.01  # of the rows, at most, hold a level that does
_LEAST_SPREAD = 1.0  # of the terms' sum, which is 0 where most rows are alike

_NEIGHBOUR_INFLUENCE = 3.0  # of the distance from ordinary rows; more favours local anomalies
_ALL_ROWS_INFLUENCE = 0.6  # of that, for the distance from all rows; more hides groups of anomalies
_REPEATING = (0.9, 0.95)  # between these rank correlations with the columns, both fall to a third
_NEIGHBOUR_SATURATION = 1.5  # times the distances' spread; more lets them outrank a clear outlier
_BODY = 0.9  # the quantile up to which spreads are compared; a higher one may reach the anomalies
_SAMPLES, _SAMPLE_SIZE = 2, 256  # of each pool; more would be steadier, and as much slower
_HARMLESS = 10.0  # the surprise of one column that cannot keep a row out of the samples
_FEWEST_ROWS = 20
_REACH = 6.0  # in scales
_STEPS_IN_RANGE = 120  # so that a coordinate fits a byte


def balance(models: TableModel, sample: Cells, trimmed_share: float) -> TableModel:
    features = models.features(sample)
    terms = models.plain_terms(features)
    usual = np.median(terms, axis=1)
    surprises = usual[:, None] - terms
    spread = max(spread_of(surprises.sum(axis=0)), _LEAST_SPREAD)
    excesses = np.array([np.zeros(terms.shape[1]), *models.excesses(sample, features).values()])
    tail_scale = max(spread_of(excesses.sum(axis=0)), _LEAST_SPREAD)
    tail_spread = max(spread_of(np.log1p(excesses / tail_scale).sum(axis=0)), 1e-9)
    found = Balance(
        usual=usual.tolist(),
        knees=_knees(models, surprises).tolist(),
        boost=_BOOST,
        boosted_span=_BOOSTED_SPAN,
        tail_influence=min(
            _MOST_TAIL_INFLUENCE * tail_scale, _TAIL_INFLUENCE * spread / tail_spread
        ),
        tail_scale=tail_scale,
        saturation=_SATURATION * spread,
    )
    neighbours = _neighbours(models, features, surprises, trimmed_share)
    models = models.model_copy(update={"balance": found, "neighbours": neighbours})
    if not models.levels():
        return models
    # A level's surprise is bounded, while long tails and distances raise the threshold freely.
    to_alerts = spread_of(-models.log_likelihood(sample).sum(axis=1))
    rare = {"rarities": _rarities(models, surprises), "rare_level": _RARE_LEVEL * to_alerts}
    return models.model_copy(update={"balance": found.model_copy(update=rare)})


def _rarities(models: TableModel, surprises: Floats) -> dict[int, tuple[float, float]]:
    """Only the rarest levels of the whole table count as rare, and none of a long catalogue."""
    places = map(models.places().__getitem__, models.levels())
    shares = {first: 1 - CONDITIONAL_INFLUENCE * (last > first) for first, last in places}
    whole = np.array([surprises[term] / share for term, share in shares.items()])
    least = max(_LEAST_RARITY, np.quantile(whole.max(axis=0), 1 - _RARE_SHARE))
    starts = np.maximum(least, _KNEE_PER_TOP_SURPRISE * np.quantile(whole, 0.98, axis=1))
    return {
        term: (share * start, share * (start + 1))
        for (term, share), start in zip(shares.items(), starts.tolist(), strict=True)
    }


def spread_of(values: Floats, quantile: float = 0.96) -> float:
    """From the median up to a quantile; by default, to where alerts begin."""
    return float(np.ptp(np.quantile(values, [0.5, quantile])))


def _knees(models: TableModel, surprises: Floats) -> Floats:
    knees = np.full(len(surprises), _KNEE)
    knees[[last for first, last in models.places().values() if last > first]] *= (
        CONDITIONAL_INFLUENCE
    )
    return np.maximum(knees, _KNEE_PER_TOP_SURPRISE * np.quantile(surprises, 0.98, axis=1))


def _neighbours(
    models: TableModel, features: Cells, surprises: Floats, trimmed_share: float
) -> Neighbours | None:
    axes, ordinary = _axes(models, features), _ordinary_rows(models, surprises, trimmed_share)
    if len(axes) < 2 or len(ordinary) < _FEWEST_ROWS:
        return None
    points = np.array([axis.coordinates(features[axis.name]) for axis in axes])
    influence = _NEIGHBOUR_INFLUENCE * max(spread_of(surprises.sum(axis=0), _BODY), _LEAST_SPREAD)
    marginals = surprises[[first for first, _ in models.places().values()]].sum(axis=0)
    # A group of like anomalies is far only from the ordinary rows. A row between two harmless
    # groups is best seen against all rows, since either group may have been trimmed away.
    random = np.random.default_rng(0)
    pools = [
        _references(_samples(pool, random), points, marginals, its_influence)
        for pool, its_influence in (
            (points[:, ordinary], influence),
            (points, _ALL_ROWS_INFLUENCE * influence),
        )
    ]
    return Neighbours(axes=axes, pools=pools)


def _axes(models: TableModel, features: Cells) -> list[Axis]:
    axes = []
    for number in models.numbers():
        centre, reach = number.spread.centre, _REACH * number.spread.scale
        departures = np.append(np.nan_to_num(features[number.name] - centre), 0).clip(-reach, reach)
        if step := np.ptp(departures) / _STEPS_IN_RANGE:
            axes.append(Axis(name=number.name, centre=centre, step=step, reach=reach))
    return axes


def _ordinary_rows(models: TableModel, surprises: Floats, trimmed_share: float) -> Ints:
    """A row that is a little odd in one column stays, so harmless minorities have neighbours."""
    columns = [surprises[first : last + 1].sum(axis=0) for first, last in models.places().values()]
    oddness = surprises.sum(axis=0) - np.minimum(np.max(columns, axis=0), _HARMLESS)
    return np.flatnonzero(oddness <= np.quantile(oddness, 1 - trimmed_share))


def _samples(pool: Floats, random: np.random.Generator) -> list[str]:
    complete = pool.T[~np.isnan(pool).any(axis=0)]
    rows = complete if 2 * len(complete) > pool.shape[1] else np.nan_to_num(pool.T)
    chosen = (rows[random.permutation(len(rows))[:_SAMPLE_SIZE]] for _ in range(_SAMPLES))
    return [b64encode(each.astype(np.int8).tobytes()).decode() for each in chosen]


def _references(
    samples: list[str], points: Floats, marginals: Floats, influence: float
) -> References:
    """Scaled so that the points' distances from the samples have this influence."""
    distances, _ = References(samples=samples).distances(points)
    # In one round cloud, distance only repeats the columns' own terms, and would drown the rest.
    influence *= np.interp(_rank_correlation(distances, marginals), _REPEATING, (1, 1 / 3))
    # Where most rows repeat each other the distances hardly spread, and must not be magnified.
    usual_range = max(spread_of(distances, _BODY), _STEPS_IN_RANGE / 40)
    return References(
        samples=samples,
        usual=float(np.median(distances)),
        slope=influence / usual_range,
        saturation=_NEIGHBOUR_SATURATION * usual_range,
    )


def _rank_correlation(first: Floats, second: Floats) -> float:
    ranks = np.array([np.searchsorted(np.sort(each), each) for each in (first, second)])
    return float(np.corrcoef(ranks)[0, 1]) if np.ptp(ranks, axis=1).all() else 0.0
