"""Fits risk curves to labels, by gradient boosting of stumps on the logistic loss."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from optworkers._jit.decorators import kernel, subroutine
from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.anomaly.likelihood.balancing import spread_of
from optworkers.anomaly.likelihood.columns import Cells
from optworkers.anomaly.likelihood.risk import RiskCurve, steps_of
from optworkers.anomaly.likelihood.table_model import NEIGHBOURS, TableModel

# More rows, steps or rounds fit finer curves in more time. Set with `benchmarks anomaly_quality`.
MOST_ANOMALIES = 4096
MOST_NORMALS = 12288
_STEPS = 24  # at quantiles of the anomalies, and as many at those of the normal rows
_ROUNDS = 200
_LEARNING_RATE = 0.2
_RIDGE = 2.0  # curvature added in each step, which keeps a few rows from making a cliff
_INFLUENCE = 2.0  # at equal weights, of a unit of log odds, times the spread of all other terms
_HALF_TRUST_LABELS = 30  # with this many, the influence is halved
_MOST_TERMS = 64  # those with the greatest gain in the first round take part in the others

Steps = NDArray[np.int32]  # on which step of a term's curve each row lies


def with_risk(
    models: TableModel, cells: Cells, is_anomaly: Flags, folds: Ints
) -> tuple[TableModel, Floats]:
    """The models with risk curves, and each row's risk by curves fitted without its fold."""
    features = models.features(cells)
    if models.neighbours:
        features[NEIGHBOURS], _ = models.neighbours.surprises(features)
    scarcer = min(is_anomaly.sum(), (~is_anomaly).sum())
    spread = max(spread_of(-models.log_likelihood(cells)[~is_anomaly].sum(axis=1)), 1.0)
    influence = _INFLUENCE * spread * scarcer / (scarcer + _HALF_TRUST_LABELS)
    curves, out_of_fold = fit_curves(features, models.levels(), is_anomaly, folds, influence)
    return models.model_copy(update={"risk": curves}), out_of_fold


def fit_curves(
    features: Cells,
    levels: Mapping[str, list[str]],
    is_anomaly: Flags,
    folds: Ints,
    influence: float,
) -> tuple[list[RiskCurve], Floats]:
    """The curves are `influence` times the log odds."""
    edges = {
        name: None if name in levels else _edges(features[name], is_anomaly) for name in features
    }
    sizes = np.array([len(levels[name] if its is None else its) + 2 for name, its in edges.items()])
    by_term = zip(features, sizes - 1, strict=True)
    steps = np.array(
        [steps_of(features[name], edges[name], empty) for name, empty in by_term], np.int32
    )
    starts = np.append(0, sizes.cumsum())
    is_category = np.array([name in levels for name in features])

    def fitted(rows: Flags) -> list[Floats]:
        its_steps = np.ascontiguousarray(steps[:, rows])
        flat = _boost(its_steps, starts, is_category, is_anomaly[rows].astype(float))
        normal_steps = steps[:, rows & ~is_anomaly]
        return [
            influence * (risks - risks[usual].mean())
            for risks, usual in zip(np.split(flat, starts[1:-1]), normal_steps, strict=True)
        ]

    out_of_fold = np.empty(len(folds))
    for fold in np.unique(folds):
        held = folds == fold
        out_of_fold[held] = sum(
            risks[its[held]] for risks, its in zip(fitted(~held), steps, strict=True)
        )
    whole = zip(features, fitted(np.ones(len(folds), bool)), strict=True)
    return [_curve(name, edges[name], risks) for name, risks in whole if risks.any()], out_of_fold


def _edges(values: Floats, is_anomaly: Flags) -> list[float]:
    """Halfway between neighbouring values, so that rounding cannot move a row across one."""
    distinct = np.unique(values[~np.isnan(values)])
    places = []
    for side in (is_anomaly, ~is_anomaly):
        ordered = np.sort(values[side & ~np.isnan(values)])
        chosen = ordered[:: max(1, -(-len(ordered) // _STEPS))]
        places += [np.searchsorted(distinct, chosen), np.searchsorted(distinct, ordered[-1:]) + 1]
    inner = np.unique(np.concatenate(places))
    inner = inner[(inner > 0) & (inner < len(distinct))]
    return (distinct[inner - 1] / 2 + distinct[inner] / 2).tolist()


def _curve(term: str, edges: list[float] | None, risks: Floats) -> RiskCurve:
    if edges is not None:  # only the edges at which the risk changes are worth keeping
        changes = np.diff(risks[:-1]) != 0
        edges, risks = np.array(edges)[changes].tolist(), risks[np.r_[True, changes, True]]
    return RiskCurve(term=term, edges=edges, risks=risks.tolist())


@kernel
def _boost(steps: Steps, starts: Ints, is_category: Flags, labels: Floats) -> Floats:
    """The log odds of every step of every term. A term's begin at its place in `starts`."""
    terms, rows = steps.shape
    risks, updates = np.zeros(starts[-1]), np.zeros(starts[-1])
    gradients, curvatures = np.zeros(starts[-1]), np.zeros(starts[-1])  # summed over each step
    errors, variances, gains = np.empty(rows), np.empty(rows), np.zeros(terms)
    odds, factors = np.full(rows, labels.sum() / (rows - labels.sum())), np.empty(starts[-1])
    for _ in range(_ROUNDS):
        for row in range(rows):
            chance = odds[row] / (1 + odds[row])
            errors[row], variances[row] = labels[row] - chance, chance * (1 - chance)
        for term in range(terms):
            if gains[term] < 0:
                continue
            its = slice(starts[term], starts[term + 1])
            _histogram(steps[term], errors, variances, gradients[its], curvatures[its])
            if is_category[term]:
                gains[term] = _step_by_level(gradients[its], curvatures[its], updates[its])
            else:
                gains[term] = _best_stump(gradients[its], curvatures[its], updates[its])
        gains[np.argsort(-gains, kind="mergesort")[_MOST_TERMS:]] = -1.0  # out for good
        best = gains.argmax()
        if gains[best] <= 0:
            break
        for step in range(starts[best], starts[best + 1]):
            risks[step] += _LEARNING_RATE * updates[step]
            factors[step] = np.exp(_LEARNING_RATE * updates[step])
        for row in range(rows):
            odds[row] *= factors[starts[best] + steps[best, row]]
    return risks


@subroutine
def _histogram(
    steps: Steps, errors: Floats, variances: Floats, gradients: Floats, curvatures: Floats
) -> None:
    gradients[:], curvatures[:] = 0.0, 0.0
    for row in range(len(steps)):
        step = np.uint32(steps[row])
        gradients[step] += errors[row]
        curvatures[step] += variances[row]


@subroutine
def _newton_step(gradient: float, curvature: float) -> float:
    return min(4.0, max(-4.0, gradient / (curvature + _RIDGE)))  # a longer one overshoots


@subroutine
def _step_by_level(gradients: Floats, curvatures: Floats, updates: Floats) -> float:
    """Each level moves by itself. The gain leaves out what so many levels would gain by chance."""
    gain = 0.0
    for level in range(len(updates)):
        updates[level] = _newton_step(gradients[level], curvatures[level])
        gain += updates[level] * gradients[level] - curvatures[level] / (curvatures[level] + _RIDGE)
    return max(gain, 0.0)


@subroutine
def _best_stump(gradients: Floats, curvatures: Floats, updates: Floats) -> float:
    """One move for the steps up to some edge, one for those above it, and one for empty cells."""
    empty = len(updates) - 1
    gradient, curvature = gradients[:empty].sum(), curvatures[:empty].sum()
    best, last, lower, upper = 0.0, 0, 0.0, 0.0
    gradient_below = curvature_below = 0.0
    for step in range(empty):
        gradient_below += gradients[step]
        curvature_below += curvatures[step]
        below = _newton_step(gradient_below, curvature_below)
        above = _newton_step(gradient - gradient_below, curvature - curvature_below)
        gain = below * gradient_below + above * (gradient - gradient_below)
        if gain > best:
            best, last, lower, upper = gain, step, below, above
    updates[: last + 1], updates[last + 1 :] = lower, upper
    updates[empty] = _newton_step(gradients[empty], curvatures[empty])
    return best + updates[empty] * gradients[empty]
