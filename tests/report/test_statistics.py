import re

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from optworkers.errors import InputError
from optworkers.report import tallies
from optworkers.report.groups import Groups
from optworkers.report.page import Measure, exact, isolated, percent, to_html


def grouped(keys, values, is_share=False):
    """The finding, and the table's rows."""
    groups = Groups("key", [Measure("Value", "It", "", [], None, is_share)])
    for batch in pa.table({"key": keys, "value": values}).to_batches(max_chunksize=700):
        groups.add(batch["key"], [tallies.floats(batch["value"])])
    comparisons = groups.comparisons()
    (finding,) = groups.findings(comparisons)
    return re.sub("[\u2068\u2069]", "", finding), groups.card(comparisons).rows


def test_a_long_stream_is_sampled_evenly():
    sample = tallies.Sample(5000)
    for values in np.arange(200_000.0).reshape(100, -1):
        sample.add(np.append(values, np.nan))
    assert sample.count == 200_000
    assert len(sample.values) <= 5000
    assert sample.quantile(0.25) == pytest.approx(50_000, rel=0.1)
    assert "random sample" in sample.note


def test_group_means_and_margins_match_scipy():
    values = np.random.default_rng(0).normal(5, size=30)
    _, rows = grouped(["b", None, "a"] * 10, values)
    assert [row[0] for row in rows] == ["a", "b", "(empty)"]
    low, high = stats.ttest_1samp(values[::3], 0).confidence_interval()
    assert rows[1][2].text == f"{values[::3].mean():.3g} ± {(high - low) / 2:.2g}"


def test_a_small_group_among_many_is_tested_and_shown():
    branches = np.repeat([f"b{n:02}" for n in range(31)], [200] * 29 + [40, 3])
    costs = np.random.default_rng(0).gamma(4, size=len(branches)) * (1 + (branches == "b29"))
    finding, rows = grouped(branches, costs)
    assert finding.startswith("It is higher where key is b29")
    assert finding.endswith("1 of 31 groups had too few to compare.")
    assert [(row[0], row[2].remark) for row in rows if row[2].remark] == [("b29", "higher")]


def test_where_no_test_was_made_none_is_claimed():
    finding, rows = grouped(["a"] * 9 + ["b"] * 90, [9.0] * 9 + [1.0] * 90)
    assert finding == "It, by key: too few to compare."
    assert rows[0][2].remark == "too few to compare"


@pytest.mark.parametrize("is_share", [False, True])
def test_chance_makes_few_findings_of_skewed_values_in_small_groups(is_share):
    def finding(seed):
        values = np.random.default_rng(seed).exponential(size=1200)
        return grouped(np.arange(1200) % 100, 1.0 * (values > 3) if is_share else values, is_share)

    assert sum("no clear difference" not in finding(seed)[0] for seed in range(60)) <= 6


@pytest.mark.parametrize("hits", range(4, 14))
def test_shares_differ_where_fishers_test_says_so(hits):
    values = np.repeat([1.0, 0, 1, 0], [hits, 20 - hits, 3, 17])
    finding, _ = grouped(["a"] * 20 + ["b"] * 20, values, is_share=True)
    differs = stats.fisher_exact([[hits, 20 - hits], [3, 17]]).pvalue < 0.05
    assert ("is higher where key is a" in finding) == differs


def test_too_many_groups_are_refused():
    with pytest.raises(InputError, match="more than 10,000 groups"):
        grouped(list(map(str, range(10_001))), np.ones(10_001))


def test_a_share_never_rounds_to_all_or_nothing():
    shares = [0, 1e-5, 0.034, 0.5, 0.996, 0.99999, 1]
    assert list(map(percent, shares)) == ["0%", "<0.1%", "3.4%", "50%", "99.6%", ">99.9%", "100%"]


def test_an_exact_number_keeps_its_digits():
    assert list(map(exact, [1234567.0, 0.1234567, -0.0])) == ["1,234,567", "0.1234567", "0"]


def test_users_text_stays_text_and_apart():
    name = isolated("<b>`x`\u2069\u202e")
    assert to_html(f"`key` {name} عمر 31") == (
        "<code>key</code> <bdi>&lt;b&gt;`x`</bdi> <bdi>عمر</bdi> 31"
    )
