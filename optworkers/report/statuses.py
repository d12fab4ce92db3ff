"""What every report shows: how the rows ended, and why some have no answer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow.compute as pc

from optworkers._util.wording import counted
from optworkers.errors import ERROR, INVALID_INPUT
from optworkers.io.tables import python_rows
from optworkers.report.page import Card, Cell, Colour, Sentence, isolated
from optworkers.runs.results import Results

MESSAGES_PER_STATUS = 3
MEANINGS = {
    "optimal": ("the best answer, proved", Colour.BLUE),
    "scored": ("given a score", Colour.BLUE),
    "feasible": ("valid, not proved best", Colour.SKY),
    "satisfied": ("needs no change", Colour.TEAL),
    "infeasible": ("proved impossible", Colour.RED),
    "unknown": ("no answer, no proof", Colour.AMBER),
    INVALID_INPUT: ("a cell is unusable", Colour.GREY),
    ERROR: ("failed; run again", Colour.INK),
}
UNANSWERED = ("infeasible", "unknown", INVALID_INPUT, ERROR)


class StatusCount(NamedTuple):
    status: str
    rows: int
    meaning: str
    colour: Colour


def outcomes(statuses: Mapping[str, int]) -> list[StatusCount]:
    """Each status with its meaning; none where every row simply has its answer."""
    if set(statuses) <= {"optimal", "scored"}:
        return []
    return [
        StatusCount(status, rows, *MEANINGS.get(status, ("", Colour.GREY)))
        for status, rows in statuses.items()
    ]


def left_out(statuses: Mapping[str, int], ignored: Sequence[str]) -> str:
    """A sentence on the rows that the headline and the figures say nothing about, if any."""
    counts = {name: statuses[name] for name in (*ignored, INVALID_INPUT, ERROR) if name in statuses}
    rows, total = sum(counts.values()), sum(statuses.values())
    if rows in (0, total):
        return ""
    which = ", ".join(f"{count:,} `{status}`" for status, count in counts.items())
    return f"This leaves out {rows:,} of {counted(total, 'row')}: {which}."


def unanswered_card(results: Results, statuses: Mapping[str, int]) -> Card:
    """The first few messages of each status that leaves a row without an answer."""
    wanted = {status: min(statuses.get(status, 0), MESSAGES_PER_STATUS) for status in UNANSWERED}
    rows: list[list[Cell]] = []
    for records in results.batches([key_column(results), "status", "message"]):
        for status in [status for status, count in wanted.items() if count]:
            found = records.filter(pc.equal(records["status"], status))[: wanted[status]]
            wanted[status] -= found.num_rows
            rows += [
                [key_of(results, each), status, Sentence(each["message"] or "")]
                for each in python_rows(found)
            ]
        if not any(wanted.values()):
            break
    return Card(
        "Rows without an answer",
        header=[isolated(key_column(results)), "Status", "Why"],
        rows=rows,
        total_rows=sum(statuses.get(status, 0) for status in UNANSWERED),
        selection="the first of each status",
        wide=True,
    )


def key_column(results: Results) -> str:
    """The column by which the user knows a row."""
    return results.job["id"] or "row"


def key_of(results: Results, record: Mapping[str, Any]) -> str:
    key = record[key_column(results)]
    return "" if key is None else str(key)


def show_command(results: Results) -> str:
    """The command that describes one row; none where the results are in no folder."""
    which = "--row N" if results.job["id"] is None else "ID"
    return f"optworkers show RUN_FOLDER {which}" if results.location else ""
