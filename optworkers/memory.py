"""How much memory there is to work in."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


@cache
def node_memory() -> int:
    """In bytes: the machine's, or the container's limit if that is lower."""
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no such file, or "max"
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory
