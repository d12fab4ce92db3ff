"""Every move that a problem has, and how a row's limits and targets turn those into `Moves`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from optworkers._jit.simd import aligned_zeros
from optworkers._util.arrays import Floats, Ints, Records
from optworkers.counterfactual.models.network import Network
from optworkers.counterfactual.problem import ActionSpace, Instances, Limits
from optworkers.counterfactual.problem.constraints import CONSTRAINT_TOLERANCE
from optworkers.counterfactual.problem.steps import ROUNDOFF
from optworkers.counterfactual.solvers.simplicial.layout import lay_out
from optworkers.counterfactual.solvers.simplicial.moves import REQUIREMENT, Moves

EPSILON = float(np.finfo(float).eps)
SWITCH = 0  # the sense of a category's move
MOVES_AT_ONCE = 32  # keeps temporary arrays small, however wide the network


class Catalogue:
    """For targets with the same finite ends: each is a score's number, and 1 or -1 for its side."""

    def __init__(
        self, space: ActionSpace, scores: Sequence[Network], ends: Sequence[tuple[int, int]]
    ) -> None:
        self._space = space
        self._scores, self._signs = np.array(ends).T
        networks = [scores[at] if sign > 0 else scores[at].negated() for at, sign in ends]
        self.layout, self._weights = lay_out(networks)
        self._list_moves()
        self._list_sides()

        layers, first_layers = self.layout.layers, self.layout.first_layers
        starts = [*layers["start"][first_layers[:-1]], layers["end"][-1]]
        # The most that a unit of each input, and the biases, can add to the terms of each score.
        self._sizes = np.abs(self._weights.on_scores)
        for at, places in enumerate(slice(*ends) for ends in pairwise(starts)):
            weights = np.abs(self._weights.on_places[:, places])
            self._sizes[:, at] += weights @ self.layout.influence[places]
        # Multipliers can double a layer's effects, and no sum is longer than the network is wide.
        self._roundoff = EPSILON * (np.diff(starts) + len(self._sizes)) * 2 ** np.diff(first_layers)

        self._edges = aligned_zeros(self.n_moves, len(self.layout.to_output))
        self._terms = np.zeros((self.n_requirements, self.n_moves))
        self._pulls, self._norm = np.zeros_like(self._terms), np.zeros(self.n_moves)
        numbers = np.flatnonzero(self._sense != SWITCH)
        for some in np.split(numbers, range(MOVES_AT_ONCE, len(numbers), MOVES_AT_ONCE)):
            self._aim(some, self._column[some], self._column[some], self._sense[some], 0)

    @property
    def n_moves(self) -> int:
        return len(self._feature)

    @property
    def n_requirements(self) -> int:
        return len(self._scores) + len(self._sides)

    def moves(self, instance: Instances) -> Moves:
        """Of one row. They share arrays with those of the previous one."""
        space, limits, feature = self._space, instance.limits, self._feature
        own, price = limits.rows[0, feature], limits.prices.up[0, feature]
        first, room = self._distances(own, limits.low[0, feature], limits.high[0, feature])
        if len(switches := self._switches):
            own_level, level = np.nan_to_num(own[switches]), self._lowest[switches]
            price[switches] *= np.where(space.is_nominal[feature[switches]], 1, first[switches])
            first[switches], room[switches] = 1, room[switches] > 0
            joined, left = (self._column[switches] + at.astype(int) for at in (level, own_level))
            self._aim(switches, joined, left, 1, 1, level - own_level)

        inputs = np.append(space.encode(limits.rows)[0], 1)
        requirements = self._requirements(instance, inputs)
        reaches = np.minimum(room, 1 / np.maximum(price, 1e-100))
        requirements["unit"] = self._pulls @ reaches + 1e-100
        # A goal that everything meets is raised to a number, which the linear programs need.
        lowest = requirements["offset"] - 2 * (self._pulls @ room + requirements["error"])
        lowest[: len(self._scores)] -= 2 * np.abs(inputs) @ self._sizes
        requirements["goal"] = np.maximum(requirements["goal"], lowest)
        return Moves(
            feature=feature,
            price=price,
            room=room,
            step=self._step,
            first=first,
            edges=self._edges,
            norm=self._norm,
            origin=inputs @ self._weights.on_places,
            requirements=requirements,
            terms=self._terms,
            errors=self._pulls * np.append(self._roundoff, self._side_roundoff)[:, None],
            leeway=self._leeway,
            excluded=instance.excluded[0],
            state=np.zeros(len(space.features), np.int64),
            fee=float(space.sparsity),
            max_changes=len(space.features) if space.max_changes is None else space.max_changes,
        )

    def changed_row(self, limits: Limits, amounts: Floats) -> Floats:
        made = np.flatnonzero(amounts)
        answer, feature, sense = limits.rows[0].copy(), self._feature[made], self._sense[made]
        moved = answer[feature] + sense * amounts[made]
        moved = np.clip(moved, limits.low[0, feature], limits.high[0, feature])
        answer[feature] = np.where(sense == SWITCH, self._lowest[made], moved)
        return self._space.snap(limits.rows, answer[None])[0]

    def _list_moves(self) -> None:
        space = self._space
        moves = [(at, *move) for at in range(len(space.features)) for move in _moves_of(space, at)]
        features, self._sense, self._lowest, self._highest = np.reshape(moves, (-1, 4)).T.copy()
        self._feature = features.astype(np.int64)
        self._column, self._step = space.first_inputs[self._feature], space.steps[self._feature]
        self._switches = np.flatnonzero(self._sense == SWITCH)
        self._leeway = np.where(self._step > 0, ROUNDOFF, 0.1 * CONSTRAINT_TOLERANCE)

    def _list_sides(self) -> None:
        """Lower sides come first, and upper ones are negated to match."""
        space = self._space
        written = [c.low for c in space.constraints] + [c.high for c in space.constraints]
        self._sides = np.flatnonzero(np.isfinite(written))
        self._side_terms = np.vstack([space.terms, -space.terms])[self._sides]
        self._side_roundoff = np.full(len(self._sides), 4 * ROUNDOFF)

    def _aim(
        self,
        moves: Ints,
        joined: Ints,
        left: Ints,
        gain: Floats | float,
        loss: float,
        shift: Floats | None = None,
    ) -> None:
        """Let a unit of each move add `gain` to one input, and take `loss` from another."""
        gain, n_networks = np.reshape(gain, (-1, 1)), len(self._scores)
        on_places, on_scores = self._weights
        self._edges[moves] = edges = gain * on_places[joined] - loss * on_places[left]
        self._norm[moves] = np.sqrt(np.einsum("mp,mp->m", edges, edges))
        self._terms[:n_networks, moves] = (gain * on_scores[joined] - loss * on_scores[left]).T
        self._pulls[:n_networks, moves] = (self._sizes[joined] + loss * self._sizes[left]).T
        terms = self._side_terms[:, self._feature[moves]] * (gain.T if shift is None else shift)
        self._terms[n_networks:, moves], self._pulls[n_networks:, moves] = terms, np.abs(terms)

    def _distances(self, own: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """How far each move goes at least and at most. Both are 0 where the row cannot make it."""
        sense = np.where(self._sense == SWITCH, np.sign(self._lowest - own), self._sense)
        numerator, denominator = self._space.step_ratios[:, self._feature]
        multiple = np.rint(own * denominator / numerator)
        multiple += sense * (sense * (multiple * numerator / denominator - own) <= 0)
        nearest = np.where(self._step > 0, multiple * numerator / denominator, own)
        ends = np.maximum(low, self._lowest) - own, np.minimum(high, self._highest) - own
        first, room = np.where(sense > 0, ends, np.negative(ends[::-1]))
        first = np.maximum(first, sense * (nearest - own))
        is_possible = (first <= room) & (sense != 0)
        return np.where(is_possible, first, 0), np.where(is_possible, room, 0)

    def _requirements(self, instance: Instances, inputs: Floats) -> Records:
        requirements, limits = np.zeros(self.n_requirements, REQUIREMENT), instance.limits
        scores, sides = requirements[: len(self._scores)], requirements[len(self._scores) :]
        lower, upper = instance.lower[0, self._scores], instance.upper[0, self._scores]
        scores["goal"] = np.where(self._signs > 0, lower, -upper)
        scores["offset"] = inputs @ self._weights.on_scores
        scores["error"] = self._roundoff * (np.abs(inputs) @ self._sizes)
        scores["tolerance"] = 0.5 * instance.tolerance[0, self._scores]
        if len(sides):
            sizes = np.abs(self._side_terms) @ np.nan_to_num(np.abs(limits.rows[0]))
            sides["goal"] = np.append(limits.least[0], -limits.most[0])[self._sides]
            sides["error"], sides["tolerance"] = self._side_roundoff * sizes, 2 * ROUNDOFF * sizes
        return requirements


def _moves_of(space: ActionSpace, at: int) -> Iterator[tuple[float, float, float]]:
    """Each move's sense, and the lowest and highest value on which it may end.

    Missing codes cut a number with steps into stretches, and each has its own moves.
    """
    feature = space.features[at]
    if feature.levels:
        yield from ((SWITCH, level, level) for level in feature.destinations)
    elif not feature.immutable:
        senses = {"up": [1], "down": [-1], "any": [1, -1]}[feature.direction]
        for lowest, highest in space.runs[at] if space.steps[at] else [(-np.inf, np.inf)]:
            yield from ((sense, lowest, highest) for sense in senses if lowest <= highest)
