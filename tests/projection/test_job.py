import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli_w

import optworkers
from optworkers.engine.plan import PART_BYTES, plan_run
from optworkers.errors import InputError
from optworkers.jobs.schema import load_job
from optworkers.projection import Tree, project
from optworkers.projection.demo import write_demo
from optworkers.projection.report import build_page
from optworkers.report.groups import add_comparisons
from optworkers.report.page import isolated
from tests.projection import oracles
from tests.projection.cases import two_districts

TREE = Tree.from_dict(two_districts(equals=8))


@pytest.fixture
def write_job(tmp_path):
    def write(columns, tree=TREE, **keys):
        (tmp_path / "tree.json").write_text(json.dumps(tree.to_dict()))
        pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
        keys = {"kind": "projection", "tree": "tree.json", "input": "rows.parquet"} | keys
        (tmp_path / "job.toml").write_text(tomli_w.dumps(keys))
        return tmp_path / "job.toml"

    return write


def run(job):
    return optworkers.run(job, out=job.parent / "out", workers=0)


def random_columns(rows):
    random = np.random.default_rng(0)
    columns = {name: random.normal(2, 3, rows) for name in reversed(TREE.names)}
    return columns | {"fleet": random.integers(3, 17, rows)}


@pytest.mark.parametrize("jacobian", ["compact", "dense"])
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "joint"}, {"group_columns": True}, {"method": "joint", "round": True}],
)
def test_a_job_gives_what_the_library_does(write_job, options, jacobian):
    columns = random_columns(50)
    results = run(write_job(columns, total="fleet", jacobian=jacobian, **options))
    expected = project(pa.table(columns), TREE, columns["fleet"], **options)
    chosen = [49, *range(30), 3]
    np.testing.assert_array_equal(results.allocations(), expected.allocation)
    np.testing.assert_array_equal(results.allocations(chosen), expected.allocation[chosen])
    np.testing.assert_array_equal(results.jacobians(chosen), expected.jacobian()[chosen])
    summary = results.summary()
    assert summary["statuses"] == {"optimal": 50}
    assert summary["mean_distance"] == pytest.approx(expected.distance.mean())
    assert summary["max_distance"] == expected.distance.max()
    assert json.loads(results.schema.metadata[b"leaf_names"]) == ["a", "b", "c", "d"]


@pytest.mark.parametrize("jacobian", ["compact", "dense"])
def test_a_bad_row_gets_its_status_and_spoils_no_other(write_job, jacobian):
    columns = {name: [2.0] * 8 for name in "bcd"}
    columns["a"] = [2, np.nan, None, 1e200, 2, 2, 2, 2]
    columns["fleet"] = [8, 8, 99, 8, 17, 8.5, None, 8]
    results = run(write_job(columns, total="fleet", round=True, jacobian=jacobian))
    records = results.table().to_pylist()
    expected = [
        ("invalid_input", "a is nan"),
        ("invalid_input", "a is empty"),
        ("invalid_input", "a is 1e+200"),
        ("infeasible", "fleet is 17, but the bounds allow only 3 to 16"),
        ("invalid_input", "fleet is 8.5"),
        ("invalid_input", "fleet is empty"),
    ]
    for record, (status, message) in zip(records[1:-1], expected, strict=True):
        assert (record["status"], record["allocation"], record["distance"]) == (status, None, None)
        assert record["message"].startswith(message)
    for record in (records[0], records[-1]):
        assert (record["status"], record["message"]) == ("optimal", None)
        assert record["allocation"] == [2, 2, 2, 2]
    assert np.isnan(results.allocations([4])).all()
    np.testing.assert_array_equal(results.jacobians([7])[0], project([2] * 4, TREE).jacobian())
    assert np.isnan(results.jacobians([0, 4])).mean(axis=(1, 2)).tolist() == [0, 1]
    assert np.isnan(results.jacobians([4])).all()
    if jacobian == "compact":
        with pytest.raises(InputError, match=r"Row 4 has no answer\. It is infeasible: fleet"):
            results.derivatives([0, 4])
    with pytest.raises(InputError, match="no row 8"):
        results.jacobians([8])


@pytest.mark.parametrize("method", ["greedy", "joint"])
@pytest.mark.parametrize("root", [{"equals": 8}, {"min": 7, "max": 9}])
def test_bounds_from_columns_masks_and_ranges(write_job, method, root):
    tree, columns = Tree.from_dict(two_districts(**root)), random_columns(50)
    random = np.random.default_rng(1)
    columns["a"][::3] = -np.inf
    stock = {leaf: random.choice([3.1, 4.2, np.inf], 50) for leaf in "abcd"}
    columns |= {f"stock {leaf}": values for leaf, values in stock.items()}
    columns["need"] = random.uniform(2, 4, 50)
    keys = {"high": "stock {name}", "low": {"south": "need"}, "method": method}
    results = run(write_job(columns, tree, **keys))
    expected = project(
        pa.table(columns), tree, None, method, low={"south": columns["need"]}, high=stock
    )
    np.testing.assert_array_equal(results.allocations(), expected.allocation)
    np.testing.assert_array_equal(results.jacobians(range(50)), expected.jacobian())
    assert results.summary()["mean_distance"] == pytest.approx(expected.distance.mean())


@pytest.mark.parametrize("method", ["greedy", "joint"])
@pytest.mark.parametrize("weights", ["proportional", "w {name}", {"a": 3, "c": "w c"}])
def test_a_weighted_job_and_its_compact_jacobians(write_job, method, weights):
    columns, random = random_columns(21), np.random.default_rng(1)
    columns |= {f"w {leaf}": random.uniform(1, 5, 21) for leaf in "abcd"}
    columns["a"][::4], columns["b"][::3], columns["fleet"][5] = -np.inf, 0, 99
    results = run(write_job(columns, total="fleet", method=method, weights=weights))
    if weights != "proportional":
        by_column = {leaf: columns[f"w {leaf}"] for leaf in "abcd"}
        weights = by_column if weights == "w {name}" else {"a": 3, "c": by_column["c"]}
    expected = project(
        pa.table(columns), TREE, columns["fleet"], method, weights=weights, on_infeasible="nan"
    )
    np.testing.assert_array_equal(results.allocations(), expected.allocation)
    jacobians = np.where(np.isnan(expected.distance)[:, None, None], np.nan, expected.jacobian())
    np.testing.assert_array_equal(results.jacobians(range(21)), jacobians)
    assert results.jacobians([]).shape == (0, 5, 4)
    assert not any(pa.types.is_list(kind) for kind in next(results.flat_batches()).schema.types)


def test_nobody_gets_more_than_they_asked_for(write_job):
    columns = {"a": [9, 9, -np.inf, 1], "b": [1, 1, 3, 1], "c": [2, 9, 3, 1], "d": [1, 0, 2, 1]}
    results = run(write_job(columns, high="{name}"))
    expected = [[4, 1, 2, 1], [4, 0.5, 3.5, 0], [0, 3, 3, 2], [np.nan] * 4]
    np.testing.assert_array_equal(results.allocations(), expected)
    assert "b: 1, at its maximum (its proposal)" in results.show(row=0)


def test_the_report_counts_moved_rows_and_infeasible_groups(write_job):
    columns = {
        "a": [0] * 80 + [3] * 20,
        "b": [4] * 80 + [9] * 20,
        "fleet": [4] * 40 + [99] * 40 + [7] * 20,
    }
    columns["depot"] = ["east"] * 40 + ["west"] * 40 + ["east"] * 20
    tree = Tree.from_bounds(0, [9, 5], names=["a", "b"])
    results = run(write_job(columns, tree, total="fleet", keep=["depot"]))
    page = build_page(results, results.summary()["statuses"])
    assert page.headline.endswith(f"{isolated('b')} ends at its maximum in 100% of them")
    add_comparisons(page, results, ["depot"])
    assert f"is {isolated('west')}: 100%, against 0%" in page.findings[0]
    assert "too few" not in " ".join(page.cards[0].findings)


def test_a_row_whose_bounds_conflict_is_infeasible(write_job):
    columns = {name: [2.0] * 4 for name in "abcd"} | {"cap": [3, 1, None, -np.inf]}
    records = run(write_job(columns, high={"north": "cap"})).table().to_pylist()
    assert [record["status"] for record in records] == [
        "optimal",
        "infeasible",
        *["invalid_input"] * 2,
    ]
    assert records[0]["allocation"] == [1.5, 1.5, 2.5, 2.5]
    assert "'city/north'" in records[1]["message"]
    assert records[1]["message"].endswith("it needs at least 2, and may hold at most 1")
    assert records[2]["message"].startswith("cap is empty")


@pytest.mark.parametrize("whole", [False, True])
def test_show_and_the_report_know_each_rows_own_bounds(write_job, whole):
    columns = {"a": [5, 1, 1], "b": [3, 2, 2], "c": [1, 2, 2], "d": [2, 1, 1]}
    columns |= {"stock": [2 + whole / 2, np.inf, None], "vans": [9, 3, 9], "need": [0, 3, 0]}
    keys = {"high": {"a": "stock", "north": "vans"}, "low": {"d": "need"}, "round": whole}
    results = run(write_job(columns, Tree.from_dict(two_districts(max=9)), **keys))
    assert results.table()["on_row_bound"].to_pylist() == ["hnnnnnn", "nnnlhnn", None]
    assert [line.strip() for line in results.show(row=0).splitlines()[2:6]] == [
        "city: 9, at its maximum",
        "north: 6, at its maximum",
        "a: 2, at its maximum (stock)",
        "b: 4, at its maximum",
    ]
    assert "d: 3, at its minimum (need)" in results.show(row=1)
    cards = build_page(results, {"optimal": 2, "invalid_input": 1}).cards[2:]
    rows = {row[0]: row for card in cards for row in card.rows}
    assert rows["a"][1:3] == ["0", f"{isolated('stock')}, at most 4"]
    shares = {name: [bar.text for bar in rows[name][4:]] for name in ("city", "north", "a", "d")}
    assert shares == {
        "city": ["0%", "50%"],
        "north": ["0%", "100%"],
        "a": ["0%", "50%"],
        "d": ["50%", "0%"],
    }


def test_the_stored_mask_has_a_letter_for_each_node(write_job):
    results = run(write_job({"a": [9], "b": [5], "c": [0], "d": [1]}, method="joint"))
    assert results.allocations().tolist() == [[4, 2, 1, 1]]
    assert results.table()["jacobian_mask"].to_pylist() == ["hphfhp"]


def test_a_run_without_jacobians_says_how_to_get_them(write_job):
    results = run(write_job(random_columns(3), jacobian="none"))
    assert results.schema.names == ["row", "status", "message", "allocation", "distance"]
    with pytest.raises(InputError, match='Run the job with `jacobian = "compact"`'):
        results.jacobians([0])


def test_the_flat_table_has_a_column_for_each_leaf_and_derivative(write_job):
    tree = Tree.from_bounds(names=["Status", "b"], total=4)
    job = write_job({"Status": [1, None], "b": [2, 2]}, tree, keep=["b"], jacobian="dense")
    good, bad = pa.Table.from_batches(run(job).flat_batches()).to_pylist()
    assert (good["b"], good["Status_allocation"], good["b_allocation"]) == (2, 1.5, 2.5)
    assert (good["d(b)/d(Status)"], good["d(b)/d(total)"]) == (-0.5, 0.5)
    assert bad["b_allocation"] is bad["d(b)/d(b)"] is None


def test_an_empty_input(write_job):
    results = run(write_job(random_columns(0)))
    assert results.summary()["mean_distance"] is None
    assert results.allocations().shape == (0, 4)
    assert results.jacobians([]).shape == (0, 5, 4)
    assert "a" in next(results.flat_batches()).schema.names


def test_dense_jacobians_make_parts_short(write_job):
    tree = Tree.from_bounds(np.zeros(300), total=1)
    job = write_job(dict.fromkeys(tree.leaf_names, (0.0,)), tree, jacobian="dense")
    assert plan_run(load_job(job)).part_rows * 301 * 300 * 8 <= PART_BYTES


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"total": 17}, "tree.json: node 'city': it cannot hold a total of 17"),
        ({"total": 7.5, "round": True}, "7.5 cannot be shared out in whole units"),
        ({"high": "fleet"}, "`high` must be a pattern"),
        ({"high": "stock_{name}"}, "'stock_a'"),
        ({"low": {"nrth": "fleet"}}, "Did you mean 'north'"),
        ({"low": {"north": "a"}}, "a node's own column"),
        ({"weights": "equal"}, '`weights` must be "proportional", a pattern'),
        ({"weights": "{name}"}, 'write "proportional"'),
        ({"weights": {"north": 2}}, "the group 'north'"),
        ({"weights": {"a": 0}}, "must be a positive number"),
        ({"tree": Tree.from_dict(two_districts(equals=8, priority=1)), "method": "joint"}, "needs"),
        ({"total": "a"}, "`total` names 'a'"),
        ({"total": "flet"}, "'flet'.*'fleet'"),
        ({"tree": Tree.from_dict(two_districts())}, "the root has no `equals`"),
        ({"tree": Tree.from_bounds(names=["a", "e"], total=1)}, r"'\(all\)/e'"),
        ({"method": "joint", "group_columns": True}, "`group_columns` needs"),
        (
            {"tree": Tree.from_bounds(np.zeros(6000), total=1), "jacobian": "dense"},
            "36,006,000 entries a row",
        ),
    ],
)
def test_a_job_that_cannot_run_is_refused(write_job, keys, message):
    job = write_job(random_columns(3), **keys)
    with pytest.raises(InputError, match=message):
        run(job)
    assert not (job.parent / "out").exists()


def test_the_demo_places_every_bike(tmp_path):
    results = run(write_demo(tmp_path))
    fleet = pq.read_table(tmp_path / "proposals.parquet")["fleet"].to_numpy()
    assert oracles.violation(results.tree, results.allocations(), fleet) == 0
    assert "at the median" in results.highlights()[0]
