"""A scorecard's problem as that of a linear model, with one more category for each binned number.

As a rule the category stands in for its number, and a switch costs the distance to that bin. A
number that has a slope, or that a constraint names, must still move by itself. Its category is then
free, and two constraints couple the one to the other.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.network_model import NetworkPredictor, NetworkSum
from optworkers.counterfactual.models.sloped import SlopedEnsemble
from optworkers.counterfactual.problem import ActionSpace, Instances, Limits, Prices, Problem
from optworkers.counterfactual.problem.prices import UNLISTED, SwitchCosts
from optworkers.counterfactual.solvers.scorecards.binned import BinnedNumber
from optworkers.counterfactual.solvers.scorecards.scores import in_scores_of


class Variant(Enum):
    """In the order in which they are tried. The bounds of the last are no proof."""

    RELAXED = auto()  # without the constraints on binned numbers, as coupling is slow
    EXACT = auto()
    CLEAR = auto()  # without the values beside a cut, so that no answer need be moved off one


class LinearForm:
    def __init__(self, problem: Problem, variant: Variant) -> None:
        self._space = space = problem.space
        cards = [each for each in problem.predictors if isinstance(each, SlopedEnsemble)]
        n_features = len(space.features)
        self._binned = [
            BinnedNumber.of(space, at, cuts, keeps_clear=variant is Variant.CLEAR)
            for at in np.flatnonzero(~space.is_category).tolist()
            if len(cuts := _cuts(cards, at))
        ]
        numbers = np.array([each.feature for each in self._binned], np.int64)
        is_named = space.terms != 0
        for cell in space.varying:
            is_named[cell] = True
        # For each binned number: whether it moves by itself.
        self.is_coupled = np.logical_or.reduce([card.is_raw[numbers] for card in cards])
        if variant is not Variant.RELAXED:
            self.is_coupled |= is_named[:, numbers].any(axis=0)
        self._is_dropped = is_named[:, numbers[~self.is_coupled]].any(axis=1)
        # For each new feature: the old one behind it, and whether it counts as that one's change.
        self._source = np.append(np.arange(n_features), numbers)
        self._is_counted = np.append(np.ones(n_features, bool), ~self.is_coupled)
        self._is_counted[numbers] = self.is_coupled
        wider = self._wider_space()
        linear = NetworkSum.dense([(self._weights(cards, wider), np.zeros(problem.n_requirements))])
        predictor = NetworkPredictor(wider, *linear, cards[0].roundoff)
        self.problem = replace(problem, space=wider, predictors=(predictor,))

    def instances(self, instances: Instances) -> tuple[Instances, Floats]:
        """Also returns what the linear model's scores lack at each row."""
        excluded = instances.excluded.take(self._source, axis=2) & self._is_counted
        wider = instances._replace(limits=self._limits(instances.limits), excluded=excluded)
        return in_scores_of(self.problem, wider)

    def answers(self, rows: Floats, restated: Floats) -> Floats:
        answers, levels = restated[:, : rows.shape[1]].copy(), restated[:, rows.shape[1] :]
        for number, own in zip(self._binned, levels.T, strict=True):
            at = number.feature
            answers[:, at] = number.placed(rows[:, at], answers[:, at], own)
        return answers

    def clear_of_cuts(self, rows: Floats, answers: Floats) -> Floats:
        """Answers to the scorecard's own problem, moved so that they keep their bins as float32."""
        levels = (number.level_of(answers[:, number.feature]) for number in self._binned)
        return self.answers(rows, np.column_stack([answers, *levels]))

    def _wider_space(self) -> ActionSpace:
        space, features = self._space, list(self._space.features)
        padding = 0, len(self._binned)
        rules = [rule._replace(terms=np.pad(rule.terms, padding)) for rule in space.constraints]
        for number, is_coupled in zip(self._binned, self.is_coupled.tolist(), strict=True):
            own = features[number.feature]
            if is_coupled:
                rules += number.couplings(len(features), len(self._source))
            else:
                features[number.feature] = replace(own, immutable=True)
            features.append(number.category(own, counts=own.counts and not is_coupled))
        return replace(space, features=tuple(features), constraints=tuple(rules))

    def _weights(self, cards: Sequence[SlopedEnsemble], wider: ActionSpace) -> Floats:
        """Empty cells never change, so their flags need none."""
        firsts, n_plain = wider.first_inputs, self._space.first_inputs[-1]
        weights = np.vstack([card.weights[:, :n_plain] for card in cards])
        weights = np.pad(weights, ((0, 0), (0, wider.n_inputs - n_plain)))
        in_bins = {each.feature: np.append(each.cuts, np.inf) for each in self._binned}
        for at in np.flatnonzero(wider.is_category).tolist():
            source = int(self._source[at])
            values = in_bins.get(source, np.arange(firsts[at + 1] - firsts[at]))
            tables = [card.table(source, values) for card in cards]
            weights[:, firsts[at] : firsts[at + 1]] += np.vstack(tables)
        return weights

    def _limits(self, limits: Limits) -> Limits:
        n_features, n_rules = len(self._space.features), len(self._space.constraints)
        rows, low, high = (
            each.take(self._source, axis=1) for each in (limits.rows, limits.low, limits.high)
        )
        loosening = np.empty((len(rows), 0))
        for at, number in enumerate(self._binned, n_features):
            for values in rows, low, high:
                values[:, at] = number.level_of(values[:, at])
            if self.is_coupled[at - n_features]:
                loosening = np.hstack([loosening, number.overshoot(limits)])
            else:
                low[:, number.feature] = high[:, number.feature] = rows[:, number.feature]
        least, most = self.problem.space.matrix.sides(rows, np.isnan(rows))
        least = np.hstack(
            [np.where(self._is_dropped, -np.inf, limits.least), least[:, n_rules:] - loosening]
        )
        most = np.hstack(
            [np.where(self._is_dropped, np.inf, limits.most), most[:, n_rules:] + loosening]
        )
        prices = self._prices(limits)
        return limits._replace(rows=rows, low=low, high=high, prices=prices, least=least, most=most)

    def _prices(self, limits: Limits) -> Prices:
        """Each row has a line of its own, since it has its own distances to the bins."""
        old, n_features = limits.prices, len(self._space.features)
        padding = 0, len(self._binned)
        rates = np.pad(old.rates[old.line], ((0, 0), padding, (0, 0)))
        fees = old.fee.take(self._source, axis=1) * self._is_counted
        start = np.pad(old.switches.start, padding, constant_values=UNLISTED)
        line_stride, stride = np.pad(
            [old.switches.line_stride, old.switches.stride], ((0, 0), padding)
        )
        costs = [old.switches.costs]
        for at, number in enumerate(self._binned, n_features):
            if not self.is_coupled[at - n_features]:
                start[at], line_stride[at] = sum(map(len, costs)), len(number.cuts) + 1
                costs.append(number.switch_costs(limits).ravel())
        switches = SwitchCosts(start, line_stride, stride, np.concatenate(costs))
        span = np.pad(old.span, padding, constant_values=1)
        return Prices(np.arange(len(fees)), rates, fees, span, switches)


def _cuts(cards: Sequence[SlopedEnsemble], feature: int) -> Floats:
    return np.unique(np.concatenate([card.ensemble.bins.cuts(feature) for card in cards]))
