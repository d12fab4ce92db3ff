"""Finds the pairs of levels that never meet, although they often would by chance."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags
from optworkers.counterfactual.definition.relations.agreement import Cells
from optworkers.counterfactual.definition.relations.sample import breaks_needed

MOST_LEVELS = 2_000  # only the most common are compared, as the work grows with their square
FLAG_LEVELS = ("0", "1")


class Levels(NamedTuple):
    """Some levels of one category."""

    category: str
    positions: tuple[int, ...]
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.category}={'|'.join(self.names)}"


class Apart(NamedTuple):
    """No row has one of the first levels and also one of the second."""

    first: Levels
    second: Levels

    def __str__(self) -> str:
        return f"{self.first} never with {self.second}"

    @property
    def columns(self) -> tuple[str, ...]:
        return self.first.category, self.second.category

    def breaks(self, cells: Cells) -> Flags:
        first, second = (np.isin(cells[side.category], side.positions) for side in self)
        return first & second


def find_level_pairs(positions: Cells, levels: Mapping[str, Sequence[str]]) -> list[Apart]:
    """A relation for each level and other category. Levels that avoid the same ones share one."""
    names = list(levels)
    if len(names) < 2:
        return []
    cells = np.nan_to_num([positions[name] for name in names], nan=-1).astype(np.int32)
    counts = [np.bincount(own[own >= 0]) for own in cells]
    common = sorted(
        (-count, category, level)
        for category, own in enumerate(counts)
        for level, count in enumerate(own.tolist())
        if count
    )
    kept = sorted(entry[1:] for entry in common[:MOST_LEVELS])
    category, level = np.array(kept, np.int64).reshape(-1, 2).T
    has_level = (cells[category] == level[:, None]).astype(np.float32)
    is_known = (cells >= 0).astype(np.float32)
    # Among the rows where both categories are known.
    beside = (has_level @ is_known.T)[:, category]
    shared = (is_known @ is_known.T)[np.ix_(category, category)]
    is_apart = beside * beside.T >= breaks_needed(len(level) ** 2 / 2) * np.maximum(shared, 1)
    is_apart &= (has_level @ has_level.T == 0) & (category[:, None] < category)

    avoiding: dict[tuple[int, int, tuple[int, ...]], list[int]] = {}
    for (one, other), pairs in groupby(np.argwhere(is_apart), lambda p: (p[0], category[p[1]])):
        avoided = tuple(int(level[pair[1]]) for pair in pairs)
        avoiding.setdefault((int(category[one]), int(other), avoided), []).append(int(level[one]))

    def side(at: int, own: Sequence[int]) -> Levels:
        return Levels(names[at], tuple(own), tuple(levels[names[at]][each] for each in own))

    return [Apart(side(a, own), side(b, avoided)) for (a, b, avoided), own in avoiding.items()]
