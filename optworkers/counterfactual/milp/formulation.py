"""A task as a mixed-integer program, solved by HiGHS."""

from typing import NamedTuple

import highspy
import numpy as np
from numpy.typing import ArrayLike

from optworkers.arrays import Flags, Floats, Ints
from optworkers.counterfactual.milp.bounds import Ranges
from optworkers.counterfactual.milp.region import Region
from optworkers.counterfactual.milp.task import Task
from optworkers.counterfactual.wiring import OUTPUT

FEASIBILITY_TOLERANCE = 1e-7
ENDED_WITH_A_BOUND = (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kTimeLimit)
ENDED_WITH_NOTHING = (
    highspy.HighsModelStatus.kInfeasible,
    highspy.HighsModelStatus.kObjectiveBound,
)


class HighsOutcome(NamedTuple):
    amounts: Floats | None  # only as exact as HiGHS's tolerances
    lower_bound: float  # on the cost of the answers below the cutoff; inf if there is none


class _Builder:
    """Collects columns, which start at zero, and blocks of rows."""

    def __init__(self) -> None:
        self.highs: list[float] = []
        self.costs: list[float] = []
        self.is_whole: list[bool] = []
        self.entries: list[tuple[Ints, Ints, Floats]] = []
        self.row_highs: list[float] = []

    def add_columns(self, highs: Floats, costs: ArrayLike, is_whole: ArrayLike) -> Ints:
        first = len(self.highs)
        self.highs += highs.tolist()
        self.costs += np.broadcast_to(costs, len(highs)).tolist()
        self.is_whole += np.broadcast_to(is_whole, len(highs)).tolist()
        return np.arange(first, len(self.highs))

    def add_rows(self, highs: Floats, *terms: tuple[Ints, Floats]) -> None:
        """Each row's terms add up to at most its high.

        A term is columns with a matrix, or with a vector to give each row one of the columns.
        """
        first = len(self.row_highs)
        self.row_highs += highs.tolist()
        for columns, values in terms:
            places = np.nonzero(values)
            self.entries.append((first + places[0], columns[places[-1]], values[places]))

    def load(self, solver: highspy.Highs, cost_unit: float) -> None:
        rows, columns, values = map(np.concatenate, zip(*self.entries, strict=True))
        order = np.argsort(rows, kind="stable")
        n_rows, n_columns = len(self.row_highs), len(self.highs)
        starts = np.searchsorted(rows[order], np.arange(n_rows))
        solver.addVars(n_columns, np.zeros(n_columns), np.array(self.highs))
        every = np.arange(n_columns, dtype=np.int32)
        solver.changeColsCost(n_columns, every, np.array(self.costs) / cost_unit)
        solver.changeColsIntegrality(n_columns, every, np.array(self.is_whole, np.uint8))
        lows, highs = np.full(n_rows, -np.inf), np.array(self.row_highs)
        csr = starts.astype(np.int32), columns[order].astype(np.int32), values[order]
        solver.addRows(n_rows, lows, highs, len(values), *csr)


def solve_on_highs(
    task: Task, region: Region, ranges: Ranges, cutoff: float, gap: float, seconds: float
) -> HighsOutcome:
    """The least cost in a region, whose neurons must be within `ranges` below the cutoff."""
    builder = _Builder()
    movable = np.flatnonzero(region.high > region.low)
    widths = (region.high - region.low)[movable]
    units = np.where(task.moves.whole[movable], 1.0, widths)
    prices = task.moves.price[movable] * units
    columns = builder.add_columns(widths / units, prices, task.moves.whole[movable])
    _add_network(builder, task, region, ranges, movable, units)
    _add_indicators(builder, task, region, movable, columns)
    rules = task.rules
    slack = rules.terms @ region.low - rules.least + rules.tolerance
    _add_scaled_rows(builder, slack, columns, -rules.terms[:, movable] * units)
    spent = task.base_cost + task.fee * region.paid.sum() + task.moves.price @ region.low
    cost_unit = min(cutoff - spent, max(builder.costs, default=0)) or 1.0

    solver = _new_solver(gap, seconds, (cutoff - spent) / cost_unit)
    builder.add_columns(np.ones(1), 0.0, True)  # makes HiGHS report a bound even for an LP
    builder.load(solver, cost_unit)
    solver.run()
    status, info = solver.getModelStatus(), solver.getInfo()
    if status in ENDED_WITH_NOTHING:
        return HighsOutcome(None, np.inf)
    amounts = None
    if info.primal_solution_status == highspy.kSolutionStatusFeasible:
        amounts = region.low.copy()
        amounts[movable] += np.array(solver.getSolution().col_value)[columns] * units
    bound = info.mip_dual_bound if status in ENDED_WITH_A_BOUND else 0.0
    return HighsOutcome(amounts, spent + max(bound, 0.0) * cost_unit)


def _new_solver(gap: float, seconds: float, cutoff: float) -> highspy.Highs:
    solver = highspy.Highs()
    options: dict[str, bool | float | str] = {
        "output_flag": False,
        "parallel": "off",
        "time_limit": float(seconds),
        "objective_bound": float(cutoff),
        "mip_rel_gap": gap,
        "mip_abs_gap": 0.0,
        "mip_feasibility_tolerance": FEASIBILITY_TOLERANCE,
        "small_matrix_value": 1e-12,
    }
    for name, value in options.items():
        solver.setOptionValue(name, value)
    return solver


def _add_scaled_rows(builder: _Builder, highs: Floats, columns: Ints, matrix: Floats) -> None:
    """Scale so that the tolerance is small beside both the coefficients and what is asked."""
    largest = np.abs(matrix).max(axis=1, initial=0)
    scales = np.where(largest > 0, np.clip(np.abs(highs), 1e-3 * largest, largest), np.abs(highs))
    scales[scales == 0] = 1
    builder.add_rows(highs / scales, (columns, matrix / scales[:, None]))


def _add_indicators(
    builder: _Builder, task: Task, region: Region, movable: Ints, columns: Ints
) -> None:
    """A binary for each move whose use costs a fee or a place in a group."""
    groups = task.rules.groups
    places = task.rules.limits - (groups & region.paid).sum(axis=1)
    members = groups[:, movable] & ~region.paid[movable]
    features = task.moves.feature[movable]
    can_overfill = np.array([len(np.unique(features[group])) for group in members]) > places
    can_overfill[1:] |= members[1:].sum(axis=1) > places[1:]
    counted = np.flatnonzero(members[can_overfill].any(axis=0) | (members[0] & (task.fee > 0)))
    indicators = builder.add_columns(np.ones(len(counted)), task.fee, True)
    shares = (columns[counted], 1 / np.array(builder.highs)[columns[counted]])
    builder.add_rows(np.zeros(len(counted)), shares, (indicators, -np.ones(len(counted))))
    counts = members[can_overfill][:, counted].astype(np.float64)
    builder.add_rows(places[can_overfill].astype(np.float64), (indicators, counts))


def _add_network(
    builder: _Builder, task: Task, region: Region, ranges: Ranges, movable: Ints, units: Floats
) -> None:
    """A column for each undecided ReLU, as a share of its upper bound, and the target's rows."""
    undecided = np.flatnonzero((ranges.lower < 0) & (ranges.upper > 0))
    matrix, constants = _fold_decided(task, region, ranges, movable, units, undecided)
    lower, upper = ranges.lower[undecided], ranges.upper[undecided]
    neurons = builder.add_columns(np.ones(len(undecided)), 0.0, False)
    columns = np.arange(matrix.shape[1])
    for sign, edge in ((-1, task.floor), (1, task.top)):
        if np.isfinite(edge):
            room = sign * (edge - constants[-1:]) + task.tolerance
            _add_scaled_rows(builder, room, columns, sign * matrix[-1:])

    spans = upper - lower
    sums, offsets = matrix[:-1] / spans[:, None], constants[:-1] / spans
    builder.add_rows(-offsets, (columns, sums), (neurons, -upper / spans))
    exact = _gains_by_inflating(task, matrix[:, len(movable) :])
    is_on = builder.add_columns(np.ones(exact.sum()), 0.0, True)
    ones, drop = np.ones(len(is_on)), (lower / spans)[exact]
    builder.add_rows(0 * ones, (neurons[exact], ones), (is_on, -ones))
    own = (neurons[exact], (upper / spans)[exact])
    builder.add_rows(offsets[exact] - drop, (columns, -sums[exact]), own, (is_on, -drop))


def _fold_decided(
    task: Task, region: Region, ranges: Ranges, movable: Ints, units: Floats, undecided: Ints
) -> tuple[Floats, Floats]:
    """The undecided neurons' sums and the score, as affine in the moves and those neurons."""
    wiring, n_moves = task.wiring, len(movable)
    terms = np.zeros((n_moves + len(undecided) + 1, len(wiring.bias)))
    terms[:n_moves] = wiring.from_inputs[movable] * units[:, None]
    terms[-1] = wiring.bias + region.low @ wiring.from_inputs[:-1]
    for layer, span in enumerate(wiring.spans):
        start, end = wiring.layer_starts[layer : layer + 2]
        outputs = terms[:, start:end] * (ranges.lower[start:end] >= 0)
        own = np.flatnonzero((start <= undecided) & (undecided < end))
        outputs[n_moves + own, undecided[own] - start] = ranges.upper[undecided[own]]
        terms[:, end : end + span] += outputs @ wiring.onward[start:end, :span]
        terms[:, OUTPUT] += outputs @ wiring.to_output[start:end]
    kept = terms[:, np.append(undecided, OUTPUT)]
    return kept[:-1].T, kept[-1]


def _gains_by_inflating(task: Task, links: Floats) -> Flags:
    """The ReLUs that need a binary. The others are pushed down onto their two inequalities."""
    wanted_high, wanted_low = np.zeros((2, len(links)), np.bool_)
    wanted_high[-1], wanted_low[-1] = np.isfinite(task.floor), np.isfinite(task.top)
    for neuron in reversed(range(len(links) - 1)):
        raises, lowers = links[:, neuron] > 0, links[:, neuron] < 0
        wanted_high[neuron] = (raises & wanted_high | lowers & wanted_low).any()
        wanted_low[neuron] = (raises & wanted_low | lowers & wanted_high).any()
    return wanted_high[:-1]
