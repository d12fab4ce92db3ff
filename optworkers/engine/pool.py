"""Copies of one object that take calls: the contract, and the pools within this process."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple, Protocol

from threadpoolctl import threadpool_limits

from optworkers.errors import RunStoppedError

MOST_CRASHES = 3  # of one call, before it is taken to be the cause
WAIT_SECONDS = 0.25


class Call(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    ticket: Any  # the caller's own note of what the call is for


class Lost(NamedTuple):
    """Stands for the result of a call whose worker died."""

    reason: str
    crashed: bool  # false if the whole node went, which is no fault of the call


class Pool(Protocol):
    @property
    def capacity(self) -> int:
        """How many workers the nodes that are present could hold; at least 1."""

    @property
    def size(self) -> int:
        """How many workers are up."""

    def resize(self, wanted: int) -> None:
        """Ask for this many workers, even beyond `capacity`. Busy ones are never stopped."""

    def has_room(self) -> bool:
        """Whether a call may be submitted now."""

    def submit(self, call: Call) -> None: ...

    def wait(self) -> list[tuple[Call, Any]]:
        """The calls that ended, each with its result or `Lost`. Returns none after a while."""

    def close(self) -> None: ...


class LocalPool:
    """One worker: the calling thread."""

    capacity = size = 1

    def __init__(self, factory: Callable[..., Any], shared: Sequence[Any]) -> None:
        self._worker = factory(*shared)
        self._thread_limits = threadpool_limits(1)  # as on Ray, so that sums round alike
        self._calls: list[Call] = []

    def resize(self, wanted: int) -> None:
        pass

    def has_room(self) -> bool:
        return not self._calls

    def submit(self, call: Call) -> None:
        self._calls.append(call)

    def wait(self) -> list[tuple[Call, Any]]:
        calls, self._calls = self._calls, []
        return [(call, getattr(self._worker, call.method)(*call.arguments)) for call in calls]

    def close(self) -> None:
        self._thread_limits.restore_original_limits()


class ThreadPool(LocalPool):
    """One worker, with several calls at once. Closing waits for them, so they must be short."""

    def __init__(self, factory: Callable[..., Any], shared: Sequence[Any], threads: int) -> None:
        super().__init__(factory, shared)
        self.capacity = self.size = threads
        self._threads = futures.ThreadPoolExecutor(threads)
        self._running: dict[futures.Future[Any], Call] = {}

    def has_room(self) -> bool:
        return len(self._running) < self.size

    def submit(self, call: Call) -> None:
        method = getattr(self._worker, call.method)
        self._running[self._threads.submit(method, *call.arguments)] = call

    def wait(self) -> list[tuple[Call, Any]]:
        ended, _ = futures.wait(self._running, WAIT_SECONDS, futures.FIRST_COMPLETED)
        return [(self._running.pop(future), future.result()) for future in ended]

    def close(self) -> None:
        self._threads.shutdown()
        super().close()


class PoolWorkers:
    """The `Workers` of the protocol: a pool that repeats lost calls."""

    def __init__(self, pool: Pool, most: int) -> None:
        self._pool = pool
        self._most = most

    @property
    def size(self) -> int:
        return min(self._most, self._pool.capacity)

    def map(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        this_map = object()  # calls of a map that its caller abandoned may still end
        queue = deque(Call(method, each, (this_map, at)) for at, each in enumerate(arguments))
        crashes: Counter[int] = Counter()
        unanswered = len(queue)
        while unanswered:
            self._pool.resize(self._most)
            while queue and self._pool.has_room():
                self._pool.submit(queue.popleft())
            for call, result in self._pool.wait():
                owner, position = call.ticket
                if owner is not this_map:
                    continue
                if isinstance(result, Lost):
                    crashes[position] += result.crashed
                    require_few_crashes(crashes[position], result)
                    queue.appendleft(call)
                else:
                    unanswered -= 1
                    yield position, result


def require_few_crashes(crashes: int, last: Lost) -> None:
    if crashes >= MOST_CRASHES:
        raise RunStoppedError(f"Workers keep dying. The last one: {last.reason}")
