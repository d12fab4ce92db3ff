"""Finds the columns of 0 and 1 that are the dummies of one category."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers._util.wording import listed
from optworkers.counterfactual.definition.relations.agreement import Cells
from optworkers.counterfactual.definition.relations.sample import breaks_needed

SEPARATOR = re.compile(r"[_=.: ]")  # between a category's name and its level's
# Columns that share a name are hardly ever independent, so they need less evidence.
BREAKS_NEEDED_IF_NAMED = 4.0
FEWEST_ROWS = 20
MOST_UNNAMED = 1_000  # the work on columns that share no name grows with their square
BROKEN = -1.0  # the position of a row that has two levels


class Dummies(NamedTuple):
    """A category. Its last level has no column: it is that of a row where all are 0."""

    name: str
    columns: tuple[str, ...]
    levels: tuple[str, ...]
    is_complete: bool  # no row has the last level

    def __str__(self) -> str:
        count = "one" if self.is_complete else "at most one"
        return f"{self.name} is {count} of {listed(self.columns)}"

    def breaks(self, cells: Cells) -> Flags:
        found = level_positions([cells[name] for name in self.columns])
        return (found == BROKEN) | (self.is_complete & (found == len(self.columns)))


def level_positions(dummies: Sequence[Floats] | Floats) -> Floats:
    """NaN where some of a row's dummies are empty, unless the others already clash."""
    values = np.asarray(dummies)
    is_set, is_empty = values == 1, np.isnan(values)
    positions = np.where(is_set.any(axis=0), is_set.argmax(axis=0), len(values))
    is_sound = (is_set | is_empty | (values == 0)).all(axis=0) & (is_set.sum(axis=0) <= 1)
    return np.where(is_sound, np.where(is_empty.any(axis=0), np.nan, positions), BROKEN)


def is_flag(column: Floats) -> bool:
    return bool(((column == 0) | (column == 1) | np.isnan(column)).all())


def find_dummies(flags: Cells, taken: Collection[str]) -> list[Dummies]:
    """`flags` has the table's order. No category gets a name that is `taken`."""
    left, names, found = dict(flags), set(taken), []
    for propose, needed in (
        # Twice, since `job_type_a` hides the dummies of `job` until it has a group of its own.
        *[(_sharing_a_name, BREAKS_NEEDED_IF_NAMED)] * 2,
        (_but_one_namesake, breaks_needed(len(flags))),
        (_scattered, breaks_needed(len(flags) ** 2)),
    ):
        for columns in propose(dict(left)):
            if all(name in left for name in columns) and _is_category(left, columns, needed):
                found.append(_named(columns, _are_complete(left, columns), names))
                names.add(found[-1].name)
                left = {name: cells for name, cells in left.items() if name not in columns}
    return sorted(found, key=lambda group: list(flags).index(group.columns[0]))


def _sharing_a_name(flags: Cells) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for name in flags:
        for separator in SEPARATOR.finditer(name, 1):
            groups.setdefault(name[: separator.end()], []).append(name)
    return [groups[prefix] for prefix in sorted(groups, key=len)]


def _but_one_namesake(flags: Cells) -> Iterator[list[str]]:
    """Less the column that meets the others most, as `job_changed` does the dummies of `job`."""
    for columns in _sharing_a_name(flags):
        is_set = np.array([flags[name] == 1 for name in columns])
        namesake = columns[is_set[:, is_set.sum(axis=0) > 1].sum(axis=1).argmax()]
        yield [name for name in columns if name != namesake]


def _scattered(flags: Cells) -> Iterator[list[str]]:
    """From each column, the most common first, adds those that never meet the ones so far."""
    names = list(flags)[:MOST_UNNAMED]
    is_set = np.array([flags[name] == 1 for name in names], np.float32, ndmin=2)
    meetings = is_set @ is_set.T
    order = np.argsort(-np.diag(meetings), kind="stable")[: np.count_nonzero(np.diag(meetings))]
    for first in order.tolist():
        members, others = [first], order[meetings[first, order] == 0]
        while len(others):
            members.append(int(others[0]))
            others = others[meetings[others[0], others] == 0]
        run = {names[at]: is_set[at] > 0 for at in sorted(members)}
        yield _without_strays(run, breaks_needed(len(flags) ** 2))


def _without_strays(run: dict[str, Flags], needed: float) -> list[str]:
    """A rare column meets no other by luck. It belongs only if the group then covers every row."""
    shares = np.array([is_set.mean() for is_set in run.values()])
    if not run or np.isclose(shares.sum(), 1, rtol=0, atol=1e-9):
        return list(run)
    expected = len(next(iter(run.values()))) * shares * (shares.sum() - shares)
    return [name for name, meetings in zip(run, expected, strict=True) if meetings >= needed]


def _is_category(flags: Cells, columns: Sequence[str], needed: float) -> bool:
    if len(columns) < 2:
        return False
    found = level_positions([flags[name] for name in columns])
    found = found[~np.isnan(found)].astype(np.int64)
    if len(found) < FEWEST_ROWS or found.min() == BROKEN:
        return False
    shares = np.bincount(found, minlength=len(columns) + 1) / len(found)
    # The chance that independent columns give a row no level, and that they give it one.
    none = np.prod(1 - shares[:-1])
    one = none * (shares[:-1] / np.maximum(1 - shares[:-1], 1e-300)).sum() if none else 1.0
    return len(found) * (1 - one - none * (shares[-1] > 0)) >= needed


def _are_complete(flags: Cells, columns: Sequence[str]) -> bool:
    return bool(np.sum([flags[name] for name in columns], axis=0).all())


def _named(columns: Sequence[str], is_complete: bool, taken: Collection[str]) -> Dummies:
    """`job` with `cook` and `clerk`, for `job_cook` and `job_clerk`."""
    first, shortest = columns[0], min(map(len, columns))
    separators = [
        separator.start()
        for separator in SEPARATOR.finditer(first, 1, shortest - 1)
        if all(each.startswith(first[: separator.end()]) for each in columns)
    ]
    if separators:
        name, levels = first[: separators[-1]], [each[separators[-1] + 1 :] for each in columns]
    else:
        name, levels = listed(columns, "|", most=4), list(columns)
    levels.append(_unlike("other", levels))
    return Dummies(_unlike(name, taken), tuple(columns), tuple(levels), is_complete)


def _unlike(name: str, taken: Collection[str]) -> str:
    return _unlike(f"{name}_", taken) if name in taken else name
