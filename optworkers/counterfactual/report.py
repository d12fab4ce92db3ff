"""The report of a counterfactual run."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optworkers._util.arrays import Flags, Floats
from optworkers._util.wording import counted, listed, number
from optworkers.counterfactual.analysis.findings import (
    FIGURE_COLUMNS,
    best_answers,
    in_full,
    proofs,
    relations_in_words,
    value_counts,
)
from optworkers.counterfactual.definition.settings import SCALE_NAMES
from optworkers.io.storage import file_name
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
    Tags,
    all_of,
    amount,
    exact,
    isolated,
    percent,
    share_bar,
)
from optworkers.report.statuses import key_column, key_of, show_command
from optworkers.report.tallies import SAMPLE_SIZE, Sample, flags, floats
from optworkers.runs.results import Results

ANSWERS_SAMPLED = 5000
FEWEST_STEPS_SAMPLED = 10_000
ANSWERS_SHOWN = 6
COMBINATIONS_SHOWN = 7
CHANGES_SHOWN = 8
PRICES_SHOWN = 12
MOVES = {"raised": Colour.BLUE, "lowered": Colour.AMBER, "switched": Colour.PURPLE}
RAISED, LOWERED, SWITCHED = range(3)
ANSWERED = ["optimal", "feasible"]
MISSING_THE_TARGET = [*ANSWERED, "infeasible", "unknown"]


class MoveTally:
    """How often, and how far, the best answers move each feature."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._known = pa.array(names, pa.string())
        self.counts = np.zeros((len(names), len(MOVES)), dtype=np.int64)
        # By place in `counts`. Together they hold about as much as a few whole samples.
        self._steps: defaultdict[int, Sample] = defaultdict(
            partial(Sample, max(SAMPLE_SIZE // len(names), FEWEST_STEPS_SAMPLED))
        )
        self._levels: list[Counter[str]] = [Counter() for _ in names]

    def add(self, changes: pa.StructArray) -> None:
        features = pc.index_in(changes.field("feature"), self._known).to_numpy()
        steps = floats(changes.field("after")) - floats(changes.field("before"))
        switched = np.isnan(steps)
        cells = features * len(MOVES) + np.where(switched, SWITCHED, steps < 0)
        counts = np.bincount(cells, minlength=self.counts.size)
        self.counts += counts.reshape(self.counts.shape)
        by_cell, ends = steps[np.argsort(cells)], np.cumsum(counts)
        for cell in np.flatnonzero(counts).tolist():
            self._steps[cell].add(by_cell[ends[cell] - counts[cell] : ends[cell]])
        for feature in np.flatnonzero(np.bincount(features[switched])):
            levels = changes.field("after_level").filter(features == feature)
            self._levels[feature].update(value_counts(levels))

    def ranked(self) -> list[int]:
        """The features that change at all, most often first."""
        totals = self.counts.sum(axis=1)
        return np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)].tolist()

    def usual_step(self, feature: int) -> Number:
        move = self.counts[feature].argmax()
        if move == SWITCHED:
            return Number(f"to {isolated(self._levels[feature].most_common(1)[0][0])}")
        step = self._steps[feature * len(MOVES) + int(move)].quantile(0.5)
        return Number(("+" if move == RAISED else "\u2212") + amount(abs(step)))

    def usual_action(self, feature: int) -> str:
        verb = ("raising", "lowering", "changing")[self.counts[feature].argmax()]
        return f"{verb} {isolated(self.names[feature])}"


class Survey:
    """One pass over each row's best record."""

    def __init__(self, results: Results) -> None:
        self.costs, self.gaps = Sample(), Sample()
        self.sizes: Counter[int] = Counter()
        self.moves = MoveTally(results.details["features"])
        self.relations: Counter[str] = Counter()
        self.blocking: Counter[str] = Counter()
        self.n_searched = 0  # rows without a proof that more time would not help
        watched = {"broken_relation", "blocking_limits", "stop"}.intersection(results.schema.names)
        for records in results.batches([*FIGURE_COLUMNS, "status", *watched]):
            is_best = pc.equal(records["rank"], 0)
            self._add(records.filter(is_best) if is_best.false_count else records)

    def _add(self, best: pa.RecordBatch) -> None:
        answered, unproved = _has_status(best, ANSWERED), _has_status(best, ["feasible"])
        costs = _costs(best)
        self.costs.add(costs)
        self.gaps.add(100 * (1 - floats(best["lower_bound"])[unproved] / costs[unproved]))
        self.sizes.update(value_counts(best["n_changes"].filter(answered)))
        self.moves.add(best["changes"].flatten())
        if "stop" in best.schema.names:
            has_ended = flags(pc.equal(best["stop"], "no_proofs"))
            self.n_searched += int((has_ended & _has_status(best, ["feasible", "unknown"])).sum())
        if "blocking_limits" in best.schema.names:
            self.blocking.update(value_counts(best["blocking_limits"].flatten()))
        if "broken_relation" in best.schema.names:
            self.relations.update(value_counts(best["broken_relation"].drop_null()))


def _has_status(records: pa.RecordBatch, statuses: Sequence[str]) -> Flags:
    return flags(pc.is_in(records["status"], pa.array(statuses)))


def _costs(records: pa.RecordBatch) -> Floats:
    return np.where(_has_status(records, ANSWERED), floats(records["cost"]), np.nan)


def _share(statuses: Sequence[str], among: Sequence[str], records: pa.RecordBatch) -> Floats:
    return np.where(_has_status(records, among), _has_status(records, statuses), np.nan)


MEASURES = [
    Measure(
        "Already on target",
        "The share already on target",
        "among usable rows",
        ["status"],
        partial(_share, ["satisfied"], ["satisfied", *MISSING_THE_TARGET]),
        is_share=True,
        colour=Colour.TEAL,
    ),
    Measure(
        "Has an answer",
        "The share with an answer",
        "among rows that miss the target",
        ["status"],
        partial(_share, ANSWERED, MISSING_THE_TARGET),
        is_share=True,
        colour=Colour.SKY,
    ),
    Measure(
        "Mean cost",
        "The mean cost",
        "among rows with an answer, with its 95% margin of error",
        ["status", "cost"],
        _costs,
    ),
]


def build_page(results: Results, statuses: Mapping[str, int]) -> Page:
    survey, counts = Survey(results), Counter(statuses)
    answered = survey.costs.count
    page = Page(_headline(survey, counts), premise=_premise(results), measures=MEASURES)
    if answered:
        mean_size = amount(survey.moves.counts.sum() / answered)
        if survey.relations:
            broken = dict(survey.relations.most_common())
            found = {"relations_broken": broken, "rows_changed": answered}
            page.findings.append(relations_in_words(found) or "")
        page.figures = [
            Figure(f"{answered:,}", f"{'row' if answered == 1 else 'rows'} with an answer"),
            Figure(percent(counts["optimal"] / answered), "of answers proved cheapest"),
            Figure(amount(survey.costs.quantile(0.5)), "median cost"),
            Figure(mean_size, f"change{'s' * (mean_size != '1')} per answer"),
        ]
        answers = _first_answers(results)
        page.cards = [
            _features_card(survey),
            _combinations_card(answers, answered),
            *_cost_cards(survey),
            _answers_card(results, answers, answered),
        ]
    if survey.blocking:
        unanswered = counts["infeasible"] + counts["unknown"]
        ((limit, count),) = survey.blocking.most_common(1)
        some = f"{count:,} of " * (count < unanswered)
        page.findings.append(
            f"The limit that shuts out most rows is {isolated(limit)}: it holds back {some}"
            f"the {all_of(unanswered, 'row')} without an answer."
        )
        page.cards.insert(1, _blocking_card(survey.blocking, unanswered))
    if results.details.get("relations_kept"):
        page.cards.append(_relations_card(results.details))
    page.findings[:0] = proofs(results.details, +counts).values()
    if unsettled := counts["feasible"] + counts["unknown"] - survey.n_searched:
        page.findings.append(
            f"{counted(unsettled, 'row')} ended without a proof. The column `message` says why. "
            "Where time ran out, raise `time_limit` and run with `--retry feasible,unknown`."
        )
    return page


def _relations_card(details: Mapping[str, Any]) -> Card:
    return Card(
        "Relations that the answers keep",
        "Every row of `ranges_from` obeys them. If one is no rule, list it in `ignore_relations`.",
        header=["Relation"],
        rows=[[relation] for relation in details["relations"][:MOST_TABLE_ROWS]],
        total_rows=details["relations_kept"],
        selection="the first",
    )


def _premise(results: Results) -> str:
    sentences = [_target_in_words(results)]
    if rules := results.details.get("rules"):
        sentences.append(f"The rules: {'; '.join(rules)}.")
    if command := show_command(results):
        sentences.append(f"To see one row's advice, run `{command}`.")
    return " ".join(sentences)


def _target_in_words(results: Results) -> str:
    paths, target = results.job["model"], results.job["target"]
    files = [isolated(file_name(path)) for path in ([paths] if isinstance(paths, str) else paths)]
    models = files[0] if len(files) == 1 else f"each of {len(files)} models ({listed(files)})"
    if "wanted_class" in results.schema.names:
        sentence = (
            f"The target is that {models} predicts the opposite class for each row. "
            "A prediction on this page is the probability of that class."
        )
    elif (wanted := target.get("class")) is not None:
        sentence = (
            f"The target is that {models} predicts the class \u201c{isolated(wanted)}\u201d. "
            "A prediction on this page is the probability of that class."
        )
    else:
        output = f" for {isolated(results.details['output'])}" * (target["output"] is not None)
        band = results.details["target"]
        sentence = f"The target is that the prediction of {models}{output} is {band}."
    return sentence + " The one shown is that of the model that does worst." * (len(files) > 1)


def _cost_in_words(results: Results) -> str:
    cost = results.job["cost"]
    usual = (
        f"changed feature adds {exact(cost['sparsity'])}, plus the size of the change "
        f"{SCALE_NAMES[cost['scale']]}, or 1 for a switch of an unordered category. "
        "A feature's `weight` and `scale` adjust that size."
    )
    if prices := results.details.get("prices"):
        lines = listed(list(map(isolated, prices)), "; ", PRICES_SHOWN)
        return f"Costs follow the price list. {lines}. Where it is silent, each {usual}"
    return f"An answer's cost measures how much it asks. Each {usual}"


def _headline(survey: Survey, counts: Counter[str]) -> str:
    missing, answered = sum(counts[status] for status in MISSING_THE_TARGET), survey.costs.count
    if not missing:
        if not (satisfied := counts["satisfied"]):
            return "No row could be solved"
        rows = all_of(satisfied, "row" if satisfied == counts.total() else "usable row")
        return f"The {rows} {'is' if satisfied == 1 else 'are'} already on target"
    rows = f"{all_of(missing, 'row')} that {'misses' if missing == 1 else 'miss'} the target"
    if not answered:
        if counts["unknown"]:
            return f"No answer was found for the {rows}"
        return f"No allowed change helps the {rows}"
    share = percent(answered / missing) + " of the" if answered < missing else "All"
    if counts["unknown"]:
        share = f"At least {share}"
    often = "most often " * (missing > 1)
    action = "".join(
        f", {often}by {survey.moves.usual_action(top)}" for top in survey.moves.ranked()[:1]
    )
    return f"{share if missing > 1 else 'The'} {rows} can reach it{action}"


def _features_card(survey: Survey) -> Card:
    moves, ranked = survey.moves, survey.moves.ranked()
    rows: list[list[Cell]] = []
    for feature in ranked[:MOST_TABLE_ROWS]:
        lengths = moves.counts[feature] / survey.costs.count
        share = percent(moves.counts[feature].sum() / survey.costs.count)
        bar = Bar(list(zip(lengths, MOVES.values(), strict=True)), share)
        rows.append([moves.names[feature], moves.usual_step(feature), bar])
    used = moves.counts[ranked[:MOST_TABLE_ROWS]].sum(axis=0)
    return Card(
        "What the answers change",
        f"Changed in some answer: {len(ranked):,} of {counted(len(moves.names), 'feature')}. "
        "The usual change is the median, in the usual direction.",
        header=["Feature", "Usual change", "Share of answers"],
        rows=rows,
        total_rows=len(ranked),
        selection="those changed most often",
        legend={name: MOVES[name] for name, is_used in zip(MOVES, used, strict=True) if is_used},
    )


def _blocking_card(blocking: Counter[str], unanswered: int) -> Card:
    return Card(
        "What holds back the rows without an answer",
        "The limits that each row's nearest allowed change runs against. A row can meet several.",
        header=["Limit", "Rows", "Share of those rows"],
        rows=[
            [limit, Number(f"{count:,}"), share_bar(count / unanswered, Colour.RED)]
            for limit, count in blocking.most_common(MOST_TABLE_ROWS)
        ],
        total_rows=len(blocking),
        selection="those met most often",
    )


def _cost_cards(survey: Survey) -> list[Card]:
    costs, gaps = survey.costs, survey.gaps
    cards = [
        Card(
            "What the answers cost",
            f"The 90th percentile is {amount(costs.quantile(0.9))}.{costs.note}",
            charts.histogram(costs, "Cost"),
        ),
        Card(
            "How many features change", chart=charts.columns(survey.sizes, "Changes in an answer")
        ),
    ]
    if gaps.count:
        note = f"The most that a cheaper answer could save, for {counted(gaps.count, 'row')}."
        chart = charts.histogram(gaps, "Gap to the lower bound, % of cost")
        cards.append(Card("Answers not proved cheapest", note + gaps.note, chart))
    return cards


def _first_answers(results: Results) -> pa.Table:
    found = []
    for records in results.batches(
        [key_column(results), "prediction", "achieved", *FIGURE_COLUMNS]
    ):
        found.append(best_answers(records))
        if sum(map(len, found)) >= ANSWERS_SAMPLED:
            break
    return pa.Table.from_batches(found)[:ANSWERS_SAMPLED]


def _combinations_card(answers: pa.Table, answered: int) -> Card:
    combinations = Counter(
        tuple(change["feature"] for change in changes) for changes in answers["changes"].to_pylist()
    ).most_common(COMBINATIONS_SHOWN)
    rows: list[list[Cell]] = [
        [
            _tags([(name, "") for name in names]),
            share_bar(count / len(answers)),
        ]
        for names, count in combinations
    ]
    scope = f"Among the first {len(answers):,} answers." if len(answers) < answered else ""
    return Card("The usual combinations", scope, header=["Features", "Share of answers"], rows=rows)


def _answers_card(results: Results, answers: pa.Table, answered: int) -> Card:
    answers = answers.sort_by("cost")
    middles = (np.arange(ANSWERS_SHOWN) + 0.5) / ANSWERS_SHOWN
    picked = np.unique((middles * len(answers)).astype(np.int64))[: len(answers)]
    rows: list[list[Cell]] = [
        [
            key_of(results, record),
            _changes(record["changes"]),
            Number(_from_to(record["prediction"], record["achieved"])),
            amount(record["cost"]),
        ]
        for record in python_rows(answers.take(picked))
    ]
    header = [isolated(key_column(results)), "Changes", "Prediction", "Cost"]
    return Card(
        "Sample answers",
        _cost_in_words(results),
        header=header,
        rows=rows,
        total_rows=answered,
        selection="from cheap to dear",
        wide=True,
    )


def _changes(changes: list[dict[str, Any]]) -> Tags:
    return _tags([(change["feature"], _change(change)) for change in changes])


def _change(change: Mapping[str, Any]) -> str:
    if change["after_level"] is not None:
        return f"{isolated(change['before_level'] or '')} → {isolated(change['after_level'])}"
    # An answer lies at the target's edge, so with fewer digits it might not hold.
    return f"{number(change['before'], change['after'])} → {in_full(change['after'])}"


def _tags(items: list[tuple[str, str]]) -> Tags:
    more = len(items) - CHANGES_SHOWN
    return Tags(items[:CHANGES_SHOWN] + [("", f"and {more} more")] * (more > 0))


def _from_to(before: float, after: float) -> str:
    if amount(before) != amount(after):
        return f"{amount(before)} → {amount(after)}"
    return f"{number(before, after)} → {number(after, before)}"
