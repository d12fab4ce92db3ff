"""Loads a problem's models, with the table that tells a function its columns and their types."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from os import PathLike, fspath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from optworkers._util.lazy import allow_pandas
from optworkers.counterfactual.definition.settings import ProblemSettings
from optworkers.counterfactual.models import Model, load_models
from optworkers.counterfactual.models.fitted.table import Example
from optworkers.counterfactual.models.load import is_fitted_object
from optworkers.errors import InputError
from optworkers.io.frames import labelled_columns
from optworkers.io.scripts import split_script
from optworkers.io.tables import ColumnType, CsvOptions, column_names, open_table
from optworkers.io.tables.columns import fold

EXAMPLE_ROWS = 1_000
MOST_LEVELS = 10_000  # a column of text with more is taken for an identifier, and read no further


def takes_frames(sources: Any) -> bool:
    """Whether some model is an object or a name in a Python file, and not a model's file."""
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        is_path = isinstance(source, str | PathLike)
        if split_script(fspath(source)) if is_path else is_fitted_object(source):
            return True
    return False


def shared_columns(reference: Sequence[str], rows: Sequence[str]) -> list[str]:
    """Those of the reference that the rows have too, which leaves out a label."""
    known = set(map(fold, rows))
    return [name for name in reference if fold(name) in known]


def load_for(
    sources: Any,
    settings: ProblemSettings,
    example: Example,
    columns: Sequence[str],
    id_column: str | None = None,
    kept: Sequence[str] = (),
) -> list[Model]:
    """A model that names no inputs gets the columns that `order` lists, or else these.

    If it can, it does without those that the job names for another purpose, and takes the derived.
    """

    def load(names: Sequence[str]) -> list[Model]:
        target, own = settings.target, example.of(names, settings.feature)
        return load_models(sources, target.output, target.wanted_class, own)

    if isinstance(settings.features.order, list):
        return load(settings.features.order)
    left_out = {id_column, *_dates(example.table)} if takes_frames(sources) else {id_column}
    names = [name for name in columns if name not in left_out]
    others = {*kept, *settings.columns} - settings.feature.keys()
    fewer = [name for name in names if name not in others]
    computed = [name for name in settings.derived if names and name not in names]
    guesses = [(*own, *more) for own in (fewer, names) for more in (computed, [])]
    *first_guesses, _ = dict.fromkeys(guesses)
    for guess in first_guesses if takes_frames(sources) else ():
        with suppress(InputError):
            return load(guess)
    return load(names)


def _dates(table: Any) -> list[str]:
    """The columns of dates and times, which are neither numbers nor categories."""
    columns = (labelled_columns(table, ()) or {}).items()
    types = {name: getattr(own, "dtype", getattr(own, "type", "")) for name, own in columns}
    return [name for name, own in types.items() if str(own).lower().startswith(("date", "time"))]


def file_example(location: str, csv: CsvOptions, names: Sequence[str]) -> Any:
    """A table's first rows, and a later one for each level that those lack."""
    allow_pandas()
    uses = dict.fromkeys(shared_columns(column_names(location, csv, names), names), ColumnType.COPY)
    schema = open_table(location, uses, csv).schema
    # In a CSV file, numbers that are not written plainly would stay text.
    uses |= {name: ColumnType.ANY for name in uses if pa.types.is_string(schema.field(name).type)}
    table = open_table(location, uses, csv)
    seen: dict[str, set[Any]] = {name: set() for name in uses if _is_text(table.schema.field(name))}
    batches, n_rows = [], 0
    for batch in table.batches():
        wanted = set(range(min(EXAMPLE_ROWS - n_rows, batch.num_rows)))
        for name, levels in seen.items():
            cells = batch[name].cast(pa.large_string())
            new = [level for level in cells.unique().to_pylist() if level not in levels]
            levels.update(new := new[: MOST_LEVELS - len(levels)])
            wanted.update(pc.index_in(pa.array(new, cells.type), cells).to_pylist())
        batches.append(batch.take(pa.array(sorted(wanted), pa.int64())))
        seen = {name: levels for name, levels in seen.items() if len(levels) < MOST_LEVELS}
        if (n_rows := n_rows + batch.num_rows) >= EXAMPLE_ROWS and not seen:
            break
    example = pa.Table.from_batches(batches, table.schema).select(list(uses))
    has_categories = any(map(pa.types.is_dictionary, example.schema.types))
    return example.to_pandas() if has_categories and find_spec("pandas") else example


def _is_text(field: pa.Field) -> bool:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())
