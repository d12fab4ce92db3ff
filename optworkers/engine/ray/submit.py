"""Runs a job on a cluster through the Ray Jobs API, with the small local files that it names."""

import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import tomli_w
import yaml
from pyarrow.fs import FileInfo

from optworkers import __version__
from optworkers._util.wording import listed
from optworkers.engine.plan import plan_run
from optworkers.errors import InputError, naming
from optworkers.io.storage import is_uri
from optworkers.io.tables import table_files
from optworkers.jobs.schema import Job, load_job

JOB_FILE = "job.toml"
SIZE_LIMIT = 90_000_000  # Ray's Jobs API takes uploads of up to 100 MiB
SCRIPT_FILE = "optworkers.sh"

# What the cluster runs. It is shell, so that it can speak where optworkers is absent or older.
# The last interpreter serves a head started on this machine from an environment not on its PATH.
SCRIPT = """\
for python in python python3 {own_python}; do
  installed=$("$python" -m optworkers --version 2>/dev/null) && break
done
installed=${{installed##* }}
if [ "$installed" != {version} ]; then
  echo "Error: this job was submitted by optworkers {version}, but the cluster has \
${{installed:-no optworkers}}. Install the same version on both sides, or bring it along with \
--runtime-env (see cluster/runtime-env.yaml)."
  exit 2
fi
exec "$python" -m optworkers run {arguments}
"""


@dataclass(frozen=True)
class Shipment:
    """Which of a job's paths travel with it, and which the cluster must find by itself."""

    job: Job
    shipped: dict[str, list[FileInfo]]  # a path that the job names -> the files that it stands for
    left: dict[str, str]  # a path that the job names -> why it does not travel

    @classmethod
    def of(cls, job: Job) -> "Shipment":
        named = dict.fromkeys([*job.files().values(), *job.companions()])
        paths = [str(location) for location in named if not is_uri(location)]
        left = {path: "does not exist here" for path in paths if not Path(path).exists()}
        contents = {path: table_files(path) for path in paths if path not in left}
        shipped, total = {}, 0
        for path in sorted(contents, key=lambda path: _size(contents[path])):
            total += _size(contents[path])
            if total <= SIZE_LIMIT:
                shipped[path] = contents[path]
            else:
                left[path] = f"would take the upload past {SIZE_LIMIT // 10**6} MB"
        return cls(job, shipped, left)

    def write(self, archive: ZipFile) -> None:
        """Add the files, and a job file that names them where they will be unpacked."""
        new_paths = _paths_in_archive(list(self.shipped))
        members = {
            new_paths[path] / os.path.relpath(file.path, path): file.path
            for path, files in self.shipped.items()
            for file in files
        }
        for name, file in members.items():
            archive.write(file, name)
        settings = self.job.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        settings = _with_new_paths(settings | {"kind": self.job.kind}, new_paths)
        archive.writestr(JOB_FILE, tomli_w.dumps(settings))


def submit_job(
    job_file: Path,
    address: str,
    out: str,
    run_options: Sequence[str],
    runtime_env_file: Path | None,
    *,
    wait: bool,
    say: Callable[[str], None],
) -> int:
    """Have the cluster do `optworkers run`, and return its exit code; 0 if not waited for."""
    _refuse_unusable(address, out)
    runtime_env = _read_runtime_env(runtime_env_file) if runtime_env_file else {}
    shipment = _plan_shipment(job_file)

    from optworkers.engine.ray.jobs import JobServer

    server = JobServer(address)
    for path, reason in shipment.left.items():
        say(f"Not uploaded: {path} {reason}. The cluster must have it at that path.")
    if companions := [path for path in shipment.job.companions() if path in shipment.shipped]:
        names = listed([os.path.relpath(path) for path in companions])
        say(f"Also uploading what the job's Python file names or imports: {names}.")
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "job.zip")
        _pack(archive, shipment, [JOB_FILE, "--out", out, *run_options])
        job_id = server.submit(f"sh {SCRIPT_FILE}", archive, runtime_env)
    say(f"Submitted {job_file.name} as Ray job {job_id}.")
    if not wait:
        say(f"See how far it is with: optworkers status {shlex.quote(out)}")
        return 0
    return server.follow(job_id, lambda lines: say(lines.removesuffix("\n")))


def _refuse_unusable(address: str, out: str) -> None:
    if not address.startswith(("http://", "https://")):
        raise InputError(
            f"--address {address} is not that of a Jobs API, which reads http://HOST:8265. "
            "To join a cluster at HOST:6379, use `optworkers run --address`."
        )
    if not is_uri(out) and not out.startswith("/"):
        raise InputError(
            f"--out {out} is relative, so the results would land in a temporary folder that Ray "
            "deletes. Give a URI such as s3://bucket/run, or an absolute path that all nodes share."
        )


def _read_runtime_env(file: Path) -> dict[str, Any]:
    try:
        runtime_env = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"--runtime-env {file}: {error}") from None
    if not isinstance(runtime_env, dict) or "working_dir" in runtime_env:
        raise InputError(
            f"--runtime-env {file} should hold keys such as `pip` and `env_vars`, "
            "but no `working_dir`: the job's own files take that place."
        )
    return runtime_env


def _plan_shipment(job_file: Path) -> Shipment:
    """A job whose files are all here is checked here; only the cluster can check any other."""
    job = load_job(job_file)
    shipment = Shipment.of(job)
    if all(location in shipment.shipped for location in job.files().values()):
        with naming(str(job_file)):
            plan_run(job)
    return shipment


def _pack(archive: Path, shipment: Shipment, arguments: list[str]) -> None:
    """The arguments go in a script because Ray logs its entrypoint, and a URI may hold a secret."""
    script = SCRIPT.format(
        own_python=shlex.quote(sys.executable), version=__version__, arguments=shlex.join(arguments)
    )
    with ZipFile(archive, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as files:
        shipment.write(files)
        files.writestr(SCRIPT_FILE, script)


def _size(files: list[FileInfo]) -> int:
    return sum(file.size for file in files)


def _paths_in_archive(paths: list[str]) -> dict[str, Path]:
    """Files keep their places relative to each other: an ONNX model finds its side files so."""
    folders = {path: Path(path).parent.resolve() for path in paths}
    root = os.path.commonpath(list(folders.values()) or [Path("/")])
    return {
        path: Path("files", folder.relative_to(root), Path(path).name)
        for path, folder in folders.items()
    }


def _with_new_paths(value: Any, new_paths: dict[str, Path]) -> Any:
    if isinstance(value, dict):
        return {key: _with_new_paths(child, new_paths) for key, child in value.items()}
    if isinstance(value, list):
        return [_with_new_paths(child, new_paths) for child in value]
    if not isinstance(value, str):
        return value
    path = value if value in new_paths else value.rpartition(":")[0]  # as in scoring.py:model
    return new_paths[path].as_posix() + value.removeprefix(path) if path in new_paths else value
