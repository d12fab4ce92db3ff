"""A loaded model: its own `predict`, which is the judge, and a structure if one could be read."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats
from optworkers._util.wording import counted
from optworkers.counterfactual.models.black_box import BlackBox
from optworkers.counterfactual.models.choice import OPPOSITE, Choice
from optworkers.counterfactual.models.ensembles.trees import TreeSum
from optworkers.counterfactual.models.inputs import ModelInput, cells_of, cells_of_table
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.memory import Last, remembered
from optworkers.counterfactual.models.network import Network
from optworkers.counterfactual.models.network_model import NetworkSum
from optworkers.counterfactual.models.reading import Judge, JudgeError
from optworkers.counterfactual.models.structure import Structure
from optworkers.counterfactual.problem import ActionSpace, Predictor
from optworkers.errors import InputError

FLOAT32_ROUNDOFF = 2.0**-24


@dataclass(frozen=True, eq=False)
class Model:
    """One output of a trained model, or its choice of one class. It must pickle.

    The features of an action space fill its inputs in order. A number fills one. A category fills
    one that has levels, matched by name, or else one number for each of its own levels, one-hot.
    """

    inputs: tuple[ModelInput, ...]
    choice: Choice
    structure: Structure | None  # of the scores: the chosen number, or the class's leads
    why_no_proofs: str = ""  # a clause that names the step, if there is no structure
    answered: Floats | None = None  # the cells of one row for which the judge gave numbers
    usual_size: float = 0.0  # of a prediction that is no probability, if there is no structure
    # Set if its fitted object could not be copied, and so may have changed since it was read.
    read_again: Callable[[], "Model"] | None = None
    # Slow things that were last made for it. They live as long as it does.
    last_predictor: Last = field(default_factory=Last, init=False, repr=False)
    last_explainer: Last = field(default_factory=Last, init=False, repr=False)

    @property
    def judge(self) -> Judge:
        return self.choice.output.judge

    @property
    def wanted_class(self) -> str | None:
        """If set, the target is that every score is above 0; for "opposite", on its other side."""
        if self.choice.opposites:
            return OPPOSITE
        return self.choice.label if self.choice.is_class else None

    @property
    def output_name(self) -> str:
        is_named = self.choice.label is None or self.choice.opposites
        return self.choice.name if is_named else f"class {self.choice.label}"

    @property
    def logit_by_index(self) -> str | None:
        """Its name, if a class or a bare index picked a logit, which is no probability."""
        return self.choice.name if self.choice.is_bare_logit else None

    @property
    def minds_column_types(self) -> bool:
        """Trees after a scaler can send a value one way as a float32, and the other as a double."""
        return self.structure is None or isinstance(self.structure.terms, TreeSum)

    @property
    def input_names(self) -> tuple[str, ...] | None:
        names = tuple(own.name for own in self.inputs if own.name is not None)
        return names if len(names) == len(self.inputs) else None

    @property
    def roundoff(self) -> float:
        return self.structure.roundoff if self.structure else FLOAT32_ROUNDOFF

    @property
    def link(self) -> Link:
        if self.structure:
            return self.structure.links[0]
        shift = (2 * self.choice.column - 1) * self.choice.threshold_in_log_odds
        return Link("identity", 1, shift).then(Link("sigmoid")) if self.choice.is_class else Link()

    @property
    def curves(self) -> dict[int, str]:
        """For the inputs that a network takes only after a curve, that as a formula in `x`."""
        bends = self.structure.bends if self.structure else {}
        return {at: bend.formula for at, bend in bends.items()}

    @property
    def network(self) -> Network:
        if not (self.structure and isinstance(self.structure.terms, NetworkSum)):
            raise AttributeError("The model is no linear model or ReLU network.")
        return self.structure.terms.network

    def describe(self) -> str:
        """Its kind and size, for `optworkers check`."""
        terms = (
            self.structure.terms.describe() if self.structure else "known by its `predict` alone"
        )
        if self.structure and self.structure.slopes is not None:
            terms += f", and {counted(int(self.structure.slopes.any(axis=0).sum()), 'raw number')}"
        return f"{counted(len(self.inputs), 'input')}, {terms}"

    def predictor(self, space: ActionSpace) -> Predictor:
        if self.structure is None:
            is_class, width = self.choice.is_class, self.choice.output.width
            n_scores = max(width - 1, 1) if is_class else 1
            size = 1.0 if is_class else self.usual_size
            return BlackBox(partial(self._scores, space), len(space.features), n_scores, size)
        if not isinstance(self.structure.terms, TreeSum) or self.structure.slopes is not None:
            return self.structure.predictor(self.inputs, space)
        # Binning is slow, and depends only on how the features fill the inputs.
        layout = tuple(
            (f.levels and f.name, f.levels, f.drop_first, f.dummies) for f in space.features
        )
        binned = partial(self.structure.predictor, self.inputs, space)
        shared = partial(remembered, binned, self.structure, self.inputs, layout)
        return self.last_predictor.or_else(shared, layout)

    def to_output(self, scores: Floats) -> Floats:
        """The prediction for each line of (rows, scores); for a class, that class's probability."""
        if scores.shape[1] == 1:
            return self.link.to_output(scores[:, 0])
        if self.link.curve == "identity":  # a share of the votes, given its lead over each other
            return self.link.to_output(scores.sum(axis=1))
        with np.errstate(invalid="ignore"):
            return self.link.to_output(-np.logaddexp.reduce(-scores, axis=1))

    def numbers(self, cells: Floats) -> Floats:
        """All that the judge gives for each row; NaN for a row on which it fails."""
        judge, width = self.judge, self.choice.output.width
        if len(cells) == 0:
            return np.empty((0, width))
        with suppress(JudgeError):
            if np.isfinite(numbers := judge.predict(cells)).any():
                return numbers.reshape(-1, width)
        # A model that has broken down must not pass for one that accepts no change.
        if self.answered is not None and not np.isfinite(judge.predict(self.answered)).all():
            raise JudgeError(f"{judge.name} now gives NaN or infinity for a row that it answered.")
        return _row_by_row_if_needed(judge.predict, cells, width)

    def verdicts(self, cells: Floats) -> Floats:
        """The judge's prediction; for a class, 1 where it predicts that class and 0 elsewhere."""
        if not self.choice.is_class:
            return self.choice.prediction(self.numbers(cells))
        if self.judge.decides:
            predicted = _row_by_row_if_needed(self.judge.classify, cells, 1)[:, 0]
            return np.where(np.isnan(predicted), np.nan, predicted == self.choice.column)
        return self.choice.is_predicted(self.numbers(cells)).astype(float)

    def run(self, space: ActionSpace, rows: Floats) -> Floats:
        """`verdicts` on the rows of an action space."""
        return self.verdicts(cells_of(self.inputs, space, rows))

    def predict(self, rows: Any) -> Floats:
        """The prediction for each row of a table, or of an array with a column for each input."""
        cells, faults = cells_of_table(rows, self.inputs)
        for row, fault in faults.items():
            raise InputError(f"In row {row}, {fault}.")
        return self.choice.prediction(self.judge.predict(cells)) if len(cells) else np.empty(0)

    def _scores(self, space: ActionSpace, rows: Floats) -> Floats:
        """From one call of the judge."""
        choice, numbers = self.choice, self.numbers(cells_of(self.inputs, space, rows))
        return choice.leads(numbers) if choice.is_class else choice.prediction(numbers)[:, None]


def _row_by_row_if_needed(ask: Callable[[Floats], Any], cells: Floats, width: int) -> Floats:
    """Halves the rows on which the judge fails, so that one bad row spoils no other."""
    try:
        return np.reshape(ask(cells), (-1, width)) if len(cells) else np.empty((0, width))
    except JudgeError:
        if len(cells) == 1:
            return np.full((1, width), np.nan)
    return np.vstack([_row_by_row_if_needed(ask, half, width) for half in np.array_split(cells, 2)])
