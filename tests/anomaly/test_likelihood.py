import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

from optworkers.anomaly.likelihood.boosting import fit_curves, with_risk
from optworkers.anomaly.likelihood.fitting import fit_table_model
from optworkers.anomaly.likelihood.neighbours import nearest
from optworkers.anomaly.likelihood.structure import correlations, group_columns
from optworkers.anomaly.likelihood.table_model import TableModel


def scores(cells, levels=None):
    return -fit_table_model(cells, levels or {}).log_likelihood(cells).sum(axis=1)


def linked(seed, rows=4000):
    random = np.random.default_rng(seed)
    a = random.normal(size=rows)
    return {"a": a, "b": 3 * a + random.normal(0, 0.3, rows), "c": random.normal(size=rows)}


def test_a_lone_column_follows_students_t():
    values = np.random.default_rng(0).normal(50, 4, 3000)
    models = fit_table_model({"x": values}, {})
    spread = models.columns[0].spread
    expected = stats.t(30, spread.centre, spread.scale)
    [found] = models.plain_terms({"x": values})
    np.testing.assert_allclose(
        found, expected.logpdf(values) - expected.logpdf(spread.centre), atol=1e-9
    )
    assert spread.centre == pytest.approx(50, abs=0.5)


def test_a_broken_relation_stands_out_although_each_value_is_ordinary():
    cells = linked(1)
    cells["a"][0], cells["b"][0] = 1, -3
    assert scores(cells).argmax() == 0
    assert fit_table_model(cells, {}).term_names()[:-1] in (
        ["a", "b", "b given a", "c"],
        ["a", "a given b", "b", "c"],
    )


def test_a_cluster_of_anomalies_does_not_hide_itself():
    cells = linked(2)
    cells["c"][:400] += 6
    assert roc_auc_score(np.arange(4000) < 400, scores(cells)) > 0.99


def test_one_wild_cell_does_not_blind_its_column():
    cells = linked(3)
    cells["c"][:2] = 1e30, 9
    assert np.argsort(-scores(cells))[:2].tolist() == [0, 1]


def test_units_do_not_matter():
    cells = linked(4)
    rescaled = cells | {"a": 1e6 * cells["a"] + 1e7, "c": -1e-9 * cells["c"]}
    np.testing.assert_allclose(scores(rescaled), scores(cells), atol=1e-6)


def test_empty_cells_raise_no_alarm_and_hide_no_relation():
    cells = linked(5)
    cells["a"][1::3] = np.nan
    cells["a"][0], cells["b"][0] = 1, -3
    found = scores(cells)
    assert found.argmax() == 0
    assert np.isnan(cells["a"][np.argsort(-found)[:160]]).mean() < 0.45


def test_a_number_is_judged_within_its_category():
    random = np.random.default_rng(6)
    kind = random.integers(3, size=3000).astype(float)
    weight = 100 * kind + random.normal(0, 3, 3000)
    kind[0], weight[0] = 0, 100
    assert scores({"kind": kind, "weight": weight}, {"kind": list("abc")}).argmax() == 0


def test_a_rare_pair_of_common_levels_stands_out():
    city = np.random.default_rng(7).integers(6, size=3000).astype(float)
    country = city // 2
    country[0] = (country[0] + 1) % 3
    levels = {"city": list("abcdef"), "country": list("xyz")}
    assert scores({"city": city, "country": country}, levels).argmax() == 0


def test_a_new_level_is_rarer_than_any_known_one_and_an_empty_cell_is_ordinary():
    models = fit_table_model({"c": np.array([0.0] * 90 + [1.0] * 9 + [2.0])}, {"c": list("abc")})
    common, uncommon, once, new, empty = models.log_likelihood(
        {"c": np.array([0, 1, 2, 3, np.nan])}
    )
    assert common > empty > uncommon > once > new


def test_a_common_flag_does_not_take_all_the_alerts():
    cells = linked(8) | {"flag": (np.arange(4000) % 10 == 0).astype(float)}
    cells["c"][1:41:10] = 6
    assert set(np.argsort(-scores(cells))[:10]) >= {1, 11, 21, 31}


def test_a_column_that_is_mostly_zero_does_not_drown_the_others():
    tips = np.random.default_rng(11).gamma(3, 1.5, 4000) * (np.arange(4000) % 8 == 0)
    cells = linked(11) | {"tip": tips}
    cells["c"][1:41:8] = 8
    assert set(np.argsort(-scores(cells))[:160]) >= {1, 9, 17, 25, 33}


def test_a_column_that_varies_only_outside_the_sample_still_counts():
    rare = np.zeros(400_000)
    rare[123] = 1
    assert (
        scores({"rare": rare, "x": np.random.default_rng(9).normal(size=400_000)}).argmax() == 123
    )


def test_groups_follow_correlation_and_stay_small():
    random = np.random.default_rng(10)
    columns = random.normal(size=(3, 500))[np.arange(24) % 3] + random.normal(0, 0.3, (24, 500))
    groups = sorted(map(sorted, group_columns(correlations(columns))))
    assert groups == [list(range(first, 24, 3)) for first in range(3)]


def test_beats_isolation_forest_on_the_sample_sets(shared_data):
    folder, figures = shared_data / "anomaly", []
    for line in (folder / "isolation_forest.csv").read_text().split()[1:]:
        table = pq.read_table(folder / f"{line.split(',')[0]}.parquet")
        cells = {name: table[name].to_numpy().astype(float) for name in table.column_names}
        truth = cells.pop("label")
        found = scores(cells)
        figures.append([roc_auc_score(truth, found), average_precision_score(truth, found)])
    assert (np.mean(figures, axis=0) >= [0.92, 0.55]).all()


@given(
    axes=st.integers(1, 20),
    rows=st.integers(1, 70),
    size=st.integers(5, 40),
    extent=st.sampled_from([1, 120, 10**4]),
    seed=st.integers(0, 2**32),
)
def test_neighbour_distances_equal_those_of_a_plain_search(axes, rows, size, extent, seed):
    random = np.random.default_rng(seed)
    points = random.integers(-extent, extent + 1, (rows, axes)).astype(float)
    points[:, 1:][random.random((rows, axes - 1)) < 0.2] = np.nan
    references = random.integers(-120, 121, (3, size, axes)).astype(float)
    squares = (points[:, None, None] - references) ** 2
    fifth = np.sort(np.nanmean(squares, axis=3), axis=2)[:, :, 4] * axes
    distances, farthest = nearest(points.T.copy(), references)
    np.testing.assert_allclose(distances, np.sqrt(fifth).mean(axis=1), rtol=1e-12)
    winners = np.argsort(np.nansum(squares, axis=3), axis=2, stable=True)[:, :, 4:5, None]
    by_axis = np.take_along_axis(squares, winners, axis=2).sum(axis=(1, 2))
    assert farthest.tolist() == np.nanargmax(by_axis, axis=1).tolist()


def test_a_row_gets_the_same_terms_alone_as_in_a_table():
    cells = linked(12) | {"amount": np.random.default_rng(12).lognormal(size=4000)}
    cells["a"][::7] = np.nan
    models, _ = with_risk(fit_table_model(cells, {}), cells, cells["c"] > 1.5, np.arange(4000) % 2)
    whole = models.log_likelihood(cells)
    for row in range(15):
        alone = models.log_likelihood({name: its[row : row + 1] for name, its in cells.items()})
        assert (alone == whole[row]).all()


def test_a_rare_pair_stands_out_among_thousands_of_levels():
    product = np.random.default_rng(13).integers(2000, size=30_000).astype(float)
    supplier = product % 300
    supplier[:5] = (supplier[:5] + 1) % 300
    levels = {"product": list(map(str, range(2000))), "supplier": list(map(str, range(300)))}
    found = scores({"product": product, "supplier": supplier}, levels)
    assert set(np.argsort(-found)[:30]) >= set(range(5))


def test_an_empty_cell_is_odd_only_where_its_category_fills_it():
    cells = linked(14) | {"kind": (np.arange(4000) % 3).astype(float)}
    cells["c"][cells["kind"] == 1] = np.nan
    cells["c"][0:15:3] = np.nan
    assert set(np.argsort(-scores(cells, {"kind": list("abc")}))[:40]) >= set(range(0, 15, 3))


def test_risk_curves_recover_the_log_odds_of_a_logistic_model():
    random = np.random.default_rng(15)
    features = {"x": random.uniform(-2, 2, 12_000), "kind": random.integers(3, size=12_000) * 1.0}
    log_odds = 1.5 * features["x"] + np.array([0, 0, 2])[features["kind"].astype(int)] - 2
    truth = random.random(12_000) < 1 / (1 + np.exp(-log_odds))
    curves, unseen = fit_curves(
        features, {"kind": list("abc")}, truth, np.arange(12_000) % 2, influence=1
    )
    assert np.std(sum(curve.at(features) for curve in curves) - log_odds) < 0.25
    assert np.std(unseen - log_odds) < 0.3


@settings(max_examples=40)
@given(
    rows=st.integers(20, 120),
    scale=st.sampled_from([1e-30, 1, 1e90]),
    gaps=st.sampled_from([0, 0.3, 0.9]),
    seed=st.integers(0, 2**32),
)
def test_any_table_gets_finite_terms_and_a_model_that_can_be_stored(rows, scale, gaps, seed):
    random = np.random.default_rng(seed)
    cells = {
        "wild": scale * random.standard_cauchy(rows),
        "spike": scale * random.lognormal(0, 3, rows) * (random.random(rows) < 0.2),
        "modes": 1000.0 * random.integers(2, size=rows),
        "kind": random.integers(3, size=rows).astype(float),
        "twin": random.integers(2, size=rows).astype(float),
    }
    for values in cells.values():
        values[random.random(rows) < gaps] = np.nan
        values[:2] = 0, 1
    models = fit_table_model(cells, {"kind": list("abc"), "twin": list("ab")})
    models, _ = with_risk(models, cells, np.arange(rows) % 5 == 0, np.arange(rows) % 2)
    stored = TableModel.model_validate_json(models.model_dump_json())
    extreme = {name: np.array([9e99, 0, np.nan]) for name in cells}
    assert np.isfinite(stored.log_likelihood(extreme)).all()
    assert (stored.log_likelihood(cells) == models.log_likelihood(cells)).all()
