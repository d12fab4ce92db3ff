"""Decision trees as a model's file has them, in one form for every library."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers._util.wording import counted
from optworkers.errors import InputError

# Each node takes about 500 bytes while a model loads.
MAX_NODES = 20_000_000
MAX_DEPTH = 1_000
LEAF = -1

Tested = TypeVar("Tested")


class Splits(NamedTuple):
    """A line for each node. A value goes left if it is at most the threshold."""

    left: Ints  # LEAF at a leaf
    right: Ints
    column: Ints
    threshold: Floats
    empty_left: Flags
    categories: dict[int, tuple[float, ...]]  # at these nodes, just these values go left

    def copy(self) -> "Splits":
        return Splits._make([*map(np.copy, self[:5]), dict(self.categories)])


class Votes(NamedTuple):
    """What the leaves add to the outputs."""

    node: Ints
    output: Ints
    value: Floats


class Nodes(NamedTuple):
    """One tree, with its root first. A right child follows its left sibling."""

    left: Ints  # LEAF at a leaf
    column: Ints
    threshold: Floats
    leaf_values: Floats  # (leaves, outputs)


class Unfolded(NamedTuple):
    """Trees that share no nodes, level by level. A right child follows its left sibling."""

    origin: Ints  # the node of `Splits` that each node copies
    parent: Ints  # -1 at a root
    tree: Ints
    levels: list[slice]


@dataclass(frozen=True, eq=False)
class Trees:
    """Each output is its base, plus the votes of the leaf that a row reaches in each tree."""

    roots: Ints
    splits: Splits
    votes: Votes
    base: Floats

    def __post_init__(self) -> None:
        check_nodes(len(self.splits.left))
        if not (np.isfinite(self.votes.value).all() and np.isfinite(self.base).all()):
            raise InputError("some of its leaves are NaN or infinite. Train it again.")

    @classmethod
    def of_nodes(cls, trees: Sequence[Nodes], base: Floats) -> "Trees":
        """Empty cells go right."""
        sizes = np.array([len(tree.left) for tree in trees])
        roots = np.cumsum(sizes) - sizes
        left, column, threshold, values = map(np.concatenate, zip(*trees, strict=True))
        leaves, left = np.flatnonzero(left == LEAF), left + np.repeat(roots, sizes)
        right = left + 1
        left[leaves] = right[leaves] = LEAF
        splits = Splits(left, right, column, threshold * 1.0, np.zeros(len(left), bool), {})
        outputs = np.tile(np.arange(len(base)), len(leaves))
        return cls(
            roots, splits, Votes(leaves.repeat(len(base)), outputs, values.ravel() * 1.0), base
        )

    @property
    def n_outputs(self) -> int:
        return len(self.base)

    def describe(self) -> str:
        n_leaves = np.count_nonzero(self.splits.left == LEAF)
        return f"{counted(len(self.roots), 'tree')} with {n_leaves:,} leaves"

    def unfold(self, roots: Ints) -> Unfolded:
        """Copy the trees under these roots, which may repeat."""
        origins, parents, trees = [roots], [np.full(len(roots), -1)], [np.arange(len(roots))]
        levels = [slice(0, len(roots))]
        children = np.column_stack([self.splits.left, self.splits.right])
        while len(inner := np.flatnonzero(self.splits.left[origins[-1]] != LEAF)):
            above = levels[-1]
            check_nodes(above.stop + 2 * len(inner))
            if len(levels) > MAX_DEPTH:
                raise InputError(
                    f"a tree of it is deeper than the limit of {MAX_DEPTH:,}. Set a maximum depth."
                )
            origins.append(children[origins[-1][inner]].ravel())
            parents.append(np.repeat(above.start + inner, 2))
            trees.append(np.repeat(trees[-1][inner], 2))
            levels.append(slice(above.stop, above.stop + 2 * len(inner)))
        origin, parent, tree = map(np.concatenate, (origins, parents, trees))
        return Unfolded(origin, parent, tree, levels)


class TreeSum(NamedTuple, Generic[Tested]):
    """Sums of trees: `weights @ outputs + offsets`."""

    trees: Trees
    columns: list[Tested]  # what the trees test: each a `Column`, or later a `ColumnSource`
    weights: Floats
    offsets: Floats

    @staticmethod
    def of(trees: Trees, columns: Sequence[Tested]) -> "TreeSum[Tested]":
        """With a sum for each output."""
        return TreeSum(trees, list(columns), np.eye(trees.n_outputs), np.zeros(trees.n_outputs))

    def combined(self, weights: Floats, offset: float | Floats) -> "TreeSum[Tested]":
        """The sums `weights @ sums + offset`."""
        offsets = weights @ self.offsets + offset
        return TreeSum(self.trees, self.columns, weights @ self.weights, offsets)

    def describe(self) -> str:
        return self.trees.describe()

    def beside(self, other: "TreeSum[Tested]") -> "TreeSum[Tested]":
        """The sums of both."""
        mine, theirs, n_nodes = self.trees, other.trees, len(self.trees.splits.left)
        left, right, column, threshold, empty_left, categories = theirs.splits
        left, right = np.where(left == LEAF, LEAF, [left + n_nodes, right + n_nodes])
        shifted = left, right, column + len(self.columns), threshold, empty_left
        splits: list[Any] = [
            np.append(*pair) for pair in zip(mine.splits[:5], shifted, strict=True)
        ]
        splits.append(
            {**mine.splits.categories, **{n_nodes + at: v for at, v in categories.items()}}
        )
        node, output, value = theirs.votes
        trees = Trees(
            np.append(mine.roots, theirs.roots + n_nodes),
            Splits._make(splits),
            Votes._make(
                map(np.append, mine.votes, (node + n_nodes, output + mine.n_outputs, value))
            ),
            np.append(mine.base, theirs.base),
        )
        weights = np.pad(self.weights, [(0, size) for size in other.weights.shape])
        weights[len(self.weights) :, mine.n_outputs :] = other.weights
        return TreeSum(
            trees, self.columns + other.columns, weights, np.append(self.offsets, other.offsets)
        )


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise InputError(
            f"its trees have {count:,} or more nodes, and the limit is {MAX_NODES:,}. Train fewer "
            "or shallower trees."
        )


def just_below(thresholds: Floats) -> Floats:
    """The thresholds for `<=` that stand for these with `<`."""
    return np.nextafter(np.asarray(thresholds, float), -np.inf)
