"""Who bears a shortfall: weights, priorities and ties in rounding."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from optworkers.errors import InputError
from optworkers.projection import Tree, project
from tests.projection import oracles
from tests.projection.cases import (
    random_call,
    random_proposals,
    random_totals,
    random_tree,
    two_districts,
    weighted_call,
    weighted_options,
)

seeds = st.integers(0, 2**32).map(np.random.default_rng)
flags = st.booleans()
kinds = st.sampled_from(["proportional", "given"])
each_method = pytest.mark.parametrize("method", ["greedy", "joint"])
TREE = Tree.from_dict(two_districts(equals=8))
FOUR = Tree.from_bounds(np.zeros(4))
STEP = 1e-8


def leaf_weights(call, row):
    weights = call.options["weights"]
    if isinstance(weights, str):
        return abs(np.nan_to_num(call.y[row, : len(call.tree.leaf_names)], neginf=0))
    return None if weights is None else weights[row]


def stores(*priorities, **keys):
    leaves = [{"name": f"s{at}", "priority": rank} | keys for at, rank in enumerate(priorities)]
    return Tree.from_dict({"name": "all", "children": leaves})


@each_method
def test_a_proportional_cut(method):
    projected = project([800, 150, 30, 20], FOUR, 900, method, weights="proportional")
    assert projected.allocation == pytest.approx([720, 135, 27, 18])


@given(seeds, flags, flags, kinds)
def test_joint_equals_a_quadratic_program(random, ranged, masks, kind):
    call = weighted_call(random, 1, {"method": "joint"}, ranged, masks, kind)
    tree, y, total = oracles.written_out(call, 0)
    low, high = oracles.written_bounds(tree)
    if total is not None:
        low[-1] = high[-1] = total
    weights = np.where(np.isneginf(call.y[0]), 1, leaf_weights(call, 0))
    expected = oracles.quadratic_program(y, weights, oracles.membership(tree), low, high)
    np.testing.assert_allclose(call.project().allocation[0], expected, atol=1e-4)


@given(seeds)
def test_priorities_equal_a_quadratic_program_for_each_in_turn(random):
    y, weights, priorities = (
        random.normal(2, 3, 7),
        random.uniform(0.2, 5, 7),
        random.integers(0, 3, 7),
    )
    total, found = random.uniform(0, 28), np.zeros(7)
    for priority in np.unique(priorities)[::-1]:  # nearest, given what lower ones can make up for
        own, rest = priorities == priority, total - found.sum()
        count, room = own.sum(), 4 * (priorities < priority).sum()
        sums, low, high = np.vstack([np.eye(count), np.ones(count)]), [0] * count, [4] * count
        found[own] = oracles.quadratic_program(
            y[own], weights[own], sums, [*low, rest - room], [*high, rest]
        )
    projected = project(y, stores(*priorities.tolist(), max=4), total, weights=weights)
    np.testing.assert_allclose(projected.allocation, found, atol=1e-4)


@given(seeds, st.sampled_from([{}, {"group_columns": True}]), *weighted_options[1:], flags)
def test_greedy_equals_exact_arithmetic(random, options, ranged, masks, kind, tied):
    call = weighted_call(random, 2, options, ranged, masks, kind)
    call = call._replace(y=np.round(call.y / 2) * 2) if tied else call
    rows = [oracles.greedy(*oracles.written_out(call, r), leaf_weights(call, r)) for r in (0, 1)]
    np.testing.assert_allclose(call.project().allocation, rows, atol=1e-9)


@given(
    seeds,
    st.sampled_from(["tied", "far", "wild", "offset"]),
    st.sampled_from(["greedy", "joint"]),
    kinds,
    flags,
)
@settings(max_examples=300)
def test_extreme_weights_keep_every_bound(random, style, method, kind, whole):
    tree = random_tree(random, whole)
    for node in tree.nodes if method == "greedy" else ():
        node.priority = float(random.integers(2))
    tree, shape = Tree(tree.to_dict()), (30, len(tree.leaf_names))
    y, totals = random_proposals(random, style, shape), random_totals(random, tree, 30, whole)
    weights = 10 ** random.uniform(-40, 40, shape) if kind == "given" else kind
    projected = project(y, tree, totals, method, weights=weights)
    size = max(abs(projected.allocation).max(), 100)
    assert oracles.violation(tree, projected.allocation, totals) < 1e-12 * size
    assert np.isfinite(projected.jacobian()).all()
    last = project(
        y[-1], tree, totals[-1], method, weights=weights[-1] if kind == "given" else kind
    )
    np.testing.assert_array_equal(last.allocation, projected.allocation[-1])
    if whole and style == "tied":
        rounded = project(y, tree, totals, method, weights=weights, round=True).allocation
        assert oracles.violation(tree, rounded, totals) == 0


@given(seeds, *weighted_options)
@settings(max_examples=300)
def test_gradients_equal_finite_differences(random, options, ranged, masks, kind):
    call = weighted_call(random, 9, options, ranged, masks, kind)
    steps = {name: random.normal(size=getattr(call, name).shape) for name in ("y", "low", "high")}
    least, most = call.tree.total_range()
    steps["total"] = random.normal(size=9) * (not ranged and most - least > 1e-9)

    def moved(size):
        names = [name for name in steps if getattr(call, name) is not None]
        return call.project(**{name: getattr(call, name) + size * steps[name] for name in names})

    expected = (moved(STEP).allocation - moved(-STEP).allocation) / (2 * STEP)
    projected, upstream = call.project(), random.normal(size=expected.shape)
    by_proposal, by_total = projected.vjp(upstream)
    gradient = np.column_stack([by_proposal, *projected.vjp_bounds(upstream), by_total])
    change = (gradient * np.column_stack(list(steps.values()))).sum(axis=1)
    np.testing.assert_allclose(change, (upstream * expected).sum(axis=1), atol=1e-4, rtol=1e-4)
    dense = np.einsum("rik,rk->ri", projected.jacobian(), upstream)
    np.testing.assert_allclose(dense, np.column_stack([by_proposal, by_total]), atol=1e-9)


@given(seeds, st.sampled_from(["greedy", "joint"]), st.sampled_from(["proportional", None]))
@settings(max_examples=200)
def test_at_a_kink_the_total_still_places_all_of_a_change(random, method, weights):
    tree = random_tree(random, whole=True)
    for node in tree.nodes if method == "greedy" else ():
        node.priority = float(random.integers(3))
    tree, y = Tree(tree.to_dict()), random_proposals(random, "tied", (20, len(tree.leaf_names)))
    projected = project(y, tree, random_totals(random, tree, 20, True), method, weights=weights)
    assume(np.ptp(tree.total_range()) > 0)
    np.testing.assert_allclose(projected.jacobian()[:, -1].sum(axis=1), 1)
    np.testing.assert_allclose(projected.jacobian()[:, :-1].sum(axis=2), 0, atol=1e-9)


@each_method
def test_who_asks_for_nothing_gets_a_surplus_last(method):
    y, tree = [[3, 0, -np.inf, 1]] * 2 + [[0, 0, -np.inf, 0]], Tree.from_bounds(0, [6, 9, 9, 3])
    projected = project(y, tree, [8, 11, 6], method, weights="proportional")
    assert projected.allocation[0].tolist() == [6, 0, 0, 2]
    np.testing.assert_allclose(projected.allocation[1:], [[6, 2, 0, 3], [2, 2, 0, 2]])
    np.testing.assert_allclose(projected.jacobian()[1], [[0] * 4] * 4 + [[0, 1, 0, 0]])


@pytest.mark.parametrize("little", [0, 1e-9])
def test_only_joint_looks_past_a_group_to_spare_who_asks_for_nothing(little):
    """Under `greedy`, groups of equal weight move equally, with no jump as a proposal reaches 0."""
    y, high = [5, little, 5, 0], [5, 99, 99, 99]
    groups = [{"name": g, "children": [{"name": g + "1"}, {"name": g + "2"}]} for g in "ab"]
    tree = Tree.from_dict({"name": "all", "equals": 20, "children": groups})
    for method, expected in (("greedy", [5, 5, 10, 0]), ("joint", [5, 0, 15, 0])):
        found = project(y, tree, method=method, high=high, weights="proportional").allocation
        assert found == pytest.approx(expected, abs=1e-6)


def test_a_lower_priority_gives_and_takes_first():
    totals = [12, 9, 5, 3, 20]
    projected = project([[4, 4, 4]] * 5, stores(2, -1, 0, max=9), totals)
    np.testing.assert_allclose(
        projected.allocation, [[4, 4, 4], [4, 1, 4], [4, 0, 1], [3, 0, 0], [4, 9, 7]]
    )
    with pytest.raises(InputError, match="'all/s0': `priority` needs the method 'greedy'"):
        project([4, 4], stores(1, 0), 3, "joint")


def test_a_range_of_one_point_is_pressed_as_its_priority_says():
    def pressed(priority):
        bounds = {"s0": 2}
        projected = project([3, 9], stores(priority, 0), 11.5, low=bounds, high=bounds)
        short = project([3, 9], stores(priority, 0), 10.5, low=bounds, high=bounds)
        return [np.array(each.vjp_bounds([1, 0]))[:, 0].tolist() for each in (projected, short)]

    assert pressed(1) == [[0, 1], [0, 1]]
    assert pressed(-1) == [[0, 1], [1, 0]]
    ranged = project([3, 9], stores(-1, 0), low={"s0": 2}, high={"s0": 2, "all": 20})
    assert np.array(ranged.vjp_bounds([1, 0]))[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize(
    "weights", [[3, 1, 1, 1], [[3, 1, 1, 1]], {"a": 3}, {"a": [3]}, pd.Series({"b": 1, "a": 3})]
)
def test_weights_are_given_as_bounds_are(weights):
    assert project([[3, 2, 3, 3]], TREE, weights=weights).allocation.tolist() == [
        [1.5, 1.5, 2.5, 2.5]
    ]


def test_changing_the_proposals_leaves_the_derivatives_right():
    y = np.array([1.0, 2, 3, 4])
    projected = project(y, FOUR, 5, weights="proportional")
    y[:] = 0
    assert projected.vjp([1, 0, 0, 0])[0] == pytest.approx([0.45, -0.05, -0.05, -0.05])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        *[
            ([[1] * 4, [1, bad, 1, 1]], "row 1: the weight of b is")
            for bad in (0, -1, np.nan, np.inf)
        ],
        ("equal", "must be 'proportional' or numbers"),
        ({"north": 2}, "the group 'north'"),
        ({"e": 2}, "'e', which is no node"),
        ([1] * 6, r"shape \(6,\).*a number for each leaf\."),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(InputError, match=message):
        project(np.ones((2, 4)), TREE, weights=weights)


@pytest.mark.parametrize("tied", [20, 2])
def test_rounding_favours_no_column(tied):
    y = np.random.default_rng(0).poisson(30, (20_000, 20)).astype(float)
    y[:, :tied] += 0.5
    tree = Tree.from_bounds(np.zeros(20))
    rounded = project(y, tree, y.sum(axis=1), round=True).allocation
    np.testing.assert_allclose((rounded - y).mean(axis=0), 0, atol=0.015)  # four standard errors
    for other in (y[7], y[7].astype(np.float32)):
        assert (project(other, tree, y[7].sum(), round=True).allocation == rounded[7]).all()


@given(seeds, st.sampled_from([{}, {"method": "joint"}]), st.sampled_from(["proportional", None]))
@settings(max_examples=30)
def test_a_row_that_cannot_be_projected_may_be_left_nan(random, options, weights):
    call = random_call(random, 9, options | {"weights": weights})
    whole, bad = call.project(), np.isin(np.arange(9), [1, 4, 8])
    call.y[1, 0], call.low[4, 0], call.high[4, 0], call.high[8, -1] = (
        np.nan,
        2,
        1,
        call.total[8] - 1,
    )
    partial = call.project(on_infeasible="nan")
    assert np.isnan(partial.allocation[bad]).all() and np.isnan(partial.distance[bad]).all()
    np.testing.assert_array_equal(partial.allocation[~bad], whole.allocation[~bad])
    for name in ("vjp", "vjp_bounds"):
        found, expected = (
            np.column_stack(getattr(p, name)(p.allocation)) for p in (partial, whole)
        )
        np.testing.assert_array_equal(found, np.where(bad[:, None], 0, expected))


@each_method
def test_one_row_of_weights_acts_as_if_repeated(method):
    y, upstream = np.random.default_rng(0).normal(2, 1, (2, 21, 4))
    once, repeated = (
        project(y, TREE, method=method, weights=np.tile([1, 2, 3, 5], times))
        for times in (1, (21, 1))
    )
    for read in (lambda p: p.allocation, lambda p: p.jacobian(), lambda p: p.vjp(upstream)):
        np.testing.assert_equal(read(once), read(repeated))
