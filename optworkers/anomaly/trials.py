"""Stores every evaluated candidate, one Parquet file for each restart."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from optworkers.anomaly.fitness import Fitness
from optworkers.anomaly.precision import AveragePrecision
from optworkers.anomaly.records import TRIALS
from optworkers.anomaly.search.restart import Restart
from optworkers.engine.protocol import Preparation


def write_trials(preparation: Preparation, restarts: list[Restart]) -> None:
    for number, restart in enumerate(restarts):
        content = pa.BufferOutputStream()
        pq.write_table(_trials(restart), content, use_dictionary=["optimizer"])
        preparation.write(f"{TRIALS}/part-{number:05}.parquet", content.getvalue().to_pybytes())


def _trials(restart: Restart) -> pa.Table:
    is_labelled = not restart.space.has_tau
    generations, candidates, outcomes = restart.history()
    count, plan = len(candidates), restart.plan
    weights = restart.space.weights(candidates)
    offsets = np.arange(count + 1, dtype=np.int32) * weights.shape[1]
    names = (AveragePrecision if is_labelled else Fitness).outcome_names
    columns = {
        "optimizer": pa.repeat(plan.optimizer, count),
        "restart": np.full(count, plan.restart),
        "fold": np.full(count, plan.objective),
        "generation": generations,
        "weights": pa.ListArray.from_arrays(offsets, weights.ravel()),
        "objective": outcomes[:, 0],
        **dict(zip(names, outcomes.T, strict=True)),
    }
    if not is_labelled:
        columns |= {"flagged": columns["flagged"].astype(np.int64), "tau": candidates[:, -1]}
    return pa.table(columns)
