"""Small random problems, their valid answers by enumeration, and short ways to solve them."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
from pytest import approx
from scipy.optimize import linprog

from optworkers.counterfactual.models.black_box import BlackBox
from optworkers.counterfactual.models.network import Layer, Network
from optworkers.counterfactual.models.network_model import NetworkPredictor
from optworkers.counterfactual.models.rounding import Sums
from optworkers.counterfactual.problem import (
    ActionSpace,
    Constraint,
    Feature,
    Instances,
    Problem,
    Share,
    Targets,
)
from optworkers.counterfactual.problem.action_space import changed
from optworkers.counterfactual.problem.formula import parse
from optworkers.counterfactual.problem.solution import Status
from optworkers.counterfactual.solvers.milp.backend import Milp
from optworkers.counterfactual.solvers.portfolio import Portfolio

MARGIN = 1e-7


def random_network(rng, n_inputs, widths, convex=False):
    layers, known = [], n_inputs
    for width in (*widths, 1):
        weights = rng.normal(size=(width, known)) * (rng.random((width, known)) < 0.8)
        if convex:
            weights[:, n_inputs:] = np.abs(weights[:, n_inputs:])
        layers.append(Layer(weights, rng.normal(size=width)))
        known += width
    return Network(tuple(layers[:-1]), layers[-1])


def predictor_of(network, space):
    """A float64 network over the encoded rows."""
    zeros = np.zeros(network.n_neurons + len(network.output.bias))
    return NetworkPredictor(space, network, Sums(np.zeros(network.n_inputs), zeros, zeros), 2**-53)


def hidden(predictor, space):
    """The same scores, with no structure to see."""
    return BlackBox(
        lambda rows: predictor.measure(rows.copy())[0], len(space.features), predictor.n_scores
    )


def network_problem(network, features, constraints=(), sparsity=0.1, max_changes=None, **options):
    space = ActionSpace(tuple(features), tuple(constraints), sparsity, max_changes)
    return Problem(space, (predictor_of(network, space),), **options)


def with_network(problem, network):
    return replace(problem, predictors=(predictor_of(network, problem.space),))


def with_space(problem, **changes):
    changed_space = replace(problem, space=replace(problem.space, **changes))
    return with_network(changed_space, problem.predictors[0].network)


def score(problem, rows):
    return problem.score(np.atleast_2d(rows))[:, 0]


def cost(problem, row, answers):
    """Without `switch_cost`, worked out apart from `ActionSpace`."""
    total = np.zeros(len(np.atleast_2d(answers)))
    for f, change in zip(problem.space.features, np.atleast_2d(answers - row).T, strict=True):
        distance = np.minimum(abs(change), 1 if f.levels and not f.ordered else np.inf)
        up, down = (f.weight if own is None else own for own in (f.weight_up, f.weight_down))
        fee = problem.space.sparsity if f.fixed_cost is None else f.fixed_cost
        total += np.where(
            distance > 0, fee + distance * np.where(change > 0, up, down) / f.scale, 0
        )
    return total


def _by_requirement(problem, rows, *values):
    """Each value is a number, one for each row, or a (rows, requirements) array."""
    shape = (len(rows), problem.n_requirements)
    columns = (np.reshape(v, (-1, 1)) if np.ndim(v) < 2 else v for v in values)
    return [np.broadcast_to(column, shape).astype(float, order="C") for column in columns]


def solve(problem, rows, lower, upper, margin=MARGIN, backends=None):
    """The portfolio's `Solutions`, from the given kinds of backend alone if there are any."""
    rows = np.atleast_2d(np.asarray(rows, float))
    scores = problem.score(rows)
    lower, upper, margin = _by_requirement(problem, rows, lower, upper, margin)
    is_met = ((lower + margin <= scores) & (scores <= upper - margin)).all(axis=1)
    portfolio = Portfolio(problem)
    if backends:
        portfolio.backends = [each for each in portfolio.backends if type(each) in backends]
        assert portfolio.backends
    targets = Targets(scores, lower, upper, margin / 2, margin, is_met)
    return portfolio.solve(problem.space.limits(rows), targets, np.inf)


def instance(problem, row, lower, upper, excluded=(), ceiling=np.inf, seconds=30):
    """One row as a backend takes it. `excluded` lists a flag for each feature, for each set."""
    rows = np.array([row], float)
    ends = _by_requirement(problem, rows, lower, upper, 1e-9)
    sets = np.array(excluded, bool).reshape(1, len(excluded), len(row))
    figures = (np.array([figure], float) for figure in (ceiling, 0, seconds))
    return Instances(problem.space.limits(rows), problem.score(rows), *ends, sets, *figures)


def least_cost_by_milp(problem, row, lower, upper):
    """Infinite if there is no answer."""
    attempts = Milp(problem).solve(instance(problem, row, lower, upper), np.inf)
    assert attempts.stop[0] == 0
    return cost(problem, row, attempts.answers)[0] if attempts.found[0] else np.inf


def random_space(rng, n_continuous, n_discrete, all_keys=False):
    """An action space with every kind of rule, and a row. `all_keys` adds the rarer rules."""
    features, row = [], []
    for position in range(n_continuous + n_discrete):
        weight = float(rng.choice([0.2, 0.5, 1.0, rng.random()]))
        direction = str(rng.choice(["any", "any", "any", "up", "down"]))
        feature = Feature(f"f{position}", weight=weight, immutable=rng.random() < 0.1)
        if position >= n_continuous and rng.random() < 0.4:
            allowed, value = [None, ("a", "c")][rng.integers(2)], rng.integers(3)
            feature = replace(feature, levels=tuple("abc"), allowed=allowed)
            if all_keys and rng.random() < 0.5:
                most = float(rng.choice([1, np.inf]))
                feature = replace(feature, ordered=True, direction=direction, max_up=most)
        else:
            integer = position >= n_continuous
            feature = replace(feature, low=-2, high=2, integer=integer, direction=direction)
            value = rng.uniform(-2, 2) if rng.random() < 0.93 else 3
            value = round(value) if integer else value
            if all_keys:
                feature, value = _with_rarer_keys(rng, feature, value)
        features.append(feature)
        row.append(value)
    row, constraints = np.array(row, dtype=float), []
    for _ in range(rng.choice([0, 0, 1, 2])):
        on = str(rng.choice(["answer", "change", "kept"])) if all_keys else "answer"
        terms = rng.integers(-2, 3, len(row)) * [float(f.ordered or not f.levels) for f in features]
        edge = (on != "change") * terms @ row + rng.integers(-1, 2)
        low, high = [(edge, np.inf), (-np.inf, edge), (edge, edge)][rng.integers(3)]
        constraints.append(Constraint(terms, low, high, "rule", on))
    sparsity, cap = float(rng.choice([0, 0.1, 0.1, 2])), [None, None, 1, 2][rng.integers(4)]
    return ActionSpace(tuple(features), tuple(constraints), sparsity, cap), row


def with_product(space, row):
    """One more feature, which is derived from the first two if they are numbers."""
    if space.is_category[:2].any():
        return space, row
    derived = Feature("y", weight=0.0, fixed_cost=0.0, counts=False, formula=parse("f0 * f1"))
    rules = tuple(rule._replace(terms=np.append(rule.terms, 0)) for rule in space.constraints)
    space = replace(space, features=(*space.features, derived), constraints=rules)
    return space, np.append(row, row[0] * row[1])


def _with_rarer_keys(rng, feature, value):
    if feature.integer and rng.random() < 0.5:
        feature = replace(feature, integer=False, step=float(rng.choice([0.7, 1, 1.5])))
        value = round(value + rng.choice([0, 0.25]), 2)
    if rng.random() < 0.3:
        feature = replace(feature, max_up=Share(0.75), max_down=float(rng.choice([0.5, 2])))
    if (feature.integer or feature.step) and rng.random() < 0.3:
        feature = replace(feature, missing=(-2.0, 0.0))
    return feature, value


def random_case(seed, n_continuous, n_discrete, widths, all_keys=False):
    """A problem, a row and a target."""
    rng = np.random.default_rng(seed)
    space, row = random_space(rng, n_continuous, n_discrete, all_keys)
    network = random_network(rng, space.n_inputs, widths, rng.random() < 0.3)
    problem = Problem(space, (predictor_of(network, space),))
    centre = score(problem, row)[0] + rng.normal() * 3
    lower, upper = [(centre, np.inf), (-np.inf, centre), (centre - 0.3, centre + 0.3)][seed % 3]
    return problem, row, lower, upper


def interval_of(feature, value):
    """Where a feature may end, worked out apart from `ActionSpace`."""
    if feature.immutable or np.isnan(value) or value in feature.missing:
        return value, value
    low, high = (0, len(feature.levels) - 1) if feature.levels else (feature.low, feature.high)
    up, down = (
        most.fraction * abs(value) if isinstance(most, Share) else most
        for most in (feature.max_up, feature.max_down)
    )
    low = value if feature.direction == "up" else min(max(low, value - down), value)
    return low, value if feature.direction == "down" else max(min(high, value + up), value)


def discrete_values(feature, value):
    """All that a feature can end on, or just its own value if it is continuous."""
    low, high = interval_of(feature, value)
    step = feature.step or float(feature.integer)
    if feature.levels:
        others = feature.destinations
    elif step and low < high:
        others = np.round(np.arange(low // step, high // step + 2) * step, 9).tolist()
    else:
        others = []
    fitting = {x for x in others if low - 1e-12 <= x <= high + 1e-12 and x not in feature.missing}
    return sorted(fitting | {value})


def sides_of(space, constraint, row):
    """The ends of a constraint on `terms . answer`."""
    at_row = constraint.terms @ np.nan_to_num(row)
    if constraint.on == "change":
        return constraint.low + at_row, constraint.high + at_row
    cells = zip(space.features, row, constraint.terms, strict=True)
    if any(term and (np.isnan(value) or value in f.missing) for f, value, term in cells):
        return -np.inf, np.inf
    if constraint.on == "kept":
        return min(constraint.low, at_row), max(constraint.high, at_row)
    return constraint.low, constraint.high


def candidates(problem, row, lower, upper):
    """Valid answers among which is a best one for each set of changed features.

    Tries every discrete value, and for the continuous features of a single network one LP for each
    set of them and each pattern of ReLUs.
    """
    space = problem.space
    points = np.array(list(product(*map(discrete_values, space.features, row))), dtype=float)
    if space.features[-1].formula:  # as `with_product` makes it
        points[:, -1] = points[:, 0] * points[:, 1]
    continuous, found = np.flatnonzero(space.counts & (space.steps == 0)).tolist(), list(points)
    for point, count in product(points, range(1, len(continuous) + 1)):
        for free in map(list, combinations(continuous, count)):
            found += _best_per_pattern(problem, row, point, free, lower, upper)
    answers = np.array(found)
    scores = problem.score(answers)
    is_valid = ((lower - 1e-9 <= scores) & (scores <= upper + 1e-9)).all(axis=1)
    is_valid &= (changed(row, answers) & space.counts).sum(axis=1) <= (
        space.max_changes or len(row)
    )
    for constraint in space.constraints:
        least, most = sides_of(space, constraint, row)
        totals = np.nan_to_num(answers) @ constraint.terms
        is_valid &= (least - 1e-9 <= totals) & (totals <= most + 1e-9)
    return answers[is_valid]


def _best_per_pattern(problem, row, point, free, lower, upper):
    space, network = problem.space, problem.predictors[0].network
    inputs, steps = (
        space.encode(point[None])[0],
        np.eye(space.n_inputs)[:, space.first_inputs[free]],
    )
    box = np.array([interval_of(space.features[at], row[at]) for at in free]).T
    low, high = box - point[free]
    bounds = [(0, end) for end in (*high, *-low)]
    prices = [space.features[at].weight / space.features[at].scale for at in free]
    for pattern in product([0, 1], repeat=network.n_neurons):
        forms = np.column_stack([steps, -steps, inputs])  # in rises, falls and a constant
        at_most_zero, states = [], iter(pattern)
        for layer in (*network.hidden, network.output):
            sums = layer.weights @ forms
            sums[:, -1] += layer.bias
            if layer is not network.output:
                on = np.array([[next(states)] for _ in sums])
                at_most_zero += list(sums * (1 - 2 * on))
                forms = np.vstack([forms, sums * on])
        limited = [(sums[0], lower, upper)]
        for rule in space.constraints:
            form = np.r_[rule.terms[free], -rule.terms[free], rule.terms @ point]
            limited.append((form, *sides_of(space, rule, row)))
        one = np.eye(len(sums[0]))[-1]
        for form, least, most in limited:
            at_most_zero += [least * one - form] if np.isfinite(least) else []
            at_most_zero += [form - most * one] if np.isfinite(most) else []
        rows = np.array(at_most_zero)
        ends = rows[:, None, :-1] * np.transpose(bounds)
        if (ends.min(axis=1).sum(axis=1) + rows[:, -1] > 1e-9).any():
            continue
        result = linprog(prices * 2, rows[:, :-1], -rows[:, -1], bounds=bounds)
        if result.success:
            answer = point.copy()
            answer[free] += result.x[: len(free)] - result.x[len(free) :]
            answer[free] = answer[free].clip(*box)
            yield answer


def assert_ranks_match(problem, row, lower, upper, found):
    """The records of one row, its alternatives too, are those that enumeration gives."""
    answers = candidates(problem, row, lower, upper)
    assert found.rank.tolist() == list(range(len(found.rank)))
    if len(answers) == 0:
        assert found.status.tolist() == [Status.INFEASIBLE]
        return
    for answer, own_cost, status in zip(found.answer, found.cost, found.status, strict=True):
        assert status in (Status.OPTIMAL, Status.SATISFIED)
        assert own_cost == approx(cost(problem, row, answers).min(), rel=2e-4, abs=1e-5)
        assert all(map(_may_end_on, problem.space.features, row, answer))
        answers = answers[~changed(row, answers)[:, changed(row, answer)].all(axis=1)]
    assert len(found.cost) == problem.alternatives or len(answers) == 0


def _may_end_on(feature, before, after):
    low, high = interval_of(feature, before)
    if feature.levels or feature.step or feature.integer:
        return np.isnan(before) or after in discrete_values(feature, before)
    return np.isnan(before) or low <= after <= high
