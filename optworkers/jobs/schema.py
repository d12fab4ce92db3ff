"""Job files: the keys that all kinds share, and loading with readable errors."""

import tomllib
from collections.abc import Iterator, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import core_schema

from optworkers.errors import InputError, did_you_mean
from optworkers.io.storage import is_uri, local_path
from optworkers.io.tables import CsvOptions
from optworkers.jobs.faults import explain_invalid, explain_syntax
from optworkers.jobs.kinds import kind_module, kind_names


class Location(str):
    """A URI or an absolute path. In a job file, a relative path starts at that file."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(
            cls._resolve, serialization=core_schema.to_string_ser_schema()
        )

    @classmethod
    def _resolve(cls, value: Any, info: core_schema.ValidationInfo) -> "Location":
        if not isinstance(value, str | PathLike) or not fspath(value):
            raise ValueError("should be a path or a URI")
        text = fspath(value)
        folder = Path((info.context or {}).get("folder", "."))
        return cls(text if is_uri(text) else (folder / local_path(text)).absolute())


class Section(BaseModel):
    """A table of a job file. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True
    )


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

    def companions(self) -> list[str]:
        """Local files that the user's own code may read. `submit` ships them too."""
        return []

    def definition(self) -> dict[str, Any]:
        """The settings that define the problem, by dotted key: no paths, no time limits."""
        return {key: value for key, value in _leaves(self) if not isinstance(value, Location)}

    def keys_at_default(self) -> set[str]:
        """The dotted keys of the settings, and of whole tables, that are at their defaults."""
        return set(_keys_at_default(self))


def load_job(job: str | PathLike[str] | Mapping[str, Any]) -> Job:
    """Validate a TOML job file, or a dict of its keys, whose paths start at the current folder."""
    if isinstance(job, Mapping):
        settings, folder, source = dict(job), Path(), ""
    else:
        settings, folder, source = _read_toml(Path(job)), Path(job).parent, f"{Path(job)}: "
    kind = settings.get("kind")
    if kind not in kind_names():
        fault = "is missing" if kind is None else f"is {kind!r}"
        raise InputError(
            f"{source}`kind` {fault}. Set it{', above the first [table],' * bool(source)} to one "
            f"of {', '.join(kind_names())}.{did_you_mean(str(kind), kind_names())}"
        )
    model = kind_module(kind, "job").JOB
    try:
        return model.model_validate(settings, context={"folder": folder})
    except ValidationError as error:
        faults = explain_invalid(error, model, settings)
        raise InputError("\n".join(source + fault for fault in faults)) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. Give the path of a TOML job file; "
            "`optworkers demo` writes an example."
        ) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}: line {line} is not UTF-8 text. A job is a TOML file; save it as UTF-8."
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {explain_syntax(error, text)}") from None


def _children(value: Any, key: str) -> dict[str, Any] | None:
    """What a table, or a list of tables or of files, holds, by dotted key."""
    if isinstance(value, BaseModel | dict):
        return {f"{key}.{name}".removeprefix("."): child for name, child in dict(value).items()}
    if isinstance(value, list | tuple) and any(isinstance(x, BaseModel | Location) for x in value):
        if len(value) == 1 and isinstance(value[0], Location):  # the same job as without brackets
            return {key: value[0]}
        return {f"{key}[{position}]": child for position, child in enumerate(value)}
    return None


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if (children := _children(value, key)) is None:
        yield key, value
    for child_key, child in (children or {}).items():
        yield from _leaves(child, child_key)


def _keys_at_default(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if getattr(value, name) == field.get_default(call_default_factory=True):
                yield f"{key}.{name}".removeprefix(".")
    for child_key, child in (_children(value, key) or {}).items():
        yield from _keys_at_default(child, child_key)
