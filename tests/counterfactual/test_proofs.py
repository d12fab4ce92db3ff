"""Proofs stay true on vast bounds, and a row that has none says what stopped it."""

import shutil
import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import optworkers
from optworkers.counterfactual.batch import explainer
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers import portfolio
from optworkers.counterfactual.solvers.backend import Attempts
from optworkers.counterfactual.solvers.milp.backend import Milp
from optworkers.errors import InputError
from tests.counterfactual import loans, wide_bounds
from tests.counterfactual.loans import ask, moves

HARD_JOBS = Path(__file__).parent / "hard_jobs"
# The least cost at some rows and ranks.
LEAST_COSTS = {
    "false-infeasible": {(0, 0): 0.002},
    "false-infeasible-2": {(0, 0): 4.2174},
    "false-optimal": {(0, 0): 0.002},
    "false-bound": {(0, 0): 1.64375, (1, 0): 0.24145},
    "false-alternative": {(0, 0): 1.1, (0, 2): 2.186},
    "wide-margin": {(0, 0): 0.001, (0, 2): 14.34},
    "gives-up": {(0, 0): 0.1},
    "hangs": {(0, 0): 0},
}


def run(name, folder, **changes):
    own = shutil.copytree(HARD_JOBS / name, folder / name)
    job = tomllib.loads((own / "job.toml").read_text()) | changes
    job |= {key: own / job[key] for key in ("model", "input")}
    return optworkers.run(job, folder / "run", workers=0).table().to_pylist()


@pytest.mark.parametrize("name", LEAST_COSTS)
def test_vast_bounds_hide_no_answer(name, tmp_path):
    records = run(name, tmp_path, solver={"time_limit": 60, "alternatives": 3})
    found = {(each["row"], each["rank"]): each for each in records}
    for place, least in LEAST_COSTS[name].items():
        assert (found[place]["status"], found[place]["cost"]) == ("optimal", approx(least, 1e-3))


def test_names_that_an_exporter_changed_still_give_the_order(tmp_path):
    records = run("swapped-order", tmp_path, features={"min": 0, "max": 10})
    assert {each["status"] for each in records} <= {"optimal", "satisfied"}
    assert all(each["achieved"] >= 5 for each in records)
    with pytest.raises(InputError, match=r"`features.order` has .* where the model has"):
        optworkers.run(HARD_JOBS / "swapped-order" / "job.toml", tmp_path / "other", workers=0)


def test_vast_bounds_agree_with_tight_ones():
    seeds = [*range(200), *wide_bounds.HARD_SEEDS]
    verdicts = {seed: wide_bounds.verdict(seed) for seed in seeds}
    assert not {seed: own for seed, own in verdicts.items() if own not in wide_bounds.ACCEPTABLE}
    assert Counter(verdicts.values())["sound"] > 170


@pytest.fixture
def only_the_milp(monkeypatch):
    monkeypatch.setattr(portfolio, "BACKENDS", ["milp.backend:Milp"])


@pytest.mark.parametrize(
    ("stop", "cause"),
    [
        (Stop.TIME_LIMIT, "The time limit"),
        (Stop.NUMERICAL, "Numerical trouble"),
        (Stop.WORK_LIMIT, "The solver's limit on memory"),
    ],
)
def test_an_unsettled_row_names_the_real_cause(stop, cause, only_the_milp, monkeypatch):
    def give_up(self, instances, deadline):
        return Attempts.blank(instances)._replace(stop=np.full(len(instances.scores), stop))

    monkeypatch.setattr(Milp, "solve", give_up)
    (record,) = ask()
    assert record["status"] == "unknown"
    assert record["message"].startswith(f"{cause} came before an answer or a proof.")


def test_retries_share_one_budget(only_the_milp, monkeypatch):
    solve, granted = Milp.solve, []

    def use_it_all(self, instances, deadline):
        granted.append(instances.seconds[0])
        patient = instances._replace(seconds=instances.seconds + 60)
        return solve(self, patient, deadline)._replace(seconds=instances.seconds)

    monkeypatch.setattr(Milp, "solve", use_it_all)
    monkeypatch.setattr(explainer, "holds_as_answer", lambda _, at, *rest: np.zeros(len(at), bool))
    (record,) = ask(solver={"time_limit": 1})
    assert len(granted) > 1
    assert record["seconds"] == approx(sum(granted))
    assert sum(granted) <= 1.5 + 1e-9


def test_an_answer_that_the_runtime_rejects_is_solved_again(monkeypatch):
    def stricter(definition, answers, ends, rows):
        return answers[:, 0] < 3.999

    monkeypatch.setattr(explainer, "holds_as_answer", stricter)
    (record,) = ask()
    assert 3.98 < moves(record)["debt"] < 3.999


def test_only_the_row_that_the_runtime_always_rejects_is_unknown(monkeypatch):
    monkeypatch.setattr(explainer, "holds_as_answer", lambda *given: given[-1][:, 0] != 9)
    found = ask(loans.ROWS)
    assert [each["status"] for each in found] == ["optimal", "satisfied", "unknown", "optimal"]
    assert found[2]["changes"] is None
    assert "the model's runtime" in found[2]["message"]
