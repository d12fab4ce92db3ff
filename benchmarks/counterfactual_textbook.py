"""The peer: the textbook MILP of a counterfactual, on general solvers with one thread.

Only the weights come from the product. Each ReLU is two inequalities where that is exact, and
otherwise has a binary with big-M from interval arithmetic. Building the program is not timed.
"""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from scipy import sparse

from benchmarks.counterfactual_jobs import Job
from benchmarks.measure import cpu_timed
from optworkers.counterfactual import load_model

GAP = 1e-4


class Program:
    def __init__(self) -> None:
        self.columns: list[tuple[float, float, float, bool]] = []  # low, high, cost, whole
        self.rows: list[tuple[np.ndarray, np.ndarray, float, float]] = []
        self.changed: list[int] = []  # each mutable feature's binary

    def column(self, low: float, high: float, cost: float = 0, whole: bool = False) -> int:
        self.columns.append((low, high, cost, whole))
        return len(self.columns) - 1

    def row(
        self, columns: Sequence[int], values: Sequence[float], low=-np.inf, high=np.inf
    ) -> None:
        used = np.flatnonzero(values)
        self.rows.append((np.asarray(columns)[used], np.asarray(values, float)[used], low, high))

    def arrays(self) -> tuple:
        columns, values, lows, highs = zip(*self.rows, strict=True)
        starts = np.cumsum([0, *map(len, columns)])
        shape = len(self.rows), len(self.columns)
        matrix = sparse.csr_matrix((np.concatenate(values), np.concatenate(columns), starts), shape)
        return *np.array(self.columns, float).T, matrix, np.array(lows), np.array(highs)


class Outcome(NamedTuple):
    seconds: float
    proved: bool
    values: np.ndarray | None


class Timing(NamedTuple):
    seconds_per_row: float
    costs: np.ndarray  # of each row's first answer; NaN where there is none
    proved: int


def build(job: Job, position: int) -> Program:
    program, row = Program(), job.rows.iloc[[position]]
    inputs = {name: _add_feature(program, job, name, row[name].iloc[0]) for name in job.features}
    if "max_changes" in job.settings["cost"]:
        cap = job.settings["cost"]["max_changes"]
        program.row(program.changed, np.ones(len(program.changed)), high=cap)
    for rule in job.settings.get("constraint", []):
        columns, units = zip(*(inputs[name][0] for name in rule["terms"]), strict=True)
        values = np.multiply(units, list(rule["terms"].values()))
        program.row(columns, values, rule.get("at_least", -np.inf), rule.get("at_most", np.inf))
    (lower,), (upper,) = job.band(row)
    _add_network(program, job, [pair for pairs in inputs.values() for pair in pairs], lower, upper)
    return program


def _add_feature(program: Program, job: Job, name: str, value) -> list[tuple[int, float]]:
    """The column of each model input that the feature fills, and the unit that it is in."""
    keys = job.features[name]
    if keys.get("immutable"):
        values = np.equal(keys["levels"], value) * 1.0 if "levels" in keys else [value]
        return [(program.column(fixed, fixed), 1.0) for fixed in values]
    if "levels" in keys:
        levels = [program.column(0, 1, whole=True) for _ in keys["levels"]]
        program.changed.append(program.column(0, 1, keys["price"] + job.sparsity, True))
        program.row(levels, np.ones(len(levels)), 1, 1)
        program.row([levels[keys["levels"].index(value)], program.changed[-1]], [1, 1], 1, 1)
        return [(level, 1.0) for level in levels]
    whole, span = keys.get("integer", False), keys["max"] - keys["min"]
    unit = 1.0 if whole else span
    moved = program.column(keys["min"] / unit, keys["max"] / unit, whole=whole)
    up, down = (
        program.column(0, 0 if keys.get("direction") == other else np.inf, keys["price"] * unit)
        for other in ("down", "up")
    )
    program.changed.append(program.column(0, 1, job.sparsity, True))
    program.row([moved, up, down], [1, -1, 1], value / unit, value / unit)
    for part in (up, down):
        program.row([part, program.changed[-1]], [1, -span / unit], high=0)
    return [(moved, unit)]


def _add_network(program: Program, job: Job, inputs: list, lower: float, upper: float) -> None:
    network = _network(job.model)
    needs_binaries = np.isfinite(lower) or not network.is_convex
    columns, units = map(list, zip(*inputs, strict=True))
    for weights, bias in network.hidden:
        read, weights = columns.copy(), weights * units
        ends = weights[:, :, None] * np.array([program.columns[column][:2] for column in read])
        lows, highs = bias + ends.min(axis=2).sum(axis=1), bias + ends.max(axis=2).sum(axis=1)
        for values, offset, low, high in zip(weights, bias, lows, highs, strict=True):
            output = program.column(0, max(high, 0))
            program.row([*read, output], [*-values, 1], low=offset)
            if needs_binaries and high > 0:
                is_on = program.column(low >= 0, 1, whole=True)
                program.row([*read, output, is_on], [*-values, 1, -low], high=offset - low)
                program.row([output, is_on], [1, -high], high=0)
            columns.append(output)
            units.append(1.0)
    (values,), (offset,) = network.output
    program.row(columns, values * units, lower - offset, upper - offset)


@cache
def _network(path):
    return load_model(path).network


def on_highs(program: Program, limit: float) -> Outcome:
    import highspy

    low, high, cost, whole, matrix, row_low, row_high = program.arrays()
    solver, every = highspy.Highs(), np.arange(len(low), dtype=np.int32)
    options = {"output_flag": False, "threads": 1, "time_limit": float(limit), "mip_rel_gap": GAP}
    for name, value in options.items():
        solver.setOptionValue(name, value)
    solver.addVars(len(low), low, high)
    solver.changeColsCost(len(low), every, cost)
    solver.changeColsIntegrality(len(low), every, whole.astype(np.uint8))
    starts = matrix.indptr[:-1]
    solver.addRows(len(starts), row_low, row_high, matrix.nnz, starts, matrix.indices, matrix.data)
    seconds, _ = cpu_timed(solver.run)
    status = highspy.HighsModelStatus
    proved = solver.getModelStatus() in (status.kOptimal, status.kInfeasible)
    found = solver.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
    return Outcome(seconds, proved, np.array(solver.getSolution().col_value) if found else None)


def on_gurobi(program: Program, limit: float) -> Outcome:
    import gurobipy

    low, high, cost, whole, matrix, row_low, row_high = program.arrays()
    options = {"OutputFlag": 0, "Threads": 1, "TimeLimit": limit, "MIPGap": GAP}
    with gurobipy.Env(params=options) as environment, gurobipy.Model(env=environment) as model:
        columns = model.addMVar(len(low), low, high, cost, np.where(whole, "I", "C"))
        is_equal = row_low == row_high
        for sense, sides, chosen in (
            ("=", row_low, is_equal),
            (">", row_low, np.isfinite(row_low) & ~is_equal),
            ("<", row_high, np.isfinite(row_high) & ~is_equal),
        ):
            model.addMConstr(matrix[chosen], columns, sense, sides[chosen])
        model.update()
        seconds, _ = cpu_timed(model.optimize)
        proved = model.Status != gurobipy.GRB.TIME_LIMIT
        return Outcome(seconds, proved, columns.X if model.SolCount else None)


def on_scip(program: Program, limit: float) -> Outcome:
    import pyscipopt

    model = pyscipopt.Model()
    model.hideOutput()
    model.setParams({"limits/time": limit, "limits/gap": GAP})
    columns = [
        model.addVar(lb=float(low), ub=float(high), obj=cost, vtype="I" if whole else "C")
        for low, high, cost, whole in program.columns
    ]
    for used, values, low, high in program.rows:
        total = pyscipopt.quicksum(v * columns[c] for c, v in zip(used, values, strict=True))
        model.addCons(pyscipopt.ExprCons(total, max(low, -1e20), min(high, 1e20)))
    seconds, _ = cpu_timed(model.optimize)
    values = np.array([model.getVal(column) for column in columns]) if model.getNSols() else None
    return Outcome(seconds, model.getStatus() != "timelimit", values)


SOLVERS = {"HiGHS": on_highs, "Gurobi": on_gurobi, "SCIP": on_scip}
PACKAGES = {"HiGHS": "highspy", "Gurobi": "gurobipy", "SCIP": "pyscipopt"}


def is_installed(solver: str) -> bool:
    return find_spec(PACKAGES[solver]) is not None


def time_peer(job: Job, n_rows: int, solver: str = "HiGHS", limit: float = 20.0) -> Timing:
    """Solve the first rows. Each alternative is one more solve, without the last one's changes."""
    seconds, costs, proved = 0.0, np.full(n_rows, np.nan), 0
    for position in range(n_rows):
        program = build(job, position)
        for rank in range(job.settings.get("solver", {}).get("alternatives", 1)):
            outcome = SOLVERS[solver](program, limit)
            seconds, proved = seconds + outcome.seconds, proved + (outcome.proved and rank == 0)
            if outcome.values is None:
                break
            if rank == 0:
                costs[position] = outcome.values @ [column[2] for column in program.columns]
            used = [column for column in program.changed if outcome.values[column] > 0.5]
            program.row(used, np.ones(len(used)), high=len(used) - 1)
    return Timing(seconds / n_rows, costs, proved)


def excess_cost(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The most that our answer costs over the peer's, on the rows that the peer answered."""
    answered = ~np.isnan(theirs)
    if np.isnan(ours[answered]).any():
        return "A ROW IS MISSED"
    if not answered.any():
        return "no peer answer"
    return f"{np.max((ours[answered] + 1e-9) / (theirs[answered] + 1e-9) - 1):+.3%}"
