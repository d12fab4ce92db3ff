"""Each search over networks alone, on every kind of rule, against enumeration and the MILP."""

import _thread
import threading
from dataclasses import replace

import numpy as np
import pytest

from optworkers.counterfactual.problem import ActionSpace, Constraint, Feature, Problem
from optworkers.counterfactual.problem.solution import Status, Stop
from optworkers.counterfactual.solvers.branch_cut.backend import BranchAndCut
from tests.counterfactual import cases, priced
from tests.counterfactual.network_cases import (
    KEYS,
    attempt,
    case_with_keys,
    endless_case,
    mixed_case,
    random_targets,
    use_search,
)


@pytest.fixture(params=["branch and cut", "simplicial", "proofs only"])
def kind(request, monkeypatch):
    return use_search(request.param, monkeypatch)


def seeds(kind, count):
    """Each with whether its networks are convex. Branch and cut is quicker, so it gets more."""
    is_convex = kind is BranchAndCut
    return [(is_convex, seed) for seed in range(count * (2 if is_convex else 1))]


def assert_matches_enumeration(kind, problem, *case):
    found = cases.solve(problem, *case, backends=[kind])
    cases.assert_ranks_match(problem, *case, found)
    return found


def assert_matches_the_milp(kind, problem, *case):
    least = cases.least_cost_by_milp(problem, *case)
    found = cases.solve(problem, *case, backends=[kind])
    assert found.status[0] not in (Status.FEASIBLE, Status.UNKNOWN)
    assert found.cost[0] == pytest.approx(least, rel=3e-4, abs=1e-6)
    assert found.lower_bound[0] <= least * (1 + 3e-4) + 1e-6


@pytest.mark.parametrize(
    ("sizes", "count"), [((0, 5, (6, 5)), 75), ((1, 2, (2, 1)), 10), ((1, 2, (2, 1), True), 10)]
)
def test_answers_and_alternatives_match_enumeration(kind, sizes, count):
    for seed in seeds(kind, count):
        problem, *case = mixed_case(*seed, *sizes)
        assert_matches_enumeration(kind, replace(problem, alternatives=3), *case)


@pytest.mark.parametrize(
    "keys", [*([key] for key in KEYS), KEYS[:4], KEYS[::2], KEYS], ids="+".join
)
def test_each_key_matches_enumeration(kind, keys):
    every = [assert_matches_enumeration(kind, *case_with_keys(*s, keys)) for s in seeds(kind, 30)]
    assert any(found.status[0] == Status.OPTIMAL for found in every)


def test_a_hundred_constraints_match_enumeration(kind):
    """So many are held in a sparse matrix."""
    for convex, seed in seeds(kind, 8):
        problem, row, *ends = mixed_case(convex, seed, 0, 5, (6, 5))
        rng, is_number = np.random.default_rng(seed), ~problem.space.is_category
        every = rng.integers(-2, 3, (100, 5)) * (rng.random((100, 5)) < 0.4) * is_number * 1.0
        rules = [Constraint(t, -np.inf, t @ row + rng.integers(2, 7), on="kept") for t in every]
        assert_matches_enumeration(kind, cases.with_space(problem, constraints=rules), row, *ends)


def test_continuous_features_and_three_layers_match_the_milp(kind):
    for seed in seeds(kind, 30):
        assert_matches_the_milp(kind, *mixed_case(*seed, 4, 2, (5, 4, 3)))


def test_several_networks_over_continuous_features_match_the_milp(kind):
    for convex, seed in seeds(kind, 18):
        rng = np.random.default_rng(seed)
        space, row = cases.random_space(rng, 4, 1, all_keys=True)
        predictors, *ends = random_targets(convex, rng, space, row, 2 + seed % 2, (4, 3))
        assert_matches_the_milp(kind, Problem(space, predictors, time_limit=30), row, *ends)


@pytest.mark.parametrize("sense", [1, -1])
def test_an_infeasible_row_says_what_is_in_reach(kind, sense):
    for seed in seeds(kind, 30):
        problem, row, *_ = mixed_case(*seed, 0, 4, (6, 5))
        scores = sense * cases.score(problem, cases.candidates(problem, row, -np.inf, np.inf))
        found = cases.solve(problem, row, *sorted([sense * 1e3, sense * np.inf]), backends=[kind])
        assert found.status[0] == Status.INFEASIBLE
        if len(scores) == 0:
            assert found.lowest[0] > found.highest[0]
            continue
        bound = sense * (found.highest if sense > 0 else found.lowest)[0]
        assert scores.max() - 1e-9 <= bound <= scores.max() + 0.02, seed
        assert sense * found.nearest[0] == pytest.approx(scores.max(), abs=0.02), seed


def widened(problem, ends, weights):
    features = tuple(
        f if f.levels else replace(f, low=-end, high=end, weight=weight)
        for f, end, weight in zip(problem.space.features, ends, weights, strict=True)
    )
    return cases.with_space(problem, features=features)


def test_bounds_up_to_1e12_never_give_a_false_proof(kind):
    is_proved = []
    for convex, seed in seeds(kind, 80):
        rng = np.random.default_rng([seed, 2])
        n_continuous, weights = rng.integers(5), rng.choice([0, 1e-9, 1e-3, 1, 1], 4)
        problem, row, low, high = mixed_case(convex, seed, n_continuous, 4 - n_continuous, (4, 3))
        # An answer in a small box, a little inside the target, is valid in the vast one too.
        small = (widened(problem, np.full(4, end), weights) for end in (4, 300))
        known = min(attempt(kind, x, row, low + 1e-6, high - 1e-6, seconds=0.2)[1] for x in small)
        vast = widened(problem, np.rint(10 ** rng.uniform(3, 12, 4)), weights)
        found, _ = attempt(kind, vast, row, low, high, seconds=0.2)
        assert found.lower_bound[0] <= known * (1 + 1e-9), seed
        is_proved.append(found.stop[0] == Stop.FINISHED)
    assert np.mean(is_proved) > (0.5 if kind is BranchAndCut else 0.8)


def test_ctrl_c_ends_a_search_that_has_no_time_limit(kind):
    problem, *case = endless_case(convex=kind is BranchAndCut)
    search, ctrl_c = kind(problem), threading.Timer(0.2, _thread.interrupt_main)
    search.warm_up()
    with pytest.raises(KeyboardInterrupt):
        ctrl_c.start()
        search.solve(cases.instance(problem, *case, seconds=np.inf), np.inf)


def problem_for(kind, rng, space, widths=(5, 4)):
    network = cases.random_network(rng, space.n_inputs, widths, convex=kind is BranchAndCut)
    return Problem(space, (cases.predictor_of(network, space),))


def priced_cases(kind, n_seeds):
    """Each has its allowed points' costs and scores, and a target that some of them meet."""
    for seed in range(n_seeds):
        rng = np.random.default_rng(seed)
        case = priced.random_priced(rng)
        problem, points = problem_for(kind, rng, case.space), priced.every_point(case)
        costs = np.array([priced.true_cost(case, point) for point in points])
        scores, sense = cases.score(problem, points), (-1) ** seed
        edge = sense * (np.quantile(sense * scores, rng.uniform(0.5, 0.9)) + 1e-4)
        instance = case.instance(problem, *sorted([edge, sense * np.inf]))
        yield case, kind(problem), instance, costs, sense * (scores - edge)


def test_the_cheapest_answer_is_proved_and_a_ceiling_hides_none(kind):
    n_changed = 0
    for case, search, instance, costs, leads in priced_cases(kind, 150):
        least = costs[leads >= 0].min(initial=np.inf)
        n_changed += 0 < least < np.inf
        for ceiling in (np.inf, 0.99 * least, 1.01 * least + 1e-9):
            found = search.solve(instance._replace(ceiling=np.array([ceiling])), np.inf)
            assert found.stop[0] == Stop.FINISHED
            assert found.lower_bound[0] == pytest.approx(min(least, ceiling), rel=1e-4, abs=1e-9)
            assert found.lower_bound[0] <= least
            if least < ceiling:
                assert priced.true_cost(case, found.answers[0]) == pytest.approx(least, rel=1e-4)
                score = search.problem.score(found.answers)
                assert instance.lower <= score <= instance.upper
    assert n_changed > 40


def test_a_reach_comes_with_the_allowed_change_that_attains_it(kind):
    n_changed = 0
    for case, search, instance, costs, leads in priced_cases(kind, 60):
        sense = 1 if instance.lower[0, 0] > -np.inf else -1
        far = instance._replace(lower=instance.lower + 1e3, upper=instance.upper - 1e3)
        reach, edge = search.reach(far), min(instance.lower, instance.upper, key=abs).item()
        if (costs == np.inf).all():
            assert np.isnan(reach.attained[0]) and reach.bound[0] == -sense * np.inf
            continue
        assert priced.true_cost(case, reach.answers[0]) < np.inf
        assert reach.attained == pytest.approx(cases.score(search.problem, reach.answers))
        best = leads[costs < np.inf].max()
        assert sense * (reach.attained[0] - edge) == pytest.approx(best, abs=0.02)
        n_changed += (reach.answers[0] != case.row).any()
    assert n_changed > 30


def test_continuous_features_with_their_own_fees_match_the_milp(kind):
    """One costs nothing and does not count, and a constraint on it has the row's own factor."""
    n_found = 0
    for seed in range(24):
        rng = np.random.default_rng(seed)
        features = [
            Feature(f"x{at}", -2, 2, weight_up=up, weight_down=down, fixed_cost=fee)
            for at, (up, down, fee) in enumerate(rng.choice([0, 0.1, 1, 3], (5, 3)).tolist())
        ]
        features[0] = Feature("free", -2, 2, 0.0, fixed_cost=0.0, counts=False)
        factor, cap = rng.normal(), [None, 2][rng.integers(2)]
        rule = Constraint(np.array([1, factor, 0, 0, 0]), 0, 0.5, on="change")
        space = ActionSpace(tuple(features), (rule,), max_changes=cap)
        problem, row = problem_for(kind, rng, space, (4, 3)), rng.uniform(-2, 2, 5)
        sense = (-1) ** seed
        ends = sorted([cases.score(problem, row)[0] + 5 * sense, sense * np.inf])
        least = cases.least_cost_by_milp(problem, row, *ends)

        rule = rule._replace(terms=np.eye(5)[0])
        varied = cases.with_space(problem, constraints=(rule,), varying=((0, 1),))
        instance = cases.instance(varied, row, *ends)
        instance.limits.factors[:] = factor
        found = kind(varied).solve(instance, np.inf)
        assert found.stop[0] == Stop.FINISHED, seed
        assert found.lower_bound[0] == pytest.approx(least, rel=3e-4, abs=1e-6), seed
        if found.found[0]:
            assert cases.cost(problem, row, found.answers)[0] == pytest.approx(
                least, rel=3e-4, abs=1e-6
            )
            n_found += 1
    assert n_found > 12
