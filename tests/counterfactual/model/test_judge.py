"""The object's own `predict` decides, on the user's own cells, and never through a stale copy."""

import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from feature_engine.selection import DropFeatures
from lightgbm import LGBMClassifier
from skl2onnx import to_onnx
from sklearn import datasets, ensemble
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import optworkers
from optworkers.counterfactual import explain, load_model, save_model
from optworkers.counterfactual.models.inputs import space_of
from optworkers.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(300, 2)), columns=["a", "b"])
FLAGS = (TABLE.a + TABLE.b + RNG.normal(size=300) > 0) * 1
ONE, RANGES = {"class": 1}, {"ranges_from": TABLE}


def answers_of(found, table=TABLE):
    return found.counterfactuals().to_pandas()[list(table)]


def encoded(encoder):
    steps = make_column_transformer((encoder, ["job"]), remainder="passthrough")
    return make_pipeline(steps, LogisticRegression())


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_question_mark_and_an_empty_cell_are_two_levels_that_both_stay(is_saved, tmp_path):
    table = TABLE.assign(job=RNG.choice(np.array(["cook", "vet", "?", np.nan], object), 300))
    labels = (
        table.a + 3 * (table.job == "?") - 3 * table.job.isna() + (table.job == "vet") > 0
    ) * 1
    fitted = encoded(OneHotEncoder()).fit(table, labels)
    save_model(fitted, file := tmp_path / "model.onnx", example=table)
    keys = {"features": {"ranges_from": table}, "feature": {"job": {"weight": 0.01}}}
    found = explain(file if is_saved else fitted, rows := table[:60], target=ONE, **keys)
    np.testing.assert_allclose(
        found.to_pandas().prediction, fitted.predict_proba(rows)[:, 1], atol=1e-6
    )
    answers = found.counterfactuals().to_pandas()
    before = rows.job[answers.row].reset_index(drop=True)
    assert fitted.predict(answers[list(table)]).all()
    assert (answers.job == "?").equals(before == "?")
    assert answers.job.isna().equals(before.isna())


def test_answers_have_the_columns_that_a_pipeline_insists_on_and_drops():
    table = TABLE.assign(name=[f"n{k}" for k in range(300)], day=pd.Timestamp(0))
    table = table[["name", "a", "day", "b"]]
    fitted = make_pipeline(DropFeatures(["name", "day"]), LogisticRegression()).fit(table, FLAGS)
    keys = {
        "features": {"ranges_from": table},
        "feature": {"a": {"max_up": 0.1}, "b": {"max_up": 1}},
    }
    answers = explain(fitted, table[:30], target=ONE, **keys).counterfactuals().to_pandas()
    assert 0 < len(answers) < 30 and fitted.predict(answers.iloc[:, 2:]).all()
    assert answers.name.tolist() == table.name[answers.row].tolist()


@pytest.mark.parametrize("file", ["model.onnx", "model.txt"])
def test_a_jobs_answers_have_the_pandas_categories_that_a_booster_insists_on(file, tmp_path):
    table = TABLE.assign(job=RNG.choice(["cook", "vet"], 300), shop=RNG.choice([7, 20], 300))
    table = table.astype({"job": "category", "shop": "category"})
    fitted = LGBMClassifier(n_estimators=5, verbose=-1).fit(table, FLAGS | (table.shop == 7))
    save_model(fitted, tmp_path / file, example=table)
    table.to_parquet(rows := tmp_path / "rows.parquet")
    job = {"kind": "counterfactual", "model": tmp_path / file, "input": rows, "target": ONE}
    found = optworkers.run(job | {"features": {"ranges_from": rows}}, tmp_path / "run", workers=0)
    assert fitted.predict(answers_of(found, table)).tolist() == [1] * 300


def test_a_fill_value_may_be_a_level_too():
    table = TABLE.assign(job=RNG.choice(np.array(["cook", "unknown", np.nan], object), 300))
    steps = make_pipeline(SimpleImputer(strategy="constant", fill_value="unknown"), OneHotEncoder())
    found = explain(
        encoded(steps).fit(table, FLAGS), table[:20], target=ONE, features={"ranges_from": table}
    )
    assert found.summary()["statuses"].keys() == {"optimal", "satisfied"}


def test_a_model_fitted_on_an_array_takes_empty_cells(tmp_path):
    rows = np.where(RNG.random((300, 2)) < 0.2, np.nan, TABLE)
    fitted = make_pipeline(SimpleImputer(), LogisticRegression()).fit(rows, FLAGS)
    save_model(fitted, file := tmp_path / "model.onnx")
    for source in fitted, file:
        assert all(own.accepts_empty for own in load_model(source, 1).inputs)


class Stricter(LogisticRegression):
    def predict(self, rows):
        return (self.predict_proba(rows)[:, 1] > 0.51) * 1


class Exception13(LogisticRegression):
    """Declines a corner that no test row is in."""

    def predict(self, rows):
        return super().predict(rows) * (np.asarray(rows)[:, 0] != 13)


def test_a_rule_of_its_own_for_the_class_is_noticed(tmp_path):
    fitted = Stricter().fit(TABLE, FLAGS)
    assert "decided by a rule" in load_model(fitted, wanted_class=1).why_no_proofs
    with pytest.raises(InputError, match="would not predict as it does"):
        save_model(fitted, tmp_path / "model.onnx")


def test_what_the_object_rejects_is_neither_an_answer_nor_satisfied():
    model = load_model(Exception13().fit(TABLE, FLAGS), wanted_class=1)
    assert model.structure
    rows = pd.DataFrame({"a": [13.0, 12.0], "b": 0.0})
    found = explain(model, rows, target=ONE, features=RANGES, feature={"a": {"immutable": True}})
    assert [record["status"] for record in found] == ["unknown", "satisfied"]


@pytest.mark.parametrize(
    "last", [LogisticRegression(), LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1)]
)
def test_an_object_that_is_fitted_again_is_read_again_and_a_loaded_one_stays(last):
    fitted = make_pipeline(StandardScaler(), last).fit(TABLE, FLAGS)
    loaded, before = load_model(fitted, wanted_class=1), fitted.predict_proba(TABLE[:9])[:, 1]
    explain(fitted, TABLE[:9], target=ONE, features=RANGES)
    for refit in lambda: fitted.fit(TABLE, 1 - FLAGS), lambda: fitted[0].fit(TABLE + 0.1):
        refit()
        found = explain(fitted, TABLE[:9], target=ONE, features=RANGES).to_pandas()
        np.testing.assert_allclose(found.prediction, fitted.predict_proba(TABLE[:9])[:, 1])
        assert set(found.status) == {"optimal", "satisfied"}
    np.testing.assert_allclose(loaded.predict(TABLE[:9]), before, 1e-12)


def test_a_loaded_object_that_cannot_be_copied_is_read_again():
    fitted = LogisticRegression().fit(TABLE, FLAGS)
    fitted.lock = threading.Lock()
    loaded = load_model(fitted, wanted_class=1)
    for _ in range(2):
        found = explain(loaded, TABLE[:9], target=ONE, features=RANGES).to_pandas()
        np.testing.assert_allclose(found.prediction, fitted.predict_proba(TABLE[:9])[:, 1])
        fitted.intercept_ += 1


def test_training_on_in_place_leaves_the_reading_of_a_copy_alone():
    fitted = MLPClassifier(4, solver="lbfgs", max_iter=20, random_state=0).fit(TABLE, FLAGS)
    fitted, twin = deepcopy(fitted), deepcopy(fitted)
    for model in fitted, twin:
        found = explain(model, TABLE[:9], target=ONE, features=RANGES)
        assert found.summary()["statuses"].keys() == {"optimal", "satisfied"}
        fitted.intercepts_[1] += 1


@pytest.mark.parametrize("rows", [TABLE[:9].copy(), {x: np.ones(9) for x in TABLE}])
def test_answers_stay_when_the_rows_are_edited_later(rows):
    fitted = LogisticRegression().fit(TABLE, FLAGS)
    found = explain(fitted, rows, target={"class": "opposite"}, features=RANGES)
    before = found.counterfactuals().to_pylist()
    for name in TABLE:
        rows[name] += 1
    assert found.counterfactuals().to_pylist() == before


def test_a_loaded_model_follows_settings_and_tables_that_change_between_calls():
    loaded = load_model(LogisticRegression().fit(TABLE, FLAGS), wanted_class=1)
    ranges, row, keys = TABLE.copy(), pd.DataFrame({"a": [-1.0], "b": [-1.0]}), {"sparsity": 0}

    def cost():
        (record,) = explain(loaded, row, target=ONE, cost=keys, features={"ranges_from": ranges})
        return record["cost"]

    first = cost()
    ranges *= 2
    assert cost() == pytest.approx(first / 2, 1e-3)
    keys["sparsity"] = 1
    assert cost() == pytest.approx(first / 2 + 1, 1e-3)
    assert pickle.loads(pickle.dumps(loaded)).predict(row) == loaded.predict(row)


@pytest.mark.parametrize("cell", [-7.0, 1e300])
def test_a_row_that_the_model_cannot_take_costs_no_other_its_proof(cell):
    table = TABLE.abs()
    fitted = make_pipeline(FunctionTransformer(np.log1p), LogisticRegression())
    forest = ensemble.RandomForestClassifier(3, max_depth=3, random_state=0)
    fitted = (fitted if cell < 0 else forest).fit(table, (table.a > table.b) * 1)
    rows = table[:6].copy()
    rows.loc[0, "a"] = cell
    bad, *others = explain(fitted, rows, target=ONE, features={"ranges_from": table})
    assert bad["status"] == "invalid_input"
    assert {record["status"] for record in others} == {"optimal", "satisfied"}


def test_answers_keep_a_column_that_only_a_selector_reads():
    table = TABLE.assign(noise=np.arange(300) % 2)
    fitted = make_pipeline(SelectKBest(k=2), LogisticRegression()).fit(table, FLAGS)
    found = explain(fitted, table[:9], target=ONE, features={"ranges_from": table})
    assert fitted.predict(found.counterfactuals().to_pandas()[list(table)]).all()


def test_a_number_that_xgboost_takes_for_missing_is_saved_only_where_a_file_can_say_so(tmp_path):
    table = TABLE.assign(a=TABLE.a.mask(FLAGS * (TABLE.b > 0) > 0, -999))
    fitted = XGBClassifier(n_estimators=5, n_jobs=1, missing=-999).fit(table, FLAGS)
    save_model(fitted, tmp_path / "model.onnx", example=table)
    found = load_model(tmp_path / "model.onnx", 1).predict(table)
    np.testing.assert_allclose(found, fitted.predict_proba(table)[:, 1], atol=1e-6)
    with pytest.raises(InputError, match=r"\.onnx"):
        save_model(fitted, tmp_path / "model.json")


def test_a_saved_booster_keeps_the_margin_that_its_large_base_needs(tmp_path):
    fitted = xgboost.XGBRegressor(n_estimators=100, max_depth=2, n_jobs=1).fit(TABLE, 1e4 + TABLE.a)
    save_model(fitted, tmp_path / "model.onnx", example=TABLE)
    saved = load_model(tmp_path / "model.onnx")
    scores, errors = saved.predictor(space_of(saved.inputs)).measure(TABLE.to_numpy())
    assert (abs(scores[:, 0] - fitted.predict(TABLE)) <= errors[:, 0]).all()


def test_a_jobs_answers_hold_in_a_float32_pipeline_as_they_come(tmp_path):
    table = (
        (TABLE * 7 + 40).round(1).astype(np.float32).assign(c=np.int8(FLAGS + (TABLE.a > 1)) % 2)
    )
    fitted = make_pipeline(StandardScaler(), XGBClassifier(n_estimators=30, n_jobs=1)).fit(
        table, FLAGS
    )
    save_model(fitted, tmp_path / "model.onnx", example=table)
    table.to_parquet(rows := tmp_path / "rows.parquet")
    job = {"kind": "counterfactual", "model": tmp_path / "model.onnx", "input": rows, "target": ONE}
    found = optworkers.run(job | {"features": {"ranges_from": rows}}, tmp_path / "run", workers=0)
    answers = answers_of(found, table)
    assert answers.dtypes.equals(table.dtypes)
    assert len(answers) == len(table)
    assert fitted.predict(answers).all()


def test_answers_on_a_float32_export_hold_in_the_pipeline_that_it_came_from():
    table, labels = datasets.load_breast_cancer(return_X_y=True, as_frame=True)
    table, trees = (
        table.iloc[:, :10],
        ensemble.GradientBoostingClassifier(n_estimators=40, random_state=0),
    )
    fitted = make_pipeline(StandardScaler(), trees).fit(table, labels)
    file = to_onnx(fitted, table[:1].to_numpy(np.float32)).SerializeToString()
    found = explain(
        file, table[labels == 0], target=ONE, features={"order": table, "ranges_from": table}
    )
    # A row may have a cell that the export and the pipeline put on different sides of a threshold.
    assert (found.to_pandas().stop != "finished").sum() <= 1
    assert fitted.predict(answers_of(found, table)).all()


@pytest.mark.parametrize("scaler", [None, StandardScaler()])
def test_a_single_logit_says_what_it_is_and_gives_its_probability(scaler):
    module = torch.nn.Linear(2, 1)
    module.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    model = make_pipeline(scaler.fit(TABLE), module) if scaler else module
    found = explain(model, TABLE[:5], target={"output": 1, "at_most": 0.2}, features=RANGES)
    inputs = scaler.transform(answers_of(found)) if scaler else answers_of(found).to_numpy()
    shares = module(torch.tensor(inputs).float()).sigmoid().detach().numpy().ravel()
    np.testing.assert_allclose(found.to_pandas().achieved, shares, atol=1e-6)
    assert "optimal" in found.summary()["statuses"]
    assert shares.max() <= 0.2
    assert "the probability of class '1'" in repr(found)
    raw = explain(model, TABLE[:1], target={"at_most": 0.2}, features=RANGES)
    assert "`output = 1` gives its probability" in repr(raw)


def test_threads_leave_the_warning_filters_as_they_were():
    fitted = ensemble.RandomForestRegressor(3, max_depth=2).fit(TABLE, FLAGS)
    with warnings.catch_warnings():
        warnings.resetwarnings()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: load_model(fitted), range(12)))
        assert ("ignore", None, Warning, None, 0) not in warnings.filters


def test_a_booster_that_gives_only_labels_is_judged_by_its_scores():
    grades = np.digitize(TABLE.a + TABLE.b, [-0.5, 0.5])
    options = {"objective": "multi:softmax", "num_class": 3, "max_depth": 2, "nthread": 1}
    booster = xgboost.train(options, xgboost.DMatrix(TABLE, grades), 4)
    found = explain(booster, TABLE[:9], target={"class": 2}, features=RANGES)
    assert found.summary()["statuses"].keys() == {"optimal", "satisfied"}
    assert (booster.predict(xgboost.DMatrix(answers_of(found))) == 2).all()
