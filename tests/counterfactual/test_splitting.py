"""Proofs through formulas, for every search, beside enumeration in plain Python."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from pytest import approx

from optworkers.counterfactual.problem import ActionSpace, Constraint, Feature, Problem
from optworkers.counterfactual.problem.formula import parse
from optworkers.counterfactual.problem.solution import Status
from tests.counterfactual import cases
from tests.counterfactual.forests import random_ensemble

# Each beside its plain twin. The second of a problem may read the first, as `y`.
FORMULAS = {
    "a / b": lambda a, b, c, y: a / b,
    "a - b": lambda a, b, c, y: a - b,
    "b * c / 2": lambda a, b, c, y: b * c / 2,
    "round(c / a, 1)": lambda a, b, c, y: round(10 * (c / a)) / 10,
    "log1p(c)": lambda a, b, c, y: math.log1p(c),
    "sqrt(a) - abs(b)": lambda a, b, c, y: math.sqrt(a) - abs(b),
    "min(a, c) ** 2 / 4": lambda a, b, c, y: min(a, c) ** 2 / 4,
    "y / (c + 4)": lambda a, b, c, y: y / (c + 4),
}


def network(rng, space, widths=(4, 3), convex=False):
    return cases.predictor_of(cases.random_network(rng, space.n_inputs, widths, convex), space)


FAMILIES = {
    "trees": lambda rng, space: [random_ensemble(rng, space, n_trees=6)[0]],
    "linear": lambda rng, space: [network(rng, space, ())],
    "convex": lambda rng, space: [network(rng, space, convex=True)],
    "network": lambda rng, space: [network(rng, space)],
    "list": lambda rng, space: [random_ensemble(rng, space)[0], network(rng, space, (3,))],
    "predict": lambda rng, space: [cases.hidden(network(rng, space), space)],
}


def whole_row(texts, raw):
    """With NaN where a formula is undefined."""
    derived = [math.nan, math.nan]
    for at, text in enumerate(texts):
        try:
            derived[at] = FORMULAS[text](*map(float, raw[:3]), derived[0])
        except (ValueError, ZeroDivisionError):
            continue
    return [*raw, *derived]


def random_problem(rng, family, integer):
    texts = [rng.choice(list(FORMULAS)[:-1]), rng.choice(list(FORMULAS))]
    features = [Feature(name, -3, 3, rng.choice([0.2, 1]), integer=integer) for name in "abc"]
    features.append(Feature("kind", levels=("p", "q"), weight=2.0))
    for name, text in zip("yz", texts, strict=True):
        free = Feature(name, weight=0.0, fixed_cost=0.0, counts=False, may_be_empty=True)
        keys = [{}, {}, {}, {"high": 1.0}, {"direction": "up"}][rng.integers(5)]
        features.append(replace(free, formula=parse(str(text)), **keys))
    rules = [Constraint(np.array([1.0, 0, 0, 0, 0, -1]), -np.inf, 2)] * (rng.random() < 0.3)
    sparsity, cap = rng.choice([0, 0.1, 1]), [None, None, 1, 2][rng.integers(4)]
    space = ActionSpace(tuple(features), tuple(rules), sparsity, cap)
    row = np.array(whole_row(texts, [*rng.integers(-3, 4, 3), rng.integers(2)]), float)
    problem = Problem(space, tuple(FAMILIES[family](rng, space)), time_limit=60)
    return problem, texts, row


def allowed_points(problem, texts, row, values):
    """Each with its cost."""
    space = problem.space
    points = np.array([whole_row(texts, raw) for raw in product(values, values, values, (0, 1))])
    distances = abs(points - row)[:, :4]
    n_changes = np.count_nonzero(distances, axis=1)
    is_allowed = (np.isnan(points) <= np.isnan(row)).all(axis=1)
    is_allowed &= n_changes <= (space.max_changes or 4)
    for at in (4, 5):
        feature, cells = space.features[at], points[:, at]
        is_allowed &= ~(cells > np.maximum(feature.high, row[at]))
        is_allowed &= ~((cells < row[at]) & (feature.direction == "up"))
    if space.constraints and not np.isnan(row[5]):
        is_allowed &= points[:, 0] - points[:, 5] <= 2 + 1e-12
    costs = space.sparsity * n_changes + distances @ [f.weight for f in space.features[:4]]
    return points[is_allowed], costs[is_allowed]


def target_for(problem, points, row, rng):
    scores = problem.score(np.vstack([points, row]))
    return np.quantile(scores, rng.uniform(0.5, 1.0), axis=0)[None] + 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_whole_numbers_agree_with_enumeration(family, n_cases=25):
    n_answered = 0
    for seed in range(n_cases):
        rng = np.random.default_rng(seed)
        problem, texts, row = random_problem(rng, family, integer=True)
        points, costs = allowed_points(problem, texts, row, range(-3, 4))
        lower = target_for(problem, points, row, rng)
        is_left = (problem.score(points) >= lower).all(axis=1)
        found = cases.solve(replace(problem, alternatives=2), row, lower, np.inf)
        if not is_left.any():
            assert found.status.tolist() == [Status.INFEASIBLE], seed
            continue
        for answer, cost, status in zip(found.answer, found.cost, found.status, strict=True):
            assert status in (Status.OPTIMAL, Status.SATISFIED), seed
            assert cost == approx(costs[is_left].min()), seed
            assert np.isclose(points[is_left], answer, equal_nan=True).all(axis=1).any(), seed
            is_left &= ~(points != row)[:, :4][:, (answer != row)[:4]].all(axis=1)
        assert len(found.cost) == 2 or not is_left.any(), seed
        n_answered += 1
    assert n_answered > n_cases / 2


@pytest.mark.parametrize("family", ["trees", "linear", "network"])
def test_no_point_of_a_fine_grid_beats_the_bound(family, n_cases=10):
    n_proved = 0
    for seed in range(n_cases):
        rng = np.random.default_rng(seed)
        problem, texts, row = random_problem(rng, family, integer=False)
        points, costs = allowed_points(problem, texts, row, np.arange(-9, 10) / 3)
        lower = target_for(problem, points, row, rng)
        least = costs[problem.score(points)[:, 0] >= lower[0] + 1e-6].min(initial=np.inf)
        found = cases.solve(replace(problem, time_limit=0.5), row, lower, np.inf)
        assert found.lower_bound[0] <= least + 1e-5, seed
        if found.cost[0] < np.inf:
            assert found.answer[0] == approx(whole_row(texts, found.answer[0, :4]), nan_ok=True)
            assert problem.score(found.answer) >= lower, seed
        n_proved += found.status[0] != Status.FEASIBLE
    assert n_proved > n_cases / 2
