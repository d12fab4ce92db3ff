"""Seeks an answer that holds both as a float64 and as a float32, for a row that has none yet.

A search gives up a value on a threshold once one point with it fails as a float32. Other changes
could make up for that, and a copy of the trees that rounds its inputs shows which.
"""

import time
from dataclasses import replace

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.binning import join
from optworkers.counterfactual.models.ensembles.ensemble import ColumnSource, Ensemble
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.backend import Attempts, Backend

# Of a feature's scale. A proof may pass over the values that lie this close to a threshold.
NEGLIGIBLE_SHARE = 1e-5


def answer_both_ways(backend: Backend, instances: Instances, attempts: Attempts) -> None:
    """Add answers to the attempts. Their bounds stay, since those cover every allowed value."""
    for at in np.flatnonzero((attempts.stop == Stop.ON_THRESHOLD) & ~attempts.found):
        began, instance = time.monotonic(), instances.take(slice(at, at + 1))
        if (left := instance.seconds - attempts.seconds[at]) <= 0:
            continue
        problem, instance = _with_rounded_trees(backend.problem, instance._replace(seconds=left))
        again = type(backend)(problem).solve(instance, np.inf)
        attempts.found[at], attempts.answers[at] = again.found[0], again.answers[0]
        attempts.seconds[at] += time.monotonic() - began


def _with_rounded_trees(problem: Problem, instance: Instances) -> tuple[Problem, Instances]:
    """Each ensemble gets its scores a second time, and they must meet the same intervals."""
    scores: list[int] = []
    predictors, row = [], instance.limits.rows[0]
    for predictor, own in zip(problem.predictors, problem.requirements, strict=True):
        scores += range(own.start, own.stop)
        if isinstance(predictor, Ensemble):
            feeds = [_rounded(feed, row[feed.feature]) for feed in predictor.recipe.columns]
            copy = replace(predictor, recipe=predictor.recipe._replace(columns=feeds))
            predictor = join([predictor, copy], problem.space)
            scores += range(own.start, own.stop)
        predictors.append(predictor)
    names = "scores", "lower", "upper", "tolerance"
    repeated = {name: getattr(instance, name).take(scores, axis=1) for name in names}
    return replace(problem, predictors=tuple(predictors)), instance._replace(**repeated)


def _rounded(feed: ColumnSource, own: float) -> ColumnSource:
    """The column of a number whose changed values are float32. Rounding never passes its own."""
    if feed.cells is not None or feed.column.origin is None or np.isnan(own):
        return feed

    def after_rounding(cells: Floats) -> Floats:
        ends = np.where(cells >= own, own, -np.inf), np.where(cells <= own, own, np.inf)
        return feed.column(np.clip(cells.astype(np.float32), *ends))

    column = Column(feed.column.origin, after_rounding, (Column.of(0),), blank=feed.column.blank)
    return feed._replace(column=column)
