import dataclasses
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from optworkers.errors import InputError
from optworkers.projection import Tree, project
from tests.projection import oracles
from tests.projection.cases import random_proposals, random_totals, random_tree, two_districts

seeds = st.integers(0, 2**32).map(np.random.default_rng)
options = st.sampled_from([{}, {"method": "joint"}, {"group_columns": True}])
STEP = 1e-6


def random_row(random, style, whole, options):
    tree = random_tree(random, whole)
    width = len(tree.proposal_names(options.get("group_columns", False)))
    return tree, random_proposals(random, style, (width,)), random_totals(random, tree, 1, whole)[0]


@given(seeds, st.sampled_from(["smooth", "far"]), st.booleans(), options)
def test_jacobian_by_proposals_equals_finite_differences(random, style, whole, options):
    tree, y, total = random_row(random, style, whole, options)
    steps = STEP * np.eye(len(y))
    after, before = (project(y + s, tree, total, **options).allocation for s in (steps, -steps))
    jacobian = project(y, tree, total, **options).jacobian()
    np.testing.assert_allclose(jacobian[:-1], (after - before) / (2 * STEP), atol=1e-5)


@given(seeds, st.sampled_from(["smooth", "far", "tied"]), st.booleans(), options)
def test_jacobian_by_the_total_places_all_of_a_change(random, style, whole, options):
    tree, y, total = random_row(random, style, whole, options)
    least, most = tree.total_range()
    assume(most - least > 1e-9)
    by_total = project(y, tree, total, **options).jacobian()[-1]
    assert by_total.sum() == pytest.approx(1)
    if style != "tied":
        step = STEP if total < most else -STEP
        before, after = project([y, y], tree, [total, total + step], **options).allocation
        np.testing.assert_allclose(by_total, (after - before) / step, atol=1e-5)


def test_jacobian_equals_the_kkt_system_where_that_is_regular():
    random = np.random.default_rng(0)
    compared = 0
    for _ in range(150):
        k = random.integers(2, 6)
        low, high, y = np.zeros(k), random.uniform(1, 2, k), random.normal(1, 4, k)
        total = random.uniform(0, high.sum())
        if (expected := oracles.kkt_jacobian(y, low, high, total)) is not None:
            jacobian = project(y, Tree.from_bounds(low, high), total).jacobian()
            np.testing.assert_allclose(jacobian, expected, atol=1e-9)
            compared += 1
    assert compared >= 20


@given(seeds, options)
def test_vjp_is_the_product_with_the_dense_jacobian(random, options):
    tree, y, _ = random_row(random, "tied", True, options)
    y = y + random.integers(0, 2, (11, len(y)))
    projected = project(y, tree, **options)
    upstream = random.normal(size=projected.allocation.shape)
    expected = np.einsum("rik,rk->ri", projected.jacobian(), upstream)
    np.testing.assert_allclose(np.column_stack(projected.vjp(upstream)), expected, atol=1e-12)


@pytest.mark.parametrize("method", ["greedy", "joint"])
@pytest.mark.parametrize(
    ("y", "total", "by_total"),
    [
        pytest.param([9, 1, 0], 4, [0, 1, 0], id="the next to rise"),
        pytest.param([9, 0, 0], 4, [0, 0.5, 0.5], id="tied to rise"),
        pytest.param([1, 3, 2], 0, [0, 1, 0], id="empty"),
        pytest.param([1, 3, 2], 12, [1, 0, 0], id="full, so the first to fall"),
    ],
)
def test_with_no_free_leaf_only_the_total_has_an_effect(method, y, total, by_total):
    jacobian = project(y, Tree.from_bounds(0, [4, 4, 4]), total, method).jacobian()
    assert jacobian.tolist() == [[0, 0, 0]] * 3 + [by_total]


def test_a_leaf_exactly_on_its_bound_counts_as_held():
    projected = project([4, 1, 2], Tree.from_bounds(0, [4, 4, 4]), 7)
    assert projected.derivatives.free.tolist() == [False, True, True]
    assert projected.derivatives.follows.tolist() == [False, True, True]
    assert projected.jacobian().tolist() == [
        [0, 0, 0],
        [0, 0.5, -0.5],
        [0, -0.5, 0.5],
        [0, 0.5, 0.5],
    ]


def test_leaves_with_equal_bounds_never_move():
    projected = project([5, 0], Tree.from_bounds([1, 2], [1, 2]), 3)
    assert projected.allocation.tolist() == [1, 2]
    assert not projected.jacobian().any()


def test_memory_is_linear_in_the_leaves():
    tree, y = Tree.from_bounds(np.zeros(10_000), 1, total=900), np.linspace(0, 1, 10_000)
    project(y, tree).vjp(y)
    tracemalloc.start()
    project(y, tree).vjp(y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000 * len(y)
    with pytest.raises(InputError, match=r"\(100000, 10001, 10000\) take 80,008.0 GB.*`vjp`"):
        dataclasses.replace(project(y, tree).derivatives, batch_shape=(100_000,)).dense()


def test_upstream_of_another_shape_is_refused():
    projected = project(np.ones((3, 4)), Tree.from_dict(two_districts(equals=8)))
    with pytest.raises(InputError, match=r"shape \(4, 3\), not the allocation's \(3, 4\)"):
        projected.vjp(np.ones((4, 3)))
