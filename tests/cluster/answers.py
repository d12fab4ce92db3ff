"""Compares runs."""


def answers(results):
    """Every record in input order, less what may differ from run to run."""
    table = results.table()
    return table.drop_columns([name for name in ("seconds", "pid") if name in table.column_names])
