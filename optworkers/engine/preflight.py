"""Decides whether a job may use a run folder, before anything in it changes."""

from collections.abc import Set
from pathlib import Path

import pyarrow as pa

from optworkers import __version__
from optworkers.engine.placement import inside_ray_job
from optworkers.engine.protocol import Workload
from optworkers.errors import ERROR, InputError
from optworkers.io.storage import is_uri, local_path, locate
from optworkers.jobs.schema import Job
from optworkers.runs.folder import RunFolder
from optworkers.runs.identity import Identity
from optworkers.runs.manifest import Manifest, find_manifest, is_of_this_release, stored_schema
from optworkers.runs.recovery import read_status

_MOST_CHANGES_SHOWN = 8


def refuse_unsafe_output(job: Job, out: str) -> None:
    if not out:
        raise InputError("The output is empty. Give a folder or URI.")
    if inside_ray_job() and not is_uri(out) and not local_path(out).is_absolute():
        raise InputError(
            f"The output {out} is relative, but Ray deletes a job's working folder. "
            "Give a URI such as s3://..., or the absolute path of a folder that every node mounts."
        )
    filesystem, path = locate(out)
    for key, location in job.files().items():
        other_filesystem, other_path = locate(location)
        is_inside = Path(path).resolve().is_relative_to(Path(other_path).resolve())
        if is_inside and filesystem.type_name == other_filesystem.type_name:
            raise InputError(
                f"The output {out} lies within `{key}`, {location}, where results would be "
                "taken for input. Give an output elsewhere."
            )


def manifest_to_resume(
    folder: RunFolder, identity: Identity, workload: Workload | None = None
) -> Manifest | None:
    """The folder's manifest if it is this job's, or None if the folder is unused."""
    folder.refuse_if_foreign()
    if (manifest := find_manifest(folder)) is None:
        return None
    changes = identity.changes_from(manifest)
    if workload and not changes:
        changes = workload.changes_from(manifest["details"])
    if changes:
        shown = changes[:_MOST_CHANGES_SHOWN]
        if len(changes) > len(shown):
            shown.append(f"and {len(changes) - len(shown)} more")
        raise InputError(
            f"{folder} holds the run of a different job:\n"
            + "".join(f"  {change}\n" for change in shown)
            + "Give another output folder, or undo the change to resume."
        )
    return manifest


def is_finished_by_another_release(folder: RunFolder, retry: Set[str]) -> bool:
    """Refuses such a run if there are rows to solve, since they might mean something else."""
    manifest = find_manifest(folder)
    if manifest is None or is_of_this_release(manifest):
        return False
    status = read_status(folder.location)
    if status["state"] == "finished" and not retry and ERROR not in status["counts"]:
        return True
    version = manifest["versions"]["optworkers"]
    raise InputError(
        f"{folder} was begun by optworkers {version}, and {__version__} may answer the same job "
        f"differently, so it solves no more rows there. Run the job into a new folder, or go on "
        f"with optworkers {version}. The rows that are done still open, report and export."
    )


def require_same_columns(folder: RunFolder, manifest: Manifest, schema: pa.Schema) -> None:
    """Another version of optworkers may give the same job other result columns."""
    if "schema" in manifest and not stored_schema(manifest).equals(schema):
        raise InputError(
            f"{folder} was begun by optworkers {manifest['versions']['optworkers']}, whose results "
            "have other columns. Resume with that version, or give another output folder."
        )
