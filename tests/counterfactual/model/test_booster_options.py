"""Options and versions under which a booster's file means more than its trees say."""

import json
import pickle
import subprocess
import sys

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from pytest import approx

import optworkers
from optworkers.counterfactual import explain, load_model, save_model
from optworkers.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(400, 3)), columns=["threshold", "leaf_value", "c"])
SCORES = TABLE.sum(axis=1).to_numpy() + RNG.normal(size=400) / 2
TABLE.loc[::9, "c"] = np.nan
YES, GRADES, AMOUNTS = (SCORES > 0) * 1, np.digitize(SCORES, [-1, 1]), np.exp(SCORES / 3)
XGBOOST = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1, "verbosity": 0}
LIGHTGBM = {"n_estimators": 8, "learning_rate": 0.3, "num_leaves": 7, "n_jobs": 1, "verbose": -1}
CATBOOST = {"iterations": 8, "depth": 3, "learning_rate": 0.5, "thread_count": 1}
CATBOOST |= {"verbose": False, "allow_writing_files": False}
VERSION = tuple(map(int, xgboost.__version__.split(".")[:2]))


def file_of(fitted):
    if isinstance(fitted, xgboost.XGBModel):
        return bytes(fitted.get_booster().save_raw("json"))
    return fitted.booster_.model_to_string().encode()


def assert_proved(model, fitted, target, table=TABLE, **keys):
    """Rows and answers are as the library's own `predict` has them."""
    rows, features = table[:30], {"order": table, "ranges_from": table}
    results = explain(model, rows, target=target, features=features, **keys)
    statuses, answers = results.to_pandas().status, results.counterfactuals().to_pandas()
    answers = answers[list(table)].astype(
        {k: t for k, t in table.dtypes.items() if t == "category"}
    )

    def holds(given):
        found = np.reshape(fitted.predict(given), (len(given), -1))[:, target.get("output", 0)]
        return found == target["class"] if "class" in target else found >= target["at_least"]

    assert list(statuses) == list(np.where(holds(rows), "satisfied", "optimal"))
    assert "optimal" in list(statuses) and holds(answers).all()


@pytest.mark.parametrize(
    ("labels", "wanted", "options"),
    [
        (YES * 1.0, 1.0, {"nan_mode": "Max"}),
        (YES == 1, True, {"grow_policy": "Depthwise"}),
        (np.array(["a", "b", "c"])[GRADES], "c", {"grow_policy": "Lossguide"}),
        (GRADES, 0, {"loss_function": "MultiClassOneVsAll"}),
        (YES, 0, {"loss_function": "MultiClass"}),
    ],
    ids=range(5),
)
def test_catboost_classifiers(labels, wanted, options):
    fitted = catboost.CatBoostClassifier(**CATBOOST, **options).fit(TABLE, labels)
    assert_proved(fitted, fitted, {"class": wanted})


@pytest.mark.parametrize(
    ("loss", "labels"),
    [("RMSEWithUncertainty", SCORES), ("MultiRMSE", np.column_stack([SCORES, AMOUNTS]))],
    ids=["uncertainty", "targets"],
)
def test_catboost_with_two_outputs(loss, labels):
    fitted = catboost.CatBoostRegressor(**CATBOOST, loss_function=loss).fit(TABLE, labels)
    least = float(np.median(fitted.predict(TABLE)[:, 1])) * 1.001
    assert_proved(fitted, fitted, {"output": 1, "at_least": least})


@pytest.mark.parametrize("form", ["fitted", "cbm", "onnx"])
def test_catboost_keeps_its_threshold(tmp_path, form):
    fitted = catboost.CatBoostClassifier(**CATBOOST).fit(TABLE, YES)
    fitted.set_probability_threshold(0.8)
    if form != "fitted":
        fitted.save_model(str(tmp_path / "model"), format=form)
    model = fitted if form == "fitted" else tmp_path / "model"
    assert_proved(model, fitted, {"class": 1})


@pytest.mark.parametrize("form", ["fitted", "json", "onnx"])
def test_catboost_keeps_its_log_link(tmp_path, form):
    fitted = catboost.CatBoostRegressor(**CATBOOST, loss_function="Poisson").fit(TABLE, AMOUNTS)
    if form != "fitted":
        fitted.save_model(str(tmp_path / "model"), format=form)
    assert_proved(fitted if form == "fitted" else tmp_path / "model", fitted, {"at_least": 1.3})


def test_a_catboost_file_with_categories_takes_their_levels_from_the_table(tmp_path):
    table = TABLE.assign(job=np.array(["cook", "vet", "none"])[GRADES])
    fitted = catboost.CatBoostClassifier(**CATBOOST, cat_features=["job"]).fit(table, YES)
    fitted.save_model(str(path := tmp_path / "model.cbm"))
    model = pickle.loads(pickle.dumps(load_model(path, example=table)))
    assert model.predict(table) == approx(fitted.predict_proba(table)[:, 1])


@pytest.mark.parametrize("weights_in", ["gradient_booster", "model"])
@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_darts_weights_count_wherever_a_newer_xgboost_keeps_them(weights_in, strategy):
    fitted = xgboost.XGBRegressor(**XGBOOST, multi_strategy=strategy, base_score=0)
    fitted.fit(TABLE, np.column_stack([SCORES, AMOUNTS]))
    document = json.loads(file_of(fitted)) | {"version": [99, 0, 0]}
    booster = document["learner"]["gradient_booster"]
    owner = booster["model"] if weights_in == "model" else booster
    owner["weight_drop"] = [0.5] * len(booster["model"]["trees"])
    model = load_model(json.dumps(document).encode(), 1)
    assert model.predict(TABLE) == approx(fitted.predict(TABLE)[:, 1] / 2, abs=1e-6)


def test_dart_that_stopped_early():
    options = XGBOOST | {"n_estimators": 30, "learning_rate": 0.9, "early_stopping_rounds": 2}
    fitted = xgboost.XGBClassifier(**options, booster="dart", rate_drop=0.3)
    fitted.fit(TABLE, GRADES, eval_set=[(TABLE[:99], np.append(GRADES[:50], GRADES[200:249]))])
    assert_proved(file_of(fitted), fitted, {"class": 2})


@pytest.mark.parametrize("labels", [YES, GRADES], ids=["two", "three"])
def test_a_forest_as_xgboost_1_5_wrote_it(labels):
    fitted = xgboost.XGBRFClassifier(**XGBOOST).fit(TABLE, labels)
    document = json.loads(file_of(fitted))
    model = document["learner"]["gradient_booster"]["model"]
    del model["iteration_indptr"], model["gbtree_model_param"]["num_parallel_tree"]
    document["learner"]["attributes"] = {"best_iteration": "0", "best_ntree_limit": "8"}
    loaded = load_model(json.dumps(document).encode(), wanted_class=1)
    assert loaded.predict(TABLE) == approx(fitted.predict_proba(TABLE)[:, 1], abs=1e-6)
    assert not loaded.why_no_proofs


@pytest.mark.parametrize("alphas", [0.7, [0.49, 0.5, 0.51]], ids=["one", "three"])
@pytest.mark.parametrize("kind", ["quantile", "expectile"])
def test_quantiles_and_expectiles(kind, alphas):
    if kind == "expectile" and VERSION < (3, 3):
        pytest.skip("this XGBoost has no expectiles")
    fitted = xgboost.XGBRegressor(
        **XGBOOST, objective=f"reg:{kind}error", **{f"{kind}_alpha": alphas}
    )
    expected = fitted.fit(TABLE, SCORES).predict(TABLE).reshape(len(TABLE), -1)[:, -1]
    model = load_model(file_of(fitted), np.size(alphas) - 1)
    assert model.predict(TABLE) == approx(expected)
    is_a_sum = np.size(alphas) == 1 or (kind == "quantile" and VERSION < (3, 4))
    assert bool(model.why_no_proofs) != is_a_sum


def test_sorted_quantiles_need_an_xgboost_that_sorts_them():
    fitted = xgboost.XGBRegressor(
        **XGBOOST, objective="reg:quantileerror", quantile_alpha=[0.4, 0.6]
    )
    document = json.loads(file_of(fitted.fit(TABLE, SCORES))) | {"version": [99, 0, 0]}
    with pytest.raises(InputError, match=r"only XGBoost 99\.0 or later can run it"):
        load_model(json.dumps(document).encode(), 0)


@pytest.mark.parametrize("objective", ["binary:hinge", "binary:logitraw", "multi:softmax"])
def test_xgboost_objectives_that_give_no_probability(objective):
    fitted = xgboost.XGBClassifier(**XGBOOST, objective=objective)
    fitted.fit(TABLE, GRADES if "multi" in objective else YES)
    for model in fitted, file_of(fitted):
        assert_proved(model, fitted, {"class": 1})


def test_xgboosts_code_for_a_missing_value(tmp_path):
    table = TABLE.fillna(-3.3)
    fitted = xgboost.XGBClassifier(**XGBOOST, missing=-3.3).fit(table, YES | TABLE.c.isna())
    with pytest.raises(InputError, match=r"missing value.*Save it as \.onnx"):
        save_model(fitted, tmp_path / "model.json")
    save_model(fitted, tmp_path / "model.onnx", example=table)
    for model in fitted, tmp_path / "model.onnx":
        assert_proved(model, fitted, {"class": 1}, table, feature={"c": {"missing": [-3.3]}})


@pytest.mark.parametrize(
    ("fitted", "reason"),
    [
        (xgboost.XGBRegressor(booster="gblinear", n_estimators=5, n_jobs=1), "linear booster"),
        (lightgbm.LGBMRegressor(**LIGHTGBM, linear_tree=True), "leaves are linear"),
        (lightgbm.LGBMRegressor(**LIGHTGBM, reg_sqrt=True), "reg_sqrt"),
    ],
    ids=["gblinear", "linear_tree", "reg_sqrt"],
)
def test_a_file_that_is_no_sum_of_leaves_is_run_by_its_library(fitted, reason):
    model = load_model(file_of(fitted.fit(TABLE, SCORES)))
    assert model.predict(TABLE) == approx(fitted.predict(TABLE))
    assert reason in model.why_no_proofs


def test_lightgbm_with_a_loss_of_ones_own():
    fitted = lightgbm.LGBMRegressor(**LIGHTGBM, objective=lambda y, z: (z - y, np.ones(len(y))))
    assert_proved(file_of(fitted.fit(TABLE, SCORES)), fitted, {"at_least": 0.5})


def test_lightgbm_splits_at_zero():
    table = (TABLE * 2).round()
    fitted = lightgbm.LGBMClassifier(**LIGHTGBM).fit(table, (table.threshold >= 0) * 1)
    assert b"threshold=-1.0000000180025095e-35" in file_of(fitted)
    assert_proved(file_of(fitted), fitted, {"class": 1}, table)


def test_treelite_runs_the_files_where_their_libraries_are_not_installed(tmp_path):
    table = TABLE.mask(TABLE.abs() < 0.3, 0.0)
    models = [
        xgboost.XGBClassifier(**XGBOOST, objective="multi:softmax").fit(table, GRADES),
        xgboost.XGBClassifier(**XGBOOST, booster="dart", rate_drop=0.5).fit(table, YES),
        lightgbm.LGBMClassifier(**LIGHTGBM, zero_as_missing=True, sigmoid=0.7).fit(table, YES),
    ]
    np.save(tmp_path / "rows.npy", table)
    for at, fitted in enumerate(models):
        (tmp_path / str(at)).write_bytes(file_of(fitted))
    script = """
import sys, numpy as np
sys.modules.update(xgboost=None, lightgbm=None)
from optworkers.counterfactual import load_model
models = [load_model(f"{sys.argv[1]}/{at}", wanted_class=1) for at in range(3)]
assert not any(model.why_no_proofs for model in models)
print([model.predict(np.load(f"{sys.argv[1]}/rows.npy")).tolist() for model in models])
"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path]))
    for fitted, own in zip(models, found, strict=True):
        assert own == approx(fitted.predict_proba(table)[:, 1], abs=1e-6)


CLASSES = pd.DataFrame({"fare": TABLE.threshold, "pclass": pd.Categorical(RNG.integers(1, 4, 400))})
SURVIVED = (CLASSES.fare + np.array([0, 2, -2, 0])[CLASSES.pclass.astype(int)] > 0) * 1


def without_levels(table, **options):
    """The slice that `save_best` takes drops the levels, which XGBoost before 3.1 never stored."""
    fitted = xgboost.XGBClassifier(**XGBOOST, enable_categorical=True, **options).fit(
        table, SURVIVED
    )
    document = json.loads(file_of(fitted))
    document["learner"]["gradient_booster"]["model"]["cats"] = dict.fromkeys(
        ["enc", "feature_segments", "sorted_idx"], ()
    )
    fitted.load_model(bytearray(content := json.dumps(document).encode()))
    return fitted, content


def test_xgboost_without_levels_asks_the_job_for_them(tmp_path):
    fitted, content = without_levels(CLASSES)
    assert_proved(fitted, fitted, {"class": 1}, CLASSES)
    with pytest.raises(InputError, match=r"Under \[feature.pclass\], list its `levels`"):
        assert_proved(content, fitted, {"class": 1}, CLASSES)
    keys = {"feature": {"pclass": {"levels": [1, 2, 3]}}}
    assert_proved(content, fitted, {"class": 1}, CLASSES, **keys)

    (model := tmp_path / "model.json").write_bytes(content)
    CLASSES[:30].to_csv(rows := tmp_path / "rows.csv", index=False)
    job = {
        "kind": "counterfactual",
        "model": str(model),
        "input": str(rows),
        "target": {"class": 1},
    }
    job |= keys | {"features": {"ranges_from": str(rows)}}
    results = optworkers.run(job, tmp_path / "run", workers=0)
    predictions = results.table()["prediction"].to_numpy()
    assert predictions == approx(fitted.predict_proba(CLASSES[:30])[:, 1], abs=1e-6)
    assert results.verify(model).summary()["share"] == 1


def test_xgboost_on_integer_codes():
    table = CLASSES.astype({"pclass": int})
    fitted, content = without_levels(table, feature_types=["q", "c"])
    assert_proved(fitted, fitted, {"class": 1}, table)
    assert_proved(content, fitted, {"class": 1}, table, feature={"pclass": {"integer": True}})


def test_xgboost_with_levels_outside_ascii():
    table = CLASSES.assign(pclass=CLASSES.pclass.cat.rename_categories(["été", "hiver", "öde"]))
    fitted = xgboost.XGBClassifier(**XGBOOST, enable_categorical=True).fit(table, SURVIVED)
    keys = {"feature": {"pclass": {"levels": ["été", "hiver", "öde"]}}}
    assert_proved(file_of(fitted), fitted, {"class": 1}, table, **keys)


@pytest.mark.parametrize("first_region", [0, 1])
@pytest.mark.parametrize("categorical", [["region"], ["region", "pclass"]], ids=len)
def test_lightgbm_with_codes_beside_a_pandas_category(first_region, categorical):
    table = CLASSES.assign(region=first_region + np.arange(400) % 3)[["fare", "region", "pclass"]]
    fitted = lightgbm.LGBMClassifier(**LIGHTGBM, min_data_per_group=5)
    fitted.fit(table, SURVIVED ^ (table.region == 1), categorical_feature=categorical)
    for model in fitted, file_of(fitted):
        assert_proved(model, fitted, {"class": 1}, table)


def test_lightgbm_asks_whose_levels_it_stores_if_two_columns_fit():
    grade = pd.Categorical(np.array([2, 1, 0])[GRADES], [2, 1, 0], ordered=True)
    table = CLASSES[["fare"]].assign(children=np.arange(400) % 3, grade=grade)
    fitted = lightgbm.LGBMClassifier(**LIGHTGBM).fit(table, YES)
    assert_proved(fitted, fitted, {"class": 1}, table)
    with pytest.raises(InputError, match="which of 'children', 'grade' is the pandas category"):
        assert_proved(file_of(fitted), fitted, {"class": 1}, table)
    keys = {"feature": {"grade": {"levels": [0, 1, 2]}}}
    assert_proved(file_of(fitted), fitted, {"class": 1}, table, **keys)


def test_lightgbm_takes_rare_and_negative_codes():
    table = CLASSES.assign(pclass=np.append([-1, 10, 11], CLASSES.pclass[3:]))
    fitted = lightgbm.LGBMClassifier(**LIGHTGBM, min_data_per_group=5)
    fitted.fit(table, SURVIVED, categorical_feature=["pclass"])
    for model in fitted, file_of(fitted):
        assert_proved(model, fitted, {"class": 1}, table)
