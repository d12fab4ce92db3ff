"""Bad settings are refused before any work, by name."""

import pytest

from optworkers.counterfactual import explain, load_model
from optworkers.errors import InputError
from tests.counterfactual import loans

CONTRADICTIONS = [
    ({"target": {}}, "`value` and `tolerance`, or `at_most`"),
    ({"target": {"value": 1}}, "should have a `tolerance`"),
    ({"target": {"tolerance": 1}}, "`value` and `tolerance`, or `at_most`"),
    ({"target": {"value": 1, "tolerance": 0}}, "`tolerance` above 0"),
    ({"target": {"value": 1, "tolerance": 1, "at_most": 2}}, "`value` or `at_most`, not both"),
    ({"target": {"at_least": 2, "at_most": 1}}, r"`at_least` \(2\) above `at_most` \(1\)"),
    ({"target": {"at_most": True}}, "`target.at_most` should be a finite number"),
    ({"target": {"at_most": float("nan")}}, "`target.at_most` should be a finite number"),
    ({"target": {"at_mots": 0}}, "Did you mean 'at_most'"),
    ({"target": {"at_most": "limit"}}, "no column 'limit'"),
    ({"target": {"value": 0, "tolerance": 1e-9}}, "too narrow.*`tolerance`"),
    ({"target": {"at_least": 0, "at_most": 0}}, "too narrow.*`at_least` and `at_most`"),
    ({"target": {"value": -0.1, "tolerance": 1e-9, "relative": True}}, "too narrow"),
    ({"cost": {"sparsity": -1}}, "`cost.sparsity`"),
    ({"cost": {"max_changes": 0}}, "`cost.max_changes`"),
    ({"cost": {"scale": "mad"}}, "no table to measure 'debt'"),
    ({"solver": {"time_limit": 0}}, "`solver.time_limit`"),
    ({"solver": {"alternatives": 0}}, "`solver.alternatives`"),
    ({"solver": {"alternatives": 1e10}}, "`solver.alternatives`"),
    ({"target": {"class": "yes", "at_least": 0.9}}, "`class` or `at_least`, not both"),
    ({"debt": {"step": 0}}, "`feature.debt.step`"),
    ({"debt": {"step": 20, "min": 1}}, "'debt' has a `step`, but no multiple of it"),
    ({"debt": {"step": 1, "immutable": True}}, "`immutable` or `step`"),
    ({"income": {"step": 0.5}}, "a whole `step`"),
    ({"debt": {"max_up": -1}}, "`feature.debt.max_up` should be a number of 0 or more"),
    ({"debt": {"max_up": "lots%"}}, "`feature.debt.max_up`"),
    ({"debt": {"max_up": "cap"}}, "no column 'cap'"),
    ({"debt": {"max_down": 1, "direction": "up"}}, '`direction = "up"` or `max_down`'),
    ({"debt": {"ordered": True}}, "`ordered` is for categories"),
    ({"job": {"step": 1}}, "`levels` or `step`"),
    ({"job": {"missing": [-1]}}, "`levels` or `missing`"),
    ({"job": {"max_up": 1}}, "`max_up`, unless it is `ordered`"),
    ({"job": {"ordered": True, "max_up": "20%"}}, "in levels, not as a share"),
    ({"debt": {"keep_relations": True}}, "keep_relations"),
    ({"constraint": [{"terms": {"debt": 1}, "equals": 1, "on": "row"}]}, "'answer' or 'change'"),
    (
        {
            "debt": {"direction": "down"},
            "constraint": [{"terms": {"debt": 1}, "at_least": 1, "on": "change"}],
        },
        r"constraint 1 \(change of debt >= 1\)",
    ),
    ({"debt": {"min": 11}}, r"`feature.debt` should not have `min` \(11\) above `max` \(10\)"),
    ({"debt": {"weight": -1}}, "`feature.debt.weight`"),
    ({"debt": {"fixed_cost": -1}}, "`feature.debt.fixed_cost` should be 0 or more"),
    ({"debt": {"weight_up": "rate"}}, "no column 'rate'"),
    ({"debt": {"weight_up": 1, "direction": "down"}}, '`direction = "down"` or `weight_up`'),
    ({"income": {"weight_up": 1, "weight_down": 2}}, "`weight` or both `weight_up` and"),
    ({"debt": {"fixed_cost": 1, "immutable": True}}, "`immutable` or `fixed_cost`"),
    ({"debt": {"immutable": 2}}, "true, false or the name of an input column"),
    ({"debt": {"switch_cost": {"a": 1}}}, "`switch_cost` is for categories"),
    ({"job": {"weight_up": 1}}, "`weight_up`, unless it is `ordered`"),
    ({"job": {"switch_cost": {"cook": 1}}}, "`switch_cost` or `weight`"),
    ({"job": {"weight": 1, "switch_cost": 5}}, "should be a table"),
    ({"job": {"weight": 1, "switch_cost": {}}}, "should list a switch"),
    ({"job": {"weight": 1, "switch_cost": {"cook": -1}}}, "'cook' a finite cost of 0 or more"),
    ({"job": {"weight": 1, "switch_cost": {"nurce": 1}}}, "`switch_cost`.*Did you mean 'nurse'"),
    ({"job": {"weight": 1, "switch_cost": {"cook": 1, "Cook": 2}}}, "'cook' twice"),
    ({"job": {"weight": 1, "switch_cost": {"cook": {"cook": 2}}}}, "from 'cook' to itself"),
    ({"job": {"weight": 1, "switch_cost": {"cook": 1, "nurse": {"cook": 1}}}}, "some of each"),
    (
        {"job": {"weight": 1, "switch_cost": {"cook": 1}, "allowed": ["cook", "nurse"]}},
        "`allowed` and `switch_cost`, but only one of them lists 'nurse'",
    ),
    ({"cost": {"max_cost": -1}}, "`cost.max_cost` should be 0 or more"),
    ({"features": {"order": loans.ORDER, "only": ["dept"]}}, "'dept' in `features.only`.*'debt'"),
    (
        {"features": {"order": loans.ORDER, "only": ["debt"]}, "debt": {"immutable": True}},
        "`features.only` lists 'debt', but it is `immutable`",
    ),
    ({"debt": {"immutable": True, "direction": "up"}}, "`immutable` or `direction`"),
    ({"debt": {"allowed": ["a"]}}, "`allowed` is for categories"),
    ({"debt": {"max": None}}, "'debt' may change but has no `max`"),
    ({"income": {"min": 1.2, "max": 1.8}}, "'income' is an integer, but no whole number"),
    ({"job": {"min": 0}}, "`levels` or `min`"),
    ({"job": {"direction": "up"}}, "should have no `direction`"),
    ({"job": {"allowed": ["nurce"]}}, "'nurce' is not one. Did you mean 'nurse'"),
    ({"job": {"allowed": ["nurse"], "immutable": True}}, "`immutable` or `allowed`"),
    ({"job": {"levels": ["a", "b", "a"]}}, "'a' twice"),
    ({"job": {"levels": ["a", "b"]}}, "5 inputs, but the features fill 4: 2 for 'job'"),
    ({"job": {"drop_first": True}}, "fill 4.*`drop_first`"),
    ({"features": {}}, "`features.order` is missing"),
    ({"features": {"order": ["debt", "debt", "job"]}}, "'debt' twice"),
    ({"features": {"order": ["debts", "income", "job"]}}, r"\[feature.debt\].*mean 'debts'"),
    ({"features": {"order": loans.ORDER, "min": 1, "max": 0}}, "`features` should not have `min`"),
    (
        {"features": {"order": loans.ORDER, "max": 3}, "debt": {"min": 4, "max": None}},
        r"'debt' has its `min` \(4\) above its `max` \(3\)",
    ),
    (
        {"features": {"order": loans.ORDER, "ranges_from": {"debt": [None], "income": [1]}}},
        "no number for 'debt'",
    ),
    ({"constraint": [{"terms": {"dept": 1}, "at_most": 1}]}, "'dept'.*Did you mean 'debt'"),
    ({"constraint": [{"terms": {"job": 1}, "at_most": 1}]}, "'job', which is a category"),
    ({"constraint": [{"terms": {"debt": 1}}]}, "`at_most`, `at_least` or `equals`"),
    ({"constraint": [{"terms": {"debt": 0}, "equals": 1}]}, "a term that is not 0"),
    ({"constraint": [{"terms": {"debt": 1}, "equals": 1, "at_most": 2}]}, "`equals` or `at_most`"),
    (
        {"constraint": [{"terms": {"debt": 1, "income": -2}, "at_least": 11}]},
        r"bounds meet constraint 1 \(debt - 2 \* income >= 11\)",
    ),
    ({"features": loans.ORDER}, "`features` should be a table"),
    ({"features": {"debt": {"min": 0}}}, "Did you mean 'feature.debt'"),
    ({"rows": loans.applicant(debt=[[1]])}, "'debt' of `rows` holds lists"),
    ({"keep": ["status"]}, "'status' has the name of a result column"),
]


@pytest.mark.parametrize(("changes", "message"), CONTRADICTIONS)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        loans.ask(**changes)


def test_a_misspelt_column_gets_a_suggestion():
    with pytest.raises(InputError, match=r"no column 'income'. Did you mean 'incom'"):
        loans.ask({"debt": 1, "incom": 2, "job": "cook"})


@pytest.mark.parametrize(("order", "remedy"), [("abc", "Leave out"), ("a", "Add what")])
def test_the_width_must_match_the_model(order, remedy):
    with pytest.raises(InputError, match=f"2 inputs, but the features fill {len(order)}.*{remedy}"):
        explain(
            loans.linear_model(1, 1), [1, 1], target={"at_most": 0}, features={"order": [*order]}
        )


def test_an_order_that_contradicts_the_model_is_refused():
    model = loans.linear_model(1, 2, feature_names=["a", "b"])
    with pytest.raises(InputError, match="'b' in place 1, where the model has 'a'"):
        explain(model, [1, 1], target={"at_most": 0}, features={"order": ["b", "a"]})


def test_levels_that_contradict_the_model_are_refused():
    model = loans.model(feature_names=["debt", "income", "job_cook", "job_clerk", "job_nurse"])
    with pytest.raises(InputError, match=r"`feature.job.levels` is not in the order"):
        explain(model, loans.applicant(), **loans.settings(features={}))


def test_a_lazy_frame_must_be_collected():
    with pytest.raises(InputError, match="collect"):
        loans.ask(pytest.importorskip("polars").LazyFrame(loans.ROWS))


def test_a_model_must_be_exported_first():
    with pytest.raises(InputError, match=r"is of type object.*a fitted object with"):
        explain(object(), loans.applicant(), **loans.settings())


def test_a_loaded_model_has_its_output_already(tmp_path):
    (tmp_path / "model.npz").write_bytes(loans.model())
    model = load_model(tmp_path / "model.npz")
    with pytest.raises(InputError, match="Give `output` to `load_model`"):
        explain(model, loans.applicant(), **loans.settings(target={"at_most": 0, "output": 0}))
