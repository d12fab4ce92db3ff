"""Lists every point below a cost, where those are few. Trying them all is a proof for any model."""

import numpy as np

from optworkers._jit.arrays import copy_into
from optworkers._jit.decorators import kernel
from optworkers._util.arrays import Floats, Ints, Records, record_type
from optworkers.counterfactual.solvers.black_box.row_space import RowSpace, cost_of, value_at

# A point is its parent with one more change, to a later feature. The first is the row itself.
NODE = record_type(parent=np.int64, feature=np.int64, value=float, cost=float, n_changes=np.int64)


@kernel
def list_cheaper(space: RowSpace, limit: float, most: int) -> Records:
    """All points that cost less than the limit, or none if there are more than `most`.

    No continuous move may be that cheap. Constraints are not looked at.
    """
    for move in space.moves:  # often one of them is enough to tell
        amount = move.nearest + most * move.step
        if amount <= move.furthest and move.fee + move.price * amount < limit:
            return np.empty(0, NODE)
    nodes, size, parent = np.empty(most, NODE), 1, 0
    nodes[0].feature, nodes[0].cost, nodes[0].n_changes = -1, 0.0, 0
    while parent < size:
        start = nodes[parent]
        for at in range(space.first_move[start.feature + 1], len(space.moves)):
            move, amount, last = space.moves[at], space.moves[at].nearest, np.nan
            n_changes = start.n_changes + move.counts
            while (
                n_changes <= space.max_changes
                and start.cost + move.fee + move.price * amount < limit
            ):
                value = value_at(move, amount, 0.0)
                if value == last:
                    if amount >= move.furthest:
                        break
                    return nodes[:0]  # its steps are finer than its numbers can tell
                if size == most:
                    return nodes[:0]
                node, size = nodes[size], size + 1
                node.parent, node.feature, node.value = parent, move.feature, value
                node.cost, node.n_changes = start.cost + cost_of(move, value), n_changes
                amount, last = abs(value - move.origin) + move.step, value
        parent += 1
    return nodes[:size]


@kernel
def points_of(row: Floats, nodes: Records, chosen: Ints) -> Floats:
    points = np.empty((len(chosen), len(row)))
    for place, at in enumerate(chosen):
        copy_into(points[place], row)
        while at:
            points[place, nodes[at].feature], at = nodes[at].value, nodes[at].parent
    return points
