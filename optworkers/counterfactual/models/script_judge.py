"""The judge of a model that comes from the user's Python file, which each process runs itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.models.black_box import predict_alike
from optworkers.counterfactual.models.reading import Judge, Reading
from optworkers.errors import InputError
from optworkers.io.scripts import Script


@dataclass(frozen=True, eq=False)
class ScriptJudge(Judge):
    """Pickles without the user's object, which may hold a session or a class of that file."""

    own: Judge
    script: Script
    read: Callable[[Any], Reading]
    position: int  # of its output in the reading
    cells: Floats  # on which every process must predict the same
    numbers: Floats

    def __reduce__(self) -> tuple[Any, ...]:
        return _run_again, (self.script, self.read, self.position, self.cells, self.numbers)

    @property
    def decides(self) -> bool:  # type: ignore[override]
        return self.own.decides

    @property
    def name(self) -> str:
        return self.script.label

    @property
    def column_names(self) -> list[str]:
        return self.own.column_names

    def predict(self, cells: Floats) -> Floats:
        return self.own.predict(cells)

    def classify(self, cells: Floats) -> Ints:
        return self.own.classify(cells)


def _run_again(
    script: Script, read: Callable[[Any], Reading], position: int, cells: Floats, numbers: Floats
) -> ScriptJudge:
    try:
        own = read(script.run()).outputs[position].judge
        if not predict_alike(own.predict(cells), numbers):
            raise InputError(
                "it predicts otherwise than when the run began. It must load the same model each "
                "time, from files that stay as they are."
            )
    except InputError as error:
        raise InputError(f"A worker cannot use {script.label}: {error}") from error
    return ScriptJudge(own, script, read, position, cells, numbers)
