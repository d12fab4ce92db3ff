"""Turns a target of any form into an interval and a margin on each score, and checks outputs."""

from collections.abc import Mapping

import numpy as np

from optworkers._util.arrays import Flags, Floats
from optworkers._util.wording import number
from optworkers.counterfactual.definition.assembly import Definition
from optworkers.counterfactual.definition.settings import TargetSettings
from optworkers.counterfactual.models import Model
from optworkers.counterfactual.models.choice import is_same_class
from optworkers.counterfactual.models.ensembles.binning import float32_drift
from optworkers.counterfactual.models.inputs import fill_inputs
from optworkers.counterfactual.problem import ActionSpace, Predictor, Targets

# The first margin leaves room for an answer whose error is this many times its row's. More costs
# every row a little; less sends more rows round again.
HEADROOM = 2.0


def written_ends(target: TargetSettings, columns: Mapping[str, Floats], count: int) -> Floats:
    """Each row's low and high end, as a (rows, 2) array; offsets if the target is relative."""
    terms = {
        key: columns[term] if isinstance(term, str) else term for key, term in target.terms.items()
    }
    ends = np.empty((2, count))
    with np.errstate(all="ignore"):  # rows whose cells are not finite are turned away later
        if "value" in terms:
            ends[0] = terms["value"] - terms["tolerance"]
            ends[1] = terms["value"] + terms["tolerance"]
        else:
            ends[0], ends[1] = terms.get("at_least", -np.inf), terms.get("at_most", np.inf)
    return ends.T


def opposite_ends(wants_first: Flags) -> Floats:
    """In place of the `written_ends`: the side of 0 on which the second class's lead must end."""
    return np.where(wants_first[:, None], [-np.inf, 0.0], [0.0, np.inf])


def has_second_class(definition: Definition, rows: Floats) -> Flags:
    """Of several models, the first says which class a row has."""
    return definition.models[0].run(definition.problem.space, rows) == 1


def wanted_classes(definition: Definition, ends: Floats) -> np.ndarray:
    """The class that each row is to get, where the target is a class."""
    if definition.opposites:
        return np.where(ends[:, 1] == 0, *definition.opposites)
    return np.full(len(ends), definition.models[0].wanted_class)


def _own_ends(definition: Definition, model: Model, ends: Floats) -> Floats:
    """Mirrored for a model that lists the two opposite classes in the other order."""
    is_mirrored = definition.opposites and is_same_class(
        model.choice.label, definition.opposites[0]
    )
    return -ends[:, ::-1] if is_mirrored else ends


def _wants_first(model: Model, ends: Floats) -> Flags:
    return (ends[:, 1] == 0) & bool(model.choice.opposites)


def place_targets(definition: Definition, rows: Floats, ends: Floats) -> Targets:
    """The requirements of all models, side by side."""
    space, relative = definition.problem.space, definition.settings.target.relative
    pairs = zip(definition.models, definition.problem.predictors, strict=True)
    each = [
        _targets_of(model, own, space, rows, _own_ends(definition, model, ends), relative)
        for model, own in pairs
    ]
    *columns, is_met = zip(*each, strict=True)
    return Targets._make([*map(np.hstack, columns), np.all(is_met, axis=0)])


def undefined_rows(definition: Definition, rows: Floats) -> dict[int, str]:
    """A fault for each row with a number that a model's logarithm or power cannot take."""
    space, faults = definition.problem.space, {}
    for model in definition.models:
        if model.structure is None or all(own.lowest == -np.inf for own in model.inputs):
            continue
        for own, (at, *_) in zip(model.inputs, fill_inputs(model.inputs, space), strict=True):
            for row in np.flatnonzero(rows[:, at] < own.lowest).tolist():
                cell = f"{space.features[at].name} is {number(rows[row, at])}"
                faults[row] = f"{cell}, where the model's logarithm or power is not defined"
    return faults


def holds_in_runtimes(definition: Definition, answers: Floats, ends: Floats, rows: Floats) -> Flags:
    """Whether the own runtime of every model puts each row's answer on target."""
    space, origins = definition.problem.space, rows if definition.settings.target.relative else None
    verdicts = [
        _holds_in_runtime(each, space, answers, _own_ends(definition, each, ends), origins)
        for each in definition.models
    ]
    return np.all(verdicts, axis=0)


def holds_as_answer(definition: Definition, answers: Floats, ends: Floats, rows: Floats) -> Flags:
    """Also on both sides of a threshold, where an export leaves an own cell's side in doubt."""
    space, doubts = definition.problem.space, np.zeros((0, 0))
    for model in definition.models:
        for position, centre in model.structure.doubtful.items() if model.structure else ():
            at, table, _ = fill_inputs(model.inputs, space)[position]
            doubts = doubts if doubts.size else np.zeros_like(answers)
            if table is None:
                doubts[:, at] = float32_drift(rows[:, at], centre) * (answers[:, at] == rows[:, at])
    variants = [answers, *([answers + doubts, answers - doubts] if doubts.size else ())]
    return np.all([holds_in_runtimes(definition, each, ends, rows) for each in variants], axis=0)


def _holds_in_runtime(
    model: Model, space: ActionSpace, answers: Floats, ends: Floats, rows: Floats | None
) -> Flags:
    """Give `rows` if the target is relative."""
    outputs = model.run(space, answers)
    if model.wanted_class is not None:
        return outputs == np.where(_wants_first(model, ends), 0, 1)
    if rows is not None:
        outputs = outputs - model.run(space, rows)
    return (ends[:, 0] <= outputs) & (outputs <= ends[:, 1])


def telling_outputs(
    definition: Definition, scores: Floats, own_scores: Floats, ends: Floats
) -> Floats:
    """The output of the model that is farthest outside the target, or else nearest its edge."""
    pairs = list(zip(definition.models, definition.problem.requirements, strict=True))
    outputs = np.array([model.to_output(scores[:, own]) for model, own in pairs])
    if definition.opposites:
        scores = scores.copy()
        for at, model in enumerate(definition.models):
            of_first = _wants_first(model, _own_ends(definition, model, ends))
            scores[of_first, at] *= -1
            outputs[at, of_first] = model.link.complement().to_output(scores[of_first, at])
    if len(pairs) == 1:
        return outputs[0]
    if definition.settings.target.wanted_class is not None:
        depths = np.array([scores[:, own].min(axis=1) for _, own in pairs])
    else:
        offsets = outputs
        if definition.settings.target.relative:
            offsets = outputs - [model.to_output(own_scores[:, own]) for model, own in pairs]
        depths = np.minimum(offsets - ends[:, 0], ends[:, 1] - offsets)
    return np.take_along_axis(outputs, depths.argmin(axis=0)[None], axis=0)[0]


def is_beyond_model(targets: Targets) -> Flags:
    """For each requirement, whether it is past all that can be put out, as 1.2 for a sigmoid."""
    return (targets.lower == np.inf) | (targets.upper == -np.inf)


def is_too_narrow(targets: Targets) -> Flags:
    """For each requirement of a row that must move, whether its margins leave no room."""
    with np.errstate(invalid="ignore"):
        has_no_room = 2 * targets.margin >= targets.upper - targets.lower
    return has_no_room & (targets.margin > 0) & (targets.margin < np.inf) & ~targets.is_met[:, None]


def _targets_of(
    model: Model,
    predictor: Predictor,
    space: ActionSpace,
    rows: Floats,
    ends: Floats,
    relative: bool,
) -> Targets:
    scores, errors = predictor.measure(rows)
    # A relative band that takes in offset 0 holds at any precision.
    needs_no_move = relative & (ends[:, 0] <= 0) & (ends[:, 1] >= 0)
    if model.wanted_class is None:
        lower, upper, allowance = _through_link(model, scores[:, 0], errors[:, 0], ends, relative)
    else:
        of_first, edges = _wants_first(model, ends)[:, None], np.zeros_like(scores)
        lower, upper = np.where(of_first, -np.inf, edges), np.where(of_first, edges, np.inf)
        allowance = errors + _at_edges(model, lower, upper)
    nearest = np.nan_to_num(np.clip(scores, lower, upper), posinf=0, neginf=0)
    margin = _round_up(allowance + HEADROOM * np.maximum(errors, predictor.error_at(nearest)))

    depth = np.minimum(scores - lower, upper - scores)
    inside = np.flatnonzero((depth >= 0).all(axis=1) & ~needs_no_move)
    is_met = needs_no_move.copy()
    if len(inside) and not relative:
        agrees = _holds_in_runtime(model, space, rows[inside], ends[inside], None)
        at_edge = agrees & (depth[inside] < errors[inside]).any(axis=1)
        if at_edge.any():
            agrees[at_edge] = _is_exact(model, predictor, space, rows[inside[at_edge]])
        is_met[inside] = agrees
    return Targets(scores, lower, upper, allowance, margin, is_met)


def _through_link(
    model: Model, scores: Floats, errors: Floats, ends: Floats, relative: bool
) -> Floats:
    """The band on the score, and the allowance for the link's error and for the row's own."""
    link, roundoff = model.link, model.roundoff
    low, high = ends.T + link.to_output(scores) if relative else ends.T
    lower, upper = link.to_score(low), link.to_score(high)
    if relative:
        # The row's error moves the band. A sigmoid magnifies that where it is flatter at the edge.
        shift = link.to_output(scores + errors) - link.to_output(scores)
        shift += link.error(scores, roundoff)
        with np.errstate(invalid="ignore"):
            drifts = link.to_score(low + shift) - lower, upper - link.to_score(high - shift)
        errors = np.maximum(errors, np.where(np.isfinite([lower, upper]), drifts, 0).max(axis=0))
    return np.array([lower, upper, errors + _at_edges(model, lower, upper)])[..., None]


def _at_edges(model: Model, lower: Floats, upper: Floats) -> Floats:
    link, roundoff = model.link, model.roundoff
    return np.maximum(link.allowance(lower, 1, roundoff), link.allowance(upper, -1, roundoff))


def _is_exact(model: Model, predictor: Predictor, space: ActionSpace, rows: Floats) -> Flags:
    """Whether nothing but the inputs was rounded, so that one runtime speaks for all.

    Runtimes add in different orders, which matters for a row nearer the edge than its error.
    """
    exact = [
        model.to_output(predictor.measure(x)[0]) for x in (rows, np.float32(rows) + np.zeros(1))
    ]
    return (model.run(space, rows) == exact).any(axis=0) & (model.wanted_class is None)


def _round_up(values: Floats) -> Floats:
    """To four significant bits, which hides the last bits' dependence on machine and batch."""
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.ceil(fractions * 16) / 16, exponents)
