"""Writes a file made from a run's results: whole or not at all, and never over the run's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pyarrow import fs

from optworkers.errors import InputError
from optworkers.io import storage
from optworkers.io.storage import is_local, is_uri, local_path, locate
from optworkers.runs.folder import MANIFEST, RESULTS
from optworkers.runs.results import Results


@contextmanager
def publishing(results: Results, destination: str) -> Iterator[Path]:
    """A local file to write, which becomes `destination` if all goes well."""
    _refuse_overwriting(results, destination)
    filesystem, path = locate(destination)
    try:
        if on_disk := is_local(filesystem):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=Path(path).parent if on_disk else None) as scratch:
            draft = Path(scratch) / "draft"
            yield draft
            if on_disk:
                draft.replace(path)
            elif storage.shows_only_whole_uploads(filesystem):
                fs.copy_files(str(draft), path, destination_filesystem=filesystem)
            else:
                fs.copy_files(str(draft), path + storage.DRAFT, destination_filesystem=filesystem)
                storage.replace(filesystem, path + storage.DRAFT, path)
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror or error}.") from error


def _refuse_overwriting(results: Results, destination: str) -> None:
    target, protected = _canonical(destination), [results.input]
    if results.location:  # not the results of a call in memory
        run = _canonical(results.location)
        protected += [f"{run}/{name}" for name in (MANIFEST, RESULTS, *results.own_files)]
    for key in results.record["fingerprints"]:
        protected += _locations(results.job, key)
    for location in filter(None, protected):
        if f"{target}/".startswith(f"{_canonical(location)}/"):
            raise InputError(
                f"Writing {destination} would change {location}, which belongs to the run or "
                "its job. Choose another place with `--to`."
            )


def _locations(job: Any, dotted_key: str) -> list[str]:
    for name in dotted_key.partition("[")[0].split("."):
        job = job and job.get(name)
    return job if isinstance(job, list) else [job]


def _canonical(location: str) -> str:
    location = str(location).removeprefix("file://")
    if is_uri(location):
        return location.partition("?")[0].partition("://")[2].rpartition("@")[2].rstrip("/")
    return local_path(location).resolve().as_posix()
