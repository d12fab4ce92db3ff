"""The search of one row. It yields the points that it wants scored, and is sent their heights."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from optworkers._util.arrays import Floats, Ints
from optworkers.counterfactual.solvers.black_box import knapsack, neighbours
from optworkers.counterfactual.solvers.black_box.enumeration import list_cheaper, points_of
from optworkers.counterfactual.solvers.black_box.pool import N_KEYS, Points, choose, survivors
from optworkers.counterfactual.solvers.black_box.repair import repair_and_price
from optworkers.counterfactual.solvers.black_box.row_space import SEED, RowSpace, price

Steps = Generator[Floats, Floats, None]

BUDGET = 150_000  # predictions for one row, which few rows come near
# How many cheaper points are tried for a proof: always, and where no move has many values.
FEW_POINTS, MANY_POINTS, MANY_VALUES = 2_048, 200_000, 1_000
FIRST_BATCH, LARGEST_BATCH = 32, 4_096

# The rest were chosen beside proved optima; see benchmarks/counterfactual_black_box.py.
WIDE_BASES, NARROW_BASES = 5, 3  # in a round, at most
PROBES_PER_MOVE, FEWEST_PROBES, MOST_PROBES = 2, 48, 2_000  # of a wide sweep
ROW_PROBES = 4  # times as many from the row itself, where each may be an answer
NEARBY_PROBES = 10  # each way, for each change
KNAPSACK_RUNS, MUTANTS, DONORS = 4, 8, 12
FLAT_HEIGHTS, FLAT_BOOST = 3, 8  # with so few heights sweeps tell little, so mutants do more
STRETCH = 1.02  # a probe overshoots its threshold, so points this much too dear are tried
PROGRESS = 1e-3  # a round that gains less than this share is stale
PATIENCE = (2, 2, 4, 10, 16)  # stale rounds in a row, by the number of changes
PATIENCE_WITHOUT_ANSWER = 10
ZOOM, LEAST_ZOOM, MOST_POLISHES = 10.0, 1e-9, 16


class Base(NamedTuple):
    cells: Floats
    cost: float
    height: float
    is_wide: bool = False  # whether its sweep tries new moves too


class RowSearch:
    """Its attributes hold the best so far, so it can be given up at any step."""

    def __init__(self, space: RowSpace, height: float, ceiling: float, gap: float) -> None:
        self.space, self._gap = space, gap
        self.answer: Base | None = None
        self.highest: Base | None = None  # of the allowed points within the ceiling
        self.limit = ceiling * (1 + 1e-12) + 1e-300  # only cheaper points are of use
        self.has_tried_all = False  # below the limit
        self.n_predictions = 0
        moves = space.moves
        entry_costs = moves["fee"] + moves["price"] * moves["nearest"]
        self.lower_bound = self._least_entry = entry_costs.min(initial=np.inf)
        self._continuous_from = entry_costs[moves["step"] == 0].min(initial=np.inf)
        self._bar = 0.0  # the height of an answer
        self._pool = Points(space.row[None], np.zeros(1), np.array([height]))
        self._row = Base(space.row, 0.0, height, is_wide=True)
        self._keys = np.zeros(1, np.int64)
        self._promise = np.full(len(moves), 1.001)
        if price(space, space.row) == 0:
            self._note(self._pool)

    @property
    def is_proved(self) -> bool:
        return bool(self.lower_bound >= (1 - self._gap) * self.limit)

    def cheapest(self) -> Steps:
        yield from self._try_all(FEW_POINTS)
        yield from self._explore()
        yield from self._polish()
        if self.limit <= self._continuous_from:
            yield from self._try_all(self._most_to_try())

    def nearest(self) -> Steps:
        """Get as high as it can, and then as high as that for less."""
        yield from self.cheapest()
        if self.highest and not self.answer and not self.has_tried_all:
            self.answer, self._bar, self.limit = (
                self.highest,
                self.highest.height,
                self.highest.cost,
            )
            self.lower_bound = 0.0
            yield from self._polish()

    def _try_all(self, most: int) -> Steps:
        """Try the points below the limit by rising cost, up to the first continuous move."""
        limit = min(self.limit, self._continuous_from)
        if limit <= self.lower_bound or len(nodes := list_cheaper(self.space, limit, most)) == 0:
            self.has_tried_all |= self.limit <= self.lower_bound and not self.answer
            return
        order, size = np.argsort(nodes["cost"], kind="stable")[1:], FIRST_BATCH
        while len(order) and nodes["cost"][order[0]] < self.limit:
            self.lower_bound = max(self.lower_bound, nodes["cost"][order[0]])
            yield from self._score(*points_of(self.space, nodes, order[:size]))
            order, size = order[size:], min(2 * size, LARGEST_BATCH)
        self.lower_bound = min(limit, self.limit)
        self.has_tried_all = self.limit <= limit and not self.answer

    def _most_to_try(self) -> int:
        moves = self.space.moves[self.space.moves["step"] > 0]
        n_values = (moves["furthest"] - moves["nearest"]) / moves["step"] + 1
        n_points = np.log1p(np.bincount(moves["feature"], n_values)).sum()
        is_coarse = (n_values <= MANY_VALUES).all() or n_points <= np.log(MANY_POINTS)
        return MANY_POINTS if is_coarse else FEW_POINTS

    def _explore(self) -> Steps:
        """Go on from the pool's best points, until some rounds in a row have been stale."""
        if self.is_proved or self._row.height == -np.inf:
            return
        random, visits = np.random.default_rng(SEED), np.zeros((2, N_KEYS), np.int64)
        bases, n_stale = [self._row], 0
        while True:
            limit, shortfall = self.limit, -self.highest.height if self.highest else np.inf
            donors = self._pool.cells[random.integers(len(self._keys), size=DONORS)]
            yield from self._round(bases, donors, self._mutants(random, n_stale))
            has_gained = self.limit < (1 - PROGRESS) * limit
            if self.highest and not self.answer:
                has_gained = -self.highest.height < (1 - PROGRESS) * shortfall
            n_stale = 0 if has_gained else n_stale + 1
            if self.is_proved or n_stale >= self._patience() or self.n_predictions > BUDGET:
                return
            bases = self._next_bases(random, visits)

    def _n_changes(self) -> int:
        """Of the best answer, and one more if a cheaper answer could afford that many."""
        count = np.count_nonzero(abs(self.answer.cells - self.space.row) > 0) if self.answer else 0
        return int(count + ((count + 1) * self._least_entry < self.limit))

    def _patience(self) -> int:
        if not self.answer:
            return PATIENCE_WITHOUT_ANSWER
        return PATIENCE[min(self._n_changes(), len(PATIENCE) - 1)]

    def _next_bases(self, random: np.random.Generator, visits: Ints) -> list[Base]:
        """Wide sweeps start up to one change short of the limit, and narrow ones near it."""
        n_changes, to_beat = max(self._n_changes(), 1), self._to_beat()
        bases, wide, narrow = [], [1.0, random.uniform(0.3, 1)], []
        if self.answer:
            bases = [self.answer, self._row] if random.random() * n_changes < 1.5 else [self.answer]
            wide = (
                1 - random.uniform(-0.1, 1.3, min(2 * n_changes - 2, WIDE_BASES)) / n_changes
            ).tolist()
            narrow = random.uniform(0.97, 1.15, min(n_changes, NARROW_BASES)).tolist()
        for is_wide, shares in ((True, wide), (False, narrow)):
            for share in shares:
                at = choose(
                    self.space, self._pool, self._keys, visits[int(is_wide)], share * to_beat
                )
                bases += [self._base(at, is_wide)] if at >= 0 else []
        return bases

    def _mutants(self, random: np.random.Generator, n_stale: int) -> Floats:
        space, limit, pool = self.space, self.limit, self._pool
        if not self.answer:
            start = self.highest.cells if self.highest and n_stale % 2 else space.row
            return neighbours.mutants(
                space, start, limit, 2 * MUTANTS * (1 + 8 * n_stale), 2 * len(start)
            )
        count = MUTANTS * min(self._n_changes() - 1, 4)
        if len(np.unique(pool.heights)) > FLAT_HEIGHTS:
            return neighbours.mutants(space, self.answer.cells, limit, count, 1)
        starts = [self.answer.cells, *random.permutation(pool.cells[pool.heights >= 0])[:2]]
        return np.concatenate(
            [neighbours.mutants(space, x, limit, FLAT_BOOST * count, 2) for x in starts]
        )

    def _polish(self) -> Steps:
        """Sweep the best point's own changes in ever smaller windows, down to the gap.

        Without an answer they shrink further, since the target may be a thin band.
        """
        zoom = 1.0
        for _ in range(MOST_POLISHES):
            base, before = self.answer or self.highest, self.limit
            if (
                not base
                or self.is_proved
                or (self.answer and zoom < self._gap)
                or zoom < LEAST_ZOOM
            ):
                return
            yield from self._round([base], zoom=zoom)
            if self.limit >= before * (1 - zoom / ZOOM):
                zoom /= ZOOM

    def _round(
        self,
        bases: list[Base],
        donors: Floats | None = None,
        mutants: Floats | None = None,
        zoom: float = 1.0,
    ) -> Steps:
        """Sweep each base, and then try the combinations that each sweep suggests."""
        space = self.space
        probes = [self._probes(base, donors, zoom) for base in bases]
        blocks = [
            neighbours.with_each(base.cells, *own) for base, own in zip(bases, probes, strict=True)
        ]
        features = [own[0] for own in probes]
        if mutants is not None:
            blocks, features = [*blocks, mutants], [*features, np.full(len(mutants), -1)]
        cells = np.concatenate(blocks)
        swept = yield from self._score(
            cells, repair_and_price(space, cells, np.concatenate(features))
        )

        blocks, start = [], 0
        for base, own in zip(bases, features, strict=False):
            cells, costs, heights = (values[start : start + len(own)] for values in swept)
            sweep = knapsack.Sweep(base.cells, cells, own, costs - base.cost, heights - base.height)
            start += len(own)
            if base.is_wide:
                knapsack.update_promise(space, sweep, self._promise)
            n_runs = KNAPSACK_RUNS if base.is_wide else 1
            blocks.append(
                knapsack.combinations(
                    space, sweep, self._bar - base.height, self._spare(base), n_runs
                )
            )
        cells = np.concatenate(blocks)
        combined = yield from self._score(
            cells, repair_and_price(space, cells, np.full(len(cells), -1))
        )
        if donors is not None:
            points = Points(*map(np.concatenate, zip(self._pool, swept, combined, strict=True)))
            kept, self._keys = survivors(space, points, self._to_beat())
            self._pool = Points(*(values[kept] for values in points))

    def _probes(self, base: Base, donors: Floats | None, zoom: float) -> tuple[Ints, Floats]:
        spare = self._spare(base) if zoom >= 1 else 0.0
        nearby = neighbours.nearby_probes(self.space, base.cells, spare, zoom, NEARBY_PROBES)
        if not base.is_wide or donors is None:
            return nearby
        promise = self._promise if base.cost else self._promise**0.3
        count = max(PROBES_PER_MOVE * len(promise), FEWEST_PROBES) * (
            1 if base.cost else ROW_PROBES
        )
        count = min(count, MOST_PROBES)
        new = neighbours.new_probes(self.space, base.cells, spare, promise, count, donors)
        return np.concatenate([nearby[0], new[0]]), np.concatenate([nearby[1], new[1]])

    def _spare(self, base: Base) -> float:
        """How much more than the base a point may cost."""
        return max((STRETCH if base.is_wide and base.cost else 1) * self.limit - base.cost, 0.0)

    def _to_beat(self) -> float:
        if self.limit < np.inf:
            return self.limit
        return self.highest.cost if self.highest and self.highest.cost else 1e300

    def _base(self, at: int, is_wide: bool) -> Base:
        return Base(self._pool.cells[at], self._pool.costs[at], self._pool.heights[at], is_wide)

    def _score(self, cells: Floats, costs: Floats) -> Generator[Floats, Floats, Points]:
        """The model never sees a point that breaks a rule. That has a height of minus infinity."""
        heights, obeys = np.full(len(costs), -np.inf), costs < np.inf
        points = Points(cells, costs, heights)
        if count := np.count_nonzero(obeys):
            heights[obeys] = yield (cells if count == len(costs) else cells[obeys])
            self.n_predictions += count
            self._note(points)
        return points

    def _note(self, points: Points) -> None:
        cells, costs, heights = points
        costs_of_answers = np.where(heights >= self._bar, costs, np.inf)
        if costs_of_answers[at := costs_of_answers.argmin()] < self.limit:
            self.answer, self.limit = Base(cells[at].copy(), costs[at], heights[at]), costs[at]
            self.lower_bound = min(self.lower_bound, self.limit)
        if not self.answer:
            heights = np.where(costs < self.limit, heights, -np.inf)
            at = np.where(heights == heights.max(), costs, np.inf).argmin()
            best = (self.highest.height, -self.highest.cost) if self.highest else (-np.inf, 0)
            if (heights[at], -costs[at]) > best:
                self.highest = Base(cells[at].copy(), costs[at], heights[at])
