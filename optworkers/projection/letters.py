"""Compact Jacobians as text, the form in which results store them: a letter for each node."""

import numpy as np

from optworkers.projection.lanes import LANES, lane_kernel
from optworkers.projection.masks import FOLLOWS, FREE, Bits

# Held; moved by proposals only; by the total only; free to be moved by both.
HELD, PROPOSALS, TOTAL, BOTH = b"hptf"


def to_letters(masks: Bits, rows: int) -> Bits:
    """ASCII codes, (rows, nodes but the root)."""
    letters = np.empty((rows, masks.shape[2] - 1), np.uint8)
    _spell(masks, letters)
    return letters


@lane_kernel
def _spell(masks: Bits, letters: Bits) -> None:
    for row in range(len(letters)):
        tile, bit = row // LANES, np.uint8(1 << (row % LANES))
        for node in range(letters.shape[1]):
            free, follows = masks[tile, FREE, node] & bit, masks[tile, FOLLOWS, node] & bit
            if_free, if_held = BOTH if follows else PROPOSALS, TOTAL if follows else HELD
            letters[row, node] = if_free if free else if_held


def from_letters(letters: Bits) -> Bits:
    """The masks that `to_letters` was given."""
    flags = np.zeros((len(letters), 2, letters.shape[1] + 1), np.bool_)
    flags[:, FREE, :-1] = (letters == PROPOSALS) | (letters == BOTH)
    flags[:, FOLLOWS, :-1] = (letters == TOTAL) | (letters == BOTH)
    return np.packbits(flags, axis=0, bitorder="little")
