"""Merges two attempts at one row, so that trying again never makes it worse."""

from typing import Any

import pyarrow as pa

from optworkers.counterfactual.batch.messages import cut_short, unproved
from optworkers.counterfactual.problem.solution import Stop
from optworkers.engine.protocol import FINISHED
from optworkers.errors import ERROR
from optworkers.io.tables import python_rows

Record = dict[str, Any]

SETTLED = ("optimal", "satisfied", "infeasible")
COST_DIGITS = 9  # costs that agree to this many digits are the same cost


def better_of(old: pa.Table, new: pa.Table, gap: float, alternatives: int) -> pa.Table:
    """The better attempt's records, with the higher of both lower bounds on the best answer."""
    attempts = [(python_rows(attempt), attempt) for attempt in (new, old)]
    (best, *_), kept = max(attempts, key=lambda attempt: _merit(attempt[0]))
    bounds = [records[0]["lower_bound"] for records, _ in attempts]
    if best["status"] not in ("feasible", "unknown") or bounds == [None, None]:
        return kept
    updates = _with_bound(best, max(bound or 0.0 for bound in bounds), gap, alternatives > 1)
    for name, value in updates.items():
        field = kept.schema.field(name)
        column = pa.array([value, *kept[name].to_pylist()[1:]], field.type)
        kept = kept.set_column(kept.schema.get_field_index(name), field, column)
    return kept


def _merit(records: list[Record]) -> tuple[Any, ...]:
    """Orders attempts by their proofs, then by their answers, then by whether they finished."""
    costs = [float(f"{r['cost']:.{COST_DIGITS}g}") for r in records if r["cost"] is not None]
    statuses = [record["status"] for record in records]
    return (
        max(sum(status in SETTLED for status in statuses), 1),  # one proof can be carried over
        [-cost for cost in costs],
        statuses[-1] in SETTLED,
        records[-1]["stop"] == FINISHED,
        statuses[0] != ERROR,
    )


def _with_bound(record: Record, lower_bound: float, gap: float, wants_more: bool) -> Record:
    if (cost := record["cost"]) is None:
        return {"lower_bound": lower_bound}
    lower_bound, stop = min(lower_bound, cost), Stop[record["stop"].upper()]
    if cost - lower_bound > gap * cost:
        return {"lower_bound": lower_bound, "message": unproved(cost, lower_bound, stop)}
    ending = {"message": cut_short(stop)} if wants_more else {"message": None, "stop": FINISHED}
    return {"lower_bound": lower_bound, "status": "optimal"} | ending
