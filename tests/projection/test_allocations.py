import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optworkers.projection import Tree, project
from tests.projection import oracles
from tests.projection.cases import random_proposals, random_totals, random_tree, two_districts

seeds = st.integers(0, 2**32).map(np.random.default_rng)
styles = st.sampled_from(["smooth", "tied", "far"])
methods = st.sampled_from(["greedy", "joint"])


def random_batch(random, style, rows, whole=False, group_columns=False):
    tree = random_tree(random, whole)
    y = random_proposals(random, style, (rows, len(tree.proposal_names(group_columns))))
    return tree, y, random_totals(random, tree, rows, whole)


@pytest.mark.parametrize("name", ["ambulances", "bikes", "bikes_flat"])
def test_sample_data(shared_data, name):
    folder = shared_data / "projection" / name
    tree = Tree.from_json(folder / "tree.json")
    expected = pq.read_table(folder / "expected.parquet").to_pydict()
    rows = pq.read_table(folder / "rows.parquet").take(expected["row"])
    assert abs(project(rows, tree).allocation - expected["greedy_allocation"]).max() < 1e-8
    assert (
        abs(project(rows, tree, method="joint").distance - expected["joint_distance"]).max() < 1e-7
    )


@given(seeds, styles, st.booleans(), st.booleans())
def test_greedy_equals_exact_arithmetic(random, style, whole, group_columns):
    tree, y, totals = random_batch(random, style, 3, whole, group_columns)
    projected = project(y, tree, totals, group_columns=group_columns)
    expected = np.array([oracles.greedy(tree, *row) for row in zip(y, totals, strict=True)])
    np.testing.assert_allclose(projected.allocation, expected, atol=1e-9)
    distance = abs(expected - y[:, : len(tree.leaf_names)]).sum(axis=1)
    np.testing.assert_allclose(projected.distance, distance, atol=1e-8)


@given(seeds, styles, st.booleans())
def test_joint_is_nearest_in_l1_and_in_least_squares(random, style, whole):
    tree, (y,), (total,) = random_batch(random, style, 1, whole)
    projected = project(y, tree, total, "joint")
    assert projected.distance == pytest.approx(oracles.least_l1_distance(tree, y, total), abs=1e-7)
    assert oracles.least_squares_gap(tree, y, total, projected.allocation) < 1e-6


@given(seeds, styles)
@settings(max_examples=30)
def test_greedy_is_l1_optimal_at_one_node(random, style):
    tree = random_tree(random, levels=1, widest=12)
    y = random_proposals(random, style, (len(tree.leaf_names),))
    least = oracles.least_l1_distance(tree, y, tree.total)
    assert project(y, tree).distance == pytest.approx(least, abs=1e-7)


@given(seeds, st.sampled_from(["smooth", "tied", "far", "wild", "offset"]), methods, st.booleans())
@settings(max_examples=300)
def test_always_feasible(random, style, method, whole):
    tree, y, totals = random_batch(random, style, 50, whole)
    allocation = project(y, tree, totals, method).allocation
    assert oracles.violation(tree, allocation, totals) < 1e-12 * max(abs(allocation).max(), 100)


@given(seeds, st.sampled_from(["wild", "offset"]))
def test_huge_proposals_cost_the_answer_no_digits(random, style):
    high = random.uniform(0, 5, 7)
    y, total = random_proposals(random, style, (7,)), random.uniform(0, high.sum())
    expected = np.array(oracles.exact_box_simplex(y, np.zeros(7), high, total), float)
    allocation = project(y, Tree.from_bounds(0, high), total).allocation
    np.testing.assert_allclose(allocation, expected, atol=1e-12)


@given(seeds, styles, methods)
@settings(max_examples=200)
def test_rounding_keeps_every_bound_and_stays_next_to_the_real_point(random, style, method):
    tree, y, totals = random_batch(random, style, 50, whole=True)
    real = project(y, tree, totals, method)
    rounded = project(y, tree, totals, method, round=True)
    assert (rounded.allocation % 1 == 0).all()
    assert oracles.violation(tree, rounded.allocation, totals) == 0
    assert abs(tree.shares(rounded.allocation) - tree.shares(real.allocation)).max() < 1 - 1e-9
    np.testing.assert_array_equal(rounded.jacobian(), real.jacobian())
    np.testing.assert_allclose(rounded.distance, abs(rounded.allocation - y).sum(axis=1))


@given(seeds)
def test_rounding_gives_spare_units_to_the_largest_remainders(random):
    y = random.integers(0, 40, 30) / 8
    y[-1] += -y.sum() % 1
    rounded = project(y, Tree.from_bounds(np.zeros(30)), y.sum(), round=True).allocation
    assert rounded.sum() == y.sum()
    assert (y % 1)[rounded > y].min() >= (y % 1)[rounded <= y].max()


def test_rounding_first_moves_bounds_inwards():
    tree = Tree.from_bounds([0.5, 0, 0], [9, 2.9, 9])
    assert project([0, 9, 0], tree, 3, round=True).allocation.tolist() == [1, 2, 0]


@given(seeds, styles, methods, st.booleans())
def test_a_row_does_not_depend_on_its_batch(random, style, method, whole):
    tree, y, totals = random_batch(random, style, 11, whole)
    y[::3] = random_proposals(random, "offset", y[::3].shape)
    together = project(y, tree, totals, method)
    for row in range(11):
        alone = project(y[row], tree, totals[row], method)
        np.testing.assert_array_equal(alone.allocation, together.allocation[row])
        np.testing.assert_array_equal(alone.jacobian(), together.jacobian()[row])


@given(seeds, methods, st.booleans())
@settings(max_examples=40)
def test_row_bounds_act_as_if_written_in_the_tree(random, method, whole):
    tree, y, totals = random_batch(random, "smooth", 9, whole)
    inside = project(-y, tree, totals, round=whole).allocation
    low, high = inside - random.uniform(0, 2, y.shape), inside + random.uniform(0, 2, y.shape)
    together = project(y, tree, totals, method, low=low, high=high, round=whole)
    for row in range(9):
        copy = Tree.from_dict(tree.to_dict())
        for leaf, least, most in zip(copy.nodes, low[row], high[row], strict=False):
            leaf.lower, leaf.upper = max(leaf.lower, least), min(leaf.upper, most)
        own_tree = Tree.from_dict(copy.to_dict() | {"equals": None})
        alone = project(y[row], own_tree, totals[row], method, round=whole)
        np.testing.assert_allclose(together.allocation[row], alone.allocation, atol=1e-10)
        np.testing.assert_allclose(together.jacobian()[row], alone.jacobian(), atol=1e-10)


@pytest.mark.parametrize("method", ["greedy", "joint"])
def test_a_feasible_proposal_is_returned_as_it_is(method):
    y = np.array([0.1, 3.7, 1.0, 0.0])
    projected = project(y, Tree.from_dict(two_districts()), 4.8, method)
    assert projected.allocation.tolist() == y.tolist()
    assert projected.distance == 0


@pytest.mark.parametrize("method", ["greedy", "joint"])
def test_the_deepest_tree(method):
    node = {"name": "bottom", "max": 2}
    for level in range(200):
        leaf = {"name": f"leaf{level}", "max": 2}
        node = {"name": f"g{level}", "min": level / 2, "max": level + 2, "children": [leaf, node]}
    tree = Tree.from_dict(node)
    y = np.random.default_rng(0).normal(1, 2, (9, 201))
    assert oracles.violation(tree, project(y, tree, 150, method).allocation, 150) < 1e-10
