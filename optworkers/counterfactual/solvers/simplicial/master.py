"""The master problem: a node's best convex combination, given a linear bound on each slack.

This linear program maximizes the least slack of the networks, within the linear constraints and the
budget. A new move takes a slot, for the least fee of any move, and pays the rest of its own fee as
a surcharge. Any non-negative multipliers give a valid bound by Lagrangian duality; the program's
duals only make it tight.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import add_scaled, clear, dot
from optworkers._jit.decorators import inline, inline_ir, subroutine
from optworkers._util.arrays import Flags, Floats, Ints, Record, new_record
from optworkers.counterfactual.solvers.primal_simplex import (
    NO_ROW,
    Dictionary,
    add_column,
    add_row,
    maximize,
    new_dictionary,
    reset,
)
from optworkers.counterfactual.solvers.simplicial.moves import RowMoves

# Constraints, and the rule of one move a feature, become rows only when a master breaks them.
MOST_LATE_ROWS = 192
OVERUSE = 1.01  # of one feature by its moves together, beyond which it gets a row
SLOTS, LEAST_SLACK, FIRST_MOVE = range(3)  # columns


class Master(NamedTuple):
    """Arrays are by move or by requirement. Amounts count from the node's lower limits."""

    room: Floats
    is_new: Flags
    slacks: Floats  # each requirement's bound where all amounts are 0 ...
    gains: Floats  # ... and what a unit of each move adds to it
    amounts: Floats  # the solution
    multipliers: Floats  # of the requirements
    gain: Floats  # of a unit of each move, over all requirements at their multipliers
    reduced_gain: Floats  # of a move's whole room, less the budget and the slot that it uses
    rival: Floats  # the best such gain among the other moves of its feature, or 0
    open_moves: Ints  # those with room, in order
    rows: Ints  # of the requirements
    program: Dictionary
    terms: Record  # the limits, and the multipliers of the budget and of the slots


def new_master(n_moves: int, n_requirements: int, n_networks: int) -> Master:
    room, amounts, gain, reduced_gain, rival = np.zeros((5, n_moves))
    return Master(
        room=room,
        is_new=np.zeros(n_moves, bool),
        slacks=np.zeros(n_requirements),
        gains=np.zeros((n_requirements, n_moves)),
        amounts=amounts,
        multipliers=np.zeros(n_requirements),
        gain=gain,
        reduced_gain=reduced_gain,
        rival=rival,
        open_moves=np.zeros(n_moves, np.int64),
        rows=np.zeros(n_requirements, np.int64),
        program=new_dictionary(2 + n_networks + MOST_LATE_ROWS, FIRST_MOVE + n_moves),
        terms=new_record(
            n_open=int, budget=float, fewest=int, most=int, budget_price=float, slot_price=float
        ),
    )


@subroutine
def solve_master(moves: RowMoves, master: Master, n_networks: int, n_requirements: int) -> float:
    """Set the multipliers of the leading requirements, and bound their weighted slack."""
    program, terms = master.program, master.terms
    reset(program)
    add_column(program, terms.fewest, terms.fewest, terms.most, 0.0)
    add_column(program, -np.inf, 0.0, np.inf, 1.0)
    for _ in range(terms.n_open):
        add_column(program, 0.0, 0.0, 1.0, 0.0)  # a share of the move's room
    budget_row, slot_row = _add_limits(moves, master)
    slack_unit = _slack_unit(moves, master, n_networks)
    for at in range(n_requirements):
        master.rows[at] = NO_ROW
        if at < n_networks:
            _add_requirement(master, at, slack_unit * moves.requirements[at].unit)
    while True:
        is_feasible, n_rows = maximize(program), program.size.rows
        clear(master.amounts)
        for position in range(terms.n_open):
            move, share = master.open_moves[position], program.value[FIRST_MOVE + position]
            master.amounts[move] = master.room[move] * min(max(share, 0.0), 1.0)
        if is_feasible:
            _add_broken_rows(moves, master, n_requirements)
        if program.size.rows == n_rows:
            break

    weight = 0.0
    for at in range(n_networks):
        weight += program.duals[master.rows[at]]
    scale = 1 / weight if weight > 0 else 1.0
    for at in range(n_requirements):
        row = master.rows[at]
        master.multipliers[at] = 0.0 if row == NO_ROW else scale * program.duals[row]
    terms.budget_price = 0.0 if budget_row == NO_ROW else scale * program.duals[budget_row]
    terms.slot_price = scale * program.duals[slot_row]
    return _lagrangian(moves, master, n_requirements)


@inline_ir
def _add_limits(moves: RowMoves, master: Master) -> tuple[int, int]:
    """The rows of the budget, if there is one, and of the slots."""
    program, terms = master.program, master.terms
    coefficients = program.coefficients
    coefficients[SLOTS], coefficients[LEAST_SLACK] = -moves.slot_fee, 0.0
    for position in range(terms.n_open):
        move = master.open_moves[position]
        cost = moves.price[move] * master.room[move] + surcharge(moves, master, move)
        coefficients[FIRST_MOVE + position] = -cost
    budget_row = add_row(program, terms.budget) if terms.budget < np.inf else NO_ROW
    coefficients[SLOTS] = 1.0
    for position in range(terms.n_open):
        move = master.open_moves[position]
        coefficients[FIRST_MOVE + position] = -1.0 * takes_slot(moves, master, move)
    return budget_row, add_row(program, 0.0)


@inline_ir
def _slack_unit(moves: RowMoves, master: Master, n_networks: int) -> float:
    """The most that one move changes a network's slack, which scales the objective."""
    largest = 0.0
    for at in range(n_networks):
        own = 0.0
        for move in range(len(master.room)):
            own = max(own, abs(master.gains[at, move]) * master.room[move])
        largest = max(largest, (own or abs(master.slacks[at])) / moves.requirements[at].unit)
    return largest or 1.0


@inline
def _add_requirement(master: Master, at: int, slack_unit: float) -> None:
    coefficients = master.program.coefficients
    coefficients[SLOTS], coefficients[LEAST_SLACK] = 0.0, -slack_unit
    for position in range(master.terms.n_open):
        move = master.open_moves[position]
        coefficients[FIRST_MOVE + position] = master.gains[at, move] * master.room[move]
    master.rows[at] = add_row(master.program, master.slacks[at])


@inline_ir
def _add_broken_rows(moves: RowMoves, master: Master, n_requirements: int) -> None:
    program, n_open = master.program, master.terms.n_open
    for at in range(n_requirements):
        is_missing = master.rows[at] == NO_ROW
        if is_missing and master.slacks[at] + dot(master.gains[at], master.amounts) < 0:
            _add_requirement(master, at, 0.0)
    first, use = 0, 0.0
    for last in range(n_open):
        use += program.value[FIRST_MOVE + last]
        if _ends_a_feature(moves, master, last):
            if use > OVERUSE:
                clear(program.coefficients)
                for position in range(first, last + 1):
                    program.coefficients[FIRST_MOVE + position] = -1.0
                add_row(program, 1.0)
            first, use = last + 1, 0.0


@inline
def _ends_a_feature(moves: RowMoves, master: Master, position: int) -> bool:
    if position + 1 == master.terms.n_open:
        return True
    open_moves = master.open_moves
    return moves.feature[open_moves[position]] != moves.feature[open_moves[position + 1]]


@inline_ir
def _lagrangian(moves: RowMoves, master: Master, n_requirements: int) -> float:
    """With all limits priced, each feature makes its best move in full, or none."""
    terms, bound = master.terms, value_of_limits(moves, master)
    clear(master.gain)
    for at in range(n_requirements):
        if master.multipliers[at] != 0:
            bound += master.multipliers[at] * master.slacks[at]
            add_scaled(master.gain, master.gains[at], master.multipliers[at])
    first, best, second = 0, 0.0, 0.0
    for last in range(terms.n_open):
        move = master.open_moves[last]
        reduced_gain = master.room[move] * net_gain(moves, master, move)
        reduced_gain -= entry_charge(moves, master, move)
        master.reduced_gain[move] = reduced_gain
        bound += 0.0 * reduced_gain  # an overflow must not pass for a move that gains nothing
        best, second = max(best, reduced_gain), max(second, min(best, reduced_gain))
        if _ends_a_feature(moves, master, last):
            for position in range(first, last + 1):
                move = master.open_moves[position]
                master.rival[move] = second if master.reduced_gain[move] == best else best
            bound += best
            first, best, second = last + 1, 0.0, 0.0
    return bound


@inline
def value_of_limits(moves: RowMoves, master: Master) -> float:
    """Of the budget and the slots, at their multipliers."""
    terms = master.terms
    per_slot = terms.slot_price - terms.budget_price * moves.slot_fee
    of_budget = terms.budget_price * terms.budget if terms.budget_price > 0 else 0.0
    return of_budget + per_slot * (terms.most if per_slot > 0 else terms.fewest)


@inline
def takes_slot(moves: RowMoves, master: Master, move: int) -> bool:
    return master.is_new[move] & moves.counts[move]


@inline
def surcharge(moves: RowMoves, master: Master, move: int) -> float:
    return master.is_new[move] * (moves.fee[move] - moves.slot_fee * moves.counts[move])


@inline
def entry_charge(moves: RowMoves, master: Master, move: int) -> float:
    """What any amount of a move uses of the slots and of the budget, at their multipliers."""
    of_slot = master.terms.slot_price * takes_slot(moves, master, move)
    return of_slot + master.terms.budget_price * surcharge(moves, master, move)


@inline
def net_gain(moves: RowMoves, master: Master, move: int) -> float:
    """Of a unit of a move, less the budget that it uses."""
    return master.gain[move] - master.terms.budget_price * moves.price[move]
