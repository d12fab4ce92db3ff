"""A Ray head, two workers, an S3 server and a laptop, each on a host of its own."""

import json
import secrets
import shutil
import sys
from itertools import count

import optworkers
from tests.engine import toy
from tests.hosts.network import Network
from tests.services import ObjectStore, wait_until

ROWS = 96
METRICS_PORT = 8080
WORKERS = ("worker-1", "worker-2")

_SETTINGS = {
    "AWS_ACCESS_KEY_ID": ObjectStore.access_key,
    "AWS_SECRET_ACCESS_KEY": ObjectStore.secret_key,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://store:8333",
    "AWS_REGION": "us-east-1",
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_health_check_period_ms": "1000",  # a silent node still gets 5 tries of 10 s each
    "RAY_metrics_report_interval_ms": "2000",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_worker_niceness": "0",
}
_MAKE_BUCKET = """
import time
from pyarrow import fs
while True:
    try:
        s3 = fs.S3FileSystem(endpoint_override="http://store:8333", allow_bucket_creation=True)
        s3.create_dir("bucket")
        s3.open_output_stream("bucket/ready").close()
        break
    except OSError as error:
        print(error, flush=True)
        time.sleep(0.2)
"""
_SCORING = """
import os, time, traceback
def model(rows):
    is_at_work = any(frame.name == "answer" for frame in traceback.extract_stack())
    while is_at_work and not os.path.exists("/tmp/mended"):
        open("/tmp/hanging-model", "w").close()
        time.sleep(0.05)
    return rows.income + 10 * (rows.home == "own")
"""


class Cluster(Network):
    """Rows hang on a worker until it is released, so that a fault surely meets it at work."""

    def __init__(self, folder):
        settings = _SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
        super().__init__(folder, ("store", "laptop", "head", *WORKERS), settings)
        self._nodes = {}
        self._runs = (f"s3://bucket/run-{number}" for number in count())
        self._drivers = []

    def start(self):
        self.store, self.laptop = self.boot("store"), self.boot("laptop")
        self.store.start(*ObjectStore.command(self.store.disk, self.store.address))
        self.mend()
        self.store.python(_MAKE_BUCKET)

    def mend(self):
        """End the last test's runs and faults, and name the next one's run folder."""
        while self._drivers:
            self._drivers.pop().kill()
        running = [host for name, (host, _) in self._nodes.items() if self._is_up(name)]
        for host in (self.store, self.laptop, *running):
            host.reconnect()
        lost = [name for name in WORKERS if not (self._is_up(name) and self._is_up("head"))]
        for name in self._nodes.keys() & lost:
            self._nodes[name][0].close()
        if not self._is_up("head"):
            self._start_node("head", "--head", "--num-cpus=0", "--dashboard-host=0.0.0.0")
        for name in lost:
            self._start_node(name, "--address=head:6379", "--num-cpus=1")
        self.head, *self.workers = (self._nodes[name][0] for name in ("head", *WORKERS))
        for host in self.workers:
            for file in (*host.disk.glob("hanging-*"), *host.disk.glob("mended")):
                file.unlink()
            shutil.rmtree(host.disk / "packages/optworkers", ignore_errors=True)
        self.out = next(self._runs)

    def _is_up(self, name):
        host, ray = self._nodes.get(name, (None, None))
        return host and not host.was_frozen and ray.popen.poll() is None

    def _start_node(self, name, *options):
        """On a busy machine, a node may give up waiting for its own agent."""
        for _ in range(8):
            if name in self._nodes:
                self._nodes[name][0].close()
            host = self.boot(name)
            ray = host.start(
                *(sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block"),
                *(f"--node-ip-address={host.address}", f"--object-store-memory={100 << 20}"),
                *(f"--metrics-export-port={METRICS_PORT}", *options),
            )
            self._nodes[name] = host, ray
            if _comes_up(host, ray):
                return
        raise AssertionError(ray.output())

    def run(self, *options, on=None, **settings):
        self.write_job(on or self.head, **settings)
        return self.drive(on or self.head, *options)

    def write_job(self, host, **settings):
        """The last row of each part hangs."""
        acts = dict.fromkeys(range(15, ROWS, 16), "hang")
        toy.write_job(host.disk / "job", ROWS, acts=acts, switches="/tmp", **settings)

    def drive(self, host, *options):
        words = ["run", "job/job.toml", "--address=head:6379", "--out", self.out, *options]
        self._drivers.append(host.start(sys.executable, "-m", toy.__name__, *words))
        return self._drivers[-1]

    def submit(self, *options):
        """Submit a job whose model is a Python file. An income of 120 is wanted, less any bonus."""
        rows = [f"{row},{'own' if row % 2 else 'rent'}\n" for row in range(ROWS)]
        files = {
            "rows.csv": "".join(["income,home\n", *rows]),
            "scoring.py": _SCORING,
            "job.toml": 'kind = "counterfactual"\nmodel = "scoring.py:model"\ninput = "rows.csv"\n'
            'solver.time_limit = 600\ntarget.at_least = 119.5\nfeatures.ranges_from = "rows.csv"\n'
            "feature.income.max = 200\nfeature.home.immutable = true",
        }
        for name, text in files.items():
            (self.laptop.disk / name).write_text(text)
        words = ["submit", "job.toml", "--address=http://head:8265", "--out", self.out, *options]
        self._drivers.append(self.laptop.start(sys.executable, "-m", "optworkers", *words))
        return self._drivers[-1]

    def await_work(self, driver, hosts=2):
        """The workers on which a row hangs, once they are this many."""

        def busy():
            found = [host for host in self.workers if any(host.disk.glob("hanging-*"))]
            return len(found) >= hosts and found

        return driver.wait_until(busy, "the workers to begin")

    def release(self, *workers):
        for host in workers or self.workers:
            (host.disk / "mended").touch()

    def download(self):
        """A local copy of the run folder as it is now."""
        name = secrets.token_hex(4)
        script = """
import pathlib, sys
from pyarrow import fs
s3, root = fs.FileSystem.from_uri(sys.argv[1])
for file in s3.get_file_info(fs.FileSelector(root, recursive=True, allow_not_found=True)):
    if file.is_file:
        copy = pathlib.Path(file.path.replace(root, sys.argv[2]))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(s3.open_input_file(file.path).read())
"""
        self.store.python(script, self.out, name)
        return self.store.disk / name


def _comes_up(host, ray):
    def has_failed():
        logs = host.disk.glob("ray/session_2*/logs/raylet.out")
        return ray.popen.poll() is not None or any("Check failed" in f.read_text() for f in logs)

    wait_until(lambda: has_failed() or "runtime started" in ray.output(), "Ray", 300)
    return not has_failed()


def ending(driver, code, seconds=300):
    """What a command printed, once it has ended with this exit code and no trace of its insides."""
    wait_until(lambda: driver.popen.poll() is not None, f"the end of {driver.log}", seconds)
    output = driver.output()
    print(output)
    assert driver.popen.returncode == code, f"exit code {driver.popen.returncode}"
    assert "Traceback" not in output
    return output


def assert_finished(out):
    assert json.loads((out / "run.json").read_text())["state"] == "finished"
    assert (out / "_SUCCESS").read_bytes() == b""


def assert_incomes_raised(cluster):
    assert_finished(out := cluster.download())
    results = optworkers.open_results(out)
    results.input = str(cluster.laptop.disk / "rows.csv")
    assert results.counterfactuals()["income"].to_pylist() == [120, 110] * (ROWS // 2)
