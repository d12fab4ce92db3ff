"""Reads a model's files, within the size limit and within the model's folder."""

from pathlib import Path, PureWindowsPath

from pyarrow import fs

from optworkers._util.wording import listed
from optworkers.counterfactual.models.readers.graph import MAX_BYTES, check_size
from optworkers.errors import InputError
from optworkers.io.storage import is_uri, locate, read_bytes


def read_file(location: str) -> bytes:
    try:
        filesystem, path = locate(location)
        info = filesystem.get_file_info(path)
        if info.type == fs.FileType.Directory:
            entries = filesystem.get_file_info(fs.FileSelector(path))
            names = listed(entry.base_name for entry in sorted(entries, key=_largest_first))
            raise InputError(
                f"it is a folder, which holds {names or 'nothing'}. Name the model's own file."
            )
        if info.type != fs.FileType.File:
            raise InputError(f"there is no file {location}. Check the path, or copy it there.")
        check_size(info.size, MAX_BYTES, "bytes")
        return read_bytes(location)
    except OSError as error:
        raise InputError(f"{location} cannot be read: {error}") from error


def _largest_first(entry: fs.FileInfo) -> int:
    return -(entry.size or 0)


def sibling(location: str, name: str) -> str:
    """Where the file is that a model names; only its own folder is allowed."""
    parts = PureWindowsPath(name)  # takes both kinds of slash
    is_inside = not parts.anchor and ".." not in parts.parts
    if is_inside and is_uri(location):
        address, mark, options = location.partition("?")
        return f"{address.rpartition('/')[0]}/{name}{mark}{options}"
    model = Path(location)
    path = model.parent / name
    # Caches and mounted volumes link both files into one other folder.
    homes = (model.parent.resolve(), model.resolve().parent)
    if is_inside and any(map(path.resolve().is_relative_to, homes)):
        return str(path)
    raise InputError(
        f"it keeps weights in {name!r}, outside its own folder. Export it again with the weights "
        "in the model file or beside it."
    )
