"""Bounds and scales that come from a reference table."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from optworkers.counterfactual import explain
from optworkers.counterfactual.definition.observed import observe
from tests.counterfactual import loans


def lower_by_one(reference, start=5.0, scale="range", **own):
    return explain(
        loans.linear_model(1),
        {"a": start},
        target={"at_most": -1, "relative": True},
        cost={"scale": scale, "sparsity": 0},
        features={"order": ["a"], "ranges_from": {"a": np.array(reference, float)}},
        feature={"a": own},
    )[0]


@pytest.mark.parametrize(
    ("reference", "settings", "unit"),
    [
        ([0, 2, 4, 6, 20], {}, 20),
        ([0, None, float("inf"), 20], {}, 20),
        ([0, 20], {"min": -100, "max": 100}, 20),
        ([0, 20], {"scale": "none"}, 1),
        ([0, 2, 4, 6, 20], {"scale": "mad"}, 2),
        ([0, 0, 0, 0, 20], {"scale": "mad"}, 4),  # a MAD of zero: the mean deviation
        ([7, 7], {"scale": "mad", "min": 0, "max": 8}, 8),  # no spread at all: the bounds
        ([7, 7], {"min": 0, "max": 8}, 8),
    ],
)
def test_the_unit_of_distance(reference, settings, unit):
    assert lower_by_one(reference, **settings)["cost"] == approx(1 / unit, rel=1e-3)


def test_observed_bounds_hold():
    assert " 4.5" in lower_by_one([4.5, 9])["message"]


def test_observed_bounds_widen_to_take_in_the_row():
    assert loans.moves(lower_by_one([0, 10], start=50)) == {"a": approx(49, abs=1e-2)}


def test_a_feature_with_one_observed_value_cannot_move():
    assert lower_by_one([2, 2])["status"] == "infeasible"


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(0, 2**32))
def test_statistics_do_not_depend_on_the_blocks(sizes, seed):
    table = np.random.default_rng(seed).normal(size=(3 + sum(sizes), 3))
    table[0, 1] = np.nan
    found = observe(np.split(table, np.cumsum(sizes)), 3, with_deviations=True)
    deviations = np.nanmedian(np.abs(table - np.nanmedian(table, axis=0)), axis=0)
    expected = [np.nanmin(table, axis=0), np.nanmax(table, axis=0), deviations]
    assert approx(np.array(expected)) == np.array(found).T[:3]
