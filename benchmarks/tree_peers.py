"""Other ways to prove a counterfactual for XGBoost or LightGBM. They share no code with ours.

Each solves a job's first rows. Its time is the CPU time of its solves alone.
"""

import json
import subprocess
import warnings
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.special import logit

from benchmarks.counterfactual_textbook import GAP, Program, Timing, on_highs
from benchmarks.measure import cpu_timed
from benchmarks.tree_jobs import TreeJob

LIMIT = 5.0  # seconds a row; a row that is cut off counts with the time that it had
MARGIN = 1e-6


def time_highs(job: TreeJob, n_rows: int) -> Timing:
    """The textbook MILP: a share for each leaf, and a binary for each threshold."""
    nodes, seconds, costs, proved = _nodes(job), 0.0, np.full(n_rows, np.nan), 0
    for position in range(n_rows):
        program = _build(job, nodes, job.rows.iloc[[position]])
        spent, outcome = cpu_timed(on_highs, program, LIMIT)
        seconds, proved = seconds + spent, proved + outcome.proved
        if outcome.values is not None:
            costs[position] = outcome.values @ [column[2] for column in program.columns]
    return Timing(seconds / n_rows, costs, proved)


def _nodes(job: TreeJob) -> pd.DataFrame:
    """Parents come before their children. A value goes left if it is at most `threshold`."""
    table = job.booster.trees_to_dataframe()
    if "Yes" in table:
        below = np.nextafter(table["Split"].to_numpy(np.float32), -np.inf)
        table = table.assign(Split=below.astype(float))
        names = ["ID", "Tree", "Feature", "Split", "Yes", "No", "Gain"]
    else:
        names = ["node_index", "tree_index", "split_feature", "threshold"]
        names += ["left_child", "right_child", "value"]
    own = ["id", "tree", "column", "threshold", "left", "right", "value"]
    table = table[names].set_axis(own, axis=1).set_index("id")
    return table.assign(column=table["column"].str.extract(r"(\d+)$")[0].astype(float))


def _build(job: TreeJob, nodes: pd.DataFrame, row: pd.DataFrame) -> Program:
    program, goes_right, own = Program(), {}, job.encode(row)[0]
    for column, keys in enumerate(job.features.values()):
        thresholds = np.unique(nodes.loc[nodes["column"] == column, "threshold"])
        binaries = _add_feature(program, keys, job.sparsity, own[column], thresholds)
        goes_right |= {(column, at): z for at, z in zip(thresholds, binaries, strict=True)}
    shares, reached, values = defaultdict(list), {}, {}
    for node in nodes[::-1].itertuples():
        if pd.isna(node.left):
            shares[node.Index], reached[node.Index] = [program.column(0, 1)], node.value
            values[shares[node.Index][0]] = node.value
            continue
        left, right, binary = shares.pop(node.left), shares.pop(node.right), goes_right[node[2:4]]
        program.row([*left, binary], np.ones(len(left) + 1), high=1)
        program.row([*right, binary], [*np.ones(len(right)), -1], high=0)
        shares[node.Index] = left + right
        is_right = own[int(node.column)] > node.threshold
        reached[node.Index] = reached[node.right if is_right else node.left]
    for leaves in shares.values():  # only the roots are left
        program.row(leaves, np.ones(len(leaves)), 1, 1)
    base = logit(job.predict(row)[0]) - sum(reached[root] for root in shares)
    least = logit(job.settings["target"]["at_least"]) - base + MARGIN
    program.row(list(values), list(values.values()), low=least)
    return program


def _add_feature(
    program: Program, keys: dict, sparsity: float, own: float, thresholds: np.ndarray
) -> list[int]:
    """For each threshold, a binary that says whether the value is above it."""
    low = own if keys.get("immutable") or keys.get("direction") == "up" else min(keys["min"], own)
    high = own if keys.get("immutable") else max(keys["max"], own)
    after, last = np.append(-np.inf, thresholds), np.append(thresholds, np.inf)
    first = np.nextafter(after, np.inf)
    if keys.get("integer"):
        first, last = np.floor(after) + 1, np.floor(last)
    first, last = np.maximum(first, low), np.minimum(last, high)
    is_open, distance = first <= last, np.abs(np.clip(own, first, last) - own)
    costs = np.where(is_open, keys["price"] * distance + sparsity * (distance > 0), 0)
    chain = [program.column(1, 1, costs[0])]
    chain += [program.column(0, 1, rise, True) for rise in np.diff(costs)]
    for pair, can_end_here in zip(pairwise([*chain, program.column(0, 0)]), is_open, strict=True):
        program.row(pair, [1, -1], 0, np.inf if can_end_here else 0)
    return chain[1:]


def time_treecf(job: TreeJob, n_rows: int) -> Timing:
    """Its exact search, with the warm start or without, whichever is quicker."""
    timings = (_time_treecf(job, n_rows, warm_start) for warm_start in (False, True))
    return min(timings, key=lambda timing: timing.seconds_per_row)


def _time_treecf(job: TreeJob, n_rows: int, warm_start: bool) -> Timing:
    import treecf

    prefix = "Column_" if job.model.suffix == ".txt" else "f"
    features = {f"{prefix}{at}": keys for at, keys in enumerate(job.features.values())}
    rules, policies = [], {}
    for name, keys in features.items():
        rules.append(treecf.Range(name, keys["min"], keys["max"]))
        rules += [treecf.Freeze(name)] if keys.get("immutable") else []
        rules += [treecf.Monotone(name, "increase")] if keys.get("direction") == "up" else []
        policies[name] = "integer" if keys.get("integer") else "raw"
    spans = {name: 1 / keys["price"] for name, keys in features.items()}
    explainer = treecf.Explainer(job.booster, None, rules, normalizers=spans, value_policy=policies)
    target = treecf.Target.probability(op=">=", value=job.settings["target"]["at_least"])
    options = {"backend": "exact", "search": "refine", "warm_start": warm_start, "gap": GAP}
    options |= {"sparsity_weight": job.sparsity, "time_budget_s": LIMIT, "seed": 0}
    rows = job.encode(job.rows[:n_rows])
    with warnings.catch_warnings(action="ignore"):
        seconds, results = cpu_timed(
            lambda: [explainer.explain(x, target, **options) for x in rows]
        )
    costs = [
        each.distance + job.sparsity * each.n_changed if hasattr(each, "distance") else np.nan
        for each in results
    ]
    proved = sum(each.proof.startswith(("optimal", "certified")) for each in results)
    return Timing(seconds / n_rows, np.array(costs), proved)


def time_ocean(job: TreeJob, n_rows: int, python: str) -> Timing:
    """It needs another version of Python. It has no sparsity, so its costs are not compared."""
    with TemporaryDirectory() as folder:
        arrays = Path(folder, "arrays.npz")
        np.savez(arrays, rows=job.encode(job.rows[:n_rows]), train=job.encode(job.reference))
        script = Path(__file__).with_name("tree_peers_ocean.py")
        command = [python, "-I", script, job.model, arrays, str(LIMIT)]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    seconds, proved = json.loads(printed.splitlines()[-1])
    return Timing(seconds / n_rows, np.full(n_rows, np.nan), proved)
