"""Builds a search's arrays for a problem."""

import numpy as np

from optworkers.counterfactual.problem import Categorical, Problem
from optworkers.counterfactual.search import state
from optworkers.counterfactual.search.enclosure import FIRST_FORM
from optworkers.counterfactual.search.presolve import input_sizes, presolve
from optworkers.counterfactual.wiring import aligned_zeros, new_pass

# A row that outgrows one of these goes to HiGHS. Memory is taken only as it is used.
STACK_DOUBLES = 16_000_000
CUT_DOUBLES = 16_000_000
MOST_CUTS = 16_384
MOST_TIGHT_CUTS = 1024


def new_search(problem: Problem) -> state.Search:
    network = presolve(problem)
    wiring, moves = network.wiring, _new_moves(problem)
    rules = _new_rules(problem, np.append(input_sizes(network), 0))
    n_variables, n_features = len(moves.feature), len(problem.features)
    n_constraints, n_places = len(rules.least), len(wiring.bias)
    n_cuts = min(MOST_CUTS, max(CUT_DOUBLES // n_variables, 2 * MOST_TIGHT_CUTS))
    n_tight = min(MOST_TIGHT_CUTS, n_variables + 1)

    def by_variable(dtype: type = float) -> np.ndarray:
        return np.zeros(n_variables + 1, dtype)

    row = state.Row(
        start=np.zeros(n_features),
        inputs=np.zeros(network.n_inputs + 1),
        levels=aligned_zeros(n_places),
        terms=np.zeros((n_constraints, n_variables)),
        least=np.zeros(n_constraints),
        magnitude=np.zeros(n_constraints),
        excluded=np.zeros((problem.alternatives, n_features), bool),
        allowance=np.zeros(problem.alternatives, np.int64),
        best=np.zeros(n_variables),
        goal=state.new_goal(problem.network.is_convex),
    )
    node = state.Node(
        live=by_variable(np.uint32),
        low=by_variable(),
        high=by_variable(),
        state=by_variable(np.int64),
        value=by_variable(),
        reduced=by_variable(),
        support=by_variable(np.uint32),
        at=state.new_place(),
    )
    cuts = state.Cuts(
        coefficients=np.zeros((n_cuts, n_variables)),
        least=np.zeros(n_cuts),
        tolerance=np.zeros(n_cuts),
        is_count=np.zeros(n_cuts, bool),
        tight=by_variable(np.int64),
        multiplier=by_variable(),
        size=state.new_record(count=np.int64, shared=np.int64, tight=np.int64),
    )
    tableau = state.Tableau(
        entries=np.zeros((n_tight, n_variables)),
        basic=np.zeros(n_tight, np.int64),
        nonbasic=by_variable(np.int64),
        heading=by_variable(),
        width=by_variable(),
        reduced=by_variable(),
        ratios=by_variable(),
        candidates=by_variable(np.int64),
        size=state.new_record(rows=np.int64, columns=np.int64),
    )
    scratch = state.Scratch(
        slopes=by_variable(),
        trial=by_variable(),
        levels=aligned_zeros(n_places),
        taken=np.zeros(n_features, bool),
        surplus=np.zeros(n_constraints),
    )
    stack = np.empty(STACK_DOUBLES)
    budgets = state.Budgets(
        open_moves=by_variable(np.uint32),
        charges=np.zeros((3, n_variables)),
        allowed=np.zeros(3),
        at=state.new_record(n_open=np.int64),
    )
    hull = state.Hull(
        budgets=budgets,
        centre=by_variable(),
        size=by_variable(),
        charge=by_variable(),
        group=by_variable(np.int64),
        rate=np.zeros(3),
    )
    enclosure = _new_enclosure(budgets, n_variables, n_places)
    return state.Search(
        wiring,
        new_pass(wiring),
        rules,
        moves,
        row,
        node,
        cuts,
        tableau,
        scratch,
        stack,
        enclosure,
        hull,
    )


def _new_enclosure(budgets: state.Budgets, n_variables: int, n_places: int) -> state.Enclosure:
    return state.Enclosure(
        lower=np.zeros(n_places),
        upper=np.zeros(n_places),
        forms=aligned_zeros(FIRST_FORM + n_variables + n_places, n_places),
        budgets=budgets,
        gains=np.zeros(n_variables),
        rates=np.zeros(n_variables),
        levels=np.zeros(n_places),
        looseness=np.zeros(n_places),
    )


def _new_moves(problem: Problem) -> state.Moves:
    no_column = problem.network.n_inputs
    listed = [(-1, no_column, 0, 0, True), (-1, no_column, 0, 0, False)]  # COUNT and SHORTFALL
    for position, feature in enumerate(problem.features):
        first = problem.first_inputs[position]
        if isinstance(feature, Categorical):
            for level in feature.destinations:
                offset = level - feature.drop_first
                listed.append(
                    (position, first + offset if offset >= 0 else no_column, 0, level, True)
                )
        elif not feature.immutable:
            listed += [(position, first, heading, 0, feature.integer) for heading in (1, -1)]
    features, columns, headings, levels, whole = zip(*listed, strict=True)
    return state.Moves(
        feature=np.array(features, np.int64),
        column=np.array(columns, np.int64),
        heading=np.array(headings, float),
        level=np.array(levels, float),
        whole=np.array(whole, bool),
        unit=np.zeros(len(listed)),
        vacated=np.full(len(listed), no_column, np.int64),
        cost=np.zeros(len(listed)),
        size=np.zeros(len(listed)),
        counted=np.zeros(len(listed), bool),
    )


def _new_rules(problem: Problem, column_sizes: np.ndarray) -> state.Rules:
    n_features = len(problem.features)
    first_level = np.array(
        [f.drop_first if isinstance(f, Categorical) else -1 for f in problem.features], np.int64
    )
    sides = [(c.terms, c.low) for c in problem.constraints if c.low > -np.inf]
    sides += [(-c.terms, -c.high) for c in problem.constraints if c.high < np.inf]
    max_changes = (
        n_features if problem.max_changes is None else min(problem.max_changes, n_features)
    )
    # A vertex has one interior coordinate for the budget, and one for each constraint.
    partials = 1 + len(problem.constraints)
    return state.Rules(
        price=problem.prices,
        first_column=problem.first_inputs - np.maximum(first_level, 0),
        first_level=first_level,
        column_sizes=column_sizes,
        terms=np.array([terms for terms, _ in sides], float).reshape(len(sides), n_features),
        least=np.array([least for _, least in sides], float),
        limits=state.new_limits(problem.sparsity, 0.999 * problem.gap, max_changes, partials),
    )
