"""Trees that treelite has imported from XGBoost, LightGBM or scikit-learn."""

from collections.abc import Callable
from typing import Any

import numpy as np

from optworkers.counterfactual.models.ensembles.trees import LEAF, Splits, Trees, Votes, just_below
from optworkers.counterfactual.models.link import Link
from optworkers.errors import InputError

# By treelite's names for them.
LINKS = {
    **dict.fromkeys(["identity", "identity_multiclass"], Link()),
    **dict.fromkeys(["sigmoid", "multiclass_ova"], Link("sigmoid")),
    **dict.fromkeys(["softmax", "max_index"], Link("softmax")),
    "hinge": Link("knots", knots=((0, 1e-30), (0, 1))),
    "exponential": Link("exp"),
    "logarithm_one_plus_exp": Link("softplus"),
}
# treelite's codes for a kind of node and a comparison.
CATEGORICAL_NODE, LESS_THAN = 2, 2


def link_of(model: Any) -> Link:
    return LINKS[model.get_header_accessor().get_field("postprocessor")]


def treelite_runtime(
    serialized: bytes, dtype: type, raw: bool = False
) -> Callable[[np.ndarray], np.ndarray]:
    import treelite

    model = treelite.Model.deserialize_bytes(serialized)

    def predict(rows: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            given: np.ndarray = np.ascontiguousarray(rows, dtype)
        return treelite.gtil.predict(model, given, nthread=1, pred_margin=raw).reshape(
            len(rows), -1
        )

    return predict


def trees_of(model: Any) -> Trees:
    header = model.get_header_accessor()
    base = np.array(header.get_field("base_scores"), float)
    n_classes = int(header.get_field("num_class").max())
    owners = np.maximum(header.get_field("target_id"), 0) * n_classes
    owners = owners + np.maximum(header.get_field("class_id"), 0)
    accessors = [model.get_tree_accessor(tree) for tree in range(model.num_tree)]
    if not accessors:
        raise InputError("it has no trees. Train it before you save it.")

    def field(name: str) -> Any:
        return np.concatenate([accessor.get_field(name) for accessor in accessors])

    sizes = field("num_nodes").astype(np.int64)
    roots, tree = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    left, right = (field(side).astype(np.int64) for side in ("cleft", "cright"))
    is_leaf = left < 0
    is_swapped, categories = np.zeros(len(left), bool), {}
    if len(nodes := np.flatnonzero(field("node_type") == CATEGORICAL_NODE)):
        is_swapped[nodes] = field("category_list_right_child")[nodes]
        lists = [accessor.get_field("category_list").tolist() for accessor in accessors]
        begin, end = field("category_list_begin"), field("category_list_end")
        categories = {at: tuple(lists[tree[at]][begin[at] : end[at]]) for at in nodes.tolist()}
    left, right = np.where(
        is_leaf, LEAF, roots[tree] + np.where(is_swapped, [right, left], [left, right])
    )
    threshold = field("threshold").astype(float)
    threshold = np.where(field("cmp") == LESS_THAN, just_below(threshold), threshold)
    empty_left = (field("default_left") != 0) != is_swapped
    splits = Splits(
        left, right, field("split_index").astype(np.int64), threshold, empty_left, categories
    )

    leaves = np.flatnonzero(is_leaf)
    if (width := int(header.get_field("leaf_vector_shape").prod())) == 1:
        votes = Votes(leaves, owners[tree[leaves]], field("leaf_value")[leaves].astype(float))
    else:
        lengths = [len(accessor.get_field("leaf_vector")) for accessor in accessors]
        begin = (np.cumsum(lengths) - lengths)[tree] + field("leaf_vector_begin").astype(np.int64)
        values = field("leaf_vector")[begin[leaves, None] + np.arange(width)].astype(float)
        votes = Votes(leaves.repeat(width), np.tile(np.arange(width), len(leaves)), values.ravel())
    if header.get_field("average_tree_output")[0]:
        votes.value[:] /= len(roots) if width > 1 else np.bincount(owners)[votes.output]
    return Trees(roots, splits, votes, base)
