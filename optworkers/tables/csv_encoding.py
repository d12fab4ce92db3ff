"""Turns the first bytes of a CSV file into text."""

import chardet

from optworkers.errors import InputError

# A table has too few words to tell code pages apart: given the choice, "Müller" becomes Cyrillic.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def decode(location: str, head: bytes, named: str | None) -> tuple[str, str]:
    """The text, and the encoding of the whole file."""
    encoding = named or _detect(head)
    try:
        return head.decode(encoding).removeprefix("\ufeff"), encoding
    except UnicodeError:
        raise wrong_encoding(location) from None


def _detect(head: bytes) -> str:
    found = chardet.detect(
        head, max_bytes=len(head) + 1, include_encodings=ENCODINGS, compat_names=False
    )["encoding"]
    return "utf-8" if found is None or found == "ascii" else found


def wrong_encoding(location: str) -> InputError:
    return InputError(
        f"{location} is not text in the encoding expected. Save it as UTF-8, or name its "
        'encoding in the job: `encoding = "cp1252"`, say, under [csv] for Western European '
        "Windows text."
    )
