"""Fitted objects: answers must hold in the object itself."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import RFE, SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from optworkers.counterfactual import explain, load_model, save_model
from optworkers.errors import InputError
from tests.counterfactual.model.loans import CATEGORIES, NUMBERS, loans, with_changes

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE, YES_NO, GRADES, SCORES = loans()
FLAGS = (YES_NO == "yes") * 1
FULL = TABLE[NUMBERS].fillna(0.5)
FEW = {"n_estimators": 6, "max_depth": 3}
QUIET = FEW | {"n_jobs": 1, "verbose": -1}


def columns(numbers, categories, **options):
    return ColumnTransformer([("n", numbers, NUMBERS), ("c", categories, CATEGORIES)], **options)


def usual(**options):
    return columns(
        make_pipeline(SimpleImputer(add_indicator=True), pre.StandardScaler()),
        make_pipeline(SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder(**options)),
    )


def ordinal():
    return columns("passthrough", pre.OrdinalEncoder())


def logistic():
    return linear_model.LogisticRegression()


class Ratios(BaseEstimator):
    def fit(self, table, labels):
        return self

    def transform(self, table):
        return table.assign(ratio=table.income / table.age)


CLASSIFIERS = {
    "logistic": lambda: (usual(drop="first"), logistic()),
    "rare levels": lambda: (usual(max_categories=3), linear_model.RidgeClassifier()),
    "network": lambda: (usual(), MLPClassifier((4,), solver="lbfgs", max_iter=30, random_state=0)),
    "selection and pca": lambda: (
        usual(sparse_output=False),
        SelectKBest(k=8),
        PCA(5),
        LinearSVC(),
    ),
    "target encoder": lambda: (
        columns(make_pipeline(SimpleImputer(), pre.MinMaxScaler(clip=True)), pre.TargetEncoder()),
        pre.RobustScaler(),
        logistic(),
    ),
    "discriminant": lambda: (usual(drop="first"), LinearDiscriminantAnalysis()),
    "elimination": lambda: (usual(), RFE(logistic(), n_features_to_select=12)),
    "tree": lambda: (ordinal(), DecisionTreeClassifier(max_depth=4)),
    "own categories": lambda: (
        ensemble.HistGradientBoostingClassifier(
            max_iter=8, learning_rate=0.5, categorical_features=CATEGORIES
        ),
    ),
    "forest": lambda: (ordinal(), ensemble.RandomForestClassifier(**FEW, random_state=0)),
    "boosting": lambda: (usual(), ensemble.GradientBoostingClassifier(**FEW, learning_rate=0.5)),
    "histograms": lambda: (
        ordinal(),
        ensemble.HistGradientBoostingClassifier(max_iter=8, learning_rate=0.5),
    ),
    "xgboost": lambda: (usual(), XGBClassifier(**FEW, n_jobs=1)),
    "sparse xgboost": lambda: (
        columns(pre.MinMaxScaler(), pre.OneHotEncoder(), sparse_threshold=1),
        XGBClassifier(**FEW, n_jobs=1),
    ),
    "lightgbm": lambda: (usual(), LGBMClassifier(**QUIET, learning_rate=0.5)),
}


def assert_answers_hold(fitted, rows, wanted, source=None, table=TABLE):
    target, ranges = {"class": wanted}, {"ranges_from": table}
    records = explain(source or fitted, rows, target=target, features=ranges)
    expected = np.where(fitted.predict(rows) == wanted, "satisfied", "optimal").tolist()
    assert [record["status"] for record in records] == expected
    assert "optimal" in expected
    assert (fitted.predict(with_changes(records, rows)) == wanted).all()
    return records


@pytest.mark.parametrize(
    "labels", [FLAGS, np.unique(GRADES, return_inverse=True)[1]], ids=["2", "3"]
)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_pipelines_of_many_shapes(name, labels):
    pipeline = make_pipeline(*CLASSIFIERS[name]()).fit(TABLE, labels)
    wanted = labels.max()
    model = pickle.loads(pickle.dumps(load_model(pipeline, wanted_class=wanted)))
    assert model.input_names == tuple(TABLE) or name in ("selection and pca", "elimination")
    if hasattr(pipeline, "predict_proba"):
        expected = pipeline.predict_proba(TABLE)[:, wanted]
        np.testing.assert_allclose(model.predict(TABLE), expected, atol=1e-4)
    rows = TABLE.loc[[*TABLE.index[TABLE.isna().any(axis=1)][:3], 1, 2]]
    assert_answers_hold(pipeline, rows, wanted, model)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_costs_are_the_least_of_all_rows_that_the_pipeline_accepts(name):
    coarse = (TABLE[NUMBERS] * [1e-4, 4, 0.05]).round().clip(0, 6).fillna(2).astype(int)
    table = TABLE.fillna({"job": "none"}).assign(**coarse)
    labels = np.unique(GRADES, return_inverse=True)[1]
    pipeline = make_pipeline(*CLASSIFIERS[name]()).fit(table, labels)
    values = {c: range(table[c].min(), table[c].max() + 1) for c in NUMBERS}
    values |= {c: table[c].unique() for c in CATEGORIES}
    every = pd.MultiIndex.from_product([values[c] for c in table], names=list(table))
    accepted = (every := every.to_frame(index=False))[pipeline.predict(every) == 2]

    records = explain(pipeline, table[:12], target={"class": 2}, features={"ranges_from": table})

    for record, (_, row) in zip(records, table[:12].iterrows(), strict=True):
        distances = (accepted[NUMBERS] - row[NUMBERS]).abs() / np.ptp(coarse, axis=0)
        switches = (accepted[CATEGORIES] != row[CATEGORIES]).sum(axis=1)
        costs = distances.sum(axis=1) + switches + 0.1 * (accepted != row).sum(axis=1)
        assert record["cost"] == pytest.approx(costs.min(), rel=1e-4)


def test_levels_and_empty_cells_are_those_that_the_pipeline_takes():
    filled = make_pipeline(
        SimpleImputer(strategy="constant", fill_value="n/k"), pre.OneHotEncoder()
    )
    steps = make_column_transformer(
        (filled, ["job"]),
        (pre.OneHotEncoder(), slice("term", None)),
        (SimpleImputer(), make_column_selector("debt")),
        (pre.StandardScaler(), [0]),
    )
    model = load_model(make_pipeline(steps, logistic()).fit(TABLE, YES_NO), "yes")
    assert [(own.name, own.levels, own.accepts_empty) for own in model.inputs] == [
        ("income", (), False),
        ("job", ("clerk", "cook", "none", "pilot", "vet"), True),
        ("debt-ratio", (), True),
        ("term", ("12", "36", "60"), False),
    ]


@pytest.mark.parametrize(
    "dtypes", ["f4 f4 f4", "f8 f8 f8", "i8 f4 i8", "f4 f4 i1", "f4 f8 i1", "i4 f4 u1"]
)
def test_rows_on_a_threshold_fall_on_the_side_that_the_scaler_puts_them(dtypes):
    table = FULL.astype(dict(zip(FULL, dtypes.split(), strict=True)))
    pipeline = make_pipeline(pre.StandardScaler(), XGBClassifier(n_estimators=30, n_jobs=1))
    model = load_model(pipeline.fit(table, FLAGS), 1, example=table)
    np.testing.assert_allclose(model.predict(table), pipeline.predict_proba(table)[:, 1], atol=1e-5)
    assert_answers_hold(pipeline, table[:8], 1, table=table)


@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_pandas_categories(library, is_alone):
    table = TABLE.astype(dict.fromkeys(CATEGORIES, "category"))
    fitted, labels = LGBMClassifier(**QUIET, learning_rate=0.5, min_data_per_group=5), YES_NO
    if library == "xgboost":
        fitted, labels = XGBClassifier(**FEW, n_jobs=1, enable_categorical=True), FLAGS
    if not is_alone:
        steps = columns(pre.StandardScaler(), "passthrough").set_output(transform="pandas")
        fitted = make_pipeline(steps, fitted)
    assert_answers_hold(fitted.fit(table, labels), table[:8], max(labels), table=table)


@pytest.mark.parametrize(
    "regressor",
    [
        linear_model.Ridge(),
        linear_model.PoissonRegressor(),
        ensemble.ExtraTreesRegressor(**FEW),
        LGBMRegressor(**QUIET, objective="gamma"),
    ],
    ids=lambda regressor: type(regressor).__name__,
)
def test_regressors_fitted_on_an_array(regressor):
    rows = FULL.to_numpy()
    pipeline = make_pipeline(pre.MaxAbsScaler(), regressor).fit(rows, np.exp(SCORES / 4))
    np.testing.assert_allclose(
        load_model(pipeline).predict(rows), pipeline.predict(rows), rtol=1e-4
    )
    assert load_model(pipeline).input_names is None
    with pytest.raises(InputError, match="regressor, so it has no `class`"):
        load_model(pipeline, wanted_class=1)


@pytest.mark.parametrize(
    "last",
    [OneVsRestClassifier(logistic()), linear_model.SGDClassifier("log_loss", random_state=0)],
)
def test_one_class_against_the_rest(last):
    assert_answers_hold(make_pipeline(usual(), last).fit(TABLE, GRADES), TABLE[:6], "c")


@pytest.mark.parametrize("name", ["rare levels", "forest", "boosting", "lightgbm"])
def test_calibrated_probabilities(name):
    inner = make_pipeline(*CLASSIFIERS[name]()).fit(TABLE, YES_NO)
    fitted = CalibratedClassifierCV(FrozenEstimator(inner)).fit(TABLE[:99], YES_NO[:99])
    expected = fitted.predict_proba(TABLE)[:, 0]
    np.testing.assert_allclose(load_model(fitted, "no").predict(TABLE), expected, atol=1e-5)
    assert_answers_hold(fitted, TABLE[:6], "yes")


@pytest.mark.parametrize("last", [logistic(), LGBMClassifier(**QUIET, learning_rate=0.5)])
def test_columns_of_integers_or_booleans_get_whole_answers_unless_told_otherwise(last):
    table = FULL.assign(**{"owns home": TABLE.home == "own"}).astype({"income": int})
    table["income"] //= 10_000
    fitted = last.fit(table := table.drop(columns="debt-ratio"), FLAGS)

    def are_whole(**keys):
        ranges = {"ranges_from": table}
        records = explain(fitted, table[:20], target={"class": 1}, features=ranges, **keys)
        return {c["after"] % 1 == 0 for record in records for c in record["changes"] or ()}

    assert are_whole() == {True}
    assert False in are_whole(feature={"income": {"integer": False}})


@pytest.mark.parametrize("singles", [["debt-ratio"], NUMBERS])
def test_whole_answers_hold_in_a_pipeline_of_float32_columns(singles):
    table = FULL.astype(dict.fromkeys(singles, np.float32))
    pipeline = make_pipeline(pre.StandardScaler(), XGBClassifier(n_estimators=30, n_jobs=1))
    pipeline.fit(table, FLAGS)
    results = explain(pipeline, table, target={"class": 1}, features={"ranges_from": table})
    answers = results.counterfactuals().to_pandas()[list(table)]
    assert len(answers) == len(table)
    assert pipeline.predict(answers).all()
    assert singles == NUMBERS or pipeline.predict(answers.astype(float)).all()


@pytest.mark.parametrize(
    "scaler",
    [
        pre.MinMaxScaler(),
        pre.RobustScaler(),
        make_pipeline(SimpleImputer(strategy="constant"), pre.StandardScaler()),
    ],
)
@pytest.mark.parametrize("library", ["polars", "pandas"])
def test_a_table_is_read_as_scikit_learn_reads_its_library(library, scaler):
    pytest.importorskip("sklearn", "1.9" if library == "polars" else None)  # 1.8 fails to fit it
    table = TABLE.astype(dict.fromkeys(NUMBERS, np.float32))
    trained_on, table = (pl.from_pandas(table),) * 2 if library == "polars" else (TABLE, table)
    categories = make_pipeline(SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder())
    steps = [(scaler, NUMBERS), (categories, ["job", "home"])]
    pipeline = make_pipeline(make_column_transformer(*steps), XGBClassifier(n_jobs=1))
    model = load_model(pipeline.fit(trained_on, FLAGS), 1, example=table)
    np.testing.assert_allclose(model.predict(table), pipeline.predict_proba(table)[:, 1], atol=1e-5)


def test_no_answer_rests_on_being_exactly_the_mean_that_fills_empty_cells():
    table = pd.DataFrame({"x": [0, 1, 2, 4, 9, np.nan] * 40})
    steps = SimpleImputer(), pre.StandardScaler(), LGBMClassifier(n_jobs=1, verbose=-1)
    pipeline = make_pipeline(*steps).fit(table, [0, 0, 0, 0, 1, 1] * 40)
    results = explain(pipeline, table[:4], target={"class": 1}, features={"ranges_from": table})
    answers = results.counterfactuals().to_pandas()[["x"]]
    assert {record["stop"] for record in results} == {"on_threshold", "finished"}
    assert pipeline.predict(answers.astype(np.float32).astype(float)).all()
    assert pipeline.predict(answers).all()


def test_catboost_takes_empty_cells_but_not_its_own_categories():
    options = {"depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
    numbers = TABLE[NUMBERS]
    rows = numbers[numbers["debt-ratio"].isna()][:8]
    assert_answers_hold(CatBoostClassifier(8, **options).fit(numbers, YES_NO), rows, "yes")
    fitted = CatBoostClassifier(2, cat_features=["home"], **options).fit(TABLE[["home"]], YES_NO)
    assert "cat_features" in load_model(fitted, wanted_class="yes", example=TABLE).why_no_proofs


def test_an_object_fitted_on_an_array_takes_a_tables_columns_by_position():
    assert_answers_hold(logistic().fit(FULL.to_numpy(), FLAGS), FULL[:6], 1, table=FULL)


def test_a_decision_function_is_not_taken_for_a_probability():
    fitted, ranges = LinearSVC().fit(FULL, FLAGS), {"ranges_from": FULL}
    with pytest.raises(InputError, match="looks like a probability"):
        explain(fitted, FULL, target={"output": 1, "at_least": 0.5}, features=ranges)
    explain(fitted, FULL[:1], target={"output": "logits", "at_least": 0.5}, features=ranges)


def test_a_saved_pipeline_loads_without_the_libraries_that_made_it(tmp_path):
    save_model(make_pipeline(*CLASSIFIERS["xgboost"]()).fit(TABLE, FLAGS), tmp_path / "m.onnx")
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["pandas", "sklearn", "skl2onnx", "xgboost"]))
from optworkers.counterfactual import load_model
assert load_model({str(tmp_path / "m.onnx")!r}, wanted_class=1).input_names == {tuple(TABLE)}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_saved_search_answers_as_the_object_does(tmp_path):
    search = GridSearchCV(make_pipeline(usual(), logistic()), {"logisticregression__C": [1]}, cv=2)
    save_model(search.fit(TABLE, GRADES), tmp_path / "model.onnx")
    assert_answers_hold(search, TABLE[:4], "c", tmp_path / "model.onnx")
    with pytest.raises(InputError, match=r"saved as a \.onnx file"):
        save_model(search, tmp_path / "model.json")


@pytest.mark.parametrize("file", ["model.txt", "model.onnx"])
def test_a_booster_is_saved_with_its_classes(tmp_path, file):
    fitted = LGBMClassifier(**QUIET, learning_rate=0.5).fit(FULL, YES_NO)
    save_model(fitted, tmp_path / file)
    assert_answers_hold(fitted, FULL[:6], "yes", tmp_path / file)
    expected = fitted.predict_proba(FULL)[:, 1]
    np.testing.assert_allclose(load_model(fitted.booster_).predict(FULL.to_numpy()), expected)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ((pre.FunctionTransformer(np.sin), logistic()), "FunctionTransformer step"),
        ((pre.QuantileTransformer(), logistic()), "QuantileTransformer step is not linear"),
        ((pre.PolynomialFeatures(), logistic()), "PolynomialFeatures step"),
        ((KNNImputer(), logistic()), "KNNImputer step"),
        ((Ratios(), logistic()), "Ratios step"),
        ((PCA(), XGBClassifier(**FEW, n_jobs=1)), "PCA step"),
        ((SimpleImputer(missing_values=0.5), logistic()), "number for a missing value"),
        ((MLPClassifier((3,), activation="tanh", max_iter=2),), "activation tanh"),
        ((SVC(),), "kernel machine"),
        ((CalibratedClassifierCV(logistic(), cv=2),), "probabilities of 2 models"),
        ((ensemble.AdaBoostClassifier(n_estimators=2),), "its AdaBoostClassifier"),
    ],
)
def test_a_model_with_no_structure_names_the_step_and_keeps_its_judge(steps, message):
    fitted = make_pipeline(*steps).fit(FULL, FLAGS)
    model = load_model(fitted, wanted_class=1, example=FULL)
    assert model.structure is None
    assert message in model.why_no_proofs
    np.testing.assert_array_equal(model.verdicts(FULL.to_numpy()), fitted.predict(FULL))


def test_what_is_not_a_fitted_model_is_refused():
    with pytest.raises(InputError, match="LogisticRegression is not fitted"):
        load_model(logistic())
    with pytest.raises(InputError, match="of type dict"):
        load_model({})


def test_a_conversion_that_differs_from_its_object_proves_nothing():
    fitted = linear_model.LinearRegression().fit(FULL, SCORES)
    fitted.predict = lambda rows: linear_model.LinearRegression.predict(fitted, rows) * 1.1
    model = load_model(fitted)
    assert model.structure is None
    assert "on a test row it gives" in model.why_no_proofs
    np.testing.assert_array_equal(model.predict(FULL), fitted.predict(FULL))
