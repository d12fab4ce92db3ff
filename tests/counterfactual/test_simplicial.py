"""The simplicial search alone, against enumeration, sampling and the MILP."""

import signal
from dataclasses import replace

import numpy as np
import pytest

from optworkers.counterfactual.batch import messages
from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.problem import ActionSpace, Feature, Problem
from optworkers.counterfactual.problem.solution import Status, Stop
from optworkers.counterfactual.solvers.simplicial import frontier, turns
from optworkers.counterfactual.solvers.simplicial.backend import SimplicialSearch
from tests.counterfactual import cases, test_search_rules
from tests.counterfactual.cases import network_problem, random_case, random_network, score


@pytest.fixture(autouse=True, params=[False, True], ids=["whole", "proofs only"])
def search(request, monkeypatch):
    """It takes convex networks too. Without the local search, a false bound loses the optimum."""
    monkeypatch.setattr(SimplicialSearch, "supports", lambda problem: True)
    if request.param:
        for name in ("HEAD_START", "EVEN_UNTIL", "LATE_SHARE"):
            monkeypatch.setattr(turns, name, 0)


def solve(*case):
    return cases.solve(*case, backends=[SimplicialSearch])


def attempt(problem, row, lower, upper, **options):
    """The search's own word, with no staging of the box, and the cost of its answer if valid."""
    instances = cases.instance(problem, row, lower, upper, **options)
    found = SimplicialSearch(problem).solve(instances, np.inf)
    scores = problem.score(found.answers)
    is_valid = found.found & problem.space.allows(instances.limits, found.answers)
    is_valid &= ((lower - 2e-9 <= scores) & (scores <= upper + 2e-9)).all()
    return found, problem.space.cost(instances.limits, found.answers)[0] if is_valid[0] else np.inf


@pytest.mark.parametrize(("sizes", "n_seeds"), [((0, 5, (6, 5)), 90), ((1, 2, (2, 1)), 12)])
def test_answers_and_alternatives_match_enumeration(sizes, n_seeds):
    for seed in range(n_seeds):
        problem, *case = random_case(seed, *sizes)
        problem = replace(problem, alternatives=3, time_limit=30)
        cases.assert_ranks_match(problem, *case, solve(problem, *case))


def test_continuous_features_and_three_layers_match_the_milp():
    for seed in range(40):
        problem, row, lower, upper = random_case(seed, 4, 1, (5, 4, 3))
        expected = cases.least_cost_by_milp(problem, row, lower, upper)
        found = solve(replace(problem, time_limit=30), row, lower, upper)
        if expected == np.inf:
            assert found.status[0] == Status.INFEASIBLE, seed
        else:
            assert found.status[0] in (Status.OPTIMAL, Status.SATISFIED), seed
            assert found.cost[0] == pytest.approx(expected, rel=3e-4, abs=1e-6), seed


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


@pytest.mark.parametrize("keys", [["step", "missing"], ["change"], test_search_rules.KEYS], ids=len)
def test_keys_of_the_action_space_match_enumeration(keys):
    for seed in range(100):
        case = test_search_rules.random_case(seed, keys)
        cases.assert_ranks_match(*case, solve(*case))


def test_several_networks_over_continuous_features_match_the_milp():
    for seed in range(100, 125):
        rng = np.random.default_rng(seed)
        space, row = cases.random_space(rng, 4, 1, all_keys=True)
        predictors, lower, upper = test_search_rules.random_targets(rng, space, row, 3, (4, 3))
        problem = Problem(space, predictors, time_limit=30)
        least = cases.least_cost_by_milp(problem, row, lower, upper)
        found = solve(problem, row, lower, upper)
        assert found.status[0] not in (Status.FEASIBLE, Status.UNKNOWN), seed
        assert found.cost[0] == pytest.approx(least, rel=3e-4, abs=1e-6), seed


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
                found, _ = attempt(problem, *case, ceiling=1.3 * least)
            assert found.lower_bound[0] <= least, seed
            n_open += found.stop[0] == Stop.TIME_LIMIT and found.lower_bound[0] > 0
    assert n_open > 5


def test_searches_under_ceilings_give_true_bounds(monkeypatch):
    """They begin after the first node."""
    monkeypatch.setattr(turns, "FIRST_SHARE", 0)
    for seed in range(12):
        problem, *case = layered_case(seed, (30, 20))
        least = cases.cost(problem, case[0], cases.candidates(problem, *case)).min()
        found, cost = attempt(problem, *case, ceiling=1.3 * least, seconds=1e3)
        assert found.lower_bound[0] <= least == pytest.approx(cost, rel=1e-4), seed


def test_bounds_up_to_1e12_never_give_a_false_proof():
    n_proved = 0
    for seed in range(100):
        rng = np.random.default_rng([seed, 2])
        n_continuous = rng.integers(5)
        problem, row, lower, upper = random_case(seed, n_continuous, 4 - n_continuous, (4, 3))
        weights = rng.choice([0, 1e-9, 1e-3, 1, 1], 4)
        small, vast = (
            cases.with_space(problem, features=widened(problem.space, ends, weights))
            for ends in (np.full(4, 4), np.rint(10 ** rng.uniform(3, 12, 4)))
        )
        # An answer in a small box, a little inside the target, is valid in the vast one too.
        known = attempt(small, row, lower + 1e-6, upper - 1e-6, seconds=0.2)[1]
        found, _ = attempt(vast, row, lower, upper, seconds=0.2)
        assert found.lower_bound[0] <= known * (1 + 1e-9), seed
        n_proved += found.stop[0] == Stop.FINISHED
    assert n_proved > 80


def widened(space: ActionSpace, ends, weights):
    return tuple(
        feature if feature.levels else replace(feature, low=-end, high=end, weight=weight)
        for feature, end, weight in zip(space.features, ends, weights, strict=True)
    )


@pytest.mark.parametrize("sense", [1, -1])
def test_an_infeasible_row_says_what_is_in_reach(sense):
    for seed in range(40):
        problem, row, *_ = random_case(seed, 0, 4, (6, 5))
        scores = sense * score(problem, cases.candidates(problem, row, -np.inf, np.inf))
        found = solve(replace(problem, time_limit=30), row, *sorted([sense * 1e3, sense * np.inf]))
        assert found.status[0] == Status.INFEASIBLE
        if len(scores) == 0:
            assert found.lowest[0] > found.highest[0]
            continue
        bound = sense * (found.highest if sense > 0 else found.lowest)[0]
        assert scores.max() <= bound <= scores.max() + 0.02, seed
        assert sense * found.nearest[0] == pytest.approx(scores.max(), abs=0.02), seed


def test_a_row_does_not_depend_on_the_rows_before_it():
    problem, _, lower, upper = layered_case(1, (30, 20))
    features = tuple(replace(feature, integer=False) for feature in problem.space.features)
    problem = cases.with_space(problem, features=features)
    rows = np.random.default_rng(0).uniform(0, 3, (8, 6))
    forwards, backwards = (solve(problem, rows[::order], lower, upper) for order in (1, -1))
    np.testing.assert_array_equal(forwards.answer, backwards.answer[::-1])


def endless_case():
    rng = np.random.default_rng(0)
    features = [Feature(f"x{at}", 0, 1) for at in range(80)]
    problem = network_problem(random_network(rng, 80, (60, 60)), features, sparsity=0)
    row = rng.random(80)
    return problem, row, score(problem, row)[0] + 2000, np.inf


def test_ctrl_c_ends_a_search_that_has_no_time_limit(monkeypatch):
    kernel = turns.search_tree

    def interrupted(*arguments):
        is_candidate = kernel(*arguments)
        if arguments[2].state["nodes"] > 10:
            signal.raise_signal(signal.SIGINT)
        return is_candidate

    monkeypatch.setattr(turns, "search_tree", interrupted)
    with pytest.raises(KeyboardInterrupt):
        attempt(*endless_case(), seconds=np.inf)


@pytest.mark.parametrize("search", [False], indirect=True)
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
