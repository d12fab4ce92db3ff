"""Networks and tree ensembles in one problem, against enumeration."""

from dataclasses import replace

import numpy as np
import pytest

from optworkers.counterfactual.problem import Problem
from optworkers.counterfactual.solvers.families import EachFamily
from optworkers.counterfactual.solvers.milp import backend
from optworkers.counterfactual.solvers.milp.backend import Milp
from tests.counterfactual import cases
from tests.counterfactual.forests import random_ensemble


def random_case(seed):
    rng = np.random.default_rng(seed)
    space, row = cases.random_space(rng, 0, 5, all_keys=True)
    network = cases.predictor_of(cases.random_network(rng, space.n_inputs, (4, 3)), space)
    ensembles = [random_ensemble(rng, space)[0] for _ in range(1 + seed % 2)]
    problem = Problem(space, (ensembles[0], network, *ensembles[1:]), time_limit=60)
    lower = problem.score(row[None]) + rng.normal(0.3, 0.7, problem.n_requirements)
    return problem, row, lower, np.full(lower.shape, np.inf)


@pytest.mark.parametrize("conditioning", [np.inf, 0], ids=["by HiGHS", "exactly"])
def test_the_milp_finishes_the_proof(conditioning, monkeypatch):
    monkeypatch.setattr(backend, "WORST_TRUSTED_CONDITIONING", conditioning)
    for seed in range(15):
        problem, *case = random_case(seed)
        problem = replace(problem, alternatives=3)
        found = cases.solve(problem, *case, backends=[EachFamily, Milp])
        cases.assert_ranks_match(problem, *case, found)
