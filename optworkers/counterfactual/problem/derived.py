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
        self._codes = {at: each.missing for at, each in enumerate(features) if each.missing}
        # By position, each after those that it reads.
        self.formulas = {self.positions[name]: formulas[name] for name in in_order(formulas)}

    def operands(self, at: int) -> list[int]:
        return [self.positions[name] for name in self.formulas[at].names]

    def value(self, at: int, rows: Floats, if_sure: bool = False) -> Floats:
        formula = self.formulas[at]
        return formula({name: rows[:, self.positions[name]] for name in formula.names}, if_sure)

    def fill(self, rows: Floats) -> None:
        """Compute the cells that the input does not give."""
        for at in self.formulas:
            if not self._features[at].is_read:
                rows[:, at] = self.value(at, rows)

    def held(self, rows: Floats) -> Flags:
        """The derived cells that stay, whatever the operands do.

        Either the cell or an operand is no amount, and the formula is not what made the cell.
        """
        is_held, no_amount = np.zeros(rows.shape, bool), np.isnan(rows)
        for at, codes in self._codes.items():
            no_amount[:, at] |= np.isin(rows[:, at], codes)
        for at in self.formulas if no_amount.any() else ():
            values, operands = self.value(at, rows), self.operands(at)
            # A derived operand that is undefined at the row may yet get a value.
            is_fixed = is_held[:, operands] | [each not in self.formulas for each in operands]
            is_held[:, at] = (no_amount[:, operands] & is_fixed).any(axis=1)
            is_held[:, at] &= ~np.isclose(values, rows[:, at], rtol=1e-5, atol=0)
            is_held[:, at] |= no_amount[:, at] & ~np.isnan(values)
        return is_held

    def completed(self, rows: Floats, answers: Floats) -> Floats:
        """The answers with their derived cells recomputed; NaN where that is undefined or unsure.

        A row keeps its own cell until an operand changes, and while the formula stays undefined.
        """
        if not self.formulas:
            return answers
        answers, is_held = answers.copy(), self.held(rows)
        for at in self.formulas:
            values, operands = self.value(at, answers, if_sure=True), self.operands(at)
            before, after = rows[:, operands], answers[:, operands]
            stays = ((before == after) | np.isnan(after)).all(axis=1) | is_held[:, at]
            if np.isnan(values).any():
                stays |= np.isnan(self.value(at, answers)) & np.isnan(self.value(at, rows))
            answers[:, at] = np.where(stays, rows[:, at], values)
        return answers
