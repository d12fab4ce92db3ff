"""Numbers as the command line words them."""

from collections import Counter
from collections.abc import Mapping


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counts_in_words(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in Counter(counts).most_common())


def duration_in_words(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60:,} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
