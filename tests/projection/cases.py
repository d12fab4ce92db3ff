"""Random trees and proposals of the shapes that are hard to get right."""

import numpy as np

from optworkers.projection import Tree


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
