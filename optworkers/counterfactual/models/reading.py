"""What every reader of a file or a fitted object returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.inputs import ModelInput
from optworkers.counterfactual.models.structure import Structure
from optworkers.errors import InputError

# A "value" is a regressor's. A number of no known unit may be a logit.
Unit = Literal["probability", "logit", "value", ""]


class JudgeError(InputError):
    """The model's own `predict` failed on some rows."""


class Judge(ABC):
    """The model's own `predict`, on rows with a cell for each input."""

    decides = False  # it has its own rule for the class, which `classify` asks

    @property
    def name(self) -> str:
        """As the subject of a message."""
        return "it"

    @property
    def column_names(self) -> list[str]:
        """Those of the table that an object was fitted on, even the ones that it drops."""
        return []

    @abstractmethod
    def predict(self, cells: Floats) -> Floats:
        """All numbers of one output, as (rows, numbers). May raise `JudgeError`."""

    def classify(self, cells: Floats) -> Ints:
        """The position of the class that is predicted for each row."""
        raise NotImplementedError


class Output(NamedTuple):
    """One thing that a model returns."""

    judge: Judge
    name: str
    width: int  # how many numbers it has for a row
    unit: Unit
    structure: Structure | str  # or a clause that says why it has none
    classes: tuple[str, ...] = ()
    threshold: float | None = None  # the second of two classes is predicted from this number on
    implies_second: bool = False  # of two classes, a job need not name that in `output`
    columns: tuple[str, ...] = ()  # the names of its numbers, if they come as a data frame


class Reading(NamedTuple):
    inputs: tuple[ModelInput, ...]
    outputs: Sequence[Output]
