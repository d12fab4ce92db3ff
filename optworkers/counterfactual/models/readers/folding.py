"""Turns a model's traced scores into a `Network`."""

import numpy as np

from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.models.network_model import NetworkSum
from optworkers.counterfactual.models.readers.affine import Activation, Affine, widen
from optworkers.counterfactual.models.rounding import Sums
from optworkers.counterfactual.models.structure import Unreadable
from optworkers.errors import InputError


def fold(score: Affine) -> NetworkSum:
    """Keeps only the neurons that the scores depend on."""
    variables = score.variables
    used = np.count_nonzero(widen(score.weights, variables.count), axis=0) > 0
    used[: variables.n_inputs] = True
    parts, shifts = [score], [np.zeros(len(score.bias))]
    for first, step in reversed(_with_first_variables(score)):
        kept = np.flatnonzero(used[first : first + len(step.argument.bias)])
        if len(kept) == 0:
            continue
        if step.curve != "relu":
            raise Unreadable(f"{step.node} is not piecewise linear, and is not the last step")
        parts.insert(0, step.argument.take(kept))
        shifts.insert(0, step.shift[kept])
        used[: parts[0].weights.shape[1]] |= (parts[0].weights != 0).any(axis=0)
    layers, width = [], variables.n_inputs
    for part, shift in zip(parts, shifts, strict=True):
        weights = widen(part.weights, variables.count)[:, np.flatnonzero(used)[:width]]
        layers.append(Layer(np.ascontiguousarray(weights), part.bias + shift))
        width += len(part.bias)
    if not all(np.isfinite(array).all() for layer in layers for array in layer):
        raise InputError("some weights are NaN or infinite, or a scale is zero. Train it again.")
    network = Network(tuple(layers[:-1]), layers[-1])
    centre = np.array([variables.centres.get(column, 0.0) for column in range(network.n_inputs)])
    bulk = np.concatenate([part.bulk for part in parts])
    return NetworkSum(network, Sums(centre, bulk, np.concatenate(shifts)))


def _with_first_variables(tensor: Affine) -> list[tuple[int, Activation]]:
    steps = tensor.variables.activations
    firsts = np.cumsum([tensor.variables.n_inputs] + [len(step.argument.bias) for step in steps])
    return list(zip(firsts.tolist(), steps, strict=False))
