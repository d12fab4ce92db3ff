"""onnxruntime is the judge: a model predicts what it does, or is refused."""

import pickle
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from optworkers.counterfactual import explain, load_model
from optworkers.counterfactual.models.readers import operators
from optworkers.errors import InputError
from tests.counterfactual.model.graphs import (
    assert_matches,
    measure,
    run_onnx,
    save_graph,
    why_no_proofs,
)

CASES = Path(__file__).with_name("cases")
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(30, 4)) * 3
WEIGHTS = {"a": RNG.normal(size=(4, 6)), "b": RNG.normal(size=(6, 1))}


def network(tmp_path, *middle, weights=(), **options):
    """`middle` takes `h`, of six columns, to `z`."""
    nodes = [("MatMul", "x a", "h"), *middle, ("MatMul", "z b", "y")]
    return save_graph(tmp_path / "model.onnx", nodes, WEIGHTS | dict(weights), **options)


@pytest.mark.parametrize("name", ["func_attr_default", "min_fltmax"])
def test_fine_points_of_onnx_are_read_as_the_runtime_reads_them(name):
    path = CASES / f"{name}.onnx"
    expected = run_onnx(path, ROWS)[0].reshape(len(ROWS), -1)[:, 0]
    assert_matches(load_model(path, 0), ROWS, expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("softmax11_3d_default", "one probability among 4"),
        ("castlike_int", "Cast.*rounds"),
        ("intdiv_input", "(Cast|Div).*rounds"),
        ("bn9_training", "training mode"),
    ],
)
def test_fine_points_that_no_network_has_are_named(name, message):
    assert re.search(message, why_no_proofs(CASES / f"{name}.onnx", 0))


def test_whole_numbers_among_the_weights_are_divided_as_the_runtime_does(tmp_path):
    middle = [("Div", "m n", "q"), ("CastLike", "q h", "f"), ("Mul", "h f", "z")]
    path = network(tmp_path, *middle, weights={"m": -7, "n": 2})
    assert_matches(load_model(path), ROWS, -3 * ROWS @ WEIGHTS["a"] @ WEIGHTS["b"])


@pytest.mark.parametrize("limit", [1e4, 1e6, 1e30, np.inf])
@pytest.mark.parametrize("operator", ["Min", "Max", "Clip"])
def test_a_far_clamp_costs_no_margin_and_still_clamps(tmp_path, operator, limit):
    plain = measure(load_model(network(tmp_path, ("Identity", "h", "z"))), ROWS)[1]
    reads = {"Min": "h top", "Max": "bottom h", "Clip": "h bottom top"}[operator]
    path = network(tmp_path, (operator, reads, "z"), weights={"top": limit, "bottom": -limit})
    model = load_model(path)
    assert_matches(model, ROWS, run_onnx(path, ROWS)[0])
    assert (measure(model, ROWS)[1] < 10 * plain).all()
    scores, errors = measure(model, ROWS * 1e6)
    assert (abs(scores - run_onnx(path, ROWS * 1e6)[0].ravel()) < errors).all()


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_misreading_is_noticed_whatever_the_units_of_the_inputs(tmp_path, monkeypatch, scale):
    nodes = [("Sub", "x mean", "c"), ("Div", "c scale", "s"), ("MatMul", "s a", "h")]
    nodes += [("LeakyRelu", "h", "z"), ("MatMul", "z b", "l"), ("Sigmoid", "l", "y")]
    weights = WEIGHTS | {"mean": 50.0 * scale, "scale": float(scale)}
    path = save_graph(tmp_path / "model.onnx", nodes, weights)
    assert load_model(path).structure
    monkeypatch.setitem(operators.OPERATORS, "LeakyRelu", operators.OPERATORS["Relu"])
    assert "on a test row it gives" in load_model(path).why_no_proofs


def test_a_graph_that_the_runtime_rejects_is_refused(tmp_path):
    path = network(tmp_path, ("Relu", "h", "z"), opset=999)
    with pytest.raises(InputError, match="onnxruntime cannot run it"):
        load_model(path)


@pytest.mark.parametrize(
    ("size", "middle", "is_freed"),
    [
        (1, ("Reshape", "h one", "z"), True),
        (7, ("Reshape", "h seven", "z"), True),
        (1, ("ReduceMean", "h first", "z"), False),
    ],
)
def test_a_fixed_batch_size_takes_any_number_of_rows(tmp_path, size, middle, is_freed):
    path = network(tmp_path, middle, weights={"one": [1, 6], "seven": [7, 6], "first": [0]})
    proto = onnx.load(path)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = size
    model = load_model(proto.SerializeToString())
    assert_matches(model, ROWS, ROWS @ WEIGHTS["a"] @ WEIGHTS["b"])
    assert (model.judge.fixed_rows == 0) == is_freed


def test_a_model_that_has_run_still_pickles(tmp_path):
    model = load_model(network(tmp_path, ("Relu", "h", "z")))
    expected = model.predict(ROWS)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(ROWS), expected)


def test_a_sigmoid_that_the_runtime_rounds_to_zero_is_not_satisfied(tmp_path):
    path = save_graph(tmp_path / "model.onnx", [("Sigmoid", "x", "y")], {}, width=1)
    rows = np.array([[-18.2]])
    assert run_onnx(path, rows)[0] < 1e-8 < 1 / (1 + np.exp(18.2))
    (record,) = explain(path, rows, target={"at_least": 1e-8}, features={"min": -30, "max": 0})
    assert record["status"] != "satisfied"
    assert run_onnx(path, np.array([[record["changes"][0]["after"]]]))[0] >= 1e-8


def test_a_convolution_is_dense_only_if_it_covers_its_input(tmp_path):
    def saved(kernel):
        nodes = [("Reshape", "x image", "i"), ("Conv", "i k c", "h"), ("Relu", "h", "r")]
        nodes += [("Conv", "r last", "o", {"strides": [1, 1]}), ("Flatten", "o", "y")]
        weights = {"image": [-1, 2, 1, 2], "k": kernel, "c": RNG.normal(size=3)}
        return save_graph(tmp_path / "m.onnx", nodes, weights | {"last": RNG.random((1, 3, 1, 1))})

    path = saved(RNG.normal(size=(3, 2, 1, 2)))
    assert_matches(load_model(path), ROWS, run_onnx(path, ROWS)[0])
    assert "slides its kernel" in why_no_proofs(saved(RNG.normal(size=(3, 2, 1, 1))), 0)


def test_bytes_and_a_question_mark_in_a_path(tmp_path):
    folder = tmp_path / "why?"
    folder.mkdir()
    np.savez(folder / "model.npz", W0=[[1.0, 2, 3, 4]])
    path = network(folder, ("Relu", "h", "z"))
    for file, expected in (folder / "model.npz", ROWS @ [1, 2, 3, 4]), (path, run_onnx(path, ROWS)):
        assert_matches(load_model(file), ROWS, expected)
        assert_matches(load_model(file.read_bytes()), ROWS, expected)
