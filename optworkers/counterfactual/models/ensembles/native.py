"""XGBoost and LightGBM models, read and run by treelite, so that neither need be installed."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.boosters import read_lightgbm, read_xgboost
from optworkers.counterfactual.models.ensembles.trees import (
    LEAF,
    Splits,
    Trees,
    TreeSum,
    Votes,
    just_below,
)
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.reading import Judge, Output, Reading, Unit
from optworkers.counterfactual.models.structure import Structure
from optworkers.errors import InputError

READERS = {".json": read_xgboost, ".txt": read_lightgbm}

# By treelite's names for them.
LINKS = {
    **dict.fromkeys(["identity", "identity_multiclass"], Link()),
    **dict.fromkeys(["sigmoid", "multiclass_ova"], Link("sigmoid")),
    **dict.fromkeys(["softmax", "max_index"], Link("softmax")),
    "hinge": Link("knots", knots=((0, 1e-30), (0, 1))),
    "exponential": Link("exp"),
    "logarithm_one_plus_exp": Link("softplus"),
}
UNITS: dict[str, Unit] = dict.fromkeys(["sigmoid", "softmax", "knots"], "probability")
# treelite's codes for tasks, nodes and comparisons.
BINARY_TASK, MULTICLASS_TASK, CATEGORICAL_NODE, LESS_THAN = 0, 2, 2, 2
# LightGBM reads numbers up to this size as zero.
LIGHTGBM_ZERO = float(np.float32(1e-35))


@dataclass(frozen=True, eq=False)
class TreeliteJudge(Judge):
    serialized: bytes
    columns: list[Column]
    link: Link
    is_binary: bool

    def predict(self, cells: Floats) -> Floats:
        import treelite

        seen = [column(own) for column, own in zip(self.columns, cells.T, strict=True)]
        model = treelite.Model.deserialize_bytes(self.serialized)
        sums = treelite.gtil.predict(model, np.column_stack(seen), nthread=1, pred_margin=True)
        scores = sums.reshape(len(cells), -1).astype(float)
        is_joint = self.link.curve == "softmax"
        outputs = softmax(scores, axis=1) if is_joint else self.link.to_output(scores)
        outputs = outputs.astype(sums.dtype).astype(float)
        return np.hstack([1 - outputs, outputs]) if self.is_binary else outputs


def read_native(content: bytes, suffix: str) -> Reading:
    from treelite import TreeliteError

    try:
        booster = READERS[suffix](content)
        trees = trees_of(booster.model)
    except InputError:
        raise
    except (TreeliteError, ValueError, LookupError, TypeError, RecursionError) as error:
        cause = re.sub(r"^\[[\d:]+\] \S+ ", "", str(error).partition("\n")[0])[:300]
        raise InputError(f"it cannot be read ({cause}). Save the model again.") from error
    header = booster.model.get_header_accessor()
    if (link := LINKS.get(name := header.get_field("postprocessor"))) is None:
        raise InputError(f"its link, {name}, is not supported. Train it without one.")
    link = Link("identity", booster.slope).then(link)
    precision = np.dtype(booster.model.input_type)
    # A category whose levels are not stored is a whole number, which its splits look up.
    looked_up = set(trees.splits.column[list(trees.splits.categories)].tolist())
    inputs = tuple(
        each._replace(
            integer=at in looked_up and not each.levels,
            is_pandas_category=bool(each.levels) and at not in booster.codes,
        )
        for at, each in enumerate(booster.inputs)
    )
    columns = [Column.of(at, precision) for at in range(len(inputs))]
    for at, codes in booster.codes.items():
        columns[at] = columns[at].looked_up(codes)
    for at in booster.zero_is_empty:
        columns[at] = columns[at].blanking(-LIGHTGBM_ZERO, LIGHTGBM_ZERO)
    width, classes, unit = trees.n_outputs, booster.classes, UNITS.get(link.curve, "value")
    task = header.get_field("task_type")[0]
    if task in (BINARY_TASK, MULTICLASS_TASK) and header.get_field("num_target")[0] == 1:
        classes = classes or tuple(map(str, range(max(width, 2))))
        unit = "logit" if unit == "value" or name == "multiclass_ova" else unit
    elif width > 1:
        unit = "value"
    roundoff = float(np.finfo(precision).eps) / 2
    structure = Structure(TreeSum.of(trees, columns), (link,) * width, roundoff)
    is_binary = width == 1 and bool(classes) and unit == "probability"
    judge = TreeliteJudge(booster.model.serialize_bytes(), columns, link, is_binary)
    output = Output(judge, "output", width + is_binary, unit, structure, classes, None, is_binary)
    return Reading(inputs, [output])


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
    if (np.maximum(left, right) >= sizes[tree]).any() or (right[~is_leaf] < 0).any():
        raise ValueError("it names a node that it lacks")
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
