"""Readings in time. Every expected value follows from how the table was made."""

import re
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optworkers
from optworkers.anomaly import AnomalyDetector
from optworkers.anomaly.demo import meter_readings
from optworkers.anomaly.inputs import training
from optworkers.engine.plan import plan_run
from optworkers.errors import InputError
from optworkers.io.tables.times import read_times
from optworkers.jobs.schema import load_job
from optworkers.report import write_report

QUICK = {"restarts": 1, "cma": {"iterations": 5}}
KEYS = {"time": "time", "series": "meter"}
START, WEEK = pd.Timestamp("2025-01-06"), 168


def at(hour):
    return START + pd.Timedelta(hours=hour)


def meters(count=4, weeks=10, seed=0):
    return meter_readings(count, weeks * WEEK, seed).to_pandas()


def during(frame, meter, first, last=10**5):
    return (frame.meter == meter) & frame.time.between(at(first), at(last))


def fitted(frame, labels=None, **keys):
    return AnomalyDetector(**(QUICK | KEYS | keys)).fit(frame, labels)


def split(frame, hour=5 * WEEK):
    return frame[frame.time < at(hour)].copy(), frame[frame.time >= at(hour)].copy()


@pytest.fixture(scope="module")
def detector():
    return fitted(split(meters())[0])


@pytest.fixture
def later():
    return split(meters())[1]


@pytest.fixture
def job(tmp_path):
    def write(frame, name="rows.parquet", **keys):
        (frame.to_csv if name.endswith(".csv") else frame.to_parquet)(tmp_path / name, index=False)
        tuning = {} if "detector" in keys else {"values": "raw", **QUICK}
        return load_job({"kind": "anomaly", "input": tmp_path / name, **tuning, **keys})

    return write


@pytest.fixture
def run(job, tmp_path):
    def run(frame, name="rows.parquet", **keys):
        return optworkers.run(job(frame, name, **keys), tmp_path / f"{name}.run", workers=0)

    return run


def test_each_fault_is_one_incident_with_what_was_expected(detector, later):
    healthy = later.kw.copy()
    later.loc[during(later, "m0", 5 * WEEK, 5 * WEEK), "kw"] *= 1.4  # the very first row
    later.loc[during(later, "m1", 1000, 1029), "kw"] *= 0.6
    later.loc[during(later, "m2", 1200, 1240), "kw"] = later.kw[during(later, "m2", 1200)].iloc[0]
    incidents = detector.incidents(later[~during(later, "m3", 1400, 1470)])
    assert incidents["start"].type == incidents["end"].type == pa.timestamp("us")
    assert (np.diff(incidents["score"]) <= 0).all()
    found = {each["series"]: each for each in incidents.slice(0, 4).to_pylist()}
    spans = {"m0": (840, 840), "m1": (1000, 1029), "m2": (1200, 1240), "m3": (1399, 1471)}
    for meter, (first, last) in spans.items():
        assert abs(found[meter]["start"] - at(first)) <= pd.Timedelta(hours=5)
        assert abs(found[meter]["end"] - at(last)) <= pd.Timedelta(hours=24)
    assert incidents["score"][4].as_py() < incidents["score"][3].as_py() / 2
    assert "is frozen at" in found["m2"]["reason"]
    assert found["m3"]["reason"] == "silent for 3 days, expected a reading about every 1 h"
    (values, *_), reason = (
        detector.explain(later)[name][0].as_py() for name in ("top_values", "top_reason")
    )
    assert values["observed"] == later.kw.iloc[0]
    assert values["expected"] == pytest.approx(healthy.iloc[0], rel=0.08)
    assert re.fullmatch(r"kw jumps to [\d.]+, expected about [\d.]+", reason)


def test_a_score_uses_only_the_past(detector, later):
    is_early, scores = (later.time < at(1100)).to_numpy(), detector.score_samples(later)
    later.loc[~is_early, "kw"] *= 3
    assert (detector.score_samples(later)[is_early] == scores[is_early]).all()
    assert (detector.score_samples(later[is_early]) == scores[is_early]).all()


def test_periods_score_as_their_whole_does(detector, later, tmp_path):
    first, second = split(later, 1111)
    detector.save(tmp_path / "detector.json")
    advanced = AnomalyDetector.load(tmp_path / "detector.json").advance(first)
    whole = detector.score_samples(meters())[later.index]  # with rows that it has seen, too
    assert (detector.score_samples(later) == whole).all()
    assert (advanced.score_samples(second) == whole[later.time >= at(1111)]).all()


@pytest.mark.parametrize("stray", ["1970-01-01", "2071-01-01"])
def test_a_stray_time_spoils_no_history(detector, stray):
    tuning = split(meters())[0]
    tuning = pd.concat([tuning, tuning[:1].assign(time=pd.Timestamp(stray))])
    assert fitted(tuning).detector_.history == detector.detector_.history


def test_the_order_of_rows_changes_nothing_even_with_gaps_and_repeats():
    frame = meters(weeks=3).sample(frac=0.9, random_state=0)
    frame = pd.concat(
        [frame, frame[:50], frame[:50].assign(kw=frame.kw[:50] + 0.1)], ignore_index=True
    )
    shuffled = frame.sample(frac=1, random_state=1)
    one, other = fitted(frame), fitted(shuffled)
    assert one.detector_ == other.detector_
    assert (one.score_samples(frame)[shuffled.index] == other.score_samples(shuffled)).all()


def test_slow_drift_is_followed():
    frame = meters(count=1, weeks=52)
    frame["kw"] *= np.linspace(1, 3, len(frame))
    tuning, later = split(frame, 13 * WEEK)
    rates = (fitted(tuning, series=None, ignore=["meter"]).predict(later) == -1).reshape(3, -1)
    assert (np.abs(rates.mean(axis=1) - 0.045) < 0.03).all()


def test_a_new_device_is_ordinary_unless_it_is_frozen(later):
    sited = lambda frame: frame.assign(site="at " + frame.meter)  # noqa: E731
    detector = fitted(sited(split(meters())[0]))
    new = split(meters(seed=5))[1].query("meter == 'm0'")
    rows = pd.concat(
        [later, new.assign(meter="new", kw=new.kw * 1000), new.assign(meter="dead", kw=7.0)]
    )
    rates = pd.Series(detector.predict(sited(rows)) == -1).groupby(rows.meter.to_numpy()).mean()
    assert rates["new"] < 0.08
    assert rates["dead"] > 0.98


@pytest.mark.parametrize("trait", [{"volts": 110}, {"mode": "eco"}, {"heat": np.nan}])
def test_what_a_new_device_always_showed_is_no_anomaly(trait, run, tmp_path):
    frame, random = meters(weeks=5), np.random.default_rng(0)
    frame["volts"], frame["heat"] = 230, random.normal(size=len(frame))
    frame["mode"] = random.choice(["on", "idle"], len(frame))
    tuning, later = split(frame, 2 * WEEK)
    fitted(tuning[tuning.meter != "m0"]).save(tmp_path / "detector.json")
    later.loc[during(later, "m0", 0) | during(later, "m1", 700), list(trait)] = list(trait.values())
    results = run(split(later, 600)[0], detector=tmp_path / "detector.json")
    assert np.mean(results.table()["flagged"]) < 0.1
    advanced, later = (
        AnomalyDetector.load(f"{results.location}/detector.json"),
        split(later, 700)[1],
    )
    rates = pd.Series(advanced.predict(later) == -1).groupby(later.meter.to_numpy()).mean()
    assert rates["m0"] < 0.1 and rates["m1"] == 1


def test_a_device_that_stops_is_an_incident_but_a_gap_in_the_table_is_none(detector, later):
    rows = later[
        ~during(later, "m1", 1500) & (later.meter != "m2") & ~later.time.between(at(900), at(950))
    ]
    silent = detector.incidents(rows).to_pandas().query("group == 'silence'")
    assert silent[["series", "start", "end"]].to_numpy().tolist() == [
        ["m2", at(840), at(1679)],
        ["m1", at(1499), at(1679)],
    ]
    assert silent.index.tolist() == [0, 1]


@pytest.mark.parametrize(("value", "group"), [(50.0, "kw is frozen"), (np.nan, "silence")])
def test_a_dead_meter_in_tuning_is_one_incident_and_hides_no_other(value, group):
    frame = meters(count=5)
    frame.loc[during(frame, "m1", 600), "kw"] = value
    frame.loc[during(frame, "m2", 1000, 1003), "kw"] *= 1.3
    incidents = fitted(frame).incidents(frame).to_pandas()
    (dead,) = incidents[(incidents.series == "m1") & (incidents.end > at(610))].itertuples()
    assert dead.start < at(610) and dead.end == at(1679) and dead.group == group
    assert "m2" in incidents.series[:2].tolist()


@pytest.mark.parametrize(("count", "value", "jitter"), [(2, 50.0, 0), (5, 0.0, 0), (40, 7.0, 60)])
def test_a_meter_that_has_never_moved_is_frozen(count, value, jitter):
    frame = meters(count, weeks=4)
    frame["time"] += pd.to_timedelta(np.random.default_rng(0).random(len(frame)) * jitter, "s")
    frame.loc[is_dead := frame.meter == frame.meter[1], "kw"] = value
    tuning, later = split(frame, 3 * WEEK)
    detector = fitted(tuning)
    gravest = detector.incidents(tuning).to_pylist()[0]
    assert (gravest["series"], gravest["group"]) == (frame.meter[1], "kw is frozen")
    assert gravest["reason"] == f"kw is frozen at {value:g}, expected it to vary"
    assert detector.detector_.standing_out >= 3 * WEEK - 80
    assert gravest["start"] < at(80) and gravest["end"] >= at(3 * WEEK - 1)
    assert (detector.predict(later[is_dead[later.index]]) == -1).all()
    assert np.mean(detector.predict(later)[~is_dead[later.index]] == -1) < 0.1


def test_what_a_working_device_never_uses_is_not_frozen():
    frame = meters(weeks=4).assign(heater=meters(weeks=4, seed=1).kw)
    frame.loc[frame.meter == "m1", "heater"] = 0
    tuning, later = split(frame, 3 * WEEK)
    later = pd.concat([later, later.query("meter == 'm1'").assign(meter="new")])
    assert "heater is frozen" not in fitted(tuning).incidents(later)["group"].to_pylist()


@pytest.mark.parametrize(
    ("name", "keys"), [("Jahr", {}), ("fiscalYear", {"time": None, "series": None})]
)
def test_a_new_year_is_no_anomaly(name, keys):
    tuning, later = split(meters(weeks=4).assign(**{name: 2025, "volts": 230}), 3 * WEEK)
    detector = fitted(tuning, **keys)
    assert (detector.predict(later.assign(**{name: 2026})) == detector.predict(later)).all()
    assert (detector.predict(later.assign(volts=0)) == -1).all()


@pytest.mark.parametrize("step", [1, 0.5])
def test_a_counter_is_never_taken_for_spreadsheet_days(step):
    frame = meters(weeks=4)
    steps = (frame.time - START) / pd.Timedelta(hours=1) * step
    is_early = frame.time < at(2 * WEEK)

    def scores(first):
        counted = frame.assign(time=first + steps)
        return fitted(counted[is_early]).score_samples(counted[~is_early])

    np.testing.assert_allclose(scores(30_000 - 2 * WEEK * step), scores(0))
    whole = pa.table({"step": [45_000, 45_001], "date": [45_000, 45_001]})
    assert [np.ptp(read_times(whole, name, None).local) for name in whole.column_names] == [
        1,
        86_400,
    ]


def test_the_alert_rate_holds_after_a_short_tuning(detector, later):
    assert np.mean(detector.predict(later) == -1) == pytest.approx(0.05, abs=0.03)


def test_habits_are_no_incidents_once_they_are_known():
    """Nights at zero, weekends at half the load, and a boiler that starts at six."""
    frame = meters(count=3, weeks=14)
    hour, is_weekend = frame.time.dt.hour, frame.time.dt.day_of_week >= 5
    frame.loc[(frame.meter == "m0") & ((hour < 6) | (hour > 18)), "kw"] = 0
    frame.loc[(frame.meter == "m1") & is_weekend, "kw"] /= 2
    frame.loc[(frame.meter == "m2") & (hour == 6), "kw"] *= 3
    tuning, later = split(frame, 10 * WEEK)
    later.loc[during(later, "m1", 12 * WEEK + 120, 12 * WEEK + 143), "kw"] *= 2  # on a Saturday
    later.loc[during(later, "m2", 11 * WEEK + 6, 11 * WEEK + 6), "kw"] /= 3
    first, second, third = fitted(tuning).incidents(later).slice(0, 3).to_pylist()
    assert {first["series"], second["series"]} == {"m1", "m2"}
    assert third["score"] < second["score"] / 2


@pytest.mark.parametrize("hour", [0, 2, 10, 400])
@pytest.mark.parametrize("wild", [-9999, 1e30])
def test_a_wild_reading_does_not_blind_its_series(hour, wild):
    frame = meters(weeks=6)
    frame.loc[during(frame, "m0", hour, hour), "kw"] = wild
    frame.loc[spike := during(frame, "m0", 900, 900), "kw"] *= 1.4
    assert fitted(frame, alert_rate=1).predict(frame)[spike] == -1


def test_columns_of_the_calendar_change_nothing(detector, later):
    def dated(frame):
        hour, day = frame.time.dt.hour, frame.time.dt.day_of_week
        return frame.assign(hour=hour, month=frame.time.dt.month, peak=(day < 5) & (hour > 7))

    with_calendar = fitted(dated(split(meters())[0]))
    assert "month (set by the day)" in with_calendar.detector_.findings[-1]
    assert (with_calendar.score_samples(dated(later)) == detector.score_samples(later)).all()


def test_a_flag_that_was_raised_once_is_not_frozen():
    frame = meters(weeks=3).assign(tampered=lambda rows: rows.index == 3)
    assert "tampered is frozen" not in fitted(frame).incidents(frame)["group"].to_pylist()


def test_flags_and_settings_do_not_outrank_a_real_fault():
    frame, random = meters(), np.random.default_rng(0)
    frame["estimated"] = random.random(len(frame)) < 0.003
    frame["tap"] = random.choice([-1, 0, 1], len(frame), p=[0.002, 0.996, 0.002]).cumsum()
    frame.loc[1000, "kw"] *= 1.4
    assert fitted(frame).incidents(frame)["row"][0].as_py() == 1000


def test_a_young_series_does_not_outrank_a_real_fault():
    frame = meters(weeks=3)
    frame.loc[:9, "kw"] = 50 + np.arange(10) * 1e-3  # its first readings happen to be alike
    frame.loc[400, "kw"] *= 1.5
    assert np.argmin(fitted(frame).score_samples(frame)) == 400


def test_labels_of_other_faults_leave_a_dead_meter_flagged():
    tuning, later = split(meters())
    is_spike = np.random.default_rng(0).random(len(tuning)) < 0.01
    tuning.loc[is_spike, "kw"] *= 1.5
    later.loc[during(later, "m1", 1000), "kw"] = later.kw[during(later, "m1", 1000)].iloc[0]
    found = fitted(tuning, is_spike, cma={}).explain(later)
    found = found.filter(during(later, "m1", 1003).to_numpy())
    assert found["flagged"].to_numpy().all()
    assert all("kw is frozen" in str(groups) for groups in found["top_groups"].to_pylist())


@pytest.mark.parametrize("pace", ["steady", "irregular"])
def test_held_out_keeps_incidents_whole_in_shuffled_rows_without_the_keys(pace):
    """Each incident is a stretch of alike rows that tells nothing of the next."""
    random, hours = np.random.default_rng(2), np.arange(4000)
    frame = pd.DataFrame(random.normal(size=(160, 3)).repeat(25, axis=0)).add_prefix("x")
    frame["time"] = START + pd.to_timedelta(hours + (pace != "steady") * random.random(4000), "h")
    frame["bad"] = np.isin(hours // 25, random.choice(160, 10))
    detector = AnomalyDetector(**QUICK, label="bad", ignore=["time"])
    held_out = detector.fit(frame.sample(frac=1, random_state=0)).detector_.held_out
    assert held_out.average_precision < 0.15


def test_a_broken_relation_between_columns_is_found():
    frame, random = meters(), np.random.default_rng(1)
    frame["kw"] *= random.normal(1, 0.1, len(frame))
    frame["amps"] = 4 * frame.kw * random.normal(1, 0.003, len(frame))
    frame.loc[1000, "amps"] *= 1.1
    record = fitted(frame).explain(frame).slice(1000, 1).to_pylist()[0]
    assert record["flagged"] and " given " in record["top_groups"][0]["group"]
    ratio = record["top_values"][0]["observed"] / record["top_values"][0]["expected"]
    assert max(ratio, 1 / ratio) == pytest.approx(1.1, abs=0.03)


def test_cycles_follow_summer_time():
    frame = meters(count=1, weeks=14)
    frame.loc[frame.time.dt.hour == 8, "kw"] *= 2
    frame["time"] = frame.time.dt.tz_localize("Europe/Berlin", nonexistent="NaT")
    detector = fitted(frame)
    scores = -detector.score_samples(frame)
    assert np.nanmax(scores[frame.time > "2025-03-29"]) < 2 * np.nanmax(scores[1000:1900])
    as_text = frame.assign(time=frame.time.astype(str))
    np.testing.assert_array_equal(-detector.score_samples(as_text), scores)
    assert detector.incidents(frame)["start"].type.tz == "Europe/Berlin"


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-25 18:30",
        "2024-03-25T18:30:00.000Z",
        "2024/3/25 18:30:00 UTC",
        "25.03.2024 18.30",
        "25/03/24 18:30",
        "3/25/2024 6:30 PM",
        " Mon, 25 Mar 2024 18:30:00 +0000",
        "March 25th, 2024, 6:30pm",
        "25-Mar-24 18:30",
        "25MAR2024 18:30",
        "20240325T183000Z",
        "Mon Mar 25 18:30:00 2024",
        "2024-03-25T18:30:00+00:00[Europe/London]",
        "2024-03-25 18:30:00 +0000 UTC",
        "202403251830",
        20240325183000,
        "1711391400",
        1711391400,
        1711391400000,
        45376.770833333,
        datetime(2024, 3, 25, 18, 30),
    ],
)
def test_spellings_of_a_time(cell):
    local = read_times(pa.table({"t": [cell, None]}), "t", None).local
    assert local[0] == datetime(2024, 3, 25, 18, 30, tzinfo=UTC).timestamp()
    assert np.isnan(local[1])


@pytest.mark.parametrize("cell", ["3/25/2024 6 PM", 2024032518, pd.Period("2024-03-25 18:00", "h")])
def test_spellings_of_an_hour(cell):
    (local,) = read_times(pa.table(pd.DataFrame({"t": [cell]})), "t", None).local
    assert local == datetime(2024, 3, 25, 18, tzinfo=UTC).timestamp()


def test_dates_that_could_be_read_in_two_ways_need_a_key():
    table = pa.table({"t": ["01/02/1970 00:00", "02/02/1970 24:00"]})
    with pytest.raises(InputError, match=r"'01/02/1970'.*`day_first`"):
        read_times(table, "t", None)
    assert (read_times(table, "t", True).local / 86_400).tolist() == [31, 33]
    assert (read_times(table, "t", None, usual=False).local / 86_400).tolist() == [1, 33]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["m0", "m1", "other", None]),
            st.integers(800, 900) | st.integers(-(10**5), 10**6) | st.none(),
            st.floats() | st.sampled_from([0.0, 1e99, -1e99, 5e-324]),
        ),
        max_size=60,
    )
)
def test_any_rows_get_a_finite_score_or_a_message(detector, rows):
    rows = [("m0", 850, 1.0)] * 60 + rows
    names, hours, values = zip(*rows, strict=True)
    times = [None if hour is None else at(hour) for hour in hours]
    table = {"meter": list(names), "time": times, "kw": list(values)}
    for (name, hour, value), record in zip(rows, detector.explain(table).to_pylist(), strict=True):
        is_usable = name is not None and hour is not None and not abs(value) >= 1e100
        assert np.isfinite(record["score"]) if is_usable else record["message"]
    assert detector.incidents(table)["reason"].null_count == 0


def test_a_job_gives_what_a_frame_does_and_hands_its_history_on(run, tmp_path):
    frame = meters().assign(meter=lambda rows: rows.meter.str[1:].astype(int))
    frame.loc[1300, "kw"] *= 2
    tuning, later = split(frame)
    detector, results = fitted(tuning), run(tuning, **KEYS)
    assert results.detector() == detector.detector_
    for name, rows in zip(("a.csv", "b.parquet"), split(later, 1200), strict=True):
        results = run(rows, name, detector=f"{results.location}/detector.json")
        expected = detector.explain(later).filter(later.index.isin(rows.index))
        for column in ("meter", "score", "top_values", "top_reason"):
            assert results.table()[column].equals(expected[column])
    gravest = results.incidents().to_pylist()[0]
    assert (gravest["series"], gravest["start"], gravest["row"]) == (0, at(1300), 100)
    assert results.summary()["incidents"] == len(results.incidents())
    assert "began in 0 at 2025-03-01 04:00:00: kw" in results.highlights()[1]
    write_report(results, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index("<h2>Incidents") == page.index("<h2>") and '<path d="M0.0 ' in page


def test_parts_change_nothing(run, monkeypatch):
    frame = meters(weeks=3).sample(frac=1, random_state=0)
    whole = run(frame, **KEYS)
    monkeypatch.setattr("optworkers.engine.plan.PART_BYTES", 200_000)
    in_parts = run(frame, "again.parquet", **KEYS)
    assert in_parts.record["part_rows"] < 500
    assert in_parts.table().equals(whole.table())


def test_a_bad_row_spoils_no_other(run):
    frame = meters(weeks=3).astype({"time": str})
    bad = pd.DataFrame({"meter": ["m0", None], "time": ["soon", "2025-01-07 00:00"], "kw": 1.0})
    table = run(pd.concat([frame, bad]), "bad.csv", **KEYS).table()
    assert table["message"].to_pylist()[-2:] == [
        "time is 'soon', not a date and time",
        "meter is empty",
    ]
    assert table[:-2].equals(run(frame, "good.csv", **KEYS).table())


@pytest.mark.parametrize("keys", [{}, {"keep": ["meter"], "id": "time"}, {"columns": ["kw"]}])
def test_the_keys_are_suggested_where_they_are_unset(job, run, keys):
    frame = meters(weeks=2).assign(shift=lambda rows: rows.time.dt.hour // 8)
    described = " ".join(plan_run(job(frame, **keys)).workload.describe().values())
    for text in (described, " ".join(run(frame, **keys).highlights())):
        assert '`time = "time"` and `series = "meter"`' in text
        assert ("meter (named in `keep`)" in text) == ("keep" in keys)


def test_events_at_random_times_get_no_such_hint(job):
    frame = meters(weeks=2)
    frame["time"] += pd.to_timedelta(np.random.default_rng(0).integers(10**6, size=len(frame)), "s")
    assert "Time" not in plan_run(job(frame)).workload.describe()


@pytest.mark.parametrize("cycle", ["no cycle", "a daily cycle", "a weekly cycle"])
def test_the_spacing_and_the_cycle_are_found(job, cycle):
    time = pd.date_range(START, periods=6000, freq="15min")
    shape = {"no": 0, "daily": np.sin(time.hour / 4), "weekly": time.day_of_week >= 5}[
        cycle.split()[-2]
    ]
    frame = pd.DataFrame(
        {"time": time, "x": 5 * shape + np.random.default_rng(0).normal(size=6000)}
    )
    described = plan_run(job(frame, time="time")).workload.describe()
    assert described["In time"] == f"1 series, read about every 15 min, with {cycle}"


@pytest.mark.parametrize(
    ("hours", "keys", "message"),
    [
        (99, {"series": "meter"}, "`series` needs `time`"),
        (99, {"time": "time"}, "Set `series` to the column"),
        (99, {"time": "meter"}, "holds 'm0', which is no time"),
        (99, {"time": "when"}, "no column 'when'"),
        (99, KEYS | {"values": "log_likelihood"}, 'need values = "raw"'),
        (6, KEYS, "too few readings of 'kw'"),
    ],
)
def test_refusals(job, hours, keys, message):
    with pytest.raises(InputError, match=message):
        plan_run(job(split(meters(), hours)[0], **keys))


def test_scoring_in_time_has_a_limit_too(job, detector, later, tmp_path, monkeypatch):
    detector.save(tmp_path / "detector.json")
    monkeypatch.setattr(training, "node_memory", lambda: 640_000)
    with pytest.raises(InputError, match=r"allow 1,000 rows\. Split it into periods"):
        plan_run(job(later, detector=tmp_path / "detector.json"))
