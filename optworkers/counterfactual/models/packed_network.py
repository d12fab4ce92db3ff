"""Networks laid out for compiled code, and the sparse products that pass through them.

Each sum runs in a fixed order, so a score never depends on its batch. Arrays by place come from
`by_place`, since a product may read and write past its range.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import LANES, WORD, copy_into, nonzero_bits, padded_zeros, vector_at
from optworkers._jit.decorators import inline, inline_fastmath, inline_ir, noalloc_kernel
from optworkers._jit.simd import (
    aligned_zeros,
    load_vector,
    lowest_bit,
    maximum,
    multiply_add,
    store,
    total,
    where,
    zeros,
)
from optworkers._util.arrays import Floats, Ints, Records, record_type

BLOCK = 32  # doubles that stay in registers while a sum runs
POINTS_AT_ONCE = 4  # of `forward_together`, whose sums fill half of AVX-512's registers

Layers = Sequence[tuple[Floats, Floats]]  # weights and biases, the last being the output's
Range = tuple[int, int]  # of places, or of inputs

# A layer's places run from `start` to `end`. It feeds those from there to `fed_end`.
LAYER = record_type(start=int, end=int, fed_end=int, feeders_start=int, feeders_end=int)


class PackedNetworks(NamedTuple):
    """Networks of one output each, one after another. Every neuron has a place.

    A network's first place is for what bypasses its neurons. That place, and each layer, is padded
    to whole `LANES` with neurons that never fire.
    """

    layers: Records
    first_layers: Ints  # of each network, and last where they end
    onward: Floats  # a neuron's weights on the places that its layer feeds
    inward: Floats  # a neuron's weights on the places that feed its layer
    to_output: Floats
    influence: Floats  # the most that the score can change for a unit of each pre-activation


class InputWeights(NamedTuple):
    from_inputs: Floats  # up to the last place that inputs feed; a last line of zeros is no input
    bias: Floats
    neurons: Ints  # the place of each
    influence: Floats  # (2, networks, inputs + 1): of inputs and biases, by neurons and directly


def pack_networks(
    networks: Sequence[Layers], spare: int = 0
) -> tuple[PackedNetworks, InputWeights]:
    """`spare` places follow the last network."""
    n_inputs = networks[0][0][0].shape[1]
    no_layer = np.zeros((0, n_inputs)), np.zeros(0)
    hidden = [network[:-1] or [no_layer] for network in networks]
    first_layers, sizes = np.cumsum([0, *map(len, hidden)]), [len(b) for h in hidden for _, b in h]
    layers, widths = np.zeros(len(sizes), LAYER), _round_up(np.array(sizes), LANES)
    ends = np.cumsum(widths + LANES * np.isin(range(len(sizes)), first_layers))
    layers["start"], layers["end"], layers["fed_end"] = ends - widths, ends, ends
    places = [start + np.arange(size) for start, size in zip(ends - widths, sizes, strict=True)]

    to_output, direct = aligned_zeros(ends[-1] + spare), np.zeros((n_inputs + 1, ends[-1] + spare))
    blocks = []  # the weights between two layers, with both their numbers
    for network, own, (first, last) in zip(networks, hidden, pairwise(first_layers), strict=True):
        ((output,), bias), bypass = network[-1], layers["start"][first] - LANES
        direct[:, bypass] = np.append(output[:n_inputs], bias)
        to_output[np.hstack([bypass, *places[first:last]])] = np.append(1, output[n_inputs:])
        columns = n_inputs + np.cumsum([0, *sizes[first:last]])
        for target, (weights, bias) in enumerate(own, first):
            direct[:-1, places[target]], direct[-1, places[target]] = weights[:, :n_inputs].T, bias
            for source, span in zip(range(first, target), pairwise(columns), strict=False):
                if (block := weights[:, slice(*span)]).any():
                    blocks.append((source, target, block))
    packed = PackedNetworks(layers, first_layers, *_connect(layers, blocks, to_output))
    return packed, _input_weights(packed, direct, np.concatenate(places))


def _connect(
    layers: Records, blocks: list[tuple[int, int, Floats]], to_output: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Set the layers' ranges, and return the rest of `PackedNetworks`. Blocks are in order."""
    for source, target, _ in blocks:
        layers["fed_end"][source] = layers["end"][target]
        if layers["feeders_end"][target] == 0:
            layers["feeders_start"][target] = layers["start"][source]
        layers["feeders_end"][target] = layers["end"][source]
    spans = layers["fed_end"] - layers["end"], layers["feeders_end"] - layers["feeders_start"]
    # Lines that lie a power of two apart would evict each other from the cache.
    onward, inward = (
        aligned_zeros(len(to_output), _round_up(span, BLOCK).max() + LANES) for span in spans
    )
    influence = np.abs(to_output)
    for source, target, block in reversed(blocks):
        (height, width), fed, feeder = block.shape, layers[target], layers[source]
        onward[feeder["start"] :, fed["start"] - feeder["end"] :][:width, :height] = block.T
        inward[fed["start"] :, feeder["start"] - fed["feeders_start"] :][:height, :width] = block
        influence[feeder["start"] :][:width] += influence[fed["start"] :][:height] @ np.abs(block)
    return onward, inward, to_output, influence


def _input_weights(packed: PackedNetworks, direct: Floats, neurons: Ints) -> InputWeights:
    end = np.flatnonzero(direct[:-1].any(axis=0)).max(initial=0) + 1
    from_inputs, bias = aligned_zeros(len(direct), int(_round_up(end, BLOCK))), by_place(packed)
    from_inputs[:-1, :end], bias[: direct.shape[1]] = direct[:-1, :end], direct[-1]
    bypasses = packed.layers["start"][packed.first_layers[:-1]] - LANES
    pulls = np.abs(direct) * packed.influence
    pulls[:, bypasses] = 0
    influence = np.array([np.add.reduceat(pulls, bypasses, axis=1).T, abs(direct[:, bypasses]).T])
    return InputWeights(from_inputs, bias, neurons, influence)


def _round_up(counts: Ints, multiple: int) -> Ints:
    return -(-counts // multiple) * multiple


def by_place(networks: PackedNetworks, *leading: int) -> Floats:
    return padded_zeros(*leading, len(networks.to_output))


@inline
def count_networks(networks: PackedNetworks) -> int:
    return len(networks.first_layers) - 1


@inline
def places_of(networks: PackedNetworks, network: int) -> Range:
    first, last = networks.first_layers[network], networks.first_layers[network + 1] - 1
    return networks.layers[first].start - LANES, networks.layers[last].end


@inline
def add_product(
    weights: Floats, sources: Range, targets: Range, amounts: Floats, to: Floats
) -> None:
    """Add `amounts @ weights` to `to`."""
    for first in range(targets[0], targets[1], BLOCK):
        sums = load_vector(to, first, BLOCK)
        for word in range(sources[0], sources[1], WORD):
            bits = nonzero_bits(amounts, word, sources[1])
            while bits:
                source, bits = np.uint64(word + lowest_bit(bits)), bits & (bits - 1)
                row = load_vector(weights[source], first - targets[0], BLOCK)
                sums = multiply_add(amounts[source], row, sums)
        store(to, first, sums)


@inline
def add_interval_product(
    weights: Floats, sources: Range, targets: Range, amounts: Floats, to: Floats
) -> None:
    """Like `add_product` for two lines of amounts, the second with the weights' absolute values."""
    signed, absolute = amounts[0], amounts[1]
    for first in range(targets[0], targets[1], BLOCK):
        sums, absolute_sums = load_vector(to[0], first, BLOCK), load_vector(to[1], first, BLOCK)
        for word in range(sources[0], sources[1], WORD):
            bits = nonzero_bits(signed, word, sources[1]) | nonzero_bits(absolute, word, sources[1])
            while bits:
                source, bits = np.uint64(word + lowest_bit(bits)), bits & (bits - 1)
                row = load_vector(weights[source], first - targets[0], BLOCK)
                sums = multiply_add(signed[source], row, sums)
                absolute_sums = multiply_add(absolute[source], abs(row), absolute_sums)
        store(to[0], first, sums)
        store(to[1], first, absolute_sums)


@inline
def add_products(
    weights: Floats, sources: Range, targets: Range, amounts: Floats, to: Floats
) -> None:
    """Like `add_product` for `POINTS_AT_ONCE` lines, which share each load of a weight."""
    for first in range(targets[0], targets[1], BLOCK):
        a, b = load_vector(to[0], first, BLOCK), load_vector(to[1], first, BLOCK)
        c, d = load_vector(to[2], first, BLOCK), load_vector(to[3], first, BLOCK)
        for word in range(sources[0], sources[1], WORD):
            bits = 0
            for point in range(POINTS_AT_ONCE):
                bits |= nonzero_bits(amounts[point], word, sources[1])
            while bits:
                source, bits = np.uint64(word + lowest_bit(bits)), bits & (bits - 1)
                row, by = (
                    load_vector(weights[source], first - targets[0], BLOCK),
                    amounts[:, source],
                )
                a, b = multiply_add(by[0], row, a), multiply_add(by[1], row, b)
                c, d = multiply_add(by[2], row, c), multiply_add(by[3], row, d)
        store(to[0], first, a)
        store(to[1], first, b)
        store(to[2], first, c)
        store(to[3], first, d)


@inline
def _rectify(values: Floats, places: Range) -> None:
    for at in range(places[0], places[1], LANES):
        store(values, at, maximum(vector_at(values, at), 0.0))


@inline
def _read_score(networks: PackedNetworks, network: int, outputs: Floats) -> float:
    (start, end), sums = places_of(networks, network), zeros(LANES)
    for at in range(start, end, LANES):
        sums = multiply_add(vector_at(outputs, at), vector_at(networks.to_output, at), sums)
    return total(sums)


@inline
def forward(networks: PackedNetworks, network: int, values: Floats) -> float:
    """The score. `values` holds what inputs and biases feed to each place, and then its output."""
    for layer in networks.layers[
        networks.first_layers[network] : networks.first_layers[network + 1]
    ]:
        places, fed = (layer.start, layer.end), (layer.end, layer.fed_end)
        _rectify(values, places)
        add_product(networks.onward, places, fed, values, values)
    return _read_score(networks, network, values)


@inline_ir
def forward_together(
    networks: PackedNetworks, network: int, points: Floats, scores: Floats
) -> None:
    """Like `forward` for `POINTS_AT_ONCE` lines. What only the others use adds an exact zero."""
    for number in range(networks.first_layers[network], networks.first_layers[network + 1]):
        layer = networks.layers[number]
        places, fed = (layer.start, layer.end), (layer.end, layer.fed_end)
        for point in range(POINTS_AT_ONCE):
            _rectify(points[point], places)
        add_products(networks.onward, places, fed, points, points)
    for point in range(POINTS_AT_ONCE):
        scores[point] = _read_score(networks, network, points[point])


@inline
def backward(networks: PackedNetworks, network: int, outputs: Floats, sensitivity: Floats) -> None:
    """Find the score's derivative by each pre-activation, given the outputs of `forward`."""
    start, end = places_of(networks, network)
    for at in range(start, end, LANES):
        store(sensitivity, at, vector_at(networks.to_output, at))
    first, last = networks.first_layers[network], networks.first_layers[network + 1] - 1
    for number in range(last, first - 1, -1):
        layer = networks.layers[number]
        for at in range(layer.start, layer.end, LANES):
            fires = vector_at(outputs, at) > 0.0
            store(sensitivity, at, where(fires, vector_at(sensitivity, at), 0.0))
        places, feeders = (layer.start, layer.end), (layer.feeders_start, layer.feeders_end)
        add_product(networks.inward, places, feeders, sensitivity, sensitivity)


@inline_ir
def feed_rows(weights: InputWeights, rows: Floats, inputs: Floats, points: Floats) -> None:
    """Set what up to `POINTS_AT_ONCE` rows feed to each place. `inputs` is padded room for them."""
    for point in range(POINTS_AT_ONCE):
        copy_into(inputs[point, : rows.shape[1]], rows[min(point, len(rows) - 1)])
        copy_into(points[point], weights.bias)
    fed = 0, weights.from_inputs.shape[1]
    add_products(weights.from_inputs, (0, rows.shape[1]), fed, inputs, points)


@inline_fastmath
def _weighted_squares(values: Floats, weights: Floats) -> float:
    squares = 0.0
    for i in range(len(weights)):
        squares += weights[i] * values[i] ** 2
    return squares


@noalloc_kernel
def measure_rows(
    network: PackedNetworks,
    weights: InputWeights,
    rows: Floats,
    factors: tuple[Floats, Floats],
    scratch: tuple[Floats, Floats],
    measures: Floats,
) -> None:
    """Each row's score, and a sum of squares with `factors` for its inputs and for its places."""
    inputs, points = scratch
    for first in range(0, len(rows), POINTS_AT_ONCE):
        feed_rows(weights, rows[first:], inputs, points)
        forward_together(network, 0, points, measures[0, first:])
        for point in range(POINTS_AT_ONCE):
            measures[1, first + point] = _weighted_squares(inputs[point], factors[0])
            measures[1, first + point] += _weighted_squares(points[point], factors[1])
