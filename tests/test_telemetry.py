"""onnxruntime reports to its maker unless a variable says otherwise."""

import os
import subprocess
import sys
from pathlib import Path

MODEL = Path(__file__).parent / "counterfactual/model/cases/min_fltmax.onnx"
VARIABLE = "ORT_DISABLE_TELEMETRY"


def output_of(script, home, **settings):
    kept = {k: v for k, v in os.environ.items() if k != VARIABLE and not k.startswith("XDG_")}
    kept.pop("CI", None)  # onnxruntime is silent on build servers anyway
    environment = kept | {"HOME": str(home)} | settings
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_running_a_model_leaves_nothing_in_the_home_folder(tmp_path):
    script = f"from optworkers.counterfactual import load_model; load_model({str(MODEL)!r}, 0)"
    output_of(script, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_users_own_choice_stands(tmp_path):
    script = f"import os, optworkers; print(os.environ[{VARIABLE!r}])"
    assert output_of(script, tmp_path, **{VARIABLE: "0"}) == "0\n"
