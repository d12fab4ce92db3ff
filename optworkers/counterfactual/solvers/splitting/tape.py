"""The formulas of an action space as flat arrays, for the kernels that bound them.

A *variable* is a feature that is derived, or that a formula reads. Boxes hold only those.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.problem import ActionSpace
from optworkers.counterfactual.problem.formula import Formula

LOAD, NUMBER, ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM = range(8)
POWER, LOG, LOG1P, EXP, ABS, ROUND, FLOOR = range(8, 15)  # `POWER` and `ROUND` have a second value
CODES = {
    **{"column": LOAD, "number": NUMBER, "+": ADD, "-": SUBTRACT, "*": MULTIPLY, "/": DIVIDE},
    **{"min": MINIMUM, "max": MAXIMUM, "**": POWER, "log": LOG, "log1p": LOG1P, "exp": EXP},
    **{"abs": ABS, "round": ROUND, "floor": FLOOR},
}


class Mode(IntEnum):
    """How a derived column stands to its formula, throughout a box."""

    FOLLOWS = 0
    HELD = 1  # at the row's own cell, whatever the operands do
    UNDEFINED = 2  # as it is at the row, which therefore keeps its own cell


class Tape(NamedTuple):
    """Each node comes after its operands, and each formula after those that it reads."""

    code: Ints
    left: Ints  # of a `LOAD`: its place among the operands of its formula
    right: Ints  # the same as `left` where there is one operand
    number: Floats  # (nodes, 2): the ends of a `NUMBER`
    # These have an entry for each formula, and the first three one more for the end.
    first_node: Ints
    first_operand: Ints
    first_cut: Ints  # see `Cuts`; a formula of several operands has two more for each quotient
    result: Ints  # its variable
    operands: Ints  # the variables of all formulas
    step_ratios: Floats  # of each variable; 0 as the numerator if it has no steps


def variables_of(space: ActionSpace) -> Ints:
    derived = space.derived
    return np.unique([each for at in derived.formulas for each in (at, *derived.operands(at))])


def record(space: ActionSpace) -> Tape:
    variables, derived = variables_of(space), space.derived
    nodes: list[tuple[int, int, int, tuple[float, float]]] = []

    def add(formula: Formula, names: tuple[str, ...]) -> int:
        if formula.operation == "negative":
            return add(formula.operands[0].then("*", -1), names)
        if formula.operation == "sqrt":
            return add(formula.operands[0].then("**", 0.5), names)
        places = [add(operand, names) for operand in formula.operands]
        places = places or [names.index(formula.name) if formula.name else 0]
        if formula.doubt:  # a bound must hold whichever way a tie goes
            nodes.append((NUMBER, 0, 0, (1 - formula.doubt, 1 + formula.doubt)))
            nodes.append((MULTIPLY, places[0], len(nodes) - 1, (0.0, 0.0)))
            places[0] = len(nodes) - 1
        nodes.append((CODES[formula.operation], places[0], places[-1], (formula.value,) * 2))
        return len(nodes) - 1

    ends = [add(formula, formula.names) + 1 for formula in derived.formulas.values()]
    operands = [derived.operands(at) for at in derived.formulas]
    n_cuts = list(map(_n_cuts, derived.formulas.values()))
    code, left, right, number = map(np.array, zip(*nodes, strict=True))
    is_stepped = (space.steps > 0) & ~space.is_derived
    return Tape(
        code,
        left,
        right,
        number,
        first_node=np.array([0, *ends]),
        first_operand=np.cumsum([0, *map(len, operands)]),
        first_cut=np.cumsum([0, *n_cuts]),
        result=variables.searchsorted(list(derived.formulas)),
        operands=variables.searchsorted(np.concatenate(operands)),
        step_ratios=np.ascontiguousarray((space.step_ratios * is_stepped)[:, variables]),
    )


def _n_cuts(formula: Formula) -> int:
    divisors = [part.operands[1] for part in formula.parts() if part.operation == "/"]
    return 2 if len(formula.names) == 1 else 1 + 2 * sum(bool(each.names) for each in divisors)
