import copy
import io
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optworkers.errors import InputError
from optworkers.projection import Tree, project
from tests.projection.cases import two_districts, weighted_call, weighted_options

torch = pytest.importorskip("torch")

from optworkers.projection.torch import Projection  # noqa: E402

TREE = Tree.from_dict(two_districts(equals=8))


SIMPLEX = Projection(Tree.from_bounds(np.zeros(3), total=1))
CENTRING = torch.eye(3, dtype=torch.float64) - 1 / 3
seeds = st.integers(0, 2**32).map(np.random.default_rng)
calls = st.builds(weighted_call, seeds, st.just(2), *weighted_options)


def as_function(call):
    """A curved function of the layer's result, and its arguments."""
    options = dict(call.options)
    weights, layer = options.pop("weights"), Projection(call.tree, **options)
    least, most = call.tree.total_range()
    arrays = {"y": call.y, "low": call.low, "high": call.high}
    if call.total is not None and most - least > 1e-9:
        arrays["total"] = call.total
    if isinstance(weights, np.ndarray):
        arrays["weights"] = weights

    def function(*tensors):
        given = {"total": call.total, "weights": weights} | dict(zip(arrays, tensors, strict=True))
        return layer(**given).sin()

    return function, tuple(torch.tensor(array, requires_grad=True) for array in arrays.values())


@given(calls)
@settings(max_examples=30)
def test_gradcheck_and_gradgradcheck(call):
    checks = {"check_batched_grad": True, "fast_mode": True}
    forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(*as_function(call), **checks, **forward)
    assert torch.autograd.gradgradcheck(*as_function(call), **checks, check_fwd_over_rev=True)


@given(calls)
@settings(max_examples=10)
def test_torch_func_agrees_with_autograd(call):
    function, arguments = as_function(call)
    every = tuple(range(len(arguments)))
    expected = torch.autograd.functional.jacobian(function, arguments)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(function, every)(*arguments), expected)
    if call.total is None or np.ptp(call.tree.total_range()) > 1e-9:
        torch.testing.assert_close(torch.vmap(function)(*arguments), function(*arguments))


def half_square(y):
    return SIMPLEX(y).square().sum() / 2


def by_columns(product):
    return lambda y: torch.stack(
        [product(half_square, y, unit)[1] for unit in torch.eye(3).double()]
    )


@pytest.mark.parametrize(
    "hessian",
    [
        lambda y: torch.autograd.functional.hessian(half_square, y),
        lambda y: torch.autograd.functional.hessian(half_square, y, vectorize=True),
        by_columns(torch.autograd.functional.hvp),
        by_columns(torch.autograd.functional.vhp),
        lambda y: torch.stack([torch.autograd.functional.jvp(SIMPLEX, y, v)[1] for v in CENTRING]),
        lambda y: torch.func.hessian(half_square)(y),
        lambda y: torch.vmap(torch.func.jacrev(torch.func.grad(half_square)), 1)(y[:, None])[0],
        lambda y: torch.compile(
            torch.func.hessian(half_square), fullgraph=True, backend="aot_eager"
        )(y),
    ],
)
def test_second_derivatives_on_the_simplex(hessian):
    torch.testing.assert_close(
        hessian(torch.tensor([0.5, 0.3, 0.4], dtype=torch.float64)), CENTRING
    )


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_nested_transforms_see_curvature_on_both_sides_of_the_layer(outer, inner):
    def hessian(layer):
        return outer(inner(lambda y: layer(y.sin()).pow(3).sum()))(torch.tensor([0.5, 0.3, 0.4]))

    torch.testing.assert_close(hessian(SIMPLEX), hessian(lambda y: y - (y.sum() - 1) / 3))


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_proportional_weights_have_derivatives_of_the_third_order(outer, inner):
    def third(layer):
        return outer(inner(outer(lambda y: layer(y).pow(2).sum())))(
            torch.tensor([0.5, 0.3, 0.4]).double()
        )

    found = third(lambda y: SIMPLEX(y, weights="proportional"))
    torch.testing.assert_close(found, third(lambda y: y / y.sum()))


def test_weights_of_the_constructor_may_be_learned_or_replaced():
    y, tree = torch.tensor([3.0, 2, 3, 3]), TREE
    fixed, learned = (
        Projection(tree, weights=w)
        for w in ({"a": 3}, torch.nn.Parameter(torch.tensor([3.0, 1, 1, 1])))
    )
    assert fixed(y).tolist() == learned(y).tolist() == [1.5, 1.5, 2.5, 2.5]
    assert fixed(y, weights=1).tolist() == [2.25, 1.25, 2.25, 2.25]
    learned(y)[0].backward()
    assert next(learned.parameters()).grad.tolist() == [-0.25, 0.25, 0.25, 0.25]
    assert torch.autograd.gradgradcheck(fixed, (y.double().requires_grad_(),))


@pytest.mark.parametrize("weights", [None, "proportional"])
def test_an_infeasible_row_is_nan_and_has_a_zero_gradient(weights):
    layer = Projection(TREE, weights=weights, on_infeasible="nan")
    y, total = (
        torch.tensor([[1.0, 0, 3, 2]] * 2, requires_grad=True),
        torch.tensor([7.0, 99], requires_grad=True),
    )

    def loss(y, total):
        return layer(y, total).square().sum()

    assert layer(y, total).isnan().sum(dim=1).tolist() == [0, 4]
    eager = torch.autograd.grad(loss(y, total), (y, total))
    torch.testing.assert_close(eager, torch.func.grad(loss, (0, 1))(y, total))
    assert [[bool(row.any()) for row in each] for each in eager] == [[True, False]] * 2


def test_vmap_over_the_limits_alone():
    layer, y = Projection(TREE), torch.tensor([5.0, 3, 1, 2])
    mapped = torch.vmap(lambda total, north: layer(y, total, high={"north": north}))
    assert mapped(torch.tensor([8, 9]), torch.tensor([4, 6])).tolist() == [
        [3, 1, 1.5, 2.5],
        [4, 2, 1, 2],
    ]


class Policy(torch.nn.Module):
    def __init__(self, weights=None):
        super().__init__()
        self.linear, self.layer = torch.nn.Linear(3, 4), Projection(TREE, "joint", weights=weights)
        self.north = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, seen, total):
        return self.layer(self.linear(seen), total, low=[0, 0.5, 0, 0], high={"north": self.north})


def compiled(policy, *example):
    return torch.compile(policy, fullgraph=True, dynamic=True, backend="aot_eager")


def exported(policy, *example):
    rows, file = torch.export.Dim("rows"), io.BytesIO()
    torch.export.save(torch.export.export(policy, example, dynamic_shapes=[{0: rows}] * 2), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("transform", [compiled, exported])
@pytest.mark.parametrize("weights", [None, "proportional"])
def test_a_whole_graph_gives_the_same_results_and_gradients(transform, weights):
    torch.manual_seed(0)
    policy = Policy(weights)
    graph = transform(policy, torch.randn(5, 3), torch.full((5,), 8.0))
    for rows in (5, 11):
        inputs = torch.randn(rows, 3), 7 + torch.rand(rows)
        found = []
        for module in (policy, graph):
            allocation, named = module(*inputs), dict(module.named_parameters())
            parameters = [named[name] for name in sorted(named)]
            found.append((allocation, torch.autograd.grad(allocation.square().sum(), parameters)))
        torch.testing.assert_close(*found)
        assert found[0][1][-1] != 0


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev])
def test_a_decomposed_program_keeps_both_modes(transform):
    y = torch.tensor([0.5, 0.3, 0.4], dtype=torch.float64)
    program = torch.export.export(SIMPLEX, (y,)).run_decompositions().module()
    torch.testing.assert_close(transform(program)(y), CENTRING)


def test_the_operators_pass_the_checks_of_pytorch():
    layer, y = Projection(TREE), torch.randn(3, 4, requires_grad=True)
    arguments = y, torch.full((3, 1), 8.0, dtype=torch.float64), layer.text, False
    checks = torch.library.opcheck(torch.ops.optworkers.project, arguments)
    assert set(checks.values()) == {"SUCCESS"}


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
def test_the_result_has_a_type_that_holds_it(dtype):
    y = torch.tensor([400, 100], dtype=dtype, requires_grad=True)
    allocation = Projection(Tree.from_bounds(0, [303, 303], total=601), round=True)(y)
    assert (allocation.dtype, allocation.tolist()) == (torch.float32, [303, 298])
    SIMPLEX(torch.cat([y, y[:1]]) / 1000)[1].backward()
    assert y.grad.dtype == dtype
    assert y.grad.tolist() == pytest.approx([-2 / 3000, 2 / 3000], rel=0.01)


def test_sums_hold_under_autocast():
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        allocation = Policy()(torch.randn(50, 3), torch.full((50,), 7.77))
    torch.testing.assert_close(allocation.sum(dim=1), torch.full((50,), 7.77))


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


def test_the_layer_works_inside_a_compiled_training_step():
    layer, y = Projection(TREE), torch.tensor([2.0, 2, 3, 3], requires_grad=True)
    torch.compile(lambda: (4 * layer(y))[0].backward(), backend="eager")()
    assert y.grad.tolist() == [3, -1, -1, -1]


def test_misuse_is_refused():
    with pytest.raises(InputError, match="floating-point tensor"):
        Projection(TREE)(torch.tensor([1, 2, 3, 4]))
    with pytest.raises(InputError, match=r"`high` has 'nrth'.*Did you mean 'north'"):
        Projection(TREE)(torch.ones(4), high={"nrth": torch.ones(())})
    with pytest.raises(InputError, match="row 1: b is nan"):
        Projection(TREE)(torch.tensor([[1, 1, 1, 1], [1, torch.nan, 1, 1]]))


def test_the_training_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_policy.py"))
    losses = example["train"](steps=150)
    assert np.mean(losses[-10:]) < 0.5 * np.mean(losses[:10])
