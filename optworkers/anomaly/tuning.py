"""From a matrix of log-likelihoods to a detector."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from optworkers._util.arrays import Floats, Ints
from optworkers.anomaly.detector import Detector, HeldOut, Weighting
from optworkers.anomaly.findings import diagnose
from optworkers.anomaly.likelihood import boosting
from optworkers.anomaly.likelihood.columns import Cells
from optworkers.anomaly.likelihood.fitting import fit_table_model
from optworkers.anomaly.likelihood.table_model import TableModel, Terms
from optworkers.anomaly.objectives.custom import CustomObjective, ScoreFunction
from optworkers.anomaly.objectives.fitness import TIE, Fitness
from optworkers.anomaly.objectives.labels import (
    FEWEST_LABELS,
    FEWEST_LABELS_FOR_TAU,
    MOST_FOLDS,
    CrossValidation,
    Labels,
)
from optworkers.anomaly.objectives.precision import precision_seconds
from optworkers.anomaly.objectives.tail import SD_GUARD
from optworkers.anomaly.objectives.tiles import is_impossible, pass_seconds, scores_of
from optworkers.anomaly.optimizers.restart import Plan, Restart, Runner, run_here
from optworkers.anomaly.optimizers.space import TAU_RANGE, Objective, towards_equal
from optworkers.anomaly.scoring import standard_scores, threshold_for
from optworkers.anomaly.series.history import History
from optworkers.anomaly.settings import Settings
from optworkers.errors import InputError
from optworkers.io.frames import as_doubles

FEWEST_ROWS = 20
_MOST_TIE_BONUS = 0.5  # of F that a few repeated rows bring by landing on a percentile
_BLENDS = np.linspace(0, 1, 65)[:, None]
_ROWS_FOR_MEDIANS = 20_000


class Tuning(NamedTuple):
    detector: Detector
    restarts: list[Restart]


class _Choice(NamedTuple):
    weights: Floats
    tau: float
    restarts: list[Restart]
    held_out: HeldOut | None = None


class OutOfFold(NamedTuple):
    """The last term of the rows that it was fitted to, as it would be without their labels."""

    rows: Ints
    values: Floats


class RawColumns(NamedTuple):
    """What a matrix was made from."""

    cells: Cells
    models: TableModel
    out_of_fold: OutOfFold | None
    history: History | None


def fit_models(
    cells: Cells,
    levels: Mapping[str, list[str]],
    labels: Floats | None,
    evidence: Sequence[str] = (),
) -> tuple[TableModel, OutOfFold | None]:
    """The models of raw columns, with risk curves if there are labels enough."""
    columns = {name: values for name, values in cells.items() if name not in evidence}
    models = fit_table_model(columns, levels).model_copy(update={"evidence": list(evidence)})
    if labels is None or (known := Labels(labels)).scarcer < FEWEST_LABELS:
        return models, None
    classes = known.anomalies[: boosting.MOST_ANOMALIES], known.normals[: boosting.MOST_NORMALS]
    rows = np.concatenate(classes)
    sample = {name: values[rows] for name, values in cells.items()}
    models, risks = boosting.with_risk(models, sample, labels[rows] == 1, known.fold_of[rows])
    return models, OutOfFold(rows, -risks) if models.risk else None


def tune_matrix(
    matrix: Floats,
    settings: Settings,
    *,
    labels: ArrayLike | None = None,
    groups: Sequence[object] = (),
    run: Runner = run_here,
    raw: RawColumns | None = None,
    objective: ScoreFunction | None = None,
) -> Tuning:
    fitness = Fitness(matrix)
    require_rows(fitness.rows)
    models = raw.models if raw else None
    names = models.term_names() if models else _group_names(groups, fitness.groups)
    known = None
    if labels is not None:  # no weights can move an impossible row
        known = Labels(checked_labels(labels, fitness.rows), rankable=~is_impossible(matrix))
    equal = np.ones(fitness.groups)
    equal[-1] = not (models and models.risk)  # the baseline owes nothing to labels
    equal /= equal.sum()
    equal_tau = best_tau(fitness, equal)
    if objective:
        choice = _by_function(CustomObjective(matrix, objective), fitness, equal, settings, run)
    elif known and known.scarcer >= FEWEST_LABELS:
        choice = _by_labels(matrix, fitness, known, equal, settings, run, raw and raw.out_of_fold)
    else:
        restarts = _search([fitness], settings, run)
        choice = _Choice(*nearest_to_equal(fitness, restarts, equal_tau), restarts)
    tuned = _weighting(matrix, fitness, choice.weights, choice.tau, settings)
    baseline = _weighting(matrix, fitness, equal, equal_tau, settings)
    scores = standard_scores(tuned, matrix)
    alerts = np.flatnonzero(scores > tuned.threshold)
    possible = np.flatnonzero(scores < np.inf)
    spread_out = matrix[possible[:: 1 + len(possible) // _ROWS_FOR_MEDIANS]]
    detector = Detector(
        **dict(tuned),
        groups=names,
        usual=np.median(spread_out, axis=0).tolist(),
        means=spread_out.mean(axis=0).tolist(),
        objective="custom" if objective else "average_precision" if choice.held_out else "fitness",
        alert_rate=settings.alert_rate,
        rows=fitness.rows,
        equal_weights=baseline,
        shared_alerts=int((standard_scores(baseline, matrix[alerts]) > baseline.threshold).sum()),
        held_out=choice.held_out,
        models=models,
        history=raw.history if raw else None,
    )
    tie_bonus = fitness.tie_bonus(choice.weights, choice.tau)
    terms = Terms(matrix[alerts])
    if raw:
        terms = raw.models.evaluate({name: values[alerts] for name, values in raw.cells.items()})
    findings = diagnose(detector, terms, tie_bonus, known)
    return Tuning(detector.model_copy(update={"findings": findings}), choice.restarts)


def recounted(detector: Detector, matrix: Floats) -> Detector:
    """With its alerts counted in a matrix that has more rows than the search saw."""
    baseline = detector.equal_weights
    tuned, equal = (standard_scores(each, matrix) > each.threshold for each in (detector, baseline))
    counts = {
        "rows": len(matrix),
        "flagged": int(tuned.sum()),
        "shared_alerts": int(equal[tuned].sum()),
    }
    baseline = baseline.model_copy(update={"flagged": int(equal.sum())})
    return detector.model_copy(update=counts | {"equal_weights": baseline})


def search_seconds(rows: int, groups: int, settings: Settings, is_labelled: bool) -> float:
    """A rough guess at the time of all restarts on one core."""
    population = settings.cma.population or 4 + 3 * np.log(groups + 1)
    candidates = {
        "cma": settings.cma.iterations * population,
        "ga": settings.ga.generations * settings.ga.population,
    }
    total = settings.restarts * sum(candidates[name] for name in settings.optimizers)
    if is_labelled:
        total += MOST_FOLDS * candidates[settings.optimizers[0]]
    return total * (precision_seconds if is_labelled else pass_seconds)(rows, groups)


def require_rows(rows: int, source: str = "The matrix", example: str = "") -> None:
    if rows < FEWEST_ROWS:
        raise InputError(
            f"{source} has {rows} usable rows{example}, and tuning needs at least {FEWEST_ROWS}. "
            "Add rows, or score these with the `detector` of an earlier run."
        )


def _group_names(labels: Sequence[object], groups: int) -> list[str]:
    names = [str(label) for label in (labels if len(labels) else range(groups))]
    if len(names) != groups:
        raise InputError(f"groups must name each of the {groups} columns, not {len(names)}.")
    return names


def checked_labels(labels: ArrayLike, rows: int) -> Floats:
    values = as_doubles(labels, "labels")
    if values.shape != (rows,) or not (np.isnan(values) | (values == 0) | (values == 1)).all():
        raise InputError(f"labels must hold 1, 0 or NaN for each of the {rows} rows.")
    return values


def _search(objectives: Sequence[Objective], settings: Settings, run: Runner) -> list[Restart]:
    """Every restart on the first objective, and one on each of the others."""
    plans = [
        Plan(name, number) for name in settings.optimizers for number in range(settings.restarts)
    ]
    plans += [Plan(settings.optimizers[0], 0, fold) for fold in range(1, len(objectives))]
    return run(objectives, [Restart(plan, objectives[0].space, settings) for plan in plans])


def _by_function(
    objective: CustomObjective, fitness: Fitness, equal: Floats, settings: Settings, run: Runner
) -> _Choice:
    restarts = _search([objective], settings, run)
    winner, best = max((restart.best() for restart in restarts), key=lambda found: found[1])
    weights = objective.space.weights(winner) if best > objective.value(equal) else equal
    return _Choice(weights, best_tau(fitness, weights), restarts)


def _by_labels(
    matrix: Floats,
    fitness: Fitness,
    labels: Labels,
    equal: Floats,
    settings: Settings,
    run: Runner,
    out_of_fold: OutOfFold | None,
) -> _Choice:
    if out_of_fold:  # on the rows that it has seen, the risk would look better than it is
        seen = matrix[out_of_fold.rows, -1]
        matrix[out_of_fold.rows, -1] = out_of_fold.values
    restarts = _search(labels.objectives(matrix), settings, run)
    validation = CrossValidation(matrix, labels, restarts, equal)
    if out_of_fold:
        matrix[out_of_fold.rows, -1] = seen
    weights = labels.weights(restarts)
    enough = labels.scarcer >= FEWEST_LABELS_FOR_TAU
    tau = validation.best_tau() if enough else best_tau(fitness, weights)
    return _Choice(weights, tau, restarts, validation.held_out(settings.alert_rate or tau))


def _weighting(
    matrix: Floats, fitness: Fitness, weights: Floats, tau: float, settings: Settings
) -> Weighting:
    parts = {name: part[0] for name, part in fitness.components(weights, tau)._asdict().items()}
    weighted = scores_of(matrix, weights / weights.sum())
    finite = weighted[weighted < np.inf]
    mean, scale = finite.mean(), finite.std() + SD_GUARD
    scores = (weighted - mean) / scale
    threshold = threshold_for(scores, settings.alert_rate or tau)
    del parts["flagged"]  # `alert_rate` may move the threshold away from tau
    return Weighting(
        weights=(weights / weights.sum()).tolist(),
        tau=tau,
        fitness=parts.pop("fitness"),
        components=parts,
        mean=mean,
        scale=scale,
        threshold=threshold,
        flagged=int((scores > threshold).sum()),
    )


def best_tau(fitness: Fitness, weights: Floats) -> float:
    """The tau of greatest F. F moves in steps of one row, so a small matrix needs a fine grid."""
    points = int(np.clip(2e7 / fitness.rows, 91, 3601))
    taus, step = np.linspace(*TAU_RANGE, points, retstep=True)
    coarse = taus[fitness(weights, taus).argmax()]
    taus = np.clip(coarse + step * np.linspace(-1, 1, 41), *TAU_RANGE)
    return float(taus[fitness(weights, taus).argmax()])


def nearest_to_equal(
    fitness: Fitness, restarts: list[Restart], equal_tau: float
) -> tuple[Floats, float]:
    """Equal weights if they tie with the best candidate; else the nearest blend that does."""
    winner, best = max((restart.best() for restart in restarts), key=lambda found: found[1])
    equal = np.full(fitness.groups, 1 / fitness.groups)
    # Which weights put repeated rows on a percentile is chance, so it must not pick the alerts.
    tie_bonus = np.clip(fitness.tie_bonus(winner[:-1], winner[-1]), 0, _MOST_TIE_BONUS)
    if fitness(equal, equal_tau) >= best - tie_bonus - TIE:
        return equal, equal_tau
    blends, tau = towards_equal(winner[:-1], _BLENDS), float(winner[-1])
    ties = fitness(blends, tau) >= best - TIE
    ties[-1] = True  # the winner itself, whatever normalising did to its last bits
    return blends[ties.argmax()], tau
