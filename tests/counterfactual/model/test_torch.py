import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

from optworkers.counterfactual import explain, load_model, save_model
from tests.counterfactual.model.graphs import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32) * 30
JOBS = ["clerk", "cook", "vet"]


class Embedded(nn.Module):
    """Takes an income, which may be empty, and the code of a job."""

    def __init__(self):
        super().__init__()
        self.job, self.head = nn.Embedding(3, 2), nn.Linear(6, 2)

    def forward(self, x):
        job = x[:, 1].long()
        parts = torch.nan_to_num(x[:, :1], 1.5), self.job(job), functional.one_hot(job, 3).float()
        return self.head(torch.cat(parts, 1))


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.head = nn.Parameter(torch.randn(5, 4)), nn.Linear(5, 1)

    def forward(self, x):
        hidden = functional.linear(x, functional.normalize(self.weight)).relu()
        return functional.softplus(self.head(hidden), beta=2)


def exported(module, example, tmp_path, **options):
    torch.onnx.export(module.eval(), (example,), tmp_path / "model.onnx", **options)
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("dynamo", [False, True])
def test_normalized_weights_and_a_final_softplus(tmp_path, dynamo):
    torch.manual_seed(0)
    module, rows = Normalized(), torch.from_numpy(ROWS)
    model = load_model(exported(module, rows[:1], tmp_path, dynamo=dynamo))
    assert_matches(model, ROWS, module(rows).detach().numpy())
    assert model.judge.fixed_rows == 0


@pytest.mark.parametrize("way", ["exported", "exported by default", "saved", "in memory"])
def test_an_embedding_makes_its_input_a_category(tmp_path, way):
    torch.manual_seed(1)
    module, path = Embedded(), tmp_path / "model.onnx"
    keys = {"features": {"min": -50, "max": 50}, "target": {"class": "yes"}}
    if way == "saved":
        save_model(
            module, path, features=["income", "job"], levels={"job": JOBS}, classes=["no", "yes"]
        )
    else:
        keys["features"]["order"] = ["income", "job"]
        keys |= {"feature": {"job": {"levels": JOBS}}, "target": {"class": 1}}
    if way.startswith("exported"):
        exported(module, torch.zeros(3, 2), tmp_path, dynamo=way != "exported")
    rows = pd.DataFrame({"income": [np.nan, -9, 9] * 3, "job": np.repeat(JOBS, 3)})
    records = explain(module if way == "in memory" else path, rows, **keys)

    def probability(income, job):
        return module(torch.tensor([[income, JOBS.index(job)]]).float()).softmax(1)[0, 1].item()

    for record, row in zip(records, rows.to_dict("records"), strict=True):
        assert record["prediction"] == pytest.approx(probability(**row), abs=1e-5)
        if record["status"] == "infeasible":
            assert np.isnan(row["income"]) and all(probability(np.nan, job) < 0.5 for job in JOBS)
        else:
            row |= {c["feature"]: c["after_level"] or c["after"] for c in record["changes"]}
            assert probability(**row) > 0.5
    assert "optimal" in {record["status"] for record in records}


def test_a_module_in_training_mode_is_read_as_it_predicts_and_left_as_it_is():
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1))
    model = load_model(module)
    assert module.training
    assert_matches(model, ROWS, module.eval()(torch.from_numpy(ROWS)).detach().numpy())


@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.GELU(), "GELU"),
        (nn.GELU("tanh"), "GELU"),
        (nn.SiLU(), "SiLU"),
        (nn.Mish(), "Mish"),
        (nn.ELU(), "ELU"),
        (nn.LayerNorm(3), "LayerNorm"),
        (nn.Tanh(), "Tanh"),
    ],
)
def test_a_layer_that_rules_out_proofs_is_named(tmp_path, layer, message, opset):
    module = nn.Sequential(nn.Linear(4, 3), layer, nn.Linear(3, 2), nn.Softmax(1))
    path = exported(module, torch.zeros(1, 4), tmp_path, dynamo=False, opset_version=opset)
    assert message in load_model(path, 1).why_no_proofs


def test_a_module_that_takes_its_categories_and_numbers_apart(tmp_path):
    class Apart(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.last = nn.Embedding(3, 2), nn.Linear(4, 2)

        def forward(self, codes, numbers):
            return self.last(torch.cat([self.embedding(codes[:, 0]), numbers], 1))

    module, codes, numbers = Apart(), torch.tensor([[2], [0]]), torch.rand(2, 2)
    names = {"features": ["job", "a", "b"], "levels": {"job": ["cook", "none", "vet"]}}
    save_model(module, tmp_path / "model.onnx", example=(codes, numbers), **names)
    rows = {"job": ["vet", "cook"], "a": numbers[:, 0].numpy(), "b": numbers[:, 1].numpy()}
    expected = module(codes, numbers)[:, 1].detach()
    np.testing.assert_allclose(
        load_model(tmp_path / "model.onnx", 1).predict(rows), expected, atol=1e-6
    )
