"""The search over tree ensembles and their MILP, against enumeration and against each other."""

import signal
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from optworkers.counterfactual.problem import ActionSpace, Feature, Problem
from optworkers.counterfactual.problem.solution import Status, Stop
from optworkers.counterfactual.solvers import backend
from optworkers.counterfactual.solvers.ensembles import passes, workspace
from optworkers.counterfactual.solvers.ensembles.backend import EnsembleSearch
from optworkers.counterfactual.solvers.milp.backend import Milp
from tests.counterfactual import cases, priced
from tests.counterfactual.forests import ensemble_of, random_ensemble, random_trees


@pytest.fixture(params=["easy", "hard"])
def either_method(request, monkeypatch):
    """A hard row gets probes and the Lagrangian bound, which small problems never need."""
    if request.param == "hard":
        monkeypatch.setattr(workspace, "HARD_NODES", 0)


def random_case(seed, n_continuous, n_discrete, n_models=1, n_outputs=1, **sizes):
    """A problem with every kind of rule, a row, and a target for each score."""
    rng = np.random.default_rng(seed)
    space, row = cases.random_space(rng, n_continuous, n_discrete, all_keys=True)
    features = list(space.features)
    if rng.random() < 0.2:
        at = rng.integers(len(row))
        features[at], row[at] = replace(features[at], may_be_empty=True), np.nan
    if rng.random() < 0.2:
        features[-1] = replace(features[-1], weight=0.0)
    space = replace(space, features=tuple(features))
    models = [random_ensemble(rng, space, n_outputs, **sizes)[0] for _ in range(n_models)]
    problem = Problem(space, tuple(models), alternatives=3)
    scores = problem.score(row[None])
    centre = scores + rng.normal(size=scores.shape) * 2 / scores.size
    far = np.full(scores.shape, np.inf)
    lower, upper = [(centre, far), (-far, centre), (centre - 0.5, centre + 0.5)][seed % 3]
    return problem, row, lower, upper


@pytest.mark.parametrize("seed", range(10))
def test_scores_are_those_of_a_plain_walk(seed):
    rng = np.random.default_rng(seed)
    space, _ = cases.random_space(rng, 2, 3)
    ensemble, plain = random_ensemble(rng, space, n_outputs=2, depth=5)
    nudges = rng.choice([0, 1e-9, -1e-9, 1e-6], (100, 5))
    rows = np.where(
        space.is_category,
        rng.integers(3, size=(100, 5)),
        rng.integers(-8, 8, (100, 5)) / 4 + nudges,
    )
    rows[rng.random(rows.shape) < 0.1] = np.nan
    assert ensemble.measure(rows)[0] == approx(np.array([plain(row) for row in rows]))


@pytest.mark.parametrize(("n_models", "n_outputs"), [(1, 1), (1, 2), (3, 1)])
def test_search_agrees_with_enumeration(either_method, n_models, n_outputs):
    for seed in range(120 // n_models):
        problem, *case = random_case(seed, 0, 5, n_models, n_outputs, n_trees=6, depth=4)
        found = cases.solve(problem, *case, backends=[EnsembleSearch])
        cases.assert_ranks_match(problem, *case, found)


def test_price_lists_and_levels_agree_with_enumeration(either_method):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        case = priced.random_priced(rng)
        ensemble = random_ensemble(rng, case.space, n_trees=6, depth=4)[0]
        priced.assert_cheapest(EnsembleSearch, Problem(case.space, (ensemble,)), case)


def test_milp_agrees_with_enumeration():
    for seed in range(30):
        problem, *case = random_case(seed, 0, 4, 1 + seed % 2)
        cases.assert_ranks_match(problem, *case, cases.solve(problem, *case, backends=[Milp]))


def test_search_agrees_with_milp_on_continuous_features():
    for seed in range(60):
        problem, *case = random_case(seed, 3, 2)
        problem = replace(problem, alternatives=1)
        ours, theirs = (cases.solve(problem, *case, backends=[b]) for b in (EnsembleSearch, Milp))
        assert ours.status == theirs.status
        assert ours.cost == approx(theirs.cost, rel=2e-4, abs=1e-5)


def test_what_is_reachable_is_the_extreme_of_enumeration():
    for seed in range(60):
        problem, row, _, _ = random_case(seed, 0, 5, n_trees=6, depth=4)
        sense = seed % 2 * 2 - 1
        found = cases.solve(problem, row, *sorted([sense * 100, sense * np.inf]))
        assert found.status == Status.INFEASIBLE
        scores = sense * problem.score(cases.candidates(problem, row, -np.inf, np.inf))
        if len(scores) == 0:
            assert found.lowest > found.highest
            continue
        assert sense * found.nearest == approx(scores.max())
        assert (found.highest if sense > 0 else -found.lowest) == approx(scores.max())


def dense_case(seed, n_features, n_trees, rise, sparsity=0.0):
    """Many trees on continuous features, and rows that must each gain this much."""
    rng = np.random.default_rng(seed)
    features = tuple(Feature(f"f{at}", low=-2, high=2) for at in range(n_features))
    space = ActionSpace(features, sparsity=sparsity)
    trees = random_trees(rng, rng.uniform(-2, 2, (n_features, 12)), n_trees, depth=5)
    problem, rows = (
        Problem(space, (ensemble_of(trees, space),)),
        rng.uniform(-2, 2, (4, n_features)),
    )
    return problem, rows, problem.score(rows) + rise, np.inf


@pytest.mark.parametrize("sparsity", [0, 0.3])
def test_both_bounds_prove_the_same_costs_on_long_searches(monkeypatch, sparsity):
    case, costs = dense_case(0, 10, 60, 22, sparsity), []
    for hard_nodes in (10**9, 100):
        monkeypatch.setattr(workspace, "HARD_NODES", hard_nodes)
        found = cases.solve(replace(case[0], time_limit=600), *case[1:], backends=[EnsembleSearch])
        assert (found.status == Status.OPTIMAL).all()
        costs.append(found.cost)
    assert costs[0] == approx(costs[1], rel=1e-4)


def test_a_row_does_not_depend_on_earlier_rows_or_on_pauses(monkeypatch):
    monkeypatch.setattr(workspace, "HARD_NODES", 50)
    problem, rows, lower, upper = dense_case(1, 8, 40, 14)
    problem = replace(problem, time_limit=600)
    together = cases.solve(problem, rows, lower, upper, backends=[EnsembleSearch])
    monkeypatch.setattr(backend, "PAUSE_SECONDS", 1e-9)
    alone = cases.solve(problem, rows[3], lower[3:], upper, backends=[EnsembleSearch])
    assert (alone.answer == together.answer[3]).all()
    assert alone.lower_bound == together.lower_bound[3]


def test_a_row_that_is_cut_off_has_an_answer_and_a_bound():
    problem, rows, lower, upper = dense_case(2, 60, 300, 100)
    instance = cases.instance(problem, rows[0], lower[:1], upper, seconds=600)
    attempts = EnsembleSearch(problem)._run(instance, np.inf, most_work=5e7)
    assert attempts.stop[0] == Stop.WORK_LIMIT
    assert problem.score(attempts.answers) >= lower[0]
    assert 0 < attempts.lower_bound[0] < cases.cost(problem, rows[0], attempts.answers)[0]


def test_the_time_limit_stops_a_row():
    problem, rows, lower, upper = dense_case(2, 60, 300, 100)
    found = cases.solve(replace(problem, time_limit=0.02), rows[0], lower[:1], upper)
    assert found.stop[0] == Stop.TIME_LIMIT


def test_ctrl_c_ends_a_search_that_has_no_time_limit(monkeypatch):
    problem, rows, lower, upper = dense_case(2, 60, 300, 100)
    search, kernel = EnsembleSearch(problem), passes.search_rows
    search.warm_up()

    def interrupted(*arguments):
        kernel(*arguments)  # it must come back by itself, long before the row is done
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(passes, "search_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        search.solve(cases.instance(problem, rows[0], lower[:1], upper, seconds=np.inf), np.inf)


def with_bounds(problem, bound):
    features = tuple(
        replace(each, low=-bound, high=bound) if not each.levels else each
        for each in problem.space.features
    )
    return replace(problem, space=replace(problem.space, features=features))


def assert_wide_bounds_change_nothing(seed):
    """Thresholds lie within 2 of zero, so no constraint here can call for a value past 200."""
    problem, *case = random_case(seed, 2, 3)
    tight, wide = (
        cases.solve(with_bounds(problem, bound), *case, backends=[EnsembleSearch])
        for bound in (200, 10.0 ** (3 + seed % 10))
    )
    assert wide.status[0] == tight.status[0]
    assert wide.status[0] in (Status.OPTIMAL, Status.SATISFIED, Status.INFEASIBLE)
    assert wide.cost[0] == approx(tight.cost[0], rel=2e-4, abs=1e-9)
    assert wide.lower_bound[0] <= tight.cost[0] * (1 + 1e-9) + 1e-9
    assert (wide.stop == Stop.FINISHED).all()


def test_bounds_up_to_1e12_change_nothing(either_method):
    for seed in [*range(100), 547]:  # in the last, a repair falls outside a narrowed box
        assert_wide_bounds_change_nothing(seed)
