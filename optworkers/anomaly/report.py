"""The report of an anomaly run."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optworkers._util.wording import counted, span_in_words
from optworkers.anomaly.detector import Detector
from optworkers.anomaly.objectives.metrics import count_reaching
from optworkers.anomaly.results import INCIDENTS_SHOWN, KNOWN_LABEL, AnomalyResults
from optworkers.anomaly.series.history import History
from optworkers.io.tables import python_rows
from optworkers.report import charts
from optworkers.report.page import (
    MOST_TABLE_ROWS,
    Bar,
    Card,
    Cell,
    Colour,
    Figure,
    Measure,
    Number,
    Page,
    Sentence,
    Tags,
    amount,
    isolated,
    percent,
    plot,
    share_bar,
)
from optworkers.report.statuses import key_column, key_of
from optworkers.report.tallies import Sample, flags, floats

ALERTS_SHOWN = 100
OPTIMIZERS = {"cma": ("CMA-ES", Colour.BLUE), "ga": ("Genetic algorithm", Colour.AMBER)}
OBJECTIVES = {"fitness": "Fitness", "average_precision": "Damped average precision"}
FITNESS_PARTS = {
    "separation": "Alerts lie apart from the rest",
    "rate": "Their rate is near 4%",
    "robustness": "Their count is steady",
    "diversity": "The weights are even",
}
LARGEST_SCORE = np.finfo(np.float64).max
ALERT_RATE = Measure(
    "Flagged",
    "The alert rate",
    "among scored rows",
    ["flagged"],
    lambda records: floats(records["flagged"]),
    is_share=True,
    colour=Colour.RED,
)


class Overview:
    """One pass over the scored rows."""

    def __init__(self, results: AnomalyResults) -> None:
        self.scores = Sample()
        self.flagged = 0
        self.first_reasons: Counter[str] = Counter()
        self.by_label = {label: Sample() for label in (1, 0, None)} if results.job["label"] else {}
        columns = ["row", key_column(results), "score", "flagged", "top_groups"]
        columns += [name for name in ("top_reason",) if name in results.schema.names]  # from 0.3.0
        columns += [KNOWN_LABEL] * bool(self.by_label)
        self.top = results.schema.empty_table().select(list(dict.fromkeys(columns)))
        for records in results.batches(self.top.column_names):
            self._add(records)

    def _add(self, records: pa.RecordBatch) -> None:
        scores = np.clip(floats(records["score"]), -LARGEST_SCORE, LARGEST_SCORE)
        self.scores.add(scores)
        alerts = records.filter(flags(records["flagged"]))
        self.flagged += alerts.num_rows
        reasons = pc.list_slice(alerts["top_groups"], 0, 1).flatten().field("group")
        self.first_reasons.update(reasons.to_pylist())
        rivals = pa.concat_tables([self.top, pa.table(alerts)])
        order = pc.sort_indices(rivals, [("score", "descending")])
        self.top = rivals.take(order[:ALERTS_SHOWN])
        for label, sample in self.by_label.items():
            labels = floats(records[KNOWN_LABEL])
            sample.add(scores[np.isnan(labels) if label is None else labels == label])


def build_page(results: AnomalyResults, statuses: Mapping[str, int]) -> Page:
    overview, detector = Overview(results), results.detector()
    scored = overview.scores.count
    if detector is None or not scored:
        return Page("No row could be scored")
    page = Page(_headline(overview), [*results.highlights(), _objective_in_words(detector)])
    page.measures = [ALERT_RATE]
    page.figures = [
        Figure(f"{overview.flagged:,}", "alert" if overview.flagged == 1 else "alerts"),
        Figure(percent(overview.flagged / scored), "of scored rows"),
        Figure(amount(detector.threshold), "score threshold"),
    ]
    page.cards = [
        _scores_card(overview, detector),
        _alerts_card(results, overview),
        _reasons_card(overview),
    ]
    if overview.by_label and (quality := results.summary()["labels"]):
        page.figures += _label_figures(quality, None if results.job["detector"] else detector)
        page.cards.insert(
            1, _precision_card(overview, quality, is_tuned=not results.job["detector"])
        )
    else:
        page.figures.append(Figure(f"{detector.fitness:.2f}", "fitness when tuned, of 100"))
    page.cards += [_weights_card(detector), _comparison_card(detector)]
    if (trials := results.trials()) is not None:
        place = len(page.cards) if overview.by_label else 1
        page.cards.insert(place, _convergence_card(trials, detector))
    if detector.history and len(incidents := results.incidents(plots=True)):
        where = f"{len(detector.history.names):,} series" if detector.history.series else "series"
        page.headline = f"{counted(len(incidents), 'incident')} in the {where}"
        page.figures.insert(
            0, Figure(f"{len(incidents):,}", "incident" + "s" * (len(incidents) > 1))
        )
        page.cards = [card for card in page.cards if card.title != "Top alerts"]
        page.cards.insert(0, _incidents_card(incidents, detector.history))
    return page


def _headline(overview: Overview) -> str:
    scored = counted(overview.scores.count, "scored row")
    if not overview.flagged:
        return f"No alert among the {scored}"
    often = "most often " * (overview.flagged > 1)
    reason = "".join(
        f", {often}for {isolated(name)}" for name, _ in overview.first_reasons.most_common(1)
    )
    verb = "is" if overview.flagged == 1 else "are"
    return f"{overview.flagged:,} of {scored} {verb} flagged{reason}"


def _objective_in_words(detector: Detector) -> str:
    if detector.objective == "fitness":
        return "The search used no labels, and maximized the fitness."
    if detector.objective == "custom":
        return "The search maximized a function of your own, and not the fitness."
    return (
        f"The search for weights maximized the {OBJECTIVES[detector.objective].lower()} "
        "on the labelled rows, and not the fitness."
    )


def _label_figures(quality: Mapping[str, float], tuned_here: Detector | None) -> list[Figure]:
    """Cross-validated if the run tuned on these labels."""
    if tuned_here and tuned_here.held_out:
        quality, scope = tuned_here.held_out.model_dump(), "on unseen rows"
    else:
        scope = "on labelled rows"
    return [Figure(percent(quality[name]), f"{name} {scope}") for name in ("precision", "recall")]


def _scores_card(overview: Overview, detector: Detector) -> Card:
    return Card(
        "Scores and the threshold",
        f"Higher is more anomalous. Counts are on a log scale.{overview.scores.note}",
        charts.split_histogram(overview.scores, detector.threshold, "Score"),
        legend={"not flagged": Colour.SKY, "flagged": Colour.RED},
    )


def _incidents_card(incidents: pa.Table, history: History) -> Card:
    rows: list[list[Cell]] = []
    for each in python_rows(incidents.slice(0, INCIDENTS_SHOWN)):
        when = " to ".join(dict.fromkeys(str(each[end]) for end in ("start", "end")))
        row: list[Cell] = [
            when,
            amount(each["score"]),
            Sentence(each["reason"] or ""),
            _plot(each["plot"], history),
        ]
        rows.append([str(each["series"]), *row] if history.series else row)
    return Card(
        "Incidents",
        "Each is shaded in its plot, and has the reason of its highest score. The list may end in "
        "ordinary readings, since the threshold flags a set share of the rows.",
        header=[*map(isolated, history.keys[:-1]), "When", "Score", "Reason", "Readings"],
        rows=rows,
        total_rows=len(incidents),
        selection="the gravest",
        legend={"read": Colour.BLUE, "expected": Colour.AMBER},
        wide=True,
    )


def _plot(lines: dict[str, Any] | None, history: History) -> Cell:
    if lines is None:
        return Sentence("No readings in this input.")
    x, observed, expected = (np.array(lines[name]) for name in ("seconds", "observed", "expected"))
    gaps = np.flatnonzero(np.diff(x) > 3 * max(history.spacing, np.ptp(x) / 100)) + 1
    seen = observed[np.isfinite(observed)]
    span = f", {amount(seen.min())} to {amount(seen.max())}" if len(seen) else ""
    caption = f"{isolated(lines['column'])}{span}, over {span_in_words(np.ptp(x))}"
    ys = {
        Colour.AMBER: np.insert(expected, gaps, np.nan),
        Colour.BLUE: np.insert(observed, gaps, np.nan),
    }
    return plot(np.insert(x, gaps, x[gaps]), ys, (0, lines["duration"]), caption)


def _alerts_card(results: AnomalyResults, overview: Overview) -> Card:
    header, rows = [isolated(key_column(results)), "Score", "Reasons"], []
    is_worded = "top_reason" in overview.top.column_names
    for alert in python_rows(overview.top):
        reasons = Tags([(each["group"], percent(each["share"])) for each in alert["top_groups"]])
        row: list[Cell] = [key_of(results, alert), amount(alert["score"]), reasons]
        if is_worded:
            row.append(Sentence(alert["top_reason"] or ""))
        if overview.by_label:
            row.append({1: "anomaly", 0: "normal", None: ""}[alert[KNOWN_LABEL]])
        rows.append(row)
    note = "With the groups that add most to each score."
    header += ["Observed and expected"] * is_worded + ["Known as"] * bool(overview.by_label)
    card = Card("Top alerts", note, header=header, rows=rows)
    card.total_rows, card.selection = overview.flagged, "those with the highest scores"
    return card


def _reasons_card(overview: Overview) -> Card:
    rows: list[list[Cell]] = [
        [name, Number(f"{count:,}"), share_bar(count / overview.flagged, Colour.RED)]
        for name, count in overview.first_reasons.most_common(MOST_TABLE_ROWS)
    ]
    note = "Each alert counts for the group that adds most to its score."
    card = Card("What sets off the alerts", note, header=["Group", "Alerts", "Share"], rows=rows)
    card.total_rows, card.selection = len(overview.first_reasons), "the most common"
    return card


def _weights_card(detector: Detector) -> Card:
    ranked = sorted(zip(detector.weights, detector.groups, strict=True), key=lambda pair: -pair[0])
    equal, longest = 1 / len(ranked), max(ranked[0][0], min(1.0, 2 / len(ranked)))
    rows: list[list[Cell]] = [
        [name, Bar([(weight / longest, Colour.BLUE)], percent(weight), mark=equal / longest)]
        for weight, name in ranked[:MOST_TABLE_ROWS]
    ]
    card = Card("Weights", "The line marks equal weights.", header=["Group", "Weight"], rows=rows)
    card.total_rows, card.selection = len(ranked), "the heaviest"
    return card


def _comparison_card(detector: Detector) -> Card:
    def row(name: str, tuned: float, equal: float, most: float = 1.0) -> list[Cell]:
        sides = ((tuned, Colour.BLUE), (equal, Colour.GREY))
        return [name, *(Bar([(value / most, colour)], f"{value:.4g}") for value, colour in sides)]

    baseline = detector.equal_weights
    shared = (
        f"On the tuning rows the tuned weights raise {counted(detector.flagged, 'alert')} and "
        f"equal ones {baseline.flagged:,}, with {detector.shared_alerts:,} in common."
    )
    if held_out := detector.held_out:
        shares = (held_out.average_precision, held_out.equal_weights_average_precision)
        rows = [row("Average precision", *(round(share, 3) for share in shares))]
        # Before format 3, the stored baseline kept what the labels had taught.
        is_unlabelled = not (detector.models and detector.models.risk and baseline.weights[-1])
        note = "Average precision is cross-validated, and equal weights use no labels. "
        note += shared * is_unlabelled
    else:
        rows = [row("Fitness", detector.fitness, baseline.fitness, most=100)]
        for name, value in detector.components.items():
            rows.append(
                row(
                    FITNESS_PARTS.get(name, name),
                    round(value, 3),
                    round(baseline.components[name], 3),
                )
            )
        note = f"{shared} The fitness rewards four things, each from 0 to 1."
    return Card(
        "Tuned against equal weights", note, header=["", "Tuned", "Equal weights"], rows=rows
    )


def _convergence_card(trials: pa.Table, detector: Detector) -> Card:
    trials = trials.filter(pc.equal(trials["fold"], 0))  # the others are cross-validation
    searches = trials.group_by(["optimizer", "restart"], use_threads=False)
    lines, legend = [], {}
    for search in searches.aggregate([("objective", "list")]).to_pylist():
        name, colour = OPTIMIZERS[search["optimizer"]]
        best = np.fmax.accumulate(search["objective_list"])
        lines.append(charts.Series(np.arange(1.0, len(best) + 1), best, colour))
        legend[name] = colour
    baseline = detector.equal_weights.fitness if detector.objective == "fitness" else None
    up = OBJECTIVES[detector.objective]
    return Card(
        "How the search converged",
        "The best so far, for each restart." + " Dashed: equal weights." * (baseline is not None),
        charts.progress_lines(lines, baseline, "Candidates tried", up),
        legend=legend,
    )


def _precision_card(overview: Overview, quality: Mapping[str, float], is_tuned: bool) -> Card:
    anomalies = overview.by_label[1]
    normals = overview.by_label[0] if overview.by_label[0].count else overview.by_label[None]
    thresholds = np.unique(anomalies.values)[::-1]
    hits, false_alarms = (
        count_reaching(each.values, thresholds) * each.weight for each in (anomalies, normals)
    )
    curve = charts.Series(hits / anomalies.count, hits / (hits + false_alarms), Colour.BLUE)
    return Card(
        "Precision and recall",
        f"At every threshold; the dot is the one in use. Average precision is "
        f"{quality['average_precision']:.3f}"
        + (" on these rows, which flatters a search that saw them." if is_tuned else "."),
        charts.share_curve(curve, (quality["recall"], quality["precision"]), "Recall", "Precision"),
    )
