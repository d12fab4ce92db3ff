"""Decides which rows a worker gets next, and what follows from each outcome."""

import logging
import math
from collections import Counter, deque
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from optworkers.engine.pool import MOST_CRASHES, Call, Lost, require_few_crashes
from optworkers.engine.worker import Assignment, Receipt
from optworkers.errors import ERROR, RunStoppedError
from optworkers.runs.feed import InputFeed
from optworkers.runs.parts import Span
from optworkers.runs.recovery import Part

SECONDS_PER_NEW_WORKER = 10.0  # of remaining work, to ask a cluster to grow by one worker
MOST_HELD_BYTES = 1 << 30  # of input that the driver keeps for parts under way
CRASH_SPLIT = 16  # a new worker costs far more than a piece, so search widely, not by halves
HOPELESS_ROWS = 8  # given up on while no row has been answered

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PartStep:
    """Rows of a part to answer or, with no span, its pieces to merge."""

    part: Part
    span: Span | None
    crashes: int = 0
    give_up: str | None = None


class Pace:
    """One worker's seconds per row: a guess at first, then an average that favours recent rows."""

    def __init__(self, guess: float) -> None:
        self.seconds_per_row = guess
        self.seconds_measured = 0.0
        self._seconds = self._rows = 0.0

    def add(self, rows: int, seconds: float) -> None:
        self.seconds_measured += seconds
        self._seconds = 0.95 * self._seconds + seconds
        self._rows = 0.95 * self._rows + rows
        self.seconds_per_row = self._seconds / max(self._rows, 1)


class Scheduler:
    """Parts are opened in order, and what is left of an open part goes before a new one."""

    def __init__(self, parts: list[Part], retry: Set[str], seconds_per_row: float) -> None:
        self.counts: Counter[str] = Counter()  # of the rows that need no more work
        self.pace = Pace(seconds_per_row)
        self.feed: InputFeed | None = None  # None while workers read the input themselves
        self.calls_out = 0
        self._rows = parts[-1].span.stop
        self._unopened: deque[Part] = deque()
        self._steps: deque[PartStep] = deque()
        self._held: dict[Span, pa.RecordBatch] = {}
        for part in parts:
            self._take_stock(part, retry)

    @property
    def is_done(self) -> bool:
        return not (self._unopened or self._steps or self.calls_out)

    @property
    def rows_left(self) -> int:
        return self._rows - self.counts.total()

    @property
    def seconds_left(self) -> float:
        """For one worker."""
        return self.rows_left * self.pace.seconds_per_row

    def workers_wanted(self, capacity: int) -> int:
        """As many as have something to do, and more than fit only if much work remains."""
        calls = len(self._unopened) + len(self._steps) + self.calls_out
        worth_adding = min(self.rows_left, math.ceil(self.seconds_left / SECONDS_PER_NEW_WORKER))
        return max(min(calls, capacity), worth_adding)

    def next_call(self) -> Call | None:
        if not self._steps and self._unopened and self._held_bytes() < MOST_HELD_BYTES:
            self._open(self._unopened.popleft())
        if not self._steps:
            return None
        step = self._steps.popleft()
        self.calls_out += 1
        part, span = step.part, step.span
        if span is None:
            return Call("merge", (part.span, part.pieces), step)
        rows = self._held.get(part.span)
        if rows is not None:
            rows = rows.slice(span.start - part.span.start, span.rows)
        task = Assignment(part.span, part.next_revision, span, rows, step.give_up)
        return Call("answer", (task,), step)

    def settle(self, call: Call, result: Any, capacity: int) -> None:
        self.calls_out -= 1
        if isinstance(result, Lost):
            self._steps.extendleft(reversed(self._after_loss(call.ticket, result)))
        elif result is not None:
            self._after_answer(call.ticket, result, capacity)

    def _held_bytes(self) -> int:
        return sum(span.rows for span in self._held) * self.feed.row_bytes if self.feed else 0

    def _take_stock(self, part: Part, retry: Set[str]) -> None:
        # The pieces of a retry that was cut short have had their second try.
        unwanted = {ERROR} if part.whole else retry
        part.pieces = [piece for piece in part.pieces if not piece.has_any(unwanted)]
        if part.whole and not part.pieces and not part.whole.has_any(retry):
            self.counts.update(part.whole.counts)
            return
        for piece in part.pieces:
            self.counts.update(piece.counts)
        self._unopened.append(part)

    def _open(self, part: Part) -> None:
        gaps = (
            part.span.without(piece.span for piece in part.pieces) if part.pieces else [part.span]
        )
        if gaps and self.feed:
            self._held[part.span] = self.feed.read(part.span)
        self._steps.extend([PartStep(part, gap) for gap in gaps] or [PartStep(part, None)])

    def _after_answer(self, step: PartStep, receipt: Receipt, capacity: int) -> None:
        assert step.span is not None
        part, done = step.part, receipt.stored.span
        self.counts.update(receipt.stored.counts)
        self.pace.add(done.rows, receipt.seconds)
        if step.give_up and HOPELESS_ROWS <= self.counts[ERROR] == self.counts.total():
            raise RunStoppedError(f"Every row so far has crashed its worker. {step.give_up}")
        part.pieces.append(receipt.stored)
        if (rest := Span(done.stop, step.span.stop)).rows:
            shares = rest.split(min(capacity, math.ceil(rest.rows / done.rows)))
            self._steps.extend(PartStep(part, share) for share in shares)
        elif sum(piece.span.rows for piece in part.pieces) == part.span.rows:
            self._held.pop(part.span, None)
            if done != part.span:
                self._steps.appendleft(PartStep(part, None))

    def _after_loss(self, step: PartStep, loss: Lost) -> list[PartStep]:
        """Narrow a crash down to one row, and give up on that row if it keeps crashing."""
        _log.warning("A worker was lost: %s Its rows go to another.", loss.reason)
        if not loss.crashed:
            return [step]
        if step.span is not None and step.span.rows > 1:
            return [PartStep(step.part, share) for share in step.span.split(CRASH_SPLIT)]
        crashes = step.crashes + 1
        if step.span is not None and not step.give_up and crashes == MOST_CRASHES:
            message = f"The row crashed its worker {crashes} times: {loss.reason}"
            return [PartStep(step.part, step.span, give_up=message)]
        require_few_crashes(crashes, loss)
        return [replace(step, crashes=crashes)]
