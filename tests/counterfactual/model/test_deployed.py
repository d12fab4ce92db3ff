"""The models of the benchmark, small and on generated data. Each one's `predict` is the judge."""

import numpy as np
import pytest

from benchmarks.counterfactual_deployed import outcome_of
from benchmarks.deployed_models import MODELS, PROVABLE, Data
from tests.counterfactual.model.loans import loans

pytestmark = pytest.mark.filterwarnings("ignore")

LOANS, YES_NO, _, _ = loans(400)
TABLE = LOANS.fillna({"debt-ratio": 0.5, "job": "none"}).rename(columns={"debt-ratio": "debt"})
DATA = Data(TABLE, np.where(YES_NO == "yes", 1, 0), trees=12)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_gets_answers_that_hold(name):
    found = outcome_of(MODELS[name](DATA), 4)
    assert (found.answered, found.invalid) == (4, 0), found
    assert found.is_proved or name not in PROVABLE, found
