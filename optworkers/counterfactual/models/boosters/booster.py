"""What the readers of the three libraries are told, and how each makes its `Reading`."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.trees import Trees, TreeSum
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.reading import Judge, JudgeError, Output, Unit
from optworkers.counterfactual.models.structure import Structure
from optworkers.errors import InputError

Predict = Callable[[np.ndarray], Any]


class Hints(NamedTuple):
    """What is known of some columns, by name, where a model's file is silent."""

    levels: Mapping[str, Sequence[str]] = {}  # as the job lists them
    plain: Container[str] = ()  # these are known to be no pandas categories
    seen: Callable[[str], Sequence[str]] = lambda _: ()  # the levels in the user's table


NO_HINTS = Hints()


@dataclass(frozen=True, eq=False)
class LibraryJudge(Judge):
    """Runs a file in the library that wrote it, or in treelite where that is not installed."""

    open_runtime: Callable[[], Predict]
    values: Mapping[int, np.ndarray] = field(default_factory=dict)  # that stand for some levels
    is_binary: bool = False  # the library gives only the second of two probabilities

    def predict(self, cells: Floats) -> Floats:
        rows = cells.astype(np.result_type(cells, *self.values.values()))
        for at, values in self.values.items():
            is_known = ~np.isnan(cells[:, at])
            rows[is_known, at] = values[cells[is_known, at].astype(np.int64)]
        try:
            numbers = np.asarray(self._runtime(rows), float).reshape(len(cells), -1)
        except InputError:
            raise
        except Exception as error:  # each library has errors of its own
            raise JudgeError(f"its library cannot run it ({first_line(error)}).") from error
        return np.hstack([1 - numbers, numbers]) if self.is_binary else numbers

    @cached_property
    def _runtime(self) -> Predict:
        return self.open_runtime()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_runtime"}


def booster_output(
    judge: LibraryJudge,
    trees: Trees | str,
    columns: Sequence[Column],
    links: Sequence[Link],
    classes: Sequence[str] = (),
    threshold: float | None = None,
) -> Output:
    """`trees` may be the reason why the model is no plain sum of them."""
    structure = (
        trees if isinstance(trees, str) else Structure(TreeSum.of(trees, columns), (*links,))
    )
    curve, width = links[0].curve, len(links)
    unit: Unit = "logit" if classes else "value"
    if curve == "softmax" or (width == 1 and curve in ("sigmoid", "knots")):
        unit = "probability"
    is_binary = len(classes) == 2 and unit == "probability"
    if is_binary and width == 1:
        judge, width = replace(judge, is_binary=True), 2
    return Output(judge, "output", width, unit, structure, (*classes,), threshold, is_binary)


def numbered_classes(n_sums: int) -> tuple[str, ...]:
    return tuple(map(str, range(max(n_sums, 2))))


def first_line(error: Exception) -> str:
    """Without the time and the source file that the libraries put before it."""
    return re.sub(r"^\[[\d:]+\] \S+ ", "", str(error).partition("\n")[0])[:300]
