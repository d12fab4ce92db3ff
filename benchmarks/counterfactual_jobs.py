"""Counterfactual jobs for the benchmarks, and an independent check of their answers."""

import json
import tomllib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import pandas as pd

from benchmarks.measure import SHARED_DATA, Usage, run_command


class Run(NamedTuple):
    records: pd.DataFrame
    usage: Usage

    @property
    def best(self) -> pd.DataFrame:
        return self.records[self.records["rank"] == 0].set_index("row")

    @property
    def seconds_per_row(self) -> float:
        return self.usage.cpu_seconds / len(self.best)


@dataclass(frozen=True, eq=False)
class Job:
    """`settings` are a job file's tables. Bounds that it does not give are those of `reference`."""

    model: Path
    rows: pd.DataFrame
    reference: pd.DataFrame
    settings: dict[str, Any]

    @classmethod
    def sample(cls, name: str) -> "Job":
        path = SHARED_DATA / "counterfactual" / f"{name}.toml"
        keys = tomllib.loads(path.read_text())
        rows = pd.read_parquet(path.with_name(keys["input"])).drop(columns=keys["id"])
        order = keys["features"]["order"]
        rows = rows[order] if isinstance(order, list) else rows
        settings = {key: value for key, value in keys.items() if isinstance(value, dict)}
        settings["features"] = {k: v for k, v in keys["features"].items() if k in ("min", "max")}
        return cls(path.with_name(keys["model"]), rows, rows, settings)

    def with_rows(self, count: int) -> "Job":
        """The first rows, repeated if there are too few."""
        chosen = self.rows.iloc[np.arange(count) % len(self.rows)]
        return replace(self, rows=chosen.reset_index(drop=True))

    def with_settings(self, **tables: Any) -> "Job":
        return replace(self, settings=self.settings | tables)

    @cached_property
    def features(self) -> dict[str, dict[str, Any]]:
        """Each feature's keys, with `min`, `max` and `price` filled in."""
        features = {}
        for name in self.rows:
            keys = self.settings.get("features", {}) | self.settings.get("feature", {}).get(
                name, {}
            )
            keys["price"] = keys.get("weight", 1.0)
            if "levels" not in keys:
                least, most = float(self.reference[name].min()), float(self.reference[name].max())
                keys = {"min": least, "max": most} | keys
                is_observed = "min" not in self.settings.get("features", {})
                span = most - least if is_observed else keys["max"] - keys["min"]
                keys |= {"price": keys["price"] / span} if span else {"immutable": True}
            features[name] = keys
        return features

    @property
    def sparsity(self) -> float:
        return self.settings["cost"]["sparsity"]

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        columns = [
            np.equal.outer(rows[name].to_numpy(object), keys["levels"])
            if "levels" in keys
            else rows[name].to_numpy(float)
            for name, keys in self.features.items()
        ]
        return np.column_stack(columns).astype(float)

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(self.model, options)

    def predict(self, rows: pd.DataFrame) -> np.ndarray:
        feed = {self._session.get_inputs()[0].name: self.encode(rows).astype(np.float32)}
        return self._session.run(None, feed)[0].ravel().astype(float)

    def band(self, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        target = self.settings["target"]
        origin = self.predict(rows) if target.get("relative") else np.zeros(len(rows))
        if "value" in target:
            origin += target["value"]
            return origin - target["tolerance"], origin + target["tolerance"]
        return origin + target.get("at_least", -np.inf), origin + target.get("at_most", np.inf)

    def cost(self, rows: pd.DataFrame, answers: pd.DataFrame) -> np.ndarray:
        total = np.zeros(len(rows))
        for name, keys in self.features.items():
            before, after = rows[name].to_numpy(), answers[name].to_numpy()
            distance = before != after if "levels" in keys else np.abs(after - before)
            total += keys["price"] * distance + self.sparsity * (before != after)
        return total

    def reaches_target(self, rows: pd.DataFrame, answers: pd.DataFrame) -> np.ndarray:
        (lower, upper), achieved = self.band(rows), self.predict(answers)
        return (lower <= achieved) & (achieved <= upper)

    def obeys_rules(self, rows: pd.DataFrame, answers: pd.DataFrame) -> np.ndarray:
        changed = rows.to_numpy() != answers.to_numpy()
        obeys = changed.sum(axis=1) <= self.settings["cost"].get("max_changes", np.inf)
        for (name, keys), has_changed in zip(self.features.items(), changed.T, strict=True):
            before, after = rows[name].to_numpy(), answers[name].to_numpy()
            allowed = np.full(len(rows), not keys.get("immutable"))
            if "levels" not in keys:
                allowed &= (keys["min"] <= after) & (after <= keys["max"])
                allowed &= keys.get("direction") != np.where(after > before, "down", "up")
                allowed &= (after == np.round(after)) | (not keys.get("integer"))
            obeys &= allowed | ~has_changed
        for rule in self.settings.get("constraint", []):
            total = sum(factor * answers[name].to_numpy() for name, factor in rule["terms"].items())
            obeys &= (rule.get("at_least", -np.inf) - 1e-8 <= total) & (
                total <= rule.get("at_most", np.inf) + 1e-8
            )
        return obeys

    def count_invalid(self, records: pd.DataFrame) -> int:
        """How many answers miss the target in onnxruntime, break a rule or misstate their cost."""
        records = records[records["cost"].notna()]
        if records.empty:
            return 0
        rows = self.rows.iloc[records["row"]].reset_index(drop=True)
        columns = {
            name: rows[name].to_numpy(object if "levels" in keys else float, copy=True)
            for name, keys in self.features.items()
        }
        for position, changes in enumerate(records["changes"]):
            for change in changes:
                columns[change["feature"]][position] = change["after_level"] or change["after"]
        answers = pd.DataFrame(columns)
        valid = self.reaches_target(rows, answers) & self.obeys_rules(rows, answers)
        return int((~(valid & np.isclose(self.cost(rows, answers), records["cost"]))).sum())

    def feature_table(self, reference: Any) -> dict[str, Any]:
        bounds = self.settings.get("features") or {"ranges_from": reference}
        # The peers know of no relations.
        return {"order": list(self.rows), "keep_relations": False, **bounds}

    def run(self, *options: object) -> Run:
        """Through the command line: start-up, reading and writing are all timed."""
        with TemporaryDirectory() as name:
            folder = Path(name)
            self.rows.to_parquet(folder / "rows.parquet", row_group_size=len(self.rows))
            self.reference.to_parquet(folder / "reference.parquet")
            keys = {"kind": "counterfactual", "model": str(self.model), "input": "rows.parquet"}
            keys |= self.settings | {"features": self.feature_table("reference.parquet")}
            lines = [f"{key} = {_toml(value)}\n" for key, value in keys.items()]
            (folder / "job.toml").write_text("".join(lines))
            usage = run_command("run", folder / "job.toml", "--out", folder / "out", *options)
            records = pd.read_parquet(folder / "out" / "results")
        return Run(records.sort_values(["row", "rank"], ignore_index=True), usage)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def statuses(records: pd.DataFrame) -> str:
    counts = records.loc[records["rank"] == 0, "status"].value_counts()
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())
