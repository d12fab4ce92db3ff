"""The most that the relaxed network can score at a point, and its gradient by the parameters.

In the relaxed network, a neuron with pre-activation y may output anything from `slope * y` up to
`relu(y)`. The first is linear and the second convex, so the true output at a convex combination of
vertices is the same combination of outputs that are allowed there. Hence the true score is at most
that combination of the relaxed network's best scores, for any slopes in [0, 1].

That best score is bounded in two sweeps. Forwards, each layer's outputs are put in a box, held as
the corner likely to score best and the widths from there. Backwards, each ReLU is replaced by a
plane that is exact at that corner, so the bound is exact wherever the corner is indeed the best.

The last layer is folded: its neurons only lower the score, and feed no other. Each is bounded by
one line at all vertices, so no vertex needs to compute them.

A neuron that the search has split is linear instead, and its parameter is the Lagrange multiplier
of the sign of y, as a share of its influence.
"""

from typing import NamedTuple

from optworkers._jit.arrays import LANES
from optworkers._jit.arrays import vector_at as _at
from optworkers._jit.decorators import inline
from optworkers._jit.simd import Vector, maximum, minimum, store, total, where, zeros
from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.packed_network import (
    PackedNetworks,
    add_interval_product,
    add_product,
    by_place,
    count_networks,
    places_of,
)

# The lines of a vertex's trace, which tell how each neuron behaves at the relaxed optimum.
# `SENSITIVITY` is the derivative of the bound by the neuron's upper limit.
GRADIENT, PREACTIVATION, OUTPUT_VALUE, SENSITIVITY, EFFECT = range(5)
TRACE_LINES = 5


class ReluRelaxation(NamedTuple):
    """What all vertices of a node share, by place."""

    parameters: Floats  # in [0, 1]: a slope, or a split neuron's multiplier
    splits: Floats  # 1 if the neuron is held to fire, -1 if it is held not to, and else 0
    inwards: Floats  # from the box's corner into it: -1 if the corner is at the top, and else 1


class Sweeps(NamedTuple):
    """Working space, by place. A pair is a signed sum, and one by absolute weights."""

    slopes: Floats
    multipliers: Floats
    direct_effect: Floats  # of what the inputs feed to a folded layer
    shared_effect: Floats  # of each neuron, on the output itself and through the folded layer
    corner_input: Floats  # pre-activations when the earlier layers are at their corners
    corner: Floats
    extents: Floats  # pair: the earlier layers' widths, through the weights
    effects: Floats  # pair while it is summed; then the first line is each output's whole effect
    optimum: Floats  # pre-activations at the relaxed optimum
    shifts: Floats  # pair: how far that is from the corners, through the weights
    by_corner: Floats  # derivatives of the bound ...
    by_width: Floats  # ... pair
    amounts: Floats  # what a layer passes on
    paired_amounts: Floats


def new_sweeps(networks: PackedNetworks) -> Sweeps:
    pairs = ("extents", "effects", "shifts", "by_width", "paired_amounts")
    return Sweeps._make(by_place(networks, *[2] * (name in pairs)) for name in Sweeps._fields)


@inline
def _store_pair(pair: Floats, place: int, signed: Vector, absolute: Vector) -> None:
    store(pair[0], place, signed)
    store(pair[1], place, absolute)


@inline
def fix_relaxation(networks: PackedNetworks, relaxation: ReluRelaxation, sweeps: Sweeps) -> None:
    """Prepare what does not depend on the vertex."""
    to_output = networks.to_output
    for at in range(0, len(to_output), LANES):
        split, parameter = _at(relaxation.splits, at), _at(relaxation.parameters, at)
        store(sweeps.slopes, at, where(abs(split) > 0.0, maximum(split, 0.0), parameter))
        store(sweeps.multipliers, at, split * parameter * _at(networks.influence, at))
        store(sweeps.shared_effect, at, _at(to_output, at))
    for network in range(count_networks(networks)):
        folded = networks.layers[networks.first_layers[network + 1] - 1]
        for at in range(folded.start, folded.end, LANES):
            store(sweeps.direct_effect, at, _at(to_output, at) * _at(sweeps.slopes, at))
        places, feeders = (folded.start, folded.end), (folded.feeders_start, folded.feeders_end)
        add_product(networks.inward, places, feeders, sweeps.direct_effect, sweeps.shared_effect)


@inline
def _input_range(sweeps: Sweeps, at: int) -> tuple[Vector, Vector, Vector]:
    """Pre-activations at the corner, and how far they can fall and rise from there."""
    signed, absolute = _at(sweeps.extents[0], at), _at(sweeps.extents[1], at)
    fall, rise = maximum(0.5 * (absolute - signed), 0.0), maximum(0.5 * (absolute + signed), 0.0)
    return _at(sweeps.corner_input, at), fall, rise


@inline
def _plane(
    relaxation: ReluRelaxation, sweeps: Sweeps, at: int, effect: Vector
) -> tuple[Vector, Vector, Vector]:
    """A ReLU's slope at the corner, how much of the way to its kink counts, and that way's length.

    Let `push` sum only those changes of its inputs that carry it towards its kink. The ReLU exceeds
    its tangent by at most `share * push`, which is the secant over the longest push. A neuron that
    lowers the score needs no such term: it takes its line.
    """
    preactivation, fall, rise = _input_range(sweeps, at)
    fires = preactivation > 0.0
    is_convex = (effect > 0.0) & ~(abs(_at(relaxation.splits, at)) > 0.0)
    longest = where(fires, fall, rise)
    share = where(
        is_convex & (longest > abs(preactivation)), 1.0 - abs(preactivation) / longest, 0.0
    )
    return where(is_convex, where(fires, 1.0, 0.0), _at(sweeps.slopes, at)), share, longest


@inline
def relaxed_score(
    networks: PackedNetworks,
    network: int,
    relaxation: ReluRelaxation,
    sweeps: Sweeps,
    apex: Floats,
    edge: Floats,
    length: float,
) -> float:
    """The most that a network scores where the inputs feed `apex + length * edge`."""
    first, folded = networks.first_layers[network], networks.first_layers[network + 1] - 1
    bypass, unfolded_end = places_of(networks, network)[0], networks.layers[folded].start
    score = _at(apex, bypass) + length * _at(edge, bypass)
    for at in range(networks.layers[first].start, unfolded_end, LANES):
        store(sweeps.corner_input, at, _at(apex, at) + length * _at(edge, at))
        _store_pair(sweeps.extents, at, zeros(LANES), zeros(LANES))
        _store_pair(sweeps.effects, at, _at(sweeps.shared_effect, at), zeros(LANES))
    for at in range(unfolded_end, networks.layers[folded].end, LANES):
        score += (_at(apex, at) + length * _at(edge, at)) * _at(sweeps.direct_effect, at)

    for number in range(first, folded):
        layer = networks.layers[number]
        places, fed = (layer.start, layer.end), (layer.end, min(layer.fed_end, unfolded_end))
        for at in range(layer.start, layer.end if fed[1] > fed[0] else 0, LANES):
            _enclose_outputs(relaxation, sweeps, at)
        add_product(networks.onward, places, fed, sweeps.corner, sweeps.corner_input)
        add_interval_product(networks.onward, places, fed, sweeps.paired_amounts, sweeps.extents)

    for number in range(folded - 1, first - 1, -1):
        layer = networks.layers[number]
        for at in range(layer.start, layer.end, LANES):
            score += _substitute_planes(relaxation, sweeps, at)
        places, feeders = (layer.start, layer.end), (layer.feeders_start, layer.feeders_end)
        add_interval_product(
            networks.inward, places, feeders, sweeps.paired_amounts, sweeps.effects
        )
    return total(score)


@inline
def _enclose_outputs(relaxation: ReluRelaxation, sweeps: Sweeps, at: int) -> None:
    """Set some neurons' corners, and the widths of their boxes as the amounts to pass on."""
    preactivation, fall, rise = _input_range(sweeps, at)
    bottom, highest = _at(sweeps.slopes, at) * (preactivation - fall), preactivation + rise
    is_split = abs(_at(relaxation.splits, at)) > 0.0
    top = where(is_split, _at(sweeps.slopes, at) * highest, maximum(highest, 0.0))
    inwards = _at(relaxation.inwards, at)
    store(sweeps.corner, at, where(inwards > 0.0, bottom, top))
    _store_pair(sweeps.paired_amounts, at, inwards * (top - bottom), top - bottom)


@inline
def _substitute_planes(relaxation: ReluRelaxation, sweeps: Sweeps, at: int) -> Vector:
    """What some neurons add at the corner. Their planes become the amounts to pass back."""
    effect = _at(sweeps.effects[0], at) + _at(relaxation.inwards, at) * _at(sweeps.effects[1], at)
    store(sweeps.effects[0], at, effect)
    slope, share, _ = _plane(relaxation, sweeps, at, effect)
    preactivation, bend = _at(sweeps.corner_input, at), 0.5 * share * effect
    by_input = effect * slope + _at(sweeps.multipliers, at)
    bent = by_input + where(preactivation > 0.0, 0.0 - bend, bend)
    _store_pair(sweeps.paired_amounts, at, bent, bend)
    passed_back = effect - _at(sweeps.shared_effect, at)
    return by_input * preactivation - passed_back * _at(sweeps.corner, at)


@inline
def trace_optimum(
    networks: PackedNetworks,
    network: int,
    relaxation: ReluRelaxation,
    sweeps: Sweeps,
    apex: Floats,
    edge: Floats,
    length: float,
    trace: Floats,
) -> None:
    """Differentiate the last `relaxed_score` in reverse mode. Only speed depends on the result."""
    first, folded = networks.first_layers[network], networks.first_layers[network + 1] - 1
    (start, end), unfolded_end = places_of(networks, network), networks.layers[folded].start
    for at in range(start, end, LANES):
        store(sweeps.optimum, at, _at(apex, at) + length * _at(edge, at))
        store(sweeps.by_corner, at, _at(sweeps.shared_effect, at) - _at(sweeps.effects[0], at))
        _store_pair(sweeps.shifts, at, zeros(LANES), zeros(LANES))
        _store_pair(sweeps.by_width, at, zeros(LANES), zeros(LANES))

    for number in range(first, folded):
        layer = networks.layers[number]
        for at in range(layer.start, layer.end, LANES):
            slope, share, _ = _plane(relaxation, sweeps, at, _at(sweeps.effects[0], at))
            output = slope * _at(sweeps.optimum, at) + share * _push(sweeps, at)
            store(trace[OUTPUT_VALUE], at, output)
            shift = output - _at(sweeps.corner, at)
            _store_pair(sweeps.paired_amounts, at, shift, _at(relaxation.inwards, at) * shift)
        places = layer.start, layer.end
        fed, unfolded = (layer.end, layer.fed_end), (layer.end, min(layer.fed_end, unfolded_end))
        add_product(networks.onward, places, fed, trace[OUTPUT_VALUE], sweeps.optimum)
        add_interval_product(
            networks.onward, places, unfolded, sweeps.paired_amounts, sweeps.shifts
        )

    for at in range(unfolded_end, end, LANES):
        store(trace[GRADIENT], at, _at(networks.to_output, at) * _at(sweeps.optimum, at))
    for number in range(folded - 1, first - 1, -1):
        layer = networks.layers[number]
        for at in range(layer.start, layer.end, LANES):
            _differentiate(networks, relaxation, sweeps, trace, at)
        places, feeders = (layer.start, layer.end), (layer.feeders_start, layer.feeders_end)
        add_product(networks.inward, places, feeders, sweeps.amounts, sweeps.by_corner)
        add_interval_product(
            networks.inward, places, feeders, sweeps.paired_amounts, sweeps.by_width
        )


@inline
def _push(sweeps: Sweeps, at: int) -> Vector:
    """Towards the kink, from the corner to the relaxed optimum."""
    signed, absolute = _at(sweeps.shifts[0], at), _at(sweeps.shifts[1], at)
    return 0.5 * where(_at(sweeps.corner_input, at) > 0.0, absolute - signed, absolute + signed)


@inline
def _differentiate(
    networks: PackedNetworks, relaxation: ReluRelaxation, sweeps: Sweeps, trace: Floats, at: int
) -> None:
    """From the derivatives by some neurons' boxes, to those by their parameters and inputs."""
    effect, optimum = _at(sweeps.effects[0], at), _at(sweeps.optimum, at)
    inwards, split = _at(relaxation.inwards, at), _at(relaxation.splits, at)
    preactivation, fall, rise = _input_range(sweeps, at)
    slope, share, longest = _plane(relaxation, sweeps, at, effect)
    is_split, fires = abs(split) > 0.0, preactivation > 0.0

    by_far_end = _at(sweeps.by_width[0], at) + inwards * _at(sweeps.by_width[1], at)
    by_near_end = _at(sweeps.by_corner, at) - by_far_end
    by_top = where(inwards > 0.0, by_far_end, by_near_end)
    by_bottom = where(inwards > 0.0, by_near_end, by_far_end)
    by_slope = by_bottom * (preactivation - fall) + minimum(effect, 0.0) * optimum
    by_multiplier = split * _at(networks.influence, at) * optimum
    store(trace[GRADIENT], at, where(is_split, by_multiplier, by_slope))
    store(trace[PREACTIVATION], at, optimum)
    store(trace[SENSITIVITY], at, where(is_split, 0.0, by_top + maximum(effect, 0.0)))
    store(trace[EFFECT], at, effect)

    top_slope = where(is_split, slope, where(preactivation + rise > 0.0, 1.0, 0.0))
    by_highest, by_lowest = by_top * top_slope, by_bottom * _at(sweeps.slopes, at)
    by_share = where(share > 0.0, effect * _push(sweeps, at) / longest, 0.0)
    by_longest = by_share * (1.0 - share)
    by_input = effect * slope + _at(sweeps.multipliers, at) + by_highest + by_lowest
    store(sweeps.amounts, at, by_input + where(fires, 0.0 - by_share, by_share))
    by_rise = by_highest + where(fires, 0.0, by_longest)
    by_fall = where(fires, by_longest, 0.0) - by_lowest
    _store_pair(sweeps.paired_amounts, at, 0.5 * (by_rise - by_fall), 0.5 * (by_rise + by_fall))
