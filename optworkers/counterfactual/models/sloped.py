"""Trees plus a linear term: a scorecard that takes some numbers in bins, and others as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.models.column import Column
from optworkers.counterfactual.models.ensembles.binning import bin_trees
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.models.ensembles.lookup import Lookup, trees_of_lookups
from optworkers.counterfactual.models.ensembles.trees import TreeSum
from optworkers.counterfactual.models.inputs import ModelInput, fill_inputs
from optworkers.counterfactual.problem import ActionSpace

ROUNDINGS = 8  # that a raw number may meet: in its cell, its scaler, its product and the sum


@dataclass(frozen=True, eq=False)
class SlopedEnsemble:
    """A predictor. The first two fields and the last are as in `Structure`."""

    terms: TreeSum[Column]
    slopes: Floats
    inputs: Sequence[ModelInput]
    space: ActionSpace
    roundoff: float

    @cached_property
    def ensemble(self) -> Ensemble:
        return bin_trees(self.terms, self.inputs, self.space, self.roundoff)

    @cached_property
    def weights(self) -> Floats:
        """The linear term of each score, over `ActionSpace.encode`."""
        weights = np.zeros((self.n_scores, self.space.n_inputs))
        fills = fill_inputs(self.inputs, self.space)
        for slopes, (feature, cells, _) in zip(self.slopes.T, fills, strict=True):
            own = slice(*self.space.first_inputs[feature : feature + 2])
            weights[:, own] += np.outer(slopes, 1 if cells is None else cells)
        return weights

    @property
    def n_scores(self) -> int:
        return len(self.slopes)

    @property
    def error_slopes(self) -> Floats:
        slopes = abs(self.weights).max(axis=0)[self.space.first_inputs[:-1]]
        return ROUNDINGS * self.roundoff * slopes * ~self.space.is_category

    @property
    def is_raw(self) -> Flags:
        """For each feature, whether it is a number with a slope."""
        has_slope = np.count_nonzero(self.weights, axis=0) > 0
        return has_slope[self.space.first_inputs[:-1]] & ~self.space.is_category

    @cached_property
    def is_additive(self) -> bool:
        """Whether each tree tests a single feature, as those of a scorecard do."""
        child, feature = self.ensemble.forest.child, self.ensemble.forest.feature
        parents = np.flatnonzero(child)[:, None]
        children = child[parents] + np.arange(2)
        return bool(np.all((child[children] == 0) | (feature[children] == feature[parents])))

    def table(self, feature: int, values: Floats) -> Floats:
        """What additive trees give at some values of a feature, less what the first one gets."""
        rows = np.zeros((len(values), len(self.space.features)))
        rows[:, feature] = values
        scores = self.ensemble.measure(rows)[0]
        return (scores - scores[0]).T

    def measure(self, rows: Floats) -> tuple[Floats, Floats]:
        scores, errors = self.ensemble.measure(rows)
        used = self.weights.any(axis=0)
        terms = self.space.encode(rows)[:, None, used] * self.weights[:, used]
        return scores + terms.sum(2), errors + ROUNDINGS * self.roundoff * abs(terms).sum(2)

    def error_at(self, scores: Floats) -> Floats:
        return self.ensemble.error_at(scores)

    def tabulated(self, values: Mapping[int, Floats]) -> Ensemble:
        """Trees alone, with the terms of categories, and of these features at these values."""
        lookups, n_scores = [], self.n_scores
        for at, (feature, cells, _) in enumerate(fill_inputs(self.inputs, self.space)):
            own = values.get(feature, np.zeros(1)) if cells is None else np.union1d(cells, 0)
            terms = np.outer(np.append(own, 0), self.slopes[:, at])
            lookups.append(Lookup([at], [(own[:-1] + own[1:]) / 2], terms))
        columns = list(map(Column.of, range(len(lookups))))
        tables = TreeSum.of(trees_of_lookups(lookups, np.zeros(n_scores)), columns)
        both = self.terms.beside(tables).combined(np.tile(np.eye(n_scores), 2), 0)
        return bin_trees(both, self.inputs, self.space, self.roundoff)
