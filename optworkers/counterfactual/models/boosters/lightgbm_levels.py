"""Which of a LightGBM model's inputs are categories, and with what levels.

Its file lists the levels of pandas categories in the order of the inputs, but not whose they are.
Such a category may be trained on as a number, and a column of integers as a category.
"""

import json
import re
from collections.abc import Callable, Sequence
from math import inf

import numpy as np

from optworkers._util.arrays import Floats
from optworkers._util.wording import listed
from optworkers.counterfactual.models.boosters.booster import Hints
from optworkers.counterfactual.models.boosters.checks import require
from optworkers.counterfactual.models.choice import plain_label
from optworkers.errors import InputError

Levels = tuple[str, ...]
MayOwn = Callable[[int, Levels], bool]


def read_levels(
    tail: str, names: list[str], infos: list[str], hints: Hints
) -> tuple[dict[int, Levels], dict[int, Floats]]:
    """Each category's levels, and the codes of those that pandas did not name.

    `tail` is the text after the trees, and `infos` has each input's range or its codes.
    """
    stated = re.search(r"^\[categorical_feature: ([\d,]*)\]", tail, re.MULTILINE)
    categories = {int(at) for at in stated[1].split(",") if at} if stated else set()
    categories |= {at for at, info in enumerate(infos) if info != "none" and info[0] != "["}
    codes = {at: {int(x) for x in infos[at].split(":") if x != "none"} - {-1} for at in categories}
    stored = re.search(r"^pandas_categorical:(.*)$", tail, re.MULTILINE)
    if categories and not stored:  # LightGBM's command line writes no such line
        require("\nend of parameters" in tail, "it ends before the levels of its categories")
    lists = [tuple(map(str, each)) for each in (stored and json.loads(stored[1])) or ()]
    given = {name.replace(" ", "_"): own for name, own in hints.levels.items()}
    hints = hints._replace(levels=given)
    levels = dict(zip(_owners(lists, names, infos, codes, hints), lists, strict=True))
    numbers = {}
    for at in categories - levels.keys():
        # It takes rare and negative codes too, though it does not list them.
        others = [*given.get(names[at], ()), *hints.seen(names[at])]
        if own := sorted(codes[at].union(int(x) for x in others if x.lstrip("-").isdecimal())):
            levels[at], numbers[at] = tuple(map(str, own)), np.array(own, float)
    return levels, numbers


def _owners(
    lists: list[Levels],
    names: list[str],
    infos: list[str],
    codes: dict[int, set[int]],
    hints: Hints,
) -> list[int]:
    """The input that each list of levels belongs to."""
    highest = [_highest_code(info, codes.get(at)) for at, info in enumerate(infos)]

    def has_room(at: int, levels: Levels) -> bool:
        return highest[at] < len(levels)

    def is_not_ruled_out(at: int, levels: Levels) -> bool:
        if not has_room(at, levels) or names[at] in hints.plain:
            return False
        values = hints.levels.get(names[at]) or hints.seen(names[at])
        return set(map(plain_label, values)) <= set(map(plain_label, levels))

    def is_listed(at: int, levels: Levels) -> bool:
        return names[at] in hints.levels and is_not_ruled_out(at, levels)

    candidates = _candidates(lists, len(names), has_room)
    require(len(candidates) == len(lists), "the levels that it stores fit none of its inputs")
    for may_own in is_not_ruled_out, is_listed:
        if any(len(own) > 1 for own in candidates):
            candidates = _candidates(lists, len(names), may_own) or candidates
    # By default, LightGBM takes just the pandas categories as categories.
    usual = sorted(codes) if len(codes) == len(lists) else []
    is_usual = bool(usual) and all(at in own for at, own in zip(usual, candidates, strict=True))
    for k, (levels, own) in enumerate(zip(lists, candidates, strict=True)):
        # Text in the wrong column makes every row invalid, but numbers there would go unnoticed.
        is_text = any(isinstance(plain_label(level), str) for level in levels)
        has_rival = any(infos[at] == f"[0:{len(levels) - 1}]" for at in own)
        is_safe = is_usual and (is_text or (0 in codes[usual[k]] and not has_rival))
        if len(own) > 1 and not is_safe:
            raise InputError(
                f"it does not say which of {listed(repr(names[at]) for at in own)} is the pandas "
                f"category with the levels {listed(levels)}. List the `levels` of each pandas "
                "category under its [feature.NAME]."
            )
    return usual if is_usual else [own[0] for own in candidates]


def _candidates(lists: list[Levels], n_inputs: int, may_own: MayOwn) -> list[list[int]]:
    """The inputs that may own each list; nothing if the lists cannot all be placed in order."""
    firsts = _earliest(lists, range(n_inputs), may_own)
    lasts = _earliest(lists[::-1], range(n_inputs)[::-1], may_own)[::-1]
    if len(firsts) < len(lists):
        return []
    return [
        [at for at in range(first, last + 1) if may_own(at, levels)]
        for levels, first, last in zip(lists, firsts, lasts, strict=True)
    ]


def _earliest(lists: list[Levels], inputs: Sequence[int], may_own: MayOwn) -> list[int]:
    """Gives each list in turn the next input that may own it."""
    owners: list[int] = []
    for at in inputs:
        if len(owners) < len(lists) and may_own(at, lists[len(owners)]):
            owners.append(at)
    return owners


def _highest_code(info: str, codes: set[int] | None) -> float:
    if codes is not None or info == "none":
        return max(codes or [0])
    whole = re.fullmatch(r"\[\d+:(\d+)\]", info)
    return int(whole[1]) if whole else inf
