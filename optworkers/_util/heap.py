"""Keeps the memory of one batch's arrays for the next batch."""

from functools import cache

import numpy as np

LARGEST_KEPT_BYTES = 30 * 2**20  # glibc follows no block above 32 MiB


@cache
def keep_freed_memory() -> None:
    """Free one large block, untouched. glibc then keeps smaller ones for reuse: see mallopt(3).

    Otherwise it returns them to the system after each batch, and the page faults of the next take
    a quarter of a quick job's time.
    """
    np.empty(LARGEST_KEPT_BYTES, np.uint8)
