"""The search through `predict`, on models whose least cost is known by other means."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import linprog

from optworkers.counterfactual.models.black_box import BlackBox
from optworkers.counterfactual.problem import ActionSpace, Constraint, Feature, Problem
from optworkers.counterfactual.problem.solution import Status, Stop
from optworkers.counterfactual.solvers.black_box.backend import PredictSearch
from tests.counterfactual import cases
from tests.counterfactual.priced import every_point, random_priced, true_cost


def problem_of(function, features, constraints=(), sparsity=0.1, max_changes=None, **options):
    space = ActionSpace(tuple(features), tuple(constraints), sparsity, max_changes)
    model = BlackBox(lambda rows: np.asarray(function(rows), float)[:, None], len(features))
    return Problem(space, (model,), time_limit=600, **options)


def numbers(count, low=-1, high=1, **keys):
    return [Feature(f"x{at}", low, high, **keys) for at in range(count)]


def hide(problem):
    hidden = tuple(cases.hidden(each, problem.space) for each in problem.predictors)
    return replace(problem, predictors=hidden, time_limit=600)


def wavy(rng, n_features):
    weights = rng.normal(size=(n_features, 3))
    return lambda rows: np.sin((rows[:, :, None] * weights).sum(axis=1)).sum(axis=1)


def test_few_changes_are_proved_with_every_price_key():
    n_answers = 0
    for seed in range(120):
        rng = np.random.default_rng(seed)
        case, model = random_priced(rng), wavy(rng, 4)
        problem = replace(problem_of(model, case.space.features), space=case.space)
        edge = model(case.row[None])[0] + rng.random()
        points = every_point(case)
        least = min((true_cost(case, x) for x in points[model(points) >= edge]), default=np.inf)
        if (case.limits.least > case.limits.most).any():
            continue
        found = PredictSearch(problem).solve(case.instance(problem, edge, np.inf), np.inf)
        assert (found.stop[0], found.lower_bound[0]) == (Stop.FINISHED, approx(least))
        assert found.found[0] == (least < np.inf)
        if found.found[0]:
            assert true_cost(case, found.answers[0]) == approx(least)
            n_answers += 1
    assert n_answers > 40


@pytest.mark.parametrize("seed", range(30))
def test_alternatives_among_few_changes_are_those_of_enumeration(seed):
    problem, row, lower, upper = cases.random_case(seed, 0, 4, (4,), all_keys=True)
    problem = replace(problem, alternatives=3)
    found = cases.solve(hide(problem), row, lower, upper)
    cases.assert_ranks_match(problem, row, lower, upper, found)


def test_continuous_answers_are_near_the_optimum_and_their_bounds_true():
    ratios = []
    for seed in range(70):
        problem, row, lower, upper = cases.random_case(seed, 2, 2, (2,), all_keys=True)
        answers = cases.candidates(problem, row, lower, upper)
        least = cases.cost(problem, row, answers).min(initial=np.inf)
        found = cases.solve(hide(problem), row, lower, upper)
        assert found.lower_bound[0] <= least * (1 + 1e-4) + 1e-5
        assert found.cost[0] >= least - 1e-6
        assert found.status[0] != Status.INFEASIBLE or least == np.inf
        if 0 < least < np.inf:
            ratios.append(found.cost[0] / least)
    assert len(ratios) > 15
    assert max(ratios) < 1.01


def test_many_cheaper_points_are_all_tried():
    """No search could find the needle, and the ramp's answer leaves some 50,000 cheaper points."""
    needle = np.array([3, 0, 4, 1, 2, 1])

    def model(rows):
        return (rows == needle).all(axis=1) | (rows[:, 0] >= 15)

    problem = problem_of(model, numbers(6, 0, 20, integer=True), sparsity=0)
    found = cases.solve(problem, np.zeros(6), 0.5, np.inf)
    assert (found.status[0], found.answer[0].tolist()) == (Status.OPTIMAL, needle.tolist())


def test_no_answer_among_continuous_changes_is_unknown_with_the_nearest():
    problem = problem_of(lambda rows: np.minimum(rows[:, 0], 0.5) - rows[:, 1] ** 2, numbers(3))
    found = cases.solve(problem, np.zeros(3), 2, np.inf)
    assert (found.status[0], found.stop[0]) == (Status.UNKNOWN, Stop.NO_PROOFS)
    assert found.lower_bound[0] == approx(0.1)
    reach = PredictSearch(problem).reach(cases.instance(problem, np.zeros(3), 2, np.inf))
    assert (reach.attained[0], reach.bound[0]) == (0.5, np.inf)
    assert reach.answers[0] == approx([0.5, 0, 0], abs=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_equalities_that_share_features_are_met_at_the_least_cost(seed):
    rng = np.random.default_rng(seed)
    weights, terms = rng.normal(size=5), rng.normal(size=(2, 5))
    both = [np.hstack([each, -each]) for each in (weights, terms)]
    edge = -linprog(-both[0], A_eq=both[1], b_eq=[0, 0], bounds=(0, 1)).fun / 2
    least = linprog(np.ones(10), -both[0][None], -edge, both[1], [0, 0], bounds=(0, 1)).fun
    rules = [Constraint(own, 0, 0) for own in terms]
    problem = problem_of(lambda rows: (rows * weights).sum(axis=1), numbers(5), rules, sparsity=0)
    found = cases.solve(problem, np.zeros(5), edge, np.inf)
    assert terms @ found.answer[0] == approx(0, abs=1e-8)
    assert found.cost[0] == approx(least, rel=0.02)


def test_a_model_that_gives_only_labels_is_answered():
    problem = problem_of(lambda rows: (rows[:, :3] >= 0.3).all(axis=1), numbers(12))
    found = cases.solve(problem, np.zeros(12), 1, np.inf, margin=0)
    assert found.answer[0] == approx([0.3] * 3 + [0] * 9, abs=1e-3)


def test_a_thin_band_is_hit_with_both_edges_set():
    problem = problem_of(lambda rows: np.tanh(rows).sum(axis=1), numbers(3))
    found = PredictSearch(problem).solve(
        cases.instance(problem, np.zeros(3), 1.2, 1.2 + 1e-7), 9e99
    )
    assert np.tanh(found.answers[0]).sum() == approx(1.2, abs=2e-7)


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_a_narrow_window_is_found_within_vast_bounds(size):
    def model(rows):
        return np.exp(-(np.log(abs(rows[:, 0]) / size / 20 + 1e-300) ** 2))

    problem = problem_of(model, numbers(2, 0, 1e12), sparsity=0)
    found = cases.solve(problem, [size, size], 0.9, np.inf)
    assert found.answer[0] == approx([20 * size * np.exp(-np.sqrt(-np.log(0.9))), size], rel=1e-3)


def test_a_narrow_band_is_hit():
    problem = problem_of(lambda rows: np.tanh(rows).sum(axis=1), numbers(3))
    found = cases.solve(problem, np.zeros(3), 1.2, 1.2 + 1e-4)
    assert 1.2 <= np.tanh(found.answer[0]).sum() <= 1.2 + 1e-4
    assert found.cost[0] == approx(0.2 + 2 * np.arctanh(0.6), rel=0.01)


def test_unproved_alternatives_each_leave_out_part_of_every_earlier_one():
    problem = problem_of(lambda rows: (rows * [1, 2, 3]).sum(axis=1), numbers(3), alternatives=5)
    found = cases.solve(problem, np.zeros(3), 0.6, np.inf)
    assert found.answer == approx(np.diag([0.6, 0.3, 0.2])[::-1], abs=1e-3)
    assert (found.status == Status.FEASIBLE).all()
    assert (found.stop == Stop.NO_PROOFS).all()


def test_the_model_sees_only_allowed_points_and_few_calls():
    calls = []

    def model(rows):
        calls.append(rows)
        return np.where(rows[:, 1] > 0.9, np.nan, rows.sum(axis=1))

    features = [Feature("a", 0, 1, step=0.05, missing=(0.5,)), *numbers(4, 0, 1)]
    problem = problem_of(model, features, max_changes=2)
    rows = np.zeros((100, 5))
    instances = cases.instance(problem, rows[0], 1.5, np.inf).take(np.zeros(100, np.int64))
    found = PredictSearch(problem).solve(instances, np.inf)
    assert found.answers.sum(axis=1) == approx(1.5, abs=1e-3)
    seen = np.concatenate(calls)
    assert seen.min() >= 0 and seen.max() <= 1 and (seen != 0).sum(axis=1).max() == 2
    assert set(np.round(seen[:, 0] * 20, 9)) <= set(range(21)) - {10}
    assert len(calls) < len(rows)


def test_a_row_gets_the_same_answer_in_any_batch():
    rng = np.random.default_rng(0)
    problem, rows = problem_of(wavy(rng, 5), numbers(5)), rng.uniform(-1, 1, (12, 5))
    together = cases.solve(problem, rows, 2, np.inf)
    assert (together.status == Status.FEASIBLE).sum() > 6
    for at in (11, 4):
        assert (cases.solve(problem, rows[at], 2, np.inf).answer[0] == together.answer[at]).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_change_is_traded_for_another_at_max_changes(seed):
    """The pair that is enough gains nothing singly, and is reached only by way of other pairs."""
    x = np.random.default_rng(seed).permutation(40)

    def model(rows):
        is_up = rows[:, x] > 0.5
        pairs = 2 * is_up[:, 0] * is_up[:, 1] + 3 * is_up[:, 1] * is_up[:, 2]
        return is_up[:, 0] + pairs + 4 * is_up[:, 2] * is_up[:, 3] + 1e-3 * rows.sum(axis=1)

    problem = problem_of(model, numbers(40), max_changes=2)
    found = cases.solve(problem, np.zeros(40), 3.9, np.inf)
    assert found.answer[0, x[2:4]] == approx(0.5, abs=1e-3)


def test_warming_up_loads_every_kernel():
    """`optworkers compile` relies on that, and so does each row's time limit."""
    script = """
from optworkers.counterfactual.solvers.black_box import search
from tests.counterfactual.test_black_box import *
rule = Constraint(np.ones(2), 0, 1)
PredictSearch(problem_of(None, numbers(2), [rule])).warm_up()
print([name for name, each in vars(search).items() if getattr(each, "signatures", 1) == []])
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert ended.stdout.strip() == b"[]"


def test_a_row_out_of_time_says_so():
    problem = problem_of(lambda rows: rows.sum(axis=1), numbers(3))
    late = cases.instance(problem, np.zeros(3), 1, np.inf, seconds=0)
    assert PredictSearch(problem).solve(late, np.inf).stop[0] == Stop.TIME_LIMIT
