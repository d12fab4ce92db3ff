"""Gives each reason its observed and its expected value, as fields and as a sentence."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats, Ints
from optworkers._util.wording import number, span_in_words
from optworkers.anomaly.detector import Detector
from optworkers.anomaly.inputs.cells import PAST, numbers_in
from optworkers.anomaly.likelihood.columns import Cells
from optworkers.anomaly.series.history import SILENCE, groups_of
from optworkers.io.tables.cells import Rows

VALUES = pa.struct(
    {
        "observed": pa.float64(),
        "expected": pa.float64(),
        "observed_level": pa.string(),
        "expected_level": pa.string(),
    }
)


class _Subject(NamedTuple):
    """What a group is about."""

    column: str
    term: str  # of the models, which knows what to expect
    verb: str = ""
    ending: str = ""


class Explainer:
    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self._levels = detector.models.levels() if detector.models else {}
        self._constants = {
            each.column: each.constant for each in detector.invariants if each.constant is not None
        }
        self._subjects = _subjects(detector)

    def column_of(self, group: str) -> str | None:
        return self._subjects[group].column if group in self._subjects else None

    def values(
        self,
        rows: Rows,
        cells: Cells,
        matrix: Floats,
        names: list[str],
        positions: Ints,
        groups: Ints,
    ) -> pa.StructArray:
        """The VALUES of reasons, each given by a row's position and a position in `names`."""
        models, count = self._detector.models, len(groups)
        predicted = models.expected(cells) if models else {}
        observed, expected = np.full((2, count), np.nan)
        texts, codes = [pa.nulls(1, pa.string())], np.zeros((2, count), np.int64)
        order = np.argsort(groups.astype(np.uint16), stable=True)
        for group, its in enumerate(np.split(order, np.bincount(groups).cumsum()[:-1])):
            if not len(its):
                continue
            at = positions[its]
            if not models:
                observed[its], expected[its] = matrix[at, group], self._detector.usual[group]
                continue
            pair = self._pair(names[group], rows, cells, predicted, at)
            if isinstance(pair[0], np.ndarray):
                observed[its], expected[its] = pair
                continue
            for its_codes, levels in zip(codes, pair, strict=True):
                its_codes[its] = sum(map(len, texts)) + np.arange(len(its))
                texts.append(levels)
        fields = [pa.array(each, mask=np.isnan(each)) for each in (observed, expected)]
        fields += [pa.concat_arrays(texts).take(each) for each in codes]
        return pa.StructArray.from_arrays(fields, fields=list(VALUES))

    def _pair(
        self, group: str, rows: Rows, cells: Cells, predicted: Mapping[str, Floats], at: Ints
    ) -> tuple[Floats, Floats] | tuple[pa.Array, pa.Array]:
        """What was observed and expected in some rows: two arrays of numbers, or two of levels."""
        history = self._detector.history

        def past(name: str) -> Floats:
            return rows[PAST + name].to_numpy()[at]

        if history and group == SILENCE:
            return past("gap") / 3600, np.full(len(at), history.spacing / 3600)
        column, term, *_ = self._subjects[group]
        taken, constant = rows.select([column]).take(at), self._constants.get(column)
        if column in self._levels or isinstance(constant, str):
            levels = pa.array(self._levels.get(column) or [str(constant)], pa.string())
            codes = predicted[term][at].astype(int) if constant is None else np.zeros(len(at), int)
            return pa.table(taken)[column].cast(pa.string()).combine_chunks(), levels.take(codes)
        observed = numbers_in(taken, column)
        if constant is not None or not history:
            return observed, predicted[term][at] if constant is None else np.full(len(at), constant)
        expected = past(f"{column} next" if group == groups_of(column)[0] else f"{column} expected")
        if term != column:  # the models predict a deviation, in units of the series' scale
            deviations = cells[column][at]
            share = np.divide(
                predicted[term][at], deviations, np.zeros(len(at)), where=deviations != 0
            )
            expected = expected + share * (observed - expected)
        return observed, expected

    def in_words(
        self,
        group: str,
        observed: float | None,
        expected: float | None,
        observed_level: str | None = None,
        expected_level: str | None = None,
    ) -> str:
        """As in "pressure 3.1, expected about 5.9 for this flow"."""
        if self._detector.history and group == SILENCE and observed and expected:
            silence, spacing = span_in_words(3600 * observed), span_in_words(3600 * expected)
            return f"silent for {silence}, expected a reading about every {spacing}"
        column, _, verb, ending = self._subjects.get(group) or _Subject(group, group)
        is_constant = column in self._constants
        if observed is not None:
            text = f"{column} {verb}{number(observed)}"
        else:
            text = f"{column} {observed_level!r:.80}" if observed_level else f"{column} is empty"
        if expected_level is not None:
            example = "" if is_constant else "a level such as "
            return f"{text}, expected {example}{expected_level!r}{ending}"
        if expected is None:
            return text
        if expected == observed and group == groups_of(column)[-1]:  # it has had no other value
            return f"{text}, expected it to vary"
        wanted = number(expected) if is_constant else f"about {_rounded(expected, observed)}"
        return f"{text}, expected {wanted}{ending}"


def _subjects(detector: Detector) -> dict[str, _Subject]:
    if not detector.models:
        return {name: _Subject(name, name, "has log-likelihood ") for name in detector.groups}
    found = {}
    for each in detector.invariants:
        found[each.emptied] = found[each.changed] = _Subject(each.column, each.column)
    for name in detector.history.columns if detector.history else ():
        jump, shift, frozen = groups_of(name)
        found[jump] = _Subject(name, name, "jumps to ")
        found[shift] = _Subject(name, name, "has shifted to ")
        found[frozen] = _Subject(name, name, "is frozen at ")
    found |= {gap.term_name: _Subject(gap.name, gap.name) for gap in detector.models.gaps}
    for column in detector.models.columns:
        endings = ("", f" for this {' and '.join(column.parents)}")
        for term, ending in zip(column.term_names, endings, strict=False):
            found[term] = _Subject(column.name, term, ending=ending)
    return found


def _rounded(expected: float, observed: float | None) -> str:
    """To two digits, or as many as it takes to show how far off the observed value is."""
    distance = abs(expected - observed) if observed is not None else 0
    unit = min(filter(None, (abs(expected) / 10, distance / 5, 1e300)))
    if abs(expected) < 1e-4 * distance < math.inf and abs(expected) < 1e-6:
        return "0"
    return (
        number(round(expected, -math.floor(math.log10(unit)))) if math.isfinite(expected) else "?"
    )
