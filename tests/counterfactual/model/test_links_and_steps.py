"""Thresholds, calibrations, encoders, monotone steps and averages: read, proved and saved."""

import category_encoders
import numpy as np
import pandas as pd
import pytest
from feature_engine import encoding
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

from optworkers.counterfactual import explain, load_model, save_model
from optworkers.counterfactual.models.inputs import cells_of_table, space_of
from optworkers.counterfactual.models.link import Link
from optworkers.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")

RNG, NUMBERS = np.random.default_rng(0), ["income", "loans"]
TABLE = pd.DataFrame({"income": RNG.integers(0, 13, 400), "loans": RNG.integers(0, 7, 400)})
TABLE["job"] = RNG.choice(["clerk", "cook", "vet"], 400)
SCORES = TABLE.income / 3 - TABLE.loans / 2 + (TABLE.job == "vet") + RNG.normal(size=400) - 1
FLAGS, AMOUNTS = (SCORES > 0) * 1, np.exp(SCORES / 3 + 2)
EVERY = pd.MultiIndex.from_product([np.unique(TABLE[c]) for c in TABLE], names=list(TABLE))
EVERY = EVERY.to_frame(index=False)
FEW = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1, "random_state": 0}


def behind(numbers, last, **options):
    steps = make_column_transformer((numbers, NUMBERS), (pre.OneHotEncoder(), ["job"]), **options)
    return make_pipeline(steps, last)


def logistic():
    return behind(pre.StandardScaler(), linear_model.LogisticRegression())


def xgboost(numbers="passthrough", **options):
    return behind(numbers, XGBClassifier(**FEW), **options)


def lightgbm(kind=LGBMClassifier):
    return kind(**FEW, learning_rate=0.4, verbose=-1)


def calibrated(inner, method):
    return CalibratedClassifierCV(inner, method=method, cv=2, ensemble=False)


def log1p():
    return pre.FunctionTransformer(np.log1p)


CLASSIFIERS = {
    "fixed threshold": lambda: FixedThresholdClassifier(logistic(), threshold=0.2),
    "threshold of the first class": lambda: FixedThresholdClassifier(
        xgboost(), threshold=0.3, pos_label=0
    ),
    "threshold on the score": lambda: FixedThresholdClassifier(
        logistic(), threshold=0.7, response_method="decision_function"
    ),
    "tuned threshold": lambda: TunedThresholdClassifierCV(
        xgboost(), scoring="f1", cv=2, thresholds=9
    ),
    "sigmoid of a probability": lambda: calibrated(xgboost(), "sigmoid"),
    "isotonic trees": lambda: calibrated(behind("passthrough", lightgbm()), "isotonic"),
    "isotonic line": lambda: calibrated(logistic(), "isotonic"),
    "temperature": lambda: calibrated(logistic(), "temperature"),
    "calibrated, then a threshold": lambda: FixedThresholdClassifier(
        calibrated(xgboost(), "isotonic"), threshold=0.7
    ),
    "log1p": lambda: xgboost(log1p()),
    "sparse log1p": lambda: xgboost(make_pipeline(SimpleImputer(), log1p()), sparse_threshold=1),
    "a function of its own": lambda: xgboost(
        pre.FunctionTransformer(lambda x: np.log(2 * x.clip(1, 11) + 1))
    ),
    "power": lambda: xgboost(pre.PowerTransformer()),
    "quantiles": lambda: xgboost(pre.QuantileTransformer(output_distribution="normal")),
    "category_encoders": lambda: make_pipeline(category_encoders.TargetEncoder(), lightgbm()),
    "binary codes": lambda: make_pipeline(
        category_encoders.BinaryEncoder(), pre.StandardScaler(), linear_model.LogisticRegression()
    ),
    "feature-engine": lambda: make_pipeline(encoding.MeanEncoder(), lightgbm()),
    "pca beside an encoder": lambda: behind(PCA(1), linear_model.LogisticRegression()),
    "bagged trees": lambda: behind(
        "passthrough", ensemble.BaggingClassifier(max_features=0.8, n_estimators=5, random_state=0)
    ),
    "soft vote of forests": lambda: behind(
        "passthrough",
        ensemble.VotingClassifier(
            [
                ("a", ensemble.RandomForestClassifier(**FEW)),
                ("b", ensemble.ExtraTreesClassifier(**FEW)),
            ],
            voting="soft",
            weights=[2, 1],
        ),
    ),
    "early stopping": lambda: behind(
        "passthrough",
        ensemble.GradientBoostingClassifier(n_iter_no_change=2, learning_rate=0.5, random_state=0),
    ),
}
REGRESSORS = {
    "log target": lambda: TransformedTargetRegressor(
        behind("passthrough", lightgbm(LGBMRegressor)), func=np.log1p, inverse_func=np.expm1
    ),
    "target in decades": lambda: TransformedTargetRegressor(
        behind("passthrough", linear_model.Ridge()), func=np.log10, inverse_func=lambda x: 10**x
    ),
    "scaled target": lambda: TransformedTargetRegressor(
        behind(
            pre.StandardScaler(),
            MLPRegressor(hidden_layer_sizes=(3,), solver="lbfgs", max_iter=30, random_state=0),
        ),
        transformer=pre.StandardScaler(),
    ),
    "box-cox target": lambda: TransformedTargetRegressor(
        behind("passthrough", lightgbm(LGBMRegressor)), transformer=pre.PowerTransformer("box-cox")
    ),
    "yeo-johnson target": lambda: TransformedTargetRegressor(
        behind("passthrough", lightgbm(LGBMRegressor)), transformer=pre.PowerTransformer()
    ),
    "quantile target": lambda: TransformedTargetRegressor(
        behind("passthrough", lightgbm(LGBMRegressor)),
        transformer=pre.QuantileTransformer(n_quantiles=30, output_distribution="normal"),
    ),
    "average of boosters": lambda: ensemble.VotingRegressor(
        [
            ("a", behind(log1p(), XGBRegressor(**FEW))),
            ("b", behind("passthrough", lightgbm(LGBMRegressor))),
        ]
    ),
    "linear stack": lambda: behind(
        "passthrough",
        ensemble.StackingRegressor(
            [("a", linear_model.Ridge()), ("b", linear_model.Lasso())], cv=2
        ),
    ),
}


def assert_proved_cheapest(source, target, is_accepted):
    """Against every row of the grid, as the object's own `predict` judges it."""
    rows, accepted = TABLE[:12], EVERY[is_accepted(EVERY)]
    records = explain(source, rows, target=target, features={"ranges_from": TABLE})
    assert records.summary()["statuses"].keys() == {"optimal", "satisfied"}
    assert is_accepted(records.counterfactuals().to_pandas()[list(TABLE)]).all()
    for record, (_, row) in zip(records, rows.iterrows(), strict=True):
        distances = ((accepted[NUMBERS] - row[NUMBERS]).abs() / [12, 6]).sum(axis=1)
        costs = distances + (accepted.job != row.job) + 0.1 * (accepted != row).sum(axis=1)
        assert record["cost"] == pytest.approx(costs.min(), rel=1e-4)


def structure_predictions(model):
    assert model.why_no_proofs == ""
    cells, _ = cells_of_table(EVERY, model.inputs)
    return model.to_output(model.predictor(space_of(model.inputs)).measure(cells)[0])


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_are_proved_as_objects_and_as_files(name, tmp_path):
    fitted, file = CLASSIFIERS[name]().fit(TABLE, FLAGS), tmp_path / "model.onnx"
    save_model(fitted, file, example=TABLE)
    for source, wanted in (fitted, 1), (file, 0):
        found = structure_predictions(load_model(source, wanted_class=wanted, example=TABLE))
        np.testing.assert_allclose(found, fitted.predict_proba(EVERY)[:, wanted], atol=1e-4)
        assert_proved_cheapest(
            source, {"class": wanted}, lambda x, k=wanted: fitted.predict(x) == k
        )
    bound = {"output": 0, "at_most": 0.31}
    assert_proved_cheapest(fitted, bound, lambda x: fitted.predict_proba(x)[:, 0] <= 0.31)


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressors_are_proved_as_objects_and_as_files(name, tmp_path):
    fitted, file = REGRESSORS[name]().fit(TABLE, AMOUNTS), tmp_path / "model.onnx"
    save_model(fitted, file, example=TABLE)
    for source in fitted, file:
        found = structure_predictions(load_model(source, example=TABLE))
        np.testing.assert_allclose(found, fitted.predict(EVERY), rtol=1e-5)
        assert_proved_cheapest(source, {"at_least": 9}, lambda x: fitted.predict(x) >= 9)


def test_a_target_on_a_level_part_of_a_calibration_takes_in_all_of_it():
    fitted = CLASSIFIERS["isotonic trees"]().fit(TABLE, FLAGS)
    shares = fitted.predict_proba(EVERY)[:, 1]
    for level in pd.Series(shares[shares > 0.4]).mode()[0], shares.max():
        target = {"output": 1, "at_least": level}
        assert_proved_cheapest(
            fitted, target, lambda x, y=level: fitted.predict_proba(x)[:, 1] >= y
        )


KNOTS = Link("knots", knots=((0.1, 0.3, 0.5, 0.9), (0.0, 0.4, 0.4, 1.0)))
CHAINS = [
    Link("sigmoid").then(KNOTS),
    Link("sigmoid").then(Link("identity", 5, -2)).then(Link("sigmoid")),
    Link("identity", 2, 1).then(Link("exp", 3, -1)),
]


@pytest.mark.parametrize("link", [*CHAINS, *(chain.complement() for chain in CHAINS)])
def test_a_link_is_inverted_to_the_first_and_the_last_score_with_an_output(link):
    scores = np.linspace(-4, 4, 161)
    outputs = link.to_output(scores)
    assert (np.diff(outputs) >= 0).all()
    np.testing.assert_allclose(link.complement().to_output(-scores), 1 - outputs, atol=1e-9)
    for output in outputs:
        first, last = link.to_score(output), link.to_score(output, -1)
        assert ((scores >= first - 1e-6) == (outputs >= output)).all()
        assert ((scores <= last + 1e-6) == (outputs <= output)).all()


@pytest.mark.parametrize(
    ("fitted", "reason"),
    [
        (
            TransformedTargetRegressor(linear_model.Ridge(), func=np.sqrt, inverse_func=np.square),
            "transforms the target",
        ),
        (
            ensemble.VotingRegressor([("a", linear_model.Ridge()), ("b", lightgbm(LGBMRegressor))]),
            "mixes trees with a linear model",
        ),
    ],
)
def test_what_has_no_proofs_is_not_saved(fitted, reason, tmp_path):
    fitted.fit(TABLE[NUMBERS], AMOUNTS)
    assert reason in load_model(fitted).why_no_proofs
    with pytest.raises(InputError, match=f"{reason}.*scoring.py:model"):
        save_model(fitted, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_number_outside_a_logarithm_is_never_taken_for_a_low_one(tmp_path):
    fitted = xgboost(log1p()).fit(TABLE, FLAGS)
    rows = TABLE[:3].assign(income=[-5, 3, 4])
    save_model(fitted, tmp_path / "model.onnx", example=TABLE)
    found = explain(
        tmp_path / "model.onnx", rows, target={"class": 1}, features={"ranges_from": TABLE}
    )
    assert [record["status"] == "invalid_input" for record in found] == [True, False, False]
    assert "income is -5" in found[0]["message"]
    assert "income is -5" in load_model(fitted, wanted_class=1, example=rows).why_no_proofs


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_a_logarithm_is_taken_in_the_type_that_numpy_takes_it_in(dtype):
    table = TABLE.astype(dict.fromkeys(NUMBERS, dtype))
    fitted = xgboost(log1p()).fit(table, FLAGS)
    expected = fitted.predict_proba(EVERY.astype(table.dtypes))[:, 1]
    np.testing.assert_allclose(
        structure_predictions(load_model(fitted, 1, example=table)), expected, atol=1e-6
    )


def test_a_curve_before_a_linear_model_is_saved(tmp_path):
    numbers = make_pipeline(pre.MinMaxScaler(), pre.PowerTransformer())
    for step in pre.FunctionTransformer(lambda x: np.log1p(np.clip(x, 1, None))), numbers:
        fitted = behind(step, linear_model.LogisticRegression()).fit(TABLE, FLAGS)
        save_model(fitted, file := tmp_path / "model.onnx", example=TABLE)
        found = load_model(file, wanted_class=1).predict(EVERY)
        np.testing.assert_allclose(found, fitted.predict_proba(EVERY)[:, 1], atol=1e-6)
        assert_proved_cheapest(file, {"class": 1}, lambda x, f=fitted: f.predict(x) == 1)
