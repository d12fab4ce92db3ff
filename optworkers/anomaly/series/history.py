"""What a detector remembers of each series, so that it can score the next period at once."""

from base64 import b64decode, b64encode
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from optworkers._util.arrays import Floats
from optworkers.anomaly.settings import Record

SILENCE = "silence"


def groups_of(column: str) -> tuple[str, str, str]:
    """The groups that time adds for a numeric column."""
    return f"{column} jumps", f"{column} has shifted", f"{column} is frozen"


class States(NamedTuple):
    """The first axis of each is the series, and the second the column."""

    arrivals: np.ndarray
    columns: np.ndarray
    profiles: Floats


class History(Record):
    time: str  # the names of the two columns
    series: str | None
    day_first: bool | None  # how dates such as 01/02/2024 were read
    utc_offset: float | None  # in seconds; None if the times had no zone
    are_dates: bool  # or else the times only count steps or seconds
    spacing: PositiveFloat  # in seconds
    columns: list[str]  # the numeric ones
    names: list[str] = Field(default_factory=list)  # of the series
    traits: dict[str, list[int]] = Field(
        default_factory=dict
    )  # by column, series new and odd in it
    states: tuple[str, str, str] = ("", "", "")  # the bytes of `States`, in Base64

    @model_validator(mode="after")
    def _whole(self) -> Self:
        self.unpacked()  # NumPy and Base64 raise ValueError
        if any(not 0 <= each < len(self.names) for its in self.traits.values() for each in its):
            raise ValueError("its traits and series do not match")
        return self

    @property
    def keys(self) -> list[str]:
        return [self.time] if self.series is None else [self.series, self.time]

    @property
    def groups(self) -> list[str]:
        return [*(name for column in self.columns for name in groups_of(column)), SILENCE]

    @property
    def stillness(self) -> list[str]:
        """The groups that tell of a frozen or silent series."""
        return [*(groups_of(column)[-1] for column in self.columns), SILENCE]

    def blank(self, series: int) -> States:
        from optworkers.anomaly.series import tracking  # numba is slow to import

        shape = (series, len(self.columns))
        slots = tracking.PROFILE_DAYS * tracking.Pace.of(self.spacing).slots
        arrivals, columns = np.zeros(series, tracking.ARRIVALS), np.zeros(shape, tracking.STATE)
        arrivals["time"] = columns["time"] = -np.inf
        return States(arrivals, columns, np.zeros((*shape, slots)))

    def unpacked(self, new_series: int = 0) -> States:
        """A new series starts blank, but is held to the runs and gaps that others usually have."""
        states, known = self.blank(len(self.names) + new_series), len(self.names)
        for array, text in zip(states, self.states, strict=True):
            array[:known] = np.frombuffer(b64decode(text), array.dtype).reshape(array[:known].shape)
        for usual in (states.arrivals["usual"], states.columns["usual"]) if known else ():
            usual[known:] = np.median(usual[:known], axis=0)
        return states

    def holding(self, names: list[str], states: States) -> Self:
        packed = tuple(b64encode(array.tobytes()).decode() for array in states)
        return self.model_copy(update={"names": names, "states": packed})
