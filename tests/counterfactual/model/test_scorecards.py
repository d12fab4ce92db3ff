"""Models of binned numbers, against enumeration with their own `predict`."""

from itertools import product

import category_encoders
import numpy as np
import pandas as pd
import pytest
from feature_engine import discretisation, encoding, imputation, outliers
from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor
from optbinning import BinningProcess, Scorecard
from pytest import approx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KBinsDiscretizer,
    OneHotEncoder,
    StandardScaler,
)
from xgboost import XGBClassifier

from optworkers.counterfactual import explain, load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
VALUES = {"amount": range(31), "job": ["clerk", "cook", "vet"], "years": range(13)}
NUMBERS = ["amount", "years"]
GRID = pd.DataFrame(product(*VALUES.values()), columns=list(VALUES))
TABLE = GRID.sample(1500, replace=True, random_state=0).reset_index(drop=True)
SCORES = np.sin(TABLE.amount / 2.5) + TABLE.years / 5 + (TABLE.job == "cook") - 1.8
SCORES += (TABLE.amount == 7) * 2 + (TABLE.amount > 15) * (TABLE.years > 6) + RNG.normal(size=1500)
LABELS = np.where(SCORES > 0, 1, 0)
GAPPED = TABLE.mask(RNG.random(TABLE.shape) < 0.05)
QUICK = {"max_rounds": 40, "outer_bags": 1, "n_jobs": 1, "interactions": 3, "max_bins": 16}
QUICK |= {"smoothing_rounds": 20, "interaction_smoothing_rounds": 20, "max_interaction_bins": 6}


def assert_cheapest(model, target, holds, table=TABLE):
    """A change costs its size, and 1 for a job. An empty cell stays empty."""
    rows = table[:25]
    results = explain(
        model,
        rows,
        target=target,
        cost={"scale": "none", "sparsity": 0},
        features={"ranges_from": table},
        feature={name: {"integer": True} for name in NUMBERS},
    )
    grids = [GRID.astype(table.dtypes).assign(**row[row.isna()]) for _, row in rows.iterrows()]
    does_hold = np.split(np.asarray(holds(pd.concat(grids, ignore_index=True))), len(rows))
    least = []
    for (_, row), own in zip(rows.iterrows(), does_hold, strict=True):
        costs = (GRID[NUMBERS] - row[NUMBERS].astype(float)).abs().sum(axis=1)
        least.append((costs + (GRID.job != row.job) * pd.notna(row.job))[own].min())
    found = results.to_pandas()
    statuses = np.select(
        [np.isnan(least), np.equal(least, 0)], ["infeasible", "satisfied"], "optimal"
    )
    assert list(found.status) == list(statuses) and list(statuses).count("optimal") >= 5
    assert found.cost[statuses == "optimal"].to_numpy() == approx(
        np.array(least)[statuses == "optimal"]
    )
    assert holds(results.counterfactuals().to_pandas()[list(table)]).all()


def on_numbers(*steps):
    parts = (make_pipeline(*steps), NUMBERS), (OneHotEncoder(sparse_output=False), ["job"])
    return make_column_transformer(*parts)


def binning(**options):
    trends = {"amount": {"monotonic_trend": None, "special_codes": {"seven": 7}}}
    return BinningProcess(
        list(TABLE),
        max_n_prebins=8,
        categorical_variables=["job"],
        binning_fit_params=trends,
        **options,
    )


def equal_frequency(variables=NUMBERS):
    bins = discretisation.EqualFrequencyDiscretiser(variables, 8, return_object=True)
    return [bins, encoding.WoEEncoder()]


EDGES = {"amount": [0, 4, 9, 20, 30], "years": [0, 3, 8, np.inf]}
STEPS = {
    "optbinning": lambda: [binning()],
    "optbinning selects": lambda: [
        binning(selection_criteria={"iv": {"strategy": "highest", "top": 2}})
    ],
    "equal frequency": equal_frequency,
    "named bins": lambda: [
        outliers.Winsorizer("quantiles", "both", 0.1),
        discretisation.EqualWidthDiscretiser(bins=6, return_boundaries=True),
        encoding.OneHotEncoder(),
    ],
    "edges by hand": lambda: [
        discretisation.ArbitraryDiscretiser(EDGES, True),
        encoding.WoEEncoder(),
    ],
    "a tree's bins": lambda: [
        discretisation.DecisionTreeDiscretiser(
            cv=2, param_grid={"max_depth": [3]}, regression=False
        ),
        encoding.MeanEncoder(),
    ],
    "k bins": lambda: [on_numbers(StandardScaler(), KBinsDiscretizer(7, strategy="uniform"))],
    "k bins as an array": lambda: [
        make_column_transformer(
            (KBinsDiscretizer(8, encode="ordinal"), NUMBERS), remainder="passthrough"
        ),
        category_encoders.WOEEncoder(cols=[0, 1, 2]),
    ],
    "years in no bins": lambda: equal_frequency(["amount"]),
    "amount both in bins and scaled": lambda: [
        make_column_transformer(
            (KBinsDiscretizer(6), ["amount"]),
            (OneHotEncoder(), ["job"]),
            (StandardScaler(), NUMBERS),
        )
    ],
    "a logarithm first": lambda: [
        on_numbers(FunctionTransformer(np.log1p), Binarizer(threshold=2))
    ],
}


@pytest.mark.parametrize("name", STEPS)
def test_a_linear_model_of_bins(name, tmp_path):
    model = make_pipeline(*STEPS[name](), LogisticRegression()).fit(TABLE, LABELS)
    save_model(model, tmp_path / "model.onnx", example=TABLE)
    for source in model, tmp_path / "model.onnx":
        assert_cheapest(source, {"class": 1}, lambda rows: model.predict(rows) == 1)


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [binning(binning_transform_params={"amount": {"metric_missing": "empirical"}})],
        lambda: [
            imputation.AddMissingIndicator(),
            imputation.MeanMedianImputer(variables=NUMBERS),
            imputation.CategoricalImputer(),
            *equal_frequency(),
        ],
        lambda: [
            imputation.AddMissingIndicator(),
            imputation.MeanMedianImputer("mean", NUMBERS),
            imputation.CategoricalImputer(),
            *equal_frequency(["amount"]),
        ],
    ],
    ids=["optbinning", "feature-engine", "years in no bins"],
)
def test_empty_cells_have_their_own_points(steps, tmp_path):
    model = make_pipeline(*steps(), LogisticRegression()).fit(GAPPED, LABELS)
    save_model(model, tmp_path / "model.onnx", example=GAPPED)
    for source in model, tmp_path / "model.onnx":
        assert_cheapest(source, {"class": 1}, lambda rows: model.predict(rows) == 1, GAPPED)


@pytest.mark.parametrize("years", [{}, {"integer": False}, {"immutable": True}])
def test_a_raw_number_may_be_a_fraction_or_beyond_the_training_table(years):
    model = make_pipeline(*equal_frequency(["amount"]), LinearRegression()).fit(TABLE, LABELS)
    rows = TABLE[:12].assign(years=[-9, 0.5, 2, 3.25, 14, 0] * 2)
    keys = {"cost": {"scale": "none", "sparsity": 0}, "features": {"ranges_from": TABLE}}
    found = explain(model, rows, target={"at_least": 0.8}, feature={"years": years}, **keys)
    for (_, row), record in zip(rows.iterrows(), found[:], strict=True):
        grid = GRID[GRID.years == 0].assign(years=row.years)
        needed = row.years + (0.8 - model.predict(grid)).clip(0) / model[-1].coef_[2]
        needed = needed if years else np.where(needed > row.years, np.ceil(needed), needed)
        costs = abs(grid.amount - row.amount) + (grid.job != row.job) + needed - row.years
        costs = costs[needed <= (row.years if "immutable" in years else max(row.years, 12))]
        assert record["status"] in (("optimal", "satisfied") if len(costs) else ("infeasible",))
        assert not len(costs) or record["cost"] == approx(costs.min(), 2e-3)


@pytest.mark.parametrize("rounding", [True, False])
def test_a_scorecards_target_may_be_in_points(tmp_path, rounding):
    scaling = {"pdo": 20, "odds": 1, "scorecard_points": 600}
    card = Scorecard(binning(), LogisticRegression(), "pdo_odds", scaling, rounding=rounding)
    card.fit(GAPPED, LABELS, metric_missing="empirical", metric_special="empirical")
    # With whole points, some row has exactly the target, which must do.
    least = np.sort(card.score(GAPPED[:25]))[15] - (not rounding) * 0.1
    save_model(card, tmp_path / "card.onnx", example=GAPPED)
    for model in card, tmp_path / "card.onnx":
        target = {"output": "points", "at_least": least}
        assert_cheapest(model, target, lambda rows: card.score(rows) >= least, GAPPED)
        assert_cheapest(model, {"class": 0}, lambda rows: card.predict(rows) == 0, GAPPED)
        assert load_model(model, 1).predict(TABLE) == approx(card.predict_proba(TABLE)[:, 1])


def test_a_scorecard_of_an_amount():
    card = Scorecard(binning(), LinearRegression()).fit(TABLE, SCORES)
    target = {"output": "prediction", "at_least": 0.3}
    assert_cheapest(card, target, lambda rows: card.predict(rows) >= 0.3)


@pytest.mark.parametrize(
    "last", [XGBClassifier(n_estimators=8, n_jobs=1), GradientBoostingClassifier(n_estimators=15)]
)
def test_trees_after_weights_of_evidence(last, tmp_path):
    model = make_pipeline(binning(), last).fit(GAPPED, LABELS)
    save_model(model, tmp_path / "model.onnx", example=GAPPED)
    for source in model, tmp_path / "model.onnx":
        assert_cheapest(source, {"class": 1}, lambda rows: model.predict(rows) == 1, GAPPED)


def test_a_truth_value_beside_bins_is_proved():
    table = TABLE[NUMBERS].assign(is_cook=TABLE.job == "cook")
    bins = make_column_transformer((KBinsDiscretizer(4), NUMBERS), remainder="passthrough")
    model = make_pipeline(bins, LogisticRegression()).fit(table, LABELS)
    assert load_model(model, 1, example=table).why_no_proofs == ""


def test_numbers_beyond_the_last_edge_are_a_bin_if_the_model_takes_them():
    edges = discretisation.ArbitraryDiscretiser({"amount": [3, 9, 20]})
    model = make_pipeline(edges, encoding.OrdinalEncoder(), XGBClassifier(n_estimators=8, n_jobs=1))
    model.fit(TABLE, LABELS)
    assert_cheapest(model, {"class": 1}, lambda rows: model.predict(rows) == 1)


@pytest.mark.parametrize("labels", [LABELS, np.digitize(SCORES, [-1, 0.3])], ids=["two", "three"])
def test_explainable_boosting(labels, tmp_path):
    model = ExplainableBoostingClassifier(**QUICK).fit(GAPPED, labels)
    assert labels.max() > 1 or max(map(len, model.term_features_)) == 2
    save_model(model, tmp_path / "model.onnx", example=GAPPED)
    for source in model, tmp_path / "model.onnx":
        assert_cheapest(source, {"class": 0}, lambda rows: model.predict(rows) == 0, GAPPED)


def test_explainable_boosting_under_a_log_link():
    model = ExplainableBoostingRegressor(**QUICK, objective="poisson_deviance")
    model.fit(TABLE, np.exp(SCORES / 2))
    assert_cheapest(model, {"at_least": 1.3}, lambda rows: model.predict(rows) >= 1.3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fraction_ends_just_past_its_cut(dtype):
    table = pd.DataFrame(RNG.normal(size=(400, 2)).astype(dtype), columns=["a", "b"])
    model = make_pipeline(KBinsDiscretizer(4), LogisticRegression()).fit(table, table.a > 0)
    rows = table[~model.predict(table)][:10]
    results = explain(model, rows, target={"class": True}, features={"ranges_from": table})
    answers = results.counterfactuals().to_pandas()[["a", "b"]]
    assert results.summary()["statuses"] == {"optimal": 10} and model.predict(answers).all()
    assert answers.a.to_numpy() == approx(model[0].bin_edges_[0][2], abs=1e-4)
