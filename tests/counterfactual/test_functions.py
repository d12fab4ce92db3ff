"""Functions, and names in the user's Python file, as models: through `explain` and through jobs."""

import json
import pickle
import signal
import subprocess
import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest
import tomli_w
from pytest import approx
from typer.testing import CliRunner

import optworkers
from optworkers.cli.commands import app
from optworkers.counterfactual import explain, load_model
from optworkers.errors import InputError
from optworkers.io.scripts import companions

SCRIPT = """\
import json
from pathlib import Path

import numpy as np

with Path(__file__).with_name("runs.log").open("a") as log:
    log.write("ran\\n")
bonus = json.loads(Path("bonus.json").read_text())


def model(frame):
    assert list(frame) == ["income", "loans", "home"] and frame.loans.dtype.kind == "i"
    return 1 / (1 + np.exp(frame.loans - np.sqrt(frame.income) + 5 - frame.home.map(bonus)))
"""
BONUS = {"own": 1.0, "rent": 0.0, "boat": -1.0}


def approval(frame):
    bonus = frame.home.map(BONUS).astype(float)
    return 1 / (1 + np.exp(frame.loans - np.sqrt(frame.income) + 5 - bonus))


@pytest.fixture
def train():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"income": rng.uniform(10, 90, 1500), "loans": rng.integers(0, 6, 1500)})
    table["home"] = [*rng.choice(["own", "rent"], 1499), "boat"]
    return table


@pytest.fixture
def rows(train):
    return train[::-1][approval(train[::-1]) < 0.5][:12].reset_index(drop=True)


def ask(model, rows, train, **keys):
    features = {"ranges_from": train} | keys.pop("features", {})
    return explain(model, rows, **{"target": {"at_least": 0.5}, "features": features} | keys)


def least_costs(rows, train):
    """The income that each number of loans and each home needs is known in closed form."""
    spans = np.ptp(train[["income", "loans"]].to_numpy(), axis=0)
    for row in rows.itertuples():
        costs = []
        for loans, (home, bonus) in product(range(6), BONUS.items()):
            income = max((loans + 5 - bonus) ** 2, row.income)
            shifts = np.append(abs(np.array([income, loans]) - row[1:3]) / spans, home != row.home)
            costs += [shifts.sum() + 0.1 * (shifts > 0).sum()] * bool(income <= train.income.max())
        yield min(costs)


@pytest.fixture
def job(tmp_path, train, rows):
    (tmp_path / "scoring.py").write_text(SCRIPT)
    (tmp_path / "bonus.json").write_text(json.dumps(BONUS))
    train.assign(label=1).to_csv(tmp_path / "train.csv", index=False)
    rows.assign(name=list("abcdefghijkl"), note="x").to_parquet(tmp_path / "rows.parquet")
    keys = {"kind": "counterfactual", "model": "scoring.py:model", "input": "rows.parquet"}
    keys |= {"id": "name", "target": {"at_least": 0.5}, "features": {"ranges_from": "train.csv"}}
    (tmp_path / "job.toml").write_text(tomli_w.dumps(keys))
    return tmp_path / "job.toml"


def command(*words):
    ended = subprocess.run(
        [sys.executable, "-m", "optworkers", *words], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 0, ended.stderr
    return " ".join((ended.stdout + ended.stderr).split())


def test_a_function_gets_near_optimal_answers_that_hold(rows, train):
    results = ask(approval, rows, train)
    records, least = results.to_pandas(), np.array(list(least_costs(rows, train)))
    assert records["cost"].to_numpy() == approx(least, rel=1e-3)
    assert (records["lower_bound"] <= least + 1e-9).all()
    assert (approval(results.counterfactuals().to_pandas()) > 0.5).all()
    assert set(zip(records["status"], records["stop"], strict=True)) == {("feasible", "no_proofs")}
    assert str(results).count("gets no proofs") == 1
    assert "time_limit" not in str(results) + "".join(records["message"])


def test_steps_let_a_function_be_proved(rows, train):
    keys = {"income": {"step": 5, "max_up": 5}, "loans": {"max_down": 1}}
    results = ask(approval, rows, train, feature=keys)
    assert results.summary()["statuses"].keys() == {"optimal", "infeasible"}
    assert "no proofs" not in str(results)


def test_a_function_gets_the_features_alone_typed_as_in_the_reference(rows, train):
    train, seen = train.astype({"home": "category", "income": "float32"}), []

    def model(frame):
        seen.append(frame.dtypes.to_dict())
        return approval(frame)

    given = rows.astype({"income": "float32"}).assign(who=range(12), region="north", goal=0.5)[:2]
    given["day"] = day = pd.Timestamp("2024-02-29")
    keys = {"id": "who", "keep": ["region"], "target": {"at_least": "goal"}}
    ask(model, given, train.assign(label=1, who=0, region="south", day=day), **keys)
    assert seen[-1] == train.dtypes.to_dict()
    ask(model, given, train, features={"order": ["home", "loans", "income"]})
    assert list(seen[-1]) == ["home", "loans", "income"]


def test_a_function_gets_its_derived_columns_recomputed(rows, train):
    def model(frame):
        return approval(frame.assign(income=frame.root**2))

    train = train.assign(root=np.sqrt(train.income))
    results = ask(model, rows[:3], train, derived={"root": "sqrt(income)"})
    least = list(least_costs(rows[:3], train))
    assert results.to_pandas()["cost"].to_numpy() == approx(least, rel=1e-3)


def test_listed_levels_serve_where_the_rows_show_too_few():
    keys = {"home": {"levels": list(BONUS)}, "income": {"immutable": True}}
    row = pd.DataFrame({"income": [36.0], "loans": [1], "home": ["boat"]})
    results = explain(
        approval, row, target={"at_least": 0.6}, features={"min": 1, "max": 5}, feature=keys
    )
    assert (results[0]["status"], results[0]["changes"][0]["after_level"]) == ("optimal", "own")


def test_a_kept_column_is_a_feature_if_the_function_reads_it(rows, train):
    assert ask(approval, rows[:2], train, keep=["home"]).summary()["statuses"] == {"feasible": 2}


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (lambda x: np.column_stack([1 - approval(x), approval(x)]), {"class": 1}),
        (lambda x: np.column_stack([1 - approval(x), approval(x)]), {"output": 0, "at_most": 0.5}),
        (lambda x: approval(x) > 0.5, {"at_least": 1}),
        (lambda x: (approval(x) > 0.5).astype(int).tolist(), {"class": 1}),
        (lambda x: np.where(approval(x) > 0.5, "yes", "no"), {"class": "yes"}),
        (lambda x: pd.DataFrame({"no": 1 - approval(x), "yes": approval(x)}), {"class": "yes"}),
        (lambda x: x[["income"]].assign(p=approval(x)), {"output": "p", "at_least": 0.5}),
        (lambda x: approval(x).to_frame(), {"at_least": 0.5, "at_most": 0.9}),
        (lambda x: 100 * approval(x).to_numpy().squeeze(), {"at_least": 50}),
    ],
)
def test_each_shape_of_output_gives_like_answers(model, target, rows, train):
    found = ask(model, rows[:3], train, target=target).to_pandas()
    assert found["cost"].to_numpy() == approx(list(least_costs(rows[:3], train)), rel=0.02)


def test_a_function_may_give_a_tensor(rows, train):
    torch = pytest.importorskip("torch")
    found = ask(lambda x: torch.tensor(approval(x).tolist(), requires_grad=True), rows[:1], train)
    assert found[0]["cost"] == approx(next(least_costs(rows, train)), rel=1e-3)


def test_a_row_past_its_budget_gets_the_nearest_change_within_it(train):
    span, row = np.ptp(train.income), train[:1].assign(income=20.0)
    keys = {"target": {"at_least": 89}, "cost": {"max_cost": 0.3}}
    found = ask(lambda x: x.income, row, train, **keys)[0]
    assert (found["status"], found["stop"]) == ("unknown", "no_proofs")
    assert found["nearest_prediction"] == approx(20 + 0.2 * span, rel=1e-4)


def test_a_list_may_hold_a_function_beside_a_model_with_a_structure(rows, train):
    from sklearn.linear_model import LinearRegression

    rows, train = (table.drop(columns="home") for table in (rows, train))
    linear = LinearRegression().fit(train, 1 - train.loans / 4)
    results = ask([linear, lambda x: x.income / 100], rows, train)
    answers = results.counterfactuals().to_pandas()
    assert answers.income.to_numpy() == approx(rows.income.clip(lower=50), rel=1e-3)
    assert (answers.loans <= 2).all()
    assert "Model 2 gets no proofs" in str(results)


def raising(frame):
    return frame["salary"]


def empty(frame):
    return np.full(len(frame), np.nan)


def short(frame):
    return approval(frame).mean()


def noisy(frame):
    return approval(frame) + np.random.default_rng().normal(0, 0.01, len(frame))


def centred(frame):
    return frame.income - frame.income.mean()


def wordy(frame):
    return ["maybe"] * len(frame)


def quitting(frame):
    sys.exit(0)


def silent(frame):
    approval(frame)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (raising, "KeyError: 'salary'"),
        (empty, "NaN"),
        (short, "shape"),
        (noisy, "random"),
        (centred, "other rows"),
        (wordy, "numbers"),
        (silent, "None"),
        (quitting, "SystemExit"),
    ],
)
def test_a_faulty_function_is_named_with_its_fault(model, cause, rows, train):
    with pytest.raises(InputError, match=f"`{model.__name__}`.*{cause}"):
        ask(model, rows, train)


@pytest.mark.parametrize(("fault", "cause"), [(raising, "KeyError"), (empty, "NaN")])
def test_a_function_that_breaks_down_is_named_and_proves_nothing(fault, cause, rows, train):
    is_broken = []

    def scorer(frame):
        return fault(frame) if is_broken else approval(frame)

    model = load_model(scorer, example=train)
    is_broken.append(True)
    with pytest.raises(InputError, match=f"`scorer`.*{cause}"):
        ask(model, rows, train, feature={"income": {"step": 20}})


def test_a_signal_handler_may_end_the_program_inside_a_function(rows, train):
    former = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    try:
        with pytest.raises(SystemExit):
            ask(lambda _: signal.raise_signal(signal.SIGUSR1), rows, train)
    finally:
        signal.signal(signal.SIGUSR1, former)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e4])
def test_a_raw_score_near_zero_keeps_a_margin_for_its_larger_terms(unit, rows, train):
    def score(frame):
        return unit * (frame.income - 50) / 10

    near = rows.assign(income=50 - np.geomspace(1e-4, 1e-2, len(rows)))
    found = ask(score, near, train, target={"at_least": 0}, cost={"sparsity": 0})
    roundings = score(found.counterfactuals().to_pandas()) / (5 * unit * 2.0**-24)
    assert len(roundings) == len(rows) and roundings.between(16, 256).all()


def test_a_raw_score_gets_the_same_answer_in_any_batch_without_a_reference(rows):
    keys = {"target": {"at_least": 0}, "features": {"min": 0, "max": 200}, "solver": {"gap": 1e-6}}
    both = (rows[["income"]], rows[["income"]][:1])
    together, alone = (explain(lambda x: x.income - 100, each, **keys)[0] for each in both)
    assert together["changes"] == alone["changes"]


def test_a_function_that_takes_an_answer_back_is_named(rows, train):
    def fickle(frame):
        return approval(frame) + 3e-4 * (len(frame) > 3)

    record = ask(fickle, rows[:1], train)[0]
    assert record["status"] == "unknown"
    assert record["message"].startswith("`fickle` accepted an answer, and rejected it")


@pytest.mark.parametrize("with_reference", [True, False])
def test_one_bad_row_spoils_no_other(with_reference, rows, train):
    def picky(frame):
        if (frame.income == 1).any():
            raise ValueError("no such income")
        return approval(frame).mask(frame.income == 2)

    rows.loc[[0, 5], "income"] = 1, 2
    records = ask(picky, rows, train if with_reference else rows).to_pandas()
    assert records.index[records["status"] == "invalid_input"].tolist() == [0, 5]
    assert "`picky` failed with ValueError: no such income" in records["message"][0]
    assert "`picky` gives NaN" in records["message"][5]
    assert records["cost"].count() == 10


def test_no_answer_lands_where_the_function_gives_none(rows, train):
    results = ask(lambda x: approval(x).mask(x.loans == 0, np.inf), rows, train)
    answers = results.counterfactuals().to_pandas()
    assert len(answers) == (rows.loans > 0).sum() and (answers.loans > 0).all()


def test_only_the_commands_that_need_the_model_run_its_file(job, rows, train):
    run, log = job.with_name("run"), job.with_name("runs.log")
    for printed in (command("check", job), command("run", job, "--out", run)):
        assert printed.count("gets no proofs") == 1
        assert "--retry" not in printed
    assert log.read_text().count("ran") == 2

    results = optworkers.open_results(run)
    costs = results.table()["cost"].to_numpy()
    assert costs == approx(list(least_costs(rows, train)), rel=1e-3)
    assert (approval(results.counterfactuals().to_pandas()) > 0.5).all()
    page = job.with_name("page.html")
    for name, *words in (
        ["report", "--to", page],
        ["show", "a"],
        ["status"],
        ["export", "--to", f"{run}.csv"],
    ):
        assert CliRunner().invoke(app, list(map(str, [name, run, *words]))).exit_code == 0
    assert page.read_text().count("gets no proofs") == 1
    assert "--retry" not in page.read_text()
    assert results.verify(approval).share == 1
    assert log.read_text().count("ran") == 2

    job.with_name("bonus.json").write_text(json.dumps(dict.fromkeys(BONUS, -9)))
    assert "0 of 12 answers" in command("verify", run, "--model", job.with_name("scoring.py:model"))


def test_a_run_resumes_only_while_its_model_predicts_the_same(job):
    def run_with(**bonus):
        job.with_name("bonus.json").write_text(json.dumps(BONUS | bonus))
        return optworkers.run(job, job.with_name("run"), workers=0)

    run_with(), run_with(own=1 + 1e-7)
    with pytest.raises(InputError, match="predicts otherwise"):
        run_with(own=1.01)
    job.with_name("scoring.py").write_text(SCRIPT + "other = model\n")
    job.write_text(job.read_text().replace(":model", ":other"))
    with pytest.raises(InputError, match=r"`model\.name` was"):
        run_with()


def test_a_worker_runs_the_file_itself_and_refuses_another_model(job, rows, train):
    sent = pickle.dumps(load_model(job.with_name("scoring.py:model"), example=train))
    assert pickle.loads(sent).predict(rows) == approx(approval(rows))
    job.with_name("bonus.json").write_text(json.dumps(BONUS | {"own": 2}))
    with pytest.raises(InputError, match=r"scoring\.py:model.*predicts otherwise"):
        pickle.loads(sent)


def test_a_fitted_object_in_the_file_keeps_its_proofs(job, train):
    train.to_parquet(job.with_name("train.parquet"))
    job.with_name("scoring.py").write_text(
        "import pandas as pd\nfrom sklearn.tree import DecisionTreeRegressor\n"
        "table = pd.read_parquet('train.parquet')[['income', 'loans']]\n"
        "model = DecisionTreeRegressor(max_depth=3).fit(table, table.income > 95 - table.loans * 9)"
    )
    results = optworkers.run(job, job.with_name("run"), workers=0)
    assert "optimal" in results.summary()["statuses"]
    assert results.summary()["statuses"].keys() <= {"optimal", "satisfied"}


@pytest.mark.parametrize(
    ("name", "source", "fault"),
    [
        ("scoring.py", SCRIPT, r'as in "scoring\.py:model"'),
        ("scoring.py:modle", SCRIPT, "defines no 'modle'.*'model'"),
        ("absent.py:model", SCRIPT, r"there is no file \S*absent\.py\."),
        (
            "scoring.py:model",
            "x = 1\nopen('gone.pkl')",
            "line 2 raised FileNotFoundError.*own folder",
        ),
        ("scoring.py:model", "def model(:", "SyntaxError.*line 1"),
        ("scoring.py:model", "raise SystemExit(0)", "SystemExit"),
        ("scoring.py:model", "model = 'model.onnx'", "of type str"),
    ],
)
def test_a_faulty_file_is_refused_with_its_fault(name, source, fault, job):
    job.with_name("scoring.py").write_text(source)
    job.write_text(job.read_text().replace("scoring.py:model", name))
    with pytest.raises(InputError, match=fault):
        optworkers.run(job, job.with_name("run"), workers=0)


def test_companions_are_what_a_file_names_or_imports(tmp_path):
    sources = {
        "scoring.py": "import json, steps\nload(here / 'models' / 'june.pkl', '.', '/etc/passwd')",
        "steps.py": "from tools.bins import cut\nopen('cuts.csv')",
    }
    wanted = ["cuts.csv", "models/june.pkl", "steps.py", "tools/__init__.py", "tools/bins.py"]
    for name in ["scoring.py", "models/may.pkl", "secrets.env", "unused.py", *wanted]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(sources.get(name, ""))
    assert companions(str(tmp_path / "scoring.py")) == [str(tmp_path / name) for name in wanted]
