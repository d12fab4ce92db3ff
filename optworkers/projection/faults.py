"""Why a row cannot be projected, in words."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from optworkers._util.arrays import Floats
from optworkers.projection.kernels import forward
from optworkers.projection.kernels.forward import Options
from optworkers.projection.kernels.layout import LARGEST_NUMBER, SMALLEST_WEIGHT
from optworkers.projection.tree import Tree

_USABLE = f"it must be a finite number within ±{LARGEST_NUMBER:g}"


@dataclass(frozen=True)
class Faults:
    """What `forward.project_rows` was given, and what it noted."""

    tree: Tree
    options: Options
    proposals: NDArray[Any]
    limits: Floats
    weights: Any
    notes: Floats

    @property
    def codes(self) -> Floats:
        """Each row's fault, or 0."""
        return self.notes[:, forward.FAULT]

    def message(self, row: int, total_name: str = "the total") -> str:
        notes, proposals = self.notes[row], self.proposals[row].astype(float)
        value = float(self._limits(row)[0])
        total = f"{total_name} is {value:.15g}"
        units = " in whole units" if self.options.most_units else ""
        masked = np.isneginf(proposals)
        masks = ", once those that propose -inf are held at their minimum" if masked.any() else ""
        match int(notes[forward.FAULT]):
            case forward.BAD_PROPOSAL:
                node = int(np.argmin((np.abs(proposals) <= LARGEST_NUMBER) | masked))
                return f"{self.tree.names[node]} is {self.proposals[row, node]}; {_USABLE}"
            case forward.BAD_WEIGHT:
                weights = self.weights[row % len(self.weights)]
                leaf = int(np.argmin((weights > SMALLEST_WEIGHT) & (weights <= LARGEST_NUMBER)))
                return (
                    f"the weight of {self.tree.names[leaf]} is {weights[leaf]}; it must be a "
                    f"positive number, between {SMALLEST_WEIGHT:g} and {LARGEST_NUMBER:g}"
                )
            case forward.BAD_TOTAL:
                return f"{total}; {_USABLE}"
            case forward.FRACTIONAL_TOTAL:
                return f"{total_name} is {value}; rounding needs a whole number"
            case forward.TOTAL_OUT_OF_RANGE:
                least, most = notes[forward.LEAST], notes[forward.MOST]
                return (
                    f"{total}, but the bounds allow only {least:.15g} to {most:.15g}{units}{masks}"
                )
            case forward.TOO_MANY_UNITS:
                return (
                    f"{'the total is too large' if self.options.ranged else total}, and "
                    f"{self.proposals.dtype} proposals can be rounded to at most "
                    f"{self.options.most_units:,.0f} units in all"
                )
            case fault:
                node = fault - 1
                path = self.tree.nodes[node].path
                if masked[node : node + 1].any() and self.tree.layout().lower[node] == -np.inf:
                    return f"{path!r} proposes -inf, but has no minimum that it can be held at"
                least, most = self._range(row, node)
                return (
                    f"no share{units} of {path!r} meets `low`, `high` and the tree's bounds"
                    f"{masks}: it needs at least {least:.15g}, and may hold at most {most:.15g}"
                )

    def _range(self, row: int, node: int) -> tuple[float, float]:
        """A node's bounds in one row, cut to what its children can hold."""
        layout, limits = self.tree.layout(bool(self.options.most_units)), self._limits(row)
        least, most = layout.lower[node], layout.upper[node]
        if len(limits) > 1:
            low, high = limits[1:].reshape(2, -1)[:, node]
            least, most = np.maximum(least, low), np.minimum(most, high)
        if children := self.tree.nodes[node].children:
            ranges = [self._range(row, self.tree.positions[child.name]) for child in children]
            needed, room = np.sum(ranges, axis=0)
            least, most = np.maximum(least, needed), np.minimum(most, room)
        is_masked = np.isneginf(self.proposals[row, node : node + 1]).any()
        return least, min(least, most) if is_masked else most

    def _limits(self, row: int) -> Floats:
        """One row of limits may serve all."""
        return self.limits[row % len(self.limits)]
