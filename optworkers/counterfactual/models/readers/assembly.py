"""From an ONNX file to its inputs and its outputs."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.column import Bend, Column
from optworkers.counterfactual.models.comparison import plain_rows
from optworkers.counterfactual.models.ensembles.binning import float32_centre
from optworkers.counterfactual.models.ensembles.trees import TreeSum
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.readers.affine import Affine
from optworkers.counterfactual.models.readers.folding import fold
from optworkers.counterfactual.models.readers.graph import (
    CURVED,
    OUR_PRODUCER,
    SCORE,
    SLOPED,
    Graph,
    Operation,
)
from optworkers.counterfactual.models.readers.operators import concat, flatten, gives_votes
from optworkers.counterfactual.models.readers.tracing import Trace
from optworkers.counterfactual.models.reading import JudgeError, Output, Reading, Unit
from optworkers.counterfactual.models.runtime import Feed, Runtime
from optworkers.counterfactual.models.structure import POINTS, Structure, Unreadable
from optworkers.counterfactual.problem.formula import Formula, parse
from optworkers.errors import InputError

# A model from one of these exporters is a regressor unless it lists classes.
NAME_THEIR_CLASSES = ("skl2onnx", "OnnxMLTools", "CatBoost", OUR_PRODUCER)


def onnx_reading(content: bytes, location: str | None) -> Reading:
    from optworkers.counterfactual.models.readers.onnx_file import OnnxFile

    file = OnnxFile(content, location)
    graph, outputs = file.graph(), []
    trace = Trace(_straightened(graph))
    feeds, rows = _feeds(trace), plain_rows(trace.inputs)
    for name in graph.outputs:
        if not _is_label(graph, name) and not isinstance(trace.outputs.get(name), np.ndarray):
            outputs.append(_output(graph, trace, _quickest(file.runtimes(name, feeds), rows)))
    if not outputs:
        raise InputError("no output of it is an amount that its input decides.")
    return Reading(trace.inputs, outputs)


def _output(graph: Graph, trace: Trace, judge: Runtime) -> Output:
    name, metadata, classes = judge.output, graph.metadata, _labels(graph)
    if metadata.producer == OUR_PRODUCER and name == POINTS:
        own = _structure(trace, name)
        return Output(judge, name, 1, "value", own if isinstance(own, str) else own.in_points())
    structure = _structure(trace, SCORE if metadata.link else name)
    if isinstance(structure, str):
        numbers = _numbers(judge, plain_rows(trace.inputs, spread=True))
        width, unit = numbers.shape[1], unit_of(numbers)
    else:
        structure = structure._replace(bends=_bends(graph, trace.inputs))
        structure = structure._replace(slopes=_slopes(graph, len(trace.inputs)))
        if metadata.link:
            structure = structure._replace(links=(metadata.link,))
            width, unit = 2 if name == "probabilities" else 1, ""
        else:
            width, unit = len(structure.links), _unit(trace, name, structure)
    if metadata.producer in NAME_THEIR_CLASSES:
        is_share = metadata.producer == "CatBoost" or (
            metadata.producer == OUR_PRODUCER and name == "probabilities" and not unit
        )
        unit = "value" if not classes else "probability" if is_share else unit or "logit"
    return Output(judge, name, width, unit, structure, classes, metadata.threshold)


def unit_of(numbers: Floats) -> Unit:
    """Of an output that is known only by its numbers for some rows."""
    numbers = numbers[np.isfinite(numbers).all(axis=1)]
    add_up = numbers.shape[1] == 1 or np.allclose(numbers.sum(axis=1), 1, atol=1e-3)
    return "probability" if add_up and ((numbers >= 0) & (numbers <= 1)).all() else ""


def _straightened(graph: Graph) -> Graph:
    """Without the link, the curves and the slopes beside trees, which `save_model` marks."""
    operations = tuple(
        Operation("Identity", (op.outputs[0].removeprefix(CURVED),), op.outputs, {})
        if op.outputs[0].startswith(CURVED)
        else op._replace(inputs=op.inputs[:1], operator="Identity")
        if op.outputs[0] == SLOPED
        else op
        for op in graph.operations
    )
    straight = (SCORE, *{POINTS}.intersection(graph.outputs))
    return graph._replace(
        operations=operations, outputs=straight if graph.metadata.link else graph.outputs
    )


def _bends(graph: Graph, inputs: tuple[ModelInput, ...]) -> dict[int, Bend]:
    bends = {}
    for at, own in enumerate(inputs):
        if text := graph.metadata.feature_details.get(own.name or f"input::{at}", {}).get("curve"):
            curve = Column.of(at).curved(partial(_evaluate, parse(text)), "curve")
            bends[at] = Bend("logarithm or power", text, curve)
    return bends


def _slopes(graph: Graph, n_inputs: int) -> Floats | None:
    last_operands = {op.outputs[0]: op.inputs[-1] for op in graph.operations if op.inputs}
    if SLOPED not in last_operands:
        return None
    names = (last_operands.get(f"{SLOPED}{at}", "") for at in range(n_inputs))
    return np.column_stack(np.broadcast_arrays(*(graph.constants.get(x, 0.0) for x in names)))


def _evaluate(formula: Formula, values: Floats) -> Floats:
    return formula({"x": values})


def _numbers(judge: Runtime, rows: Floats) -> Floats:
    """An output that cannot be run is refused if it is chosen."""
    for cells in (rows, np.zeros_like(rows)):
        with suppress(JudgeError):
            return judge.predict(cells)
    return np.full((1, 1), -1.0)


def _structure(trace: Trace, name: str) -> Structure | str:
    if isinstance(tensor := trace.outputs[name], InputError) and len(trace.outputs) == 1:
        raise tensor
    if not isinstance(tensor, Affine):
        return str(tensor).rstrip(".")
    scores, links = zip(*map(tensor.as_link, range(len(tensor.bias))), strict=True)
    roundoff = float(np.finfo(trace.precision(name)).eps) / 2
    try:
        terms = fold(concat(*scores, axis=0))
    except Unreadable as error:
        return str(error)
    if trace.trees is None:
        return Structure(terms, links, roundoff)
    if terms.network.hidden:
        return "it clamps the output of its trees"
    sums = TreeSum(trace.trees, trace.tree_columns, *terms.network.output)
    return Structure(sums, links, roundoff, doubtful=_scaled_in_float32(sums))


def _scaled_in_float32(sums: TreeSum[Column]) -> dict[int, float]:
    """The inputs whose thresholds an export has shifted a little, each with its scaler's centre."""
    # XGBoost, which tests with `<`, puts thresholds on the values themselves: too many to avoid.
    thresholds = sums.trees.splits.threshold[sums.trees.splits.left >= 0]
    if not np.array_equal(thresholds, np.float32(thresholds)):
        return {}
    return {
        column.origin.position: centre
        for column in sums.columns
        if column.origin and column.origin.dtype.kind == "f"
        if (centre := float32_centre(column)) is not None
    }


def _unit(trace: Trace, name: str, structure: Structure) -> Unit:
    tensor, links = trace.outputs[name], set(structure.links)
    total = flatten(tensor, axis=0) @ np.ones(len(tensor.bias))
    if links == {Link()}:  # a forest's shares of the votes have no curve
        are_shares = total.is_constant(1) or any(map(gives_votes, trace.graph.operations))
        return "probability" if are_shares else ""
    last = {op.operator for op in trace.graph.leading_to([name])}
    if {link.curve for link in links} == {"softmax"}:
        return "" if "LogSoftmax" in last else "probability"
    if links <= {Link("sigmoid"), Link("sigmoid", -1, 1)} and len(tensor.bias) <= 2:
        first, second = (tensor.as_link(k)[0] for k in (0, len(tensor.bias) - 1))
        return "probability" if len(tensor.bias) == 1 or (first + second).is_constant(0) else ""
    is_amount = len(tensor.bias) == 1 and structure.links[0].curve in ("exp", "softplus")
    return "value" if is_amount and structure.links[0].scale > 0 else ""


def _quickest(runtimes: Iterator[Runtime], rows: Floats) -> Runtime:
    """The file's own graph; or that for any size of batch, if it gives the same."""
    written = next(runtimes)
    for other in runtimes:
        with suppress(JudgeError):
            expected, found = written.predict(rows), other.predict(rows)
            tolerance = 1e-4 * np.abs(expected).max()
            if found.shape == expected.shape and np.allclose(found, expected, 0, tolerance):
                return other
    return written


def _feeds(trace: Trace) -> tuple[Feed, ...]:
    feeds, unread, kept = [], Column(None, fixed=""), set(trace.origins)
    for tensor in trace.graph.inputs:
        columns = tuple(
            c if c.origin in kept else unread for c in trace.input_tensors[tensor.name].flat
        )
        first = columns[0].source or 0
        is_plain = all(column.origin and not column.origin.levels for column in columns)
        feeds.append(Feed(*tensor, slice(first, first + len(columns)) if is_plain else columns))
    return tuple(feeds)


def _is_label(graph: Graph, tensor: str) -> bool:
    operations = graph.leading_to([tensor])
    read = {tensor, *(name for operation in operations for name in operation.inputs)}
    return any(
        op.operator == "ArgMax" or (op.operator.endswith("Classifier") and op.outputs[0] in read)
        for op in operations
    )


def _labels(graph: Graph) -> tuple[str, ...]:
    """Stored names, a classifier node's, or those that are looked up by the most likely column."""
    if graph.metadata.class_names:
        return graph.metadata.class_names
    for operation in reversed(graph.operations):
        own = [v for name, v in operation.attributes.items() if name.startswith("classlabels_")]
        if operation.operator == "ArrayFeatureExtractor" and operation.inputs[0] in graph.constants:
            own = [graph.constants[operation.inputs[0]]]
        if own:
            return tuple(map(str, np.ravel(own[0]).tolist()))
    return ()
