"""Users' tables: Parquet and CSV files in, Arrow batches and arrays out."""

from optworkers.tables.cells import read_levels, read_numbers
from optworkers.tables.source import Columns, ColumnType, InputTable, column_names, open_table

__all__ = [
    "ColumnType",
    "Columns",
    "InputTable",
    "column_names",
    "open_table",
    "read_levels",
    "read_numbers",
]
