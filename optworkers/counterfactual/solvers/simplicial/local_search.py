"""Good answers without proofs: hill climbing from many starts.

At the cost of the best answer so far, a point climbs by shifting cost from one move to another. It
is offered as an answer when it meets the requirements, and when it can climb no further.
"""

from typing import NamedTuple

import numpy as np

from optworkers._jit.arrays import clear, copy_into, dot
from optworkers._jit.clock import now
from optworkers._jit.decorators import inline, inline_ir, noalloc_kernel
from optworkers._util.arrays import Floats, Ints, Record, new_record
from optworkers.counterfactual.models.packed_network import PackedNetworks
from optworkers.counterfactual.solvers.simplicial.incumbent import (
    Incumbent,
    rank_donors,
    update_incumbent,
)
from optworkers.counterfactual.solvers.simplicial.moves import (
    RowMoves,
    add_move,
    affordable,
    may_begin,
    rank_largest,
    round_down,
    tally,
)
from optworkers.counterfactual.solvers.simplicial.points import NO_MOVE, linearize, score_after

# A transfer is a share of the point's spending, which halves when none helps, down to this. Finer
# shares find a few more answers for each start, and leave time for fewer starts.
LAST_SHARE = 1 / 8
MOST_DONORS, RECIPIENTS = 6, 3


class Climber(NamedTuple):
    amounts: Floats  # of the point that is climbing
    donors: Ints
    recipients: Ints
    starts: Ints  # moves, the most promising at the row itself first
    clock: Ints
    state: Record


def new_climber(n_moves: int) -> Climber:
    state = new_record(share=float, n_starts=int, work=int, random=np.uint64)
    donors, recipients, starts = np.zeros((3, n_moves), np.int64)
    return Climber(np.zeros(n_moves), donors, recipients, starts, np.zeros(2, np.int64), state)


@noalloc_kernel
def search_locally(
    networks: PackedNetworks,
    moves: RowMoves,
    climber: Climber,
    incumbent: Incumbent,
    until: float,
    pause: float,
) -> None:
    """Offer the incumbent's point if it is a candidate. Then climb until this work or time."""
    state, point, best = climber.state, incumbent.point, incumbent.state
    while best.has_candidate or state.work < until:
        cost, evaluations, mends, was_climbing = best.cost, point.state.evaluations, True, False
        if not best.has_candidate:
            copy_into(point.amounts, climber.amounts)
            was_climbing = state.share > 0
            if not was_climbing:
                _restart(networks, moves, climber, incumbent)
            elif not _best_transfer(networks, moves, climber, incumbent):
                state.share = state.share / 2 if state.share > LAST_SHARE else 0.0
            copy_into(climber.amounts, point.amounts)
            mends = was_climbing and state.share == 0
        if mends or not was_climbing or point.state.score >= 0:
            update_incumbent(networks, moves, incumbent, mends)
        if best.cost < cost:
            copy_into(climber.amounts, incumbent.best)
        state.work += 0 if best.has_candidate else point.state.evaluations - evaluations + 1
        best.has_candidate = False
        if now(climber.clock) > pause:
            return


@inline
def _transfer(
    moves: RowMoves, amounts: Floats, spare: float, donor: int, kept: float, recipient: int
) -> tuple[float, float]:
    """The changes of both when the donor offers all but `kept`, and takes back what is left."""
    own = amounts[recipient]
    residual = spare - (0.0 if own > 0 else moves.fee[recipient])
    if donor != NO_MOVE:
        residual += (amounts[donor] - kept) * moves.price[donor] + (kept == 0) * moves.fee[donor]
    received = max(
        round_down(moves, recipient, own + affordable(moves, recipient, residual)) - own, 0
    )
    if donor == NO_MOVE:
        return 0.0, received
    if kept > 0:
        left = affordable(moves, donor, residual - received * moves.price[recipient])
        kept = round_down(moves, donor, min(kept + left, amounts[donor]))
    return kept - amounts[donor], received


@inline_ir
def _best_transfer(
    networks: PackedNetworks, moves: RowMoves, climber: Climber, incumbent: Incumbent
) -> bool:
    """Make the best of the transfers that the slopes suggest. Returns whether one helped."""
    point, merit = incumbent.point, incumbent.merit
    amounts, slopes = point.amounts, point.slopes
    linearize(networks, moves, point)
    best_score = point.state.score + 1e-6 * abs(point.state.score)
    best = (NO_MOVE, 0.0), (NO_MOVE, 0.0)
    cost, slots = tally(moves, amounts)
    spare, spending = incumbent.state.cost - cost, dot(amounts, moves.price)
    n_donors = rank_donors(moves, point, merit, min(MOST_DONORS, len(merit)), climber.donors)
    for rank in range(NO_MOVE, n_donors):  # the first transfer is of the spare budget alone
        donor, kept = NO_MOVE, 0.0
        if rank != NO_MOVE:
            donor = climber.donors[rank]
            offered = (
                min(affordable(moves, donor, spending), moves.room[donor]) * climber.state.share
            )
            kept = round_down(moves, donor, amounts[donor] - max(offered, moves.step[donor]))
        free_slots = slots + (donor != NO_MOVE and kept == 0 and moves.counts[donor])
        for move in range(len(amounts)):
            merit[move] = -np.inf
            if move != donor and (amounts[move] > 0 or may_begin(moves, move, free_slots)):
                given, received = _transfer(moves, amounts, spare, donor, kept, move)
                if received > 0:
                    merit[move] = slopes[donor] * given + slopes[move] * received
        useful = 0.0 if donor == NO_MOVE else -np.inf
        count = rank_largest(merit, useful, min(RECIPIENTS, len(merit)), climber.recipients)
        for choice in range(count + (donor != NO_MOVE)):
            recipient, given, received = NO_MOVE, kept - amounts[donor], 0.0
            if choice < count:
                recipient = climber.recipients[choice]
                given, received = _transfer(moves, amounts, spare, donor, kept, recipient)
            score = score_after(networks, moves, point, (donor, given), (recipient, received))
            if score > best_score:
                best_score, best = score, ((donor, given), (recipient, received))
    for move, change in best:
        if change != 0:
            amounts[move] = round_down(moves, move, amounts[move] + change)
            point.state.score = best_score
    return best[0][1] != 0 or best[1][1] != 0


@inline
def _random(state: Record) -> float:
    """Uniform in [0, 1), from Knuth's linear congruential generator."""
    state.random = state.random * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return (state.random >> np.uint64(11)) / 2.0**53


@inline_ir
def _restart(
    networks: PackedNetworks, moves: RowMoves, climber: Climber, incumbent: Incumbent
) -> None:
    """Each move alone is offered first. Then climbs begin at the row, and after that by turns at
    one move, near the best answer, and at a few random moves.
    """
    state, starts = climber.state, climber.starts
    point, budget = incumbent.point, incumbent.state.cost
    amounts, n_climbs = point.amounts, state.n_starts - len(starts)
    clear(amounts)
    if state.n_starts == 0:
        linearize(networks, moves, point)
        for move in range(len(starts)):
            incumbent.merit[move] = point.slopes[move] / (moves.price[move] + 1e-100)
            starts[move] = move
        rank_largest(incumbent.merit, -np.inf, len(starts), starts)
    state.n_starts, state.share = state.n_starts + 1, 0.0 if n_climbs < 0 else 1.0
    turn, kind = divmod(n_climbs - 1, 3)
    if n_climbs == 0 or len(starts) == 0:
        return
    if n_climbs < 0 or (kind == 0 and turn < len(starts)):
        add_move(moves, amounts, starts[n_climbs if n_climbs < 0 else turn], np.inf, budget)
        return
    count, state.share = 1 if kind == 1 else 2 + int(3 * _random(state)), 0.5
    for _ in range(count):
        move = starts[int(len(starts) * _random(state) ** 2)]
        most = min(affordable(moves, move, budget / count - moves.fee[move]), moves.room[move])
        add_move(moves, amounts, move, most * (0.2 + 0.8 * _random(state)), budget)
    scale = 1 - tally(moves, amounts)[0] / budget
    for move in range(len(amounts) if kind == 1 and incumbent.state.n_found else 0):
        if incumbent.best[move] > 0:
            add_move(moves, amounts, move, scale * incumbent.best[move], budget)
