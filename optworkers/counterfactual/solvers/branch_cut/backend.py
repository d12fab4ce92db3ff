"""The search, as the portfolio calls it."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from optworkers._util.arrays import Floats, Records
from optworkers.counterfactual.models.network import Network
from optworkers.counterfactual.problem import Instances, Problem
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.backend import (
    Attempts,
    Backend,
    Reach,
    no_instances,
)
from optworkers.counterfactual.solvers.branch_cut import allocation, state
from optworkers.counterfactual.solvers.branch_cut.presolve import Scores, prepare
from optworkers.counterfactual.solvers.branch_cut.tree import search_rows
from optworkers.counterfactual.solvers.networks import (
    REACH_SHARE,
    are_convex_or_concave,
    has_only_networks,
    score_networks,
)

# A reach only words a message, so it gets little work (rounds, times moves, times neurons), and is
# wanted to four digits.
REACH_WORK, REACH_GAP = 2_000_000, 1e-4
FEWEST_ROUNDS = 12
# A plain search gets this share of a row's time. If it leaves the row open, costs below these
# shares of the best answer's are ruled out in turn: a small budget gives tight cuts, so a pass is
# short, and leaves a lower bound or a better answer. Set on the matrix's "raise: 30 changes".
FIRST_SHARE, CEILINGS = 0.85, (0.4, 0.55, 0.7, 0.8, 0.9, 0.95, 1.0)
# Rough times of a row. Downhill is to lower a convex network, or to raise a concave one.
DOWNHILL_SECONDS, UPHILL_SECONDS = 1e-4, 2e-3


class BranchAndCut(Backend):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._signed = _signed_scores(problem)
        self._gap, self._is_warm = problem.search_gap, False

    @classmethod
    def supports(cls, problem: Problem) -> bool:
        return has_only_networks(problem) and are_convex_or_concave(problem)

    def describe(self, has_lower: bool, has_upper: bool) -> str:
        subject = "the network" if len(self._signed) == 1 else "each score"
        lowers, raises = self._goes(has_upper, has_lower), self._goes(has_lower, has_upper)
        needed = {"lowering search (tangent cuts)": lowers, "raising search (secant cuts)": raises}
        searches = [search for search, is_needed in needed.items() if is_needed]
        shapes = {1: "convex", -1: "concave, so the target is mirrored"}
        shape = " or ".join(shapes[s] for s in shapes if any(s == sign for _, sign in self._signed))
        if not any(network.hidden for network, _ in self._signed):
            subject, shape = "the model", "linear"
        return f"{' and '.join(searches)}: {subject} is {shape}"

    def seconds_per_row(self, has_lower: bool, has_upper: bool) -> float:
        raises = self._goes(has_lower, has_upper)
        return len(self._signed) * (UPHILL_SECONDS if raises else DOWNHILL_SECONDS)

    def warm_up(self) -> None:
        instances = no_instances(self.problem)
        search_rows(*self._search, self._raising, self._batch(instances, np.inf, False))
        self._is_warm = True

    def solve(self, instances: Instances, deadline: float) -> Attempts:
        hurried = instances._replace(seconds=FIRST_SHARE * instances.seconds)
        tasks, answers = self._run(hurried, deadline)
        outcome = (tasks[name].copy() for name in ("lower_bound", "stop", "seconds"))
        attempts = Attempts(tasks["cost"] < np.inf, answers, *outcome)
        for at in np.flatnonzero(attempts.stop != Stop.FINISHED).tolist():
            if at and time.monotonic() > deadline:
                return Attempts._make(values[:at] for values in attempts)
            single = instances.take(np.array([at]))
            single.ceiling[0] = min(single.ceiling[0], tasks["cost"][at])
            self._search_in_stages(single, Attempts._make(v[at : at + 1] for v in attempts))
        return attempts

    def reach(self, instances: Instances) -> Reach:
        rises = instances.lower[:, 0] > -np.inf
        edge = np.where(rises, instances.lower[:, 0], instances.upper[:, 0])
        sense = np.where(rises, 1, -1)
        unpriced = instances._replace(
            limits=instances.limits.free(),
            ceiling=np.full(len(edge), np.inf),
            known_bound=np.zeros(len(edge)),
            seconds=REACH_SHARE * instances.seconds,
        )
        tasks, answers = self._run(unpriced, np.inf, seeks_reach=True)
        shortfall = tasks["lower_bound"] / abs(self._scores.factors[0])
        with np.errstate(invalid="ignore"):
            bound = np.where(
                shortfall > instances.tolerance[:, 0], edge - sense * shortfall, sense * np.inf
            )
        bound = np.where(np.isinf(shortfall), -sense * np.inf, bound)
        attained = np.where(np.isinf(tasks["cost"]), np.nan, self.problem.score(answers)[:, 0])
        return Reach(attained, bound, tasks["seconds"])

    def _goes(self, if_convex: bool, if_concave: bool) -> bool:
        """Given which ends the target has, whether any mirrored score has the first of them."""
        return any(if_convex if sign > 0 else if_concave for _, sign in self._signed)

    @cached_property
    def _scores(self) -> Scores:
        return prepare(self._signed, self.problem.space)

    @cached_property
    def _search(self) -> state.SearchState:
        return allocation.new_search(self.problem.space, self._scores)

    @cached_property
    def _raising(self) -> state.Raising | None:
        return allocation.new_raising(self._search) if self._goes(*self.problem.ends) else None

    def _search_in_stages(self, single: Instances, attempt: Attempts) -> None:
        """Go on with one open row. Its ceiling follows the best cost, and shrinks its box."""
        shares: tuple[float, ...] = CEILINGS if single.ceiling[0] < np.inf else (1.0,)
        if attempt.stop[0] == Stop.NUMERICAL:
            shares = (1.0,) if attempt.found[0] else ()
        for share in shares:
            if share * single.ceiling[0] <= attempt.lower_bound[0]:
                continue
            if (left := single.seconds - attempt.seconds)[0] <= 0:
                attempt.stop[0] = Stop.TIME_LIMIT
                return
            asked = single._replace(seconds=left, ceiling=share * single.ceiling)
            (task,), (answer,) = self._run(asked, np.inf)
            if task["cost"] < single.ceiling[0]:
                single.ceiling[0], attempt.found[0], attempt.answers[0] = task["cost"], True, answer
            attempt.seconds[0] += task["seconds"]
            attempt.lower_bound[0] = max(attempt.lower_bound[0], task["lower_bound"])
            attempt.stop[0] = task["stop"]
            is_proved = task["lower_bound"] >= (1 - 1.001 * self._gap) * single.ceiling[0]
            if is_proved or task["stop"] != Stop.FINISHED:
                return

    def _run(
        self, instances: Instances, deadline: float, seeks_reach: bool = False
    ) -> tuple[Records, Floats]:
        """The tasks and answers of the rows that were searched."""
        if not self._is_warm:
            self.warm_up()
        batch = self._batch(instances, deadline, seeks_reach)
        row = self._search.row._replace(excluded=np.zeros(instances.excluded.shape[1:], bool))
        row.clock[state.CANCELLED] = False
        # Python hears Ctrl-C only outside a kernel, so the kernel gets a thread of its own.
        with ThreadPoolExecutor(1) as thread:
            try:
                search = self._search._replace(row=row)
                done = thread.submit(search_rows, *search, self._raising, batch).result()
            finally:
                row.clock[state.CANCELLED] = True
        return batch.tasks[:done], batch.answers[:done]

    def _batch(self, instances: Instances, deadline: float, seeks_reach: bool) -> state.RowBatch:
        space, limits, search = self.problem.space, instances.limits, self._search
        goal, orders = search.row.goal, np.zeros(1, state.ORDERS)[0]
        gap = self._gap
        goal["sparsity"], goal["gap"] = (0, REACH_GAP) if seeks_reach else (space.sparsity, gap)
        cap = np.inf if space.max_changes is None else space.max_changes
        goal["max_changes"] = min(cap, len(space.features))
        affordable = REACH_WORK // (len(search.moves) * search.requirements.origin.size)
        orders["most_rounds"] = max(affordable, FEWEST_ROUNDS) if seeks_reach else 2**62
        orders["seeks_reach"], orders["deadline"] = seeks_reach, deadline
        # A vertex has an interior coordinate for each score, and for each constraint that it meets.
        n_constraints = space.terms[:, space.steps == 0].any(axis=1).sum()
        orders["partials"] = len(self._signed) - seeks_reach + n_constraints

        tasks = np.zeros(len(limits.rows), state.TASK)
        tasks["cutoff"], tasks["known_bound"] = (1 - gap) * instances.ceiling, instances.known_bound
        tasks["limit"] = instances.seconds
        factors = self._scores.factors
        lower, upper = factors * instances.lower, factors * instances.upper
        ends = np.where(factors > 0, [lower, upper], [upper, lower])
        return state.RowBatch(
            rows=limits.rows,
            inputs=space.encode(limits.rows),
            low=limits.low,
            high=limits.high,
            prices=limits.prices.up.copy(),
            least=np.hstack([limits.least, -limits.most]).compress(
                allocation.written_sides(space), 1
            ),
            targets=np.stack([*ends, abs(factors) * instances.tolerance], axis=2),
            excluded=instances.excluded,
            tasks=tasks,
            answers=limits.rows.copy(),
            orders=orders,
        )


def _signed_scores(problem: Problem) -> list[tuple[Network, float]]:
    """Each score, negated where that makes it convex; and its sign."""
    return [
        (own, 1.0) if own.is_convex else (own.negated(), -1.0) for own in score_networks(problem)
    ]
