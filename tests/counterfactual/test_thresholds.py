"""Values on a tree's threshold or beside a missing code, in the tree search and on HiGHS."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from pytest import approx
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

from optworkers.counterfactual import explain
from optworkers.counterfactual.solvers import portfolio

ANYTHING = {"at_least": -5}
ONE_TREE = {"n_estimators": 1, "learning_rate": 1, "min_child_samples": 1, "min_data_in_bin": 1}
ONE_TREE |= {"verbose": -1, "n_jobs": 1}


@pytest.fixture(params=["ensembles.backend:EnsembleSearch", "milp.backend:Milp"])
def either_search(request, monkeypatch):
    monkeypatch.setattr(portfolio, "BACKENDS", (request.param,))


def after(record):
    return {change["feature"]: change["after"] for change in record["changes"] or ()}


def one_tree(values, outputs):
    return LGBMRegressor(**ONE_TREE).fit(pd.DataFrame({"x": values}), outputs)


@pytest.mark.parametrize(
    ("at_least", "most", "status", "answer"),
    [
        (1, 3, "optimal", {"x": 1.8}),
        (1, 2, "optimal", {"x": 1.8}),
        (2, 3, "feasible", {"x": 2.1}),
        (2, 2, "unknown", {}),
    ],
)
def test_a_step_on_a_threshold_is_an_answer_if_it_holds_both_ways_and_else_bounds_the_cost(
    either_search, at_least, most, status, answer
):
    """The trees split at 1.65, and again between 1.8 and its float32."""
    model = one_tree([1.51, 1.79, 1.81 - 2e-8], [0, 1.5, 3])
    on_threshold = pd.DataFrame({"x": [float(np.float32(1.8)), 1.8]})
    assert model.predict(on_threshold) == approx([1.5, 3])
    feature = {"x": {"min": 0, "max": most, "step": 0.3, "scale": 1}}
    (record,) = explain(model, {"x": 0.3}, target={"at_least": at_least}, feature=feature)
    assert (record["status"], after(record)) == (status, answer)
    assert record["stop"] == ("finished" if status == "optimal" else "on_threshold")
    assert record["lower_bound"] == approx(1.5 + 0.1, rel=1e-3)


def test_a_lightgbm_file_needs_no_margin_for_float32():
    content = one_tree([1, 2, 3], [0, 100, 200]).booster_.model_to_string().encode()
    feature = {"x": {"min": 1, "max": 3, "step": 1}}
    (record,) = explain(content, {"x": 1}, target={"at_least": 100 - 1e-7}, feature=feature)
    assert (record["status"], after(record)) == ("optimal", {"x": 2})


def test_a_free_move_is_not_drawn_back_onto_a_threshold(either_search):
    model = one_tree([1.51, 1.79, 1.81 - 2e-8], [0, 1.5, 3])
    feature = {"x": {"min": 0, "max": 3, "step": 0.3, "weight": 0, "fixed_cost": 5}}
    (record,) = explain(model, {"x": 0.3}, target={"at_least": 2}, feature=feature)
    assert (record["status"], record["cost"], after(record)) == ("optimal", 5, {"x": 2.1})


def test_an_answer_past_a_threshold_still_gets_its_alternatives(either_search):
    train = pd.DataFrame(product([1.51, 1.79, 1.81 - 2e-8], [0.0, 1.0]), columns=["x", "y"])
    model = LGBMRegressor(**ONE_TREE).fit(train, [0, 3, 1.5, 3, 3, 3])
    feature = {"x": {"min": 0, "max": 3, "step": 0.3}, "y": {"min": 0, "max": 1, "step": 1}}
    keys = {"target": {"at_least": 2}, "feature": feature, "solver": {"alternatives": 3}}
    found = explain(model, {"x": 0.3, "y": 0}, **keys)
    assert [(after(each), each["status"], each["stop"]) for each in found] == [
        ({"x": 2.1}, "feasible", "on_threshold"),
        ({"y": 1}, "optimal", "finished"),
    ]
    assert "14.3% cheaper ends right on a tree's threshold" in found[0]["message"]


def test_another_change_may_make_up_for_a_value_on_a_threshold(either_search):
    train = pd.DataFrame(product([1.51, 1.79, 1.81 - 2e-8], [0.0, 1.0]), columns=["x", "y"])
    model = LGBMRegressor(**ONE_TREE).fit(train, [0, 0, 1.5, 3, 3, 3])
    feature = {"x": {"min": 0, "max": 1.8, "step": 0.3}, "y": {"min": 0, "max": 1, "step": 1}}
    (record,) = explain(model, {"x": 0.3, "y": 0}, target={"at_least": 2}, feature=feature)
    assert (record["status"], after(record)) == ("feasible", {"x": 1.8, "y": 1})
    assert record["stop"] == "on_threshold"


@pytest.mark.parametrize("sense", [1, -1])
def test_a_bound_covers_the_values_between_coarse_float32s(either_search, sense):
    model, own = one_tree(1e9 + sense * np.array([0.0, 300]), [0, 1]), 1e9
    assert model.predict(pd.DataFrame({"x": [own + sense * 151]})) == approx([1])
    feature = {"x": {"min": own - 900, "max": own + 900, "scale": 100}}
    (record,) = explain(model, {"x": own}, target={"at_least": 0.5}, feature=feature)
    assert (record["status"], record["stop"]) == ("feasible", "on_threshold")
    assert record["lower_bound"] == approx(1.5 + 0.1, rel=1e-3)
    assert model.predict(pd.DataFrame([after(record)]).astype(np.float32)) == approx([1])


def test_a_bound_on_a_threshold_proves_nothing(either_search):
    model, feature = one_tree([1.51, 1.79, 1.81 - 2e-8], [0, 1.5, 3]), {"min": 0, "max": 1.8}
    (record,) = explain(model, {"x": 0.3}, target={"at_least": 2}, feature={"x": feature})
    assert (record["status"], record["stop"]) == ("unknown", "on_threshold")


def test_a_constraint_may_pin_a_value_on_a_threshold(either_search):
    train = pd.DataFrame({"a": np.repeat(np.arange(10.0), 10), "b": np.tile(np.arange(10.0), 10)})
    (record,) = explain(
        DecisionTreeRegressor().fit(train, train["a"]),
        {"a": 4.5, "b": 1.0},
        target=ANYTHING,
        features={"ranges_from": train},
        feature={"b": {"weight": 100}},
        constraint=[{"terms": {"a": 1, "b": 1}, "equals": 3.5}],
    )
    assert (record["status"], after(record)) == ("optimal", {"a": 2.5})


@pytest.mark.parametrize("pinned", [0.15, 0.25, 0.35, 0.65])
def test_a_constraint_may_pin_a_value_between_a_threshold_and_its_float32(either_search, pinned):
    model, feature = one_tree(np.arange(11) / 10, np.arange(11)), {"x": {"min": 0, "max": 1}}
    rule = [{"terms": {"x": 1}, "equals": pinned}]
    (record,) = explain(model, {"x": 0.0}, target=ANYTHING, feature=feature, constraint=rule)
    assert (record["status"], after(record)) == ("optimal", {"x": pinned})


def test_a_large_missing_code_shuts_out_no_value_of_its_float32(either_search):
    model, rule = one_tree([0, 1, 2], [0, 1, 2]), {"terms": {"x": 1}, "equals": 99_999_998}
    feature = {"x": {"min": 0, "max": 2e8, "missing": [99_999_999]}}
    (record,) = explain(model, {"x": 0.0}, target=ANYTHING, feature=feature, constraint=[rule])
    assert (record["status"], after(record)) == ("optimal", {"x": 99_999_998})


@pytest.mark.parametrize("kind", ["trees", "linear"])
@pytest.mark.parametrize("lowest", [0, -9e-7])
def test_a_missing_code_shuts_out_no_value_beside_it(kind, lowest):
    train = pd.DataFrame({"x": np.arange(10) * 1e-7})
    doses = np.arange(10)
    model = one_tree(train["x"], doses) if kind == "trees" else LinearRegression().fit(train, doses)
    feature = {"x": {"min": lowest, "max": 9e-7, "missing": [0]}}
    (record,) = explain(model, {"x": 9e-7}, target={"at_most": 4.5}, feature=feature)
    assert (record["status"], after(record)["x"]) == ("optimal", approx(4.5e-7, rel=1e-3))
