"""Both searches over networks on price lists and on levels in constraints, against enumeration."""

import numpy as np
import pytest

from optworkers.counterfactual.problem import ActionSpace, Constraint, Feature, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.branch_cut.backend import BranchAndCut
from optworkers.counterfactual.solvers.simplicial.backend import SimplicialSearch
from tests.counterfactual import cases, priced

both_searches = pytest.mark.parametrize("kind", [BranchAndCut, SimplicialSearch])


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


@both_searches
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


@both_searches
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


@both_searches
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
        problem, row, sense = (
            problem_for(kind, rng, space, (4, 3)),
            rng.uniform(-2, 2, 5),
            (-1) ** seed,
        )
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
