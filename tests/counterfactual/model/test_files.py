import pickle

import numpy as np
import onnx
import pytest

from optworkers.counterfactual.models import load_model, side_files
from optworkers.counterfactual.models.readers.graph import MAX_INPUTS, MAX_NEURONS
from optworkers.errors import InputError
from tests.counterfactual.model.graphs import assert_matches, save_graph

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(10, 4))
HEAD = RNG.normal(size=(4, 1))
LAYERS = {"W0": RNG.normal(size=(3, 4)), "W1": RNG.random((1, 3))}


@pytest.fixture
def split_model(tmp_path):
    """A model whose weights are in a second file."""
    path = tmp_path / "a folder" / "model.onnx"
    path.parent.mkdir()
    model = onnx.load(save_graph(path, [("MatMul", "x w", "y")], {"w": HEAD}))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_weights_by_path_and_by_uri(split_model):
    for location in (str(split_model), split_model.as_uri()):
        assert_matches(load_model(location), ROWS, ROWS @ HEAD)
        assert side_files(location) == [location.replace("model.onnx", "weights.bin")]


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_weights_outside_the_models_folder_are_refused(split_model, tmp_path, way):
    inside = split_model.with_name("weights.bin")
    outside = inside.rename(tmp_path / "weights.bin")
    inside.symlink_to(outside)
    model = onnx.load(split_model, load_external_data=False)
    named = {"parent": "../weights.bin", "absolute": str(outside), "link": "weights.bin"}
    model.graph.initializer[0].external_data[0].value = named[way]
    split_model.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its own folder"):
        load_model(split_model)


def test_missing_or_short_weights_are_named(split_model):
    weights = split_model.with_name("weights.bin")
    weights.write_bytes(weights.read_bytes()[:8])
    with pytest.raises(InputError, match="'w' are incomplete"):
        load_model(split_model)
    weights.unlink()
    with pytest.raises(InputError, match=r"no file .*weights\.bin"):
        load_model(split_model)


def test_a_damaged_file_loads_or_is_refused_but_never_crashes(tmp_path):
    nodes = [("Gemm", "x a", "h", {"transB": 1}), ("Relu", "h", "z"), ("MatMul", "z b", "y")]
    path = save_graph(tmp_path / "model.onnx", nodes, {"a": LAYERS["W0"], "b": LAYERS["W1"].T})
    content, refused = path.read_bytes(), 0
    for place in range(len(content)):
        for flipped in (1, 8, 128):
            damaged = bytearray(content)
            damaged[place] ^= flipped
            path.write_bytes(damaged)
            try:
                load_model(path)
            except InputError:
                refused += 1
    assert refused > len(content)


def test_npz_with_every_array(tmp_path):
    arrays = LAYERS | {"b0": RNG.normal(size=3), "U1": RNG.normal(size=(1, 4)), "b1": 0.5}
    arrays |= {"input_mean": RNG.normal(size=4), "input_scale": [1, 2, 3, 4], "sigmoid": True}
    arrays |= {"output_mean": -1, "output_scale": 2, "negative_slope": 0.1}
    np.savez(tmp_path / "model.npz", **arrays, feature_names=list("abcd"), format_version=1)
    scaled = (ROWS - arrays["input_mean"]) / arrays["input_scale"]
    hidden = scaled @ arrays["W0"].T + arrays["b0"]
    score = np.maximum(hidden, 0.1 * hidden) @ arrays["W1"].T + scaled @ arrays["U1"].T + 0.5
    model = pickle.loads(pickle.dumps(load_model(tmp_path / "model.npz")))
    assert_matches(model, ROWS, 1 / (1 + np.exp(1 - 2 * score)))
    assert model.network.is_convex
    assert model.input_names == tuple("abcd")
    assert side_files(str(tmp_path / "model.npz")) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"W1": np.ones((3, 1))}, r"'W1' has shape \(3, 1\) where \(3, 3\)"),
        ({"b0": np.ones(2)}, "'b0' has shape"),
        ({"W3": np.ones((1, 1))}, "'W3' is unknown.*without a gap"),
        ({"input_means": 0}, "Did you mean 'input_mean'"),
        ({"input_scale": 0}, "scale is zero"),
        ({"b0": np.array([{}], dtype=object)}, "not Python objects"),
        ({"b0": "zero"}, "must hold numbers"),
        ({"format_version": 2}, "Upgrade"),
        ({"W0": np.ones((3, MAX_INPUTS + 1))}, "inputs, and the limit is 5,000"),
        ({"W0": np.ones((MAX_NEURONS + 1, 4)), "W1": np.ones((1, MAX_NEURONS + 1))}, "8,192"),
    ],
)
def test_bad_npz_is_refused(tmp_path, changes, message):
    np.savez(tmp_path / "model.npz", **LAYERS | changes)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model.npz")
