import numba
import numpy as np
import pytest
from scipy.optimize import linprog

from optworkers._jit.arrays import LANES, padded_zeros
from optworkers.counterfactual.solvers.branch_cut import simplex


@numba.njit(error_model="numpy")
def optimize(lp, cuts, least):
    simplex.follow_bounds(lp)
    for _ in range(10_000):
        row, violation = simplex.most_violated_bound(lp)
        for cut in range(len(least)):
            if row == simplex.NONE:
                violation = least[cut] - (cuts[cut] * lp.value).sum()
                row = simplex.add_cut(lp, cuts[cut], cut) if violation > 1e-9 else row
        if row == simplex.NONE:
            simplex.find_multipliers(lp, lp.reduced, 1.0)
            return True
        if not simplex.pivot_out(lp, row, violation):
            return False
    raise AssertionError


@numba.njit
def start(lp, costs, n_variables):
    simplex.start(lp, costs, n_variables)


def test_optima_and_their_proofs_match_scipy_as_bounds_narrow():
    outcomes = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        n, n_cuts = rng.integers(1, 30), rng.integers(1, 12)
        lp, costs, cuts = simplex.new_tableau(n, n + 1), padded_zeros(n), padded_zeros(n_cuts, n)
        costs[:n], lp.high[:n] = rng.integers(4, size=(2, n))
        cuts[:, :n], least = rng.integers(-2, 3, (n_cuts, n)) / 2, rng.integers(-2, 3, n_cuts) / 1
        start(lp, costs, n + -n % LANES)
        for narrowed in rng.integers(n, size=4):
            outcomes.append(optimize(lp, cuts, least))
            bounds = np.column_stack([lp.low[:n], lp.high[:n]])
            expected = linprog(costs[:n], -cuts[:, :n], -least, bounds=bounds)
            assert outcomes[-1] == expected.success
            tight, weights = (each[: lp.state["rows"]] for each in (lp.cuts, lp.multipliers))
            reduced = outcomes[-1] * costs - weights @ cuts[tight]
            bound = weights @ least[tight] + np.minimum(reduced * lp.low, reduced * lp.high).sum()
            if not expected.success:
                assert bound > 0
                break
            assert [bound, lp.state["objective"], costs @ lp.value] == pytest.approx(
                [expected.fun] * 3, abs=1e-8
            )
            (lp.low, lp.high)[rng.integers(2)][narrowed] = bounds[narrowed].mean()
    assert 20 < outcomes.count(False) < outcomes.count(True)
