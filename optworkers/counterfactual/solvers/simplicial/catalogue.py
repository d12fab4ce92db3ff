"""Turns the table of moves, and a row's limits and targets, into `RowMoves`."""

from collections.abc import Sequence

import numpy as np

from optworkers._jit.simd import aligned_zeros
from optworkers._util.arrays import Floats, Ints, Records
from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.models.packed_network import pack_networks
from optworkers.counterfactual.problem import ActionSpace, Instances, Limits
from optworkers.counterfactual.problem.constraints import CONSTRAINT_TOLERANCE
from optworkers.counterfactual.problem.moves import (
    SWITCH,
    Moves,
    apply_moves,
    effects,
    list_moves,
    offers,
)
from optworkers.counterfactual.problem.steps import ROUNDOFF
from optworkers.counterfactual.solvers.networks import written_sides
from optworkers.counterfactual.solvers.simplicial.moves import REQUIREMENT, RowMoves
from optworkers.counterfactual.solvers.simplicial.slopes import SPARE_PLACES

EPSILON = float(np.finfo(float).eps)


class Catalogue:
    """For targets with the same finite ends: each is a score's number, and 1 or -1 for its side."""

    def __init__(
        self, space: ActionSpace, scores: Sequence[Network], ends: Sequence[tuple[int, int]]
    ) -> None:
        self._space, self._table, self._sides = space, list_moves(space), written_sides(space)
        self._scores, self._signs = np.array(ends).T
        signed = [scores[at] if sign > 0 else scores[at].negated() for at, sign in ends]
        folded = [*map(_with_folded_layer, signed)]
        self.networks, self._weights = pack_networks(folded, SPARE_PLACES)
        table, is_switch = self._table, self._table.sense == SWITCH
        self.n_moves, self.n_requirements = len(table.feature), len(ends) + len(self._sides[0])

        # The most that a unit of each input, and the biases, can add to the terms of each score.
        self._sizes = self._weights.influence.sum(axis=0)
        largest = np.maximum.reduceat(self._sizes, space.first_inputs, axis=1)
        self._pulls, self._terms = np.zeros((2, self.n_requirements, self.n_moves))
        self._pulls[: len(ends)] = largest[:, table.feature] * (1 + is_switch)
        # Multipliers can double a layer's effects, and no sum is longer than the network is wide.
        shares = [
            EPSILON * (n.n_neurons + n.n_inputs + 8) * 2 ** (len(n.hidden) + 1) for n in signed
        ]
        self._roundoff = np.append(shares, np.full(len(self._sides[0]), 4 * ROUNDOFF))
        self._leeway = np.where(table.step > 0, ROUNDOFF, 0.1 * CONSTRAINT_TOLERANCE)

        self._edges = aligned_zeros(self.n_moves, len(self.networks.to_output))
        self._from_inputs = self._weights.from_inputs[:-1, : self._edges.shape[1]]
        self._is_neuron = np.isin(range(self._edges.shape[1]), self._weights.neurons) * 1.0
        self._norm, self._switches = np.zeros(self.n_moves), np.flatnonzero(is_switch)
        self._aim(np.flatnonzero(~is_switch), np.zeros(len(space.features)))

    def moves(self, instance: Instances) -> RowMoves:
        """Of one row. They share arrays with those of the previous one."""
        space, limits, table = self._space, instance.limits, self._table
        _, first, room, price, fee = (values[0] for values in offers(table, limits))
        inputs, counts = space.encode(limits.rows)[0], space.counts[table.feature]
        if len(self._switches):
            self._aim(self._switches, limits.rows[0])
        origin = self._weights.bias[: self._edges.shape[1]].copy()
        origin[: self._from_inputs.shape[1]] += inputs @ self._from_inputs
        return RowMoves(
            feature=table.feature,
            price=price,
            fee=fee,
            counts=counts,
            room=room,
            step=table.step,
            first=first,
            edges=self._edges,
            norm=self._norm,
            origin=origin,
            requirements=self._requirements(instance, inputs, room, price),
            terms=self._terms,
            errors=self._pulls * self._roundoff[:, None],
            leeway=self._leeway,
            excluded=instance.excluded[0],
            state=np.zeros(len(space.features), np.int64),
            slot_fee=float(fee[counts & (room > 0)].min(initial=fee.max(initial=0))),
            max_changes=len(space.features) if space.max_changes is None else space.max_changes,
        )

    def changed_row(self, limits: Limits, amounts: Floats) -> Floats:
        return apply_moves(self._table, limits, amounts[None])[0]

    def _aim(self, which: Ints, row: Floats) -> None:
        """Set the edges of some moves. Those of switches depend on the row."""
        edges = effects(
            Moves._make(each[which] for each in self._table), row, self._from_inputs.T
        ).T
        self._edges[which, : edges.shape[1]] = edges
        self._norm[which] = np.sqrt(edges**2 @ self._is_neuron[: edges.shape[1]])

    def _requirements(
        self, instance: Instances, inputs: Floats, room: Floats, price: Floats
    ) -> Records:
        """Also sets the terms and pulls of the constraints."""
        requirements, n_scores = np.zeros(self.n_requirements, REQUIREMENT), len(self._scores)
        scores, sides, limits = requirements[:n_scores], requirements[n_scores:], instance.limits
        lower, upper = instance.lower[0, self._scores], instance.upper[0, self._scores]
        scores["goal"] = np.where(self._signs > 0, lower, -upper)
        scores["tolerance"] = 0.5 * instance.tolerance[0, self._scores]
        sizes = self._sizes[:, :-1] @ np.abs(inputs) + self._sizes[:, -1]
        if len(sides):
            constraints, signs = self._sides
            terms = signs[:, None] * self._space.input_terms_of(limits, 0)[constraints]
            self._terms[n_scores:] = effects(self._table, limits.rows[0], terms)
            self._pulls[n_scores:] = np.abs(self._terms[n_scores:])
            sizes = np.append(sizes, np.abs(terms) @ np.abs(inputs))
            least, most = limits.least[0, constraints], limits.most[0, constraints]
            sides["goal"] = np.where(signs > 0, least, -most)
            sides["tolerance"] = 2 * ROUNDOFF * sizes[n_scores:]
        requirements["error"] = self._roundoff * sizes
        requirements["unit"] = self._pulls @ np.minimum(room, 1 / (price + 1e-100)) + 1e-100
        # A goal that everything meets is raised to a number, which the linear programs need.
        requirements["goal"] = np.maximum(requirements["goal"], -2 * (self._pulls @ room + sizes))
        return requirements


def _with_folded_layer(network: Network) -> tuple[Layer, ...]:
    """The same function, with the last layer split by the sign of its weights on the output."""
    no_layer = Layer(np.zeros((0, network.n_inputs)), np.zeros(0))
    *earlier, (weights, bias) = network.hidden or (no_layer,)
    n_before, (to_output,) = weights.shape[1], network.output.weights
    raises = to_output[n_before:] > 0
    raising = Layer(weights[raises], bias[raises])
    lowering = Layer(np.pad(weights[~raises], ((0, 0), (0, raises.sum()))), bias[~raises])
    order = np.r_[:n_before, n_before + np.argsort(~raises, kind="stable")]
    return *earlier, raising, lowering, Layer(to_output[None, order], network.output.bias)
