"""The environment that keeps an embedded Ray private to this machine and this user."""

import os
import secrets
import site
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

_USERS_HOME = "OPTWORKERS_USERS_HOME"


def embedded_environment() -> AbstractContextManager[None]:
    """Loopback only, no usage reports, and a token so that other users cannot run code on it."""
    return _environment(
        {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
    )


@contextmanager
def private_home(folder: Path) -> Iterator[None]:
    """Without a cluster file in HOME, a Ray head asks cloud metadata addresses where it is."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    users_home = os.path.expanduser("~")  # noqa: PTH111 (pathlib raises if there is none)
    settings = {"HOME": str(folder), _USERS_HOME: users_home, "PYTHONUSERBASE": site.getuserbase()}
    with _environment(settings):
        yield


def restore_home() -> None:
    """On a worker, bring back the user's credentials and kernel cache."""
    if _USERS_HOME in os.environ:
        os.environ["HOME"] = os.environ[_USERS_HOME]


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
