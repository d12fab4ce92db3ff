"""The `message` of each record that is not a proven answer."""

from collections.abc import Iterator

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers._util.wording import listed, number
from optworkers.counterfactual.batch.targets import is_beyond_model, is_too_narrow, wanted_classes
from optworkers.counterfactual.definition.assembly import Definition
from optworkers.counterfactual.models import Model
from optworkers.counterfactual.models.inputs import cells_of
from optworkers.counterfactual.models.reading import JudgeError
from optworkers.counterfactual.problem import ActionSpace, Limits, Targets
from optworkers.counterfactual.problem.solution import Solutions, Status, Stop

SAME_REACH = 1e-3  # of the distance to the target: a bound this near a reached value goes unsaid
WITHIN_MARGIN = (
    "The target can at best be reached so narrowly that the model's rounding could undo it. "
    "Loosen the target, a rule or `max_cost` a little."
)
UNPROVED = "This is the cheapest answer that the search found; a cheaper one may exist."
UNSTEADY = (
    "{} accepted an answer, and rejected it when asked again. Its predictions must not be random, "
    "nor depend on the other rows of a batch."
)
ON_THRESHOLD = (
    "ends right on a tree's threshold, where rounding to a float32 could undo it. "
    "Try another `step` or bound."
)
# What stopped the work, and what to try.
CAUSES = {
    Stop.TIME_LIMIT: ("The time limit", "Retry with a longer `time_limit`."),
    Stop.WORK_LIMIT: ("The solver's limit on memory", "Allow fewer changes, or narrower bounds."),
    Stop.NUMERICAL: ("Numerical trouble", "Narrower bounds may help."),
    Stop.CRASHED: ("A crash of HiGHS", "It may have run out of memory."),
    Stop.NO_PROOFS: ("The end of the search", "Loosen the target or a rule."),
    Stop.RUNTIME_DISAGREES: (
        "A disagreement with the model's runtime",
        "Loosen the target a little.",
    ),
}


def by_record(
    definition: Definition,
    limits: Limits,
    targets: Targets,
    ends: Floats,
    solutions: Solutions,
    achieved: Floats,
) -> dict[int, str]:
    """`achieved` is the prediction at each record's answer, or at its nearest change."""
    nearest = np.where(np.isnan(solutions.nearest), np.nan, achieved)
    is_infeasible = solutions.status == Status.INFEASIBLE
    reasons = _why_impossible(
        definition, limits, targets, ends, solutions.take(is_infeasible), nearest[is_infeasible]
    )
    messages = dict(zip(np.flatnonzero(is_infeasible).tolist(), reasons, strict=True))
    unread = [model.judge.name for model in definition.models if model.structure is None]
    has_message = (solutions.stop != Stop.FINISHED) | (solutions.cost == np.inf)
    for record in np.flatnonzero(has_message & ~is_infeasible).tolist():
        status, stop = solutions.status[record], Stop(solutions.stop[record])
        if stop == Stop.FINISHED:
            messages[record] = WITHIN_MARGIN
        elif status == Status.UNKNOWN and stop == Stop.NO_PROOFS:
            messages[record] = _none_found(definition, nearest[record])
        elif status == Status.UNKNOWN and stop == Stop.NUMERICAL and unread:
            messages[record] = UNSTEADY.format(" or ".join(unread))
        elif status == Status.UNKNOWN and stop == Stop.ON_THRESHOLD:
            messages[record] = f"The only change that was found {ON_THRESHOLD}"
        elif status == Status.UNKNOWN:
            messages[record] = "{} came before an answer or a proof. {}".format(*CAUSES[stop])
        elif status == Status.OPTIMAL:
            messages[record] = cut_short(stop)
        else:
            messages[record] = unproved(solutions.cost[record], solutions.lower_bound[record], stop)
    return messages


def unproved(cost: float, lower_bound: float, stop: Stop) -> str:
    if stop == Stop.NO_PROOFS:
        return UNPROVED
    saving = 1 - lower_bound / cost if cost > lower_bound > 0 else 1.0
    if stop == Stop.ON_THRESHOLD:
        return f"A change that is up to {100 * saving:.3g}% cheaper {ON_THRESHOLD}"
    cause, remedy = CAUSES[stop]
    gap = f"the best answer may be up to {100 * saving:.3g}% cheaper"
    return f"{cause} came before the proof; {gap}. {remedy}"


def cut_short(stop: Stop) -> str:
    if stop == Stop.ON_THRESHOLD:
        return f"The next alternative {ON_THRESHOLD}"
    return f"{CAUSES[stop][0]} came before the next alternative; more may exist."


def failures(definition: Definition, rows: Floats, targets: Targets) -> dict[int, str]:
    """For each row to which a model without a structure gives no prediction, why."""
    problem, found = definition.problem, dict[int, str]()
    for model, own in zip(definition.models, problem.requirements, strict=True):
        fails = ~np.isfinite(targets.scores[:, own]).all(axis=1) & (model.structure is None)
        for row in np.flatnonzero(fails).tolist():
            try:
                model.judge.predict(cells_of(model.inputs, problem.space, rows[[row]]))
                fault = f"{model.judge.name} gives NaN or infinity."
            except JudgeError as error:
                fault = str(error)
            found.setdefault(row, f"The model has no prediction for this row: {fault}")
    return found


def too_narrow(definition: Definition, targets: Targets, ends: Floats, row: int) -> str:
    own, target = targets.take(slice(row, row + 1)), definition.settings.target
    at = int(is_too_narrow(own).argmax())
    model, edge = definition.models[at], own.lower[0, at]
    edge = edge if np.isfinite(edge) else own.upper[0, at]
    width = np.diff(model.link.to_output(edge + np.array([-1, 1]) * own.margin[0, at]))[0]
    remedy = "`tolerance`" if target.value is not None else "`at_least` and `at_most`"
    source = f" from {' and '.join(target.columns)}" if target.columns else ""
    return (
        f"The band{source}, {_band_in_words(*_band(definition, targets, ends, row, at))}, is too "
        f"narrow for the model's rounding. Widen it with {remedy}, to well over {width:.2g} from "
        "end to end."
    )


def output_range(model: Model) -> str:
    lowest, highest = model.link.to_output(np.array([-np.inf, np.inf]))
    ends = [f"above {number(lowest)}"] * int(np.isfinite(lowest))
    ends += [f"below {number(highest)}"] * int(np.isfinite(highest))
    return f"the model's output is always {' and '.join(ends)}"


def _none_found(definition: Definition, nearest: float) -> str:
    model, found = definition.models[0], ""
    if not np.isnan(nearest):
        unit = "prediction" if model.wanted_class is None else "probability"
        found = f" The nearest {unit} that it reached is {number(nearest)}."
    return f"The search found no answer, although one may exist.{found}"


def _why_impossible(
    definition: Definition,
    limits: Limits,
    targets: Targets,
    ends: Floats,
    solutions: Solutions,
    nearest: Floats,
) -> Iterator[str]:
    space, models, rows = definition.problem.space, definition.models, solutions.position
    within, wanted = _rules(space), wanted_classes(definition, ends[rows]).tolist()
    unmet = (~space.can_meet(limits.take(rows))).tolist()
    is_beyond = is_beyond_model(targets)[rows].tolist()
    bands = _band(definition, targets, ends, rows, 0).tolist()
    bounds = models[0].link.to_output(np.array([solutions.lowest, solutions.highest]))
    reaches = np.column_stack([*bounds, nearest]).tolist()
    for record, row in enumerate(rows.tolist()):
        if any(is_beyond[record]):
            band = _band(definition, targets, ends, row, at := is_beyond[record].index(True))
            yield f"The target is {_band_in_words(*band)}, but {output_range(models[at])}."
        elif any(unmet[record]):
            label = space.constraints[unmet[record].index(True)].label
            yield f"No change within this row's bounds and directions meets {label}."
        elif solutions.lowest[record] > solutions.highest[record]:
            yield f"No change meets {within} together, whatever the target."
        elif wanted[record] is not None:
            who, best = "every model" if len(models) > 1 else "the model", nearest[record]
            found = "" if np.isnan(best) else f"; a probability of {number(best)} is reachable"
            yield f"Within {within}, no change makes {who} predict {wanted[record]!r}{found}."
        elif len(models) > 1:
            yield f"Within {within}, no change meets the target on all the models together."
        else:
            finding = _out_of_reach(*bands[record], *reaches[record])
            target = _band_in_words(*bands[record])
            yield f"The target is {target}, but within {within} {finding}."


def _band(
    definition: Definition, targets: Targets, ends: Floats, row: int | Ints, model: int
) -> Floats:
    """On the output of a model with one score."""
    if not definition.settings.target.relative:
        return ends[row]
    return ends[row] + definition.models[model].link.to_output(targets.scores[row, model, None])


def _band_in_words(low: float, high: float) -> str:
    if low == -np.inf:
        return f"at most {number(high)}"
    if high == np.inf:
        return f"at least {number(low)}"
    return f"{number(low, high)} to {number(high, low)}"


def _rules(space: ActionSpace) -> str:
    rules = [constraint.label for constraint in space.constraints if constraint.on != "kept"]
    if len(rules) < len(space.constraints):
        rules.append("the kept relations")
    if space.max_changes is not None:
        rules.append(f"max_changes = {space.max_changes}")
    if isinstance(space.max_cost, str):
        rules.append(f"the max_cost in {space.max_cost}")
    elif space.max_cost < np.inf:
        rules.append(f"max_cost = {number(space.max_cost)}")
    *others, last = ["the features' limits", *rules]
    return f"{listed(others)} and {last}" if others else last


def _out_of_reach(low: float, high: float, lowest: float, highest: float, nearest: float) -> str:
    if lowest > high:
        extreme, side, bound, edge = "lowest", "below", lowest, high
    elif highest < low:
        extreme, side, bound, edge = "highest", "above", highest, low
    elif low > -np.inf and high < np.inf:
        return "every change falls short of that band or steps over it"
    else:
        edge = high if high < np.inf else low
        found = "" if np.isnan(nearest) else f"; {number(nearest, edge)} is reachable"
        return f"no change gets that far{found}"
    if abs(nearest - bound) <= SAME_REACH * abs(edge - bound):
        return f"the {extreme} reachable prediction is {number(nearest, edge)}"
    found = "" if np.isnan(nearest) else f"; {number(nearest, bound)} is reachable"
    return f"no prediction {side} {number(bound, edge)} is reachable{found}"
