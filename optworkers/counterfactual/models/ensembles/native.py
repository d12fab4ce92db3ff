"""XGBoost and LightGBM models, read and run by treelite, so that neither need be installed."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers._util.wording import listed
from optworkers.counterfactual.models.ensembles.binning import bin_trees
from optworkers.counterfactual.models.ensembles.boosters import Booster, read_lightgbm, read_xgboost
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.models.ensembles.trees import LEAF, Splits, Trees, Votes, just_below
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.model import Model, ModelInput, cells_of, find_class
from optworkers.counterfactual.problem import ActionSpace
from optworkers.errors import InputError, did_you_mean

READERS = {".json": read_xgboost, ".txt": read_lightgbm}

CURVES = {
    "identity": "identity",
    "identity_multiclass": "identity",
    "sigmoid": "sigmoid",
    "multiclass_ova": "sigmoid",
    "softmax": "softmax",
    "max_index": "softmax",
    "hinge": "hinge",
    "exponential": "exp",
    "logarithm_one_plus_exp": "softplus",
}
# treelite's codes for tasks, nodes and comparisons.
BINARY_TASK, MULTICLASS_TASK, CATEGORICAL_NODE, LESS_THAN = 0, 2, 2, 2
# LightGBM reads numbers up to this size as zero.
LIGHTGBM_ZERO = float(np.float32(1e-35))


class NativeColumn(NamedTuple):
    source: int
    precision: type
    codes: list[int] | None  # of the levels
    zero_is_empty: bool

    def __call__(self, cells: Floats) -> Floats:
        if self.codes is not None:
            cells = _look_up(np.array(self.codes, float), cells, np.nan)
        if self.zero_is_empty:
            cells = np.where(np.abs(cells) <= LIGHTGBM_ZERO, np.nan, cells)
        with np.errstate(over="ignore"):
            return cells.astype(self.precision).astype(float)


class ScoreSums(NamedTuple):
    """The scores, as weighted sums of the trees' outputs."""

    weights: Floats
    link: Link
    name: str
    wanted_class: str | None = None


@dataclass(frozen=True, eq=False)
class NativeModel(Model):
    library: str
    trees: Trees
    columns: tuple[NativeColumn, ...]
    weights: Floats
    serialized: bytes  # by treelite
    inputs: tuple[ModelInput, ...]
    output_name: str
    roundoff: float
    link: Link
    wanted_class: str | None

    def predictor(self, space: ActionSpace) -> Ensemble:
        offsets = np.zeros(len(self.weights))
        return bin_trees(
            self.trees, self.weights, offsets, self.inputs, self.columns, space, self.roundoff
        )

    def describe(self) -> str:
        return f"{self.library}, {self.trees.describe()}"

    def to_output(self, scores: Floats) -> Floats:
        if self.wanted_class is None:
            return super().to_output(scores)
        return np.exp(-np.logaddexp.reduce(-scores, axis=1, initial=0))

    def run(self, space: ActionSpace, rows: Floats) -> Floats:
        import treelite

        if len(rows) == 0:
            return np.empty(0)
        cells = cells_of(self.inputs, space, rows)
        seen = [column(own) for column, own in zip(self.columns, cells.T, strict=True)]
        model = treelite.Model.deserialize_bytes(self.serialized)
        sums = treelite.gtil.predict(model, np.column_stack(seen), nthread=1, pred_margin=True)
        scores = sums.reshape(len(rows), -1) @ self.weights.T
        if self.wanted_class is None:
            return self.to_output(scores).astype(sums.dtype).astype(float)
        return (scores > 0).all(axis=1).astype(float)


def read_native(
    content: bytes, suffix: str, output: str | int | None = None, wanted_class: str | None = None
) -> NativeModel:
    from treelite import TreeliteError

    try:
        booster = READERS[suffix](content)
        trees = trees_of(booster.model)
    except InputError:
        raise
    except (TreeliteError, ValueError, LookupError, TypeError, RecursionError) as error:
        cause = re.sub(r"^\[[\d:]+\] \S+ ", "", str(error).partition("\n")[0])[:300]
        raise InputError(f"it cannot be read ({cause}). Save the model again.") from error
    target = _choose_target(booster, trees.n_outputs, output, wanted_class)
    precision = np.dtype(booster.model.input_type)
    # A category whose levels are not stored is a whole number, which its splits look up.
    looked_up = set(trees.splits.column[list(trees.splits.categories)].tolist())
    inputs = tuple(
        each._replace(integer=at in looked_up and not each.levels)
        for at, each in enumerate(booster.inputs)
    )
    return NativeModel(
        library=booster.library,
        trees=trees,
        columns=tuple(
            NativeColumn(at, precision.type, booster.codes.get(at), at in booster.zero_is_empty)
            for at in range(len(inputs))
        ),
        weights=target.weights,
        serialized=booster.model.serialize_bytes(),
        inputs=inputs,
        output_name=target.name,
        roundoff=float(np.finfo(precision).eps) / 2,
        link=target.link,
        wanted_class=target.wanted_class,
    )


def _choose_target(
    booster: Booster, n_outputs: int, output: str | int | None, wanted_class: str | None
) -> ScoreSums:
    header = booster.model.get_header_accessor()
    task, postprocessor = header.get_field("task_type")[0], header.get_field("postprocessor")
    if (curve := CURVES.get(postprocessor)) is None:
        raise InputError(f"its link, {postprocessor}, is not supported. Train it without one.")
    sums = booster.slope * np.eye(n_outputs)
    if task not in (BINARY_TASK, MULTICLASS_TASK) or header.get_field("num_target")[0] > 1:
        if wanted_class is not None:
            raise InputError("it has no classes to choose between. Give [target] a bound instead.")
        # A regressor with a sigmoid predicts what a classifier calls the probability of class 1.
        at = 0 if n_outputs == 1 and (output is None or (curve, output) == ("sigmoid", 1)) else None
        at = _find(output, list(map(str, range(n_outputs)))) if at is None else at
        return ScoreSums(sums[[at]], _link(curve), "output" if n_outputs == 1 else f"output[{at}]")
    is_binary = n_outputs == 1
    logits = np.vstack([0 * sums, sums]) if is_binary else sums
    classes = list(booster.classes or map(str, range(len(logits))))
    if wanted_class is not None:
        at = find_class(wanted_class, classes)
        leads = logits[at] - np.delete(logits, at, axis=0)
        return ScoreSums(leads, Link(), f"class {classes[at]}", classes[at])
    at = 1 if is_binary and output is None else _find(output, classes)
    if is_binary and curve == "identity":
        return ScoreSums(sums, Link(), "score")
    if is_binary or (curve == "softmax" and n_outputs == 2):
        link = _link("sigmoid" if curve == "softmax" else curve)
        return ScoreSums(logits[[at]] - logits[1 - at], link, f"class {classes[at]}")
    return ScoreSums(logits[[at]], _link(curve), f"class {classes[at]}")


def _link(curve: str) -> Link:
    if curve in ("softmax", "hinge"):
        reason = "one probability among three or more" if curve == "softmax" else "a bare label"
        raise InputError(
            f"{reason} is not a sum of trees, so it cannot be bounded. Set `class` under [target] "
            "to the class that must be predicted."
        )
    return Link(curve)


def _find(wanted: str | int | None, names: list[str]) -> int:
    if str(wanted) in names:
        return names.index(str(wanted))
    if isinstance(wanted, int) and 0 <= wanted < len(names):
        return wanted
    fault = f"it gives {len(names)} numbers." if wanted is None else f"it has no output {wanted!r}."
    hint = "" if wanted is None else did_you_mean(str(wanted), names)
    raise InputError(
        f"{fault}{hint} Set `output` under [target] to one of {listed(map(repr, names))}."
    )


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


def _look_up(table: Floats, positions: Floats, if_empty: float) -> Floats:
    is_empty = np.isnan(positions)
    return np.where(is_empty, if_empty, table[np.where(is_empty, 0, positions).astype(np.int64)])
