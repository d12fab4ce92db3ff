"""Small random ensembles, and their scores by a plain walk that shares no code with the product."""

import numpy as np

from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.binning import bin_trees
from optworkers.counterfactual.models.ensembles.trees import LEAF, Splits, Trees, TreeSum, Votes
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.sloped import SlopedEnsemble


def random_trees(rng, thresholds, n_trees=4, depth=3, n_outputs=1):
    """`thresholds` lists the values at which each column may be split."""
    nodes, votes, categories = [], [], {}

    def grow(levels_left):
        node = len(nodes)
        nodes.append((LEAF, LEAF, 0, 0.0, False))
        if levels_left == 0 or rng.random() < 0.1:
            votes.extend((node, output, rng.normal()) for output in range(n_outputs))
            return node
        column = rng.integers(len(thresholds))
        if rng.random() < 0.1:
            categories[node] = tuple(np.ceil(rng.choice(thresholds[column], 2)))
        children = grow(levels_left - 1), grow(levels_left - 1)
        nodes[node] = (*children, column, rng.choice(thresholds[column]), rng.random() < 0.5)
        return node

    roots = np.array([grow(depth) for _ in range(n_trees)])
    splits = Splits(*map(np.array, zip(*nodes, strict=True)), categories)
    votes = Votes(*map(np.array, zip(*votes, strict=True)))
    return Trees(roots, splits, votes, rng.normal(size=n_outputs))


def walk(trees, inputs):
    """The outputs for one line of the model's inputs."""
    splits, outputs = trees.splits, trees.base.copy()
    for node in trees.roots:
        while splits.left[node] != LEAF:
            value = inputs[splits.column[node]]
            if np.isnan(value):
                goes_left = splits.empty_left[node]
            elif node in splits.categories:
                goes_left = value in splits.categories[node]
            else:
                goes_left = value <= splits.threshold[node]
            node = splits.left[node] if goes_left else splits.right[node]
        is_own = trees.votes.node == node
        outputs[trees.votes.output[is_own]] += trees.votes.value[is_own]
    return outputs


def ensemble_of(trees, space, inputs=None, weights=None):
    """A float32 predictor. By default each feature fills one input, and each output is a score."""
    inputs = inputs or [ModelInput(levels=feature.levels) for feature in space.features]
    columns = [Column.of(at, np.float32) for at in range(len(inputs))]
    weights = np.eye(trees.n_outputs) if weights is None else weights
    return bin_trees(TreeSum(trees, columns, weights, np.zeros(len(weights))), inputs, space, 1e-16)


def random_ensemble(rng, space, n_outputs=1, **sizes):
    """Each category is one input or one-hot, by chance. Returns a predictor and its plain twin."""
    is_one_hot = space.is_category & (rng.random(len(space.features)) < 0.5)
    inputs, thresholds = [], []
    for feature, one_hot in zip(space.features, is_one_hot, strict=True):
        inputs += (
            [ModelInput()] * len(feature.levels) if one_hot else [ModelInput(None, feature.levels)]
        )
        own = [0.5, 1.5] if feature.levels else rng.integers(-8, 8, 4) / 4
        thresholds += [[0.5]] * len(feature.levels) if one_hot else [own]
    trees = random_trees(rng, thresholds, n_outputs=n_outputs, **sizes)

    def plain(row):
        cells = [
            np.arange(len(feature.levels)) == value if one_hot else [value]
            for feature, one_hot, value in zip(space.features, is_one_hot, row, strict=True)
        ]
        return walk(trees, np.concatenate(cells).astype(np.float32))

    return ensemble_of(trees, space, inputs), plain


def random_sloped(rng, space, **sizes):
    """Trees and a linear term. At a depth of 1 they are a scorecard."""
    inputs = [ModelInput(levels=feature.levels) for feature in space.features]
    trees = random_trees(rng, [rng.integers(-8, 8, 4) / 4 for _ in inputs], **sizes)
    terms = TreeSum.of(trees, list(map(Column.of, range(len(inputs)))))
    slopes = rng.normal(size=(1, len(inputs))) * (rng.random(len(inputs)) < 0.5)
    return SlopedEnsemble(terms, slopes, inputs, space, 1e-16)
