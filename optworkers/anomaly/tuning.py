"""From a training set to a detector: fit the models, search, and note what was found."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.anomaly.detector import Detector, HeldOut, Weighting
from optworkers.anomaly.findings import diagnose
from optworkers.anomaly.likelihood import boosting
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
from optworkers.anomaly.optimizers.restart import Plan, Restart, Runner
from optworkers.anomaly.optimizers.space import TAU_RANGE, Objective, towards_equal
from optworkers.anomaly.scoring import threshold_for
from optworkers.anomaly.settings import Settings
from optworkers.anomaly.tail_breaks import count_standing_out

if TYPE_CHECKING:
    from optworkers.anomaly.inputs.training import TrainingSet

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


def tune_detector(
    training: "TrainingSet", settings: Settings, run: Runner, objective: ScoreFunction | None = None
) -> Tuning:
    # Left out of the search, or one dead meter among twenty would use up all the alerts.
    is_rate_free = training.labels is None and settings.alert_rate is None
    searched = training.live_rows() if is_rate_free else slice(None)
    labels = None
    if training.labels is not None:  # no weights can move an impossible row
        labels = Labels(training.labels, training.matrix is None or ~is_impossible(training.matrix))
    teacher = labels if labels and labels.scarcer >= FEWEST_LABELS else None
    whole, models, unseen_risks = training.matrix, None, list[Floats]()
    if whole is None:
        models, unseen_risks = _fit_models(training, searched, teacher)
        whole = models.log_likelihood(training.cells)
    matrix = whole[searched]
    fitness = Fitness(matrix)
    equal = np.ones(fitness.groups)
    equal[-1] = not unseen_risks  # the baseline owes nothing to labels
    equal /= equal.sum()
    equal_tau = best_tau(fitness, equal)
    if objective:
        choice = _by_function(CustomObjective(matrix, objective), fitness, equal, settings, run)
    elif teacher:
        choice = _by_labels(matrix, fitness, teacher, equal, settings, run, unseen_risks)
    else:
        restarts = _search([fitness], settings, run)
        choice = _Choice(*nearest_to_equal(fitness, restarts, equal_tau), restarts)
    tuned, scores = _weighting(whole, searched, fitness, choice.weights, choice.tau, settings)
    baseline, equal_scores = _weighting(whole, searched, fitness, equal, equal_tau, settings)
    flagged, possible = scores > tuned.threshold, np.flatnonzero(scores[searched] < np.inf)
    spread_out = matrix[possible[:: 1 + len(possible) // _ROWS_FOR_MEDIANS]]
    standing_out = None
    if training.inputs:  # the alerts of dead series stand out, however many they are
        standing_out = count_standing_out(matrix, scores[searched], flagged[searched], models)
        standing_out += int(flagged.sum() - flagged[searched].sum())
    detector = Detector(
        **dict(tuned),
        groups=models.term_names() if models else training.names,
        usual=np.median(spread_out, axis=0).tolist(),
        means=spread_out.mean(axis=0).tolist(),
        objective="custom" if objective else "average_precision" if teacher else "fitness",
        alert_rate=settings.alert_rate,
        rows=len(whole),
        equal_weights=baseline,
        shared_alerts=int((equal_scores[flagged] > baseline.threshold).sum()),
        held_out=choice.held_out,
        models=models,
        standing_out=standing_out,
        inputs=training.inputs,
        invariants=training.invariants,
        ceilings=training.timeline.ceilings() if training.timeline else {},
        # Even the most ordinary row must pass the threshold with it.
        breach_penalty=tuned.threshold - scores.min() + 1 if models else 0.0,
        history=training.timeline.history if training.timeline else None,
    )
    alerts = Terms(whole[flagged])
    if models:
        alerts = models.evaluate({name: values[flagged] for name, values in training.cells.items()})
    findings = diagnose(detector, alerts, fitness.tie_bonus(choice.weights, choice.tau), labels)
    findings = training.with_notes(findings)
    return Tuning(detector.model_copy(update={"findings": findings}), choice.restarts)


def _fit_models(
    training: "TrainingSet", rows: Flags | slice, labels: Labels | None
) -> tuple[TableModel, list[Floats]]:
    """With labels, also the sample's risks as they would be without each row's fold.

    In a table sorted by label, a stretch is often one kind of anomaly, and the risks would seem
    worthless. A second set, from random folds, then serves the search that is not held out.
    """
    columns = {name: training.cells[name][rows] for name in training.names}
    evidence = training.timeline.history.groups if training.timeline else []
    models = fit_table_model(columns, training.levels).model_copy(update={"evidence": evidence})
    if not labels:
        return models, []
    sample = _risk_sample(labels)
    cells = {name: values[sample] for name, values in training.cells.items()}
    is_anomaly = np.isin(sample, labels.anomalies)
    dealings = [labels.fold_of[sample], *[np.arange(len(sample)) % MOST_FOLDS] * labels.are_sorted]
    fits = [boosting.with_risk(models, cells, is_anomaly, folds) for folds in dealings]
    return fits[0][0], [risks for its_models, risks in fits if its_models.risk]


def _risk_sample(labels: Labels) -> Ints:
    return np.append(
        labels.anomalies[: boosting.MOST_ANOMALIES], labels.normals[: boosting.MOST_NORMALS]
    )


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
    unseen_risks: list[Floats],
) -> _Choice:
    sample = _risk_sample(labels)

    def with_risks(place: int) -> Floats:
        """On the rows that it has seen, the risk would look better than it is."""
        if unseen_risks:
            matrix[sample, -1] = -unseen_risks[place]
        return matrix

    seen = matrix[sample, -1]
    objectives = labels.objectives(with_risks(-1), [None])
    objectives += labels.objectives(with_risks(0), range(labels.folds))
    restarts = _search(objectives, settings, run)
    validation = CrossValidation(matrix, labels, restarts, equal)
    if unseen_risks:
        matrix[sample, -1] = seen
    weights = labels.weights(restarts)
    enough = labels.scarcer >= FEWEST_LABELS_FOR_TAU
    tau = validation.best_tau() if enough else best_tau(fitness, weights)
    return _Choice(weights, tau, restarts, validation.held_out(settings.alert_rate or tau))


def _weighting(
    matrix: Floats,
    searched: Flags | slice,
    fitness: Fitness,
    weights: Floats,
    tau: float,
    settings: Settings,
) -> tuple[Weighting, Floats]:
    """With the scores of all rows. Those that were searched set the scale and the threshold."""
    parts = {name: part[0] for name, part in fitness.components(weights, tau)._asdict().items()}
    weighted = scores_of(matrix, weights / weights.sum())
    finite = weighted[searched][weighted[searched] < np.inf]
    mean, scale = finite.mean(), finite.std() + SD_GUARD
    scores = (weighted - mean) / scale
    threshold = threshold_for(scores[searched], settings.alert_rate or tau)
    del parts["flagged"]  # `alert_rate` may move the threshold away from tau
    weighting = Weighting(
        weights=(weights / weights.sum()).tolist(),
        tau=tau,
        fitness=parts.pop("fitness"),
        components=parts,
        mean=mean,
        scale=scale,
        threshold=threshold,
        flagged=int((scores > threshold).sum()),
    )
    return weighting, scores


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
