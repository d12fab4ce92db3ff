"""Everything that a search holds, allocated once and reused for every row.

The variables of the relaxation are the moves, and three more. Loops take `LANES` of them at a time,
whether they can still move or not; the root of a wide problem drops those that cannot. Named
scalars are records, which kernels can assign to.
"""

from typing import Any, NamedTuple

import numpy as np

from optworkers._jit.arrays import WORD, nonzero_bits, padded_zeros
from optworkers._jit.clock import now
from optworkers._jit.decorators import inline, inline_ir
from optworkers._jit.simd import lowest_bit
from optworkers._util.arrays import Flags, Floats, Ints, Record, Records, new_record, record_type
from optworkers.counterfactual.models.packed_network import PackedNetworks
from optworkers.counterfactual.solvers.branch_cut.simplex import Tableau, new_tableau

COUNT = 0  # how many features change, each at the least fee of any
SURCHARGES = 1  # the rest of their fees
SHORTFALL = 2  # how far the score stays from the target; zero except when seeking the reach
FIRST_MOVE = 3

# What a round of the search can decide, other than a variable to split.
NO_VARIABLE, CUT_AGAIN, CLOSE, GIVE_UP = -1, -2, -3, -4

# The rounding error that is allowed for in a sum, as a share of the sizes of its terms.
ROUNDING = 2e-15
MOST_TIGHT_CUTS = 1024  # a row that needs more goes to the next backend

MOVE = record_type(
    number=np.int32,  # in the table of moves
    feature=np.int32,
    column=np.int32,  # the input of the networks that it adds to
    vacated=np.int32,  # the input that a switch takes from; else one that feeds nothing
    unit=float,  # what a unit of the variable adds to `column`
    # These two are for a `unit` of 1.
    size=float,  # how far it shifts the neurons
    magnitude=float,  # the most that it adds to the terms of a score
)

TARGET = record_type(
    factor=float,  # of the score; negative if that is concave, and sized so that misses add up
    lower=float,
    upper=float,
    tolerance=float,
    score=float,  # of the point that was last evaluated
    is_binding=bool,  # whether that score counts towards the point's deficit
    sense=float,  # 1 if the relaxed answer is nearer to `lower`, and -1 if to `upper`
    is_missed=bool,  # by the relaxed answer
)


class Scores(NamedTuple):
    """A convex network and a target for each requirement. The last three are by place."""

    networks: PackedNetworks
    from_inputs: Floats
    targets: Records
    origin: Floats  # what the row feeds to the networks
    outputs: Floats  # at the point that was last evaluated
    sensitivity: Floats


GOAL = record_type(
    row=int,  # in the batch
    gap=float,
    max_changes=int,
    is_capped=bool,
    has_steps=bool,  # whether any move is discrete
    tolerance=float,  # the least of any requirement
    magnitude=float,  # of the terms of the scores, at the row
    shortfall_unit=float,  # the score that one unit of `SHORTFALL` stands for; 0 if none may
    # A convex score peaks at a vertex, so in some best answer all but this many continuous moves
    # are unused or run to the end of their room. It is -1 where a score must fall.
    partials=int,
    best_cost=float,
    cutoff=float,  # nodes that cannot cost less than this are closed
    lost_bound=float,  # the least bound of the nodes that rounding left unsettled
    lost_nodes=int,
    rounds=int,
    failed_repairs=int,
    next_repair=int,
    deadline=float,
)
# One end of a constraint: `sign * terms . change >= least`.
SIDE = record_type(constraint=int, sign=float, least=float)


class RowState(NamedTuple):
    """The row in hand."""

    sides: Records
    terms: Floats  # (inputs and one that feeds nothing, sides), with their signs
    magnitudes: Floats  # of each side's terms, at the row
    surplus: Floats  # on each side, as `find_surplus` leaves it
    excluded: Flags  # of the whole batch
    best: Floats  # the incumbent's amounts, as the table of moves has them
    goal: Record
    clock: Ints


class Node(NamedTuple):
    """A part of the search space, and the relaxed answer within it. Arrays are by variable.

    A continuous move runs from 0 to 1. A discrete one is 0 or `first`, `first + 1` and so on.
    """

    moves: Records  # those of a feature are adjacent
    lines: Floats  # the next six, which are views of it
    cost: Floats
    counts: Floats  # 1 if using it raises `COUNT`
    surcharge: Floats
    first: Floats  # 0 if it is continuous
    on: Floats  # 1 once it is decided that the move is made, and its fee paid; else 0
    share: Floats  # of the fee, that a unit of an undecided move pays
    low: Floats  # these three are the tableau's, and so is `size`
    high: Floats
    value: Floats
    size: Record
    reduced: Floats  # reduced costs, leaving out fees
    support: Ints  # the moves that the point in hand uses
    at: Record


def new_node(n_variables: int) -> tuple[Node, Tableau]:
    lp = new_tableau(n_variables, min(MOST_TIGHT_CUTS, n_variables + 1))
    lines, moves = padded_zeros(6, n_variables), np.zeros(n_variables + 1, MOVE)
    moves["feature"] = -1  # which ends the last feature's moves
    cost, counts, surcharge, first, on, share = lines
    at = new_record(
        n_support=int,
        bound=float,  # no answer in the node costs less
        dual_bound=float,  # the bound that goes with `reduced` and `charge`
        charge=float,  # the relaxation's price for counting one more change
        open_bound=float,  # the least bound of the nodes on the stack
        depth=int,  # how many those are
        count_on=float,  # these two are sums over the moves that are on
        surcharge_on=float,
        has_exclusions=bool,
        partials_left=int,  # of the goal's `partials`
        deficit=float,  # of the last relaxed answer
        last_bound=float,
        rounds=int,
        idle_rounds=int,  # since the relaxed answer last moved
    )
    own, shared = (cost, counts, surcharge, first, on, share), (lp.low, lp.high, lp.value, lp.state)
    support: Any = np.zeros(n_variables, np.uint32)  # unsigned, which spares a test at each use
    return Node(moves, lines, *own, *shared, padded_zeros(n_variables), support, at), lp


@inline
def list_nonzero(node: Node, values: Floats) -> int:
    """Put the moves that have some value in `support`, and count them."""
    count, wanted = 0, -1 << FIRST_MOVE
    for first in range(0, node.size.columns, WORD):
        bits, wanted = nonzero_bits(values, first, node.size.columns) & wanted, -1
        while bits:
            node.support[count] = first + lowest_bit(bits)
            count, bits = count + 1, bits & (bits - 1)
    return count


@inline
def find_support(node: Node, point: Floats) -> None:
    node.at.n_support = list_nonzero(node, point)


@inline_ir
def used_moves(node: Node) -> Ints:
    return node.support[: node.at.n_support]


@inline_ir
def all_moves(node: Node) -> range:
    return range(np.uint64(FIRST_MOVE), np.uint64(node.size.columns))


@inline
def fee_of(node: Node, move: int) -> float:
    return node.cost[COUNT] * node.counts[move] + node.surcharge[move]


@inline
def may_be_partial(node: Node, move: int) -> bool:
    """Whether a move leaves its natural bound only by becoming one of the few partial moves.

    That bound is the end of the room for a move that is on, and zero for one that cannot get there.
    """
    if node.at.partials_left < 0 or node.first[move] or node.low[move] == node.high[move]:
        return False
    return (node.on[move] > 0) == (node.high[move] == 1)


@inline
def round_down(first: float, amount: float) -> float:
    """The most that a move with this `first` may take, up to `amount`."""
    if not first:
        return amount
    steps = np.rint(amount - first)
    steps -= first + steps > amount
    return first + steps if steps >= 0 else 0.0


@inline
def round_up(first: float, amount: float) -> float:
    if not first or amount <= 0:
        return max(amount, 0.0)
    steps = np.rint(amount - first)
    steps += first + steps < amount
    return first + max(steps, 0.0)


# A round that is under way at the deadline may go on for this many seconds: enough for most.
GRACE = 0.01
# Loops look at the clock once in this many turns. A turn takes 20 ns to 5 ms, and a look 25 ns.
TURNS_PER_LOOK = 8


@inline
def is_overdue(row: RowState, turn: int) -> bool:
    """Whether a loop within a round must be abandoned."""
    is_time_to_look = turn % TURNS_PER_LOOK == TURNS_PER_LOOK - 1
    return is_time_to_look and now(row.clock) > row.goal.deadline + GRACE
