"""Reads ONNX's three tree operators. The graph around them is the business of `readers`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.ensembles.trees import LEAF, Splits, Trees, Votes, just_below
from optworkers.errors import InputError

# In the order in which `TreeEnsemble` numbers them.
MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")

Attributes = Mapping[str, Any]


def read_tree_operator(operator: str, attributes: Attributes) -> Trees:
    """The operator's sums, before any `post_transform`.

    A classifier whose leaves all vote for one of its two classes has one output.
    """
    attributes = {name.removesuffix("_as_tensor"): value for name, value in attributes.items()}
    try:
        if operator == "TreeEnsemble":
            return _read_indexed(attributes)
        return _read_keyed(attributes, is_classifier=operator == "TreeEnsembleClassifier")
    except (KeyError, IndexError, ValueError) as error:
        raise InputError(f"its {operator} is damaged ({error}). Export it again.") from error


def _read_keyed(attributes: Attributes, is_classifier: bool) -> Trees:
    """The older operators, which name each node by its tree and its number in that tree."""
    prefix = "class" if is_classifier else "target"
    tree = _integers(attributes["nodes_treeids"])
    keys = tree << 32 | _integers(attributes["nodes_nodeids"])
    order = np.argsort(keys, kind="stable")

    def find(trees: Ints, numbers: Ints) -> Ints:
        nodes = order[np.searchsorted(keys[order], trees << 32 | numbers)]
        if (keys[nodes] != trees << 32 | numbers).any():
            raise ValueError("it names a node that it lacks")
        return nodes

    codes = {"LEAF": LEAF} | {f"BRANCH_{mode}": code for code, mode in enumerate(MODES[:MEMBER])}
    modes = np.array([codes[mode] for mode in attributes["nodes_modes"]])
    is_inner = modes != LEAF
    if_true, if_false = np.full((2, len(modes)), LEAF)
    for children, name in (if_true, "nodes_truenodeids"), (if_false, "nodes_falsenodeids"):
        children[is_inner] = find(tree[is_inner], _integers(attributes[name])[is_inner])
    roots = np.sort(np.unique(tree, return_index=True)[1])
    voters = find(*(_integers(attributes[f"{prefix}_{key}"]) for key in ("treeids", "nodeids")))
    outputs = _integers(attributes[f"{prefix}_ids"])
    share = _share(attributes.get("aggregate_function", "SUM"), len(roots))
    base = _floats(attributes.get("base_values", ()))
    if is_classifier:
        labels = attributes.get("classlabels_strings", attributes.get("classlabels_int64s"))
        n_outputs = len(labels)
        if n_outputs == 2 and len(np.unique(outputs)) == 1:
            n_outputs, outputs, base = 1, np.zeros_like(outputs), base[-1:]
    else:
        n_outputs = attributes["n_targets"]
    votes = Votes(voters, outputs, share * _floats(attributes[f"{prefix}_weights"]))
    splits = _splits(attributes, modes, _floats(attributes["nodes_values"]), if_true, if_false)
    return _checked(roots, splits, votes, np.zeros(n_outputs) + (base if len(base) else 0))


def _read_indexed(attributes: Attributes) -> Trees:
    """The operator of opset 5, which lists splits and leaves apart."""
    weights, modes = _floats(attributes["leaf_weights"]), _integers(attributes["nodes_modes"])
    if_true, if_false = (
        _integers(attributes[f"nodes_{side}nodeids"])
        + len(modes) * _integers(attributes[f"nodes_{side}leafs"])
        for side in ("true", "false")
    )
    splits = _splits(attributes, modes, _floats(attributes["nodes_splits"]), if_true, if_false)
    padded: list[Any] = [
        np.append(field, np.full(len(weights), LEAF, field.dtype)) for field in splits[:5]
    ]
    roots = _integers(attributes["tree_roots"])
    share = _share(AGGREGATES[attributes.get("aggregate_function", 1)], len(roots))
    leaves = len(modes) + np.arange(len(weights))
    votes = Votes(leaves, _integers(attributes["leaf_targetids"]), share * weights)
    splits = Splits._make([*padded, splits.categories])
    return _checked(roots, splits, votes, np.zeros(attributes["n_targets"]))


def _splits(
    attributes: Attributes, modes: Ints, values: Floats, if_true: Ints, if_false: Ints
) -> Splits:
    is_swapped = np.isin(modes, (GTE, GT, NEQ))
    empty_is_true = modes == NEQ
    if len(tracks := _integers(attributes.get("nodes_missing_value_tracks_true", ()))):
        empty_is_true |= tracks != 0
    equalities = np.flatnonzero(np.isin(modes, (EQ, NEQ))).tolist()
    categories: dict[int, tuple[float, ...]] = {at: (values[at],) for at in equalities}
    members = _floats(attributes.get("membership_values", ()))
    groups = np.split(members, np.flatnonzero(np.isnan(members)))  # NaN ends each set
    for index, node in enumerate(np.flatnonzero(modes == MEMBER).tolist()):
        categories[node] = tuple(groups[index][~np.isnan(groups[index])].tolist())
    return Splits(
        left=np.where(is_swapped, if_false, if_true),
        right=np.where(is_swapped, if_true, if_false),
        column=_integers(attributes["nodes_featureids"]),
        threshold=np.where(np.isin(modes, (LT, GTE)), just_below(values), values),
        empty_left=empty_is_true != is_swapped,
        categories=categories,
    )


def _checked(roots: Ints, splits: Splits, votes: Votes, base: Floats) -> Trees:
    is_inner = splits.left != LEAF
    nodes = np.concatenate([roots, splits.left[is_inner], splits.right[is_inner]])
    if len(set(map(len, splits[:5]))) > 1 or len(set(map(len, votes))) > 1:
        raise ValueError("its lists differ in length")
    for indices, count in (nodes, len(splits.left)), (votes.output, len(base)):
        if ((indices < 0) | (indices >= count)).any():
            raise ValueError("it names a node or an output that it lacks")
    return Trees(roots, splits, votes, base)


def _share(aggregate: str, n_trees: int) -> float:
    if aggregate not in ("SUM", "AVERAGE"):
        raise InputError(
            f"it takes the {aggregate} of its trees. Use a model that sums or averages them."
        )
    return 1 / n_trees if aggregate == "AVERAGE" else 1.0


def _integers(values: Any) -> Ints:
    return np.asarray(values, np.int64).ravel()


def _floats(values: Any) -> Floats:
    return np.asarray(values, np.float64).ravel()
