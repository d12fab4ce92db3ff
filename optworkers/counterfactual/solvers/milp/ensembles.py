"""A tree ensemble in a program: a binary for each threshold, and a share for each node.

A node's share is at most the truth of its literal, and two children split their parent's share.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.problem.steps import multiple_from
from optworkers.counterfactual.solvers.both_ways import NEGLIGIBLE_SHARE
from optworkers.counterfactual.solvers.milp.actions import Actions
from optworkers.counterfactual.solvers.milp.program import Linear, Program

# Past this, building a row's program takes longer than HiGHS could ever repay.
MOST_NODES = 200_000
# HiGHS can lose a value that is pinned within its tolerance of a bin's end. So the bins of a bound
# overlap, by this share of the longest move.
OVERLAP = 2e-6
NEVER = -1  # in place of the column of a literal that cannot hold


class Chain(NamedTuple):
    """The bins that one side of a feature can reach, from the row's own outward."""

    positions: Ints  # among the feature's bins
    first: Floats  # each bin's allowed values, negated on a downward side
    last: Floats
    binaries: Ints  # for each bin after the row's own: whether the value gets there, or further


def supports(predictor: Ensemble) -> bool:
    return len(predictor.forest.child) <= MOST_NODES


def encode(
    program: Program,
    actions: Actions,
    predictor: Ensemble,
    has_ends: tuple[Flags, Flags],
    deadline: float,
) -> Linear:
    """The scores."""
    forest, is_empty = predictor.forest, np.isnan(actions.row)
    truths, can_hold = _add_literals(program, actions, predictor)
    nodes, scores = forest.roots.astype(np.int64), forest.tree_score
    shares = program.add_columns(np.ones(len(nodes)))
    program.add_rows(1, 1, (shares, np.ones(len(nodes))))
    leaves = [(shares[:0], scores[:0], np.empty(0))]
    while len(nodes):
        is_leaf = forest.child[nodes] == 0
        leaves.append((shares[is_leaf], scores[is_leaf], forest.value[nodes[is_leaf]]))
        nodes, scores, shares = nodes[~is_leaf], scores[~is_leaf], shares[~is_leaf]
        children, is_tested = (
            np.add.outer(forest.child[nodes], [0, 1]),
            ~is_empty[forest.feature[nodes]],
        )
        if_empty = forest.empty_left[nodes, None] == [True, False]
        is_open = np.where(is_tested[:, None], can_hold[forest.literal[children]], if_empty)
        parents, nodes = np.nonzero(is_open)[0], children[is_open]
        parts = program.add_columns(np.ones(len(nodes)))
        rows, columns = np.append(np.arange(len(shares)), parents), np.append(shares, parts)
        signs = np.repeat([-1.0, 1.0], [len(shares), len(parts)])
        program.add_sparse_rows(len(shares), 0, 0, rows, columns, signs)
        tested = is_tested[parents]
        _add_at_most(program, parts[tested], truths[forest.literal[nodes[tested]]])
        scores, shares = scores[parents], parts
    columns, scores, values = map(np.concatenate, zip(*leaves, strict=True))
    return Linear(
        columns, (np.arange(predictor.n_scores)[:, None] == scores) * values, predictor.base
    )


def _add_literals(program: Program, actions: Actions, ensemble: Ensemble) -> tuple[Ints, Flags]:
    """For each literal: the column of its truth, and whether it can hold."""
    bins = ensemble.bins
    truths = np.full(len(bins.start) + len(ensemble.subsets.feature), NEVER)
    always = program.add_columns(np.ones(1))
    for feature in np.flatnonzero(~np.isnan(actions.row)).tolist():
        up, down = (_add_chain(program, actions, ensemble, feature, sense) for sense in (1, -1))
        actions.adjustments.append(partial(_put_in_bin, feature, up, down))
        for side, ahead, behind in (2 * feature, up, down), (2 * feature + 1, down, up):
            ones = np.ones(len(behind.binaries))
            negations = program.add_columns(ones)
            program.add_rows(1, 1, (negations, ones), (behind.binaries, ones))
            # From the first reachable bin of this side to the last: the truth of getting there.
            columns = np.concatenate([always, negations[::-1], ahead.binaries, [NEVER]])
            positions = np.append(behind.positions[::-1], ahead.positions[1:])
            positions = bins.number(feature) - 1 - positions if side % 2 else positions
            reached = np.searchsorted(positions, np.arange(bins.number(feature)))
            truths[bins.of_side(side)] = columns[reached]
        subsets, holds = ensemble.members(feature)
        can_hold = holds[:, np.append(up.positions, down.positions)].any(axis=1)
        subsets, holds = subsets[can_hold], holds[can_hold].astype(np.int8)
        truths[subsets] = program.add_columns(np.ones(len(subsets)))
        steps = [(chain.binaries, -np.diff(holds[:, chain.positions])) for chain in (up, down)]
        at_row = holds[:, up.positions[0]]
        program.add_rows(at_row, at_row, (truths[subsets], np.ones(len(subsets))), *steps)
    return truths, truths != NEVER


def _add_chain(
    program: Program, actions: Actions, ensemble: Ensemble, feature: int, sense: int
) -> Chain:
    """Tie the binaries of one side's thresholds to the moves along it."""
    is_own = actions.moves.feature == feature
    moves, opposed = (np.flatnonzero(is_own & (way * actions.shift > 0)) for way in (sense, -sense))
    own, shifts = sense * actions.row[feature], np.abs(actions.shift[moves])
    reach = float(np.max(shifts * actions.furthest[moves], initial=0))
    positions, first, last = _reachable_bins(actions, ensemble, feature, sense, reach)
    binaries = program.add_columns(np.ones(len(positions) - 1), 0, True)
    if len(binaries):
        _add_at_most(program, binaries[1:], binaries[:-1])
        is_moved = actions.indicators[moves], -np.ones((1, len(moves)))
        program.add_rows(-np.inf, 0, (binaries[:1], np.ones(1)), is_moved)
        program.add_switches(actions.amounts[opposed], binaries[:1].repeat(len(opposed)), False)
        distance = actions.amounts[moves], shifts[None]
        program.add_rows(0, np.inf, distance, (binaries, -np.diff(first)[None]))
        # The last bin may be vast, so its width is a column with a switch, and no big M.
        beyond = program.add_columns(last[-1:] - first[-1:])
        program.add_switches(beyond, binaries[-1:], True)
        rises = binaries, -np.diff(np.append(last[:-1], first[-1]))[None]
        program.add_rows(-np.inf, last[0] - own, distance, rises, (beyond, -np.ones(1)))
    return Chain(positions, first, last, binaries)


def _reachable_bins(
    actions: Actions, ensemble: Ensemble, feature: int, sense: int, reach: float
) -> tuple[Ints, Floats, Floats]:
    bins, space, own = ensemble.bins, actions.space, sense * actions.row[feature]
    ahead, behind = (bins.of_side(2 * feature + (way < 0)) for way in (sense, -sense))
    bound = (actions.limits.high if sense > 0 else -actions.limits.low)[0, feature]
    end = min(own + reach * (1 + 1e-12), bound) if reach else own
    start, safe, edge = bins.start[ahead], bins.safe[ahead], bins.edge[ahead]
    clear = np.array([safe, bins.safe[behind][::-1]])  # each bin's ends, with the last negated
    whole = np.array([start, bins.start[behind][::-1]])
    if space.steps[feature]:
        clear, whole = multiple_from(np.array([clear, whole]), *space.step_ratios[:, feature])
    else:
        clear[0] = np.where((safe <= bound) & (bound < edge), bound, edge)
        if not actions.can_be_pinned[feature]:
            nearest = np.where((start <= bound) & (bound < edge), bound, edge)
            is_far = nearest > start + NEGLIGIBLE_SHARE * space.features[feature].scale
            whole = np.array([np.where(is_far, start, nearest), clear[1]])
    clear[1], whole[1] = -clear[1], -whole[1]
    is_in_reach = (own < whole[0]) & (whole[0] <= end), (own < whole[1]) & (clear[1] < end)
    actions.has_passed_over |= bool((clear != whole)[np.array(is_in_reach)].any())
    first, last = clear if actions.keeps_clear else whole
    last = np.minimum(last, end + 1e-15 * abs(end) * (end < bound))
    home = np.searchsorted(start, own, "right") - 1
    first[home], last[home] = own, max(last[home], own)
    kept = home + np.flatnonzero(first[home:] <= last[home:])
    if actions.can_be_pinned[feature] and not space.steps[feature] and not actions.keeps_clear:
        first, last = np.maximum(first - OVERLAP * reach, own), last + OVERLAP * reach
    return kept if sense > 0 else len(first) - 1 - kept, first[kept], last[kept]


def _add_at_most(program: Program, lesser: Ints, greater: Ints) -> None:
    ones = np.ones(len(lesser))
    program.add_rows(-np.inf, 0, (lesser, ones), (greater, -ones))


def _put_in_bin(feature: int, up: Chain, down: Chain, values: Floats, answer: Floats) -> None:
    """A solver's tolerance is wider than the space between two bins."""
    rise, fall = (round(values[chain.binaries].sum()) for chain in (up, down))
    low = up.first[rise] if rise else -down.last[fall]
    high = -down.first[fall] if fall else up.last[rise]
    answer[feature] = np.clip(answer[feature], low, high)
