import json
import pickle

import numpy as np
import pytest

from optworkers.errors import InputError
from optworkers.projection import Tree
from tests.projection.cases import two_districts


def under_root(*children, **root):
    return {"name": "r", "children": list(children), **root}


def chain(levels):
    node = {"name": "leaf"}
    for level in range(levels):
        node = {"name": f"g{level}", "children": [node]}
    return node


def test_nodes_are_leaves_then_groups_then_the_root():
    tree = Tree.from_dict(two_districts())
    assert tree.names == ("a", "b", "c", "d", "north", "south", "city")
    assert tree.shares([[1, 2, 3, 4]]).tolist() == [[1, 2, 3, 4, 3, 7, 10]]


def test_ranges_are_cut_to_what_children_hold():
    tree = Tree.from_dict(two_districts())
    assert tree.layout().lower.tolist() == [0, 0, 1, 0, 2, 1, 3]
    assert tree.layout().upper.tolist() == [4, 4, 5, 5, 6, 10, 16]


@pytest.mark.parametrize(("zones", "order"), [((10, 9, 0), "cba"), ((10, 9, None), "abc")])
def test_zone_ids_order_the_leaves_if_all_have_one(zones, order):
    leaves = [{"name": n, "zone_id": z, "children": []} for n, z in zip("abc", zones, strict=True)]
    assert "".join(Tree.from_dict(under_root(*leaves)).leaf_names) == order


def test_decimals_that_add_up_on_paper_are_accepted():
    tenths = [{"name": name, "min": 0.1} for name in "abc"]
    assert Tree.from_dict(under_root(*tenths, max=0.3, equals=0.3)).total_range() == (0.3, 0.3)


def test_equals_fixes_a_group_and_null_means_missing():
    fixed = {"name": "g", "equals": 3, "children": [{"name": "a", "max": None, "equals": None}]}
    assert Tree.from_dict(under_root(fixed, {"name": "b", "max": 1})).total_range() == (3, 4)


@pytest.mark.parametrize(
    "tree", [Tree.from_dict(chain(200)), Tree.from_bounds([-np.inf, 1], [2, np.inf], total=-3)]
)
def test_a_tree_survives_strict_json_and_pickle(tree):
    as_json = json.dumps(tree.to_dict(), allow_nan=False)
    for copy in (Tree.from_dict(json.loads(as_json)), pickle.loads(pickle.dumps(tree))):
        assert (copy.names, copy.total) == (tree.names, tree.total)
        np.testing.assert_equal(tuple(copy.layout()), tuple(tree.layout()))


@pytest.mark.parametrize(
    ("root", "message"),
    [
        (under_root({"name": "a", "min": 3, "max": 2}), "'r/a': its min, 3, is above its max, 2"),
        (under_root({"name": "a", "max": -2}), r"its min, 0 \(the default\), is above"),
        (
            under_root({"name": "g", "min": 5, "children": [{"name": "a", "max": 4}]}),
            "'r/g': its min is 5, but its children hold only 4",
        ),
        (under_root({"name": "a", "min": 4}, max=3), "'r': its max is 3, but its children need 4"),
        (two_districts(equals=17), "'city': it cannot hold a total of 17, only 3 to 16"),
        (two_districts(equals=9, max=8), "'city': `equals` is 9, outside its own"),
        (under_root({"name": "a"}, {"name": "a"}), "'r/a': its name is also that of 'r/a'"),
        (
            under_root({"name": "a", "zone_id": 1}, {"name": "b", "zone_id": 1}, {"name": "c"}),
            "'r/b': its zone_id, 1, is also that of 'r/a'",
        ),
        (under_root({"name": "a", "zone_id": "x"}), "`zone_id` is 'x'; it must be a whole"),
        (under_root({"name": "a", "Max": 1}), "'r/a': unknown key 'Max'. Did you mean 'max'"),
        (under_root({"name": "a", "max": "4"}), "`max` is '4'; it must be a number"),
        (under_root({"name": "a", "priority": "high"}), "`priority` is 'high'; it must be a"),
        (under_root({"name": "a", "max": True}), "`max` is True"),
        (under_root({"name": "a", "min": np.nan}), "`min` is nan"),
        (under_root({"name": "a", "min": np.inf}), "`min` is inf"),
        (under_root({"name": "a"}, {"max": 1}), "child 2 of 'r' must be an object with a name"),
        ({"name": "r", "children": {"name": "a"}}, "`children` must be a list"),
        ({"name": "r"}, "the root needs `children`"),
        ([], "the root must be an object"),
        (chain(201), "more than 200 levels"),
    ],
)
def test_an_impossible_or_malformed_tree_is_refused(root, message):
    with pytest.raises(InputError, match=message):
        Tree.from_dict(root)


def test_whole_units_can_make_a_tree_impossible():
    with pytest.raises(InputError, match=r"leaf_1.*no whole number"):
        Tree.from_bounds([0, 0.2], [1, 0.8]).layout(whole=True)
    halves = [{"name": name, "min": 0.5} for name in "ab"]
    with pytest.raises(InputError, match="its children need 2 in whole units"):
        Tree.from_dict(under_root(*halves, max=1)).layout(whole=True)


@pytest.mark.parametrize("bounds", [(0, 1), ([0, 0], [1, 1, 1]), ([[0]], 1)])
def test_bounds_must_tell_the_number_of_leaves(bounds):
    with pytest.raises(InputError, match="a value for every leaf"):
        Tree.from_bounds(*bounds)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(tmp_path, encoding):
    text = json.dumps(under_root({"name": "Zürich"}), indent=2, ensure_ascii=False)
    (tmp_path / "tree.json").write_text(text, encoding, newline="\r\n")
    assert Tree.from_json(tmp_path / "tree.json").leaf_names == ("Zürich",)
    assert Tree.from_json((tmp_path / "tree.json").as_uri()).leaf_names == ("Zürich",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\r\n"name": "r",\r\n"children": [,]}', "tree.json: line 3, column 14"),
        ('{\n"name": "Zürich"}'.encode("cp1252"), "line 2 is not UTF-8"),
        (b'{"name": "r", "max": 1, "max": 2}', "'r' has the key 'max' twice"),
        (b'{"children": [' * 5000, "more than 200 levels"),
        (None, "tree.json: No such file"),
    ],
    ids=["syntax", "encoding", "repeated key", "nesting", "missing"],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, content, message):
    if content:
        (tmp_path / "tree.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        Tree.from_json(tmp_path / "tree.json")


def test_keys_that_hold_words_are_ignored():
    about = {"label": "Dock 4", "zone": "B", "tags": ["new"], "weight": None, "site": {"in": "Ulm"}}
    leaves = [{"name": "a", "max": 4} | about, {"name": "b", "meta": {"cap": 1}}]
    tree = Tree.from_dict(under_root(*leaves, description="Fleet"))
    assert tree.layout().upper.tolist() == [4, np.inf, np.inf]


@pytest.mark.parametrize(
    "extra",
    [
        *({key: 6} for key in ("pack_size", "moq", "turnover", "leverage", "lat", "mxa")),
        {"integer": False},
        {"integer": np.True_},
        {"capacity": "3"},
        {"share": "30%"},
        {"bounds": [0, 3]},
        {"constraints": {"at_most": 3}},
        {"stations": [{"name": "b"}]},
        {"Priority": "high"},
    ],
    ids=str,
)
def test_a_key_that_could_be_a_constraint_is_never_dropped(extra):
    with pytest.raises(
        InputError, match=f"'r/a': unknown key '{next(iter(extra))}'.*named \"meta\""
    ):
        Tree.from_dict(under_root({"name": "a", "max": 4} | extra))
    described = Tree.from_dict(under_root({"name": "a", "max": 4, "meta": extra}))
    assert described.total_range() == (0, 4)


def test_a_group_without_a_min_adds_no_limit():
    stocks = {"name": "stocks", "children": [{"name": name, "min": -1} for name in "ab"]}
    tree = Tree.from_dict(under_root(stocks, {"name": "fund"}))
    assert tree.total_range() == Tree.from_dict(tree.to_dict()).total_range() == (-2, np.inf)
    assert Tree.from_dict(under_root(stocks | {"min": 0})).total_range() == (0, np.inf)
    assert not tree.is_ranged
