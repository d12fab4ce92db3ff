"""Slow, plain answers that share no code with the kernels."""

from fractions import Fraction

import highspy
import numpy as np
from scipy.optimize import linprog

from optworkers.projection import Tree


def membership(tree):
    """(nodes, leaves): 1 where the leaf lies under the node."""
    leaves = tree.nodes[: len(tree.leaf_names)]
    under = [set(node.depth_first()) for node in tree.nodes]
    return np.array([[leaf in nodes for leaf in leaves] for nodes in under], float)


def written_bounds(tree):
    return np.array([(node.lower, node.upper) for node in tree.nodes]).T


def real_range(node):
    if not node.children:
        return node.lower, node.upper
    least, most = map(sum, zip(*map(real_range, node.children), strict=True))
    return max(node.lower, least), min(node.upper, most)


def written_out(call, row):
    """One row's tree, proposals and total, with its bounds and masks written into the tree."""
    tree, y = Tree.from_dict(call.tree.to_dict()), call.y[row].copy()
    for node, low, high in zip(tree.nodes, call.low[row], call.high[row], strict=True):
        node.lower, node.upper = max(node.lower, low), min(node.upper, high)
    for position in np.flatnonzero(np.isneginf(y)):
        node = tree.nodes[position]
        y[position] = node.upper = real_range(node)[0]
    return tree, y, None if call.total is None else call.total[row]


def violation(tree, allocation, total):
    """The most by which any row misses a bound as written, or its total."""
    low, high = written_bounds(tree)
    shares = allocation @ membership(tree).T
    missed = 0 if total is None else abs(shares[..., -1] - total).max()
    return max((low - shares).max(), (shares - high).max(), missed)


def exact_box_simplex(y, low, high, total, weights=None):
    """`clip(y + weights * s)` with the given sum, in rational arithmetic between breakpoints."""
    far = Fraction(10) ** 150
    y = list(map(Fraction, y))
    low, high = ([Fraction(min(max(v, -far), far)) for v in side] for side in (low, high))

    weights = [1] * len(y) if weights is None else map(Fraction, weights)
    nodes = list(zip(y, weights, low, high, strict=True))

    def point(shift):
        return [min(max(v + w * shift, lo), hi) for v, w, lo, hi in nodes]

    breaks = sorted((bound - v) / w for v, w, *bounds in nodes for bound in bounds)
    before = breaks[0]
    for after in breaks:
        start, end = sum(point(before)), sum(point(after))
        if end >= total and end > start:
            return point(before + (after - before) * (Fraction(total) - start) / (end - start))
        before = after
    return point(before)


def greedy(tree, y, total, weights=None):
    """Top down, by recursion. `y` may go on with the groups' own proposals.

    A higher priority is a vastly smaller weight, and so is a weight of 0.
    """
    given = dict(zip(tree.names, map(Fraction, y), strict=False))
    shares = {}

    def proposal(node):
        return given[node.name] if node.name in given else sum(map(proposal, node.children))

    def weight(node):
        if weights is None:
            return Fraction(1)
        if node.children:
            return sum(map(weight, node.children))
        return Fraction(weights[tree.positions[node.name]]) or Fraction(10) ** -70

    def hand_down(node, share):
        shares[node.name] = float(share)
        if node.children:
            low, high = zip(*map(real_range, node.children), strict=True)
            rates = [
                weight(each) / Fraction(10) ** int(90 * each.priority) for each in node.children
            ]
            parts = exact_box_simplex(map(proposal, node.children), low, high, share, rates)
            for child, part in zip(node.children, parts, strict=True):
                hand_down(child, part)

    root = tree.nodes[-1]
    if total is None:
        wanted = sum(np.clip(float(proposal(child)), *real_range(child)) for child in root.children)
        total = np.clip(wanted, *real_range(root))
    hand_down(root, total)
    return np.array([shares[name] for name in tree.leaf_names])


def _minimize(tree, total, costs, extra_rows=None, extra_limits=()):
    """An LP on HiGHS whose first variables are a feasible allocation."""
    low, high = written_bounds(tree)
    under = np.pad(membership(tree), ((0, 0), (0, len(costs) - len(tree.leaf_names))))
    rows = np.vstack([under, -under] + ([] if extra_rows is None else [extra_rows]))
    limits = np.concatenate([high, -low, extra_limits])
    finite = np.isfinite(limits)
    sums = (None, None) if total is None else (under[-1:], [total])
    result = linprog(costs, rows[finite], limits[finite], *sums, (None, None))
    assert result.status == 0, result.message
    return result.fun


def least_l1_distance(tree, y, total):
    one = np.eye(len(y))
    costs = np.repeat([0.0, 1.0], len(y))
    return _minimize(tree, total, costs, np.block([[one, -one], [-one, -one]]), [*y, *-y])


def least_squares_gap(tree, y, total, allocation):
    """Zero just when no feasible direction brings the allocation nearer to `y`."""
    one, gradient = np.eye(len(y)), allocation - y
    nearby = np.vstack([one, -one]), [*allocation + 1, *1 - allocation]
    return gradient @ allocation - _minimize(tree, total, gradient, *nearby)


def quadratic_program(y, weights, sums, low, high):
    """Minimize the sum of (z - y)^2 / weights with `low <= sums @ z <= high`, on HiGHS."""
    k, highs = len(y), highspy.Highs()
    highs.silent()
    highs.setOptionValue("qp_iteration_limit", 10_000)
    highs.addVars(k, np.full(k, -1e4), np.full(k, 1e4))
    highs.changeColsCost(k, np.arange(k), -y / weights)
    for row, least, most in zip(sums, low, high, strict=True):
        highs.addRow(least, most, k, np.arange(k), row)
    highs.passHessian(k, k, 1, np.arange(k + 1), np.arange(k), 1 / weights)
    highs.run()
    assert highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return np.array(highs.getSolution().col_value)


def kkt_jacobian(y, low, high, total):
    """Differentiate the L1 problem's (6k + 1) KKT conditions; None where they are singular.

    The unknowns are z, the slacks d, lambda, and the multipliers of z - y <= d, y - z <= d,
    z <= high and low <= z.
    """
    k = len(y)
    one, zero = np.eye(k), np.zeros((k, k))
    costs, sums = np.repeat([0.0, 1.0], k), np.repeat([[1.0, 0.0]], k, axis=1)
    rows = np.block([[one, -one], [-one, -one], [one, zero], [-one, zero]])
    result = linprog(costs, rows, [*y, *-y, *high, *-low], sums, [total], (None, None))
    multipliers, slacks = -result.ineqlin.marginals, result.ineqlin.residual
    system = np.block(
        [
            [np.zeros((2 * k, 2 * k)), sums.T, rows.T],
            [sums, np.zeros((1, 4 * k + 1))],
            [multipliers[:, None] * rows, np.zeros((4 * k, 1)), -np.diag(slacks)],
        ]
    )
    if np.linalg.matrix_rank(system) < 6 * k + 1:
        return None
    causes = np.zeros((6 * k + 1, k + 1))
    causes[2 * k, k] = 1
    causes[2 * k + 1 :, :k] = multipliers[:, None] * np.vstack([one, -one, zero, zero])
    return np.linalg.solve(system, causes)[:k].T
