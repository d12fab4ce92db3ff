"""Readings in time: how many labelled incidents are found, and what `time` costs.

    python -m benchmarks.anomaly_time [READINGS]

Takes about three minutes with the default of ten million readings. 0 skips the timing.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from benchmarks.measure import SHARED_DATA, duration, print_table, ratio, run_command
from optworkers.anomaly import AnomalyDetector
from optworkers.anomaly.demo import meter_readings

FOLDER = SHARED_DATA / "anomaly" / "in-time"
APART = pd.Timedelta(hours=36)
FIRST_INCIDENTS = 40
METERS = 1000


def read(name):
    """The readings and their labelled windows, each with the columns `series` and so on."""
    windows = pd.read_csv(FOLDER / f"{name}.incidents.csv", parse_dates=["start", "end"])
    frames = pd.read_parquet(FOLDER / f"{name}.parquet"), windows
    return [frame.rename(columns={"zone": "series"}) for frame in frames]


def windows_hit(windows, stretches):
    """How many overlap one of the stretches, each a series, a start and an end."""
    hit = np.zeros(len(windows), bool)
    for series, start, end in stretches:
        hit |= (windows.series == series) & (windows.start <= end) & (windows.end >= start)
    return int(hit.sum())


def hit_by_peaks(windows, readings, detector):
    """With as many peaks as windows, which lie 36 hours apart within a series."""
    scores, peaks = -detector.score_samples(readings), []
    for _ in range(len(windows)):
        series, time = readings[["series", "timestamp"]].iloc[np.nanargmax(scores)]
        peaks.append((series, time, time))
        scores[(readings.series == series) & ((readings.timestamp - time).abs() <= APART)] = -np.inf
    return windows_hit(windows, peaks)


def both_detectors(readings):
    in_time = AnomalyDetector(time="timestamp", series="series")
    return in_time.fit(readings), AnomalyDetector().fit(readings)


def load_rows():
    detectors = both_detectors(read("load-2016")[0])
    for year in (2016, 2017):
        readings, windows = read(f"load-{year}")
        first = detectors[0].incidents(readings).to_pandas()[:FIRST_INCIDENTS]
        listed = windows_hit(windows, first[["series", "start", "end"]].itertuples(index=False))
        with_time, without = (hit_by_peaks(windows, readings, each) for each in detectors)
        yield f"Load of {year}, tuned on 2016", len(windows), with_time, without, listed


def nab_row():
    readings, windows = read("nab")
    hits = [
        [hit_by_peaks(windows[windows.series == name], its, each) for each in both_detectors(its)]
        for name, its in readings.groupby("series")
    ]
    return "NAB, each series tuned alone", len(windows), *np.sum(hits, axis=0), ""


def timing_rows(readings):
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), []
        pq.write_table(
            meter_readings(METERS, readings // METERS, seed=0), folder / "meters.parquet"
        )
        job = 'kind = "anomaly"\ninput = "meters.parquet"\nvalues = "raw"\n'
        for label, keys in (("Without", ""), ("With", 'time = "time"\nseries = "meter"\n')):
            (folder / "job.toml").write_text(job + keys)
            usage = run_command("run", folder / "job.toml", "--out", folder / label, "--workers", 0)
            seconds.append(usage.cpu_seconds)
            memory = f"{usage.peak_megabytes:,.0f} MB"
            yield f"{label} `time`", duration(seconds[-1]), ratio(seconds[-1] / seconds[0]), memory


def main(readings=10_000_000):
    if FOLDER.exists():
        header = ["Data", "Windows", "Hit with `time`", "Hit without"]
        header.append(f"Among the first {FIRST_INCIDENTS} incidents")
        print_table("Labelled windows", header, [*load_rows(), nab_row()])
    if readings:
        title = f"{readings:,} hourly readings of {METERS:,} meters"
        print_table(title, ["Job", "CPU time", "Ratio", "Peak memory"], timing_rows(readings))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
