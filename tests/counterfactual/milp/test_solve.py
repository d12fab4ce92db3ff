from dataclasses import replace

import numpy as np
import pytest

from optworkers.counterfactual.milp import reach, solve, solve_row
from optworkers.counterfactual.network import Layer, Network
from optworkers.counterfactual.problem import Numeric, Problem
from tests.counterfactual.milp.cases import candidates, random_case, random_network

# Continuous features, discrete features, layers, and how many seeds.
SHAPES = {
    "discrete": (0, 5, (6, 5), 90),
    "continuous": (3, 0, (2, 2), 30),
    "mixed": (1, 2, (2, 1), 30),
}


@pytest.fixture(params=["search", "highs"])
def method(request, monkeypatch):
    """Leaves the proof to one of the two methods alone."""
    if request.param == "highs":
        monkeypatch.setattr(solve._RowSolver, "_search_in_rounds", lambda *_: None)
    else:
        monkeypatch.setattr(solve._RowSolver, "_ask_highs", lambda *_: None)


def cost_of(problem, row, answers):
    answers = np.atleast_2d(answers)
    return problem.cost(np.tile(row, (len(answers), 1)), answers)


def assert_valid(problem, row, floor, top, answer):
    assert problem.obeys_rules(row[None], answer[None])[0]
    score = problem.score(answer[None])[0]
    assert floor - 1e-9 * (1 + abs(score)) <= score <= top + 1e-9 * (1 + abs(score))


@pytest.mark.parametrize("shape", SHAPES)
def test_least_costs_and_alternatives_match_enumeration(shape, method):
    *sizes, n_seeds = SHAPES[shape]
    solved = 0
    for seed in range(n_seeds):
        problem, row, floor, top = random_case(seed, *sizes)
        answers, excluded = candidates(problem, row, floor, top), []
        for _ in range(3):
            outcome = solve_row(problem, row, floor, top, seconds=20, excluded=excluded)
            assert outcome.proved, seed
            assert (outcome.answer is None) == (len(answers) == 0), seed
            if outcome.answer is None:
                break
            solved += 1
            least = cost_of(problem, row, answers).min()
            assert_valid(problem, row, floor, top, outcome.answer)
            assert cost_of(problem, row, outcome.answer) == pytest.approx(least, 1.01e-4), seed
            assert least * (1 - 1.01e-4) <= outcome.lower_bound <= least + 1e-6, seed
            changed = np.flatnonzero(outcome.answer != row)
            assert not any(set(changed) >= earlier for earlier in excluded)
            excluded.append(set(changed))
            answers = answers[~(answers != row)[:, changed].all(axis=1)]
    assert solved > n_seeds / 2


@pytest.mark.parametrize("shape", SHAPES)
def test_reach_matches_enumeration(shape, method):
    *sizes, n_seeds = SHAPES[shape]
    for seed in range(n_seeds // 2):
        problem, row, _, _ = random_case(seed, *sizes)
        sign = (-1) ** seed
        answers = candidates(problem, row, -np.inf, np.inf, score_weight=-sign)
        best = (sign * problem.score(answers)).max(initial=-np.inf)
        found = sign * reach(problem, row, highest=sign > 0, seconds=20)
        assert found >= best - 1e-7, seed
        assert found == pytest.approx(best, rel=1e-4, abs=1e-4), seed


def large_case(seed=0):
    rng = np.random.default_rng(seed)
    features = tuple(Numeric(f"x{i}", 0, 1) for i in range(60))
    problem = Problem(random_network(rng, 60, (40, 40)), features, sparsity=0.001)
    row = rng.random(60)
    return problem, row, problem.score(row[None])[0] + 300


def test_a_row_out_of_time_still_has_a_valid_answer_and_a_true_bound():
    problem, row, floor = large_case()
    outcome = solve_row(problem, row, floor, np.inf, seconds=0)
    assert not outcome.proved
    assert_valid(problem, row, floor, np.inf, outcome.answer)
    longer = solve_row(problem, row, floor, np.inf, seconds=0.3, start=outcome.answer)
    assert longer.lower_bound <= cost_of(problem, row, longer.answer)
    assert cost_of(problem, row, longer.answer) <= cost_of(problem, row, outcome.answer)


def test_reach_out_of_time_is_still_a_bound():
    problem, row, floor = large_case()
    assert floor < reach(problem, row, highest=True, seconds=0) < np.inf


def test_an_optimal_start_is_returned_as_it_is():
    problem, row, floor, top = random_case(3, 0, 5, (6, 5))
    problem = replace(problem, constraints=(), max_changes=None)
    start = solve_row(problem, row, floor, top, seconds=20).answer
    outcome = solve_row(problem, row, floor, top, seconds=20, start=start)
    assert outcome.proved
    assert outcome.answer is start


@pytest.mark.parametrize("price", [1.0, 1e-9])
def test_a_huge_box_does_not_hide_the_fee(price):
    """A binary of 1e-9 passes for zero in HiGHS, yet would let a move go far enough."""
    hidden = Layer(np.array([[1.0, 0.0], [0.0, 1.0]]), np.array([-1.0, -2.0]))
    network = Network((hidden,), Layer(np.array([[0.0, 0.0, 1.0, 2.0]]), np.zeros(1)))
    problem = Problem(network, (Numeric("a", 0, 1e9, price), Numeric("b", 0, 1e9, price)))
    outcome = solve_row(problem, np.zeros(2), 4.0, 4.5, seconds=20)
    assert outcome.proved
    assert_valid(problem, np.zeros(2), 4.0, 4.5, outcome.answer)
    assert cost_of(problem, np.zeros(2), outcome.answer) == pytest.approx(0.1 + 4 * price, 1e-4)
