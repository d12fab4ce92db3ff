"""Compares the groups that `--by` makes of a run's rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optworkers._util.arrays import Floats, Ints
from optworkers._util.wording import number
from optworkers.errors import InputError
from optworkers.io.tables import ColumnType, python_values, read_matrix
from optworkers.io.tables.times import Times, read_times
from optworkers.report.page import (
    MOST_TABLE_ROWS,
    Bar,
    Card,
    Cell,
    Measure,
    Number,
    Page,
    amount,
    isolated,
    percent,
)
from optworkers.report.tallies import FEWEST_TO_COMPARE, GroupComparison, Sample, compare, floats
from optworkers.runs.results import Results

MOST_GROUPS = 10_000
GROUPS_SHOWN = 24  # the largest, beside all that differ
MOST_NUMBERS_AS_GROUPS = 12  # a numeric column with more values is cut into ranges
MOST_CODES = 1000  # whole numbers with more values than this are taken for amounts
RANGES = 5
PERIODS = {  # each with its length in days, and its name
    "hour": (1 / 24, "%Y-%m-%d %H:00"),
    "day": (1, "%Y-%m-%d"),
    "week": (7, "from %Y-%m-%d"),
    "month": (31, "%Y-%m"),
    "quarter": (92, "%Y Q{quarter}"),
    "year": (366, "%Y"),
}
SECONDS_A_DAY = 86_400
# Text that could be read as a date, but is a code such as 1042-03, or a version such as 1.10.12.
EARLIEST_DATE, VERSION = -100 * 365 * SECONDS_A_DAY, r"^\d\.\d+\.\d\d?$"
NO_VALUE = "(empty)"


class Groups:
    """The mean of each measure in each group: a column's values, ranges at `cuts`, or periods."""

    def __init__(
        self,
        column: str,
        measures: Sequence[Measure],
        cuts: Floats | None = None,
        period: str = "",
        day_first: bool | None = None,
    ) -> None:
        self.column, self.measures, self.cuts, self.period = column, measures, cuts, period
        self._day_first = day_first
        self._numbers: dict[object, int] = {}
        self._rows = np.zeros(MOST_GROUPS, dtype=np.int64)
        self._moments = np.zeros((len(measures), 3, MOST_GROUPS))

    def add(self, keys: pa.Array, measured: Sequence[Floats]) -> None:
        """Count rows, each with a value of each measure, or NaN where it does not apply."""
        groups = self._group_numbers(keys)
        known = len(self._numbers)
        self._rows[:known] += np.bincount(groups, minlength=known)
        for moments, values in zip(self._moments, measured, strict=True):
            applies = np.isfinite(values)
            for power, totals in enumerate(moments):
                totals[:known] += np.bincount(groups[applies], values[applies] ** power, known)

    def comparisons(self) -> list[GroupComparison]:
        return [
            compare(moments[:, : len(self._numbers)], measure.is_share)
            for measure, moments in zip(self.measures, self._moments, strict=True)
        ]

    def findings(self, comparisons: Sequence[GroupComparison]) -> dict[str, bool]:
        """A sentence on each measure that can vary, and whether it tells of a difference."""
        return {
            self._finding(measure, found): bool(found.sign.any())
            for measure, found in zip(self.measures, comparisons, strict=True)
            if not (measure.is_share and set(found.mean[found.size > 0]) in ({0}, {1}))
        }

    def card(self, comparisons: Sequence[GroupComparison]) -> Card:
        """Every group that differs and the largest of the others, in the order of their values."""
        keys = list(self._numbers)
        by_size = np.argsort(-self._rows[: len(keys)], kind="stable").tolist()
        differing = [group for group in by_size if any(each.sign[group] for each in comparisons)]
        shown = list(dict.fromkeys(differing + by_size[:GROUPS_SHOWN]))[:MOST_TABLE_ROWS]
        shown.sort(key=lambda group: (keys[group] is None, keys[group]))
        columns: list[Sequence[Cell]] = [
            [self._name(keys[group]) for group in shown],
            [Number(f"{self._rows[group]:,}") for group in shown],
            *(_bars(*pair, shown) for pair in zip(self.measures, comparisons, strict=True)),
        ]
        notes = [f"{measure.heading}: {measure.scope}." for measure in self.measures]
        notes.append("A group is marked higher or lower if it clearly differs from the other rows.")
        return Card(
            f"By {self._title}",
            " ".join(notes),
            header=[isolated(self.column), "Rows", *(each.heading for each in self.measures)],
            rows=list(zip(*columns, strict=True)),
            total_rows=len(keys),
            selection="those that differ, and the largest",
            wide=True,
            findings=list(self.findings(comparisons)),
        )

    @property
    def _title(self) -> str:
        unit = "ranges" if self.cuts is not None else self.period
        return f"{unit} of " * bool(unit) + isolated(self.column)

    def _finding(self, measure: Measure, found: GroupComparison) -> str:
        present, tested = np.count_nonzero(found.size), np.count_nonzero(found.is_tested)
        if present == 1 < len(found.size):
            name = isolated(self._name(list(self._numbers)[found.size.argmax()]))
            return f"{measure.subject} applies only where {isolated(self.column)} is {name}."
        if not tested:
            return f"{measure.subject}, by {self._title}: too few to compare."
        untested = f" {present - tested:,} of {present:,} groups had too few to compare."
        untested *= bool(tested < present)
        if not found.sign.any():
            return f"{measure.subject} shows no clear difference by {self._title}.{untested}"
        names = [isolated(self._name(key)) for key in self._numbers]
        show = percent if measure.is_share else amount
        clauses = []
        for sign, word in ((1, "higher"), (-1, "lower")):
            if (groups := np.flatnonzero(found.sign == sign)).size:
                group = groups[np.argmax(sign * found.mean[groups])]
                others = [other for other in np.flatnonzero(found.size) if other != group]
                rest = names[others[0]] if present == 2 else "the other rows"
                clauses.append(
                    f"{word} where {isolated(self.column)} is {names[group]}: "
                    f"{show(found.mean[group])}, against {show(found.rest[group])} for {rest}"
                )
        differing = int(np.count_nonzero(found.sign))
        in_all = f" In all, {differing:,} groups differ." * (differing > 2)
        said = ". It is ".join(clauses[:1] if present == 2 else clauses)
        return f"{measure.subject} is {said}.{in_all}{untested}"

    def _group_numbers(self, keys: pa.Array) -> Ints:
        if self.cuts is not None:
            values = floats(keys)
            keys = pa.array(np.searchsorted(self.cuts, values, "right"), mask=np.isnan(values))
        elif self.period:
            seconds = read_times(pa.table({"": keys}), "", self._day_first).local
            times = pa.array(np.floor(seconds), from_pandas=True).cast(pa.int64())
            keys = pc.floor_temporal(times.cast(pa.timestamp("s")), unit=self.period)
        elif pa.types.is_floating(keys.type) or pa.types.is_null(keys.type):
            keys = pa.array(floats(keys), from_pandas=True)  # NaN is no key: it equals nothing
        elif pa.types.is_dictionary(keys.type):
            keys = keys.dictionary_decode()
        encoded = pc.dictionary_encode(keys, null_encoding="encode")
        known = self._numbers
        numbers = [known.setdefault(key, len(known)) for key in python_values(encoded.dictionary)]
        if len(known) > MOST_GROUPS:
            raise InputError(
                f"`--by {self.column}` makes more than {MOST_GROUPS:,} groups. "
                "Choose a column with fewer values."
            )
        return np.array(numbers, dtype=np.int64)[encoded.indices.to_numpy()]

    def _name(self, key: object) -> str:
        if self.period and isinstance(key, date):
            return key.strftime(PERIODS[self.period][1]).format(quarter=(key.month + 2) // 3)
        if self.cuts is None or not isinstance(key, int):
            return NO_VALUE if key is None else number(key) if isinstance(key, float) else str(key)
        cuts = list(map(number, self.cuts, np.roll(self.cuts, 1)))
        ranges = [f"{low} to under {high}" for low, high in pairwise(cuts)]
        return [f"under {cuts[0]}", *ranges, f"{cuts[-1]} and over"][key]


def add_comparisons(page: Page, results: Results, by: Sequence[str]) -> None:
    """Put a table for each column at the top of the page, and lead with each one's difference."""
    groupings = [each for name in by for each in _groupings(results, name, page.measures)]
    needed = [column for measure in page.measures for column in measure.columns]
    for records, keys in _one_record_a_row(results, by, needed):
        measured = [measure.values(records) for measure in page.measures]
        for groups in groupings:
            groups.add(keys[groups.column], measured)
    in_ranges = {groups.column for groups in groupings if groups.cuts is not None}
    cards, leading = [], []
    for groups in groupings:
        comparisons = groups.comparisons()
        is_second_look = groups.cuts is None and groups.column in in_ranges
        if not is_second_look or any(each.sign.any() for each in comparisons):
            found = [text for text, differs in groups.findings(comparisons).items() if differs]
            leading += found[:1]
            cards.append(groups.card(comparisons))
    page.findings[:0] = leading
    page.cards[:0] = cards


def _groupings(results: Results, column: str, measures: Sequence[Measure]) -> Iterator[Groups]:
    """Many numbers are cut into ranges of about equal size, and many times into periods."""
    sample, times = Sample(), None
    for _, keys in _one_record_a_row(results, [column], []):
        if pa.types.is_nested(kind := keys[column].type):
            raise InputError(f"`--by {column}` holds {kind}. Choose a column of plain values.")
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            sample.add(floats(keys[column]))
        elif times := _as_times(keys[column], times.day_first if times else None):
            sample.add(times.local / SECONDS_A_DAY)
        else:
            yield Groups(column, measures)
            return
    values = np.unique(sample.values)
    if len(values) <= MOST_NUMBERS_AS_GROUPS:
        yield Groups(column, measures)
        return
    if times:
        span = np.ptp(np.quantile(values, [0.02, 0.98]))  # less a stand-in such as 9999-12-31
        fits = (name for name, (days, _) in PERIODS.items() if span < GROUPS_SHOWN * days)
        yield Groups(column, measures, period=next(fits, "year"), day_first=times.day_first)
        return
    cuts = np.quantile(sample.values, np.arange(1, RANGES) / RANGES, method="higher")
    yield Groups(column, measures, np.unique(np.maximum(cuts, values[1])))
    # Whole numbers may be codes, as of branches, and a range would hide one that differs.
    if len(values) <= MOST_CODES and not (values % 1).any() and not _is_amount(results, column):
        yield Groups(column, measures)


def _as_times(cells: pa.Array, day_first: bool | None) -> Times | None:
    """None unless they are dates or times, or text of which nearly all plainly spells them."""
    table = pa.table({"": cells})
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return read_times(table, "", None)
    with suppress(InputError, pa.ArrowException):  # day and month may be either way round
        text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
        times = read_times(table, "", day_first)
        is_date = (times.local > EARLIEST_DATE) & np.isnan(read_matrix(table, [""])[:, 0])
        versions = pc.match_substring_regex(text, VERSION).true_count
        if is_date.sum() >= 0.9 * pc.not_equal(text, "").true_count >= versions:
            return times
    return None


def _is_amount(results: Results, column: str) -> bool:
    return results.record["columns"].get(column) == ColumnType.NUMBER


def _one_record_a_row(
    results: Results, by: Sequence[str], columns: Sequence[str]
) -> Iterator[tuple[pa.RecordBatch, dict[str, pa.Array]]]:
    """Each row's first record, and its cells to group by. The input is read only if need be."""
    kept = [name for name in by if name in results.copied]
    others, wanted = [name for name in by if name not in kept], ["row", *columns, *kept]
    pairs = (
        results.with_inputs(others, wanted)
        if others
        else ((records, records) for records in results.batches(wanted))
    )
    for records, inputs in pairs:
        is_first = np.diff(records["row"].to_numpy(), prepend=-1) > 0
        keys = {name: (records if name in kept else inputs)[name].filter(is_first) for name in by}
        for name in by:
            if _is_amount(results, name):  # text among numbers leaves a column as text
                keys[name] = pa.array(read_matrix(pa.table(keys), [name])[:, 0])
        yield records.filter(is_first), keys


def _bars(measure: Measure, found: GroupComparison, shown: Sequence[int]) -> list[Cell]:
    longest = max((found.mean[group] for group in shown if found.size[group]), default=0) or 1
    longest = 1 if measure.is_share else longest
    bars: list[Cell] = []
    for group in shown:
        mean, size = found.mean[group], found.size[group]
        text: str = percent(mean) if measure.is_share else amount(mean)
        if size > 1 and not measure.is_share:
            text += f" ± {amount(float(f'{found.margin[group]:.2g}'))}"
        remark = ("", "higher", "lower")[found.sign[group]]
        if size < FEWEST_TO_COMPARE:
            remark = "too few to compare"
        bars.append(Bar([(mean / longest, measure.colour)], text, remark=remark) if size else "")
    return bars
