"""Job files: the keys that all kinds share, and loading with readable errors."""

import tomllib
from collections.abc import Iterator
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import core_schema

from optworkers.errors import InputError, did_you_mean
from optworkers.kinds import kind_module, kind_names
from optworkers.storage import is_uri


class Location(str):
    """A URI or an absolute path. In a job file, a relative path starts at that file."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(
            cls._resolve, serialization=core_schema.to_string_ser_schema()
        )

    @classmethod
    def _resolve(cls, value: Any, info: core_schema.ValidationInfo) -> "Location":
        if not isinstance(value, str | PathLike):
            raise ValueError("should be a path or a URI")
        text = fspath(value)
        folder = Path((info.context or {}).get("folder", "."))
        return cls(text if is_uri(text) else (folder / Path(text).expanduser()).absolute())


class Section(BaseModel):
    """A table of a job file. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class CsvOptions(Section):
    """Settles what a CSV file leaves ambiguous."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None


class Job(Section):
    """What every kind of job states. Each kind subclasses it."""

    kind: str
    input: Location
    id: str | None = None
    keep: list[str] = []
    csv: CsvOptions = CsvOptions()

    def files(self) -> dict[str, Location]:
        """Every file or folder that the job reads, by dotted key."""
        return {key: value for key, value in _leaves(self) if isinstance(value, Location)}

    def definition(self) -> dict[str, Any]:
        """The settings that define the problem, by dotted key: no paths, no time limits."""
        return {key: value for key, value in _leaves(self) if not isinstance(value, Location)}


def load_job(path: str | PathLike[str]) -> Job:
    """Read and validate a TOML job file."""
    path = Path(path)
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error
    kind = settings.get("kind")
    if kind not in kind_names():
        hint = did_you_mean(str(kind), kind_names())
        raise InputError(f"{path}: `kind` must be one of {', '.join(kind_names())}.{hint}")
    try:
        return kind_module(kind, "job").JOB.model_validate(
            settings, context={"folder": path.parent}
        )
    except ValidationError as error:
        raise InputError(f"{path}: {error}") from error


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, BaseModel | dict):
        for name, child in dict(value).items():
            yield from _leaves(child, f"{key}.{name}" if key else name)
    elif isinstance(value, list) and any(isinstance(child, BaseModel) for child in value):
        for position, child in enumerate(value):
            yield from _leaves(child, f"{key}[{position}]")
    else:
        yield key, value
