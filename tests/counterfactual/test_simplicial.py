"""What is peculiar to the simplicial search. HiGHS is switched off."""

from dataclasses import replace

import numpy as np
import pytest

from optworkers.counterfactual.batch import messages
from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.problem import Feature
from optworkers.counterfactual.problem.solution import Status, Stop
from optworkers.counterfactual.solvers.simplicial import frontier, turns
from optworkers.counterfactual.solvers.simplicial.backend import SimplicialSearch
from tests.counterfactual import cases
from tests.counterfactual.cases import network_problem, random_network, score
from tests.counterfactual.network_cases import attempt, use_search


@pytest.fixture(autouse=True, params=["simplicial", "proofs only"])
def search(request, monkeypatch):
    use_search(request.param, monkeypatch)


def solve(*case):
    return cases.solve(*case, backends=[SimplicialSearch])


@pytest.mark.parametrize("widths", [(24,), (12, 10), (8, 8, 8)])
def test_wider_networks_match_the_milp(widths):
    """Enough neurons for several vectors, and targets that take several changes."""
    for seed in range(4):
        rng = np.random.default_rng(seed)
        features = tuple(Feature(f"x{i}", -1, 1) for i in range(6))
        problem = network_problem(random_network(rng, 6, widths), features, time_limit=30)
        rows = rng.uniform(-1, 1, (200, 6))
        scores = score(problem, rows)
        row, lower = rows[scores.argmin()], np.quantile(scores, 0.7)
        expected = cases.least_cost_by_milp(problem, row, lower, np.inf)
        found = solve(problem, row, lower, np.inf)
        assert found.status[0] == Status.OPTIMAL, seed
        assert found.cost[0] == pytest.approx(expected, rel=3e-4), seed


def layered_case(seed, widths):
    """Networks without skips, as trained ones are, over 4,096 points."""
    rng = np.random.default_rng(seed)
    features = [Feature(f"x{at}", 0, 3, rng.uniform(0.1, 1), integer=True) for at in range(6)]
    layers, known, fan_in = [], 6, 6
    for width in (*widths, 1):
        weights = np.zeros((width, known))
        weights[:, known - fan_in :] = rng.normal(size=(width, fan_in)) / np.sqrt(fan_in)
        layers.append(Layer(weights, 0.3 * rng.normal(size=width)))
        known, fan_in = known + width, width
    network, row = Network(tuple(layers[:-1]), layers[-1]), rng.integers(4, size=6).astype(float)
    problem = network_problem(network, features, sparsity=rng.choice([0, 0.1]), time_limit=30)
    scores = score(problem, rng.integers(4, size=(300, 6)).astype(float))
    return problem, row, np.quantile(scores, 0.98) - 1e-5, np.inf


@pytest.mark.parametrize("widths", [(150,), (70, 90), (40, 9, 33, 9)], ids=len)
def test_layers_of_many_vectors_match_enumeration(widths):
    for seed in range(6):
        case = layered_case(seed, widths)
        cases.assert_ranks_match(*case, solve(*case))


def test_a_full_frontier_goes_depth_first(monkeypatch):
    monkeypatch.setattr(frontier, "FEWEST_LINES", frontier.RESERVE + 4)
    monkeypatch.setattr(frontier, "MOST_BYTES", 0)
    for seed in range(8):
        case = layered_case(seed, (40, 40))
        cases.assert_ranks_match(*case, solve(*case))


def test_the_bound_is_true_whenever_the_search_stops(monkeypatch):
    monkeypatch.setattr(turns, "FIRST_TURN", 1)
    run, n_open = turns.Turns.run, 0
    for seed in range(20):
        problem, *case = layered_case(seed, (30, 20))
        least = cases.cost(problem, case[0], cases.candidates(problem, *case)).min()
        for work in (100, 400, 1600):
            with monkeypatch.context() as patch:
                patch.setattr(turns.Turns, "run", lambda *given, work=work: run(*given[:-1], work))
                found, _ = attempt(SimplicialSearch, problem, *case, ceiling=1.3 * least)
            assert found.lower_bound[0] <= least, seed
            n_open += found.stop[0] == Stop.TIME_LIMIT and found.lower_bound[0] > 0
    assert n_open > 5


def test_searches_under_ceilings_give_true_bounds(monkeypatch):
    """They begin after the first node."""
    monkeypatch.setattr(turns, "FIRST_SHARE", 0)
    for seed in range(12):
        problem, *case = layered_case(seed, (30, 20))
        least = cases.cost(problem, case[0], cases.candidates(problem, *case)).min()
        found, cost = attempt(SimplicialSearch, problem, *case, ceiling=1.3 * least, seconds=1e3)
        assert found.lower_bound[0] <= least == pytest.approx(cost, rel=1e-4), seed


def test_a_row_does_not_depend_on_the_rows_before_it():
    problem, _, lower, upper = layered_case(1, (30, 20))
    features = tuple(replace(feature, integer=False) for feature in problem.space.features)
    problem = cases.with_space(problem, features=features)
    rows = np.random.default_rng(0).uniform(0, 3, (8, 6))
    forwards, backwards = (solve(problem, rows[::order], lower, upper) for order in (1, -1))
    np.testing.assert_array_equal(forwards.answer, backwards.answer[::-1])


@pytest.mark.parametrize("search", ["simplicial"], indirect=True)
def test_a_row_out_of_time_still_has_a_valid_answer(search):
    rng = np.random.default_rng(0)
    features = tuple(Feature(f"x{i}", 0, 1) for i in range(60))
    problem = network_problem(
        random_network(rng, 60, (40, 40)), features, sparsity=0.001, time_limit=0.2
    )
    row = rng.random(60)
    lower = score(problem, row)[0] + 300
    found = solve(problem, row, lower, np.inf)
    assert found.status[0] == Status.FEASIBLE
    assert score(problem, found.answer)[0] >= lower
    assert 0 <= found.lower_bound[0] < found.cost[0]


@pytest.mark.parametrize("price", [1.0, 1e-9])
def test_a_huge_box_costs_no_precision(price):
    hidden = Layer(np.eye(2), np.array([-1.0, -2.0]))
    network = Network((hidden,), Layer(np.array([[0.0, 0.0, -1.0, 2.0]]), np.zeros(1)))
    problem = network_problem(network, (Feature("a", 0, 1e9, price), Feature("b", 0, 1e9, price)))
    found = solve(problem, np.zeros(2), 4.0, 4.5)
    assert found.status[0] == Status.OPTIMAL
    assert 4 <= found.achieved[0] <= 4.5
    assert found.cost[0] == pytest.approx(0.1 + 4 * price, rel=1e-4)


def test_an_infeasible_row_names_a_reachable_score_even_without_a_bound():
    words = messages._out_of_reach(-np.inf, 0.0, -np.inf, np.inf, nearest=0.25)
    assert words == "no change gets that far; 0.25 is reachable"
