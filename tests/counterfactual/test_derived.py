"""Derived columns, levels in constraints and kept relations, as a user meets them."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from pytest import approx
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import optworkers
from benchmarks.dependent_tables import TABLES, credit, dummies
from optworkers.counterfactual import explain
from optworkers.errors import InputError
from tests.counterfactual import loans

TARGET = {"output": 1, "at_least": 0.5}


@cache
def fitted(table, kind):
    data = TABLES[table](2_000)
    if kind == "trees":
        model = XGBClassifier(n_estimators=15, max_depth=3, enable_categorical=True)
    else:
        encoder = OneHotEncoder(), make_column_selector(dtype_include="category")
        steps = make_column_transformer(encoder, remainder=StandardScaler())
        model = make_pipeline(steps, LogisticRegression())
    model.fit(data.table, data.labels)
    return data, model, data.table[model.predict_proba(data.table)[:, 1] < 0.3][:12]


def answers_of(found, table):
    answers = found.counterfactuals().to_pandas()[table.columns]
    return answers.astype(table.select_dtypes("category").dtypes.to_dict())


@pytest.mark.parametrize("kind", ["trees", "linear"])
@pytest.mark.parametrize("table", TABLES)
def test_with_no_key_but_ranges_from_every_answer_could_exist(table, kind):
    data, model, rows = fitted(table, kind)
    found = explain(model, rows, target=TARGET, features={"ranges_from": data.table})
    answers = answers_of(found, data.table)
    assert found.summary()["statuses"] == {"optimal": len(rows)}
    pd.testing.assert_frame_equal(answers, data.recomputed(answers))
    assert (model.predict_proba(data.recomputed(answers))[:, 1] >= 0.5).all()
    assert data.could_exist(answers).all()
    assert {"ltv", "percent_income", "job_cook"}.isdisjoint(found.summary()["features_changed"])


def ask(rows, weights=(0, 0, 1), order=("amount", "price", "ltv"), features=(), **keys):
    """The model predicts `ltv`, which must fall to a half."""
    bounds = {"amount": {"min": 0, "max": 100}, "price": {"min": 0, "max": 400, "weight": 8}}
    keys["feature"] = bounds | keys.get("feature", {})
    keys = {"derived": {"ltv": "amount / price"}, "target": {"at_most": 0.5}} | keys
    features = {"order": order, **dict(features)}
    return explain(loans.linear_model(*weights), rows, features=features, **keys)


@pytest.mark.parametrize(
    "rows",
    [{"amount": 80, "price": 100}, {"amount": 80, "price": 100, "ltv": 0.1}, np.array([80, 100])],
)
def test_a_derived_column_follows_for_free_and_need_not_be_in_the_input(rows):
    found = ask(rows, cost={"max_changes": 1})
    assert found[0]["prediction"] == approx(0.8)
    assert loans.moves(found[0]) == {"amount": approx(50, rel=1e-4)}
    assert (found[0]["status"], found[0]["cost"]) == ("optimal", approx(0.4, rel=1e-3))
    (row,) = found.counterfactuals().to_pylist()
    assert row["ltv"] == row["amount"] / row["price"]


def test_operands_and_derived_columns_need_not_be_inputs_of_the_model():
    derived = {"ltv": "amount / price", "own": "price - amount"}
    rule = {"terms": {"own": 1}, "at_least": 70}
    found = ask({"amount": 80, "price": 100}, [1], ["ltv"], derived=derived, constraint=[rule])
    assert loans.moves(found[0]) == {"amount": approx(30)}
    assert found.counterfactuals()["own"].to_pylist() == [approx(70)]


def test_a_derived_column_has_the_bounds_that_are_written():
    keys = {"weights": (-1, 0, 0), "target": {"at_most": -90}, "feature": {"ltv": {"max": 0.8}}}
    (record,) = ask({"amount": 80, "price": 100}, **keys)
    assert loans.moves(record) == {"amount": approx(90, rel=1e-4), "price": approx(112.5, rel=1e-4)}


def test_no_answer_lands_where_a_formula_is_undefined():
    keys = {"weights": (0, 1, 0), "feature": {"price": {"min": 0, "max": 9, "integer": True}}}
    blocked, undefined = ask({"amount": [8, 8], "price": [5, 0]}, **keys)
    assert blocked["status"] == "infeasible"
    assert undefined["status"] == "invalid_input"
    assert "price is 0, where ltv = amount / price is undefined" in undefined["message"]


def test_a_row_where_a_formula_is_undefined_may_stay_there_or_leave():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"debt": rng.integers(1, 50, 900), "income": rng.integers(0, 6, 900)})
    table["dti"] = table.debt / table.income.where(table.income > 0)
    model = XGBClassifier(n_estimators=10).fit(table, (table.debt < 10) | (table.dti < 42))
    rows = pd.DataFrame({"debt": [11, 40], "income": [0, 0], "dti": [np.nan] * 2})
    found = explain(model, rows, target=TARGET, features={"ranges_from": table})
    assert [loans.moves(record) for record in found] == [{"debt": 9}, {"income": 1}]
    assert found.counterfactuals()["dti"].to_pylist() == [None, 40]


@pytest.mark.parametrize(
    ("derived", "fault"),
    [
        ({"ltv": "amount / prise"}, "'prise', which is no feature.*Did you mean 'price'"),
        ({"lvt": "amount / price"}, "'lvt', which is no feature.*no rule"),
        ({"ltv": "amount / price", "price": "amount / ltv"}, "goes in a circle"),
        ({"ltv": "ltv + 1"}, "goes in a circle"),
        ({"ltv": "amount % price"}, "`derived.ltv`.*'%'"),
        (
            {"ltv": "price / amount"},
            "row 1, price is 4, amount is 1, so price / amount is 4, but ltv is 0.25",
        ),
    ],
)
def test_refusals(derived, fault):
    table = {"amount": [2, 1], "price": [2, 4], "ltv": [1, 0.25]}
    with pytest.raises(InputError, match=fault):
        ask(table, derived=derived, features={"ranges_from": table})


def test_a_written_formula_is_rounded_as_its_column_is():
    data, model, rows = fitted("loans", "trees")
    features = {"ranges_from": data.table, "keep_relations": False}
    derived, rows = {"percent_income": "amount / income"}, rows.drop(columns="percent_income")
    found = explain(model, rows, target=TARGET, features=features, derived=derived)
    answers = answers_of(found, data.table)
    pd.testing.assert_frame_equal(answers, data.recomputed(answers))


@pytest.mark.parametrize(
    "rounded",
    [
        lambda t: (200 * t.amount + t.income) // (2 * t.income) / 100,
        lambda t: (t.amount / t.income).map("{:.2f}".format).astype(float),
    ],
    ids=["half up", "as text"],
)
def test_answers_hold_whichever_way_the_table_takes_ties(rounded):
    rng = np.random.default_rng(0)
    cells = {"amount": rng.integers(1, 99, 2_000), "income": rng.choice([200, 400, 700], 2_000)}
    table, most = pd.DataFrame(cells).assign(share=rounded), np.arange(5, 25) / 100 + 0.001
    rows = table[:20].assign(amount=98, income=200, share=0.49, most=most)
    features = {"order": list(table), "ranges_from": table, "only": ["amount"]}
    found = explain(
        loans.linear_model(0, 0, 1), rows, target={"at_most": "most"}, features=features
    )
    answers = found.counterfactuals().to_pandas()
    assert answers.share.tolist() == rounded(answers).tolist() == approx(most - 0.001)


@pytest.mark.parametrize("is_function", [False, True])
def test_no_proof_passes_over_a_tie_that_may_be_an_answer(is_function):
    def share(t):
        return (t.amount / t.income).map("{:.2f}".format).astype(float)

    rng = np.random.default_rng(0)
    cells = {"amount": rng.integers(1, 99, 2_000), "income": rng.choice([200, 400, 700], 2_000)}
    table, most = pd.DataFrame(cells).assign(share=share), np.arange(5, 25) / 100 + 0.001
    rows = table[:20].assign(amount=98, income=200, share=0.49, most=most)
    features = {"order": list(table), "ranges_from": table, "only": ["amount"]}
    model = (lambda t: t.share) if is_function else loans.linear_model(0, 0, 1)
    keys = {"target": {"at_most": "most"}, "features": features, "cost": {"scale": "none"}}
    found = explain(model, rows, **keys).to_pandas()
    every = pd.DataFrame({"amount": range(1, 99), "income": 200})
    least = np.array([98.1 - every.amount[share(every) <= each].max() for each in most])
    assert (found.lower_bound <= least + 1e-9).all() and (found.cost <= least + 1 + 1e-9).all()
    rows = rows.assign(income=700, share=0.14, most=0.101)  # no amount makes a tie
    assert explain(model, rows[:1], **keys)[0]["status"] == "optimal"


def test_a_tie_does_not_pass_for_the_empty_cell_of_an_undefined_row():
    def share(t):
        return (t.amount / t.income.where(t.income > 0)).map("{:.2f}".format).astype(float)

    def model(t):
        return t.income * t.share.isna()

    rng = np.random.default_rng(0)
    cells = {"amount": rng.integers(1, 99, 2_000), "income": rng.choice([0, 200, 700], 2_000)}
    table = pd.DataFrame(cells).assign(share=share)
    rows = table[:1].assign(amount=7, income=0, share=np.nan)
    features = {"ranges_from": table, "only": ["income"]}
    assert explain(model, rows, target={"at_least": 1}, features=features)[0]["cost"] is None


def test_a_cell_that_stands_in_for_an_empty_operand_stays_and_others_follow_it():
    data, rng = credit(500).table[["amount", "price", "ltv"]], np.random.default_rng(0)
    table = data.assign(rate=rng.uniform(1, 9, 500), load=lambda t: t.ltv * t.rate)
    model = XGBClassifier(n_estimators=5, max_depth=1).fit(table, table.load < 3)
    rows = pd.DataFrame([[9e4, np.nan, 0.5, 8, 4], [9e4, -1, 0.5, 8, 4]], columns=table.columns)
    keys = {"features": {"ranges_from": table}, "feature": {"price": {"missing": [-1]}}}
    answers = explain(model, rows, target=TARGET, **keys).counterfactuals().to_pandas()
    assert answers.ltv.tolist() == [0.5, 0.5]
    assert answers.load.tolist() == approx(0.5 * answers.rate)


@pytest.mark.parametrize("derived", [{}, {"ltv": "amount / price"}])
def test_a_formula_of_a_formula_follows_when_only_names_neither(derived):
    table = credit(500).table[["amount", "price", "ltv"]].assign(risk=lambda t: t.ltv**2)
    keys = {"features": {"order": list(table), "ranges_from": table, "only": ["amount"]}}
    model, target = loans.linear_model(0, 0, 0, 1), {"at_most": 0.25}
    (row,) = explain(model, table[:1], target=target, derived=derived, **keys)
    assert loans.moves(row) == {"amount": approx(table.price[0] / 2, rel=1e-3)}


def test_a_row_keeps_its_own_cell_until_an_operand_changes():
    data, model, rows = fitted("credit", "trees")
    rows = rows.assign(ltv=np.where(np.arange(len(rows)) % 2, np.nan, rows.ltv + 0.1))
    found = explain(model, rows, target=TARGET, features={"ranges_from": data.table})
    answers = answers_of(found, data.table)
    assert found.table()["prediction"].to_numpy() == approx(model.predict_proba(rows)[:, 1], 1e-5)
    assert (model.predict_proba(answers)[:, 1] >= 0.5).all()
    has_moved = (answers[["amount", "price"]] != rows[["amount", "price"]].to_numpy()).any(axis=1)
    expected = np.where(
        has_moved & rows.ltv.notna().to_numpy(), answers.amount / answers.price, rows.ltv
    )
    np.testing.assert_array_equal(answers.ltv, expected)


def test_a_constraint_names_a_level():
    rule = {"terms": {"job=nurse": 1, "debt": 0.25}, "at_most": 1}
    assert loans.moves(loans.ask(job={"weight": 0.01})[0]) == {"job": "nurse"}
    assert "job" not in loans.moves(loans.ask(job={"weight": 0.01}, constraint=[rule])[0])
    must = {"terms": {"job = Cook": 1}, "equals": 1}
    assert loans.moves(loans.ask(constraint=[must])[0])["job"] == "cook"
    for term, fault in [("job=nurs", "Did you mean 'nurse'"), ("debt=1", "is a number")]:
        with pytest.raises(InputError, match=fault):
            loans.ask(constraint=[{"terms": {term: 1}, "at_most": 0}])
    with pytest.raises(InputError, match="No values"):
        loans.ask(constraint=[{"terms": {"job=cook": 1, "job=nurse": 1}, "at_least": 2}])


def switch(rows=None, features=(), **keys):
    """Only a manager, or a cook who is a clerk too, reaches the target."""
    table = dummies(500).table.filter(like="job")
    rows = (
        pd.DataFrame([[True, False, False, False]], columns=table.columns) if rows is None else rows
    )
    features = {"order": list(table), "ranges_from": table, **dict(features)}
    model = loans.linear_model(1, 1, 2, 0)
    return explain(model, rows, target={"at_least": 1.5}, features=features, **keys)


def test_dummies_are_one_switch():
    found = switch()
    assert "job clerk -> manager" in str(found)
    assert (found[0]["n_changes"], found[0]["cost"]) == (1, approx(1.1))
    assert list(found.counterfactuals().to_pylist()[0].values())[2:] == [False, False, True, False]
    odd = switch(np.array([[0, 0, 0, 0], [1, 1, 0, 0]]))
    assert loans.moves(odd[0]) == {"job": "manager"}
    assert "job_clerk is 1 and job_cook is 1" in odd[1]["message"]


def test_dummies_are_kept_although_some_rows_lack_one_of_them():
    table = dummies(500).table.filter(like="job").astype(float)
    rows = table[table.job_clerk == 1][:2].assign(job_cook=[0, np.nan])
    table.loc[::7, "job_cook"] = np.nan

    def model(frame):
        return frame.job_clerk + frame.job_cook.fillna(0) + 2 * frame.job_manager

    found = explain(model, rows, target={"at_least": 1.5}, features={"ranges_from": table})
    assert loans.moves(found[0]) == {"job": "manager"}
    assert found[1]["status"] == "invalid_input" and "job_cook is empty" in found[1]["message"]


def test_dummies_that_the_job_treats_unalike_are_still_kept():
    (record,) = switch(feature={"job_manager": {"weight": 3}})
    assert loans.moves(record) == {"job_clerk": 0, "job_manager": 1}


@pytest.mark.parametrize(
    "keys",
    [
        {"feature": {"job_manager": {"immutable": True}}},
        {"constraint": [{"terms": {"job_manager": 1}, "at_most": 0}]},
    ],
)
def test_an_infeasible_row_names_the_relation_that_blocks_it(keys):
    (record,) = switch(**keys)
    assert record["status"] == "infeasible"
    assert "found in `ranges_from`: job is one of job_clerk" in record["message"]
    (record,) = switch(features={"ignore_relations": ["job"]}, **keys)
    assert loans.moves(record) == {"job_cook": 1}


def test_a_found_category_takes_keys_of_its_own():
    (record,) = switch(feature={"job": {"allowed": ["cook"]}})
    assert record["status"] == "infeasible"
    assert "ranges_from" not in record["message"]
    rule = {"terms": {"job_manager": 1}, "at_most": 0}
    assert switch(features={"only": ["job"]})[0]["status"] == "optimal"
    assert switch(features={"only": ["job"]}, constraint=[rule])[0]["status"] == "infeasible"
    assert switch(features={"only": ["job_manager"]})[0]["status"] == "infeasible"
    with pytest.raises(InputError, match=r"\[feature.jo\] is not one"):
        switch(feature={"jo": {"weight": 2}})


def owe(row=(20.0, 30.0), **features):
    """`debt` must rise to 45, which is more than `income`."""
    rng = np.random.default_rng(0)
    table = np.sort(rng.uniform(0, 50, (300, 2)))
    features |= {"order": ["debt", "income"], "ranges_from": table}
    model = loans.linear_model(1, 0)
    return explain(model, np.array(row), target={"at_least": 45}, features=features)


def test_relations_are_kept_by_default_and_can_be_switched_off():
    assert loans.moves(owe()[0]).keys() == {"debt", "income"}
    assert loans.moves(owe(row=(44.0, 0.0))[0]) == approx({"debt": 45, "income": 1}, rel=1e-3)
    assert loans.moves(owe(ignore_relations=["debt<=income"])[0]).keys() == {"debt"}
    with pytest.raises(InputError, match="Did you mean 'debt <= income'"):
        owe(ignore_relations=["debt < income"])
    found = owe(keep_relations=False)
    assert found[0]["broken_relation"] == "debt <= income"
    assert "1 of 1 answer (100%) breaks" in str(found)


def test_no_number_of_columns_or_relations_refuses_a_job():
    rng = np.random.default_rng(0)
    cumulative = np.sort(rng.normal(size=(300, 60))) + rng.normal(size=(300, 1))
    for table in (cumulative, rng.normal(size=(25, 1_010))):
        model = loans.linear_model(1, *[0] * (table.shape[1] - 1))
        target, features = {"at_least": 0.3, "relative": True}, {"ranges_from": table}
        found = explain(model, table[[table[:, 0].argmin()]], target=target, features=features)
        answer = found.counterfactuals().to_pandas().to_numpy()[0, 2:]
        assert (np.diff(answer) >= -1e-9).all() == (table is cumulative)


@pytest.mark.parametrize(("text", "is_whole"), [("0,0\n10,50", True), ("0.0,0\n10.0,50", False)])
def test_an_integer_column_gets_whole_answers_and_a_row_may_keep_a_fraction(
    tmp_path, text, is_whole
):
    (path := tmp_path / "train.csv").write_text(f"debt,income\n{text}\n")
    keys = {"features": {"order": ["debt", "income"], "ranges_from": path}}
    rows, model = {"debt": [6.25], "income": [20.5]}, loans.linear_model(1, 0)
    (row,) = explain(model, rows, target={"at_most": 3.5}, **keys).counterfactuals().to_pylist()
    assert (row["debt"], row["income"]) == (3 if is_whole else approx(3.5, rel=1e-3), 20.5)


def test_a_job_from_check_to_verify(tmp_path):
    data, extra = credit(1_000), dummies(1_000).table.filter(like="job")
    table = pd.concat([extra.iloc[:, :2], data.table, extra.iloc[:, 2:]], axis=1)
    model = XGBClassifier(n_estimators=15, max_depth=3).fit(table, data.labels & ~table.job_none)
    model.save_model(tmp_path / "model.json")
    table.to_parquet(tmp_path / "train.parquet")
    table[:30].drop(columns="ltv").to_csv(tmp_path / "rows.csv", index=False)
    job = {"kind": "counterfactual", "model": "model.json", "input": "rows.csv", "target": TARGET}
    job |= {"features": {"ranges_from": "train.parquet"}, "derived": {"ltv": "amount/price"}}
    (tmp_path / "job.toml").write_text(tomli_w.dumps(job))
    said = loans.command("check", tmp_path / "job.toml").stdout
    assert all(
        text in said for text in ("ltv = amount / price", "dti = debt / income", "job is one")
    )

    results = optworkers.run(tmp_path / "job.toml", out=tmp_path / "run", workers=0)
    answers = results.counterfactuals().to_pandas()
    assert list(answers)[2:] == list(table)
    pd.testing.assert_frame_equal(answers, data.recomputed(answers))
    assert (model.predict_proba(answers[list(table)])[:, 1] >= 0.5).all()
    assert results.verify(tmp_path / "model.json").share == 1
    assert results.verify(model, target={"at_least": 0, "relative": True}).share == 1
    assert {"job", "amount"} <= set(results.changes()["feature"].to_pylist())
    flat = next(results.flat_batches()).to_pandas().dropna(subset="ltv_after")
    assert "job_after" in flat
    assert flat.ltv_after.tolist() == answers.set_index("row").ltv[flat.row].tolist()
    assert "It follows that ltv goes from" in results.show(row=int(flat.row.iloc[0]))
    assert loans.command("report", tmp_path / "run").returncode == 0
    assert "dti = debt / income" in (tmp_path / "run/report.html").read_text()


def test_a_run_that_kept_no_relations_is_not_continued_with_them(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "released/0.2.0/loans", tmp_path / "loans")
    assert not json.loads((folder / "run/run.json").read_text())["settings"][
        "features.keep_relations"
    ]
    with pytest.raises(InputError, match=r"`features.keep_relations` was false and is now true"):
        optworkers.run(folder / "job.toml", out=folder / "run", workers=0)
