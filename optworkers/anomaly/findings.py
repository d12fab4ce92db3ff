"""Says in plain words what a search did and did not achieve."""

import numpy as np

from optworkers._util.wording import listed
from optworkers.anomaly.detector import Detector, HeldOut
from optworkers.anomaly.likelihood.risk import RiskCurve
from optworkers.anomaly.likelihood.table_model import TableModel, Terms
from optworkers.anomaly.objectives.fitness import TIE
from optworkers.anomaly.objectives.labels import FEWEST_LABELS, FEWEST_LABELS_FOR_TAU, Labels
from optworkers.anomaly.scoring import reasons, rises

_NEARLY_ALL = 0.95


def diagnose(
    detector: Detector, alerts: Terms, tie_bonus: float, labels: Labels | None
) -> list[str]:
    """`alerts` holds the terms of the flagged rows."""
    if detector.held_out:
        findings = _on_labels(detector, detector.held_out)
        if labels and 10 * np.ptp(labels.anomalies) < labels.rows:
            findings.append(
                "The known anomalies all lie in one short stretch of rows. If they are one "
                "incident, those figures are too high for the next."
            )
        return [*findings, *_on_risk(detector), *_on_rate(detector)]
    findings = [
        *(_on_fitness(detector, tie_bonus) if detector.objective == "fitness" else []),
        *_on_rate(detector),
        *_on_reasons(detector, alerts),
    ]
    if labels:
        findings.append(
            f"The labels were not used: tuning on them needs {FEWEST_LABELS} anomalies and "
            f"{FEWEST_LABELS} normal rows, and there are {len(labels.anomalies):,} and "
            f"{len(labels.normals):,}."
        )
    return findings


def _on_fitness(detector: Detector, tie_bonus: float) -> list[str]:
    baseline = detector.equal_weights
    if detector.weights == baseline.weights:
        findings = [
            f"The search found nothing better than equal weights (fitness {baseline.fitness:.2f}), "
            "small rewards for tied scores aside, so they are used."
        ]
    else:
        is_same = detector.shared_alerts >= _NEARLY_ALL * max(detector.flagged, baseline.flagged)
        findings = [
            f"The search raised the fitness from {baseline.fitness:.2f} at equal weights to "
            f"{detector.fitness:.2f}. Equal weights give {detector.shared_alerts:,} of the "
            f"{detector.flagged:,} alerts too"
            + (", so it changed nothing that matters." if is_same else ".")
        ]
    if tie_bonus > TIE:
        findings.append(
            f"{tie_bonus:.2f} of the fitness is a reward for tied scores near the threshold, "
            "which says nothing about the alerts."
        )
    findings.append(
        "The fitness cannot tell real anomalies from noise: pure noise reaches about 92 too. "
        "A `label` column with even ten known anomalies can."
    )
    return findings


def _on_labels(detector: Detector, held_out: HeldOut) -> list[str]:
    tuned, equal = held_out.average_precision, held_out.equal_weights_average_precision
    findings = [
        f"On labelled rows that the search did not see, average precision is {tuned:.3f}, against "
        f"{equal:.3f} at equal weights with no labels"
        + ("." if tuned > equal else ": the labels did not help."),
        f"On those rows, {held_out.precision:.0%} of the alerts are known anomalies, and "
        f"{held_out.recall:.0%} of the {held_out.anomalies:,} known anomalies are flagged.",
    ]
    if held_out.unknown_as_normal:
        findings.append(
            "No row is labelled 0, so unknown rows count as normal. Any anomalies among them "
            "make precision look lower than it is."
        )
    scarcer = min(held_out.anomalies, held_out.normals)
    if detector.alert_rate is None and scarcer < FEWEST_LABELS_FOR_TAU:
        findings.append("The labels are too few to set the threshold, so the fitness set it.")
    return findings


def _on_risk(detector: Detector) -> list[str]:
    """Which directions and levels the labels taught, if they helped."""
    models, held_out = detector.models, detector.held_out
    if not models or not models.risk or not held_out:
        return []
    if held_out.average_precision <= held_out.equal_weights_average_precision:
        return []
    curves = sorted(models.risk, key=lambda curve: -max(curve.risks))[:3]
    signs = [
        _riskiest(models, each) for each in curves if 3 * max(each.risks) > max(curves[0].risks)
    ]
    return [f"Known anomalies tend to have {listed(signs, '; ')}."] if signs else []


def _riskiest(models: TableModel, curve: RiskCurve) -> str:
    *risks, empty = curve.risks
    step = int(np.argmax(risks))
    if empty > risks[step]:
        return f"an empty {curve.term}"
    if curve.term in models.evidence:
        return f'the reason "{curve.term}"'
    if curve.edges is None:
        return f"{curve.term} = {[*models.levels()[curve.term], 'a new level'][step]}"
    is_low, is_high = (2 * risks[end] > risks[step] for end in (0, -1))
    size = [["a middling", "a high"], ["a low", "an extreme"]][is_low][is_high]
    return f"{size} {curve.term}"


def _on_reasons(detector: Detector, alerts: Terms) -> list[str]:
    leaders = reasons(rises(detector, alerts), most=1).groups
    counts = np.bincount(leaders[leaders >= 0], minlength=len(detector.groups))
    if detector.history or len(detector.columns) < 3 or counts.max() <= max(5, len(leaders) / 2):
        return []
    return [
        f"{detector.groups[counts.argmax()]} is the main reason for {counts.max():,} of the "
        f"{len(leaders):,} alerts. If odd values there are harmless, `ignore` that column."
    ]


def _on_rate(detector: Detector) -> list[str]:
    wanted = detector.alert_rate or detector.tau
    surplus = detector.flagged - wanted * detector.rows / 100
    if abs(surplus) <= max(2, 0.01 * detector.flagged):
        return []
    extra = "of frozen or silent series" if detector.history else "with minus infinity"
    cause = f"rows {extra} are always flagged" if surplus > 0 else "scores tie"
    return [
        f"{100 * detector.flagged / detector.rows:.3g}% of the rows are flagged, not "
        f"{wanted:.3g}%, because {cause}."
    ]
