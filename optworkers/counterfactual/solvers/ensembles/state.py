"""Everything that a search holds. Sides and literals are those of `models.ensembles.bins`.

Values on a side are signed so that further is larger: on a feature's downward side, they are
negated. The other side of `side` is `side ^ 1`, and its feature is `side >> 1`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optworkers._util.arrays import Flags, Floats, Ints, Record, Records, record_type
from optworkers.counterfactual.models.ensembles.ensemble import Forest, Indices, Subsets
from optworkers.counterfactual.solvers.primal_simplex import Dictionary

# The price of a literal says how it stands to a box. It is 0 if the box's cheapest point meets it,
# and infinite if no point does. Otherwise it is the extra cost of meeting it, or one of these:
IMPLIED = -1e-300  # every point meets it
ALMOST_FREE = 1e-290  # it takes a move, which costs nothing

LEAST_IMPROVEMENT = 1e-12  # on an extreme score; a smaller one may be rounding

# Numba looks for negative indices in every signed integer, so hot loops count in unsigned ones.
index: Any = np.uintp
signed: Any = np.int64
ONE = index(1)

Singles = NDArray[np.float32]


TRAITS = record_type(
    numerator=float,  # of its step; 0 if it has none
    denominator=float,
    span=float,  # the longest distance that is paid for: 1 for a category without order
    negligible=float,  # a distance from a threshold that proofs do not count
    is_listed=bool,  # whether it has `switch_cost`
    counts=bool,  # towards `max_changes`
    is_inexact=bool,  # whether the multiples of its step change as float32
    is_free_to_shift=bool,  # neither a step nor a constraint can pin it to one value
)


class Grid(NamedTuple):
    """The values that features may change to, whatever the row."""

    side_start: Ints
    side_of: Indices  # for each literal; a subset has its feature's upward side
    start: Floats
    safe: Floats
    edge: Floats
    entry: Floats  # the first allowed value in the literal's bin or past it
    entry_literal: Ints  # the bin of that value
    gap_start: Ints  # for each side, into `gaps`
    gaps: Floats  # (gaps, 2): no value strictly between these two is allowed
    traits: Records  # of each feature


class Factual(NamedTuple):
    """The instance being solved."""

    own: Floats  # on each side
    own_literal: Ints
    is_empty: Flags
    rates: Floats  # on each side
    fees: Floats
    switch_costs: Floats  # for each literal of a listed category; infinite if its level is barred
    lower: Floats  # for each score, less the tolerance
    upper: Floats
    excluded: Flags


class BinBox(NamedTuple):
    """A node of the search. Both ends of each feature are values that it may take."""

    least: Floats  # on each side
    held: Ints  # the furthest literal of each side that every point meets


class Rules(NamedTuple):
    """Each rule asks that a weighted sum of changes on some sides be at least its `need`.

    A category may add to that sum the factor of its level, less that of the row's own.
    """

    start: Ints
    side: Ints
    weight: Floats  # not negative
    need: Floats  # for the row
    varying: Ints  # (terms, 2): where each factor of the row goes, and where its negation does
    first_category: Ints  # for each rule, into the next two
    category: Ints
    first_factor: Ints
    factors: Floats  # of each level


class Repair(NamedTuple):
    """The linear program of the cheapest way to meet the rules. See `repair`."""

    program: Dictionary
    # For each of its rows.
    active: Ints  # the rule
    constant: Floats
    tolerance: Floats
    is_active: Flags  # for each rule
    # For each side.
    column: Ints
    unit: Floats  # the move that one unit of its column stands for
    point: Floats  # the solution
    trial: Floats  # scratch space


class Leaves(NamedTuple):
    """The leaves that boxes can still reach, as lists in one array. See `leaves`."""

    words: Indices
    floats: Singles  # the same memory
    price: Floats  # of each literal, in the box being visited
    scores: Floats  # at its cheapest point
    # Scratch space for the walk down a tree.
    pending_node: Ints
    pending_depth: Ints
    path_literal: Indices
    path_price: Floats
    path_changes: Ints
    seen: Ints


class Staircases(NamedTuple):
    """Upper bounds on what each move can add to a score. See `cover` and `knapsack`."""

    rise: Floats  # (2, literals): for one requirement, and for all of them together
    marks: NDArray[np.uint64]  # a bit for each literal that has a rise
    # The steps of the tree being covered, as a sorted linked list for each side.
    first_step: Ints
    step_literal: Ints
    step_height: Floats
    next_step: Ints
    level: Floats  # in their place, for each bin of a feature that is tested by subsets
    touched: Ints
    # The staircases of all trees together.
    literal: Ints
    height: Floats
    cells: Ints
    taken: Ints  # on each side, the step that the knapsack chose
    top: Floats  # of each side
    allowance: Floats  # the price at which moves on each side stop being of use
    table: Floats  # the knapsack's


class Lagrangian(NamedTuple):
    """See `lagrangian` and `slots`."""

    # All slots, by tree and then by literal.
    first_stored: Ints
    stored_literal: Indices
    stored: Singles  # (slots, 2): the `best` and `mean_at_point` that each last had
    # The trees of the node being bounded.
    first_slot: Ints
    first_follower: Ints
    first_leaf: Ints
    # Their leaves.
    gain: Floats
    first_term: Indices
    terms: Indices  # the slots of each leaf's literals
    # Their slots.
    origin: Indices  # among all slots
    literal: Indices
    step: Indices  # the literal, or its negation if the box's cheapest point meets it
    multiplier: Floats
    cumulative: Floats  # its multiplier, and those of the nearer slots of its side
    # These only steer, so they can be short, which spares the cache.
    best: Singles  # the multiplier in the round with the lowest bound
    # The subgradient is the difference of these two, averaged over the rounds.
    in_leaves: Singles  # the share of the chosen leaves that need its literal
    at_point: Singles  # 1 if the chosen point meets its literal
    mean_in_leaves: Singles
    mean_at_point: Singles
    followers: Indices  # the slots that come after a nearer one of their side
    # Scratch space.
    slot_of: Indices  # for each literal
    near_leaf: Indices
    nearness: Floats
    table: Floats  # the knapsack's


class BoxStack(NamedTuple):
    """The nodes that still have a child to visit, with a line for each."""

    least: Floats
    held: Ints
    listed: Ints  # `held`, as it was when the node's leaves were listed
    settled: Floats  # the scores of the trees that have only one leaf left
    frames: Record


FRAME = np.dtype(
    [
        ("start", np.int64),  # of its list of leaves
        ("end", np.int64),
        ("saved", np.int64),  # the end of the multipliers that follow the list
        # One child starts at `far` on this side, and one at `near` on the other.
        ("side", np.int64),
        ("far", np.float64),
        ("near", np.float64),
        ("is_far_done", np.bool_),
    ],
    align=True,
)


STATUS = {
    # The problem.
    "max_changes": np.int64,
    "gap": float,
    "most_work": float,
    "seeks_extreme": bool,  # whether each answer moves the target past itself, whatever the cost
    "hard_nodes": np.int64,
    # The row.
    "position": np.int64,
    "is_within_row": bool,
    "best_cost": float,
    "lower_bound": float,
    "doubt": float,  # the least cost of a box that rounding kept from being settled
    "doubt_stop": np.int64,  # what kind of rounding
    "dearest": float,  # the cost of moving every feature past its last threshold
    "nodes": np.int64,
    "work": np.int64,  # about the number of words read
    "is_late": bool,
    "has_multipliers": bool,  # of its own, not those of the last row
    # The pass. See `planning`.
    "kind": np.int64,
    "cutoff": float,
    "depth": np.int64,
    "is_greedy": bool,  # whether nodes are split at the best single move
    "is_hard": bool,  # whether nodes get the Lagrangian bound
    "nodes_before": np.int64,
    "work_before": np.int64,
    "cost_before": float,
    # Earlier passes.
    "first_ceiling": float,
    "growth": float,
    "last_proof_work": np.int64,
    "probe_ceiling": float,
    "probe_work": np.int64,
}


class BinSearch(NamedTuple):
    forest: Forest
    subsets: Subsets
    base: Floats
    grid: Grid
    rules: Rules
    repair: Repair
    leaves: Leaves
    stairs: Staircases
    relaxation: Lagrangian
    stack: BoxStack
    answer: Floats  # the best so far
    status: Record
