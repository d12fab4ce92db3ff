"""Says how the rows that a stored detector meets differ from those that it was tuned on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats
from optworkers._util.wording import listed, number
from optworkers.anomaly.detector import Detector
from optworkers.anomaly.inputs.cells import count_levels
from optworkers.anomaly.likelihood.columns import CategoryModel, NumberModel
from optworkers.anomaly.likelihood.table_model import NEIGHBOURS, RISK
from optworkers.anomaly.objectives.tiles import IMPOSSIBLE
from optworkers.anomaly.scorer import Scored, Scorer
from optworkers.anomaly.tail_breaks import count_standing_out
from optworkers.io.tables import InputTable

_SAMPLE_CELLS = 1_000_000
_MOST_CELLS_READ = 20_000_000  # so that the driver never reads a large input by itself
_STRETCHES = 10
_STANDARD_ERRORS = 4
_LEAST_SHARE_OF_LEADER = 0.15  # a smaller rise, beside the greatest, is no cause worth naming
_MOST_NAMED = 5


def _sample_of(table: InputTable) -> pa.Table:
    """Evenly spaced rows: of a large Parquet input from ten stretches, of a CSV from its start."""
    rows, width = table.count_rows(), len(table.schema)
    most_read = max(1000, _MOST_CELLS_READ // width)
    stretches = [(0, min(rows, most_read))]
    if rows > most_read and (table.largest_row_group or rows) * _STRETCHES < rows:
        length = most_read // _STRETCHES
        starts = np.linspace(0, rows - length, _STRETCHES).astype(int).tolist()
        stretches = [(start, start + length) for start in starts]
    stride = 1 + min(rows, most_read) // max(1000, _SAMPLE_CELLS // width)
    random = np.random.default_rng(0)  # a fixed stride could keep meeting the same machine's rows
    batches = (
        batch.filter(random.random(batch.num_rows) < 1 / stride)
        for stretch in stretches
        for batch in table.batches(*stretch)
    )
    return pa.Table.from_batches(batches, table.schema)


def compare(scorer: Scorer, table: InputTable, unscored: Sequence[str]) -> dict[str, Any]:
    """`faults` deserve a mention whatever the alert rate; `drift` explains a rise in it."""
    sample = _sample_of(table)
    if not sample.num_rows:
        return {}
    scored = scorer.score(sample)
    faults = [
        f"{reason} in {100 * rows.mean():.3g}% of the rows. That never happened in tuning, so they "
        "score as odd."
        for reason, rows in scored.breaches.items()
        if reason not in scorer.detector.ceilings  # the incidents tell of those
    ]
    faults += [
        f"{name} holds no usable value. This detector does not score that as odd, so its rows may "
        "look healthier than they are."
        for name, values in scored.cells.items()
        if np.isnan(values).all() and f"{name} is empty" not in scored.breaches
    ]
    faults += [
        f"{name} was constant in tuning, and here holds "
        f"{listed(count_levels(sample, name), most=4) or 'nothing'}. A detector of format 1 does "
        "not know the constant and cannot score a change: tune again to have it watched."
        for name in unscored
    ]
    usable, standing_out = ~np.isnan(scored.scores), None
    if sample.num_rows == table.count_rows():  # a sample would miss the few that stand out
        scores = scored.scores[usable]
        flagged = scores > scorer.detector.threshold
        standing_out = count_standing_out(
            scored.terms.matrix[usable], scores, flagged, scorer.detector.models
        )
        # Where many rows break an invariant they are no tail, but they are not ordinary either.
        breaking = int(np.count_nonzero(sum(scored.breaches.values()) * usable))
        standing_out = max(standing_out, breaking)
    drift = _drift(scorer.detector, scored)
    return {"faults": faults, "drift": drift, "standing_out": standing_out}


def _drift(detector: Detector, scored: Scored) -> list[str]:
    risen = _risen_groups(detector, scored.terms.matrix[~np.isnan(scored.scores)])
    columns = {each.name: each for each in detector.models.columns} if detector.models else {}
    # A column that moves also breaks its relations, so those are named only if none has moved.
    moved = {
        name: rise for name, rise in risen.items() if name in columns or name.endswith(" is empty")
    }
    related = {name: rise for name, rise in risen.items() if name not in (NEIGHBOURS, RISK)}
    causes = moved or related
    plain = set(columns).difference(detector.history.columns if detector.history else ())
    leaders = sorted(causes, key=causes.__getitem__, reverse=True)[:_MOST_NAMED]
    return [
        name + (_how(columns[name], scored.cells[name]) if name in plain else "")
        for name in leaders
        if causes[name] >= _LEAST_SHARE_OF_LEADER * causes[leaders[0]]
    ]


def _risen_groups(detector: Detector, matrix: Floats) -> dict[str, float]:
    """How far the mean log-likelihood of a group has fallen, where that is more than chance."""
    if len(matrix) < 2:
        return {}
    weights, usual = np.array(detector.weights), np.array(detector.usual)
    # Format 1 knows only how far the mean of all groups together lies under their medians.
    doubt = 0.0 if detector.means else abs(detector.mean + weights @ usual)
    then = np.array(detector.means) if detector.means else usual - doubt
    matrix = np.maximum(matrix, IMPOSSIBLE)
    falls = then - matrix.mean(axis=0)
    errors = matrix.std(axis=0) * np.sqrt(1 / len(matrix) + 1 / max(detector.rows, len(matrix)))
    is_real = falls > 2 * doubt + _STANDARD_ERRORS * errors
    return {detector.groups[group]: falls[group] for group in np.flatnonzero(is_real)}


def _how(model: NumberModel | CategoryModel, values: Floats) -> str:
    values = values[~np.isnan(values)]
    if not len(values):
        return ""
    if isinstance(model, CategoryModel):
        new = np.mean(values == len(model.levels))
        return f" ({100 * new:.3g}% new levels)" if new > 0.01 else " (more rare levels)"
    now, then = np.median(values), (model.tails or model.spread).centre
    if model.modes or abs(now - then) < model.spread.scale / 2:
        return " (more unusual values)"
    return f" (median {number(float(f'{now:.4g}'))}, was about {number(float(f'{then:.4g}'))})"
