import numpy as np
import pandas as pd
import polars as pl
import pytest

from optworkers.errors import InputError
from optworkers.projection import Tree, project
from tests.projection.cases import two_districts

TREE = Tree.from_dict(two_districts(equals=8))


@pytest.mark.parametrize("batch", [(), (0,), (1,), (8,), (2, 1, 5)])
def test_leading_axes_are_kept(batch):
    y = np.random.default_rng(0).normal(2, 2, (*batch, 4))
    projected = project(y, TREE, np.full(batch, 7), high=np.full((*batch, 4), 3))
    by_proposal, by_total = projected.vjp(y)
    assert projected.allocation.shape == by_proposal.shape == y.shape
    assert projected.distance.shape == by_total.shape == batch
    assert projected.jacobian().shape == (*batch, 5, 4)
    assert projected.derivatives.free.shape == (*batch, 6)
    np.testing.assert_allclose(projected.allocation.sum(axis=-1), 7)


def test_float32_is_the_float64_answer_rounded_once():
    y = np.random.default_rng(0).normal(2, 50, (20, 4)).astype(np.float32)
    single, double = project(y, TREE), project(y.astype(float), TREE)
    assert single.allocation.dtype == single.vjp(y)[0].dtype == np.float32
    np.testing.assert_array_equal(single.allocation, double.allocation.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_total_at_the_limit_survives_decimal_error(dtype):
    y, tenths = np.zeros(3, dtype), np.full(3, 0.1, dtype)
    for total in (0.3, dtype(0.3)):
        for bound in ("low", "high"):
            projected = project(y, Tree.from_bounds(y), total, **{bound: tenths})
            np.testing.assert_allclose(projected.allocation, tenths, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "leaves"), [(1, 8), (7, 9), (9, 16), (17, 31)])
def test_every_cell_of_a_ragged_batch_reaches_its_place(dtype, rows, leaves):
    y = np.arange(rows * leaves, dtype=dtype).reshape(rows, leaves)
    projected = project(y, Tree.from_bounds(np.zeros(leaves)), y.sum(axis=1) + leaves)
    np.testing.assert_array_equal(projected.allocation, y + 1)
    np.testing.assert_array_equal(projected.vjp(y)[0], y - y.mean(axis=1, keepdims=True))


def test_memory_order_does_not_matter_and_inputs_are_left_alone():
    y = np.random.default_rng(0).normal(2, 2, (4, 20))
    before = y.copy()
    strided, packed = y.T[::-2], y.T[::-2].copy()
    np.testing.assert_array_equal(
        project(strided, TREE).allocation, project(packed, TREE).allocation
    )
    np.testing.assert_array_equal(y, before)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_data_frame_is_matched_by_name(frame):
    columns = {"d": [1], "note": ["x"], "c": [2], "b": [1.5], "a": [3.5]}
    assert project(frame(columns), TREE).allocation.tolist() == [[3.5, 1.5, 2, 1]]
    columns["D"] = columns.pop("d")
    with pytest.raises(InputError, match=r"no column 'd'\. Did you mean 'D'"):
        project(frame(columns), TREE)


def with_cell(shape, cell, value, fill=2.0):
    array = np.full(shape, fill, float)
    array[cell] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": with_cell((12, 4), (9, 2), np.nan)}, "row 9: c is nan"),
        ({"y": with_cell((2, 3, 4), (1, 2, 0), np.inf)}, r"row \(1, 2\): a is inf"),
        ({"y": with_cell((3, 4), (2, 1), 1e200)}, r"row 2: b is 1e\+200.*1e\+100"),
        ({"y": np.ma.masked_equal(with_cell((3, 4), (1, 1), 99), 99)}, "row 1: b is nan"),
        ({"y": pd.DataFrame([[1, 1, 1, pd.NA]], columns=[*"abcd"])}, "row 0: d is nan"),
        ({"y": pd.DataFrame([[1] * 5], columns=[*"abcdd"])}, "Give each name once"),
        ({"total": 0.1 * 3 * 20, "round": True}, "the total is 6.000000000000001; rounding"),
        ({"total": [8, np.nan, 8]}, "row 1: the total is nan"),
        ({"total": [8, 8, 17]}, "row 2: the total is 17, but the bounds allow only 3 to 16"),
        ({"total": [8, 8.5, 8], "round": True}, "row 1: the total is 8.5; rounding needs"),
        ({"high": with_cell((3, 4), 1, 1.5)}, "row 1: the total is 8, but .* only 3 to 6"),
        ({"high": with_cell((3, 4), (1, 2), 0.5, 9)}, "row 1: no share of 'city/south/c' meets"),
        ({"low": [4, 4, 0, 0]}, "row 0: no share of 'city/north' meets"),
        ({"low": with_cell((3, 4), (2, 3), np.nan, 0)}, "row 2: no share of 'city/south/d'"),
        ({"low": np.inf, "method": "joint"}, "row 0: no share of 'city/north/a'"),
        ({"y": np.ones((3, 5))}, r"shape \(3, 5\), but its last axis must have 4 proposals"),
        ({"group_columns": True}, "must have 6 proposals, one for each leaf and each group"),
        ({"y": [["1", "2", "3", "x"]]}, "`y` must be an array of real numbers"),
        ({"total": [8, 8]}, r"`total` has shape \(2,\), which does not fit \(3,\)"),
        ({"y": np.ones((2, 4)), "total": (3, 9)}, "`total` is a pair"),
        ({"on_infeasible": "skip"}, "must be 'raise' or 'nan'"),
        ({"low": [0, 0]}, r"`low` has shape \(2,\)"),
        ({"method": "jiont"}, "Did you mean 'joint'"),
        ({"method": "joint", "group_columns": True}, "needs the method 'greedy'"),
        ({"tree": two_districts()}, "must be a Tree"),
        ({"tree": Tree.from_dict(two_districts())}, "there is no total"),
        (
            {"tree": Tree.from_bounds(np.zeros(4)), "total": 1e13, "round": True},
            "at most 1,000,000,000,000 units",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        project(**{"y": np.ones((3, 4)), "tree": TREE} | arguments)


@pytest.mark.parametrize("labelled", [dict, pd.Series, lambda row: pd.DataFrame([row])])
def test_every_labelled_argument_is_matched_by_name(labelled):
    def backwards(*values):
        return labelled(dict(zip("dcba", values[::-1], strict=True)))

    bounds = {"low": backwards(0, 0, 0, 2), "high": backwards(1, 9, 9, 9)}
    projected = project(backwards(4, 3, 2, 0), TREE, **bounds)
    assert projected.allocation.ravel().tolist() == [1, 4, 1, 2]
    by_proposal, _ = project(backwards(2, 2, 2, 2), TREE).vjp(backwards(4, 0, 0, 0))
    assert by_proposal.ravel().tolist() == [3, -1, -1, -1]
    assert TREE.shares(backwards(1, 2, 3, 4)).ravel().tolist() == [1, 2, 3, 4, 3, 7, 10]


def test_rows_of_pandas_arguments_are_matched_by_label():
    days, random = ["jan", "feb", "mar"], np.random.default_rng(0)
    y, high, weights, upstream = (
        pd.DataFrame(random.uniform(2, 4, (3, 4)), days, [*"abcd"]) for _ in range(4)
    )
    total, low = pd.Series([6, 7, 8], days), pd.Series([1, 4, 2], days)

    def results(order):
        bounds = {"low": {"north": order(low)}, "high": order(high), "weights": order(weights)}
        projected = project(y, TREE, order(total), **bounds)
        return projected.allocation, projected.vjp(order(upstream))

    np.testing.assert_equal(results(lambda rows: rows[::-1]), results(lambda rows: rows.to_numpy()))
    by_position = project(y, TREE, total.reset_index(drop=True))
    assert by_position.allocation.sum(axis=1) == pytest.approx([6, 7, 8])
    with pytest.raises(InputError, match=r"`total` has no row 'mar'.*to_numpy"):
        project(y, TREE, total.rename({"mar": "apr"}))
    with pytest.raises(InputError, match="`total` has no row 'jan'"):
        project(y, TREE, total[["feb"]])
    assert project(y[1:2], TREE, total).allocation.sum() == pytest.approx(7)
    assert project(y, TREE, pd.Series([7])).allocation.sum() == pytest.approx(21)
    with pytest.raises(InputError, match="`total` repeats a row's label"):
        project(y, TREE, pd.concat([total, total]))


def test_bounds_bring_their_own_names():
    tree = Tree.from_bounds(pd.Series({"a": 1, "b": 2}), {"b": 4, "a": 3})
    assert tree.leaf_names == ("a", "b")
    assert tree.layout().upper.tolist() == [3, 4, 7]


def test_unlabelled_tables_and_empty_lists_are_taken_as_arrays():
    assert project(pd.DataFrame([[3, 1, 2, 2]]), TREE).allocation.tolist() == [[3, 1, 2, 2]]
    assert project([], TREE).allocation.shape == (0, 4)
