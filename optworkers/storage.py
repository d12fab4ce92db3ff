"""Local paths and URIs, behind pyarrow's file systems."""

from pathlib import Path

from pyarrow import fs


def is_uri(location: str) -> bool:
    return "://" in location


def locate(location: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds a path or URI, and the path within it."""
    if is_uri(location):
        return fs.FileSystem.from_uri(location)
    return fs.LocalFileSystem(), str(Path(location).absolute())


def read_bytes(location: str) -> bytes:
    filesystem, path = locate(location)
    with filesystem.open_input_file(path) as file:
        return file.read()
