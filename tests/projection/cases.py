"""Random trees and proposals of the shapes that are hard to get right."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from optworkers.errors import InputError
from optworkers.projection import Tree, project


def random_tree(random, whole=False, levels=3, widest=4):
    """A feasible tree with tight, loose, missing, equal and negative bounds, in shuffled order."""
    names = (f"n{number}" for number in range(10**6))
    leaves = []

    def draw(low, high):
        return float(random.integers(low, high + 1) if whole else random.uniform(low, high))

    def grow(level):
        node = {"name": next(names)}
        if level == 0 or (level < levels and random.random() < 0.6):
            grown = [grow(level + 1) for _ in range(random.integers(1, widest + 1))]
            node["children"] = [child for child, _ in grown]
            feasible = sum(share for _, share in grown)
        else:
            leaves.append(node)
            feasible = draw(-1, 6)
        style = random.random() if level else 1.0
        node["min"] = "-inf" if 0.1 < style < 0.15 else feasible - draw(0, 3) * (style > 0.05)
        if style < 0.85:
            node["max"] = feasible + draw(0, 3) * (style > 0.05)
        return node, feasible

    root, feasible = grow(0)
    if random.random() < 0.5:
        for leaf, zone in zip(leaves, random.permutation(len(leaves)), strict=True):
            leaf["zone_id"] = int(zone)
    return Tree.from_dict(root | {"equals": feasible})


def random_totals(random, tree, rows, whole=False):
    least, most = tree.total_range(whole)
    totals = random.uniform(max(least, tree.total - 15), min(most, tree.total + 15), rows)
    return np.round(totals) if whole else totals


def random_proposals(random, style, shape):
    match style:
        case "smooth":
            return random.normal(2, 3, shape)
        case "tied":
            return random.integers(-1, 3, shape) * 2.0
        case "far":
            return random.normal(0, 300, shape)
        case "wild":
            return random.choice([-1, 1], shape) * 10 ** random.uniform(-30, 30, shape)
        case "offset":
            offsets = 10 ** random.uniform(3, 40, (*shape[:-1], 1))
            return random.normal(0, 3, shape) + offsets * random.integers(-1, 2, shape)


def two_districts(**root):
    north = [{"name": "a", "max": 4}, {"name": "b", "max": 4}]
    south = [{"name": "c", "min": 1, "max": 5}, {"name": "d", "max": 5}]
    districts = [
        {"name": "north", "min": 2, "max": 6, "children": north},
        {"name": "south", "children": south},
    ]
    return {"name": "city", "children": districts, **root}


class Call(NamedTuple):
    """Arguments for `project`, with bounds in the order of `tree.names`."""

    tree: Tree
    y: np.ndarray
    total: np.ndarray | None
    low: np.ndarray
    high: np.ndarray
    options: dict

    def project(self, **changes):
        given = {"y": self.y, "total": self.total, "low": self.low, "high": self.high}
        return project(tree=self.tree, **given | self.options | changes)


def random_call(random, rows, options, ranged=False, masks=False, whole=False):
    """Feasible rows with bounds of their own on any node, and a total that may be a range."""
    tree = random_tree(random, whole)
    leaves, width = len(tree.leaf_names), len(tree.proposal_names("group_columns" in options))
    y, total = random.normal(2, 3, (rows, width)), random_totals(random, tree, rows, whole)
    inside = project(random.normal(2, 3, (rows, leaves)), tree, total, round=whole).allocation
    if not whole:  # away from the tree's bounds, so that a small step in any argument is feasible
        others = project(random.normal(2, 9, (9, rows, leaves)), tree, total).allocation
        inside = (inside + others.mean(axis=0)) / 2
    shares = tree.shares(inside)
    room = np.where(
        random.random((2, *shares.shape)) < 0.6, random.uniform(0.1, 2, (2, *shares.shape)), np.inf
    )
    call = Call(tree, y, total, shares - room[0], shares + room[1], options)
    if ranged:
        call = call._replace(tree=Tree.from_dict(tree.to_dict() | {"equals": None}), total=None)
    for _ in range(3 * rows * masks):
        masked = y.copy()
        masked[random.integers(rows), random.integers(width)] = -np.inf
        with suppress(InputError):
            call.project(y=masked, round=whole)
            y[:] = masked
    return call


def weighted_call(random, rows, options, ranged, masks, weights):
    """`random_call` with "given" or "proportional" weights, or none; under greedy, priorities."""
    call = random_call(random, rows, options, ranged, masks)
    if options.get("method") != "joint":
        for node in call.tree.nodes:
            node.priority = float(random.choice([0, 0, 0, 1, -1]))
    if weights == "given":
        weights = random.uniform(0.2, 5, (rows, len(call.tree.leaf_names)))
    return call._replace(tree=Tree(call.tree.to_dict()), options=options | {"weights": weights})


weighted_options = (
    st.sampled_from([{}, {"method": "joint"}, {"group_columns": True}]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["proportional", "given", None]),
)
