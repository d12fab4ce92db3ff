"""The keys of an anomaly job file."""

from typing import Literal, Self

from pydantic import Field, model_validator

from optworkers.anomaly.settings import Settings, Values
from optworkers.io.tables import UnitFreeCsvOptions
from optworkers.jobs.schema import Job, Location


class TuningOptions(Settings):
    """The keys that say what to tune on, which `AnomalyDetector` takes too."""

    values: Values | None = None
    columns: list[str] | None = Field(default=None, min_length=1)
    ignore: list[str] = Field(default_factory=list)
    categorical: list[str] = Field(default_factory=list)
    label: str | None = None
    time: str | None = None
    series: str | None = None
    day_first: bool | None = None

    @property
    def time_keys(self) -> list[str]:
        return [name for name in (self.series, self.time) if name is not None]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.categorical and self.values == "log_likelihood":
            raise ValueError('`categorical` needs values = "raw"')
        if self.time_keys and self.values == "log_likelihood":
            raise ValueError('`time` and `series` need values = "raw"')
        if self.series is not None and self.time in (None, self.series):
            raise ValueError("`series` needs `time`: the column that says when each row was read")
        columns = self.columns or []
        if self.label in columns:
            raise ValueError(
                f"`columns` holds the label {self.label!r}, which would give the answer away. "
                "Take it out of `columns`"
            )
        for position, name in enumerate(columns):
            if name in columns[:position]:
                raise ValueError(f"`columns` names {name!r} twice")
            if name in self.ignore:
                raise ValueError(f"{name!r} is in both `columns` and `ignore`")
        return self


class AnomalyJob(TuningOptions, Job):
    kind: Literal["anomaly"] = "anomaly"
    detector: Location | None = None
    csv: UnitFreeCsvOptions = UnitFreeCsvOptions()

    @model_validator(mode="after")
    def _says_what_columns_hold(self) -> Self:
        if self.values is None and self.detector is None:
            raise ValueError(
                '`values` is missing. Set values = "raw" for a table of readings, or '
                'values = "log_likelihood" if the columns are log-likelihoods already'
            )
        return self


JOB = AnomalyJob
