"""run.json: what a run folder holds, and how far it has come."""

import base64
import json
import platform
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import pyarrow as pa

import optworkers
from optworkers.errors import InputError
from optworkers.io.storage import without_credentials
from optworkers.jobs.schema import Job
from optworkers.runs.folder import MANIFEST, SUCCESS, RunFolder

FORMAT_VERSION = 1

Manifest = dict[str, Any]


def read_manifest(location: str) -> Manifest:
    """The manifest of a run folder that must exist."""
    folder = RunFolder(location)
    try:
        manifest = find_manifest(folder)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error}") from error
    if manifest is None:
        raise InputError(f"{folder} has no {MANIFEST}. Give the folder that was a run's `--out`.")
    return manifest


def find_manifest(folder: RunFolder) -> Manifest | None:
    if (content := folder.read(MANIFEST)) is None:
        return None
    try:
        manifest = json.loads(content)
        is_newer = manifest["format_version"] > FORMAT_VERSION
        if not is_newer and "optworkers" not in manifest["versions"]:
            raise KeyError("optworkers")
    except (ValueError, LookupError, TypeError):
        raise InputError(
            f"The {MANIFEST} in {folder} is damaged, or is not from optworkers. Use another folder."
        ) from None
    if is_newer:
        raise InputError(
            f"{folder} was written by a newer optworkers, in format {manifest['format_version']}; "
            f"this one reads format {FORMAT_VERSION}. Upgrade optworkers."
        )
    return manifest


def is_of_this_release(manifest: Manifest) -> bool:
    """Only then may a run get more rows: between releases, a job's meaning or method may change."""
    versions = manifest["versions"]["optworkers"], optworkers.__version__
    return len({tuple(version.split(".")[:2]) for version in versions}) == 1


def new_manifest(kind: str, **fields: Any) -> Manifest:
    libraries = {name: metadata.version(name) for name in ("numba", "numpy", "pyarrow", "ray")}
    versions = {"optworkers": optworkers.__version__, "python": platform.python_version()}
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "state": "new",
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": 0.0,
        "driver_crashes": 0,
        "counts": {},
        "versions": versions | libraries,
        **fields,
    }


def write_manifest(folder: RunFolder, manifest: Manifest) -> None:
    """One key a line: `indent` would make `json` slow, and `details` can be large."""
    lines = (
        f'  "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in manifest.items()
    )
    folder.delete(SUCCESS)
    folder.write(MANIFEST, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
    if manifest["state"] == "finished":
        folder.write(SUCCESS, b"")


def schema_to_manifest(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def stored_schema(manifest: Manifest) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(manifest["schema"])))


def job_to_manifest(job: Job) -> dict[str, Any]:
    text = json.dumps(job.model_dump(mode="json"))
    for location in job.files().values():
        text = text.replace(json.dumps(location), json.dumps(without_credentials(location)))
    return json.loads(text)
