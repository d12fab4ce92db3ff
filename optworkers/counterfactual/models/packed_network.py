"""A network laid out for compiled code, with its forward and backward passes.

Each sum runs in a fixed order, so a score never depends on its batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import clear, copy_into, dot
from optworkers._jit.decorators import (
    inline,
    inline_fastmath,
    inline_ir,
    noalloc_kernel,
    subroutine,
)
from optworkers._jit.simd import (
    Mask,
    aligned_zeros,
    load_vector,
    maximum,
    multiply_add,
    pack,
    store,
)
from optworkers._util.arrays import Floats, Ints

_CACHE_LINE = 8  # doubles
LANES = 32  # doubles that stay in registers while a sum runs

POINTS_AT_ONCE = 4  # of `forward_together`, whose sums fill half of AVX-512's registers

OUTPUT = 0  # the place, before all neurons, of the output's own affine term


class PackedNetwork(NamedTuple):
    """Weights by source. Layers are padded with neurons that never fire."""

    from_inputs: Floats  # up to the last place that inputs feed; a last row of zeros is no input
    bias: Floats
    onward: Floats  # (neurons, widest span): weights on the places from the next layer on
    to_output: Floats
    layer_starts: Ints  # one more than there are layers
    spans: Ints  # how many later places each layer feeds, in whole `LANES`
    places: Ints  # where each real neuron is


class Workspace(NamedTuple):
    """Working space for one evaluation."""

    preactivations: Floats  # pre-activations
    sensitivity: Floats  # derivative of the score by each pre-activation
    sources: np.ndarray  # rows of a weight matrix that `add_sources` is to add ...
    amounts: Floats  # ... and how much of each


def pack_network(layers: Sequence[tuple[Floats, Floats]], n_inputs: int) -> PackedNetwork:
    """Lay out (weights, bias) pairs, the last being the output's."""
    *hidden, (output_weights, output_bias) = layers
    starts = np.cumsum([_CACHE_LINE] + [_round_up(len(bias), _CACHE_LINE) for _, bias in hidden])
    by_layer = [start + np.arange(len(b)) for start, (_, b) in zip(starts, hidden, strict=False)]
    places = np.concatenate([np.empty(0, np.int64), *by_layer])
    spans, blocks = _onward_blocks(hidden, n_inputs, starts)
    width = _round_up((starts[1:] + spans).max(initial=starts[-1]), LANES)

    from_inputs, bias = np.zeros((n_inputs + 1, width)), aligned_zeros(width)
    to_output = aligned_zeros(width)
    from_inputs[:-1, OUTPUT], bias[OUTPUT] = output_weights[0, :n_inputs], output_bias[0]
    to_output[places] = output_weights[0, n_inputs:]
    for their_places, (weights, layer_bias) in zip(by_layer, hidden, strict=True):
        from_inputs[:-1, their_places] = weights[:, :n_inputs].T
        bias[their_places] = layer_bias
    # Rows that lie a power of two apart would evict each other from the cache.
    onward = aligned_zeros(starts[-1], spans.max(initial=0) + _CACHE_LINE)
    for top, left, block in blocks:
        onward[top : top + block.shape[0], left : left + block.shape[1]] = block
    read = _round_up(np.flatnonzero(from_inputs.any(axis=0)).max(initial=0) + 1, LANES)
    trimmed = aligned_zeros(n_inputs + 1, read)
    trimmed[:] = from_inputs[:, :read]
    return PackedNetwork(trimmed, bias, onward, to_output, starts.astype(np.int64), spans, places)


def _onward_blocks(
    hidden: Sequence[tuple[Floats, Floats]], n_inputs: int, starts: Ints
) -> tuple[Ints, list[tuple[int, int, Floats]]]:
    """Each layer's span, and the weights between layers, with their corners in `onward`."""
    spans, blocks = np.zeros(len(hidden), np.int64), []
    edges = np.cumsum([n_inputs] + [len(bias) for _, bias in hidden])
    for target, (weights, _) in enumerate(hidden):
        for source in range(target):
            block = weights[:, edges[source] : edges[source + 1]]
            if block.any():
                spans[source] = _round_up(starts[target + 1] - starts[source + 1], LANES)
                blocks.append((starts[source], starts[target] - starts[source + 1], block.T))
    return spans, blocks


def new_workspace(network: PackedNetwork) -> Workspace:
    width = len(network.bias)
    most_sources = max(width, 4 * len(network.from_inputs))
    sources = np.zeros(most_sources, np.uint64)  # unsigned, which spares a test at each use
    return Workspace(aligned_zeros(width), aligned_zeros(width), sources, np.zeros(most_sources))


def _round_up(count: int, multiple: int) -> int:
    return int(-(-count // multiple) * multiple)


@inline
def add_sources(target: Floats, weights: Floats, work: Workspace, count: int) -> None:
    """Add the first `count` of `work`'s sources. Both arrays are whole `LANES` wide."""
    for first in range(0, min(len(target), weights.shape[1]), LANES):
        sums = load_vector(target, first, LANES)
        for k in range(np.uint64(count)):
            source = load_vector(weights[work.sources[k]], first, LANES)
            sums = multiply_add(work.amounts[k], source, sums)
        store(target, first, sums)


@inline
def _list_firing(network: PackedNetwork, work: Workspace, layer: int) -> int:
    """Make a layer's firing neurons the sources, and count them."""
    count = np.uint64(0)
    start, end = network.layer_starts[layer], network.layer_starts[layer + 1]
    for neuron in range(np.uint64(start), np.uint64(end)):
        level = work.preactivations[neuron]
        work.sources[count], work.amounts[count] = neuron, level
        count += np.uint64(level > 0)
    return int(count)


@inline
def feed_inputs(
    network: PackedNetwork, work: Workspace, inputs: Floats, preactivations: Floats
) -> None:
    """Set `preactivations` to what the biases and inputs alone contribute."""
    count = 0
    for column in range(len(inputs)):
        work.sources[count], work.amounts[count] = column, inputs[column]
        count += inputs[column] != 0
    copy_into(preactivations, network.bias)
    add_sources(preactivations, network.from_inputs, work, count)


@inline_fastmath
def _read_output(preactivations: Floats, to_output: Floats) -> float:
    total = 0.0
    for place in range(len(preactivations)):
        total += to_output[place] * (preactivations[place] if preactivations[place] > 0 else 0.0)
    return total + preactivations[OUTPUT]


@subroutine
def forward(network: PackedNetwork, work: Workspace) -> float:
    """The score, given the inputs' contribution in `work.preactivations`, which this completes."""
    preactivations = work.preactivations
    for layer in range(len(network.spans)):
        if network.spans[layer] == 0:
            continue
        end, firing = network.layer_starts[layer + 1], _list_firing(network, work, layer)
        add_sources(preactivations[end : end + network.spans[layer]], network.onward, work, firing)
    return _read_output(preactivations, network.to_output)


@inline_ir
def forward_together(
    network: PackedNetwork, work: Workspace, points: Floats, scores: Floats
) -> None:
    """As `forward`, for up to four rows of pre-activations, which share each load of a weight."""
    for unused in range(len(scores), POINTS_AT_ONCE):
        clear(points[unused])
    for layer in range(len(network.spans)):
        start, end, count = network.layer_starts[layer], network.layer_starts[layer + 1], 0
        if network.spans[layer] == 0:
            continue
        for first in range(start, end, _CACHE_LINE):
            is_firing = _rectify(points[0], first)
            for point in range(1, POINTS_AT_ONCE):
                is_firing |= _rectify(points[point], first)
            firing = int(pack(is_firing))
            for offset in range(_CACHE_LINE):
                work.sources[count] = first + offset
                count += firing >> offset & 1
        fed = end, end + network.spans[layer]
        _add_together(points, fed, network.onward, work.sources[:count], points)
    for point in range(len(scores)):
        scores[point] = _read_output(points[point], network.to_output)


@subroutine
def _add_together(
    points: Floats, fed: tuple[int, int], weights: Floats, sources: np.ndarray, amounts: Floats
) -> None:
    """As `add_sources`, to a range of places in four points, each with a row of `amounts`."""
    a, b, c, d = points[0], points[1], points[2], points[3]
    for first in range(fed[0], fed[1], LANES):
        sum_a, sum_b = load_vector(a, first, LANES), load_vector(b, first, LANES)
        sum_c, sum_d = load_vector(c, first, LANES), load_vector(d, first, LANES)
        for source in sources:
            shared = load_vector(weights[source], first - fed[0], LANES)
            sum_a = multiply_add(amounts[0, source], shared, sum_a)
            sum_b = multiply_add(amounts[1, source], shared, sum_b)
            sum_c = multiply_add(amounts[2, source], shared, sum_c)
            sum_d = multiply_add(amounts[3, source], shared, sum_d)
        store(a, first, sum_a)
        store(b, first, sum_b)
        store(c, first, sum_c)
        store(d, first, sum_d)


@inline
def _rectify(preactivations: Floats, first: int) -> Mask:
    """Apply ReLU to one cache line, and say which of its neurons fire."""
    values = load_vector(preactivations, first, _CACHE_LINE)
    store(preactivations, first, maximum(values, 0.0))
    return values > 0.0


@subroutine
def backward(network: PackedNetwork, work: Workspace) -> None:
    """Fill `work.sensitivity` at the point of the last forward pass."""
    preactivations, sensitivity = work.preactivations, work.sensitivity
    for place in range(len(preactivations)):
        sensitivity[place] = network.to_output[place] * (preactivations[place] > 0)
    sensitivity[OUTPUT] = 1.0
    for layer in range(len(network.spans) - 1, -1, -1):
        if network.spans[layer] == 0:
            continue
        end = network.layer_starts[layer + 1]
        fed = sensitivity[end : end + network.spans[layer]]
        for neuron in work.sources[: _list_firing(network, work, layer)]:
            sensitivity[neuron] += dot(fed, network.onward[neuron])


@inline_fastmath
def _weighted_squares(values: Floats, weights: Floats, least: float) -> float:
    total = 0.0
    for i in range(len(values)):
        total += weights[i] * (values[i] if values[i] > least else least) ** 2
    return total


@noalloc_kernel
def measure_rows(
    network: PackedNetwork,
    work: Workspace,
    points: Floats,
    inputs: Floats,
    input_weights: Floats,
    place_weights: Floats,
    measures: Floats,
) -> None:
    """Fill `measures` with each row's score, and a weighted sum of its squared activations.

    The rows come in whole groups. What only a row's neighbours use adds an exact zero to it.
    """
    fed = 0, network.from_inputs.shape[1]
    for first in range(0, len(inputs), POINTS_AT_ONCE):
        rows, count = inputs[first : first + POINTS_AT_ONCE], 0
        for column in range(inputs.shape[1]):
            work.sources[count], is_used = column, False
            for point in range(POINTS_AT_ONCE):
                is_used |= rows[point, column] != 0
            count += is_used
        for point in range(POINTS_AT_ONCE):
            copy_into(points[point], network.bias)
        _add_together(points, fed, network.from_inputs, work.sources[:count], rows)
        forward_together(network, work, points, measures[0, first : first + POINTS_AT_ONCE])
        for point in range(POINTS_AT_ONCE):
            measures[1, first + point] = _weighted_squares(rows[point], input_weights, -np.inf)
            measures[1, first + point] += _weighted_squares(points[point], place_weights, 0.0)
