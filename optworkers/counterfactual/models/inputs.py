"""A model's inputs, and how the features of an action space or a table's columns fill them.

Models take *cells*: a line for each row with, for each input, a number, the position of a level,
or NaN if it is empty.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers._util.wording import listed
from optworkers.counterfactual.problem import ActionSpace, Feature
from optworkers.counterfactual.problem.features import table_layout
from optworkers.errors import InputError
from optworkers.io.frames import as_batch, as_doubles, labelled_columns
from optworkers.io.tables.columns import fold

Fills = list[tuple[int, Floats | None, float]]


class ModelInput(NamedTuple):
    """One column that a model takes."""

    name: str | None = None  # if the model stores it
    levels: tuple[str, ...] = ()  # of text or a category that the model encodes itself
    integer: bool = False  # its type can hold nothing else
    accepts_empty: bool = False
    seen_whole: bool = False  # the training table holds integers there, so answers do by default
    is_pandas_category: bool = False  # it was trained on its levels as one, and a booster insists
    blanks: tuple[str, ...] = ()  # levels such as "?": a row keeps its own, and no answer gets one
    dtype: str = ""  # NumPy's name for the type that it must be given in, if that is a narrow one
    lowest: float = -np.inf  # below this, a step such as a logarithm is not defined


def space_of(inputs: Sequence[ModelInput]) -> ActionSpace:
    """The action space that has a feature for each input."""
    return ActionSpace(
        tuple(
            Feature(own.name or f"x{at}", levels=own.levels, may_be_empty=own.accepts_empty)
            for at, own in enumerate(inputs)
        )
    )


def empty_flags(space: ActionSpace) -> dict[int, int]:
    """For each feature that may be empty, the column of an encoded row that says so."""
    return {at: space.first_inputs[-1] + k for k, at in enumerate(space.may_be_empty.tolist())}


def fill_inputs(inputs: Sequence[ModelInput], space: ActionSpace) -> Fills:
    """For each input: its feature, its cell at each level of a category, and its cell if empty."""
    fills: Fills = []
    for _, at, level in table_layout(space.features):
        if not (feature := space.features[at]).is_input:
            continue
        if level is not None:
            fills.append((at, 1.0 * (np.arange(len(feature.levels)) == level), np.nan))
        elif known := inputs[len(fills)].levels:
            fills.append((at, _positions(feature, known), np.nan))
        elif feature.levels:
            one_hot = np.eye(len(feature.levels))[_one_hot_levels(feature, inputs[len(fills) :])]
            fills.extend((at, cells, 0.0) for cells in one_hot)
        else:
            fills.append((at, None, np.nan))
    return fills


_fills = lru_cache(maxsize=16)(fill_inputs)


def cells_of(inputs: Sequence[ModelInput], space: ActionSpace, rows: Floats) -> Floats:
    """Rows of a space, with a cell for each input: a number, or the position of a level."""
    if not space.is_category.any():
        return rows[:, : len(inputs)]  # those that only formulas read come last
    cells = np.empty((len(rows), len(inputs)), order="F")
    positions = np.where(np.isnan(rows) | ~space.is_category, -1, rows).astype(np.int64, order="F")
    for column, (at, table, if_empty) in zip(cells.T, _fills(tuple(inputs), space), strict=True):
        column[:] = rows[:, at] if table is None else np.append(table, if_empty)[positions[:, at]]
    return cells


def cells_of_table(rows: Any, inputs: Sequence[ModelInput]) -> tuple[Floats, dict[int, str]]:
    """From a table by name, or from an array by position; and the rows with an unknown level."""
    names, faults = [feature.name for feature in space_of(inputs).features], dict[int, str]()
    labelled = labelled_columns(rows, names)
    if labelled and inputs[0].name is None and len(labelled) == len(inputs):
        names = list(labelled)
    elif labelled:
        spellings = {as_exported(label): label for label in labelled}
        names = [x if x in labelled else spellings.get(as_exported(x), x) for x in names]
    if not any(own.levels for own in inputs):
        return as_doubles(rows, "rows", names).reshape(-1, len(inputs)), faults
    from optworkers.io.tables.cells import read_levels, read_matrix

    batch = as_batch(rows, "rows", names, names)
    cells = np.empty((batch.num_rows, len(inputs)))
    for column, own, name in zip(cells.T, inputs, names, strict=True):
        if own.levels:
            positions, unknown = read_levels(batch, name, own.levels, [name] * own.accepts_empty)
            column[:], faults = np.where(positions < 0, np.nan, positions), unknown | faults
        else:
            column[:] = read_matrix(batch, [name])[:, 0]
    return cells, faults


@lru_cache(maxsize=4096)
def as_exported(name: str) -> str:
    """What is left of a name after skl2onnx or LightGBM has made an identifier of it."""
    return re.sub(r"^_(?=\d)", "", re.sub(r"\W", "_", fold(name)))


def _one_hot_levels(feature: Feature, inputs: Sequence[ModelInput]) -> list[int]:
    """The level of each input that a category fills: by names such as `job_cook`, or in order."""
    in_order = list(range(feature.drop_first, len(feature.levels)))
    known = {as_exported(f"{feature.name}_{level}"): at for at, level in enumerate(feature.levels)}
    named = [known.get(as_exported(own.name or ""), -1) for own in inputs[: len(in_order)]]
    return named if len(set(named) - {-1}) == len(in_order) else in_order


def _positions(feature: Feature, levels: Sequence[str]) -> Floats:
    known = {level: position for position, level in enumerate(levels)}
    are_codes = list(levels) == list(map(str, range(len(feature.levels))))
    if are_codes and known.keys().isdisjoint(feature.levels):  # names for an embedding's rows
        return np.arange(float(len(levels)))
    for level in feature.levels or [None]:
        if level not in known:
            raise InputError(
                f"The model knows {feature.name!r} as a category with the levels "
                f"{listed(map(repr, levels))}{'' if level is None else f', but not {level!r}'}. "
                "Remove `levels` to take them from the model."
            )
    return np.array([known[level] for level in feature.levels], float)
