"""With no kernel compiled, a small call is interpreted, and gives what the compiled one does."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from pytest import approx

from optworkers._jit.first_call import without_waiting
from tests.counterfactual import cases, loans
from tests.counterfactual.test_backends import FAMILIES


def solved(seed):
    rng = np.random.default_rng(seed)
    space, row = cases.random_space(rng, 2, 3, all_keys=True)
    family = FAMILIES[seed % 3]
    problem = cases.Problem(space, tuple(family(rng, space)))
    edge = problem.score(row[None]) + rng.normal()
    ends = (edge, np.inf) if edge > problem.score(row[None]) else (-np.inf, edge)
    found = cases.solve(replace(problem, alternatives=2), row, *ends)
    return found.status.tolist(), np.nan_to_num(found.cost).tolist()


def explained():
    found = loans.ask(loans.ROWS, solver={"time_limit": 1e-2}).table()
    return found["status"].to_pylist(), found["cost"].to_pylist()


def test_statuses_and_costs_are_the_same(tmp_path):
    env = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    ended = subprocess.run(
        [sys.executable, "-P", __file__], env=env, capture_output=True, check=True
    )
    assert b"Compiling" not in ended.stderr
    *interpreted, last = json.loads(ended.stdout)
    assert last[0] == ["optimal", "satisfied", "optimal", "optimal"]
    assert last[1] == approx(loans.ask(loans.ROWS).table()["cost"].to_pylist(), rel=1e-4)
    for seed, (statuses, costs) in enumerate(interpreted):
        assert (statuses, approx(costs, rel=1e-4)) == solved(seed), seed


def without_a_compiler(call):
    result = call()
    for compiler in psutil.Process().children():
        if "optworkers._jit.first_call" in " ".join(compiler.cmdline()):
            compiler.kill()
    return result


if __name__ == "__main__":
    calls = [lambda seed=seed: without_waiting(lambda: solved(seed)) for seed in range(60)]
    print(json.dumps([without_a_compiler(call) for call in (*calls, explained)]))
