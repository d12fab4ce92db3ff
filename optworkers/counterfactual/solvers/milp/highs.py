"""Solves a well-conditioned program with HiGHS's own branch and cut."""

import time
from copy import deepcopy

import highspy
import numpy as np
from highspy import HighsModelStatus

from optworkers._util.arrays import Floats
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.milp.program import Outcome, Program

MIP_TOLERANCE = 1e-7
LP_TOLERANCE = 1e-10  # the least that HiGHS accepts
# Beside scaled coefficients near its tolerance, HiGHS's presolve has cut off the optimum.
TINY_COEFFICIENT = 100 * MIP_TOLERANCE
CHECK_SECONDS = 0.05  # the run that checks a proof may take this much longer than the proof did
STOPS = {
    HighsModelStatus.kOptimal: Stop.FINISHED,
    HighsModelStatus.kInfeasible: Stop.FINISHED,
    HighsModelStatus.kObjectiveBound: Stop.FINISHED,
    HighsModelStatus.kTimeLimit: Stop.TIME_LIMIT,
}


def branch_and_cut(program: Program, cutoff: float, gap: float, seconds: float) -> Outcome:
    """Where its proof is in doubt, a run without presolve tries to beat the bound."""
    began = time.monotonic()
    outcome = _run(program, cutoff, gap, seconds, presolve="on")
    taken, bound = time.monotonic() - began, min(outcome.lower_bound, cutoff)
    if outcome.stop != Stop.FINISHED or bound == 0 or taken >= seconds:
        return outcome
    matters = program.is_for_proof or bound == np.inf  # or the only answer may have been lost
    if not (matters and _has_tiny_coefficient(program)):
        return outcome
    seconds = min(seconds - taken, taken + CHECK_SECONDS)
    cheaper = _run(program, bound, gap, seconds, presolve="off").values
    if cheaper is not None and program.costs @ cheaper < bound:
        return Outcome(cheaper, 0.0, Stop.NUMERICAL)  # the bound was false, so nothing is proved
    return outcome


def _has_tiny_coefficient(program: Program) -> bool:
    rows, columns, values = program.entries
    sizes = abs(values * program.units[columns] / program.row_scale[rows])
    return bool(np.any((sizes > 0) & (sizes < TINY_COEFFICIENT)))


def _run(program: Program, cutoff: float, gap: float, seconds: float, presolve: str) -> Outcome:
    with_big_m = deepcopy(program)
    with_big_m.add_big_m_rows(np.inf)
    units = program.units
    cost_unit = min(cutoff, (program.costs * units).max(initial=0)) or 1.0
    solver = load(with_big_m, units, with_big_m.row_scale, cost_unit)
    columns = np.arange(len(units), dtype=np.int32)
    solver.changeColsIntegrality(len(columns), columns, program.whole.astype(np.uint8))
    solver.setOptionValue("presolve", presolve)
    solver.setOptionValue("time_limit", float(seconds))
    solver.setOptionValue("objective_bound", float(cutoff / cost_unit))
    solver.setOptionValue("mip_rel_gap", gap)
    solver.setOptionValue("mip_abs_gap", 0.0)
    solver.setOptionValue("mip_feasibility_tolerance", MIP_TOLERANCE)
    solver.run()
    status = solver.getModelStatus()
    if (stop := STOPS.get(status, Stop.NUMERICAL)) == Stop.NUMERICAL:
        return Outcome(None, 0.0, stop)
    if status in (HighsModelStatus.kInfeasible, HighsModelStatus.kObjectiveBound):
        return Outcome(None, np.inf, stop)
    bound = max(solver.getInfo().mip_dual_bound - 2 * MIP_TOLERANCE, 0) * cost_unit
    values = _values(solver)
    return Outcome(None if values is None else _polish(program, values), bound, stop)


def load(program: Program, units: Floats, row_scale: Floats, cost_unit: float) -> highspy.Highs:
    """The program's relaxation, with each column, each row and the cost in a unit of its own."""
    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", 1)
    solver.setOptionValue("small_matrix_value", 1e-12)
    solver.setOptionValue("large_matrix_value", np.inf)  # or it would leave out all rows
    solver.addVars(len(units), np.zeros(len(units)), program.upper / units)
    every = np.arange(len(units), dtype=np.int32)
    solver.changeColsCost(len(units), every, program.costs * units / cost_unit)
    rows, columns, values = program.entries
    order, n_rows = np.argsort(rows, kind="stable"), len(row_scale)
    starts = np.searchsorted(rows[order], np.arange(n_rows)).astype(np.int32)
    values = (values * units[columns] / row_scale[rows])[order]
    ends = program.row_lower / row_scale, program.row_upper / row_scale
    solver.addRows(n_rows, *ends, len(order), starts, columns[order].astype(np.int32), values)
    return solver


def _polish(program: Program, values: Floats) -> Floats | None:
    """Fix the whole columns at these values, and find the others to full precision."""
    units = program.units
    lower = np.where(program.whole, np.rint(values), 0)
    upper = np.where(program.whole, lower, program.upper / units)
    program.settle_switches(lower, upper)
    cost_unit = (program.costs * units)[~program.whole].max(initial=0) or 1.0
    solver = load(program, units, program.row_scale, cost_unit)
    solver.changeColsBounds(len(units), np.arange(len(units), dtype=np.int32), lower, upper)
    solver.setOptionValue("primal_feasibility_tolerance", LP_TOLERANCE)
    solver.run()
    polished = _values(solver)
    return (
        None if polished is None or (lower > upper).any() else polished.clip(lower, upper) * units
    )


def _values(solver: highspy.Highs) -> Floats | None:
    is_feasible = solver.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
    return np.array(solver.getSolution().col_value) if is_feasible else None
