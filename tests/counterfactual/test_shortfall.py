"""`max_cost`, and what a row without an answer is told."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from pytest import approx

import optworkers
from optworkers.counterfactual import explain
from optworkers.counterfactual.problem import Problem, Targets
from optworkers.counterfactual.problem.solution import Status
from optworkers.counterfactual.solvers.portfolio import Portfolio
from optworkers.export import export
from optworkers.report import write_report
from tests.counterfactual import loans, priced
from tests.counterfactual.loans import ask
from tests.counterfactual.test_backends import FAMILIES


def solved(case, predictors, lower):
    problem = Problem(case.space, predictors, time_limit=60, ends=(True, False))
    scores = problem.score(case.row[None])
    margin = np.full(scores.shape, 1e-7)
    targets = Targets(scores, lower, lower + np.inf, margin / 2, margin, np.zeros(1, bool))
    return Portfolio(problem).solve(case.limits, targets, np.inf)


@pytest.mark.parametrize("family", FAMILIES, ids=range(len(FAMILIES)))
def test_answers_within_max_cost_and_nearest_changes_match_enumeration(family, monkeypatch):
    monkeypatch.setattr("optworkers.counterfactual.solvers.nearest.MOST_SECONDS", 60)
    statuses = []
    for seed in range(30):
        case = priced.random_priced(rng := np.random.default_rng(seed))
        points = priced.every_point(case)
        costs = np.array([priced.true_cost(case, point) for point in points])
        if np.isinf(costs).all():
            continue
        max_cost = float(rng.choice(costs[costs < np.inf]))  # so some change costs exactly that
        case = case._replace(space=replace(case.space, max_cost=max_cost))
        predictors = tuple(family(rng, case.space))
        problem = Problem(case.space, predictors)
        lower = problem.score(case.row[None]) + abs(rng.normal(0, 2, problem.n_requirements))
        shortfalls = (lower - problem.score(points)).max(axis=1)
        found, is_allowed = solved(case, predictors, lower), costs <= max_cost * (1 + 1e-12)
        assert priced.true_cost(case, found.answer[0]) <= max_cost * (1 + 1e-12), seed
        if (is_answer := is_allowed & (shortfalls < 0)).any():
            assert found.status[0] == Status.OPTIMAL, seed
            assert found.cost[0] == approx(costs[is_answer].min(), rel=2e-4), seed
        else:
            assert found.status[0] == Status.INFEASIBLE, seed
            own, way = (lower - problem.score(np.array([found.answer[0], case.row]))).max(axis=1)
            assert own <= shortfalls[is_allowed].min() + 2e-3 * way, seed
        statuses.append(found.status[0])
    assert min(map(statuses.count, (Status.OPTIMAL, Status.INFEASIBLE))) >= 2


def test_the_nearest_change_is_no_answer():
    limits = {"debt": {"max_down": 1}, "income": {"max_up": 2}, "job": {"allowed": ["cook"]}}
    (record,) = found = ask(**limits)
    assert record["status"] == "infeasible"
    assert record["changes"] is record["achieved"] is record["cost"] is None
    assert {c["feature"]: c["after"] for c in record["nearest_changes"]} == {
        "debt": 5,
        "income": 22,
    }
    assert record["nearest_prediction"] == approx(0.06, abs=1e-6)
    assert set(record["blocking_limits"]) == {
        "max_down of debt",
        "max_up of income",
        "allowed levels of job",
    }
    assert len(found.counterfactuals()) == len(found.changes()) == 0
    assert "which is not enough: debt 6 -> 5, income 20 -> 22. Held back by" in repr(found)


def test_a_row_on_target_that_a_rule_drives_off_it_gets_its_nearest_change():
    rule = {"terms": {"a": 1}, "at_least": 3}
    keys = {"features": {"order": ["a"], "min": 0, "max": 5}, "target": {"at_most": 2}}
    models = [loans.linear_model(1), loans.linear_model(2)]
    (record,) = explain(models, {"a": 0.5}, constraint=[rule], **keys)
    assert record["status"] == "infeasible"
    assert record["nearest_prediction"] == approx(6, abs=0.01)
    assert record["blocking_limits"] == ["constraint 1 (a >= 3)"]


def test_an_answered_row_has_neither():
    (record,) = ask()
    assert record["nearest_changes"] is record["nearest_prediction"] is None
    assert record["blocking_limits"] is None


@pytest.mark.parametrize(
    ("keys", "limits"),
    [
        ({"feature": {"a": {"max": 2}}}, {"max of a", "max of b"}),
        ({"feature": {"a": {"max": 9, "max_up": "50%"}}}, {"max_up of a", "max of b"}),
        ({"feature": {"a": {"max": "cap", "max_up": 8, "scale": 1}}}, {"max of a", "max of b"}),
        ({"feature": {"a": {"direction": "down", "max": 20}}}, {"direction of a", "max of b"}),
        (
            {"feature": {"b": {"immutable": True}}, "target": {"at_least": 12}},
            {"max of a", "b is immutable"},
        ),
        ({"feature": {"a": {"max": "cap", "max_up": "cap", "scale": 1}}}, {"max of a", "max of b"}),
        ({"feature": {"a": {"max": 9, "max_up": "cap"}}}, {"max_up of a", "max of b"}),
        ({"cost": {"max_cost": 0.5}}, {"max_cost"}),
        (
            {
                "constraint": [{"terms": {"a": 1, "b": 1}, "at_least": 8}],
                "cost": {"max_changes": 1},
            },
            {"constraint 1 (a + b >= 8)"},
        ),
        ({"cost": {"max_changes": 1}}, {"max_changes", "max of a"}),
        (
            {"constraint": [{"terms": {"a": 1, "b": 1}, "at_most": 4}]},
            {"constraint 1 (a + b <= 4)", "min of b"},
        ),
    ],
)
def test_the_limits_that_hold_a_row_back_are_named(keys, limits):
    """`c` is fixed too, but changing it would not be enough."""
    keys["feature"] = keys.get("feature", {}) | {"c": {"immutable": True}}
    (record,) = explain(
        loans.linear_model(2, 1, 0.01),
        {"a": 1, "b": 1, "c": 1, "cap": 2},
        features={"order": ["a", "b", "c"], "min": 0, "max": 5},
        **{"target": {"at_least": 13}} | keys,
    )
    assert record["status"] == "infeasible"
    assert set(record["blocking_limits"]) == limits


def test_a_run_shows_exports_and_counts_them(tmp_path):
    job = loans.write_job(
        tmp_path, debt={"max_down": 1}, income={"immutable": True}, job={"immutable": True}
    )
    results = optworkers.run(job, tmp_path / "run", workers=0)
    assert "not enough: debt 9 -> 8. Held back by: max_down of debt" in results.show("cy")
    export(results, str(tmp_path / "flat.parquet"))
    flat = pq.read_table(tmp_path / "flat.parquet").to_pydict()
    assert flat["nearest_changes"] == ["debt 6 -> 5", None, "debt 9 -> 8", "debt 5 -> 4"]
    assert flat["blocking_limits"][2].startswith("max_down of debt")
    assert flat["debt_after"] == [None] * 4
    write_report(results)
    page = (tmp_path / "run/report.html").read_text()
    assert "max_down of debt</bdi>: it holds back the 3 rows without an answer" in page
