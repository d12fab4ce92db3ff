"""The contract of `Backend`, which every backend keeps on every problem that it supports."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest

from optworkers.counterfactual.problem import Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.portfolio import backend_kinds
from tests.counterfactual import cases
from tests.counterfactual.forests import random_ensemble, random_sloped

N_CASES, N_SEEDS = 20, 1_000
every_backend = pytest.mark.parametrize("kind", backend_kinds(), ids=lambda kind: kind.__name__)


def network(rng, space, convex=False):
    return cases.predictor_of(cases.random_network(rng, space.n_inputs, (4, 3), convex), space)


FAMILIES = [
    lambda rng, space: [network(rng, space, convex=True)],
    lambda rng, space: [network(rng, space)],
    lambda rng, space: [random_ensemble(rng, space)[0]],
    lambda rng, space: [random_ensemble(rng, space)[0], network(rng, space)],
    lambda rng, space: [cases.hidden(network(rng, space), space)],
    lambda rng, space: [random_sloped(rng, space, depth=3)],
    lambda rng, space: [random_sloped(rng, space, depth=1, n_trees=8)],
]


def random_case(seed):
    rng = np.random.default_rng(seed)
    space, row = cases.random_space(rng, 0, 4, all_keys=True)
    if seed // len(FAMILIES) % 3 == 2:
        space, row = cases.with_product(space, row)
    predictors = tuple(FAMILIES[seed % len(FAMILIES)](rng, space))
    edges = np.hstack([each.measure(row[None])[0] for each in predictors])
    is_raised, shifts = rng.random() < 0.5, abs(rng.normal(0.3, 1, edges.shape))
    ends = (edges + shifts, edges + np.inf) if is_raised else (edges - np.inf, edges - shifts)
    return Problem(space, predictors, time_limit=60, ends=(is_raised, not is_raised)), row, *ends


@cache
def cases_for(kind):
    """Each with its valid answers, and their costs."""
    found = []
    for problem, row, *ends in map(random_case, range(N_SEEDS)):
        if kind.supports(problem) and kind.takes_formulas >= problem.space.is_derived.any():
            answers = cases.candidates(problem, row, *ends)
            found.append((problem, row, ends, answers, cases.cost(problem, row, answers)))
            if sum(len(case[-1]) > 0 for case in found) == N_CASES:
                return found
    raise AssertionError(f"{kind.__name__} supports too few problems: add a family for it")


def assert_is_true(attempts, problem, row, answers, costs, ceiling=np.inf):
    """A valid answer, a true bound, and a proof where it claims one."""
    least, own = costs.min(initial=np.inf), np.inf
    if attempts.found[0]:
        assert np.isclose(answers, attempts.answers, equal_nan=True).all(axis=1).any()
        own = cases.cost(problem, row, attempts.answers)[0]
    assert min(attempts.lower_bound[0], ceiling) <= least * (1 + 1e-9)
    if attempts.stop[0] == Stop.FINISHED:
        assert attempts.lower_bound[0] >= (1 - problem.gap) * min(own, ceiling)


@every_backend
def test_answers_are_valid_and_bounds_true(kind):
    n_found = 0
    for problem, row, ends, answers, costs in cases_for(kind):
        instance = cases.instance(problem, row, *ends)
        untouched = deepcopy(instance)
        attempts = kind(problem).solve(instance, np.inf)
        assert_is_true(attempts, problem, row, answers, costs)
        np.testing.assert_equal(instance[1:], untouched[1:])
        np.testing.assert_equal(instance.limits[:3], untouched.limits[:3])
        n_found += attempts.found[0]
    assert n_found > N_CASES / 2


@every_backend
@pytest.mark.parametrize("share", [0.9, 1.1])
def test_a_ceiling_hides_no_cheaper_answer(kind, share):
    for problem, row, ends, answers, costs in cases_for(kind):
        if len(costs) and (ceiling := share * costs.min()) > 0:
            instance = cases.instance(problem, row, *ends, ceiling=ceiling)
            attempts = kind(problem).solve(instance, np.inf)
            assert_is_true(attempts, problem, row, answers, costs, ceiling)


@every_backend
def test_no_answer_changes_all_of_an_excluded_set(kind):
    for problem, row, ends, answers, costs in cases_for(kind):
        if len(costs):
            changes = (abs(answers - row) > 0) & ~problem.space.is_derived
            excluded = changes[costs.argmin()]
            is_left = ~changes[:, excluded].all(axis=1)
            attempts = kind(problem).solve(cases.instance(problem, row, *ends, [excluded]), np.inf)
            assert_is_true(attempts, problem, row, answers[is_left], costs[is_left])


@every_backend
def test_a_row_depends_on_neither_its_batch_nor_earlier_rows(kind):
    for problem, row, ends, *_ in cases_for(kind)[:8]:
        backend, instance = kind(problem), cases.instance(problem, row, *ends)
        alone = backend.solve(instance, np.inf)
        batch = instance.take(np.zeros(3, np.int64))
        batch.ceiling[0], batch.lower[1], batch.upper[1] = 1e-3, ends[0] + 1, ends[1] - 1
        last = [values[2:] for values in backend.solve(batch, np.inf)]
        np.testing.assert_equal([last[0], *last[2:4]], [alone.found, alone.lower_bound, alone.stop])
        np.testing.assert_equal(last[1][last[0]], alone.answers[alone.found])


@every_backend
def test_a_past_deadline_still_gets_one_row(kind):
    problem, row, ends, answers, costs = cases_for(kind)[0]
    backend = kind(problem)
    backend.warm_up()
    batch = cases.instance(problem, row, *ends).take(np.zeros(3000, np.int64))
    attempts = backend.solve(batch, 0.0)
    assert 1 <= len(attempts.found) < 3000
    assert len(set(map(len, attempts))) == 1
    assert_is_true(type(attempts)._make(v[:1] for v in attempts), problem, row, answers, costs)


@every_backend
def test_a_reach_is_attained_and_never_passed(kind):
    for problem, row, ends, *_ in cases_for(kind):
        if problem.n_requirements == 1 and (
            reach := kind(problem).reach(cases.instance(problem, row, *ends))
        ):
            allowed = cases.candidates(problem, row, -np.inf, np.inf)
            sense, scores = (1 if problem.ends[0] else -1), cases.score(problem, allowed)
            assert (sense * scores <= sense * reach.bound[0] + 1e-9).all()
            assert np.isnan(reach.attained[0]) or np.isclose(scores, reach.attained[0]).any()
