"""XGBoost's JSON and UBJSON: checks them, and reads the facts that treelite leaves out."""

import json
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import softmax

from optworkers.counterfactual.models.boosters import ubjson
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
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.imported import link_of, treelite_runtime, trees_of
from optworkers.counterfactual.models.ensembles.trees import Trees
from optworkers.counterfactual.models.formats import as_text
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.reading import Reading
from optworkers.errors import InputError

Json = dict[str, Any]

SORTS_QUANTILES_SINCE = (3, 4)
MAX_CODE = 2**24  # XGBoost's own limit on a category
NODE_FIELDS = (
    *("left_children", "right_children", "parents", "split_indices", "split_conditions"),
    "default_left",
)
STATISTICS = ("loss_changes", "sum_hessian")


def read_xgboost(content: bytes, hints: Hints) -> Reading:
    from treelite.frontend import from_xgboost_json

    is_binary = content[:1] == b"{" and content[1:2] in ubjson.NUMBERS
    content = content if is_binary else as_text(content).strip().encode()
    document = ubjson.decode(content) if is_binary else json.loads(content)
    learner, written_by = document["learner"], tuple(map(int, document["version"][:2]))
    objective, booster = learner["objective"]["name"], learner["gradient_booster"]
    if (model := booster.get("gbtree", booster).get("model")) is None:
        raise InputError("it holds XGBoost's settings. Write the model with `save_model`.")
    width, n_outputs = _sizes(learner)
    inputs = _inputs(learner, model.pop("cats", {}).get("enc", []), width, hints)
    is_classifier = objective.startswith("multi:" if n_outputs > 1 else "binary:")
    trees: Trees | str
    if booster["name"] == "gblinear":
        require(len(model["weights"]) == (width + 1) * n_outputs, "its weights do not fit")
        rounds, trees = 0, "it is XGBoost's linear booster"
        link = Link(("softmax" if n_outputs > 1 else "sigmoid") if is_classifier else "identity")
    else:
        _check_trees(model, width, n_outputs)
        rounds = _as_plain_sum(learner, model, n_outputs)
        imported = from_xgboost_json(json.dumps(document), allow_unknown_field=True)
        trees = _why_not_a_sum(objective, n_outputs, written_by) or trees_of(imported)
        link = link_of(imported)
    fallback = None if isinstance(trees, str) else imported.serialize_bytes()
    output = booster_output(
        LibraryJudge(partial(_open_runtime, content, written_by, rounds, objective, fallback)),
        trees,
        [Column.of(at, np.float32) for at in range(width)],
        [link] * n_outputs,
        numbered_classes(n_outputs) if is_classifier else (),
        0.5 if objective == "binary:logitraw" else None,  # as XGBClassifier decides
    )
    return Reading(inputs, [output])


def _why_not_a_sum(objective: str, n_outputs: int, written_by: tuple[int, ...]) -> str:
    if n_outputs > 1 and objective == "reg:expectileerror":
        return "XGBoost builds each of its expectiles on the one before"
    is_quantiles = n_outputs > 1 and objective == "reg:quantileerror"
    if is_quantiles and max(written_by, _installed()) >= SORTS_QUANTILES_SINCE:
        return "XGBoost sorts each row's quantiles"
    return ""


def _open_runtime(
    content: bytes, written_by: tuple[int, ...], rounds: int, objective: str, fallback: bytes | None
) -> Predict:
    # An older XGBoost passes over what it does not know, such as the new place of DART's weights.
    if _installed() < written_by:
        if fallback is None:
            version = ".".join(map(str, written_by))
            raise InputError(f"only XGBoost {version} or later can run it. Install that.")
        predict = treelite_runtime(fallback, np.float32, raw=objective == "multi:softmax")
    else:
        import xgboost

        with xgboost.config_context(verbosity=0):
            booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(content))

        def predict(cells: np.ndarray) -> np.ndarray:
            return booster.predict(
                xgboost.DMatrix(cells, nthread=1),
                output_margin=objective == "multi:softmax",
                iteration_range=(0, rounds),
                validate_features=False,
            )

    if objective == "multi:softmax":  # which would give a bare label
        return lambda cells: softmax(predict(cells), axis=1)
    return predict


def _installed() -> tuple[int, ...]:
    if not find_spec("xgboost"):
        return ()
    import xgboost

    return tuple(map(int, xgboost.__version__.split(".")[:2]))


def _sizes(learner: Json) -> tuple[int, int]:
    """The numbers of inputs and of outputs."""
    stated = learner["learner_model_param"]
    width, n_classes = int(stated["num_feature"]), int(stated["num_class"])
    n_targets = int(stated.get("num_target", 1))
    n_outputs = max(n_classes, 1) * n_targets
    check_sizes(width, n_outputs)
    require(n_classes >= 0, "its number of classes is negative")
    require(np.size(json.loads(stated["base_score"])) in (1, n_outputs), "its intercepts are amiss")
    of_objective = learner["objective"].get("softmax_multiclass_param", stated)["num_class"]
    require(int(of_objective) == n_classes, "its numbers of classes differ")
    for key in "feature_names", "feature_types":
        require(len(learner.get(key, ())) in (0, width), f"its {key} do not fit its inputs")
    return width, n_outputs


def _check_trees(model: Json, width: int, n_outputs: int) -> None:
    trees, stated = model["trees"], model["gbtree_model_param"]
    if not trees:
        raise InputError("it has no trees. Train it before you save it.")
    ends = model.get("iteration_indptr", [0, len(trees)])
    require(int(stated["num_trees"]) == len(trees) == len(model["tree_info"]), "it lacks a tree")
    require([tree["id"] for tree in trees] == list(range(len(trees))), "its trees are misnumbered")
    require(are_within(model["tree_info"], n_outputs), "a tree adds to an output that it lacks")
    require(ends == sorted(ends) and (ends[0], ends[-1]) == (0, len(trees)), "its rounds are amiss")
    require(0 < int(stated.get("num_parallel_tree", 1)) <= len(trees), "its rounds are amiss")
    require(len({tree["tree_param"]["size_leaf_vector"] for tree in trees}) == 1, "it mixes leaves")
    for tree in trees:
        _check_tree(tree, width, n_outputs)
    sizes = np.array([len(tree["parents"]) for tree in trees])
    left, right, parents, tested = (
        np.concatenate([tree[key] for tree in trees]).astype(np.int64) for key in NODE_FIELDS[:4]
    )
    inner = np.flatnonzero(left != -1)
    check_children(sizes, inner, np.stack([left[inner], right[inner]]))
    require((right[inner] == left[inner] + 1).all(), "a split's two nodes are not neighbours")
    require(are_within(tested[inner], width), "a split tests an input that it lacks")
    parents[np.cumsum(sizes) - sizes] = 0
    require(are_within(parents, np.repeat(sizes, sizes)), "a node's parent is not in its tree")


def _check_tree(tree: Json, width: int, n_outputs: int) -> None:
    stated = tree["tree_param"]
    count, leaf_size = int(stated["num_nodes"]), int(stated["size_leaf_vector"])
    # Older versions write no kinds of split, and no statistics beside leaves that are vectors.
    has_statistics = leaf_size <= 1 or not tree.keys().isdisjoint(STATISTICS)
    keys = *NODE_FIELDS, *STATISTICS * has_statistics, *tree.keys() & {"split_type"}
    lengths = {len(tree[key]) for key in keys}
    require(count > 0 and lengths == {count}, "a tree's lists differ in length")
    require(int(stated["num_feature"]) == width, "its numbers of inputs differ")
    require(leaf_size in (0, 1, n_outputs), "its leaves do not fit its outputs")
    if leaf_size > 1:  # `right_children` then numbers the leaves
        leaves = np.compress(np.equal(tree["left_children"], -1), tree["right_children"])
        if "leaf_weights" in tree:
            require(are_within(leaves, len(tree["leaf_weights"]) // leaf_size), "it lacks a leaf")
    require(len(tree["base_weights"]) >= count * max(leaf_size, 1), "a tree lacks some weights")
    kinds, codes = tree.get("split_type", ()), tree.get("categories", ())
    nodes, starts, sizes = (tree.get(f"categories_{k}", []) for k in ("nodes", "segments", "sizes"))
    if nodes or starts or sizes or codes or any(kinds):
        is_listed = nodes == np.flatnonzero(kinds).tolist() and are_within(kinds, 2)
        is_packed = [*starts, len(codes)] == np.cumsum([0, *sizes]).tolist()
        is_sound = len(sizes) == len(nodes) and are_within(sizes, MAX_CODE, 1)
        require(is_listed and is_packed and is_sound, "a split's categories are amiss")
        require(are_within(codes, MAX_CODE), "a category's code is out of range")


def _as_plain_sum(learner: Json, model: Json, n_outputs: int) -> int:
    """Leave only trees that are added up as they are. Returns how many rounds XGBoost sees in them.

    The rounds after the best one of early stopping go, and DART's weights move into the leaves.
    """
    trees, stated = model["trees"], model["gbtree_model_param"]
    booster, attributes = learner["gradient_booster"], learner.get("attributes", {})
    per_round = n_outputs * int(stated.get("num_parallel_tree", 1))
    ends = model.pop("iteration_indptr", None) or range(0, len(trees) + 1, per_round)
    rounds = int(attributes.get("best_iteration", len(ends) - 2)) + 1
    if "num_parallel_tree" not in stated:  # before 1.6, only this tells a forest from one tree
        rounds = int(attributes.get("best_ntree_limit", rounds))
    require(rounds > 0, "its best round is negative")
    rounds = min(rounds, len(ends) - 1)
    if weights := model.pop("weight_drop", None) or booster.get("weight_drop"):
        require(len(weights) == len(trees), "it lacks the weight of a tree")
        for tree, weight in zip(trees, weights, strict=True):
            _scale_leaves(tree, weight)
    del trees[ends[rounds] :], model["tree_info"][ends[rounds] :]
    stated["num_trees"] = str(len(trees))
    learner["gradient_booster"] = {"name": "gbtree", "model": model}
    if learner["objective"]["name"] == "reg:expectileerror":  # which treelite does not know
        learner["objective"] = {"name": "reg:squarederror"}
    return rounds


def _scale_leaves(tree: Json, weight: float) -> None:
    factors = np.where(np.equal(tree["left_children"], -1), weight, 1.0)
    tree["split_conditions"] = (factors * tree["split_conditions"]).tolist()
    for key in tree.keys() & {"base_weights", "leaf_weights"}:  # where vectors are kept
        tree[key] = np.multiply(tree[key], weight).tolist()


def _inputs(
    learner: Json, encodings: list[Json], width: int, hints: Hints
) -> tuple[ModelInput, ...]:
    names = learner.get("feature_names") or [None] * width
    kinds = learner.get("feature_types") or [None] * width
    inputs = []
    for name, kind, encoding in zip(names, kinds, encodings or [{}] * width, strict=True):
        own = ModelInput(name and str(name), accepts_empty=True)
        if kind != "c":
            inputs.append(own)
        elif levels := _stored_levels(encoding) or tuple(hints.levels.get(name, ())):
            inputs.append(own._replace(levels=levels, is_pandas_category=True))
        elif name is None or name in hints.plain:
            inputs.append(own._replace(integer=True))
        else:
            raise InputError(
                f"it takes {name!r} as a category, but does not say which level has which code. "
                f"Under [feature.{name}], list its `levels` in the order of pandas' "
                "`.cat.categories` in training, or set `integer = true` if the column holds the "
                "codes themselves."
            )
    return tuple(inputs)


def _stored_levels(encoding: Json) -> tuple[str, ...]:
    if "offsets" not in encoding:
        return tuple(map(str, encoding.get("values", ())))
    text = bytes(value % 256 for value in encoding["values"])
    if not text.isascii():  # XGBoost stores such names cut short
        return ()
    return tuple(text[start:end].decode() for start, end in pairwise(encoding["offsets"]))
