"""Makes the run folders of one release, with what it read from them and its interface.

With that release installed: python tests/released/make.py tests/released/VERSION
The stored folders stand for users' own, so a later release never makes them again.
"""

import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import typer

FOLDER = "FOLDER"  # stands in run.json for the absolute path of the job's folder

PEOPLE = """\
kind = "counterfactual"
model = "risk.npz"
input = "people.csv"
id = "name"
keep = ["job"]
target = { at_most = 0.5 }
solver = { alternatives = 2 }
feature.debt = { min = 5, max = 10 }
feature.income = { min = 0, max = 50, integer = true, direction = "up" }
feature.job = { levels = ["clerk", "cook", "nurse"], allowed = ["clerk"] }
features = { order = ["debt", "income", "job"] }
"""
MATRIX = """\
kind = "anomaly"
input = "matrix.parquet"
values = "log_likelihood"
optimizer = "both"
restarts = 1
cma = { iterations = 4 }
ga = { population = 10, generations = 2 }
"""
LOANS = """\
kind = "counterfactual"
model = "boosted.onnx"
input = "loans.parquet"
target = { class = 1 }
features = { ranges_from = "loans.parquet" }
"""
READINGS = {
    "counterfactual": ["table", "joined", "changes", "counterfactuals"],
    "projection": ["table", "joined", "allocations", "jacobians"],
    "anomaly": ["table", "joined", "alerts", "trials"],
}


def read_whole(results):
    """All that the documented calls give, as JSON."""
    read = {"summary": results.summary()}
    for call in READINGS[read["summary"]["kind"]]:
        found = results.jacobians([0, 2]) if call == "jacobians" else getattr(results, call)()
        read[call] = found.to_pydict() if isinstance(found, pa.Table) else found.tolist()
    return json.loads(json.dumps(read, default=str))


def interface():
    """Every public name, command, option and job key, one to a line."""
    from optworkers.cli.commands import app

    lines = set()
    for name in ("optworkers", *(f"optworkers.{kind}" for kind in READINGS)):
        module = import_module(name)
        lines |= {f"import {name}.{each}" for each in module.__all__ if getattr(module, each)}
    for name, command in typer.main.get_command(app).commands.items():
        lines |= {f"command {name} {each}" for option in command.params for each in option.opts}
    for kind in READINGS:
        lines |= set(keys_of(import_module(f"optworkers.{kind}.job").JOB, f"key {kind} "))
    return sorted(lines)


def keys_of(annotation, prefix):
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        for name, field in annotation.model_fields.items():
            yield (key := prefix + (field.alias or name))
            yield from keys_of(field.annotation, f"{key}.")
    for part in get_args(annotation):
        yield from keys_of(part, prefix)


def shorten(file, rows):
    pq.write_table(pq.read_table(file).slice(0, rows), file)


def grid(folder):
    from optworkers.counterfactual.demo import write_demo

    write_demo(folder)
    shorten(folder / "rows.parquet", 4)


def people(folder):
    np.savez(
        folder / "risk.npz",
        W0=np.array([[2, 0, 0, 0, 0]], np.float32),
        b0=[-7.0],
        W1=[[0.5]],
        b1=[0.15],
        U1=[[0.2, -0.2, 0, 0.3, -0.3]],
        input_mean=[1, 5, 0, 0, 0],
        input_scale=[2, 10, 1, 1, 1],
        output_mean=-0.25,
        output_scale=2,
        negative_slope=0.01,
        sigmoid=True,
        feature_names=["debt", "income", "job=clerk", "job=cook", "job=nurse"],
        format_version=1,
    )
    rows = "Ann,6,20,clerk\nBob,5,50,nurse\nCy,9,0,cook\nDee,,10,cook\nÉva,10,45,nurse\n"
    (folder / "people.csv").write_text(f"name,debt,income,job\n{rows}", encoding="utf-8")
    (folder / "job.toml").write_text(PEOPLE)


def loans(folder):
    """Also each kind of file that `save_model` writes, with what its fitted object predicted."""
    import pandas as pd

    from optworkers.counterfactual import save_model

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"income": rng.uniform(10, 90, 120).round(1)})
    table["accounts"] = rng.integers(0, 12, len(table))
    table["open"] = rng.integers(0, table["accounts"] + 1)
    table["debt"] = np.where(rng.random(len(table)) < 0.1, np.nan, rng.uniform(0, 9, len(table)))
    table["job"] = pd.Categorical(rng.choice(["clerk", "cook", "nurse"], len(table)))
    is_good = table["income"] - 6 * table["open"] + 20 * (table["job"] == "nurse") > 40
    predictions = {}
    for name, (model, rows, predicted) in fitted_models(table, is_good.astype(int)).items():
        save_model(model, folder / name, example=rows)
        predictions[name] = predicted.tolist()
    table.to_parquet(folder / "loans.parquet")
    (folder / "predictions.json").write_text(json.dumps(predictions))
    (folder / "job.toml").write_text(LOANS)


def fitted_models(table, labels):
    """By file name: a classifier, its rows, and its probability of class 1 for each."""
    import catboost
    import lightgbm
    import xgboost
    from sklearn import compose, ensemble, impute, linear_model, neural_network, pipeline
    from sklearn import preprocessing as prep

    def after_steps(model, encoder):
        numbers = pipeline.make_pipeline(impute.SimpleImputer(), prep.StandardScaler())
        steps = compose.make_column_transformer((encoder, ["job"]), remainder=numbers)
        return pipeline.make_pipeline(steps, model), table

    trees = {"n_estimators": 5, "max_depth": 3}
    one_hot, ordinal = prep.OneHotEncoder, prep.OrdinalEncoder
    models = {
        "boosted.onnx": after_steps(xgboost.XGBClassifier(**trees), one_hot()),
        "forest.onnx": after_steps(ensemble.RandomForestClassifier(**trees), ordinal()),
        "logistic.onnx": after_steps(linear_model.LogisticRegression(), one_hot(drop="first")),
        "mlp.onnx": after_steps(neural_network.MLPClassifier((6,), solver="lbfgs"), one_hot()),
        "histogram.onnx": (ensemble.HistGradientBoostingClassifier(max_iter=5), table),
        "catboost.onnx": (
            catboost.CatBoostClassifier(5, depth=3, silent=True, allow_writing_files=False),
            table.drop(columns="job"),
        ),
        "xgboost.json": (xgboost.XGBClassifier(enable_categorical=True, **trees), table),
        "lightgbm.txt": (lightgbm.LGBMClassifier(verbose=-1, **trees), table),
    }
    return {
        name: (model.fit(rows, labels), rows, model.predict_proba(rows)[:, 1])
        for name, (model, rows) in models.items()
    }


def bikes(folder):
    from optworkers.projection.demo import write_demo

    write_demo(folder)
    shorten(folder / "proposals.parquet", 24)


def pumps(folder):
    from optworkers.anomaly.demo import write_demo

    job = write_demo(folder)
    shorten(folder / "pumps.parquet", 400)
    job.write_text(job.read_text() + "restarts = 1\ncma = { iterations = 3 }\n")


def matrix(folder):
    values = -(np.random.default_rng(0).normal(size=(3, 100)) ** 2).round(3)
    pq.write_table(pa.table(dict(zip("abc", values, strict=True))), folder / "matrix.parquet")
    (folder / "job.toml").write_text(MATRIX)


def make(release):
    import optworkers
    from optworkers.export import export

    for write_job in (grid, people, loans, bikes, pumps, matrix):
        (folder := release / write_job.__name__).mkdir(parents=True)
        write_job(folder)
        results = optworkers.run(folder / "job.toml", out=folder / "run", workers=0)
        read = read_whole(results)
        with tempfile.TemporaryDirectory() as scratch:
            export(results, f"{scratch}/flat.parquet")
            read["export"] = pq.read_table(f"{scratch}/flat.parquet").to_pydict()
        with pa.output_stream(folder / "read.json.gz") as file:
            file.write(json.dumps(read, default=str).encode())
        manifest = folder / "run/run.json"
        manifest.write_text(manifest.read_text().replace(str(folder), FOLDER))
    (release / "interface.txt").write_text("\n".join(interface()) + "\n")
    (release / "grid/model.onnx").unlink()  # large, and a finished run does not need it


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
