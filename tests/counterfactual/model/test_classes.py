import json

import numpy as np
import pytest

from optworkers.counterfactual import explain, load_model
from optworkers.errors import InputError
from tests.counterfactual.model.graphs import answers_of, run_onnx, save_graph

RNG = np.random.default_rng(3)
ROWS = RNG.normal(size=(6, 4))
BOUNDS = {"min": -9, "max": 9}


def classifier(tmp_path, width, end, **options):
    weights = {"w": np.random.default_rng(width).normal(size=(4, width))}
    nodes = [("MatMul", "x w", "l"), (end, "l", "logits")]
    return save_graph(tmp_path / "model.onnx", nodes, weights, outputs=("logits",), **options)


@pytest.mark.parametrize(
    ("width", "end"),
    [(1, "Identity"), (1, "Sigmoid"), (1, "Tanh")]
    + [(width, end) for width in (2, 3) for end in ("Identity", "Softmax", "LogSoftmax")],
)
@pytest.mark.parametrize("wanted", [0, 1])
def test_answers_just_make_the_class_the_predicted_one(tmp_path, width, end, wanted):
    logits = run_onnx(classifier(tmp_path, width, "Identity"), ROWS)[0]
    logits = np.hstack([0 * logits, logits]) if width == 1 else logits
    logits *= 2 if end == "Tanh" else 1
    path = classifier(tmp_path, width, end)
    records = explain(path, ROWS, target={"class": wanted}, features=BOUNDS)
    expected = np.where(logits.argmax(axis=1) == wanted, "satisfied", "optimal")
    assert [record["status"] for record in records] == expected.tolist()
    shares = np.exp(logits[:, wanted]) / np.exp(logits).sum(axis=1)
    np.testing.assert_allclose([record["prediction"] for record in records], shares, rtol=1e-4)
    outputs = run_onnx(path, answers_of(records, ROWS))[0]
    if width == 1:
        outputs = np.hstack([np.full_like(outputs, 0.5 * (end == "Sigmoid")), outputs])
    leads = outputs[:, wanted] - np.delete(outputs, wanted, axis=1).max(axis=1)
    assert (leads > 0).all()
    assert (leads[expected == "optimal"] < 0.02).all()


def test_classes_have_their_stored_names(tmp_path):
    names = {"class_names": json.dumps(["low", "Mid", "high"])}
    path = classifier(tmp_path, 3, "Softmax", metadata=names)
    expected = run_onnx(path, ROWS)[0][:, 1]
    np.testing.assert_allclose(load_model(path, None, "mid").predict(ROWS), expected, rtol=1e-4)
    with pytest.raises(InputError, match=r"no class 'hihg'. Did you mean 'high'"):
        load_model(path, wanted_class="hihg")
    assert "one probability among 3" in load_model(path, "high").why_no_proofs


def test_a_logit_picked_by_index_is_not_taken_for_a_probability(tmp_path):
    path = classifier(tmp_path, 2, "Identity")
    with pytest.raises(InputError, match=r'set `class`.*`output = "logits\[1\]"`'):
        explain(path, ROWS, target={"output": 1, "at_least": 0.5}, features=BOUNDS)
    for target in {"output": "logits[1]", "at_least": 0.5}, {"output": 1, "at_least": 2}:
        answers = answers_of(explain(path, ROWS, target=target, features=BOUNDS), ROWS)
        assert (run_onnx(path, answers)[0][:, 1] >= target["at_least"]).all()


def test_among_several_outputs_the_one_with_the_classes_is_named(tmp_path):
    nodes = [("Relu", "x", "hidden"), ("MatMul", "x w", "logits")]
    weights = {"w": RNG.normal(size=(4, 2))}
    path = save_graph(tmp_path / "model.onnx", nodes, weights, outputs=("hidden", "logits"))
    with pytest.raises(InputError, match="one of 'hidden', 'logits'"):
        load_model(path, wanted_class=1)
    records = explain(path, ROWS, target={"class": 1, "output": "logits"}, features=BOUNDS)
    assert (run_onnx(path, answers_of(records, ROWS))[1].argmax(axis=1) == 1).all()
