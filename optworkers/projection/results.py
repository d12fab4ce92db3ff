"""The results of a projection job."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats
from optworkers._util.wording import number
from optworkers.errors import InputError
from optworkers.io.tables import read_numbers
from optworkers.projection.binding import SIDE_NAMES, from_letters, on_bounds
from optworkers.projection.tree import Tree
from optworkers.runs.results import Results

if TYPE_CHECKING:
    from optworkers.projection.derivatives import Derivatives

HIGHLIGHT_ROWS = 10_000
MOST_FLAT_JACOBIAN_COLUMNS = 16_000  # about as many as a spreadsheet has


class ProjectionResults(Results):
    @cached_property
    def tree(self) -> Tree:
        """The job's tree, as it was when the run began."""
        return Tree.from_dict(self.details["tree"])

    def allocations(self, rows: Sequence[int] | None = None) -> Floats:
        """(rows, k) for the chosen input rows, or for all. A row with no answer is all NaN."""
        table = self.table(["allocation"]) if rows is None else self._chosen(rows, "allocation")
        return _matrix(table["allocation"].combine_chunks(), len(self.tree.leaf_names))

    def jacobians(self, rows: Sequence[int]) -> Floats:
        """(rows, k + 1, k) for the chosen input rows. A row with no answer is all NaN."""
        shape = (len(self._proposal_names) + 1, len(self.tree.leaf_names))
        if self.job["jacobian"] == "dense":
            stored = self._chosen(rows, "jacobian")["jacobian"].combine_chunks()
            return _matrix(stored, shape[0] * shape[1]).reshape(-1, *shape)
        derivatives, records = self._compact(rows)
        jacobians = derivatives.dense()
        jacobians[records["jacobian_mask"].is_null().to_numpy()] = np.nan
        return jacobians

    def derivatives(self, rows: Sequence[int]) -> "Derivatives":
        """The compact Jacobians of the chosen input rows, whose `vjp` never forms a matrix."""
        derivatives, records = self._compact(rows)
        for record in records.filter(records["jacobian_mask"].is_null()).slice(0, 1).to_pylist():
            raise InputError("Row {row} has no answer. It is {status}: {message}".format(**record))
        return derivatives

    def _compact(self, rows: Sequence[int]) -> tuple["Derivatives", pa.Table]:
        """Those of a row with no answer are zero."""
        from optworkers.projection.derivatives import Derivatives

        if self.job["jacobian"] != "compact":
            raise InputError(
                f'This run has `jacobian = "{self.job["jacobian"]}"`, so it stored no compact '
                'Jacobians. Run the job with `jacobian = "compact"`.'
            )
        weights = self.job.get("weights")
        columns = ["jacobian_mask", "jacobian_weights"] if weights else ["jacobian_mask"]
        records = self._chosen(rows, "status", "message", *columns)
        words = records["jacobian_mask"].to_pylist()
        held = "h" * len(next(filter(None, words), self.tree.names))
        joint, words = self.job["method"] == "joint", [word or held for word in words]
        derivatives = Derivatives.from_letters(self.tree, joint, len(self._proposal_names), words)
        if weights:
            weighing = _matrix(records["jacobian_weights"].combine_chunks(), len(self.tree.names))
            derivatives.set_weighing(weighing)
            derivatives.proportional = weights == "proportional"
        return derivatives, records

    def summary(self) -> dict[str, Any]:
        answered, total, largest = 0, 0.0, 0.0
        for batch in self.batches(["distance"]):
            distances = _distances(batch)
            answered += len(distances)
            total += distances.sum()
            largest = distances.max(initial=largest)
        return super().summary() | {
            "mean_distance": float(total / answered) if answered else None,
            "max_distance": float(largest) if answered else None,
        }

    def highlights(self) -> list[str]:
        head = self.head(HIGHLIGHT_ROWS, ["distance"])
        distances = _distances(head)
        if not len(distances):
            return []
        scope = f"In the first {len(head):,} rows, p" if len(head) < self.record["rows"] else "P"
        return [
            f"{scope}roposals moved by {np.median(distances):,.4g} at the median "
            f"and {distances.max():,.4g} at most (L1 distance)."
        ]

    @cached_property
    def bound_columns(self) -> list[dict[str, str]]:
        """For `low` and for `high`, the input column of each node that took a bound from one."""
        return [self.details.get("bound_columns", {}).get(key, {}) for key in ("low", "high")]

    @cached_property
    def bound_sources(self) -> list[dict[str, str]]:
        """`bound_columns` as a reader is told them."""
        return [
            {node: "its proposal" if column == node else column for node, column in side.items()}
            for side in self.bound_columns
        ]

    @cached_property
    def tree_bounds(self) -> Floats:
        """(2, nodes): each node's `min` and `max`. The root's bind only if the total is a range."""
        bounds = np.array([(node.lower, node.upper) for node in self.tree.nodes]).T
        if self.job["total"] is not None or self.tree.total is not None:
            bounds[:, -1] = -np.inf, np.inf
        return np.array([np.ceil(bounds[0]), np.floor(bounds[1])]) if self.job["round"] else bounds

    def in_words(self, records: list[dict[str, Any]]) -> list[str]:
        """The tree as an outline, with each node's share and the bound that holds it there."""
        (record,) = records
        if record["allocation"] is None:
            return super().in_words(records)
        shares = self.tree.shares(record["allocation"])
        on_tree = on_bounds(shares, *self.tree_bounds)
        on_row = from_letters([record.get("on_row_bound", "n" * len(shares))])[:, 0]
        lines = [f"The proposals moved by {number(record['distance'])} in all (L1 distance)."]
        pending = [(self.tree.nodes[-1], 0)]
        while pending:
            node, depth = pending.pop()
            at = self.tree.positions[node.name]
            held = [
                f"{word} ({self.bound_sources[side][node.name]})" if on_row[side, at] else word
                for side, word in enumerate(SIDE_NAMES)
                if on_row[side, at] or on_tree[side, at]
            ]
            reason = f", at its {' and '.join(held)}" if held else ""
            lines.append(f"{'  ' * depth}{node.name}: {number(shares[at])}{reason}")
            pending += [(child, depth + 1) for child in reversed(node.children)]
        return lines

    def flat_batches(self) -> Iterator[pa.RecordBatch]:
        """A column for each leaf, and one for each entry of a dense Jacobian."""
        spread_out = {"allocation": self.tree.leaf_names, "jacobian": self._jacobian_columns()}
        wanted = [
            name for name in self.schema.names if name not in self._lists or spread_out.get(name)
        ]
        for batch in self.batches(wanted):
            taken = {name.casefold() for name in wanted if name not in self._lists}
            columns = {}
            for name, column in zip(wanted, batch.columns, strict=True):
                if name not in self._lists:
                    columns[name] = column
                    continue
                entries = _matrix(column, len(spread_out[name])).T.copy()
                for label, values in zip(spread_out[name], entries, strict=True):
                    columns[_unused(label, name, taken)] = pa.array(values, from_pandas=True)
            yield pa.record_batch(columns)

    @property
    def _lists(self) -> tuple[str, ...]:
        if self.job["jacobian"] == "dense":
            return "allocation", "jacobian"
        is_weighed = self.job["jacobian"] == "compact" and self.job.get("weights")
        return ("allocation", "jacobian_weights") if is_weighed else ("allocation",)

    @property
    def _proposal_names(self) -> tuple[str, ...]:
        return self.tree.proposal_names(self.job["group_columns"])

    def _jacobian_columns(self) -> list[str]:
        causes, leaves = [*self._proposal_names, "total"], self.tree.leaf_names
        if self.job["jacobian"] != "dense":
            return []
        if len(causes) * len(leaves) > MOST_FLAT_JACOBIAN_COLUMNS:
            logging.getLogger(__name__).warning(
                "The Jacobians are too wide for a flat table, and are left out of it."
            )
            return []
        return [f"d({leaf})/d({cause})" for cause in causes for leaf in leaves]

    def _chosen(self, rows: Sequence[int], *columns: str) -> pa.Table:
        """Some columns of the records of the given input rows, in the order given."""
        import pyarrow.dataset as ds

        numbers = np.asarray(rows).reshape(-1)
        if len(numbers) and numbers.dtype.kind not in "iu":
            raise InputError("`rows` must be whole numbers: positions in the input, from 0.")
        numbers = numbers.astype(np.int64)
        table = self.dataset().to_table(["row", *columns], filter=ds.field("row").isin(numbers))
        found = table["row"].to_numpy()
        for row in np.setdiff1d(numbers, found):
            raise InputError(
                f"The results have no row {row}. The input has {self.record['rows']:,} rows, "
                "numbered from 0; a run that is unfinished lacks some."
            )
        return table.take(np.searchsorted(found, numbers))


def _distances(records: pa.RecordBatch | pa.Table) -> Floats:
    distances, _ = read_numbers(records.drop_null(), ["distance"])
    return distances.ravel()


def _matrix(lists: pa.Array, width: int) -> Floats:
    matrix = np.full((len(lists), width), np.nan)
    present = lists.is_valid().to_numpy(zero_copy_only=False)
    matrix[present] = lists.flatten().to_numpy().reshape(-1, width)
    return matrix


def _unused(label: str, suffix: str, taken: set[str]) -> str:
    """A column name that no other has, even to readers that ignore letter case."""
    while label.casefold() in taken:
        label += f"_{suffix}"
    taken.add(label.casefold())
    return label


RESULTS = ProjectionResults
