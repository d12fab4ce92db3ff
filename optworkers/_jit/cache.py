"""Where compiled kernels are kept, so that they never go stale.

numba's own cache misses a change to a callee or a constant in another file, and sits in the
package's folder, which may be read-only. Here each module's kernels are cached in the user's cache
folder, under a digest of all that the module takes from the package.
"""

import hashlib
import logging
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType

import numba
import numpy as np
import platformdirs

from optworkers._util.wording import counted

# These shape no compiled code.
_PLUMBING = {__name__, "optworkers._jit.numba_internals", "optworkers._jit.interpreter"}
_log = logging.getLogger(__name__)


class _CompileNotices:
    """Tells the user that the cache is being filled, and keeps saying how far it has come."""

    pause_seconds = 5.0

    def __init__(self) -> None:
        self._begun = self._done = 0  # kernels; a caller is begun before its callees and done after
        self._ticker: threading.Thread | None = None

    @contextmanager
    def kernel(self) -> Iterator[None]:
        if not self._begun:
            _log.warning("Compiling kernels for this machine. This happens once.")
        self._begun += 1
        if not (self._ticker and self._ticker.is_alive()):
            self._ticker = threading.Thread(target=self._tick, daemon=True)
            self._ticker.start()
        try:
            yield
        finally:
            self._done += 1

    def _tick(self) -> None:
        start = time.monotonic()
        while True:
            time.sleep(self.pause_seconds)
            if self._done == self._begun:
                return
            seconds = time.monotonic() - start
            _log.warning("Compiling: %s done in %.0f s", counted(self._done, "kernel"), seconds)


compile_notices = _CompileNotices()


@cache
def cache_folder() -> Path:
    """Where compiled kernels are kept: a private temporary folder if the usual is read-only."""
    usual = Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_path("optworkers"))
    with suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=usual).close()
        return usual
    private = Path(tempfile.gettempdir()) / f"optworkers-kernels-{os.getuid()}"
    private.mkdir(mode=0o700, exist_ok=True)
    if private.lstat().st_uid != os.getuid():  # the cache holds code: never load another user's
        private = Path(tempfile.mkdtemp(prefix=private.name))
    _copy_missing(usual, private)
    return private


def _copy_missing(source: Path, target: Path) -> None:
    """numba cannot load from a read-only cache, such as one built into an image."""
    with suppress(OSError):
        for file in source.rglob("*.nb[ci]"):
            copy = target / file.relative_to(source)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy.with_suffix(f".{os.getpid()}")).replace(copy)


@cache
def source_digest(module_name: str) -> str:
    """Covers the module, the modules whose functions and classes it imports, and constants."""
    digest = hashlib.sha256(numba.__version__.encode())
    digest.update(Path(__file__).with_name("decorators.py").read_bytes())
    for name in sorted(_with_its_imports(module_name, set(_PLUMBING)) - _PLUMBING):
        digest.update(_contents(name, len(vars(sys.modules[name]))))
    return digest.hexdigest()[:16]


@cache
def _contents(module_name: str, n_names: int) -> bytes:
    """Its source and constants. `n_names` tells a module that is still loading from the whole."""
    module = sys.modules[module_name]
    values = [value for key, value in list(vars(module).items()) if not key.startswith("__")]
    constants = (b"\0".join(_frozen(value)) for value in values)
    return Path(module.__file__ or "").read_bytes() + b"".join(constants)


def _frozen(value: object) -> Iterator[bytes]:
    """What numba would compile in as a constant. Such a value does not know its home module."""
    if isinstance(value, int | float | str | bytes | np.generic | np.dtype | numba.types.Type):
        yield f"{value!r};".encode()
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, tuple):
        for item in value:
            yield from _frozen(item)


def _with_its_imports(module_name: str, seen: set[str]) -> set[str]:
    seen.add(module_name)
    for value in list(vars(sys.modules[module_name]).values()):
        is_module = isinstance(value, ModuleType)
        home = getattr(value, "__name__" if is_module else "__module__", None)
        if not isinstance(home, str) or not home.startswith("optworkers.") or home in seen:
            continue
        # A package also lists whichever of its submodules this process happens to have imported.
        if not (is_module and home.startswith(f"{module_name}.")):
            _with_its_imports(home, seen)
    return seen
