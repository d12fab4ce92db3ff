"""The action space and its table of moves, against plain Python."""

import numpy as np
from pytest import approx

from optworkers.counterfactual.problem import ActionSpace, Feature, Problem
from optworkers.counterfactual.problem.moves import apply_moves, effects, list_moves, offers
from optworkers.counterfactual.solvers.milp.backend import Milp
from tests.counterfactual import cases
from tests.counterfactual.forests import random_ensemble
from tests.counterfactual.priced import (
    assert_cheapest,
    cost_of_change,
    every_point,
    random_priced,
    true_cost,
)


def test_costs_and_rules_are_those_of_the_price_list():
    for seed in range(60):
        case = random_priced(np.random.default_rng(seed))
        points = every_point(case)
        limits = case.limits.take(np.zeros(len(points), int))
        allowed = case.space.allows(limits, points)
        costs = np.where(allowed, case.space.cost(limits, points), np.inf)
        assert costs.tolist() == approx([true_cost(case, point) for point in points]), seed
        assert case.space.can_meet(case.limits).all() or not allowed.any()


def test_the_table_lists_each_single_change_once_with_its_price_and_its_terms():
    for seed in range(60):
        case = random_priced(np.random.default_rng(seed))
        (space, row, _), limits, listed = case, case.limits, []
        moves = list_moves(space)
        _, nearest, furthest, price, fee = np.array(offers(moves, limits))[:, 0]
        terms = effects(moves, row, space.input_terms)
        for move in np.flatnonzero(furthest):
            for amount in np.arange(nearest[move], furthest[move] + 0.5):
                answer = apply_moves(moves, limits, amount * np.eye(len(fee))[[move]])
                at = moves.feature[move]
                listed.append((at, answer[0, at], fee[move] + price[move] * amount))
                assert amount * terms[:, move] == approx(space.totals(limits, answer)[0])
        expected = [
            (at, value, cost)
            for at, feature in enumerate(space.features)
            for value in np.unique(every_point(case)[:, at])
            if value != row[at] and (cost := cost_of_change(case, feature, row[at], value)) < np.inf
        ]
        assert np.ravel(sorted(listed)) == approx(np.ravel(expected)), seed


def test_rows_share_their_prices_unless_a_column_gives_one():
    rows, features = np.zeros((3, 1)), [(Feature("x", 0, 1, weight_up=w),) for w in (2.0, "w")]
    shared, own = (ActionSpace(f).limits(rows, {"w": np.arange(3.0)}) for f in features)
    assert len(shared.prices.rates) == 1
    assert shared.take(np.array([2, 0])).prices.up.tolist() == [[2], [2]]
    assert own.take(np.array([2, 0])).prices.up.tolist() == [[2], [0]]


def test_highs_finds_the_cheapest_answer_on_a_price_list():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        case = random_priced(rng)
        network = cases.predictor_of(
            cases.random_network(rng, case.space.n_inputs, (3,)), case.space
        )
        model = network if seed % 2 else random_ensemble(rng, case.space)[0]
        assert_cheapest(Milp, Problem(case.space, (model,)), case)
