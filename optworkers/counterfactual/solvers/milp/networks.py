"""Encodes a ReLU network: bounds on each neuron, then columns for those that stay unstable."""

import time

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.models.network import Network
from optworkers.counterfactual.models.network_model import NetworkPredictor
from optworkers.counterfactual.problem.moves import effects
from optworkers.counterfactual.solvers.milp.actions import Actions
from optworkers.counterfactual.solvers.milp.program import Linear, Program

# The encoding is dense, and HiGHS proves nothing on networks near this many inputs and neurons.
LARGEST_NETWORK = 3_000
NEURONS_AT_ONCE = 64  # between looks at the clock


def supports(predictor: NetworkPredictor) -> bool:
    return predictor.network.n_inputs + predictor.network.n_neurons <= LARGEST_NETWORK


def encode(
    program: Program,
    actions: Actions,
    predictor: NetworkPredictor,
    has_ends: tuple[Flags, Flags],
    deadline: float,
) -> Linear:
    """The scores. `has_ends` says which of them have a lower end, and which an upper."""
    network, n_moves = predictor.network, len(actions.amounts)
    unstable = _Unstable(network, actions, deadline)
    program.note_conditioning(np.array([unstable.conditioning]))
    links = np.vstack([unstable.weights, unstable.output_weights])[:, n_moves:]
    needs_binary = _gains_by_inflating(links, *has_ends)
    outputs = program.add_columns(unstable.upper)
    deficits = program.add_columns(-unstable.lower)  # the output less the pre-activation
    columns, ones = np.append(actions.amounts, outputs), np.ones(len(outputs))
    terms = (outputs, ones), (deficits, -ones), (columns, -unstable.weights)
    program.add_rows(unstable.bias, unstable.bias, *terms)
    fires = program.add_columns(ones[needs_binary], 0, True)
    program.add_switches(outputs[needs_binary], fires, True)
    program.add_switches(deficits[needs_binary], fires, False)
    return Linear(columns, unstable.output_weights, unstable.output_bias)


class _Unstable:
    """The ReLUs that may be on or off, each affine in the moves and the earlier ones' outputs."""

    def __init__(self, network: Network, actions: Actions, deadline: float) -> None:
        self._actions, self._deadline, self.conditioning = actions, deadline, 1.0
        self.weights = np.empty((0, len(actions.amounts)))
        self.bias, self.lower, self.upper = np.empty((3, 0))
        # The network's inputs and every neuron so far, in terms of the moves and unstable ReLUs.
        at_row = offsets = actions.space.encode(actions.row[None])[0]
        forms = effects(actions.moves, actions.row, np.eye(len(offsets)))
        for layer in network.hidden:
            weights, bias = layer.weights @ forms, layer.weights @ offsets + layer.bias
            lower, upper = bias - self._largest(-weights), bias + self._largest(weights)
            is_on, is_unstable = lower >= 0, (lower < 0) & (upper > 0)
            outputs = np.eye(len(bias))[:, is_unstable]
            new_columns = ((0, 0), (0, outputs.shape[1]))
            forms = np.block([[np.pad(forms, new_columns)], [weights * is_on[:, None], outputs]])
            offsets = np.append(offsets, bias * is_on)
            self.weights = np.pad(np.vstack([self.weights, weights[is_unstable]]), new_columns)
            self.bias = np.append(self.bias, bias[is_unstable])
            self.lower = np.append(self.lower, lower[is_unstable])
            self.upper = np.append(self.upper, upper[is_unstable])

            usual_size = (np.abs(layer.weights) @ np.abs(at_row) + np.abs(layer.bias)).mean()
            widest = (upper - lower)[is_unstable].max(initial=0)
            self.conditioning = max(self.conditioning, widest / (usual_size or np.inf))
            at_row = np.append(at_row, np.maximum(layer.weights @ at_row + layer.bias, 0))
        self.output_weights = network.output.weights @ forms
        self.output_bias = network.output.weights @ offsets + network.output.bias

    def _largest(self, weights: Floats) -> Floats:
        blocks = []
        for first in range(0, len(weights), NEURONS_AT_ONCE):
            if time.monotonic() > self._deadline:
                raise TimeoutError
            blocks.append(self._largest_of_few(weights[first : first + NEURONS_AT_ONCE]))
        return np.concatenate(blocks) * (1 + 1e-12)

    def _largest_of_few(self, weights: Floats) -> Floats:
        """The better of two bounds: by intervals, and by substituting back to the moves."""
        n_moves = len(self._actions.amounts)
        by_intervals = weights[:, n_moves:].clip(min=0) @ self.upper
        by_intervals += _largest_gain(self._actions, weights[:, :n_moves])
        chords = self.upper / (self.upper - self.lower)
        constant = np.zeros(len(weights))
        while (on_relus := weights[:, n_moves:]).any():
            rising, falling = on_relus.clip(min=0), on_relus.clip(max=0)
            slopes = rising * chords + falling * (chords > 0.5)
            constant += slopes @ self.bias - rising @ (chords * self.lower)
            on_moves = np.pad(weights[:, :n_moves], ((0, 0), (0, len(chords))))
            weights = on_moves + slopes @ self.weights
        by_substitution = constant + _largest_gain(self._actions, weights[:, :n_moves])
        return np.minimum(by_intervals, by_substitution + 1e-13 * by_intervals)


def _largest_gain(actions: Actions, weights: Floats) -> Floats:
    """The moves cannot all be used at once: their cost is limited, and so is their number."""
    gains, space = weights.clip(min=0) * actions.furthest, actions.space
    largest = _knapsack(gains, actions.price * actions.furthest + actions.fee, actions.budget)
    if space.max_changes is None:
        return largest
    return np.minimum(largest, _knapsack(gains, actions.counts.astype(float), space.max_changes))


def _knapsack(gains: Floats, costs: Floats, budget: float) -> Floats:
    """The most gain in each row, where a part of an item may be taken."""
    is_free = costs == 0
    priced_gains, costs = gains[:, ~is_free], costs[~is_free]
    order = np.argsort(-priced_gains / costs, axis=1)
    spent = np.cumsum(np.pad(costs[order], ((0, 0), (1, 0))), axis=1)[:, :-1]
    shares = ((budget - spent) / costs[order]).clip(0, 1)
    priced = np.take_along_axis(priced_gains, order, axis=1) * shares
    return gains[:, is_free].sum(axis=1) + priced.sum(axis=1)


def _gains_by_inflating(links: Floats, has_lower: Flags, has_upper: Flags) -> Flags:
    """The ReLUs that need a binary. The others are pushed down onto their two inequalities."""
    n_neurons = links.shape[1]
    wanted_high = np.append(np.zeros(n_neurons, bool), has_lower)
    wanted_low = np.append(np.zeros(n_neurons, bool), has_upper)
    for neuron in reversed(range(n_neurons)):
        raises, lowers = links[:, neuron] > 0, links[:, neuron] < 0
        wanted_high[neuron] = (raises & wanted_high | lowers & wanted_low).any()
        wanted_low[neuron] = (raises & wanted_low | lowers & wanted_high).any()
    return wanted_high[:n_neurons]
