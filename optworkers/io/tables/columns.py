"""Matches the names that a job uses to a table's columns."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum

from optworkers._util.wording import listed
from optworkers.errors import InputError, did_you_mean

# Batches from a CSV file carry this column too: why a row could not be read, or null.
UNREADABLE = "optworkers:unreadable"
# The usual spellings of an empty cell, in lower case.
MISSING = r"|na|n/a|n.a.|#n/a|<na>|nan|null|none|\n|-|--|?|.".split("|")  # noqa: SIM905
MOST_NUMERIC_LEVELS = 50  # a column with more different numbers holds measurements


class ColumnType(StrEnum):
    """What a job does with a column, which decides how a CSV file's text is read."""

    NUMBER = "number"
    LEVEL = "level"
    ANY = "any"  # numbers if all but a few strays are, else text
    COPY = "copy"  # goes to the results unchanged: `007` stays `007`


Columns = Mapping[str, ColumnType]
FREE_FORM = (ColumnType.ANY, ColumnType.COPY)  # such a column may hold anything, at any length


class MissingColumnError(InputError):
    column: str  # the first that is missing, for a caller who can say what it was for


def fold(name: str) -> str:
    """A name without what people do not mean: letter case, stray spaces, Unicode forms."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_numeric(
    numbers: int, words: int, distinct_numbers: int, most_levels: int = MOST_NUMERIC_LEVELS
) -> bool:
    """Whether a column with this many cells of numbers and of words is no category.

    A word among measurements is a fault of its row; `0`, `1`, `2`, `3+` are levels.
    """
    words_are_strays = words <= max(1, numbers // 100) or distinct_numbers > most_levels
    return not words or (numbers > words and words_are_strays)


def find_columns(location: str, header: Sequence[str], wanted: Collection[str]) -> dict[str, int]:
    """The position of each wanted name that the header has. An exact spelling comes first."""
    alike: dict[str, list[int]] = defaultdict(list)
    for position, name in enumerate(header):
        alike[fold(name)].append(position)
    claimed, found = set(wanted), {}
    for name in wanted:
        candidates = alike.get(fold(name), [])
        exact = [position for position in candidates if header[position] == name]
        matches = exact or [position for position in candidates if header[position] not in claimed]
        if len(matches) > 1:
            raise InputError(
                f"{location}: columns {matches[0] + 1} and {matches[1] + 1} are both called "
                f"{name!r}. Rename or remove one."
            )
        if matches:
            found[name] = matches[0]
    return found


def require_columns(
    location: str, header: Sequence[str], wanted: Collection[str]
) -> dict[str, int]:
    """The position of each wanted name, refusing a table that lacks any."""
    found = find_columns(location, header, wanted)
    missing = [name for name in wanted if name not in found]
    if not missing:
        return found
    taken = set(found.values())
    unused = [name for position, name in enumerate(header) if position not in taken]
    others = f", nor {_quoted(missing[1:])}" if missing[1:] else ""
    hint = did_you_mean(missing[0], unused) or f" Its columns are {_quoted(header)}."
    error = MissingColumnError(
        f"{location} has no column {missing[0]!r}{others}.{hint} "
        "Correct the name in the job or in the table."
    )
    error.column = missing[0]
    raise error


def data_columns(
    location: str, header: Sequence[str], expected: Sequence[str], index: Collection[str] = ()
) -> list[str]:
    """A header's names without a stored index, and with the expected ones spelt as given."""
    spelling = {place: name for name, place in find_columns(location, header, expected).items()}
    names = [
        spelling.get(position, name)
        for position, name in enumerate(header)
        if position in spelling or not (name in index or is_unnamed(name))
    ]
    find_columns(location, header, names)  # refuses a name that occurs twice
    return names


def is_unnamed(name: str) -> bool:
    """Whether this is what pandas leaves of an index that had no name."""
    return re.fullmatch(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__", name) is not None


def _quoted(names: Sequence[str]) -> str:
    return listed(repr(name[:60]) for name in names)
