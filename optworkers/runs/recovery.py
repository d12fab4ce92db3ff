"""Finds how far a run has come from its files alone."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from optworkers.errors import InputError
from optworkers.io.storage import is_object_store
from optworkers.runs.folder import PIECES, RESULTS, RunFolder
from optworkers.runs.lease import read_holders
from optworkers.runs.manifest import is_of_this_release, read_manifest
from optworkers.runs.parts import Footer, Span, cut_into_parts, part_name, read_footer


@dataclass
class Part:
    """A planned span of rows, and what is stored of it."""

    span: Span
    whole: Footer | None = None
    pieces: list[Footer] = field(default_factory=list)  # disjoint, for the next revision

    @property
    def next_revision(self) -> int:
        return self.whole.revision + 1 if self.whole else 0

    @property
    def counts(self) -> Counter[str]:
        if self.whole:
            return self.whole.counts
        return sum((piece.counts for piece in self.pieces), Counter())


@dataclass
class Recovery:
    """What a run folder holds."""

    parts: list[Part]
    damaged: list[str]  # names of parts that cannot be read
    foreign: list[str]  # names in `results/` that the plan does not have

    @property
    def counts(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for part in self.parts:
            total.update(part.counts)
        return total


def recover(folder: RunFolder, rows: int, part_rows: int) -> Recovery:
    # Pieces first: in a live run, one that vanishes meanwhile is then found in its part.
    pieces = _footers(folder, [f"{PIECES}/{name}" for name in folder.names(PIECES)])
    present = {f"{RESULTS}/{name}" for name in folder.names(RESULTS) if not name.startswith(".")}
    planned = {part_name(span): span for span in cut_into_parts(rows, part_rows)}
    wholes = _footers(folder, sorted(present & planned.keys()))
    parts = [Part(span, wholes.get(name)) for name, span in planned.items()]
    for piece in sorted(filter(None, pieces.values()), key=_earliest_then_longest):
        _adopt(parts[piece.span.start // part_rows], piece)
    damaged = [name for name, footer in wholes.items() if footer is None]
    return Recovery(parts, damaged, sorted(present - planned.keys()))


def read_status(location: str) -> dict[str, Any]:
    """For `optworkers status`. `running` needs a live driver, so that a crash shows."""
    manifest = read_manifest(location)
    folder = RunFolder(location)
    try:
        driver = next((claim for claim in read_holders(folder) if claim.seems_alive()), None)
        manifest = manifest if driver else read_manifest(location)  # it may just have finished
        recovery = recover(folder, manifest["rows"], manifest["part_rows"])
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error}") from error
    counts = recovery.counts
    parts_done = sum(part.whole is not None for part in recovery.parts)
    is_finished = manifest["state"] == "finished" and parts_done == len(recovery.parts)
    return {
        "kind": manifest["kind"],
        "state": "running" if driver else "finished" if is_finished else "stopped",
        "rows": manifest["rows"],
        "rows_done": counts.total(),
        "parts": len(recovery.parts),
        "parts_done": parts_done,
        "counts": dict(counts.most_common()),
        "damaged_parts": recovery.damaged,
        "stop_reason": None if driver else manifest.get("stop_reason"),
        "can_resume": is_of_this_release(manifest),
        "driver": driver and {"host": driver.host, "pid": driver.pid, **(driver.progress or {})},
    }


def _footers(folder: RunFolder, names: list[str]) -> dict[str, Footer | None]:
    if not is_object_store(folder.filesystem):
        return {name: read_footer(folder, name) for name in names}
    with ThreadPoolExecutor(32) as readers:
        return dict(zip(names, readers.map(partial(read_footer, folder), names), strict=True))


def _earliest_then_longest(piece: Footer) -> tuple[int, int]:
    return piece.span.start, -piece.span.rows


def _adopt(part: Part, piece: Footer) -> None:
    """Pieces overlap when a worker that was presumed dead finished after all."""
    overlaps = part.pieces and piece.span.start < part.pieces[-1].span.stop
    if piece.revision == part.next_revision and not overlaps:
        part.pieces.append(piece)
