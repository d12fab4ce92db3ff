from math import exp, log

import pytest

from optworkers.counterfactual.solvers.ceilings import RisingCeilings


def last_ceiling(growth, work_left):
    """The highest that is ruled out, where the best cost is 1; or 1 if the proof is tried."""
    ceilings, bound = RisingCeilings(1.0), 0.0
    while work_left > 0:
        ceiling, most_work = ceilings.next(1.0, work_left)
        work = exp(growth * ceiling)
        if ceiling >= 1:
            return 1.0 if work < 3 * work_left else bound
        ceilings.note(ceiling, min(work, most_work), work <= most_work)
        bound, work_left = ceiling if work <= most_work else bound, work_left - min(work, most_work)
    return bound


@pytest.mark.parametrize("growth", [16, 25, 50])
def test_the_bound_comes_near_the_highest_that_the_work_could_prove(growth):
    assert 0.9 < last_ceiling(growth, 1e6) / (log(1e6) / growth) <= 1


def test_a_proof_within_reach_is_tried():
    assert last_ceiling(15, 1e7) == 1
