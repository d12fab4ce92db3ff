"""Answers that could exist, proofs through formulas, and the search for relations.

python -m benchmarks.counterfactual_relations [answers] [proofs] [search] [call] [shared] [--rows N]
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PowerTransformer,
    StandardScaler,
)
from xgboost import XGBClassifier

from benchmarks.dependent_tables import TABLES, credit, independent, planted, relations_in
from benchmarks.measure import SHARED_DATA, cpu_timed, duration, print_table
from optworkers.counterfactual import explain, load_model


def scaled(*steps):
    encoder = OneHotEncoder(), make_column_selector(dtype_include="category")
    return make_pipeline(make_column_transformer(encoder, remainder=StandardScaler()), *steps)


def boosted(depth=6):
    return XGBClassifier(max_depth=depth, learning_rate=0.1, enable_categorical=True)


def declined(model, table, labels, n_rows):
    model.fit(table, labels)
    return table[model.predict_proba(table)[:, 1] < 0.5][:n_rows]


def ask(model, table, rows, at_least=0.5, **features):
    target, features = {"output": 1, "at_least": at_least}, {"ranges_from": table, **features}
    return explain(model, rows, target=target, features=features, solver={"time_limit": 1})


def answers(n_rows):
    for name, make in TABLES.items():
        data = make()
        for kind, model in ("XGBoost", boosted()), ("logistic", scaled(LogisticRegression())):
            rows, cells = declined(model, data.table, data.labels, n_rows), []
            for keeps in (False, True):
                found = ask(model, data.table, rows, keep_relations=keeps)
                frame = found.counterfactuals().to_pandas()[data.table.columns]
                frame = frame.astype(data.table.select_dtypes("category").dtypes.to_dict())
                holds = model.predict_proba(data.recomputed(frame))[:, 1] >= 0.5
                cells += [f"{(holds & data.could_exist(frame)).sum()} of {len(frame)}"]
            yield name, kind, *cells, found.summary()["statuses"].get("optimal", 0)


def proofs(n_rows, only):
    data = credit(20_000)
    ratios, raw = data.table, data.table.drop(columns=["ltv", "dti", "lti"])
    # No other feature offers an easy way out.
    alone = ratios.drop(columns=["age", "seniority", "late", "assets"])
    logarithm = FunctionTransformer(np.log1p)
    for name, table, model, at_least in (
        ("XGBoost, three ratios", ratios, boosted(), 0.5),
        ("The same, to reach 0.8", ratios, boosted(), 0.8),
        ("The same, only operands to move", alone, boosted(), 0.8),
        ("LightGBM, three ratios", ratios, LGBMClassifier(verbose=-1), 0.5),
        ("Logistic, three ratios", ratios, scaled(LogisticRegression()), 0.5),
        (
            "MLP of 32, three ratios",
            ratios,
            scaled(MLPClassifier(32, max_iter=15, random_state=0)),
            0.5,
        ),
        ("Logistic after log1p", raw, make_pipeline(logarithm, LogisticRegression()), 0.5),
        (
            "Logistic after PowerTransformer",
            raw,
            make_pipeline(PowerTransformer(), LogisticRegression()),
            0.5,
        ),
    ):
        if only in name:
            rows = declined(model, table, data.labels, n_rows)
            records = ask(model, table, rows, at_least).to_pandas()
            is_proved = records.status.isin(["optimal", "infeasible"])
            shares = (f"{each.mean():.1%}" for each in (records.cost.notna(), is_proved))
            yield name, *shares, *map(duration, records.seconds.quantile([0.5, 0.9, 0.99]))


def search():
    for n_rows, n_columns in (2_000, 100), (100_000, 100), (20_000, 1_000):
        table, expected = planted(n_rows, n_columns - 25)
        relations_in(table[:200].iloc[:, -30:])  # loads the kernel
        spent, found = cpu_timed(relations_in, table)
        seconds, found = duration(spent), set(found)
        invented = len(found - expected) + len(relations_in(independent(n_rows, n_columns, 1)))
        yield (
            f"{n_rows:,} x {n_columns:,}",
            seconds,
            f"{len(found & expected)} of {len(expected)}",
            invented,
        )


def call():
    for name, make in TABLES.items():
        data, model = make(), boosted(3)
        rows, cells = declined(model, data.table, data.labels, 30), []
        loaded = load_model(bytes(model.get_booster().save_raw("json")), output=1)
        for keeps in (False, True):
            keys = {"features": {"ranges_from": data.table, "keep_relations": keeps}}
            explain(loaded, rows, target={"at_least": 0.5}, **keys)
            call = partial(cpu_timed, explain, loaded, target={"at_least": 0.5}, **keys)
            times = [call(rows[at : at + 1])[0] for at in range(len(rows))]
            cells.append(duration(np.median(times)))
        yield name, *cells


def shared():
    for path in sorted(SHARED_DATA.glob("everyday/*/train.parquet")):
        table = pd.read_parquet(path)
        found = relations_in(
            table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
        )
        yield path.parent.name, "{:,} x {}".format(*table.shape), "; ".join(found) or "none"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "parts", nargs="*", default=["answers", "proofs", "search", "call", "shared"]
    )
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--only", default="", help="the proofs whose name has this text")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if "answers" in options.parts:
        header = ["Table", "Model", "Nothing kept", "By default", "Proved"]
        print_table("Answers that hold and could exist", header, answers(options.rows))
    if "proofs" in options.parts:
        header = ["Model", "Answered", "Proved in 1 s", "Median", "90%", "99%"]
        print_table("Proofs through formulas", header, proofs(options.rows, options.only))
    if "search" in options.parts:
        print_table("The search", ["Table", "CPU time", "Planted and found", "Invented"], search())
    if "call" in options.parts:
        print_table("A call on one row", ["Table", "Nothing kept", "By default"], call())
    if "shared" in options.parts:
        print_table("The sample tables", ["Table", "Size", "Relations"], shared())
