import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from optworkers.anomaly import Settings, score, tune
from optworkers.anomaly.likelihood.table_model import Terms
from optworkers.anomaly.objectives import precision
from optworkers.anomaly.objectives.metrics import average_precision
from optworkers.anomaly.scoring import reasons, rises
from optworkers.errors import InputError
from tests.anomaly.oracle import plain_fitness, plain_scores

QUICK = Settings(restarts=2, cma={"iterations": 50})


def planted(seed, rows=3000, anomalies=150):
    """Anomalies show in the first of eight groups; the others are loud noise."""
    random = np.random.default_rng(seed)
    matrix = -(random.normal(size=(rows, 8)) ** 2)
    matrix[:, 1:] *= 3
    matrix[:anomalies, 0] -= 9
    return matrix, np.arange(rows) < anomalies


def alerts(detector, matrix):
    return score(detector, matrix) > detector.threshold


def objective_for(matrix, truth):
    anomalies, normals = np.flatnonzero(truth), np.flatnonzero(~truth)
    suspicion = precision.suspicion_of(matrix, normals)
    return precision.AveragePrecision(matrix, anomalies, normals, suspicion)


def said(detector, words):
    return any(words in finding for finding in detector.findings)


def test_equal_weights_win_a_tie_whatever_the_seed():
    matrix = np.random.default_rng(0).normal(size=(2400, 14))
    detectors = [tune(matrix, QUICK.model_copy(update={"seed": seed})).detector for seed in (0, 1)]
    assert detectors[0] == detectors[1]
    assert detectors[0].weights == pytest.approx([1 / 14] * 14)
    assert said(detectors[0], "nothing better than equal weights")


def test_a_small_reward_for_repeated_rows_does_not_move_the_weights():
    matrix = np.random.default_rng(0).normal(size=(3000, 6))
    matrix[:20] = matrix[20:40] = np.random.default_rng(1).normal(-0.7, 0.5, (20, 6))
    detector, restarts = tune(matrix, Settings(optimizer="ga"))
    assert max(restart.best()[1] for restart in restarts) > detector.fitness + 0.01
    assert detector.weights == detector.equal_weights.weights


def test_a_real_gain_is_kept_and_shrunk_towards_equal_weights():
    matrix = np.random.default_rng(1).normal(size=(3000, 6))
    matrix[:2, 0] = -500  # spoils the separation unless this group counts little
    detector, restarts = tune(matrix)
    winner, best = max((restart.best() for restart in restarts), key=lambda found: found[1])
    assert detector.fitness >= best - 1e-3 > detector.equal_weights.fitness + 5
    assert np.std(detector.weights) <= np.std(winner[:-1] / winner[:-1].sum()) + 1e-12
    assert detector.fitness == pytest.approx(plain_fitness(matrix, detector.weights, detector.tau))
    scores = plain_scores(matrix, detector.weights)
    expected = scores > np.percentile(scores, 100 - detector.tau)
    assert (alerts(detector, matrix) == expected).all()


@pytest.mark.parametrize("optimizer", ["cma", "ga"])
@pytest.mark.parametrize(("name", "ceiling"), [("cardio", 92.15), ("shuttle", 92.05)])
def test_each_optimizer_reaches_the_ceiling(shared_data, optimizer, name, ceiling):
    table = pq.read_table(shared_data / "anomaly" / f"{name}.loglik.parquet").drop_columns("label")
    restarts = tune(np.column_stack(table.columns), Settings(optimizer=optimizer)).restarts
    assert max(restart.best()[1] for restart in restarts) >= ceiling


@pytest.mark.parametrize("rate", [0.2, 25])
def test_alert_rate_sets_only_the_threshold(rate):
    matrix, _ = planted(2)
    plain = tune(matrix, QUICK).detector
    detector = tune(matrix, QUICK.model_copy(update={"alert_rate": rate})).detector
    assert (detector.weights, detector.tau) == (plain.weights, plain.tau)
    assert alerts(detector, matrix).sum() == detector.flagged == 30 * rate


def test_a_group_behind_most_alerts_is_named():
    matrix, _ = planted(11)
    matrix[:150, 0] -= 40
    assert said(tune(matrix, QUICK, groups=list("abcdefgh")).detector, "a is the main reason")


def test_ties_are_reported():
    matrix = np.array([[-5.0]] * 40 + [[0.0]] * 960)
    detector = tune(matrix, QUICK.model_copy(update={"alert_rate": 10})).detector
    assert said(detector, "reward for tied scores")
    assert said(detector, "4% of the rows are flagged, not 10%, because scores tie")


@pytest.mark.parametrize("known", ["half", "ten"])
def test_labels_find_the_telling_group(known):
    matrix, truth = planted(3)
    labels = np.full(len(truth), np.nan)
    rows = slice(None, None, 2) if known == "half" else slice(10)
    labels[rows] = truth[rows]
    detector = tune(matrix, QUICK, labels=labels).detector
    fresh, fresh_truth = planted(4)
    assert average_precision_score(fresh_truth, score(detector.equal_weights, fresh)) < 0.2
    assert average_precision_score(fresh_truth, score(detector, fresh)) > 0.7
    assert detector.held_out.unknown_as_normal == (known == "ten")
    assert said(detector, "too few to set the threshold") == (known == "ten")
    if known == "half":
        assert detector.tau == pytest.approx(5, abs=1)


def test_the_held_out_figure_does_not_reward_memorising():
    random = np.random.default_rng(5)
    matrix, labels = random.normal(size=(300, 40)), np.arange(300) < 15
    detector = tune(matrix, QUICK, labels=labels).detector
    assert average_precision_score(labels, score(detector, matrix)) > 0.35
    assert detector.held_out.average_precision < 0.2


@pytest.mark.parametrize("labels", [[1] * 2 + [0] * 98, [0] * 100, [1] * 100, [np.nan] * 100])
def test_too_few_labels_fall_back_on_the_fitness(labels):
    detector = tune(planted(6, rows=100)[0], QUICK, labels=labels).detector
    assert detector.objective == "fitness"
    assert said(detector, "labels were not used")


@pytest.mark.parametrize("labels", [None, np.arange(60) % 9 == 0])
def test_one_group_and_an_impossible_row(labels):
    matrix = np.random.default_rng(7).normal(size=(60, 1))
    matrix[0] = -np.inf
    detector = tune(matrix, QUICK, labels=labels).detector
    assert detector.weights == [1]
    assert score(detector, matrix)[0] == np.inf > detector.threshold


def test_bad_labels_are_refused():
    with pytest.raises(InputError, match="1, 0 or NaN"):
        tune(planted(8, rows=50)[0], labels=[2] * 50)


def test_reasons_are_the_largest_rises_above_the_usual():
    matrix, _ = planted(9, rows=200)
    detector = tune(matrix, QUICK).detector
    risen = np.maximum(0, (np.median(matrix, axis=0) - matrix) * detector.weights)
    found = reasons(rises(detector, Terms(matrix)), most=3)
    for row, groups, shares in zip(risen, *found, strict=True):
        expected = [group for group in np.argsort(-row)[:3] if row[group] > 0]
        assert groups[groups >= 0].tolist() == expected
        assert shares[groups >= 0] == pytest.approx(row[expected] / max(row.sum(), 1e-300))


@given(st.integers(0, 2**32), st.integers(2, 200), st.integers(1, 4))
def test_average_precision_equals_scikit_learns(seed, rows, groups):
    random = np.random.default_rng(seed)
    matrix = random.integers(6, size=(rows, groups)).astype(float)
    truth = np.arange(rows) < random.integers(1, rows)
    genes = random.uniform(0.01, 1, (1, groups))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "_DAMPING", 0.0)
        objective = objective_for(matrix, truth)
    scores = plain_scores(matrix, objective.space.weights(genes)[0])
    expected = pytest.approx(average_precision_score(truth, scores))
    assert objective.outcomes(genes)[0, 0] == expected
    assert average_precision(scores[truth], scores[~truth]) == expected


def test_the_sampled_objective_is_close_to_the_whole():
    matrix, truth = planted(10, rows=200_000, anomalies=5000)
    objective = objective_for(matrix, truth)
    genes = np.array([[1.0] + [0.5] * 7])
    expected = average_precision_score(
        truth, plain_scores(matrix, objective.space.weights(genes)[0])
    )
    assert objective.outcomes(genes)[0, 0] == pytest.approx(expected, abs=0.03)


def test_a_data_frame_is_scored_by_name():
    matrix, truth = planted(0, rows=300, anomalies=15)
    frame = pd.DataFrame(matrix, columns=[*"abcdefgh"])
    detector = tune(frame, QUICK, labels=truth).detector
    assert detector.groups == [*"abcdefgh"]
    np.testing.assert_array_equal(score(detector, frame.iloc[:, ::-1]), score(detector, matrix))
    frame.loc[7, "c"] = np.nan
    with pytest.raises(InputError, match="row 7, column 2 is nan"):
        score(detector, frame)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_least_float_sample_weights_minus_infinity(dtype):
    matrix = planted(0, rows=300)[0].astype(dtype)
    matrix[:2, 3] = -np.inf
    assert tune(np.nan_to_num(matrix), QUICK).detector == tune(matrix, QUICK).detector


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log_likelihood": [["x"]] * 30}, "`log_likelihood` must be an array of real numbers"),
        ({"labels": ["yes"] * 300}, "`labels` must be an array of real numbers"),
        ({"groups": pd.Index(["a", "b"])}, "groups must name each of the 8 columns"),
    ],
)
def test_unusable_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        tune(**{"log_likelihood": planted(0, rows=300)[0]} | arguments)
