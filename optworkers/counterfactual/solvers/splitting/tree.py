"""The branch and bound of some rows, whose best boxes are solved side by side in rounds."""

import time
from collections.abc import Callable

import numpy as np

from optworkers._util.arrays import Flags, Floats, Ints
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.acceptance import solves
from optworkers.counterfactual.solvers.backend import Attempts, Backend
from optworkers.counterfactual.solvers.splitting.branching import Branching
from optworkers.counterfactual.solvers.splitting.relaxation import Boxes, Relaxation
from optworkers.counterfactual.solvers.splitting.tape import Mode

# A row solves so many boxes in a round, and more as its tree grows, to spread Python's overhead.
FEWEST_AT_ONCE, GROWTH, MOST_AT_ONCE = 3, 0.125, 128
MOST_OPEN_BOXES, MOST_STUCK = 20_000, 50  # of one row
MOST_UNDEFINED = 6  # formulas at one row; each doubles its first boxes
# A row is hard after so many boxes, so many with no answer, or this share of its time.
HARD_BOXES, FRUITLESS_BOXES, HARD_SHARE = 200, 40, 0.2
BOX_SHARE = 0.25  # of a row's remaining time, for a round
# A relaxed answer is tried with each move lengthened by a share of itself and one of its value.
STRETCHES = np.array([[0, 0], [1e-9, 1e-11], [0, 5e-7], [2e-5, 0], [3e-4, 0], [5e-3, 0], [0.1, 0]])
# The first ones may leave a ratio so close to a threshold that a pipeline in float32 puts it on the
# other side. This share of the gap is spent to avoid them.
N_CLOSE, CLEARANCE_SHARE = 2, 0.5


class Trees:
    def __init__(
        self, problem: Problem, relaxation: Relaxation, branching: Branching, instances: Instances
    ) -> None:
        self._problem, self._relaxation, self._branching = problem, relaxation, branching
        self._instances, self._attempts = instances, Attempts.blank(instances)
        count, rows = len(instances.scores), instances.limits.rows
        self._costs = instances.ceiling.copy()
        self._floors = np.full(count, np.inf)  # the least bound of the boxes that were set aside
        self._n_solved, self._n_stuck = np.zeros((2, count), np.int64)
        self._attempts.stop[:] = Stop.NUMERICAL
        self._has_guessed = np.full(count, relaxation.is_exact)
        self._extents, derived = relaxation.extents(instances.limits), problem.space.derived
        self._values = np.column_stack([derived.value(at, rows) for at in derived.formulas])
        self._drifts = np.nan_to_num(rows[:, relaxation.results] - self._values)

    def solve(self, deadline: float, guesser: Callable[[], Backend]) -> Attempts:
        """Past the deadline, only the first row that is still open goes on."""
        attempts, frontier = self._attempts, self.roots()
        n_kept = len(attempts.found)
        while len((frontier := self._pruned(frontier)).row):
            started = time.monotonic()
            if started > deadline and n_kept == len(attempts.found):
                n_kept = int(frontier.row.min()) + 1
                frontier = frontier.take(frontier.row < n_kept)
            chosen, frontier = self._best_of(frontier)
            before = attempts.seconds.sum()
            frontier = Boxes.concatenate(frontier, self._expand(chosen))
            overhead = time.monotonic() - started - (attempts.seconds.sum() - before)
            np.add.at(attempts.seconds, chosen.row, max(overhead, 0) / len(chosen.row))
            np.add.at(self._n_solved, chosen.row, 1)
            self._guess(np.unique(frontier.row), guesser)
        attempts.lower_bound[:] = np.minimum(self._floors, self._costs)
        attempts.stop[self._is_settled(self._floors, self._costs)] = Stop.FINISHED
        return attempts.take(slice(n_kept))

    def roots(self) -> Boxes:
        """A box for each row. Where a formula is undefined at the row, it may stay so, or not."""
        limits, relaxation = self._instances.limits, self._relaxation
        rows, space, tape = limits.rows, self._problem.space, relaxation.tape
        ends = np.stack([end[:, relaxation.variables] for end in (limits.low, limits.high)], axis=2)
        is_held = space.derived.held(rows)[:, relaxation.results]
        is_undefined = np.isnan(self._values) & ~is_held
        modes = np.where(is_held, Mode.HELD.value, Mode.UNDEFINED.value * is_undefined)
        row, formula = np.nonzero(modes)
        whole = np.where(np.isnan(ends), [-np.inf, np.inf], ends)
        ends[row, tape.result[formula]] = rows[row, relaxation.results[formula], None]
        bound = self._instances.known_bound.copy()
        boxes = Boxes(np.arange(len(rows)), np.ascontiguousarray(ends), modes, bound)
        is_too_many = is_undefined.cumsum(axis=1) > MOST_UNDEFINED
        self._floors[is_too_many[:, -1]] = bound[is_too_many[:, -1]]
        for at in np.flatnonzero(is_undefined.any(axis=0)):
            twins = boxes.take((is_undefined & ~is_too_many)[boxes.row, at])
            twins.modes[:, at] = Mode.FOLLOWS
            twins.ends[:, tape.result[at]] = whole[twins.row, tape.result[at]]
            boxes = Boxes.concatenate(boxes, twins)
        return boxes

    def relaxed(self, boxes: Boxes) -> tuple[Instances, Flags, Flags]:
        outer = self._instances.take(boxes.row)
        return self._relaxation.instances(
            outer, self._drifts[boxes.row], self._extents[boxes.row], boxes
        )

    def _is_settled(self, bounds: Floats, costs: Floats) -> Flags:
        return bounds >= (1 - self._problem.search_gap) * costs

    def _set_aside(self, boxes: Boxes, which: Flags) -> Boxes:
        """Returns the others."""
        if not which.any():
            return boxes
        np.minimum.at(self._floors, boxes.row[which], boxes.bound[which])
        return boxes.take(~which)

    def _pruned(self, boxes: Boxes) -> Boxes:
        boxes = self._set_aside(boxes, self._is_settled(boxes.bound, self._costs[boxes.row]))
        counts, attempts = np.bincount(boxes.row, minlength=len(self._costs)), self._attempts
        is_late = (attempts.seconds >= self._instances.seconds) & (counts > 0)
        attempts.stop[counts > MOST_OPEN_BOXES] = Stop.WORK_LIMIT
        attempts.stop[is_late] = Stop.TIME_LIMIT
        return self._set_aside(boxes, (is_late | (counts > MOST_OPEN_BOXES))[boxes.row])

    def _best_of(self, frontier: Boxes) -> tuple[Boxes, Boxes]:
        """The boxes of this round, and the rest."""
        order = np.lexsort((frontier.bound, frontier.row))
        rows = frontier.row[order]
        quota = np.minimum(FEWEST_AT_ONCE + GROWTH * self._n_solved[rows], MOST_AT_ONCE)
        is_chosen = np.arange(len(rows)) - rows.searchsorted(rows) < quota
        return frontier.take(order[is_chosen]), frontier.take(order[~is_chosen])

    def _expand(self, boxes: Boxes) -> Boxes:
        """Solve the boxes, keep what answers they lead to, and return their children."""
        self._narrow_by_cost(boxes)
        inner, is_open, is_vast = self.relaxed(boxes)
        if not is_open.all():
            boxes, inner, is_vast = boxes.take(is_open), inner.take(is_open), is_vast[is_open]
        if len(rows := boxes.row) == 0:
            return boxes
        left = (self._instances.seconds - self._attempts.seconds)[rows] / np.bincount(rows)[rows]
        share = 1.0 if self._relaxation.is_exact else BOX_SHARE
        tried = self._relaxation.solve(
            inner._replace(ceiling=self._costs[rows], seconds=share * left)
        )
        np.add.at(self._attempts.seconds, rows, tried.seconds)
        self._try_answers(rows[tried.found], tried.answers[tried.found])

        proves = ~is_vast.any(axis=1)
        boxes.bound[proves] = tried.lower_bound[proves]
        is_live = ~self._is_settled(boxes.bound, self._costs[rows])
        # A search that gave up on a box may manage its halves.
        is_stuck = is_live & (tried.stop != Stop.FINISHED)
        np.add.at(self._n_stuck, rows, is_stuck)
        splits_anyway = is_stuck & (self._n_stuck[rows] <= MOST_STUCK)
        at = np.flatnonzero(is_live & (tried.found | ~proves | splits_anyway))
        children, is_split = boxes.take(at), np.zeros(len(rows), bool)
        if len(at):
            own = self._instances.limits.rows[rows[at]], tried.take(at), is_vast[at]
            children, is_split[at] = self._branching.children(children, *own)
        self._attempts.stop[rows[is_stuck & ~is_split]] = tried.stop[is_stuck & ~is_split]
        goes_again = is_live & ~is_split & (tried.stop == Stop.TIME_LIMIT)
        self._set_aside(boxes, ~is_split & ~goes_again)
        return Boxes.concatenate(children, boxes.take(goes_again))

    def _guess(self, rows: Ints, guesser: Callable[[], Backend]) -> None:
        """A hard row gets an answer from the search through `predict`, to keep or to beat."""
        attempts, limit = self._attempts, self._instances.seconds[rows]
        is_hard = self._n_solved[rows] >= np.where(
            attempts.found[rows], HARD_BOXES, FRUITLESS_BOXES
        )
        is_hard |= attempts.seconds[rows] >= HARD_SHARE * limit
        is_hard &= ~self._has_guessed[rows]
        if not is_hard.any():
            return
        rows, seconds = rows[is_hard], (limit - attempts.seconds[rows])[is_hard]
        own = self._instances.take(rows)._replace(ceiling=self._costs[rows], seconds=seconds)
        tried = guesser().solve(own, np.inf)
        self._has_guessed[rows] = True
        attempts.seconds[rows] += tried.seconds
        if tried.found.any():
            self._try_answers(rows[tried.found], tried.answers[tried.found])

    def _narrow_by_cost(self, boxes: Boxes) -> None:
        """Cut off what costs more than the row's best answer, given the moves that are forced."""
        is_raw, limits = self._relaxation.is_raw, self._instances.limits
        cells = boxes.row[:, None], self._relaxation.variables[is_raw]
        own, ends, prices = limits.rows[cells], boxes.ends[:, is_raw], limits.prices
        forced = prices.of_changes(*cells, own, np.clip(own, ends[..., 0], ends[..., 1]))
        np.maximum(boxes.bound, forced.sum(axis=1), out=boxes.bound)
        spare = (self._costs[boxes.row] - forced.sum(axis=1))[:, None] + forced
        lines = prices.line[cells[0]], cells[1]
        with np.errstate(divide="ignore", invalid="ignore"):
            up, down = np.moveaxis(
                (spare - prices.fees[lines])[..., None] / prices.rates[lines], 2, 0
            )
        boxes.ends[:, is_raw, 0] = np.fmax(ends[..., 0], own - np.maximum(down, 0))
        boxes.ends[:, is_raw, 1] = np.fmin(ends[..., 1], own + np.maximum(up, 0))

    def _try_answers(self, rows: Ints, relaxed: Floats) -> None:
        space, limits = self._problem.space, self._instances.limits
        own = limits.rows[rows]
        moves = np.where(space.is_category, 0, np.nan_to_num(relaxed - own))
        of_move, of_value = STRETCHES.T[..., None, None]
        is_operand = np.isin(np.arange(own.shape[1]), self._relaxation.variables)
        points = (
            relaxed + of_move * moves + of_value * np.sign(moves) * np.abs(relaxed) * is_operand
        )
        points = np.clip(points, limits.low[rows], limits.high[rows]).reshape(-1, own.shape[1])
        instances = self._instances.take(rows := np.tile(rows, len(STRETCHES)))
        points = space.snap(instances.limits.rows, points)
        costs = space.cost(instances.limits, points)
        is_close = np.arange(len(rows)) < N_CLOSE * len(relaxed) * self._relaxation.has_only_trees
        ranks = costs * (1 + is_close * CLEARANCE_SHARE * self._problem.search_gap)
        at = np.flatnonzero(ranks < self._costs[rows])
        at = at[solves(self._problem, instances.take(at), points[at])]
        at = at[np.argsort(-ranks[at], kind="stable")]  # the cheapest is written last
        self._attempts.found[rows[at]], self._attempts.answers[rows[at]] = True, points[at]
        self._costs[rows[at]] = costs[at]
