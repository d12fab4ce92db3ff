"""The search alone on every kind of rule and requirement, against enumeration and the MILP."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from optworkers.counterfactual.problem import (
    ActionSpace,
    Constraint,
    Feature,
    Instances,
    Limits,
    Prices,
    Problem,
    Share,
)
from optworkers.counterfactual.problem.solution import Status, Stop
from optworkers.counterfactual.solvers.branch_cut.backend import BranchAndCut
from tests.counterfactual import cases
from tests.counterfactual.cases import predictor_of, random_network
from tests.counterfactual.test_search import convex_case

KEYS = ["step", "limits", "missing", "empty", "ordered", "change", "relations", "networks"]


def solve(*case):
    return cases.solve(*case, backends=[BranchAndCut])


def random_feature(rng, name, keys):
    feature = Feature(name, -3, 3, float(rng.uniform(0.1, 1)), integer=True)
    value = float(rng.integers(-3, 5))
    if "ordered" in keys and rng.random() < 0.4:
        rules = {"allowed": [None, tuple("abde")][rng.integers(2)], "max_up": rng.choice([2, 9])}
        direction = rng.choice(["any", "up", "down"])
        feature = Feature(name, weight=feature.weight, levels=tuple("abcde"), ordered=True)
        feature, value = replace(feature, direction=direction, **rules), abs(value)
    else:
        if "step" in keys:
            feature = replace(feature, integer=False, step=float(rng.choice([0.7, 1, 1.1, 2.5])))
            value = rng.choice([value, 1.4, 3 * 1.1, np.float32(0.7), rng.uniform(-3, 3)])
        if "limits" in keys:
            feature = replace(feature, max_up=Share(1.2), max_down=float(rng.choice([0.5, 2])))
        if "missing" in keys:
            feature = replace(feature, missing=(-3.0, 0.0, 1.0, 1.4))
    if "empty" in keys and rng.random() < 0.5:
        feature, value = replace(feature, may_be_empty=True), rng.choice([value, np.nan])
    return feature, value


def random_targets(rng, space, row, n_networks, widths, convex_share=0.6):
    """Networks of every shape and of very different scales, each with a target of its own."""
    predictors, ends = [], []
    for _ in range(n_networks):
        network = random_network(
            rng, space.n_inputs, widths[rng.integers(2) :], rng.random() < convex_share
        )
        network = network.negated() if rng.random() < 0.3 else network
        scale = rng.choice([1, 1, 1e3])
        network.output.weights[:], network.output.bias[:] = (scale * a for a in network.output)
        predictors.append(predictor_of(network, space))
        edge = predictors[-1].measure(row[None])[0].item() + scale * rng.normal() * 5 / n_networks
        ends.append([(edge, np.inf), (-np.inf, edge), (edge, edge + 3 * scale)][rng.integers(3)])
    return tuple(predictors), *np.array(ends).T[:, None]


def random_case(seed, keys, convex_share=0.6):
    rng = np.random.default_rng(seed)
    features, row = zip(*(random_feature(rng, f"f{at}", keys) for at in range(4)), strict=True)
    row, constraints = np.array(row, float), []
    if "change" in keys:
        terms = rng.integers(-2, 3, 4).astype(float)
        constraints.append(Constraint(terms, 0, rng.choice([0, 1, np.inf]), on="change"))
    if "relations" in keys:
        pairs = combinations(np.eye(4)[rng.permutation(4)], 2)
        constraints += [Constraint(a - b, -np.inf, 0, on="kept") for a, b in pairs]
    cap = [None, None, 2][rng.integers(3)]
    space = ActionSpace(features, tuple(constraints), float(rng.choice([0, 0.1, 2])), cap)
    predictors, lower, upper = random_targets(
        rng, space, row, 1 + 2 * ("networks" in keys), (5, 4), convex_share
    )
    return Problem(space, predictors, alternatives=2, time_limit=30), row, lower, upper


@pytest.mark.parametrize(
    "keys", [*([key] for key in KEYS), KEYS[:4], KEYS[::2], KEYS], ids="+".join
)
def test_each_key_matches_enumeration(keys):
    n_changed = 0
    for seed in range(100):
        case = random_case(seed, keys, convex_share=1)
        found = solve(*case)
        cases.assert_ranks_match(*case, found)
        n_changed += found.status[0] == Status.OPTIMAL
    assert n_changed >= 5


def test_rarer_keys_beside_a_continuous_feature_match_enumeration():
    for seed in range(20):
        case = convex_case(seed, 1, 2, (2, 1), True)
        cases.assert_ranks_match(*case, solve(*case))


def test_several_networks_over_continuous_features_match_the_milp():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        space, row = cases.random_space(rng, 4, 1, all_keys=True)
        predictors, lower, upper = random_targets(rng, space, row, 2, (4, 3), convex_share=1)
        problem = Problem(space, predictors, time_limit=30)
        least = cases.least_cost_by_milp(problem, row, lower, upper)
        found = solve(problem, row, lower, upper)
        assert found.status[0] != Status.FEASIBLE and found.status[0] != Status.UNKNOWN, seed
        assert found.cost[0] == pytest.approx(least, rel=3e-4, abs=1e-6), seed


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
