"""The problem without formulas that the other searches solve, with an instance for each box."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.problem import Constraint, Feature, Instances, Limits, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.backend import Attempts, Backend
from optworkers.counterfactual.solvers.portfolio import backends_for
from optworkers.counterfactual.solvers.splitting.tape import record, variables_of

GAP_SHARE = 0.25  # for the searches; the rest is for the difference that recomputing makes
# Near a pole, a derived column's interval would swamp the tolerances of a network's search. It is
# cut off at this many times its size, and the box proves nothing. Trees only compare.
VAST, LARGEST = 1e5, 1e30


class Boxes(NamedTuple):
    row: Ints  # among the instances
    ends: Floats  # (boxes, variables, 2)
    modes: Ints  # (boxes, formulas)
    bound: Floats  # no answer in the box costs less

    def take(self, which: Ints | Flags) -> "Boxes":
        return Boxes._make(values[which] for values in self)

    @classmethod
    def concatenate(cls, *pieces: "Boxes") -> "Boxes":
        return cls._make(map(np.concatenate, zip(*pieces, strict=True)))


class Relaxation:
    """Its constraints are the job's, then one for each raw variable, then the cuts.

    A search's bounds hold the row's own value, so a box that does not is stated as a constraint.
    """

    def __init__(self, problem: Problem) -> None:
        space = self._space = problem.space
        self.tape, self.variables = tape, variables = record(space), variables_of(space)
        self.is_raw = ~space.is_derived[variables]
        self.results = variables[tape.result]
        self.has_only_trees = all(isinstance(each, Ensemble) for each in problem.predictors)
        self.is_exact = all(formula.is_linear for formula in space.derived.formulas.values())
        # For each cut, the variable at each of its slopes; -1 where its formula has fewer.
        counts = np.diff(tape.first_operand)
        places = tape.first_operand[:-1, None] + np.arange(counts.max())
        operands = np.where(
            places < tape.first_operand[1:, None], tape.operands.take(places, mode="clip"), -1
        )
        self._operands = operands.repeat(np.diff(tape.first_cut), axis=0)

        terms = np.zeros((self.is_raw.sum() + len(self._operands), len(space.features)))
        terms[np.arange(self.is_raw.sum()), variables[self.is_raw]] = 1
        # The cuts that hold a derived column: two for each formula, which may be the same one.
        self._bands = np.stack([tape.first_cut[:-1], tape.first_cut[:-1] + (counts == 1)])
        terms[self.is_raw.sum() + self._bands, self.results] = 1
        own = tuple(Constraint(line, -1.0, 1.0, on="change") for line in terms)
        first_cut = len(space.constraints) + len(own) - len(self._operands)
        varying = tuple(
            (first_cut + cut, int(variables[self._operands[cut, place]]))
            for cut, place in np.argwhere(self._operands >= 0).tolist()
        )
        features = tuple(_free(each) if each.formula else each for each in space.features)
        relaxed = replace(
            space, features=features, constraints=space.constraints + own, varying=varying
        )
        self.problem = replace(problem, space=relaxed, gap=GAP_SHARE * problem.gap)

    @cached_property
    def backends(self) -> list[Backend]:
        return backends_for(self.problem)

    def extents(self, limits: Limits) -> Floats:
        """How far from 0 the searches take each variable of each row."""
        spans = np.where(self._space.is_derived, 0, limits.high - limits.low)
        usual = abs(limits.rows) + spans * np.linspace(0.3, 0.7, spans.shape[1])
        sizes = np.fmax(abs(self._space.completed(limits.rows, usual)), abs(limits.rows))
        sizes = np.nan_to_num(sizes[:, self.variables]) + 1
        return np.where(self.is_raw | self.has_only_trees, LARGEST, VAST * sizes)

    def instances(
        self, outer: Instances, drifts: Floats, extents: Floats, boxes: Boxes
    ) -> tuple[Instances, Flags, Flags]:
        """Contracts the boxes. Also returns which are not empty, and the formulas cut off."""
        from optworkers.counterfactual.solvers.splitting.cuts import Cuts, tighten

        limits, variables, ends = outer.limits, self.variables, boxes.ends
        own = np.ascontiguousarray(limits.rows[:, variables])
        sides = np.tile([-np.inf, np.inf], (len(own), len(self._operands), 1))
        cuts = Cuts(np.zeros((len(own), *self._operands.shape)), sides)
        is_open = tighten(self.tape, own, drifts, boxes.modes, ends, cuts)

        clipped = np.clip(ends, -extents[..., None], extents[..., None])
        is_vast = (abs(ends).max(axis=2) > extents)[:, self.tape.result] & (not self.has_only_trees)
        low, high = clipped[..., 0], clipped[..., 1]
        # A derived column starts from the nearest value in its interval.
        start = np.where(self.is_raw, own, np.clip(np.nan_to_num(own), low, high))
        rows, lows, highs = limits.rows.copy(), limits.low.copy(), limits.high.copy()
        rows[:, variables] = start
        lows[:, variables], highs[:, variables] = np.minimum(low, start), np.maximum(high, start)

        forced = np.stack(
            [np.where(low > own, low, -np.inf), np.where(high < own, high, np.inf)], 2
        )
        forced = (forced - np.nan_to_num(own)[..., None])[:, self.is_raw]
        with np.errstate(invalid="ignore", over="ignore"):
            to_middles = np.nan_to_num(ends.mean(axis=2) - start, posinf=0, neginf=0)
        shifts = (cuts.slopes * to_middles[:, self._operands]).sum(axis=2)
        shifts[:, self._bands] -= np.nan_to_num(start[:, None, self.tape.result])
        written = np.stack([limits.least, limits.most], axis=2)
        if written.size:
            written -= self._space.totals(limits, rows)[..., None]
        sides = np.concatenate([written, forced, cuts.sides + shifts[..., None]], axis=1)
        limits = limits._replace(
            rows=rows,
            low=lows,
            high=highs,
            least=np.ascontiguousarray(sides[..., 0]),
            most=np.ascontiguousarray(sides[..., 1]),
            factors=np.ascontiguousarray(cuts.slopes[:, self._operands >= 0]),
        )
        inner = outer._replace(limits=limits, scores=self.problem.score(rows))
        return inner._replace(known_bound=boxes.bound), is_open, is_vast

    def solve(self, instances: Instances) -> Attempts:
        """Each box goes to one search after another, until one closes it."""
        attempts, pending = Attempts.blank(instances), np.arange(len(instances.scores))
        attempts.lower_bound[:] = instances.known_bound
        for backend in self.backends:
            share = 1.0 if backend is self.backends[-1] else backend.time_share
            own = instances.take(pending)
            tried = backend.solve(own._replace(seconds=share * own.seconds), np.inf)
            found = pending[tried.found]
            attempts.found[found], attempts.answers[found] = True, tried.answers[tried.found]
            attempts.lower_bound[pending] = np.fmax(
                attempts.lower_bound[pending], tried.lower_bound
            )
            attempts.stop[pending] = tried.stop
            attempts.seconds[pending] += tried.seconds
            pending = pending[(tried.stop != Stop.FINISHED) & (tried.stop != Stop.TIME_LIMIT)]
            if len(pending) == 0:
                break
        return attempts


def _free(derived: Feature) -> Feature:
    """Each box gives it other bounds."""
    free = Feature(derived.name, -1, 1, weight=0.0, fixed_cost=0.0, counts=False)
    return replace(free, may_be_empty=derived.may_be_empty)
