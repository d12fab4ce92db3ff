"""Writes a structure as an ONNX file, with an input for each column.

The steps are not written. Categories become tables, thresholds are pulled back to the raw numbers,
and a network has its scalers folded in.
"""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.column import Bend, Column
from optworkers.counterfactual.models.ensembles.binning import goes_left
from optworkers.counterfactual.models.ensembles.bins import LARGEST, find_cuts
from optworkers.counterfactual.models.ensembles.onnx_operators import LEQ, MEMBER
from optworkers.counterfactual.models.ensembles.trees import (
    LEAF,
    Splits,
    Trees,
    TreeSum,
    Votes,
    just_below,
)
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.link import CURVES, Link
from optworkers.counterfactual.models.network_model import NetworkSum
from optworkers.counterfactual.models.readers.columnwise import EMPTY_KEYS
from optworkers.counterfactual.models.readers.graph import CURVED, OUR_PRODUCER, SCORE, SLOPED
from optworkers.counterfactual.models.reading import Output
from optworkers.counterfactual.models.structure import POINTS, Structure

OPSET, ML_OPSET = 18, 5
SIGNS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow"}
ONLY_FLOAT32 = ("Softplus", "Erf")  # in onnxruntime


def onnx_file(
    inputs: Sequence[ModelInput], output: Output, structure: Structure, points: Any = None
) -> bytes:
    """`points` are the terms of a scorecard's second output."""
    writer, (link, *others) = GraphWriter(inputs), structure.links
    if points:  # a file has room for one ensemble
        both = writer.trees(points.beside(structure.terms))
        writer.output(
            writer.cast(writer.node("Gather", both, np.array([0]), axis=1), np.float32), POINTS
        )
        sums = writer.node("Gather", both, np.array([1]), axis=1)
    elif isinstance(structure.terms, TreeSum):
        sums = writer.trees(structure.terms)
        sums = sums if structure.slopes is None else writer.sloped(sums, structure.slopes)
    else:
        sums = writer.network(structure.terms, structure.bends)
    # The coarsest type on the way decides the margin, which must cover the object's own rounding.
    sums = writer.cast(sums, np.float32, None if others else SCORE)
    is_share = output.unit == "probability"
    if link.curve == "softmax":
        numbers = writer.node("Softmax", sums)
    elif others:
        numbers = writer.link(link, sums, np.float32)
    else:
        numbers = writer.link(link, writer.cast(sums, np.float64), np.float64)
        if is_share and len(output.classes) == 2:
            numbers = writer.node(
                "Concat", writer.node("Sub", np.ones(1), numbers), numbers, axis=1
            )
    names, is_named = writer.names, inputs[0].name is not None
    plain, pairs = ModelInput(), list(zip(names, inputs, strict=True))
    details = {
        name: {
            key: x
            for key in ("is_pandas_category", "blanks", "dtype", "lowest")
            if (x := getattr(own, key)) != getattr(plain, key)
        }
        for name, own in pairs
    }
    name = "scores" if output.name == "probabilities" else output.name  # the reader goes by that
    name = "probabilities" if is_share and output.classes else name
    for at, bend in structure.bends.items():
        details[names[at]]["curve"] = bend.formula
    return with_metadata(
        writer.model(numbers, name),
        feature_names=names if is_named else None,
        feature_levels={name: x.levels for name, x in pairs if x.levels} if is_named else None,
        feature_details={name: own for name, own in details.items() if own},
        class_names=output.classes,
        accepts_empty=[name for name, own in pairs if own.accepts_empty],
        integer_features=[name for name, own in pairs if own.seen_whole or own.integer],
        threshold=output.threshold,
        link=None if others else link,
    )


class GraphWriter:
    def __init__(self, inputs: Sequence[ModelInput]) -> None:
        self.graph, self.inputs = onnx.GraphProto(name="model"), inputs
        self.names = [own.name or f"input::{at}" for at, own in enumerate(inputs)]
        for name, own in zip(self.names, inputs, strict=True):
            code = onnx.TensorProto.STRING if own.levels else onnx.TensorProto.DOUBLE
            self.graph.input.append(helper.make_tensor_value_info(name, code, ["rows", 1]))

    def node(
        self, operator: str, *operands: Any, result: str | None = None, **attributes: Any
    ) -> str:
        """Operands are names of values, or constants. Returns the name of the result."""
        result, names = result or f"{operator}::{len(self.graph.node)}", []
        for at, operand in enumerate(operands):
            names.append(operand if isinstance(operand, str) else f"{result}::{at}")
            if not isinstance(operand, str):
                self.graph.initializer.append(
                    numpy_helper.from_array(np.asarray(operand), names[-1])
                )
        domain = "ai.onnx.ml" if operator in ("LabelEncoder", "TreeEnsemble") else ""
        self.graph.node.append(
            helper.make_node(operator, names, [result], None, None, domain, **attributes)
        )
        return result

    def cast(self, value: str, dtype: Any, result: str | None = None) -> str:
        return self.node(
            "Cast", value, result=result, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        )

    def table(self, at: int, table: Floats) -> str:
        """The line of a table for each level of an input; the last line is for an empty cell."""
        own = self.inputs[at]
        unused = [key for key in EMPTY_KEYS if key not in own.levels]
        keys = [*own.levels, *unused[:1]] if own.accepts_empty else own.levels
        codes: dict[str, Any] = {"keys_strings": keys, "values_int64s": range(len(keys))}
        position = self.node("LabelEncoder", self.names[at], **codes, default_int64=len(keys))
        return self.node(
            "Gather", table[: len(keys)], self.node("Reshape", position, np.array([-1]))
        )

    def network(self, terms: NetworkSum, bends: Mapping[int, Bend]) -> str:
        network, centre, parts, flags = terms.network, terms.sums.centre, [], []
        for at, (name, own) in enumerate(zip(self.names, self.inputs, strict=True)):
            value = name
            if at in bends:
                value = self.formula(bends[at].formula, np.float64, x=name)
                value = self.node("Identity", value, result=CURVED + name)
            if count := len(own.levels):
                table = self.table(at, np.eye(count + 1))
                parts.append(self.node("Gather", table, np.arange(count), axis=1))
                if own.accepts_empty:
                    flags.append(self.node("Gather", table, np.array([count]), axis=1))
            elif own.accepts_empty:
                parts.append(self.node("Where", is_empty := self.node("IsNaN", name), 0.0, value))
                flags.append(self.cast(is_empty, np.float64))
            else:
                parts.append(value)
        values = [self.node("Sub", self.node("Concat", *parts, *flags, axis=1), centre)]
        for weights, bias in (*network.hidden, network.output):
            products = self.node("MatMul", self.node("Concat", *values, axis=1), weights.T)
            sums = self.node("Add", products, bias + weights[:, : len(centre)] @ centre)
            values.append(self.node("Relu", sums))
        del self.graph.node[-1]
        return sums

    def trees(self, terms: TreeSum[Column]) -> str:
        """Their sums, with thresholds and leaves in double precision."""
        trees, parts, splits = terms.trees, list[str](), _with_thresholds_on_bins(terms)
        is_inner = splits.left != LEAF
        # Every category gets a column, since its levels are told by its table.
        groups: dict[int, list[int]] = {at: [] for at, own in enumerate(self.inputs) if own.levels}
        place = np.zeros(len(terms.columns), np.int64)
        for at in np.unique(splits.column[is_inner]).tolist():
            column, nodes = terms.columns[at], np.flatnonzero(is_inner & (splits.column == at))
            if column.source in groups:
                groups[column.source].append(at)
            else:
                place[at] = len(parts)
                parts.append(self._pulled_back(column, splits, nodes))
        width = len(parts)
        for source, own in groups.items():
            cells = np.append(np.arange(len(self.inputs[source].levels)), np.nan)
            table = np.column_stack(
                [*(terms.columns[at](cells) for at in own), np.zeros(len(cells))]
            )
            place[own], width = width + np.arange(len(own)), width + table.shape[1]
            parts.append(self.table(source, table))
        # So does every number, since an input that nothing reads could not be empty.
        parts += [name for name, own in zip(self.names, self.inputs, strict=True) if not own.levels]
        splits = splits._replace(column=place[np.where(is_inner, splits.column, 0)])
        attributes = _tree_attributes(_with_base_as_tree(replace(trees, splits=splits)))
        outputs = self.node("TreeEnsemble", self.node("Concat", *parts, axis=1), **attributes)
        sums = self.node("MatMul", outputs, terms.weights.T)
        return self.node("Add", sums, terms.offsets)

    def sloped(self, sums: str, slopes: Floats) -> str:
        """With a linear term. The reader finds each input's slopes by the name of their product."""
        terms = []
        for at in np.flatnonzero(slopes.any(axis=0)).tolist():
            value = self.node("Where", self.node("IsNaN", self.names[at]), 0.0, self.names[at])
            terms.append(self.node("Mul", value, slopes[:, at], result=f"{SLOPED}{at}"))
        return self.node("Sum", sums, *terms, result=SLOPED)

    def link(self, link: Link, value: str, dtype: Any) -> str:
        value = self.link(link.before, value, dtype) if link.before else value
        value = self.node("Neg", value) if link.scale < 0 else value
        if link.curve == "knots":
            x, y = np.array(link.knots, dtype)
            # The highest of the segments that have begun, so that level parts come out exactly.
            past = self.node("Sub", value, x[:-1])
            lines = self.node("Add", self.node("Mul", past, np.diff(y) / np.diff(x)), y[:-1])
            lines = self.node(
                "Where", self.node("Less", past, dtype(0)), y[0], self.node("Min", lines, y[1:])
            )
            value = self.node("ReduceMax", lines, np.array([1]))
        else:
            value = self.formula(CURVES[link.curve].formula, dtype, x=value, p=link.knots)
        return self.node("Add", self.node("Mul", value, dtype(link.scale)), dtype(link.offset))

    def formula(self, text: str, dtype: Any, **names: Any) -> str:
        """`names` are values of the graph, or numbers."""

        def write(part: Any) -> Any:
            match part:
                case ast.Name(name) | ast.Constant(name):
                    value = names.get(name, name)  # type: ignore[arg-type]
                    return value if isinstance(value, str) else dtype(value)
                case ast.UnaryOp(_, operand):
                    return self.node("Neg", write(operand))
                case ast.BinOp(left, sign, right):
                    return self.node(SIGNS[type(sign)], write(left), write(right))
            operator, operands = part.func.id.title(), list(map(write, part.args))
            if operator == "Log1P":
                return self.node("Log", self.node("Add", dtype(1), *operands))
            if operator in ONLY_FLOAT32:
                return self.cast(self.node(operator, self.cast(operands[0], np.float32)), dtype)
            return self.node(operator, *operands)

        return str(write(ast.parse(text, mode="eval").body))

    def output(self, value: str, name: str) -> None:
        self.cast(value, np.float64, name)
        self.graph.output.append(
            helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, ["rows", None])
        )

    def model(self, value: str, name: str) -> onnx.ModelProto:
        self.output(value, name)
        self.graph.output.reverse()  # the model's own prediction comes first
        imports = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", ML_OPSET)]
        return helper.make_model(
            self.graph, opset_imports=imports, ir_version=10, producer_name=OUR_PRODUCER
        )

    def _pulled_back(self, column: Column, splits: Splits, nodes: Any) -> str:
        """Restates these tests of a column as tests of its raw input. Returns that input."""
        values = column(np.array([-LARGEST, LARGEST, np.nan]))
        is_left = goes_left(splits, nodes, values)
        if column.origin is None or column.fixed is not None:
            splits.threshold[nodes] = np.where(is_left[0], np.inf, -np.inf)
            splits.empty_left[nodes] = is_left[2]
            return self.names[column.source] if column.source is not None else self._any_number()
        value = self.names[column.origin.position]
        cuts, falls = find_cuts(column, splits.threshold[nodes])
        is_cut = ~np.isin(nodes, list(splits.categories))
        splits.threshold[nodes[is_cut]] = cuts[is_cut]
        if not column.blank:
            splits.empty_left[nodes] = is_left[2]
        else:
            if not np.isnan(values[2]):  # an imputer's fill takes another way than the blank range
                (fill,), _ = find_cuts(column, just_below(values[2:]) if falls else values[2:])
                value = self.node("Where", self.node("IsNaN", value), fill, value)
            ends = np.array([np.nextafter(column.blank[0], -np.inf), column.blank[1]])
            low, high = np.sort(find_cuts(column, ends)[0])
            above = self.node("GreaterOrEqual", value, np.nextafter(low, np.inf))
            is_blank = self.node("And", above, self.node("LessOrEqual", value, high))
            value = self.node("Where", is_blank, np.nan, value)
        if falls:
            splits.left[nodes], splits.right[nodes] = splits.right[nodes], splits.left[nodes]
            splits.empty_left[nodes] ^= True
        return value

    def _any_number(self) -> str:
        if not self.inputs[0].levels:
            return self.names[0]
        return self.table(0, np.zeros((len(self.inputs[0].levels) + 1, 1)))


def with_metadata(proto: onnx.ModelProto, **entries: Any) -> bytes:
    given = {key: json.dumps(value) for key, value in entries.items() if value is not None}
    helper.set_model_props(proto, given)
    return proto.SerializeToString()


def _with_thresholds_on_bins(terms: TreeSum[Column]) -> Splits:
    """A copy in which each test for a set of bins is a chain of thresholds on their numbers.

    The set has the lowest bin, so the chain's left children are the test's two sides in turn.
    """
    splits, kept = terms.trees.splits.copy(), {}
    chains: list[tuple[Any, ...]] = []
    for node, members in splits.categories.items():
        if not terms.columns[splits.column[node]].cause:
            kept[node] = members
            continue
        cuts = np.flatnonzero(np.diff(np.isin(np.arange(max(members) + 2), members))) + 0.5
        sides = splits.left[node], splits.right[node]
        links = len(splits.left) + len(chains) + np.arange(len(cuts) - 1)
        rights = [*links, sides[len(cuts) % 2]]
        splits.threshold[node], splits.right[node] = cuts[0], rights[0]
        for k in range(1, len(cuts)):
            chains.append((sides[k % 2], rights[k], splits.column[node], cuts[k], True))
    added = zip(*chains, strict=True) if chains else [np.empty(0, bool)] * 5
    return Splits._make([*map(np.append, splits[:5], added), kept])


def _with_base_as_tree(trees: Trees) -> Trees:
    """A library may start its sum with the base, and the file's margin must cover that rounding."""
    leaf, outputs = len(trees.splits.left), np.arange(trees.n_outputs)
    fields = map(np.append, trees.splits[:5], (LEAF, LEAF, 0, 0.0, False))
    votes = map(np.append, trees.votes, (np.full_like(outputs, leaf), outputs, trees.base))
    splits = Splits._make([*fields, trees.splits.categories])
    return Trees(np.append(leaf, trees.roots), splits, Votes._make(votes), 0 * trees.base)


def _tree_attributes(trees: Trees) -> dict[str, Any]:
    """A leaf of the operator votes for one output, so a tree is written once for each."""
    splits, votes = trees.splits, trees.votes
    whole = trees.unfold(trees.roots)
    tree_of = np.zeros(len(splits.left), np.int64)
    tree_of[whole.origin] = whole.tree
    owners, outputs = np.divmod(
        np.unique(tree_of[votes.node] * trees.n_outputs + votes.output), trees.n_outputs
    )
    copies = trees.unfold(trees.roots[owners])
    weights = np.zeros((len(splits.left), trees.n_outputs))
    np.add.at(weights, (votes.node, votes.output), votes.value)
    is_leaf = splits.left[copies.origin] == LEAF
    # A tree that is a lone leaf becomes a split with that leaf on both sides.
    inner = np.flatnonzero(~is_leaf | (copies.parent < 0))
    left, right = inner.copy(), inner.copy()
    left[~is_leaf[inner]] = np.arange(len(owners), len(is_leaf), 2)
    right[~is_leaf[inner]] = left[~is_leaf[inner]] + 1
    number = np.where(
        is_leaf, np.cumsum(is_leaf) - 1, np.searchsorted(inner, np.arange(len(is_leaf)))
    )
    origin, targets = copies.origin[inner], outputs[copies.tree[is_leaf]]
    # The runtime takes no empty set, so that becomes a threshold that no value is under.
    is_member = np.isin(origin, [node for node, own in splits.categories.items() if len(own)])
    thresholds = np.where(
        np.isin(origin, list(splits.categories)), -np.inf, splits.threshold[origin]
    )
    members = [x for node in origin[is_member].tolist() for x in (*splits.categories[node], np.nan)]
    tensors = {
        "nodes_modes": np.where(is_member, MEMBER, LEQ).astype(np.uint8),
        "nodes_splits": np.select([is_leaf[inner], is_member], [np.inf, 0.0], thresholds),
        "leaf_weights": weights[copies.origin[is_leaf], targets],
    } | ({"membership_values": np.array(members, float)} if members else {})
    lists = {
        "tree_roots": np.arange(len(owners)),
        "nodes_featureids": np.maximum(splits.column[origin], 0),
        "nodes_missing_value_tracks_true": splits.empty_left[origin],
        "nodes_truenodeids": number[left],
        "nodes_trueleafs": is_leaf[left],
        "nodes_falsenodeids": number[right],
        "nodes_falseleafs": is_leaf[right],
        "leaf_targetids": targets,
    }
    return {
        "n_targets": trees.n_outputs,
        **{name: numpy_helper.from_array(values) for name, values in tensors.items()},
        **{name: values.astype(np.int64).tolist() for name, values in lists.items()},
    }
