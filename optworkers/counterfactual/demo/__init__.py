"""The bundled example: load changes that cut the dispatch cost of a power grid."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

FILES = ("job.toml", "model.onnx", "rows.parquet", "CREDIT.md")


def write_demo(folder: Path) -> Path:
    """Write the example's files into the folder, and return its job file."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        (folder / name).write_bytes(resources.files(__name__).joinpath(name).read_bytes())
    return folder / "job.toml"


def variations(folder: Path) -> Iterator[dict[str, Any]]:
    """Tiny jobs for each kind of model and target. Between them they need every backend."""
    (rows := folder / "rows.csv").write_text("a,b\n0,0\n1,1\n")
    features = {"order": ["a", "b"], "min": 0, "max": 1}
    observed = {"order": ["a", "b"], "ranges_from": rows}
    job = {"kind": "counterfactual", "input": rows, "features": features}
    smooth, *models = _write_models(folder)
    rule = {"terms": {"a": 1, "b": 1}, "at_most": 2}
    yield job | {"model": smooth, "target": {"at_least": 0.5}, "constraint": [rule]}
    yield job | {"model": models[-1], "target": {"at_most": 0.5}, "feature": {"a": {"step": 0.1}}}
    yield job | {"model": models[-1], "target": {"at_least": 0.5}, "derived": {"a": "b ** 2"}}
    yield job | {"model": models[-1], "target": {"at_least": 0.5}, "features": observed}
    for model in (*models, models):
        for target in ({"at_most": 0.5}, {"at_least": 0.5}):
            yield job | {"model": model, "target": target}


def _write_models(folder: Path) -> Iterator[Path]:
    """A curve, two networks and a tree. Each gives 0 at (0, 0) and more at (1, 1)."""
    from onnx import TensorProto, helper, save

    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, width])
        for name, width in (("x", 2), ("y", 1))
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]

    def saved(node: Any, name: str) -> Path:
        graph = helper.make_graph([node], name, [x], [y])
        save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / name)
        return folder / name

    yield saved(helper.make_node("ReduceL2", ["x"], ["y"], axes=[1]), "length.onnx")
    for name, weights in {"convex.npz": [[1.0, 1.0]], "non-convex.npz": [[2.0, -1.0]]}.items():
        np.savez(folder / name, W0=np.array([[1.0, 1.0], [1.0, -1.0]]), W1=np.array(weights))
        yield folder / name
    stump = helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1,
        nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2], nodes_featureids=[0, 0, 0],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values=[0.5, 0.0, 0.0],
        nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0],
        target_treeids=[0, 0], target_nodeids=[1, 2], target_ids=[0, 0], target_weights=[0.0, 1.0],
    )  # fmt: skip
    yield saved(stump, "tree.onnx")
