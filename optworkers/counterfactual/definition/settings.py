"""The settings that a job file and `explain` share, each table checked on its own."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from math import inf, isfinite
from numbers import Real
from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from optworkers.counterfactual.problem.formula import MOST_TOKENS, Formula, in_order, parse
from optworkers.errors import InputError
from optworkers.jobs.faults import explain_invalid
from optworkers.jobs.schema import Location, Section

Keys = Mapping[str, Any]  # a table of the job file, as a dict

MOST_ALTERNATIVES = 1_000_000
PRICE_KEYS = ("weight_up", "weight_down", "fixed_cost", "switch_cost")
SCALE_NAMES = {
    "range": "as a share of the feature's range",
    "mad": "in the feature's median absolute deviations",
    "none": "in raw units",
}


def _number_or_column(value: Any) -> float | str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or not isfinite(value):
        raise ValueError("should be a finite number, or the name of an input column")
    return float(value)


def _limit_on_change(value: Any) -> float | str:
    """A number, a share such as "20%", or a column."""
    limit = _number_or_column(value)
    if isinstance(limit, str) and limit.rstrip().endswith("%"):
        is_valid = share_in(limit) is not None
    else:
        is_valid = isinstance(limit, str) or limit >= 0
    if not is_valid:
        raise ValueError('should be a number of 0 or more, a share such as "20%", or a column')
    return limit


def _price(value: Any) -> float | str:
    if isinstance(price := _number_or_column(value), float) and price < 0:
        raise ValueError("should be 0 or more, or the name of an input column")
    return price


def _switch_costs(value: Any) -> dict[str, Any]:
    """By the level switched to, or by the level switched from and then to."""

    def by_level(costs: Any) -> dict[str, float]:
        if not isinstance(costs, Mapping):
            raise ValueError("should be a table, as in { yes = 60 } or { no = { yes = 60 } }")
        for level, cost in costs.items():
            if isinstance(cost, bool) or not isinstance(cost, Real) or not 0 <= float(cost) < inf:
                raise ValueError(
                    f"should give {str(level)!r} a finite cost of 0 or more, not {cost!r}. "
                    "To bar a switch, leave it out"
                )
        return {str(level): float(cost) for level, cost in costs.items()}

    entries = value.values() if isinstance(value, Mapping) else ()
    has_sources = {isinstance(entry, Mapping) for entry in entries}
    if len(has_sources) > 1:
        raise ValueError(
            "should give each level a cost, or each a table of costs, not some of each"
        )
    if True in has_sources:
        return {str(source): by_level(costs) for source, costs in value.items()}
    return by_level(value)


def _flag_or_column(value: Any) -> bool | str:
    value = value.item() if hasattr(value, "item") else value
    if not isinstance(value, str) and value not in (True, False):
        raise ValueError("should be true, false or the name of an input column")
    return value if isinstance(value, str) else bool(value)


def share_in(limit: float | str) -> float | None:
    """The fraction that a limit such as "20%" stands for."""
    match = isinstance(limit, str) and re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", limit)
    return float(match[1]) / 100 if match else None


def _class_name(value: Any) -> str:
    value = value.item() if hasattr(value, "item") else value  # as in `classes_`
    if not isinstance(value, str | Real):
        raise ValueError("should be the name or the number of a class")
    return str(value)


def _distinct_names(values: Any) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Collection) or len(values) == 0:
        raise ValueError('should be a list of names, such as ["a", "b"]')
    names = [str(value) for value in values]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"should not hold {name!r} twice")
    return names


def _names_or_table(value: Any, info: ValidationInfo) -> list[str] | Location:
    if isinstance(value, str | PathLike):
        return TypeAdapter(Location).validate_python(value, context=info.context)
    return _distinct_names(value)


def _formula(text: str) -> str:
    """Spelt one way, so that spaces make no other job."""
    return str(parse(text, MOST_TOKENS))


def _given(section: Section, *keys: str) -> list[str]:
    """Those of the keys that differ from their defaults."""
    fields = type(section).model_fields
    return [key for key in keys if getattr(section, key) != fields[key].default]


def _check_order(section: Section, low_key: str, high_key: str) -> None:
    low, high = getattr(section, low_key), getattr(section, high_key)
    if isinstance(low, float) and isinstance(high, float) and low > high:
        raise ValueError(f"should not have `{low_key}` ({low:g}) above `{high_key}` ({high:g})")


NumberOrColumn = Annotated[float | str, PlainValidator(_number_or_column)]
Names = Annotated[list[str], BeforeValidator(_distinct_names)]
NamesOrTable = Annotated[
    list[str] | Location, PlainValidator(_names_or_table), PlainSerializer(lambda value: value)
]
LimitOnChange = Annotated[float | str, PlainValidator(_limit_on_change)]
Price = Annotated[float | str, PlainValidator(_price)]
Positive = Annotated[float, Field(gt=0)]


class TargetSettings(Section):
    """`[target]`: where the prediction must end."""

    value: NumberOrColumn | None = None
    tolerance: NumberOrColumn | None = None
    at_least: NumberOrColumn | None = None
    at_most: NumberOrColumn | None = None
    relative: bool = False
    output: int | str | None = None
    wanted_class: Annotated[str, BeforeValidator(_class_name)] | None = Field(None, alias="class")

    model_config = ConfigDict(serialize_by_alias=True)

    @property
    def terms(self) -> dict[str, float | str]:
        """The numbers or columns that make up the band, by key."""
        keys = _given(self, "value", "tolerance", "at_least", "at_most")
        return {key: getattr(self, key) for key in keys}

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(term for term in self.terms.values() if isinstance(term, str)))

    @property
    def has_ends(self) -> tuple[bool, bool]:
        """Whether the target has a lower end, and whether it has an upper."""
        keys = self.terms.keys()
        return keys != {"at_most"}, bool(keys - {"at_least"})

    @model_validator(mode="after")
    def _is_one_band(self) -> Self:
        if self.wanted_class is not None:
            # A name may choose among a model's outputs; an index would choose a class.
            index = ["output"] * isinstance(self.output, int)
            if others := [*self.terms, *_given(self, "relative"), *index]:
                raise ValueError(
                    f"should have `class` or `{others[0]}`, not both. To ask for a probability, "
                    "name the class in `output` and give `at_least`"
                )
            return self
        centred, edges = _given(self, "value", "tolerance"), _given(self, "at_least", "at_most")
        if centred and edges:
            raise ValueError(f"should have `{centred[0]}` or `{edges[0]}`, not both")
        if centred == ["value"]:
            raise ValueError("should have a `tolerance`: how far from `value` is near enough")
        if not edges and "value" not in centred:
            raise ValueError(
                "should have `value` and `tolerance`, or `at_most` or `at_least`, or `class`"
            )
        if isinstance(self.tolerance, float) and self.tolerance <= 0:
            raise ValueError(
                "should have a `tolerance` above 0: a model cannot hit a value exactly"
            )
        _check_order(self, "at_least", "at_most")
        return self


class CostSettings(Section):
    """`[cost]`: what a change costs."""

    sparsity: float = Field(default=0.1, ge=0)
    scale: Literal["range", "mad", "none"] = "range"
    max_changes: int | None = Field(default=None, ge=1)
    max_cost: Price | None = None


class FeaturesSettings(Section):
    """`[features]`: the model's inputs, and defaults for all of them."""

    order: NamesOrTable | None = None
    min: NumberOrColumn | None = None
    max: NumberOrColumn | None = None
    ranges_from: Location | None = None
    only: Names | None = None
    keep_relations: bool = True
    ignore_relations: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        _check_order(self, "min", "max")
        return self


class FeatureSettings(Section):
    """`[feature.NAME]`: one feature, a category if it has `levels` here or in the model."""

    min: NumberOrColumn | None = None
    max: NumberOrColumn | None = None
    integer: bool | None = None  # None leaves it to the model
    step: Positive | None = None
    direction: Literal["up", "down", "any"] = "any"
    max_up: LimitOnChange | None = None
    max_down: LimitOnChange | None = None
    weight: Price = 1.0
    weight_up: Price | None = None
    weight_down: Price | None = None
    fixed_cost: Price | None = None
    switch_cost: Annotated[dict[str, Any], BeforeValidator(_switch_costs)] | None = None
    scale: Positive | None = None
    immutable: Annotated[bool | str, PlainValidator(_flag_or_column)] = False
    missing: list[float] | None = None
    levels: Names | None = None
    ordered: bool = False
    drop_first: bool = False
    allowed: Names | None = None

    def given(self, *keys: str) -> list[str]:
        return _given(self, *keys)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        _check_order(self, "min", "max")
        moves = _given(self, "direction", "allowed", "step", "max_up", "max_down", *PRICE_KEYS)
        if self.immutable is True and moves:
            raise ValueError(f"should have `immutable` or `{moves[0]}`, not both")
        if way := {"up": "down", "down": "up"}.get(self.direction):
            limit = [f"max_{way}"] if getattr(self, f"max_{way}") else []
            if barred := limit + self.given(f"weight_{way}"):
                raise ValueError(
                    f'should have `direction = "{self.direction}"` or `{barred[0]}`, not both'
                )
        rates = self.given("weight", "weight_up", "weight_down", "scale")
        if self.switch_cost is not None and rates:
            raise ValueError(f"should have `switch_cost` or `{rates[0]}`, not both")
        if rates[:3] == ["weight", "weight_up", "weight_down"]:
            raise ValueError("should have `weight` or both `weight_up` and `weight_down`, not all")
        if self.integer and self.step and self.step % 1:
            raise ValueError(
                f"should have a whole `step`, not {self.step:g}, as it is an `integer`"
            )
        return self


class ConstraintSettings(Section):
    """`[[constraint]]`: a linear rule on the answer or on the change, in raw units or levels."""

    terms: dict[str, float]
    on: Literal["answer", "change"] = "answer"
    at_least: float | None = None
    at_most: float | None = None
    equals: float | None = None

    @model_validator(mode="after")
    def _is_one_rule(self) -> Self:
        if not any(self.terms.values()):
            raise ValueError("should have a term that is not 0, as in terms = { loan = 1 }")
        sides = _given(self, "at_least", "at_most", "equals")
        if not sides:
            raise ValueError("should have `at_most`, `at_least` or `equals`")
        if "equals" in sides[1:]:
            raise ValueError(f"should have `equals` or `{sides[0]}`, not both")
        _check_order(self, "at_least", "at_most")
        return self


class SolverSettings(Section):
    """`[solver]`: how hard to try, and how many answers to give."""

    time_limit: Positive = 5.0
    gap: float = Field(default=1e-4, ge=0, lt=1)
    alternatives: int = Field(default=1, ge=1, le=MOST_ALTERNATIVES)


_NO_KEYS = FeatureSettings()


class ProblemSettings(Section):
    """All that defines a counterfactual problem, apart from the model and the rows."""

    target: TargetSettings
    cost: CostSettings = CostSettings()
    features: FeaturesSettings = FeaturesSettings()
    feature: dict[str, FeatureSettings] = Field(default_factory=dict)
    derived: dict[str, Annotated[str, AfterValidator(_formula)]] = Field(default_factory=dict)
    constraint: list[ConstraintSettings] = Field(default_factory=list)
    solver: SolverSettings = SolverSettings()

    def of_feature(self, name: str) -> FeatureSettings:
        return self.feature.get(name, _NO_KEYS)

    @property
    def formulas(self) -> dict[str, Formula]:
        return {name: parse(text) for name, text in self.derived.items()}

    @property
    def names(self) -> list[str]:
        """What the job calls features, outside `order`."""
        terms = [term for rule in self.constraint for term in rule.terms]
        categories = [term.partition("=")[0].rstrip() for term in terms]
        operands = [name for formula in self.formulas.values() for name in formula.names]
        return [
            *self.feature,
            *terms,
            *categories,
            *self.derived,
            *operands,
            *(self.features.only or ()),
        ]

    @model_validator(mode="after")
    def _derives_soundly(self) -> Self:
        in_order(self.formulas)
        for name in self.derived:
            if keys := self.of_feature(name).given(
                "step", "scale", "levels", "weight", *PRICE_KEYS
            ):
                raise ValueError(
                    f"`feature.{name}` should have no `{keys[0]}`, since [derived] computes it"
                )
        return self

    @property
    def columns(self) -> list[str]:
        """The input columns that targets, limits and prices come from."""
        values = [self.features.min, self.features.max, self.cost.max_cost]
        for own in self.feature.values():
            limits = (own.max_up, own.max_down)
            values += [own.min, own.max, own.weight, own.weight_up, own.weight_down, own.fixed_cost]
            values += [limit for limit in limits if limit and share_in(limit) is None]
        names = [value for value in values if isinstance(value, str)]
        return list(dict.fromkeys([*self.target.columns, *names, *self.flag_columns]))

    @property
    def flag_columns(self) -> list[str]:
        """Those of the columns that hold true or false."""
        return [own.immutable for own in self.feature.values() if isinstance(own.immutable, str)]

    @model_validator(mode="after")
    def _only_lists_what_may_change(self) -> Self:
        for name in self.features.only or ():
            if self.of_feature(name).immutable is True:
                raise ValueError(f"`features.only` lists {name!r}, but it is `immutable`")
        return self


def validated_settings(**sections: Any) -> ProblemSettings:
    """From the keywords of a Python call, with faults worded as for a job file."""
    given = {name: section for name, section in sections.items() if section is not None}
    try:
        return ProblemSettings.model_validate(given)
    except ValidationError as error:
        raise InputError("\n".join(explain_invalid(error, ProblemSettings, given))) from None
