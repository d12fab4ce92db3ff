"""Chooses where to split a box whose relaxed answer fails once its formulas are recomputed."""

from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.acceptance import depth_in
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
        self._problem, self._relaxation = problem, relaxation
        tape, variables, space = relaxation.tape, relaxation.variables, problem.space
        self._steps = space.steps[variables]
        self._scales = np.array([space.features[at].scale for at in variables])
        reads = np.eye(len(variables), dtype=bool)
        for result, own in zip(
            tape.result, np.split(tape.operands, tape.first_operand[1:-1]), strict=True
        ):
            reads[result] = reads[own].any(axis=0)
        self.sources = reads[tape.result]  # for each formula, the raw variables behind it
        trees = [each.bins for each in problem.predictors if isinstance(each, Ensemble)]
        # For each formula, the least value of each bin that trees tell apart.
        self._thresholds = [
            np.unique(np.concatenate([[], *(bins.start[bins.of_side(2 * at)] for bins in trees)]))
            for at in relaxation.results
        ]

    def children(
        self, boxes: Boxes, outer: Instances, tried: Attempts, is_vast: Flags
    ) -> tuple[Boxes, Flags]:
        """Also returns which of the boxes were split."""
        relaxed = np.where(tried.found[:, None], tried.answers, outer.limits.rows)
        true = self._problem.space.completed(outer.limits.rows, relaxed)
        formula = np.where(tried.found, self._culprits(outer, relaxed, true), -1)
        formula = np.where(is_vast.any(axis=1), is_vast.argmax(axis=1), formula)
        anywhere = (tried.stop != Stop.FINISHED)[:, None] & self._relaxation.is_raw
        candidates = np.where(formula[:, None] >= 0, self.sources[formula], anywhere)
        splits = self._on_operands(boxes, outer, relaxed, candidates)
        for at, thresholds in enumerate(self._thresholds):
            own = np.flatnonzero((formula == at) & np.isnan(splits.between))
            if len(thresholds) > 1 and len(own):
                self._on_threshold(splits, own, at, boxes, outer, relaxed, true)
        parents = np.flatnonzero(splits.variable >= 0)
        with_third = parents[~np.isnan(splits.between[parents])]
        owners = np.concatenate([with_third, parents, parents])
        children, variable = boxes.take(owners), splits.variable[owners]
        third, lower, upper = np.split(
            np.arange(len(owners)), np.cumsum([len(with_third), len(parents)])
        )
        children.ends[third, variable[third]] = splits.between[with_third, None]
        children.ends[lower, variable[lower], 1] = splits.below[parents]
        children.ends[upper, variable[upper], 0] = splits.above[parents]
        low, high = children.ends[np.arange(len(owners)), variable].T
        return children.take(low <= high), splits.variable >= 0

    def _culprits(self, outer: Instances, relaxed: Floats, true: Floats) -> Ints:
        """The formula whose true value alone does the most harm; -1 if all are true already."""
        results, count = self._relaxation.results, len(relaxed)
        errors = (
            np.abs(true - relaxed)[:, results] / (abs(true) + abs(relaxed) + 1e-300)[:, results]
        )
        errors[np.isnan(true[:, results]) != np.isnan(relaxed[:, results])] = 1
        harm = np.zeros_like(errors)
        box, formula = np.nonzero(errors > 0)
        if len(results) > 1:
            trials, own = relaxed[box], outer.take(box)
            trials[np.arange(len(box)), results[formula]] = true[box, results[formula]]
            misses = -depth_in(own, self._problem.score(trials)).min(axis=1)
            obeys = self._problem.space.allows(own.limits, trials)
            harm[box, formula] = np.where(obeys, misses, 1e30 * errors[box, formula])
        harm[~(errors > 0)] = -np.inf
        return np.where(harm.max(axis=1) > -np.inf, harm.argmax(axis=1), np.full(count, -1))

    def _on_operands(
        self, boxes: Boxes, outer: Instances, relaxed: Floats, candidates: Flags
    ) -> Splits:
        """First on whether an operand falls, stays or rises, as that settles its fee."""
        variables, every = self._relaxation.variables, np.arange(len(relaxed))
        own, values = outer.limits.rows[:, variables], relaxed[:, variables]
        low, high = boxes.ends[..., 0], boxes.ends[..., 1]
        with np.errstate(invalid="ignore"):
            widths = (high - low) / (abs(low) + abs(high) + NARROWEST * self._scales)
        is_open = candidates & (widths > NARROWEST)
        may_stay = is_open & (low <= own) & (own <= high)
        merits = np.where(is_open, widths + may_stay * (1 + (values == own)), -1)
        variable = merits.argmax(axis=1)
        own, values, low, high, may_stay = (
            each[every, variable] for each in (own, values, low, high, may_stay)
        )
        is_stepped = self._steps[variable] > 0
        with np.errstate(invalid="ignore"):
            inset = OFF_CENTRE * (high - low)
            point = np.clip(values, low + inset, high - inset)
        least = LEAST_CHANGE * np.maximum(abs(own), 1e-2 * self._scales[variable])
        least = np.where(is_stepped, np.minimum(least, 1e-3 * self._steps[variable]), least)
        return Splits(
            variable=np.where(is_open.any(axis=1), variable, -1),
            below=np.where(may_stay, own - least, point),
            above=np.where(may_stay, own + least, np.nextafter(point, np.inf)),
            between=np.where(may_stay, own, np.nan),
        )

    def _on_threshold(
        self,
        splits: Splits,
        which: Ints,
        formula: int,
        boxes: Boxes,
        outer: Instances,
        relaxed: Floats,
        true: Floats,
    ) -> None:
        """On the way from the relaxed value to the true one, at the first bin that fails."""
        starts, feature = self._thresholds[formula], self._relaxation.results[formula]
        variable = self._relaxation.tape.result[formula]
        low, high = boxes.ends[which, variable].T
        ends = relaxed[which, feature], np.clip(true[which, feature], low, high)
        here, there = starts.searchsorted(ends, "right") - 1
        counts = np.where(np.isnan(ends).any(axis=0), 0, abs(there - here))
        if not counts.any():
            return
        firsts, owner = np.cumsum(counts) - counts, np.arange(len(which)).repeat(counts)
        rises, distance = (there > here)[owner], np.arange(len(owner)) - firsts[owner]
        crossed = starts[here[owner] + np.where(rises, distance + 1, -distance)]
        trials, own = relaxed[which[owner]], outer.take(which[owner])
        trials[:, feature] = np.where(rises, crossed, np.nextafter(crossed, -np.inf))
        fails = (depth_in(own, self._problem.score(trials)) < -own.tolerance).any(axis=1)
        # If no bin fails alone, the way is halved.
        order = np.lexsort(
            (np.where(fails, distance, abs(distance - counts[owner] // 2)), ~fails, owner)
        )
        chosen, at = crossed[order[firsts[counts > 0]]], which[counts > 0]
        splits.variable[at], splits.between[at] = variable, np.nan
        splits.below[at], splits.above[at] = np.nextafter(chosen, -np.inf), chosen
