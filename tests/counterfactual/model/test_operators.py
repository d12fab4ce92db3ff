import re

import numpy as np
import pytest

from optworkers.counterfactual.models import load_model
from optworkers.errors import InputError
from tests.counterfactual.model.graphs import assert_matches, run_onnx, save_graph, why_no_proofs

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(20, 4)) * 2
WEIGHTS = {
    "square": RNG.normal(size=(4, 4)),
    "vector": RNG.normal(size=4),
    "positive": RNG.random(4) + 0.1,
    "head": RNG.random((4, 1)),
    "pair": RNG.normal(size=(4, 2)),
    **{"low": -0.5, "high": 1.5, "two": 2.0},
    **{"axis0": [0], "axis1": [1], "at2": [2], "at4": [4], "picks": [3, 0, 0, 1]},
    **{"cube": [-1, 2, 2], "flat": [0, 4]},
}
# Each takes `h`, of four columns, to `z`, of four columns.
MIDDLES = {
    "gemm": [("Gemm", "h square vector", "z", {"alpha": 0.5, "beta": -2.0, "transB": 1})],
    "gemm transA": [("Transpose", "h", "t"), ("Gemm", "t square", "z", {"transA": 1})],
    "weights first": [
        ("Transpose", "h", "t"),
        ("MatMul", "square t", "u"),
        ("Transpose", "u", "z"),
    ],
    "scalers": [("Sub", "vector h", "a"), ("Div", "a positive", "b"), ("Mul", "two b", "z")],
    "residual": [("Relu", "h", "a"), ("Neg", "a", "b"), ("Sum", "b h vector", "z")],
    "leaky": [("LeakyRelu", "h", "z", {"alpha": 0.2})],
    "prelu": [("PRelu", "h vector", "z")],
    "abs": [("Abs", "h", "z")],
    "clip": [("Clip", "h low high", "z")],
    "max and min": [("Max", "h x", "a"), ("Min", "high a", "z")],
    "batch norm": [("BatchNormalization", "h vector positive vector positive", "z")],
    "no-ops": [("Cast", "h", "a", {"to": 1}), ("Identity", "a", "b"), ("Dropout", "b", "z")],
    "flatten": [("Reshape", "h cube", "a"), ("Relu", "a", "b"), ("Flatten", "b", "z")],
    "reshape": [("Reshape", "h cube", "a"), ("Reshape", "a flat", "z")],
    "squeeze": [("Unsqueeze", "h axis1", "a"), ("Squeeze", "a axis1", "z")],
    "gather": [("Gather", "h picks", "z", {"axis": 1})],
    "split": [
        ("Split", "h", "a b", {"axis": 1, "num_outputs": 2}),
        ("Relu", "a", "c"),
        ("Slice", "x at2 at4 axis1", "d"),
        ("Concat", "d c", "z", {"axis": 1}),
    ],
    "reduce": [("Relu", "h", "a"), ("ReduceMean", "a axis1", "b"), ("Add", "b x", "z")],
    "shape": [("Shape", "x", "size"), ("Reshape", "h size", "z")],
    **{
        f"{op} of weights": [(op, reads, "w"), ("MatMul", "h w", "z")]
        for op, reads in {
            **dict.fromkeys(["Softplus", "Exp", "Abs", "Transpose", "Relu", "Elu"], "square"),
            **{"Clip": "square low", "Pow": "square two", "Softmax": "square"},
        }.items()
    },
}
ENDS = {
    "sigmoid": [("Sigmoid", "s", "y")],
    "one less sigmoid": [("Sigmoid", "s", "p"), ("Sub", "high p", "y")],
    "tanh": [("Tanh", "s", "p"), ("Mul", "p two", "y")],
    "softplus": [("Softplus", "s", "y")],
    "exp": [("Exp", "s", "y")],
}


def around(tmp_path, middle, end=(("Identity", "s", "y"),), **options):
    nodes = [("Gemm", "x square vector", "h"), *middle, ("MatMul", "z head", "s"), *end]
    return save_graph(tmp_path / "model.onnx", nodes, WEIGHTS, **options)


@pytest.mark.parametrize("name", MIDDLES)
def test_operators_match_onnxruntime(tmp_path, name):
    path = around(tmp_path, MIDDLES[name])
    assert_matches(load_model(path), ROWS, run_onnx(path, ROWS)[0])


@pytest.mark.parametrize("name", ENDS)
def test_a_final_curve_is_an_increasing_map_both_ways(tmp_path, name):
    path = around(tmp_path, MIDDLES["clip"], ENDS[name])
    model, scores = load_model(path), np.linspace(-8, 8, 9)
    assert_matches(model, ROWS, run_onnx(path, ROWS)[0])
    assert (np.diff(model.link.to_output(scores)) > 0).all()
    np.testing.assert_allclose(model.link.to_score(model.link.to_output(scores)), scores, atol=1e-9)
    np.testing.assert_equal(
        model.link.to_score([-np.inf, -100, np.inf]), [-np.inf, -np.inf, np.inf]
    )


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("column", [0, 1])
def test_either_class_of_a_softmax_of_two(tmp_path, operator, column):
    path = around(tmp_path, MIDDLES["leaky"], [("MatMul", "z pair", "l"), (operator, "l", "y")])
    assert_matches(load_model(path, column), ROWS, run_onnx(path, ROWS)[0][:, column])


def test_leaky_layers_stay_convex_and_their_mirror_concave(tmp_path):
    layers = [
        ("LeakyRelu", "h", "a"),
        ("Abs", "square", "w"),
        ("MatMul", "a w", "b"),
        ("LeakyRelu", "b", "z", {"alpha": 0.3}),
    ]
    assert load_model(around(tmp_path, layers)).network.is_convex
    concave = load_model(around(tmp_path, layers, [("Neg", "s", "y")])).network
    assert concave.negated().is_convex
    assert not concave.is_convex


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        ([("Elu", "h", "z")], r"'z' \(Elu\) belongs to ELU"),
        ([("Tanh", "h", "z")], r"'z' .Tanh.*not the last step"),
        ([("Mul", "h h", "z")], r"'z' .Mul.*multiplies"),
        ([("Div", "two h", "z")], r"'z' .Div.*divides"),
        ([("Pow", "h two", "z")], r"'z' .Pow.*not piecewise linear"),
        ([("Softmax", "h", "z")], "Softmax.*not the last step"),
        ([("Cast", "h", "z", {"to": 7})], "onnxruntime cannot run it"),
        ([("Relu", "h", "z", {"novelty": 1})], "onnxruntime cannot run it.*novelty"),
        ([("Relu", "nowhere", "z")], "nothing in it computes 'nowhere'"),
        ([("MatMul", "h pair", "z")], "onnxruntime cannot run it.*MatMul"),
        ([("Log", "low", "nan"), ("Mul", "h nan", "z")], "NaN or infinite"),
        ([("ReduceMean", "h axis0", "m"), ("Sub", "h m", "z")], "other rows of its batch"),
    ],
)
def test_what_is_not_a_relu_network_is_named(tmp_path, middle, message):
    assert re.search(message, why_no_proofs(around(tmp_path, middle)))


def test_output_is_chosen_by_name_or_index_and_other_heads_are_dropped(tmp_path):
    heads = [("Relu", "x", "r"), ("MatMul", "r pair", "two_heads"), ("Elu", "s", "odd")]
    path = around(tmp_path, MIDDLES["clip"], heads, outputs=("odd", "s", "two_heads"))
    _, single, pair = run_onnx(path, ROWS)
    assert_matches(load_model(path, "s"), ROWS, single)
    assert_matches(load_model(path, "two_heads[0]"), ROWS, pair[:, 0])
    assert_matches(load_model(path, 3), ROWS, pair[:, 1])
    assert load_model(path, 3).network.n_neurons == 4
    assert "'odd' (Elu)" in load_model(path, "odd").why_no_proofs
    for output, message in {
        None: r"gives 4 numbers. Set `output`.*'two_heads\[1\]'",
        "two_heads": "gives 2 numbers",
        "od": "Did you mean 'odd'",
        4: "no output 4",
    }.items():
        with pytest.raises(InputError, match=message):
            load_model(path, output)


@pytest.mark.parametrize("stored", ['["a", "b c", "d", "é"]', "a, b c,d,é"])
def test_stored_feature_names(tmp_path, stored):
    path = around(tmp_path, MIDDLES["leaky"], metadata={"feature_names": stored})
    assert load_model(path).input_names == ("a", "b c", "d", "é")


def test_too_few_stored_names_are_refused(tmp_path):
    path = around(tmp_path, MIDDLES["leaky"], metadata={"feature_names": "a,b"})
    with pytest.raises(InputError, match="2 different names for 4 inputs"):
        load_model(path)
