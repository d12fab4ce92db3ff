"""Small random action spaces with price lists and levels in constraints, and all their answers.

Costs and rules are worked out here in plain Python, apart from `ActionSpace`.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from pytest import approx

from optworkers.counterfactual.problem import (
    ActionSpace,
    Constraint,
    Feature,
    Instances,
    LevelTerm,
    Switch,
)

LEVELS = tuple("abcd")


class Priced(NamedTuple):
    space: ActionSpace
    row: np.ndarray
    cells: dict  # the row's cell in each column that a feature names

    @property
    def limits(self):
        return self.space.limits(self.row[None], {k: np.array([v]) for k, v in self.cells.items()})

    def instance(self, problem, lower, upper):
        """The row as a backend takes it."""
        rows = self.row[None]
        ends = (np.full((1, problem.n_requirements), end) for end in (lower, upper, 1e-9))
        figures = np.array([[np.inf], [0], [30]])
        excluded = np.zeros((1, 0, len(self.row)), bool)
        return Instances(self.limits, problem.score(rows), *ends, excluded, *figures)


def random_priced(rng, n_features=4):
    """Every feature is discrete. Numbers lie from -2 to 2."""
    cells = {}

    def amount(name):
        value = float(rng.choice([0, 0.3, 1, 3 * rng.random()]))
        if rng.random() < 0.3:
            cells[name] = value
        return name if name in cells else value

    features, row = [], []
    for at in range(n_features):
        keys = [key for key in ("weight_up", "weight_down", "fixed_cost") if rng.random() < 0.6]
        feature = Feature(f"f{at}", weight=0.5, **{key: amount(f"{key}{at}") for key in keys})
        if rng.random() < 0.15:
            cells[f"locked{at}"] = float(rng.integers(2))
            feature = replace(feature, immutable_if=f"locked{at}")
        if rng.random() < 0.5:
            features.append(_category(rng, feature))
            row.append(rng.integers(len(LEVELS)))
        else:
            missing = (0.0,) if rng.random() < 0.2 else ()
            features.append(replace(feature, low=-2, high=2, step=1.0, scale=2, missing=missing))
            row.append(rng.integers(-2, 3) + rng.choice([0, 0, 0.25]))
        features[-1] = replace(features[-1], counts=rng.random() < 0.9)
    row = np.array(row, float)
    constraints = tuple(_constraint(rng, features, row) for _ in range(rng.integers(3)))
    cap = [None, None, 1, 2][rng.integers(4)]
    return Priced(ActionSpace(tuple(features), constraints, 0.1, cap), row, cells)


def _category(rng, feature):
    feature = replace(feature, levels=LEVELS, ordered=rng.random() < 0.3)
    sources = [(), (None,), LEVELS][rng.integers(3)]
    pairs = [pair for pair in product(sources, LEVELS) if pair[0] != pair[1] and rng.random() < 0.7]
    switches = tuple(Switch(*pair, float(rng.choice([0, 1, 3 * rng.random()]))) for pair in pairs)
    if switches or not feature.ordered:
        feature = replace(feature, weight_up=None, weight_down=None)
    return replace(feature, switch_cost=switches)


def _constraint(rng, features, row):
    terms = np.array([rng.integers(-1, 2) * float(f.ordered or not f.levels) for f in features])
    levels = [(at, level) for at, f in enumerate(features) for level in range(len(f.levels))]
    named = [LevelTerm(*pair, float(rng.choice([-1, 1, 2]))) for pair in levels]
    on = str(rng.choice(["answer", "change", "kept"]))
    rule = Constraint(terms, 0, 0, "rule", on, tuple(t for t in named if rng.random() < 0.4))
    edge = (on != "change") * _total(rule, row) + rng.integers(-1, 2)
    low, high = [(edge, np.inf), (-np.inf, edge), (edge, edge)][rng.integers(3)]
    return rule._replace(low=low, high=high)


def every_point(case):
    """The row, and every point of the grid around it, allowed or not."""
    values = [range(len(f.levels)) or range(-2, 3) for f in case.space.features]
    grid = (sorted({*own, value}) for own, value in zip(values, case.row, strict=True))
    return np.array(list(product(*grid)), float)


def true_cost(case, answer):
    """Infinite if the answer is not allowed."""
    space, row, _ = case
    moved = [cell for cell in zip(space.features, row, answer, strict=True) if cell[1] != cell[2]]
    if sum(feature.counts for feature, _, _ in moved) > (space.max_changes or len(row)):
        return np.inf
    if not all(_holds(case, rule, answer) for rule in space.constraints):
        return np.inf
    return sum(cost_of_change(case, *cell) for cell in moved)


def cost_of_change(case, feature, before, after):
    def given(value, default):
        return default if value is None else case.cells.get(value, value)

    if given(feature.immutable_if, 0) or {before, after} & set(feature.missing) or after % 1:
        return np.inf
    fee = given(feature.fixed_cost, case.space.sparsity)
    if feature.switch_cost:
        listed = {(source, level): cost for source, level, cost in feature.switch_cost}
        source, level = LEVELS[int(before)], LEVELS[int(after)]
        return fee + listed.get((source, level), listed.get((None, level), np.inf))
    weight = given(feature.weight_up if after > before else feature.weight_down, feature.weight)
    distance = abs(after - before) if feature.ordered or not feature.levels else 1
    return fee + weight * distance / feature.scale


def _total(rule, point):
    return rule.terms @ point + sum(t.factor for t in rule.levels if point[t.feature] == t.level)


def _holds(case, rule, answer):
    before, after = _total(rule, case.row), _total(rule, answer)
    cells = zip(case.space.features, case.row, rule.terms, strict=True)
    if rule.on == "change":
        return rule.low <= after - before <= rule.high
    if any(term and value in feature.missing for feature, value, term in cells):
        return True
    if rule.on == "kept":
        return min(rule.low, before) <= after <= max(rule.high, before)
    return rule.low <= after <= rule.high


def assert_cheapest(kind, problem, case):
    """A kind of backend proves the cheapest way to get the score into its top 30%."""
    points = every_point(case)
    scores = problem.score(points)[:, 0]
    lower = np.quantile(scores, 0.7) - 1e-4
    cheapest = min(true_cost(case, point) for point in points[scores >= lower])
    if (case.limits.least <= case.limits.most).all():
        found = kind(problem).solve(case.instance(problem, lower, np.inf), np.inf)
        cost = true_cost(case, found.answers[0]) if found.found[0] else np.inf
        assert [cost, found.lower_bound[0]] == approx([cheapest] * 2, rel=1e-3), case
