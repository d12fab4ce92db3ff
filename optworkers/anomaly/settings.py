"""What a user can say about the search. The defaults are the published settings."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Values = Literal["log_likelihood", "raw"]  # what the input's columns hold
Share = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    """Validated and frozen. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class GeneticSettings(Record):
    population: int = Field(default=100, ge=4, le=10_000)
    generations: int = Field(default=50, ge=1, le=10_000)
    tournament: int = Field(default=3, ge=1, le=100)
    elite: int = Field(default=2, ge=0)
    crossover: Share = 0.8
    blend: float = Field(default=0.3, ge=0)
    mutation: Share = 0.15
    gene_mutation: Share = 0.2
    weight_sd: float = Field(default=0.1, ge=0)
    tau_sd: float = Field(default=0.5, ge=0)

    @model_validator(mode="after")
    def _room_for_children(self) -> Self:
        if self.elite >= self.population:
            raise ValueError("`elite` should be less than `population`")
        return self


class CmaSettings(Record):
    iterations: int = Field(default=150, ge=1, le=10_000)
    population: int | None = Field(default=None, ge=4, le=10_000)
    sigma: float = Field(default=0.3, gt=0, le=1)


class Settings(Record):
    optimizer: Literal["cma", "ga", "both"] = "cma"
    restarts: int = Field(default=4, ge=1, le=1000)
    seed: int = Field(default=0, ge=0)
    alert_rate: float | None = Field(default=None, gt=0, lt=100)
    ga: GeneticSettings = GeneticSettings()
    cma: CmaSettings = CmaSettings()

    @property
    def optimizers(self) -> list[str]:
        return ["cma", "ga"] if self.optimizer == "both" else [self.optimizer]
