"""What a stream of records says: headline figures, and answers in words."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optworkers._util.wording import counted, number
from optworkers.errors import INVALID_INPUT
from optworkers.io.tables.cells import Rows, python_rows

FIGURE_COLUMNS = ["rank", "cost", "lower_bound", "n_changes", "changes"]
MOST_CHANGES_SHOWN = 4
ANSWERS_SHOWN = 3
FEATURES_SHOWN = 3


@dataclass
class Tally:
    """Running totals over each row's best answer, for the rows that need a change."""

    answers: int = 0
    total_cost: float = 0.0
    least_cost: float = np.inf
    most_cost: float = 0.0
    largest_gap: float = 0.0
    sizes: Counter[int] = field(default_factory=Counter)
    features: Counter[str] = field(default_factory=Counter)
    relations: Counter[str] = field(default_factory=Counter)

    def add(self, records: pa.RecordBatch) -> None:
        best = best_answers(records)
        if best.num_rows == 0:
            return
        cost, lower_bound = best["cost"].to_numpy(), best["lower_bound"].fill_null(0).to_numpy()
        self.answers += best.num_rows
        self.total_cost += float(cost.sum())
        self.least_cost = min(self.least_cost, float(cost.min()))
        self.most_cost = max(self.most_cost, float(cost.max()))
        gaps = 1 - lower_bound[cost > 0] / cost[cost > 0]
        self.largest_gap = float(gaps.max(initial=self.largest_gap))
        self.sizes.update(value_counts(best["n_changes"]))
        self.features.update(value_counts(best["changes"].flatten().field("feature")))
        if "broken_relation" in best.schema.names:
            self.relations.update(value_counts(best["broken_relation"].drop_null()))


def best_answers(records: Rows) -> Rows:
    """The cheapest answer of each row that needs a change and has one."""
    return records.filter(
        pc.and_(pc.equal(records["rank"], 0), pc.greater(records["n_changes"], 0))
    )


def figures(batches: Iterable[pa.RecordBatch]) -> dict[str, Any]:
    """The kind's part of a summary."""
    tally = Tally()
    for records in batches:
        tally.add(records)
    found = tally.answers > 0
    return {
        "rows_changed": tally.answers,
        "mean_cost": tally.total_cost / tally.answers if found else None,
        "min_cost": tally.least_cost if found else None,
        "max_cost": tally.most_cost if found else None,
        "largest_gap": tally.largest_gap if found else None,
        "n_changes": dict(sorted(tally.sizes.items())),
        "features_changed": dict(tally.features.most_common()),
    } | ({"relations_broken": dict(tally.relations.most_common())} if tally.relations else {})


def value_counts(values: pa.Array) -> dict[Any, int]:
    counts = values.value_counts()
    return dict(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True))


def record_in_words(record: Mapping[str, Any], key: str, label: object) -> str:
    """As in `person 7: age 31 -> 34 (prediction 0.4 -> 0.5, cost 0.2, optimal)`."""
    who = f"{key} {label}"
    if record["rank"]:
        who += f", alternative {record['rank']}"
    return f"{who}: {answer_in_words(record)}"


def answer_in_words(record: Mapping[str, Any], whole: bool = False) -> str:
    """If `whole`, with every change, so that following it meets the target."""
    if record["status"] == "satisfied":
        return f"already on target, at {number(record['prediction'])}"
    if record["changes"] is None:
        return " ".join([f"{record['status']}. {record['message']}", *miss_in_words(record, whole)])
    before, after = record["prediction"], record["achieved"]
    return (
        f"{_changes_in_words(record['changes'], whole)} (prediction {number(before, after)} -> "
        f"{number(after, before)}, cost {record['cost']:.3g}, {record['status']})"
    )


def miss_in_words(record: Mapping[str, Any], whole: bool) -> Iterator[str]:
    """Sentences on how near a row without an answer comes, and on what holds it back."""
    if changes := record.get("nearest_changes"):
        yield f"The nearest change, which is not enough: {_changes_in_words(changes, whole)}."
    if limits := record.get("blocking_limits"):
        yield f"Held back by: {', '.join(limits)}."


def _changes_in_words(changes: Sequence[Mapping[str, Any]], whole: bool) -> str:
    texts = [change_in_words(change) for change in changes]
    if not whole and len(texts) > MOST_CHANGES_SHOWN:
        shown = MOST_CHANGES_SHOWN - 1
        texts[shown:] = [f"and {len(texts) - shown} more"]
    return ", ".join(texts)


def change_in_words(change: Mapping[str, Any], arrow: str = "->") -> str:
    """One item of `changes`, as in `age 31 -> 34`."""
    if change["after_level"] is not None:
        return f"{change['feature']} {change['before_level']} {arrow} {change['after_level']}"
    before, after = change["before"], change["after"]
    return f"{change['feature']} {number(before, after)} {arrow} {in_full(after)}"


def derived_in_words(change: Mapping[str, Any]) -> str:
    before = "nothing" if change["before"] is None else number(change["before"], change["after"])
    return f"{change['feature']} goes from {before} to {number(change['after'], change['before'])}"


def in_full(value: float) -> str:
    """A new value with all its digits. Answers are stored with no more of them than they need."""
    if 1e-9 < abs(value) < 1e15:
        return np.format_float_positional(value, trim="-")
    return repr(value).removesuffix(".0")


def relations_in_words(found: Mapping[str, Any]) -> str | None:
    """What `figures` says of answers that break a relation, if any does."""
    if not (broken := found.get("relations_broken")):
        return None
    count, answers = sum(broken.values()), found["rows_changed"]
    return (
        f"{count:,} of {counted(answers, 'answer')} ({count / answers:.0%}) "
        f"break{'s' * (count == 1)} a relation that every row of `ranges_from` obeys, most often "
        f"{next(iter(broken))}. To keep them, set `keep_relations = true` under [features]."
    )


def proofs(details: Mapping[str, Any], statuses: Collection[str]) -> dict[str, str]:
    """A summary's `no_proofs`: why the model gets none, if some row went without one."""
    is_felt = "feasible" in statuses or "unknown" in statuses
    return {"no_proofs": details["no_proofs"]} if is_felt and details.get("no_proofs") else {}


def highlights(first_records: pa.Table, id_column: str | None, rows: int) -> list[str]:
    """What the start of a run shows: the usual changes, a few answers, and each kind of miss."""
    best = first_records.filter(pc.equal(first_records["rank"], 0))
    examples = [best_answers(best).slice(0, ANSWERS_SHOWN)]
    for status in ("infeasible", "unknown", INVALID_INPUT):
        examples.append(best.filter(pc.equal(best["status"], status)).slice(0, 1))
    key, shown = id_column or "row", python_rows(pa.concat_tables(examples))
    lines = [record_in_words(record, key, record[key]) for record in shown]
    found = figures(best.to_batches())
    if found["rows_changed"]:
        scope = f" in the first {best.num_rows:,} rows" if best.num_rows < rows else ""
        most = list(found["features_changed"].items())[:FEATURES_SHOWN]
        shares = ", ".join(f"{name} ({count / found['rows_changed']:.0%})" for name, count in most)
        lines.insert(0, f"Changed most often{scope}: {shares}. Mean cost {found['mean_cost']:.3g}.")
        if relations := relations_in_words(found):
            lines.append(relations)
    return lines
