"""LightGBM's text: checks it, and reads the facts that treelite leaves out."""

import json
import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.boosters.booster import (
    Hints,
    LibraryJudge,
    Predict,
    booster_output,
    numbered_classes,
)
from optworkers.counterfactual.models.boosters.checks import (
    are_within,
    check_children,
    check_sizes,
    require,
)
from optworkers.counterfactual.models.boosters.lightgbm_levels import read_levels
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.imported import link_of, treelite_runtime, trees_of
from optworkers.counterfactual.models.ensembles.trees import Trees, just_below
from optworkers.counterfactual.models.formats import as_text
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.reading import Reading
from optworkers.errors import InputError

Fields = dict[str, str]
Tree = dict[str, np.ndarray]

# Two bits of LightGBM's `decision_type` say what a split takes for a missing value.
MISSING_BITS, ZERO_IS_MISSING, NAN_IS_MISSING, IS_CATEGORICAL = 12, 4, 8, 1
# LightGBM reads numbers up to this size as zero.
ZERO = float(np.float32(1e-35))
# The fields of a tree that decide its prediction, with the type of their numbers.
SPLIT_FIELDS = {"left_child": int, "right_child": int, "split_feature": int, "decision_type": int}
TREE_FIELDS = SPLIT_FIELDS | {
    **dict.fromkeys(["num_leaves", "num_cat", "cat_boundaries", "cat_threshold"], int),
    **dict.fromkeys(["is_linear", "num_features", "leaf_features"], int),
    **dict.fromkeys(["threshold", "leaf_value", "leaf_const", "leaf_coeff"], float),
}


def read_lightgbm(content: bytes, hints: Hints) -> Reading:
    text = re.sub(r"[ \t]*\r\n?|[ \t]+\n", "\n", as_text(content))
    body, end, rest = text.partition("\nend of trees")
    require(end, "it ends before its last tree")
    header, *blocks = map(_fields, body.split("\nTree="))
    if not blocks:
        raise InputError("it has no trees. Train it before you save it.")
    names, infos = header["feature_names"].split(" "), header["feature_infos"].split(" ")
    n_outputs, objective = int(header["num_tree_per_iteration"]), header.get("objective", "custom")
    _check_header(header, len(names), n_outputs, len(blocks))
    tree_numbers = [_checked_tree(block, len(names)) for block in blocks]
    splits = {key: np.concatenate([each[key] for each in tree_numbers]) for key in SPLIT_FIELDS}
    _check_splits(splits, np.array([len(each["leaf_value"]) for each in tree_numbers]), len(names))
    takes_zero = _takes_zero_for_missing(splits["decision_type"])
    zero_is_empty = np.unique(splits["split_feature"][takes_zero])

    is_classifier = objective.startswith(("binary", "multiclass"))
    trees, link, fallback = _sum_of_trees(header, tree_numbers)
    levels, codes = read_levels(rest, names, infos, hints)
    columns = [Column.of(at) for at in range(len(names))]
    for at, own in codes.items():
        columns[at] = columns[at].looked_up(own)
    for at in zero_is_empty:
        columns[at] = columns[at].blanking(-ZERO, ZERO)
    is_named = names != [f"Column_{at}" for at in range(len(names))]
    inputs = [ModelInput(name if is_named else None, accepts_empty=True) for name in names]
    for at, known in levels.items():
        inputs[at] = inputs[at]._replace(levels=known, is_pandas_category=at not in codes)
    stored = tuple(map(str, json.loads(header.get("class_names", "[]"))))
    classes = (stored or numbered_classes(n_outputs)) if is_classifier else ()
    require(len(classes) in (0, max(n_outputs, 2)), "its classes do not fit its trees")
    runtime = partial(_open_runtime, header, tree_numbers, fallback, zero_is_empty)
    output = booster_output(
        LibraryJudge(runtime, codes), trees, columns, [link] * n_outputs, classes
    )
    return Reading(tuple(inputs), [output])


def _sum_of_trees(header: Fields, trees: list[Tree]) -> tuple[Trees | str, Link, bytes | None]:
    """The trees or why it has none, their link, and what treelite can run in LightGBM's place."""
    objective, is_linear = header.get("objective", ""), any(x["is_linear"].any() for x in trees)
    # treelite ignores that zero may be missing, so zeros are passed to it as NaN.
    plain = [_with_nan_for_zero(tree) | {"is_linear": np.zeros(1, int)} for tree in trees]
    imported = _load_in_treelite(_plain_text(header, plain))
    fallback = None if is_linear else imported.serialize_bytes()
    if objective.endswith("sqrt"):
        return "LightGBM squares its sum under `reg_sqrt`", Link(), fallback
    slope = re.search(r"sigmoid:(\S+)", objective)
    link = Link("identity", float(slope[1] if slope else 1)).then(link_of(imported))
    if is_linear:
        return "its leaves are linear models", link, fallback
    return _as_lightgbm_compares(trees_of(imported)), link, fallback


def _open_runtime(
    header: Fields, trees: list[Tree], fallback: bytes | None, zero_is_empty: Ints
) -> Predict:
    if find_spec("lightgbm"):
        import lightgbm

        booster = lightgbm.Booster(model_str=_plain_text(header, trees))
        return partial(booster.predict, num_threads=1)
    if fallback is None:
        raise InputError("only LightGBM can run its linear leaves. Install that.")
    predict = treelite_runtime(fallback, np.float64)

    def predict_with_zeros(cells: Floats) -> Floats:
        zeros = np.zeros(cells.shape[1])
        zeros[zero_is_empty] = np.nan
        return predict(np.where(np.abs(cells) <= ZERO, zeros, cells))

    return predict_with_zeros


def _fields(block: str) -> Fields:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _check_header(header: Fields, width: int, n_outputs: int, n_trees: int) -> None:
    stated = int(header["max_feature_idx"]) + 1, len(header["feature_infos"].split(" "))
    require(stated == (width, width), "its numbers of inputs differ")
    check_sizes(width, n_outputs)
    sizes = header.get("tree_sizes")
    require(
        n_trees % n_outputs == 0 and (not sizes or len(sizes.split()) == n_trees), "it lacks a tree"
    )
    objective = re.fullmatch(
        r"(multiclass\w* num_class:(\d+)|(?!multiclass)\w+)( sqrt| sigmoid:\d[\d.e+-]*)?",
        header.get("objective", "custom"),
    )
    require(objective, "its objective is amiss")
    n_classes = int((objective and objective[2]) or (n_outputs if _is_custom(header) else 1))
    require(int(header["num_class"]) == n_outputs == n_classes, "its numbers of classes differ")


def _is_custom(header: Fields) -> bool:
    return header.get("objective", "custom") == "custom"


def _checked_tree(block: Fields, width: int) -> Tree:
    tree = {key: np.array(block.get(key, "").split(), kind) for key, kind in TREE_FIELDS.items()}
    (n_leaves,), (n_sets,) = tree["num_leaves"], tree["num_cat"]
    lengths = {len(tree[key]) + 1 for key in [*SPLIT_FIELDS, "threshold"]}
    require(lengths == {n_leaves} == {len(tree["leaf_value"])}, "a tree's lists differ in length")
    require(not np.isnan(tree["threshold"]).any(), "a threshold is NaN")
    sets = tree["threshold"][tree["decision_type"] & IS_CATEGORICAL != 0]
    ends = tree["cat_boundaries"]
    if n_sets or len(sets):
        is_packed = len(ends) == n_sets + 1 and ends[0] == 0 and (np.diff(ends) > 0).all()
        is_whole = is_packed and ends[-1] == len(tree["cat_threshold"])
        fits = ((sets >= 0) & (sets < n_sets)).all() and are_within(tree["cat_threshold"], 2**32)
        require(is_whole and fits, "a split's categories are amiss")
    if tree["is_linear"].any():
        counts, used = tree["num_features"], tree["leaf_features"]
        fits = len(counts) == len(tree["leaf_const"]) == n_leaves and are_within(counts, width + 1)
        fits = fits and counts.sum() == len(used) == len(tree["leaf_coeff"])
        require(fits and are_within(used, width), "a linear leaf is amiss")
    return tree


def _check_splits(splits: dict[str, Ints], n_leaves: Ints, width: int) -> None:
    """A negative child is a leaf. Here the leaves are counted after their tree's splits."""
    sizes, tree = 2 * n_leaves - 1, np.repeat(np.arange(len(n_leaves)), n_leaves - 1)
    children, n_splits = np.stack([splits["left_child"], splits["right_child"]]), n_leaves[tree] - 1
    require((children < n_splits).all(), "a split leads to a node that its tree lacks")
    inner = np.arange(len(tree)) + (np.cumsum(n_leaves) - n_leaves)[tree]
    check_children(sizes, inner, np.where(children < 0, n_splits + ~children, children))
    require(are_within(splits["split_feature"], width), "a split tests an input that it lacks")
    require(are_within(splits["decision_type"], MISSING_BITS), "a split is of an unknown kind")


def _plain_text(header: Fields, trees: list[Tree]) -> str:
    """Only what was checked. Names and the lines after the trees would be taken for fields."""
    inputs = range(int(header["max_feature_idx"]) + 1)
    lines = [
        "tree\nversion=v4\nlabel_index=0",
        *(f"{key}={int(header[key])}" for key in ("num_class", "num_tree_per_iteration")),
        f"max_feature_idx={inputs[-1]}",
        *["average_output"] * ("average_output" in header),
        *([] if _is_custom(header) else [f"objective={header['objective']}"]),
        "feature_names=" + " ".join(f"x{at}" for at in inputs),
        "feature_infos=" + " ".join("none" for _ in inputs),
    ]
    for at, tree in enumerate(trees):
        lines.append(f"\nTree={at}")
        for key, values in tree.items():
            if len(values) or key.startswith("leaf_") or key in (*SPLIT_FIELDS, "threshold"):
                lines.append(f"{key}={' '.join(map(repr, values.tolist()))}")
    return "\n".join([*lines, "\nend of trees\n"])


def _load_in_treelite(text: str) -> Any:
    from treelite.frontend import load_lightgbm_model

    with TemporaryDirectory() as folder:
        (path := Path(folder, "model.txt")).write_text(text)
        return load_lightgbm_model(path)


def _takes_zero_for_missing(kinds: Ints) -> np.ndarray:
    return kinds & (MISSING_BITS | IS_CATEGORICAL) == ZERO_IS_MISSING


def _with_nan_for_zero(tree: Tree) -> Tree:
    shift = (NAN_IS_MISSING - ZERO_IS_MISSING) * _takes_zero_for_missing(tree["decision_type"])
    return tree | {"decision_type": tree["decision_type"] + shift}


def _as_lightgbm_compares(trees: Trees) -> Trees:
    """Every number that it reads as zero goes where zero goes."""
    thresholds = trees.splits.threshold
    is_near = np.abs(thresholds) <= ZERO
    thresholds[is_near] = np.where(thresholds[is_near] < 0, just_below(np.array(-ZERO)), ZERO)
    return trees
