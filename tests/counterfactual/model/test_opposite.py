"""`class = "opposite"`, against enumeration with each model's own `predict`."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

import optworkers
from optworkers.counterfactual import explain, load_model, save_model
from optworkers.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")

GRID = pd.DataFrame(itertools.product(range(6), repeat=3), columns=["a", "b", "c"])
SCORE = GRID @ [1.0, -0.7, 0.4] + np.random.default_rng(0).normal(size=len(GRID)) / 2
LABELS = np.where(SCORE > 1.8, "yes", "no")
ROWS = GRID.sample(16, random_state=1)
KEYS = {
    "target": {"class": "opposite"},
    "cost": {"scale": "none", "sparsity": 0.25},
    "features": {"ranges_from": GRID},
}
MODELS = {
    "linear": LogisticRegression(),
    "network": MLPClassifier((5,), solver="lbfgs", random_state=0),
    "forest": RandomForestClassifier(5, max_depth=4, random_state=0),
    "threshold": FixedThresholdClassifier(LogisticRegression(), threshold=0.8),
    "isotonic": CalibratedClassifierCV(LogisticRegression(), method="isotonic", ensemble=False),
    "kernel": SVC(),
    "neighbours": KNeighborsClassifier(),
}


def fitted(name):
    return MODELS[name].fit(GRID, LABELS)


@pytest.mark.parametrize(
    "names", [*MODELS, "linear network", "forest linear", "threshold kernel", "linear threshold"]
)
def test_each_row_gets_the_cheapest_way_to_its_other_class(names):
    models = list(map(fitted, names.split()))
    found = explain(models, ROWS, **KEYS)
    wanted = np.where(models[0].predict(ROWS) == "yes", "no", "yes")
    classes = np.array([model.predict(GRID) for model in models])
    assert set(wanted) == {"no", "yes"}
    for record, row, label in zip(found, ROWS.to_numpy(), wanted, strict=True):
        moves = abs(GRID.to_numpy()[(classes == label).all(axis=0)] - row)
        least = (moves + 0.25 * (moves > 0)).sum(axis=1).min()
        assert (record["status"], record["wanted_class"]) == ("optimal", label)
        assert record["cost"] == pytest.approx(least)
    answers = found.counterfactuals().to_pandas()[list(GRID)]
    assert all((model.predict(answers) == wanted).all() for model in models)
    if len(models) == 1 and hasattr(models[0], "predict_proba"):
        for column, rows in ("prediction", ROWS), ("achieved", answers):
            shares = models[0].predict_proba(rows)[np.arange(len(rows)), 1 * (wanted == "yes")]
            np.testing.assert_allclose(found.table()[column], shares, atol=1e-6)


def test_it_is_proved_through_a_formula_with_alternatives():
    table = GRID.assign(ratio=GRID.a / (GRID.b + 1))
    model, rows = LogisticRegression().fit(table, LABELS), table.loc[ROWS.index]
    keys = KEYS | {"features": {"ranges_from": table}, "derived": {"ratio": "a / (b + 1)"}}
    found = explain(model, rows, **keys, solver={"alternatives": 2})
    classes = model.predict(table)
    for record in found:
        row = ROWS.iloc[record["row"]]
        moves = abs(GRID[classes != classes[row.name]] - row)
        least = (moves + 0.25 * (moves > 0)).sum(axis=1).min()
        assert record["rank"] or (record["status"], record["cost"]) == ("optimal", least)
    answers = found.counterfactuals().to_pandas()
    assert (model.predict(answers[list(table)]) != model.predict(rows)[answers.row]).all()


def test_a_model_may_list_the_classes_in_the_other_order():
    model = fitted("linear")

    def mirrored(rows):
        return pd.DataFrame(model.predict_proba(rows)[:, ::-1], columns=["yes", "no"])

    costs = [explain(x, ROWS, **KEYS).table()["cost"] for x in (model, [model, mirrored])]
    np.testing.assert_allclose(*costs)


def test_a_row_without_an_answer_is_told_its_own_class():
    rows = pd.DataFrame({"a": [0, 5, None], "b": [5, 0, 1], "c": [0, 5, 1]})
    keys = KEYS | {"features": {"ranges_from": GRID, "only": ["c"]}}
    low, high, bad = explain(load_model(fitted("linear"), None, "opposite"), rows, **keys)
    assert "predict 'yes'" in low["message"] and "predict 'no'" in high["message"]
    assert all(x["prediction"] < x["nearest_prediction"] < 0.5 for x in (low, high))
    assert (bad["status"], bad["wanted_class"]) == ("invalid_input", None)


def test_a_class_of_that_name_wins_and_other_models_are_refused():
    named = LogisticRegression().fit(GRID, np.where(LABELS == "yes", "same", "opposite"))
    answers = explain(named, ROWS, **KEYS).counterfactuals().to_pandas()[list(GRID)]
    assert set(named.predict(answers)) == {"opposite"}
    with pytest.raises(InputError, match="needs two classes, but it has 3"):
        explain(LogisticRegression().fit(GRID, np.digitize(SCORE, [1, 3])), ROWS, **KEYS)
    with pytest.raises(InputError, match="regressor"):
        explain(LinearRegression().fit(GRID, SCORE), ROWS, **KEYS)


def test_a_new_model_is_held_to_the_class_that_the_job_promised(tmp_path):
    model = fitted("linear")
    save_model(model, tmp_path / "model.onnx", example=GRID)
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "job.toml").write_text(
        'kind = "counterfactual"\nmodel = "model.onnx"\ninput = "rows.csv"\n'
        '[target]\nclass = "opposite"\n[features]\nmin = 0\nmax = 5\n'
    )
    results = optworkers.run(tmp_path / "job.toml", tmp_path / "run", workers=0)
    assert results.verify(model).share == 1
    wanted = np.where(model.predict(ROWS) == "yes", "no", "yes")
    answers = results.counterfactuals().to_pandas()[list(GRID)]
    retrained = LogisticRegression().fit(GRID, np.where(SCORE > 3.5, "yes", "no"))
    holds = results.verify(retrained).table()["holds"].to_pylist()
    assert holds == (retrained.predict(answers) == wanted).tolist()
    explain(model, ROWS, **KEYS).report(tmp_path / "page.html")
    assert "the opposite class for each row" in (tmp_path / "page.html").read_text()
