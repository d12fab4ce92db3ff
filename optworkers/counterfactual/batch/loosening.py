"""Says of an infeasible row when a relation that was only found in data is what blocks it.

The row is solved again without those relations. Those that its answer then breaks are the cause.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from optworkers._util.arrays import Floats
from optworkers._util.wording import listed
from optworkers.counterfactual.batch.reading import read_batch
from optworkers.counterfactual.batch.targets import place_targets
from optworkers.counterfactual.definition.assembly import Definition
from optworkers.counterfactual.definition.relations.agreement import Cells
from optworkers.counterfactual.definition.relations.survey import Relation, with_categories
from optworkers.counterfactual.problem.features import table_layout
from optworkers.counterfactual.solvers.portfolio import Portfolio

# Any answer will do, and it only words a message.
GAP, MOST_SECONDS = 0.5, 1.0


class Loosening:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition

    def blocking(self, rows: pa.RecordBatch) -> dict[int, list[Relation]]:
        """For the positions of the rows that have an answer without the relations."""
        limits, ends, faults = read_batch(rows, self._loose)
        targets = place_targets(self._loose, limits.rows, ends)
        answered, answers = self._portfolio.first_answers(limits, targets)
        before, after = self._cells(limits.rows[answered]), self._cells(answers)
        blocking: dict[int, list[Relation]] = {}
        positions = np.delete(np.arange(rows.num_rows), list(faults))[answered]
        for relation in self._definition.kept:
            differs = [abs(before[name] - after[name]) > 0 for name in relation.columns]
            for position in positions[relation.breaks(after) & np.any(differs, axis=0)].tolist():
                blocking.setdefault(position, []).append(relation)
        return blocking

    @cached_property
    def _loose(self) -> Definition:
        return self._definition.without_relations()

    @cached_property
    def _portfolio(self) -> Portfolio:
        problem = self._loose.problem
        seconds = min(problem.time_limit, MOST_SECONDS)
        portfolio = Portfolio(replace(problem, gap=GAP, time_limit=seconds))
        portfolio.warm_up()
        return portfolio

    def _cells(self, rows: Floats) -> Cells:
        layout = table_layout(self._loose.problem.space.features)
        cells = {
            name: rows[:, at] if level is None else 1.0 * (rows[:, at] == level)
            for name, at, level in layout
        }
        return with_categories(cells, self._definition.kept)


def blocking_in_words(relations: list[Relation]) -> str:
    which = "a relation" if len(relations) == 1 else "relations"
    return (
        f" It would have an answer but for {which} found in `ranges_from`: "
        f"{listed(map(str, relations), '; ', most=4)}. If that is no rule, list it in "
        "`ignore_relations` under [features]."
    )
