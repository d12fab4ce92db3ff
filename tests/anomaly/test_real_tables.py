"""Tables as transactions and sensors really fill them. The first fifty rows are the anomalies."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from optworkers.anomaly import AnomalyDetector

ROWS = 10_000
PLANTED = np.arange(ROWS) < 50


def fitted(table, labels=None, **keys):
    return AnomalyDetector(restarts=1, cma={"iterations": 30}, **keys).fit(table, labels)


def noise(random, columns, rows=ROWS):
    return {f"n{number}": random.normal(size=rows) for number in range(columns)}


def leading_reasons(detector, table, rows=50):
    groups = detector.explain(table)["top_groups"].slice(0, rows).to_pylist()
    return [(each and each[0]["group"]) or "" for each in groups]


HARMLESS = {
    "lognormal": lambda random: [random.lognormal(4, 1.2, ROWS)],
    "very skewed": lambda random: [random.lognormal(4, 2, ROWS)],
    "skewed down": lambda random: [-random.lognormal(0, 1, ROWS)],
    "three tails": lambda random: [random.pareto(1.5, ROWS), *random.lognormal(0, 1, (2, ROWS))],
    "mostly zero": lambda random: [random.lognormal(4, 1.2, ROWS) * (random.random(ROWS) < 0.3)],
    "a small mode": lambda random: [
        3000 * (random.random(ROWS) < 0.15) + random.normal(0, 30, ROWS)
    ],
    "gaps": lambda random: [np.where(random.random(ROWS) < 0.08, np.nan, random.random(ROWS))],
}


@pytest.mark.parametrize("beside", HARMLESS)
def test_five_sigma_is_flagged_beside_a_harmless_column(beside):
    random = np.random.default_rng(20)
    table = {f"other{number}": each for number, each in enumerate(HARMLESS[beside](random))}
    table["reading"] = np.where(PLANTED, 5, random.normal(size=ROWS))
    detector = fitted(table)
    assert (detector.predict(table)[PLANTED] == -1).all()
    assert leading_reasons(detector, table).count("reading") >= 47
    assert 45 <= detector.detector_.standing_out <= 70


def test_a_huge_amount_is_flagged_although_large_ones_are_normal():
    random = np.random.default_rng(21)
    table = noise(random, 4) | {"amount": np.where(PLANTED, 1e5, random.lognormal(4, 1.2, ROWS))}
    assert (fitted(table).predict(table)[PLANTED] == -1).all()


@pytest.mark.parametrize(("rows", "columns"), [(10_000, 2), (1500, 1), (1500, 8), (300, 3)])
@pytest.mark.parametrize("wild", [1e12, -1e90])
def test_one_wild_cell_does_not_silence_its_column(rows, columns, wild):
    table = noise(np.random.default_rng(22), columns, rows)
    table["n0"][:6] = [8] * 5 + [wild]
    scores = fitted(table).decision_function(table)
    assert (scores[:6] < 0).all()
    assert scores.argmin() == 5


@pytest.mark.parametrize(("products", "rows"), [(100, 10_000), (101, 10_000), (4000, 40_000)])
def test_a_price_is_judged_for_its_product(products, rows):
    random = np.random.default_rng(23)
    product = random.integers(products, size=rows)
    price = random.lognormal(3, 1, products)[product] * random.normal(1, 0.03, rows)
    price[:50] *= random.choice([0.5, 2], 50)
    table = {"product": [f"P{each}" for each in product], "price": price.round(2)}
    detector = fitted(table | noise(random, 2, rows))
    table |= noise(random, 2, rows)
    assert roc_auc_score(np.arange(rows) < 50, -detector.score_samples(table)) > 0.99
    assert leading_reasons(detector, table).count("price given product") >= 47


def test_a_catalogue_with_many_items_sold_once_is_still_a_context():
    random = np.random.default_rng(32)
    product = random.zipf(1.2, ROWS) % 5000
    product[:50] = random.integers(1, 30, 50)
    price = random.uniform(50, 500, 5000)[product] * random.normal(1, 0.02, ROWS)
    price[:50] *= 0.6
    table = {"product": [f"P{each}" for each in product], "price": price} | noise(random, 1)
    assert (fitted(table).predict(table)[PLANTED] == -1).all()


def test_rows_between_clusters_outrank_the_outermost_cluster():
    random = np.random.default_rng(33)
    centres = random.normal(0, 2, (8, 12))
    rows = centres[random.integers(8, size=ROWS)]
    rows[PLANTED] = (random.choice(centres[:4], 50) + random.choice(centres[4:], 50)) / 2
    rows += random.normal(0, 0.5, rows.shape)
    assert roc_auc_score(PLANTED, -fitted(rows).score_samples(rows)) > 0.93


def test_distance_does_not_drown_a_broken_relation():
    random = np.random.default_rng(34)
    rows = random.normal(size=(ROWS, 4)).repeat(4, axis=1) + random.normal(0, 0.15, (ROWS, 16))
    rows[np.arange(50), random.integers(16, size=50)] += 1.2
    assert (fitted(rows).predict(rows)[PLANTED] == -1).sum() >= 42


def test_alerts_stand_out_where_all_other_rows_are_alike():
    table = {"a": np.where(PLANTED, 9, 0), "b": np.where(PLANTED, 1, 4)}
    assert fitted(table).detector_.standing_out == 50


@pytest.mark.parametrize("jitter", [0, 25])
@pytest.mark.parametrize(
    "speeds", [[0, 3000], [0] + [3000] * 6, [0] * 15 + [3000], [0, 1000, 2000, 3000]]
)
def test_a_value_between_modes_is_flagged(speeds, jitter):
    random = np.random.default_rng(24)
    speed = np.where(PLANTED, 1500, random.choice(speeds, ROWS))
    table = noise(random, 3) | {"speed": speed + jitter * random.normal(size=ROWS) * (speed > 0)}
    assert (fitted(table).predict(table)[PLANTED] == -1).all()


def test_a_value_between_modes_is_flagged_although_tuning_saw_none():
    random = np.random.default_rng(25)
    detector = fitted(noise(random, 3) | {"speed": random.choice([0, 3000], ROWS)})
    later = {"n0": [0] * 3, "n1": [0] * 3, "n2": [0] * 3, "speed": [0, 1500, 3000]}
    assert detector.predict(later).tolist() == [1, -1, 1]


def test_a_rare_empty_cell_is_information():
    table = noise(np.random.default_rng(26), 4)
    table["n2"][PLANTED] = np.nan
    detector = fitted(table)
    assert (detector.predict(table)[PLANTED] == -1).all()
    assert leading_reasons(detector, table).count("n2 is empty") >= 45


def test_rows_far_from_their_neighbours_are_flagged_and_name_a_column():
    random = np.random.default_rng(27)
    angle = random.uniform(0, 2 * np.pi, ROWS)
    radius = np.where(PLANTED, random.uniform(0, 0.5, ROWS), random.normal(1, 0.04, ROWS))
    table = {"east": radius * np.cos(angle), "north": radius * np.sin(angle)}
    detector = fitted(table)
    assert (detector.predict(table)[PLANTED] == -1).all()
    assert set(leading_reasons(detector, table)) == {"east", "north"}


@pytest.mark.parametrize("rows", [300, ROWS])
@pytest.mark.parametrize("beside", ["lognormal", "mostly zero", "a small mode", "gaps"])
def test_nothing_stands_out_in_clean_data(beside, rows):
    random = np.random.default_rng(28)
    table = noise(random, 3, rows) | {"other": HARMLESS[beside](random)[0][:rows]}
    detector = fitted(table).detector_
    assert detector.standing_out == 0 < detector.flagged


def transactions(seed):
    """Fraud is common, and has nothing rare about it: a low balance, at one of five shops."""
    random = np.random.default_rng(seed)
    shop, table = random.integers(5, size=4000), noise(random, 3, 4000)
    table |= {"balance": random.normal(size=4000), "shop": [f"s{each}" for each in shop]}
    return table, 1.5 * (shop == 3) - table["balance"] + random.normal(0, 0.2, 4000) > 1.2


def test_labels_teach_a_direction_and_a_risky_level_and_a_high_threshold():
    table, truth = transactions(29)
    detector = fitted(table, truth)
    later, later_truth = transactions(30)
    achieved = average_precision_score(later_truth, -detector.score_samples(later))
    assert achieved > 0.95
    assert detector.detector_.held_out.average_precision == pytest.approx(achieved, abs=0.02)
    assert detector.detector_.tau == pytest.approx(100 * truth.mean(), abs=2) and truth.mean() > 0.2
    assert "Known anomalies tend to have a low balance; shop = s3." in detector.detector_.findings
    reasons = np.array(leading_reasons(detector, later, 4000))[later_truth]
    assert np.isin(reasons, ["balance", "shop"]).mean() > 0.95


def test_labels_that_mean_nothing_are_not_reported_as_learned():
    random = np.random.default_rng(31)
    table = noise(random, 20, 600) | {
        "shop": [f"s{each}" for each in random.integers(100, size=600)]
    }
    held_out = fitted(table, np.arange(600) < 60).detector_.held_out
    assert held_out.average_precision < 0.2


@pytest.mark.parametrize("levels", [5, 40])
def test_misspelt_levels_are_flagged_beside_correlated_amounts(levels):
    random = np.random.default_rng(30)
    names = np.array([f"place {number}" for number in range(levels)], object)
    table = {name: random.choice(names, ROWS) for name in ("area", "street", "zone")}
    table["street"][PLANTED] = [f"plaec {number % 12}" for number in range(50)]
    price = random.lognormal(16, 0.35, ROWS)
    table |= {f"fee{number}": price * random.uniform(1, 2, ROWS) for number in range(3)}
    assert (fitted(table).predict(table)[PLANTED] == -1).all()


@pytest.mark.parametrize("is_sorted", [False, True])
def test_one_incident_on_both_sides_of_a_fold_does_not_flatter_the_held_out_figure(is_sorted):
    """Each incident is a stretch of alike rows that tells nothing of the next."""
    random = np.random.default_rng(31)
    table = {name: each.repeat(25) for name, each in noise(random, 3, ROWS // 25).items()}
    labels = np.isin(np.arange(ROWS) // 25, random.choice(ROWS // 25, 10))
    labels = np.sort(labels) if is_sorted else labels
    assert fitted(table, labels).detector_.held_out.average_precision < 0.1


def test_the_baseline_of_a_labelled_search_is_the_detector_without_labels():
    table = noise(np.random.default_rng(32), 3)
    labelled, plain = fitted(table, table["n0"] > 1.8, alert_rate=3), fitted(table, alert_rate=3)
    both = (labelled.predict(table) == -1) & (plain.predict(table) == -1)
    assert labelled.detector_.shared_alerts == both.sum() < 200
