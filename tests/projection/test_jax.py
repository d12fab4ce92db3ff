import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optworkers.errors import InputError
from optworkers.projection import Tree
from tests.projection.cases import two_districts, weighted_call, weighted_options

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

from optworkers.projection.jax import project  # noqa: E402

TREE = Tree.from_dict(two_districts(equals=8))
SIMPLEX = Tree.from_bounds(np.zeros(3), total=1)
seeds = st.integers(0, 2**32).map(np.random.default_rng)
calls = st.builds(weighted_call, seeds, st.just(3), *weighted_options)


@given(calls)
@settings(max_examples=10)
def test_jit_grad_and_vmap_give_what_numpy_does(call):
    by_row = {key: value for key, value in call.options.items() if isinstance(value, np.ndarray)}

    def loss(y, total, low, high, by_row):
        allocation = project(y, call.tree, total, low=low, high=high, **call.options | by_row)
        return jnp.sin(allocation).sum(), allocation

    with jax.enable_x64():
        step = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2, 3), has_aux=True)))
        gradients, allocation = step(call.y, call.total, call.low, call.high, by_row)
    projected = call.project()
    upstream = np.cos(projected.allocation)
    np.testing.assert_array_equal(allocation, projected.allocation)
    expected = *projected.vjp(upstream), *projected.vjp_bounds(upstream)
    for found, wanted in zip(gradients, expected, strict=True):
        if found is not None:
            np.testing.assert_allclose(found, wanted, atol=1e-10)


@pytest.mark.parametrize("method", ["greedy", "joint"])
@pytest.mark.parametrize("kind", [None, "proportional", "given"])
def test_both_modes_equal_finite_differences_to_the_second_order(method, kind):
    def curved(y, total, north, weights):
        weights = weights if kind == "given" else kind
        return jnp.sin(project(y, TREE, total, method, high={"north": north}, weights=weights))

    with jax.enable_x64():
        y, weights = jnp.asarray(np.random.default_rng(0).normal(2, 1, (3, 4))), jnp.arange(1.0, 5)
        check_grads(
            curved, (y, jnp.asarray(7.5), jnp.asarray([3.0, 3.5, 9]), weights), order=2, eps=1e-6
        )


SHARDED = """
import jax, numpy as np
from optworkers.projection import Tree
from optworkers.projection.jax import project

jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
tree, rows, y = Tree.from_bounds(0, [5, 5, 5]), jax.P("i"), np.arange(1.0, 13).reshape(4, 3) % 5
for weights in (None, "proportional"):
    def layer(y, total):
        return project(y, tree, total, weights=weights)

    def gradients(layer):
        return jax.jit(jax.grad(lambda *args: (layer(*args) ** 2).sum(), (0, 1)))

    for specs, args in (((rows, jax.P()), (y, 7.5)), ((jax.P(), rows), (y[:1], np.arange(6.5, 8)))):
        def each(y, total):
            return layer(y, total[0] if np.ndim(total) else total)

        sharded = jax.shard_map(each, mesh=mesh, in_specs=specs, out_specs=rows)
        whole = gradients(lambda y, total: layer(y + np.zeros((max(len(y), 2), 3)), total))
        for found, wanted in zip(gradients(sharded)(*args), whole(*args), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)
    own = jax.grad(lambda y: (layer(y, 7.5) ** 2).sum())
    inside = jax.shard_map(own, mesh=mesh, in_specs=rows, out_specs=rows)
    np.testing.assert_allclose(inside(y), own(y), atol=1e-4)
"""


def test_gradients_under_shard_map():
    """In a process of its own, since the number of devices is fixed at JAX's first use."""
    subprocess.run([sys.executable, "-c", SHARDED], check=True)


def test_an_infeasible_row_is_nan_and_has_a_zero_gradient():
    def loss(y):
        return (project(y, TREE, [7, 99], weights="proportional", on_infeasible="nan") ** 2).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(jnp.array([[1.0, 0, 3, 2]] * 2))
    assert jnp.isnan(value) and jnp.isfinite(gradient).all()
    assert gradient.any(axis=1).tolist() == [True, False]


def test_a_hessian_in_single_precision():
    hessian = jax.jit(jax.hessian(lambda y: (project(y, SIMPLEX) ** 2).sum() / 2))
    np.testing.assert_allclose(hessian(jnp.array([0.5, 0.3, 0.4])), np.eye(3) - 1 / 3, atol=1e-6)


def test_the_layer_works_inside_a_scan():
    def rolled_out(y):
        return jax.lax.scan(lambda y, _: (project(2 * y, SIMPLEX), None), y, length=2)[0][0]

    gradient = jax.jit(jax.grad(rolled_out))(jnp.array([0.35, 0.3, 0.35]))
    np.testing.assert_allclose(gradient, np.array([8, -4, -4]) / 3, rtol=1e-6)


def test_the_result_has_a_type_that_holds_it():
    tree = Tree.from_bounds(0, [303, 303], total=601)
    allocation = project(jnp.array([400, 100], jnp.bfloat16), tree, round=True)
    assert (allocation.dtype, allocation.tolist()) == (jnp.float32, [303, 298])
    assert project({"d": 2, "c": 1, "b": 3, "a": 5}, TREE).tolist() == [4, 2, 1, 1]
    assert jax.jit(lambda y: project(y, TREE))(jnp.ones((0, 4))).shape == (0, 4)


def test_a_bad_row_is_named_under_jit_too():
    y = jnp.array([[1, 1, 1, 1], [1, jnp.nan, 1, 1]])
    with pytest.raises(InputError, match="row 1: b is nan"):
        project(y, TREE)
    with pytest.raises(jax.errors.JaxRuntimeError, match="row 1: b is nan"):
        jax.jit(lambda y: project(y, TREE))(y).block_until_ready()
    with pytest.raises(InputError, match="must have 4 proposals"):
        jax.jit(lambda y: project(y, TREE))(jnp.ones(3))
