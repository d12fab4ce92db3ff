"""The MILP alone, on HiGHS's branch and cut and on the exact branch and bound behind it."""

import os
import signal
import threading
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.problem import Feature
from optworkers.counterfactual.problem.solution import Status, Stop
from optworkers.counterfactual.solvers.milp import backend, process
from optworkers.counterfactual.solvers.milp.backend import Milp
from optworkers.counterfactual.solvers.milp.program import Program
from tests.counterfactual import cases

# Continuous features, discrete features, layers, and how many seeds.
SHAPES = {
    "discrete": (0, 5, (4, 3), 60),
    "continuous": (3, 0, (2, 2), 15),
    "mixed": (1, 2, (2, 1), 25),
}


@pytest.mark.parametrize("trusts_highs", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_least_costs_and_alternatives_match_enumeration(shape, trusts_highs, monkeypatch):
    monkeypatch.setattr(backend, "WORST_TRUSTED_CONDITIONING", np.inf if trusts_highs else 0)
    *sizes, n_seeds = SHAPES[shape]
    solved = 0
    for seed in range(n_seeds):
        problem, *case = cases.random_case(seed, *sizes, all_keys=True)
        problem = replace(problem, alternatives=3, time_limit=60)
        found = cases.solve(problem, *case, backends=[Milp])
        cases.assert_ranks_match(problem, *case, found)
        solved += (found.status == Status.OPTIMAL).sum()
    assert solved > n_seeds / 4


def hard_instance(seconds):
    rng = np.random.default_rng(0)
    features = [Feature(f"x{i}", 0, 1) for i in range(60)]
    problem = cases.network_problem(cases.random_network(rng, 60, (40, 40)), features, (), 0.001)
    row, known = sorted(rng.random((2, 60)), key=lambda point: cases.score(problem, point))
    lower = cases.score(problem, known) + 300
    return problem, cases.instance(problem, row, lower, np.inf, seconds=seconds)


@pytest.mark.parametrize("seconds", [0, 0.3])
def test_a_row_out_of_time_says_so(seconds):
    problem, instance = hard_instance(seconds)
    attempts = Milp(problem).solve(instance, np.inf)
    assert attempts.stop[0] == Stop.TIME_LIMIT
    assert 0 <= attempts.lower_bound[0] < np.inf


def highs_processes():
    children = psutil.Process().children()
    return [c for c in children if c.status() != "zombie" and process.__name__ in c.cmdline()]


def easy_outcome(seconds=60):
    program = Program()
    program.add_rows(1, np.inf, (program.add_columns(np.ones(2), [1, 2], True), np.ones((1, 2))))
    return process.solve(program, False, np.inf, 1e-4, time.monotonic() + seconds)


def test_a_solver_that_never_returns_is_ended():
    assert easy_outcome().stop == Stop.FINISHED
    (frozen,) = highs_processes()
    frozen.suspend()
    assert easy_outcome(0.2).stop == Stop.TIME_LIMIT
    assert not frozen.is_running()


def test_a_solver_that_died_is_replaced():
    easy_outcome()
    (child,) = highs_processes()
    child.kill()
    assert easy_outcome().lower_bound == pytest.approx(1, abs=1e-5)


def test_a_program_that_kills_the_solver_spoils_no_other():
    assert process.solve(None, False, np.inf, 1e-4, time.monotonic() + 60).stop == Stop.CRASHED
    assert easy_outcome().stop == Stop.FINISHED


def test_ctrl_c_is_heard_inside_highs(monkeypatch):
    problem, instance = hard_instance(3600)
    send = process.Connection.send

    def send_and_interrupt(pipe, request):
        send(pipe, request)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()

    monkeypatch.setattr(process.Connection, "send", send_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Milp(problem).solve(instance, np.inf)
    assert not highs_processes()


@pytest.mark.parametrize("vast", [1e9, 1e12])
@pytest.mark.parametrize("integer", [False, True])
def test_a_huge_box_does_not_hide_the_fee(vast, integer):
    """A binary of 1e-9 passes for zero in HiGHS, yet would let a move go far enough."""
    hidden = Layer(np.array([[1.0, 0.0], [0.0, 1.0]]), np.array([-1.0, -2.0]))
    network = Network((hidden,), Layer(np.array([[0.0, 0.0, 1.0, 2.0]]), np.zeros(1)))
    features = [Feature(name, 0, vast, integer=integer) for name in "ab"]
    problem = cases.network_problem(network, features)
    assert cases.least_cost_by_milp(problem, np.zeros(2), 4.0, 4.5) == pytest.approx(4.1, 1e-4)


def solve_exactly(program):
    """In HiGHS's own process. In this one, another test may have fixed its number of threads."""
    return process.solve(program, True, np.inf, 1e-6, time.monotonic() + 60)


def test_a_switch_that_a_row_also_reads_ends_whole():
    """With a column on each side, it looks like a mere choice between them."""
    program = Program()
    passes = program.add_columns(np.ones(1), 4, True)
    for is_on in (True, False):
        program.add_switches(program.add_columns(np.array([10.0]), 1), passes, is_on)
    program.add_rows(0.25, np.inf, (passes, np.ones(1)))
    assert solve_exactly(program).lower_bound == pytest.approx(4, 1e-5)
    program.add_rows(-np.inf, 0.75, (passes, np.ones(1)))
    assert solve_exactly(program).values is None


def test_no_row_is_lost_to_a_vast_factor():
    program = Program()
    program.add_rows(3e16, np.inf, (program.add_columns(np.array([9.0]), 1), np.array([1e16])))
    assert solve_exactly(program).values == pytest.approx([3])
