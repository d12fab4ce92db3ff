"""Asks a fitted object, or a function, for its own predictions."""

import signal
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers._util.wording import counted
from optworkers.counterfactual.models.fitted.table import Table
from optworkers.counterfactual.models.reading import Judge, JudgeError

# Warning filters belong to the process: threads that set them at once leave the wrong ones behind.
_FILTERS = threading.RLock()


@dataclass(frozen=True, eq=False)
class FittedJudge(Judge):
    fitted: Any
    method: str  # that gives the numbers; "" for a classifier that gives only labels
    table: Table
    classes: tuple[Any, ...] = ()  # if its `predict` gives labels

    @property
    def decides(self) -> bool:  # type: ignore[override]
        return bool(self.classes)

    @property
    def name(self) -> str:
        return self._name(self.method or "predict")

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.table.columns if column.name]

    def predict(self, cells: Floats) -> Floats:
        if not self.method:
            return np.eye(len(self.classes))[self.classify(cells)]
        return self.as_numbers(self.ask(self.method, cells), cells)

    def as_numbers(self, given: Any, cells: Floats) -> Floats:
        try:
            numbers = np.atleast_1d(np.asarray(given, float))
        except (TypeError, ValueError) as error:
            raise JudgeError(f"{self.name} should give numbers ({in_words(error)}).") from error
        if given is None or (len(numbers) != len(cells) and len(cells) > 1) or not numbers.size:
            fault = "None" if given is None else f"the shape {np.shape(given)}"
            raise JudgeError(
                f"{self.name} gave {fault} for {counted(len(cells), 'row')}. It should give a "
                "number, or a line of them, for each row."
            )
        return numbers.reshape(len(cells), -1)

    def ask(self, method: str, cells: Floats) -> Any:
        """Whatever a method returns."""
        with self._asking(method):
            given = call(self.fitted, method, self.table.frame(cells))
            return given.detach().cpu().numpy() if "torch.Tensor" in kinds_of(given) else given

    def classify(self, cells: Floats) -> Ints:
        method = "predict" if hasattr(self.fitted, "predict") else "__call__"
        labels = self.ask(method, cells)
        with self._asking(method):
            labels = np.asarray(labels).reshape(len(cells))
            found, which = np.unique(labels, return_inverse=True)
            # CatBoost gives some labels back as text.
            known = {key: at for at, x in enumerate(self.classes) for key in (str(x), x)}
            return np.array([known[label] for label in found.tolist()])[which]

    def _name(self, method: str) -> str:
        function = getattr(self.fitted, "func", self.fitted)  # of a partial
        return f"`{getattr(function, '__name__', f'{type(function).__name__}.{method}')}`"

    @contextmanager
    def _asking(self, method: str) -> Iterator[None]:
        try:
            with quietly():
                yield
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and _comes_from_a_signal(error):
                raise
            raise JudgeError(f"{self._name(method)} failed with {in_words(error)}") from error


def _comes_from_a_signal(error: SystemExit) -> bool:
    """Ray and web servers stop a worker by `sys.exit` in a handler, whatever code it is in."""
    handlers = {getattr(signal.getsignal(x), "__code__", None) for x in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def call(fitted: Any, method: str, table: Any) -> Any:
    """Also where the method does not take a table as it is."""
    if kind_of(fitted) == "xgboost.Booster":
        from xgboost import DMatrix

        matrix = DMatrix(table, enable_categorical=True, feature_types=fitted.feature_types)
        return fitted.predict(matrix, output_margin=method == "decision_function")
    if "torch" in libraries_of(fitted):
        from optworkers.counterfactual.models.fitted.modules import run_module

        return run_module(fitted, table)
    if "sklearn.Pipeline" in kinds_of(fitted) and "torch" in libraries_of(fitted[-1]):
        for _, step in fitted.steps[:-1]:
            table = step.transform(table) if hasattr(step, "transform") else table
        return call(fitted[-1], method, table)
    return getattr(fitted, method)(table)


@contextmanager
def quietly() -> Iterator[None]:
    """Libraries warn of their exporters, and of the odd rows that we try."""
    with _FILTERS, warnings.catch_warnings(action="ignore"):
        yield


def in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def kinds_of(fitted: Any) -> list[str]:
    """Its class and then those that it inherits from, each as in "sklearn.Pipeline"."""
    return [f"{x.__module__.partition('.')[0]}.{x.__name__}" for x in type(fitted).__mro__]


def kind_of(fitted: Any) -> str:
    return kinds_of(fitted)[0]


def libraries_of(fitted: Any) -> set[str]:
    return {kind.partition(".")[0] for kind in kinds_of(fitted)}
