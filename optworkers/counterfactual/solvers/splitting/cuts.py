"""Linear constraints that hold throughout a box: secants and tangents, by affine arithmetic.

A node's *form* has a slope for each operand of its formula, and last the two ends of an interval.
The node is within that interval of the slopes times the operands' distances from the box's middle.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.decorators import inline, kernel, subroutine
from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem.steps import ROUNDOFF
from optworkers.counterfactual.solvers.splitting import tape as ops
from optworkers.counterfactual.solvers.splitting.intervals import (
    NOISE,
    Interval,
    apply,
    contract,
    interval,
    offsets,
    times,
)
from optworkers.counterfactual.solvers.splitting.tape import Mode, Tape


class Cuts(NamedTuple):
    """For each box: `least <= slopes . (operands - middles) <= most`.

    The first cut of a formula has the derived column as a further term, with a factor of 1. So has
    the second if there is one operand: a tangent at the row, by which no gain comes without a move.
    """

    slopes: Floats  # (boxes, cuts, operands of one formula)
    sides: Floats  # (boxes, cuts, 2); infinite where a cut has nothing to say


@kernel
def tighten(
    tape: Tape, own: Floats, drifts: Floats, modes: Ints, boxes: Floats, cuts: Cuts
) -> Flags:
    """Contract each box in place, and write its cuts. Returns whether any point is left in it."""
    nodes = np.empty((len(tape.code), 2))
    forms = np.empty((len(tape.code) + 1, cuts.slopes.shape[2] + 2))
    is_open = np.zeros(len(boxes), np.bool_)
    for at, box in enumerate(boxes):
        is_open[at] = contract(tape, own[at], drifts[at], modes[at], box, nodes)
        for formula in range(len(tape.result)):
            drift = offsets(tape, formula, own[at], drifts[at, formula], box)
            is_fixed = drift[0] == drift[1] != 0
            if is_open[at] and modes[at, formula] == Mode.FOLLOWS and not is_fixed:
                _cut(
                    tape,
                    formula,
                    drift,
                    own[at],
                    box,
                    nodes,
                    forms,
                    cuts.slopes[at],
                    cuts.sides[at],
                )
    return is_open


@subroutine
def _cut(
    tape: Tape,
    formula: int,
    drift: Interval,
    own: Floats,
    box: Floats,
    nodes: Floats,
    forms: Floats,
    slopes: Floats,
    sides: Floats,
) -> None:
    cut, scratch = tape.first_cut[formula], forms[-1]
    operands = tape.operands[tape.first_operand[formula] : tape.first_operand[formula + 1]]
    first, last = tape.first_node[formula], tape.first_node[formula + 1] - 1
    for is_tangent in range(1 + (len(operands) == 1)):
        anchor = own[operands[0]] - (box[operands[0], 0] + box[operands[0], 1]) / 2
        for node in range(first, last + 1):
            _linearize(tape, node, nodes, forms, anchor if is_tangent else np.nan)
            if tape.code[node] == ops.LOAD and nodes[node, 0] < nodes[node, 1]:
                low, high = interval(box, operands[tape.left[node]])
                _constant(forms[node], ((low + high) / 2, (low + high) / 2))
                forms[node, tape.left[node]] = 1.0
        within = forms[last, -2] + drift[0], forms[last, -1] + drift[1]
        _write(slopes[cut], sides[cut], -1.0, forms[last], within, operands, box, 1)
        cut += 1
    for node in range(first, last + 1 if len(operands) > 1 else first):
        if tape.code[node] == ops.DIVIDE and tape.code[tape.right[node]] != ops.NUMBER:
            # An end of a quotient's interval is linear: n / d <= q says that n - q d <= 0.
            low, high = interval(nodes, tape.right[node])
            for end in range(2):
                if (low >= 0 or high <= 0) and low < high:
                    numerator, denominator = forms[tape.left[node]], forms[tape.right[node]]
                    _combine(scratch, 1.0, numerator, -nodes[node, end], denominator)
                    is_floor = (end == 0) == (low >= 0)
                    within = (-scratch[-1], np.inf) if is_floor else (-np.inf, -scratch[-2])
                    _write(slopes[cut], sides[cut], 1.0, scratch, within, operands, box, 2)
                cut += 1


@subroutine
def _write(
    slopes: Floats,
    sides: Floats,
    sign: float,
    form: Floats,
    within: Interval,
    operands: Ints,
    box: Floats,
    least_terms: int,
) -> None:
    """With fewer terms than the least, the box itself says as much."""
    size, n_terms = 0.0, 0
    for at, variable in enumerate(operands):
        size += abs(form[at]) * (abs(box[variable, 0]) + abs(box[variable, 1]))
        n_terms += form[at] != 0
    if n_terms >= least_terms and np.isfinite(size + form[-2] + form[-1]):
        for at in range(len(operands)):
            slopes[at] = sign * form[at]
        sides[0] = within[0] - NOISE * (size + abs(within[0]))
        sides[1] = within[1] + NOISE * (size + abs(within[1]))


@subroutine
def _linearize(tape: Tape, node: int, nodes: Floats, forms: Floats, anchor: float) -> None:
    """Where nothing better is known, a node's form is its interval."""
    code, left, right, form = tape.code[node], tape.left[node], tape.right[node], forms[node]
    _constant(form, interval(nodes, node))
    if code in (ops.LOAD, ops.NUMBER) or nodes[node, 0] == nodes[node, 1]:
        return
    x, y = interval(nodes, left), interval(nodes, right)
    if not max(x[1], -x[0], y[1], -y[0], form[-1], -form[-2]) < 1e100:  # as beside a pole
        return
    if code in (ops.ADD, ops.SUBTRACT):
        _combine(form, 1.0, forms[left], 1.0 if code == ops.ADD else -1.0, forms[right])
    elif code == ops.MULTIPLY:
        _product(form, forms[left], x, forms[right], y)
    elif code == ops.DIVIDE:
        if y[0] > 0 or y[1] < 0:
            _curve(forms[-1], ops.POWER, -1.0, forms[right], y, anchor)
            _product(form, forms[left], x, forms[-1], (1 / y[1], 1 / y[0]))
    elif code in (ops.MINIMUM, ops.MAXIMUM):  # half of the sum, less or plus half of the distance
        _combine(form, 1.0, forms[left], -1.0, forms[right])
        _curve(forms[-1], ops.ABS, 0.0, form, (x[0] - y[1], x[1] - y[0]), anchor)
        _combine(form, 0.5, forms[left], 0.5, forms[right])
        _combine(form, 1.0, form, 0.5 if code == ops.MAXIMUM else -0.5, forms[-1])
    elif code in (ops.ROUND, ops.FLOOR):
        half = 0.5 * 10.0 ** -y[0]
        _constant(form, (-half, half) if code == ops.ROUND else (-1.0, 0.0))
        _combine(form, 1.0, form, 1.0, forms[left])
    elif code != ops.POWER or (y[0] == y[1] and not (y[0] < 0 and x[0] <= 0 <= x[1])):
        _curve(form, code, y[0], forms[left], x, anchor)


@inline
def _constant(form: Floats, values: Interval) -> None:
    for at in range(len(form) - 2):
        form[at] = 0.0
    form[-2], form[-1] = values


@subroutine
def _combine(form: Floats, a: float, first: Floats, b: float, second: Floats) -> None:
    """`a * first + b * second`, which may be written over either."""
    x, y = times((a, a), (first[-2], first[-1])), times((b, b), (second[-2], second[-1]))
    for at in range(len(form) - 2):
        form[at] = a * first[at] + b * second[at]
    form[-2], form[-1] = x
    _shift(form, y, abs(y[0]) + abs(y[1]))


@inline
def _shift(form: Floats, by: Interval, size: float) -> None:
    """`size` is that of the terms which rounding has left its mark on."""
    noise = ROUNDOFF * (size + abs(form[-2]) + abs(form[-1]))
    form[-2] += by[0] - noise
    form[-1] += by[1] + noise


@subroutine
def _product(form: Floats, first: Floats, x: Interval, second: Floats, y: Interval) -> None:
    """The tangent plane at the middle, which is off by at most the product of the half-widths."""
    a, b, error = (x[0] + x[1]) / 2, (y[0] + y[1]) / 2, (x[1] - x[0]) * (y[1] - y[0]) / 4
    _combine(form, b, first, a, second)
    _shift(form, (-a * b - error, -a * b + error), abs(a * b) + error)


@subroutine
def _curve(
    form: Floats, code: int, power: float, operand: Floats, x: Interval, anchor: float
) -> None:
    """With the slope of the secant or, given the row's distance from the middle, of its tangent."""
    a, b = x
    if not np.isnan(anchor):
        point = min(max(operand[0] * anchor + (operand[-2] + operand[-1]) / 2, a), b)
        a, b = max(a, point - 1e-7 * (b - a)), min(b, point + 1e-7 * (b - a))
    rise = apply(code, b, power) - apply(code, a, power)
    slope, touches = rise / (b - a) if a < b else 0.0, 0.0
    if code in (ops.LOG, ops.LOG1P):
        touches = 1 / slope - (code == ops.LOG1P)
    elif code == ops.EXP:
        touches = np.log(slope)
    elif code == ops.POWER:
        touches = abs(slope / power) ** (1 / (power - 1))
    least, most = np.inf, -np.inf
    for candidate in (x[0], x[1], touches, -touches, 0.0):
        point = min(max(candidate, x[0]), x[1]) if candidate == candidate else x[0]
        offset = apply(code, point, power) - slope * point
        least, most = np.minimum(least, offset), np.maximum(most, offset)
    _combine(form, slope, operand, 0.0, operand)
    _shift(form, (least, most), abs(slope) * (abs(x[0]) + abs(x[1])) + abs(least) + abs(most))
