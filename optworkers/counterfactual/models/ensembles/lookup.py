"""Sums of lookup tables, such as scorecards and explainable boosting machines, as sums of trees."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.ensembles.trees import LEAF, Nodes, Trees


class Lookup(NamedTuple):
    """A table with an axis for each of some columns, and a last one for the outputs.

    An axis has a place for each bin and then one for an empty cell. A value that equals a cut is in
    the bin below it.
    """

    columns: Sequence[int]
    cuts: Sequence[Floats]
    values: Floats


def cuts_between(n_levels: int) -> Floats:
    """Those that give the position of each level a bin."""
    return np.arange(0.5, n_levels - 1, dtype=float)


def trees_of_lookups(lookups: Sequence[Lookup], base: Floats) -> Trees:
    """A balanced tree for each table. An empty cell goes right, like a number above infinity."""
    parts = [_tree(_merged(lookup)) for lookup in lookups]
    return Trees.of_nodes(parts, base)


def _merged(lookup: Lookup) -> Lookup:
    """With a cut before the empty cell, and without any cut that changes nothing."""
    values, kept = lookup.values, []
    for axis, cuts in enumerate(lookup.cuts):
        steps = np.moveaxis(np.diff(values, axis=axis), axis, 0)
        matters = steps.reshape(len(steps), -1).any(axis=1)
        values = values.compress(np.append(True, matters), axis)
        kept.append(np.append(cuts, np.inf)[matters])
    return Lookup(lookup.columns, kept, values)


def _tree(lookup: Lookup) -> Nodes:
    """Level by level, each box of bins is halved along its longest side."""
    columns, cuts, values = lookup
    all_cuts, firsts = np.concatenate([*cuts, [0]]), np.cumsum([0, *map(len, cuts)])
    low, high = np.zeros((1, len(cuts)), int), np.array([values.shape[:-1]]) - 1
    levels, count = [], 1
    while len(low):
        nodes, axis = np.arange(len(low)), (high - low).argmax(axis=1)
        middle, is_inner = (low + high)[nodes, axis] // 2, (high > low).any(axis=1)
        left = np.where(is_inner, count + 2 * (np.cumsum(is_inner) - 1), LEAF)
        leaves = values[tuple(low[~is_inner].T)]
        levels.append((left, np.take(columns, axis), all_cuts[firsts[axis] + middle], leaves))
        low, high, axis, middle = (x[is_inner].repeat(2, axis=0) for x in (low, high, axis, middle))
        lefts = np.arange(0, len(low), 2)
        high[lefts, axis[lefts]], low[lefts + 1, axis[lefts]] = middle[lefts], middle[lefts] + 1
        count += len(low)
    return Nodes(*map(np.concatenate, zip(*levels, strict=True)))
