"""Finding the relations between the columns of `ranges_from`."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.dependent_tables import ADD_ONS, churn, independent, planted, relations_in
from optworkers.counterfactual.definition.relations.sample import SAMPLE_CELLS


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("empty_share", [0, 0.1])
def test_planted_relations_are_all_found(seed, empty_share):
    table, expected = planted(2_000, 60, seed, empty_share)
    assert set(relations_in(table)) == expected


@pytest.mark.parametrize("n_rows", [1, 2, 10, 50, 300, 2_000])
def test_none_is_invented_on_independent_columns(n_rows):
    for seed in range(4):
        assert relations_in(independent(n_rows, 40, seed)) == []


def test_none_is_inferred_from_a_few_rows():
    assert relations_in(planted(2_000, 0)[0][:8]) == []


def sources(n_rows=600):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "a": rng.lognormal(8, 0.7, n_rows),
            "b": rng.lognormal(5, 0.4, n_rows),
            "n": rng.integers(0, 900, n_rows),
            "signed": rng.normal(size=n_rows),
        }
    )


FORMULAS = {
    "a": lambda t: t.a,
    "n / 12": lambda t: t.n / 12,
    "floor(n / 12)": lambda t: t.n // 12,
    "signed * 1.8 + 32": lambda t: t.signed * 1.8 + 32,
    "log(a)": lambda t: np.log(t.a),
    "log1p(n)": lambda t: np.log1p(t.n).astype(np.float32),
    "round(sqrt(n), 1)": lambda t: np.sqrt(t.n).round(1),
    "signed ** 2": lambda t: t.signed**2,
    "a + signed": lambda t: t.a + t.signed,
    "a / 2 + b / 2": lambda t: (t.a + t.b) / 2,
    "n * signed": lambda t: t.n * t.signed,
    "round(b / a * 100, 1)": lambda t: (100 * t.b / t.a).round(1),
    "round(a / b, 0)": lambda t: (t.a / t.b).round().astype(int),
    "1 - b / a": lambda t: (t.a - t.b) / t.a,
    "a / (n + 1)": lambda t: t.a / (t.n + 1),
    "a / n": lambda t: t.a / t.n.where(t.n > 0),
    "b / a": lambda t: (t.b / t.a).map("{:.6g}".format).astype(float),
    "a / b ** 2": lambda t: t.a / t.b**2,
    "min(b, n)": lambda t: np.minimum(t.b, t.n),
    "min(a / b, 30)": lambda t: (t.a / t.b).clip(upper=30),
    "max(b - n, 0)": lambda t: (t.b - t.n).clip(lower=0),
    "floor(n / 10) * 10": lambda t: t.n // 10 * 10,
    "floor(n / 2)": lambda t: t.n // 2,
    "-floor(-(a / b))": lambda t: np.ceil(t.a / t.b),
    "round(n / 4 + 1e-08, 0)": lambda t: (t.n + 2) // 4,  # as a spreadsheet rounds
    "round(log(a) / 2.30258509299405, 3)": lambda t: np.log10(t.a).round(3),
}


@pytest.mark.parametrize("text", FORMULAS)
def test_a_formula_is_found_as_it_would_be_written(text):
    table = sources().assign(y=FORMULAS[text])
    found = [each.replace(" * 0.5", " / 2") for each in relations_in(table) if " = " in each]
    assert found == [f"y = {text}"]


@pytest.mark.parametrize(("divisor", "end"), [(12, 72), (24, 200), (365, 25_000)])
def test_a_whole_division_is_not_taken_for_a_factor_that_is_near_it(divisor, end):
    table = pd.DataFrame({"n": np.random.default_rng(1).integers(end, size=2_000)})
    assert relations_in(table.assign(y=table.n // divisor)) == [f"y = floor(n / {divisor})"]


def test_the_column_furthest_right_is_the_derived_one():
    t = sources().assign(price=lambda t: t.a + t.b).rename(columns={"a": "amount", "b": "own"})
    assert relations_in(t[["price", "amount", "own"]]) == [
        "own = price - amount",
        "amount <= price",
    ]
    assert relations_in(t[["own", "price", "amount"]])[0] == "amount = price - own"


def test_a_rounded_column_is_derived_wherever_it_stands():
    table = sources().assign(y=lambda t: (t.b / t.a).round(2))
    assert relations_in(table[["y", "a", "b"]])[0] == "y = round(b / a, 2)"


def test_a_column_that_is_nearly_a_formula_is_none():
    rng = np.random.default_rng(1)
    table = sources().assign(y=lambda t: (t.a / t.b + rng.normal(0, 0.01, len(t))).round(2))
    assert not [each for each in relations_in(table) if " = " in each]


def test_large_whole_numbers_that_are_merely_close_are_no_formula():
    table = sources()[["signed"]].assign(opened=1_700_000_000 + 997 * sources().n)
    table["closed"] = table.opened + np.random.default_rng(1).integers(0, 90, len(table))
    assert not [each for each in relations_in(table) if " = " in each]


def test_a_few_rows_of_ratings_that_correlate_show_no_formula():
    rng = np.random.default_rng(3)
    ratings = 3 + 1.2 * rng.normal(size=(60, 1)) + 0.2 * rng.normal(size=(60, 40))
    table = pd.DataFrame(ratings.round().clip(1, 5)).add_prefix("q")
    assert not [each for each in relations_in(table) if " = " in each]


def test_a_table_that_was_rounded_as_a_whole_keeps_its_formulas():
    table = sources().assign(total=lambda t: t.a + t.b, part=lambda t: t.n * t.signed / 400)
    found = [each for each in relations_in(table.round(2)) if " = " in each]
    assert found == ["total = a + b", "part = round(n * signed / 400, 2)"]


def test_one_row_outside_the_sample_undoes_a_relation():
    table, expected = planted(2 * (SAMPLE_CELLS // 40), 15)
    assert set(relations_in(table)) == expected
    table.loc[table.index[-1], ["ltv", "paid", "job_cook", "job_clerk"]] = 9, 1e9, True, True
    table.loc[table.index[-1], ["internet", "support"]] = "none", "yes"
    lost = {each.split()[0] for each in expected - set(relations_in(table))}
    assert lost == {"ltv", "paid", "job", "internet=none"}


@pytest.mark.parametrize("drop_first", [False, True])
def test_dummies_need_no_names_and_need_not_stand_together(drop_first):
    rng = np.random.default_rng(0)
    groups = [pd.get_dummies(rng.integers(k, size=2_000), drop_first=drop_first) for k in (3, 4, 5)]
    cells = np.hstack([*groups, rng.random((2_000, 5)) < [0.001, 0.01, 0.1, 0.3, 0.5]])
    names = [f"{'abcde'[g]}{k}" for g, own in enumerate([*groups, range(5)]) for k in own]
    table = pd.DataFrame(cells, columns=names).iloc[:, rng.permutation(len(names))]
    found = {frozenset(each.partition(" of ")[2].split(", ")) for each in relations_in(table)}
    assert found == {frozenset(name for name in names if name[0] == g) for g in "abc"}


def test_a_flag_that_shares_their_name_hides_no_rare_dummy():
    rng = np.random.default_rng(0)
    jobs = pd.Series(rng.choice(list("abcd"), 2_000, p=[0.6, 0.3, 0.097, 0.003]))
    table = pd.get_dummies(jobs, "job", drop_first=True).assign(job_new=rng.random(2_000) < 0.3)
    assert relations_in(table) == ["job is at most one of job_b, job_c, job_d"]


def test_pairs_of_levels_are_found_through_dummies_too():
    table = churn(2_000).table.drop(columns=ADD_ONS[1:])
    pairs = {"internet=dsl|fibre never with security=no internet"}
    pairs |= {"internet=none never with security=no|yes"}
    assert set(relations_in(table)) == pairs
    assert {each for each in relations_in(pd.get_dummies(table)) if "never" in each} == pairs
