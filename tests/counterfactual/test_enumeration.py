"""Random jobs on fitted models, against every point of a grid and each model's own predict."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from pytest import approx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

from optworkers.counterfactual import explain

MODELS = {
    "lightgbm": lambda: LGBMRegressor(n_estimators=8, min_child_samples=3, verbose=-1, n_jobs=1),
    "xgboost": lambda: XGBRegressor(n_estimators=8, max_depth=3, n_jobs=1),
    "tree": lambda: make_pipeline(StandardScaler(), DecisionTreeRegressor(random_state=0)),
    "forest": lambda: ExtraTreesRegressor(4, max_depth=4, random_state=0),
    "linear": lambda: make_pipeline(StandardScaler(), Ridge()),
    "scorecard": lambda: make_pipeline(
        make_column_transformer(
            (KBinsDiscretizer(4, strategy="uniform"), ["a", "b"]), (StandardScaler(), ["b", "c"])
        ),
        Ridge(),
    ),
    "network": lambda: make_pipeline(
        StandardScaler(), MLPRegressor(hidden_layer_sizes=(5, 4), max_iter=20, random_state=0)
    ),
}
NAMES, N_VALUES = ["a", "b", "c"], 9
ROOM = 1e-3  # more than any safety margin


def random_feature(rng):
    """Its keys and its grid. Models see every other value, so thresholds lie on those between."""
    step, first = float(rng.choice([0.1, 0.1, 0.3, 0.01, 1, 1e-7])), rng.choice([-4, 0, 13])
    grid = np.round(step * (first + np.arange(N_VALUES)), 9)
    keys = {"step": step, "scale": step, "min": grid[rng.integers(2)], "max": grid[-1]}
    options = {
        "weight_up": 3 * rng.random(),
        "weight_down": 0.1,
        "fixed_cost": rng.integers(3),
        "max_down": round(3 * step, 9),
        "missing": [rng.choice(grid)],
    }
    return keys | {key: value for key, value in options.items() if rng.random() < 0.3}, grid


def costs_from(row, points, keys):
    """Of each point; infinite where a rule bars it."""
    costs, steps = np.zeros(len(points)), []
    for before, after, own in zip(row, points.T, keys["feature"].values(), strict=True):
        steps.append(moved := np.rint((after - before) / own["step"]))
        rate = np.where(moved > 0, own.get("weight_up", 1), own.get("weight_down", 1))
        cost = own.get("fixed_cost", keys["cost"]["sparsity"]) + rate * abs(moved)
        codes, most_down = own.get("missing", []), own.get("max_down", np.inf) / own["step"]
        is_barred = (after < min(own["min"], before)) | (-moved > most_down + 0.5)
        is_barred |= np.isin(after, codes) | (before in codes)
        costs += np.where(moved == 0, 0, np.where(is_barred, np.inf, cost))
    costs[np.count_nonzero(steps, axis=0) > keys["cost"]["max_changes"]] = np.inf
    if keys["constraint"]:
        costs[steps[0] < steps[1]] = np.inf
    return costs


def random_job(rng, kind):
    features, grids = zip(*(random_feature(rng) for _ in NAMES), strict=True)
    places = 2 * rng.integers((N_VALUES + 1) // 2, size=(80, len(NAMES)))
    train = pd.DataFrame(np.take_along_axis(np.transpose(grids), places, 0), columns=NAMES)
    outputs = np.sin(places @ rng.normal(size=len(NAMES)) / 2) + (places[:, 0] - places[:, 1]) / 4
    model = MODELS[kind]().fit(train, outputs)
    terms = {"a": 1 / features[0]["step"], "b": -1 / features[1]["step"]}
    keys = {
        "target": {"at_least": np.quantile(model.predict(train), 0.75) + 2 * ROOM},
        "cost": {"sparsity": rng.choice([0, 0.5]), "max_changes": int(rng.integers(1, 4))},
        "feature": dict(zip(NAMES, features, strict=True)),
        "constraint": [{"terms": terms, "on": "change", "at_least": -0.5}] * rng.integers(2),
    }
    return model, keys, pd.DataFrame(product(*grids), columns=NAMES)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", MODELS)
def test_statuses_costs_and_bounds_are_true(kind):
    n_optimal = 0
    for seed in range(12 if kind == "lightgbm" else 4):
        rng = np.random.default_rng([seed, len(kind)])
        model, keys, points = random_job(rng, kind)
        rows, goal = points.sample(10, random_state=seed), keys["target"]["at_least"]
        meets = model.predict(points) >= goal + ROOM
        for row, record in zip(rows.to_numpy(), explain(model, rows, **keys), strict=True):
            costs, status = costs_from(row, points.to_numpy(), keys), record["status"]
            least = costs[meets].min(initial=np.inf)
            assert record["stop"] in ("finished", "on_threshold"), (seed, record)
            assert (record["lower_bound"] or 0) <= least * (1 + 1e-9), (seed, record)
            if record["changes"] is None:
                assert least == np.inf or record["stop"] == "on_threshold", (seed, record)
                continue
            changes = {change["feature"]: change["after"] for change in record["changes"]}
            answer = pd.DataFrame([row], columns=NAMES).assign(**changes)
            single = answer.assign(**{name: float(np.float32(x)) for name, x in changes.items()})
            assert model.predict(pd.concat([answer, single])).min() >= goal, (seed, record)
            assert costs[(points == answer.iloc[0]).all(axis=1)] == approx([record["cost"]])
            assert status == "feasible" or record["cost"] <= least * (1 + 2e-4), (seed, record)
            n_optimal += status == "optimal"
    assert n_optimal > 5
