"""Restates a model's trees as tests on the bins of an action space's features."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.bins import Bins, find_cuts, make_bins
from optworkers.counterfactual.models.ensembles.ensemble import (
    ColumnSource,
    Ensemble,
    Forest,
    Subsets,
)
from optworkers.counterfactual.models.ensembles.trees import (
    LEAF,
    Splits,
    Trees,
    TreeSum,
    Unfolded,
    check_nodes,
    just_below,
)
from optworkers.counterfactual.models.inputs import ModelInput, fill_inputs
from optworkers.counterfactual.problem import ActionSpace
from optworkers.errors import InputError


class Tests(NamedTuple):
    """A line for each split, in terms of the features. Lower values pass unless it is swapped."""

    feature: Ints
    cut: Floats  # NaN where it tests a subset of the bins
    is_swapped: Flags
    empty_passes: Flags
    subsets: dict[int, int]  # for those splits, a bit for each bin that passes


def bin_trees(
    sums: TreeSum[Column], inputs: Sequence[ModelInput], space: ActionSpace, roundoff: float
) -> Ensemble:
    """The predictor that has these sums for its scores."""
    feeds = _feeds(inputs, sums.columns, space)
    return _assemble(TreeSum(sums.trees, feeds, sums.weights, sums.offsets), space, roundoff)


def join(ensembles: Sequence[Ensemble], space: ActionSpace) -> Ensemble:
    """One ensemble with the scores of them all, on bins that suit them all."""
    if len(ensembles) == 1:
        return ensembles[0]
    roundoff = max(ensemble.roundoff for ensemble in ensembles)
    return _assemble(reduce(TreeSum.beside, (each.recipe for each in ensembles)), space, roundoff)


def _assemble(recipe: TreeSum[ColumnSource], space: ActionSpace, roundoff: float) -> Ensemble:
    trees, feeds, weights, offsets = recipe
    tests, cuts = _restate(trees.splits, feeds, space)
    bins = _clear_of_rounding(make_bins(cuts), feeds)
    swapped, splits = tests.is_swapped, trees.splits
    left, right = np.where(swapped, [splits.right, splits.left], [splits.left, splits.right])
    trees = Trees(trees.roots, splits._replace(left=left, right=right), trees.votes, trees.base)
    unfolded, tree_score, value, size = _trees_of_scores(trees, weights)
    (literal, replaced, opposite), subsets = _literals(unfolded, tests, cuts, bins)

    # Each tree's nodes go side by side, for the cache's sake. Siblings stay together.
    order = np.argsort(unfolded.tree, kind="stable")
    place = np.argsort(order).astype(np.uint32)
    child = np.zeros(len(order), np.uint32)
    child[unfolded.parent[len(tree_score) :: 2]] = place[len(tree_score) :: 2]
    origin = unfolded.origin[order]
    forest = Forest(
        place[: len(tree_score)],
        tree_score,
        child[order],
        tests.feature[origin].astype(np.uint32),
        tests.cut[origin],
        tests.empty_passes[origin],
        literal[order].astype(np.uint32),
        replaced[order].astype(np.uint32),
        opposite[order].astype(np.uint32),
        value[order],
        size[order],
    )
    return Ensemble(forest, bins, subsets, weights @ trees.base + offsets, roundoff, recipe)


def float32_centre(column: Column) -> float | None:
    """What a column takes from its input, if it scales that in float32, as exports do."""
    line = column.line
    if line and line.slope and line[:2] != (1, 0) and column.dtype == np.float32:
        return float(-line.intercept / line.slope)
    return None


def float32_drift(values: Floats, centre: float) -> Floats:
    """How far such a column can shift a threshold, beside its pipeline's doubles."""
    return 2.0**-24 * (2 * abs(values) + abs(centre) + 3 * abs(values - centre))


def _clear_of_rounding(bins: Bins, feeds: list[ColumnSource]) -> Bins:
    edge = bins.edge.copy()
    for feature, column, cells, _ in feeds:
        if cells is not None or (centre := float32_centre(column)) is None:
            continue
        for side, sign in (2 * feature, 1), (2 * feature + 1, -1):
            own, ends = bins.of_side(side), -bins.edge[bins.of_side(side ^ 1)][::-1][1:]
            starts, drift = bins.start[own][1:], float32_drift(bins.start[own][1:], sign * centre)
            moved = (starts + drift).astype(np.float32).astype(str).astype(float)
            edge[own][1:] = np.fmax(edge[own][1:], np.where(moved + drift < ends, moved, np.nan))
    return bins._replace(edge=edge)


def _feeds(
    inputs: Sequence[ModelInput], columns: Sequence[Column], space: ActionSpace
) -> list[ColumnSource]:
    fills = fill_inputs(inputs, space)
    constant = 0, np.zeros(len(space.features[0].levels)) if space.is_category[0] else None, 0.0
    feeds = []
    for column in columns:
        feature, cells, if_empty = constant if column.source is None else fills[column.source]
        feeds.append(ColumnSource(feature, column, cells, if_empty))
    return feeds


def _restate(
    splits: Splits, feeds: list[ColumnSource], space: ActionSpace
) -> tuple[Tests, list[Floats]]:
    """The tests, and each feature's cuts."""
    count = len(splits.left)
    tests = Tests(
        np.zeros(count, np.int64),
        np.full(count, np.nan),
        np.zeros(count, bool),
        np.zeros(count, bool),
        {},
    )
    inner = np.flatnonzero(splits.left != LEAF)
    inner = inner[np.argsort(splits.column[inner], kind="stable")]
    used, firsts = np.unique(splits.column[inner], return_index=True)
    if len(used) and not 0 <= used[0] <= used[-1] < len(feeds):
        raise InputError("The model's trees test a column that it lacks. Save the model again.")
    groups = [
        (feeds[at], nodes) for at, nodes in zip(used, np.split(inner, firsts)[1:], strict=True)
    ]
    is_member_test = np.isin(np.arange(count), list(splits.categories))
    cuts: list[Floats] = [
        np.arange(0.5, len(feature.levels) - 1, dtype=float) for feature in space.features
    ]
    has_subsets = space.is_category.copy()
    for feed, nodes in groups:
        tests.feature[nodes] = feed.feature
        tests.empty_passes[nodes] = goes_left(
            splits, nodes, feed.column(np.array([feed.if_empty]))
        )[0]
        if feed.cells is None:
            members = [v for node in nodes[is_member_test[nodes]] for v in splits.categories[node]]
            members += feed.column.blank or ()
            has_subsets[feed.feature] |= bool(members)
            points = np.concatenate(
                [splits.threshold[nodes], members, just_below(np.array(members))]
            )
            points, which = np.unique(points, return_inverse=True)
            found, falls = find_cuts(feed.column, points)
            tests.cut[nodes], tests.is_swapped[nodes] = found[which[: len(nodes)]], falls
            cuts[feed.feature] = np.union1d(cuts[feed.feature], found)
    for feed, nodes in groups:
        if has_subsets[feed.feature]:
            own_cuts = cuts[feed.feature]
            in_each_bin = (
                np.append(own_cuts, np.nextafter(own_cuts[-1:], np.inf))
                if len(own_cuts)
                else np.zeros(1)
            )
            seen = feed.column(in_each_bin if feed.cells is None else feed.cells)
            tests.subsets.update(_subsets(splits, nodes, seen))
            tests.cut[nodes], tests.is_swapped[nodes] = np.nan, False
    tests.empty_passes[tests.is_swapped] ^= True
    return tests, cuts


def goes_left(splits: Splits, nodes: Ints, seen: Floats) -> Flags:
    """As (values, nodes)."""
    left = seen[:, None] <= splits.threshold[nodes]
    if splits.categories:
        for at, node in enumerate(nodes.tolist()):
            if node in splits.categories:
                left[:, at] = (seen[:, None] == splits.categories[node]).any(axis=1)
    return np.where(np.isnan(seen)[:, None], splits.empty_left[nodes], left)


def _subsets(splits: Splits, nodes: Ints, seen: Floats) -> dict[int, int]:
    subsets: dict[int, int] = {}
    for some in np.array_split(nodes, 1 + len(nodes) * len(seen) // 2**24):
        bits = np.packbits(goes_left(splits, some, seen).T, axis=1, bitorder="little")
        subsets |= {
            n: int.from_bytes(b, "little") for n, b in zip(some.tolist(), bits, strict=True)
        }
    return subsets


def _trees_of_scores(trees: Trees, weights: Floats) -> tuple[Unfolded, Ints, Floats, Floats]:
    """A copy of each tree for each score that it adds to, with its leaves' values and sizes."""
    votes, whole = trees.votes, trees.unfold(trees.roots)
    count = len(trees.splits.left)
    roots, values, sizes = [], [], []
    for weight in weights:
        terms = weight[votes.output] * votes.value
        value, size = (np.bincount(votes.node, x, count) for x in (terms, np.abs(terms)))
        is_voter = np.bincount(whole.tree, size[whole.origin], len(trees.roots)) > 0
        origins = whole.origin[is_voter[whole.tree]]
        roots.append(trees.roots[is_voter])
        values.append(value[origins])
        # Within one output, a runtime's partial sums cancel as ours do.
        sizes.append((size if np.count_nonzero(weight) > 1 else value)[origins])
        check_nodes(sum(map(len, values)))
    tree_score = np.repeat(np.arange(len(weights)), [len(some) for some in roots])
    unfolded = trees.unfold(np.concatenate(roots))
    both = np.empty((2, len(unfolded.tree)))
    by_score = np.argsort(tree_score[unfolded.tree], kind="stable")
    both[:, by_score] = np.concatenate(values), np.concatenate(sizes)
    return unfolded, tree_score, both[0], both[1]


def _literals(
    unfolded: Unfolded, tests: Tests, cuts: list[Floats], bins: Bins
) -> tuple[tuple[Ints, Ints, Ints], Subsets]:
    """For each node: its literal, the one that this replaces, and the one on the other side."""
    n_roots, side_start = unfolded.levels[0].stop, bins.side_start
    split = unfolded.origin[unfolded.parent]
    feature, cut = tests.feature[split], tests.cut[split]
    feature[:n_roots], cut[:n_roots] = 0, np.nan
    is_right = (np.arange(len(split)) - n_roots) % 2 == 1
    earlier = _last_test_of_feature(unfolded.parent, feature, n_roots)

    # The bins of each side that the path to a node has passed.
    passed = np.zeros((2, len(split) + 1), np.int64)  # the last column stands for no node
    by_feature = np.argsort(feature, kind="stable")
    firsts = np.searchsorted(feature[by_feature], np.arange(1, len(cuts)))
    for own_cuts, nodes in zip(cuts, np.split(by_feature, firsts), strict=True):
        nodes = nodes[~np.isnan(cut[nodes])]
        below = np.searchsorted(own_cuts, cut[nodes]) + 1
        passed[0, nodes] = np.where(is_right[nodes], below, 0)
        passed[1, nodes] = np.where(is_right[nodes], 0, len(own_cuts) + 1 - below)
    for level in unfolded.levels:
        passed[:, level] = np.maximum(passed[:, level], passed[:, earlier[level]])
    way, nodes = 1 - is_right, np.arange(len(split))
    first = side_start[2 * feature + way]
    literal, replaced = first + passed[way, nodes], first + passed[way, earlier]
    opposite = side_start[2 * feature + 1 - way] + passed[1 - way, nodes]

    numbers: dict[tuple[int, int], int] = {}
    masks = {-1: -1}
    for node in np.flatnonzero(np.isnan(cut))[n_roots:].tolist():
        f, passes, before = int(feature[node]), tests.subsets[split[node]], int(earlier[node])
        mask = (~passes if is_right[node] else passes) & masks[before]
        masks[node] = mask & ((2 << len(cuts[f])) - 1)
        literal[node] = side_start[-1] + numbers.setdefault((f, masks[node]), len(numbers))
        if before >= 0:
            replaced[node] = literal[before]
    packed = [mask.to_bytes(len(cuts[f]) // 8 + 1, "little") for f, mask in numbers]
    subsets = Subsets(
        np.array([f for f, _ in numbers], np.int64),
        np.cumsum([0, *map(len, packed)]),
        np.frombuffer(b"".join(packed), np.uint8).copy(),
    )
    return (literal, replaced, opposite), subsets


def _last_test_of_feature(parent: Ints, feature: Ints, n_roots: int) -> Ints:
    """For each node, its nearest ancestor that was reached by a test of the same feature, or -1."""
    found = np.full(len(parent), -1)
    nodes = np.arange(n_roots, len(parent))
    ancestors = parent[nodes]
    while len(nodes):
        has_test = ancestors >= n_roots
        matches = has_test & (feature[ancestors] == feature[nodes])
        found[nodes[matches]] = ancestors[matches]
        goes_on = has_test & ~matches
        nodes, ancestors = nodes[goes_on], parent[ancestors[goes_on]]
    return found
