"""A kind of job without numba, whose rows can sleep, wait, raise or crash.

`python -m tests.engine.toy` is the command line with this kind added.
"""

import json
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import optworkers
from optworkers.cli.commands import main
from optworkers.engine.protocol import Answers, Workload
from optworkers.io.tables import ColumnType
from optworkers.jobs.schema import Job

SCHEMA = pa.schema({"rank": pa.int32(), "value": pa.float64(), "pid": pa.int64()})
RECORDS = pa.schema([("status", pa.string()), ("message", pa.string()), *SCHEMA])


class ToyJob(Job):
    """Multiplies `x` by `factor`.

    The column `act` may hold `raise`, `crash`, `hard`, `hang` (until the file `mended` exists) or
    `meet` (wait for a second worker).
    """

    factor: float = 2.0
    answers: int = 1
    part_rows: int = 16
    actors: bool = True
    threads: bool = False
    prepare: int = 0  # how many numbers to square on workers first
    switches: str = ""  # files in this folder change how rows behave; by default, the input's


class ToySolver:
    def __init__(self, job):
        self.job = job
        self.switches = Path(job.switches or Path(job.input).parent)
        self.weights = np.ones(4)

    def warm_up(self):
        assert self.weights.flags.writeable, "kernels would be compiled again for this worker"

    def solve(self, rows, seconds):
        deadline = time.monotonic() + seconds
        records, positions = [], []
        for position, row in enumerate(rows.to_pylist()):
            if position and time.monotonic() > deadline:
                break
            status = self.act(row)
            for rank in range(self.job.answers):
                value = row["x"] * self.job.factor + rank
                records.append({"status": status, "rank": rank, "value": value, "pid": os.getpid()})
                positions.append(position)
        several = np.array(positions) if self.job.answers > 1 else None
        return Answers(positions[-1] + 1, pa.RecordBatch.from_pylist(records, RECORDS), several)

    def act(self, row):
        if row["sleep"]:
            time.sleep(row["sleep"])
        while row["act"] == "hang" and not (self.switches / "mended").exists():
            (self.switches / f"hanging-{os.getpid()}").touch()
            time.sleep(0.05)
        if row["act"] == "meet":
            self._meet()
        if row["act"] in ("", None, "meet") or (self.switches / "mended").exists():
            return "solved"
        if row["act"] == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if row["act"] == "raise" or (self.switches / "broken").exists():
            raise ArithmeticError(f"cannot do {row['x']}")
        return "failed" if (self.switches / "worse").exists() else "rough"

    def _meet(self):
        """Gives up in the end, so that a test can fail on its own assertion."""
        (self.switches / f"meeting-{os.getpid()}").touch()
        deadline = time.monotonic() + 240
        while len(list(self.switches.glob("meeting-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)

    def better_of(self, old, new):
        return min(old, new, key=lambda each: ToyWorkload.statuses.index(each["status"][0].as_py()))


class Squarer:
    def __init__(self, numbers, switches):
        self.numbers = numbers
        self.switches = switches

    def square(self, position):
        if position == 1 and (self.switches / "crash-once").exists():
            (self.switches / "crash-once").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return int(self.numbers[position]) ** 2


class ToyWorkload(Workload):
    statuses = ("solved", "rough", "failed")
    schema = SCHEMA

    def __init__(self, job):
        self.job = job
        self.columns = {"x": ColumnType.NUMBER, "sleep": ColumnType.NUMBER, "act": ColumnType.LEVEL}
        self.seconds_per_row = 1 / (job.part_rows + 0.5)
        self.uses_actors, self.suits_threads = job.actors, job.threads

    def describe(self):
        return {"Factor": str(self.job.factor)}

    def solver(self, table, preparation):
        solver = ToySolver(self.job)
        if count := self.job.prepare:
            with preparation.workers(Squarer, np.arange(count), solver.switches, most=2) as workers:
                squares = dict(workers.map("square", [(at,) for at in range(count)]))
            preparation.progress("Squaring", count, count)
            content = json.dumps([squares[at] for at in range(count)])
            preparation.write("fitted/squares.json", content.encode())
        return solver


def write_job(folder, rows=100, *, sleep=0.0, acts=None, row_group_size=None, **settings):
    """Write rows.parquet and job.toml. `sleep` is per row; `acts` maps rows to their `act`."""
    folder.mkdir(parents=True, exist_ok=True)
    table = {
        "name": pa.array([f"r{row}" for row in range(rows)], pa.string()),
        "x": np.arange(rows, dtype=float),
        "sleep": np.zeros(rows) + sleep,
        "act": pa.array([(acts or {}).get(row, "") for row in range(rows)], pa.string()),
    }
    pq.write_table(pa.table(table), folder / "rows.parquet", row_group_size=row_group_size)
    settings = {"kind": "toy", "input": "rows.parquet", "id": "name"} | settings
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
    (folder / "job.toml").write_text("".join(lines))
    return folder / "job.toml"


@contextmanager
def installed():
    """Make `toy` one of the kinds."""
    folder = str(Path(__file__).parent / "kinds")
    optworkers.__path__.append(folder)
    try:
        yield
    finally:
        optworkers.__path__.remove(folder)


if __name__ == "__main__":
    with installed():
        main()
