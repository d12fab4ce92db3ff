"""A projection job as the engine sees it."""

import json
from typing import Any

import pyarrow as pa

from optworkers.engine.protocol import Preparation, Solver, Workload
from optworkers.errors import InputError, did_you_mean, naming
from optworkers.io.tables import ColumnType, InputTable
from optworkers.projection.job import ProjectionJob
from optworkers.projection.kernels.layout import LARGEST_NUMBER, SMALLEST_WEIGHT
from optworkers.projection.tree import Tree
from optworkers.runs.parts import INCOMPRESSIBLE_LISTS

MOST_DENSE_ENTRIES = 1 << 25  # in one row's Jacobian: 256 MiB
SECONDS_PER_NUMBER = 1.5e-8  # nearly all of it goes to reading and writing Parquet

_NUMBERS = pa.list_(pa.float64())
_JACOBIAN_FIELDS = {
    "compact": [pa.field("jacobian_mask", pa.string())],
    "dense": [pa.field("jacobian", _NUMBERS)],
    "none": [],
}


class ProjectionWorkload(Workload):
    uses_actors = False
    suits_threads = True
    statuses = ("optimal", "infeasible")

    def __init__(self, job: ProjectionJob) -> None:
        self.job = job
        self.tree = tree = Tree.from_json(job.tree)
        self.proposal_names = tree.proposal_names(job.group_columns)
        with naming(job.tree):
            self.total_range = tree.total_range(whole=job.round)
            self.bound_columns = {key: self._bound_columns(key) for key in ("low", "high")}
            self.weights = {} if job.weights == "proportional" else self._bound_columns("weights")
            self._check_weights()
            self._check_total()
            tree.check_method(job.method)

        limit_columns = [job.total] if isinstance(job.total, str) else []
        limit_columns += [name for side in self.bound_columns.values() for name in side.values()]
        limit_columns += [name for name in self.weights.values() if isinstance(name, str)]
        self.columns = dict.fromkeys([*self.proposal_names, *limit_columns], ColumnType.NUMBER)
        metadata = {b"leaf_names": json.dumps(tree.leaf_names)}
        if not job.round and job.jacobian != "dense":
            metadata[INCOMPRESSIBLE_LISTS] = ""
        fields = [("allocation", _NUMBERS), ("distance", pa.float64())]
        if any(self.bound_columns.values()):
            fields.append(("on_row_bound", pa.string()))
        fields += _JACOBIAN_FIELDS[job.jacobian]
        numbers_out = len(tree.leaf_names) + self._dense_entries()
        if job.weights and job.jacobian == "compact":
            fields.append(("jacobian_weights", _NUMBERS))
            numbers_out += len(tree.names)
        self.schema = pa.schema(fields, metadata)
        self.bytes_per_row = 8 * numbers_out + 2 * len(tree.names) + 32
        self.seconds_per_row = SECONDS_PER_NUMBER * (len(self.columns) + numbers_out)

    def _bound_columns(self, key: str) -> dict[str, Any]:
        """The input column of each node that has a bound on that side, or a weight."""
        columns = getattr(self.job, key) or {}
        if isinstance(columns, str):
            if "{name}" not in columns:
                word = '"proportional", ' * (key == "weights")
                raise InputError(
                    f'the job\'s `{key}` must be {word}a pattern, like "stock_{{name}}", or '
                    f'a table of nodes and columns, like {{ {self.tree.names[0]} = "{columns}" }}'
                )
            columns = {name: columns.replace("{name}", name) for name in self.tree.leaf_names}
        proposed = set(self.proposal_names)
        for node, column in columns.items():
            if node not in self.tree.positions:
                hint = did_you_mean(node, self.tree.names)
                raise InputError(
                    f"the job's `{key}` has {node!r}, which is no node of the tree.{hint}"
                )
            if column in proposed and (column != node or key == "weights"):
                raise InputError(
                    f"the job's `{key}` names {column!r}, which is a node's own column"
                    + '. For weights that are the proposals, write "proportional"'
                    * (column == node)
                )
        return columns

    def _check_weights(self) -> None:
        for node, weight in self.weights.items():
            if self.tree.positions[node] >= len(self.tree.leaf_names):
                raise InputError(
                    f"the job's `weights` has the group {node!r}, which weighs what its leaves do"
                )
            if not (isinstance(weight, str) or SMALLEST_WEIGHT < weight <= LARGEST_NUMBER):
                raise InputError(
                    f"the job's weight of {node!r} is {weight}; it must be a positive number"
                )

    def _check_total(self) -> None:
        total = self.tree.total if self.job.total is None else self.job.total
        if total is None:
            if self.tree.is_ranged or any(
                self.tree.names[-1] in side for side in self.bound_columns.values()
            ):
                return
            raise InputError(
                "the root has no `equals` or `max`; add one, or give the job a `total`: "
                "a number or a column"
            )
        if total in self.proposal_names:
            raise InputError(f"the job's `total` names {total!r}, which is a node's own column")
        if not isinstance(total, str):
            self.tree.check_total(total, whole=self.job.round)

    def _dense_entries(self) -> int:
        if self.job.jacobian != "dense":
            return 0
        entries = (len(self.proposal_names) + 1) * len(self.tree.leaf_names)
        if entries > MOST_DENSE_ENTRIES:
            raise InputError(
                f"A dense Jacobian of {self.job.tree} has {entries:,} entries a row, and the "
                f'limit is {MOST_DENSE_ENTRIES:,}. Set `jacobian = "compact"`: it holds the same '
                "derivatives, and `open_results` expands them."
            )
        return entries

    def column_purpose(self, name: str) -> str:
        for key, side in self.bound_columns.items():
            if name in side.values() and name not in self.proposal_names:
                return f"The job's `{key}` takes a bound from this column."
        if name not in self.proposal_names:
            return "The job's `weights` names this column." * (name in self.weights.values())
        node = self.tree.nodes[self.proposal_names.index(name)]
        return f"The column is for the node {node.path!r} of {self.job.tree}."

    def describe(self) -> dict[str, str]:
        job, tree = self.job, self.tree
        total = tree.total if job.total is None else job.total
        source = "any within the root's bounds"
        if total is not None:
            source = f"the column {total!r}" if isinstance(total, str) else f"{total:.15g}"
        bounded = {node for side in self.bound_columns.values() for node in side}
        least, most = self.total_range
        shape = f"{len(self.proposal_names) + 1:,} x {len(tree.leaf_names):,}"
        return {
            "Tree": f"leaves: {len(tree.leaf_names):,}, groups: {len(tree.group_names):,}"
            + (f", with bounds from columns: {len(bounded):,}" if bounded else ""),
            "Total": f"{source}; the tree holds {least:.15g} to {most:.15g}",
            "Method": job.method
            + (", weighted" if self.weights else ", proportional" if job.weights else "")
            + (", with a column for each group" if job.group_columns else "")
            + (", rounded to whole units" if job.round else ""),
            "Jacobian": "none" if job.jacobian == "none" else f"{job.jacobian}, {shape}",
        }

    def details(self) -> dict[str, Any]:
        return {
            "leaf_names": list(self.tree.leaf_names),
            "tree": self.tree.to_dict(),
            "bound_columns": self.bound_columns,
        }

    def solver(self, table: InputTable, preparation: Preparation) -> Solver:
        from optworkers.projection.solver import ProjectionSolver

        return ProjectionSolver(self.job, self.tree, self.bound_columns, self.weights, self.schema)


WORKLOAD = ProjectionWorkload
