import pyarrow as pa
import pytest

import optworkers
from optworkers.counterfactual.batch.records import RECORD
from optworkers.counterfactual.batch.retry import better_of
from optworkers.counterfactual.problem.solution import Stop
from optworkers.counterfactual.solvers.branch_cut.backend import BranchAndCut
from tests.counterfactual import loans


def attempt(*records):
    keys = ("status", "cost", "lower_bound")
    records = [dict(zip(keys, each, strict=True)) for each in records]
    for each in records:
        each["stop"] = "numerical" if each["status"] in ("feasible", "unknown") else "finished"
    return pa.Table.from_pylist(records, RECORD)


@pytest.mark.parametrize(
    ("one", "other", "merged"),
    [
        ([("feasible", 2, 1)], [("optimal", 1.5, 1.5)], [("optimal", 1.5, 1.5)]),
        ([("feasible", 2, 1)], [("feasible", 3, 1.5)], [("feasible", 2, 1.5)]),
        ([("feasible", 2, 1)], [("unknown", None, 1.2)], [("feasible", 2, 1.2)]),
        ([("feasible", 2, 1)], [("optimal", 2.0001, 1.9999)], [("optimal", 2, 1.9999)]),
        ([("feasible", 2, 1)], [("optimal", 2.0001, 2.0001)], [("optimal", 2, 2)]),
        ([("unknown", None, 1)], [("unknown", None, 3)], [("unknown", None, 3)]),
        ([("unknown", None, None)], [("unknown", None, None)], [("unknown", None, None)]),
        ([("unknown", None, 1)], [("infeasible", None, None)], [("infeasible", None, None)]),
        (
            [("feasible", 2, 1)],
            [("optimal", 2.0001, 2), ("optimal", 3, 3)],
            [("optimal", 2.0001, 2), ("optimal", 3, 3)],
        ),
        (
            [("optimal", 2, 2)],
            [("optimal", 2 + 1e-13, 2), ("feasible", 3, 2)],
            [("optimal", 2 + 1e-13, 2), ("feasible", 3, 2)],
        ),
    ],
)
def test_the_cheaper_answer_and_the_higher_bound_are_kept(one, other, merged):
    for old, new in ((one, other), (other, one)):
        kept = better_of(attempt(*old), attempt(*new), 1e-4, 1)
        assert kept.drop_columns("message") == attempt(*merged).drop_columns("message")


def test_the_message_follows_the_bound():
    kept = better_of(attempt(("feasible", 2, 1)), attempt(("feasible", 3, 1.5)), 1e-4, 1)
    assert "up to 25% cheaper" in kept["message"][0].as_py()
    assert kept["message"][0].as_py().startswith("Numerical trouble")


def test_a_row_that_two_attempts_prove_together_still_lacks_its_alternatives():
    kept = better_of(attempt(("feasible", 2, 1)), attempt(("feasible", 2.1, 2)), 1e-4, 3)
    (record,) = kept.to_pylist()
    assert (record["status"], record["stop"]) == ("optimal", "numerical")
    assert "more may exist" in record["message"]


@pytest.mark.parametrize("finds_an_answer", [True, False])
def test_a_retry_takes_up_alternatives_that_ran_out_of_time(finds_an_answer, tmp_path, monkeypatch):
    def late_for_alternatives(self, instances, deadline):
        found = solve(self, instances, deadline)
        if instances.excluded.shape[1]:
            found.lower_bound[:], found.stop[:], found.seconds[:] = 0, Stop.TIME_LIMIT, 60
            found.found[:] &= finds_an_answer
        return found

    job, solve = loans.write_job(tmp_path, solver={"alternatives": 3}), BranchAndCut.solve
    with monkeypatch.context() as patch:
        patch.setattr(BranchAndCut, "solve", late_for_alternatives)
        first = optworkers.run(job, tmp_path / "run", workers=0)
    assert first.summary()["statuses"].keys() == {"optimal", "satisfied"}
    assert "time_limit" in first.table()["stop"].to_pylist()
    assert "--retry" in first.highlights()[-1]
    again = optworkers.run(job, tmp_path / "run", workers=0, retry="feasible,unknown")
    fresh = optworkers.run(job, tmp_path / "fresh", workers=0)
    assert again.table().drop_columns("seconds") == fresh.table().drop_columns("seconds")
    assert set(fresh.table()["stop"].to_pylist()) == {"finished"}
