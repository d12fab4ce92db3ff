"""How far a runtime's score can be from the exact one.

Worst-case bounds are thousands of times too wide to use. Roundings are close to independent, so
their variances add, each weighted by the square of its effect on the score; the bound is a
multiple of the standard deviation that no run reaches.
"""

from typing import NamedTuple

import numpy as np

from optworkers.arrays import Floats
from optworkers.counterfactual.network import Network

DEVIATIONS = 8.0
# One rounding's variance, relative to the square of the value times the unit roundoff.
ROUNDING_VARIANCE = 0.2
# Roundings besides those within a sum: the cast of an input, scalers, a bias, a skip.
OTHER_ROUNDINGS = 4


class Rounding(NamedTuple):
    """The bound at a point is the norm of its inputs, neurons and score, weighted."""

    network: Network
    roundoff: float
    squared_weights: Floats  # of each input, each neuron and the score
    squared_constant: float
    slopes: Floats  # how fast the bound can grow with each input

    def measure(self, inputs: Floats) -> tuple[Floats, Floats]:
        """The score of each row, and the bound on its error."""
        scores, variances = self.network.measure(inputs, self.squared_weights[:-1])
        variances += self.squared_weights[-1] * scores**2
        return scores, np.sqrt(variances + self.squared_constant)

    def of_score(self, scores: Floats) -> Floats:
        """The part of the bound that a score of this size brings by itself."""
        return np.sqrt(self.squared_weights[-1]) * np.abs(scores)


def analyse_rounding(network: Network, bulk: Floats, dtype: np.dtype) -> Rounding:
    n_inputs = network.n_inputs
    effects = _effects_on_score(network)
    variances = OTHER_ROUNDINGS * effects**2
    constant = 0.0
    for layer in (*network.hidden, network.output):
        first = layer.weights.shape[1]
        own = slice(first, first + len(layer.bias))
        # A sum of n terms rounds n partial sums, which run from zero to the total or back.
        partial_sums = np.count_nonzero(layer.weights, axis=1) / 3 * effects[own] ** 2
        variances[own] += partial_sums
        variances[:first] += partial_sums @ layer.weights**2
        constants = bulk[own.start - n_inputs : own.stop - n_inputs] + layer.bias**2
        constant += float(variances[own] @ constants)
    roundoff = float(np.finfo(dtype).eps) / 2
    # In float64 the solvers' own tolerances are larger than the model's rounding.
    factor = ROUNDING_VARIANCE * (DEVIATIONS * max(roundoff, 1e-9)) ** 2
    slopes = _slopes(network, factor * variances)
    return Rounding(network, roundoff, factor * variances, factor * constant, slopes)


def _effects_on_score(network: Network) -> Floats:
    """About the largest slope of the score in each input, each neuron and itself.

    The larger of two estimates: all paths open, which is exact where they agree in sign, and
    paths that add like independent terms.
    """
    size = network.n_inputs + network.n_neurons + 1
    open_paths, squares = np.zeros(size), np.zeros(size)
    open_paths[-1] = 1
    for layer in (network.output, *reversed(network.hidden)):
        first = layer.weights.shape[1]
        own = slice(first, first + len(layer.bias))
        open_paths[:first] += open_paths[own] @ layer.weights
        squares[:first] += np.maximum(squares[own], open_paths[own] ** 2) @ layer.weights**2
    return np.maximum(np.abs(open_paths), np.sqrt(squares))


def _slopes(network: Network, squared_weights: Floats) -> Floats:
    """The same two estimates, for the growth of the weighted norm with each input."""
    n_inputs = network.n_inputs
    open_paths = squares = np.empty((0, n_inputs))
    for weights, _ in (*network.hidden, network.output):
        direct, through = weights[:, :n_inputs], weights[:, n_inputs:]
        opened = direct + through @ open_paths
        open_paths = np.vstack([open_paths, opened])
        squares = np.vstack([squares, np.maximum(direct**2 + through**2 @ squares, opened**2)])
    return np.sqrt(squared_weights[:n_inputs] + squared_weights[n_inputs:] @ squares)
