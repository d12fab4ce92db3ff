"""What is peculiar to branch and cut. HiGHS is switched off."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.problem import Constraint, Feature, Instances, Limits, Prices
from optworkers.counterfactual.problem.solution import Status, Stop
from optworkers.counterfactual.solvers.branch_cut.backend import BranchAndCut
from optworkers.counterfactual.solvers.branch_cut.presolve import presolve
from tests.counterfactual import cases
from tests.counterfactual.cases import (
    MARGIN,
    network_problem,
    random_network,
    score,
)
from tests.counterfactual.network_cases import attempt, endless_case

SETTLED = (Status.OPTIMAL, Status.SATISFIED)


def solve(*case, **options):
    return cases.solve(*case, **options, backends=[BranchAndCut])


def linear_problem(weights, features, **options):
    network = Network((), Layer(np.array([weights], float), np.zeros(1)))
    return network_problem(network, tuple(features), **options)


def wide_problem(seed, n_features, widths, **options):
    rng = np.random.default_rng(seed)
    features = tuple(Feature(f"x{i}", 0, 1) for i in range(n_features))
    problem = network_problem(random_network(rng, n_features, widths, True), features, **options)
    return problem, rng.random((40, n_features))


def assert_agrees_with_milp(problem, row, lower, upper):
    found = solve(problem, row, lower, upper)
    least = cases.least_cost_by_milp(problem, row, lower + MARGIN, upper - MARGIN)
    if least == np.inf:
        assert found.status[0] == Status.INFEASIBLE
        return
    assert found.status[0] in SETTLED
    assert found.cost[0] == pytest.approx(least, rel=2e-4, abs=1e-6)
    assert found.lower_bound[0] <= least + 1e-6
    assert lower <= score(problem, found.answer)[0] <= upper


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**31),
    widths=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    sparsity=st.sampled_from([0, 0.001, 0.1, 10]),
    is_coarse=st.booleans(),
    is_concave=st.booleans(),
)
def test_continuous_problems_agree_with_the_milp(seed, widths, sparsity, is_coarse, is_concave):
    """Coarse weights and rows make ties, dead neurons and starts on a kink."""
    rng = np.random.default_rng(seed)
    network = random_network(rng, 5, widths, convex=True)
    row = rng.uniform(-1.2, 1.2, 5)
    if is_coarse:
        layers = [Layer(*map(np.round, layer)) for layer in (*network.hidden, network.output)]
        network, row = Network(tuple(layers[:-1]), layers[-1]), np.round(2 * row) / 2
    features = tuple(Feature(f"x{i}", -1, 1) for i in range(5))
    problem = network_problem(
        network.negated() if is_concave else network, features, sparsity=sparsity
    )
    centre = score(problem, row)[0] + 4 * rng.normal()
    lower, upper = [(centre, np.inf), (-np.inf, centre), (centre - 0.1, centre + 0.1)][seed % 3]
    assert_agrees_with_milp(problem, row, lower, upper)


@pytest.mark.parametrize("n_networks", [1, 2])
def test_raising_by_many_uneven_changes_matches_enumeration(n_networks):
    """Such trees are deep, and most corners of their secants are bounded by an earlier plane."""
    corners = (np.arange(2**14)[:, None] >> np.arange(14) & 1).astype(float)
    for seed in range(100):
        rng = np.random.default_rng(seed)
        weights, strengths = rng.uniform(0.2, 1, 14), rng.lognormal(0, 0.5, 14)
        features = [Feature(f"x{at}", 0, 1, weights[at], integer=True) for at in range(14)]
        networks = [random_network(rng, 14, (30,), True) for _ in range(n_networks)]
        for network in networks:
            network.hidden[0].weights[:] *= strengths
        problem = network_problem(networks[0], features, time_limit=30)
        predictors = tuple(cases.predictor_of(network, problem.space) for network in networks)
        problem = replace(problem, predictors=predictors)
        scores = problem.score(corners)
        lower = np.quantile(scores, rng.uniform(0.6, 0.95), axis=0) + 1e-3
        costs = (corners @ (weights + problem.space.sparsity))[(scores >= lower).all(axis=1)]
        found = solve(problem, corners[0], lower[None], np.inf, margin=1e-9)
        assert found.status[0] in SETTLED, seed
        assert found.cost[0] == pytest.approx(costs.min(), rel=1e-4), seed


@pytest.mark.parametrize("sense", [1, -1])
def test_drift_on_an_equality_loses_no_node(sense):
    """A lost node would leave the reach without a bound."""
    for seed in range(300):
        rng = np.random.default_rng(seed)
        count = int(rng.integers(4, 10))
        features = [Feature(f"x{at}", -4, 4, integer=seed % 2 == 0) for at in range(count)]
        row, every = rng.integers(-3, 4, count) * 1.0, rng.integers(-2, 3, (2, count)) * 1.0
        totals = every @ row + rng.integers(-1, 2, 2)
        rules = map(Constraint, every, totals, totals)
        network = random_network(rng, count, (12, 8), convex=True)
        problem = network_problem(network, features, rules, max_changes=3)
        far = cases.instance(problem, row, *sorted([sense * 1e4, sense * np.inf]))
        assert sense * BranchAndCut(problem).reach(far).bound[0] < np.inf, seed


def test_alternatives_end_when_there_are_no_more():
    problem = linear_problem(
        [1, 1], [Feature("a", 0, 1), Feature("b", 0, 1, 2)], alternatives=10**6
    )
    found = solve(problem, [0, 0], 0.5, np.inf)
    assert found.cost == pytest.approx([0.6, 1.1], rel=1e-4)
    assert not found.stop.any()


def test_an_alternative_that_the_limit_cuts_off_is_not_taken_for_the_last(monkeypatch):
    usual = BranchAndCut.solve

    def with_no_time_for_alternatives(self, instances, deadline):
        attempts = usual(self, instances, deadline)
        if instances.excluded.size:
            attempts.found[:], attempts.lower_bound[:], attempts.stop[:] = False, 0, Stop.TIME_LIMIT
        return attempts

    monkeypatch.setattr(BranchAndCut, "solve", with_no_time_for_alternatives)
    problem = linear_problem([1, 1], [Feature("a", 0, 1), Feature("b", 0, 1)], alternatives=2)
    assert solve(problem, [0, 0], 0.5, np.inf).stop.tolist() == [Stop.TIME_LIMIT]


def test_several_integers_can_stop_short_of_their_bounds():
    features = [Feature("a", 0, 9, 0.5, integer=True), Feature("b", 0, 9, 0.4, integer=True)]
    found = solve(linear_problem([3, 2], features, sparsity=0), [0, 0], 13.9, np.inf)
    assert found.answer.tolist() == [[4, 1]]


def test_a_step_that_jumps_over_the_band_is_taken_back_by_another_feature():
    features = [Feature("step", 0, 3, 0.1, integer=True), Feature("trim", -1, 0, 1.0)]
    found = solve(linear_problem([10, 4], features), [0, 0], 7, 8)
    assert found.answer[0] == pytest.approx([1, -0.5], abs=1e-4)


def test_a_target_reachable_only_inside_the_margin_is_unknown():
    problem = linear_problem([1], [Feature("x", 0, 1)])
    found = solve(problem, [[0.5]] * 3, [0.9, 0.9995, 1.0005], np.inf, margin=1e-3)
    assert found.status.tolist() == [Status.OPTIMAL, Status.UNKNOWN, Status.INFEASIBLE]
    assert not found.stop.any()


def test_a_row_stopped_by_the_limit_keeps_a_valid_answer_and_a_true_bound():
    problem, rows = wide_problem(1, 14, (12, 8), time_limit=60)
    lower = score(problem, rows) + 30
    proved = solve(problem, rows, lower, np.inf)
    stopped = solve(replace(problem, time_limit=1e-9), rows, lower, np.inf)
    cut_short = stopped.status == Status.FEASIBLE
    assert cut_short.any()
    assert (stopped.achieved[cut_short, 0] >= lower[cut_short]).all()
    assert (stopped.lower_bound[cut_short] <= proved.cost[cut_short]).all()
    assert (stopped.cost[cut_short] >= proved.lower_bound[cut_short]).all()


@pytest.mark.parametrize("change", [-15, 15])
def test_a_rows_answer_does_not_depend_on_its_batch(change):
    problem, rows = wide_problem(2, 20, (16, 8))
    problem = cases.with_space(problem, constraints=(Constraint(np.ones(20), 8, 12, "total"),))
    centre = score(problem, rows) + change
    together = solve(problem, rows, centre - 1, centre + 1)
    backwards = solve(problem, rows[::-3], centre[::-3] - 1, centre[::-3] + 1)
    assert (together.status == Status.OPTIMAL).any()
    np.testing.assert_array_equal(together.answer[::-3], backwards.answer)
    np.testing.assert_array_equal(together.achieved[::-3], backwards.achieved)


def test_features_of_very_different_sizes_give_the_same_costs():
    problem, rows = wide_problem(3, 10, (12, 8))
    sizes = np.logspace(-3, 6, 10)
    layers = [
        Layer(np.hstack([weights[:, :10] / sizes, weights[:, 10:]]), bias)
        for weights, bias in (
            *problem.predictors[0].network.hidden,
            problem.predictors[0].network.output,
        )
    ]
    features = tuple(Feature(f"x{i}", 0, size, 1 / size) for i, size in enumerate(sizes))
    unscaled = network_problem(Network(tuple(layers[:-1]), layers[-1]), features)
    centre = score(problem, rows) + np.tile([-20, 20], 20)
    expected = solve(problem, rows, centre - 1, centre + 1)
    found = solve(unscaled, rows * sizes, centre - 1, centre + 1)
    np.testing.assert_array_equal(found.status, expected.status)
    np.testing.assert_allclose(found.cost, expected.cost, rtol=2e-4)


@pytest.mark.parametrize("change", [-10, 10])
@pytest.mark.parametrize("vast", [1e9, 1e20])
def test_bounds_that_stand_for_no_limit_change_no_cost(change, vast):
    problem, rows = wide_problem(5, 12, (16, 8))
    band = np.sort([score(problem, rows) + change, np.full(len(rows), change * np.inf)], axis=0)
    wide, vaster = (
        solve(
            cases.with_space(
                problem,
                features=tuple(replace(f, low=-end, high=end) for f in problem.space.features),
            ),
            rows,
            *band,
        )
        for end in (100, vast)
    )
    np.testing.assert_array_equal(vaster.status, Status.OPTIMAL)
    np.testing.assert_allclose(vaster.cost, wide.cost, rtol=2e-4)


def test_presolve_folds_a_layer_without_skips_or_biases_and_keeps_the_score():
    rng = np.random.default_rng(0)
    first = Layer(rng.normal(size=(6, 3)), np.array([-99, 99, 0, 0, 0, 0.0]))
    second = Layer(np.hstack([np.zeros((4, 3)), rng.random((4, 6))]), np.zeros(4))
    output = Layer(np.hstack([np.zeros((1, 9)), rng.random((1, 4))]), np.ones(1))
    network, anywhere = Network((first, second), output), np.full(3, np.inf)
    smaller, rows = presolve(network, -anywhere, anywhere), rng.uniform(-200, 200, (50, 3))
    assert [len(layer.bias) for layer in smaller.hidden] == [6]
    np.testing.assert_allclose(smaller.score(rows), network.score(rows))


@pytest.mark.parametrize("immutable", [True, False])
def test_presolve_keeps_a_neuron_that_a_row_outside_the_bounds_can_wake(immutable):
    hidden = Layer(np.array([[1.0, 1.0]]), np.array([-5.0]))
    network = Network((hidden,), Layer(np.array([[0, 0, 1.0]]), np.zeros(1)))
    problem = network_problem(
        network, (Feature("x", 0, 1), Feature("y", 0, 1, 9, immutable=immutable))
    )
    assert solve(problem, [1, 10], -np.inf, 5.5).answer[0] == pytest.approx([0.5, 10], abs=1e-4)


def test_each_row_of_a_batch_has_its_own_prices_box_and_sides():
    rng = np.random.default_rng(0)
    network, terms = random_network(rng, 4, (6, 4), True), np.array([1.0, -1, 2, 0])
    singles, expected = [], []
    for _ in range(40):
        ends, weights = np.sort(rng.uniform(-3, 3, (4, 2))), rng.random(4)
        features = [Feature(f"f{at}", *ends[at], weights[at], step=0.5) for at in range(4)]
        rule = Constraint(terms, rng.integers(-6, 2), np.inf)
        problem, row = cases.network_problem(network, features, [rule]), rng.uniform(-2, 2, 4)
        lower = cases.score(problem, row)[0] + 15
        singles.append(cases.instance(problem, row, lower, np.inf))
        answers = cases.candidates(problem, row, lower, np.inf)
        expected.append(cases.cost(problem, row, answers).min(initial=np.inf))
    limits, *rest = zip(*singles, strict=True)
    _, rates, fees, *_ = zip(*(each.prices for each in limits), strict=True)
    prices = Prices(np.arange(40), np.vstack(rates), np.vstack(fees), *limits[0].prices[3:])
    fields = zip(*(each._replace(prices=[0]) for each in limits), strict=True)
    limits = Limits._make(map(np.concatenate, fields))._replace(prices=prices)
    found = BranchAndCut(problem).solve(Instances(limits, *map(np.concatenate, rest)), np.inf)
    assert (found.stop == Stop.FINISHED).all() and 5 < found.found.sum() < 40
    costs = np.where(found.found, problem.space.cost(limits, found.answers), np.inf)
    np.testing.assert_allclose(costs, expected, rtol=2e-4)


@pytest.mark.parametrize("sense", [1, -1])
def test_a_ceiling_shrinks_a_vast_box_to_one_that_is_proved(sense):
    rng = np.random.default_rng(0)
    network, row = cases.random_network(rng, 8, (9, 7), True), rng.normal(size=8)
    tight, vast = (
        cases.network_problem(network, [Feature(f"x{at}", -end, end) for at in range(8)])
        for end in (20, 1e12)
    )
    ends = sorted([cases.score(tight, row)[0] + 30 * sense, sense * np.inf])
    least = attempt(BranchAndCut, tight, row, *ends)[1]
    found, cost = attempt(BranchAndCut, vast, row, *ends, ceiling=2 * least)
    assert found.stop[0] == Stop.FINISHED
    assert cost == pytest.approx(least, rel=2e-4)


def test_an_overdue_round_is_abandoned_without_a_false_bound():
    problem, *case = endless_case(convex=True)
    search = BranchAndCut(problem)
    known = search.solve(cases.instance(problem, *case, seconds=0.05), np.inf)
    late = search.solve(cases.instance(problem, *case, seconds=-1.0), np.inf)
    assert late.stop[0] == Stop.TIME_LIMIT
    assert late.lower_bound[0] <= cases.cost(problem, case[0], known.answers)[0]
