"""`scoring.py:model`: a name in the user's own Python file. Only `Script.run` runs that file."""

import ast
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from optworkers._util.lazy import allow_pandas
from optworkers.errors import InputError, did_you_mean
from optworkers.io.storage import file_name, is_uri, local_path, without_credentials

_LOCATION = re.compile(r"(?P<file>.+\.py(?:\?.*?)?)(?::(?P<name>\w*))?")
_MARK = "__optworkers_script__"  # on a module that a later script of its name may replace


def split_script(location: str) -> tuple[str, str] | None:
    """The file and the name, which may be empty; None if the location is no Python file."""
    match = _LOCATION.fullmatch(location)
    return match and (match["file"], match["name"] or "")


class Script(NamedTuple):
    """It holds the file's text, so that workers run what the driver ran."""

    file: str
    name: str
    source: bytes

    @property
    def label(self) -> str:
        return f"{file_name(self.file)}:{self.name}"

    def run(self) -> Any:
        """Run the file from its own folder, as an import would, and return what the name holds."""
        if not self.name:
            raise InputError(f'name the model in that file, as in "{self.label}model".')
        path = Path(file_name(self.file)) if is_uri(self.file) else local_path(self.file).absolute()
        is_here = path.is_absolute() and path.parent.is_dir()
        if is_here and str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for good: its functions may import when called
        allow_pandas()
        module = _new_module(path)
        try:
            with chdir(path.parent) if is_here else nullcontext():
                exec(compile(self.source, path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise InputError(_failure(error, path)) from error
        if not hasattr(module, self.name):
            names = [name for name in vars(module) if not name.startswith("_")]
            raise InputError(
                f"the file defines no {self.name!r}.{did_you_mean(self.name, names)} Give it that "
                'name at the top level, outside `if __name__ == "__main__"`.'
            )
        return getattr(module, self.name)


def companions(file: str) -> list[str]:
    """The files that a script imports or names from its own folder, told without running it."""
    script = Path(file)
    found, pending = {script: None}, [] if is_uri(file) else [script]
    while pending:
        with suppress(SyntaxError, ValueError, OSError):  # running it has better words for these
            source = pending.pop()
            nodes = list(ast.walk(ast.parse(source.read_bytes())))
            texts = {n.value for n in nodes if isinstance(n, ast.Constant) and type(n.value) is str}
            imported = list(_imported(script.parent, nodes))
            pending += [path for path in imported if path not in found]
            named = (p for home in {script.parent, source.parent} for p in _named(home, texts))
            found |= dict.fromkeys([*imported, *named])
    return sorted(str(path) for path in found if path != script)


def _imported(folder: Path, nodes: list[ast.AST]) -> Iterator[Path]:
    modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    modules += [
        n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module and not n.level
    ]
    for package in {module.partition(".")[0] for module in modules}:
        yield from folder.glob(f"{package}.py")
        yield from folder.glob(f"{package}/**/*.py")


def _named(folder: Path, texts: set[str]) -> Iterator[Path]:
    """A file in a named folder must be named too, as in `here / "models" / "june.pkl"`."""
    for text in texts:
        path = folder / text
        with suppress(OSError, ValueError):  # most texts are no path
            if not Path(text).is_absolute() and path.is_file():
                yield path
            elif not Path(text).is_absolute() and path != folder and path.is_dir():
                yield from _named(path, texts - {text})


def _new_module(path: Path) -> ModuleType:
    """Under the file's own name if that is free, since a pickle may refer to it by that."""
    name = path.stem
    if name in sys.modules:
        is_free = hasattr(sys.modules[name], _MARK)
    else:
        spec = find_spec(name) if name.isidentifier() else None
        is_free = spec is None or spec.origin == str(path)
    name = name if is_free else f"_script_{name}"
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({"__file__": str(path), _MARK: True})
    return module


def _failure(error: BaseException, path: Path) -> str:
    lines = [
        at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == str(path)
    ]
    where = f"line {lines[-1]}" if lines else "the file"
    said = without_credentials(f"{type(error).__name__}: {error}").removesuffix(".")
    hint = " Its relative paths start at its own folder." * isinstance(error, FileNotFoundError)
    return f"{where} raised {said}.{hint}"
