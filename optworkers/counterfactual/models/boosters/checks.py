"""The libraries and treelite trust a model's file, and crash or hang on one that fails these."""

from collections.abc import Sequence

import numpy as np

from optworkers._util.arrays import Ints

MAX_INPUTS = 100_000
MAX_OUTPUTS = 10_000


def require(is_sound: object, fault: str) -> None:
    if not is_sound:
        raise ValueError(fault)


def are_within(values: Sequence[int] | Ints, stop: int | Ints, start: int = 0) -> bool:
    values = np.asarray(values, np.int64)
    return bool(((start <= values) & (values < stop)).all())


def check_sizes(n_inputs: int, n_outputs: int) -> None:
    for count, most, noun in (n_inputs, MAX_INPUTS, "inputs"), (n_outputs, MAX_OUTPUTS, "outputs"):
        require(0 < count <= most, f"it has {count:,} {noun}, where 1 to {most:,} are possible")


def check_children(sizes: Ints, inner: Ints, children: Ints) -> None:
    """No path may leave its tree, or come to a node twice.

    `inner` counts the nodes through all trees, and `children` (2, inner) from each tree's root.
    """
    tree = np.repeat(np.arange(len(sizes)), sizes)[inner]
    require(are_within(children, sizes[tree], 1), "a split leads to a node that its tree lacks")
    reached = children + (np.cumsum(sizes) - sizes)[tree]
    require(np.bincount(reached.ravel()).max(initial=0) <= 1, "two splits lead to one node")
