import copy
import runpy
from pathlib import Path

import numpy as np
import pytest

from optworkers.errors import InputError
from optworkers.projection import Tree, project
from tests.projection.cases import random_totals, random_tree, two_districts

torch = pytest.importorskip("torch")

from optworkers.projection.torch import Projection  # noqa: E402

TREE = Tree.from_dict(two_districts(equals=8))


@pytest.mark.parametrize("options", [{}, {"method": "joint"}, {"group_columns": True}])
@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_gradcheck(seed, options):
    random = np.random.default_rng(seed)
    tree = random_tree(random)
    width = len(tree.proposal_names("group_columns" in options))
    y = torch.tensor(random.normal(2, 3, (2, width)), requires_grad=True)
    totals = torch.tensor(random_totals(random, tree, 2), requires_grad=True)
    assert torch.autograd.gradcheck(Projection(tree, **options), (y, totals))


@pytest.mark.parametrize(
    ("batch", "total_shape"),
    [((), ()), ((1,), (1,)), ((3,), ()), ((3,), (3, 1)), ((2, 3), (3,)), ((2, 3), (2, 1))],
)
def test_any_batch_shape_and_a_shared_total(batch, total_shape):
    y = torch.tensor(np.random.default_rng(0).normal(2, 1, (*batch, 4)), requires_grad=True)
    total = torch.full(total_shape, 7.3, dtype=torch.float64, requires_grad=True)
    assert Projection(TREE)(y, total).shape == y.shape
    assert torch.autograd.gradcheck(Projection(TREE), (y, total))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_results_and_gradients_keep_the_dtype(dtype):
    y = torch.tensor([[2, 2, 3, 3]], dtype=dtype, requires_grad=True)
    allocation = Projection(TREE)(y)
    allocation[0, 0].backward()
    assert allocation.dtype == y.grad.dtype == dtype
    assert allocation.tolist() == [[1.5, 1.5, 2.5, 2.5]]
    assert y.grad.tolist() == [[0.75, -0.25, -0.25, -0.25]]


def test_rounding_passes_the_gradient_of_the_real_point():
    y = torch.tensor([1.2, 2.1, 2.6, 3.3], dtype=torch.float64, requires_grad=True)
    allocation = copy.deepcopy(Projection(TREE, round=True))(y, high=torch.tensor([9, 9, 9, 2]))
    allocation[0].backward()
    expected = project(y.tolist(), TREE, high=[9, 9, 9, 2]).jacobian()[:-1, 0]
    assert allocation.tolist() == [1, 2, 3, 2]
    np.testing.assert_allclose(y.grad, expected)


def test_changing_inputs_or_outputs_in_place_leaves_the_gradient_right():
    y = torch.tensor([2.0, 2, 3, 3], requires_grad=True)
    proposals = y.clone()
    allocation = Projection(TREE)(proposals)
    proposals.detach().zero_()
    allocation.mul_(4)[0].backward()
    assert y.grad.tolist() == [3, -1, -1, -1]


def test_a_second_derivative_is_refused_rather_than_wrong():
    y = torch.tensor([2.0, 2, 3, 3], requires_grad=True)
    (gradient,) = torch.autograd.grad(Projection(TREE)(y).square().sum(), y, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_the_layer_works_inside_a_compiled_training_step():
    layer, y = Projection(TREE), torch.tensor([2.0, 2, 3, 3], requires_grad=True)
    torch.compile(lambda: (4 * layer(y))[0].backward(), backend="eager")()
    assert y.grad.tolist() == [3, -1, -1, -1]


def test_misuse_is_refused():
    with pytest.raises(InputError, match="floating-point tensor"):
        Projection(TREE)(torch.tensor([1, 2, 3, 4]))
    with pytest.raises(InputError, match="no gradient flows to `high`"):
        Projection(TREE)(torch.ones(4), high=torch.ones(4, requires_grad=True))
    with pytest.raises(InputError, match="row 1: b is nan"):
        Projection(TREE)(torch.tensor([[1, 1, 1, 1], [1, torch.nan, 1, 1]]))


def test_the_training_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_policy.py"))
    losses = example["train"](steps=150)
    assert np.mean(losses[-10:]) < 0.5 * np.mean(losses[:10])
