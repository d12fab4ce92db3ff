"""Finds the columns that are a formula of one or two others.

Each likely pair of operands is put into each of `SHAPES`, whose constants are fitted by least
squares on a few rows. Where that leaves only rounding, the constants are made round numbers, and
the formula must then agree with every row.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.definition.relations.agreement import (
    FLOAT32_NOISE,
    TEXT_NOISE,
    Cells,
    Derivation,
    Storage,
    as_stored,
    storage_of,
)
from optworkers.counterfactual.definition.relations.operands import LARGEST, likely_operands
from optworkers.counterfactual.problem.formula import Formula, parse

# The terms of each shape, the plainest first. Each gets a factor, and their sum an offset.
SHAPES = [
    [parse(term) for term in shape.split(";")]
    for shape in (
        *("a", "log(a)", "log1p(a)", "sqrt(a)", "a ** 2", "a ** 3", "1 / a", "abs(a)", "exp(a)"),
        *("a; b", "a / b", "a * b", "a; a * b", "a / (b + 1)", "a / (a + b)", "a / b ** 2"),
        *("min(a, b)", "max(a, b)", "abs(a - b)", "a / max(b, 1)", "(a + 1) / (b + 1)"),
        *("log(a / b)", "log1p(a / b)", "log1p(a); log1p(b)", "a * log(b)", "a * log1p(b)"),
        *("sqrt(a * b)", "sqrt(a ** 2 + b ** 2)"),
    )
]
SCREENED_ROWS, PROBED_ROWS = 2_000, 64
# Of the rows that agree, so many must differ from the column's most common value.
LEAST_EVIDENCE = 30
LEAST_COARSE_EVIDENCE = 100  # if it is rounded to a few values, which are easily hit by luck
MOST_LEFT_OVER = 0.4  # of the column's spread, however coarse its rounding
MOST_TRIES = 12  # of one column's candidates
# A round constant may move the fit by so many times its error. Ties bias a fit, hence the first.
LEEWAYS = (1.5, 0.4, 0.1, 0.02)
LOGARITHM_FACTORS = (1 / np.log(10), 1 / np.log(2))
FEW_VALUES = 16  # a column with more may also have been clipped at its extremes


class Candidate(NamedTuple):
    """They sort by preference. Where a formula can be turned round, that settles which way."""

    loses_wholeness: bool  # whole numbers from fractions with no rounding: they were the source
    looks_right: bool  # an operand is further right in the table
    turn: int
    shape: int
    operands: tuple[int, ...]
    target: int


def find_formulas(
    sample: Cells, targets: Collection[str], known: Mapping[str, Formula]
) -> list[Derivation]:
    """`sample` has the table's order. No formula makes a circle, with another or with `known`."""
    names, formulas, found = list(sample), dict(known), []
    if len(names) < 2 or (n_rows := len(sample[names[0]])) < LEAST_EVIDENCE:
        return []
    picked = np.linspace(0, n_rows - 1, min(n_rows, SCREENED_ROWS)).astype(np.int64)
    columns = np.array([column[picked] for column in sample.values()])
    storages = {name: storage_of(column) for name, column in sample.items()}
    by_place = list(storages.values())
    candidates = [
        candidate
        for target, pairs in likely_operands(columns).items()
        if names[target] in targets
        for candidate in _candidates(columns, by_place, target, pairs)
    ]
    tries = [0] * len(names)
    for *_, shape, operands, target in sorted(candidates):
        name, sources = names[target], [names[at] for at in operands]
        if name in formulas or tries[target] == MOST_TRIES or _reads(sources, name, formulas):
            continue
        tries[target] += 1
        placed = dict(zip("ab", map(Formula.column, sources), strict=False))
        terms = [term.with_columns(placed) for term in SHAPES[shape]]
        if derivation := _confirmed(sample, name, terms, storages):
            formulas[name] = derivation.formula
            found.append(derivation)
    return found


def _reads(sources: Collection[str], name: str, formulas: Mapping[str, Formula]) -> bool:
    """Whether a column is among these, or among those that they are derived from."""
    seen, pending = set(sources), list(sources)
    while pending:
        if formula := formulas.get(pending.pop()):
            pending += set(formula.names) - seen
            seen.update(formula.names)
    return name in seen


def _candidates(
    columns: Floats, storages: list[Storage], target: int, pairs: Ints
) -> Iterator[Candidate]:
    rows, unit = _varied_rows(columns[target]), storages[target].unit
    values, cells = columns[target, rows], columns[:, rows]
    if len(rows) < LEAST_EVIDENCE:
        return
    singles, pairs = np.unique(pairs)[:, None], np.vstack([pairs, pairs[:, ::-1]])
    size = np.sqrt(np.mean(np.minimum(np.abs(values), LARGEST) ** 2))
    # An error that is uniform over a unit has 0.29 of it as its standard deviation. Operands that
    # were rounded to decimals along with the column add theirs.
    allowed = TEXT_NOISE * size + unit * (2 if unit < 1 else 0.4)
    fits = []
    for shape, terms in enumerate(SHAPES):
        operands = pairs if "b" in terms[-1].names else singles
        named = dict(zip("ab", cells[operands.T], strict=False))
        errors = _errors(values, [term(named) for term in terms])
        fits += [(errors[at], shape, operands[at]) for at in np.flatnonzero(errors < allowed)]
    least = min((error for error, *_ in fits), default=0.0)
    for error, shape, own in fits:
        if error <= 2 * least + storages[target].noise * size:
            is_whole = unit >= 1 and error <= FLOAT32_NOISE * size
            loses_wholeness = is_whole and not all(storages[at].unit for at in own)
            looks_right = own.max() > target
            turn = -target if looks_right else target
            yield Candidate(loses_wholeness, looks_right, turn, shape, tuple(own.tolist()), target)


def _is_unclipped(column: Floats) -> Flags:
    distinct = np.unique(column[~np.isnan(column)])
    if len(distinct) <= FEW_VALUES:
        return ~np.isnan(column)
    return (distinct[0] < column) & (column < distinct[-1])


def _varied_rows(column: Floats) -> Ints:
    """Some rows that have a value, and as many of its less common values as of its usual ones."""
    known = np.flatnonzero(_is_unclipped(column))
    distinct = known[np.unique(column[known], return_index=True)[1]]
    return np.union1d(*(rows[:: 2 * len(rows) // PROBED_ROWS or 1] for rows in (known, distinct)))


def _errors(values: Floats, terms: list[Floats]) -> Floats:
    """For each line of the terms, the root mean square error of fitting `values` with them."""
    is_defined = (np.abs(terms) < LARGEST).all(axis=0)
    counts = is_defined.sum(axis=1)
    with np.errstate(all="ignore"):
        lines = [np.where(is_defined, each, 0) for each in (*terms, values)]
        lines = [each - is_defined * (each.sum(axis=1) / counts)[:, None] for each in lines]
        spreads = np.sqrt(np.vecdot(lines[-1], lines[-1]) / counts)
        while len(lines) > 1:  # Gram-Schmidt
            unit = lines[0] / np.sqrt(np.vecdot(lines[0], lines[0]))[:, None]
            lines = [each - np.vecdot(each, unit)[:, None] * unit for each in lines[1:]]
        errors = np.sqrt(np.vecdot(lines[0], lines[0]) / counts)
    return np.where(
        (counts >= len(values) / 4) & (errors < MOST_LEFT_OVER * spreads), errors, np.inf
    )


def _confirmed(
    sample: Cells, name: str, terms: list[Formula], storages: Mapping[str, Storage]
) -> Derivation | None:
    column, unit = sample[name], storages[name].unit
    design = _design(terms, sample)
    is_fitted = (np.abs(design) < LARGEST).all(axis=1) & _is_unclipped(column)
    design, values = design[is_fitted], column[is_fitted]
    counts = np.unique(values, return_counts=True)[1]
    if (evidence := len(values) - counts.max(initial=0)) < LEAST_EVIDENCE:
        return None
    may_round = len(counts) > FEW_VALUES or evidence >= LEAST_COARSE_EVIDENCE
    # Columns that merely correlate end here, at little cost.
    fitted = np.linalg.lstsq(design, values)[0]
    errors = np.abs(values - design @ fitted) - TEXT_NOISE * np.abs(values).max()
    for each in {each for term in terms for each in term.names} if 0 < unit < 1 else ():
        nudged = _design(terms, {**sample, each: sample[each] + min(storages[each].unit, unit) / 2})
        errors -= np.abs((nudged[is_fitted] - design) @ fitted)
    if unit and (errors > 0.75 * unit).mean() > 0.01:
        return None
    # Rounding down takes off half a unit on average.
    for leeway, shift in product(LEEWAYS, (0, unit / 2) if unit else (0,)):
        offset, *factors = _round_constants(design, values + shift, unit, leeway, shift > 0)
        if all(factors):
            formula = _clipped(_sum(terms, factors, offset), sample, column, unit)
            derivation = as_stored(name, formula, sample, storages)
            if (may_round or not derivation.units[0]) and not derivation.breaks(sample).any():
                return derivation
    return None


def _design(terms: list[Formula], cells: Cells) -> Floats:
    return np.column_stack(np.broadcast_arrays(1.0, *(term(cells) for term in terms)))


def _clipped(formula: Formula, sample: Cells, column: Floats, unit: float) -> Formula:
    """Limited to the column's own extremes, where it goes beyond them in several rows."""
    values = formula(sample)
    for limit, end, sense in (("max", np.nanmin(column), -1), ("min", np.nanmax(column), 1)):
        is_beyond = sense * (values - end) >= max(unit, 1e-3 * np.nanstd(column))
        if np.count_nonzero(is_beyond & (column == end)) > 1:
            formula = formula.then(limit, end)
    return formula


def _round_constants(
    design: Floats, values: Floats, unit: float, leeway: float, is_floored: bool
) -> list[float]:
    """Least squares, fixing one constant after another at the roundest value that fits."""
    sizes = np.abs(values) + np.median(np.abs(values[values != 0]))
    weights = 1 / (unit + TEXT_NOISE * sizes)
    design, values, constants = design * weights[:, None], values * weights, []
    while design.size:
        lengths = np.linalg.norm(design, axis=0)
        inverse = np.linalg.pinv(design / lengths) / lengths[:, None]
        fitted = inverse @ values
        error = max(
            np.linalg.norm(values - design @ fitted), 1e-9 * np.linalg.norm(sizes * weights)
        )
        reach = leeway * error * float(np.linalg.norm(inverse[0]))
        constants.append(_roundest(fitted[0], reach, is_floored))
        design, values = design[:, 1:], values - constants[-1] * design[:, 0]
    return constants


def _roundest(value: float, reach: float, prefers_divisor: bool) -> float:
    """Such as 0, 100, 0.07 or a twelfth. A table may not tell `a // 12` from `floor(a * 0.084)`."""
    if abs(value) <= reach:
        return 0.0
    for digits in range(1, 16):
        factor, divisor = float(f"{value:.{digits}g}"), float(f"{1 / value:.{digits}g}")
        is_first = prefers_divisor and divisor.is_integer()
        nearest = (1 / divisor, factor) if is_first else (factor, 1 / divisor)
        for near in (*LOGARITHM_FACTORS * (digits == 3), *nearest):
            if abs(near - value) <= reach:
                return near
    return float(value)


def _sum(terms: list[Formula], factors: list[float], offset: float) -> Formula:
    """As a person would write it: `1 - a / b`, or `a / 12`."""
    parts = [
        (factor, _times(term, abs(factor))) for term, factor in zip(terms, factors, strict=True)
    ]
    parts += [(offset, Formula.number(abs(offset)))] * (offset != 0)
    (sign, total), *others = sorted(parts, key=lambda part: part[0] < 0)
    total = total if sign > 0 else total.then("negative")
    for sign, part in others:
        total = total.then("+" if sign > 0 else "-", part)
    return total


def _times(term: Formula, factor: float) -> Formula:
    if factor == 1:
        return term
    divisor = float(f"{1 / factor:.15g}")
    is_shorter = len(repr(divisor).strip("0.")) < len(repr(factor).strip("0."))
    return term.then("/", divisor) if is_shorter else term.then("*", factor)
