"""Reads the nested form of a tree, checking each node on its own."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Number, Real
from typing import Any, cast

import numpy as np

from optworkers.errors import InputError, did_you_mean
from optworkers.projection.kernels.layout import LARGEST_NUMBER

MOST_LEVELS = 200
KEYS = ("name", "min", "max", "equals", "priority", "zone_id", "children", "meta")
_NUMBER_AS_TEXT = re.compile(r"\s*[-+]?(\d+|\d*[.,]\d+)\s*%?\s*")
_NESTED = Mapping | list | tuple | np.ndarray
TOO_DEEP = f"the tree has more than {MOST_LEVELS} levels below its root; merge some groups"


@dataclass(slots=True, eq=False)
class TreeNode:
    """A node as its author wrote it."""

    name: str
    parent: "TreeNode | None" = field(repr=False)
    lower: float = 0.0
    upper: float = math.inf
    equals: float | None = None
    priority: float = 0.0
    zone_id: int | None = None
    children: "list[TreeNode]" = field(default_factory=list, repr=False)

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.name}" if self.parent else self.name

    def error(self, problem: str) -> InputError:
        return InputError(f"node {self.path!r}: {problem}")

    def depth_first(self) -> Iterator["TreeNode"]:
        waiting = [self]
        while waiting:
            node = waiting.pop()
            yield node
            waiting.extend(reversed(node.children))


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_without_repeated_keys)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8; save the file in that encoding") from None
    except RecursionError:
        raise InputError(TOO_DEEP) from None


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for key, value in pairs:
        if key in entry:
            raise InputError(f"node {dict(pairs).get('name')!r} has the key {key!r} twice")
        entry[key] = value
    return entry


def read_nodes(entry: Any) -> TreeNode:
    """The root of a tree whose every node is well formed and has a name of its own."""
    root = _read_node(entry, None, "the root", 0, {})
    if not root.children:
        raise root.error("the root needs `children`")
    return root


def _read_node(
    entry: Any, parent: TreeNode | None, place: str, level: int, named: dict[str, TreeNode]
) -> TreeNode:
    if level > MOST_LEVELS:
        raise InputError(TOO_DEEP)
    name = entry.get("name") if isinstance(entry, Mapping) else None
    if isinstance(name, bool) or not isinstance(name, str | Integral) or name == "":
        where = f"{place} of {parent.path!r}" if parent else place
        raise InputError(f'{where} must be an object with a name, like {{"name": "a", "max": 4}}')
    node = TreeNode(str(name), parent)
    if named.setdefault(node.name, node) is not node:
        raise node.error(f"its name is also that of {named[node.name].path!r}; rename one")
    _refuse_lost_constraints(entry, node)
    children = entry.get("children")
    if not isinstance(children, list | tuple | None):
        raise node.error("`children` must be a list of nodes")
    if children or not parent:
        node.lower = -math.inf
    _read_range(entry, node)
    node.priority = _read_number(entry, "priority", node, no_limit=None) or 0.0
    if (zone_id := entry.get("zone_id")) is not None:
        if not isinstance(zone_id, Real) or zone_id % 1:
            raise node.error(f"`zone_id` is {zone_id!r}; it must be a whole number")
        node.zone_id = int(cast(int, zone_id))

    for position, child in enumerate(children or (), start=1):
        node.children.append(_read_node(child, node, f"child {position}", level + 1, named))
    return node


def _refuse_lost_constraints(entry: Mapping[str, Any], node: TreeNode) -> None:
    """Other keys may describe a node in words. Anything else could be a constraint or a subtree."""
    for key, value in entry.items():
        if key in KEYS or value is None:
            continue
        items = value.values() if isinstance(value, Mapping) else value
        is_miscased = str(key).casefold() in set(KEYS).difference(entry, ["meta"])
        if is_miscased or any(map(_is_data, items if isinstance(value, _NESTED) else [value])):
            raise node.error(
                f"unknown key {key!r}.{did_you_mean(str(key), KEYS)} A node is limited only by "
                "`min`, `max`, `equals` and `priority`. If the key just describes it, move it into "
                'an object named "meta".'
            )


def _is_data(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_NUMBER_AS_TEXT.fullmatch(value))
    return isinstance(value, Number | np.bool_ | _NESTED)


def _read_range(entry: Mapping[str, Any], node: TreeNode) -> None:
    if (lower := _read_number(entry, "min", node, no_limit=-math.inf)) is not None:
        node.lower = lower
    if (upper := _read_number(entry, "max", node, no_limit=math.inf)) is not None:
        node.upper = upper
    node.equals = _read_number(entry, "equals", node, no_limit=None)
    if node.lower > node.upper:
        default = "" if lower is not None else " (the default)"
        raise node.error(
            f"its min, {node.lower:.15g}{default}, is above its max, {node.upper:.15g}"
        )
    if node.equals is not None and not node.lower <= node.equals <= node.upper:
        raise node.error(
            f"`equals` is {node.equals:.15g}, outside its own min and max, "
            f"{node.lower:.15g} to {node.upper:.15g}"
        )
    if node.equals is not None and node.parent:
        node.lower = node.upper = node.equals


def _read_number(
    entry: Mapping[str, Any], key: str, node: TreeNode, no_limit: float | None
) -> float | None:
    value = entry.get(key)
    if value is None:
        return None
    if no_limit and isinstance(value, str | float) and str(value) == str(no_limit):
        return no_limit  # also as text, since JSON has no infinity
    if isinstance(value, bool) or not isinstance(value, Real):
        raise node.error(f"`{key}` is {value!r}; it must be a number, without quotes")
    if not -LARGEST_NUMBER <= cast(float, value) <= LARGEST_NUMBER:
        raise node.error(f"`{key}` is {value}; it must lie within ±{LARGEST_NUMBER:g}")
    return float(value)


def write_node(node: TreeNode) -> dict[str, Any]:
    """The nested form again, as strict JSON."""
    no_minimum = None if node.children else "-inf"
    entry = {
        "name": node.name,
        "min": node.lower if math.isfinite(node.lower) else no_minimum,
        "max": node.upper if math.isfinite(node.upper) else None,
        "equals": node.equals,
        "priority": node.priority or None,
        "zone_id": node.zone_id,
        "children": list(map(write_node, node.children)) or None,
    }
    return {key: value for key, value in entry.items() if value is not None}
