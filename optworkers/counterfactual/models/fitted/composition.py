"""Joins a pipeline's steps and its last step into one structure over the table's columns."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.choice import plain_label
from optworkers.counterfactual.models.column import Bend, Column
from optworkers.counterfactual.models.ensembles.trees import TreeSum
from optworkers.counterfactual.models.fitted.estimators import Final
from optworkers.counterfactual.models.fitted.numbers import is_asked, table_column
from optworkers.counterfactual.models.fitted.scorecards import (
    bin_numbers,
    scorecard,
    with_tests_on_bins,
)
from optworkers.counterfactual.models.fitted.table import Table, level_name
from optworkers.counterfactual.models.fitted.wrappers import Member, Opened
from optworkers.counterfactual.models.inputs import ModelInput, space_of
from optworkers.counterfactual.models.network import Network
from optworkers.counterfactual.models.readers.affine import Affine, Variables
from optworkers.counterfactual.models.readers.folding import fold
from optworkers.counterfactual.models.readers.graph import MAX_INPUTS, check_size
from optworkers.counterfactual.models.readers.operators import clip
from optworkers.counterfactual.models.structure import Structure, Unreadable

# A weight that is asked of a linear step is measured over this distance, to keep all its digits.
LONG_MOVE = 2.0**20


class Answers(NamedTuple):
    """The columns that the last step is given, for rows that differ from a base row in one cell."""

    base: Floats
    by_input: list[Floats]  # a line for each level, or for a long move; then one for an empty cell
    is_sparse: bool


def base_row(inputs: Sequence[ModelInput]) -> Floats:
    return np.array([0.0 if own.levels else np.ceil(max(own.lowest, 0)) for own in inputs])


def composed(opened: Opened, followed: list[list[Column]], table: Table) -> Structure:
    """`followed` has the columns that each member's last step takes."""
    parts = [
        (member, member.final, columns, _ask(member, member.final, columns, table))
        for member, columns in zip(opened.members, followed, strict=True)
        if member.final
    ]
    first, inputs = parts[0][1].structure, table.inputs
    if isinstance(first.terms, TreeSum) or table.is_binned:
        if isinstance(first.terms, TreeSum):
            sums, slopes = [_trees_after(*part[1:], table) for part in parts], None
        else:
            both = [_linear_after_bins(*part[1:], table) for part in parts]
            sums, slopes = [own for own, _ in both], np.vstack([own for _, own in both])
        weights = np.hstack([member.weight * np.eye(len(opened.links)) for member, *_ in parts])
        terms = reduce(TreeSum.beside, sums).combined(weights, 0)
        slopes = weights @ slopes if slopes is not None and slopes.any() else None
        return Structure(terms, opened.links, first.roundoff, slopes=slopes)
    space = space_of(inputs)
    check_size(space.n_inputs, MAX_INPUTS, "inputs")
    variables = Variables(space.n_inputs, len(space.may_be_empty))
    scores = [
        _through(final.structure.terms.network, _lifted(columns, answers, variables, inputs))  # type: ignore[union-attr]
        * member.weight
        for member, final, columns, answers in parts
    ]
    bends = _bends([column for columns in followed for column in columns], inputs)
    return Structure(fold(sum(scores[1:], scores[0])), opened.links, first.roundoff, bends)


def one_change_each(table: Table, moves_far: bool = False) -> tuple[Floats, Ints]:
    """A base row, and then rows that differ from it in one cell; and where each input's start.

    An input takes each of its levels or bins, and then an empty cell if it may.
    """
    base, blocks = base_row(table.inputs), []
    values = [
        range(len(x.values)) if x.values or x.cuts is None else x.one_of_each_bin()
        for x in table.read
    ]
    base = np.array([own[0] if len(own) else x for own, x in zip(values, base, strict=True)], float)
    for at, column in enumerate(table.read):
        cells = list(values[at]) or [base[at] + LONG_MOVE] * moves_far
        cells += [np.nan] * (column.accepts_empty and bool(cells))
        blocks.append(np.tile(base, (len(cells), 1)))
        blocks[-1][:, at] = cells
    return np.vstack([base, *blocks]), np.cumsum([1, *map(len, blocks)])[:-1]


def _ask(member: Member, final: Final, columns: list[Column], table: Table) -> Answers:
    """One call of the steps."""
    cells, starts = one_change_each(table, any(x.origin is None and x.cause for x in columns))
    given = table.frame(cells)
    for step in member.steps:
        if hasattr(step, "transform") and not hasattr(step, "fit_resample"):
            given = step.transform(given)
    values = _as_cells(given, final.inputs)
    if values.shape[1] != len(columns):
        raise Unreadable(f"its steps give {values.shape[1]} columns where we count {len(columns)}")
    return Answers(values[0], np.split(values, starts)[1:], sparse.issparse(given))


def _as_cells(given: Any, inputs: Sequence[ModelInput]) -> Floats:
    """As the last step takes a table: categories by their names if it has those, else by codes."""
    given = given.to_pandas() if hasattr(given, "to_pandas") else given
    given = given.toarray() if sparse.issparse(given) else given
    columns = (
        [x for _, x in given.items()] if hasattr(given, "items") else list(np.asarray(given).T)
    )
    for at, column in enumerate(columns):
        if levels := inputs[at].levels if inputs else ():
            known = {key(x): k for key in (plain_label, str) for k, x in enumerate(levels)}
            names = map(level_name, column.tolist())
            columns[at] = [known.get(x, known.get(plain_label(x), np.nan)) for x in names]
        elif str(column.dtype) == "category":
            columns[at] = np.where(column.cat.codes < 0, np.nan, column.cat.codes)
    return np.column_stack([np.asarray(column, float) for column in columns])


def _trees_after(
    final: Final, columns: list[Column], answers: Answers, table: Table
) -> TreeSum[Column]:
    terms, given, binned = final.structure.terms, [], set()
    assert isinstance(terms, TreeSum)
    splits = terms.trees.splits
    tested = {
        terms.columns[at].source for at in np.unique(splits.column[splits.left >= 0]).tolist()
    }
    varies = np.array([_differs(own, answers.base).any(axis=0) for own in answers.by_input])
    for at, column in enumerate(columns):
        if at not in tested:
            column = Column.constant(0.0)
        elif column.cause and not column.is_monotone and not (column.origin and is_asked(column)):
            raise Unreadable(column.cause)
        elif is_asked(column):
            if len(sources := np.flatnonzero(varies[:, at])) > 1:
                raise Unreadable("one of its encoders mixes several categories before its trees")
            column = Column.constant(answers.base[at])
            for source in sources.tolist():
                own, values = table.read[source], answers.by_input[source][:, at]
                column = Column.of(source) if own.values else bin_numbers(own)
                count = len(values) - own.accepts_empty
                column = column.looked_up(values[:count], *values[count:])
                if not own.values:
                    binned.add(at)
        given.append(column)
    columns = [column.after(given[column.source or 0]) for column in terms.columns]
    if answers.is_sparse and final.reads_sparse_zero_as_empty:
        if any(column.blank not in (None, (0, 0)) for column in columns):
            raise Unreadable("it takes a number for missing, besides the zeros of a sparse matrix")
        columns = [column.blanking(0, 0) for column in columns]
    on_bins = [at for at, column in enumerate(terms.columns) if column.source in binned]
    return with_tests_on_bins(terms._replace(columns=columns), table.read, on_bins)


def _linear_after_bins(
    final: Final, columns: list[Column], answers: Answers, table: Table
) -> tuple[TreeSum[Column], Floats]:
    """The tables, and the slopes of the numbers that are in no bins."""
    network = final.structure.terms.network  # type: ignore[union-attr]
    if network.hidden:
        raise Unreadable("it bins numbers before a network")
    weights, bias = network.output
    slopes = np.zeros((len(bias), len(table.read)))
    for column, weight in zip(columns, weights.T, strict=True):
        own, line = table_column(column), column.line
        is_stepwise = (
            is_asked(column) or column.fixed is not None or (own and own.stored.kind == "b")
        )
        if not weight.any() or (is_stepwise and (own or not column.cause)):
            continue
        if not own or not line or column.bend or np.isfinite(line[3:]).any():
            name = repr(own.name) if own and own.name else "another"
            raise Unreadable(f"it bins some numbers, and clips, curves or mixes {name}")
        slopes[:, own.position] += weight * line.slope
    cells, starts = one_change_each(table)
    scores = np.vstack([answers.base, *answers.by_input]) @ weights.T + bias
    base, *by_input = np.split(scores - np.nan_to_num(cells) @ slopes.T, starts)
    for own, scores in zip(table.read, by_input, strict=True):
        if np.isnan(scores).any():
            raise Unreadable(f"it has no prediction for a bin of {own.name or 'a column'!r}")
    return scorecard(table.read, base[0], by_input), slopes


def _differs(values: Floats, base: Floats) -> Any:
    return (values != base) & ~(np.isnan(values) & np.isnan(base))


def _lifted(
    columns: list[Column], answers: Answers, variables: Variables, inputs: Sequence[ModelInput]
) -> Affine:
    space, asked = space_of(inputs), np.array(list(map(is_asked, columns)))
    columns = [Column.constant(0.0) if x else own for x, own in zip(asked, columns, strict=True)]
    lifted, base = variables.lifted(columns, space), base_row(inputs)
    weights, bias = np.zeros((space.n_inputs, len(columns))), answers.base.copy()
    flags = iter(range(space.first_inputs[-1], space.n_inputs))
    for at, (own, values) in enumerate(zip(inputs, answers.by_input, strict=True)):
        first, count, changes = space.first_inputs[at], len(own.levels) or 1, values - answers.base
        flag = next(flags) if own.accepts_empty else None
        if len(values) == 0:
            continue
        weights[first : first + count] = changes[:count] / (1 if own.levels else LONG_MOVE)
        bias -= weights[first] * base[at]
        if flag is not None:
            weights[flag] = changes[-1] + weights[first] * base[at]
    lifted.weights[asked], lifted.bias[asked] = weights.T[asked], bias[asked]
    lifted.bulk[asked] = bias[asked] ** 2
    low, high = np.array([column.line[3:] for column in columns if column.line]).T
    return clip(lifted, low, high) if np.isfinite([low, high]).any() else lifted  # type: ignore[return-value]


def _through(network: Network, inputs: Affine) -> Affine:
    sources = [inputs]
    for layer in (*network.hidden, network.output):
        blocks = np.split(layer.weights, np.cumsum([len(x.bias) for x in sources])[:-1], axis=1)
        pairs = zip(sources, blocks, strict=True)
        total: Any = sum((x @ w.T for x, w in pairs if w.any() or x is sources[-1]), layer.bias)
        if layer is not network.output:
            sources.append(total.activate("relu"))
    return total


def _bends(columns: list[Column], inputs: Sequence[ModelInput]) -> dict[int, Bend]:
    by_input: dict[int, dict[str, Bend | None]] = {}
    for column in columns:
        if column.origin and not is_asked(column) and column.line and column.line.slope:
            formula = column.bend.formula if column.bend else "x"
            by_input.setdefault(column.origin.position, {})[formula] = column.bend
    for at, own in by_input.items():
        if len(own) > 1:
            raise Unreadable(f"it takes {inputs[at].name or f'column {at}'!r} in several forms")
    return {at: bend for at, own in by_input.items() for bend in own.values() if bend}
