"""Chooses each pass of a row's search, and the ceiling on cost under which it runs.

A small budget leaves few leaves and tight bounds, so proofs run under a rising ceiling: one that
finds nothing proves a lower bound, and the first that finds an answer goes on to prove it. That
leaves a hard row without an answer until the end, so such a row also gets two short kinds of pass.
A probe dives under a generous ceiling, greedily until it has an answer. A polish then solves for
just the features which that answer changes.
"""

import numpy as np

from optworkers._jit.decorators import inline
from optworkers._util.arrays import Record
from optworkers.counterfactual.solvers import ceilings

PROOF, PROBE, POLISH = range(3)

# benchmarks/counterfactual_trees.py set these. A ceiling that rises slowly repeats work, and one
# that rises fast overshoots the answer's cost. It speeds up while the work grows only slowly.
USUAL_GROWTH, FASTEST_GROWTH, WORK_FACTOR = 0.25, 0.5, 1.6
# Probes and polishes get this share of a hard row's work, and each at least enough for a few dives.
PROBE_SHARE, LEAST_PROBE_NODES = 0.1, 200
PROBE_GROWTH = 2.5  # of the ceiling, until there is an answer; a higher one lists more leaves

next_rise = inline(ceilings.next_rise)


@inline
def plan_pass(status: Record) -> None:
    work = status.work - status.work_before
    if status.kind != PROOF:
        status.probe_work += work
    else:
        factor = work / status.last_proof_work if status.last_proof_work else np.inf
        status.growth = next_rise(status.growth, factor, WORK_FACTOR, USUAL_GROWTH, FASTEST_GROWTH)
        if work and status.nodes - status.nodes_before <= 1:
            status.growth = FASTEST_GROWTH
        status.last_proof_work = work

    ceiling = max(status.lower_bound * (1 + status.growth), status.first_ceiling)
    kind, has_answer = PROOF, status.best_cost < np.inf
    if _wants_answer(status) and not has_answer:
        kind = PROBE
        ceiling = status.probe_ceiling = PROBE_GROWTH * max(status.probe_ceiling, ceiling)
    elif status.kind == PROBE:
        if status.best_cost < status.cost_before:
            kind, ceiling = POLISH, np.inf
    elif _wants_answer(status) and status.probe_work < PROBE_SHARE * status.work:
        kind, ceiling = PROBE, (status.lower_bound + status.best_cost) / 2
    if not 0 < ceiling <= status.dearest:
        ceiling = np.inf
    status.kind, status.cutoff = kind, min(ceiling, status.best_cost * (1 - status.gap))
    status.work_before, status.nodes_before = status.work, status.nodes
    status.cost_before = status.best_cost


@inline
def should_give_up(status: Record) -> bool:
    """Whether to leave the pass unfinished. One without a ceiling runs until it has an answer."""
    if status.cutoff == np.inf:
        return False
    if status.kind == PROOF:
        return _wants_answer(status) and status.best_cost == np.inf
    return _has_dived(status) and status.work > (1 + PROBE_SHARE) * status.work_before


@inline
def choose_method(status: Record) -> None:
    """For the next node."""
    is_short_pass = status.kind != PROOF and status.cutoff < np.inf
    status.is_hard = status.nodes >= status.hard_nodes and not is_short_pass
    status.is_greedy = (
        status.kind == PROBE and status.best_cost == np.inf and not _has_dived(status)
    )


@inline
def _has_dived(status: Record) -> bool:
    """The nodes on the way down do not count, as a first answer may lie deep."""
    return status.nodes - status.nodes_before - status.depth > LEAST_PROBE_NODES


@inline
def _wants_answer(status: Record) -> bool:
    return status.nodes >= status.hard_nodes or status.is_late
