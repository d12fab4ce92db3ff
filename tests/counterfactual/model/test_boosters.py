"""Files that XGBoost, LightGBM, CatBoost and onnxmltools write, judged by each library itself."""

import json

import catboost
import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pytest
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from pytest import approx
from scipy.special import softmax

import optworkers
from optworkers.counterfactual import load_model
from optworkers.errors import InputError
from optworkers.export import export
from tests.counterfactual.model.loans import CATEGORIES, NUMBERS, loans, with_changes

pytestmark = pytest.mark.filterwarnings("ignore")

LOANS, YES_NO, GRADES, SCORES = loans(500)
LOANS["income"] *= 1.37  # so that no float32 holds it
LABELS = {
    "binary": (YES_NO == "yes") * 1,
    "classes": np.unique(GRADES, return_inverse=True)[1],
    "amount": np.exp(SCORES / 3),
    "share": 1 / (1 + np.exp(-SCORES)),
}
NUMERIC = LOANS[NUMBERS].astype(float)
TABLES = {
    "numbers": NUMERIC,
    "full": NUMERIC.fillna(0.5),
    "zeros": NUMERIC.assign(age=np.where(NUMERIC.age < 30, 0, NUMERIC.age - 45)),
    "categories": LOANS.astype(dict.fromkeys(CATEGORIES, "category") | {"age": float}),
    "codes": NUMERIC.assign(job=LOANS.job.astype("category").cat.codes.replace(-1, np.nan) * 3.0),
}
TABLES["ordered"] = (
    TABLES["categories"]
    .drop(columns="debt-ratio")
    .astype({"home": pd.CategoricalDtype(["rent", "own"], True)})
)
N_ROWS = 25


def assert_job_holds(path, table, labels, predict, folder):
    """`predict` gives the library's probabilities, or its amounts."""
    rows = table[:N_ROWS].reset_index(drop=True)
    outputs = np.asarray(predict(rows), float)
    if labels == "classes":
        target, column = {"class": "2"}, 2
    elif labels == "binary":
        target, column = {"output": 1, "at_least": 0.6}, 1
    else:
        target, column = {"at_least": float(np.quantile(outputs, 0.7))}, None
    rows.to_parquet(folder / "rows.parquet")
    table.to_parquet(folder / "train.parquet")
    job = {"kind": "counterfactual", "model": str(path), "input": str(folder / "rows.parquet")}
    features = {"order": list(table), "ranges_from": str(folder / "train.parquet")}
    results = optworkers.run(
        job | {"target": target, "features": features}, folder / "run", workers=0
    )
    records = results.table().to_pandas()
    assert set(records.status) <= {"optimal", "satisfied", "infeasible"}
    assert records.prediction.to_numpy() == approx(_of(outputs, column), rel=1e-4, abs=1e-6)
    is_answered = (records.status == "optimal").to_numpy()
    assert is_answered.sum() >= 5

    answers = with_changes(results.table().to_pylist(), rows)
    singles = answers.astype(dict.fromkeys(answers.select_dtypes(float), np.float32))
    for form in (answers, singles, exported(results, rows, folder)):
        achieved = np.asarray(predict(form), float)[is_answered]
        assert _of(achieved, column) == approx(records.achieved[is_answered], rel=1e-4, abs=1e-6)
        if "class" in target:
            assert (achieved.argmax(axis=1) == column).all()
        else:
            assert (_of(achieved, column) >= target["at_least"]).all()


def _of(outputs, column):
    return outputs if column is None else outputs[:, column]


def exported(results, rows, folder):
    """The answers as pandas reads them from the CSV export, with its default, inexact parser."""
    export(results, folder / "flat.csv")
    flat, answers = pd.read_csv(folder / "flat.csv"), rows.copy()
    for name in rows:
        after = flat[f"{name}_after"].dropna()
        if len(after):
            answers.loc[after.index, name] = after.astype(rows[name].dtype)
    return answers


def fit(kinds, table, labels, options, **fit_options):
    estimator = kinds[labels in ("amount", "share")](**options)
    estimator.fit(TABLES[table], LABELS[labels], **fit_options)
    return estimator, getattr(estimator, "predict_proba", estimator.predict)


def noise_to_stop_on(labels):
    """Mostly true labels, so that early stopping comes after a few rounds."""
    return [(NUMERIC[:200], np.append(LABELS[labels][:150], LABELS[labels][300:350]))]


XGBOOST = xgboost.XGBClassifier, xgboost.XGBRegressor
LIGHTGBM = lightgbm.LGBMClassifier, lightgbm.LGBMRegressor
CATBOOST = catboost.CatBoostClassifier, catboost.CatBoostRegressor
SMALL_XGBOOST = {"n_estimators": 12, "max_depth": 4, "n_jobs": 1}
SMALL_LIGHTGBM = {
    "n_estimators": 12,
    "num_leaves": 9,
    "learning_rate": 0.3,
    "n_jobs": 1,
    "verbose": -1,
}
SUBSETS = {"min_data_per_group": 5, "max_cat_to_onehot": 2, "cat_smooth": 1}


@pytest.mark.parametrize(
    ("suffix", "table", "labels", "options"),
    [
        (".json", "numbers", "binary", {}),
        (".ubj", "numbers", "binary", {"tree_method": "exact", "base_score": 0.2}),
        (".json", "categories", "binary", {"enable_categorical": True, "max_cat_to_onehot": 3}),
        (".ubj", "categories", "classes", {"enable_categorical": True}),
        (".json", "numbers", "classes", {"num_parallel_tree": 2, "subsample": 0.8}),
        (".json", "numbers", "classes", {"multi_strategy": "multi_output_tree"}),
        (".json", "numbers", "binary", {"booster": "dart", "rate_drop": 0.3}),
        (".json", "numbers", "amount", {}),
        (".ubj", "numbers", "amount", {"objective": "count:poisson"}),
        (".json", "numbers", "amount", {"objective": "reg:gamma"}),
        (".json", "numbers", "amount", {"objective": "reg:tweedie"}),
        (".json", "numbers", "amount", {"objective": "reg:absoluteerror"}),
        (".json", "numbers", "amount", {"objective": "reg:quantileerror", "quantile_alpha": 0.8}),
        (".json", "numbers", "share", {"objective": "reg:logistic"}),
    ],
    ids=str,
)
def test_xgboost(tmp_path, suffix, table, labels, options):
    estimator, predict = fit(XGBOOST, table, labels, SMALL_XGBOOST | options)
    estimator.save_model(path := tmp_path / f"model{suffix}")
    assert_job_holds(path, TABLES[table], labels, predict, tmp_path)


@pytest.mark.parametrize(("suffix", "labels"), [(".json", "binary"), (".ubj", "classes")])
def test_xgboost_ends_at_its_best_round(tmp_path, suffix, labels):
    options = SMALL_XGBOOST | {"n_estimators": 60, "early_stopping_rounds": 5}
    stopping = {"eval_set": noise_to_stop_on(labels), "verbose": False}
    estimator, predict = fit(XGBOOST, "numbers", labels, options, **stopping)
    assert estimator.best_iteration + 1 < estimator.get_booster().num_boosted_rounds()
    estimator.save_model(path := tmp_path / f"model{suffix}")
    assert_job_holds(path, NUMERIC, labels, predict, tmp_path)


@pytest.mark.parametrize(
    ("table", "labels", "options"),
    [
        ("numbers", "binary", {}),
        ("numbers", "binary", {"sigmoid": 0.6}),
        ("numbers", "binary", {"use_missing": False}),
        ("zeros", "binary", {}),
        ("zeros", "binary", {"zero_as_missing": True}),
        ("categories", "binary", SUBSETS),
        ("categories", "classes", SUBSETS),
        ("ordered", "binary", SUBSETS),
        ("numbers", "binary", {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}),
        ("numbers", "binary", {"boosting_type": "dart"}),
        ("numbers", "amount", {}),
        ("numbers", "amount", {"objective": "poisson"}),
        ("numbers", "amount", {"objective": "tweedie"}),
        ("numbers", "amount", {"objective": "quantile"}),
        ("numbers", "share", {"objective": "cross_entropy"}),
        ("numbers", "share", {"objective": "cross_entropy_lambda"}),
    ],
    ids=str,
)
def test_lightgbm(tmp_path, table, labels, options):
    estimator, predict = fit(LIGHTGBM, table, labels, SMALL_LIGHTGBM | options)
    estimator.booster_.save_model(path := tmp_path / "model.txt")
    assert_job_holds(path, TABLES[table], labels, predict, tmp_path)


def test_lightgbm_with_one_class_against_all(tmp_path):
    """What is reported for such a class is its share of the odds."""
    estimator, _ = fit(LIGHTGBM, "numbers", "classes", SMALL_LIGHTGBM | {"objective": "ova"})
    estimator.booster_.save_model(path := tmp_path / "model.txt")

    def shares(rows):
        return softmax(estimator.predict(rows, raw_score=True), axis=1)

    assert_job_holds(path, NUMERIC, "classes", shares, tmp_path)


def test_lightgbm_with_categories_as_codes(tmp_path):
    options = SMALL_LIGHTGBM | SUBSETS
    estimator, predict = fit(LIGHTGBM, "codes", "binary", options, categorical_feature=["job"])
    estimator.booster_.save_model(path := tmp_path / "model.txt")
    assert_job_holds(path, TABLES["codes"], "binary", predict, tmp_path)


def test_lightgbm_ends_at_its_best_round_whatever_the_line_ends(tmp_path):
    stopping = {"eval_set": noise_to_stop_on("binary"), "callbacks": [lightgbm.early_stopping(5)]}
    options = SMALL_LIGHTGBM | {"n_estimators": 60}
    estimator, predict = fit(LIGHTGBM, "numbers", "binary", options, **stopping)
    assert estimator.best_iteration_ < 55
    path = tmp_path / "model.txt"
    path.write_text(estimator.booster_.model_to_string(), "utf-8-sig", newline="\r\n")
    assert_job_holds(path, NUMERIC, "binary", predict, tmp_path)


@pytest.mark.parametrize("labels", ["binary", "classes", "amount"])
def test_onnx_from_catboost(tmp_path, labels):
    options = {"iterations": 12, "depth": 3, "learning_rate": 0.4, "thread_count": 1}
    options |= {"verbose": False, "allow_writing_files": False}
    estimator, predict = fit(CATBOOST, "numbers", labels, options)
    estimator.save_model(str(path := tmp_path / "model.onnx"), format="onnx")
    assert_job_holds(path, NUMERIC, labels, predict, tmp_path)


@pytest.mark.parametrize("labels", ["binary", "classes", "amount"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_onnx_from_onnxmltools(tmp_path, library, labels):
    kinds, options = (
        (XGBOOST, SMALL_XGBOOST) if library == "xgboost" else (LIGHTGBM, SMALL_LIGHTGBM)
    )
    table = NUMERIC.set_axis(["f0", "f1", "f2"], axis=1)  # the only names that it takes of XGBoost
    estimator = kinds[labels == "amount"](**options).fit(table, LABELS[labels])
    convert = getattr(onnxmltools, f"convert_{library}")
    proto = convert(estimator, initial_types=[("input", FloatTensorType([None, 3]))])
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    predict = getattr(estimator, "predict_proba", estimator.predict)
    assert_job_holds(path, table, labels, predict, tmp_path)


def saved_xgboost(raw_format="json", **options):
    estimator, _ = fit(XGBOOST, "full", "binary", {"n_estimators": 2, "n_jobs": 1} | options)
    return bytes(estimator.get_booster().save_raw(raw_format))


def saved_lightgbm(labels="binary", **options):
    estimator, _ = fit(LIGHTGBM, "full", labels, SMALL_LIGHTGBM | options)
    return estimator.booster_.model_to_string().encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", lambda: json.dumps([{"nodeid": 0}]).encode(), "not `dump_model`"),
        ("a.json", lambda: saved_xgboost()[:900], "Save the model again"),
        ("a.ubj", lambda: saved_xgboost("ubj")[:900], "Save the model again"),
        ("a.ubj", lambda: b"", "it is empty"),
        ("a.txt", lambda: b"notes", "nor a file of XGBoost, LightGBM"),
        ("a.txt", lambda: saved_lightgbm()[:2000], "ends before its last tree"),
        ("a.txt", lambda: saved_lightgbm("classes"), "gives 3 numbers"),
    ],
)
def test_refusals_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content())
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / name)
