"""The search of one row. It yields the points that it wants scored, and is sent their heights."""

from collections.abc import Generator

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.solvers.black_box.enumeration import list_cheaper, points_of
from optworkers.counterfactual.solvers.black_box.knapsack import combine
from optworkers.counterfactual.solvers.black_box.mutants import mutants
from optworkers.counterfactual.solvers.black_box.pool import (
    BEST,
    MEMORY_SIZE,
    N_KEYS,
    ROW,
    SEEN,
    Points,
    choose_bases,
    fill_in,
    note_best,
    screen,
    survivors,
)
from optworkers.counterfactual.solvers.black_box.repair import repair
from optworkers.counterfactual.solvers.black_box.row_space import RowSpace
from optworkers.counterfactual.solvers.black_box.sweeps import Round, sweep, update_promise

Steps = Generator[Floats, Floats, None]

BUDGET = 150_000  # predictions for one row, which few rows come near
# How many cheaper points are tried for a proof: always; and where no move has many values, or
# the search has found no answer.
FEW_POINTS, MANY_POINTS, MANY_VALUES = 2_048, 200_000, 1_000
FIRST_BATCH, LARGEST_BATCH = 32, 4_096
# Without an answer, and then by its changes: the share that a round must gain not to be stale,
# and how many stale rounds in a row end the search.
PROGRESS = (1e-3, 0.1, 0.02, 0.01, 0.005)
PATIENCE = (10, 2, 3, 10, 16)
# An answer of up to three changes is also left once stale rounds have scored this many cells.
FEW_CHANGES, MOST_STALE_CELLS = 3, 180_000
FIRST_ZOOM, ZOOM_STEP, LEAST_ZOOM, MOST_POLISHES = 0.1, 10.0, 1e-9, 16
MOST_REPAIRS = 12  # of one point
NO_FEATURES, NO_FLAGS = np.empty(0, np.int64), np.empty(0, bool)


class RowSearch:
    """Its attributes hold the best so far, so it can be given up at any step."""

    def __init__(self, space: RowSpace, height: float, ceiling: float, gap: float) -> None:
        self.space, self._gap = space, gap
        self.limit = float(ceiling) * (1 + 1e-12) + 1e-300  # only cheaper points are of use
        self.has_answer = False
        self.has_tried_all = False  # below the limit, and none is an answer
        moves = space.moves
        entry_costs = moves["fee"] + moves["price"] * moves["nearest"]
        self.lower_bound = self._least_entry = float(entry_costs.min(initial=np.inf))
        self._continuous_from = entry_costs[moves["step"] == 0].min(initial=np.inf)
        self._bar = 0.0  # the height of an answer
        self._pool = Points(np.array([space.row] * 2), np.zeros(2), np.array([height, -np.inf]))
        self._memory, self._n_predictions = np.zeros(MEMORY_SIZE, SEEN), 0
        if self._screen(self._pool.cells, NO_FEATURES, 0)[0].costs[ROW] == 0:
            self._note(self._pool)

    @property
    def best(self) -> Floats | None:
        """The cheapest answer, or else the highest allowed point within the ceiling."""
        return self._pool.cells[BEST] if self._pool.heights[BEST] > -np.inf else None

    @property
    def is_proved(self) -> bool:
        return bool(self.lower_bound >= (1 - self._gap) * self.limit)

    def leave_open(self, cost: float) -> None:
        """A point of this cost was passed over, although it may be an answer."""
        self.lower_bound = min(self.lower_bound, cost)
        self.has_tried_all &= bool(cost >= self.limit)

    def cheapest(self) -> Steps:
        yield from self._try_all(FEW_POINTS)
        yield from self._explore()
        yield from self._polish(FIRST_ZOOM)
        if self.limit <= self._continuous_from and not self.is_proved:
            yield from self._try_all(self._most_to_try())

    def nearest(self) -> Steps:
        """Get as high as it can, and then as high as that for less."""
        yield from self.cheapest()
        if self.best is not None and not self.has_answer and not self.has_tried_all:
            self._bar, self.limit = self._pool.heights[BEST], self._pool.costs[BEST]
            self.lower_bound, self.has_answer = 0.0, True
            yield from self._polish(1.0)

    def _try_all(self, most: int) -> Steps:
        """Try the points below the limit by rising cost, up to the first continuous move."""
        limit = min(self.limit, self._continuous_from)
        if limit <= self.lower_bound or len(nodes := list_cheaper(self.space, limit, most)) == 0:
            self.has_tried_all |= self.limit <= self.lower_bound and not self.has_answer
            return
        order, size = np.argsort(nodes["cost"], kind="stable")[1:], FIRST_BATCH
        while len(order) and nodes["cost"][order[0]] < self.limit:
            self.lower_bound = max(self.lower_bound, nodes["cost"][order[0]])
            yield from self._score(points_of(self.space.row, nodes, order[:size]), NO_FEATURES, 0)
            order, size = order[size:], min(2 * size, LARGEST_BATCH)
        self.lower_bound = min(limit, self.limit)
        self.has_tried_all = self.limit <= limit and not self.has_answer

    def _most_to_try(self) -> int:
        moves = self.space.moves[self.space.moves["step"] > 0]
        n_values = (moves["furthest"] - moves["nearest"]) / moves["step"] + 1
        n_points = np.log1p(np.bincount(moves["feature"], n_values)).sum()
        is_coarse = (n_values <= MANY_VALUES).all() or n_points <= np.log(MANY_POINTS)
        return MANY_POINTS if is_coarse or not self.has_answer else FEW_POINTS

    def _explore(self) -> Steps:
        """Go on from the pool's best points, until some rounds in a row have been stale."""
        if self.is_proved or self._pool.heights[ROW] == -np.inf:
            return
        space, visits = self.space, np.zeros((2, N_KEYS), np.int64)
        bases, n_wide, n_changes, n_stale = np.array([ROW]), 1, 0, 0
        changed, stale_from = list[int](), 0
        while True:
            pool, limit, height = self._pool, self.limit, self._pool.heights[BEST]
            strays = mutants(space, pool, limit, n_changes, n_stale) if n_changes != 1 else None
            tried = yield from self._round(Round(pool.take(bases), n_wide, limit, 1.0), strays)
            former, changed = changed, (abs(pool.cells[BEST] - space.row) > 0).nonzero()[0].tolist()
            n_changes = self._n_changes(len(changed))
            effort = min(n_changes, len(PATIENCE) - 1)
            before, after = (limit, self.limit) if n_changes else (-height, -pool.heights[BEST])
            is_new = n_changes == 1 and changed != former
            n_stale += 1
            if is_new or after < (1 - PROGRESS[effort]) * before:
                n_stale, stale_from = 0, self._n_predictions
            in_vain = (self._n_predictions - stale_from) * len(space.row) if n_stale > 1 else 0
            is_spent = n_stale >= PATIENCE[effort]
            is_spent |= 0 < n_changes <= FEW_CHANGES and in_vain > MOST_STALE_CELLS
            if is_spent or self.is_proved or self._n_predictions > BUDGET:
                return
            if n_changes == 1:  # no point of the pool could afford another change
                bases, n_wide = np.array([ROW, BEST]), 1
                continue
            to_beat = self.limit if self.limit < np.inf else pool.costs[BEST] or 1e300
            points = Points(*map(np.concatenate, zip(pool, *tried, strict=True)))
            self._pool = points.take(survivors(space, points, to_beat))
            bases, n_wide = choose_bases(space, self._pool, visits, to_beat, n_changes)

    def _n_changes(self, count: int) -> int:
        """Of the answer, and one more if a cheaper answer could afford that many; or 0."""
        return count + int((count + 1) * self._least_entry < self.limit) if self.has_answer else 0

    def _polish(self, zoom: float) -> Steps:
        """Sweep the best point's own changes in ever smaller windows, down to the gap.

        Without an answer they shrink further, since the target may be a thin band.
        """
        for _ in range(MOST_POLISHES):
            limit, least_zoom = self.limit, LEAST_ZOOM
            if self.has_answer and not self.is_proved:  # only distance can still be saved
                least_zoom = self._gap * limit / max(limit - self._least_entry, 1e-300)
            if self.best is None or self.is_proved or zoom < min(least_zoom, FIRST_ZOOM):
                return
            yield from self._round(Round(self._pool.take(np.array([BEST])), 0, limit, zoom))
            if self.limit >= limit * (1 - zoom / ZOOM_STEP):
                zoom /= ZOOM_STEP

    def _round(
        self, plan: Round, strays: Floats | None = None
    ) -> Generator[Floats, Floats, tuple[Points, ...]]:
        """Sweep each base, and then try the combinations that the sweeps suggest."""
        space = self.space
        cells, features, starts = sweep(space, plan, self._pool)
        cells = cells if strays is None else np.concatenate([cells, strays])
        swept = yield from self._score(cells, features, MOST_REPAIRS)
        if plan.n_wide:
            update_promise(space, plan, swept, features, starts)
        if self.limit <= 2 * self._least_entry:  # no second change is affordable
            return (swept,)
        plan = plan._replace(limit=self.limit)
        cells = combine(space, plan, swept, features, starts, self._bar)
        return swept, (yield from self._score(cells, NO_FEATURES, MOST_REPAIRS))

    def _screen(
        self, cells: Floats, pinned: Ints, most_repairs: int
    ) -> tuple[Points, Ints, Floats]:
        space = self.space
        broken = repair(space, cells, pinned, most_repairs) if len(space.constraints) else NO_FLAGS
        return screen(space, cells, broken, self._memory)

    def _score(
        self, cells: Floats, pinned: Ints, most_repairs: int
    ) -> Generator[Floats, Floats, Points]:
        points, digests, unknown = self._screen(cells, pinned, most_repairs)
        if len(unknown):
            fill_in(points, digests, (yield unknown), self._memory)
        self._n_predictions += len(cells)
        self._note(points)
        return points

    def _note(self, points: Points) -> None:
        self.limit = note_best(self._pool, points, self._bar, self.limit)
        self.has_answer = bool(self._pool.heights[BEST] >= self._bar)
        if self.has_answer:
            self.lower_bound = min(self.lower_bound, self.limit)
