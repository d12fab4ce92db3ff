"""The one place that says whether an answer is valid. It trusts nothing that a backend says."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem import ActionSpace, Instances, Limits, Problem, Targets
from optworkers.counterfactual.problem.action_space import changed
from optworkers.counterfactual.solvers.digits import FINENESS, shortened

# Whether the judge of every model accepts each answer to the row at its position.
Confirm = Callable[[Ints, Floats], Flags]

BISECTIONS = 40


class Verdicts(NamedTuple):
    """On some answers. The scores and the two after them are (answers, requirements)."""

    answers: Floats  # as they will be written
    scores: Floats
    depth: Floats  # how far inside its interval each score is
    needed: Floats  # how far inside it must be to hold in any runtime
    obeys: Flags  # every rule
    holds: Flags  # it obeys, and is deep enough
    costs: Floats
    is_affordable: Flags  # within `max_cost`
    is_rejected: Flags  # by the judge, although it holds


def depth_in(intervals: Instances | Targets, scores: Floats) -> Floats:
    return np.minimum(scores - intervals.lower, intervals.upper - scores)


def budgets(limits: Limits) -> Floats:
    """Each row's `max_cost`, which prices such as 0.1 and 0.2 must not pass by rounding alone."""
    return limits.max_cost * (1 + 1e-12)


def is_allowed(space: ActionSpace, limits: Limits, answers: Floats) -> Flags:
    """An unsure tie leaves its cell empty, which must not pass for a row's own empty cell."""
    allowed, derived = space.allows(limits, answers), space.derived
    if np.isnan(answers[:, space.is_derived]).any():
        is_empty = np.isnan(answers) & ~derived.held(limits.rows)
        for at in derived.formulas:
            allowed &= ~is_empty[:, at] | np.isnan(derived.value(at, answers))
    return allowed


def obeys_rules(space: ActionSpace, instances: Instances, answers: Floats) -> Flags:
    obeys = is_allowed(space, instances.limits, answers)
    if instances.excluded.shape[1]:
        is_kept = ~changed(instances.limits.rows, answers)
        obeys &= np.all(np.any(instances.excluded & is_kept[:, None], axis=2), axis=1)
    return obeys


def solves(problem: Problem, instances: Instances, answers: Floats, slack: float = 2.0) -> Flags:
    """Whether each answer obeys the rules, and misses its aim by at most `slack` tolerances."""
    depth = depth_in(instances, problem.score(answers))
    is_inside = (depth >= -slack * instances.tolerance).all(axis=1)
    return is_inside & obeys_rules(problem.space, instances, answers)


def check_as_written(
    problem: Problem, instances: Instances, targets: Targets, answers: Floats
) -> Verdicts:
    """Any answer that rounding could put on the target holds, since it leaves a doubt."""
    answers = problem.space.snap(instances.limits.rows, answers)
    scores, errors = problem.measure(answers)
    return _verdicts(
        problem, instances, targets, answers, scores, -2 * instances.tolerance - errors
    )


def check(problem: Problem, instances: Instances, targets: Targets, answers: Floats) -> Verdicts:
    """Measure each answer as it will be written: with the fewest digits at which it holds."""

    def at_fineness(fineness: float, own: Instances, aims: Targets, values: Floats) -> Verdicts:
        values = shortened(problem, own.limits, values, fineness)
        scores, errors = problem.measure(values)
        return _verdicts(problem, own, aims, values, scores, aims.allowance + errors)

    answers = problem.space.snap(instances.limits.rows, answers)
    _retract_free_moves(problem, instances, answers)
    verdicts = at_fineness(FINENESS[0], instances, targets, answers)
    for fineness in FINENESS[1:]:
        if len(failed := np.flatnonzero(~(verdicts.holds & verdicts.is_affordable))):
            again = at_fineness(
                fineness, instances.take(failed), targets.take(failed), answers[failed]
            )
            for kept, fresh in zip(verdicts, again, strict=True):
                kept[failed] = fresh
    verdicts.holds[:] &= _holds_as_float32(problem, instances.limits, targets, verdicts.answers)
    return verdicts


def _verdicts(
    problem: Problem,
    instances: Instances,
    targets: Targets,
    answers: Floats,
    scores: Floats,
    needed: Floats,
) -> Verdicts:
    depth, obeys = depth_in(targets, scores), obeys_rules(problem.space, instances, answers)
    holds = obeys & (depth >= needed).all(axis=1)
    costs = problem.space.cost(instances.limits, answers)
    prices = costs, costs <= budgets(instances.limits)
    return Verdicts(answers, scores, depth, needed, obeys, holds, *prices, np.zeros_like(holds))


def _holds_as_float32(problem: Problem, limits: Limits, targets: Targets, answers: Floats) -> Flags:
    """A multiple such as 1.8 is another number as a float32, and a tree may split between them."""
    if not problem.space.has_inexact_step.any():
        return np.ones(len(answers), bool)
    is_inexact = changed(limits.rows, answers) & problem.space.has_inexact_step
    as_float32 = np.where(is_inexact, answers.astype(np.float32), answers)
    scores = problem.score(problem.space.completed(limits.rows, as_float32))
    return np.all(depth_in(targets, scores) >= 0, axis=1)


def _retract_free_moves(problem: Problem, instances: Instances, answers: Floats) -> None:
    """A number of no weight costs the same at any distance. Move it no further than is needed."""
    space, limits = problem.space, instances.limits
    if limits.prices.rates[:, ~space.is_category].all():
        return
    is_free = np.where(answers > limits.rows, limits.prices.up, limits.prices.down) == 0
    is_free &= space.moved(limits.rows, answers) & ~space.is_category
    for _ in range(is_free.sum(axis=1).max(initial=0)):
        which = np.flatnonzero(is_free.any(axis=1))
        own, feature = instances.take(which), is_free[which].argmax(axis=1)
        is_free[which, feature] = False
        cells, best = (np.arange(len(which)), feature), answers[which]
        failed = np.full(len(which), np.nan)  # the furthest value that is not enough
        for _ in range(BISECTIONS):
            trial = best.copy()
            too_near = np.where(np.isnan(failed), own.limits.rows[cells], failed)
            trial[cells] = (too_near + best[cells]) / 2
            trial = space.snap(own.limits.rows, trial)
            if np.all((trial[cells] == best[cells]) | (trial[cells] == failed)):
                break
            single = trial.copy()  # as a float32, it may be on the other side of a tree's threshold
            single[cells] = trial[cells].astype(np.float32)
            scores = problem.score(space.completed(own.limits.rows, single))
            holds = solves(problem, own, trial, slack=0) & (depth_in(own, scores) >= 0).all(axis=1)
            best[holds], failed = trial[holds], np.where(holds, failed, trial[cells])
        answers[which] = best
