"""Steps that encode categories or bins. They only note which there are.

What becomes of each is asked of the pipeline itself, so every option of every encoder holds.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.bins import LARGEST, find_cuts
from optworkers.counterfactual.models.fitted.discretizers import DISCRETIZERS, Binning
from optworkers.counterfactual.models.fitted.judges import kind_of
from optworkers.counterfactual.models.fitted.numbers import (
    ENCODED,
    Columns,
    in_precision_of,
    is_asked,
    table_column,
)
from optworkers.counterfactual.models.fitted.table import DOUBLE, is_empty
from optworkers.counterfactual.models.structure import Unreadable
from optworkers.errors import InputError


def note_levels(column: Column, levels: Iterable[Any]) -> None:
    if (own := table_column(column)) is None:
        if column.cause:
            raise Unreadable("encodes a mixture of columns")
        return
    if not column.is_cell:
        raise Unreadable("encodes a number that was computed")
    levels = [level.item() if isinstance(level, np.generic) else level for level in levels]
    if len({level is None for level in levels if is_empty(level)}) > 1:
        raise InputError(
            f"it takes None and NaN for two levels of {own.name!r}, which results cannot tell "
            "apart. Give one of them a name, and fit it again."
        )
    known = {*own.values, *{own.made_up}.difference(own.seen)}
    for level in levels:
        if is_empty(level):
            # An imputer of NaN lets None through, and the encoder takes that for a level.
            own.empty = own.empty if own.is_imputed and level is not None else level
        elif level not in known:
            own.values.append(level)


def by_name(step: Any, columns: Columns, made: dict[str, Column]) -> Columns:
    """For a step that keeps the names of the columns which it leaves alone."""
    known = dict(zip(map(str, step.feature_names_in_), columns, strict=True)) | made
    return [known.get(str(name), ENCODED) for name in step.get_feature_names_out()]


def encode(step: Any, columns: Columns) -> Columns:
    for column, levels in zip(columns, step.categories_, strict=True):
        note_levels(column, levels)
        if (own := table_column(column)) and getattr(step, "handle_unknown", "") == "error":
            own.refuses_empty |= not own.is_imputed and not any(map(is_empty, levels))
    encoded = replace(ENCODED, fixed=np.dtype(getattr(step, "dtype", DOUBLE)).type(0))
    return [encoded] * len(step.get_feature_names_out())


def encode_by_name(step: Any, columns: Columns) -> Columns:
    """Those of category_encoders and feature-engine take a whole table, and encode part of it."""
    known = getattr(getattr(step, "ordinal_encoder", step), "mapping", None)
    known = known or getattr(step, "encoder_dict_", {})
    known = {x["col"]: x["mapping"] for x in known} if isinstance(known, list) else known
    places, made = list(step.feature_names_in_), {}
    for name in step.cols if hasattr(step, "cols") else step.variables_:
        column, levels = columns[places.index(name)], known.get(name, ())
        own = table_column(column)
        # These list only the levels that get a column or keep their name.
        if own and (isinstance(levels, list | tuple) or kind_of(step).endswith("CountEncoder")):
            levels = own.seen or levels
        note_levels(column, levels.index if hasattr(levels, "iloc") else levels)
        if own and not own.values:
            raise Unreadable(f"does not keep the levels of {name!r}, and no example shows them")
        made[str(name)] = ENCODED
    return by_name(step, columns, made)


def discretize(step: Any, columns: Columns) -> Columns:
    binnings = DISCRETIZERS[kind_of(step)](step)
    if kind_of(step).startswith("sklearn."):
        columns = in_precision_of(step, columns)
    for column, binning in zip(columns, binnings, strict=True):
        if binning and binning.levels is not None:
            note_levels(column, binning.levels)
        elif binning:
            _note_cuts(column, binning)
    if hasattr(step, "get_support"):
        return [ENCODED] * len(step.get_support(indices=True))
    if all(binnings):
        return [ENCODED] * len(step.get_feature_names_out())
    return [ENCODED if binning else x for x, binning in zip(columns, binnings, strict=True)]


def _note_cuts(column: Column, binning: Binning) -> None:
    """In terms of the raw number."""
    own = table_column(column)
    if column.cause and not (own and (column.is_monotone or is_asked(column))):
        raise Unreadable("bins a mixture of columns, or a number that rises and falls")
    if own is None or is_asked(column):
        return
    column, (low, high) = column.cast(binning.dtype or column.dtype), binning.ends
    cuts, _ = find_cuts(column, np.asarray(binning.cuts, float))
    own.cuts = np.union1d(cuts[abs(cuts) < LARGEST / 2], [] if own.cuts is None else own.cuts)
    if np.isfinite([low, high]).any():
        found, _ = find_cuts(column, np.array([np.nextafter(low, -np.inf), high]))
        low, high = np.sort(np.where(abs(found) < LARGEST / 2, found, found * np.inf))
        own.ends = (
            max(own.ends[0], np.nextafter(low, np.inf) if low > -np.inf else low),
            min(own.ends[1], high),
        )
