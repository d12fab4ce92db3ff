"""The job file of the counterfactual kind."""

from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationInfo

from optworkers.counterfactual.definition.settings import ProblemSettings
from optworkers.io.scripts import companions, split_script
from optworkers.jobs.schema import Job, Location


def _one_or_more_files(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, list | tuple) and not value:
        raise ValueError("should be a path or a URI, or a list of them")
    kind = list[Location] if isinstance(value, list | tuple) else Location
    return TypeAdapter(kind).validate_python(value, context=info.context)


class CounterfactualJob(ProblemSettings, Job):
    """One model or several, a table of rows, and the settings of the problem."""

    kind: Literal["counterfactual"] = "counterfactual"
    model: Annotated[
        Location | list[Location],
        PlainValidator(_one_or_more_files),
        PlainSerializer(lambda value: value),
    ]

    @property
    def models(self) -> list[Location]:
        return self.model if isinstance(self.model, list) else [self.model]

    def files(self) -> dict[str, Location]:
        from optworkers.counterfactual.models import side_files

        files = super().files() | {key: Location(file) for key, (file, _) in self._scripts.items()}
        others = (model for model in self.models if not split_script(model))
        weights = enumerate(file for model in others for file in side_files(model))
        return files | {f"model_data[{at}]": Location(file) for at, file in weights}

    def companions(self) -> list[str]:
        return [path for file, _ in self._scripts.values() for path in companions(file)]

    def definition(self) -> dict[str, Any]:
        settings = super().definition()
        del settings["solver.time_limit"]
        settings["features.keep_relations"] = self._keeps_relations
        return settings | {f"{key}.name": name for key, (_, name) in self._scripts.items()}

    def keys_at_default(self) -> set[str]:
        """Earlier releases kept no relation by default, and only orders on request."""
        keys, own = super().keys_at_default(), {"features.keep_relations"}
        if self._keeps_relations:
            return keys - own - {"features", "features.ignore_relations"}
        return keys | own

    @property
    def _keeps_relations(self) -> bool:
        return self.features.keep_relations and self.features.ranges_from is not None

    @property
    def _scripts(self) -> dict[str, tuple[str, str]]:
        """The Python file and the name in it, by the key of each such model."""
        files = super().files().items()
        return {k: own for k, path in files if path in self.models and (own := split_script(path))}


JOB = CounterfactualJob
