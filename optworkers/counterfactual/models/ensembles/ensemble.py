"""The scores of a tree ensemble, as a function of the features of an action space."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from optworkers._jit.decorators import inline, noalloc_kernel
from optworkers._jit.interpreter import interpreted_as
from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.bins import Bins
from optworkers.counterfactual.models.ensembles.trees import TreeSum

Indices = NDArray[np.uint32]  # unsigned, so that compiled code need not look for negative ones


class ColumnSource(NamedTuple):
    """How a feature fills a column of the trees."""

    feature: int
    column: Column
    cells: Floats | None  # the model's input for each level of a category
    if_empty: float = np.nan


class Forest(NamedTuple):
    """Trees that each add to one score, in the order of the scores."""

    roots: Indices
    tree_score: Ints
    # The rest have a line for each node.
    child: Indices  # the left one, which the right one follows; 0 at a leaf
    feature: Indices
    cut: Floats  # a larger value goes right; NaN where the left child's literal is a subset
    empty_left: Flags
    literal: Indices  # all that the path to this node asks of the side that its parent tests
    replaced: Indices  # what the path asked of that side before
    opposite: Indices  # what it asks of the feature's other side
    value: Floats
    size: Floats  # what the leaf adds to the partial sums that a runtime rounds


class Subsets(NamedTuple):
    """Literals that hold on any set of a feature's bins. Their numbers follow those of `Bins`."""

    feature: Ints
    first_byte: Ints
    bits: NDArray[np.uint8]


@inline
def is_member(subsets: Subsets, subset: int, position: int) -> bool:
    return subsets.bits[subsets.first_byte[subset] + (position >> 3)] >> (position & 7) & 1 == 1


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A predictor whose scores are sums of leaves."""

    forest: Forest
    bins: Bins
    subsets: Subsets
    base: Floats
    roundoff: float
    recipe: TreeSum[ColumnSource]  # from which it can be binned again, beside other ensembles

    @property
    def n_scores(self) -> int:
        return len(self.base)

    @property
    def error_slopes(self) -> Floats:
        return np.zeros(len(self.bins.side_start) // 2)

    def measure(self, rows: Floats) -> tuple[Floats, Floats]:
        rows = np.array(rows, float, order="C")
        for feature in self._subset_features:
            starts = self.bins.start[self.bins.of_side(2 * feature)]
            positions = np.searchsorted(starts, rows[:, feature], "right") - 1
            rows[:, feature] = np.where(np.isnan(rows[:, feature]), np.nan, positions)
        scores, partial_sums, sizes = sums = np.zeros((3, len(rows), self.n_scores))
        _add_leaves(self.forest, self.subsets, len(self.bins.start), rows, sums)
        # Adding the trees in order rounds each partial sum. In any other order, errors are random.
        n_trees = np.bincount(self.forest.tree_score, minlength=self.n_scores)
        base_size = np.abs(self.recipe.weights) @ np.abs(self.recipe.trees.base)
        in_order = partial_sums + sizes + (n_trees + 2) * base_size
        errors = np.maximum(in_order, np.sqrt(n_trees) * sizes) + np.abs(self.recipe.offsets)
        scores += self.base
        return scores, self.roundoff * errors + self.error_at(scores)

    def error_at(self, scores: Floats) -> Floats:
        return 2 * self.roundoff * np.abs(scores)

    def members(self, feature: int) -> tuple[Ints, Flags]:
        """The literals that are subsets of a feature's bins, and the bins of each."""
        own, n_bins = np.flatnonzero(self.subsets.feature == feature), self.bins.number(feature)
        places = self.subsets.first_byte[own, None] + np.arange((n_bins + 7) // 8)
        bits = np.unpackbits(self.subsets.bits[places], 1, n_bins, bitorder="little")
        return len(self.bins.start) + own, bits > 0

    @cached_property
    def _subset_features(self) -> list[int]:
        return np.unique(self.subsets.feature).tolist()


def _add_leaves_by_depth(
    forest: Forest, subsets: Subsets, first_subset: int, rows: Floats, sums: Floats
) -> None:
    """For a first call. The thousands of rows that check a model are too many to interpret."""
    forest, bits = (
        Forest._make(map(np.asarray, forest)),
        np.unpackbits(subsets.bits, bitorder="little"),
    )
    for score in range(sums.shape[2]):
        nodes = np.tile(forest.roots[forest.tree_score == score], (len(rows), 1))
        while (left := forest.child[nodes]).any():
            values, cuts = np.take_along_axis(rows, forest.feature[nodes], 1), forest.cut[nodes]
            goes_right = np.where(np.isnan(values), ~forest.empty_left[nodes], values > cuts)
            by_subset = np.isnan(cuts) & ~np.isnan(values) & (left > 0)
            first_bits = 8 * subsets.first_byte[forest.literal[left[by_subset]] - first_subset]
            goes_right[by_subset] = bits[first_bits + values[by_subset].astype(int)] == 0
            nodes = np.where(left > 0, left + goes_right, nodes)
        sizes = forest.size[nodes]
        terms = forest.value[nodes], abs(sizes.cumsum(axis=1)), abs(sizes)
        sums[:, :, score] = np.sum(terms, axis=2)


@interpreted_as(_add_leaves_by_depth)
@noalloc_kernel
def _add_leaves(
    forest: Forest, subsets: Subsets, first_subset: int, rows: Floats, sums: Floats
) -> None:
    """For each row and score, sums the leaves, the sizes of the partial sums, and the sizes."""
    for row in range(len(rows)):
        partial, last_score = 0.0, 0
        for tree in range(len(forest.roots)):
            node = forest.roots[tree]
            while forest.child[node]:
                left = forest.child[node]
                value, cut = rows[row, forest.feature[node]], forest.cut[node]
                goes_right = value > cut
                if np.isnan(value):
                    goes_right = not forest.empty_left[node]
                elif np.isnan(cut):
                    subset = forest.literal[left] - first_subset
                    goes_right = not is_member(subsets, subset, int(value))
                node = np.uint32(left + goes_right)
            score = forest.tree_score[tree]
            partial, last_score = partial * (score == last_score) + forest.size[node], score
            sums[0, row, score] += forest.value[node]
            sums[1, row, score] += abs(partial)
            sums[2, row, score] += abs(forest.size[node])
