"""A network laid out for compiled code, with its forward and backward passes.

Rows are evaluated one at a time and in a fixed order, so a score never depends on its batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optworkers.arrays import Floats, Ints
from optworkers.compiled import kernel
from optworkers.counterfactual.steps import stage, step, vector_step

_CACHE_LINE = 8  # doubles
_VECTOR_LOOP = 32  # doubles that one turn of a vectorized loop takes

OUTPUT = 0  # the place, before all neurons, of the output's own affine term


class Wiring(NamedTuple):
    """Weights by source. Layers are padded with neurons that never fire."""

    from_inputs: Floats  # up to the last place that inputs feed; a last row of zeros is no input
    bias: Floats
    onward: Floats  # (neurons, widest span): weights on the places from the next layer on
    to_output: Floats
    layer_starts: Ints  # one more than there are layers
    spans: Ints  # how many later places each layer feeds
    places: Ints  # where each real neuron is


class Pass(NamedTuple):
    """Working space for one evaluation."""

    levels: Floats  # pre-activations
    sensitivity: Floats  # derivative of the score by each pre-activation
    sources: Ints  # rows of a weight matrix that `add_sources` is to add ...
    amounts: Floats  # ... and how much of each


def wire(layers: Sequence[tuple[Floats, Floats]], n_inputs: int) -> Wiring:
    """Lay out (weights, bias) pairs, the last being the output's."""
    *hidden, (output_weights, output_bias) = layers
    starts = np.cumsum([_CACHE_LINE] + [_round_up(len(bias), _CACHE_LINE) for _, bias in hidden])
    by_layer = [start + np.arange(len(b)) for start, (_, b) in zip(starts, hidden, strict=False)]
    places = np.concatenate([np.empty(0, np.int64), *by_layer])
    width = _round_up(starts[-1], _VECTOR_LOOP)

    from_inputs, bias = np.zeros((n_inputs + 1, width)), aligned_zeros(width)
    to_output = aligned_zeros(width)
    from_inputs[:-1, OUTPUT], bias[OUTPUT] = output_weights[0, :n_inputs], output_bias[0]
    to_output[places] = output_weights[0, n_inputs:]
    spans = np.zeros(len(hidden), np.int64)
    blocks = []
    for target, (weights, layer_bias) in enumerate(hidden):
        from_inputs[:-1, by_layer[target]] = weights[:, :n_inputs].T
        bias[by_layer[target]] = layer_bias
        edges = np.cumsum([n_inputs] + [len(earlier) for earlier in by_layer[:target]])
        for source in range(target):
            block = weights[:, edges[source] : edges[source + 1]]
            if block.any():
                spans[source] = starts[target + 1] - starts[source + 1]
                blocks.append((starts[source], starts[target] - starts[source + 1], block.T))
    onward = aligned_zeros(starts[-1], spans.max(initial=0))
    for top, left, block in blocks:
        onward[top : top + block.shape[0], left : left + block.shape[1]] = block
    read = _round_up(np.flatnonzero(from_inputs.any(axis=0)).max(initial=0) + 1, _VECTOR_LOOP)
    trimmed = aligned_zeros(n_inputs + 1, read)
    trimmed[:] = from_inputs[:, :read]
    return Wiring(trimmed, bias, onward, to_output, starts.astype(np.int64), spans, places)


def new_pass(wiring: Wiring) -> Pass:
    width = len(wiring.bias)
    most_sources = max(width, 4 * len(wiring.from_inputs)) + 4
    sources = np.zeros(most_sources, np.int64)
    return Pass(aligned_zeros(width), aligned_zeros(width), sources, np.zeros(most_sources))


def aligned_zeros(*shape: int) -> Floats:
    """Zeros that start on a cache line, which doubles the speed of wide loads."""
    size = int(np.prod(shape))
    spare = np.zeros(size + _CACHE_LINE)
    offset = -(spare.ctypes.data // spare.itemsize) % _CACHE_LINE
    return spare[offset : offset + size].reshape(shape)


def _round_up(count: int, multiple: int) -> int:
    return int(-(-count // multiple) * multiple)


@vector_step
def dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for i in range(min(len(left), len(right))):
        total += left[i] * right[i]
    return total


@step
def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@step
def clear(values: Floats) -> None:
    for i in range(len(values)):
        values[i] = 0.0


@vector_step
def add_scaled(target: Floats, source: Floats, factor: float) -> None:
    for i in range(min(len(target), len(source))):
        target[i] += factor * source[i]


@vector_step
def add_sources(target: Floats, weights: Floats, work: Pass, count: int) -> None:
    """Add the first `count` of `work`'s sources, four at a time to save loads and stores."""
    sources, amounts = work.sources, work.amounts
    for spare in range(count, count + 3):
        sources[spare], amounts[spare] = 0, 0.0
    for k in range(0, count, 4):
        a, b = weights[sources[k]], weights[sources[k + 1]]
        c, d = weights[sources[k + 2]], weights[sources[k + 3]]
        of_a, of_b, of_c, of_d = amounts[k], amounts[k + 1], amounts[k + 2], amounts[k + 3]
        for i in range(min(len(target), len(a))):
            target[i] = target[i] + of_a * a[i] + of_b * b[i] + of_c * c[i] + of_d * d[i]


@step
def feed_inputs(wiring: Wiring, work: Pass, inputs: Floats, levels: Floats) -> None:
    """Set `levels` to what the biases and inputs alone contribute."""
    count = 0
    for column in range(len(inputs)):
        work.sources[count], work.amounts[count] = column, inputs[column]
        count += inputs[column] != 0
    copy_into(levels, wiring.bias)
    add_sources(levels, wiring.from_inputs, work, count)


@vector_step
def _read_output(levels: Floats, to_output: Floats) -> float:
    total = 0.0
    for place in range(len(levels)):
        total += to_output[place] * (levels[place] if levels[place] > 0 else 0.0)
    return total + levels[OUTPUT]


@stage
def forward(wiring: Wiring, work: Pass) -> float:
    """The score, given the inputs' contribution in `work.levels`, which this completes."""
    levels = work.levels
    for layer in range(len(wiring.spans)):
        if wiring.spans[layer] == 0:
            continue
        end = wiring.layer_starts[layer + 1]
        firing = 0
        for neuron in range(wiring.layer_starts[layer], end):
            work.sources[firing], work.amounts[firing] = neuron, levels[neuron]
            firing += levels[neuron] > 0
        add_sources(levels[end : end + wiring.spans[layer]], wiring.onward, work, firing)
    return _read_output(levels, wiring.to_output)


@stage
def backward(wiring: Wiring, work: Pass) -> None:
    """Fill `work.sensitivity` at the point of the last forward pass."""
    levels, sensitivity = work.levels, work.sensitivity
    for place in range(len(levels)):
        sensitivity[place] = wiring.to_output[place] * (levels[place] > 0)
    sensitivity[OUTPUT] = 1.0
    for layer in range(len(wiring.spans) - 1, -1, -1):
        if wiring.spans[layer] == 0:
            continue
        end = wiring.layer_starts[layer + 1]
        fed = sensitivity[end : end + wiring.spans[layer]]
        firing = 0
        for neuron in range(wiring.layer_starts[layer], end):
            work.sources[firing] = neuron
            firing += levels[neuron] > 0
        for neuron in work.sources[:firing]:
            sensitivity[neuron] += dot(fed, wiring.onward[neuron])


@vector_step
def _weighted_squares(values: Floats, weights: Floats, least: float) -> float:
    total = 0.0
    for i in range(len(values)):
        total += weights[i] * (values[i] if values[i] > least else least) ** 2
    return total


@kernel(_nrt=False)
def measure_rows(
    wiring: Wiring,
    work: Pass,
    inputs: Floats,
    input_weights: Floats,
    place_weights: Floats,
    measures: Floats,
) -> None:
    """Fill `measures` with each row's score, and a weighted sum of its squared activations."""
    for row in range(len(inputs)):
        feed_inputs(wiring, work, inputs[row], work.levels)
        measures[0, row] = forward(wiring, work)
        measures[1, row] = _weighted_squares(inputs[row], input_weights, -np.inf)
        measures[1, row] += _weighted_squares(work.levels, place_weights, 0.0)
