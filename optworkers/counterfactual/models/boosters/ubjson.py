"""Decodes Universal Binary JSON, the default format of XGBoost's model files.

treelite reads the trees from such a file, but not the names, the levels or the best round.
"""

import struct
from io import BytesIO
from typing import Any

NUMBERS = {b"i": "b", b"U": "B", b"I": "h", b"l": "i", b"L": "q", b"d": "f", b"D": "d"}
CONSTANTS = {b"T": True, b"F": False, b"Z": None}


def decode(content: bytes) -> Any:
    """Raises ValueError if it is damaged."""
    stream = BytesIO(content)
    try:
        return _value(stream, stream.read(1))
    except (KeyError, TypeError, OverflowError, struct.error) as error:
        raise ValueError(f"it is not UBJSON at byte {stream.tell():,}") from error


def _value(stream: BytesIO, marker: bytes) -> Any:
    if marker in CONSTANTS:
        return CONSTANTS[marker]
    if marker == b"S":
        return _text(stream, stream.read(1))
    if marker == b"[":
        return _array(stream)
    if marker == b"{":
        markers = iter(lambda: stream.read(1), b"}")
        return {_text(stream, marker): _value(stream, stream.read(1)) for marker in markers}
    return _numbers(stream, marker, 1)[0]


def _array(stream: BytesIO) -> list[Any]:
    marker = stream.read(1)
    if marker == b"$":
        kind, _, count_kind = (stream.read(1) for _ in range(3))
        return _numbers(stream, kind, _value(stream, count_kind))
    if marker == b"#":
        return [_value(stream, stream.read(1)) for _ in range(_value(stream, stream.read(1)))]
    items = []
    while marker != b"]":
        items.append(_value(stream, marker))
        marker = stream.read(1)
    return items


def _text(stream: BytesIO, length_kind: bytes) -> str:
    return stream.read(_numbers(stream, length_kind, 1)[0]).decode()


def _numbers(stream: BytesIO, kind: bytes, count: int) -> list[Any]:
    layout = struct.Struct(f">{count}{NUMBERS[kind]}")
    return list(layout.unpack(stream.read(layout.size)))
