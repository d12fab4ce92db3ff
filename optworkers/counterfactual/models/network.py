"""A ReLU network with one linear output, in the one form that every solver reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import padded_zeros
from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.packed_network import (
    POINTS_AT_ONCE,
    InputWeights,
    PackedNetworks,
    by_place,
    measure_rows,
    pack_networks,
)


class Layer(NamedTuple):
    """An affine map of the network's inputs followed by all neurons of earlier layers."""

    weights: Floats  # (neurons, inputs + earlier neurons)
    bias: Floats


@dataclass(frozen=True, eq=False)
class Network:
    """Hidden layers pass through ReLU; `output` has one row and no activation.

    Skips, scalers and other piecewise linear activations are all folded into this form.
    """

    hidden: tuple[Layer, ...]
    output: Layer

    @property
    def layers(self) -> tuple[Layer, ...]:
        return *self.hidden, self.output

    @property
    def n_inputs(self) -> int:
        return self.output.weights.shape[1] - self.n_neurons

    @property
    def n_neurons(self) -> int:
        return sum(len(layer.bias) for layer in self.hidden)

    @cached_property
    def is_convex(self) -> bool:
        """Whether no neuron, and not the output, has a negative weight on a neuron."""
        return all((layer.weights[:, self.n_inputs :] >= 0).all() for layer in self.layers)

    def negated(self) -> "Network":
        """The network of minus the score; convex where this one is concave."""
        return Network(self.hidden, Layer(-self.output.weights, -self.output.bias))

    @cached_property
    def _packed(self) -> tuple[PackedNetworks, InputWeights]:
        return pack_networks([self.layers])

    def score(self, inputs: Floats) -> Floats:
        """The output for each row of `inputs`, whatever other rows come with it."""
        return self.measure(inputs, np.zeros(self.n_inputs + self.n_neurons))[0]

    def measure(self, inputs: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Each row's score, and the weighted sum of the squares of its inputs and neurons."""
        inputs = np.require(inputs, np.float64, ["C_CONTIGUOUS", "WRITEABLE"])
        if inputs.ndim != 2 or inputs.shape[1] != self.n_inputs:
            raise ValueError(f"expected rows of {self.n_inputs} inputs, not shape {inputs.shape}")
        (packed, from_inputs), count = self._packed, len(inputs)
        factors = weights[: self.n_inputs].copy(), np.zeros(len(packed.to_output))
        factors[1][from_inputs.neurons] = weights[self.n_inputs :]
        scratch = padded_zeros(POINTS_AT_ONCE, self.n_inputs), by_place(packed, POINTS_AT_ONCE)
        measures = np.empty((2, count + POINTS_AT_ONCE))
        measure_rows(packed, from_inputs, inputs, factors, scratch, measures)
        return measures[0, :count], measures[1, :count]

    def __getstate__(self) -> dict[str, object]:
        # The packed form is rebuilt where it is used: a copy would lose its alignment.
        return {"hidden": self.hidden, "output": self.output}
