"""Interval arithmetic over a tape, forwards and backwards (the HC4 contractor).

Forwards it rounds as the formulas themselves do, which is monotone, so a box of one point gets the
very value that the model would see. Backwards it widens each result by `NOISE`.
"""

import numpy as np

from optworkers._jit.decorators import inline, subroutine
from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.problem.moves import multiple_from
from optworkers.counterfactual.solvers.splitting import tape as ops
from optworkers.counterfactual.solvers.splitting.tape import Mode, Tape

Interval = tuple[float, float]

NOISE = 1e-13
TINY = 1e-300  # a smaller result may have underflowed
PASSES = 3
EMPTY, ALL = (np.inf, -np.inf), (-np.inf, np.inf)


@subroutine
def apply(code: int, x: float, second: float) -> float:
    """A function of one value, or of one and a constant."""
    if code == ops.POWER:
        return x**second
    if code == ops.LOG:
        return np.log(x)
    if code == ops.LOG1P:
        return np.log1p(x)
    if code == ops.EXP:
        return np.exp(x)
    if code == ops.ABS:
        return abs(x)
    if code == ops.FLOOR:
        return np.floor(x)
    unit = 10.0 ** abs(second)
    return np.rint(x * unit) / unit if second >= 0 else np.rint(x / unit) * unit


@inline
def _hull(a: float, b: float, c: float, d: float) -> Interval:
    """Of four corners. Zero times infinity counts as zero."""
    a, b = a if a == a else 0.0, b if b == b else 0.0
    c, d = c if c == c else 0.0, d if d == d else 0.0
    return min(a, b, c, d), max(a, b, c, d)


@subroutine
def times(x: Interval, y: Interval) -> Interval:
    return _hull(x[0] * y[0], x[0] * y[1], x[1] * y[0], x[1] * y[1])


@subroutine
def _over(x: Interval, y: Interval) -> Interval:
    if y[0] > 0 or y[1] < 0:
        return _hull(x[0] / y[0], x[0] / y[1], x[1] / y[0], x[1] / y[1])
    if y[0] == y[1]:
        return EMPTY
    return times(x, (1 / y[1] if y[0] == 0 else -np.inf, 1 / y[0] if y[1] == 0 else np.inf))


@inline
def domain_start(code: int, second: Interval) -> float:
    is_root = code == ops.POWER and second[0] == second[1] and second[0] % 1 != 0
    return 0.0 if code == ops.LOG or is_root else -1.0 if code == ops.LOG1P else -np.inf


@subroutine
def _image(code: int, x: Interval, y: Interval) -> tuple[Interval, bool]:
    """The values of an operation where it is defined, and whether it may also be undefined."""
    if code == ops.ADD:
        return (x[0] + y[0], x[1] + y[1]), False
    if code == ops.SUBTRACT:
        return (x[0] - y[1], x[1] - y[0]), False
    if code == ops.MULTIPLY:
        return times(x, y), False
    if code == ops.DIVIDE:
        return _over(x, y), y[0] <= 0 <= y[1]
    if code == ops.MINIMUM:
        return (min(x[0], y[0]), min(x[1], y[1])), False
    if code == ops.MAXIMUM:
        return (max(x[0], y[0]), max(x[1], y[1])), False
    start = domain_start(code, y)
    low, high = max(x[0], start) + 0.0, x[1] + 0.0  # a power of -0.0 may be -inf
    if low > high:
        return EMPTY, True
    if code == ops.POWER and low < 0 and (y[0] < y[1] or y[0] < 0 <= high):
        return ALL, True
    a, b = apply(code, low, y[0]), apply(code, high, y[0])
    if code == ops.POWER and y[0] < y[1]:
        values = _hull(a, b, low ** y[1], high ** y[1])
    else:
        at_turn = apply(code, 0.0, y[0]) if low < 0 < high else a
        values = _hull(a, b, at_turn, at_turn)
    is_finite = -np.inf < values[0] and values[1] < np.inf
    has_none = values[0] == np.inf or values[1] == -np.inf
    return EMPTY if has_none else values, x[0] < start or not is_finite


@subroutine
def _preimages(code: int, z: Interval, x: Interval, y: Interval) -> tuple[Interval, Interval]:
    """Where each operand must be, for the result to be in `z`."""
    if code == ops.ADD:
        return _difference(z, y), _difference(z, x)
    if code == ops.SUBTRACT:
        return _difference(z, (-y[1], -y[0])), _difference(x, z)
    if code == ops.MULTIPLY:
        return _factor(z, y), _factor(z, x)
    if code == ops.DIVIDE:
        return times(z, y), _factor(x, z)
    if code == ops.MINIMUM:
        return (z[0], z[1] if y[0] > z[1] else np.inf), (z[0], z[1] if x[0] > z[1] else np.inf)
    if code == ops.MAXIMUM:
        return (z[0] if y[1] < z[0] else -np.inf, z[1]), (z[0] if x[1] < z[0] else -np.inf, z[1])
    return _inverse(code, _widened(z), x, y), ALL


@inline
def _inverse(code: int, z: Interval, x: Interval, y: Interval) -> Interval:
    if code == ops.LOG:
        return np.exp(z[0]), np.exp(z[1])
    if code == ops.LOG1P:
        return np.expm1(z[0]), np.expm1(z[1])
    if code == ops.EXP:
        return np.log(z[0] if z[0] > TINY else 0.0) - NOISE, np.log(max(z[1], TINY)) + NOISE
    if code == ops.ABS:
        return z[0] if x[0] > -z[0] else -z[1], -z[0] if x[1] < z[0] else z[1]
    if code == ops.FLOOR:
        return np.ceil(z[0]), np.floor(z[1]) + 1
    if code == ops.ROUND:
        unit = 10.0 ** -y[0]
        return (np.ceil(z[0] / unit) - 0.5) * unit, (np.floor(z[1] / unit) + 0.5) * unit
    if y[0] == y[1] != 0 and max(x[0], domain_start(code, y)) >= 0:
        a, b = (z[0] if z[0] > TINY else 0.0) ** (1 / y[0]), max(z[1], TINY) ** (1 / y[0])
        return min(a, b), max(a, b)
    return ALL


@inline
def _difference(x: Interval, y: Interval) -> Interval:
    x, y = _widened(x), _widened(y)
    return x[0] - y[1], x[1] - y[0]


@inline
def _factor(product: Interval, other: Interval) -> Interval:
    return ALL if other[0] <= 0 <= other[1] else _over(product, other)


@inline
def _widened(x: Interval) -> Interval:
    return x[0] - NOISE * abs(x[0]), x[1] + NOISE * abs(x[1])


@inline
def _meet(ends: Floats, at: int, x: Interval) -> bool:
    """An end that is NaN says nothing. False if no value is left."""
    if x[0] > ends[at, 0]:
        ends[at, 0] = x[0]
    if x[1] < ends[at, 1]:
        ends[at, 1] = x[1]
    return ends[at, 0] <= ends[at, 1]


@inline
def interval(ends: Floats, at: int) -> Interval:
    return ends[at, 0], ends[at, 1]


@subroutine
def _evaluate(tape: Tape, formula: int, box: Floats, nodes: Floats) -> tuple[Interval, bool]:
    """Like `_image`, for a whole formula."""
    may_be_undefined = False
    for node in range(tape.first_node[formula], tape.first_node[formula + 1]):
        code, left = tape.code[node], tape.left[node]
        if code == ops.LOAD:
            values = interval(box, tape.operands[tape.first_operand[formula] + left])
        elif code == ops.NUMBER:
            values = interval(tape.number, node)
        else:
            values, has_gap = _image(code, interval(nodes, left), interval(nodes, tape.right[node]))
            may_be_undefined |= has_gap
        if (code == ops.LOAD and np.isnan(values[0])) or not _meet(nodes, node, values):
            return EMPTY, True
    return interval(nodes, tape.first_node[formula + 1] - 1), may_be_undefined


@subroutine
def offsets(tape: Tape, formula: int, own: Floats, drift: float, box: Floats) -> Interval:
    """The derived cell less its formula. That is the row's `drift` until an operand changes."""
    is_fixed = True
    for at in range(tape.first_operand[formula], tape.first_operand[formula + 1]):
        variable = tape.operands[at]
        if not box[variable, 0] <= own[variable] <= box[variable, 1]:
            return 0.0, 0.0
        is_fixed &= box[variable, 0] == box[variable, 1]
    return (drift, drift) if is_fixed else (min(drift, 0.0), max(drift, 0.0))


@subroutine
def _forwards(
    tape: Tape, own: Floats, drifts: Floats, modes: Ints, box: Floats, nodes: Floats
) -> bool:
    for formula, result in enumerate(tape.result):
        if modes[formula] == Mode.HELD:
            continue
        values, may_be_undefined = _evaluate(tape, formula, box, nodes)
        if modes[formula] == Mode.UNDEFINED:
            if not may_be_undefined:
                return False
            continue
        if values[0] > values[1]:
            return False
        least, most = offsets(tape, formula, own, drifts[formula], box)
        if least == most != 0:
            values = own[result], own[result]
        elif least < most:
            values = min(values[0], own[result]), max(values[1], own[result])
        low, high = _widened(interval(box, result))
        if values[0] > high or values[1] < low:
            return False
        for end in range(2):
            box[result, end] = min(max(box[result, end], values[0]), values[1])
    return True


@subroutine
def _backwards(
    tape: Tape, own: Floats, drifts: Floats, modes: Ints, box: Floats, nodes: Floats
) -> bool:
    for formula in range(len(tape.result) - 1, -1, -1):
        least, most = offsets(tape, formula, own, drifts[formula], box)
        if modes[formula] != Mode.FOLLOWS or least == most != 0:
            continue
        last = tape.first_node[formula + 1] - 1
        if not _meet(nodes, last, _difference(interval(box, tape.result[formula]), (least, most))):
            return False
        for node in range(last, tape.first_node[formula] - 1, -1):
            code, left, right = tape.code[node], tape.left[node], tape.right[node]
            z = interval(nodes, node)
            if code == ops.LOAD:
                variable = tape.operands[tape.first_operand[formula] + left]
                if not _meet(box, variable, z):
                    return False
            elif code != ops.NUMBER:
                x, y = _preimages(code, z, interval(nodes, left), interval(nodes, right))
                if not (_meet(nodes, left, _widened(x)) and _meet(nodes, right, _widened(y))):
                    return False
    return True


@subroutine
def _onto_steps(tape: Tape, own: Floats, box: Floats) -> bool:
    """A row's own value needs to be on no step."""
    for variable in range(len(own)):
        numerator, denominator = tape.step_ratios[0, variable], tape.step_ratios[1, variable]
        low, high = interval(box, variable)
        if numerator:
            first = multiple_from(low, numerator, denominator)
            last = -multiple_from(-high, numerator, denominator) + 0.0
            if low <= own[variable] <= high:
                first, last = min(first, own[variable]), max(last, own[variable])
            box[variable, 0], box[variable, 1] = first, last
        if box[variable, 0] > box[variable, 1]:
            return False
    return True


@subroutine
def contract(
    tape: Tape, own: Floats, drifts: Floats, modes: Ints, box: Floats, nodes: Floats
) -> bool:
    """Narrow a (variables, 2) box, and find the interval of each node. False if it is empty."""
    for node in range(len(nodes)):
        nodes[node, 0], nodes[node, 1] = ALL
    for remaining in range(PASSES, -1, -1):
        if not (_onto_steps(tape, own, box) and _forwards(tape, own, drifts, modes, box, nodes)):
            return False
        if remaining and not _backwards(tape, own, drifts, modes, box, nodes):
            return False
    return True
