"""Reads `ranges_from` for its ranges and its relations.

The first pass takes a sample, in which relations are sought. A second holds them to every row.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers._util.wording import listed, number
from optworkers.counterfactual.definition.observed import Observed, Reference, observe
from optworkers.counterfactual.definition.relations.agreement import (
    Cells,
    Derivation,
    as_stored,
    storage_of,
)
from optworkers.counterfactual.definition.relations.dummies import (
    Dummies,
    find_dummies,
    is_flag,
    level_positions,
)
from optworkers.counterfactual.definition.relations.formulas import find_formulas
from optworkers.counterfactual.definition.relations.level_pairs import (
    FLAG_LEVELS,
    Apart,
    find_level_pairs,
)
from optworkers.counterfactual.definition.relations.orders import Order, OrderFinder
from optworkers.counterfactual.definition.relations.sample import Sample
from optworkers.counterfactual.definition.settings import ProblemSettings
from optworkers.counterfactual.problem import Feature
from optworkers.counterfactual.problem.formula import Formula
from optworkers.errors import InputError, did_you_mean

MOST_COLUMNS = 1_000  # that are compared with each other; the work grows with the square

Relation = Derivation | Dummies | Apart | Order


class Survey(NamedTuple):
    observed: Mapping[str, Observed]  # of the numbers
    integers: Collection[str]  # the columns that have an integer type
    written: Mapping[str, Formula]  # [derived], with the rounding that each column shows
    relations: Sequence[Relation]  # only orders, unless the job keeps them
    passed_over: Sequence[str] = ()  # the columns beyond `MOST_COLUMNS`


def survey(
    settings: ProblemSettings,
    features: Sequence[Feature],
    needed: Collection[str],
    reference: Reference | None,
) -> Survey:
    """The table must have the `needed` columns, and may lack others."""
    written, keeps = settings.formulas, settings.features.keep_relations
    if reference is None:
        return Survey({}, (), written, [])
    by_name = {each.name: each for each in features if keeps or not each.levels}
    table = _Table(reference, by_name, dict.fromkeys([*reference.has(list(by_name)), *needed]))
    numbers = [name for name in table.names if not by_name[name].levels]
    passed_over = sorted(numbers, key=lambda name: by_name[name].immutable)[MOST_COLUMNS:]
    compared = list(filterfalse(set(passed_over).__contains__, numbers))
    finder = OrderFinder(compared)
    columns = table.first_pass(finder, with_deviations=settings.cost.scale == "mad")
    observed, sample = {name: columns[name] for name in numbers}, table.sampled()

    checked = [
        as_stored(
            name, own, sample, {each: storage_of(sample[each]) for each in (name, *own.names)}
        )
        for name, own in written.items()
        if sample.keys() >= {name, *own.names}
    ]
    found = _search(sample, by_name, compared, written) if keeps else []
    found = _hold_to_every_row(table, checked, found)
    orders = finder.orders(sample, table.sample.stride)
    ignored = _ignored(settings.features.ignore_relations, [*found, *orders], features)
    found = without(found, ignored)
    # A derived column follows its operands, and a dummy is a level, so neither is an amount.
    apart = {*written, *(each.name for each in found if isinstance(each, Derivation))}
    apart.update(name for each in found if isinstance(each, Dummies) for name in each.columns)
    found += [each for each in orders if each not in ignored and apart.isdisjoint(each)]
    whole = [name for name in numbers if not (sample[name] % 1 > 0).any()]
    formulas = {**written, **{each.name: each.formula for each in checked}}
    integers = reference.integers(whole) if whole else ()
    return Survey(observed, integers, formulas, found, passed_over)


def with_categories(cells: Cells, relations: Iterable[Relation]) -> Cells:
    """Adds each row's level of every category that is made of dummies."""
    groups = (each for each in relations if isinstance(each, Dummies))
    return {**cells, **{g.name: level_positions([cells[n] for n in g.columns]) for g in groups}}


def without(relations: Iterable[Relation], dropped: Collection[Relation]) -> list[Relation]:
    """With a group of dummies go the pairs of its levels."""
    gone = {each.name for each in dropped if isinstance(each, Dummies)}
    return [each for each in relations if each not in dropped and gone.isdisjoint(each.columns)]


class _Table:
    """The reference's columns for some features. A cell that is no amount is NaN."""

    def __init__(
        self, reference: Reference, features: Mapping[str, Feature], names: Iterable[str]
    ) -> None:
        self._reference, self._features, self.names = reference, features, list(names)
        self.sample = Sample(len(self.names))

    def first_pass(self, finder: OrderFinder, with_deviations: bool) -> dict[str, Observed]:
        def blocks() -> Iterator[Floats]:
            for columns in self._blocks(self.names):
                self.sample.add(columns)
                finder.add(dict(zip(self.names, columns, strict=True)))
                yield columns.T

        columns = observe(blocks(), len(self.names), with_deviations)
        return dict(zip(self.names, columns, strict=True))

    def sampled(self) -> Cells:
        return dict(zip(self.names, self.sample.columns, strict=True))

    def second_pass(self, wanted: Collection[str]) -> Iterable[Cells]:
        if self.sample.stride == 1:
            return [self.sampled()]
        names = [name for name in self.names if name in wanted]
        return (dict(zip(names, columns, strict=True)) for columns in self._blocks(names))

    def _blocks(self, names: Sequence[str]) -> Iterator[Floats]:
        features = [self._features[name] for name in names]
        for block in self._reference.blocks(features) if names else ():
            columns = np.array(block.T, order="C")
            columns[np.isinf(columns)] = np.nan
            for column, feature in zip(columns, features, strict=True):
                if feature.missing:
                    column[np.isin(column, feature.missing)] = np.nan
            yield columns


def _search(
    sample: Cells,
    features: Mapping[str, Feature],
    compared: Sequence[str],
    written: Mapping[str, Formula],
) -> list[Relation]:
    numbers = [name for name in sample if not features[name].levels]
    flags = {name: sample[name] for name in numbers if is_flag(sample[name])}
    targets = {name for name in compared if name not in flags and name not in written}
    formulas = find_formulas({name: sample[name] for name in compared}, targets, written)
    flags = {name: column for name, column in flags.items() if name not in written}
    groups = find_dummies(flags, features)
    levels = {name: features[name].levels for name in sample if features[name].levels}
    levels |= {group.name: group.levels for group in groups}
    singles = flags.keys() - {name for group in groups for name in group.columns}
    levels |= {name: FLAG_LEVELS for name in compared if name in singles}
    pairs = find_level_pairs(with_categories(sample, groups), levels)
    # Between two flags, "1 never with 0" is an order.
    pairs = [
        pair
        for pair in pairs
        if pair.first.positions == pair.second.positions or not singles >= set(pair.columns)
    ]
    return [*formulas, *groups, *pairs]


def _hold_to_every_row(
    table: _Table, stated: Sequence[Derivation], found: list[Relation]
) -> list[Relation]:
    """Refuses a written formula that some row breaks, and drops a found relation."""
    wanted, n_rows = {name for each in (*stated, *found) for name in each.columns}, 0
    for cells in table.second_pass(wanted) if wanted else ():
        for each in stated:
            _refuse_disagreement(each, cells, n_rows)
        n_rows += len(next(iter(cells.values())))
        cells = with_categories(cells, found)
        found = without(found, {each for each in found if each.breaks(cells).any()})
    return found


def _refuse_disagreement(stated: Derivation, cells: Cells, first_row: int) -> None:
    name, formula = stated.name, stated.formula
    values, operands = formula(cells), sum(cells[each] for each in formula.names)
    is_wrong: Flags = stated.breaks(cells) | (np.isnan(values) > np.isnan(operands + cells[name]))
    if is_wrong.any():
        row = int(is_wrong.argmax())
        given = listed(f"{each} is {number(cells[each][row])}" for each in formula.names)
        stored = number(cells[name][row], values[row])
        value = "undefined" if np.isnan(values[row]) else number(values[row], cells[name][row])
        raise InputError(
            f"`derived.{name}` disagrees with `features.ranges_from`. In its row "
            f"{first_row + row:,}, {given}, so {formula} is {value}, but {name} is {stored}. "
            "Write the formula that made the model's training data."
        )


def _ignored(
    entries: Sequence[str], relations: Sequence[Relation], features: Sequence[Feature]
) -> set[Relation]:
    """Each entry is a relation as `check` writes it, or a column, for all of its relations."""
    named: dict[str, set[Relation]] = {feature.name: set() for feature in features}
    for each in relations if entries else ():
        category = [each.name] if isinstance(each, Dummies) else []
        for name in (str(each), *each.columns, *category):
            named.setdefault(name, set()).add(each)
    by_signs = {"".join(name.split()): own for name, own in named.items()}
    ignored: set[Relation] = set()
    for entry in entries:
        if (own := named.get(entry, by_signs.get("".join(entry.split())))) is None:
            raise InputError(
                f"`features.ignore_relations` has {entry!r}, which is no feature, and no relation "
                f"that `ranges_from` shows.{did_you_mean(entry, named)} `optworkers check` lists "
                "them."
            )
        ignored |= own
    return ignored
