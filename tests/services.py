"""Real servers for tests. Each listens on loopback only and ends with its `with` block."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import requests
from pyarrow import fs

LOOPBACK = "127.0.0.1"


def missing(reason):
    """Skip for want of something that .ci/run provides; under .ci/run, fail instead."""
    if os.environ.get("OPTWORKERS_REQUIRE_PROGRAMS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name):
    """The path of an outside program."""
    return shutil.which(name) or missing(f"{name} is not installed")


def _unused_ports():
    """Below those that the system hands out, or a stopped server's could be taken meanwhile.

    Each pytest-xdist worker has a range of its own.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 20_000 + 250 * (worker % 50)
    for port in range(first, first + 250):
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError:
            continue
        yield port


_PORTS = _unused_ports()


def free_ports(count):
    return [next(_PORTS) for _ in range(count)]


def wait_until(condition, what, seconds=180):
    """The first true value of `condition()`. An `OSError` counts as not yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.1)
    pytest.fail(f"waited {seconds} s in vain for {what}")


class Process:
    """A program in the background, with its output in a file."""

    def __init__(self, command, log, **options):
        self.log = Path(log)
        with self.log.open("w") as output:
            self.popen = psutil.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition, what):
        """Like `wait_until`, but fails with the log as soon as the program has ended."""

        def checked():
            assert self.popen.poll() is None, f"ended before {what}:\n{self.output()[-4000:]}"
            return condition()

        return wait_until(checked, what)

    def kill(self):
        """`kill -9` the program and all its descendants."""
        if self.popen.poll() is not None:
            return
        for process in [self.popen, *self.popen.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()


class RayCluster(ExitStack):
    """A `ray start` head with token authentication. Clients need `client_environment`."""

    def __init__(self, cpus, *options, environment=None, port=None):
        super().__init__()
        # Ray's socket paths must be short, which rules out pytest's folders.
        home = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
        self.home = Path(self.enter_context(home))
        # Without this file, a head asks cloud metadata services where it is running.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        free_port, dashboard_port, client_port, agent_port = free_ports(4)
        self.address = f"{LOOPBACK}:{port or free_port}"
        self.jobs_address = f"http://{LOOPBACK}:{dashboard_port}"
        self.token = secrets.token_hex(16)
        self.client_environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_TMPDIR": str(self.home),
        }
        command = [
            *(sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--head", "--block"),
            f"--num-cpus={cpus}",
            f"--node-ip-address={LOOPBACK}",
            f"--port={port or free_port}",
            f"--dashboard-port={dashboard_port}",
            f"--dashboard-agent-listen-port={agent_port}",
            f"--ray-client-server-port={client_port}",
            f"--object-store-memory={100 * 2**20}",
            *("--min-worker-port=0", "--max-worker-port=0"),
            *options,
        ]
        settings = self.client_environment | {"HOME": str(self.home)} | (environment or {})
        head = Process(command, self.home / "head.log", env=os.environ | settings)
        self.enter_context(head)
        try:
            head.wait_until(lambda: "Ray runtime started" in head.output(), "Ray to start")
        except BaseException:
            self.close()
            raise

    def get(self, path):
        """Ask the dashboard's HTTP API."""
        headers = {"Authorization": f"Bearer {self.token}"}
        response = requests.get(self.jobs_address + path, headers=headers, timeout=60)
        response.raise_for_status()
        return response


class ObjectStore:
    """SeaweedFS as S3, with one bucket. Clients need `client_environment`."""

    access_key = "AKIAOPTWORKERSTESTS"
    secret_key = "not-for-logs-4f1d8c0b7e"
    bucket = "bucket"

    def __init__(self, folder):
        self._folder = folder
        services = ("s3", "master", "volume", "filer")
        flags = [f"-{service}.port{part}" for service in services for part in ("", ".grpc")]
        self._ports = dict(zip(flags, free_ports(len(flags)), strict=True))
        self.endpoint = f"{LOOPBACK}:{self._ports['-s3.port']}"
        self.client_environment = {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_ENDPOINT_URL": f"http://{self.endpoint}",
            "AWS_REGION": "us-east-1",
        }
        self.filesystem = fs.S3FileSystem(
            access_key=self.access_key,
            secret_key=self.secret_key,
            region="us-east-1",
            endpoint_override=f"http://{self.endpoint}",
            allow_bucket_creation=True,
        )

    @classmethod
    def command(cls, folder, address):
        """Writes the server's settings into the folder that it must start in."""
        credentials = [{"accessKey": cls.access_key, "secretKey": cls.secret_key}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        return [
            *(program("weed"), "server", "-s3", f"-ip={address}", f"-ip.bind={address}"),
            *("-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=32"),
            "-volume.minFreeSpace=0",
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        ports = [f"{flag}={port}" for flag, port in self._ports.items()]
        command = [*self.command(self._folder, LOOPBACK), *ports]
        self._server = Process(command, self._folder / "weed.log", cwd=self._folder)
        try:
            self._server.wait_until(self._stores_a_file, "SeaweedFS to start")
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self._server.kill()
        for port in self._ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()

    def _stores_a_file(self):
        self.filesystem.create_dir(self.bucket)
        with self.filesystem.open_output_stream(f"{self.bucket}/ready") as file:
            file.write(b"yes")
        return True
