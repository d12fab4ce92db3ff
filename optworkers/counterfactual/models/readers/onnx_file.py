"""Reads an ONNX file, and the weights stored beside it, into a `Graph` and runtimes for it."""

import json
import posixpath
from collections.abc import Iterator
from functools import partial
from itertools import starmap
from math import prod
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, inliner, numpy_helper

from optworkers.counterfactual.models.boosters.catboost import restore_link
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.readers.files import read_file, sibling
from optworkers.counterfactual.models.readers.graph import (
    DTYPES,
    OUR_PRODUCER,
    Graph,
    Input,
    Metadata,
    Operation,
)
from optworkers.counterfactual.models.runtime import Feed, Runtime, open_session
from optworkers.errors import InputError

OLDEST_OPSET = 7  # earlier ones broadcast by other rules
# Later versions of the file format add only number types that we refuse, but a runtime that is
# older than the exporter would reject the file for its version alone.
NEWEST_FORMAT = 10
JSON_NAMES = {list: "list", dict: "object", float: "number"}
STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


class OnnxFile:
    def __init__(self, content: bytes, location: str | None) -> None:
        self.proto = proto = _parse(content)
        _take_in_weights(proto, location)
        if proto.producer_name == "CatBoost":
            restore_link(proto)
        stored = {tensor.name for tensor in proto.graph.initializer}
        values = [value for value in proto.graph.input if value.name not in stored]
        self.fixed_rows = _fixed_rows(values)
        self.inputs = tuple(_input(value, self.fixed_rows) for value in values)

    def graph(self) -> Graph:
        proto = _inlined(self.proto) if self.proto.functions else self.proto
        if self.fixed_rows > 1:
            proto = self._for_any_batch(proto)
        constants = {tensor.name: _array(tensor) for tensor in proto.graph.initializer}
        operations = []
        for node in proto.graph.node:
            operation = _operation(node, proto)
            if operation.operator == "Constant" and "value" in operation.attributes:
                constants[operation.outputs[0]] = operation.attributes["value"]
            else:
                operations.append(operation)
        outputs = tuple(value.name for value in proto.graph.output)
        return Graph(self.inputs, constants, tuple(operations), outputs, _metadata(proto))

    def runtimes(self, output: str, feeds: tuple[Feed, ...]) -> Iterator[Runtime]:
        """The graph as it is written; then, if that fixes the batch size, an attempt without."""
        proto = _leading_to(self.proto, output)
        position = [value.name for value in self.proto.graph.output].index(output)
        yield Runtime(proto.SerializeToString(), output, feeds, position, self.fixed_rows)
        if self.fixed_rows and all(feed.shape[0] == -1 for feed in feeds):
            yield Runtime(self._for_any_batch(proto).SerializeToString(), output, feeds, position)

    def _for_any_batch(self, fixed: onnx.ModelProto) -> onnx.ModelProto:
        """An export without dynamic axes writes its example's number of rows into each Reshape."""
        proto = _copy(fixed)
        graph, varying = proto.graph, {tensor.name for tensor in self.inputs}
        for value in graph.input:
            if value.name in varying:
                value.type.tensor_type.shape.dim[0].dim_param = "rows"
        constants = dict(_tensors(proto))
        for node in graph.node:
            if not varying.intersection(node.input):
                continue
            varying.update(node.output)
            if node.op_type == "Reshape" and node.input[-1] in constants:
                shape = _array(constants[node.input[-1]]).ravel()
                if shape[:1].tolist() == [self.fixed_rows]:
                    node.input[-1] = name = f"shape of {node.output[0]}"
                    node.ClearField("attribute")  # without `allowzero`, 0 keeps the operand's size
                    graph.initializer.append(numpy_helper.from_array(np.append(0, shape[1:]), name))
        return proto


def onnx_side_files(content: bytes, location: str) -> list[str]:
    return [sibling(location, name) for name in _side_names(_parse(content))]


def _parse(content: bytes) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import or not _has_sound_names(proto):
        raise InputError("it is not an ONNX model, or is cut short. Export or copy it again.")
    is_used = any(node.domain in ("", "ai.onnx") for node in proto.graph.node)
    if (opset := _opset(proto)) < OLDEST_OPSET and is_used:
        raise InputError(f"it uses ONNX opset {opset}. Export it with {OLDEST_OPSET} or later.")
    others = [(x.domain, x.version) for x in proto.opset_import if x.domain not in ("", "ai.onnx")]
    proto.ClearField("opset_import")
    proto.opset_import.extend(
        starmap(helper.make_opsetid, [("", max(opset, OLDEST_OPSET)), *others])
    )
    proto.ir_version = min(max(proto.ir_version, 4), NEWEST_FORMAT)
    return proto


def _has_sound_names(proto: onnx.ModelProto) -> bool:
    """Protobuf gives bytes for text that is not UTF-8."""
    texts = [entry.value for entry in proto.metadata_props if entry.key in Metadata._fields]
    texts += [x.domain for x in proto.opset_import] + [x.name for x in proto.graph.output]
    for node in proto.graph.node:
        texts += [node.op_type, *node.input, *node.output, *(a.name for a in node.attribute)]
    return all(isinstance(text, str) for text in texts)


def _opset(proto: onnx.ModelProto) -> int:
    versions = (opset.version for opset in proto.opset_import if opset.domain in ("", "ai.onnx"))
    return max(versions, default=OLDEST_OPSET)


def _copy(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return copy


def _tensors(proto: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in proto.graph.initializer)
    for node in proto.graph.node:
        yield from (("".join(node.output), a.t) for a in node.attribute if a.HasField("t"))


def _placements(proto: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, str, str]]:
    """Each tensor whose values are in another file, with that file's name and its offset there."""
    for _, tensor in _tensors(proto):
        if tensor.data_location == tensor.EXTERNAL:
            place = {entry.key: entry.value for entry in tensor.external_data}
            yield tensor, posixpath.normpath(place.get("location", "")), place.get("offset", "0")


def _side_names(proto: onnx.ModelProto) -> list[str]:
    return sorted({name for _, name, _ in _placements(proto)})


def _take_in_weights(proto: onnx.ModelProto, location: str | None) -> None:
    """The runtime then opens no file, so it reads nothing that `sibling` has not allowed."""
    names = _side_names(proto)
    if names and location is None:
        raise InputError(f"it keeps weights in the file {names[0]!r}. Give its path instead.")
    stored = {name: read_file(sibling(str(location), name)) for name in names}
    for tensor, name, offset in _placements(proto):
        size = prod(tensor.dims) * _dtype(tensor.data_type, tensor.name).itemsize
        start = int(offset) if offset.isdecimal() else len(stored[name])
        tensor.raw_data = stored[name][start : start + size]
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _inlined(original: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner forgets a function's default attributes, so each call is given them first."""
    proto = _copy(original)
    defaults = {(f.domain, f.name): f.attribute_proto for f in proto.functions}
    for body in (proto.graph, *proto.functions):
        for node in body.node:
            given = {attribute.name for attribute in node.attribute}
            missing = defaults.get((node.domain, node.op_type), ())
            node.attribute.extend(attribute for attribute in missing if attribute.name not in given)
    try:
        return inliner.inline_local_functions(proto)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"its functions cannot be read: {error}. Export it again.") from None


def _leading_to(original: onnx.ModelProto, output: str) -> onnx.ModelProto:
    """Only the nodes that one output needs, and a tensor where ZipMap would build slow dicts."""
    proto = _copy(original)
    graph, needed = proto.graph, {output}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if not needed.intersection(node.output):
            del graph.node[position]
            continue
        needed.update(filter(None, _values_read(node)))
        if node.op_type == "ZipMap":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    graph.ClearField("value_info")
    graph.ClearField("output")
    graph.output.append(helper.make_empty_tensor_value_info(output))
    return proto


def _values_read(node: onnx.NodeProto) -> Iterator[str]:
    """The body of a loop or a branch reads values without listing them as the node's inputs."""
    yield from node.input
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in _values_read(inner))


def _dtype(code: int, name: str) -> np.dtype:
    if code not in DTYPES:
        raise InputError(f"{name!r} has an unsupported number type. Export the model in float32.")
    return DTYPES[code]


def _array(tensor: onnx.TensorProto) -> np.ndarray:
    dtype = _dtype(tensor.data_type, tensor.name)
    try:
        return numpy_helper.to_array(tensor).astype(dtype, copy=False)
    except ValueError:
        raise InputError(
            f"the values of {tensor.name!r} are incomplete. Export or copy the model again, "
            "with any file of weights beside it."
        ) from None


def _operation(node: onnx.NodeProto, proto: onnx.ModelProto) -> Operation:
    operator = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    if operator in ("Softmax", "LogSoftmax") and _opset(proto) < 13:
        attributes = {"axis": 1, **attributes, "flattens": True}
    if operator == "Split":
        attributes["num_outputs"] = len(node.output)
    if operator == "BatchNormalization" and any(node.output[1:]):
        attributes["training_mode"] = 1  # before opset 14, only its outputs tell
    outputs, run = tuple(node.output) or ("",), partial(_run_alone, node, proto)
    return Operation(operator, tuple(node.input), outputs, attributes, node.name, run)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    try:
        value = helper.get_attribute_value(attribute)
    except ValueError:
        raise InputError(f"attribute {attribute.name!r} is damaged. Export it again.") from None
    match attribute.type:
        case attribute.TENSOR:
            return _array(value)
        case attribute.FLOAT | attribute.FLOATS:
            return np.float32(value)
        case attribute.INTS:
            return np.array(value, np.int64)
        case attribute.STRING:
            return value.decode(errors="replace")
        case attribute.STRINGS:
            return [text.decode(errors="replace") for text in value]
    return value


def _run_alone(node: onnx.NodeProto, proto: onnx.ModelProto, *arguments: Any) -> tuple[Any, ...]:
    """Compute weights as the runtime does, whatever the operator."""
    subject = f"node {node.name or ''.join(node.output)!r} ({node.op_type})"
    if node.op_type.startswith("Random") or node.op_type in ("Loop", "Scan", "Bernoulli"):
        raise InputError(f"{subject} does not give fixed weights. Call model.eval() to export it.")
    given = {name: value for name, value in zip(node.input, arguments, strict=True) if name}
    constants = [numpy_helper.from_array(value, name) for name, value in given.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    try:
        graph = helper.make_graph([node], "weights", [], outputs, constants)
        alone = helper.make_model(graph, opset_imports=proto.opset_import, ir_version=NEWEST_FORMAT)
        results = open_session(alone.SerializeToString()).run(None, {})
        return tuple(value.astype(str) if value.dtype == object else value for value in results)
    except Exception as error:  # onnxruntime's errors have no base of their own
        raise InputError(f"{subject} cannot be run: {error}") from error


def _sizes(value: onnx.ValueInfoProto) -> list[int]:
    """Zero where a size is not fixed."""
    return [max(dimension.dim_value, 0) for dimension in value.type.tensor_type.shape.dim]


def _fixed_rows(values: list[onnx.ValueInfoProto]) -> int:
    """The batch size that the inputs fix, or 0. Vectors alone are the features of one row."""
    shapes = [sizes for sizes in map(_sizes, values) if sizes]
    tables = [sizes[0] for sizes in shapes if len(sizes) > 1]
    return max(tables) if tables else int(any(sizes[0] for sizes in shapes))


def _input(value: onnx.ValueInfoProto, fixed_rows: int) -> Input:
    sizes = _sizes(value)
    if not sizes or 0 in sizes[1:]:
        raise InputError(
            f"input {value.name!r} has no fixed width. Export it with the shape (batch, features)."
        )
    shape = (-1, *sizes[1:]) if sizes[0] in (0, fixed_rows) else tuple(sizes)
    return Input(value.name, shape, _dtype(value.type.tensor_type.elem_type, value.name))


def _metadata(proto: onnx.ModelProto) -> Metadata:
    stored: dict[str, Any] = {}
    for entry in proto.metadata_props:
        if entry.key == "feature_levels":
            by_feature = _json(entry.key, entry.value, dict).items()
            stored[entry.key] = {name: _names(entry.key, levels) for name, levels in by_feature}
        elif entry.key == "feature_details":
            stored[entry.key] = _json(entry.key, entry.value, dict)
        elif entry.key == "threshold" and proto.producer_name in (OUR_PRODUCER, "CatBoost"):
            stored[entry.key] = _json(entry.key, entry.value, float)
        elif entry.key == "link" and proto.producer_name == OUR_PRODUCER:
            stored[entry.key] = _link(_json(entry.key, entry.value, list))
        elif entry.key in ("feature_names", "class_names", "accepts_empty", "integer_features"):
            is_json = entry.value.lstrip().startswith("[")
            between_commas = [name.strip() for name in entry.value.split(",")]
            names = _json(entry.key, entry.value, list) if is_json else between_commas
            stored[entry.key] = _names(entry.key, names)
    return Metadata(**stored, producer=proto.producer_name)


def _link(fields: list[Any]) -> Link:
    try:
        curve, scale, offset, knots, before = fields
        knots = tuple(map(tuple, knots)) if isinstance(knots, list) else float(knots)
        link = Link(curve, scale, offset, knots, before and _link(before))
        link.to_score(link.to_output(0.0))
    except (ValueError, TypeError, LookupError):
        raise InputError("its `link` is damaged, or from a later release.") from None
    return link


def _json(key: str, text: str, kind: type) -> Any:
    try:
        if isinstance(value := json.loads(text), kind):
            return value
    except ValueError:
        pass
    raise InputError(f"its `{key}` metadata is not a JSON {JSON_NAMES[kind]}.")


def _names(key: str, names: Any) -> tuple[str, ...]:
    if not isinstance(names, list):
        raise InputError(f"its `{key}` metadata has {names!r} where a list of names is needed.")
    return tuple(map(str, names))
