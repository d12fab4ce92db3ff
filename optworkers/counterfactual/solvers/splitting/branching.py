"""Chooses where to split a box whose relaxed answer fails once its formulas are recomputed."""

from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.problem import Problem
from optworkers.counterfactual.problem.formula import Formula
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.backend import Attempts
from optworkers.counterfactual.solvers.splitting.relaxation import Boxes, Relaxation

# A continuous number that changes at all moves by this share of its size, as a float32 must.
LEAST_CHANGE = 1e-7
NARROWEST = 1e-10  # as a share of its size, of an interval that is still split
OFF_CENTRE = 0.2  # a split leaves at least this share of the interval on each side


class Splits(NamedTuple):
    """A box's children end at `below` and begin at `above`. A third has only `between`."""

    variable: Ints  # -1 if the box cannot be split
    below: Floats
    above: Floats
    between: Floats  # NaN where there are two


class Branching:
    def __init__(self, problem: Problem, relaxation: Relaxation) -> None:
        self._space, self._relaxation = problem.space, relaxation
        tape, variables, space = relaxation.tape, relaxation.variables, problem.space
        self._steps = space.steps[variables]
        self._scales = np.array([space.features[at].scale for at in variables])
        reads = np.eye(len(variables), dtype=bool)
        self._units = []  # of each formula that rounds raw operands; else 0
        for result, (at, formula) in zip(tape.result, space.derived.formulas.items(), strict=True):
            operands = variables.searchsorted(space.derived.operands(at))
            reads[result] = reads[operands].any(axis=0)
            self._units.append(_unit_of(formula) * relaxation.is_raw[operands].all())
        self._sources = reads[tape.result]  # for each formula, the raw variables behind it
        trees = [each.bins for each in problem.predictors if isinstance(each, Ensemble)]
        # For each formula, the least value of each bin that trees tell apart.
        self._thresholds = [
            np.unique(np.concatenate([[], *(bins.start[bins.of_side(2 * at)] for bins in trees)]))
            for at in relaxation.results
        ]

    def children(
        self, boxes: Boxes, rows: Floats, tried: Attempts, is_vast: Flags
    ) -> tuple[Boxes, Flags]:
        """Also returns which of the boxes were split."""
        relaxation = self._relaxation
        answers = np.where(tried.found[:, None], tried.answers, rows)
        relaxed = answers[:, relaxation.results]
        true = self._space.completed(rows, answers)[:, relaxation.results]
        errors = np.nan_to_num(abs(true - relaxed) / (abs(true) + abs(relaxed) + 1e-300))
        errors += (np.isnan(true) != np.isnan(relaxed)) + 2.0 * is_vast
        errors *= tried.found[:, None] | is_vast
        formula = np.where(errors.any(axis=1), errors.argmax(axis=1), -1)
        anywhere = (tried.stop != Stop.FINISHED)[:, None] & relaxation.is_raw
        candidates = np.where(formula[:, None] >= 0, self._sources[formula], anywhere)
        splits = self._on_operands(boxes, rows, answers, candidates)
        for at, variable in enumerate(relaxation.tape.result):
            own = np.flatnonzero((formula == at) & tried.found & np.isnan(splits.between))
            if len(own):
                low, high = boxes.ends[own, variable].T
                below, above = self._jump(at, np.clip([relaxed[own, at], true[own, at]], low, high))
                fits = (low <= below) & (above <= high)
                splits.variable[own[fits]] = variable
                splits.below[own[fits]], splits.above[own[fits]] = below[fits], above[fits]
        children = Boxes.concatenate(
            _part(boxes, splits.variable, splits.between, splits.between),
            _part(boxes, splits.variable, -np.inf, splits.below),
            _part(boxes, splits.variable, splits.above, np.inf),
        )
        return children, splits.variable >= 0

    def _on_operands(
        self, boxes: Boxes, rows: Floats, answers: Floats, candidates: Flags
    ) -> Splits:
        """First on whether an operand falls, stays or rises, as that settles its fee."""
        variables, every = self._relaxation.variables, np.arange(len(rows))
        own, values = rows[:, variables], answers[:, variables]
        low, high = boxes.ends[..., 0], boxes.ends[..., 1]
        with np.errstate(invalid="ignore"):
            widths = (high - low) / (abs(low) + abs(high) + NARROWEST * self._scales)
            point = np.clip(
                values, low + OFF_CENTRE * (high - low), high - OFF_CENTRE * (high - low)
            )
        is_open = candidates & (widths > NARROWEST)
        may_stay = is_open & (low <= own) & (own <= high)
        variable = np.where(is_open, widths + may_stay * (1 + (values == own)), -1).argmax(axis=1)
        own, point, may_stay = (each[every, variable] for each in (own, point, may_stay))
        least = LEAST_CHANGE * np.maximum(abs(own), 1e-2 * self._scales[variable])
        steps = self._steps[variable]
        least = np.where(steps > 0, np.minimum(least, 1e-3 * steps), least)
        return Splits(
            variable=np.where(is_open.any(axis=1), variable, -1),
            below=np.where(may_stay, own - least, point),
            above=np.where(may_stay, own + least, np.nextafter(point, np.inf)),
            between=np.where(may_stay, own, np.nan),
        )

    def _jump(self, formula: int, ends: Floats) -> tuple[Floats, Floats]:
        """The two sides of a rounding step or a tree's threshold, halfway between two values."""
        if unit := self._units[formula]:
            steps = np.floor(ends.mean(axis=0) / unit)
            noise = 1e-14 * (abs(steps) + 1)
            return (steps + noise) * unit, (steps + 1 - noise) * unit
        starts = np.append(self._thresholds[formula], np.nan)
        first, last = np.sort(starts[:-1].searchsorted(ends, "right"), axis=0)
        crossed = starts[np.where((first < last) & ~np.isnan(ends[1]), (first + last) // 2, -1)]
        return np.nextafter(crossed, -np.inf), crossed


def _unit_of(formula: Formula) -> float:
    if formula.operation == "round":
        return 10.0 ** -formula.operands[1].value
    return float(formula.operation == "floor")


def _part(boxes: Boxes, variable: Ints, low: Floats | float, high: Floats | float) -> Boxes:
    """Of each box, what lies between these values of its variable, if anything does."""
    cells = np.arange(len(variable)), variable
    ends = boxes.ends.copy()
    low, high = np.maximum(ends[cells][:, 0], low), np.minimum(ends[cells][:, 1], high)
    ends[cells] = np.column_stack([low, high])
    return boxes._replace(ends=ends).take((variable >= 0) & (low <= high))
