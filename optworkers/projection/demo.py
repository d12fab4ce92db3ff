"""An example job: share a city's bikes among its stations, hour by hour."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from optworkers.jobs.schema import load_job

HOURS = 2_000
DOCKS = {
    "harbour": {"ferry": 40, "fish_market": 16, "lighthouse": 12, "marina": 20},
    "centre": {"main_station": 60, "town_hall": 24, "theatre": 18, "library": 18, "arcade": 14},
    "campus": {"lecture_halls": 36, "dormitories": 30, "stadium": 24},
    "hills": {"observatory": 10, "vineyard": 12, "hospital": 22},
}
DISTRICT_RANGES = {"harbour": (30, 70), "centre": (60, 110), "campus": (30, 75), "hills": (20, 36)}

JOB_FILE = """\
# Each row proposes a number of bikes for every station. The answer is a plan near to it that
# places the whole fleet, in whole bikes, within the limits of stations and districts.
kind = "projection"
input = "proposals.parquet"
id = "hour"
keep = ["period"]

tree = "tree.json"
total = "fleet"     # a column: some bikes are always in the workshop
method = "joint"    # the nearest plan overall; "greedy" shares out district by district
round = true
"""


def write_demo(folder: Path) -> Path:
    (folder / "tree.json").write_text(json.dumps(_city(), indent=2) + "\n")
    pq.write_table(_proposals(), folder / "proposals.parquet")
    (folder / "job.toml").write_text(JOB_FILE)
    return folder / "job.toml"


def variations(folder: Path) -> Iterator[dict[str, Any]]:
    """The example, under each setting that has kernels of its own."""
    job = load_job(write_demo(folder)).model_dump()
    yield job
    yield job | {"method": "greedy", "round": False, "jacobian": "dense"}
    yield job | {"weights": "proportional", "jacobian": "dense"}


def _city() -> dict[str, Any]:
    districts = [
        {
            "name": district,
            "min": least,
            "max": most,
            "children": [
                {"name": station, "min": 2, "max": docks}
                for station, docks in DOCKS[district].items()
            ],
        }
        for district, (least, most) in DISTRICT_RANGES.items()
    ]
    return {"name": "city", "children": districts}


def _proposals() -> pa.Table:
    """Noisy demand, which peaks in each district at its own time of day."""
    random = np.random.default_rng(0)
    hours = np.arange(HOURS)
    columns = {
        "hour": hours,
        "period": np.array(["night", "morning", "afternoon", "evening"])[hours % 24 // 6],
        "fleet": random.integers(200, 231, HOURS),
    }
    for peak, stations in zip((8, 13, 17, 23), DOCKS.values(), strict=True):
        busy = 0.6 + 0.25 * np.cos((hours - peak) * np.pi / 12)
        for station, docks in stations.items():
            columns[station] = np.round(docks * busy * random.lognormal(0, 0.25, HOURS), 2)
    return pa.table(columns)
