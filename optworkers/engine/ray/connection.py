"""Starts an embedded Ray, or joins a cluster."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import ray
from ray import exceptions

from optworkers.engine.ray.embedded import embedded_ray
from optworkers.engine.ray.head import ask_head
from optworkers.engine.ray.ray_internals import has_node_here, without_worker_notices
from optworkers.errors import InputError, RunStoppedError

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_ONE_AT_A_TIME = threading.Lock()  # a process has one connection, and a run ends the one it made


@contextmanager
def connection(address: str | None, cores: int) -> Iterator[None]:
    """Join a cluster, or start an embedded Ray. A caller's own connection is used as it is."""
    with ExitStack() as stack:
        stack.enter_context(_ONE_AT_A_TIME)
        if ray.is_initialized():
            stack.close()  # runs can share the caller's, since none of them ends it
        else:
            stack.enter_context(without_worker_notices())
            with _keeping_sigterm_handler():
                stack.enter_context(_joined(address) if address else embedded_ray(cores, **_QUIET))
        _send_only_the_slice()
        yield


def may_join(address: str) -> bool:
    """False if Ray would search this machine for a node of that cluster in vain, for a minute."""
    return ray.is_initialized() or ask_head(lambda: has_node_here(address))


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        ask_head(lambda: ray.init(address, **_QUIET))
    except exceptions.AuthenticationError as error:
        raise InputError(
            f"The Ray cluster at {address} needs another token. "
            "Set RAY_AUTH_TOKEN to the cluster's, or RAY_AUTH_MODE=disabled if it has none."
        ) from error
    except RunStoppedError:
        raise
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        ask_head(ray.shutdown)


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _send_only_the_slice() -> None:
    """Pickling a slice of a batch would send all of the batch."""
    ray.util.register_serializer(pa.RecordBatch, serializer=_packed, deserializer=_unpacked)


def _packed(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _unpacked(packed: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(packed).read_next_batch()
