"""Pools of Ray actors and of Ray tasks."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import ray
from ray import exceptions
from threadpoolctl import threadpool_limits

from optworkers import __version__
from optworkers.engine.pool import WAIT_SECONDS, Call, Lost, require_few_crashes
from optworkers.engine.ray.embedded import restore_home
from optworkers.engine.ray.head import ask_head
from optworkers.engine.ray.nodes import Nodes, require_same_version
from optworkers.errors import InputError, RunStoppedError
from optworkers.io.storage import may_pass, without_credentials

IDLE_SECONDS = 5.0  # before a spare actor is released; a slice under way may yet leave it work
SUSPECT_SECONDS = 10.0  # after a node is lost, for the tasks that were not on it to end
FEWEST_PENDING = 16  # requests beyond the present nodes, which make an autoscaler add more

_NODE_LOST = Lost("its node was lost.", crashed=False)
_STORAGE_LOST = Lost("its storage failed.", crashed=False)


class _Stranded(NamedTuple):
    """Stands for the result of a call that storage failed, which may be so on that node alone."""

    node: str
    error: OSError


class _Host:
    """Holds a worker inside a Ray process."""

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def start(self, recipe: list[ray.ObjectRef], version: str) -> _Stranded | None:
        require_same_version(socket.gethostname(), __version__, version)
        restore_home()
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
        pa.set_cpu_count(1)
        factory, shared = ray.get(recipe[0])  # only now, as unpickling imports the kernels
        self._worker = self._unless_stranded(factory, shared)
        threadpool_limits(1)
        return self._worker if isinstance(self._worker, _Stranded) else None

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return self._unless_stranded(getattr(self._worker, method), arguments)

    def _unless_stranded(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        try:
            return function(*arguments)
        except (OSError, InputError) as error:
            if isinstance(error, InputError) and not may_pass(error):
                raise
            said = f"The host {socket.gethostname()} cannot use the storage: {error}"
            return _Stranded(self.node(), OSError(without_credentials(said)))


_hosts: dict[str, _Host] = {}  # Ray reuses a process for many tasks


def _call_as_task(
    recipe: list[ray.ObjectRef], version: str, method: str, arguments: tuple[Any, ...]
) -> Any:
    if (key := recipe[0].hex()) not in _hosts:
        host = _Host()
        if stranded := host.start(recipe, version):
            return stranded
        _hosts.clear()
        _hosts[key] = host
    return _hosts[key].call(method, arguments)


class _RayPool:
    def __init__(
        self, factory: Callable[..., Any], shared: Sequence[Any], most: int | None, nodes: Nodes
    ) -> None:
        self._recipe = [ray.put((factory, shared))]  # in a list, or Ray would unpickle it early
        self._most = most
        self._nodes = nodes

    @property
    def capacity(self) -> int:
        return max(1, self._limited(self._nodes.cpus))

    def _limited(self, wanted: int) -> int:
        """Demand may double the cluster at each step, without flooding Ray with requests."""
        cpus = self._nodes.cpus
        return min(wanted, self._most or wanted, cpus + max(cpus, FEWEST_PENDING))

    def _outcome(self, ref: ray.ObjectRef) -> Any:
        """A call's result, or `Lost`. What the call itself raised is raised here."""
        try:
            result = _result(ref)
        except exceptions.RayError as error:
            self._nodes.require_this_version()  # another release may fail before it can say so
            raise RunStoppedError(f"A worker failed: {error}") from error
        if isinstance(result, _Stranded):
            self._nodes.avoid(*result)
            return _STORAGE_LOST
        if result is not None and not isinstance(result, Lost):
            self._nodes.note_answer()
        return result


class TaskPool(_RayPool):
    """Plain remote tasks. Those that wait for a CPU are the demand that an autoscaler sees."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._task: Any = ray.remote(num_cpus=1, max_retries=0)(_call_as_task)
        self._calls: dict[ray.ObjectRef, tuple[Call, float]] = {}  # and when each was sent
        self._wanted = 0

    @property
    def size(self) -> int:
        return min(self._wanted, self._nodes.cpus)

    def resize(self, wanted: int) -> None:
        self._wanted = self._limited(wanted)

    def has_room(self) -> bool:
        return len(self._calls) < self._wanted

    def submit(self, call: Call) -> None:
        # Like tasks share their requests for workers, and one may be stuck at a lost node.
        selector = self._nodes.selector(*self._nodes.last_lost)
        task = self._task.options(label_selector=selector) if selector else self._task
        ref = task.remote(self._recipe, __version__, call.method, call.arguments)
        self._calls[ref] = call, time.monotonic()

    def wait(self) -> list[tuple[Call, Any]]:
        ended = [(self._calls.pop(ref)[0], self._outcome(ref)) for ref in _ended(list(self._calls))]
        # Ray waits for minutes on a task whose node fell silent, and does not tell where a task is.
        lost_at = self._nodes.lost_at
        if time.monotonic() - lost_at > SUSPECT_SECONDS:
            for ref in [ref for ref, (_, sent_at) in self._calls.items() if sent_at < lost_at]:
                ray.cancel(ref, force=True)
                ended.append((self._calls.pop(ref)[0], _NODE_LOST))
        return ended

    def close(self) -> None:
        for ref in self._calls:
            ray.cancel(ref, force=True)


@dataclass(eq=False)
class _Actor:
    handle: Any
    node: ray.ObjectRef
    avoids_nodes: bool
    call: Call | None = None  # None while it starts
    idle_since: float = 0.0

    def kill(self) -> None:
        ask_head(partial(ray.kill, self.handle))


class ActorPool(_RayPool):
    """Long-lived actors, replaced here when lost and released when no longer wanted."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._host: Any = ray.remote(num_cpus=1, max_restarts=0)(_Host)
        self._starting: dict[ray.ObjectRef, _Actor] = {}
        self._busy: dict[ray.ObjectRef, _Actor] = {}
        self._idle: list[_Actor] = []  # the longest idle first
        self._failed_starts = 0

    @property
    def size(self) -> int:
        return len(self._busy) + len(self._idle)

    def resize(self, wanted: int) -> None:
        wanted = self._limited(wanted)
        if not (selector := self._nodes.selector()):  # a request keeps the one it was made with
            for ref in [ref for ref, actor in self._starting.items() if actor.avoids_nodes]:
                self._starting.pop(ref).kill()
        while self.size + len(self._starting) < wanted:
            handle = ask_head(self._host.options(label_selector=selector).remote)
            actor = _Actor(handle, handle.node.remote(), bool(selector))
            self._starting[handle.start.remote(self._recipe, __version__)] = actor
        while self._starting and self.size + len(self._starting) > max(wanted, self.capacity):
            self._starting.popitem()[1].kill()
        long_ago = time.monotonic() - IDLE_SECONDS
        while self._idle and self.size > wanted and self._idle[0].idle_since < long_ago:
            self._idle.pop(0).kill()

    def has_room(self) -> bool:
        return bool(self._idle)

    def submit(self, call: Call) -> None:
        actor = self._idle.pop()
        actor.call = call
        self._busy[actor.handle.call.remote(call.method, call.arguments)] = actor

    def wait(self) -> list[tuple[Call, Any]]:
        ended = []
        for ref in _ended([*self._busy, *self._starting]):
            result = self._outcome(ref)
            actor = self._busy.pop(ref, None) or self._starting.pop(ref)
            if isinstance(result, Lost) and not self._nodes.is_alive(_result(actor.node)):
                result = _NODE_LOST
            if actor.call is None:
                self._note_start(result)
            else:
                ended.append((actor.call, result))
            if isinstance(result, Lost):
                actor.kill()
            else:
                actor.idle_since = time.monotonic()
                self._idle.append(actor)
        if self._nodes.selector():
            for actor in [each for each in self._idle if self._nodes.avoids(_result(each.node))]:
                self._idle.remove(actor)
                actor.kill()
        return ended

    def close(self) -> None:
        with suppress(RunStoppedError):  # without a head, they end by themselves
            for actor in (*self._idle, *self._busy.values(), *self._starting.values()):
                actor.kill()

    def _note_start(self, result: Any) -> None:
        if not isinstance(result, Lost):
            self._failed_starts = 0
        elif not self.size:
            self._failed_starts += result.crashed
            require_few_crashes(self._failed_starts // self.capacity, result)


def _ended(refs: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
    """Wait a little for one call to end, then collect all that have."""
    ready, _ = ray.wait(refs, timeout=WAIT_SECONDS)
    if ready and len(refs) > 1:
        ready, _ = ray.wait(refs, num_returns=len(refs), timeout=0)
    return ready


def _result(ref: ray.ObjectRef) -> Any:
    try:
        return ray.get(ref)
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | RunStoppedError):
            raise error.cause from None
        raise
    except exceptions.OutOfMemoryError:
        return Lost("it ran out of memory.", crashed=True)
    except exceptions.WorkerCrashedError:
        return Lost("its process died.", crashed=True)
    except exceptions.ActorDiedError as error:
        if error.actor_init_failed:
            raise
        return _NODE_LOST if error.preempted else Lost("its process died.", crashed=True)
    except (
        exceptions.ActorUnavailableError,
        exceptions.NodeDiedError,
        exceptions.LocalRayletDiedError,
        exceptions.ObjectLostError,
    ):
        return _NODE_LOST
