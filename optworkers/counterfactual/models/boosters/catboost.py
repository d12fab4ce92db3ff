"""CatBoost's models, through CatBoost itself: it opens the file and lists the trees as JSON."""

import json
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from optworkers.counterfactual.models.boosters.booster import (
    Hints,
    LibraryJudge,
    Predict,
    booster_output,
)
from optworkers.counterfactual.models.boosters.checks import require
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.trees import LEAF, Nodes, Trees
from optworkers.counterfactual.models.formats import as_text
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.reading import Reading
from optworkers.errors import InputError

Json = dict[str, Any]

LOG_LINK_LOSSES = ("Poisson", "Tweedie")
THRESHOLD_KEY = "binclass_probability_threshold"
# CatBoost can crash, loop or allocate without end on a damaged file, so a child tries it first.
TRIAL = """
import contextlib, resource, sys, catboost
path, form, size = sys.argv[1:]
limits = {"CPU": 20 + int(size) // 10**6, "DATA": 2**32 + 200 * int(size), "CORE": 0}
for name, limit in limits.items():
    with contextlib.suppress(ValueError):  # the user's own limit is lower
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
model = catboost.CatBoost().load_model(path, form)
texts = model.get_cat_feature_indices() + model.get_text_feature_indices()
for number in -1e38, 1e38:
    row = ["" if at in texts else number for at in range(len(model.feature_names_))]
    model.predict([row], thread_count=1)
if not texts:  # nested trees can hold no stray link
    model.save_model(path, "json")
    model = catboost.CatBoost().load_model(path, "json")
model.save_model(path)
"""


def read_catboost(content: bytes, hints: Hints) -> Reading:
    if not find_spec("catboost"):
        raise InputError("only CatBoost can open its file. Install it with: pip install catboost")
    form = "cbm" if content.startswith(b"CBM1") else "json"
    with TemporaryDirectory() as folder:
        path = Path(folder, "model")
        path.write_bytes(content if form == "cbm" else as_text(content).encode())
        command = [sys.executable, "-P", "-c", TRIAL, str(path), form, str(len(content))]
        trial = subprocess.run(command, capture_output=True, text=True, errors="replace")
        cause = trial.stderr.strip().rpartition("\n")[2].rpartition(": ")[2]
        require(trial.returncode == 0, cause if trial.returncode > 0 else "CatBoost crashes on it")
        content = path.read_bytes()
    model = _load(content)
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise InputError("it takes free text or embeddings, which no job can hold.")
    return catboost_reading(model, hints)


def catboost_reading(model: Any, hints: Hints) -> Reading:
    """A fitted object, as its `predict_proba` predicts, or else its `predict`."""
    names, categories = model.feature_names_, model.get_cat_feature_indices()
    is_named = not all(map(str.isdecimal, names))  # it numbers the columns of an array
    inputs = [ModelInput(name if is_named else None, accepts_empty=True) for name in names]
    for at in categories:
        inputs[at] = ModelInput(inputs[at].name, _levels(names[at], hints))
    n_outputs, stored = np.size(model.get_scale_and_bias()[1]), dict(model.get_metadata())
    loss, classes, threshold = _loss(stored), [], None
    links = [Link()] * n_outputs
    if hasattr(model, "predict_proba"):
        is_joint = n_outputs > 1 and loss in ("MultiClass", "")  # as CatBoost takes a lost name
        links = [Link("softmax" if is_joint else "sigmoid")] * n_outputs
        if not loss.startswith(("MultiLog", "MultiCross")):  # these have a sum for each label
            classes = list(map(str, model.classes_))
        if n_outputs == 1 and THRESHOLD_KEY in stored:
            threshold = _threshold(stored)
    elif type(model).__name__ != "CatBoost":  # which always gives the raw sums
        # A regressor takes its link from its options, and one that was loaded may have none.
        options = model.get_params()
        loss = str(options.get("objective", options.get("loss_function")))
        links = [Link("exp")] if loss.startswith(LOG_LINK_LOSSES) else links
        if loss == "RMSEWithUncertainty":  # a variance, from the logarithm of its root
            links[1] = Link("identity", 2).then(Link("exp"))
    trees = "CatBoost encodes its `cat_features` itself" if categories else _trees(model)
    texts = {at: np.array(inputs[at].levels, object) for at in categories}
    columns = [Column.of(at, np.float32) for at in range(len(names))]
    judge = LibraryJudge(partial(_open_runtime, model), texts)
    return Reading((*inputs,), [booster_output(judge, trees, columns, links, classes, threshold)])


def restore_link(proto: Any) -> None:
    """CatBoost's ONNX export leaves a log link and a threshold out, but for its metadata."""
    stored, graph = {entry.key: entry.value for entry in proto.metadata_props}, proto.graph
    try:
        if THRESHOLD_KEY in stored:
            proto.metadata_props.add(key="threshold", value=repr(_threshold(stored)))
        is_raw = _loss(stored) in LOG_LINK_LOSSES and graph.node[-1].output == ["predictions"]
    except (ValueError, AttributeError, LookupError) as error:
        raise InputError("CatBoost's metadata in it is damaged. Export it again.") from error
    if is_raw and graph.node[-1].op_type == "TreeEnsembleRegressor":
        output, graph.node[-1].output[0] = graph.node[-1].output[0], "raw sum"
        graph.node.add(op_type="Exp", input=["raw sum"], output=[output])


def _loss(metadata: Mapping[str, str]) -> str:
    return json.loads(metadata.get("params") or "{}").get("loss_function", {}).get("type", "")


def _threshold(metadata: Mapping[str, str]) -> float:
    """The least probability that gives the second class."""
    return float(np.nextafter(float(metadata[THRESHOLD_KEY]), 1))


def _levels(name: str, hints: Hints) -> tuple[str, ...]:
    if levels := hints.levels.get(name) or hints.seen(name):
        return tuple(levels)
    raise InputError(
        f"it takes {name!r} as a category, and CatBoost stores no levels. List its `levels` under "
        f"[feature.{name}]."
    )


def _load(content: bytes) -> Any:
    import catboost

    plain = catboost.CatBoost().load_model(blob=content)
    if len(plain.classes_):
        return catboost.CatBoostClassifier().load_model(blob=content)
    loss = _loss(dict(plain.get_metadata()))
    return catboost.CatBoostRegressor(loss_function=loss).load_model(blob=content)


def _open_runtime(model: Any) -> Predict:
    predict = partial(getattr(model, "predict_proba", model.predict), thread_count=1)
    if np.size(model.get_scale_and_bias()[1]) == 1 and len(model.classes_):
        return lambda rows: predict(rows)[:, 1]
    return predict


def catboost_file(model: Any, form: str) -> bytes:
    with TemporaryDirectory() as folder:  # CatBoost writes only to a path
        model.save_model(str(path := Path(folder, "model")), format=form)
        return path.read_bytes()


def _trees(model: Any) -> Trees:
    document = json.loads(catboost_file(model, "json"))
    features, (scale, bias) = document["features_info"], document["scale_and_bias"]
    empty_left = [x["nan_value_treatment"] != "AsTrue" for x in features["float_features"]]
    parts = [
        *map(_symmetric, document.get("oblivious_trees", ())),
        *map(_nested, document.get("trees", ())),
    ]
    trees = Trees.of_nodes(parts, np.array(bias, float, ndmin=1))
    splits = trees.splits
    splits.threshold[:] = splits.threshold.astype(np.float32)
    splits.empty_left[:] = np.take(empty_left, splits.column)
    trees.votes.value[:] *= scale
    return trees


def _symmetric(tree: Json) -> Nodes:
    """All nodes of a level share one split. The last gives the highest bit of a leaf's number."""
    splits = (tree["splits"] or [])[::-1]
    n_leaves, widths = 2 ** len(splits), 2 ** np.arange(len(splits) + 1)
    left = np.append(2 * np.arange(n_leaves - 1) + 1, np.full(n_leaves, LEAF))
    feature, border = (
        np.repeat([*(split[key] for split in splits), 0], widths)
        for key in ("float_feature_index", "border")
    )
    return Nodes(left, feature, border, np.reshape(tree["leaf_values"], (n_leaves, -1)))


def _nested(root: Json) -> Nodes:
    """A tree of `Depthwise` and `Lossguide`."""
    nodes, left = [root], []
    for node in nodes:
        left.append(len(nodes) if "split" in node else LEAF)
        nodes += [node["left"], node["right"]] if "split" in node else []
    feature, border = (
        np.array([node.get("split", {}).get(key, 0) for node in nodes])
        for key in ("float_feature_index", "border")
    )
    values = [node["value"] for node in nodes if "split" not in node]
    return Nodes(np.array(left), feature, border, np.reshape(values, (len(values), -1)))
