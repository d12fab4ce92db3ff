"""Points on a tie that the table rounds unpredictably. They are no answers, but spoil a proof."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem import ActionSpace, Limits
from optworkers.counterfactual.problem.derived import DerivedColumns
from optworkers.counterfactual.problem.formula import Formula


class Ties:
    def __init__(self, space: ActionSpace) -> None:
        self._space, formulas = space, space.derived.formulas.values()
        sides = (1, -1) if any(part.doubt for each in formulas for part in each.parts()) else ()
        self._ways = [
            DerivedColumns(
                [replace(f, formula=f.formula and _leaning(f.formula, s)) for f in space.features]
            )
            for s in sides
        ]

    def outcomes(self, limits: Limits, points: Floats) -> Iterator[tuple[Ints, Floats, Flags]]:
        """For each way: which completed points are on a tie, their cells, and which have several.

        Several ties need not all go the same way.
        """
        for way in self._ways:
            cells = way.completed(limits.rows, points)
            n_ties = (np.isnan(points) > np.isnan(cells)).sum(axis=1)
            at = np.flatnonzero(n_ties)
            at = at[self._space.allows(limits.take(at), cells[at]) | (n_ties[at] > 1)]
            if len(at):
                yield at, cells[at], n_ties[at] > 1


def _leaning(formula: Formula, side: int) -> Formula:
    operands = [_leaning(each, side) for each in formula.operands]
    if formula.doubt:
        operands[0] = operands[0].then("*", 1 + side * formula.doubt)
    return replace(formula, operands=tuple(operands), doubt=0.0)
