"""The everyday jobs on tree ensembles, with each model's own library as the judge of answers."""

import tomllib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import xgboost

import optworkers
from benchmarks.counterfactual_jobs import Job
from benchmarks.measure import SHARED_DATA
from optworkers.export import export

EVERYDAY = SHARED_DATA / "everyday"
TABLES = ("credit", "german", "magic", "spambase")
MODELS = ("xgboost", "lightgbm", "forest")


@dataclass(frozen=True, eq=False)
class TreeJob(Job):
    @classmethod
    def sample(cls, name: str) -> "TreeJob":
        path = EVERYDAY / f"{name}.toml"
        keys = tomllib.loads(path.read_text())
        rows, train = (
            pd.read_parquet(path.with_name(file))[keys["features"]["order"]]
            for file in (keys["input"], "train.parquet")
        )
        settings = {"target": keys["target"], "feature": keys.get("feature", {})}
        return cls(
            path.with_name(keys["model"]), rows, train, settings | {"cost": {"sparsity": 0.1}}
        )

    def feature_table(self, reference: Any) -> dict[str, Any]:
        """The expected answers and the peers keep no relations."""
        return super().feature_table(reference) | {"keep_relations": False}

    @cached_property
    def booster(self) -> Any:
        if self.model.suffix == ".txt":
            return lightgbm.Booster(model_file=self.model)
        return xgboost.Booster(model_file=self.model)

    def run_and_export(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The records, and each answer as pandas reads it from the CSV export."""
        with TemporaryDirectory() as name:
            folder, answers = Path(name), self.rows.copy()
            self.rows.to_parquet(folder / "rows.parquet")
            self.reference.to_parquet(folder / "train.parquet")
            keys = {"kind": "counterfactual", "model": self.model, "input": folder / "rows.parquet"}
            keys |= self.settings | {"features": self.feature_table(folder / "train.parquet")}
            results = optworkers.run(keys, folder / "run", workers=0)
            export(results, folder / "flat.csv")
            flat = pd.read_csv(folder / "flat.csv")
            for feature in answers:
                if (after := flat.get(f"{feature}_after")) is not None:
                    answers[feature] = np.where(after.isna(), answers[feature], after)
            return results.table().to_pandas(), answers

    def predict(self, rows: pd.DataFrame) -> np.ndarray:
        """The probability of class 1: the lesser of those for float32 and float64 inputs."""
        singles, doubles = self.encode(rows).astype(np.float32), self.encode(rows)
        if self.model.suffix == ".onnx":
            inputs = self._session.get_inputs()
            blocks = np.hsplit(singles if "float" in inputs[0].type else doubles, len(inputs))
            feed = {each.name: block for each, block in zip(inputs, blocks, strict=True)}
            return np.array([each[1] for each in self._session.run(None, feed)[-1]], float)
        predict = getattr(self.booster, "inplace_predict", self.booster.predict)
        return np.minimum(predict(singles), predict(doubles))
