"""Hand-built ONNX files, and comparison with onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from optworkers.counterfactual import load_model
from optworkers.counterfactual.models.inputs import space_of
from optworkers.errors import InputError


def save_graph(path, nodes, weights, width=4, outputs=("y",), metadata=None, opset=18):
    """`nodes` are (operator, "inputs", "outputs", attributes); the input is `x`."""
    protos = [
        helper.make_node(op, reads.split(), writes.split(), writes, **dict(*attributes))
        for op, reads, writes, *attributes in nodes
    ]
    arrays = {name: np.asarray(value) for name, value in weights.items()}
    graph = helper.make_graph(
        protos,
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", width])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [
            numpy_helper.from_array(a.astype(np.float32) if a.dtype.kind == "f" else a, name)
            for name, a in arrays.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def run_onnx(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(str(path), options)
    return session.run(None, {session.get_inputs()[0].name: inputs.astype(np.float32)})


def measure(model, inputs):
    scores, errors = model.predictor(space_of(model.inputs)).measure(inputs.astype(float))
    return scores[:, 0], errors[:, 0]


def assert_matches(model, inputs, expected):
    expected = np.ravel(expected)
    exact = model.link.to_output(measure(model, inputs)[0])
    np.testing.assert_allclose(exact, expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(model.predict(inputs), expected, rtol=1e-4, atol=1e-4)


def answers_of(records, rows):
    """An array's rows, with each one's changes made."""
    answers = rows.copy()
    for record in records:
        for change in record["changes"] or ():
            answers[record["row"], int(change["feature"][1:])] = change["after"]
    return answers


def why_no_proofs(*arguments):
    """What `load_model` gives as the reason, whether it refuses the model or only its structure."""
    try:
        return load_model(*arguments).why_no_proofs
    except InputError as error:
        return str(error)
