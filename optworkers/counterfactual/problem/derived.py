"""The features that follow from others, and how they follow an answer."""

from collections.abc import Sequence

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.problem.features import Feature
from optworkers.counterfactual.problem.formula import in_order


class DerivedColumns:
    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = features
        self.positions = {feature.name: at for at, feature in enumerate(features)}
        formulas = {feature.name: feature.formula for feature in features if feature.formula}
        # By position, each after those that it reads.
        self.formulas = {self.positions[name]: formulas[name] for name in in_order(formulas)}

    def operands(self, at: int) -> list[int]:
        return [self.positions[name] for name in self.formulas[at].names]

    def value(self, at: int, rows: Floats) -> Floats:
        formula = self.formulas[at]
        return formula({name: rows[:, self.positions[name]] for name in formula.names})

    def fill(self, rows: Floats) -> None:
        """Compute the cells that the input does not give."""
        for at in self.formulas:
            if not self._features[at].is_read:
                rows[:, at] = self.value(at, rows)

    def is_held(self, at: int, rows: Floats) -> Flags:
        """Whether a cell is empty or a missing code although its formula has a value. It stays."""
        no_amount = np.isnan(rows[:, at]) | np.isin(rows[:, at], self._features[at].missing)
        return no_amount & ~np.isnan(self.value(at, rows)) if no_amount.any() else no_amount

    def completed(self, rows: Floats, answers: Floats) -> Floats:
        """The answers with their derived cells recomputed; NaN where that is undefined.

        A row keeps its own cell until an operand changes, and while the formula stays undefined.
        """
        if not self.formulas:
            return answers
        answers = answers.copy()
        for at in self.formulas:
            values, operands = self.value(at, answers), self.operands(at)
            before, after = rows[:, operands], answers[:, operands]
            stays = ((before == after) | np.isnan(after)).all(axis=1) | self.is_held(at, rows)
            if (is_undefined := np.isnan(values)).any():
                stays |= is_undefined & np.isnan(self.value(at, rows))
            answers[:, at] = np.where(stays, rows[:, at], values)
        return answers
