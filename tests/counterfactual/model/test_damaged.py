"""A damaged file loads or is refused."""

import ast
import re
import subprocess
import sys

import pytest

from optworkers.counterfactual import load_model
from optworkers.errors import InputError
from tests.counterfactual.model.damage import FILES


def test_random_damage_never_crashes_the_process():
    command = [sys.executable, "-m", "tests.counterfactual.model.damage", "0", "250"]
    printed = subprocess.check_output([*command, "json", "ubj", "txt"], text=True)
    outcomes = ast.literal_eval(printed.splitlines()[-1])
    assert outcomes["refused"] > 300 and outcomes["loaded"] > 50


@pytest.mark.parametrize(
    ("form", "before", "after", "message"),
    [
        ("txt", rb"left_child=-?\d+", b"left_child=300000000", "a node that its tree lacks"),
        ("txt", rb"left_child=-?\d+", b"left_child=0", "a node that its tree lacks"),
        ("txt", rb"num_leaves=\d+", b"num_leaves=-7", "differ in length"),
        ("txt", rb"split_feature=\d+", b"split_feature=2", "an input that it lacks"),
        ("txt", rb"(?s)end of parameters.*", b"", "before the levels of its categories"),
        ("json", rb'"num_feature":"2"', b'"num_feature":"0"', "0 inputs"),
        ("json", rb'"num_feature":"2"', b'"num_feature":"2000000000"', "2,000,000,000 inputs"),
        ("json", rb'"tree_info":\[0', b'"tree_info":[3', "an output that it lacks"),
        ("json", rb"sum_hessian", b"sum_hessia", "lacks 'sum_hessian'"),
        ("cbm", rb"(?s)(?<=.{200}).*", b"", "Save the model again"),
    ],
)
def test_the_damage_is_named(form, before, after, message):
    with pytest.raises(InputError, match=message):
        load_model(re.sub(before, after, bytes(next(FILES[form]()))))
