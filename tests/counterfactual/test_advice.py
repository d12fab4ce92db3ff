"""The keys that make an answer one that a person can follow, on a model solved by hand."""

import re

import numpy as np
import pytest
from pytest import approx

from optworkers.counterfactual import explain
from optworkers.errors import InputError
from tests.counterfactual import loans
from tests.counterfactual.loans import applicant, ask, moves

FIXED = {"immutable": True}
ONLY_DEBT = {"income": FIXED, "job": FIXED}
LADDER = {"levels": loans.JOBS, "ordered": True}
PAY_FOR_A_STEP = {"on": "change", "terms": {"income": 1, "job": -2}, "at_least": 0}


def near(value):
    return approx(value, abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "expected", "cost"),
    [
        ({"debt": {"step": 1.5}}, {"debt": 3}, 0.4),
        ({"debt": {"step": 0.1}}, {"debt": 3.9}, 0.31),
        ({"debt": FIXED, "income": {"step": 4}}, {"income": 32}, 0.58),
        ({"debt": {"max_down": 2.5}}, {"debt": near(4)}, 0.3),
        ({"debt": {"max_down": 1}}, {"debt": near(5.2), "income": 26}, 0.52),
        ({"debt": {"max_down": "40%"}}, {"debt": near(4)}, 0.3),
        ({"debt": FIXED, "income": {"max_up": "50%"}}, {"job": "nurse"}, 0.6),
        ({"debt": {"integer": True, "missing": [3]}} | ONLY_DEBT, {"debt": 2}, 0.5),
        ({"debt": FIXED, "income": FIXED, "job": LADDER}, {"job": "nurse"}, 1.1),
        (
            {"debt": FIXED, "income": {"max": 25}, "job": LADDER, "constraint": [PAY_FOR_A_STEP]},
            {"income": 24, "job": "nurse"},
            1.52,
        ),
    ],
)
def test_each_key_has_its_effect(changes, expected, cost):
    (record,) = ask(**changes)
    assert (record["status"], record["cost"]) == ("optimal", near(cost))
    assert moves(record) == expected


@pytest.mark.parametrize(
    ("before", "limit", "after"), [(11397.3, "20%", 13676.76), (0.1, 0.2, 0.3), (0.7, 0.1, 0.8)]
)
def test_an_answer_on_its_limit_has_no_needless_digits(before, limit, after):
    (record,) = explain(
        loans.linear_model(1, 1),
        {"cheap": before, "dear": 0},
        target={"at_least": 1.5 * after},
        features={"order": ["cheap", "dear"], "min": 0, "max": 2 * after},
        feature={"cheap": {"max_up": limit}, "dear": {"weight": 2}},
        cost={"sparsity": 0},
    )
    assert moves(record)["cheap"] == after


def test_a_value_that_follows_a_constraint_has_no_needless_digits():
    rows = np.random.default_rng(0).uniform(1_000, 9_000, (200, 2)).round(2)
    found = explain(
        loans.linear_model(1, 0),
        rows,
        target={"at_least": 500, "relative": True},
        features={"min": -20_000, "max": 20_000},
        constraint=[{"on": "change", "terms": {"x0": 1, "x1": 1}, "equals": 0}],
    )
    values = found.changes()["after"].to_pylist()
    assert len(values) == rows.size
    assert values == [round(value, 4) for value in values]


def test_an_ordered_category_keeps_its_direction():
    settings = {"debt": FIXED, "income": FIXED, "job": LADDER | {"direction": "up"}}
    rows = {"debt": [2.0, 6.0], "income": [20, 20], "job": ["cook", "clerk"]}
    assert [moves(each) for each in ask(rows, **settings)] == [{"job": "nurse"}] * 2
    settings["job"]["direction"] = "down"
    first, second = ask(rows, **settings)
    assert (moves(first), second["status"]) == ({"job": "clerk"}, "infeasible")


def test_limits_and_weights_come_from_columns():
    rows = {"debt": [6.0] * 4, "income": [20] * 4, "job": ["clerk"] * 4}
    rows |= {"floor": [0, 5.9, 0, 0], "pace": [9, 9, 0.1, 9], "effort": [1, 1, 1, 5]}
    debt = {"min": "floor", "max_down": "pace", "weight": "effort", "scale": 10}
    found = ask(rows, debt=debt)
    assert [moves(each) for each in found] == [{"debt": near(4)}, *[{"income": 31}] * 3]


@pytest.mark.parametrize(
    ("key", "cell", "message"),
    [
        ("max_down", -1.0, "own is -1, but a `max_down` cannot be negative"),
        ("weight", -1.0, "own is -1, but a `weight` cannot be negative"),
        ("min", None, "own is empty"),
        ("min", np.inf, "own is"),
        ("min", "much", "own is 'much'"),
    ],
)
def test_a_bad_cell_in_a_limits_column_spoils_only_its_row(key, cell, message):
    good = "2.5" if isinstance(cell, str) else 2.5
    rows = {"debt": [6.0] * 2, "income": [20] * 2, "job": ["clerk"] * 2, "own": [cell, good]}
    first, second = ask(rows, debt={key: "own", "scale": 100})
    assert first["status"] == "invalid_input" and message in first["message"]
    assert moves(second) == {"debt": near(4)}


def test_a_row_beyond_a_bound_may_stay_but_not_go_further():
    rows = {"debt": [6.0, 7.0], "income": [70, 30], "job": ["clerk"] * 2}
    approved, declined = ask(rows, income={"direction": "up", "max": 25}, debt={"min": 0})
    assert approved["status"] == "satisfied"
    assert moves(declined) == {"debt": near(6)}


def test_a_code_below_the_bounds_is_left_alone():
    assert ask(applicant(debt=-7.0))[0]["status"] == "satisfied"
    (record,) = ask(applicant(debt=-7.0), target={"at_least": -0.9}, debt={"missing": [-7]})
    assert moves(record) == {"income": 9}


def test_a_constraint_forces_a_row_inside_a_limit():
    rule = {"terms": {"income": 1}, "at_most": 50}
    assert moves(ask(applicant(income=70), constraint=[rule])[0]) == {"income": 50}


@pytest.mark.parametrize("rule", [{"at_most": 3}, {"at_most": 3, "at_least": 1}])
def test_no_continuous_answer_lands_on_a_code(rule):
    rules = [{"terms": {"debt": 1}} | rule]
    (record,) = ask(debt={"missing": [3]}, constraint=rules, **ONLY_DEBT)
    assert record["status"] == "optimal"
    assert 2.999 < moves(record)["debt"] < 3


def test_an_answer_holds_on_each_model_of_a_list():
    models = loans.linear_model(1, 0), loans.linear_model(1, 1), loans.linear_model(0, 2)
    features = {"order": ["a", "b"], "min": 0, "max": 10}
    (record,) = explain(list(models), [[1, 1]], target={"at_least": 5}, features=features)
    assert moves(record) == {"a": near(5), "b": near(2.5)}
    assert (record["status"], record["cost"]) == ("optimal", near(0.75))
    assert (record["prediction"], record["achieved"]) == (1, near(5))


def test_models_with_other_inputs_are_refused():
    models = [loans.linear_model(1, 0), loans.linear_model(1, 1, 1)]
    with pytest.raises(InputError, match="Model 2 has other inputs"):
        explain(models, [[1, 1]], target={"at_least": 5}, features={"min": 0, "max": 9})


def test_a_printed_answer_is_short_and_holds():
    rng = np.random.default_rng(0)
    weights, rows = np.float32([1e-4, -3e-5, 0.2]), rng.uniform(0, [4e4, 9e4, 3], (60, 3))
    model, features = loans.linear_model(*weights), {"ranges_from": rows}
    for row in rows:
        text = str(explain(model, [row], target={"at_least": 3}, features=features))
        answer = row.copy()
        for at, shown in re.findall(r"x(\d) \S+ -> ([-\d.]+)", text):
            answer[int(at)] = float(shown)
            assert len(shown.replace(".", "").strip("0")) <= 8
        assert np.float32(answer) @ weights >= 3 and answer @ weights >= 3


def test_printing_spells_out_escape_codes():
    rows = applicant(name="\x1b[2Jann")
    assert "\\x1b[2Jann" in str(explain(loans.model(), rows, id="name", **loans.settings()))


def test_stray_spaces_in_allowed_levels_do_not_matter():
    (record,) = ask(debt=FIXED, income=FIXED, job={"allowed": [" nurse "]})
    assert moves(record) == {"job": "nurse"}
