"""The files of a run folder, on a disk or in an object store."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy

import pyarrow as pa
from pyarrow import fs

from optworkers.errors import InputError
from optworkers.io import storage
from optworkers.io.storage import Result

MANIFEST = "run.json"
SUCCESS = "_SUCCESS"  # empty, and there while the run is finished, as Spark and Airflow expect
RESULTS = "results"
WORK = ".work"  # removed when the run finishes
PIECES = f"{WORK}/pieces"
DRIVERS = f"{WORK}/drivers"
DEMO_JOB = "demo-job"

_HARMLESS = {DEMO_JOB, "lost+found", ".DS_Store"}


class RunFolder:
    """Names are relative to the folder. Writes are atomic; a remote outage is waited out."""

    def __init__(self, location: str) -> None:
        self.filesystem, self.root = storage.locate(location)
        self.location = location if storage.is_uri(location) else self.root
        self.is_open = False  # until then a failure more likely means a wrong address

    def __str__(self) -> str:
        return storage.without_credentials(self.location)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def patiently(self, action: Callable[[], Result]) -> Result:
        return storage.patiently(self.filesystem, action) if self.is_open else action()

    def impatient(self) -> "RunFolder":
        """The same folder, where an outage is an error at once."""
        other = copy(self)
        other.is_open = False
        return other

    def names(self, subfolder: str = "") -> list[str]:
        selector = fs.FileSelector(self.path(subfolder).rstrip("/"), allow_not_found=True)
        entries = self.patiently(lambda: self.filesystem.get_file_info(selector))
        return sorted(entry.base_name for entry in entries)

    def read(self, name: str) -> bytes | None:
        def read_once() -> bytes:
            with self.filesystem.open_input_file(self.path(name)) as file:
                return file.read()

        try:
            return self.patiently(read_once)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: bytes | pa.Buffer) -> None:
        path, scratch = self.path(name), self.path(WORK)
        self.patiently(lambda: storage.write_whole(self.filesystem, path, content, scratch))

    def delete(self, name: str) -> None:
        self.patiently(lambda: storage.delete_if_present(self.filesystem, self.path(name)))

    def make(self, subfolder: str) -> None:
        if not storage.is_object_store(self.filesystem):
            self.filesystem.create_dir(self.path(subfolder))

    def delete_drafts(self) -> None:
        """Remove what writers that were killed left behind."""
        for name in self.names(WORK):
            if name.endswith(storage.DRAFT):
                self.delete(f"{WORK}/{name}")

    def delete_work(self) -> None:
        with suppress(OSError):  # leftovers do no harm, and the next run removes them
            self.filesystem.delete_dir(self.path(WORK))

    def refuse_if_foreign(self) -> None:
        """Refuse a place that is neither empty nor a run folder."""
        if self.filesystem.get_file_info(self.root).is_file:
            raise InputError(f"{self} is a file. Give a new or empty folder as the output.")
        names = self.names()
        if MANIFEST in names:
            return
        foreign = set(names) - _HARMLESS - {WORK}
        if not foreign:  # some object stores list no folders, but only the files in them
            below = self.path(WORK) if storage.is_local(self.filesystem) else self.root
            foreign = {name.partition("/")[0] for name in self._files(below) if _is_foreign(name)}
        if foreign and self.read(MANIFEST) is None:  # a driver may have begun meanwhile
            raise InputError(
                f"{self} holds files that are not from a run, such as {min(foreign)}. "
                "Give a new or empty folder as the output."
            )

    def _files(self, below: str) -> list[str]:
        """At any depth."""
        entries = [self.filesystem.get_file_info(below)]
        if not entries[0].is_file:
            selector = fs.FileSelector(below, allow_not_found=True, recursive=True)
            entries = self.filesystem.get_file_info(selector)
        return [entry.path.removeprefix(f"{self.root}/") for entry in entries if entry.is_file]


def _is_foreign(name: str) -> bool:
    """Of a file in a folder with no manifest, where a driver may just have made its claim."""
    is_claim = name.startswith(f"{DRIVERS}/") or name.endswith(storage.DRAFT)
    return not (is_claim and name.startswith(f"{WORK}/")) and name.split("/")[0] not in _HARMLESS
