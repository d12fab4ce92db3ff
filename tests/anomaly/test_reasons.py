"""What a reason says was observed and expected."""

import re

import numpy as np
import pytest

from optworkers.anomaly import AnomalyDetector


def fitted(table, **keys):
    return AnomalyDetector(restarts=1, cma={"iterations": 5}, **keys).fit(table)


@pytest.fixture(scope="module")
def shop():
    random = np.random.default_rng(0)
    product, flow = random.integers(3, size=3000), random.normal(40, 5, 3000)
    table = {
        "product": np.array(["nut", "pen", "cup"])[product],
        "price": np.array([2, 10, 50])[product] * random.normal(1, 0.02, 3000),
        "flow": flow,
        "pressure": 0.15 * flow + random.normal(0, 0.05, 3000),
        "amount": random.lognormal(4, 1, 3000),
        "firmware": np.full(3000, 5),
    }
    return fitted(table)


ORDINARY = {"product": "pen", "price": 10.0, "flow": 40.0, "pressure": 6.0}
ORDINARY |= {"amount": 55.0, "firmware": 5}


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"price": 50.0}, r"price 50, expected about 10 for this product"),
        (
            {"flow": 46.0, "pressure": 5.1},
            r"pressure 5.1, expected about 6.9 for this flow|flow 46, .* 34 for this pressure",
        ),
        ({"amount": 1e7}, r"amount 10000000, expected about [45]\d"),
        ({"product": "Pne"}, r"product 'Pne', expected a level such as '(nut|pen|cup)'"),
        ({"amount": None}, r"amount is empty, expected about [45]\d"),
        ({"firmware": 6}, r"firmware 6, expected 5"),
    ],
)
def test_a_reason_says_what_was_observed_and_expected(shop, change, sentence):
    ordinary, odd = shop.explain([ORDINARY, ORDINARY | change]).to_pylist()
    assert re.fullmatch(sentence, odd["top_reason"])
    assert len(odd["top_values"]) == len(odd["top_groups"])
    assert ordinary["top_reason"] is None


def test_a_log_likelihood_is_set_beside_its_median():
    matrix = -np.random.default_rng(1).exponential(size=(500, 2))
    matrix[0, 1] = -30
    first = fitted(matrix, values="log_likelihood").explain(matrix)["top_values"][0][0].as_py()
    assert (first["observed"], first["expected"]) == (-30, np.median(matrix[:, 1]))
