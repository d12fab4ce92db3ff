"""Matches the rows of pandas arguments by their labels, as pandas itself would."""

from collections.abc import Mapping
from typing import Any

from optworkers.errors import InputError


class RowOrder:
    """The order of the first argument that labels its rows. The others are put in that order."""

    def __init__(self, index: Any = None) -> None:
        self.index = index

    def of_call(self, y: Any, total: Any, low: Any, high: Any, weights: Any) -> tuple[Any, ...]:
        y, total = self.of_table(y, "y"), self.of_column(total, "total")
        return y, total, *map(self.of_table, (low, high, weights), ("low", "high", "weights"))

    def of_table(self, given: Any, argument: str) -> Any:
        """Here a pandas Series is one row, so its labels are those of nodes."""
        if isinstance(given, Mapping):
            return {key: self.of_column(given[key], f"{argument}[{key!r}]") for key in given}
        return self.of_column(given, argument) if hasattr(given, "columns") else given

    def of_column(self, given: Any, argument: str) -> Any:
        if not hasattr(given, "iloc"):
            return given
        own, index = given.index, self.index
        if (
            len(own) == 1
            and argument != "y"
            and (index is None or own[0] == 0 or own[0] not in index)
        ):
            return given  # one row serves all, unless it has the label of one of them
        if index is None:
            self.index = own
        if index is None or own.equals(index):
            return given
        found = index.isin(own) if own.nlevels == index.nlevels else index.isin([])
        if found.all() and own.is_unique:
            return given.reindex(index)
        if not found.any() and any(list(each) == list(range(len(each))) for each in (own, index)):
            return given  # one of the two has only the numbers that pandas gives by default
        problem = "repeats a row's label" if found.all() else f"has no row {index[~found][0]!r}"
        raise InputError(
            f"`{argument}` {problem}, so its rows cannot be matched with the other arguments'. "
            "Give them the same index, or pass `.to_numpy()` to match rows by position."
        )
