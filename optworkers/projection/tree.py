"""The constraint tree: nested groups of leaves, each with a range."""

import json
import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from optworkers._util.arrays import Floats, Ints
from optworkers.errors import InputError
from optworkers.io.frames import as_floats
from optworkers.projection.kernels.layout import GROUP, Layout
from optworkers.projection.nodes import TreeNode, parse_json, read_nodes, write_node

# Sums of decimals miss by this much, relatively, and still count: three times 0.1 fits in 0.3.
DECIMAL_SLACK = 1e-12


class Tree:
    """Bounds on leaves and on nested groups of them. An impossible tree is refused.

    Arrays over nodes follow `names`: the leaves, then the groups depth first, then the root.
    """

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = read_nodes(root)
        depth_first = list(self._root.depth_first())
        leaves = _in_zone_order([node for node in depth_first if not node.children])
        groups = [node for node in depth_first[1:] if node.children]
        self.nodes = (*leaves, *groups, self._root)
        self.names = tuple(node.name for node in self.nodes)
        self.leaf_names = self.names[: len(leaves)]
        self.group_names = self.names[len(leaves) : -1]
        self.total = self._root.equals
        # Without a total, a root that states a limit of its own may hold anything within it.
        self.is_ranged = self._root.upper < math.inf or self._root.lower not in (0, -math.inf)
        self.positions = {name: position for position, name in enumerate(self.names)}
        self._names_below_root = self.names[:-1]
        self._layouts = {False: _lay_out(self.nodes, whole=False)}
        self.packed_layout = self.layout().packed()
        if self.total is not None:
            self.check_total(self.total)

    @classmethod
    def from_dict(cls, root: Mapping[str, Any]) -> Self:
        """From nested `{"name", "min", "max", "children"}`; the root may have `"equals"`."""
        return cls(root)

    @classmethod
    def from_json(cls, path: str | PathLike[str]) -> Self:
        """From a JSON file, or a URI of one, that holds the form of `from_dict`."""
        try:
            return cls(parse_json(_read_file(path)))
        except (InputError, OSError) as error:
            raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None

    @classmethod
    def from_bounds(
        cls,
        low: ArrayLike = 0.0,
        high: ArrayLike = math.inf,
        *,
        total: float | tuple[float, float] | None = None,
        names: Sequence[str] | None = None,
    ) -> Self:
        """A flat tree. One of `low`, `high` and `names` must have an entry for each leaf.

        `total` is a number, or a pair of the least and the most.
        """
        if names is None:  # pandas rows and dicts bring their own
            names = next(filter(None, map(_index_names, (low, high))), None)
        for argument, given in (("low", low), ("high", high)):
            if strays := set(_index_names(given)).difference(() if names is None else names):
                raise InputError(f"`{argument}` has {min(strays)!r}, which is none of the leaves")
        low, high = as_floats(low, "low", names), as_floats(high, "high", names)
        shapes = [np.shape(low), np.shape(high), () if names is None else (len(names),)]
        if len(set(shapes) - {()}) != 1 or len(shape := max(shapes)) != 1:
            raise InputError(
                "`low`, `high` and `names` must each be one value or a value for every leaf, and "
                f"not all of them one value; their shapes are {shapes[0]}, {shapes[1]}, {shapes[2]}"
            )
        names = [f"leaf_{leaf}" for leaf in range(shape[0])] if names is None else names
        lows, highs = (np.broadcast_to(side, shape).tolist() for side in (low, high))
        leaves = [
            {"name": name, "min": least, "max": most}
            for name, least, most in zip(names, lows, highs, strict=True)
        ]
        root: dict[str, Any] = {"equals": total}
        if isinstance(total, tuple | list) and len(total) == 2:
            root = {"min": total[0], "max": total[1]}
        return cls({"name": "(all)", "children": leaves} | root)

    def to_dict(self) -> dict[str, Any]:
        """The form that `from_dict` reads, fit for `json.dump`."""
        return write_node(self._root)

    def proposal_names(self, group_columns: bool = False) -> tuple[str, ...]:
        """The nodes that a row of proposals speaks for, in order."""
        return self._names_below_root if group_columns else self.leaf_names

    def layout(self, whole: bool = False) -> Layout:
        """Each node's real range; if `whole`, with every bound moved inwards to a whole number."""
        if whole not in self._layouts:
            self._layouts[whole] = _lay_out(self.nodes, whole)
        return self._layouts[whole]

    def total_range(self, whole: bool = False) -> tuple[float, float]:
        """The least and the most that the tree can hold."""
        return float(self.layout(whole).lower[-1]), float(self.layout(whole).upper[-1])

    def check_total(self, total: float, whole: bool = False) -> None:
        """Refuse a total that the tree cannot hold."""
        least, most = self.total_range(whole)
        slack = DECIMAL_SLACK * abs(total)
        if whole and total % 1:
            raise self._root.error(f"a total of {total} cannot be shared out in whole units")
        if not least - slack <= total <= most + slack:
            raise self._root.error(
                f"it cannot hold a total of {total:.15g}, only {least:.15g} to {most:.15g}"
                f"{' in whole units' if whole else ''}; change the total or the bounds"
            )

    def check_method(self, method: str) -> None:
        """Refuse a method that would ignore a priority."""
        for position in np.flatnonzero(self.layout().priority) if method != "greedy" else ():
            raise self.nodes[position].error("`priority` needs the method 'greedy'")

    def shares(self, allocation: ArrayLike) -> Floats:
        """What every node holds, (..., nodes), given what the leaves do, (..., leaves)."""
        by_leaf = np.moveaxis(as_floats(allocation, "allocation", self.leaf_names), -1, 0)
        by_node = np.empty((len(self.nodes), *by_leaf.shape[1:]))
        by_node[: len(self.leaf_names)] = by_leaf
        for group in self.layout().groups[::-1]:
            children = self.layout().members[group["first_child"] : group["end_child"]]
            by_node[group["node"]] = by_node[children].sum(axis=0)
        return np.moveaxis(by_node, 0, -1)

    def ancestry(self) -> Ints:
        """(2, pairs): each leaf, beside each group above it but the root."""
        groups, members = self.layout()[:2]
        pairs = [
            (leaf, group["node"])
            for group in groups[1:]
            for leaf in members[group["first_leaf"] : group["end_leaf"]].tolist()
        ]
        return np.array(pairs, np.int64).reshape(-1, 2).T

    def __repr__(self) -> str:
        return (
            f"Tree({self._root.name!r}, leaves={len(self.leaf_names)}, "
            f"groups={len(self.group_names)}, total={self.total})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # As text, because pickle would recurse too far into a deep tree.
        return _from_text, (json.dumps(self.to_dict()),)


def _index_names(bounds: Any) -> list[str]:
    labels = list(bounds.keys()) if hasattr(bounds, "keys") else []
    return labels if all(isinstance(label, str) for label in labels) else []


def _from_text(text: str) -> Tree:
    return Tree(json.loads(text))


def _read_file(path: str | PathLike[str]) -> bytes:
    if "://" not in str(path):
        return Path(path).read_bytes()
    from optworkers.io.storage import read_bytes

    return read_bytes(str(path))


def _in_zone_order(leaves: list[TreeNode]) -> list[TreeNode]:
    by_zone: dict[int, TreeNode] = {}
    for leaf in leaves:
        if leaf.zone_id is not None and by_zone.setdefault(leaf.zone_id, leaf) is not leaf:
            other = by_zone[leaf.zone_id].path
            raise leaf.error(f"its zone_id, {leaf.zone_id}, is also that of {other!r}; change one")
    return [by_zone[zone] for zone in sorted(by_zone)] if len(by_zone) == len(leaves) else leaves


def _lay_out(nodes: Sequence[TreeNode], whole: bool) -> Layout:
    number = {node: position for position, node in enumerate(nodes)}
    low, high = np.array([(node.lower, node.upper) for node in nodes]).T.copy()
    priority = np.array([node.priority for node in nodes])
    if whole:
        low, high = np.ceil(low), np.floor(high)
        for position in np.flatnonzero(low > high).tolist():
            raise nodes[position].error("no whole number lies between its min and its max")
    leaves: list[int] = []
    children: list[int] = []
    groups: list[tuple[int, ...]] = []
    leaf_count = sum(not node.children for node in nodes)

    def visit(node: TreeNode) -> None:
        if not node.children:
            leaves.append(number[node])
            return
        first_leaf = len(leaves)
        for child in node.children:
            visit(child)
        members = sorted((number[child] for child in node.children), key=priority.__getitem__)
        first_child = leaf_count + len(children)
        children.extend(members)
        at = number[node]
        groups.append((at, first_child, first_child + len(members), first_leaf, len(leaves)))
        low[at], high[at] = _cut_range(
            node, (low[at], high[at]), low[members], high[members], whole
        )

    visit(nodes[-1])
    return Layout(
        np.array(groups[::-1], GROUP), np.array(leaves + children, np.uint32), low, high, priority
    )


def _cut_range(
    group: TreeNode, own: tuple[float, float], lows: Floats, highs: Floats, whole: bool
) -> tuple[float, float]:
    """A group's own range, cut to what its children can hold."""
    least, most = math.fsum(lows), math.fsum(highs)
    low, high = max(own[0], least), min(own[1], most)
    if low - high > DECIMAL_SLACK * abs(high):
        units = " in whole units" if whole else ""
        if least > own[1]:
            problem = f"its max is {group.upper:.15g}, but its children need {least:.15g}{units}"
        else:
            problem = (
                f"its min is {group.lower:.15g}, but its children hold only {most:.15g}{units}"
            )
        raise group.error(f"{problem}; change its bounds or theirs")
    return min(low, high), high
