"""Users' tables: Parquet and CSV files in, Arrow batches and arrays out."""

from optworkers.tables.cells import (
    complaint,
    find_unreadable,
    read_levels,
    read_matrix,
    read_numbers,
)
from optworkers.tables.columns import Columns, ColumnType, MissingColumnError, require_columns
from optworkers.tables.files import table_files
from optworkers.tables.source import column_names, open_table
from optworkers.tables.table import InputTable

__all__ = [
    "ColumnType",
    "Columns",
    "InputTable",
    "MissingColumnError",
    "column_names",
    "complaint",
    "find_unreadable",
    "open_table",
    "read_levels",
    "read_matrix",
    "read_numbers",
    "require_columns",
    "table_files",
]
