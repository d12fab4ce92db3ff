"""Hands XGBoost's and LightGBM's files to treelite, and reads the facts that it leaves out."""

import json
import re
from itertools import pairwise
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from optworkers.counterfactual.models.ensembles import ubjson
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.errors import InputError

# Two bits of LightGBM's `decision_type` say what a split takes for a missing value.
MISSING_BITS, ZERO_IS_MISSING, NAN_IS_MISSING, IS_CATEGORICAL = 12, 4, 8, 1


class Booster(NamedTuple):
    library: str
    model: Any  # treelite's
    inputs: tuple[ModelInput, ...]
    codes: dict[int, list[int]]  # of categories whose levels do not count from 0
    zero_is_empty: frozenset[int] = frozenset()
    classes: tuple[str, ...] = ()
    slope: float = 1.0  # of the sigmoid


def read_xgboost(content: bytes) -> Booster:
    from treelite.frontend import from_xgboost_json

    is_binary = content[:1] == b"{" and content[1:2] in ubjson.NUMBERS
    document = ubjson.decode(content) if is_binary else json.loads(content)
    if not isinstance(document, dict) or "learner" not in document:
        raise InputError(
            "it is not a saved XGBoost model. Write it with `save_model`, not `dump_model`; "
            "export CatBoost to ONNX, and LightGBM with `save_model` to a .txt file."
        )
    learner = document["learner"]
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise InputError("it is XGBoost's linear booster. Export it to ONNX, or train trees.")
    model = booster.get("gbtree", booster)["model"]
    encodings = model.pop("cats", {}).get("enc", [])
    best = learner.get("attributes", {}).get("best_iteration")
    if best is not None:
        _keep_rounds(learner, model, int(best) + 1)
    width = int(learner["learner_model_param"]["num_feature"])
    names = learner.get("feature_names") or [None] * width
    levels = [_xgboost_levels(name, e) for name, e in zip(names, encodings, strict=False)]
    levels += [()] * (width - len(levels))
    inputs = (ModelInput(*each, accepts_empty=True) for each in zip(names, levels, strict=True))
    text = json.dumps(document) if is_binary or encodings or best is not None else content
    return Booster("XGBoost", from_xgboost_json(text, allow_unknown_field=True), tuple(inputs), {})


def _keep_rounds(learner: dict[str, Any], model: dict[str, Any], rounds: int) -> None:
    """Drop the trees that were grown after the best round of early stopping."""
    if ends := model.get("iteration_indptr"):
        del ends[rounds + 1 :]
        count = ends[-1]
    else:
        n_classes = max(int(learner["learner_model_param"]["num_class"]), 1)
        count = rounds * n_classes * int(model["gbtree_model_param"].get("num_parallel_tree", 1))
    for trees in model["trees"], model["tree_info"], learner["gradient_booster"].get("weight_drop"):
        del (trees or [])[count:]
    model["gbtree_model_param"]["num_trees"] = str(len(model["trees"]))


def _xgboost_levels(name: str | None, encoding: dict[str, Any]) -> tuple[str, ...]:
    if "offsets" not in encoding:
        return tuple(map(str, encoding["values"]))
    text, ends = bytes(value % 256 for value in encoding["values"]), encoding["offsets"]
    if not text.isascii():
        raise InputError(
            f"the levels of {name!r} have letters outside ASCII, and XGBoost stores such names cut "
            "short. Rename the levels or number them, and train it again."
        )
    return tuple(text[start:end].decode() for start, end in pairwise(ends))


def read_lightgbm(content: bytes) -> Booster:
    from treelite.frontend import load_lightgbm_model

    text = content.decode("utf-8-sig").replace("\r\n", "\n")
    if not text.startswith("tree\n"):
        raise InputError("it is not a saved LightGBM model. Write it with `booster.save_model`.")
    if "\nend of trees" not in text:
        raise ValueError("it ends before its last tree")
    if "\nis_linear=1" in text:
        raise InputError("its leaves are linear models. Train it without `linear_tree`.")
    header = dict(re.findall(r"^(\w+)=(.*)$", text.partition("\nTree=")[0], re.MULTILINE))
    split_features, kinds = (
        " ".join(re.findall(rf"^{key}=(.*)$", text, re.MULTILINE)).split()
        for key in ("split_feature", "decision_type")
    )
    tests = {(int(at), int(kind)) for at, kind in set(zip(split_features, kinds, strict=True))}
    zero_is_empty = frozenset(at for at, kind in tests if _takes_zero_for_missing(kind))
    if zero_is_empty:  # treelite ignores that, so zeros are passed to it as NaN
        text = re.sub(r"(?<=\ndecision_type=).*", _with_nan_for_zero, text)
    with TemporaryDirectory() as folder:
        (path := Path(folder, "model.txt")).write_bytes(text.encode())
        model = load_lightgbm_model(path)
    names = header["feature_names"].split(" ")
    is_named = names != [f"Column_{at}" for at in range(len(names))]
    levels, codes = _lightgbm_levels(text, header["feature_infos"].split(" "))
    inputs = tuple(
        ModelInput(name if is_named else None, levels.get(at, ()), accepts_empty=True)
        for at, name in enumerate(names)
    )
    classes = tuple(map(str, json.loads(header.get("class_names", "[]"))))
    slope = re.search(r"sigmoid:(\S+)", header.get("objective", ""))
    return Booster(
        "LightGBM", model, inputs, codes, zero_is_empty, classes, float(slope[1] if slope else 1)
    )


def _takes_zero_for_missing(kind: int) -> bool:
    return kind & (MISSING_BITS | IS_CATEGORICAL) == ZERO_IS_MISSING


def _with_nan_for_zero(line: re.Match[str]) -> str:
    shift = NAN_IS_MISSING - ZERO_IS_MISSING
    return " ".join(str(k + shift * _takes_zero_for_missing(k)) for k in map(int, line[0].split()))


def _lightgbm_levels(
    text: str, infos: list[str]
) -> tuple[dict[int, tuple[str, ...]], dict[int, list[int]]]:
    """Each category's levels: pandas' names where they are stored, and else the codes in use."""
    declared = re.search(r"^\[categorical_feature: ([\d,]*)\]$", text, re.MULTILINE)
    categories = {int(at) for at in declared[1].split(",") if at} if declared else set()
    categories |= {at for at, info in enumerate(infos) if info != "none" and info[0] != "["}
    stored = re.search(r"^pandas_categorical:(.*)$", text, re.MULTILINE)
    if names := stored and json.loads(stored[1]):
        levels = zip(_owners_of_levels(names, infos, categories), names, strict=True)
        return {at: tuple(map(str, each)) for at, each in levels}, {}
    codes = {
        at: sorted(code for code in map(int, infos[at].split(":")) if code >= 0)
        for at in categories
        if infos[at] != "none"
    }
    return {at: tuple(map(str, each)) for at, each in codes.items()}, codes


def _owners_of_levels(names: list[list[Any]], infos: list[str], categories: set[int]) -> list[int]:
    """The input that each list of pandas levels belongs to.

    The lists are in the order of the inputs. An ordered category is trained on as a number, so
    only the range of its codes tells it apart.
    """
    ways: dict[int, list[list[int]]] = {0: [[]]}  # up to two, by the number of lists placed
    for at, info in enumerate(infos):
        is_category, codes = at in categories, re.fullmatch(r"\[\d+:(\d+)\]", info)
        highest = int(codes[1]) if codes else 0 if is_category or info == "none" else inf
        before, ways = ways, {} if is_category else dict(ways)
        for count, owners in before.items():
            if count < len(names) and highest < len(names[count]):
                ways[count + 1] = [*ways.get(count + 1, ()), *([*own, at] for own in owners)][:2]
    if len(found := ways.get(len(names), [])) != 1:
        raise InputError(
            "it does not say which of its inputs were pandas categories. Train it with every "
            "category unordered and of dtype 'category', or with codes alone."
        )
    return found[0]
