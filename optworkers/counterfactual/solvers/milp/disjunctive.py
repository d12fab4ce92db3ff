"""Branch and bound for a program whose big Ms are past HiGHS's tolerances.

Switches are enforced by branching on bounds, so no vast coefficient enters a relaxation. HiGHS only
proposes multipliers: each bound, and each proof of infeasibility, is a Lagrangian recomputed here
from the program's own numbers.
"""

import heapq
import time
from itertools import count

import numpy as np
from highspy import HighsModelStatus

from optworkers._util.arrays import Flags, Floats
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.milp.highs import LP_TOLERANCE, load
from optworkers.counterfactual.solvers.milp.program import Outcome, Program

LARGEST_BIG_M = 1e4  # up to here a switch is also a row, which tightens the relaxation
# A reduced cost this small beside its terms is zero: as if a weight were changed in its 11th digit.
NOISE = 1e-11
WHOLE_TOLERANCE = 1e-9
WIDEST_COST_RATIO = 1e12
NARROWEST_SPLIT = 1e3  # a column with a shorter range is not what spoils a bound
DUAL, PRIMAL = 1, 4  # HiGHS's simplex methods; the dual gives up where costs differ vastly


def branch_and_bound(program: Program, cutoff: float, gap: float, seconds: float) -> Outcome:
    is_choice = _only_chooses(program)
    deadline, relaxation = time.monotonic() + seconds, NodeProgram(program)
    best, doubtful_bound, newest_first = None, np.inf, count(0, -1)
    nodes = [(0.0, 0, np.zeros_like(program.upper), program.upper)]
    while nodes and nodes[0][0] < cutoff and (left := deadline - time.monotonic()) > 0:
        inherited, _, lower, upper = heapq.heappop(nodes)
        values, bound = relaxation.solve(lower, upper, left)
        if (bound := max(bound, inherited)) >= cutoff:
            continue
        split = None if values is None else _violated(program, is_choice, values, lower < upper)
        if values is not None and split is None:
            values[program.whole] = np.rint(values[program.whole])
            if (cost := float(program.costs @ values)) < cutoff:
                best, cutoff = values, (1 - gap) * cost
            if bound >= cutoff:
                continue
        if (split := split or _narrowing_split(program, lower, upper)) is None:
            doubtful_bound = min(doubtful_bound, bound)
            continue
        for child in _children(program, lower, upper, *split):
            heapq.heappush(nodes, (bound, next(newest_first), *child))
    open_bound = nodes[0][0] if nodes else np.inf
    bound = min(open_bound, doubtful_bound, cutoff)
    stop = Stop.FINISHED if bound >= cutoff else Stop.NUMERICAL
    return Outcome(best, bound, Stop.TIME_LIMIT if bound < cutoff and left <= 0 else stop)


class NodeProgram:
    """The linear program of each node, warm from the last."""

    def __init__(self, program: Program) -> None:
        program.add_big_m_rows(LARGEST_BIG_M)
        self._program, self._entries = program, program.entries
        # HiGHS takes a tiny cost for none, which over a vast range it is not.
        costs = program.costs[program.costs > 0]
        self._cost_unit = max(costs.min(), costs.max() / WIDEST_COST_RATIO) if len(costs) else 1.0
        self._every = np.arange(len(program.upper), dtype=np.int32)
        ones = np.ones_like(program.upper), np.ones_like(program.row_upper)
        self._solver = load(program, *ones, self._cost_unit)
        self._solver.setOptionValue("presolve", "off")
        self._solver.setOptionValue("primal_feasibility_tolerance", LP_TOLERANCE)
        self._solver.setOptionValue("dual_feasibility_tolerance", LP_TOLERANCE)

    def solve(self, lower: Floats, upper: Floats, seconds: float) -> tuple[Floats | None, float]:
        """The relaxed answer if there is one, and a proved bound on the node's cost."""
        solver, costs = self._solver, self._program.costs
        if not self._may_hold(lower, upper):  # HiGHS gives no ray for so plain a case
            return None, np.inf
        solver.changeColsBounds(len(lower), self._every, lower, upper)
        solver.setOptionValue("time_limit", solver.getRunTime() + seconds)
        for is_cold, strategy in ((False, DUAL), (True, DUAL), (True, PRIMAL)):
            if is_cold:
                solver.clearSolver()
            solver.setOptionValue("simplex_strategy", strategy)
            solver.run()
            status, solution = solver.getModelStatus(), solver.getSolution()
            if status == HighsModelStatus.kInfeasible:
                _, has_ray, ray = solver.getDualRay()  # type: ignore[attr-defined]
                if has_ray and self._lagrangian(0 * costs, np.array(ray), lower, upper) > 0:
                    return None, np.inf
            elif status == HighsModelStatus.kOptimal:
                break
        # Far out, HiGHS may miss its own tolerances with a point that is as good as doubles allow.
        if status == HighsModelStatus.kInfeasible or not solution.value_valid:
            return None, float(costs @ lower)
        bound = float(costs @ lower)
        if solution.dual_valid:
            duals = np.array(solution.row_dual) * self._cost_unit
            bound = max(bound, self._lagrangian(costs, duals, lower, upper))
        values = np.clip(solution.col_value, lower, upper)
        return (values if self._may_hold(values, values) else None), bound

    def _may_hold(self, lower: Floats, upper: Floats) -> bool:
        """Whether each row by itself can be met within these bounds."""
        (rows, columns, weights), program = self._entries, self._program
        for sense, ends in ((1, program.row_lower), (-1, program.row_upper)):
            terms = np.maximum(sense * weights * lower[columns], sense * weights * upper[columns])
            most, sizes = (np.bincount(rows, each, len(ends)) for each in (terms, abs(terms)))
            if (most < sense * ends - LP_TOLERANCE * 10 - 1e-13 * sizes).any():
                return False
        return True

    def _lagrangian(self, costs: Floats, duals: Floats, lower: Floats, upper: Floats) -> float:
        """A lower bound on `costs . x` over the node, for any multipliers of the rows."""
        rows, columns, weights = self._entries
        ends = np.where(duals > 0, self._program.row_lower, self._program.row_upper)
        is_used = np.isfinite(ends) & (abs(duals) > 1e-14 * abs(duals).max(initial=0))
        charges = np.where(is_used, duals, 0)[rows] * weights
        reduced = costs - np.bincount(columns, charges, len(costs))
        sizes = costs + np.bincount(columns, abs(charges), len(costs))
        is_noise = abs(reduced) <= NOISE * sizes
        at = np.where((reduced > 0) | is_noise, lower, upper)
        parts = np.append(duals[is_used] * ends[is_used], reduced * at)
        return float(parts.sum() - 1e-15 * abs(parts).sum())


def _only_chooses(program: Program) -> Flags:
    """A binary in no row, with a column on each side, only chooses: its own value is moot."""
    has_side = np.zeros((2, len(program.upper)), bool)
    has_side[program.switch_is_on.astype(np.int64), program.switches] = True
    has_side[:, program.entries[1]] = False
    return has_side[0] & has_side[1]


def _violated(
    program: Program, is_choice: Flags, values: Floats, is_unfixed: Flags
) -> tuple[int, float] | None:
    """A column and the value to split it at, if the relaxed answer is not yet an answer."""
    wants = np.zeros((2, len(values)))  # how far each binary is asked to be 0, and to be 1
    sides = program.switch_is_on.astype(np.int64), program.switches
    np.maximum.at(wants, sides, values[program.switched])
    is_open = program.whole & is_unfixed
    denied = np.maximum(wants[1] * (values < 1), wants[0] * (values > 0)) * ~is_choice
    for misses in (denied, wants.min(axis=0)):
        if (misses := misses * is_open).max(initial=0) > 0:
            return int(misses.argmax()), 0.5
    fractions = abs(values - np.rint(values)) * (is_open & ~is_choice) - 1e-15 * abs(values)
    column = int(fractions.argmax())
    return (column, values[column]) if fractions[column] > WHOLE_TOLERANCE else None


def _narrowing_split(program: Program, lower: Floats, upper: Floats) -> tuple[int, float] | None:
    """Where a relaxation proves too little, a narrower one may do.

    Halve the digits of the widest range or, if none is vast, split that of any whole column.
    """
    ratios = upper / np.maximum(lower, 1)
    column = int(ratios.argmax())
    if ratios[column] >= NARROWEST_SPLIT:
        return column, np.floor(upper[column] / np.sqrt(ratios[column])) + 0.5
    for column in np.flatnonzero(program.whole & (lower < upper)).tolist():
        return column, (lower[column] + upper[column]) // 2 + 0.5
    return None


def _children(
    program: Program, lower: Floats, upper: Floats, column: int, value: float
) -> list[tuple[Floats, Floats]]:
    below, above = (lower.copy(), upper.copy()), (lower.copy(), upper.copy())
    is_whole = program.whole[column]
    below[1][column] = np.floor(value) if is_whole else value
    above[0][column] = np.ceil(value) if is_whole else value
    for child in (above, below):
        program.settle_switches(*child)
    return [child for child in (above, below) if (child[0] <= child[1]).all()]
