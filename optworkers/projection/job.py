"""The keys of a projection job."""

from typing import Literal, Self

from pydantic import StrictFloat, model_validator

from optworkers.jobs.schema import Job, Location


class ProjectionJob(Job):
    kind: Literal["projection"] = "projection"
    tree: Location
    total: StrictFloat | str | None = None
    low: str | dict[str, str] | None = None
    high: str | dict[str, str] | None = None
    weights: str | dict[str, StrictFloat | str] | None = None
    method: Literal["greedy", "joint"] = "greedy"
    group_columns: bool = False
    round: bool = False
    jacobian: Literal["compact", "dense", "none"] = "compact"

    @model_validator(mode="after")
    def _groups_propose_only_to_greedy(self) -> Self:
        if self.group_columns and self.method != "greedy":
            raise ValueError('`group_columns` needs `method = "greedy"`')
        return self


JOB = ProjectionJob
