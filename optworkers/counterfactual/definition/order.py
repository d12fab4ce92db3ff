"""Settles which features fill a model's inputs, and in what order."""

from collections.abc import Callable, Collection, Iterable, Sequence

from optworkers._util.wording import counted, listed
from optworkers.counterfactual.definition.relations.dummies import SEPARATOR
from optworkers.counterfactual.definition.settings import ProblemSettings
from optworkers.counterfactual.models.inputs import ModelInput, as_exported
from optworkers.errors import InputError, did_you_mean

Inputs = Sequence[ModelInput]


def feature_names(
    settings: ProblemSettings,
    order: Sequence[str] | None,
    inputs: Inputs,
    table_columns: Callable[[], Sequence[str]],
) -> list[str]:
    """The features in `order`, or else as the model names them, checked against its inputs."""
    stored = _stored_names(inputs, settings)
    if not order and not stored:
        raise InputError(
            f"`features.order` is missing, and the model does not name its {len(inputs)} inputs. "
            "Set it to their names, in the order that the model was trained on, or to a table "
            "with those columns."
        )
    names = list(order or _as_the_user_spells(stored, settings, table_columns))
    known_names = [*names, *formula_columns(settings)]
    # A category may yet be found in the dummies whose names begin with its own.
    refuse_unknown([n for n in settings.feature if not _begins_any(n, names)], known_names)
    _check_width(names, settings, inputs)
    known = set(map(as_exported, stored))
    for place, (name, stored_name) in enumerate(zip(names, stored, strict=False), 1):
        if as_exported(name) in known - {as_exported(stored_name)}:
            raise InputError(
                f"`features.order` has {name!r} in place {place}, where the model has "
                f"{stored_name!r}. Remove `order` to use the names that the model stores."
            )
    return names


def formula_columns(settings: ProblemSettings) -> list[str]:
    """The derived columns and their operands, which need not be inputs of a model."""
    operands = (name for formula in settings.formulas.values() for name in formula.names)
    return list(dict.fromkeys([*operands, *settings.derived]))


def refuse_unknown(
    given: Iterable[str], names: Collection[str], place: str = "[feature.{}]"
) -> None:
    for name in given:
        if name not in names:
            hint = did_you_mean(name, names) or f" The features are {listed(names)}."
            raise InputError(f"{place.format(name)} is not one of the model's features.{hint}")


def _begins_any(prefix: str, names: Sequence[str]) -> bool:
    return any(name.startswith(prefix) and SEPARATOR.match(name, len(prefix)) for name in names)


def order_of_table(
    columns: Sequence[str],
    id_column: str | None,
    kept: Collection[str],
    settings: ProblemSettings,
    inputs: Inputs,
) -> list[str]:
    """A table's columns less its id; less those that the job names too, if that fits the model."""
    names = [name for name in columns if name != id_column]
    others = {*kept, *settings.columns} - settings.feature.keys()
    fewer = [name for name in names if name not in others]
    return fewer if sum(widths(fewer, settings, inputs)) == len(inputs) else names


def widths(names: Sequence[str], settings: ProblemSettings, inputs: Inputs) -> list[int]:
    """How many inputs each feature fills: one, unless it is a category that the job encodes."""
    levels, found, filled = _levels_with_inputs(settings), [], 0
    for name in names:
        is_encoded_by_model = filled < len(inputs) and inputs[filled].levels
        found.append(1 if is_encoded_by_model or name not in levels else len(levels[name]))
        filled += found[-1]
    return found


def names_any_of(inputs: Inputs, names: Collection[str]) -> bool:
    """Whether the model stores one of these names."""
    stored = {as_exported(each.name) for each in inputs if each.name is not None}
    return not stored.isdisjoint(map(as_exported, names))


def needs_levels(name: str, levels: Collection[str], inputs: Inputs) -> bool:
    """Whether the model may take this category, and does not know its levels by name itself."""
    return any(
        (each.name is None or as_exported(each.name).startswith(as_exported(name)))
        and set(levels).isdisjoint(each.levels)
        for each in inputs
    )


def _as_the_user_spells(
    stored: Sequence[str], settings: ProblemSettings, table_columns: Callable[[], Sequence[str]]
) -> list[str]:
    """`hours-per-week` for a stored `hours_per_week`, if the job or its table has that."""
    theirs = settings.names
    is_open = any("_" in name and name not in theirs for name in stored)
    columns = table_columns() if is_open else []
    exact = {*theirs, *columns}
    alike = {as_exported(name): name for name in (*columns, *theirs) if name not in stored}
    return [name if name in exact else alike.get(as_exported(name), name) for name in stored]


def _levels_with_inputs(settings: ProblemSettings) -> dict[str, list[str]]:
    return {
        name: own.levels[own.drop_first :] for name, own in settings.feature.items() if own.levels
    }


def _check_width(names: Sequence[str], settings: ProblemSettings, inputs: Inputs) -> None:
    own = dict(zip(names, widths(names, settings, inputs), strict=True))
    if (width := sum(own.values())) == len(inputs):
        return
    for name in _levels_with_inputs(settings):
        if own[name] > 1 and names_any_of(inputs, [name]):
            raise InputError(
                f"`feature.{name}` has `levels`, but the model takes {name!r} as one number. "
                "Remove `levels`; `integer`, `min`, `max` and `missing` limit the codes."
            )
    fault = f"The model has {counted(len(inputs), 'input')}, but the features fill {width}"
    if categories := _levels_with_inputs(settings):
        shares = ", ".join(f"{own[name]} for {name!r}" for name in categories)
        raise InputError(
            f"{fault}: {shares}, and {counted(len(names) - len(categories), 'number')}. Check "
            "each category's `levels` and `drop_first`, and `features.order`."
        )
    remedy = (
        "Leave out of `features.order` what the model does not read; name an id column in `id`."
        if width > len(inputs)
        else "Add what `features.order` lacks, and give each category its `levels`."
    )
    raise InputError(f"{fault}: {listed(names)}. {remedy}")


def _stored_names(inputs: Inputs, settings: ProblemSettings) -> list[str]:
    """The model's names, with those of one-hot inputs, `job_clerk` or `job=clerk`, as `job`."""
    names = [each.name for each in inputs if each.name is not None]
    for name, levels in _levels_with_inputs(settings).items():
        exported = list(map(as_exported, names))
        one_hot = [as_exported(f"{name}_{level}") for level in levels]
        if settings.feature[name].ordered:  # its levels run by rank, whatever the inputs do
            known = {
                as_exported(f"{name}_{level}") for level in settings.feature[name].levels or ()
            }
            one_hot = [each for each in exported if each in known]
        if len(one_hot) != len(levels) or not set(one_hot) <= set(exported):
            continue
        first = min(map(exported.index, one_hot))
        own = slice(first, first + len(one_hot))
        if exported[own] != one_hot:
            raise InputError(
                f"`feature.{name}.levels` is not in the order of the model's inputs, which "
                f"is {listed(names[own])}. Reorder it."
            )
        names[own] = [name]
    return names
