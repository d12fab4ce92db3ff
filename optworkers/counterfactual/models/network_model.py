"""Sums of ReLU neurons, which take in linear models: over a model's inputs, and over features."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from optworkers._util.arrays import Floats
from optworkers._util.wording import counted
from optworkers.counterfactual.models.inputs import Fills, ModelInput, empty_flags, space_of
from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.models.rounding import Rounding, Sums, analyse_rounding
from optworkers.counterfactual.problem import ActionSpace


class NetworkSum(NamedTuple):
    network: Network  # over the inputs as `space_of(inputs)` encodes them, an output for each sum
    sums: Sums

    @classmethod
    def dense(cls, layers: Sequence[tuple[Floats, Floats]]) -> "NetworkSum":
        """From weights of (outputs, inputs) and biases, with a ReLU between any two layers."""
        skipping, passed = [], 0
        for weights, bias in layers:
            wide = np.pad(np.asarray(weights, float), ((0, 0), (passed, 0)))
            skipping.append(Layer(wide, np.array(bias, float)))
            passed += weights.shape[1]
        network = Network(tuple(skipping[:-1]), skipping[-1])
        bias = np.concatenate([layer.bias for layer in skipping])
        return cls(network, Sums(np.zeros(network.n_inputs), bias**2, np.zeros_like(bias)))

    def combined(self, weights: Floats, offset: float) -> "NetworkSum":
        """The sums `weights @ sums + offset`, with only the neurons that they depend on."""
        network, (centre, bulk, shift), n_neurons = self.network, self.sums, self.network.n_neurons
        layers = [Layer(weights @ network.output.weights, weights @ network.output.bias + offset)]
        is_used: Any = layers[0].weights.any(axis=0)
        is_used[: network.n_inputs] = True
        for own, bias in reversed(network.hidden):
            if (kept := is_used[own.shape[1] :][: len(bias)]).any():
                layers.insert(0, Layer(own[kept], bias[kept]))
                is_used[: own.shape[1]] |= own[kept].any(axis=0)
        *hidden, output = (Layer(w.compress(is_used[: w.shape[1]], axis=1), b) for w, b in layers)
        kept = is_used[network.n_inputs :]
        bulk = np.append(bulk[:n_neurons][kept], weights**2 @ bulk[n_neurons:] + offset**2)
        shift = np.append(shift[:n_neurons][kept], np.zeros(len(weights)))
        return NetworkSum(Network(tuple(hidden), output), Sums(centre, bulk, shift))

    def predictor(
        self, inputs: Sequence[ModelInput], fills: Fills, space: ActionSpace, roundoff: float
    ) -> "NetworkPredictor":
        own = space_of(inputs)
        flags, own_flags = empty_flags(space), empty_flags(own)
        # The column of the space's encoded rows that each of the network's inputs is, if any.
        columns = np.full(own.n_inputs, -1)
        for position, (at, table, if_empty) in enumerate(fills):
            first, own_first = space.first_inputs[at], own.first_inputs[position]
            if table is None or not inputs[position].levels:
                columns[own_first] = first + (0 if table is None else table.argmax())
            else:
                columns[own_first + table.astype(np.int64)] = first + np.arange(len(table))
            if position in own_flags and np.isnan(if_empty):
                columns[own_flags[position]] = flags.get(at, -1)
        if np.array_equal(columns, np.arange(space.n_inputs)):
            return NetworkPredictor(space, self.network, self.sums, roundoff)

        def moved(values: Floats) -> Floats:
            direct = np.zeros((space.n_inputs + 1, *values.shape[1:]))
            np.add.at(direct, columns, values[: own.n_inputs])
            return np.concatenate([direct[:-1], values[own.n_inputs :]])

        *hidden, output = (
            Layer(np.ascontiguousarray(moved(weights.T).T), bias)
            for weights, bias in (*self.network.hidden, self.network.output)
        )
        sums = self.sums._replace(centre=moved(self.sums.centre))
        return NetworkPredictor(space, Network(tuple(hidden), output), sums, roundoff)

    def describe(self) -> str:
        network = self.network
        if not network.hidden:
            return "linear"
        is_concave = network.negated().is_convex
        shape = "convex" if network.is_convex else "concave" if is_concave else "non-convex"
        return f"{counted(network.n_neurons, 'neuron')}, {shape}"


@dataclass(frozen=True, eq=False)
class NetworkPredictor:
    space: ActionSpace
    network: Network  # over `ActionSpace.encode`, with an output for each score
    sums: Sums
    roundoff: float

    @property
    def n_scores(self) -> int:
        return len(self.network.output.bias)

    @cached_property
    def error_slopes(self) -> Floats:
        slopes = np.max([rounding.slopes for rounding in self._roundings], axis=0)
        return np.where(self.space.is_category, 0, slopes[self.space.first_inputs[:-1]])

    def measure(self, rows: Floats) -> tuple[Floats, Floats]:
        inputs = self.space.encode(rows)
        scores, errors = zip(*(each.measure(inputs) for each in self._roundings), strict=True)
        return np.column_stack(scores), np.column_stack(errors)

    def error_at(self, scores: Floats) -> Floats:
        pairs = zip(self._roundings, scores.T, strict=True)
        return np.column_stack([rounding.of_score(own) for rounding, own in pairs])

    @cached_property
    def _roundings(self) -> list[Rounding]:
        network, (centre, bulk, shift) = self.network, self.sums
        if self.n_scores == 1:
            return [analyse_rounding(network, self.sums, self.roundoff)]
        roundings = []
        for score in range(self.n_scores):
            own = np.append(np.arange(network.n_neurons), network.n_neurons + score)
            alone = Network(network.hidden, Layer(*(part[[score]] for part in network.output)))
            roundings.append(
                analyse_rounding(alone, Sums(centre, bulk[own], shift[own]), self.roundoff)
            )
        return roundings
