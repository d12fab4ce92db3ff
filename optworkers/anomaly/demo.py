"""An example job: a month of pump readings with planted faults, a few of them known."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from optworkers.jobs.schema import load_job

_JOB = """\
kind = "anomaly"
input = "pumps.parquet"
values = "raw"          # fit the models first; "log_likelihood" if the columns are that already
id = "reading"
label = "confirmed"     # 1 for the faults that were confirmed, 0 for rows checked and found sound
keep = ["fault"]        # what was planted, copied to the results so that you can compare
"""
_MODELS = {"compact": 900, "standard": 1500, "heavy": 2400}  # and their usual speed


def write_demo(folder: Path) -> Path:
    pq.write_table(pump_readings(rows=12_000, seed=7), folder / "pumps.parquet")
    (job := folder / "job.toml").write_text(_JOB)
    return job


def variations(folder: Path) -> Iterator[dict[str, Any]]:
    """The example with a short search, for each objective and as readings in time."""
    job = load_job(write_demo(folder)).model_dump() | {"restarts": 1, "cma": {"iterations": 2}}
    yield job
    yield job | {"label": None, "ignore": ["confirmed"]}
    yield job | {"time": "time", "series": "model", "keep": []}


def pump_readings(rows: int, seed: int) -> pa.Table:
    """3% of the rows are faults, and one row in four has been inspected."""
    random = np.random.default_rng(seed)
    model = random.choice(len(_MODELS), rows, p=[0.3, 0.5, 0.2])
    load = random.normal(1, 0.12, rows)
    readings = {
        "speed": np.array(list(_MODELS.values()))[model] * random.normal(1, 0.03, rows),
        "flow": 40 * load + random.normal(0, 1, rows),
        "pressure": 6 * load + random.normal(0, 0.15, rows),
        "current": 12 * load + random.normal(0, 0.4, rows),
        "bearing_temperature": 35 + 25 * load + random.normal(0, 2, rows),
        "vibration": random.gamma(16, 0.15, rows),
        "humidity": 45 + 6 * random.standard_t(3, rows).clip(-7, 9),  # wild, but harmless
        "supply_voltage": 400 + 3 * random.standard_t(3, rows),  # likewise
    }
    fault = random.choice(["", "leak", "worn bearing", "slip"], rows, p=[0.97, 0.01, 0.01, 0.01])
    readings["pressure"] -= 1.1 * (fault == "leak")
    readings["vibration"] += 2.2 * (fault == "worn bearing")
    readings["bearing_temperature"] += 8 * (fault == "worn bearing")
    readings["speed"] *= 1 - 0.17 * (fault == "slip")
    inspected = random.random(rows) < 0.25
    return pa.table(
        {
            "reading": np.arange(rows) + 100_000,
            "time": np.datetime64("2025-03-01T00:00:00") + 216 * np.arange(rows),
            "model": np.array(list(_MODELS))[model],
            **{name: values.round(2) for name, values in readings.items()},
            "confirmed": pa.array((fault != "").astype(np.int8), mask=~inspected),
            "fault": pa.array(fault, mask=fault == ""),
        }
    )


def meter_readings(meters: int, hours: int, seed: int) -> pa.Table:
    """Hourly loads from 6 January 2025, with a daily cycle and shared weather, and no faults."""
    random, hour = np.random.default_rng(seed), np.arange(hours)
    size, phase = random.lognormal(4, 1, (meters, 1)), random.normal(0, 0.5, (meters, 1))
    weather = 0.05 * np.sin(hour / 17) + 0.05 * np.sin(hour / 59)
    shape = 1 + 0.3 * np.sin(2 * np.pi * hour / 24 + phase) + weather
    loads = size * (shape + random.normal(0, 0.02, shape.shape))
    names = pa.array([f"m{number}" for number in range(meters)])
    return pa.table(
        {
            "meter": names.take(np.arange(meters).repeat(hours)),
            "time": np.tile(np.datetime64("2025-01-06", "us") + hour.astype("m8[h]"), meters),
            "kw": loads.ravel().round(3),
        }
    )
