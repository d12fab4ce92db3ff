"""The one place where a kind of job meets the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol

import pyarrow as pa

from optworkers._util.arrays import Ints
from optworkers.io.tables import Columns, InputTable
from optworkers.jobs.schema import Job

# A kind may say in this column why work on a record stopped. `--retry unknown` takes up a row that
# did not finish, even if its records so far are `optimal`.
STOP, FINISHED = "stop", "finished"


class Answers(NamedTuple):
    """The records for the first `rows_done` rows of a batch."""

    rows_done: int
    records: pa.RecordBatch  # `status`, `message`, then the columns of `Workload.schema`
    positions: Ints | None = None  # each record's row in the batch; None when one record a row


class Solver(Protocol):
    """Sent to each worker once, so it must pickle."""

    def warm_up(self) -> None:
        """Load or compile the kernels, so that no row's time includes that."""

    def solve(self, rows: pa.RecordBatch, seconds: float) -> Answers:
        """Answer at least one row, in order, and start no new row after `seconds`.

        A row's records must not depend on the other rows of its batch.
        """

    def better_of(self, old: pa.Table, new: pa.Table) -> pa.Table:
        """The records to keep for one row that `--retry` solved again."""


class Workers(Protocol):
    """Copies of one object, in this process or on Ray actors that are replaced when lost."""

    @property
    def size(self) -> int:
        """How many calls can run at once just now."""

    def map(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """Call a method once per tuple; yield each call's position and result as it ends."""


class Preparation(Protocol):
    """What the engine lends to a kind that must fit something before it can answer rows."""

    def workers(
        self, factory: Callable[..., Any], *shared: Any, most: int
    ) -> AbstractContextManager[Workers]:
        """Up to `most` copies of `factory(*shared)`. Shared arrays are held once per node."""

    def read(self, name: str) -> bytes | None:
        """A file of the run folder, if it exists."""

    def write(self, name: str, content: bytes) -> None:
        """Store a file in the run folder, whole or not at all. `.work/` goes when a run ends."""

    def progress(self, activity: str, done: int, total: int) -> None:
        """Tell the user, and `optworkers status`, how far the preparation is."""


class Workload(ABC):
    """A job checked against its files. The constructor raises `InputError` and solves nothing."""

    # Long-lived actors suit a solver that is costly to set up; otherwise plain remote tasks.
    uses_actors: ClassVar[bool] = True
    # Whether the solver has no state and no slow row, so that threads of one process can share it.
    suits_threads: ClassVar[bool] = False
    statuses: ClassVar[tuple[str, ...]] = ()  # besides `invalid_input` and `error`

    columns: Columns  # the input columns to read; the engine adds `id` and `keep`
    copied: Sequence[str] = ()  # input columns that the results get beside those
    schema: pa.Schema  # the kind's own result columns; its metadata goes into each part
    seconds_per_row: float  # a rough guess from the job alone, which sizes the parts
    bytes_per_row: int = 256  # a rough size of one row's records in memory, which bounds a part
    results_per_row: int = 1  # at most; each repeats the kept columns

    @abstractmethod
    def __init__(self, job: Job) -> None: ...

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Labelled lines for `optworkers check`."""

    def check_input(self, table: InputTable) -> None:  # noqa: B027
        """Look at the opened input, before `describe` and `details`. May raise `InputError`."""

    def fed_table(self, table: InputTable) -> InputTable:
        """What the solver gets: the input, with any columns that depend on other rows."""
        return table

    def column_purpose(self, name: str) -> str:
        """A sentence on why the job wants a column, for when the input lacks it."""
        return ""

    def details(self) -> dict[str, Any]:
        """What readers of the results need to know; stored in run.json as `details`."""
        return {}

    def changes_from(self, details: dict[str, Any]) -> list[str]:
        """What differs from the run with these details, although its files and keys do not."""
        return []

    def preparation_seconds(self, rows: int) -> float:
        """A rough guess at the one-core time of `solver`, to tell whether Ray repays its start."""
        return 0.0

    @abstractmethod
    def solver(self, table: InputTable, preparation: Preparation) -> Solver:
        """Called on the driver each time a run starts or resumes."""
