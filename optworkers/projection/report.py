"""The report of a projection run."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats
from optworkers._util.wording import counted
from optworkers.projection.binding import SIDE_NAMES, SLACK, from_letters, on_bounds
from optworkers.projection.results import ProjectionResults
from optworkers.report import charts
from optworkers.report.page import (
    MOST_TABLE_ROWS,
    Card,
    Cell,
    Colour,
    Figure,
    Measure,
    Number,
    Page,
    all_of,
    amount,
    exact,
    isolated,
    percent,
    share_bar,
)
from optworkers.report.tallies import Sample, floats

MOST_CELLS = 100_000_000  # of allocations to read; a larger run is sampled part by part
BLOCK_CELLS = 1 << 18
SIDE_COLOURS = (Colour.AMBER, Colour.BLUE)
DISTANCE = Measure(
    "Mean distance",
    "The mean distance",
    "among projected rows, with its 95% margin of error",
    ["distance"],
    lambda records: floats(records["distance"]),
)


def _is_infeasible(records: pa.RecordBatch) -> Floats:
    statuses = records["status"].to_numpy(zero_copy_only=False)
    return np.select([statuses == "infeasible", statuses == "optimal"], [1.0, 0.0], np.nan)


INFEASIBLE = Measure(
    "Infeasible",
    "The share that is infeasible",
    "among usable rows",
    ["status"],
    _is_infeasible,
    is_share=True,
    colour=Colour.AMBER,
)


class Bindings:
    """How often each node sits on its minimum and its maximum, be they the tree's or the row's."""

    def __init__(self, results: ProjectionResults, projected: int) -> None:
        self.tree, self.bounds = results.tree, results.tree_bounds
        self.bound_columns = results.bound_sources
        self.rows = 0
        self.rows_by_count: Counter[int] = Counter()
        self.counts = np.zeros(self.bounds.shape, dtype=np.int64)
        self.moved_rows, self.moved_counts = 0, np.zeros_like(self.counts)
        self.totals = np.zeros(self.bounds.shape[1])
        leaves = len(self.tree.leaf_names)
        every = -(-projected * leaves // MOST_CELLS)
        block_rows = max(BLOCK_CELLS // leaves, 64)
        columns = ["allocation", "distance", *["on_row_bound"] * any(self.bound_columns)]
        for records in results.batches(columns, every=every):
            answered = records.drop_null()
            for start in range(0, len(answered), block_rows):
                self._add(answered.slice(start, block_rows))

    def _add(self, records: pa.RecordBatch) -> None:
        shares = self.tree.shares(floats(records["allocation"].flatten()).reshape(len(records), -1))
        sides = on_bounds(shares, *self.bounds)
        if any(self.bound_columns):
            sides |= from_letters(records["on_row_bound"].to_pylist())
        self.counts += sides.sum(axis=1)
        moved = floats(records["distance"]) > SLACK
        self.moved_counts += sides[:, moved].sum(axis=1)
        self.moved_rows += int(moved.sum())
        self.rows_by_count.update(sides.any(axis=0).sum(axis=1).tolist())
        self.totals += shares.sum(axis=0)
        self.rows += len(shares)

    def ranked(self, nodes: range) -> list[int]:
        """Those of the nodes that are ever on a bound, most often first; fixed ones last."""
        bound = [node for node in nodes if self.counts[:, node].any()]
        return sorted(bound, key=lambda node: (self.is_fixed(node), -self.counts[:, node].sum()))

    def is_fixed(self, node: int) -> bool:
        return self.bounds[0, node] == self.bounds[1, node]


def build_page(results: ProjectionResults, statuses: Mapping[str, int]) -> Page:
    distances = Sample()
    unmoved = 0
    for records in results.batches(["distance"]):
        values = floats(records["distance"])
        distances.add(values)
        unmoved += int((values <= SLACK).sum())
    if not distances.count:
        return Page("No row could be projected onto the tree")
    bindings, median = Bindings(results, distances.count), distances.quantile(0.5)
    return Page(
        _headline(bindings, distances.count, unmoved, sum(statuses.values())),
        [_method_in_words(results)],
        [
            Figure(
                f"{distances.count:,}",
                "row projected" if distances.count == 1 else "rows projected",
            ),
            Figure(percent(unmoved / distances.count), "of them feasible as proposed"),
            Figure(amount(median), "median distance"),
            Figure(amount(distances.quantile(0.99)), "distance at the 99th percentile"),
        ],
        [
            Card(
                "How far proposals move",
                f"The sum of a row's changes over all leaves.{distances.note}",
                charts.histogram(distances, "L1 distance"),
            ),
            Card(
                "How many bounds bind at once",
                "Leaves and groups that end on their minimum or maximum, per row.",
                charts.columns(bindings.rows_by_count, "Nodes on a bound"),
            ),
            *_bound_cards(bindings, distances.count),
        ],
        measures=[INFEASIBLE, DISTANCE] if statuses.get("infeasible") else [DISTANCE],
        left_out=["infeasible"],
    )


def _headline(bindings: Bindings, rows: int, unmoved: int, all_rows: int) -> str:
    proposals = all_of(rows, "proposal") + " that could be projected" * (rows < all_rows)
    if unmoved == rows:
        return f"The {proposals} {'was' if rows == 1 else 'were'} already feasible"
    share = f"{percent(1 - unmoved / rows)} of the" if unmoved else "The" if rows == 1 else "All"
    moved = f"{share} {proposals}"
    movable = bindings.moved_counts * (bindings.bounds[0] < bindings.bounds[1])
    side, node = np.unravel_index(movable.argmax(), movable.shape)
    if movable[side, node]:
        return (
            f"{moved} had to move; {isolated(bindings.tree.names[node])} ends at its "
            f"{SIDE_NAMES[side]} in {percent(movable[side, node] / bindings.moved_rows)} of them"
        )
    return f"{moved} had to move, and no bound of the tree binds"


def _method_in_words(results: ProjectionResults) -> str:
    tree, job = results.tree, results.job
    groups = f" in {counted(len(tree.group_names), 'group')}" if tree.group_names else ""
    rounding = ", and rounded to whole units" if job["round"] else ""
    weighted = ", with weights" if job.get("weights") else ""
    weighted = (
        ", in proportion to the proposals" if job.get("weights") == "proportional" else weighted
    )
    leaves = "1 leaf" if len(tree.leaf_names) == 1 else f"{len(tree.leaf_names):,} leaves"
    return f"Projected onto {leaves}{groups} by the {job['method']} method{weighted}{rounding}."


def _bound_cards(bindings: Bindings, projected: int) -> list[Card]:
    leaves, nodes = len(bindings.tree.leaf_names), len(bindings.totals)
    scope = f" From a sample of {bindings.rows:,} rows." if bindings.rows < projected else ""
    cards = []
    root_binds = bindings.counts[:, -1].any()
    for kind, plural, members in (
        ("Group", "groups", range(leaves, nodes if root_binds else nodes - 1)),
        ("Leaf", "leaves", range(leaves)),
    ):
        ranked = bindings.ranked(members)
        cards.append(
            Card(
                f"How often the bounds of {plural} bind",
                f"On a bound in some row: {len(ranked):,} of {len(members):,}. "
                f"Shares are of the projected rows.{scope}",
                header=[
                    kind,
                    "Minimum",
                    "Maximum",
                    "Mean",
                    *(f"At its {side}" for side in SIDE_NAMES),
                ],
                rows=[_node_row(bindings, node) for node in ranked[:MOST_TABLE_ROWS]],
                total_rows=len(ranked),
                selection="those most often on a bound",
                wide=True,
            )
        )
    return cards


def _node_row(bindings: Bindings, node: int) -> list[Cell]:
    name, shares = bindings.tree.names[node], bindings.counts[:, node] / bindings.rows
    columns = [side.get(name) for side in bindings.bound_columns]
    return [
        name,
        *map(_bound_cell, bindings.bounds[:, node], columns, ("at least", "at most")),
        amount(bindings.totals[node] / bindings.rows),
        *map(share_bar, shares, SIDE_COLOURS),
    ]


def _bound_cell(bound: float, column: str | None, relation: str) -> Cell:
    """The tree's bound, after the name of the input column that has each row's own."""
    if column is None:
        return exact(bound) if np.isfinite(bound) else Number("none")
    return Number(isolated(column) + (f", {relation} {exact(bound)}" if np.isfinite(bound) else ""))
