"""The nodes that a pool can give work to."""

import logging
import math
import time
from contextlib import suppress
from importlib import import_module
from typing import Any

import ray

from optworkers import __version__
from optworkers._util.wording import duration_in_words, span_in_words
from optworkers.engine.ray.head import ask_head
from optworkers.errors import RunStoppedError

AVOIDED_SECONDS = 600.0  # before a node whose storage failed gets another chance
SPREAD_SECONDS = 120.0  # of storage failing on node after node, before it is the storage's fault
WARNING_SECONDS = 60.0
VERSION_SECONDS = 30.0  # for the nodes to say which optworkers they have

_NODE_ID = "ray.io/node-id"  # a label of every node
_log = logging.getLogger(__name__)


class Nodes:
    def __init__(self, wait_for_workers: float) -> None:
        self._wait_for_workers = wait_for_workers
        self._avoided_until: dict[str, float] = {}
        self._failed_at: dict[str, float] = {}  # since the last answer from any node
        self._none_since: float | None = None
        self._warned_at = self.lost_at = -math.inf
        self.last_lost: set[str] = set()  # the nodes that went at `lost_at`
        self._hosts: dict[str, str] = {}
        self._look()

    @property
    def cpus(self) -> int:
        """Of the usable nodes. Raises if there were none for too long."""
        if time.monotonic() - self._looked_at > 1:
            self._look()
        return self._cpus

    def selector(self, *others: str) -> dict[str, str] | None:
        """Ray's `label_selector` for the usable nodes, and for any that an autoscaler may add."""
        excluded = [*self._avoided_until, *others]
        return {_NODE_ID: f"!in({','.join(excluded)})"} if excluded else None

    def is_alive(self, node: object) -> bool:
        self._look()
        return node in self._hosts

    def avoids(self, node: object) -> bool:
        return node in self._avoided_until

    def avoid(self, node: str, error: Exception) -> None:
        """Do without a node whose storage fails, unless it seems to fail on all."""
        is_last = not self._hosts.keys() - self._avoided_until.keys() - {node}
        # An autoscaler always has another node to try.
        failed_at = self._failed_at.setdefault(node, time.monotonic())
        if is_last or failed_at - min(self._failed_at.values()) > SPREAD_SECONDS:
            raise error
        if node not in self._avoided_until:
            _log.warning(
                "%s\nThat host gets no work for %s.", error, span_in_words(AVOIDED_SECONDS)
            )
        self._avoided_until[node] = time.monotonic() + AVOIDED_SECONDS
        self._look()

    def note_answer(self) -> None:
        self._failed_at.clear()

    def require_this_version(self) -> None:
        """To explain a worker's failure. A lambda travels as code, so any release can run it."""
        version = ray.remote(num_cpus=0)(lambda: import_module("optworkers").__version__)
        hosts = {
            version.options(label_selector={_NODE_ID: node}).remote(): host
            for node, host in self._hosts.items()
        }
        for ref in ray.wait(list(hosts), num_returns=len(hosts), timeout=VERSION_SECONDS)[0]:
            with suppress(ray.exceptions.RayError):
                try:
                    require_same_version(hosts[ref], ray.get(ref), __version__)
                except ImportError:
                    require_same_version(hosts[ref], None, __version__)

    def _look(self) -> None:
        nodes: list[dict[str, Any]] = ask_head(ray.nodes)
        now = self._looked_at = time.monotonic()
        if self._none_since is None:  # else the calls that wait would go on excluding the node
            self._avoided_until = {n: end for n, end in self._avoided_until.items() if end > now}
        cpus = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in nodes if n["Alive"]}
        if lost := self._hosts.keys() - cpus.keys():
            self.last_lost, self.lost_at = lost, now
        self._hosts = {
            n["NodeID"]: n["NodeManagerHostname"] for n in nodes if cpus.get(n["NodeID"])
        }
        self._cpus = sum(int(cpus[node]) for node in cpus.keys() - self._avoided_until.keys())
        if self._cpus:
            self._none_since, self._warned_at = None, -math.inf
        else:
            self._go_without(now)

    def _go_without(self, now: float) -> None:
        """Nodes that are busy with other jobs are waited for without limit; absent ones are not."""
        self._none_since = self._none_since or now
        left = self._none_since + self._wait_for_workers - now
        if left <= 0:
            raise RunStoppedError(
                f"The cluster has had no worker node for {span_in_words(self._wait_for_workers)}. "
                "Add one or check the autoscaler; `--wait-for-workers` allows more time."
            )
        if now - self._warned_at >= WARNING_SECONDS:
            self._warned_at = now
            limit = f"up to {duration_in_words(left)}" if left < math.inf else "without limit"
            _log.warning("The cluster has no worker node. Waiting %s for one.", limit)


def require_same_version(host: str, found: str | None, drivers: str) -> None:
    if found != drivers:
        has = f"optworkers {found}" if found else "no optworkers"
        raise RunStoppedError(
            f"The host {host} has {has}, but the driver has {drivers}. It answered no row. "
            "Install the same version on every node."
        )
