"""Builds a search for a problem: one forest for all its ensembles, and room to work."""

from collections.abc import Sequence

import numpy as np

from optworkers._jit.simd import aligned_zeros
from optworkers._util.arrays import Floats, Records, new_record
from optworkers.counterfactual.models.ensembles.binning import join
from optworkers.counterfactual.models.ensembles.bins import Bins
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble, Subsets
from optworkers.counterfactual.models.ensembles.trees import MAX_DEPTH
from optworkers.counterfactual.problem import ActionSpace
from optworkers.counterfactual.solvers.both_ways import NEGLIGIBLE_SHARE
from optworkers.counterfactual.solvers.ensembles.boxes import fill_entries
from optworkers.counterfactual.solvers.ensembles.leaves import LEAF_WORDS, TREE_WORDS
from optworkers.counterfactual.solvers.ensembles.state import (
    FRAME,
    STATUS,
    TRAITS,
    BinSearch,
    BoxStack,
    Grid,
    Lagrangian,
    Leaves,
    Repair,
    Rules,
    Staircases,
)
from optworkers.counterfactual.solvers.primal_simplex import new_dictionary

# Room that is reserved but, on all but the hardest rows, never touched.
STACK_DEPTH = 2_000
LISTS_OF_ALL_LEAVES, SPARE_WORDS = 8, 2**26
# A row is hard after this many nodes. The Lagrangian bound only repays its cost on longer searches,
# as the "harder" section of benchmarks/counterfactual_trees.py shows. It bounds just the sum of
# several scores, so with those it comes much later ("together").
HARD_NODES = 2_000
# The knapsack's cells, in whole blocks. A finer table suits the bound that is tight otherwise.
COVER_CELLS, RELAXATION_CELLS = 64, 192


def new_search(space: ActionSpace, ensembles: Sequence[Ensemble], gap: float) -> BinSearch:
    ensemble = join(ensembles, space)
    forest, grid = ensemble.forest, _grid(space, ensemble.bins, ensemble.subsets)
    n_features, n_literals = len(space.features), len(grid.side_of)
    n_sides, n_rules, n_scores = 2 * n_features, 2 * len(space.constraints), ensemble.n_scores
    n_words = _words_for_all_leaves(ensemble)
    words = np.empty(LISTS_OF_ALL_LEAVES * n_words + SPARE_WORDS, np.uint32)
    n_steps = int(np.diff(forest.roots, append=len(forest.child)).max(initial=0)) + 1
    status = new_record(**STATUS)
    status["gap"], status["hard_nodes"] = gap, HARD_NODES * n_scores**2
    status["max_changes"] = n_features + 1 if space.max_changes is None else space.max_changes
    return BinSearch(
        forest,
        ensemble.subsets,
        ensemble.base,
        grid,
        _rules(space),
        Repair(
            new_dictionary(n_rules, n_sides),
            active=np.zeros(n_rules, np.int64),
            is_active=np.zeros(n_rules, bool),
            column=np.zeros(n_sides, np.int64),
            **_zeros(n_rules, float, "constant tolerance"),
            **_zeros(n_sides, float, "unit point trial"),
        ),
        Leaves(
            words=words,
            floats=words.view(np.float32),
            price=np.zeros(n_literals),
            scores=np.zeros(n_scores),
            pending_node=np.zeros(MAX_DEPTH + 1, np.int64),
            pending_depth=np.zeros(MAX_DEPTH + 1, np.int64),
            path_literal=np.zeros(MAX_DEPTH + 1, np.uint32),
            path_price=np.zeros(MAX_DEPTH + 1),
            path_changes=np.zeros(MAX_DEPTH + 1, np.int64),
            seen=np.zeros(n_sides + 1, np.int64),
        ),
        Staircases(
            rise=np.zeros((2, n_literals)),
            marks=np.zeros((2, len(grid.start) // 64 + 1), np.uint64),
            first_step=np.zeros(n_sides, np.int64),
            step_literal=np.zeros(n_steps, np.int64),
            step_height=np.zeros(n_steps),
            next_step=np.zeros(n_steps, np.int64),
            level=np.zeros(n_literals),
            touched=np.zeros(n_sides + 1, np.int64),
            literal=np.zeros(n_literals, np.int64),
            height=np.zeros(n_literals),
            top=np.zeros(n_sides),
            allowance=np.zeros(n_sides),
            cells=np.zeros(n_literals, np.int64),
            taken=np.zeros(n_sides, np.int64),
            table=_table(n_features, COVER_CELLS),
        ),
        _relaxation(ensemble, n_literals, n_words, n_features),
        BoxStack(
            least=np.empty((STACK_DEPTH, n_sides)),
            held=np.empty((STACK_DEPTH, n_sides), np.int64),
            listed=np.empty((STACK_DEPTH, n_sides), np.int64),
            settled=np.empty((STACK_DEPTH, n_scores)),
            frames=np.zeros(STACK_DEPTH, FRAME),
        ),
        answer=np.zeros(n_features),
        status=status,
    )


def _table(n_features: int, n_cells: int) -> Floats:
    table = aligned_zeros(n_features + 1, 2 * n_cells)
    table[:, :n_cells] = -np.inf
    return table


def _relaxation(ensemble: Ensemble, n_literals: int, n_words: int, n_features: int) -> Lagrangian:
    forest = ensemble.forest
    n_trees, n_nodes = len(forest.roots), len(forest.child)
    trees = np.repeat(np.arange(n_trees), np.diff(forest.roots, append=n_nodes))
    slots = np.sort(trees * n_literals + forest.literal)
    slots = slots[np.diff(slots, prepend=-1) > 0]
    return Lagrangian(
        first_stored=np.searchsorted(slots, np.arange(n_trees + 1) * n_literals),
        stored_literal=(slots % n_literals).astype(np.uint32),
        stored=np.zeros((len(slots), 2), np.float32),
        **_zeros(n_trees + 1, np.int64, "first_slot first_follower first_leaf"),
        **_zeros(n_nodes, float, "gain nearness"),
        **_zeros(n_nodes + 1, np.uint32, "first_term near_leaf"),
        terms=np.zeros(n_words, np.uint32),
        **_zeros(len(slots), np.uint32, "origin literal step followers"),
        **_zeros(len(slots), float, "multiplier cumulative"),
        **_zeros(len(slots), np.float32, "best in_leaves at_point mean_in_leaves mean_at_point"),
        slot_of=np.zeros(n_literals, np.uint32),
        table=_table(n_features, RELAXATION_CELLS),
    )


def _zeros(size: int, dtype: type, names: str) -> dict[str, np.ndarray]:
    return {name: np.zeros(size, dtype) for name in names.split()}


def _grid(space: ActionSpace, bins: Bins, subsets: Subsets) -> Grid:
    sides = np.repeat(np.arange(len(bins.side_start) - 1), np.diff(bins.side_start))
    gaps = [
        np.column_stack([own[:-1, 1], own[1:, 0]])
        for runs in space.runs
        for own in (runs, -runs[::-1, ::-1])
    ]
    grid = Grid(
        bins.side_start,
        np.concatenate([sides, 2 * subsets.feature]).astype(np.uint32),
        bins.start,
        bins.safe,
        bins.edge,
        entry=np.empty(len(sides)),
        entry_literal=np.empty(len(sides), np.int64),
        gap_start=np.cumsum([0, *map(len, gaps)]),
        gaps=np.concatenate(gaps),
        traits=_traits(space),
    )
    fill_entries(grid)
    return grid


def _traits(space: ActionSpace) -> Records:
    traits, (numerator, denominator) = np.zeros(len(space.features), TRAITS), space.step_ratios
    traits["numerator"], traits["denominator"] = numerator * (space.steps > 0), denominator
    traits["span"] = np.where(space.is_nominal, 1, np.inf)
    traits["negligible"] = [NEGLIGIBLE_SHARE * feature.scale for feature in space.features]
    traits["is_listed"] = [bool(feature.switch_cost) for feature in space.features]
    traits["counts"], traits["is_inexact"] = space.counts, space.has_inexact_step
    traits["is_free_to_shift"] = ~space.can_be_pinned
    return traits


def _rules(space: ActionSpace) -> Rules:
    """Two for each constraint: one for its lower end, and one for its upper end."""
    n_features, varying = len(space.features), np.reshape(space.varying, (-1, 2)).astype(np.int64)
    terms = space.terms.copy()
    terms[tuple(varying.T)] = 1
    terms = np.stack([terms, -terms], axis=1).reshape(-1, n_features)
    rule, feature = np.nonzero(terms)
    weights, rules = terms[rule, feature], np.arange(len(terms) + 1)
    places = (2 * varying[:, :1] + [0, 1]) * n_features + varying[:, 1:]
    tables = [
        (2 * at + (sign < 0), category, sign * factors[:, at])
        for at in range(len(space.constraints))
        for sign in (1, -1)
        for category, factors in space.matrix.level_terms.items()
        if factors[:, at].any()
    ]
    return Rules(
        start=np.searchsorted(rule, rules),
        side=2 * feature + (weights < 0),
        weight=np.abs(weights),
        need=np.zeros(len(terms)),
        varying=np.searchsorted(rule * n_features + feature, places),
        first_category=np.searchsorted([table[0] for table in tables], rules),
        category=np.array([table[1] for table in tables], np.int64),
        first_factor=np.cumsum([0, *(len(table[2]) for table in tables)]),
        factors=np.concatenate([np.empty(0), *(table[2] for table in tables)]),
    )


def _words_for_all_leaves(ensemble: Ensemble) -> int:
    forest = ensemble.forest
    nodes, depth, words = forest.roots, 0, TREE_WORDS * len(forest.roots)
    while len(nodes):
        children = forest.child[nodes]
        words += (LEAF_WORDS + depth) * int(np.count_nonzero(children == 0))
        children = children[children > 0]
        nodes, depth = np.concatenate([children, children + 1]), depth + 1
    return words
