"""Imports that wait for their first use, and imports of libraries that come with an extra."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import MetaPathFinder
from typing import Any

from optworkers.errors import InputError


def on_first_use(package: str, **homes: str) -> Callable[[str], Any]:
    """A `__getattr__` for a package, given the submodule in which each name lives."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return find


class _WithoutPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("optworkers' commands do without pandas", name=name)


def hide_pandas() -> None:
    """Few commands need pandas, but pyarrow spends 0.3 s importing it wherever it is installed."""
    sys.meta_path.insert(0, _WithoutPandas())


def allow_pandas() -> None:
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _WithoutPandas)]


class MissingExtraError(InputError, ModuleNotFoundError):
    """A refusal on the command line, and a failed import to a program that tests for one."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Put this around the imports of an extra. `purpose` starts the sentence of the error."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name}, which is not installed. "
            f"Install it with: pip install 'optworkers[{extra}]'"
        ) from error
