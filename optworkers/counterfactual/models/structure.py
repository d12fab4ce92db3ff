"""What can be proved about a model: steps on single features, sums of terms, and links."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.column import Bend, Column
from optworkers.counterfactual.models.ensembles.binning import bin_trees
from optworkers.counterfactual.models.ensembles.trees import TreeSum
from optworkers.counterfactual.models.inputs import ModelInput, fill_inputs
from optworkers.counterfactual.models.link import Link
from optworkers.counterfactual.models.network_model import NetworkSum
from optworkers.counterfactual.models.sloped import SlopedEnsemble
from optworkers.counterfactual.problem import ActionSpace, Predictor

POINTS = "points"  # the name of a scorecard's second output


class Unreadable(Exception):  # noqa: N818
    """A model has no structure. The text is a clause that names the step which is the reason."""


class Structure(NamedTuple):
    """Trees keep the steps as their columns; a network has them folded into its weights."""

    terms: TreeSum[Column] | NetworkSum
    links: tuple[Link, ...]  # for each sum. One sum for two classes speaks for the second.
    roundoff: float = 2.0**-24  # of the coarsest type that the model may compute in
    bends: Mapping[int, Bend] = {}  # for these inputs, a network takes the bend's values
    doubtful: Mapping[int, float] = {}  # the centres of inputs that an export scales in float32
    # Beside trees, a weight for each sum and input. An empty cell counts as 0.
    slopes: Floats | None = None

    def combined(self, weights: Floats, link: Link, offset: float = 0.0) -> "Structure":
        """With the sums `weights @ sums + offset`, which all have one link."""
        terms = self.terms.combined(weights, offset)
        slopes = None if self.slopes is None else weights @ self.slopes
        return self._replace(terms=terms, links=(link,) * len(weights), slopes=slopes)

    def in_points(self) -> "Structure":
        """Whole points that just reach a target must do, which a margin would rule out."""
        assert isinstance(self.terms, TreeSum)
        (weights,), trees = self.terms.weights, self.terms.trees
        terms = weights[trees.votes.output] * trees.votes.value
        are_whole = not np.any(np.append(terms, weights @ trees.base + self.terms.offsets) % 1)
        return self._replace(links=(Link("rounded" if are_whole else "identity"),))

    def predictor(self, inputs: Sequence[ModelInput], space: ActionSpace) -> Predictor:
        if isinstance(self.terms, TreeSum):
            if self.slopes is not None:
                return SlopedEnsemble(self.terms, self.slopes, inputs, space, self.roundoff)
            return bin_trees(self.terms, inputs, space, self.roundoff)
        fills = fill_inputs(inputs, space)
        curves = {feature.curve: at for at, feature in enumerate(space.features)}
        for position, bend in self.bends.items():
            # In a space without the curve, its cells are curved already.
            source = fills[position][0]
            curve = space.features[source].name, bend.formula
            fills[position] = curves.get(curve, source), None, np.nan
        return self.terms.predictor(inputs, fills, space, self.roundoff)
