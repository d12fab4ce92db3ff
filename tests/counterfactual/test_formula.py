"""Formulas: what is read, what is refused, and the intervals and cuts that bound them."""

import pickle

import numpy as np
import pytest

from optworkers.counterfactual.problem import ActionSpace, Feature
from optworkers.counterfactual.problem.formula import MOST_TOKENS, in_order, parse
from optworkers.counterfactual.solvers.splitting.cuts import Cuts, tighten
from optworkers.counterfactual.solvers.splitting.tape import record
from optworkers.errors import InputError


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a + b * 2", 8),
        ("-a ** 2", -4),
        ("(-a) ** 2", 4),
        ("a ** b ** 2", 512),
        ("(a ** b) ** 2", 64),
        ("a - (b - 1)", 0),
        ("a / (b / 6)", 4),
        ("a ** -1 + +b", 3.5),
        ("min(a, b, 1.5e0) + max(a, b)", 4.5),
        ("round(a / b, 2) + round(b / a) + floor(b / a)", 3.67),
        ("round(1234 * a, -2)", 2500),
        ("log(exp(a)) + log1p(b - 3) + sqrt(abs(-8 * a))", 6),
        ("`loan amount` / yield + größe * `x``y` + log", 14.5),
    ],
)
def test_values_and_the_text_that_is_written_back(text, value):
    cells = {"a": 2, "b": 3, "loan amount": 10, "yield": 4, "größe": 1, "x`y": 5, "log": 7}
    formula = parse(text)
    assert formula({name: np.array([x], float) for name, x in cells.items()}) == pytest.approx(
        value
    )
    assert parse(str(formula)) == formula


@pytest.mark.parametrize(
    "text",
    [
        "1 / a",
        "log(a)",
        "sqrt(a - 1)",
        "min(1 / a, 5)",
        "1 / (1 / a)",
        "log(a) ** 0",
        "exp(a + 999)",
    ],
)
def test_where_any_part_is_undefined_so_is_the_whole(text):
    assert np.isnan(parse(text)({"a": np.array([0.0, np.nan])})).all()


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("__import__('os')", "no part of a formula"),
        ("a.real", "no part of a formula"),
        ("a ^ 2", r"power as \*\*"),
        ("loan amount / price", "backticks"),
        ("", "no formula"),
        ("(a, b)", "no formula"),
        ("a // b", "no formula"),
        ("min(*a)", "no formula"),
        ("2(a)", "no formula"),
        ("ln(a)", "no function"),
        ("log(a, 10)", "one value"),
        ("max(a)", "two values"),
        ("round(a, b)", "count of decimals"),
        ("round(a, 0.5)", "count of decimals"),
        ("a + 9 ** 9 ** 9", "no finite number"),
        ("a + 1e999", "no finite number"),
        ("1 + 2", "names no column"),
        ("(" * 10_000 + "a", "longer than"),
        ("(" * 150 + "a", "no formula"),
    ],
    ids=lambda each: each[:20],
)
def test_refusals(text, fault):
    with pytest.raises(InputError, match=fault):
        parse(text, MOST_TOKENS)


def test_the_longest_formulas_work():
    for text in ("-" * 198 + "a", "+".join("a" * 100), "**".join("a" * 100)):
        assert (
            pickle.loads(pickle.dumps(parse(str(parse(text, MOST_TOKENS)))))({"a": np.ones(1)}) >= 1
        )


def test_a_circle_is_named():
    assert in_order({"c": parse("b + a"), "b": parse("a")}) == ["b", "c"]
    with pytest.raises(InputError, match="computes 'a' from 'b' from 'a'"):
        in_order({"a": parse("b + 1"), "b": parse("2 * a")})


def random_text(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "a", "b", "2", "-0.5"])
    shapes = ["({} + {})", "({} - {})", "({} * {})", "({} / {})", "min({}, {})", "max({}, {})"]
    shapes += [
        "log({})",
        "log1p({})",
        "exp({})",
        "sqrt({})",
        "abs({})",
        "round({}, 1)",
        "floor({})",
    ]
    shapes += [f"({{}}) ** {power}" for power in (2, 3, -1, -2, 0.3, -1.5, 1, 0, "({})")]
    return rng.choice(shapes).format(*(random_text(rng, rng.integers(depth)) for _ in range(2)))


@pytest.mark.parametrize("n_operands", [1, 2])
def test_no_point_of_a_box_is_contracted_or_cut_away(n_operands):
    rng, n_boxes, n_checked = np.random.default_rng(0), 40, 0
    for _ in range(400):
        try:
            formula = parse(f"{random_text(rng, 3)} + 0 * (a + b)")
            formula = formula.with_columns({"b": parse("b" if n_operands == 2 else "a")})
        except InputError:
            continue
        features = Feature("a"), Feature("b"), Feature("y", formula=formula)
        tape = record(ActionSpace(features))
        centres = rng.normal(size=(n_boxes, 2, 1)) * 10.0 ** rng.integers(-2, 4, (n_boxes, 1, 1))
        ends = centres + np.sort(rng.normal(size=(n_boxes, 2, 2))) * rng.choice(
            [0, 0.01, 1, 5], (n_boxes, 2, 1)
        )
        ends = np.where(rng.random((n_boxes, 1, 1)) < 0.3, np.round(ends), ends)
        shares = rng.uniform(-0.2, 1.2, (n_boxes, 2, 30)).clip(0, 1)
        points = np.clip(ends[..., :1] + shares * np.diff(ends), ends[..., :1], ends[..., 1:])
        values = formula({"a": points[:, 0], "b": points[:, 1]})
        wanted = np.sort(np.nan_to_num(values[:, :2]))
        wanted = np.where(rng.random((n_boxes, 2)) < 0.5, [-np.inf, np.inf], wanted)
        is_inside = (wanted[:, :1] <= values) & (values <= wanted[:, 1:]) & (abs(values) < 1e30)

        used = [*range(n_operands), 2]
        boxes, n_cuts = np.hstack([ends, wanted[:, None]])[:, used].copy(), tape.first_cut[-1]
        cuts = Cuts(
            np.zeros((n_boxes, n_cuts, n_operands)),
            np.tile([-np.inf, np.inf], (n_boxes, n_cuts, 1)),
        )
        own, zeros = boxes.clip(-1e9, 1e9).mean(axis=2) + 0.4321, np.zeros((n_boxes, 1))
        is_open = tighten(tape, own, zeros, zeros.astype(np.int64), boxes, cuts)

        box, at = np.nonzero(is_inside)
        point = np.column_stack([points[box, :, at], values[box, at]])[:, used]
        give = 1e-9 * (abs(point) + 1)
        assert is_open[box].all(), str(formula)
        assert ((boxes[box, :, 0] <= point + give) & (point - give <= boxes[box, :, 1])).all(), str(
            formula
        )
        moves = (point[:, :-1] - boxes[box, :-1].mean(axis=2))[:, tape.operands]
        totals = np.einsum("pco,po->pc", cuts.slopes[box], moves)
        totals[:, : 3 - n_operands] += point[:, -1:]
        misses = np.maximum(cuts.sides[box, :, 0] - totals, totals - cuts.sides[box, :, 1])
        assert (misses <= 1e-9 * (abs(totals) + abs(point[:, -1:]) + 1)).all(), str(formula)
        n_checked += len(box)
    assert n_checked > 100_000
