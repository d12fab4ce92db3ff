"""Turns the first bytes of a CSV file into text."""

import re
from collections.abc import Collection

import chardet

from optworkers.errors import InputError
from optworkers.tables.columns import fold

WESTERN = "cp1252"
CODE_PAGES = [WESTERN, "cp1250", "cp1251", "cp1253", "cp1254", "cp932", "gb18030", "cp949"]
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", *CODE_PAGES]
CELL = re.compile(r"[^,;\t|]+")


def decode(
    location: str, head: bytes, named: str | None, names: Collection[str]
) -> tuple[str, str]:
    """The text, and the encoding of the whole file. `names` are the job's columns, folded."""
    encoding = (
        named
        or chardet.detect(
            head, max_bytes=len(head) + 1, include_encodings=ENCODINGS, compat_names=False
        )["encoding"]
    )
    if encoding is None or encoding == "ascii":
        encoding = "utf-8"
    elif not named and encoding in CODE_PAGES:
        _refuse_two_readings(location, head, encoding, names)
        encoding = WESTERN
    try:
        return head.decode(encoding).removeprefix("\ufeff"), encoding
    except UnicodeError:
        raise wrong_encoding(location) from None


def wrong_encoding(location: str) -> InputError:
    return InputError(
        f"{location} is not text in the encoding expected. Save it as UTF-8, or name its "
        'encoding in the job: `encoding = "cp1252"`, say, under [csv] for Western European '
        "Windows text."
    )


def _refuse_two_readings(location: str, head: bytes, likely: str, names: Collection[str]) -> None:
    """A table has too few words to rule out the commonest code page, so the user must."""
    for number, line in enumerate(head.splitlines(), 1):
        readings = (CELL.findall(line.decode(page, errors="replace")) for page in (likely, WESTERN))
        for cell, western in zip(*readings, strict=False):
            if cell != western and fold(western.strip('"')) not in names:
                raise InputError(
                    f"{location}: line {number}: {cell[:40]!r} could also be {western[:40]!r}. "
                    f'Under [csv] in the job, set `encoding = "{likely}"` for the first or '
                    f'`encoding = "{WESTERN}"` for the second. Or save the file as UTF-8.'
                )
