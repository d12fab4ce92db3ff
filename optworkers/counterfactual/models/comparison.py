"""Compares what was read of a model with its judge, on example rows and on probes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optworkers._util.arrays import Floats
from optworkers.counterfactual.models.black_box import predict_alike
from optworkers.counterfactual.models.ensembles.ensemble import Ensemble
from optworkers.counterfactual.models.inputs import ModelInput, space_of
from optworkers.counterfactual.models.model import Model
from optworkers.counterfactual.models.network_model import NetworkPredictor
from optworkers.counterfactual.models.sloped import SlopedEnsemble
from optworkers.counterfactual.problem import Predictor
from optworkers.errors import InputError

N_PROBES = 120
# For a class, so many times more are drawn, and those nearest its edge are kept: a threshold that
# was overlooked shows only there.
CANDIDATES_PER_PROBE = 10
# How far probes go, in units of the move that changes a neuron by 1. Some must keep a final
# sigmoid from saturating, and some must reach the clamps.
REACHES = (0.01, 0.1, 0.3, 1, 3, 30)
# A misreading is far larger than this many error bounds. Answers are held to one.
SLACK = 16
ROWS_TRIED_ALONE = 3
UNBOUNDED = ("exp", "box-cox", "yeo-johnson")


def compared(model: Model, examples: Floats) -> Model:
    """The model, less its structure if the judge contradicts that on any row."""
    if model.structure is None:
        cells = (examples if len(examples) else plain_rows(model.inputs))[:N_PROBES]
        _check_judge(model, cells, numbers := model.numbers(cells))
        return replace(model, answered=cells[np.isfinite(numbers).all(axis=1)][:1])
    is_undefined = examples < [own.lowest for own in model.inputs]
    undefined = np.flatnonzero(is_undefined.any(axis=1))[:ROWS_TRIED_ALONE]
    for row in undefined[np.isfinite(model.numbers(examples[undefined])).all(axis=1)]:
        at = is_undefined[row].argmax()  # trees take the NaN that comes of it for an empty cell
        fault = f"{model.inputs[at].name or 'a column'} is {examples[row, at]:g} in some row"
        reason = f"{fault}, where its logarithm or power is not defined"
        return replace(model, structure=None, why_no_proofs=reason)
    examples = examples[~is_undefined.any(axis=1)]
    predictor = model.predictor(space_of(model.inputs))
    cells = np.vstack([examples, _probes(model, predictor)])
    numbers = model.numbers(cells)
    if not (fault := _disagreement(model, predictor, cells, numbers)):
        return model
    _check_judge(model, cells, numbers)
    return replace(model, structure=None, why_no_proofs=fault)


def with_usual_size(model: Model, reference: Floats) -> Model:
    """A raw score near 0 is what is left of larger terms, so it varies as much as they do."""
    cells = reference if len(reference) else plain_rows(model.inputs)[:ROWS_TRIED_ALONE]
    scores = model.verdicts(cells)
    scores = scores[np.isfinite(scores)]
    if ((scores >= 0) & (scores <= 1)).all():
        return model
    size = float(np.median(abs(scores)))  # far too large, maybe, on rows that are made up
    return replace(model, usual_size=size if len(reference) else min(size, 1.0))


def plain_rows(inputs: Sequence[ModelInput], spread: bool = False) -> Floats:
    """Rows for a model of which nothing else is known: near 1, or of any sign and many sizes."""
    random = np.random.default_rng(0)
    cells = 1 + random.random((N_PROBES, len(inputs)))
    if spread:
        cells[1:] *= (
            random.normal(size=cells[1:].shape) * np.geomspace(0.1, 1e3, N_PROBES)[1:, None]
        )
    return _storable(inputs, cells, random)


def witness_rows(inputs: Sequence[ModelInput], examples: Floats) -> Floats:
    """Rows on which to tell two models apart: the examples, and their cells in new combinations."""
    if len(examples) == 0:
        return plain_rows(inputs)
    random = np.random.default_rng(0)
    mixed = random.permuted(np.resize(examples, (2 * N_PROBES, len(inputs))), axis=0)
    return np.vstack([examples, _storable(inputs, np.nan_to_num(mixed), random)])


def _disagreement(model: Model, predictor: Predictor, cells: Floats, numbers: Floats) -> str:
    scores, errors = predictor.measure(_curved(model, cells))
    slack = SLACK * errors + 1e-6 * (abs(scores) + model.choice.is_class)
    low, middle, high = (model.to_output(scores + k * slack) for k in (-1, 0, 1))
    found, link = model.choice.prediction(numbers), model.link
    with np.errstate(invalid="ignore"):
        rounding = SLACK * model.roundoff * (abs(link.scale) + abs(link.offset) + abs(middle))
        rounding += SLACK * link.error(scores[:, 0], model.roundoff) * bool(link.before)
        is_off = (found < low - rounding) | (found > high + rounding)
    # Far probes overflow an exponential, or half precision.
    is_number, may_overflow = np.isfinite(found), link.curve in UNBOUNDED or model.roundoff > 1e-4
    is_off = np.where(is_number, is_off, not (may_overflow and is_number.any()))
    if is_off.any():
        row = is_off.argmax()
        return f"on a test row it gives {found[row]:.7g}, but {middle[row]:.7g} as we read it"
    if model.choice.is_class:
        verdicts = model.verdicts(cells)
        leads, trails = (scores > slack).all(axis=1), (scores < -slack).any(axis=1)
        if (is_number & ((leads & (verdicts == 0)) | (trails & (verdicts == 1)))).any():
            return "its class is decided by a rule that we cannot read, not by its highest score"
    return ""


def _check_judge(model: Model, cells: Floats, numbers: Floats) -> None:
    """Refuse a model whose own predictions cannot be relied on."""
    if not np.isfinite(numbers).all(axis=1).any():
        if not np.isfinite(model.judge.predict(cells[:1])).all():  # raises its own error first
            raise InputError(f"{model.judge.name} gives NaN or infinity on every test row.")
    else:
        together = numbers[:ROWS_TRIED_ALONE]
        alone = np.vstack([model.numbers(row[None]) for row in cells[: len(together)]])
        size = np.abs(np.nan_to_num(together, posinf=0, neginf=0)).max()
        tolerance = max(1e-3, SLACK * model.roundoff)
        is_steady = predict_alike(numbers, model.numbers(cells))
        if is_steady and np.allclose(alone, together, tolerance, tolerance * size, equal_nan=True):
            return
    raise InputError(
        f"{model.judge.name} answers the same row differently twice: its prediction is random, or "
        "depends on the other rows of its batch. Fix any seed. Put a network in evaluation mode, "
        "as with model.eval(), and give its input the shape (batch, features)."
    )


def _curved(model: Model, cells: Floats) -> Floats:
    cells = cells.copy()
    for at, bend in model.structure.bends.items() if model.structure else ():
        cells[:, at] = np.where(np.isnan(cells[:, at]), np.nan, bend.column(cells[:, at]))
    return cells


def _probes(model: Model, predictor: Predictor) -> Floats:
    """Rows on both sides of the model's kinks or thresholds, with every level and empty cells."""
    random = np.random.default_rng(0)
    count = max(N_PROBES, *(len(own.levels) for own in model.inputs))
    drawn = count + CANDIDATES_PER_PROBE * N_PROBES * model.choice.is_class
    if isinstance(predictor, NetworkPredictor):
        cells = _around_kinks(predictor, random, drawn)
    else:
        trees = predictor.ensemble if isinstance(predictor, SlopedEnsemble) else predictor
        assert isinstance(trees, Ensemble)
        cells = _around_thresholds(trees, random, drawn)
    for at in model.curves:
        cells[:, at] = max(model.inputs[at].lowest, 0) + random.lognormal(0, 3, drawn)
    cells, others = (_storable(model.inputs, x, random) for x in np.split(cells, [count]))
    if len(others):
        distances = abs(predictor.measure(_curved(model, others))[0].min(axis=1))
        others = others[np.argsort(distances)[: N_PROBES // 4]]
    emptied = cells[: N_PROBES // 4].copy()
    # An empty cell would change the type of a column of short integers, for all the probes.
    may_be_empty = [x.accepts_empty and x.dtype[:5] in ("", "float") for x in model.inputs]
    emptied[(random.random(emptied.shape) < 0.3) & may_be_empty] = np.nan
    return np.vstack([cells, others, emptied])


def _storable(inputs: Sequence[ModelInput], cells: Floats, random: np.random.Generator) -> Floats:
    """Cells like these that each input can hold."""
    for column, own in zip(cells.T, inputs, strict=True):
        dtype: Any = np.dtype(own.dtype or (np.int32 if own.integer else np.float64))
        if own.levels:
            column[:] = random.permutation(len(cells)) % len(own.levels)
        elif dtype.kind == "f":
            largest = min(float(np.finfo(dtype).max) / 4, 1e30)
            column[:] = column.clip(max(own.lowest, -largest), largest).astype(dtype)
        else:
            highest = 1 if dtype.kind == "b" else np.iinfo(dtype).max
            column[:] = column.round().clip(np.ceil(max(own.lowest, 0)), highest)
    return cells


def _around_kinks(predictor: NetworkPredictor, random: np.random.Generator, count: int) -> Floats:
    firsts, network = predictor.space.first_inputs[:-1], predictor.network
    layers = (*network.hidden, network.output)
    steepest = np.max([abs(weights[:, firsts]).max(axis=0) for weights, _ in layers], axis=0)
    spread = 1 / np.where(steepest > 0, steepest, 1)
    moves = random.normal(size=(count, len(firsts))) * np.resize(REACHES, count)[:, None]
    cells = predictor.sums.centre[firsts] + spread * moves
    cells[::5] = moves[::5]  # in raw units, where a scaler does not tell the data's
    return cells


def _around_thresholds(predictor: Ensemble, random: np.random.Generator, count: int) -> Floats:
    """At the values that answers take: just past a threshold, on either side."""
    cells, bins = random.normal(size=(count, len(predictor.error_slopes))), predictor.bins
    for at, column in enumerate(cells.T):
        edges = np.append(bins.edge[bins.of_side(2 * at)], -bins.edge[bins.of_side(2 * at + 1)])
        if len(edges := edges[abs(edges) < 1e30]):
            column[:] = random.choice(edges, count)
    return cells
