"""Starts an embedded Ray, or joins a cluster."""

import logging
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray import exceptions

from optworkers.engine.on_ray.embedded import private_home
from optworkers.errors import InputError

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


@contextmanager
def connection(address: str | None, cores: int) -> Iterator[None]:
    """Join a cluster, or start an embedded Ray. A caller's own connection is used as it is."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="optworkers-")))
            stack.callback(ray.shutdown)
            with _keeping_sigterm_handler():
                _join(address) if address else _start(home, cores)
        _send_only_the_slice()
        yield


def _start(home: Path, cores: int) -> None:
    with private_home(home):
        ray.init("local", num_cpus=cores, num_gpus=0, include_dashboard=False, **_QUIET)


def _join(address: str) -> None:
    try:
        ray.init(address, **_QUIET)
    except exceptions.AuthenticationError as error:
        raise InputError(
            f"The Ray cluster at {address} refused the token. "
            "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's."
        ) from error
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error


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
