"""Random problems for the two searches over networks, and what a search says by itself."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from optworkers.counterfactual.problem import ActionSpace, Constraint, Feature, Problem, Share
from optworkers.counterfactual.solvers.branch_cut.backend import BranchAndCut
from optworkers.counterfactual.solvers.simplicial import turns
from optworkers.counterfactual.solvers.simplicial.backend import SimplicialSearch
from tests.counterfactual import cases
from tests.counterfactual.cases import predictor_of, random_network, score

KEYS = ["step", "limits", "missing", "empty", "ordered", "change", "relations", "networks"]


def use_search(name, monkeypatch):
    """Its class. "proofs only" has no local search, so that a false bound loses the optimum."""
    if name == "branch and cut":
        return BranchAndCut
    monkeypatch.setattr(SimplicialSearch, "supports", lambda problem: True)
    for constant in ("HEAD_START", "EVEN_UNTIL", "LATE_SHARE") if name == "proofs only" else ():
        monkeypatch.setattr(turns, constant, 0)
    return SimplicialSearch


def attempt(kind, problem, row, lower, upper, **options):
    """The search's own word, with no staging of the box, and the cost of its answer if valid."""
    instances = cases.instance(problem, row, lower, upper, **options)
    found = kind(problem).solve(instances, np.inf)
    scores = problem.score(found.answers)
    is_valid = found.found & problem.space.allows(instances.limits, found.answers)
    is_valid &= ((lower - 2e-9 <= scores) & (scores <= upper + 2e-9)).all()
    return found, cases.cost(problem, row, found.answers)[0] if is_valid[0] else np.inf


def mixed_case(convex, seed, *sizes):
    """Numbers and categories under random rules, with a row and a target."""
    problem, row, lower, upper = cases.random_case(seed, *sizes)
    network = random_network(np.random.default_rng(seed), problem.space.n_inputs, sizes[2], convex)
    own = replace(cases.with_network(problem, network), time_limit=30)
    shift = score(own, row)[0] - score(problem, row)[0]
    return own, row, lower + shift, upper + shift


def endless_case(convex):
    rng = np.random.default_rng(0)
    features = [Feature(f"x{at}", 0, 1) for at in range(80)]
    problem = cases.network_problem(random_network(rng, 80, (60, 60), convex), features)
    row = rng.random(80)
    return problem, row, score(problem, row)[0] + (12_000 if convex else 2_000), np.inf


def random_feature(rng, name, keys):
    feature = Feature(name, -3, 3, float(rng.uniform(0.1, 1)), integer=True)
    value = float(rng.integers(-3, 5))
    if "ordered" in keys and rng.random() < 0.4:
        rules = {"allowed": [None, tuple("abde")][rng.integers(2)], "max_up": rng.choice([2, 9])}
        direction = rng.choice(["any", "up", "down"])
        feature = Feature(name, weight=feature.weight, levels=tuple("abcde"), ordered=True)
        feature, value = replace(feature, direction=direction, **rules), abs(value)
    else:
        if "step" in keys:
            feature = replace(feature, integer=False, step=float(rng.choice([0.7, 1, 1.1, 2.5])))
            value = rng.choice([value, 1.4, 3 * 1.1, np.float32(0.7), rng.uniform(-3, 3)])
        if "limits" in keys:
            feature = replace(feature, max_up=Share(1.2), max_down=float(rng.choice([0.5, 2])))
        if "missing" in keys:
            feature = replace(feature, missing=(-3.0, 0.0, 1.0, 1.4))
    if "empty" in keys and rng.random() < 0.5:
        feature, value = replace(feature, may_be_empty=True), rng.choice([value, np.nan])
    return feature, value


def random_targets(convex, rng, space, row, n_networks, widths):
    """Networks of every shape and of very different scales, each with a target of its own."""
    predictors, ends = [], []
    for _ in range(n_networks):
        own_widths, is_convex = widths[rng.integers(2) :], rng.random() < 0.6 or convex
        network = random_network(rng, space.n_inputs, own_widths, is_convex)
        network = network.negated() if rng.random() < 0.3 else network
        scale = rng.choice([1, 1, 1e3])
        network.output.weights[:], network.output.bias[:] = (scale * a for a in network.output)
        predictors.append(predictor_of(network, space))
        edge = predictors[-1].measure(row[None])[0].item() + scale * rng.normal() * 5 / n_networks
        ends.append([(edge, np.inf), (-np.inf, edge), (edge, edge + 3 * scale)][rng.integers(3)])
    return tuple(predictors), *np.array(ends).T[:, None]


def case_with_keys(convex, seed, keys):
    """Discrete features, with some of the `KEYS`."""
    rng = np.random.default_rng(seed)
    features, row = zip(*(random_feature(rng, f"f{at}", keys) for at in range(4)), strict=True)
    row, constraints = np.array(row, float), []
    if "change" in keys:
        terms = rng.integers(-2, 3, 4).astype(float)
        constraints.append(Constraint(terms, 0, rng.choice([0, 1, np.inf]), on="change"))
    if "relations" in keys:
        pairs = combinations(np.eye(4)[rng.permutation(4)], 2)
        constraints += [Constraint(a - b, -np.inf, 0, on="kept") for a, b in pairs]
    cap = [None, None, 2][rng.integers(3)]
    space = ActionSpace(features, tuple(constraints), float(rng.choice([0, 0.1, 2])), cap)
    n_networks = 3 if "networks" in keys else 1
    predictors, lower, upper = random_targets(convex, rng, space, row, n_networks, (5, 4))
    return Problem(space, predictors, alternatives=2, time_limit=30), row, lower, upper
