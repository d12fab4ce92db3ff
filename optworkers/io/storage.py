"""Local paths and URIs, behind pyarrow's file systems."""

import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

import pyarrow as pa
from pyarrow import fs

from optworkers.errors import InputError

Result = TypeVar("Result")

OUTAGE_SECONDS = 60  # how long a run waits for an object store to come back
DRAFT = ".draft"

_USER_AND_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*:[^\s@?]*@")
_FROM_URI_ON = re.compile("://.*")  # in a local path, a `?` is part of the name
_SECRET_OPTION = re.compile(r"(?i)([?&][\w-]*(?:key|secret|token|sig|password)[\w-]*=)[^&\s'\"]+")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_LASTING_REFUSAL = re.compile("ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT")
# Arrow reports damaged Parquet as an OSError too.
_DAMAGE = re.compile(
    "Corrupt|Couldn't deserialize|GZipCodec|Invalid or corrupt|Unexpected end|ZSTD"
)


def is_uri(location: str) -> bool:
    return "://" in location


def without_credentials(text: str) -> str:
    """The text, less the passwords and tokens of any URI in it."""
    text = _USER_AND_PASSWORD.sub("", text)
    return _FROM_URI_ON.sub(lambda rest: _SECRET_OPTION.sub(r"\1***", rest[0]), text)


def without_options(location: str) -> str:
    """A URI up to its `?`. In a local path, that is part of the name."""
    return location.partition("?")[0] if is_uri(location) else location


def file_name(location: str) -> str:
    return Path(without_options(location)).name


def local_path(location: str) -> Path:
    """As a shell reads it: a `~` that leads to no user's home is part of the name."""
    return Path(os.path.expanduser(location))  # noqa: PTH111 (pathlib would raise)


def locate(location: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds a path or URI, and the path within it."""
    if is_uri(location):
        return _connect(location)
    path = str(local_path(location).absolute())
    if _UNDECODED_BYTE.search(path):
        raise InputError(f"The path {path!r} is not UTF-8, which Arrow cannot open. Rename it.")
    return fs.LocalFileSystem(), path


def _connect(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
    except (OSError, pa.ArrowException) as error:
        raise InputError(without_credentials(f"Cannot open {uri}: {error}")) from None
    return filesystem, path.rstrip("/")


def read_bytes(location: str) -> bytes:
    filesystem, path = locate(location)
    with filesystem.open_input_file(path) as file:
        return file.read()


def is_local(filesystem: fs.FileSystem) -> bool:
    return filesystem.type_name == "local"


def is_object_store(filesystem: fs.FileSystem) -> bool:
    """Whether each request is slow, and folders need not be made."""
    return filesystem.type_name in ("s3", "gcs", "abfs")


def shows_only_whole_uploads(filesystem: fs.FileSystem) -> bool:
    """Not so Azure, which empties a blob as soon as it is opened for writing."""
    return filesystem.type_name in ("s3", "gcs")


def write_whole(
    filesystem: fs.FileSystem, path: str, content: bytes | pa.Buffer, scratch: str
) -> None:
    """Write a file so that readers find all of it or none. `scratch` is a folder near it."""
    if shows_only_whole_uploads(filesystem):
        # Ctrl-C reaches only the main thread, where it would complete a half-sent upload.
        with ThreadPoolExecutor(1) as uploader:
            uploader.submit(_upload, filesystem, path, content).result()
        return
    draft = f"{scratch}/{uuid4().hex}{DRAFT}"
    try:
        if is_local(filesystem):
            _write_to_disk(draft, content)
        else:
            _upload(filesystem, draft, content)
        replace(filesystem, draft, path)
    except BaseException:
        delete_if_present(filesystem, draft)
        raise


def replace(filesystem: fs.FileSystem, draft: str, path: str) -> None:
    """Put a finished file in its place in one step."""
    if is_object_store(filesystem):
        filesystem.copy_file(draft, path)  # only some Azure accounts can rename
        delete_if_present(filesystem, draft)
    else:
        filesystem.move(draft, path)


def _upload(filesystem: fs.FileSystem, path: str, content: bytes | pa.Buffer) -> None:
    with filesystem.open_output_stream(path, compression=None) as file:
        file.write(content)


def _write_to_disk(path: str, content: bytes | pa.Buffer) -> None:
    with Path(path).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def delete_if_present(filesystem: fs.FileSystem, path: str) -> None:
    with suppress(FileNotFoundError):
        filesystem.delete_file(path)


def patiently(filesystem: fs.FileSystem, action: Callable[[], Result]) -> Result:
    """Do something that is safe to repeat, waiting out a passing failure of a remote store."""
    deadline = time.monotonic() + (0 if is_local(filesystem) else OUTAGE_SECONDS)
    pause = 0.5
    while True:
        try:
            return action()
        except (OSError, InputError) as error:
            if not may_pass(error) or time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 4)


def may_pass(error: BaseException | None) -> bool:
    if isinstance(error, InputError):
        return may_pass(error.__cause__)
    is_lasting = _LASTING_REFUSAL.search(str(error)) or _DAMAGE.match(str(error))
    return isinstance(error, OSError) and not (is_lasting or isinstance(error, FileNotFoundError))
