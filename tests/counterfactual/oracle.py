"""Checks a job's answers with onnxruntime and pandas alone, reading the job file itself."""

import tomllib

import numpy as np
import onnxruntime
import pandas as pd
from pytest import approx


def check_answers(job_file, records):
    """Each answer meets the target at the model's own precision and every rule, at its cost."""
    job, folder = tomllib.loads(job_file.read_text()), job_file.parent
    rows = pd.read_parquet(folder / job["input"]).drop(columns=job["id"])
    order = job["features"]["order"]
    rows = rows if isinstance(order, str) else rows[order]
    ranges = job["features"].get("ranges_from")
    ranges = pd.read_parquet(folder / ranges).describe().to_dict() if ranges else {}

    answered = [record for record in records if record["changes"] is not None]
    before = rows.iloc[[record["row"] for record in answered]]
    answers = before.to_dict("records")
    for record, answer in zip(answered, answers, strict=True):
        cost = sum(make_change(answer, change, job, ranges) for change in record["changes"])
        assert record["cost"] == approx(cost)
        assert record["lower_bound"] <= record["cost"]
        assert (
            record["n_changes"] == len(record["changes"]) <= job["cost"].get("max_changes", np.inf)
        )

    session = onnxruntime.InferenceSession(folder / job["model"])
    outputs = predict(session, pd.DataFrame(answers), job)
    assert [record["achieved"] for record in answered] == approx(outputs, rel=1e-4, abs=1e-4)
    target = job["target"]
    if target.get("relative"):
        outputs -= predict(session, before, job)
    assert (outputs >= target.get("at_least", -np.inf)).all()
    assert (outputs <= target.get("at_most", np.inf)).all()
    assert (np.abs(outputs - target.get("value", 0)) <= target.get("tolerance", np.inf)).all()


def make_change(row, change, job, ranges):
    """Apply one change if the rules allow it, and return its cost."""
    name = change["feature"]
    rules = job["features"] | job.get("feature", {}).get(name, {})
    assert not rules.get("immutable")
    if "levels" in rules:
        assert row[name] == change["before_level"] != change["after_level"]
        row[name], distance = change["after_level"], 1
    else:
        before, after = change["before"], change["after"]
        seen = ranges.get(name, rules)
        assert row[name] == before != after
        assert rules.get("min", min(seen["min"], before)) <= after
        assert after <= rules.get("max", max(seen["max"], before))
        assert not rules.get("integer") or after == round(after)
        assert rules.get("direction") != ("down" if after > before else "up")
        row[name], distance = after, abs(after - before) / (seen["max"] - seen["min"])
    return rules.get("weight", 1) * distance + job["cost"]["sparsity"]


def predict(session, rows, job):
    columns = []
    for name in rows:
        if levels := job.get("feature", {}).get(name, {}).get("levels"):
            assert rows[name].isin(levels).all()
            columns += [rows[name] == level for level in levels]
        else:
            columns.append(rows[name])
    inputs = {session.get_inputs()[0].name: np.column_stack(columns).astype(np.float32)}
    return session.run(None, inputs)[0].ravel().astype(np.float64)
