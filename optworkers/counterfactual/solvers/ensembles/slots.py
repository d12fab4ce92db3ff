"""Restates a node's leaves for the Lagrangian bound, and keeps its multipliers between nodes.

A slot is one literal of one tree, and has a multiplier.
"""

from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Floats, Record
from optworkers.counterfactual.models.ensembles.ensemble import Forest
from optworkers.counterfactual.solvers.ensembles.boxes import mirror
from optworkers.counterfactual.solvers.ensembles.leaves import LEAF, TREE, sense_of
from optworkers.counterfactual.solvers.ensembles.state import (
    ONE,
    Factual,
    Grid,
    Lagrangian,
    Leaves,
    index,
    signed,
)

NEVER = 0  # as a step that no point of the box takes: the first literal of all is never a move
SAVED_WORDS = 3  # for each slot, after a node's list of leaves


@subroutine
def gather_trees(
    forest: Forest,
    grid: Grid,
    row: Factual,
    leaves: Leaves,
    dual: Lagrangian,
    frame: Record,
    budget: float,
) -> int:
    """Copy the trees of the scores that miss their intervals, and return their number."""
    words, read, n_trees = leaves.words, index(frame.start), 0
    while read < index(frame.end):
        tree, tree_end = signed(words[read]), read + words[read + index(2)]
        sense = sense_of(row, leaves, forest.tree_score[tree])
        if sense:
            current, leaf = forest.value[words[read + ONE]], dual.first_leaf[n_trees]
            term = signed(dual.first_term[leaf])
            read += TREE
            while read < tree_end:
                dual.gain[leaf] = sense * (forest.value[words[read]] - current)
                at, read = read + LEAF, read + LEAF + words[read + ONE]
                for literal in words[at:read]:
                    dual.terms[term], dual.slot_of[literal] = literal, 1
                    term += 1
                leaf += 1
                dual.first_term[leaf] = term
            dual.first_leaf[n_trees + 1] = leaf
            _number_slots(grid, leaves.price, dual, tree, n_trees, budget)
            n_trees += 1
        read = tree_end
    return n_trees


@inline
def _number_slots(
    grid: Grid, price: Floats, dual: Lagrangian, tree: int, place: int, budget: float
) -> None:
    """Give a slot to each literal that is marked in `slot_of`, and put it in the tree's terms."""
    slot, follower, last_side = dual.first_slot[place], dual.first_follower[place], -1
    for origin in range(dual.first_stored[tree], dual.first_stored[tree + 1]):
        literal = step = signed(dual.stored_literal[origin])
        if not dual.slot_of[literal]:
            continue
        side, is_threshold = signed(grid.side_of[literal]), literal < len(grid.start)
        if is_threshold and price[literal] <= 0:
            step = mirror(grid, side, literal) + 1
            step = step if price[step] < budget else NEVER
        dual.origin[slot], dual.literal[slot], dual.step[slot] = origin, literal, step
        dual.multiplier[slot], dual.mean_at_point[slot] = (
            dual.stored[origin, 0],
            dual.stored[origin, 1],
        )
        dual.slot_of[literal] = dual.followers[follower] = slot
        follower += is_threshold and side == last_side
        slot, last_side = slot + 1, side
    dual.first_slot[place + 1], dual.first_follower[place + 1] = slot, follower
    first_leaf, end = dual.first_leaf[place], dual.first_leaf[place + 1]
    for term in range(dual.first_term[first_leaf], dual.first_term[end]):
        dual.terms[term] = dual.slot_of[dual.terms[term]]
    for literal in dual.literal[dual.first_slot[place] : slot]:
        dual.slot_of[literal] = 0


@inline
def save_multipliers(dual: Lagrangian, leaves: Leaves, frame: Record, n_slots: int) -> None:
    """Keep the best for both of the node's children."""
    frame.saved = frame.end + SAVED_WORDS * n_slots
    for slot in range(n_slots):
        at = frame.end + SAVED_WORDS * slot
        leaves.words[at] = dual.origin[slot]
        leaves.floats[at + 1], leaves.floats[at + 2] = dual.best[slot], dual.mean_at_point[slot]


@inline
def restore_multipliers(dual: Lagrangian, leaves: Leaves, frame: Record) -> None:
    for at in range(frame.end, frame.saved, SAVED_WORDS):
        stored = dual.stored[leaves.words[at]]
        stored[0], stored[1] = leaves.floats[at + 1], leaves.floats[at + 2]
