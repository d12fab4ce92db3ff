"""The search at the limits of floating point and of time."""

import signal
from dataclasses import replace

import numpy as np
import pytest

from optworkers.counterfactual.problem import Feature
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.branch_cut import backend
from optworkers.counterfactual.solvers.branch_cut.backend import BranchAndCut
from tests.counterfactual import cases
from tests.counterfactual.test_search import convex_case


def widened(problem, ends, weights):
    features = tuple(
        f if f.levels else replace(f, low=-end, high=end, weight=weight)
        for f, end, weight in zip(problem.space.features, ends, weights, strict=True)
    )
    return cases.with_space(problem, features=features)


def attempt(problem, *case, **options):
    """The search's own word, with no staging of the box by the portfolio, and its answer's cost."""
    instances = cases.instance(problem, *case, seconds=2, **options)
    found = BranchAndCut(problem).solve(instances, np.inf)
    scores = problem.score(found.answers)
    is_valid = found.found & problem.space.allows(instances.limits, found.answers)
    is_valid &= (case[1] - 2e-9 <= scores[:, 0]) & (scores[:, 0] <= case[2] + 2e-9)
    return found, problem.space.cost(instances.limits, found.answers)[0] if is_valid[0] else np.inf


def check_vast_box(seed):
    rng = np.random.default_rng([seed, 1])
    n_continuous = rng.integers(5)
    problem, row, lower, upper = convex_case(seed, n_continuous, 4 - n_continuous, (4, 3))
    weights = rng.choice([0, 1e-9, 1e-3, 1, 1], 4)
    ends = np.rint(10 ** rng.uniform(3, 12, 4))
    # An answer in a small box, a little inside the target, is valid in the vast one too.
    small = (widened(problem, np.full(4, end), weights) for end in (4, 300))
    known = min(attempt(each, row, lower + 1e-6, upper - 1e-6)[1] for each in small)
    found, cost = attempt(widened(problem, ends, weights), row, lower, upper)
    assert found.lower_bound[0] <= known * (1 + 1e-9), seed
    return found, cost, known


def test_a_vast_box_never_gives_a_false_bound():
    stops = [check_vast_box(seed)[0].stop[0] for seed in range(150)]
    assert stops.count(Stop.FINISHED) > 75


@pytest.mark.parametrize("sense", [1, -1])
def test_a_ceiling_shrinks_a_vast_box_to_one_that_is_proved(sense):
    rng = np.random.default_rng(0)
    network, row = cases.random_network(rng, 8, (9, 7), True), rng.normal(size=8)
    tight, vast = (
        cases.network_problem(network, [Feature(f"x{at}", -end, end) for at in range(8)])
        for end in (20, 1e12)
    )
    ends = sorted([cases.score(tight, row)[0] + 30 * sense, sense * np.inf])
    least = attempt(tight, row, *ends)[1]
    found, cost = attempt(vast, row, *ends, ceiling=2 * least)
    assert found.stop[0] == Stop.FINISHED
    assert cost == pytest.approx(least, rel=2e-4)


def endless_case():
    rng = np.random.default_rng(0)
    features = [Feature(f"x{at}", 0, 1) for at in range(80)]
    problem = cases.network_problem(cases.random_network(rng, 80, (60, 60), True), features)
    row = rng.random(80)
    return problem, row, cases.score(problem, row)[0] + 12_000, np.inf


def test_an_overdue_round_is_abandoned_without_a_false_bound():
    problem, *case = endless_case()
    search = BranchAndCut(problem)
    known = search.solve(cases.instance(problem, *case, seconds=0.05), np.inf)
    late = search.solve(cases.instance(problem, *case, seconds=-1.0), np.inf)
    assert late.stop[0] == Stop.TIME_LIMIT
    assert late.lower_bound[0] <= cases.cost(problem, case[0], known.answers)[0]


def test_ctrl_c_ends_a_search_that_has_no_time_limit(monkeypatch):
    problem, *case = endless_case()
    search, kernel = BranchAndCut(problem), backend.search_rows
    search.warm_up()

    def interrupted(*arguments):
        is_done = kernel(*arguments)
        signal.raise_signal(signal.SIGINT)
        return is_done

    monkeypatch.setattr(backend, "search_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        search.solve(cases.instance(problem, *case, seconds=np.inf), np.inf)
