"""The linear form of a scorecard with continuous numbers, which no enumeration can cover."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer

from optworkers.counterfactual import explain
from optworkers.counterfactual.problem import Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.milp.backend import Milp
from optworkers.counterfactual.solvers.scorecards import backend
from optworkers.counterfactual.solvers.scorecards.backend import ScorecardSearch
from tests.counterfactual import cases
from tests.counterfactual.forests import random_sloped

# Seeds at which a plain MILP proves what is false.
PRESOLVE_ERRS, PINNED_BY_TWO_MODELS = 2803, 3479


def random_case(seed):
    """Some rows lie on a cut, and some bounds are vast."""
    rng = np.random.default_rng(seed)
    space, row = cases.random_space(rng, 3, 2, all_keys=True)
    if seed % 3 == 0:
        row[:3] = np.round(4 * row[:3]) / 4
    if seed % 5 == 0:
        vast = replace(space.features[0], low=-1e5, high=1e5)
        space = replace(space, features=(vast, *space.features[1:]))
    cards = tuple(
        random_sloped(rng, space, depth=1, n_trees=10) for _ in range(1 + (seed % 7 == 0))
    )
    problem = Problem(space, cards)
    edges = problem.score(row[None]) + rng.normal(size=len(cards))
    ends = [(edges, np.inf), (-np.inf, edges), (edges - 0.3, edges + 0.3)][rng.integers(3)]
    return problem, row, *ends


def test_its_bounds_and_proofs_agree_with_the_milp():
    seeds, n_proved = [*range(150), PRESOLVE_ERRS, PINNED_BY_TWO_MODELS], 0
    for seed in seeds:
        problem, row, *ends = random_case(seed)
        instance = cases.instance(problem, row, *ends)
        own, exact = (kind(problem).solve(instance, np.inf) for kind in (ScorecardSearch, Milp))
        cost, least = (
            cases.cost(problem, row, each.answers)[0] if each.found[0] else np.inf
            for each in (own, exact)
        )
        assert own.lower_bound[0] <= least * (1 + 1e-6) + 1e-9, seed
        assert cost >= exact.lower_bound[0] * (1 - 1e-6) - 1e-9, seed
        if own.stop[0] == Stop.FINISHED:
            assert cost <= least * (1 + 2 * problem.gap) + 1e-9, seed
            n_proved += 1
    assert n_proved > 0.8 * len(seeds)


def test_guessed_answers_keep_their_bins_as_float32(monkeypatch):
    monkeypatch.setattr(backend, "COUPLED_ROUNDS", 2)
    for seed in 648, 671, 981:
        problem, row, *ends = random_case(seed)
        attempts = ScorecardSearch(problem).solve(cases.instance(problem, row, *ends), np.inf)
        answers = attempts.answers[attempts.found]
        single = np.where(answers == row, row, answers.astype(np.float32))
        assert problem.score(single) == approx(problem.score(answers), abs=1e-5), seed


def loans():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"price": rng.uniform(1, 9, 600), "income": rng.uniform(0, 9, 600)})
    return table.assign(loan=table.price * rng.uniform(0.7, 1, 600))


def scorecard():
    binned = KBinsDiscretizer(4, strategy="uniform"), ["price", "loan"]
    return make_pipeline(
        make_column_transformer(binned, remainder="passthrough"), LinearRegression()
    )


def beside_cuts(model):
    cuts = np.concatenate([own[1:-1] for own in model[0].transformers_[0][1].bin_edges_])
    return [*(cuts - 1e-9), *(cuts + 1e-9)]


@pytest.mark.parametrize("keeps_order", [False, True])
def test_a_loan_gets_its_cheapest_bins_and_income_without_highs(keeps_order, monkeypatch):
    """A cheaper house scores better, and a larger loan too, but no loan may exceed its price."""
    table, model = loans(), scorecard()
    model.fit(table, table.income / 4 - table.price * 3 + table.loan)
    goal = np.quantile(model.predict(table), 0.6)
    rows = table[model.predict(table) < goal][:20]
    monkeypatch.setattr(Milp, "solve_row", lambda *_: pytest.fail("HiGHS was needed"))
    found = explain(
        model,
        rows,
        target={"at_least": goal},
        cost={"scale": "none", "sparsity": 0.5},
        features={"ranges_from": table, "keep_relations": keeps_order},
    )
    for (_, row), record in zip(rows.iterrows(), found, strict=True):
        values = [*beside_cuts(model), row.price, row.loan]
        grid = pd.DataFrame(product(values, [row.income], values), columns=list(table))
        grid["income"] += (goal - model.predict(grid)).clip(0) / model[-1].coef_[-1]
        is_allowed = (grid.income <= table.income.max()) & (grid.loan <= table.loan.max())
        is_allowed &= (grid.loan <= grid.price) | (not keeps_order)
        costs = (abs(grid - row) + 0.5 * (grid != row)).sum(axis=1)
        assert record["status"] == "optimal"
        assert record["cost"] == approx(costs[is_allowed].min(), 1e-3)
    assert (model.predict(found.counterfactuals().to_pandas()[list(table)]) >= goal).all()


@pytest.mark.parametrize(("most", "price"), [(10, 5), (1e9, 5), (10, 90)])
def test_the_nearest_change_is_found_however_far_a_constrained_number_may_go(most, price):
    table, model = loans(), scorecard()
    model.fit(table, table.income / 4 - table.price + 2 * table.loan)
    values = beside_cuts(model)
    grid = pd.DataFrame(product(values, [table.income.max()], values), columns=list(table))
    found = explain(
        model,
        table[table.loan < 5][:4].assign(price=float(price)),
        target={"at_least": 99},
        features={"ranges_from": table},
        feature={name: {"min": 0, "max": most} for name in ("price", "loan")},
    )
    highest = model.predict(grid[grid.loan <= grid.price]).max()
    assert found.to_pandas().nearest_prediction.to_numpy() == approx(highest, 1e-3)
