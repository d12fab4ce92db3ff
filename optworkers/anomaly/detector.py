"""A tuned detector as detector.json stores it: all that scoring new rows needs, and its record."""

import json
from collections.abc import Collection
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, ValidationError, model_validator

from optworkers._util.wording import number
from optworkers.anomaly.likelihood.table_model import TableModel
from optworkers.anomaly.series.history import History
from optworkers.anomaly.settings import Record, Values
from optworkers.errors import InputError

FORMAT_VERSION = 3
DETECTOR_FILE = "detector.json"


class Weighting(Record):
    """Weights and tau with their fitness, and the alerts that they gave on the tuning rows."""

    weights: list[NonNegativeFloat] = Field(min_length=1)  # they sum to 1
    tau: float
    fitness: float
    components: dict[str, float]
    mean: float  # a score is (weighted sum - mean) / scale
    scale: float = Field(gt=0)
    threshold: float  # a row is flagged when its score is above it
    flagged: int


class HeldOut(Record):
    """Cross-validated figures: each row is judged by weights that were tuned without it."""

    anomalies: int
    normals: int
    unknown_as_normal: bool
    folds: int
    average_precision: float
    equal_weights_average_precision: float
    precision: float
    recall: float


class Invariant(Record):
    """What held in a raw column of every tuning row. No weight can learn to watch that."""

    column: str
    is_filled: bool
    constant: float | str | None = None

    @property
    def emptied(self) -> str:
        return f"{self.column} is empty"

    @property
    def changed(self) -> str:
        value = number(self.constant) if isinstance(self.constant, float) else self.constant
        return f"{self.column} is not {value}"


class Detector(Weighting):
    """Format 1 lacks the fields from `means` on, and format 2 lacks the last two."""

    format_version: int = FORMAT_VERSION
    groups: list[str]  # the name of each weight
    usual: list[float]  # each group's median log-likelihood, from which reasons are measured
    objective: Literal["fitness", "average_precision", "custom"]
    alert_rate: float | None
    rows: int
    equal_weights: Weighting
    shared_alerts: int  # rows that equal weights flag too
    held_out: HeldOut | None
    findings: list[str] = Field(default_factory=list)
    models: TableModel | None = None  # turns raw columns into log-likelihoods
    means: list[float] = Field(default_factory=list)  # of the groups, from which drift is measured
    standing_out: int | None = None  # alerts beyond a break in the tail of the scores
    inputs: list[str] = Field(default_factory=list)  # the columns offered, the unused ones too
    invariants: list[Invariant] = Field(default_factory=list)
    breach_penalty: NonNegativeFloat = 0.0  # a broken invariant adds this to a score
    history: History | None = None  # of readings in time
    ceilings: dict[str, float] = Field(default_factory=dict)  # evidence above these is a breach

    @model_validator(mode="after")
    def _one_of_each_for_a_group(self) -> Self:
        names = self.models.term_names() if self.models else self.groups
        if names != self.groups or not len(names) == len(self.weights) == len(self.usual):
            raise ValueError("its weights, groups and models do not match")
        if len(self.means) not in (0, len(names)):
            raise ValueError("its means and groups do not match")
        evidence = self.models.evidence if self.models else []
        of_history = self.history.groups if self.history else []
        if evidence != of_history or self.ceilings.keys() - evidence:
            raise ValueError("its history and models do not match")
        return self

    @property
    def values(self) -> Values:
        """What the input's columns hold, in the words of the job file."""
        return "raw" if self.models else "log_likelihood"

    @property
    def columns(self) -> list[str]:
        """The input columns that it reads."""
        return [column.name for column in self.models.columns] if self.models else self.groups

    def invariants_for(self, header: Collection[str], ignore: Collection[str]) -> list[Invariant]:
        """Those that a table is held to. It need not have the columns that were constant."""
        present = {*header, *self.columns}.difference(ignore)
        return [each for each in self.invariants if each.column in present]

    def to_json(self) -> bytes:
        is_older = self.format_version < FORMAT_VERSION
        return self.model_dump_json(indent=1, exclude_unset=is_older).encode()

    @classmethod
    def from_json(cls, content: bytes, source: str = DETECTOR_FILE) -> Self:
        remedy = "Give the detector.json that an anomaly run wrote."
        try:
            stored = json.loads(content)
        except ValueError as error:
            raise InputError(f"{source} is not JSON: {error}. {remedy}") from None
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{source} has format version {version}, and this optworkers reads up to "
                f"{FORMAT_VERSION}. Upgrade optworkers."
            )
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the file"
            raise InputError(
                f"{source} is not a detector ({place}: {first['msg']}). {remedy}"
            ) from None
