import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import optworkers
from optworkers.anomaly import drift
from optworkers.anomaly.demo import pump_readings, write_demo
from optworkers.anomaly.inputs import training
from optworkers.anomaly.job import AnomalyJob
from optworkers.anomaly.workload import AnomalyWorkload
from optworkers.errors import InputError
from tests.anomaly.oracle import plain_fitness

RELEASED = Path(__file__).parents[1] / "released/0.1.0"
QUICK = {"restarts": 1, "cma": {"iterations": 15}}
PUMPS = {"values": "raw", "id": "reading", "label": "confirmed", "ignore": ["fault"]}


@pytest.fixture
def job(tmp_path):
    def write(table, name="rows.parquet", **keys):
        writer = pyarrow.csv.write_csv if name.endswith(".csv") else pq.write_table
        writer(pa.table(table), tmp_path / name)
        return AnomalyJob(input=tmp_path / name, **(QUICK | keys))

    return write


@pytest.fixture
def run(job, tmp_path):
    def run(table, name="rows.parquet", **keys):
        return optworkers.run(job(table, name, **keys), tmp_path / f"{name}.run", workers=0)

    return run


def noise(rows=300, seed=0):
    return dict(zip("abc", np.random.default_rng(seed).normal(size=(3, rows)), strict=True))


def test_the_demo_finds_its_faults(tmp_path):
    results = optworkers.run(write_demo(tmp_path), tmp_path / "run", workers=0)
    alerts = results.alerts().to_pylist()
    assert np.mean([alert["fault"] is not None for alert in alerts]) > 0.8
    slips = [alert["top_groups"][0]["group"] for alert in alerts if alert["fault"] == "slip"]
    assert slips.count("speed given model") > 0.9 * len(slips) > 50
    summary = results.summary()
    assert summary["flagged"] == len(alerts) == results.detector().flagged
    assert summary["held_out"]["average_precision"] > 0.85
    assert summary["labels"]["recall"] > 0.8
    assert json.loads(json.dumps(summary)) == summary


def test_the_run_folder_agrees_with_plain_numpy(run):
    columns = noise()
    results = run(columns, values="log_likelihood", optimizer="both", ga={"generations": 3})
    matrix = np.column_stack(list(columns.values()))
    stored = json.loads(Path(results.location, "detector.json").read_text())
    assert stored["fitness"] == pytest.approx(
        plain_fitness(matrix, stored["weights"], stored["tau"])
    )
    weighted = -matrix @ stored["weights"]
    expected = (weighted - weighted.mean()) / (weighted.std() + 1e-8)
    np.testing.assert_allclose(results.table()["score"], expected, atol=1e-12)
    assert results.table()["flagged"].to_pylist() == (expected > stored["threshold"]).tolist()
    trials = results.trials().to_pylist()
    assert {trial["optimizer"] for trial in trials} == {"cma", "ga"}
    for trial in trials[::40]:
        assert trial["fitness"] == pytest.approx(
            plain_fitness(matrix, trial["weights"], trial["tau"])
        )


def test_bad_rows_of_a_matrix_spoil_no_others(run):
    clean = run(noise(), "clean.parquet", values="log_likelihood").table()
    extra = {"a": [np.nan, 0, 0], "b": [0, None, 0], "c": [0, 0, np.inf]}
    dirty = {name: [*values, *extra[name]] for name, values in noise().items()}
    table = run(dirty, values="log_likelihood").table()
    assert table.slice(0, 300).equals(clean)
    assert table["status"].to_pylist()[300:] == ["invalid_input"] * 3
    assert [text[:8] for text in table["message"].to_pylist()[300:]] == [
        "a is nan",
        "b is emp",
        "c is inf",
    ]
    assert table["score"].null_count == table["top_groups"].null_count == 3


def test_minus_infinity_is_the_strongest_anomaly(run):
    columns = noise()
    columns["b"][5] = -np.inf
    top = run(columns, values="log_likelihood").alerts().to_pylist()[0]
    assert (top["row"], top["score"]) == (5, np.inf)
    assert top["top_groups"][0] == {"group": "b", "share": 1}


def test_a_detector_scores_rows_as_its_own_run_did(run):
    table = pump_readings(1500, seed=1)
    first = run(table, **PUMPS)
    later = table.slice(1000).select(table.column_names[::-1]).drop_columns("confirmed")
    second = run(later, "later.csv", detector=f"{first.location}/detector.json")
    for name in ("score", "flagged", "top_groups"):
        assert second.table()[name].equals(first.table()[name].slice(1000))
    assert second.detector() == first.detector()
    assert second.trials() is None
    assert "of 500 scored rows" in second.highlights()[0]


def test_a_detector_keeps_its_threshold_unless_the_job_asks_for_another_rate(run):
    detector = f"{run(noise(), values='log_likelihood', alert_rate=2).location}/detector.json"
    worse = {name: values - 1 for name, values in noise(seed=1).items()}
    assert run(worse, "same.parquet", detector=detector, alert_rate=2).summary()["flagged"] > 60
    assert run(worse, "other.parquet", detector=detector, alert_rate=5).summary()["flagged"] == 15


def test_csv_gives_the_same_results_as_parquet(run):
    table = pump_readings(600, seed=2)
    assert run(table, "rows.csv", **PUMPS).table().equals(run(table, **PUMPS).table())


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
def test_columns_that_are_no_measurements_change_nothing(run, name):
    columns, random = noise(), np.random.default_rng(3)
    clutter = {
        "constant": [7] * 300,
        "blank": pa.nulls(300, pa.float64()),
        "again": columns["a"],
        "n": np.arange(300),
        "customerId": random.integers(10_000, size=300),
        "Claim No": random.permutation(10**5)[:300],
        "created_at": 1.7e9 + random.integers(10**6, size=300),
        "when": np.datetime64("2025-01-01") + random.integers(5, size=300),
        "day": [f"{day}/03/2025" for day in random.integers(1, 9, size=300)],
        "comment": [f"note {number}" for number in random.integers(1000, size=300)],
    }
    results = run(columns | clutter, name, values="raw")
    assert results.table().equals(run(columns, "plain.parquet", values="raw").table())
    assert "again (a copy of a)" in results.highlights()[-1]


def test_measurements_are_not_taken_for_ids(job):
    random = np.random.default_rng(4)
    columns = {
        "sorted_amount": np.sort(random.lognormal(size=300)),
        "response_time": random.integers(20, 900, size=300),
        "paid": random.integers(10**6, size=300),
        "as_text": random.normal(size=300).astype(str),
        "open": random.random(300) < 0.5,
    }
    assert list(AnomalyWorkload(job(columns, values="raw")).columns) == list(columns)


def test_codes_can_be_declared_categorical(run):
    shop = np.array([10] * 150 + [30] * 149 + [20])
    results = run({"shop_id": shop}, values="raw", categorical=["shop_id"])
    assert results.alerts()["row"].to_pylist() == [299]


def test_raw_rows_may_have_gaps_but_not_nonsense(run):
    extra = {"a": ["", "oops", "inf", ""], "b": [1, 1, 1, None], "c": [None, 1, 1, None]}
    columns = {name: [*values, *extra[name]] for name, values in noise().items()}
    columns["a"] = list(map(str, columns["a"]))
    for name in ("rows.parquet", "rows.csv"):
        gap, text, infinite, *_ = run(columns, name, values="raw").table().to_pylist()[300:]
        assert gap["status"] == "scored" and gap["top_groups"][0]["group"].endswith(" is empty")
        assert text["status"] == infinite["status"] == "invalid_input"
        assert "a is 'oops'" in text["message"]


def test_export_flattens_the_reasons(run):
    results = run(noise(), values="log_likelihood")
    flat = pa.Table.from_batches(results.flat_batches()).to_pylist()
    for record, row in zip(results.table().to_pylist(), flat, strict=True):
        listed = [{"group": row[f"group_{n}"], "share": row[f"share_{n}"]} for n in (1, 2, 3)]
        assert [each for each in listed if each["group"]] == record["top_groups"]


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (noise(5), {}, "5 usable rows"),
        (noise() | {"c": [np.nan] * 300}, {"values": "log_likelihood"}, "0 usable rows .*c is nan"),
        ({"a": [1] * 30, "n": range(30)}, {}, r"no usable column: n \(an id.*a \(constant"),
        ({"a": [1.0] * 30}, {"values": "log_likelihood"}, "no usable column"),
        (noise() | {"c": [-np.inf] * 300}, {"values": "log_likelihood"}, "every row holds minus"),
        (noise() | {"k": ["x"] * 300}, {"values": "log_likelihood"}, "'k' looks like a category"),
        (noise() | {"n": range(300)}, {"values": "log_likelihood"}, "'n' looks like an id"),
        (noise() | {"Class": [0, 1] * 150}, {}, "'Class', which as a feature"),
        (noise() | {"y": [0, 2] * 150}, {"label": "y"}, "'y' holds 2"),
        (noise() | {"y": ["yes", "no"] * 150}, {"label": "y"}, "'y' holds 'yes'"),
        (noise(), {"label": "y"}, "no column 'y'"),
        (noise(), {"ignore": ["d"]}, "`ignore` names 'd'"),
        (noise(), {"ignore": list("abc")}, "no column left"),
        (noise(), {"detector": "nowhere.json"}, "cannot read"),
    ],
)
def test_refusals(job, table, keys, message):
    with pytest.raises(InputError, match=message):
        AnomalyWorkload(job(table, **({"values": "raw"} | keys)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "`values` is missing"),
        ({"values": "raw", "columns": ["a", "y"], "label": "y"}, "give the answer away"),
        ({"values": "raw", "columns": ["a", "a"]}, "twice"),
        ({"values": "raw", "ga": {"population": 10, "elite": 10}}, "elite"),
    ],
)
def test_contradictory_jobs(keys, message):
    with pytest.raises(ValueError, match=message):
        AnomalyJob(input="rows.parquet", **keys)


def test_a_matrix_too_large_for_the_node_is_refused(job, monkeypatch):
    monkeypatch.setattr(training, "node_memory", lambda: 16_000)
    with pytest.raises(InputError, match=r"300 rows of 3 columns.* allow 100 rows"):
        AnomalyWorkload(job(noise(), values="log_likelihood"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": ["a", "b", "z"]}, "lacks columns .*'z'"),
        ({"format_version": 4}, "Upgrade"),
        ({"weights": [1]}, "do not match"),
        ({"threshold": None}, "not a detector .threshold"),
    ],
)
def test_unusable_detectors(run, job, tmp_path, changes, message):
    stored = run(noise(), values="log_likelihood").detector().model_dump()
    (tmp_path / "edited.json").write_text(json.dumps(stored | changes))
    with pytest.raises(InputError, match=message):
        AnomalyWorkload(job(noise(), detector=tmp_path / "edited.json"))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
@pytest.mark.parametrize("share", [0.15, 0.4, 0.7])
def test_much_text_among_numbers_is_refused_with_its_cause(job, name, share):
    is_text = np.arange(1000) < 1000 * share
    columns = noise(1000) | {"flag": is_text * 1}
    columns["b"] = np.where(is_text, "pending", columns["b"].astype(str))
    with pytest.raises(InputError, match=f"{share:.0%} of the column 'b' is text .* 'pending'"):
        AnomalyWorkload(job(columns, name, values="raw"))


def test_the_first_line_says_how_many_alerts_stand_out(run):
    clean, columns = run(noise(3000), "clean.parquet", values="raw"), noise(3000, seed=1)
    assert "but none stands out" in clean.highlights()[0]
    assert clean.summary()["alert_rate"] == pytest.approx(4, abs=0.5)
    columns["b"][:12] = 8
    for keys in ({"values": "raw"}, {"detector": f"{clean.location}/detector.json"}):
        results = run(columns, f"{len(keys.get('values', ''))}.parquet", **keys)
        assert "and 12 stand out" in results.highlights()[0]
        assert results.summary()["standing_out"] == 12


STEADY = {"firmware": [5] * 300, "site": ["north"] * 300}


@pytest.mark.parametrize("name", ["later.parquet", "later.csv"])
@pytest.mark.parametrize("labels", [{}, {"label": "known"}])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"b": pa.nulls(300, pa.float64())}, "b is empty"),
        ({"firmware": [999] * 300}, "firmware is not 5"),
        ({"site": ["south"] * 300}, "site is not north"),
        ({"site": pa.nulls(300)}, "site is empty"),
    ],
)
def test_what_never_happened_in_tuning_scores_as_odd(run, name, labels, change, reason):
    known = {"known": (noise()["a"] > 1) * 1} if labels else {}
    tuned = run(noise() | STEADY | known, values="raw", **labels)
    results = run(noise(seed=1) | STEADY | change, name, detector=f"{tuned.location}/detector.json")
    assert results.summary()["flagged"] == 300
    assert all(
        reason in [each["group"] for each in row]
        for row in results.table()["top_groups"].to_pylist()
    )
    assert results.highlights()[1].startswith(f"{reason} in 100% of the rows")


def test_a_constant_may_stay_go_or_be_ignored(run):
    tuned = run(noise() | STEADY, values="raw")
    keys = {"detector": f"{tuned.location}/detector.json"}
    for results in (
        run(noise() | {"firmware": [5.0] * 300, "site": [" North"] * 300}, "same.csv", **keys),
        run(noise(), "gone.parquet", **keys),
        run(noise() | {"firmware": [6] * 300}, "new.parquet", ignore=["firmware"], **keys),
    ):
        assert results.table()["score"].equals(tuned.table()["score"])
        assert len(results.highlights()) == 1


def test_a_detector_of_format_1_keeps_its_scores_and_names_what_it_cannot_score(run, tmp_path):
    stored = json.loads((RELEASED / "pumps/run/detector.json").read_text())
    stored["findings"].append("Columns left out: when (a date or time), firmware (constant).")
    (tmp_path / "old.json").write_text(json.dumps(stored))
    table = pump_readings(300, seed=3)
    table = table.drop_columns("humidity").append_column("humidity", pa.nulls(300, pa.float64()))
    results = run(table.append_column("firmware", [[999] * 300]), detector=tmp_path / "old.json")
    assert results.summary()["alert_rate"] < 15
    assert "humidity holds no usable value" in results.highlights()[1]
    assert "firmware was constant in tuning, and here holds 999" in results.highlights()[2]
    assert json.loads(Path(results.location, "detector.json").read_text()) == stored


@pytest.mark.parametrize("format_1", [False, True])
def test_a_jump_in_alerts_names_the_column_that_drifted(run, format_1):
    detector = RELEASED / "pumps/run/detector.json"
    if not format_1:
        tuned = run(pump_readings(2000, seed=4), values="raw", ignore=["fault", "confirmed"])
        detector = f"{tuned.location}/detector.json"
    later = pump_readings(2000, seed=5).to_pydict()
    assert len(run(later, "same.parquet", detector=detector).highlights()) == 1
    later["pressure"] = np.array(later["pressure"]) - 2.5
    line = run(later, "moved.parquet", detector=detector).highlights()[-1]
    assert re.fullmatch(
        r".* What drifted: pressure \(median 3\.\d+, was about [56][.\d]*\)\.", line
    )


def test_drift_is_found_at_the_end_of_a_large_input(run, tmp_path, monkeypatch):
    tuned = run(noise(), values="log_likelihood")
    later = noise(40_000, seed=1)
    later["c"][-8000:] -= 5
    pq.write_table(pa.table(later), tmp_path / "large.parquet", row_group_size=1000)
    monkeypatch.setattr(drift, "_MOST_CELLS_READ", 30_000)
    job = AnomalyJob(input=tmp_path / "large.parquet", detector=f"{tuned.location}/detector.json")
    assert (
        optworkers.run(job, tmp_path / "large", workers=0).highlights()[-1].endswith("drifted: c.")
    )


def test_show_gives_a_rows_verdict_and_reasons(run):
    columns = noise() | {"known": [1, 0] + [None] * 298}
    columns["b"][0] = 9
    for name in "abc":
        columns[name][1] = 0
    results = run(columns, values="raw", label="known")
    verdict, label, _, reason, *_ = results.show(row=0).splitlines()[1:]
    score, threshold = results.table()["score"][0].as_py(), results.detector().threshold
    assert verdict == f"  Flagged: its score of {score:g} is above the threshold of {threshold:g}."
    assert label == "  It is labelled as an anomaly."
    assert re.fullmatch(r"    b: (9\d|100)% \(b 9, expected about -?0\.\d+\)", reason)
    assert "Not flagged" in results.show(row=1)


@pytest.mark.parametrize("spelling", ["${:,.2f}", "{:.2f}%", "{:.2f} €"])
def test_currency_and_percent_cells_score_as_the_plain_numbers(job, tmp_path, spelling):
    amounts = np.random.default_rng(2).lognormal(6, 1, 300).round(2)
    scores = []
    for name, cells in (("plain", amounts), ("signs", list(map(spelling.format, amounts)))):
        path = job(noise() | {"amount": cells}, f"{name}.csv", values="raw").input
        keys = {"kind": "anomaly", "input": path, "values": "raw", "restarts": 1}
        scores.append(optworkers.run(keys, tmp_path / name, workers=0).table()["score"])
    assert scores[0].equals(scores[1])
