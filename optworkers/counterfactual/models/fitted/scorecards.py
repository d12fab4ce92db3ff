"""Models of binned numbers, as sums of trees on the raw numbers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.binning import goes_left
from optworkers.counterfactual.models.ensembles.lookup import Lookup, cuts_between, trees_of_lookups
from optworkers.counterfactual.models.ensembles.trees import LEAF, TreeSum, just_below
from optworkers.counterfactual.models.fitted.table import TableColumn
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.structure import Structure

EXPLAINABLE_LINKS = {"identity": "identity", "log": "exp", "logit": "sigmoid", "mlogit": "softmax"}


def scorecard(
    columns: Sequence[TableColumn], base: Floats, by_input: Sequence[Floats]
) -> TreeSum[Column]:
    """A sum of one table for each input, from its scores on rows that differ in one cell.

    `by_input` has a line for each bin or level, and then one for an empty cell if it takes that.
    """
    lookups = []
    for at, (column, scores) in enumerate(zip(columns, by_input, strict=True)):
        cuts = cuts_between(len(column.values)) if column.values else column.cuts
        if cuts is not None:
            scores = scores if column.accepts_empty else np.vstack([scores, scores[-1]])
            lookups.append(Lookup([at], [cuts], scores - base))
    trees = trees_of_lookups(lookups, base)
    return TreeSum.of(trees, [Column.of(at) for at in range(len(columns))])


def with_tests_on_bins(
    terms: TreeSum[Column], sources: Sequence[TableColumn], binned: Sequence[int]
) -> TreeSum[Column]:
    """These columns may rise and fall from bin to bin, so trees test the bin's number instead."""
    if not binned:
        return terms
    trees, columns = terms.trees, [*terms.columns]
    splits = trees.splits.copy()
    for at in binned:
        source = sources[columns[at].source or 0]
        nodes = np.flatnonzero((splits.left != LEAF) & (splits.column == at))
        is_left = goes_left(splits, nodes, columns[at](np.append(source.one_of_each_bin(), np.nan)))
        # With the lowest bin on the left, a test that changes sides once is a threshold.
        swapped, is_left = nodes[~is_left[0]], is_left == is_left[0]
        splits.left[swapped], splits.right[swapped] = splits.right[swapped], splits.left[swapped]
        splits.empty_left[nodes], splits.threshold[nodes] = is_left[-1], is_left[:-1].sum(0) - 0.5
        for node, own in zip(nodes.tolist(), is_left[:-1].T, strict=True):
            splits.categories.pop(node, None)
            if np.count_nonzero(np.diff(own)) > 1:
                splits.categories[node] = tuple(np.flatnonzero(own).astype(float))
        columns[at] = bin_numbers(source)
    return terms._replace(trees=replace(trees, splits=splits), columns=columns)


def bin_numbers(source: TableColumn) -> Column:
    return Column.of(source.position).curved(partial(_bin_of, source.cuts), "binning")


def _bin_of(cuts: Any, values: Floats) -> Floats:
    return np.where(np.isnan(values), np.nan, np.searchsorted(cuts, values))


def explainable_boosting(model: Any) -> tuple[Structure, tuple[ModelInput, ...]]:
    """InterpretML's machine has a table for each feature, and coarser ones for pairs."""
    inputs = tuple(
        ModelInput(str(name), tuple(bins[0]) if isinstance(bins[0], dict) else ())
        for name, bins in zip(model.feature_names_in_, model.bins_, strict=True)
    )
    base, lookups = np.ravel(model.intercept_).astype(float), []
    for features, scores in zip(model.term_features_, model.term_scores_, strict=True):
        values, cuts = scores.reshape(*scores.shape[: len(features)], -1), []
        for axis, at in enumerate(features):
            # An axis has the empty cell first, and last a place for levels that were never seen.
            bins = model.bins_[at][min(len(features), len(model.bins_[at])) - 1]
            if isinstance(bins, dict):
                places = [bins.get(level, -1) for level in inputs[at].levels]
                cuts.append(cuts_between(len(places)))
            else:
                places = list(range(1, len(bins) + 2))
                cuts.append(just_below(bins))
            values = values.take([*places, 0], axis)
        lookups.append(Lookup(features, cuts, values))
    terms = TreeSum.of(trees_of_lookups(lookups, base), [Column.of(k) for k in range(len(inputs))])
    return Structure(terms, (Link(EXPLAINABLE_LINKS[model.link_]),) * len(base)), inputs
