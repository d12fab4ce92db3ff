from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from optworkers.errors import InputError
from optworkers.report import tallies
from optworkers.report.groups import Groups
from optworkers.report.page import amount, percent


def grouped(keys, values):
    table = pa.table({"key": keys, "value": values})
    batches = table.to_batches(max_chunksize=70)
    job = {"id": None, "keep": ["key"]}
    results = SimpleNamespace(job=job, schema=table.schema, batches=lambda _: batches)
    groups = Groups(results, "key", ["value"])
    for batch in batches:
        groups.add(batch, value=tallies.floats(batch["value"]))
    return groups


def test_a_long_stream_is_sampled_evenly(monkeypatch):
    monkeypatch.setattr(tallies, "SAMPLE_SIZE", 5000)
    sample = tallies.Sample()
    for values in np.arange(200_000.0).reshape(100, -1):
        sample.add(np.append(values, np.nan))
    assert sample.count == 200_000
    assert len(sample.values) <= 5000
    assert sample.quantile(0.25) == pytest.approx(50_000, rel=0.1)
    assert "random sample" in sample.note


def test_group_means_and_errors_match_numpy():
    values = np.random.default_rng(0).normal(size=300)
    shown = grouped(["b", None, "a"] * 100, values).shown()
    assert [group.name for group in shown] == ["a", "b", "(empty)"]
    assert shown[1].means["value"] == pytest.approx(
        (100, values[::3].mean(), values[::3].std(ddof=1) / 10)
    )


def test_many_numbers_are_cut_into_ranges():
    shown = grouped([*range(100), np.nan], np.ones(101)).shown()
    assert [(group.name, group.rows) for group in shown] == [
        ("under 20", 20),
        ("20 to under 40", 20),
        ("40 to under 60", 20),
        ("60 to under 80", 20),
        ("80 and over", 20),
        ("(empty)", 1),
    ]


def test_only_a_difference_beyond_chance_is_a_finding():
    def finding(seed, shift):
        values = np.random.default_rng(seed).normal(size=600) + shift * (np.arange(600) % 10 == 3)
        return grouped(list("abcdefghij") * 60, values).findings(value=("It", amount))[0]

    assert sum("highest" in finding(seed, 0) for seed in range(60)) <= 6
    assert "highest where key is d" in finding(0, 1)


def test_too_many_groups_are_refused():
    with pytest.raises(InputError, match="more than 10,000 groups"):
        grouped(list(map(str, range(10_001))), np.ones(10_001))


def test_a_share_never_rounds_to_all_or_nothing():
    shares = [0, 1e-5, 0.034, 0.5, 0.996, 0.99999, 1]
    assert list(map(percent, shares)) == ["0%", "<0.1%", "3.4%", "50%", "99.6%", ">99.9%", "100%"]
