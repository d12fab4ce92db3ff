"""Fits the models again and again without the least likely rows, which may be anomalies."""

from collections.abc import Mapping

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.anomaly.likelihood.balancing import balance
from optworkers.anomaly.likelihood.categories import (
    best_context,
    fit_categories,
    fit_gaps,
    spreads_by_level,
)
from optworkers.anomaly.likelihood.columns import Cells, NumberModel, Spread
from optworkers.anomaly.likelihood.shapes import (
    SD_PER_MEAN_DEVIATION,
    clusters,
    log_tails,
    modes_of,
)
from optworkers.anomaly.likelihood.structure import choose_parents, correlations
from optworkers.anomaly.likelihood.table_model import TableModel

TRIMMED_SHARE = 0.125
REFITS = 4
_FEWEST_ROWS = 10  # to fit a spread or slopes to
_SAMPLE_CELLS = 2_000_000
_SAMPLE_ROWS = (5_000, 50_000)
_SAMPLE_ROWS_PER_LEVEL = 20  # a category with thousands of levels needs a larger sample
_LEAST_RESIDUAL_SCALE = 0.05  # of the column's own: an exact relation must not magnify rounding
_LEAST_LEVEL_SCALE = 0.002  # likewise, for a number that its context settles
_COMMON_SHARE = 0.1
_SCALES_TO_COMMON = 4  # how far out a typical departure lies, if this share of rows has one
_ORDINARY_SHARES = (0.02, 0.05)  # between these, departures turn from anomalies to ordinary
_FLAG_SCALE = 0.45  # puts a flag that one row in ten has about as far out as its share says
_WINSOR_LIMIT = 10  # distances are cut off here while relations are sought


def fit_table_model(cells: Cells, levels: Mapping[str, list[str]]) -> TableModel:
    """Model columns that all vary. Those in `levels` are categorical."""
    rows = _sample_rows(cells, max(map(len, levels.values()), default=0))
    categories = {model.name: model for model in fit_categories(cells, levels, rows)}
    numbers = [_Number(name, cells[name], rows) for name in cells if name not in levels]
    contexts = {name: cells[name][rows] for name in levels}
    sample = {name: values[rows] for name, values in cells.items()}
    kept = np.ones(len(rows), bool)
    for _ in range(REFITS + 1):
        by_name = categories | {each.name: each for each in _fit_numbers(numbers, contexts, kept)}
        models = TableModel(columns=[by_name[name] for name in cells])
        terms, places = models.plain_terms(models.features(sample)), models.places()
        totals = terms.sum(axis=0)
        kept = _likeliest(totals)
        for number in numbers:
            first, last = places[number.name]
            number.weigh_departures(totals - terms[first : last + 1].sum(axis=0))
    gaps = fit_gaps(cells, {name: cells[name] for name in levels})
    return balance(TableModel(columns=models.columns, gaps=gaps), sample, TRIMMED_SHARE)


def _likeliest(log_likelihood: Floats) -> Flags:
    return log_likelihood >= np.quantile(log_likelihood, TRIMMED_SHARE)


class _Number:
    """A numeric column's sample, ready to be fitted on any subset of its rows."""

    def __init__(self, name: str, column: Floats, rows: Ints) -> None:
        self.name = name
        self.values = self._plain_values = column[rows]
        self._present = ~np.isnan(self.values)
        varies = self._present.any() and np.ptp(self.values[self._present])
        seen = self.values[self._present] if varies else column[~np.isnan(column)]
        self._clusters = clusters(seen)
        self._tails = log_tails(seen) if len(self._clusters) == 1 else None
        self._least_plain_scale = _least_scale(seen)
        if self._tails:
            self.values, seen = self._tails.transform(self.values), self._tails.transform(seen)
        self._least_scale = max(_least_scale(seen), _scale_of_departures(seen))
        self._untrimmed = _spread(seen, self._least_scale)
        self._is_spike = np.mean(seen == self._untrimmed.centre) > 0.5
        self._seldom_departs = varies and np.mean(seen != self._untrimmed.centre) < _COMMON_SHARE

    def weigh_departures(self, other_columns: Floats) -> None:
        if self._seldom_departs:
            ordinary = _likeliest(other_columns)[self._present]
            seen = self.values[self._present]
            self._least_scale = max(_least_scale(seen, ordinary), _scale_of_departures(seen))
            self._least_plain_scale = _least_scale(self._plain_values[self._present], ordinary)

    def fit(self, contexts: Cells, kept: Flags) -> NumberModel:
        usable = kept & self._present
        enough = usable.sum() >= _FEWEST_ROWS
        spread = _spread(self.values[usable], self._least_scale) if enough else self._untrimmed
        winsorized = np.where(
            kept, spread.distances(self.values).clip(-_WINSOR_LIMIT, _WINSOR_LIMIT), np.nan
        )
        context, by_level = best_context(winsorized, contexts), []
        if context is not None:
            least = _LEAST_LEVEL_SCALE * spread.scale
            by_level = spreads_by_level(self.values, contexts[context], spread, least)
        plain = None
        if enough and len(self._clusters) == 1 and (self._tails or self._is_spike):
            plain = _spread(self._plain_values[usable], self._least_plain_scale)
        return NumberModel(
            plain=plain,
            name=self.name,
            tails=self._tails,
            spread=spread,
            modes=modes_of(self._clusters, spread) if len(self._clusters) > 1 else [],
            context=context,
            spread_by_level=by_level,
        )


def _sample_rows(cells: Cells, most_levels: int) -> Ints:
    rows = len(next(iter(cells.values())))
    size = int(np.clip(_SAMPLE_CELLS // len(cells), *_SAMPLE_ROWS))
    size = min(rows, max(size, _SAMPLE_ROWS_PER_LEVEL * most_levels))
    return np.sort(np.random.default_rng(0).choice(rows, size, replace=False))


def _fit_numbers(numbers: list[_Number], contexts: Cells, kept: Flags) -> list[NumberModel]:
    if not numbers:
        return []
    models = [number.fit(contexts, kept) for number in numbers]
    cells = {**contexts, **{number.name: number.values for number in numbers}}
    distances = np.array([model.distances_in_context(cells)[kept] for model in models])
    winsorized = distances.clip(-_WINSOR_LIMIT, _WINSOR_LIMIT)
    for column, parents in choose_parents(correlations(winsorized), int(kept.sum())).items():
        if parents:
            names = [models[parent].name for parent in parents]
            models[column] = _regress(models[column], names, distances[[*parents, column]])
    return models


def _regress(model: NumberModel, parents: list[str], distances: Floats) -> NumberModel:
    """Add the parents, whose distances are the leading rows; the model's own are the last."""
    complete = distances[:, (np.abs(distances) < _WINSOR_LIMIT).all(axis=0)]
    if complete.shape[1] < _FEWEST_ROWS:
        return model
    centred = complete - complete.mean(axis=1, keepdims=True)
    products = centred @ centred.T
    slopes = np.linalg.lstsq(products[:-1, :-1], products[:-1, -1])[0]
    residual = _spread(complete[-1] - slopes @ complete[:-1], _LEAST_RESIDUAL_SCALE)
    named = dict(zip(parents, slopes.tolist(), strict=True))
    return model.model_copy(update={"slopes": named, "residual": residual})


def _spread(values: Floats, least_scale: float) -> Spread:
    centre = np.median(values)
    scale = SD_PER_MEAN_DEVIATION * np.abs(values - centre).mean()
    return Spread(centre=centre, scale=max(scale, least_scale))


def _least_scale(values: Floats, ordinary: Flags | None = None) -> float:
    """Keeps a column that mostly holds one value from being trimmed to no spread at all.

    Departures from that value count for more only if few rows have them that are `ordinary` in
    the other columns. Otherwise a harmless tip on one bill in eight would take every alert.
    """
    departures = np.abs(values - np.median(values))
    departs = departures > 0
    if not departs.any():
        return 0.0
    typical, share = np.median(departures[departs]), departs.mean()
    if not np.ptp(departures[departs]):  # a flag keeps its standard deviation
        return typical * np.sqrt(share)
    if ordinary is not None:
        share = (departs[ordinary].sum() + share) / (ordinary.sum() + 1)
    return typical / _SCALES_TO_COMMON * min(1, share / _COMMON_SHARE)


def _scale_of_departures(values: Floats) -> float:
    """Departures from a usual value are no anomalies if one row in twenty has them."""
    departures = np.abs(values - np.median(values))
    share = np.mean(departures > 0)
    if not 0 < share < 0.5:
        return 0.0
    departures = departures[departures > 0]
    scale = np.median(departures) * (1 if np.ptp(departures) else _FLAG_SCALE)
    return float(scale * np.interp(share, _ORDINARY_SHARES, (0, 1)))
