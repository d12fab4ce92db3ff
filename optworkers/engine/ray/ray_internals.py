"""Every private name of Ray that the package uses. Check this module when Ray is upgraded.

Each is looked up only by the function that needs it, so a change in one breaks nothing else.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

AGENT_COMMAND = re.compile(r"ray::\w+Agent|/agent(/main)?\.py")  # the raylet's helper processes


@contextmanager
def settings_in_force(environment: dict[str, str]) -> Iterator[None]:
    """Set an embedded Ray's variables, though Ray reads some of them only once."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    def read_again() -> None:
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    constants: dict[str, Any] = {
        "ENABLE_RAY_CLUSTER": False,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    }
    try:
        with patch.dict(os.environ, environment), patch.multiple(ray_constants, **constants):
            read_again()
            yield
    finally:
        read_again()


@contextmanager
def without_worker_notices() -> Iterator[None]:
    """Ray's notes on lost workers and waiting requests describe what is routine here."""
    with ExitStack() as stack:
        with suppress(ImportError, AttributeError):  # the notes do no harm
            stack.enter_context(patch("ray._private.worker._worker_logs_enabled", False))
        yield


def has_node_here(address: str) -> bool:
    """Whether this machine runs a node of that cluster. In doubt it does, and `ray.init` tells."""
    try:
        from ray._private.services import find_node_ids
        from ray._raylet import GcsClient  # type: ignore[attr-defined]

        here = find_node_ids()
        return bool(here) and any(
            node.hex() in here for node in GcsClient(address=address).get_all_node_info()
        )
    except Exception:
        return True


def jobs_client(address: str, timeouts: tuple[float, float]) -> Any:
    """Ray's own client waits for ever on a host that does not answer."""
    from ray.job_submission import JobSubmissionClient

    class ImpatientClient(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(*arguments, timeout=timeouts, **options)

    return ImpatientClient(address)
