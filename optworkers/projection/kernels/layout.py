"""A tree as the arrays that kernels walk.

Nodes are numbered as users see them: the leaves in their order, the groups depth first, and the
root last.

Beside its proposals, a row has *limits*: its total, and then, if the call gives any bounds, a lower
bound for every node and an upper bound for every node. One row of limits may serve a whole batch.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optworkers._util.arrays import Floats

# Proposals, bounds and totals stay within this size, so that their sums cannot overflow.
LARGEST_NUMBER = 1e100
SMALLEST_WEIGHT = 1 / LARGEST_NUMBER

# A group's children, by rising priority, and the leaves under it are slices of `Layout.members`.
GROUP = np.dtype(
    [(name, np.int64) for name in ("node", "first_child", "end_child", "first_leaf", "end_leaf")]
)
Nodes = NDArray[np.uint32]


class Layout(NamedTuple):
    groups: NDArray[Any]  # a `GROUP` record for the root and each group, parents first
    members: Nodes
    lower: Floats  # each node's range, cut to what its children can hold
    upper: Floats
    priority: Floats

    def packed(self) -> tuple[Any, ...]:
        """As a plain tuple of few arrays, since numba takes time over each, and over names."""
        return self.groups, self.members, np.array([self.lower, self.upper, self.priority])
