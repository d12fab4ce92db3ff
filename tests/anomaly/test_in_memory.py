import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from sklearn.base import clone, is_outlier_detector
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import optworkers
from optworkers.anomaly import AnomalyDetector, Settings, score, tune
from optworkers.anomaly.demo import pump_readings
from optworkers.anomaly.job import AnomalyJob
from optworkers.errors import InputError

QUICK = {"restarts": 1, "cma": {"iterations": 15}}
PUMPS = {"label": "confirmed", "ignore": ["fault"], **QUICK}


@pytest.fixture(scope="module")
def table():
    return pump_readings(1500, seed=1)


@pytest.fixture(scope="module")
def detector(table):
    return AnomalyDetector(**PUMPS).fit(table.to_pandas())


def test_it_gives_what_the_job_gives(table, detector, tmp_path):
    pq.write_table(table, tmp_path / "rows.parquet")
    job = AnomalyJob(input=tmp_path / "rows.parquet", values="raw", **PUMPS)
    results = optworkers.run(job, tmp_path / "run", workers=0)
    assert detector.detector_ == results.detector()
    explained = detector.explain(table)
    assert explained.equals(results.table().select(explained.column_names))
    loaded = AnomalyDetector.load(tmp_path / "run/detector.json")
    assert (loaded.score_samples(table) == -results.table()["score"].to_numpy()).all()


def test_the_signs_are_scikit_learns(table, detector):
    flagged = detector.explain(table)["flagged"].to_numpy()
    assert (detector.predict(table) == np.where(flagged, -1, 1)).all()
    decisions = detector.decision_function(table)
    assert ((decisions < 0) == flagged).all()
    assert (decisions == detector.score_samples(table) - detector.offset_).all()


def test_any_frame_in_any_order_scores_the_same_after_saving(table, detector, tmp_path):
    detector.save(tmp_path / "detector.json")
    loaded, expected = (
        AnomalyDetector.load(tmp_path / "detector.json"),
        detector.score_samples(table),
    )
    frame = table.to_pandas().astype({"model": "category"}).iloc[:, ::-1]
    for data in (frame, pl.from_arrow(table), table.to_pylist()):
        assert (loaded.score_samples(data) == expected).all()
    assert loaded.score_samples(frame[:0]).shape == (0,)


def test_an_unusable_row_spoils_no_other(table, detector):
    frame = table.to_pandas().astype({"flow": object})
    frame.loc[0, "flow"] = "broken"
    scores = detector.score_samples(frame)
    assert np.isnan(scores[0]) and detector.predict(frame)[0] == -1
    assert (scores[1:] == detector.score_samples(table)[1:]).all()
    assert "flow is 'broken'" in detector.explain(frame)["message"][0].as_py()


@pytest.mark.parametrize("spelling", ["${:,.2f}", "{:.2f}%", "{:,.2f} €"])
def test_currency_and_percent_text_scores_as_the_plain_numbers(spelling):
    plain = readings(2000, 500).round(2)
    written = plain.assign(a=plain["a"].map(spelling.format))
    plain.loc[1, "a"] = written.loc[1, "a"] = None
    expected = AnomalyDetector(**QUICK).fit(plain).score_samples(plain)
    assert (AnomalyDetector(**QUICK).fit(written).score_samples(written) == expected).all()


def test_it_takes_arrays_in_a_pipeline(tmp_path):
    rows = np.random.default_rng(0).normal(size=(500, 4))
    rows[:, 1], rows[0, 2] = 7, 9
    pipeline = clone(make_pipeline(StandardScaler(), AnomalyDetector(**QUICK)))
    pipeline.set_params(anomalydetector__alert_rate=1).fit(rows)
    assert is_outlier_detector(pipeline[-1])
    assert pipeline.score_samples(rows).argmin() == 0
    assert (pipeline.predict(rows) == -1).sum() == 5
    pipeline[-1].save(tmp_path / "detector.json")
    loaded = AnomalyDetector.load(tmp_path / "detector.json")
    assert (loaded.predict(pipeline[0].transform(rows)) == pipeline.predict(rows)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: AnomalyDetector().predict(table), "not fitted"),
        (lambda table: AnomalyDetector(alert_rate=200).fit(table), "alert_rate"),
        (lambda table: AnomalyDetector(ignore=["flwo"]).fit(table), "'flwo'.*'flow'"),
        (lambda table: AnomalyDetector().fit(table, [-1] * 1500), "1, 0 or NaN"),
        (lambda table: AnomalyDetector(**PUMPS).fit(table, [0] * 1500), "not both"),
        (lambda table: AnomalyDetector().fit([1, 2, 3]), "a data frame, or an array"),
        (lambda table: AnomalyDetector().fit(table.slice(0, 5)), "5 usable rows"),
        (lambda table: AnomalyDetector.load("nowhere.json"), "cannot read"),
        (lambda table: tune(table, values="readings"), '"raw" or "log_likelihood"'),
    ],
)
def test_mistakes_are_named(table, call, message):
    with pytest.raises(InputError, match=message):
        call(table)


def test_a_missing_column_is_named(table, detector):
    with pytest.raises(InputError, match="no column 'flow'"):
        detector.predict(table.drop_columns("flow"))


def readings(centre, sd):
    values = np.random.default_rng(1).normal(centre, sd, (300, 3))
    values[0] = centre + 12 * sd
    return pd.DataFrame(values, columns=list("abc"))


@pytest.mark.parametrize(
    "data",
    [
        readings(50, 5),
        readings(0, 1),
        readings(0.5, 0.01).to_numpy(),
        np.exp(readings(0, 1)),
        readings(-9, 1).assign(c=readings(400, 3)["c"]),
        readings(-9, 1).assign(kind="pump"),
        readings(-9, 1)[1:].assign(c=readings(20, 2)["c"]),
        readings(-60, 2),
        readings(0, 1).to_numpy(),
    ],
)
def test_tune_refuses_what_looks_raw(data):
    with pytest.raises(InputError, match='values="raw"'):
        tune(data)


def test_tune_takes_raw_readings_and_log_likelihoods_when_told():
    frame, settings = readings(50, 5), Settings(**QUICK)
    assert score(tune(frame, settings, values="raw").detector, frame).argmax() == 0
    assert score(tune(frame, settings, values="log_likelihood").detector, frame).argmin() == 0


@pytest.mark.parametrize("log_density_at_peak", [-40, -1, 6])
def test_tune_knows_log_likelihoods_by_their_tail(log_density_at_peak):
    frame = log_density_at_peak - readings(0, 1) ** 2 / 2
    assert score(tune(frame, Settings(**QUICK)).detector, frame).argmax() == 0


@pytest.mark.parametrize("optimizer", ["cma", "ga"])
def test_an_objective_of_ones_own_is_maximized(optimizer):
    matrix = -np.random.default_rng(0).exponential(size=(400, 4))
    settings = Settings(optimizer=optimizer, restarts=1, alert_rate=5)

    def agreement(scores):
        return np.corrcoef(scores, -matrix[:, :2] @ [3, 1])[0, 1]

    detector = tune(matrix, settings, objective=agreement).detector
    assert detector.weights == pytest.approx([0.75, 0.25, 0, 0], abs=0.03)
    assert (detector.objective, detector.flagged) == ("custom", 20)


def test_an_objective_sees_every_row_and_must_give_a_number():
    table, seen = {"a": [np.inf, *np.random.default_rng(0).normal(size=99)]}, []
    with pytest.raises(InputError, match="one finite number, not None"):
        tune(table, values="raw", objective=seen.append)
    assert np.isnan(seen[0]).tolist() == [True] + [False] * 99


def test_a_sparse_matrix_is_refused_with_the_remedy():
    with pytest.raises(InputError, match=r"toarray\(\)"):
        AnomalyDetector().fit(sparse.eye_array(50, format="csr"))
