"""Counterfactuals for tree ensembles, beside a MILP on HiGHS, treecf and OCEAN.

    python -m benchmarks.counterfactual_trees [SECTION ...] [--only WORD ...] [--ocean PYTHON]

All times are CPU times. OCEAN needs Python 3.12: give the interpreter that has `oceanpy`.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from xgboost import XGBClassifier

from benchmarks.counterfactual_jobs import statuses
from benchmarks.counterfactual_textbook import excess_cost
from benchmarks.measure import SHARED_DATA, duration, net_cpu_seconds, print_table, ratio
from benchmarks.tree_jobs import EVERYDAY, MODELS, TABLES, TreeJob
from benchmarks.tree_peers import time_highs, time_ocean, time_treecf
from optworkers.counterfactual import explain, load_model, save_model

Options = argparse.Namespace
Rows = Iterator[list[object]]

PEER_ROWS = 20
IN_PROCESS = ("--workers", 0)
PROVED = ("optimal", "satisfied", "infeasible")


def chosen(options: Options, *parts: tuple[str, ...]) -> list[str]:
    names = map("/".join, product(*parts))
    return [name for name in names if any(word in name for word in options.only)]


def answers(options: Options) -> Rows:
    yield ["Job", "Statuses", "Invalid", "Invalid after the CSV export", "Cost against expected"]
    for name in chosen(options, TABLES, MODELS):
        job, expected = TreeJob.sample(name), EVERYDAY / f"{name}.expected.csv"
        records, exported = job.run_and_export()
        difference = ""
        if expected.exists():
            costs = pd.read_csv(expected)["cost"]
            shares = records["cost"][: len(costs)] / costs - 1
            difference = f"{shares.min():+.3%} to {shares.max():+.3%}"
        missed = (~job.reaches_target(job.rows, exported))[records["cost"].notna()].sum()
        yield [name, statuses(records), job.count_invalid(records), missed, difference]


def speed(options: Options) -> Rows:
    """Ours is a whole `optworkers run`, with start-up, on the job's rows repeated."""
    yield [
        "Job",
        "Rows",
        "Per row",
        "Peer",
        "Its rows proved",
        "Per row",
        "Ratio",
        "Our excess cost",
    ]
    for name in chosen(options, ("credit", "magic", "spambase"), ("xgboost", "lightgbm")):
        job = TreeJob.sample(name)
        run = job.with_rows(options.rows).run(*IN_PROCESS)
        ours, costs = run.usage.cpu_seconds / options.rows, run.best["cost"].to_numpy()
        peers: dict[str, Callable] = {"treecf": time_treecf} if find_spec("treecf") else {}
        peers["HiGHS"] = time_highs
        if options.ocean and name.endswith("xgboost"):
            peers["OCEAN"] = partial(time_ocean, python=options.ocean)
        for peer in filter(options.peers.__contains__, peers):
            theirs = peers[peer](job, PEER_ROWS)
            cells = [peer, f"{theirs.proved} of {PEER_ROWS}", duration(theirs.seconds_per_row)]
            cells += [
                "at least " * (theirs.proved < PEER_ROWS) + ratio(theirs.seconds_per_row / ours),
                excess_cost(costs[:PEER_ROWS], theirs.costs),
            ]
            yield [name, f"{options.rows:,}", duration(ours), *cells]


def timed(job: TreeJob, models: list[Path] | None = None) -> tuple[float, pd.DataFrame]:
    """The time of a row through `explain`, less that of setting up, and the records."""
    loaded = [load_model(path, output=1) for path in models or [job.model]]
    target = {"at_least": job.settings["target"]["at_least"]}
    keys = job.settings | {"target": target, "features": job.feature_table(job.reference)}
    seconds, found = net_cpu_seconds(partial(explain, loaded, **keys), job.rows)
    return seconds / len(job.rows), found.to_pandas()


def outcome(seconds: float, records: pd.DataFrame) -> str:
    return f"{duration(seconds)}, {records['status'].isin(PROVED).sum()} of {len(records)}"


def harder(options: Options) -> Rows:
    """Each cell has the time of a row, and the rows proved within the default limit."""
    variants: dict[str, dict[str, Any]] = {
        "As it is": {},
        "Target 0.8": {"target": {"at_least": 0.8}},
        "Sparsity 0": {"cost": {"sparsity": 0}},
        'Scale "mad"': {"cost": {"scale": "mad"}},
    }
    yield ["Job", *variants]
    for name in chosen(options, TABLES, MODELS):
        job = TreeJob.sample(name)
        job = replace(job, rows=job.rows[: options.rows])
        yield [name, *(outcome(*timed(job.with_settings(**keys))) for keys in variants.values())]


def with_rules(job: TreeJob, limited: slice) -> TreeJob:
    """Numbers get a round step, some get limits of 20%, and two must rise together."""
    feature = {name: dict(job.settings["feature"].get(name, {})) for name in job.rows}
    numbers = [name for name, keys in feature.items() if not {"levels", "immutable"} & set(keys)]
    spans = job.reference[numbers].max() - job.reference[numbers].min()
    for name, step in (10 ** np.floor(np.log10(spans / 100))).items():
        if step > 1 or not feature[name].get("integer"):
            feature[name]["step"] = step
    for name in numbers[limited]:
        sides = ["max_up"] if feature[name].get("direction") else ["max_up", "max_down"]
        feature[name] |= dict.fromkeys(sides, "20%")
    terms = {numbers[1]: 1 / spans.iloc[1], numbers[3]: -1 / spans.iloc[3]}
    return job.with_settings(
        feature=feature, constraint=[{"on": "change", "terms": terms, "at_least": 0}]
    )


def rules(options: Options) -> Rows:
    """Steps, one constraint on changes, and limits of 20% on every other number or on all."""
    yield ["Job", "Plain", "Half limited", "Ratio", "All limited", "Ratio", "Infeasible"]
    for name in chosen(options, TABLES, MODELS):
        job = TreeJob.sample(name)
        job = replace(job, rows=job.rows[: options.rows])
        plain = timed(job)
        cells = [name, outcome(*plain)]
        for limited in (slice(None, None, 2), slice(None)):
            seconds, records = timed(with_rules(job, limited))
            cells += [outcome(seconds, records), ratio(seconds / plain[0])]
        yield [*cells, (records["status"] == "infeasible").sum()]


def together(options: Options) -> Rows:
    """Five LightGBM models on bootstrap samples. One model's time is the mean of the five."""
    yield ["Table", "One model", "Five together", "Ratio"]
    for table in chosen(options, TABLES):
        job = TreeJob.sample(f"{table}/lightgbm")
        job, inputs = replace(job, rows=job.rows[: options.rows]), job.encode(job.reference)
        labels, paths = _labels(table), [options.folder / f"{seed}.txt" for seed in range(5)]
        for seed, path in enumerate(paths):
            sample = np.random.default_rng(seed).integers(len(labels), size=len(labels))
            fitted = LGBMClassifier(verbose=-1, n_jobs=1).fit(inputs[sample], labels[sample])
            fitted.booster_.save_model(path)
        one, five = np.mean([timed(job, [path])[0] for path in paths]), timed(job, paths)
        yield [table, duration(one), outcome(*five), ratio(five[0] / one)]


def large(options: Options) -> Rows:
    """Through `optworkers run`, on rows that each model declines."""
    yield ["Model", "Nodes", "Statuses", "Invalid", "Slowest row", "Whole run", "Peak memory"]
    kinds = {
        "1,000 trees of depth 8": XGBClassifier(n_estimators=1000, max_depth=8, learning_rate=0.05),
        "unpruned forest": RandomForestClassifier(random_state=0),
        "default XGBoost": XGBClassifier(),
    }
    names = chosen(options, ("credit", "magic", "spambase"), tuple(kinds)[:2])
    for name in names + chosen(options, ("200 features",), tuple(kinds)[1:]):
        table, kind = name.split("/")
        job, labels = (
            _wide_job()
            if table == "200 features"
            else (TreeJob.sample(f"{table}/xgboost"), _labels(table))
        )
        fitted = kinds[kind].set_params(n_jobs=1).fit(job.encode(job.reference), labels)
        job = replace(job, model=options.folder / ("a.onnx" if "forest" in kind else "a.json"))
        save_model(fitted, job.model)
        job = replace(job, rows=job.rows[job.predict(job.rows) < 0.5][: options.rows])
        run = job.run(*IN_PROCESS)
        n_nodes = len(load_model(job.model, output=1).structure.terms.trees.splits.left)
        cells = [statuses(run.records), job.count_invalid(run.records)]
        times = map(duration, (run.records["seconds"].max(), run.usage.cpu_seconds))
        yield [name, f"{n_nodes:,}", *cells, *times, f"{run.usage.peak_megabytes:,.0f} MB"]


def _labels(table: str) -> np.ndarray:
    return pd.read_parquet(EVERYDAY / table / "train.parquet")["label"].to_numpy()


def _wide_job() -> tuple[TreeJob, np.ndarray]:
    inputs, labels = make_classification(
        3400, 200, n_informative=30, n_redundant=30, random_state=0
    )
    table = pd.DataFrame(inputs).add_prefix("x")
    settings = {"target": {"output": 1, "at_least": 0.5}, "cost": {"sparsity": 0.1}}
    return TreeJob(Path(), table[3000:], table[:3000], settings), labels[:3000]


SECTIONS = {each.__name__: each for each in (answers, speed, harder, rules, together, large)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--only", nargs="+", default=[""], help="jobs with one of these words")
    parser.add_argument("--rows", type=int, default=50_000, help="only `speed` repeats rows")
    parser.add_argument("--peers", nargs="+", default=["treecf", "HiGHS", "OCEAN"])
    parser.add_argument("--ocean", metavar="PYTHON")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    if not SHARED_DATA.is_dir():
        print("Skipped: set OPTWORKERS_DATA to the folder of sample data.")
        return
    timed(TreeJob.sample("german/xgboost"))  # compiles the kernels
    with TemporaryDirectory() as folder:
        options.folder = Path(folder)
        for name in options.sections or SECTIONS:
            rows = SECTIONS[name](options)
            print_table(name.capitalize(), list(map(str, next(rows))), rows)


if __name__ == "__main__":
    main()
